"""Keeping a functional state when Ctrl-C lands after its old arrays are donated and before the caller has the new.

The caller's old array objects are then pointed at the new buffers, so its variables hold the state after the step.
Python can raise the interrupt just after a call has returned, where no `except` of ours runs. That case shows as the
result being dropped while the caller is still at the call.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from perfkit._compat import arrays


class _Handover(NamedTuple):
    donated: list[Any]  # The first is a weak reference.
    successors: list[Any]
    caller: tuple[int, int]  # The id of its frame, and the offset of the call.
    watcher: weakref.ref[Any]


_KEY = "the latest call"
_pending: dict[str, _Handover] = {}
forget = _pending.clear
# No Python code, in which an interrupt would be swallowed, runs when the caller replaces its state as usual.
_on_replaced = functools.partial(_pending.pop, _KEY)


def watch(donated: Sequence[Any], successors: Sequence[Any], caller: FrameType | None) -> None:
    """Until the caller drops `donated[0]` or makes another call. Only the main thread is ever interrupted."""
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
    forget()
