"""The lock that makes one job the only writer of a run. The system frees it when the process dies."""

import errno
import itertools
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable

from perfkit._report import log
from perfkit._text import printable
from perfkit.errors import CheckpointError

if sys.platform != "win32":
    import fcntl

FILE = ".perfkit-lock"
_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}

_holders: weakref.WeakValueDictionary[str, "WriterLock"] = weakref.WeakValueDictionary()  # By directory.
_changing = threading.RLock()
_births = itertools.count()


class WriterLock:
    def __init__(self, directory: str, finish_saving: Callable[[], None]) -> None:
        """`finish_saving` is called before a newer lock of this process takes over."""
        self._directory = directory
        self._has_files = "://" not in directory and sys.platform != "win32"
        self._key = os.path.realpath(directory) if self._has_files else directory
        self._file = os.path.join(self._key, FILE)
        self._finish_saving = finish_saving
        self._birth = next(_births)
        self._close_file: weakref.finalize[..., WriterLock] | None = None

    def is_held(self) -> bool:
        return _holders.get(self._key) is self

    def excludes_other_jobs(self) -> bool:
        """False where the storage has no locks."""
        return self._close_file is not None

    def acquire(self, *, locks_storage: bool) -> None:
        """Of a job's ranks, one `locks_storage` for all."""
        with _changing:
            holder = _holders.get(self._key)
            if holder is self:
                return
            if holder is not None and holder._birth > self._birth:
                raise CheckpointError(
                    f"A newer Checkpointer of this process has taken over {self._directory}. Save with that one."
                )
            if holder is not None:
                holder._finish_saving()
                holder.release()
            if locks_storage and self._has_files:
                self._lock_file()
            _holders[self._key] = self

    def release(self) -> None:
        with _changing:
            if not self.is_held():
                return
            if self._close_file is not None:
                _remove(self._file)
            self._forget()

    def _forget(self) -> None:
        del _holders[self._key]
        if self._close_file is not None:
            self._close_file()
            self._close_file = None

    def _lock_file(self) -> None:
        os.makedirs(self._key, exist_ok=True)
        while self._close_file is None:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            close = weakref.finalize(self, os.close, descriptor)
            close.atexit = False
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                owner = printable(os.read(descriptor, 200).decode(errors="replace")) or "unknown"
                close()
                raise CheckpointError(
                    f"Another job ({owner}) is writing to {self._directory}. Stop it, or train in another directory."
                ) from None
            except OSError as error:
                close()
                if error.errno not in _UNSUPPORTED:
                    raise
                _remove(self._file)
                log.info("%s has no locks (%s), so other jobs are kept out one step at a time.", self._directory, error)
                return
            # The last holder may have removed this file just before it let go.
            if os.path.exists(self._file) and os.path.samestat(os.fstat(descriptor), os.stat(self._file)):
                self._close_file = close
            else:
                close()
        self._sign(descriptor)

    def _sign(self, descriptor: int) -> None:
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:  # A full disk, on which the save may yet make room.
            log.info("Cannot name this process in %s: %s", self._file, error)


def _remove(file: str) -> None:
    try:
        os.unlink(file)
    except OSError as error:
        log.info("The lock file stays, which is harmless: %s", error)


def _forget_inherited() -> None:
    """A data worker that outlives its job would otherwise keep the next job out."""
    global _changing
    _changing = threading.RLock()
    for lock in list(_holders.values()):
        lock._forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_inherited)
