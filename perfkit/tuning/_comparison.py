"""Whether a candidate computes what the reference does.

How far results may differ depends on the coarsest dtype in the reference's program, and on how far the reference's own
results move when its inputs move by a rounding error. Without the second, a gradient that is zero but for rounding,
which Adam then magnifies, would disqualify every candidate. An element that jumps, as one on a threshold does, is
excused alone: its jump must not widen the allowance of the others.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._compat import arrays, executables, jaxprs
from perfkit.cache import exact_digest
from perfkit.tuning._usage import Usage

_TOLERANCES = {52: 1e-9, 23: 2e-4, 10: 5e-3, 7: 3e-2}  # By the bits in a mantissa.
_COARSEST_TOLERANCE = 0.25  # The tolerance for any float with fewer bits.
_MATMUL_BITS = {"gpu": 10, "tpu": 7}  # Of a float32 matmul at the default precision.
_NOISE_FACTOR = 4
# An update that is nothing but rounding varies widely from one nudge to the next, and more so once Adam squares it.
_PURE_NOISE_FACTOR = 32
_NUDGES = 4
_FEW_DECISIONS = 16
_ORDINARY_SHARE = 0.9  # Of a result's elements. A move far beyond theirs is a jump.
_WIDEST_ALLOWANCE = 0.1  # Of a result's typical size.
# Adam and its kin flip the update of an element whose gradient is near zero, and each rounding flips other ones.
_FLIP_FACTOR = 2
_WIDEST_FLIP_ALLOWANCE = 0.5  # Of an update's typical size.
_FINE_BITS = 23  # With fewer, real updates move as far as pure noise does, and that allowance would hide faults.
_PADDING_EXPONENT = 14  # That of -1e4, the mildest mask in common use.
_PADDING_GAP = 8  # In powers of two.


class Nudge(NamedTuple):
    """A random change of the inputs by a rounding error. It shows how far rounding alone moves the results."""

    bits: int  # In the mantissa whose last place moves.
    seed: int


def mantissa_bits(jaxpr: Any, platform: str) -> int:
    """The bits in the mantissa of the coarsest float in a program, which set the tolerance."""
    bits = 52
    for equation, _ in jaxprs.equations(jaxpr):
        is_matmul = equation.primitive.name in ("dot_general", "conv_general_dilated")
        for variable in (*equation.invars, *equation.outvars):
            if not is_inexact(variable.aval):
                continue
            own = int(jnp.finfo(variable.aval.dtype).nmant)
            if is_matmul and own == 23:
                own = _MATMUL_BITS.get(platform, own)
            bits = min(bits, own)
    return bits


def is_inexact(value: Any) -> bool:
    """Whether `value` has a float or complex dtype."""
    return hasattr(value, "dtype") and not arrays.is_key(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def comparable_digest(lowered: Any) -> str | None:
    """A digest that only equal programs share. None if it has callbacks, whose text does not show what they do."""
    if executables.has_callbacks(lowered):
        return None
    return exact_digest(lowered)


def nudged(values: Sequence[Any], nudge: Nudge | None) -> Sequence[Any]:
    """`values` with `nudge` applied to their floats, or unchanged without one."""
    if nudge is None:
        return values
    return [_nudged(value, nudge) for value in values]


def _nudged(array: Any, nudge: Nudge) -> Any:
    """A new array, placed alike, whose elements have grown by up to two units in the last place."""
    if not is_inexact(array) or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    step = 2.0 ** -min(nudge.bits, int(jnp.finfo(array.dtype).nmant))

    def part(data: Any) -> np.ndarray:
        values = np.asarray(data)
        wide = values.astype(np.promote_types(values.dtype, np.float32))
        units = np.random.default_rng(nudge.seed).integers(3, size=values.shape, dtype=np.uint8)
        factors = 1 + step * units.astype(wide.dtype)
        # Whole numbers stay, as they may be masks, counts or the largest number there is.
        return (wide * np.where(wide == np.round(wide), 1, factors)).astype(values.dtype)

    shards = [jax.device_put(part(shard.data), shard.device) for shard in array.addressable_shards]
    made = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return arrays.relabel(made, weak_type=array.weak_type, committed=arrays.is_committed(array))


class Subject(NamedTuple):
    """What the check needs in order to run a program on other inputs than the given ones."""

    values: Sequence[Any]  # The given ones.
    on: Callable[[Sequence[Any]], "Runnable"]  # The same program with other inputs.
    usage: Usage
    may_be_constant: Collection[
        int
    ]  # Results that prove something even if no input changes them, unless they are zero.
    may_be_zero: Collection[int]  # Results that are no cause for doubt if they are zero.
    made_up: Collection[int]  # Inputs for which no real value was at hand.
    examples: Mapping[int, Any]  # The user's, by the input that they stand for.
    updated: Mapping[int, int]  # The input that a result is an update of.
    is_whole_step: bool


class Runnable(NamedTuple):
    """A compiled candidate, with its inputs and a description of its results."""

    compiled: Any  # Of flat arrays.
    inputs: Callable[[Nudge | None], Sequence[Any]]  # For one run.
    bits: int  # From `mantissa_bits`.
    memory_bytes: int | None
    digest: str | None  # Equal programs are timed once.
    names: Sequence[str]  # Of its flat results.
    form: Any  # How those are put together.
    starts: Callable[[Nudge | None], Mapping[int, Any]] = lambda _: {}  # The input that a result is an update of.
    subject: Subject | None = None

    def is_like(self, other: "Runnable") -> bool:
        """Whether both give results of the same structure."""
        return (len(self.names), self.form) == (len(other.names), other.form)


class _Expected(NamedTuple):
    """One of the reference's results: its type, and its values on the host, flat."""

    like: jax.ShapeDtypeStruct
    values: np.ndarray


