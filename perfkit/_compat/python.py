"""Interpreter hooks that differ between Python versions, or are private."""

import _signal  # type: ignore[import-not-found]
import atexit
import concurrent.futures.thread  # noqa: F401 - its exit hook must be registered before ours
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

# Called with the frame of a function that is starting. It returns True if it need not hear of that
# code again.
Observer = Callable[[FrameType], bool]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():  # Another thread's pause may end now, and nothing would undo a second `disable`.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


_STOP_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(_signal, name)]


def can_be_interleaved() -> bool:
    """Whether other Python code could run in the middle of a call: a thread, or a handler for a signal to stop."""
    if threading.active_count() > 1:
        return True
    handlers = map(_signal.getsignal, _STOP_SIGNALS)  # `signal.getsignal` takes ten times as long.
    return any(callable(handler) and handler is not _signal.default_int_handler for handler in handlers)


def before_threads_stop(callback: Callable[[], None]) -> None:
    """Run `callback` at exit while thread pools still accept work, which they do not under `atexit`."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def exit_now(status: int) -> None:
    """From an exit hook, where raising `SystemExit` no longer changes the status."""
    atexit._run_exitfuncs()
    abandon(status)


def abandon(status: int) -> None:
    """Exit without running the remaining exit hooks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


# These versions refuse to start a thread from the moment that the main script ends, even in exit hooks.
STARTS_THREADS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)
_exit_tool: list[int] = []


def when_script_ends(callback: Callable[[], None]) -> bool:
    """Run `callback` as the main thread's outermost frame returns or raises. False if that cannot be arranged."""
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    with _lock:
        if frame is None or not _claim_tool(_exit_tool):
            return False
    outermost = frame.f_code

    def on_leave(code: CodeType, offset: int, result: Any) -> None:
        if code is outermost and sys._getframe(1).f_back is None:
            callback()

    for event in monitoring.events.PY_RETURN, monitoring.events.PY_UNWIND:
        monitoring.register_callback(_exit_tool[0], event, on_leave)
    monitoring.set_local_events(_exit_tool[0], outermost, monitoring.events.PY_RETURN)
    monitoring.set_events(_exit_tool[0], monitoring.events.PY_UNWIND)
    return True


def _claim_tool(claimed: list[int]) -> bool:
    """Ids 0, 1, 2 and 5 are set aside for debuggers, coverage, profilers and optimizers."""
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    if not claimed and (free := [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]):
        monitoring.use_tool_id(free[0], "perfkit")
        claimed.append(free[0])
    return bool(claimed)


@contextlib.contextmanager
def observing_calls(observer: Observer) -> Iterator[Callable[[], bool]]:
    """Show `observer` the Python calls of this thread. Yields a function that says whether it saw them all."""
    hook = _monitoring if sys.version_info >= (3, 12) else _tracing
    with hook(observer) as complete:
        yield complete


_observers: dict[int, Observer] = {}
_tool: list[int] = []
_lock = threading.Lock()


@contextlib.contextmanager
def _monitoring(observer: Observer) -> Iterator[Callable[[], bool]]:
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    thread = threading.get_ident()

    def on_start(code: CodeType, offset: int) -> Any:
        current = _observers.get(threading.get_ident())
        if current is None or not current(sys._getframe(1)):
            return None
        return monitoring.DISABLE if len(_observers) == 1 else None  # It would be disabled for all threads.

    with _lock:
        outer = _observers.get(thread)
        if _claim_tool(_tool):
            monitoring.register_callback(_tool[0], monitoring.events.PY_START, on_start)
            _observers[thread] = observer
            monitoring.set_events(_tool[0], monitoring.events.PY_START)
            monitoring.restart_events()  # Earlier observers have disabled code that this one has not seen.
    try:
        yield lambda: bool(_tool)
    finally:
        with _lock:
            if outer is not None:
                _observers[thread] = outer
                monitoring.restart_events()
            elif _observers.pop(thread, None) is not None and not _observers:
                monitoring.set_events(_tool[0], 0)


@contextlib.contextmanager
def _tracing(observer: Observer) -> Iterator[Callable[[], bool]]:
    ignored: dict[int, CodeType] = {}

    def hook(frame: FrameType, event: str, arg: Any) -> None:
        if event == "call" and id(code := frame.f_code) not in ignored and observer(frame):
            ignored[id(code)] = code

    # A trace function that returns None hears of calls only, so it is the cheaper of the two hooks.
    # A debugger or a coverage tool may hold it.
    current, install = (sys.gettrace, sys.settrace) if sys.gettrace() is None else (sys.getprofile, sys.setprofile)
    if current() is not None:
        yield lambda: False
        return
    install(hook)
    try:
        yield lambda: current() is hook
    finally:
        if current() is hook:
            install(None)
