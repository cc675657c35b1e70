"""Values of the whole batch that its rows are computed from, like the count in `(losses * mask / count).sum()`.

Each microbatch is fed the whole batch's value of these, in place of its own. There are two exceptions: a model's batch
statistics, as in batch norm, and integers that index the microbatch's own rows.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from perfkit._compat import jaxprs, rules
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Substitute, Value
from perfkit.memory.microbatches import _mixing
from perfkit.memory.microbatches._facts import BatchForm, is_close, is_float, shape_of
from perfkit.memory.microbatches._rows import Analysis
from perfkit.memory.microbatches._traces import Traces


@dataclass
class Feeds:
    """Which operands of a microbatch's operations are replaced by the whole batch's, and which are not."""

    substitutes: list[Substitute] = field(default_factory=list)
    statistics: set[Value] = field(default_factory=set)  # Reductions that each microbatch makes for its own rows.
    rescaled: list[Value] = field(default_factory=list)  # Rows that a whole batch's count or size enters.
    inexact: list[Value] = field(default_factory=list)  # Rows that only a metric needs, left with their own statistic.
    unmatched: list[FlatOperation] = field(default_factory=list)  # These need a value that cannot be handed to them.


def find(traces: Traces, analysis: Analysis, reductions: set[Value], *, only_counts: bool) -> Feeds:
    """Look at each operand of each operation on rows, and decide whether the whole batch's value replaces it.

    With `only_counts`, whatever is reduced from continuous values is taken for a batch statistic.
    """
    pairing = analysis.pairing
    operations = pairing.whole.operations
    behind = _reductions_behind(analysis, reductions)
    on_rows = [operation for operation in operations if _touches_rows(analysis, operation)]
    fed = {found for operation in on_rows for value in operation.inputs for found in behind.get(value, ())}
    feeds = Feeds(statistics=_statistics(traces, analysis, fed, behind, only_counts))
    before_statistics = _operations.sources_of(operations, feeds.statistics)
    before_loss = _operations.sources_of(operations, [pairing.whole.outputs[traces.value]])
    indices = _indices(analysis)
    positions = {output for operation in operations if operation.name == "iota" for output in operation.outputs}

    for operation in on_rows:
        counterpart = pairing.operations.get(operation)
        is_matched = counterpart is not None and len(counterpart.inputs) == len(operation.inputs)
        for position, value in enumerate(operation.inputs):
            fact = analysis[value]
            # Three kinds of operand differ in a microbatch: those made from totals, row numbers, and sizes.
            sources = behind.get(value, set())
            is_table = value.constant is not None and is_close(fact.ratio, 1)
            is_position = fact.form is BatchForm.ROWS and (value in positions or is_table)
            is_size = fact.form is BatchForm.FIXED and not is_close(fact.ratio, 1)
            if not (sources or is_size or is_position) or not sources.isdisjoint(feeds.statistics):
                continue
            if not is_float(value) and _locates_rows(analysis, operation, indices, is_count=bool(sources)):
                continue
            if is_size and is_float(value) and not before_statistics.isdisjoint(operation.outputs):
                continue
            if any(analysis[source].has_weights for source in sources):
                if rules.has_callback(operation.eqn):  # A check such as `error_if` is not worth another pass.
                    continue
                if before_loss.isdisjoint(operation.outputs):
                    feeds.inexact += operation.outputs
                    continue
            if counterpart is None or not is_matched:
                if not is_position and not before_loss.isdisjoint(operation.outputs):
                    feeds.unmatched.append(operation)
                    positions.update(_made_from_nothing(analysis, operation))
                continue
            if not is_position:
                feeds.substitutes.append(Substitute(counterpart, position, value))
                if is_float(value):
                    feeds.rescaled += operation.outputs
                continue
            cut = _cutter(analysis, value, counterpart.inputs[position])
            if cut is not None:
                feeds.substitutes.append(Substitute(counterpart, position, value, cut))
    handed = {substitute.value for substitute in feeds.substitutes}
    feeds.unmatched = [operation for operation in feeds.unmatched if handed.isdisjoint(operation.outputs)]
    return feeds


def _touches_rows(analysis: Analysis, operation: FlatOperation) -> bool:
    return any(analysis[value].form is BatchForm.ROWS for value in (*operation.inputs, *operation.outputs))


def _made_from_nothing(analysis: Analysis, operation: FlatOperation) -> list[Value]:
    """The outputs of an operation that makes rows without taking any.

    That is a broadcast, which a microbatch of one row may lack. Its result can be fed instead of its operand.
    """
    if any(analysis[value].form is BatchForm.ROWS for value in operation.inputs):
        return []
    return operation.outputs


def _reductions_behind(analysis: Analysis, reductions: set[Value]) -> dict[Value, set[Value]]:
    """For each value without rows, the reductions that it is computed from."""
    behind = {value: {value} for value in reductions if analysis[value].form is not BatchForm.FIXED}
    for operation in analysis.pairing.whole.operations:
        sources = {source for value in operation.inputs for source in behind.get(value, ())}
        for output in operation.outputs:
            if sources and output not in reductions and analysis[output].form is not BatchForm.ROWS:
                behind[output] = sources
    return behind


def _statistics(
    traces: Traces, analysis: Analysis, fed: set[Value], behind: dict[Value, set[Value]], only_counts: bool
) -> set[Value]:
    """Those of `fed` that are a model's batch statistics: more weights follow them, or they update its state."""
    whole = analysis.pairing.whole
    with_rows = [output for op in whole.operations for output in op.outputs if analysis[output].form is BatchForm.ROWS]
    layers = [
        operation
        for operation in _operations.needed_for(whole.operations, with_rows)
        if any(analysis[value].has_weights and not analysis[value].has_data for value in operation.inputs)
    ]
    before_layers = _operations.sources_of(whole.operations, [output for layer in layers for output in layer.outputs])
    # What is added to the weights themselves is an inner gradient step, not a normalization.
    steps = [layer.outputs[0] for layer in layers if layer.name in ("add", "sub")]
    before_layers -= {source for step in steps for source in behind.get(step, ())}
    state = [whole.outputs[output] for output in traces.carried.values()]
    before_state = _operations.sources_of(whole.operations, state, given=set(with_rows))
    found = set()
    for value in fed:
        fact = analysis[value]
        is_in_model = fact.has_weights and value in before_layers
        is_running = value in before_state and fact.is_continuous and bool(shape_of(value))
        cannot_combine = fact.form in (BatchForm.DERIVED, BatchForm.UNKNOWN)
        if is_in_model or is_running or cannot_combine or (only_counts and fact.is_continuous):
            found.add(value)
    return found


