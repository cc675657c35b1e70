"""Keeping a run to one writing job, and clearing away the steps that a killed job left unfinished.

`WriterLock` is a file lock, which the system frees when the process dies. With it, every step that was begun and not
committed is debris. Where the storage has no locks, such a step may be a live job's save in flight. There a writer
keeps changing a lease beside its step, and debris is what has not changed since this job opened the directory.
"""

import errno
import itertools
import os
import re
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from perfkit._compat import orbax
from perfkit._compat.orbax_manager import Manager
from perfkit._report import log
from perfkit._text import printable
from perfkit.errors import CheckpointError

if sys.platform != "win32":
    import fcntl

LOCK_FILE = ".perfkit-lock"
_NO_LOCK_ERRORS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
RENEWAL_SECONDS = 2.0
_MAX_MISSED_RENEWALS = 5  # Renewals that a lease may miss.
_LEASE_SUFFIX = f"{orbax.TEMPORARY_SUFFIX}-lease"
_NUMBER = re.compile(r".*?([0-9]{1,30})")

_holders: weakref.WeakValueDictionary[str, "WriterLock"] = weakref.WeakValueDictionary()  # By directory.
_holders_lock = threading.RLock()
_serial_numbers = itertools.count()


class WriterLock:
    """The right to write to a run. Other jobs are refused, and within a process a newer lock takes over."""

    def __init__(self, directory: str, finish_saving: Callable[[], None]) -> None:
        """`finish_saving` is called before a newer lock of this process takes over."""
        self._directory = directory
        self._has_files = "://" not in directory and sys.platform != "win32"
        self._key = os.path.realpath(directory) if self._has_files else directory
        self._file = os.path.join(self._key, LOCK_FILE)
        self._finish_saving = finish_saving
        self._serial_number = next(_serial_numbers)
        self._close_file: weakref.finalize[..., WriterLock] | None = None

    def is_held(self) -> bool:
        """Whether this is the process's current lock on its directory."""
        return _holders.get(self._key) is self

    def excludes_other_jobs(self) -> bool:
        """Whether a file lock is held. It is not where the storage has no locks."""
        return self._close_file is not None

    def acquire(self, *, locks_storage: bool) -> None:
        """Take the lock, or raise `CheckpointError`. Of a job's ranks, one `locks_storage` for all."""
        with _holders_lock:
            holder = _holders.get(self._key)
            if holder is self:
                return
            if holder is not None and holder._serial_number > self._serial_number:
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
        """Give up the lock, if it is held."""
        with _holders_lock:
            if not self.is_held():
                return
            if self._close_file is not None:
                _remove_lock_file(self._file)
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
                written = os.read(descriptor, 200).decode(errors="replace")
                owner = printable(written) or "unknown"
                close()
                raise CheckpointError(
                    f"Another job ({owner}) is writing to {self._directory}. Stop it, or train in another directory."
                ) from None
            except OSError as error:
                close()
                if error.errno not in _NO_LOCK_ERRORS:
                    raise
                _remove_lock_file(self._file)
                log.info("%s has no locks (%s), so other jobs are kept out one step at a time.", self._directory, error)
                return
            # The last holder may have removed this file just before it let go.
            if os.path.exists(self._file) and os.path.samestat(os.fstat(descriptor), os.stat(self._file)):
                self._close_file = close
            else:
                close()
        self._write_owner(descriptor)

    def _write_owner(self, descriptor: int) -> None:
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:  # A full disk, on which the save may yet make room.
            log.info("Cannot name this process in %s: %s", self._file, error)


def _remove_lock_file(file: str) -> None:
    try:
        os.unlink(file)
    except OSError as error:
        log.info("The lock file stays, which is harmless: %s", error)


def _forget_inherited() -> None:
    """Drop the locks in a forked child. A data worker that outlives its job would keep the next job out."""
    global _holders_lock
    _holders_lock = threading.RLock()
    for lock in list(_holders.values()):
        lock._forget()


