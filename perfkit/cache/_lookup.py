"""One search for an executable: by guards, then by program, and failing both, by compiling."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from perfkit import _report
from perfkit._compat import executables, safe_compile
from perfkit.cache import _artifacts, _explain, _manifest, _native_builds, _programs, _settings, _stores
from perfkit.cache._artifacts import Artifact, Blob, EvictedError, LoadError, memory_bytes_of
from perfkit.cache._explain import nearest_change
from perfkit.cache._manifest import Manifest, Request
from perfkit.cache._programs import ProgramId
from perfkit.cache._settings import cache_directory, max_cache_bytes
from perfkit.cache._stores import PROCESS_STORE, DiskStore
from perfkit.fingerprint import Fingerprint, Guards

_T = TypeVar("_T")
_MAX_CANDIDATES = 64
_MAX_COMPARED = 8

_Timer = Callable[[str], contextlib.AbstractContextManager[None]]  # Times what it encloses.


class Found(NamedTuple):
    compiled: jax.stages.Compiled
    source: str
    artifact: Artifact | None  # Holding it keeps it in later checkpoints.

    @property
    def memory_bytes(self) -> int | None:
        return self.artifact.manifest.binary.memory_bytes if self.artifact else memory_bytes_of(self.compiled)


class _Lock:
    """A lock that a `WeakValueDictionary` can hold."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_compile_locks: weakref.WeakValueDictionary[str, _Lock] = weakref.WeakValueDictionary()
_compile_locks_lock = threading.Lock()


