"""How each executable was obtained in the latest runs, and how long that took, for `perfkit report`.

Checkpoints carry this history as JSON beside the records. It decides nothing, so whatever in a stored one makes no
sense is dropped without a warning.
"""

import dataclasses
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STATE_START = "state"  # The key of making or restoring the state. The others are those of requests.
MAX_HISTORIES = 64
MAX_STARTS = 6  # The first one, which is the cold one, and the latest.
_MAX_TEXT = 300
_MAX_NAMES = 256
_MEMORY_PARTS = {
    "arguments": "argument_size_in_bytes",
    "outputs": "output_size_in_bytes",
    "reused": "alias_size_in_bytes",
    "temporaries": "temp_size_in_bytes",
}


class Start(NamedTuple):
    """How one run obtained an executable, or its state."""

    time: float
    source: str
    reason: str
    seconds: dict[str, float]  # By phase.


class StartChoices(NamedTuple):
    """The plan that an executable was made with, in words."""

    budget: int | None
    remat: dict[str, str]
    hyperparams: dict[str, str]


@dataclass
class StartHistory:
    """The starts of one request, or of the state, oldest first."""

    function: str
    starts: list[Start]
    plan: StartChoices | None = None
    memory: dict[str, float] = field(default_factory=dict)  # Bytes, under the names of `_MEMORY_PARTS`.


_lock = threading.Lock()
_histories: dict[str, StartHistory] = {}
# Asking an executable for its memory analysis takes time, so that waits for the first save.
_unmeasured: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


# This process's histories


def note_start(key: str, function: str, start: Start, plan: StartChoices | None = None, compiled: Any = None) -> None:
    """Add a start to the history under `key`. A hit in memory counts only if it is the first start."""
    with _lock:
        earlier = _histories.pop(key, StartHistory(function, []))
        if start.source == "memory" and earlier.starts:
            _histories[key] = earlier
            return
        _put(key, StartHistory(function, [*earlier.starts, start], plan, earlier.memory))
        if compiled is not None:
            _unmeasured[key] = compiled


def export(keys: set[str]) -> dict[str, Any]:
    """The histories of the state and of these requests, as JSON within the limits."""
    wanted = {}
    with _lock:
        _measure_memory()
        for key, history in _histories.items():
            if key == STATE_START or key in keys:
                wanted[key] = starts_to_json(history)
    within_limits = parse_starts(wanted)
    return {key: starts_to_json(history) for key, history in within_limits.items()}


def adopt(stored: Any) -> None:
    """Merge a checkpoint's histories into this process's."""
    with _lock:
        for key, history in parse_starts(stored).items():
            own = _histories.get(key)
            if own is not None:
                by_time = {start.time: start for start in (*history.starts, *own.starts)}
                history = dataclasses.replace(own, starts=sorted(by_time.values()))
            _put(key, history)


def clear() -> None:
    """Forget every history."""
    with _lock:
        _histories.clear()
        _unmeasured.clear()


def _put(key: str, history: StartHistory) -> None:
    while len(history.starts) > MAX_STARTS:
        del history.starts[1]
    _histories[key] = history
    if len(_histories) > MAX_HISTORIES:
        quickest = min(_histories, key=_cold_start_seconds)
        del _histories[quickest]


def _cold_start_seconds(key: str) -> float:
    return sum(_histories[key].starts[0].seconds.values())


def _measure_memory() -> None:
    for key, compiled in list(_unmeasured.items()):
        if key not in _histories:
            continue
        sizes = compiled.memory_analysis()
        if sizes is not None:
            _histories[key].memory = {name: getattr(sizes, attribute) for name, attribute in _MEMORY_PARTS.items()}
    _unmeasured.clear()


# As JSON


def starts_to_json(entry: StartHistory) -> dict[str, Any]:
    """One history as JSON."""
    plan = None
    if entry.plan is not None:
        plan = entry.plan._asdict()
    starts = [start._asdict() for start in entry.starts]
    return {"function": entry.function, "starts": starts, "plan": plan, "memory": entry.memory}


def parse_starts(stored: Any) -> dict[str, StartHistory]:
    """The histories in what `export` wrote, with texts and tables cut to their limits."""
    histories = {}
    for key, fields in list(_table(stored, dict).items())[:MAX_HISTORIES]:
        starts = _parse_start_list(fields.get("starts"))
        if starts:
            histories[key] = StartHistory(
                function=_text(fields.get("function")),
                starts=starts,
                plan=_parse_plan(fields.get("plan")),
                memory=_numbers(fields.get("memory")),
            )
    return histories


def _parse_start_list(stored: Any) -> list[Start]:
    if not isinstance(stored, list):
        return []
    starts = []
    for fields in stored[:MAX_STARTS]:
        if "time" in _numbers(fields):
            start = Start(
                time=fields["time"],
                source=_text(fields.get("source")),
                reason=_text(fields.get("reason")),
                seconds=_numbers(fields.get("seconds")),
            )
            starts.append(start)
    return starts


def _parse_plan(stored: Any) -> StartChoices | None:
    if not isinstance(stored, dict):
        return None
    numbers = _numbers(stored)
    budget = None
    if "budget" in numbers:
        budget = int(numbers["budget"])
    return StartChoices(budget, _texts(stored.get("remat")), _texts(stored.get("hyperparams")))


def _table(stored: Any, kind: Any) -> dict[str, Any]:
    """The entries whose values are of this kind, or none if `stored` is not a dictionary."""
    if not isinstance(stored, dict):
        return {}
    entries = list(stored.items())[:_MAX_NAMES]
    return {_text(name): value for name, value in entries if isinstance(value, kind)}


def _numbers(stored: Any) -> dict[str, float]:
    return {name: max(value, 0) for name, value in _table(stored, int | float).items() if -1 < value < 2**63}


def _texts(stored: Any) -> dict[str, str]:
    return {name: _text(text) for name, text in _table(stored, str).items()}


def _text(stored: Any) -> str:
    if not isinstance(stored, str):
        return ""
    return stored[:_MAX_TEXT]
