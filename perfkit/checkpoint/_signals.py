"""Ending a process without losing a save: SIGTERM, Ctrl-C, and the interpreter's exit.

One handler tells every checkpointer's `SignalListener` of a signal. A signal that none acts on is delivered again
when the last one closes, so none is lost. `finish_at_exit` makes the interpreter wait for the saves in flight.

In a `jax.distributed` job, SIGTERM ends no process: JAX turns the first into a notice for all ranks, and drops the
rest. There our handler takes the place of JAX's for good, posts the same notice, and also hears the later ones.
"""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import jax

from perfkit._compat import cluster, python
from perfkit._report import log
from perfkit.distributed import JOB
from perfkit.errors import CheckpointError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_listeners: weakref.WeakSet["SignalListener"] = weakref.WeakSet()
_previous_handlers: dict[int, Any] = {}  # The handlers that ours replaced.
_unanswered: set[int] = set()  # The signals that no checkpointer has acted on.
_forking = threading.local()
_notice_lock = threading.RLock()
_has_heard_notice = False
_saves_in_flight: dict["_Waitable", int] = {}  # To the id of the process that started the save.
_failed_saves: list[CheckpointError] = []
_has_exit_hook = False


class SignalListener:
    """One checkpointer's record of the signals that have come.

    One that `handles_signals` is made in the main thread. Any other hears only the SIGTERM that JAX would take.
    """

    def __init__(self, *, handles_signals: bool) -> None:
        self.handles_signals = handles_signals
        self.numbers = set(_SIGNALS) if handles_signals else {signal.SIGTERM}
        self.is_stopping = False  # It has told its loop to end.
        self._is_signalled = False
        with _notice_lock:  # Another thread may be going through them.
            _listeners.add(self)
        if handles_signals:
            for number in _SIGNALS:
                _install(number)
        elif _can_set_handlers() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # As Python sees JAX's.
            _install(signal.SIGTERM)
        if cluster.takes_sigterm():
            _hear_notice()
            JOB.join()
            JOB.unwatch(_hear_notice)
            JOB.watch(_hear_notice)
        for pending in list(_unanswered):
            self.hear(pending)

    def hear(self, number: int) -> None:
        """Note a signal, if it is one that this listener is for."""
        if number in self.numbers:
            self._is_signalled = True

    def is_signalled(self) -> bool:
        """Whether the next save should be forced."""
        return self._is_signalled

    def note_acted(self) -> None:
        """Note that a save has answered the signals so far, so they are not delivered again."""
        if cluster.takes_sigterm():
            _hear_notice()  # Heard later, it would pass for a new signal.
        _unanswered.difference_update(self.numbers)
        self.is_stopping = self.handles_signals
        self._is_signalled = self.handles_signals

    def close(self, finish_saves: Callable[[], None]) -> None:
        """Stop listening. The last that handles signals restores the handlers, and gives them what is unanswered."""
        is_last = _signal_handling_listeners() == [self]
        if is_last and _unanswered:
            finish_saves()
        with _notice_lock:
            _listeners.discard(self)
        if is_last:
            numbers = [number for number in _SIGNALS if not _stands_in_for_jax(number)]
            if _can_set_handlers():
                for number in numbers:
                    _restore(number)
            _deliver_again([number for number in numbers if number in _unanswered])
        if signal.SIGTERM in _unanswered and not _listeners:
            log.warning(
                "No save has acted on SIGTERM, which does not end a jax.distributed job. "
                "The next Checkpointer will save at once."
            )


class _Waitable(Protocol):
    """What is needed here of a `Checkpointer`."""

    def _finish_save(self) -> None: ...
    def _is_saving(self) -> bool: ...


