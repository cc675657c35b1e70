"""How a value for the whole batch relates to the same value for each microbatch.

A `Pairing` matches the trace of the whole batch with that of a microbatch. An axis whose size differs between them
holds rows. A `Fact` describes one value of that pair. The functions here give the rules by which an operation changes
a fact's ratio, and `combine` applies a fact to get the whole batch's value from the microbatches' values.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import locations
from perfkit.memory._operations import FlatOperation, Listing, Value

_MOVES = """
    broadcast_in_dim convert_element_type copy cumsum device_put layout_constraint name neg optimization_barrier
    pbroadcast psum psum_invariant pvary reduce_precision reduce_sum reshape reshard rev sharding_constraint slice split
    squeeze stop_gradient tile transpose unstack all_gather all_gather_invariant reduce_scatter
"""
_LINEAR_IN_ALL = frozenset((*_MOVES.split(), "add", "add_any", "sub", "concatenate", "stack", "pad"))
_LINEAR_IN_SOME = {  # To the operands that they are linear in.
    "select_n": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


class BatchForm(enum.Enum):
    """How the whole batch's value is made of the microbatches' values."""

    FIXED = enum.auto()  # It does not depend on the rows: `ratio` times any microbatch's value.
    ROWS = enum.auto()  # `ratio` times the microbatches' values, side by side.
    SUM = enum.auto()  # `ratio` times the sum of the microbatches' values.
    MAX = enum.auto()
    MIN = enum.auto()
    PRODUCT = enum.auto()
    FIRST = enum.auto()  # The first microbatch's value, like `x[0]`.
    DERIVED = enum.auto()  # Known not to be any of the above, like a quotient of sums.
    UNKNOWN = enum.auto()  # Made from rows by code that cannot be followed.


@dataclass(frozen=True)
class Shuffle:
    """One permutation of the rows, by a sort or by indexing."""

    cause: Hashable  # Equal for two shuffles that move the rows alike.
    length: int  # Of the axis that is shuffled.
    is_inverse: bool = False


Order = tuple[Shuffle, ...]


@dataclass(frozen=True)
class RowLayout:
    """Where reshapes have put the rows."""

    blocks: Fraction | None = None  # How often the axis that grows runs through the batch: T for `(T * B, d)`.
    spread: tuple[int, ...] = ()  # Axes that do not grow, and yet run across the microbatches.
    is_summed: bool = False  # It holds sums of groups along such axes. Only their total is the whole batch's.


@dataclass(frozen=True)
class Fact:
    """What is known about one value of the whole batch's trace."""

    form: BatchForm = BatchForm.FIXED
    ratio: float | None = 1.0  # None if the two values are not proportional.
    is_zero: bool = False
    has_data: bool = False  # It depends on the batch.
    has_weights: bool = False  # It depends on what is differentiated.
    has_position: bool = False  # It is made from the rows' places in the array.
    is_continuous: bool = False  # As opposed to made of integers and comparisons, like a mask.
    mixing: str | None = None  # Names an operation before it that makes a row's result depend on other rows.
    is_shuffled: bool = False  # Its rows were routed, padded or joined, so their positions say nothing.
    piece: Any = None  # Which of the rows it holds, if not all of them in order.
    order: Order | None = None  # The shuffles that its rows have been through, if they are known.
    applies: Order | None = None  # For row numbers, the shuffles that indexing with them applies.
    layout: RowLayout = RowLayout()


@dataclass
class Pairing:
    """Two traces, matched. Each key is part of `whole`, and its value is the counterpart in `part`."""

    whole: Listing
    part: Listing
    count: int  # Of microbatches.
    operations: dict[FlatOperation, FlatOperation] = field(default_factory=dict)
    values: dict[Value, Value] = field(default_factory=dict)
    unrolled: set[FlatOperation] = field(default_factory=set)  # From a Python loop over the rows.
    bodies: dict[FlatOperation, list["Pairing"]] = field(default_factory=dict)  # Filled as they are needed.

    def row_axes(self, value: Value) -> tuple[int, ...] | None:
        """The axes that grow with the batch, or None if `value` has no counterpart."""
        if value not in self.values:
            return None
        whole = shape_of(value)
        part = shape_of(self.values[value])
        if len(whole) != len(part):  # An axis of one row was squeezed.
            return (0,) if whole else ()
        return tuple(axis for axis in range(len(whole)) if whole[axis] != part[axis])


def pair_traces(whole: Listing, part: Listing, count: int) -> Pairing:
    """Match the operations in order if the traces are alike, and otherwise by their place in the source."""
    pairing = Pairing(whole, part, count)
    if [operation.name for operation in whole.operations] == [operation.name for operation in part.operations]:
        pairing.operations.update(zip(whole.operations, part.operations, strict=True))
    else:
        # JAX leaves out some reshapes and broadcasts of a single row, and kernels choose their code by size.
        counterparts = _by_site(part)
        for site, operations in _by_site(whole).items():
            if len(operations) == len(counterparts[site]):
                pairing.operations.update(zip(operations, counterparts[site], strict=True))
            elif len(operations) >= count * max(len(counterparts[site]), 1):
                pairing.unrolled.update(operations)

    matches = pairing.operations.items()
    groups = [(whole.inputs, part.inputs)]
    groups += [(ours.outputs, theirs.outputs) for ours, theirs in matches]
    groups += [(ours.inputs, theirs.inputs) for ours, theirs in matches]
    groups += [(whole.outputs, part.outputs)]
    for ours, theirs in groups:
        if len(ours) == len(theirs):
            for value, counterpart in zip(ours, theirs, strict=True):
                pairing.values.setdefault(value, counterpart)
    return pairing