def _indices(analysis: Analysis) -> set[Value]:
    """The integers that end up choosing rows of an array, and so must count from the microbatch's first row."""
    found: set[Value] = set()
    for operation in reversed(analysis.pairing.whole.operations):
        integers = [value for value in operation.inputs if not is_float(value)]
        is_routing = any(analysis[value].is_shuffled for value in (*operation.inputs, *operation.outputs))
        routes_integers = is_routing and not all(map(is_float, operation.outputs))
        if _mixing.indexes_rows(analysis.pairing, operation) or routes_integers:
            found.update(integers)
        elif not found.isdisjoint(operation.outputs):
            found.update(value for value in integers if getattr(value.aval, "dtype", None) != np.dtype(bool))
    return found


def _locates_rows(analysis: Analysis, operation: FlatOperation, indices: set[Value], *, is_count: bool) -> bool:
    """Whether the integers that `operation` takes may say where rows are, and so must be the microbatch's own."""
    if _mixing.indexes_rows(analysis.pairing, operation) or not indices.isdisjoint(operation.outputs):
        return True
    is_routing = any(analysis[other].is_shuffled for other in (*operation.inputs, *operation.outputs))
    is_opaque = bool(jaxprs.inner_jaxprs(operation.eqn)) or operation.name == "ffi_call"
    if is_count:  # Such as the sizes of the groups that a kernel's rows were sorted into.
        return is_routing and is_opaque
    return is_routing or is_opaque


def _cutter(analysis: Analysis, whole: Value, part: Value) -> Any:
    """A function that takes a microbatch's rows out of `whole`, if they are a plain share of one axis."""
    axes = analysis.pairing.row_axes(whole) or ()
    if len(axes) != 1 or len(shape_of(whole)) != len(shape_of(part)):
        return None
    size = shape_of(part)[axes[0]]
    if size * analysis.pairing.count != shape_of(whole)[axes[0]] or any(part.aval.sharding.spec):
        return None
    return functools.partial(_rows_of, size=size, axis=axes[0])


def _rows_of(array: Any, index: Any, *, size: int, axis: int) -> Any:
    return jax.lax.dynamic_slice_in_dim(array, index * size, size, axis)
