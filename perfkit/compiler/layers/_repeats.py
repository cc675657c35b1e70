"""Finding the stretches of a listing that repeat, and cutting them into layers.

The operations come with keys. A stretch has period `p` if each key equals the one `p` places later. The distances
between like matmuls are the periods worth trying. A stretch can be cut at any place within its period, and is cut
where the fewest bytes pass from one layer to the next.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfkit.compiler._primitives import is_or_has_matmul
from perfkit.compiler._rewrite import bytes_of
from perfkit.memory import FlatOperation, Region

MIN_LAYERS = 2
MAX_LIKE_MATMULS = 128  # In one layer.
_MAX_CUTS = 6  # Of the equally good cuts of a stretch, so many are tried.
_WIDER_CUT = 2  # To gain a layer, a cut may pass this many times the fewest bytes.
_MOSTLY = 0.75  # A stretch of which this share repeats with a shorter period is not searched again.


class Repeat(NamedTuple):
    """Consecutive layers of equal length, by their positions in a list of operations."""

    start: int
    period: int
    layers: int

    @property
    def end(self) -> int:
        return self.start + self.layers * self.period

    def of(self, operations: Sequence[FlatOperation]) -> list[Sequence[FlatOperation]]:
        """The operations of each layer."""
        return [operations[start : start + self.period] for start in range(self.start, self.end, self.period)]


def find_repeats(
    operations: Sequence[FlatOperation], keys: Sequence[Hashable | None], fitting: Callable[[Repeat], int]
) -> list[Repeat]:
    """The repeats that do not overlap and together repeat the most operations, in order.

    Each layer has a matmul or a convolution. An operation whose key is None is like no other. `fitting` says how many
    of a repeat's first layers belong together.
    """
    matmuls = [n for n, operation in enumerate(operations) if is_or_has_matmul(operation.eqn)]
    firsts: dict[Hashable, int] = {}
    numbers = np.array([n if key is None else firsts.setdefault(key, n) for n, key in enumerate(keys)])
    found: list[Repeat] = []
    for period in _periods(matmuls, numbers):
        for stretch in _stretches(numbers, period):
            has_matmul = bisect.bisect_left(matmuls, stretch.start) < bisect.bisect_left(matmuls, stretch.stop)
            if not has_matmul or _has_shorter_period(stretch, period, found):
                continue
            for start in _starts(operations, stretch, period):
                found += _fitting_parts(Repeat(start, period, (stretch.stop - start) // period), fitting)
    return _best_selection(found)


def _periods(matmuls: Sequence[int], keys: np.ndarray) -> list[int]:
    by_key = collections.defaultdict(list)
    for position in matmuls:
        by_key[keys[position]].append(position)
    distances: set[int] = set()
    for positions in map(np.asarray, by_key.values()):
        for step in range(1, min(len(positions), MAX_LIKE_MATMULS + 1)):
            distances.update((positions[step:] - positions[:-step]).tolist())
    return sorted(distance for distance in distances if MIN_LAYERS * distance <= len(keys))


def _stretches(keys: np.ndarray, period: int) -> list[range]:
    matches = keys[:-period] == keys[period:]
    starts, stops = np.flatnonzero(np.diff(matches, prepend=False, append=False)).reshape(-1, 2).T
    long = stops - starts >= (MIN_LAYERS - 1) * period
    return [range(start, stop + period) for start, stop in zip(starts[long], stops[long], strict=True)]


def _has_shorter_period(stretch: range, period: int, found: Sequence[Repeat]) -> bool:
    """Whether the stretch only joins layers that are known already."""
    return any(
        period % known.period == 0
        and min(known.end, stretch.stop) - max(known.start, stretch.start) > _MOSTLY * len(stretch)
        for known in found
    )


def _starts(operations: Sequence[FlatOperation], stretch: range, period: int) -> list[int]:
    """Where the first layer may start. There can be several places, of which one leaves a neighbouring stack whole."""
    widths = _bytes_across_cuts(operations[stretch.start : stretch.start + MIN_LAYERS * period], period)
    depths = [_shared_checkpoints(operations, stretch.start + period + offset) for offset in range(period)]
    fewest_checkpoints = min(depths)
    offsets = [offset for offset in range(period) if depths[offset] == fewest_checkpoints]
    allowed = _WIDER_CUT * widths[offsets].min()
    losing_no_layer = [offset for offset in offsets if offset <= len(stretch) % period and widths[offset] <= allowed]
    offsets = losing_no_layer or offsets
    narrowest = widths[offsets].min()
    return [stretch.start + offset for offset in offsets if widths[offset] == narrowest][:_MAX_CUTS]


def _bytes_across_cuts(two_layers: Sequence[FlatOperation], period: int) -> np.ndarray:
    """For each offset in a period, the bytes that are made before it and read from there on."""
    last_reads = {value: n for n, operation in enumerate(two_layers) for value in operation.inputs}
    widths = np.zeros(len(two_layers), np.int64)
    for position, operation in enumerate(two_layers[:period]):
        for value in operation.outputs:
            if value in last_reads:
                widths[position + 1 : last_reads[value] + 1] += bytes_of(value)
    return widths.reshape(-1, period).sum(0)


def _shared_checkpoints(operations: Sequence[FlatOperation], position: int) -> int:
    """How many checkpoints a cut before this position would split."""
    return len(common_regions(operations[position - 1 : position + 1]))


def common_regions(operations: Sequence[FlatOperation]) -> tuple[Region, ...]:
    """The checkpoints that hold all of these consecutive operations."""
    pairs = zip(operations[0].regions, operations[-1].regions, strict=False)
    return tuple(first for first, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))


def _fitting_parts(repeat: Repeat, fitting: Callable[[Repeat], int]) -> Iterator[Repeat]:
    """Each run of the repeat's layers that belong together, and that run without its first or its last layer."""
    while repeat.layers >= MIN_LAYERS:
        part = repeat._replace(layers=fitting(repeat))
        if part.layers >= MIN_LAYERS:
            yield part
        # After a run of only two, start again at its second. The first may just make a table for all the others.
        passed = 1
        if part.layers > MIN_LAYERS:
            passed = part.layers
            yield part._replace(layers=part.layers - 1)  # In case its ends overlap a neighbour.
            yield part._replace(start=part.start + part.period, layers=part.layers - 1)
        repeat = Repeat(repeat.start + passed * repeat.period, repeat.period, repeat.layers - passed)


def _best_selection(candidates: list[Repeat]) -> list[Repeat]:
    """Weighted interval scheduling."""
    candidates = sorted(set(candidates), key=lambda repeat: (repeat.end, repeat))
    ends = [repeat.end for repeat in candidates]
    best: list[tuple[int, tuple[Repeat, ...]]] = [(0, ())]  # Among the first so many candidates.
    for repeat in candidates:
        repeated, chosen = best[bisect.bisect_right(ends, repeat.start)]
        with_it = (repeated + (repeat.layers - 1) * repeat.period, (*chosen, repeat))
        best.append(max(best[-1], with_it, key=lambda option: option[0]))
    return list(best[-1][1])
