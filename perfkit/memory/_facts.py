"""How a value for the whole batch relates to that value for each microbatch, and how one operation changes that."""

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from perfkit.memory._operations import Operation, Value


class Form(enum.Enum):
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
    cause: Hashable  # Equal for two shuffles that move the rows alike.
    length: int  # Of the axis that is shuffled.
    is_inverse: bool = False


Order = tuple[Shuffle, ...]


@dataclass(frozen=True)
class Layout:
    """Where reshapes have put the rows."""

    blocks: Fraction | None = None  # How often the axis that grows runs through the batch: T for `(T * B, d)`.
    spread: tuple[int, ...] = ()  # Axes that do not grow, and yet run across the microbatches.
    is_summed: bool = False  # It holds sums of groups along such axes. Only their total is the whole batch's.


@dataclass(frozen=True)
class Fact:
    form: Form = Form.FIXED
    ratio: float | None = 1.0  # None if the two values are not proportional.
    is_zero: bool = False
    has_data: bool = False
    has_weights: bool = False
    has_position: bool = False  # It is made from the rows' places in the array.
    is_continuous: bool = False  # As opposed to made of integers and comparisons, like a mask.
    mixing: str | None = None  # Names an operation before it that makes a row's result depend on other rows.
    is_shuffled: bool = False  # Its rows were routed, padded or joined, so their positions say nothing.
    piece: Any = None  # Which of the rows it holds, if not all of them in order.
    order: Order | None = None  # The shuffles that its rows have been through, if they are known.
    applies: Order | None = None  # For row numbers, the shuffles that indexing with them applies.
    layout: Layout = Layout()


_MOVES = """
    broadcast_in_dim convert_element_type copy cumsum device_put layout_constraint name neg optimization_barrier
    pbroadcast psum psum_invariant pvary reduce_precision reduce_sum reshape reshard rev sharding_constraint slice split
    squeeze stop_gradient tile transpose unstack all_gather all_gather_invariant reduce_scatter
"""
_LINEAR_IN_ALL = frozenset((*_MOVES.split(), "add", "add_any", "sub", "concatenate", "stack", "pad"))
_LINEAR_IN_SOME = {
    "select_n": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


def is_float(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jax.dtypes.issubdtype(value.aval.dtype, jnp.inexact)


def _linear_positions(operation: Operation) -> range:
    """The operands that `operation` only moves or adds."""
    positions = range(len(operation.inputs))
    if operation.name == "convert_element_type" and is_float(operation.inputs[0]) > is_float(operation.outputs[0]):
        return range(0)
    if operation.name == "convert_element_type" and operation.outputs[0].aval.dtype == bool:
        return range(0)
    if operation.name in _LINEAR_IN_ALL:
        return positions
    return positions[_LINEAR_IN_SOME.get(operation.name, slice(0))]


def is_linear(operation: Operation, varying: Sequence[bool]) -> bool:
    """Whether the results are linear in the operands that `varying` marks, give or take a constant."""
    positions = [position for position, varies in enumerate(varying) if varies]
    if operation.name in _PRODUCTS:
        return len(positions) <= 1
    if operation.name == "div" and is_float(operation.outputs[0]):
        return not varying[1]
    return set(positions) <= set(_linear_positions(operation))


def ratio_after(operation: Operation, ratios: Sequence[float | None], facts: Sequence[Fact]) -> float | None:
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


def stays_zero(operation: Operation, facts: Sequence[Fact]) -> bool:
    linear = _linear_positions(operation)
    return bool(linear) and all(facts[position].is_zero for position in linear)


def common_ratio(ratios: Sequence[float | None]) -> float | None:
    first = ratios[0] if ratios else 1.0
    return first if first is not None and all(is_close(ratio, first) for ratio in ratios) else None


def is_close(ratio: float | None, expected: float) -> bool:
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
