"""Remembering that a stored executable killed a process, so that restarts do not loop.

A marker exists while the executable is loaded, and during its first run. One whose process is gone means that it died
meanwhile. That may have been an ordinary kill, so the verdict lapses after a day.

The disk cache's files: manifests by function, blobs by digest, and the least recently used evicted first.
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
LAPSES_AFTER_SECONDS = 24 * 3600
# A process on another host, or in another container, cannot be looked up. No load takes this long.
_LONGEST_LOAD_SECONDS = 600


class CrashedBeforeError(RuntimeError):
    pass


def _host() -> str:
    return hash_text(socket.gethostname())[:8]


def _started(pid: int) -> str | None:
    """None if the process is gone. Otherwise what tells it from an earlier one with its id, as in a new container."""
    try:
        if Path("/proc/self/stat").exists():
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return None if state == "Z" else fields[18]
        if os.name == "posix":
            os.kill(pid, 0)  # Sends nothing.
    except OSError:
        return None
    return "0"


def _is_crash(marker: Path) -> bool:
    try:
        _, host, pid, started = marker.name.split("-")
        age = time.time() - marker.stat().st_mtime
        is_gone = _started(int(pid)) != started if host == _host() else age > _LONGEST_LOAD_SECONDS
        return is_gone and age < LAPSES_AFTER_SECONDS and marker.exists()  # It may have finished meanwhile.
    except (FileNotFoundError, ValueError):
        return False


def has_crashed(sha256: str) -> bool:
    """Raises `OSError` if there is no cache directory to tell."""
    return any(map(_is_crash, (cache_directory() / CRASH_DIRECTORY).glob(f"{sha256}-*")))


class CrashMarker:
    """If the process dies before `remove`, later ones do not load this executable."""

    def __init__(self, sha256: str) -> None:
        self._path: Path | None = None
        try:
            directory = cache_directory() / CRASH_DIRECTORY
            _files.make_private_directory(directory)
            path = directory / f"{sha256}-{_host()}-{os.getpid()}-{_started(os.getpid())}"
            path.touch(0o600)
            self._path = path
        except OSError as error:
            _report.log.info("A crash in a stored executable would go unnoticed: %s", error)

    def remove(self) -> None:
        if self._path is not None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._path.unlink()


@contextlib.contextmanager
def marked(sha256: str) -> Iterator[None]:
    """Raises `CrashedBeforeError` instead of entering if a process died with a marker for this executable."""
    with contextlib.suppress(OSError):  # `Marker` reports it.
        if has_crashed(sha256):
            raise CrashedBeforeError("an earlier process died while loading it or running it for the first time")
    marker = CrashMarker(sha256)
    try:
        yield
    finally:
        marker.remove()


_STALE_AFTER_SECONDS = LAPSES_AFTER_SECONDS
_LISTING_LASTS_SECONDS = 2

_sizes: dict[Path, tuple[float, int]] = {}  # When each cache was last listed, and its size as far as we know.

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.bin|[0-9a-f]{32}-[0-9a-f]{32}-[0-9a-f]{16}\.json")
_SCRATCH_NAME = re.compile(rf"tmp\w+\{_files.TEMPORARY_SUFFIX}|[0-9a-f]{{64}}(\.lock|-[0-9a-f]{{8}}-\d+-\w+)")


class File(NamedTuple):
    used: float
    size: int
    path: Path


class CacheFiles:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, function: str) -> Path:
        return self.root / "manifests" / hash_text(function)

    def blob_path(self, sha256: str) -> Path:
        return self.root / "blobs" / f"{sha256}.bin"

    def manifests(self, function: str, pattern: str) -> list[File]:
        """Most recently used first."""
        return sorted(_stat(self.folder(function).glob(f"{pattern}.json"), _ENTRY_NAME), reverse=True)

    def files(self) -> list[File]:
        """Manifests and blobs, least recently used first."""
        return sorted(_stat([*self.root.glob("manifests/*/*"), *self.root.glob("blobs/*")], _ENTRY_NAME))

    def note_growth(self, size: int, max_bytes: int) -> None:
        # Listing a large cache takes longer than a small compile, so skip it while there is plainly room.
        listed_at, known = _sizes.get(self.root, (-math.inf, 0))
        _sizes[self.root] = listed_at, known + size
        if 2 * (known + size) > max_bytes or time.monotonic() - listed_at > _LISTING_LASTS_SECONDS:
            self.prune(max_bytes)

    def prune(self, max_bytes: int, unused_since: float = -math.inf) -> None:
        """Only files with names that perfkit gives are ever deleted."""
        files = self.files()
        excess = sum(file.size for file in files) - max_bytes
        for file in files:
            if excess <= 0 and max_bytes and file.used >= unused_since:
                break
            delete(file.path)
            excess -= file.size
        _sizes[self.root] = time.monotonic(), max_bytes + excess
        folders = ("manifests/*", "blobs", "locks", CRASH_DIRECTORY)
        for file in _stat([path for folder in folders for path in self.root.glob(f"{folder}/*")], _SCRATCH_NAME):
            if time.time() - file.used > _STALE_AFTER_SECONDS:
                delete(file.path)


def _stat(paths: Iterable[Path], name: re.Pattern[str]) -> Iterator[File]:
    for path in paths:
        if name.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                status = path.lstat()
                yield File(status.st_mtime, status.st_size, path)


def delete(*paths: Path) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            _report.log.info("Cannot delete %s: %s", path, error)
