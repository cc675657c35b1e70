"""What this process has spent its time on, besides training. `Monitor` and the checkpoints' ledgers read it.

The totals only grow, so a reader keeps an earlier copy and subtracts. The latest profiles wait here for a checkpoint.
"""

import threading
import time
from typing import Any, Literal

Activity = Literal["training", "compiling", "saving", "restoring", "data_wait"]
MAX_PROFILES = 4

_totals: dict[str, float] = {"compiling": 0.0, "saving": 0.0, "restoring": 0.0, "data_wait": 0.0}
profiles: dict[str, Any] = {}  # As JSON, by the function's name, the latest last.


class _Innermost(threading.local):
    activity: Activity = "training"
    since = 0.0


_innermost = _Innermost()


class Spending:
    """A context whose time goes to one activity. Where such contexts are nested, the innermost gets it."""

    __slots__ = ("_activity", "_outer")

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        self._outer = _switch_to(self._activity)

    def __exit__(self, *exception: object) -> None:
        _switch_to(self._outer)


def _switch_to(activity: Activity) -> Activity:
    now = time.perf_counter()
    ended = _innermost.activity
    if ended != "training":  # That is whatever is left.
        _totals[ended] += now - _innermost.since
    _innermost.activity = activity
    _innermost.since = now
    return ended


def totals() -> dict[str, float]:
    """The seconds of each activity but training, up to now."""
    _switch_to(_innermost.activity)
    return dict(_totals)


def note_profile(function: str, profile: Any) -> None:
    """Keep a function's latest profile for the next checkpoint."""
    profiles.pop(function, None)
    profiles[function] = profile
    for oldest in list(profiles)[:-MAX_PROFILES]:
        del profiles[oldest]
