"""Following the rows through reshapes, which can spread them over axes that do not grow with the batch.

In `x.reshape(2, -1, d)` the first axis tells the halves of the batch apart, but in a microbatch its own halves. That
does no harm as long as the loss treats all entries of such an axis alike, and in the end merges or sums them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from perfkit._compat import jaxprs
from perfkit.memory._operations import FlatOperation, Value
from perfkit.memory.microbatches import _facts, _mixing
from perfkit.memory.microbatches._facts import BatchForm, Fact, Pairing, RowLayout, shape_of
from perfkit.memory.microbatches._mixing import mark_mixing

_GROUPS = "works on groups of rows that a reshape made, which are other groups in a microbatch"
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
_KEEP_SUMS = ("reduce_sum", "mul", "div", "neg", "add", "sub", "convert_element_type", "squeeze", "reshape")
_CUTS = ("slice", "split", "unstack")


def after(fact: Fact, operation: FlatOperation, facts: Sequence[Fact], output: Value, pairing: Pairing) -> Fact:
    """`fact`, with how `operation` lays out the rows in `output`."""
    for position, operand in enumerate(facts):
        if operand.layout.is_summed and not _keeps_sums(operation, facts):
            return mark_mixing(fact, operation, _GROUPS)
        if operand.layout.spread and operation.name != "reshape":
            return _after_spread(fact, operation, facts, position, output, pairing)
    if operation.name == "reshape":
        return replace(fact, layout=_reshaped(operation, facts[0], pairing))
    if fact.form is not BatchForm.ROWS:
        is_pending = any(operand.layout.is_summed for operand in facts) and bool(shape_of(output))
        return replace(fact, layout=RowLayout(is_summed=is_pending))
    has_pieces = len({operand.piece for operand in facts if operand.has_data}) > 1
    if has_pieces and _mixing.stacks(operation) and not _mixing.acts_along_rows(pairing, operation):
        return replace(fact, layout=RowLayout(spread=(_mixing.joined_axis(operation),)))
    if _folds_differ(operation, facts):
        return mark_mixing(fact, operation, "combines arrays whose rows were flattened in different orders")
    is_summed = any(operand.layout.is_summed for operand in facts)
    return replace(fact, layout=RowLayout(_blocks(operation, facts, pairing), is_summed=is_summed))


def common(layouts: Sequence[RowLayout]) -> RowLayout:
    """The one layout that is known among `layouts`. If there are none or several, nothing is known."""
    known = set(layouts) - {RowLayout()}
    if len(known) == 1:
        return known.pop()
    return RowLayout()


def within_scan(operation: FlatOperation, facts: Sequence[Fact]) -> list[Fact]:
    """The facts of a scan's operands as its body sees them, without the scanned axis."""
    first = sum(jaxprs.scan_counts(operation.eqn))
    inner = list(facts[:first])
    for fact in facts[first:]:
        layout = replace(fact.layout, spread=tuple(axis - 1 for axis in fact.layout.spread if axis))
        if 0 in fact.layout.spread:
            layout = replace(layout, blocks=None)
        inner.append(replace(fact, layout=layout))
    return inner


def after_scan(operation: FlatOperation, facts: Sequence[Fact], results: Sequence[Fact]) -> list[Fact]:
    """The facts of a scan's results, from those of its body's."""
    start, carried = jaxprs.scan_counts(operation.eqn)
    is_over_groups = any(0 in fact.layout.spread for fact in facts[start + carried :])
    outer = []
    for fact in results[:carried]:
        if is_over_groups and fact.form is BatchForm.ROWS and fact.has_data:  # The carry links the groups.
            fact = mark_mixing(fact, operation, _GROUPS)
        outer.append(fact)
    for fact in results[carried:]:
        layout = replace(fact.layout, spread=tuple(axis + 1 for axis in fact.layout.spread))
        if is_over_groups and fact.has_data:
            layout = RowLayout(spread=(0, *layout.spread), is_summed=layout.is_summed or fact.form is BatchForm.SUM)
        outer.append(replace(fact, layout=layout))
    return outer