class UnfinishedSteps:
    """The steps that were begun and not committed, by this job or by another."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._opened_at = time.monotonic()
        self._at_opening = self._contents()
        self._own: Any = None  # The step that this job began last.
        self._lease: _Lease | None = None

    def debris(self, *, is_alone: bool) -> list[Any]:
        """List the unfinished steps that no live job is writing. `is_alone` if the lock keeps other jobs out."""
        if is_alone:
            return self.find()
        if any(_LEASE_SUFFIX in name for name, _ in self._at_opening):
            lease_expiry = self._opened_at + _MAX_MISSED_RENEWALS * RENEWAL_SECONDS
            time.sleep(max(0, lease_expiry - time.monotonic()))
        if self._contents() != self._at_opening:
            return []
        return self.find()

    def begin(self, step: int, *, is_alone: bool) -> None:
        """Announce a save. Raises `FileExistsError` if something has the step's name, as Orbax would delete it."""
        self.end()
        path = self._manager.new_path_of(step)
        if not is_alone:
            try:
                self._lease = _Lease(path.with_name(path.name + _LEASE_SUFFIX))
            except FileExistsError:
                raise FileExistsError(f"another job has begun {path}") from None
        for taken in path, _temporary_path(path):
            if taken.exists():
                self.end()
                raise FileExistsError(f"{taken} is in the way. Has another job begun it?")
        self._own = path

    def end(self, *, is_committed: bool = False) -> None:
        """Clean up after the save that `begin` announced. What it wrote is removed if it failed."""
        path = self._own
        self._own = None
        if path is not None and not is_committed:
            for leftover in _temporary_path(path), path:
                if leftover.is_dir() and not self._manager.is_finished(leftover):
                    remove_unfinished(leftover)
        lease = self._lease
        self._lease = None
        if lease is not None:
            lease.end()

    def find(self) -> list[Any]:
        """List the paths of all unfinished steps, whoever began them."""
        directory = self._manager.directory
        listed = {self._manager.new_path_of(step).name for step in self._manager.all_steps()}
        if not directory.exists():
            return []
        others = [path for path in directory.iterdir() if path.name not in listed]
        return sorted(path for path in others if self._is_unfinished(path))

    def _is_unfinished(self, path: Any) -> bool:
        name, suffix, _ = path.name.partition(orbax.TEMPORARY_SUFFIX)
        number = _NUMBER.fullmatch(name)
        if number is None or self._manager.new_path_of(int(number[1])).name != name or not path.is_dir():
            return False
        if suffix:
            return True
        # On an object store a step is written under its final name, and a marker file commits it.
        is_orbaxs = orbax.looks_like_a_step(path) or all(item.name == "perfkit" for item in path.iterdir())
        return is_orbaxs and not self._manager.is_finished(path)

    def _contents(self) -> set[tuple[str, Any]]:
        """A listing of the unfinished steps that changes whenever something is written to them."""
        entries: set[tuple[str, Any]] = set()
        try:
            for path in self.find():
                entries.update(_list_files(path))
        except FileNotFoundError:  # Another job is writing there, so this listing must equal no other.
            return {("", time.monotonic())}
        return entries


def step_number(path: Any) -> int:
    """The number in the name of a step's directory."""
    return int(_NUMBER.findall(path.name)[-1])


def lacks_only_its_marker(path: Any) -> bool:
    """Whether a step looks whole, as if copied without its commit marker. Such a step is never deleted."""
    try:
        return orbax.TEMPORARY_SUFFIX not in path.name and orbax.is_committed(path) and orbax.may_be_whole(path)
    except ValueError:  # Its metadata was cut short.
        return False


def _temporary_path(path: Any) -> Any:
    return path.with_name(path.name + orbax.TEMPORARY_SUFFIX)


def _list_files(path: Any) -> Iterator[tuple[str, Any]]:
    """Yield every path under `path`, and for a file also its size and time of change."""
    if not path.is_dir():
        status = path.stat()
        yield str(path), (status.length, status.mtime)
        return
    yield str(path), None
    for child in path.iterdir():
        yield from _list_files(child)


def remove_unfinished(path: Any) -> None:
    """Delete an unfinished step or its lease. A failure is only logged."""
    try:
        path.rmtree()
    except OSError as error:
        log.warning("Cannot remove the unfinished checkpoint %s: %s", path, error)


class _Lease:
    """A folder that only one job can make, and in which that job keeps rewriting a file."""

    def __init__(self, folder: Any) -> None:
        if folder.exists():  # On an object store, `mkdir` does nothing and never fails.
            raise FileExistsError(folder)
        folder.mkdir(parents=True)
        self._folder = folder
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="perfkit-lease", daemon=True)
        self._thread.start()

    def _renew(self) -> None:
        for count in itertools.count():
            try:
                (self._folder / "renewals").write_text("." * count)
            except OSError as error:
                log.info("Cannot renew %s: %s", self._folder, error)
            if self._is_over.wait(RENEWAL_SECONDS):
                return

    def end(self) -> None:
        self._is_over.set()
        self._thread.join()
        remove_unfinished(self._folder)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_inherited)
