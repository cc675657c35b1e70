"""Grouping a batch's rows otherwise than in consecutive microbatches, where no result would show it."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.memory import _facts, _mixing, _splitting
from perfkit.memory._decomposition import Decomposition
from perfkit.memory._facts import Fact, Form
from perfkit.memory._pairing import shape_of
from perfkit.memory._rows import Analysis
from perfkit.memory._traces import Traces


def why_not_smaller(traces: Traces, decomposition: Decomposition) -> str | None:
    """Why the parts that `traces` are of cannot stand in for larger microbatches."""
    if obstacle := _why_groups_matter(traces, decomposition):
        return obstacle
    if traces.whole_changes != traces.changes:
        return "the loss gives a Python value that depends on the number of rows"
    if any(eqn.primitive.name == "conv_general_dilated" for eqn, _ in jaxprs.equations(traces.jaxpr)):
        return "XLA would compute all devices' gradients of a convolution on each"
    for output in _stacked(traces, decomposition):
        fact = _fact(traces, output)
        is_plain = fact.form is not Form.SUM or _is_sum(fact) or _facts.is_close(fact.ratio, 1 / traces.count)
        is_combined = fact.form in (Form.SUM, Form.MAX, Form.MIN) and is_plain
        is_constant = fact.form is Form.FIXED and _facts.is_close(fact.ratio, 1)
        if not (is_combined or is_constant or _row_axis(traces, output) is not None):
            return "an auxiliary output cannot be put together from smaller parts"
    return None


def why_not_interleaved(traces: Traces, decomposition: Decomposition, devices: int) -> str | None:
    """Why a microbatch cannot be made of one part of every device's rows."""
    if obstacle := _why_groups_matter(traces, decomposition):
        return obstacle
    assert traces.analysis is not None
    if traces.analysis.rows % (traces.count * devices):
        return "a microbatch has no equal share for each device"
    if decomposition.reads_positions:
        return "the loss reads the rows' positions"
    for analysis, value in _values(traces.analysis):
        fact = analysis[value]
        sizes = [shape_of(value)[axis] for axis in analysis.pairing.row_axes(value) or ()]
        if fact.form is Form.FIRST or fact.piece is not None or any(size % (traces.count * devices) for size in sizes):
            return "the loss takes rows by their position, or in groups"
    for output in _stacked(traces, decomposition):
        if _fact(traces, output).form is not Form.FIXED and _row_axis(traces, output) is None:
            return "an auxiliary output is each microbatch's own"
    return None


def joined(traces: Traces, output: int, stack: Any, count: int) -> Any:
    """The stack of `count` microbatches, from that of their consecutive parts."""
    fact = _fact(traces, output)
    if fact.form is Form.FIXED:
        return stack[:count]
    groups = stack.reshape(count, -1, *stack.shape[1:])
    if fact.form is Form.MAX:
        return groups.max(1)
    if fact.form is Form.MIN:
        return groups.min(1)
    if fact.form is Form.SUM:
        return groups.sum(1, dtype=stack.dtype) if _is_sum(fact) else groups.mean(1).astype(stack.dtype)
    axis = _row_axis(traces, output)
    assert axis is not None
    shape = [count, *stack.shape[1:]]
    shape[axis + 1] *= len(stack) // count
    return jnp.moveaxis(groups, 1, axis + 1).reshape(shape)


def in_batch_order(traces: Traces, output: int, stack: Any, devices: int) -> Any:
    """The stack of interleaved microbatches, with any rows in it as those of consecutive ones."""
    axis = _row_axis(traces, output)
    if axis is None:
        return stack
    rows = _splitting.whole(jnp.moveaxis(stack, axis + 1, 1), 2)
    ordered = rows.reshape(len(rows), devices, -1, *rows.shape[2:]).swapaxes(0, 1).reshape(rows.shape)
    return jnp.moveaxis(ordered, 1, axis + 1)


def _why_groups_matter(traces: Traces, decomposition: Decomposition) -> str | None:
    analysis = traces.analysis
    if analysis is None or decomposition.is_weighted:
        return "weight= makes the loss that of consecutive microbatches"
    if traces.jaxpr.effects:
        return "the loss has side effects"
    if any(_fact(traces, output).has_data for output in traces.carried.values()):
        return "the loss updates state from the rows"
    if decomposition.has_statistics or any(map(_has_statistics, _nested(analysis))):
        return "the model takes statistics over a microbatch"
    if any(inner[value].mixing or inner[value].is_shuffled for inner, value in _values(analysis)):
        return "the loss routes or combines rows"
    if any(map(_iterates_on_rows, (analysis, *_nested(analysis)))):
        return "a while_loop may run for as long as any row of a microbatch needs"
    if any(map(_picks_some_rows, (analysis, *_nested(analysis)))):
        return "the loss reads or writes some of the rows by their position"
    return None


def _nested(analysis: Analysis) -> Iterator[Analysis]:
    for inner in analysis.within.values():
        yield inner
        yield from _nested(inner)


def _values(analysis: Analysis) -> Iterator[tuple[Analysis, Any]]:
    for inner in (analysis, *_nested(analysis)):
        for operation in inner.pairing.whole.operations:
            yield from ((inner, value) for value in operation.outputs)


def _has_statistics(body: Analysis) -> bool:
    """Within a loop or a branch, rows that read a reduction get their own microbatch's."""
    for operation in body.pairing.whole.operations:
        makes_rows = any(body[value].form is Form.ROWS for value in operation.outputs)
        if makes_rows and any(body[value].form not in (Form.FIXED, Form.ROWS) for value in operation.inputs):
            return True
    return False


def _iterates_on_rows(analysis: Analysis) -> bool:
    loops = [operation for operation in analysis.pairing.whole.operations if operation.name == "while"]
    return any(analysis[value].has_data for loop in loops for value in loop.inputs)


def _picks_some_rows(analysis: Analysis) -> bool:
    """Whether a gather or a scatter chooses among the rows with indices that the parts have no equal shares of."""
    pairing = analysis.pairing
    for operation in pairing.whole.operations:
        if operation.name.startswith(("gather", "scatter")) and _mixing.indexes_rows(pairing, operation):
            indices = operation.inputs[1]
            sizes = [shape_of(indices)[axis] for axis in pairing.row_axes(indices) or ()]
            if not sizes or any(size % pairing.count for size in sizes):
                return True
    return False


def _stacked(traces: Traces, decomposition: Decomposition) -> list[int]:
    return [output for output in traces.stacked_outputs() if output not in decomposition.metrics]


def _fact(traces: Traces, output: int) -> Fact:
    assert traces.analysis is not None
    return traces.analysis[traces.analysis.pairing.whole.outputs[output]]


def _is_sum(fact: Fact) -> bool:
    return _facts.is_close(fact.ratio, 1)


def _row_axis(traces: Traces, output: int) -> int | None:
    """The axis of an output that runs once through the batch's rows, if it has just that one."""
    assert traces.analysis is not None
    analysis = traces.analysis
    value = analysis.pairing.whole.outputs[output]
    fact = analysis[value]
    axes = analysis.pairing.row_axes(value) or ()
    if fact.form is not Form.ROWS or len(axes) != 1 or fact.layout.spread or not _facts.is_close(fact.ratio, 1):
        return None
    is_made_of_positions = not fact.has_data and (fact.has_position or fact.order is not None)
    if is_made_of_positions or fact.piece is not None or fact.order:
        return None
    if len(shape_of(value)) != len(shape_of(analysis.pairing.values[value])):
        return None
    return axes[0] if fact.layout.blocks == 1 or shape_of(value)[axes[0]] == analysis.rows else None