class Reference:
    """The reference's results on one set of inputs, and how far a candidate's may differ from them.

    The results are kept on the host. Of an array that spans processes, each rank compares its own part.
    """

    def __init__(self, outputs: Sequence[Any], program: Runnable, *, by_element: bool) -> None:
        """Without `by_element`, arrays are compared by their norms, which forgives a few stray elements."""
        likes = [jax.ShapeDtypeStruct(output.shape, output.dtype, sharding=output.sharding) for output in outputs]
        self._expected = [_Expected(like, _on_host(out, like)) for like, out in zip(likes, outputs, strict=True)]
        self._program = program
        self._by_element = by_element
        self._tolerance = _TOLERANCES.get(program.bits, _COARSEST_TOLERANCE)
        self._starts = {n: start for n, start in program.starts(None).items() if is_inexact(start)}
        self._floats = [n for n, (like, values) in enumerate(self._expected) if is_inexact(like) and values.size]
        self._nudges = 0
        self._noise = [0.0] * len(outputs)  # For every element.
        self._flips = [0.0] * len(outputs)  # For an update as a whole.
        self._jumps: dict[int, np.ndarray] = {}  # For single elements.
        # The updates that every nudge so far has scrambled, each with its largest move.
        self._scrambled = {n: 0.0 for n in self._floats if n in self._starts and program.bits >= _FINE_BITS}

    def nudges_wanted(self) -> int:
        """How many more nudges could widen the allowance."""
        if not self._nudges:
            return 1
        has_single_numbers = any(self._expected[n].values.size == 1 for n in self._floats)
        if self._scrambled or self._jumps or has_single_numbers:
            return _NUDGES - self._nudges
        return 0

    def allow_for_nudge(self, run: Callable[[Runnable, Nudge], Sequence[Any] | None]) -> None:
        """Run the reference on nudged inputs, and widen the allowance by how far its results move.

        `run` gives None if the program fails on those inputs, which earns no allowance.
        """
        nudge = Nudge(self._program.bits, seed=self._nudges)
        self._nudges += 1
        outputs = run(self._program, nudge)
        if outputs is None:
            self._scrambled.clear()
            return
        nudged_starts = self._program.starts(nudge)
        for n in self._floats:
            like, expected = self._expected[n]
            actual = _on_host(outputs[n], like)
            if n in self._starts:
                start = _on_host(self._starts[n], like)
                with np.errstate(invalid="ignore"):
                    actual = actual - (_on_host(nudged_starts[n], like) - start)
            sizes = _sizes(expected)
            moved = np.where(_padding(sizes, like.dtype), 0, np.nan_to_num(_distance(actual, expected), posinf=0))
            if n not in self._starts:
                self._allow_for(n, moved, None)
                continue
            update = _distance(expected, start)
            self._allow_for(n, moved, update)
            if n in self._scrambled and _is_scrambled(moved, update, sizes, like.dtype):
                self._scrambled[n] = max(self._scrambled[n], _rms(moved))
            else:
                self._scrambled.pop(n, None)
        if self._nudges == _NUDGES:
            for n, noise in self._scrambled.items():
                self._noise[n] = _PURE_NOISE_FACTOR * noise

    def _allow_for(self, n: int, moved: np.ndarray, update: np.ndarray | None) -> None:
        """Widen the allowance of result `n`, whose elements a nudge has `moved`. `update` is set for new state."""
        ordinary = float(np.quantile(moved, _ORDINARY_SHARE, method="higher"))
        jumps = np.where(moved > _NOISE_FACTOR * ordinary, moved, 0)
        if jumps.any():
            self._jumps[n] = np.maximum(self._jumps.get(n, 0), _NOISE_FACTOR * jumps)
        if update is not None:
            flips = min(_FLIP_FACTOR * _rms(jumps), _WIDEST_FLIP_ALLOWANCE * _rms(update))
            self._flips[n] = max(self._flips[n], flips)
        if self._nudges > 1 and moved.size > 1:  # One nudge samples an array well, but may miss a single number.
            return
        noise = ordinary if self._by_element else _rms(moved - jumps)
        self._noise[n] = max(self._noise[n], _NOISE_FACTOR * noise)
        # A single number or an update may be nothing but rounding, and so may a result that is tiny beside the others.
        if update is None and moved.size > 1 and self._typical(n) > self._tolerance * self._largest_typical:
            self._noise[n] = min(self._noise[n], _WIDEST_ALLOWANCE * self._typical(n))

    def _typical(self, n: int) -> float:
        """The root mean square of result `n`, without its padding."""
        like, expected = self._expected[n]
        sizes = _sizes(expected)
        return _rms(np.where(_padding(sizes, like.dtype), 0, sizes))

    @functools.cached_property
    def _largest_typical(self) -> float:
        """The largest typical size. Single numbers are left out, as a sum is large only by the count of its terms."""
        return max(self._typical(n) for n in self._floats if self._expected[n].values.size > 1)

    def has_allowance(self) -> bool:
        """Whether a candidate has needed more than the tolerance."""
        return self._nudges > 0

    def is_lax(self) -> bool:
        """Whether a result, which is no update, may differ by a good part of its size."""
        results = [n for n in self._floats if n not in self._starts and self._noise[n]]
        return any(self._noise[n] >= _WIDEST_ALLOWANCE * self._typical(n) for n in results)

    def decisions(self) -> list[int]:
        """The results that are only a few signs, flags or indices. A wrong candidate may well get them right."""
        few = [(n, like, values) for n, (like, values) in enumerate(self._expected) if values.size < _FEW_DECISIONS]
        return [n for n, like, values in few if not is_inexact(like) or np.isin(values, (-1, 0, 1)).all()]

    def all_zero(self) -> list[int]:
        """The positions of the results that are zero throughout."""
        return [n for n, (_, values) in enumerate(self._expected) if values.size and not values.any()]

    def with_nan(self) -> list[int]:
        """The positions of the results that hold a NaN."""
        return [n for n in self._floats if np.isnan(self._expected[n].values).any()]

    def checksums(self) -> list[int]:
        """A checksum of each result. Adding zero first turns -0.0 into 0.0."""
        return [zlib.crc32((values + values.dtype.type(0)).tobytes()) for _, values in self._expected]

    def differing(self, outputs: Sequence[Any]) -> list[int]:
        """The positions among `outputs`, which come from the reference's own program, that would be refused."""
        return [n for n, output in enumerate(outputs) if self._fault(n, output)]

    def difference(self, outputs: Sequence[Any], program: Runnable) -> str:
        """How the `outputs` of `program` differ from the reference's, as text. Empty if they match."""
        if not program.is_like(self._program):
            return "its results have another structure than the reference's"
        for name, output, (like, _) in zip(program.names, outputs, self._expected, strict=True):
            if (output.shape, output.dtype) != (like.shape, like.dtype):
                return f"{name} is {output.dtype}{list(output.shape)}, not {like.dtype}{list(like.shape)}"
        faults = [self._fault(n, output) for n, output in enumerate(outputs)]  # Every rank fetches all of them.
        return first_fault(faults)

    def _fault(self, n: int, output: Any) -> str:
        """How `output` differs from result `n`. Empty if it matches."""
        like, expected = self._expected[n]
        name = self._program.names[n]
        actual = _on_host(output, like)
        if not (is_inexact(like) and expected.size):
            if np.array_equal(actual, expected):
                return ""
            return f"{name} differs from the reference's"
        errors = _distance(actual, expected)
        if n in self._jumps:
            errors = np.where(errors <= self._jumps[n], 0, errors)
        if self._is_close(n, errors):
            return ""
        return f"{name} differs from the reference's by up to {float(errors.max()):.3g}"

    def _is_close(self, n: int, errors: np.ndarray) -> bool:
        """Whether these errors of the elements of result `n` are within its allowance."""
        like, expected = self._expected[n]
        sizes = _sizes(expected)
        padding = _padding(sizes, like.dtype)
        typical = _rms(np.where(padding, 0, sizes))
        if self._by_element:
            return bool(np.all(errors <= self._tolerance * (sizes + typical) + self._noise[n]))
        allowed = self._tolerance * typical
        allowed_in_padding = self._tolerance * sizes[padding]
        if n in self._starts:  # Beside a weight, even a reversed update is small.
            update = _distance(expected, _on_host(self._starts[n], like))
            eps = float(jnp.finfo(like.dtype).eps)
            allowed = min(allowed, self._tolerance * _rms(update) + eps * typical)
            by_update = self._tolerance * update[padding] + eps * sizes[padding]
            allowed_in_padding = np.minimum(allowed_in_padding, by_update)
        is_close = _rms(np.where(padding, 0, errors)) <= allowed + self._noise[n] + self._flips[n]
        return is_close and bool(np.all(errors[padding] <= allowed_in_padding))


