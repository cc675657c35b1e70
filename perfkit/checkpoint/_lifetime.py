"""Finishing the saves in flight when the process ends."""

import os
import threading
from typing import Protocol

from perfkit._compat import python
from perfkit._report import log
from perfkit.distributed import JOB
from perfkit.errors import CheckpointError


class _Waitable(Protocol):
    def _finish_save(self) -> None: ...
    def _is_saving(self) -> bool: ...


_saving: dict[_Waitable, int] = {}  # To the id of the process that started the save.
_failures: list[CheckpointError] = []
_is_registered = False


def finish_at_exit(checkpointer: _Waitable) -> bool:
    """Orbax loses a save that is in flight when the interpreter exits, and the exit status is 0.

    Returns False if the caller must wait for the save itself.
    """
    global _is_registered
    if not threading.main_thread().is_alive():
        return False
    if not _is_registered:
        python.before_threads_stop(_at_exit)
        JOB.is_saving = lambda: any(checkpointer._is_saving() for checkpointer in list(_saving))
        _is_registered = True
    _saving[checkpointer] = os.getpid()
    return python.STARTS_THREADS_AT_EXIT or python.when_script_ends(finish_all)


def finished(checkpointer: _Waitable) -> None:
    _saving.pop(checkpointer, None)


def finish_all() -> None:
    for checkpointer, process in list(_saving.items()):
        try:
            if process == os.getpid():
                checkpointer._finish_save()
        except CheckpointError as error:
            log.error("%s", error)
            _failures.append(error)


def _at_exit() -> None:
    finish_all()
    if _failures:  # The only way left to tell the scheduler that the last save is missing.
        python.exit_now(1)
