"""Remembering that a stored executable killed a process, so that restarts do not loop.

A marker exists while the executable is loaded, and during its first run. One whose process is gone means that it died
meanwhile. That may have been an ordinary kill, so the verdict lapses after a day.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from perfkit import _report
from perfkit._text import hash_text
from perfkit.cache import _files, _settings

DIRECTORY = "loading"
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
    return any(map(_is_crash, (_settings.directory() / DIRECTORY).glob(f"{sha256}-*")))


class Marker:
    """If the process dies before `remove`, later ones do not load this executable."""

    def __init__(self, sha256: str) -> None:
        self._path: Path | None = None
        try:
            directory = _settings.directory() / DIRECTORY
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
    marker = Marker(sha256)
    try:
        yield
    finally:
        marker.remove()
