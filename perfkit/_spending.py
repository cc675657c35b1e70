"""What each thread has spent its time on, besides training. `Monitor` and the checkpoints' ledgers read it.

The totals only grow, so a reader keeps an earlier copy and subtracts. The latest profiles wait here for a checkpoint.
"""

import threading
import time
from typing import Any, Literal

Activity = Literal["training", "compiling", "saving", "restoring", "data_wait"]
MAX_PROFILES = 4

profiles: dict[str, Any] = {}  # As JSON, by the function's name, the latest last.


class Clock:
    """One thread's seconds by activity. What other threads do meanwhile costs that thread nothing."""

    def __init__(self) -> None:
        self._totals = {"compiling": 0.0, "saving": 0.0, "restoring": 0.0, "data_wait": 0.0}
        self._activity: Activity = "training"
        self._since = 0.0  # When the activity last changed.

    def switch_to(self, activity: Activity) -> Activity:
        """Begin an activity, and return the one that ends."""
        now = time.perf_counter()
        ended = self._activity
        if ended != "training":  # That is whatever is left.
            self._totals[ended] += now - self._since
        self._activity = activity
        self._since = now
        return ended

    def totals(self) -> dict[str, float]:
        """The seconds of each activity but training, up to now. Any thread may ask."""
        totals = dict(self._totals)
        activity = self._activity
        if activity != "training":
            totals[activity] += time.perf_counter() - self._since
        return totals


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.clock = Clock()


_thread = _PerThread()


def own_clock() -> Clock:
    """The calling thread's."""
    return _thread.clock


class Spending:
    """A context whose time goes to one activity. Where such contexts are nested, the innermost gets it."""

    __slots__ = ("_activity", "_outer")

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        self._outer = _thread.clock.switch_to(self._activity)

    def __exit__(self, *exception: object) -> None:
        _thread.clock.switch_to(self._outer)


def note_profile(function: str, profile: Any) -> None:
    """Keep a function's latest profile for the next checkpoint."""
    profiles.pop(function, None)
    profiles[function] = profile
    for oldest in list(profiles)[:-MAX_PROFILES]:
        del profiles[oldest]
