"""Steps that were begun and not committed: the debris of a killed job, or a live job's save in flight.

With the lock, they are all debris. Where the storage has no locks, a writer keeps changing a lease beside its step,
and debris is what has not changed since this job opened the directory.
"""

import itertools
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from perfkit._compat import orbax
from perfkit._compat.orbax_manager import Manager
from perfkit._report import log

RENEWAL_SECONDS = 2.0
_PATIENCE = 5  # Renewals that a lease may miss.
_LEASE_SUFFIX = f"{orbax.TEMPORARY_SUFFIX}-lease"
_NUMBER = re.compile(r".*?([0-9]{1,30})")


class Unfinished:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._opened_at = time.monotonic()
        self._at_opening = self._contents()
        self._own: Any = None  # The step that this job began last.
        self._lease: _Lease | None = None

    def debris(self, *, is_alone: bool) -> list[Any]:
        """`is_alone` if the lock keeps other jobs out."""
        if is_alone:
            return self.find()
        if any(_LEASE_SUFFIX in name for name, _ in self._at_opening):
            time.sleep(max(0, self._opened_at + _PATIENCE * RENEWAL_SECONDS - time.monotonic()))
        return self.find() if self._contents() == self._at_opening else []

    def begin(self, step: int, *, is_alone: bool) -> None:
        """Raises `FileExistsError` if something has the step's name. Orbax would delete that."""
        self.end()
        path = self._manager.new_path_of(step)
        try:
            self._lease = None if is_alone else _Lease(path.with_name(path.name + _LEASE_SUFFIX))
        except FileExistsError:
            raise FileExistsError(f"another job has begun {path}") from None
        for taken in path, _temporary(path):
            if taken.exists():
                self.end()
                raise FileExistsError(f"{taken} is in the way. Has another job begun it?")
        self._own = path

    def end(self, *, is_committed: bool = False) -> None:
        """Once the save that `begin` announced is over. What it wrote is removed if it failed."""
        path, self._own = self._own, None
        if path is not None and not is_committed:
            for leftover in _temporary(path), path:
                if leftover.is_dir() and not self._manager.is_finished(leftover):
                    remove(leftover)
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.end()

    def find(self) -> list[Any]:
        directory = self._manager.directory
        listed = {self._manager.new_path_of(step).name for step in self._manager.all_steps()}
        others = [path for path in directory.iterdir() if path.name not in listed] if directory.exists() else []
        return sorted(filter(self._is_unfinished, others))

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
        try:
            return {entry for path in self.find() for entry in _walk(path)}
        except FileNotFoundError:  # Someone is at work there.
            return {("", time.monotonic())}


def number_of(path: Any) -> int:
    return int(_NUMBER.findall(path.name)[-1])


def lacks_only_its_marker(path: Any) -> bool:
    """As a step does that was copied without that file. It is too good to delete."""
    try:
        return orbax.TEMPORARY_SUFFIX not in path.name and orbax.is_committed(path) and orbax.may_be_whole(path)
    except ValueError:  # Its metadata was cut short.
        return False


def _temporary(path: Any) -> Any:
    return path.with_name(path.name + orbax.TEMPORARY_SUFFIX)


def _walk(path: Any) -> Iterator[tuple[str, Any]]:
    if not path.is_dir():
        status = path.stat()
        yield str(path), (status.length, status.mtime)
        return
    yield str(path), None
    for child in path.iterdir():
        yield from _walk(child)


def remove(path: Any) -> None:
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
        remove(self._folder)
