"""Where the operands of repeated layers come from, and the one layer that can stand for them all.

Across the layers, each operand of each operation is one of these:

| Kind | In each layer it is |
|---|---|
| Own | The same result of the layer itself |
| Carried | The same result of the layer so many before. The first layers take values from outside |
| Shared | One and the same value from outside |
| Stacked | A value of its own from outside, such as a weight, a key or a number |

A slice whose place differs by layer, as in `keys[i]`, is taken before the loop, and its result is stacked.

A loop differentiates all its layers alike. Where a layer had no tangent or cotangent it gets zeros, which an infinite
slope, such as that of `sqrt` at 0, turns into NaN. So what a layer computes on the side, from such an operation on,
runs after the loop.
"""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from perfkit.compiler._primitives import FINITE_SLOPES
from perfkit.compiler._rewrite import Derivatives
from perfkit.compiler.layers._likeness import of_constant
from perfkit.compiler.layers._repeats import MIN_LAYERS, Repeat, common_regions
from perfkit.memory import FlatOperation, Region, Tagged, Value, needed_for


class Carried(NamedTuple):
    inner: Value  # What the layer reads.
    source: Value  # The layer's result that a later one reads as `inner`.
    initial: Sequence[Value]  # One for each layer that has no such earlier one.


class Stacked(NamedTuple):
    inner: Value
    by_layer: Sequence[Value]


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Repeated layers, as one layer and what it is given in each turn."""

    repeat: Repeat
    slices: Sequence[FlatOperation]  # To run before the loop.
    layer: Sequence[FlatOperation]  # Its results are the first layer's values. It reads shared values as they are.
    sides: Sequence[FlatOperation]  # To run after it.
    carried: Sequence[Carried]
    stacked: Sequence[Stacked]
    results: dict[Value, Sequence[Value]]  # For each value of `layer`, what it is in each layer.
    regions: tuple[Region, ...]  # The checkpoints around the whole stack.


class _Source(NamedTuple):
    """Where in a repeat an operand is made."""

    lag: int  # So many layers earlier,
    offset: int  # by the operation at this place in the layer,
    result: int  # as this one of its results.


class Wiring:
    """The data flow among the operations of a listing."""

    def __init__(self, operations: Sequence[FlatOperation], derivatives: Derivatives) -> None:
        self._operations = operations
        self._derivatives = derivatives
        self._places = {
            value: (position, result)
            for position, operation in enumerate(operations)
            for result, value in enumerate(operation.outputs)
        }

    def chained_layers(self, repeat: Repeat) -> int:
        """All the repeat's layers if the second reads anything that the first makes, and otherwise none."""
        _, second = repeat._replace(layers=2).of(self._operations)
        first = range(repeat.start, repeat.start + repeat.period)
        read = (value for operation in second for value in operation.inputs)
        is_chain = any(value in self._places and self._places[value][0] in first for value in read)
        return repeat.layers if is_chain else 0

    def fitting_layers(self, repeat: Repeat) -> int:
        """How many of the repeat's first layers one loop can run."""
        if not self.chained_layers(repeat):
            return 0
        moving = self._moving_slices(repeat._replace(layers=MIN_LAYERS))
        fitting = repeat.layers
        for offset in range(repeat.period):
            column = self._column(repeat._replace(layers=fitting), offset)
            if offset in moving:
                fitting = _count_while(self._source(repeat, n, op.inputs[0], ()) is None for n, op in enumerate(column))
            elif column[0].name == "slice":
                fitting = _like_first(column)
            for slot in range(len(column[0].inputs)):
                operands = [operation.inputs[slot] for operation in column[:fitting]]
                fitting = self._fitting_operands(repeat, operands, moving)
            if fitting < MIN_LAYERS:
                break
        return fitting

    def _fitting_operands(self, repeat: Repeat, operands: Sequence[Value], moving: Collection[int]) -> int:
        """For one operand in each layer: how many of the first layers agree on its kind."""
        sources = [self._source(repeat, n, value, moving) for n, value in enumerate(operands)]
        outside = _count_while(source is None for source in sources)
        alike = _count_while(self._may_stack(value, operands[0]) for value in operands[:outside])
        if alike < outside or outside == len(operands):
            return alike
        source = sources[outside]
        assert source is not None
        if source.lag != outside:  # Earlier layers could have read such a result too, and did not.
            return outside
        return outside + _count_while(later == source for later in sources[outside:])

    def _may_stack(self, value: Value, first: Value) -> bool:
        """A frozen weight is not stacked with trained ones, since its gradient would then be computed too."""
        if value is first:
            return True
        is_array = isinstance(value.aval, jax.core.ShapedArray) and value.aval.dtype != jax.dtypes.float0
        return is_array and (value in self._derivatives.needed) == (first in self._derivatives.needed)

    def stack(self, repeat: Repeat) -> Stack:
        """For a repeat whose layers all fit."""
        moving = self._moving_slices(repeat)
        regions = common_regions(self._operations[repeat.start : repeat.end])
        columns = [self._column(repeat, offset) for offset in range(repeat.period)]
        steep = self._steep_sides(repeat)
        carried: dict[Hashable, Carried] = {}
        stacked: dict[Hashable, Stacked] = {}

        def inner_value(operands: Sequence[Value]) -> Value:
            source = self._source(repeat, repeat.layers - 1, operands[-1], moving)
            fresh = Value(operands[0].aval)
            if source is None:
                key = tuple(map(_identity, operands))
                if len(set(key)) == 1:
                    return operands[0]
                return stacked.setdefault(key, Stacked(fresh, operands)).inner
            if source.lag == 0:
                return operands[0]
            initial = operands[: source.lag]
            made = columns[source.offset][0].outputs[source.result]
            return carried.setdefault((made, *map(_identity, initial)), Carried(fresh, made, initial)).inner

        layer = []
        slices = []
        results: dict[Value, Sequence[Value]] = {}
        inner_regions = _InnerRegions(len(regions))
        for offset, column in enumerate(columns):
            if offset in moving:
                slices += [dataclasses.replace(operation, regions=regions) for operation in column]
                continue
            if offset in steep:
                continue
            inputs = map(inner_value, zip(*(operation.inputs for operation in column), strict=True))
            layer.append(dataclasses.replace(column[0], inputs=list(inputs), regions=inner_regions.of(column)))
            for values in zip(*(operation.outputs for operation in column), strict=True):
                results[values[0]] = values
        return Stack(
            repeat=repeat,
            slices=slices,
            layer=layer,
            sides=[ops[offset] for ops in repeat.of(self._operations) for offset in steep],
            carried=list(carried.values()),
            stacked=list(stacked.values()),
            results=results,
            regions=regions,
        )

    def _steep_sides(self, repeat: Repeat) -> list[int]:
        """The offsets of the operations that no later layer needs, from one that may have an infinite slope on."""
        first, *later = repeat.of(self._operations)
        passing_on = set(needed_for(first, (value for layer in later for op in layer for value in op.inputs)))
        steep = []
        results: set[Value] = set()
        for offset, operation in enumerate(first):
            if operation in passing_on:
                continue
            if not results.isdisjoint(operation.inputs) or self._may_be_steep(operation):
                steep.append(offset)
                results.update(operation.outputs)
        return steep

    def _may_be_steep(self, operation: FlatOperation) -> bool:
        varied = self._derivatives.varied
        if not any(value in varied for value in operation.outputs):
            return False
        if operation.name == "div":
            return operation.inputs[1] in varied
        if operation.name == "integer_pow":
            return operation.eqn.params["y"] < 0
        return operation.name not in FINITE_SLOPES

    def _column(self, repeat: Repeat, offset: int) -> Sequence[FlatOperation]:
        """The operation at this place in each layer."""
        return self._operations[repeat.start + offset : repeat.end : repeat.period]

    def _moving_slices(self, repeat: Repeat) -> set[int]:
        """The offsets of the slices that the layers take at different places."""
        offsets = (n for n in range(repeat.period) if self._operations[repeat.start + n].name == "slice")
        return {n for n in offsets if _like_first(self._column(repeat, n)) < repeat.layers}

    def _source(self, repeat: Repeat, reader: int, value: Value, moving: Collection[int]) -> _Source | None:
        """For an operand of the layer with the number `reader`. None if it comes from outside the loop."""
        position, result = self._places.get(value, (-1, 0))
        layer, offset = divmod(position - repeat.start, repeat.period)
        if layer < 0 or offset in moving:
            return None
        return _Source(reader - layer, offset, result)


