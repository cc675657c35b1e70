"""Further inputs for the check, since a winner serves every later call, and not only the one at hand.

Integers, masks and floats that look special (constant, padded, or made up) are replaced in several ways, so that
whatever one set of values masks, another shows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._compat import arrays
from perfkit.tuning._comparison import Subject, is_inexact
from perfkit.tuning._usage import Usage

_HUGE = 1e4  # As additive masks are.
_MOST_ZEROS = 0.01
_STATE_SIZE = 0.02  # Of a weight that was initialised to zero.
_LARGEST_LANDMARK = 2**24
_MOST_AXES = 6


class _Replacement(NamedTuple):
    """One way to replace the inputs."""

    integers: Literal["highest", "spread", "few", "landmarks", "even", "odd"]
    floats: Literal["signed", "positive"]
    is_thorough: bool = False  # Whether it also replaces ordinary real floats.
    last_rows: float = 1  # A factor that lets the last row along each axis decide a maximum or a minimum.


_USUAL = (_Replacement("highest", "positive"), _Replacement("spread", "signed"), _Replacement("few", "signed"))
_THOROUGH = (
    _Replacement("highest", "signed", is_thorough=True),
    _Replacement("spread", "positive", is_thorough=True),
    _Replacement("even", "positive", is_thorough=True),  # These two are for ranges, whose start and end must differ.
    _Replacement("odd", "signed", is_thorough=True),
    _Replacement("highest", "positive", is_thorough=True, last_rows=4),
    _Replacement("highest", "positive", is_thorough=True, last_rows=0.01),
    _Replacement("highest", "signed", is_thorough=True, last_rows=0.01),
)


class _InputStats(NamedTuple):
    """What the given values of one input look like."""

    is_constant: bool = False
    is_special: bool = False  # Whether they may hide a fault, as integers, constants and padded floats do.
    is_signed: bool = False
    is_sorted: bool = False
    size: float = 0.0  # The mean magnitude, without zeros and padding.


class Rows(NamedTuple):
    """One end of an axis, in every input that has the axis."""

    axes: tuple[tuple[int, int], ...]  # Pairs of an input's position and its axis.
    is_last: bool
    length: int | None  # None if the inputs' lengths differ.
    is_single: bool  # One row, or else a quarter of them.

    def __str__(self) -> str:
        end = "last" if self.is_last else "first"
        if self.length is None:
            return f"the {end} rows of the arguments"
        return f"the {end} rows of the axis of length {self.length}"


class Probes:
    """The further sets of inputs for one check. `doubtful` holds the positions of inputs that may hide a fault."""

    def __init__(self, subject: Subject, usages: Sequence[Usage], gather: Callable[[Any], list[Any]]) -> None:
        """`usages` are those of all programs, the reference's first."""
        self._subject = subject
        self._usages = usages
        self._state = set(subject.updated.values())
        live = set().union(*(usage.live for usage in usages))
        self._base = [subject.examples.get(n, value) for n, value in enumerate(subject.values)]
        positions = [n for n in sorted(live) if self._base[n].size and _is_number(self._base[n])]
        by_rank = gather([list(_stats_of(self._base[n])) for n in positions])
        # Ranks must replace the same inputs in the same way, so the first speaks for all.
        all_stats = {n: _InputStats(*stats) for n, stats in zip(positions, by_rank[0], strict=True)}
        # An example says which values are valid, unless it is a mere placeholder.
        self._stats = {n: stats for n, stats in all_stats.items() if n not in subject.examples or stats.is_constant}
        self.doubtful = [n for n, stats in self._stats.items() if stats.is_special or n in subject.made_up]
        lengths: set[int] = set()
        for value in subject.values:
            lengths.update(length for length in value.shape if length > 1)
        self._lengths = sorted(lengths or {2})

    def usual(self) -> Iterator[list[Any]]:
        """The sets of inputs that every candidate must match on."""
        if any(base is not value for base, value in zip(self._base, self._subject.values, strict=True)):
            yield self._base
        recipes: list[_Replacement] = []
        if self.doubtful:
            recipes += _USUAL
        if any(self._landmarks(n) - {0} for n in self.doubtful if _is_integer(self._base[n])):
            recipes.append(_Replacement("landmarks", "positive"))
        for seed, recipe in enumerate(recipes):
            yield self._make_inputs(recipe, seed)
        factors = {n: self._factor_to_thresholds(n) for n in self._stats}
        if any(factor != 1 for factor in factors.values()):
            values = self._make_inputs(_Replacement("highest", "signed"), len(recipes))
            yield [_scaled(value, factors.get(n, 1)) for n, value in enumerate(values)]

    def thorough(self) -> Iterator[list[Any]]:
        """More sets, for when the usual ones leave a part of the computation unseen."""
        if not self._stats:
            return
        for seed, recipe in enumerate(_THOROUGH, start=100):
            yield self._make_inputs(recipe, seed)

    def rows(self) -> list[Rows]:
        """The rows that a wrong candidate might drop. The check must be shown to notice a change in them."""
        values = self._subject.values
        live = self._usages[0].live
        positions = [n for n in sorted(live) if values[n].size > 1 and not arrays.is_key(values[n])]
        groups: dict[int | None, list[tuple[int, int]]] = {}
        if self._subject.is_whole_step:
            data = [n for n in positions if n not in self._state]
            for n in data or positions:
                first_axis = next(axis for axis, length in enumerate(values[n].shape) if length > 1)
                groups.setdefault(None, []).append((n, first_axis))
        else:
            # Moving a mask along with its rows would make masked rows seem to count.
            floats = [n for n in positions if is_inexact(values[n])]
            for n in floats or positions:
                for length in set(values[n].shape) - {1}:
                    groups.setdefault(length, []).append((n, values[n].shape.index(length)))
        longest = sorted(groups, key=lambda length: -(length or 0))[:_MOST_AXES]
        # One row of a large batch hardly moves a step's weights.
        widths = [False] if self._state else [True, False]
        choices = itertools.product(longest, (False, True), widths)
        return [Rows(tuple(groups[length]), is_last, length, is_single) for length, is_last, is_single in choices]

    def _make_inputs(self, recipe: _Replacement, seed: int) -> list[Any]:
        """One set of inputs, made by `recipe`."""
        values = list(self._base)
        positions = list(self._stats) if recipe.is_thorough else self.doubtful
        integers = [n for n in positions if not is_inexact(values[n])]
        for n in positions:
            if n in integers:
                draw = functools.partial(self._integers, n, recipe, integers.index(n))
            else:
                draw = functools.partial(self._floats, n, recipe)
            values[n] = _drawn(values[n], draw, (seed, n))
        return values

    def _floats(self, n: int, recipe: _Replacement, random: np.random.Generator, index: Sequence[range]) -> np.ndarray:
        """New values for the part `index` of the float input `n`."""
        stats = self._stats[n]
        whole = self._base[n].shape
        shape = tuple(map(len, index))
        is_state = n in self._state
        is_accumulator = is_state and len(whole) > 0 and n not in self._usages[0].mixed
        is_unset = not stats.size or n in self._subject.made_up
        if is_accumulator and is_unset and recipe == _USUAL[1]:
            return np.zeros(shape, np.float32)  # An optimizer's moments then show the gradient undiluted.
        if n in self._subject.made_up and not is_state and not self._subject.is_whole_step:
            size = 1.0
        elif stats.size:
            size = stats.size
        elif self._subject.is_whole_step and whole:
            size = _STATE_SIZE
        else:
            size = 1.0
        may_be_negative = stats.is_signed or (is_unset and not is_state and len(whole) > 0)
        if recipe.floats == "positive" or not may_be_negative:
            values = 0.25 + random.random(shape, np.float32)
        else:
            values = random.standard_normal(shape, np.float32)
        if not is_state:
            values = values * _ramp(whole, index, recipe.last_rows)
        return size * values

    def _integers(
        self, n: int, recipe: _Replacement, turn: int, random: np.random.Generator, index: Sequence[range]
    ) -> np.ndarray:
        """New values for the part `index` of input `n`, which is the `turn`th of the integers and masks."""
        shape = tuple(map(len, index))
        highest = self._highest(n)
        if recipe.integers == "highest":
            return np.full(shape, highest)
        if recipe.integers in ("even", "odd"):
            parity = "odd" if turn % 2 else "even"
            if parity == recipe.integers:
                return np.full(shape, highest)
            return np.full(shape, 0)
        if recipe.integers == "few" and self._base[n].dtype == bool:
            return np.zeros(shape)
        values: np.ndarray
        if recipe.integers == "landmarks" and self._landmarks(n):
            values = random.choice(sorted(self._landmarks(n)), shape)
        elif recipe.integers == "few":
            values = random.integers(0, min(highest, 2), shape, endpoint=True)
        else:
            values = random.integers(0, highest, shape, endpoint=True)
        if self._stats[n].is_sorted:
            return np.sort(values)
        return values

    def _highest(self, n: int) -> int:
        """The largest value to try.

        An index stays within its array, since candidates may treat others differently and all be right.
        """
        dtype = self._base[n].dtype
        if not _is_integer(self._base[n]):
            return 1
        limits = [usage.index_limits[n] for usage in self._usages if n in usage.index_limits]
        if any(n in usage.foreign for usage in self._usages):
            highest = self._lengths[0] - 1
        elif limits:
            highest = max(limits)
        else:
            highest = max([self._lengths[-1], *(2 * landmark for landmark in self._landmarks(n))])
        return min(highest, int(jnp.iinfo(dtype).max))

    def _landmarks(self, n: int) -> set[int]:
        """The constants that an integer is compared with, such as a padding token or the length of a warm-up."""
        if self._base[n].dtype == bool or any(n in usage.foreign | usage.loop_bounds for usage in self._usages):
            return set()
        info = jnp.iinfo(self._base[n].dtype)
        lowest = max(info.min, -_LARGEST_LANDMARK)
        highest = min(info.max, _LARGEST_LANDMARK)
        return {int(constant) for constant in self._constants(n) if lowest <= constant <= highest}

    def _factor_to_thresholds(self, n: int) -> float:
        """The factor that takes a call's floats past the constants that they are compared with.

        Values near one never reach a clip at 30.
        """
        stats = self._stats[n]
        if self._subject.is_whole_step or not is_inexact(self._base[n]):
            return 1
        thresholds = [constant for constant in self._constants(n) if abs(constant) < _HUGE]
        ratio = max(map(abs, thresholds), default=0) / (stats.size or 1)
        factor = 1.0
        if 1 < ratio < _HUGE:
            factor = 2 * ratio
        own = self._usages[0].compared_with.get(n, ())
        misses_a_sign = not stats.is_signed and any(-_HUGE < constant <= 0 for constant in own)
        if misses_a_sign:
            return -factor
        return factor

    def _constants(self, n: int) -> set[float]:
        return set().union(*(usage.compared_with.get(n, ()) for usage in self._usages))


