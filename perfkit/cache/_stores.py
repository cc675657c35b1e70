"""The executables that this process has made, used or restored.

Artifacts in the disk cache.

Every file is written atomically and checked when read, so processes share the cache without locks.
The only lock keeps processes that miss together from all compiling.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import filelock

from perfkit import _files, _report
from perfkit._compat import tracing
from perfkit.cache import _manifest
from perfkit.cache._artifacts import Artifact, Blob, EvictedError, LoadError
from perfkit.cache._disk import CacheFiles, delete
from perfkit.cache._manifest import MAX_MANIFEST_BYTES, Key, seal_manifest

MAX_ARTIFACTS = 64
MAX_BYTES = 2 * 2**30


class MemoryStore:
    """Keeps the most recent artifacts up to a cap, and any other for as long as a function holds it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[str, Artifact] = {}
        self._held: weakref.WeakValueDictionary[str, Artifact] = weakref.WeakValueDictionary()
        self._all: tuple[weakref.ref[Artifact], ...] = ()  # Replaced whole, so that readers need no lock.
        self._replaced: weakref.WeakSet[Artifact] = weakref.WeakSet()
        self.notes: dict[str, None] = {}  # Why restored executables are missing.

    def artifacts(self) -> list[Artifact]:
        """Used ones before those that were only restored, and otherwise the most recent first."""
        alive = [artifact for reference in self._all if (artifact := reference()) is not None]
        return sorted(alive, key=lambda artifact: artifact.source != "memory")

    def worth_carrying(self) -> list[Artifact]:
        """`artifacts`, without the restored ones that seem to be from before an edit.

        Partials and closures of one function share a request, so one that is yet to be called may still want them.
        """
        awaited = {user.name_if_uncalled() for user in list(store_users)}
        return [
            artifact
            for artifact in self.artifacts()
            if artifact.source == "memory"
            or artifact not in self._replaced
            or artifact.manifest.request.function in awaited
        ]

    def add(self, artifact: Artifact) -> Artifact:
        """Returns the artifact that the store keeps, which for a restored one may be an earlier equal."""
        name = artifact.manifest.name
        with self._lock:
            if artifact.source != "memory":
                artifact = self._held.get(name, artifact)
            elif name not in self._held:
                # A restored one that is used says nothing against the others of its request, but a new one does.
                key = artifact.manifest.request.key
                self._replaced.update(other for other in self._held.values() if other.manifest.request.key == key)
            self._recent.pop(name, None)
            self._held.pop(name, None)
            self._recent[name] = self._held[name] = artifact
            while len(self._recent) > 1 and (len(self._recent) > MAX_ARTIFACTS or self._bytes() > MAX_BYTES):
                del self._recent[next(iter(self._recent))]
            self._publish()
        return artifact

    def remove(self, artifact: Artifact) -> None:
        with self._lock:
            self._remove(artifact)
            self._publish()

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._held.clear()
            self.notes.clear()
            self._publish()

    def _remove(self, artifact: Artifact) -> None:
        if self._held.get(artifact.manifest.name) is artifact:
            del self._held[artifact.manifest.name]
            self._recent.pop(artifact.manifest.name, None)

    def _bytes(self) -> int:
        return sum({each.manifest.binary.sha256: each.manifest.binary.size for each in self._recent.values()}.values())

    def _publish(self) -> None:
        self._all = tuple(map(weakref.ref, reversed(list(self._held.values()))))


class User(Protocol):
    """A compiled function, which holds executables of its own."""

    def name_if_uncalled(self) -> str | None: ...
    def forget(self) -> None: ...
    def forget_fast_path(self) -> None: ...
    def fast_path_counts(self) -> tuple[int, int, int]:
        """The calling thread's entries, hits and misses."""


def forget_all() -> None:
    """Make every function look for its executables again, and so check its captured values again."""
    for user in list(store_users):
        user.forget()


PROCESS_STORE = MemoryStore()
store_users: weakref.WeakSet[User] = weakref.WeakSet()
tracing.on_clear_caches(forget_all)
LEVELS = ("memory", "checkpoint", "disk")
outcomes: Counter[str] = Counter()  # Searches so far, by the level that served them, or "compiled".

# A holder that takes longer is presumed stuck, and the waiter compiles for itself.
_LONGEST_WAIT_SECONDS = 1800


def log_unusable(path: Path, error: Exception) -> None:
    _report.log.info("%s is unusable: %s", path, error)


class DiskStore(CacheFiles):
    def __init__(self, root: Path, key: Key, on_unusable: Callable[[Path, Exception], None] = log_unusable) -> None:
        """`on_unusable` hears of each manifest that is passed over."""
        super().__init__(root)
        self._key, self._on_unusable = key, on_unusable

    def find(self, function: str, pattern: str, limit: int) -> Iterator[Artifact]:
        """The function's artifacts whose names match, most recently used first."""
        for file in self.manifests(function, pattern)[:limit]:
            if (artifact := self.open(file.path)) is not None:
                yield artifact

    def open(self, path: Path) -> Artifact | None:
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
        return Artifact(manifest, blob, "disk", functools.partial(delete, path, blob_path))

    def touch(self, artifact: Artifact) -> None:
        for path in self._paths(artifact):
            try:
                os.utime(path)
            except OSError as error:  # A read-only cache still serves.
                _report.log.debug("Cannot mark %s as used: %s", path, error)

    def _paths(self, artifact: Artifact) -> tuple[Path, Path]:
        manifest = artifact.manifest
        folder = self.folder(manifest.request.function)
        return self.blob_path(manifest.binary.sha256), folder / f"{manifest.name}.json"

    def add(self, artifact: Artifact, max_bytes: int) -> None:
        sealed, data = seal_manifest(artifact.manifest, self._key), artifact.blob.data()
        if (size := len(sealed) + len(data)) > max_bytes:
            raise ValueError(f"it takes {size:,} bytes, and PERFKIT_CACHE_MAX_BYTES allows {max_bytes:,}")
        blob_path, manifest_path = self._paths(artifact)
        _files.write(blob_path, data)
        _files.write(manifest_path, sealed)
        self.note_growth(size, max_bytes)

    def artifacts(self) -> Iterator[Artifact]:
        """Every usable artifact, most recently used first."""
        manifests = [file.path for file in reversed(self.files()) if file.path.suffix == ".json"]
        return (artifact for artifact in map(self.open, manifests) if artifact is not None)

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


def _read_blob(path: Path, size: int) -> bytes:
    try:
        return _files.read(path, size)
    except FileNotFoundError as error:
        raise EvictedError("it was evicted from the disk cache") from error
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from error
