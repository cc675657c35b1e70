"""Finding a request's stored executables, and checking their guards.

`Stores` is one request's view of memory and the disk cache. It turns every fault of theirs into a miss and a warning.
`GuardCheck` tells whether a stored executable's guards hold in this process.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import jax

from perfkit import _report
from perfkit.cache import _explain, _manifest, _settings, _stores
from perfkit.cache._artifacts import Artifact, EvictedError, LoadError, memory_bytes_of
from perfkit.cache._manifest import Request, name_pattern
from perfkit.cache._native_builds import load_executable
from perfkit.cache._stores import PROCESS_STORE, DiskStore, MemoryStore
from perfkit.fingerprint import Fingerprint, Guards
from perfkit.timing import Phases

_MAX_CANDIDATES = 64
_MAX_COMPARED = 8  # To explain a miss.


@dataclass(frozen=True)
class Found:
    """An executable that is ready to run."""

    compiled: jax.stages.Compiled
    source: str  # As in `Status.source`.
    artifact: Artifact | None  # Holding it keeps it in later checkpoints. None if it cannot be stored.

    @property
    def memory_bytes(self) -> int | None:
        if self.artifact is None:
            return memory_bytes_of(self.compiled)
        return self.artifact.manifest.binary.memory_bytes


class Stores:
    """Where one request's executables are kept: in memory, which has a checkpoint's too, and on disk."""

    def __init__(
        self,
        request: Request,
        phases: Phases,
        *,
        private: MemoryStore | None = None,
        strict: bool = False,
        is_quiet: bool = False,
        can_load: bool = True,
    ) -> None:
        """Given a `private` store, that is the only one, and nothing is serialized.

        Without `can_load` the devices are not attached, and `load` gives an `Unloaded`.
        """
        self.request = request
        self.phases = phases
        self.is_shared = private is None
        self.may_reuse = not _settings.forces_recompile()
        self.faults: list[str] = []  # For `Status.reason`.
        self._memory = PROCESS_STORE if private is None else private
        self._max_bytes = _settings.max_cache_bytes()
        self._strict = strict
        self._is_quiet = is_quiet
        self._can_load = can_load
        self._disk: DiskStore | None = None
        if self.is_shared:
            with self._surviving_the_disk():
                directory = _settings.cache_directory()
                self._disk = DiskStore(directory, _manifest.current_key(strict=strict), self._note_unreadable)

    def candidates(self, pattern: str, limit: int = _MAX_CANDIDATES) -> Iterator[Artifact]:
        """The function's artifacts whose names match: up to `limit` from memory, and then as many from disk.

        Names hold only parts of digests, and files can be renamed, so the caller must still check each manifest.
        """
        if not self.may_reuse:
            return
        function = self.request.function
        in_memory = (
            artifact
            for artifact in self._memory.artifacts()
            if artifact.manifest.request.function == function
            and fnmatchcase(artifact.manifest.name, pattern)
            and not artifact.is_another_ranks()
        )
        yield from itertools.islice(in_memory, limit)
        if self._disk is not None:
            with self._surviving_the_disk():
                for artifact in self._disk.find(function, pattern, limit):
                    if not artifact.is_another_ranks():
                        yield artifact

    def guarded_signatures(self) -> list[dict[str, str]]:
        """The signatures of the function's stored executables that have guards, the latest first."""
        manifests = [artifact.manifest for artifact in self.candidates(name_pattern())]
        return [manifest.request.signature for manifest in manifests if manifest.guards is not None]

    def load(self, artifact: Artifact, lowered: Any = None) -> jax.stages.Compiled | None:
        """None if the artifact is unusable, which also discards it. One with callbacks needs its `lowered` program."""
        try:
            with self.phases("load"):
                if self._can_load:
                    compiled = load_executable(artifact.blob, lowered)
                else:
                    compiled = artifact.blob.without_loading()
        except LoadError as error:
            self._memory.remove(artifact)
            artifact.discard()
            where = "the checkpoint" if artifact.source == "checkpoint" else "the disk cache"
            self._note_unusable(where, error, is_damage=not isinstance(error, EvictedError))
            return None
        if artifact.source == "disk" and self._disk is not None:
            self._disk.touch(artifact)
        return compiled

    def take(self, artifact: Artifact, compiled: jax.stages.Compiled) -> Found:
        """Put a stored artifact to use, so that later checkpoints carry it."""
        source = artifact.source
        artifact.source = "memory"
        return self.counted(Found(compiled, source, self._memory.add(artifact)))

    def add(self, artifact: Artifact) -> None:
        self._memory.add(artifact)
        if self._disk is None:
            return
        with self.phases("store"), self._surviving_the_disk():
            try:
                self._disk.add(artifact, self._max_bytes)
            except ValueError as error:
                self.note_unstorable(str(error), "in the disk cache")

    def counted(self, found: Found) -> Found:
        """Count it for `cache_stats`."""
        if self.is_shared:
            _stores.outcomes[found.source] += 1
        return found

    def lock_for_compiling(self, program_digest: str) -> contextlib.AbstractContextManager[None]:
        """Wait for any other local process that is compiling this program."""
        if self._disk is None:
            return contextlib.nullcontext()
        return self._disk.compiling(program_digest)

    def note_unstorable(self, cause: str, where: str = "for later runs") -> None:
        self._note(f"it cannot be stored {where}: {cause}")
        self._warn(f"The executable of {self.request.function} cannot be stored {where}: {cause}.")

    def why_missed(self, guard_check: "GuardCheck | None") -> str:
        """Why no stored executable was taken. Ask before the missing one is added.

        `guard_check` is None for a step that will have no guards, of which guards therefore explain nothing.
        """
        if not self.may_reuse:
            return "PERFKIT_RECOMPILE is set"
        if self.faults:
            return "; ".join(self.faults)
        if guard_check is not None and guard_check.differences:
            return guard_check.smallest_difference()

        same_request = list(self.candidates(name_pattern(request=self.request), _MAX_COMPARED))
        if same_request and guard_check is None:
            return ""
        if same_request and guard_check is not None:  # What changed is where the fingerprint starts.
            for artifact in same_request:
                guard_check.holds(artifact.manifest.guards)
            return guard_check.smallest_difference()

        others = [artifact.manifest.request for artifact in self.candidates(name_pattern(), _MAX_COMPARED)]
        change = _explain.nearest_change(others, self.request)
        notes = "; ".join([*self.faults, *self._memory.notes])
        return change or notes or "nothing is stored for this function"

    @contextlib.contextmanager
    def _surviving_the_disk(self) -> Iterator[None]:
        """After an `OSError` this request goes on without the disk cache."""
        try:
            yield
        except OSError as error:
            root = self._disk_root()
            self._disk = None
            place = f" in {root}" if root else ""
            self._warn(
                f"perfkit cannot use its disk cache{place}: {error}. Training goes on, and checkpoints still carry "
                "executables. Set PERFKIT_CACHE_DIR to a writable directory.",
                cause=("disk cache", root),
            )

    def _disk_root(self) -> Path | None:
        return None if self._disk is None else self._disk.root

    def _note_unreadable(self, path: Path, error: Exception) -> None:
        self._note_unusable("the disk cache", error, is_damage=_manifest.is_damage(error))

    def _note_unusable(self, where: str, error: Exception, *, is_damage: bool) -> None:
        fault = f"an executable in {where} is unusable: {error}"
        self._note(fault)
        if is_damage:
            message = f"{self.request.function} must be compiled again, as {fault}."
            self._warn(message, cause=("damage", where, self._disk_root()))

    def _note(self, fault: str) -> None:
        if fault not in self.faults:
            self.faults.append(fault)

    def _warn(self, message: str, cause: Any = None) -> None:
        if not self._is_quiet:
            _report.fallback(message, cause=cause, strict=self._strict)


