"""The disk cache's files: their layout, their eviction, and crash markers. This imports no JAX.

    manifests/<hash of the function's name>/<manifest's name>.json
    blobs/<SHA-256>.bin
    locks/<program's digest>.lock
    loading/<SHA-256>-<host>-<process id>-<process start>

The least recently used manifests and blobs are evicted first.

`loading/` holds the crash markers, which keep a stored executable that kills its process from doing so at every
restart. A marker exists while the executable is being loaded, and during its first run. If the marker's process is
gone, it died meanwhile. That may have been an ordinary kill, so a marker expires after a day.
"""

import contextlib
import math
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from perfkit import _files, _report
from perfkit._text import hash_text
from perfkit.cache._settings import cache_directory

CRASH_DIRECTORY = "loading"
_MARKER_EXPIRES_SECONDS = 24 * 3600
_SCRATCH_EXPIRES_SECONDS = _MARKER_EXPIRES_SECONDS  # Markers are among the scratch files.
_LISTING_EXPIRES_SECONDS = 2
# A process on another host, or in another container, cannot be looked up. No load takes this long.
_LONGEST_LOAD_SECONDS = 600
_START_TIME_FIELD = 18  # In /proc/<pid>/stat, among the fields after the process's state.

# Blobs and manifests.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.bin|[0-9a-f]{32}-[0-9a-f]{32}-[0-9a-f]{16}\.json")
# Unfinished writes, locks and crash markers.
_SCRATCH_NAME = re.compile(rf"tmp\w+\{_files.TEMPORARY_SUFFIX}|[0-9a-f]{{64}}(\.lock|-[0-9a-f]{{8}}-\d+-\w+)")


class CacheFile(NamedTuple):
    """A file in the disk cache. These sort by when they were last used."""

    used: float
    size: int
    path: Path


class _KnownSize(NamedTuple):
    listed_at: float  # By `time.monotonic`.
    size: int  # The cache's size then, and what this process has added since.


_known_sizes: dict[Path, _KnownSize] = {}  # By a cache's root.


class CacheFiles:
    """The files of the disk cache at `root`, which this lists and deletes but never opens."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, function: str) -> Path:
        """Where a function's manifests are."""
        return self.root / "manifests" / hash_text(function)

    def blob_path(self, sha256: str) -> Path:
        """Where the bytes with this digest are."""
        return self.root / "blobs" / f"{sha256}.bin"

    def manifests(self, function: str, pattern: str) -> list[CacheFile]:
        """A function's manifests whose names match, most recently used first."""
        paths = self.folder(function).glob(f"{pattern}.json")
        return sorted(_files_named(_ENTRY_NAME, paths), reverse=True)

    def files(self) -> list[CacheFile]:
        """All manifests and blobs, least recently used first."""
        paths = [*self.root.glob("manifests/*/*"), *self.root.glob("blobs/*")]
        return sorted(_files_named(_ENTRY_NAME, paths))

    def note_growth(self, size: int, max_bytes: int) -> None:
        """Count `size` new bytes, and prune if that may be needed."""
        known = _known_sizes.get(self.root, _KnownSize(-math.inf, 0))
        total = known.size + size
        _known_sizes[self.root] = _KnownSize(known.listed_at, total)
        # Listing a large cache takes longer than a small compile, so skip it while there is plainly room.
        is_half_full = 2 * total > max_bytes
        if is_half_full or time.monotonic() - known.listed_at > _LISTING_EXPIRES_SECONDS:
            self.prune(max_bytes)

    def prune(self, max_bytes: int, unused_since: float = -math.inf) -> None:
        """Evict down to `max_bytes`, and whatever was last used before `unused_since`. 0 bytes evicts everything.

        Only files with names that perfkit gives are ever deleted.
        """
        files = self.files()
        total = sum(file.size for file in files)
        for file in files:
            if max_bytes != 0 and total <= max_bytes and file.used >= unused_since:
                break
            delete(file.path)
            total -= file.size
        _known_sizes[self.root] = _KnownSize(time.monotonic(), total)
        self._delete_expired_scratch()

    def _delete_expired_scratch(self) -> None:
        paths: list[Path] = []
        for folder in ("manifests/*", "blobs", "locks", CRASH_DIRECTORY):
            paths += self.root.glob(f"{folder}/*")
        for file in _files_named(_SCRATCH_NAME, paths):
            if time.time() - file.used > _SCRATCH_EXPIRES_SECONDS:
                delete(file.path)


def delete(*paths: Path) -> None:
    """Delete files. A failure is only logged, since a read-only cache still serves."""
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            _report.log.info("Cannot delete %s: %s", path, error)


def _files_named(name: re.Pattern[str], paths: Iterable[Path]) -> Iterator[CacheFile]:
    for path in paths:
        if name.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                status = path.lstat()
                yield CacheFile(status.st_mtime, status.st_size, path)


# Crash markers


class CrashedBeforeError(RuntimeError):
    """A process died while it loaded this executable, or ran it for the first time."""


class CrashMarker:
    """A file that keeps later processes from loading an executable if this one dies before `remove`."""

    def __init__(self, sha256: str) -> None:
        self._path: Path | None = None
        try:
            directory = cache_directory() / CRASH_DIRECTORY
            _files.make_private_directory(directory)
            path = directory / f"{sha256}-{_this_host()}-{os.getpid()}-{_process_start(os.getpid())}"
            path.touch(0o600)
            self._path = path
        except OSError as error:
            _report.log.info("A crash in a stored executable would go unnoticed: %s", error)

    def remove(self) -> None:
        """Say that the process has survived."""
        if self._path is not None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._path.unlink()


@contextlib.contextmanager
def crash_protection(sha256: str) -> Iterator[None]:
    """Hold a marker for an executable. Raises `CrashedBeforeError` instead if a process died holding one."""
    with contextlib.suppress(OSError):  # `CrashMarker` reports it.
        if has_crashed(sha256):
            raise CrashedBeforeError("an earlier process died while loading it or running it for the first time")
    marker = CrashMarker(sha256)
    try:
        yield
    finally:
        marker.remove()


def has_crashed(sha256: str) -> bool:
    """Whether a process lately died holding this executable's marker. Raises `OSError` without a cache directory."""
    markers = (cache_directory() / CRASH_DIRECTORY).glob(f"{sha256}-*")
    return any(_shows_a_crash(marker) for marker in markers)


def _shows_a_crash(marker: Path) -> bool:
    try:
        _, host, pid, start = marker.name.split("-")
        age = time.time() - marker.stat().st_mtime
        is_gone = age > _LONGEST_LOAD_SECONDS
        if host == _this_host():
            is_gone = _process_start(int(pid)) != start
        # The process may have removed its marker and ended in good order meanwhile.
        return is_gone and age < _MARKER_EXPIRES_SECONDS and marker.exists()
    except (FileNotFoundError, ValueError):
        return False


def _this_host() -> str:
    return hash_text(socket.gethostname())[:8]


def _process_start(pid: int) -> str | None:
    """When a process started, "0" if the system does not say, and None if it is gone.

    This tells it from an earlier process with the same id, as in a new container.
    """
    try:
        if Path("/proc/self/stat").exists():
            _, _, after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
            state, *fields = after_name.split()
            if state == "Z":  # A zombie.
                return None
            return fields[_START_TIME_FIELD]
        if os.name == "posix":
            os.kill(pid, 0)  # Sends nothing.
    except OSError:
        return None
    return "0"