def overwrite_rows(rows: Rows, values: Sequence[Any]) -> list[Any]:
    """`values` with `rows` overwritten by those at the other end, which is how dropping them looks in a mean."""

    def overwritten(axis: int, data: Any) -> np.ndarray:
        copy = np.array(data)
        view = np.moveaxis(copy, axis, 0)
        if rows.is_last:
            view = view[::-1]
        count = 1 if rows.is_single else max(len(view) // 4, 1)
        view[:count] = view[-count:]
        return copy

    changed = list(values)
    for n, axis in rows.axes:
        changed[n] = _edited(values[n], functools.partial(overwritten, axis))
    return changed


def _scaled(array: Any, factor: float) -> Any:
    if factor == 1:
        return array
    with np.errstate(over="ignore"):
        return _edited(array, lambda data: np.asarray(factor * np.asarray(data)).astype(array.dtype))


def _edited(array: Any, edit: Callable[[Any], np.ndarray]) -> Any:
    """A new array from `edit`, placed alike. Of an array that spans processes, each shard is edited by itself."""
    if array.is_fully_addressable:
        return _like(array, edit(array).__getitem__)
    shards = [jax.device_put(edit(shard.data), shard.device) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _stats_of(array: Any) -> _InputStats:
    parts = [array] if array.is_fully_addressable else arrays.shards(array)
    values = np.concatenate([np.asarray(part).ravel() for part in parts])
    is_constant = bool(np.all(values == values[0]))
    if not is_inexact(array):
        is_sorted = array.ndim == 1 and not is_constant and bool(np.all(values[1:] >= values[:-1]))
        return _InputStats(is_constant, is_special=True, is_sorted=is_sorted and array.is_fully_addressable)
    sizes = np.abs(values.astype(np.float32))
    is_ordinary = (sizes > 0) & (sizes < _HUGE)
    if array.size == 1:  # Rates and decays stay as they are, unless they switch something off.
        is_special = not is_ordinary[0] or sizes[0] == 1
    else:
        is_special = is_constant or 1 - is_ordinary.mean() > _MOST_ZEROS
    size = 0.0
    if is_ordinary.any():
        size = float(sizes[is_ordinary].mean())
    return _InputStats(is_constant, bool(is_special), is_signed=bool(np.any(values < 0)), size=size)


def _ramp(whole: Sequence[int], index: Sequence[range], last_rows: float) -> np.ndarray:
    """Factors that grow along each axis. If all rows were alike, the mean of half of them would be the mean of all."""
    axes = [axis for axis, length in enumerate(whole) if length > 1]
    ramp = np.ones([1] * len(whole), np.float32)
    is_last = np.zeros([1] * len(whole), bool)
    for axis in axes:
        along = np.asarray(index[axis], np.float32) / (whole[axis] - 1)
        shape = [1] * len(whole)
        shape[axis] = -1
        ramp = ramp * (2 ** ((3 * along - 2) / len(axes) ** 0.5)).reshape(shape)
        is_last = is_last | (along == 1).reshape(shape)
    return np.where(is_last, last_rows * ramp, ramp)


def _drawn(array: Any, draw: Callable[[np.random.Generator, Sequence[range]], Any], seed: Sequence[int]) -> Any:
    """A random array like `array`. Each shard is seeded by its position, so that replicas agree."""

    def part(slices: Any) -> np.ndarray:
        index = [range(*piece.indices(length)) for piece, length in zip(slices, array.shape, strict=True)]
        random = np.random.default_rng([*seed, *(piece.start for piece in index)])
        with np.errstate(over="ignore"):
            return np.asarray(draw(random, index)).astype(array.dtype)

    return _like(array, part)


def _like(array: Any, part: Callable[[Any], Any]) -> Any:
    """An array with the type and placement of `array`, whose shards come from `part(index)`."""
    made = jax.make_array_from_callback(array.shape, array.sharding, part)
    return arrays.relabel(made, weak_type=array.weak_type, committed=arrays.is_committed(array))


def _is_integer(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.integer))


def _is_number(array: Any) -> bool:
    return array.dtype == bool or _is_integer(array) or bool(jnp.issubdtype(array.dtype, jnp.floating))
