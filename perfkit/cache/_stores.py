"""The two places where artifacts are kept: `MemoryStore` and `DiskStore`.

`PROCESS_STORE` is the memory store with all that this process has made, used or restored. Checkpoints are saved from
it and restored into it.

On disk every file is written atomically and checked when read, so processes share the cache without locks. The only
lock keeps processes that miss together from all compiling.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import filelock

from perfkit import _files, _report
from perfkit._compat import tracing
from perfkit.cache import _manifest
from perfkit.cache._artifacts import Artifact, Blob, EvictedError, LoadError
from perfkit.cache._disk import CacheFiles, delete
from perfkit.cache._manifest import MAX_MANIFEST_BYTES, Key, Manifest, seal_manifest

# The caps on recent artifacts in memory, and on those in a checkpoint.
MAX_ARTIFACTS = 64
MAX_BYTES = 2 * 2**30
LEVELS = ("memory", "checkpoint", "disk")
# A process that holds the lock for longer is presumed stuck, and the waiting one compiles for itself.
_LONGEST_WAIT_SECONDS = 1800


# In memory


class MemoryStore:
    """Keeps the most recent artifacts up to a cap, and any other for as long as a function holds it."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}  # Sentences on why restored executables are missing, each once.
        self._lock = threading.Lock()
        # Both go by a manifest's name, oldest first. `_alive` includes `_recent`.
        self._recent: dict[str, Artifact] = {}
        self._alive: weakref.WeakValueDictionary[str, Artifact] = weakref.WeakValueDictionary()
        # `_alive`, newest first. It is replaced whole, so that readers need no lock.
        self._snapshot: tuple[weakref.ref[Artifact], ...] = ()
        self._superseded: weakref.WeakSet[Artifact] = weakref.WeakSet()  # Their request has a newer artifact.

    def artifacts(self) -> list[Artifact]:
        """All of them: used ones before those that were only restored, and otherwise the most recent first."""
        alive = []
        for reference in self._snapshot:
            artifact = reference()
            if artifact is not None:
                alive.append(artifact)
        return sorted(alive, key=lambda artifact: artifact.source != "memory")

    def worth_carrying(self) -> list[Artifact]:
        """`artifacts`, without the restored ones that seem to be from before an edit.

        Partials and closures of one function share a request, so one that is yet to be called may still want them.
        """
        uncalled = {user.name_if_uncalled() for user in list(store_users)}
        return [
            artifact
            for artifact in self.artifacts()
            if artifact.source == "memory"
            or artifact not in self._superseded
            or artifact.manifest.request.function in uncalled
        ]

    def add(self, artifact: Artifact) -> Artifact:
        """Make an artifact the most recent. Returns the one kept, which for a restored one may be an earlier equal."""
        name = artifact.manifest.name
        with self._lock:
            if artifact.source != "memory":
                artifact = self._alive.get(name, artifact)
            elif name not in self._alive:
                # A restored one that is used says nothing against the others of its request, but a new one does.
                key = artifact.manifest.request.key
                self._superseded.update(other for other in self._alive.values() if other.manifest.request.key == key)
            self._recent.pop(name, None)
            self._alive.pop(name, None)
            self._recent[name] = artifact
            self._alive[name] = artifact
            while len(self._recent) > 1 and self._is_over_cap():
                oldest = next(iter(self._recent))
                del self._recent[oldest]
            self._update_snapshot()
        return artifact

    def remove(self, artifact: Artifact) -> None:
        """Forget an artifact, unless another has taken its name."""
        name = artifact.manifest.name
        with self._lock:
            if self._alive.get(name) is artifact:
                del self._alive[name]
                self._recent.pop(name, None)
            self._update_snapshot()

    def clear(self) -> None:
        """Forget every artifact."""
        with self._lock:
            self._recent.clear()
            self._alive.clear()
            self.notes.clear()
            self._update_snapshot()

    def _is_over_cap(self) -> bool:
        if len(self._recent) > MAX_ARTIFACTS:
            return True
        return total_bytes(artifact.manifest for artifact in self._recent.values()) > MAX_BYTES

    def _update_snapshot(self) -> None:
        oldest_first = list(self._alive.values())
        self._snapshot = tuple(weakref.ref(artifact) for artifact in reversed(oldest_first))


class StoreUser(Protocol):
    """A compiled function, which holds executables of its own."""

    def name_if_uncalled(self) -> str | None:
        """The name that its executables are filed under, or None once it has been called."""

    def forget(self) -> None:
        """Drop its executables."""

    def forget_fast_path(self) -> None:
        """Drop the calling thread's fast path from arguments to executables."""

    def fast_path_counts(self) -> tuple[int, int, int]:
        """The calling thread's entries, hits and misses."""


