"""Finding the fastest of some programs on a machine whose speed drifts.

Entrants take turns, and are compared round by round, so that a slow spell costs them all alike. Clear losers
drop out, and a close race gets more rounds.

How long the device works on a call, by JAX's profiler.
"""

import bisect
import math
import random
import re
import statistics
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from perfkit.tuning._options import EngineOptions

Samples = dict[str, list[float]]
Measure = Callable[[Sequence[Sequence[str]]], Samples]  # Takes each round's order. A failure is infinite.

_LEAST_GAIN = 0.02  # A smaller one is no reason to leave the incumbent.
_REGRET = 0.03  # A race goes on while the choice may be this much slower than a rival.
_CONFIDENCE = 3  # In standard errors.
_CLEAR_LOSS = 0.25
_MAX_ROUNDS = 200
_FEWEST_CALM_ROUNDS = 12
_PER_CALL_NOISE_SECONDS = 1e-3


class Timing(NamedTuple):
    mean: float
    std: float


@dataclass(frozen=True, kw_only=True)
class RaceRules:
    rounds: int
    patience: int = 4  # A close race may take this many times `rounds`,
    spare_seconds: float = 3.0  # or, if they are short, as many as fit in this time.
    batch: int = 1  # How many rounds to measure at once.
    drops_losers: bool = True


class RaceResult(NamedTuple):
    winner: str | None
    timings: dict[str, Timing]


def far_slower(seconds: Mapping[str, float], factor: float) -> set[str]:
    """Those so slow that a single run settles it."""
    return {name for name, own in seconds.items() if own > factor * min(seconds.values()) + _PER_CALL_NOISE_SECONDS}


def race(
    names: Sequence[str], incumbent: str | None, measure: Measure, rules: RaceRules, has_time: Callable[[float], bool]
) -> RaceResult:
    """`has_time` is asked before each batch but the first, with the seconds that it should take."""
    samples: Samples = {name: [] for name in names}
    alive, shuffler, count, spent = list(names), random.Random(0), 0, 0.0
    winner = None
    while alive:
        batch = min(rules.batch, rules.rounds - count) if count < rules.rounds else rules.batch
        for name, seconds in measure([shuffler.sample(alive, len(alive)) for _ in range(batch)]).items():
            samples[name] += seconds
            spent += sum(filter(math.isfinite, seconds))
        count += batch
        if not (alive := [name for name in alive if all(map(math.isfinite, samples[name]))]):
            break
        calm = _calm_rounds(alive, samples)
        leader, is_cheap = _leader(alive, calm), count < _MAX_ROUNDS
        # A busy neighbour can reorder near rivals for a while, so a quick race does not end within one such spell.
        is_young = is_cheap and spent < rules.spare_seconds / 2
        if rules.drops_losers:
            margin = _CLEAR_LOSS if is_young else _LEAST_GAIN
            alive = [name for name in alive if name == leader or not _has_lost(calm[name], calm[leader], margin)]
        winner = _winner(alive, incumbent, calm)
        gaps = [_gap(calm[winner], calm[name]) for name in alive if name != winner]
        is_close = any(is_young or gap + 2 * error > _REGRET for gap, error in gaps)
        may_go_on = count < rules.patience * rules.rounds or (is_cheap and spent < rules.spare_seconds)
        if (count >= rules.rounds and not (is_close and may_go_on)) or len(alive) == 1 < len(names):
            break
        if not has_time(rules.batch * sum(samples[name][-1] for name in alive)):
            break
    timings = {name: _timing(own) for name, own in samples.items() if all(map(math.isfinite, own))}
    return RaceResult(winner if alive else None, timings)


def _pace(alive: Sequence[str], samples: Samples) -> list[float]:
    return [statistics.fmean(map(_log, times)) for times in zip(*(samples[name] for name in alive), strict=True)]