def first_fault(faults: Iterable[str]) -> str:
    """The first text that is not empty, or an empty one."""
    for fault in faults:
        if fault:
            return fault
    return ""


def _sizes(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0)


def _padding(sizes: np.ndarray, dtype: Any) -> np.ndarray:
    """A mask of the elements that are huge and far above the others. They must not make every error look small."""
    least = 1e-3 * float(jnp.finfo(dtype).max)
    if sizes.max() >= 2.0 ** (_PADDING_EXPONENT - 1):
        _, exponents = np.frexp(sizes)
        present = np.flatnonzero(np.bincount(exponents.clip(0)))
        follows_a_gap = np.diff(present) >= _PADDING_GAP
        above = present[1:][follows_a_gap & (present[1:] >= _PADDING_EXPONENT)]
        least = min([least, *2.0 ** (above - 1)])
    return sizes >= least


def _is_scrambled(moved: np.ndarray, update: np.ndarray, sizes: np.ndarray, dtype: Any) -> bool:
    """Whether a nudge has changed an update so much that it is nothing but rounding.

    Most elements must move, and by more than the state's own last place. A broken tie moves only a few.
    """
    signal = _rms(update)
    has_moved = moved > 0.01 * signal + float(jnp.finfo(dtype).eps) * sizes
    return _rms(moved) >= 0.1 * signal and bool(has_moved.mean() >= 0.5)


def _distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The absolute difference. It is zero where both are NaN or the same infinity, and infinite where only one is."""
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(is_same, 0, np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf))


def _rms(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def _on_host(array: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """This rank's part of `array`, split as `like` is, flat, and with floats at least 32 bits wide."""
    if array.is_fully_addressable:
        parts = [arrays.physical(array)]
    else:
        if not array.sharding.is_equivalent_to(like.sharding, array.ndim):
            array = _resharder(like.sharding)(array)
        parts = arrays.shards(arrays.physical(array))
    values = np.concatenate([np.asarray(part).ravel() for part in parts])
    if is_inexact(like):
        return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return values


@functools.lru_cache(maxsize=64)
def _resharder(sharding: Any) -> Callable[[Any], Any]:
    return jax.jit(lambda array: array, out_shardings=sharding)
