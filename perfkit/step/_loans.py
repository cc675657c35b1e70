"""Keeping other threads from reading an NNX variable while its array is with an executable.

From the check that nobody else holds the array until the new one is written back, the variable is empty, and a read
of it waits. Flax has no hook for that, so its `Variable.__getattr__`, which an empty slot leads to, is wrapped.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perfkit._compat import nnx
from perfkit.cache import _stand_ins

# For so long after a read had to wait, steps donate copies. Otherwise a reader would wait a step for each variable.
_PAUSE_SECONDS = 2.0

_open: list["Loan"] = []
_readers: list[None] = []  # An entry for each read that is waiting.
_paused_until = 0.0
_patches = contextlib.ExitStack()


class Loan:
    """The arrays of `variables`, for one call. Always `end` it."""

    __slots__ = ("_lock", "_thread", "_variables", "settle")

    def __init__(self, variables: Sequence[Any], settle: Callable[[], Any]) -> None:
        """`settle` fills the variables at once. A signal handler that reads one cannot wait for its own thread."""
        self._variables = variables
        self.settle = settle
        self._thread = threading.get_ident()
        self._lock = threading.Lock()

    def begin(self) -> bool:
        """Whether the variables were emptied. If not, another thread is using them, and they stay as they are."""
        _wrap_reads()
        self._lock.acquire()
        _open.append(self)
        if _readers or time.monotonic() < _paused_until:
            return False
        try:
            nnx.empty(self._variables)
        except AttributeError:  # Another step has one of them.
            self.settle()
            return False
        return True

    def end(self) -> None:
        if self in _open:
            _open.remove(self)
            self._lock.release()

    def wait(self) -> None:
        if self._thread == threading.get_ident():
            self.settle()
        else:
            with self._lock:
                pass


@contextlib.contextmanager
def _without_loans() -> Iterator[None]:
    global _paused_until
    _readers.append(None)  # First, so that no new loan begins unseen.
    try:
        for loan in list(_open):
            loan.wait()
        yield
    finally:
        _paused_until = time.monotonic() + _PAUSE_SECONDS
        _readers.pop()


@functools.cache
def _wrap_reads() -> None:
    wrap = functools.partial(nnx.waiting_when_empty, filled=_without_loans)
    _patches.enter_context(_stand_ins.standing_in(nnx.variable_type(), "__getattr__", wrap))