class _InnerRegions:
    """Makes the checkpoints within the one layer, whose tags name the blocks of all layers."""

    def __init__(self, outer: int) -> None:
        self._outer = outer
        self._made: dict[Region, Region] = {}

    def of(self, column: Sequence[FlatOperation]) -> tuple[Region, ...]:
        by_depth = list(zip(*(operation.regions[self._outer :] for operation in column), strict=True))
        for regions in by_depth:
            if regions[0] not in self._made:
                self._made[regions[0]] = _joined(regions)
        return tuple(self._made[regions[0]] for regions in by_depth)


def _joined(regions: Sequence[Region]) -> Region:
    policy = regions[0].policy
    if isinstance(policy, Tagged):
        blocks = [block for region in regions if isinstance(region.policy, Tagged) for block in region.policy.blocks]
        policy = Tagged(tuple(dict.fromkeys(blocks)), policy.policy)
    return Region(policy, prevent_cse=False)  # The two passes are two loops, which the compiler cannot merge.


def _identity(value: Value) -> Hashable:
    """Each use of a literal has a `Value` of its own."""
    if value.constant is None:
        return value
    return value.aval, of_constant(value.constant)


def _like_first(column: Sequence[FlatOperation]) -> int:
    """How many of the first operations have equal parameters."""
    return _count_while(operation.eqn.params == column[0].eqn.params for operation in column)


def _count_while(conditions: Iterable[bool]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, conditions))