def _folds_differ(operation: FlatOperation, facts: Sequence[Fact]) -> bool:
    """Whether arithmetic combines arrays that were flattened in different orders, like `(T, B)` and `(B, T)`."""
    if operation.name not in ("add", "sub", "mul", "div"):
        return False
    return len({fact.layout.blocks for fact in facts if fact.order == ()} - {None}) > 1


def _blocks(operation: FlatOperation, facts: Sequence[Fact], pairing: Pairing) -> Fraction | None:
    """How often the output's axis of rows runs through the batch, if that is known."""
    layouts = [fact.layout for fact in facts if fact.form is BatchForm.ROWS]
    blocks = common(layouts).blocks
    if _mixing.indexes_rows(pairing, operation) and not operation.name.startswith("ragged"):
        if operation.name == "gather" and _keeps_length(operation, pairing):
            return facts[0].layout.blocks
        return None
    if blocks is None or not _mixing.acts_along_rows(pairing, operation):
        return blocks
    is_even = len({shape_of(value) for value in operation.inputs}) == 1
    if operation.name in ("concatenate", "tile") and is_even and all(fact.piece is None for fact in facts):
        return blocks * _row_count(operation.outputs[0], pairing) / _row_count(operation.inputs[0], pairing)
    return None


def _keeps_length(operation: FlatOperation, pairing: Pairing) -> bool:
    return _row_count(operation.inputs[0], pairing) == _row_count(operation.outputs[0], pairing)


def _row_count(value: Value, pairing: Pairing) -> int:
    return math.prod(shape_of(value)[axis] for axis in pairing.row_axes(value) or ())


def _row_axis(value: Value, pairing: Pairing) -> int | None:
    axes = pairing.row_axes(value) or ()
    if len(axes) != 1 or len(shape_of(value)) != len(shape_of(pairing.values[value])):
        return None
    return axes[0]


def _reshaped(operation: FlatOperation, fact: Fact, pairing: Pairing) -> RowLayout:
    """The layout after a reshape of an operand with this fact."""
    operand = operation.inputs[0]
    output = operation.outputs[0]
    before = shape_of(operand)
    shape = shape_of(output)
    old_axis = _row_axis(operand, pairing)
    axis = _row_axis(output, pairing)
    layout = fact.layout
    if operation.eqn.params.get("dimensions") is not None or 0 in shape:
        return RowLayout()
    spread = _overlapping(before, layout.spread, shape)
    if old_axis is None or axis is None:
        if fact.form is BatchForm.ROWS:
            spread = ()
        return RowLayout(spread=spread, is_summed=layout.is_summed)
    split_off = tuple(n for n in _overlapping(before, [old_axis], shape) if n != axis)
    if fact.order and shape[axis] % fact.order[-1].length:  # Neighbours after a shuffle can come from anywhere.
        return RowLayout(spread=split_off)
    if layout.blocks is None or layout.spread != tuple(range(old_axis - len(layout.spread), old_axis)):
        return RowLayout(spread=tuple(n for n in spread if n != axis), is_summed=layout.is_summed)

    runs = layout.blocks * math.prod(before[:old_axis])  # How often the flat array runs through the batch.
    blocks = runs / math.prod(shape[:axis])
    if blocks.denominator > 1:
        return RowLayout(blocks, tuple(n for n in range(axis) if shape[n] > 1 and runs % math.prod(shape[: n + 1])))
    if shape_of(pairing.values[output])[axis] % blocks:  # The next axis reaches from one run into the next.
        return RowLayout(spread=split_off)
    return RowLayout(blocks)


