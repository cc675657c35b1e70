"""Interpreter hooks that differ between Python versions, or are private.

They cover the garbage collector, signals, the end of the process, and watching which functions are called.
"""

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

# These versions refuse to start a thread from the moment that the main script ends, even in exit hooks.
STARTS_THREADS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)
_NEVER = 2**31 - 1  # The highest threshold that the garbage collector takes.
_STOP_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(_signal, name)]

_lock = threading.Lock()
_observers: dict[int, Observer] = {}  # By thread.
_tools: dict[str, int] = {}  # The ids that perfkit has claimed in `sys.monitoring`, by purpose.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector from running within this context."""
    if not gc.isenabled():  # Another thread's pause may end now, and nothing would undo a second `disable`.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def full_collections_paused() -> Iterator[None]:
    """Let the garbage collector look only at young objects within this context. Their cycles are still freed."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # As above.
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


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
    """Run the remaining exit hooks and exit. In an exit hook, `SystemExit` no longer changes the status."""
    atexit._run_exitfuncs()
    abandon(status)


def abandon(status: int) -> None:
    """Exit without running the remaining exit hooks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def when_script_ends(callback: Callable[[], None]) -> bool:
    """Run `callback` as the main thread's outermost frame returns or raises. False if that cannot be arranged."""
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    if frame is None:
        return False
    with _lock:
        tool = _claim_tool("exit")
    if tool is None:
        return False
    outermost = frame.f_code

    def on_leave(code: CodeType, offset: int, result: Any) -> None:
        if code is outermost and sys._getframe(1).f_back is None:
            callback()

    for event in monitoring.events.PY_RETURN, monitoring.events.PY_UNWIND:
        monitoring.register_callback(tool, event, on_leave)
    monitoring.set_local_events(tool, outermost, monitoring.events.PY_RETURN)
    monitoring.set_events(tool, monitoring.events.PY_UNWIND)
    return True


def _claim_tool(purpose: str) -> int | None:
    """The id of perfkit's tool for this purpose in `sys.monitoring`, or None if none is free."""
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    if purpose in _tools:
        return _tools[purpose]
    for tool in 4, 3:  # Ids 0, 1, 2 and 5 are set aside for debuggers, coverage, profilers and optimizers.
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "perfkit")
            _tools[purpose] = tool
            return tool
    return None


@contextlib.contextmanager
def observing_calls(observer: Observer) -> Iterator[Callable[[], bool]]:
    """Show `observer` the Python calls of this thread. Yields a function that says whether it saw them all."""
    hook = _monitoring if sys.version_info >= (3, 12) else _tracing
    with hook(observer) as complete:
        yield complete


@contextlib.contextmanager
def _monitoring(observer: Observer) -> Iterator[Callable[[], bool]]:
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
    thread = threading.get_ident()

    def on_start(code: CodeType, offset: int) -> Any:
        current = _observers.get(threading.get_ident())
        if current is None or not current(sys._getframe(1)):
            return None
        if len(_observers) != 1:  # The code would be disabled for all threads.
            return None
        return monitoring.DISABLE

    with _lock:
        outer = _observers.get(thread)
        tool = _claim_tool("calls")
        if tool is not None:
            monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
            _observers[thread] = observer
            monitoring.set_events(tool, monitoring.events.PY_START)
            monitoring.restart_events()  # Earlier observers have disabled code that this one has not seen.
    try:
        yield lambda: tool is not None
    finally:
        with _lock:
            if outer is not None:
                _observers[thread] = outer
                monitoring.restart_events()
            elif _observers.pop(thread, None) is not None and not _observers:
                monitoring.set_events(tool, 0)


@contextlib.contextmanager
def _tracing(observer: Observer) -> Iterator[Callable[[], bool]]:
    ignored: dict[int, CodeType] = {}

    def hook(frame: FrameType, event: str, arg: Any) -> None:
        if event != "call":
            return
        code = frame.f_code
        if id(code) not in ignored and observer(frame):
            ignored[id(code)] = code

    # A trace function that returns None hears of calls only, so it is the cheaper of the two hooks.
    # A debugger or a coverage tool may hold it.
    current: Callable[[], Any] = sys.gettrace
    install: Callable[[Any], None] = sys.settrace
    if current() is not None:
        current = sys.getprofile
        install = sys.setprofile
    if current() is not None:
        yield lambda: False
        return
    install(hook)
    try:
        yield lambda: current() is hook
    finally:
        if current() is hook:
            install(None)