def _calm_rounds(alive: Sequence[str], samples: Samples) -> Samples:
    """The faster half, once there are enough. Whatever else runs on the machine only ever adds time."""
    pace = _pace(alive, samples)
    kept = sorted(range(len(pace)), key=pace.__getitem__)[: max(len(pace) // 2, _FEWEST_CALM_ROUNDS)]
    return {name: [samples[name][n] for n in kept] for name in alive}


def _leader(alive: Sequence[str], samples: Samples) -> str:
    """By time relative to the others in the same round."""
    pace = _pace(alive, samples)
    return min(alive, key=lambda name: _centre([_log(own) - p for own, p in zip(samples[name], pace, strict=True)]))


def _winner(alive: Sequence[str], incumbent: str | None, samples: Samples) -> str:
    leader = _leader(alive, samples)
    if incumbent is None or incumbent not in alive or incumbent == leader:
        return leader
    gap, error = _gap(samples[incumbent], samples[leader])
    return leader if gap > max(_LEAST_GAIN, _CONFIDENCE * error) else incumbent


def _has_lost(own: Sequence[float], leaders: Sequence[float], margin: float) -> bool:
    if len(own) > 1 and min(own) > 2 * statistics.median(leaders) + _PER_CALL_NOISE_SECONDS:
        return True
    gap, error = _gap(own, leaders)
    return len(own) > 2 and gap - _CONFIDENCE * error > margin


def _gap(own: Sequence[float], leaders: Sequence[float]) -> tuple[float, float]:
    """The logarithm of how much slower `own` is, and its standard error."""
    ratios = [_log(mine) - _log(theirs) for mine, theirs in zip(own, leaders, strict=True)]
    count = len(ratios)
    ordered, cut = sorted(ratios), _cut(count)
    clipped = [min(max(ratio, ordered[cut]), ordered[-1 - cut]) for ratio in ratios]
    spread = statistics.stdev(clipped) * count / (count - 2 * cut) if count > 1 else 0.0
    # A few samples can agree by chance, so the spread is presumed wider until there are more.
    return _centre(ratios), math.hypot(spread, 0.1 / count) / math.sqrt(count)


def _cut(count: int) -> int:
    return (count + 1) // 5


def _centre(values: Sequence[float]) -> float:
    """The mean without a fifth at either end."""
    cut = _cut(len(values))
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _deviation(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    return statistics.median(abs(value - middle) for value in values)


def _log(seconds: float) -> float:
    return math.log(max(seconds, 1e-9))


def _timing(seconds: Sequence[float]) -> Timing:
    """Without outliers. Interruptions only ever add time."""
    kept = [own for own in seconds if own <= statistics.median(seconds) + 3 * _deviation(seconds)]
    return Timing(statistics.fmean(kept), statistics.pstdev(kept))


_MARK = "perfkit call "

Span = tuple[float, float]


class ProfilerUnavailableError(Exception):
    """The profiler cannot run, as when the user's own profile is being taken."""


def device_seconds(
    calls: Sequence[Callable[[], Any]], engine: EngineOptions, pattern: str | None
) -> tuple[list[float | None], Counter[str]]:
    """Each call's time, or None if it does not show up, and the nanoseconds of the events that counted, by name."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="perfkit-profile-") as directory:
        try:
            jax.profiler.start_trace(directory, profiler_options=options)
        except RuntimeError as error:
            raise ProfilerUnavailableError(str(error)) from error
        try:
            for n, call in enumerate(calls):
                with jax.profiler.TraceAnnotation(f"{_MARK}{n}"):
                    call()
        finally:
            jax.profiler.stop_trace()
        if (path := next(Path(directory).rglob("*.xplane.pb"), None)) is None:
            raise ProfilerUnavailableError("it wrote no profile")
        profile = jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "builtin type .* has no __module__", DeprecationWarning
        )  # jaxlib's iterators.
        return _attribute(profile, len(calls), engine, re.compile(pattern or ""))


def _attribute(
    profile: Any, count: int, engine: EngineOptions, pattern: re.Pattern[str]
) -> tuple[list[float | None], Counter[str]]:
    """Calls run one at a time and to their end, so an event belongs to the last call that began before it."""
    marks, work, names = [], [], Counter[str]()
    for plane in profile.planes:
        for event in (event for line in plane.lines for event in line.events):
            if event.name.startswith(_MARK):
                marks.append((event.start_ns, int(event.name.removeprefix(_MARK))))
            elif event.duration_ns >= engine.profiler_min_duration_ns and _counts(event, plane, engine, pattern):
                work.append((plane.name, event.start_ns, event.start_ns + event.duration_ns))
                names[event.name] += event.duration_ns
    marks.sort()
    spans: list[dict[str, list[Span]]] = [defaultdict(list) for _ in range(count)]
    for plane_name, start, end in work:
        if index := bisect.bisect_left(marks, (end, 0)):
            spans[marks[index - 1][1]][plane_name].append((start, end))
    return [
        max(map(_covered, by_plane.values())) / 1e9
        if 0 < sum(map(len, by_plane.values())) <= engine.profiler_max_events
        else None
        for by_plane in spans
    ], names


def _counts(event: Any, plane: Any, engine: EngineOptions, pattern: re.Pattern[str]) -> bool:
    """CPUs and GPUs tag each operation with its module. A TPU has an event for the module itself."""
    module = next((value for name, value in event.stats if name == "hlo_module"), None)
    if module is None and plane.name.startswith("/device:"):
        module = event.name
    if module is None or not str(module).startswith(engine.profiler_prefix_filter):
        return False
    return bool(pattern.search(event.name) or pattern.search(str(module)))


def _covered(spans: Iterable[Span]) -> float:
    """Events nest and overlap, so this is the length of their union."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