class Search:
    def __init__(
        self,
        request: Request,
        private: _stores.MemoryStore | None,
        strict: bool,
        phases: _Timer,
        *,
        is_quiet: bool = False,
        can_load: bool = True,
    ) -> None:
        """Given a `private` store, the search uses it alone and serializes nothing.

        Without `can_load` the devices are not attached, and what it finds in a store is an `Unloaded`.
        """
        self.request = request
        self.array_hashes: dict[int, tuple[Any, str]] = {}
        self._strict, self._phases = strict, phases
        self._is_quiet, self._can_load = is_quiet, can_load
        self._is_shared = private is None
        self._memory = PROCESS_STORE if private is None else private
        self.may_reuse = not _settings.forces_recompile()
        self._max_bytes = max_cache_bytes()
        self._faults: dict[str, None] = {}
        self._guard_changes: list[tuple[int, str]] = []
        self._roots: Mapping[str, Any] = {}
        self._unused: Fingerprint | None = None
        self._program: ProgramId | None = None
        self._trials: weakref.WeakKeyDictionary[Any, tuple[jax.stages.Compiled, bool]] = weakref.WeakKeyDictionary()
        self._replays: dict[tuple[str, ...], Fingerprint] = {}
        self._disk: DiskStore | None = None
        if self._is_shared:
            with self._disk_faults():
                self._disk = DiskStore(cache_directory(), _manifest.current_key(strict=strict), self._on_unusable)

    def by_guards(self, roots: Mapping[str, Any], decode: Callable[[Any], _T | None]) -> tuple[Found, _T] | Fingerprint:
        """The first tier. On a miss, it returns the fingerprint to watch the trace with.

        `decode` reads an artifact's `calling`, or gives None if it is of no use here.
        """
        self._roots = roots
        with self._phases("fingerprint"):
            self._unused = Fingerprint(roots, self.array_hashes)
        for artifact in self._candidates(_manifest.name_pattern(request=self.request, start=self._unused.start)):
            if artifact.manifest.request.key != self.request.key or not self._guards_hold(artifact.manifest.guards):
                continue
            if (calling := decode(artifact.manifest.calling)) is not None and (compiled := self._load(artifact)):
                return self._use(artifact, compiled), calling
        with self._phases("fingerprint"):
            return self.new_fingerprint()

    def signatures(self) -> list[dict[str, str]]:
        """Those of the function's stored executables that have guards, the latest first."""
        manifests = (artifact.manifest for artifact in self._candidates(_manifest.name_pattern()))
        return [manifest.request.signature for manifest in manifests if manifest.guards is not None]

    def new_fingerprint(self) -> Fingerprint:
        fingerprint, self._unused = self._unused or Fingerprint(self._roots, self.array_hashes), None
        return fingerprint

    def _guards_hold(self, stored: Guards | None) -> bool:
        if stored is None or not self._roots:
            return False
        with self._phases("fingerprint"):
            if stored.ran not in self._replays:
                self._replays[stored.ran] = self.new_fingerprint()
                self._replays[stored.ran].replay(stored.ran)
        current = self._replays[stored.ran]
        if current.guards() != stored:
            self._guard_changes.append(_explain.guard_changes(stored, current.guards()))
            return False
        return current.doubt is None

    def by_program(
        self, lowered: Any, guards: Guards | None = None, calling: Any = None, *, jointly: bool = False
    ) -> Found:
        """The second tier, or a compile. Either way the result is stored under `guards`.

        `jointly` compiles whatever is stored, and waits for no lock, as other ranks are compiling too.
        """
        request = self.request
        if (obstacle := self._obstacle(lowered)) is not None:
            if self._is_shared:
                self._unstorable(obstacle)
            with self._phases("compile"):
                return self._count(Found(self._compile_plainly(lowered), "compiled", None))

        program = self._identify(lowered)
        stored = None if jointly else self._stored(program)
        with contextlib.nullcontext() if stored or jointly else self._compiling(program.digest):
            if not jointly and (stored := stored or self._stored(program)):
                artifact, compiled = stored
                manifest = Manifest(request, artifact.manifest.binary, guards, calling)
                if manifest.name == artifact.manifest.name and calling in (None, artifact.manifest.calling):
                    return self._use(artifact, compiled)
                source, blob = artifact.source, artifact.blob
            else:
                source, (compiled, packed) = "compiled", self._compile(program)
                if packed is None:
                    return self._count(Found(compiled, source, None))
                manifest, blob = Manifest(request, packed.binary, guards, calling), packed
            return self._count(Found(compiled, source, self._store(Artifact(manifest, blob, "memory"))))

    def holds(self, lowered: Any) -> bool:
        """Whether `by_program` would need no compile."""
        return lowered in self._trials or self.stored(lowered) is not None

    def stored(self, lowered: Any) -> jax.stages.Compiled | None:
        found = self._stored(self._identify(lowered)) if self._obstacle(lowered) is None else None
        return found and found[1]

    def trial(self, lowered: Any) -> jax.stages.Compiled:
        """Compile without storing. For as long as `lowered` lives, `by_program` will not compile it again."""
        if lowered not in self._trials:
            with self._phases("compile"):
                self._trials[lowered] = executables.compile_afresh(lowered)
        return self._trials[lowered][0]

    def _obstacle(self, lowered: Any) -> str | None:
        is_unkeepable = not self._is_shared and executables.has_callbacks(lowered)
        obstacle = executables.why_unserializable(lowered) or _programs.why_unidentifiable(lowered)
        return obstacle or ("it calls back into Python" if is_unkeepable else None)

    def _identify(self, lowered: Any) -> ProgramId:
        if self._program is None or self._program.lowered is not lowered:
            with self._phases("lookup"):
                self._program = _programs.identify(lowered, self.request.hardware, self.request.settings)
        return self._program

    def _use(self, artifact: Artifact, compiled: jax.stages.Compiled) -> Found:
        source, artifact.source = artifact.source, "memory"
        return self._count(Found(compiled, source, self._memory.add(artifact)))

    def _count(self, found: Found) -> Found:
        if self._is_shared:
            _stores.outcomes[found.source] += 1
        return found

    def why_missed(self, *, has_guards: bool) -> str:
        """Call this before `by_program`, which adds the executable that was missing."""
        if not self.may_reuse:
            return "PERFKIT_RECOMPILE is set"
        if self._faults:
            return "; ".join(self._faults)
        same_request = []
        if not self._guard_changes:  # What changed may be where the fingerprint starts.
            same_request = list(self._candidates(_manifest.name_pattern(request=self.request), _MAX_COMPARED))
            for artifact in same_request if has_guards else ():
                self._guards_hold(artifact.manifest.guards)
        if self._guard_changes or same_request:
            return min(self._guard_changes if has_guards else (), default=(0, ""))[1]
        others = [artifact.manifest.request for artifact in self._candidates(_manifest.name_pattern(), _MAX_COMPARED)]
        notes = [*self._faults, *self._memory.notes]
        return nearest_change(others, self.request) or "; ".join(notes) or "nothing is stored for this function"

    def faults(self) -> list[str]:
        return list(self._faults)

    def _candidates(self, pattern: str, limit: int = _MAX_CANDIDATES) -> Iterator[Artifact]:
        """Up to `limit` from memory, then from disk. Names hold only parts of digests, and files can be renamed."""
        if not self.may_reuse:
            return
        function = self.request.function
        mine = (artifact for artifact in self._memory.artifacts() if artifact.manifest.request.function == function)
        matching = (artifact for artifact in mine if fnmatchcase(artifact.manifest.name, pattern))
        yield from itertools.islice(itertools.filterfalse(Artifact.is_another_ranks, matching), limit)
        if self._disk is not None:
            with self._disk_faults():
                yield from itertools.filterfalse(Artifact.is_another_ranks, self._disk.find(function, pattern, limit))

    def _stored(self, program: ProgramId) -> tuple[Artifact, jax.stages.Compiled] | None:
        for artifact in self._candidates(_manifest.name_pattern(program=program.digest)):
            if artifact.manifest.binary.program == program.digest and (
                compiled := self._load(artifact, program.lowered)
            ):
                return artifact, compiled
        return None

    def _load(self, artifact: Artifact, lowered: Any = None) -> jax.stages.Compiled | None:
        try:
            with self._phases("load"):
                compiled = (
                    _native_builds.load_executable(artifact.blob, lowered)
                    if self._can_load
                    else artifact.blob.without_loading()
                )
        except LoadError as error:
            self._memory.remove(artifact)
            artifact.discard()
            where = "the checkpoint" if artifact.source == "checkpoint" else "the disk cache"
            self._fault(where, error, warn=not isinstance(error, EvictedError))
            return None
        if artifact.source == "disk" and self._disk is not None:
            self._disk.touch(artifact)
        return compiled

    def _compile_plainly(self, lowered: Any) -> jax.stages.Compiled:
        return self._trials[lowered][0] if lowered in self._trials else safe_compile.compile_safely(lowered)

    def _compile(self, program: ProgramId) -> tuple[jax.stages.Compiled, Blob | None]:
        with self._phases("compile"):
            if not self._is_shared:
                compiled = self._compile_plainly(program.lowered)
                return compiled, _artifacts.pack(compiled, program, serialize=False)
            compiled, is_fresh = self._trials.get(program.lowered) or executables.compile_afresh(program.lowered)
        if not is_fresh:
            self._unstorable("it came from JAX's persistent cache")
            return compiled, None
        try:
            with self._phases("store"):
                return compiled, _artifacts.pack(compiled, program)
        except Exception as error:  # noqa: BLE001 - pickle and XLA can raise anything
            self._unstorable(f"serializing it failed with {type(error).__name__}: {error}")
            return compiled, None

    def _store(self, artifact: Artifact) -> Artifact:
        self._memory.add(artifact)
        if self._disk is not None:
            with self._phases("store"), self._disk_faults():
                try:
                    self._disk.add(artifact, self._max_bytes)
                except ValueError as error:
                    self._unstorable(str(error), "in the disk cache")
        return artifact

    @contextlib.contextmanager
    def _compiling(self, program: str) -> Iterator[None]:
        with _compile_locks_lock:
            holder = _compile_locks.setdefault(program, _Lock())
        with holder.lock, self._disk.compiling(program) if self._disk else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _disk_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            root, self._disk = self._disk and self._disk.root, None
            self._warn(
                f"perfkit cannot use its disk cache{f' in {root}' if root else ''}: {error}. Training goes on, and "
                "checkpoints still carry executables. Set PERFKIT_CACHE_DIR to a writable directory.",
                cause=("disk cache", root),
            )

    def _on_unusable(self, path: Path, error: Exception) -> None:
        self._fault("the disk cache", error, warn=_manifest.is_damage(error))

    def _warn(self, message: str, cause: Any = None) -> None:
        if not self._is_quiet:
            _report.fallback(message, cause=cause, strict=self._strict)

    def _fault(self, where: str, error: Exception, *, warn: bool) -> None:
        self._faults[fault := f"an executable in {where} is unusable: {error}"] = None
        if warn:
            cause = "damage", where, self._disk and self._disk.root
            self._warn(f"{self.request.function} must be compiled again, as {fault}.", cause)

    def _unstorable(self, cause: str, where: str = "for later runs") -> None:
        self._faults[f"it cannot be stored {where}: {cause}"] = None
        self._warn(f"The executable of {self.request.function} cannot be stored {where}: {cause}.")