class GuardCheck:
    """Compares stored guards with this process's code and values, by replaying their fingerprints."""

    def __init__(self, roots: Mapping[str, Any], phases: Phases) -> None:
        """`roots` are where every fingerprint of this call starts."""
        self.differences: list[tuple[int, str]] = []  # For guards that failed: how many items differ, and which.
        self._roots = roots
        self._phases = phases
        self._array_hashes: dict[int, tuple[Any, str]] = {}
        self._replays: dict[tuple[str, ...], Fingerprint] = {}  # By the code that ran.
        with phases("fingerprint"):
            first = Fingerprint(roots, self._array_hashes)
        self.start = first.start  # Guards are filed under this digest.
        self._unused: Fingerprint | None = first

    def holds(self, stored: Guards | None) -> bool:
        """Whether a trace now would read the same code and values as the one that made `stored`."""
        if stored is None:
            return False
        if stored.ran not in self._replays:
            replay = self.new_fingerprint()
            with self._phases("fingerprint"):
                replay.replay(stored.ran)
            self._replays[stored.ran] = replay
        current = self._replays[stored.ran]
        if current.guards() != stored:
            self.differences.append(_explain.guard_changes(stored, current.guards()))
            return False
        return current.uncacheable_reason is None

    def new_fingerprint(self) -> Fingerprint:
        """One in which no code has run yet."""
        fingerprint = self._unused
        self._unused = None
        if fingerprint is None:
            with self._phases("fingerprint"):
                fingerprint = Fingerprint(self._roots, self._array_hashes)
        return fingerprint

    def smallest_difference(self) -> str:
        """In words, from the stored guards that came closest."""
        _, words = min(self.differences, default=(0, ""))
        return words

    def arrays_met(self) -> list[Any]:
        """The arrays that the step's code and values hold."""
        return [array for array, _ in self._array_hashes.values()]
