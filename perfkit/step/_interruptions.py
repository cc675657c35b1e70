"""Keeping the state whole when something comes between the donation of its old arrays and the arrival of the new.

Ctrl-C and a functional state: the caller's old array objects are pointed at the new buffers, so its variables hold the
state after the step. Python can raise the interrupt just after a call has returned, where no `except` of ours runs.
That case shows as the result being dropped while the caller is still at the call.

Other threads and NNX variables: from the check that nobody else holds an array until the new one is written back, the
array is on `Loan`. Its variable is empty, and a read of it waits. Flax has no hook for that, so its
`Variable.__getattr__`, which an empty slot leads to, is wrapped.
"""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from perfkit._compat import arrays, nnx
from perfkit.fingerprint import standing_in


class _Handover(NamedTuple):
    donated: list[Any]  # The first is a weak reference.
    successors: list[Any]
    caller: tuple[int, int]  # The id of its frame, and the offset of the call.
    watcher: weakref.ref[Any]


_KEY = "the latest call"
_pending: dict[str, _Handover] = {}
forget_result = _pending.clear
# No Python code, in which an interrupt would be swallowed, runs when the caller replaces its state as usual.
_on_replaced = functools.partial(_pending.pop, _KEY)


def watch_result(donated: Sequence[Any], successors: Sequence[Any], caller: FrameType | None) -> None:
    """Be ready to `hand_back`, until the caller drops `donated[0]` or makes another call.

    Only the main thread is ever interrupted.
    """
    if caller is None or threading.current_thread() is not threading.main_thread():
        return
    if type(donated[0]) is not arrays.ConcreteArray:  # As a counter is in the first call, when it is a Python int.
        pairs = [pair for pair in zip(donated, successors, strict=True) if type(pair[0]) is arrays.ConcreteArray]
        if not pairs:
            return
        donated, successors = zip(*pairs, strict=True)
    _pending[_KEY] = _Handover(
        donated=[weakref.ref(donated[0], _on_replaced), *donated[1:]],
        successors=[arrays.alias(successors[0]), *successors[1:]],
        caller=(id(caller), caller.f_lasti),
        watcher=weakref.ref(successors[0], _on_result_dropped),
    )


def hand_back() -> None:
    """Give the latest call's caller the new state in the place of the old."""
    handover = _pending.pop(_KEY, None)
    if handover is None or threading.current_thread() is not threading.main_thread():
        return
    donated = [handover.donated[0](), *handover.donated[1:]]
    for old, new in zip(donated, handover.successors, strict=True):
        if type(old) is arrays.ConcreteArray and old.is_deleted():
            arrays.revive(old, new)


def _on_result_dropped(_: weakref.ref[Any]) -> None:
    handover = _pending.get(_KEY)
    frame = sys._getframe().f_back
    if handover is not None and frame is not None and (id(frame), frame.f_lasti) == handover.caller:
        hand_back()
    forget_result()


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
    _patches.enter_context(standing_in(nnx.variable_type(), "__getattr__", wrap))
