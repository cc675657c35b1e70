"""The disk cache: manifests by function, blobs by digest, and least recently used files evicted first.

Every file is written atomically and checked when read, so processes share the cache without locks.
The only lock keeps processes that miss together from all compiling.
"""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from perfkit.cache import _crashes, _data, _files, _manifest, _report
from perfkit.cache._artifact import Artifact, Blob, EvictedError, LoadError
from perfkit.cache._signing import Key

# A holder that takes longer is presumed stuck, and the waiter compiles for itself.
_LONGEST_WAIT_SECONDS = 1800
_STALE_AFTER_SECONDS = _crashes.LAPSES_AFTER_SECONDS
_LISTING_LASTS_SECONDS = 2

_sizes: dict[Path, tuple[float, int]] = {}  # When each cache was last listed, and its size as far as we know.

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.bin|[0-9a-f]{32}-[0-9a-f]{32}-[0-9a-f]{16}\.json")
_SCRATCH_NAME = re.compile(rf"tmp\w+\{_files.TEMPORARY_SUFFIX}|[0-9a-f]{{64}}(\.lock|-[0-9a-f]{{8}}-\d+-\w+)")


class File(NamedTuple):
    used: float
    size: int
    path: Path


class DiskStore:
    def __init__(self, root: Path, key: Key, on_unusable: Callable[[Path, Exception], None]) -> None:
        """`on_unusable` hears of each manifest that is passed over."""
        self.root, self._key, self._on_unusable = root, key, on_unusable

    def _folder(self, function: str) -> Path:
        return self.root / "manifests" / _data.hash_text(function)

    def _blob_path(self, sha256: str) -> Path:
        return self.root / "blobs" / f"{sha256}.bin"

    def find(self, function: str, pattern: str, limit: int) -> Iterator[Artifact]:
        """The function's artifacts whose names match, most recently used first."""
        files = sorted(_stat(self._folder(function).glob(f"{pattern}.json"), _ENTRY_NAME), reverse=True)
        for file in files[:limit]:
            if (artifact := self.open(file.path)) is not None:
                yield artifact

    def open(self, path: Path) -> Artifact | None:
        try:
            manifest = _manifest.unseal(_files.read(path, _manifest.MAX_BYTES), self._key)
        except FileNotFoundError:  # Evicted since it was listed.
            return None
        except (OSError, ValueError) as error:
            if not isinstance(error, _manifest.StrangerError | _manifest.NewerFormatError):
                _delete(path)
            self._on_unusable(path, error)
            return None
        blob_path = self._blob_path(manifest.binary.sha256)
        blob = Blob(manifest.binary, functools.partial(_read_blob, blob_path, manifest.binary.size))
        return Artifact(manifest, blob, "disk", functools.partial(_delete, path, blob_path))

    def touch(self, artifact: Artifact) -> None:
        for path in self._paths(artifact):
            try:
                os.utime(path)
            except OSError as error:  # A read-only cache still serves.
                _report.log.debug("Cannot mark %s as used: %s", path, error)

    def _paths(self, artifact: Artifact) -> tuple[Path, Path]:
        manifest = artifact.manifest
        folder = self._folder(manifest.request.function)
        return self._blob_path(manifest.binary.sha256), folder / f"{manifest.name}.json"

    def add(self, artifact: Artifact, max_bytes: int) -> None:
        sealed, data = _manifest.seal(artifact.manifest, self._key), artifact.blob.data()
        if (size := len(sealed) + len(data)) > max_bytes:
            raise ValueError(f"it takes {size:,} bytes, and PERFKIT_CACHE_MAX_BYTES allows {max_bytes:,}")
        blob_path, manifest_path = self._paths(artifact)
        _files.write(blob_path, data)
        _files.write(manifest_path, sealed)
        # Listing a large cache takes longer than a small compile, so skip it while there is plainly room.
        listed_at, known = _sizes.get(self.root, (-math.inf, 0))
        _sizes[self.root] = listed_at, known + size
        if 2 * (known + size) > max_bytes or time.monotonic() - listed_at > _LISTING_LASTS_SECONDS:
            self.prune(max_bytes)

    def files(self) -> list[File]:
        """Manifests and blobs, least recently used first."""
        return sorted(_stat([*self.root.glob("manifests/*/*"), *self.root.glob("blobs/*")], _ENTRY_NAME))

    def artifacts(self) -> Iterator[Artifact]:
        """Every usable artifact, most recently used first."""
        manifests = [file.path for file in reversed(self.files()) if file.path.suffix == ".json"]
        return (artifact for artifact in map(self.open, manifests) if artifact is not None)

    def prune(self, max_bytes: int) -> None:
        """Only files with names that perfkit gives are ever deleted."""
        files = self.files()
        excess = sum(file.size for file in files) - max_bytes
        for file in files:
            if excess <= 0 and max_bytes:
                break
            _delete(file.path)
            excess -= file.size
        _sizes[self.root] = time.monotonic(), max_bytes + excess
        folders = ("manifests/*", "blobs", "locks", _crashes.DIRECTORY)
        for file in _stat([path for folder in folders for path in self.root.glob(f"{folder}/*")], _SCRATCH_NAME):
            if time.time() - file.used > _STALE_AFTER_SECONDS:
                _delete(file.path)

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


def _stat(paths: Iterable[Path], name: re.Pattern[str]) -> Iterator[File]:
    for path in paths:
        if name.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                status = path.lstat()
                yield File(status.st_mtime, status.st_size, path)


def _read_blob(path: Path, size: int) -> bytes:
    try:
        return _files.read(path, size)
    except FileNotFoundError as error:
        raise EvictedError("it was evicted from the disk cache") from error
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from error


def _delete(*paths: Path) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            _report.log.info("Cannot delete %s: %s", path, error)