def _by_site(listing: Listing) -> dict[Hashable, list[FlatOperation]]:
    found: dict[Hashable, list[FlatOperation]] = defaultdict(list)
    for operation in listing.operations:
        site = tuple(locations.call_site(eqn) for eqn in (*operation.callers, operation.eqn))
        found[operation.name, site].append(operation)
    return found


def shape_of(value: Value) -> tuple[int, ...]:
    """The shape of `value`. One that is no array, such as a token, counts as a scalar."""
    return tuple(getattr(value.aval, "shape", ()))


def is_float(value: Value) -> bool:
    """Whether `value` is an array of real or complex floats."""
    return hasattr(value.aval, "dtype") and jax.dtypes.issubdtype(value.aval.dtype, jnp.inexact)


def _linear_positions(operation: FlatOperation) -> range:
    """The operands that `operation` only moves or adds."""
    positions = range(len(operation.inputs))
    if operation.name == "convert_element_type":
        output = operation.outputs[0]
        truncates = is_float(operation.inputs[0]) and not is_float(output)
        if truncates or output.aval.dtype == bool:
            return range(0)
    if operation.name in _LINEAR_IN_ALL:
        return positions
    return positions[_LINEAR_IN_SOME.get(operation.name, slice(0))]


def is_linear(operation: FlatOperation, varying: Sequence[bool]) -> bool:
    """Whether the results are linear in the operands that `varying` marks, give or take a constant."""
    positions = [position for position, varies in enumerate(varying) if varies]
    if operation.name in _PRODUCTS:
        return len(positions) <= 1
    if operation.name == "div" and is_float(operation.outputs[0]):
        return not varying[1]
    return set(positions) <= set(_linear_positions(operation))


def ratio_after(operation: FlatOperation, ratios: Sequence[float | None], facts: Sequence[Fact]) -> float | None:
    """By what factor the results change if each operand changes by its ratio."""
    known = [ratio for ratio in ratios if ratio is not None]
    if len(known) < len(ratios):
        return None
    if operation.name in _PRODUCTS:
        return math.prod(known)
    if operation.name == "div" and is_float(operation.outputs[0]):
        return known[0] / known[1]
    linear = _linear_positions(operation)
    if not all(is_close(ratio, 1) for position, ratio in enumerate(known) if position not in linear):
        return None
    return common_ratio([known[position] for position in linear if not facts[position].is_zero])


def stays_zero(operation: FlatOperation, facts: Sequence[Fact]) -> bool:
    """Whether `operation` only moves or adds zeros."""
    linear = _linear_positions(operation)
    return bool(linear) and all(facts[position].is_zero for position in linear)


def common_ratio(ratios: Sequence[float | None]) -> float | None:
    """The ratio that all of `ratios` share, or None."""
    if not ratios:
        return 1.0
    first = ratios[0]
    if first is not None and all(is_close(ratio, first) for ratio in ratios):
        return first
    return None


def is_close(ratio: float | None, expected: float) -> bool:
    """Whether `ratio` is known, and is `expected` up to rounding."""
    return ratio is not None and math.isclose(ratio, expected, rel_tol=1e-6)


def inherited(facts: Sequence[Fact], value: Value) -> Fact:
    """What `value` takes over from operands with these facts, whatever is done to them."""
    return Fact(
        has_data=any(fact.has_data for fact in facts),
        has_weights=any(fact.has_weights for fact in facts),
        has_position=not is_float(value) and any(fact.has_position for fact in facts),
        is_continuous=is_float(value) and any(fact.is_continuous for fact in facts),
        mixing=next((fact.mixing for fact in facts if fact.mixing), None),
    )


def sum_factor(fact: Fact, count: int) -> float:
    """What the sum of the `count` microbatches' values is multiplied by to give the whole batch's."""
    ratio = 1.0 if fact.ratio is None else fact.ratio
    if fact.form is BatchForm.FIXED:
        return ratio / count
    return ratio


def scaled(array: Any, factor: Any) -> Any:
    """`array * factor`, in the dtype of `array`."""
    if isinstance(factor, float) and abs(factor - 1) < 1e-9:
        return array
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array * round(factor)
    return (array * factor).astype(array.dtype)


def combine(fact: Fact, stack: Any) -> Any:
    """The whole batch's value of a reduction, from the stack of each microbatch's."""
    if fact.form is BatchForm.MAX:
        return stack.max(0)
    if fact.form is BatchForm.MIN:
        return stack.min(0)
    if fact.form is BatchForm.FIRST:
        return stack[0]
    if fact.form is BatchForm.PRODUCT:
        return stack.prod(0, dtype=stack.dtype)
    if not jnp.issubdtype(stack.dtype, jnp.inexact):
        if fact.form is BatchForm.FIXED:
            return scaled(stack[0], fact.ratio)
        return scaled(stack.sum(0, dtype=stack.dtype), fact.ratio)
    wide = stack.astype(jnp.promote_types(stack.dtype, jnp.float32))
    return scaled(wide.sum(0), sum_factor(fact, len(stack))).astype(stack.dtype)


def combine_passed_back(fact: Fact, stack: Any, shares: jax.Array) -> Any:
    """`combine` for a statistic that a backward rule passes back.

    A microbatch without a share may have passed back NaN, so the first that has one stands in for it.
    """
    if fact.form is BatchForm.SUM:
        return combine(fact, stack)
    counts = jnp.expand_dims(shares != 0, range(1, stack.ndim))
    return combine(fact, jnp.where(counts, stack, stack[jnp.argmax(shares != 0)]))
