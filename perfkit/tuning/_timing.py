"""Timing candidates: the race that finds the fastest, and the profiler as a clock.

A machine's speed drifts. So in `race` the entrants take turns, and are compared round by round, so that a slow spell
costs them all alike. Clear losers drop out, and a close race gets more rounds.

`device_seconds` reads from JAX's profiler how long the device worked on a call, which leaves out the dispatch.
"""

import bisect
import contextlib
import math
import random
import re
import statistics
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from perfkit.tuning._options import EngineOptions

Samples = dict[str, list[float]]
Measure = Callable[[Sequence[Sequence[str]]], Samples]  # Takes each round's order. A failure is infinite.
Span = tuple[float, float]  # An event's start and end, in nanoseconds.

_LEAST_GAIN = 0.02  # A smaller one is no reason to leave the incumbent.
_REGRET = 0.03  # A race goes on while the choice may be this much slower than a rival.
_CONFIDENCE = 3  # In standard errors.
_CLEAR_LOSS = 0.25  # Early in a race, only an entrant that is this much slower drops out.
_MAX_ROUNDS = 200
_FEWEST_CALM_ROUNDS = 12
_PER_CALL_NOISE_SECONDS = 1e-3

_CALL_MARK = "perfkit call "


class Timing(NamedTuple):
    """The seconds of one call, without outliers."""

    mean: float
    std: float


@dataclass(frozen=True, kw_only=True)
class RaceRules:
    """How many rounds a race takes."""

    rounds: int
    patience: int = 4  # A close race may take this many times `rounds`,
    spare_seconds: float = 3.0  # or, if they are short, as many as fit in this time.
    batch: int = 1  # How many rounds to measure at once.
    drops_losers: bool = True  # Otherwise every entrant runs in every round.


class RaceResult(NamedTuple):
    """The winner, which is None if all failed, and the timing of each entrant that did not fail."""

    winner: str | None
    timings: dict[str, Timing]


def far_slower(seconds: Mapping[str, float], factor: float) -> set[str]:
    """The entrants that took over `factor` times as long as the fastest, so that a single run settles it."""
    if not seconds:
        return set()
    threshold = factor * min(seconds.values()) + _PER_CALL_NOISE_SECONDS
    return {name for name, own in seconds.items() if own > threshold}


def race(
    names: Sequence[str], incumbent: str | None, measure: Measure, rules: RaceRules, has_time: Callable[[float], bool]
) -> RaceResult:
    """Time `names` in shuffled rounds until the fastest is known. The incumbent wins unless it is clearly beaten.

    `has_time` is asked before each batch of rounds but the first, with the seconds that it should take.
    """
    samples: Samples = {name: [] for name in names}
    alive = list(names)
    shuffler = random.Random(0)
    rounds = 0
    spent = 0.0
    winner = None
    while alive:
        batch = rules.batch
        if rounds < rules.rounds:
            batch = min(batch, rules.rounds - rounds)
        orders = [shuffler.sample(alive, len(alive)) for _ in range(batch)]
        for name, seconds in measure(orders).items():
            samples[name] += seconds
            spent += sum(filter(math.isfinite, seconds))
        rounds += batch
        alive = [name for name in alive if all(map(math.isfinite, samples[name]))]
        if not alive:
            break

        calm = _calm_rounds(alive, samples)
        leader = _leader(alive, calm)
        has_spare_rounds = rounds < _MAX_ROUNDS
        # A busy neighbour can reorder near rivals for a while, so a quick race does not end within one such spell.
        is_young = has_spare_rounds and spent < rules.spare_seconds / 2
        if rules.drops_losers:
            margin = _CLEAR_LOSS if is_young else _LEAST_GAIN
            alive = [name for name in alive if name == leader or not _has_lost(calm[name], calm[leader], margin)]
        winner = _winner(alive, incumbent, calm)

        gaps = [_gap(calm[winner], calm[name]) for name in alive if name != winner]
        is_close = any(is_young or gap + 2 * error > _REGRET for gap, error in gaps)
        may_go_on = rounds < rules.patience * rules.rounds or (has_spare_rounds and spent < rules.spare_seconds)
        if rounds >= rules.rounds and not (is_close and may_go_on):
            break
        if len(alive) == 1 and len(names) > 1:
            break
        if not has_time(rules.batch * sum(samples[name][-1] for name in alive)):
            break
    timings = {name: _timing(own) for name, own in samples.items() if all(map(math.isfinite, own))}
    return RaceResult(winner if alive else None, timings)


