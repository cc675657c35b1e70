"""Threads that trace and compile candidates in parallel.

Neither a trace nor a compile can be interrupted. So each runs in a daemon thread, which a search abandons when its
time limit is reached.
"""

import atexit
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from perfkit.timing import Deadline

_T = TypeVar("_T")
_live: set["Task[Any]"] = set()
_EXIT_SECONDS = 5
_POLL_SECONDS = 0.005
UNCOMPILED = "time ran out before it was compiled"
_BUILDING_SHARE = 0.75  # Of a time limit. The rest is for timing.


class OutOfTime(Exception):
    """The search's own limit ended this, so more time might let it finish."""


class SlowCompile(Exception):
    """A candidate took longer than `max_compilation_time_seconds` to trace and compile."""

    def __init__(self, limit: float) -> None:
        super().__init__(f"it was not compiled within max_compilation_time_seconds={limit:g}")
        self.limit = limit


@functools.cache
def _wait_at_exit() -> None:
    """Have the interpreter wait for abandoned tasks at its exit.

    A thread that is inside XLA then takes the process down. A compile does end, so it gets all the time that it needs.
    """

    def wait() -> None:
        patience = Deadline(_EXIT_SECONDS)
        for task in list(_live):
            task.wait(math.inf if task.is_compiling() else patience.left())

    atexit.register(wait)


class Task(Generic[_T]):
    """A function that runs in a new thread, and so outside every JAX transformation of the caller's."""

    def __init__(self, work: Callable[[], _T], is_compiling: Callable[[], bool] = lambda: False) -> None:
        self.is_compiling = is_compiling
        self._value: Any = None
        self._error: BaseException | None = None
        self._done = threading.Event()
        self.began = time.perf_counter()
        _wait_at_exit()
        _live.add(self)
        threading.Thread(target=self._run, args=(work,), name="perfkit tuning", daemon=True).start()

    def _run(self, work: Callable[[], _T]) -> None:
        try:
            self._value = work()
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            self._error = error
        _live.discard(self)
        self._done.set()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for at most `seconds`, and return whether it has ended."""
        if seconds > threading.TIMEOUT_MAX:
            return self._done.wait()
        return self._done.wait(seconds)

    def result(self) -> _T:
        """Wait for the function, and return its result or raise its error."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


def build_all(
    tracers: Mapping[str, Callable[[], Callable[[], _T]]],
    workers: int,
    limit: float,
    deadline: Deadline,
    on_done: Callable[[], None],
) -> dict[str, _T | Exception]:
    """Trace and compile every candidate, and return each one's program or error.

    Each of `tracers` traces, and returns a function that compiles. Both together may take `limit` seconds.
    Users' code need not be thread-safe, so one traces at a time, unless it holds up the rest for too long.
    """
    waiting = list(tracers)
    running: dict[str, Task[_T]] = {}
    outcomes: dict[str, _T | Exception] = {}
    workers = min(workers, os.cpu_count() or 1)
    patience = deadline.left() / (2 * len(tracers) + 2)  # How long one trace may hold up the next.
    timing_reserve = 0.0
    if deadline.seconds < math.inf:
        timing_reserve = (1 - _BUILDING_SHARE) * deadline.left()

    def start(name: str) -> None:
        traced = threading.Event()

        def work() -> _T:
            finish = tracers[name]()
            if name in outcomes or deadline.left() <= 0:  # It has been abandoned meanwhile.
                raise OutOfTime(UNCOMPILED)
            traced.set()
            return finish()

        running[name] = Task(work, is_compiling=traced.is_set)

    while waiting or running:
        now = time.perf_counter()
        for name, task in list(running.items()):
            if task.wait(0) or now - task.began > limit:
                outcomes[name] = _outcome(running.pop(name), limit)
                on_done()
        has_program = not all(isinstance(outcome, Exception) for outcome in outcomes.values())
        if deadline.left() <= (timing_reserve if has_program else 0):
            break
        is_tracing = any(not task.is_compiling() and now - task.began < patience for task in running.values())
        compiling = sum(task.is_compiling() for task in running.values())
        if waiting and not is_tracing and compiling < workers:
            start(waiting.pop(0))
        elif running:
            time.sleep(_POLL_SECONDS)
    return {name: outcomes.setdefault(name, OutOfTime(UNCOMPILED)) for name in tracers}


def _outcome(task: Task[_T], limit: float) -> _T | Exception:
    if not task.wait(0):
        return SlowCompile(limit)
    try:
        return task.result()
    except Exception as error:  # noqa: BLE001 - any failure of a candidate is kept and reported
        return error