PROCESS_STORE = MemoryStore()
store_users: weakref.WeakSet[StoreUser] = weakref.WeakSet()
outcomes: Counter[str] = Counter()  # Lookups so far, by the level that served them, or "compiled".


def total_bytes(manifests: Iterable[Manifest]) -> int:
    """The size of these manifests' executables, with a shared one counted once."""
    sizes = {manifest.binary.sha256: manifest.binary.size for manifest in manifests}
    return sum(sizes.values())


def forget_all() -> None:
    """Make every function look for its executables again, and so check its captured values again."""
    for user in list(store_users):
        user.forget()


tracing.on_clear_caches(forget_all)


# On disk


def log_unusable(where: Path | str, error: Exception) -> None:
    """Log that an artifact is passed over."""
    _report.log.info("%s is unusable: %s", where, error)


class DiskStore(CacheFiles):
    """The artifacts in the disk cache that are signed with `key`."""

    def __init__(self, root: Path, key: Key, on_unusable: Callable[[Path, Exception], None] = log_unusable) -> None:
        """`on_unusable` is called for each manifest that is passed over."""
        super().__init__(root)
        self._key = key
        self._on_unusable = on_unusable

    def find(self, function: str, pattern: str, limit: int) -> Iterator[Artifact]:
        """The function's artifacts whose names match, most recently used first."""
        for file in self.manifests(function, pattern)[:limit]:
            artifact = self._open(file.path)
            if artifact is not None:
                yield artifact

    def artifacts(self) -> Iterator[Artifact]:
        """Every usable artifact, most recently used first."""
        for file in reversed(self.files()):
            if file.path.suffix != ".json":
                continue
            artifact = self._open(file.path)
            if artifact is not None:
                yield artifact

    def add(self, artifact: Artifact, max_bytes: int) -> None:
        """Write an artifact, and evict others to stay within `max_bytes`. Raises `ValueError` if it is too large."""
        sealed = seal_manifest(artifact.manifest, self._key)
        data = artifact.blob.data()
        size = len(sealed) + len(data)
        if size > max_bytes:
            raise ValueError(f"it takes {size:,} bytes, and PERFKIT_CACHE_MAX_BYTES allows {max_bytes:,}")
        _files.write(self.blob_path(artifact.manifest.binary.sha256), data)
        _files.write(self._manifest_path(artifact.manifest), sealed)
        self.note_growth(size, max_bytes)

    def touch(self, artifact: Artifact) -> None:
        """Mark an artifact as used just now, so that it is evicted last."""
        manifest = artifact.manifest
        for path in (self.blob_path(manifest.binary.sha256), self._manifest_path(manifest)):
            try:
                os.utime(path)
            except OSError as error:  # A read-only cache still serves.
                _report.log.debug("Cannot mark %s as used: %s", path, error)

    @contextlib.contextmanager
    def compiling(self, program: str) -> Iterator[None]:
        """Wait for any other local process that is compiling `program`."""
        path = self.root / "locks" / f"{program}.lock"
        with contextlib.ExitStack() as stack:
            try:
                _files.make_private_directory(path.parent)
                stack.enter_context(filelock.FileLock(path, timeout=_LONGEST_WAIT_SECONDS, mode=0o600))
            except (OSError, NotImplementedError) as error:  # At worst, two processes compile.
                _report.log.info("Compiling without the lock %s: %s", path, error)
            yield

    def _open(self, path: Path) -> Artifact | None:
        """The artifact whose manifest is at `path`, if that is usable. A damaged one is deleted."""
        try:
            manifest = _manifest.unseal(_files.read(path, MAX_MANIFEST_BYTES), self._key)
        except FileNotFoundError:  # Evicted since it was listed.
            return None
        except (OSError, ValueError) as error:
            if _manifest.is_damage(error):
                delete(path)
            self._on_unusable(path, error)
            return None
        blob_path = self.blob_path(manifest.binary.sha256)
        blob = Blob(manifest.binary, functools.partial(_read_blob, blob_path, manifest.binary.size))
        return Artifact(manifest, blob, "disk", discard=functools.partial(delete, path, blob_path))

    def _manifest_path(self, manifest: Manifest) -> Path:
        return self.folder(manifest.request.function) / f"{manifest.name}.json"


def _read_blob(path: Path, size: int) -> bytes:
    try:
        return _files.read(path, size)
    except FileNotFoundError as error:
        raise EvictedError("it was evicted from the disk cache") from error
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from error