def _pace(alive: Sequence[str], samples: Samples) -> list[float]:
    """For each round, the mean logarithm of the entrants' times."""
    rounds = zip(*(samples[name] for name in alive), strict=True)
    return [statistics.fmean(map(_log, times)) for times in rounds]


def _calm_rounds(alive: Sequence[str], samples: Samples) -> Samples:
    """The faster half of the rounds, once there are enough. Whatever else runs on the machine only ever adds time."""
    pace = _pace(alive, samples)
    fastest_first = sorted(range(len(pace)), key=pace.__getitem__)
    kept = fastest_first[: max(len(pace) // 2, _FEWEST_CALM_ROUNDS)]
    return {name: [samples[name][n] for n in kept] for name in alive}


def _leader(alive: Sequence[str], samples: Samples) -> str:
    """The fastest, by its time relative to the others in the same round."""
    pace = _pace(alive, samples)

    def relative_time(name: str) -> float:
        return _trimmed_mean([_log(own) - mean for own, mean in zip(samples[name], pace, strict=True)])

    return min(alive, key=relative_time)


def _winner(alive: Sequence[str], incumbent: str | None, samples: Samples) -> str:
    """The leader if it clearly beats the incumbent, and otherwise the incumbent."""
    leader = _leader(alive, samples)
    if incumbent is None or incumbent not in alive or incumbent == leader:
        return leader
    gap, error = _gap(samples[incumbent], samples[leader])
    if gap > max(_LEAST_GAIN, _CONFIDENCE * error):
        return leader
    return incumbent


def _has_lost(own: Sequence[float], leaders: Sequence[float], margin: float) -> bool:
    if len(own) > 1 and min(own) > 2 * statistics.median(leaders) + _PER_CALL_NOISE_SECONDS:
        return True
    gap, error = _gap(own, leaders)
    return len(own) > 2 and gap - _CONFIDENCE * error > margin


def _gap(own: Sequence[float], leaders: Sequence[float]) -> tuple[float, float]:
    """The logarithm of how much slower `own` is, and its standard error."""
    ratios = [_log(mine) - _log(theirs) for mine, theirs in zip(own, leaders, strict=True)]
    count = len(ratios)
    ordered = sorted(ratios)
    cut = _cut(count)
    clipped = [min(max(ratio, ordered[cut]), ordered[-1 - cut]) for ratio in ratios]
    spread = 0.0
    if count > 1:
        spread = statistics.stdev(clipped) * count / (count - 2 * cut)
    # A few samples can agree by chance, so the spread is presumed wider until there are more.
    return _trimmed_mean(ratios), math.hypot(spread, 0.1 / count) / math.sqrt(count)


def _cut(count: int) -> int:
    """How many of `count` values to trim at either end."""
    return (count + 1) // 5


def _trimmed_mean(values: Sequence[float]) -> float:
    """The mean without a fifth at either end."""
    cut = _cut(len(values))
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _median_deviation(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    return statistics.median(abs(value - middle) for value in values)


def _log(seconds: float) -> float:
    return math.log(max(seconds, 1e-9))


def _timing(seconds: Sequence[float]) -> Timing:
    """The mean and deviation without slow outliers. Interruptions only ever add time."""
    longest = statistics.median(seconds) + 3 * _median_deviation(seconds)
    kept = [own for own in seconds if own <= longest]
    return Timing(statistics.fmean(kept), statistics.pstdev(kept))


class ProfilerUnavailableError(RuntimeError):
    """The profiler cannot run, as when the user's own profile is being taken."""


def device_seconds(
    calls: Sequence[Callable[[], Any]], engine: EngineOptions, pattern: str | None
) -> tuple[list[float | None], Counter[str]]:
    """Run `calls` under the profiler.

    Returns each call's time, or None if it does not show up, and the nanoseconds of the events that counted, by name.
    Raises `ProfilerUnavailableError`.
    """

    def run_all() -> None:
        for n, call in enumerate(calls):
            with jax.profiler.TraceAnnotation(f"{_CALL_MARK}{n}"):
                call()

    profile = recorded(run_all)
    with reading_events():
        return _attribute(profile, len(calls), engine, re.compile(pattern or ""))


def recorded(run: Callable[[], None]) -> Any:
    """Call `run` under the profiler, and return the `ProfileData`. Raises `ProfilerUnavailableError`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="perfkit-profile-") as directory:
        try:
            jax.profiler.start_trace(directory, profiler_options=options)
        except RuntimeError as error:
            raise ProfilerUnavailableError(str(error)) from error
        try:
            run()
        finally:
            jax.profiler.stop_trace()
        path = next(Path(directory).rglob("*.xplane.pb"), None)
        if path is None:
            raise ProfilerUnavailableError("it wrote no profile")
        return jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())


@contextlib.contextmanager
def reading_events() -> Iterator[None]:
    """A context for going through a profile. jaxlib's iterators over one warn when they are first used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        yield


def _attribute(
    profile: Any, count: int, engine: EngineOptions, pattern: re.Pattern[str]
) -> tuple[list[float | None], Counter[str]]:
    """Divide the events of a profile among `count` calls.

    Calls run one at a time and to their end, so an event belongs to the last call that began before its end.
    """
    marks = []  # Each call's start, and its number.
    work = []  # Each event's plane, start and end. A plane is a device or the host.
    nanoseconds: Counter[str] = Counter()
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events:
                if event.name.startswith(_CALL_MARK):
                    marks.append((event.start_ns, int(event.name.removeprefix(_CALL_MARK))))
                elif event.duration_ns >= engine.profiler_min_duration_ns and _counts(event, plane, engine, pattern):
                    work.append((plane.name, event.start_ns, event.start_ns + event.duration_ns))
                    nanoseconds[event.name] += event.duration_ns
    marks.sort()
    spans: list[dict[str, list[Span]]] = [defaultdict(list) for _ in range(count)]
    for plane_name, start, end in work:
        calls_begun = bisect.bisect_left(marks, (end, 0))
        if calls_begun:
            _, call = marks[calls_begun - 1]
            spans[call][plane_name].append((start, end))
    return [_busiest_plane_seconds(by_plane, engine) for by_plane in spans], nanoseconds


def _busiest_plane_seconds(by_plane: Mapping[str, Sequence[Span]], engine: EngineOptions) -> float | None:
    """None if the call has no events, or too many."""
    events = sum(len(spans) for spans in by_plane.values())
    if not 0 < events <= engine.profiler_max_events:
        return None
    return max(_covered(spans) for spans in by_plane.values()) / 1e9


def _counts(event: Any, plane: Any, engine: EngineOptions, pattern: re.Pattern[str]) -> bool:
    """Whether an event is work that the options select.

    CPUs and GPUs tag each operation with its module. A TPU has an event for the module itself.
    """
    module = next((value for name, value in event.stats if name == "hlo_module"), None)
    if module is None and plane.name.startswith("/device:"):
        module = event.name
    if module is None or not str(module).startswith(engine.profiler_prefix_filter):
        return False
    return bool(pattern.search(event.name) or pattern.search(str(module)))


def _covered(spans: Iterable[Span]) -> float:
    """The length of the union of `spans`, since events nest and overlap."""
    total = 0.0
    reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
