"""How each executable came to be in the latest runs, for `perfkit report`. Checkpoints carry this beside the records.

It is data that decides nothing, so whatever in it makes no sense is dropped.
"""

import dataclasses
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STATE_START = "state"  # The key of making or restoring the state. The others are those of requests.
MAX_ENTRIES = 64
MAX_STARTS = 6  # The first one, which is the cold one, and the latest.
_MAX_TEXT = 300
_MAX_NAMES = 256
_PARTS = {"arguments": "argument", "outputs": "output", "reused": "alias", "temporaries": "temp"}


class Start(NamedTuple):
    time: float
    source: str
    reason: str
    seconds: dict[str, float]


class StartChoices(NamedTuple):
    budget: int | None
    remat: dict[str, str]
    hyperparams: dict[str, str]


@dataclass
class Entry:
    function: str
    starts: list[Start]
    plan: StartChoices | None = None
    memory: dict[str, float] = field(default_factory=dict)


_lock = threading.Lock()
_entries: dict[str, Entry] = {}
# Asking the compiler for its figures takes time, so it waits for the first save.
_unmeasured: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def note_start(key: str, function: str, start: Start, plan: StartChoices | None = None, compiled: Any = None) -> None:
    with _lock:
        earlier = _entries.pop(key, Entry(function, []))
        if start.source == "memory" and earlier.starts:
            _entries[key] = earlier
            return
        _put(key, Entry(function, [*earlier.starts, start], plan, earlier.memory))
        if compiled is not None:
            _unmeasured[key] = compiled


def _put(key: str, entry: Entry) -> None:
    del entry.starts[1 : max(len(entry.starts) - MAX_STARTS + 1, 1)]
    _entries[key] = entry
    if len(_entries) > MAX_ENTRIES:
        del _entries[min(_entries, key=lambda other: sum(_entries[other].starts[0].seconds.values()))]


def export(keys: set[str]) -> dict[str, Any]:
    """Those of the state and of these requests."""
    with _lock:
        for key, compiled in list(_unmeasured.items()):
            if key in _entries and (sizes := compiled.memory_analysis()) is not None:
                _entries[key].memory = {name: getattr(sizes, f"{part}_size_in_bytes") for name, part in _PARTS.items()}
        _unmeasured.clear()
        wanted = {key: starts_to_json(entry) for key, entry in _entries.items() if key == STATE_START or key in keys}
    return {key: starts_to_json(entry) for key, entry in parse_starts(wanted).items()}


def adopt(stored: Any) -> None:
    with _lock:
        for key, entry in parse_starts(stored).items():
            if (mine := _entries.get(key)) is not None:
                starts = sorted({start.time: start for start in (*entry.starts, *mine.starts)}.values())
                entry = dataclasses.replace(mine, starts=starts)
            _put(key, entry)


def clear() -> None:
    with _lock:
        _entries.clear()
        _unmeasured.clear()


def starts_to_json(entry: Entry) -> dict[str, Any]:
    starts = [start._asdict() for start in entry.starts]
    return {**vars(entry), "starts": starts, "plan": entry.plan and entry.plan._asdict()}


def parse_starts(stored: Any) -> dict[str, Entry]:
    """It also cuts texts and tables to their limits."""
    entries = {}
    for key, entry in list(_table(stored, dict).items())[:MAX_ENTRIES]:
        listed = entry["starts"][:MAX_STARTS] if isinstance(entry.get("starts"), list) else []
        starts = [
            Start(start["time"], _text(start.get("source")), _text(start.get("reason")), _numbers(start.get("seconds")))
            for start in listed
            if "time" in _numbers(start)
        ]
        if starts:
            entries[key] = Entry(
                _text(entry.get("function")), starts, _plan(entry.get("plan")), _numbers(entry.get("memory"))
            )
    return entries


def _plan(stored: Any) -> StartChoices | None:
    if not isinstance(stored, dict):
        return None
    remat, hyperparams = (
        {name: _text(text) for name, text in _table(stored.get(part), str).items()} for part in ("remat", "hyperparams")
    )
    budget = _numbers(stored).get("budget")
    return StartChoices(None if budget is None else int(budget), remat, hyperparams)


def _table(stored: Any, kind: Any) -> dict[str, Any]:
    pairs = list(stored.items())[:_MAX_NAMES] if isinstance(stored, dict) else []
    return {_text(name): value for name, value in pairs if isinstance(value, kind)}


def _numbers(stored: Any) -> dict[str, float]:
    return {name: max(value, 0) for name, value in _table(stored, int | float).items() if -1 < value < 2**63}


def _text(stored: Any) -> str:
    return stored[:_MAX_TEXT] if isinstance(stored, str) else ""
