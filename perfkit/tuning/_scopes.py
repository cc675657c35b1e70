"""What surrounds a tunable call in this thread: the step that is being traced, overlays, and recording."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perfkit._compat import tracing
from perfkit._text import parse_switch
from perfkit.timing import Deadline
from perfkit.tuning._grid import Candidate, Config, candidate_of
from perfkit.tuning._sites import Site

RECORD_VARIABLE = "PERFKIT_OPS_RECORD"
_MAX_RECORDED = 10_000


class Decision(NamedTuple):
    site: Site
    candidate: Candidate


@dataclass(kw_only=True)
class Scope:
    """One trace's rules for tunable calls, and what was decided for each, by its record's key."""

    tunes_on_first_use: bool = False
    deadline: Deadline | None = None  # Set if every call is to be tuned.
    pins: Mapping[str, str] = field(default_factory=dict)  # Labels, which go before records.
    shards: Mapping[int, int] = field(default_factory=dict)  # Into how many parts a batch of so many rows is split.
    script: Mapping[str, list[str]] = field(default_factory=dict)  # An earlier trace's `labels`, to repeat them.
    is_trial: bool = False
    labels: dict[str, list[str]] = field(default_factory=dict)  # What each of the calls with one key got, in order.
    decisions: dict[str, Decision] = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.overlays: list[tuple[Mapping[str, Config], contextlib.ExitStack]] = []
        self.recordings = 0


_thread = _Thread()
_epochs: dict[frozenset[tuple[str, str]], int] = {}
noted: dict[str, Site] = {}


def current() -> Scope | None:
    return _thread.scope


@contextlib.contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    outer, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = outer


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """For a step that is traced as part of something else, whose rules hold if it has any."""
    scope = _thread.scope
    with in_scope(Scope() if scope is None else scope):
        yield


def has_own_epoch() -> bool:
    """Whether an overlay or a recording is why compiled functions are prepared again."""
    return bool(_thread.overlays or _thread.recordings)


def overlay(key: str) -> Config | None:
    return _thread.overlays[-1][0].get(key) if _thread.overlays else None


def push_overlay(configs: Mapping[str, Config]) -> None:
    """Functions that are compiled already compile again under it, once for each distinct content."""
    merged = {**(_thread.overlays[-1][0] if _thread.overlays else {}), **configs}
    stack = contextlib.ExitStack()
    content = frozenset((key, candidate_of(config).label) for key, config in merged.items())
    if merged:
        is_fresh = _thread.recordings or _thread.scope is not None
        stack.enter_context(
            tracing.in_epoch(tracing.new_epoch() if is_fresh else _epochs.setdefault(content, tracing.new_epoch()))
        )
    _thread.overlays.append((merged, stack))


def pop_overlay() -> None:
    _thread.overlays.pop()[1].close()


@contextlib.contextmanager
def record() -> Iterator[None]:
    """Note each tunable call that this thread makes, for `autotune_recorded`.

    Shapes are kept, never arrays. Jitted functions are traced again within the block, so that their calls are seen.
    `PERFKIT_OPS_RECORD=1` records everywhere.
    """
    _thread.recordings += 1
    try:
        with tracing.fresh_trace_caches():
            yield
    finally:
        _thread.recordings -= 1


def is_recording() -> bool:
    return bool(_thread.recordings or parse_switch(os.environ.get(RECORD_VARIABLE, "")))


def note(site: Site) -> None:
    if site.key not in noted and len(noted) >= _MAX_RECORDED:
        raise ValueError(f"{_MAX_RECORDED:,} distinct calls are recorded, which is the limit. Run autotune_recorded.")
    if site.key not in noted or site.backward:
        noted[site.key] = site