def _overlapping(before: Sequence[int], axes: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of `shape` that a reshape puts any of `axes` into."""

    def overlaps(old: int, new: int) -> bool:
        start = max(math.prod(before[:old]), math.prod(shape[:new]))
        return start < min(math.prod(before[: old + 1]), math.prod(shape[: new + 1]))

    return tuple(new for new in range(len(shape)) if any(overlaps(old, new) for old in axes))


def _keeps_sums(operation: FlatOperation, facts: Sequence[Fact]) -> bool:
    """Whether adding up the results comes to the same, however the rows were grouped."""
    is_summed = [fact.layout.is_summed for fact in facts]
    return operation.name in _KEEP_SUMS and _facts.is_linear(operation, is_summed) and _scales_alike(operation, facts)


def _scales_alike(operation: FlatOperation, facts: Sequence[Fact]) -> bool:
    others = [value for value, fact in zip(operation.inputs, facts, strict=True) if not fact.layout.is_summed]
    return operation.name in ("add", "sub") or all(math.prod(shape_of(value)) == 1 for value in others)


def _after_spread(
    fact: Fact, operation: FlatOperation, facts: Sequence[Fact], position: int, output: Value, pairing: Pairing
) -> Fact:
    """`after`, for an operation whose operand at `position` has axes that run across the microbatches."""
    layout = facts[position].layout
    places = _places(operation, position, output)
    if operation.name == "gather" and position == 0 and facts[1].form is BatchForm.FIXED:
        picks_groups = not set(layout.spread).isdisjoint(operation.eqn.params["dimension_numbers"].start_index_map)
        if picks_groups:
            return mark_mixing(fact, operation, _GROUPS)
        return fact
    if places is None:
        return fact
    acted_on = set(_mixing.axes_acted_on(operation)) | {axis for axis in layout.spread if axis not in places}
    spread = tuple(sorted(places[axis] for axis in layout.spread if axis in places))
    has_rows = fact.form is BatchForm.ROWS
    if operation.name in _CUTS and not acted_on.isdisjoint(layout.spread):
        if not has_rows:
            return mark_mixing(fact, operation, _GROUPS)
        if operation.name == "slice":
            return replace(fact, piece=_mixing.start_of(operation))
        return replace(fact, piece=(operation.outputs.index(output),))
    if not spread and not has_rows:
        return fact
    if _tells_groups_apart(operation, facts, spread, output):
        return mark_mixing(fact, operation, _GROUPS)
    if acted_on.isdisjoint(layout.spread) and has_rows == (facts[position].form is BatchForm.ROWS):
        return replace(fact, layout=replace(layout, spread=spread))
    if operation.name in ("reduce_sum", "dot_general"):
        return replace(fact, layout=RowLayout(spread=spread, is_summed=True))
    return mark_mixing(fact, operation, _GROUPS)


def _tells_groups_apart(operation: FlatOperation, facts: Sequence[Fact], spread: Sequence[int], output: Value) -> bool:
    """Whether an operand without rows has an entry for each group, as a weight for each half of the batch does."""
    for position, fact in enumerate(facts):
        if fact.form is not BatchForm.FIXED:
            continue
        shape = shape_of(operation.inputs[position])
        places = _places(operation, position, output) or {}
        if any(shape[axis] > 1 and place in spread for axis, place in places.items()):
            return True
    if operation.name != "dot_general" or not any(fact.form is BatchForm.FIXED for fact in facts):
        return False
    contracted, _ = operation.eqn.params["dimension_numbers"]
    return any(set(axes) & set(fact.layout.spread) for axes, fact in zip(contracted, facts, strict=True))


def _places(operation: FlatOperation, position: int, output: Value) -> dict[int, int] | None:
    """Where the axes of an operand are in `output`, without those that it loses. None if that is not known."""
    params = operation.eqn.params
    axes = range(len(shape_of(operation.inputs[position])))
    name = operation.name
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return {axis: place for place, axis in enumerate(params["permutation"])}
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        free = [axis for axis in axes if axis not in (*contracted[position], *batch[position])]
        # The output has the batch axes, then the free axes of the left operand, then those of the right.
        start = len(batch[0])
        if position == 1:
            start = len(shape_of(output)) - len(free)
        places = {axis: place for place, axis in enumerate(batch[position])}
        return places | {axis: place for place, axis in enumerate(free, start)}
    if name in (*_REDUCTIONS, "squeeze", "unstack"):
        lost = params.get("axes", params.get("dimensions"))
        if name == "unstack":
            lost = [params["axis"]]
        kept = [axis for axis in axes if axis not in lost]
        return {axis: place for place, axis in enumerate(kept)}
    is_opaque = name.startswith(("gather", "scatter", "dynamic", "conv_")) or jaxprs.inner_jaxprs(operation.eqn)
    if is_opaque or len(axes) != len(shape_of(output)):
        return None
    return {axis: axis for axis in axes}