def finish_at_exit(checkpointer: _Waitable) -> bool:
    """Make the interpreter wait for this checkpointer's save before it exits.

    Orbax loses a save that is in flight at exit, and the exit status is 0. Returns False if this cannot be arranged,
    and the caller must wait for the save itself.
    """
    global _has_exit_hook
    if not threading.main_thread().is_alive():
        return False
    if not _has_exit_hook:
        python.before_threads_stop(_at_exit)
        JOB.is_saving = lambda: any(checkpointer._is_saving() for checkpointer in list(_saves_in_flight))
        _has_exit_hook = True
    _saves_in_flight[checkpointer] = os.getpid()
    if python.STARTS_THREADS_AT_EXIT:
        return True
    return python.when_script_ends(finish_all_saves)


def note_save_finished(checkpointer: _Waitable) -> None:
    """Note that the exit need no longer wait for this checkpointer."""
    _saves_in_flight.pop(checkpointer, None)


def finish_all_saves() -> None:
    """Wait for every save that this process started. A failure is logged, and makes the exit status 1."""
    for checkpointer, process in list(_saves_in_flight.items()):
        try:
            if process == os.getpid():
                checkpointer._finish_save()
        except CheckpointError as error:
            log.error("%s", error)
            _failed_saves.append(error)


def _at_exit() -> None:
    finish_all_saves()
    if _failed_saves:  # The only way left to tell the scheduler that the last save is missing.
        python.exit_now(1)


def _signal_handling_listeners() -> list[SignalListener]:
    return [listener for listener in list(_listeners) if listener.handles_signals]


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def _install(number: int) -> None:
    if signal.getsignal(number) is _handle:
        return
    previous = signal.signal(number, _handle)
    if previous is None:  # It was not set from Python.
        previous = signal.SIG_DFL
    _previous_handlers[number] = previous


def _stands_in_for_jax(number: int) -> bool:
    """Whether our handler has replaced JAX's, and so must stay.

    Python cannot put JAX's handler back. It would set the default action, which kills one rank of the job.
    """
    return number == signal.SIGTERM and _previous_handlers.get(number) == signal.SIG_DFL and cluster.takes_sigterm()


def _handle(number: int, frame: FrameType | None) -> None:
    if _stands_in_for_jax(number):
        try:
            cluster.post_preemption_notice()  # For the program's own `reached_preemption_sync_point`.
        except jax.errors.JaxRuntimeError as error:
            log.warning("Could not tell JAX of SIGTERM: %s", error)
    elif not _signal_handling_listeners():
        # The last one was dropped, or was closed in a thread that cannot set handlers.
        _restore(number)
        signal.raise_signal(number)
        return
    # A second Ctrl-C interrupts. Schedulers repeat SIGTERM, and follow it with SIGKILL when they mean it.
    if number == signal.SIGINT:
        _restore(number)
    _tell_listeners(number)


def _tell_listeners(number: int) -> None:
    if not any(listener.is_stopping for listener in _signal_handling_listeners()):
        _unanswered.add(number)
    for listener in list(_listeners):
        listener.hear(number)


def _hear_notice() -> None:
    """Check for JAX's preemption notice. It tells of a SIGTERM to another rank, or one that JAX's handler took."""
    global _has_heard_notice
    with _notice_lock:
        if not _has_heard_notice and cluster.has_preemption_notice():
            _has_heard_notice = True
            _tell_listeners(signal.SIGTERM)


def _restore(number: int) -> None:
    if signal.getsignal(number) is _handle:
        signal.signal(number, _previous_handlers[number])


def _deliver_again(numbers: list[signal.Signals]) -> None:
    _unanswered.difference_update(numbers)
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt) and signal.SIGINT in numbers:
        numbers.remove(signal.SIGINT)
    for number in numbers:
        # It may end the process on the spot, which prints no pending exception and flushes nothing.
        log.warning("No save has acted on %s, so it is delivered now.", number.name, exc_info=error)
        for stream in sys.stdout, sys.stderr:
            if stream:
                stream.flush()
        signal.raise_signal(number)


def _before_fork() -> None:
    """Block the signals. Python drops one that reaches our handler in the child before the original one is back."""
    blocked = _SIGNALS if _previous_handlers else ()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _notice_lock
    _notice_lock = threading.RLock()
    _listeners.clear()
    _unanswered.clear()
    for number in _SIGNALS:
        _restore(number)
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
