"""SIGTERM and Ctrl-C, shared among all checkpointers that handle signals. None is lost."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from perfkit._report import log

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_listeners: weakref.WeakSet["Listener"] = weakref.WeakSet()
_previous: dict[int, Any] = {}  # The handlers that ours replaced.
_unanswered: set[int] = set()  # The signals that no checkpointer has acted on.
_forking = threading.local()


class Listener:
    """Make it in the main thread."""

    def __init__(self) -> None:
        self.is_signalled = bool(_unanswered)
        self.has_acted = False
        _listeners.add(self)
        for number in _SIGNALS:
            if signal.getsignal(number) is not _handle:
                _previous[number] = signal.signal(number, _handle) or signal.SIG_DFL

    def note_acted(self) -> None:
        self.has_acted = True
        _unanswered.clear()

    def close(self, finish_saves: Callable[[], None]) -> None:
        """The last one puts the handlers back, and hands them any signal that was not acted on."""
        if _unanswered and len(_listeners) == 1:
            finish_saves()
        _listeners.discard(self)
        if _listeners:
            return
        if threading.current_thread() is threading.main_thread():
            _restore_all()
        _deliver_again()


def _handle(number: int, frame: FrameType | None) -> None:
    listeners = list(_listeners)
    # A second Ctrl-C interrupts. Schedulers repeat SIGTERM, and follow it with SIGKILL when they mean it.
    if number == signal.SIGINT or not listeners:
        _restore(number)
    if not listeners:  # The last one was dropped, or was closed in a thread that cannot set handlers.
        signal.raise_signal(number)
        return
    for listener in listeners:
        listener.is_signalled = True
    if not any(listener.has_acted for listener in listeners):
        _unanswered.add(number)


def _restore(number: int) -> None:
    if signal.getsignal(number) is _handle:
        signal.signal(number, _previous[number])


def _restore_all() -> None:
    for number in _SIGNALS:
        _restore(number)


def _deliver_again() -> None:
    numbers = [number for number in _SIGNALS if number in _unanswered]
    _unanswered.clear()
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt) and signal.SIGINT in numbers:
        numbers.remove(signal.SIGINT)
    for number in numbers:
        # It may end the process on the spot, which prints no pending exception and flushes nothing.
        log.warning("No save has acted on %s, so it is delivered now.", number.name, exc_info=error)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        signal.raise_signal(number)


def _before_fork() -> None:
    """Python drops a signal that reaches our handler in the child before the original one is back."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _previous else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _listeners.clear()
    _unanswered.clear()
    _restore_all()
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
