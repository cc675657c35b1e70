"""Showing that a loss computes each row by itself, in the forward and in the backward pass.

`_mixing.py` reports only what is certain to mix rows, since it refuses the loss. Grouping the rows otherwise than the
caller asked needs the opposite: every operation on rows must be known to keep them apart, or to reduce them.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from perfkit._compat import jaxprs
from perfkit._text import summary
from perfkit.memory._operations import FlatOperation, Value, is_on_host
from perfkit.memory.microbatches import _backward_rules, _mixing
from perfkit.memory.microbatches._facts import BatchForm, Fact, Pairing, RowLayout, pair_traces, shape_of
from perfkit.memory.microbatches._rows import Analysis

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh device_put digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite layout_constraint le le_to lgamma log log1p log2
    logistic lt lt_to max min mul name ne neg nextafter not one_minus_square optimization_barrier or polygamma
    population_count pow pvary real reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap threefry2x32
"""
_REDUCTIONS = "argmax argmin dot_general reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_KEEP_ROWS_APART = frozenset(f"{_ELEMENTWISE} {_REDUCTIONS} broadcast_in_dim squeeze stack transpose".split())
_ALONG_AN_AXIS = frozenset("concatenate cumlogsumexp cummax cummin cumprod cumsum rev sort split top_k".split())
_CUTS = frozenset("dynamic_slice pad slice tile".split())
_COMBINABLE = (BatchForm.FIXED, BatchForm.ROWS, BatchForm.SUM, BatchForm.MAX, BatchForm.MIN)


def why_not_shown(analysis: Analysis, *, is_nested: bool = False) -> str | None:
    """What may make a row's result or gradient depend on the other rows of its microbatch, or None."""
    pairing = analysis.pairing
    for operation in pairing.whole.operations:
        if is_trusted(operation):
            continue
        if not _keeps_rows_apart(operation, analysis) or (is_nested and _numbers_rows(operation, pairing)):
            return f"{operation.describe()} is not known to treat each row by itself"
        for body in pairing.bodies.get(operation, ()):
            obstacle = why_not_shown(analysis.within[id(body)], is_nested=True)
            if obstacle:
                return obstacle
        if _backward_rules.has_own_rule(operation) and _has_rows(operation, pairing):
            obstacle = _why_rule_is_not_shown(operation, analysis)
            if obstacle:
                return f"the backward rule of {operation.describe()} {obstacle}"
    return None


def is_trusted(operation: FlatOperation) -> bool:
    """Whether it is part of one of perfkit's kernels, or one of JAX's own, such as cuDNN's attention."""
    if operation.name == "custom_vjp_call" and jaxprs.calls_code_of(operation.eqn, "jax"):
        return True
    return any(jaxprs.calls_code_of(eqn, "perfkit", "kernels") for eqn in (*operation.callers, operation.eqn))


def has_statistics(body: Analysis) -> bool:
    """Whether rows in a loop, a branch or a backward rule read a reduction. They get their own microbatch's."""
    for operation in body.pairing.whole.operations:
        makes_rows = any(body[value].form is BatchForm.ROWS for value in operation.outputs)
        if makes_rows and any(body[value].form not in (BatchForm.FIXED, BatchForm.ROWS) for value in operation.inputs):
            return True
    return False


def nested(analysis: Analysis) -> Iterator[Analysis]:
    """The analyses of the bodies within `analysis`, at any depth."""
    for inner in analysis.within.values():
        yield inner
        yield from nested(inner)


def _why_rule_is_not_shown(rule: FlatOperation, analysis: Analysis) -> str | None:
    """Trace a custom derivative rule for a microbatch and for the whole batch, and follow the rows through it."""
    chosen = _backward_rules.differentiated_operands(rule, analysis)
    if not chosen:
        return None
    try:
        whole = _backward_rules.backward_listing(rule, chosen)
        part = _backward_rules.backward_listing(analysis.pairing.operations[rule], chosen)
    except Exception as error:  # noqa: BLE001 - a fault of the rule itself is raised again when the gradient is taken
        return f"cannot be traced by itself ({summary(error)})"
    pairing = pair_traces(whole, part, analysis.pairing.count)
    rows = Fact(BatchForm.ROWS, has_data=True, is_continuous=True, order=(), layout=RowLayout(Fraction(1)))
    inputs = [rows if pairing.row_axes(value) else Fact() for value in whole.inputs]
    found = Analysis(pairing, inputs, analysis.rows, is_nested=True)
    results = [found[value] for value in whole.outputs]
    if any(map(has_statistics, [found, *nested(found)])):
        return "takes statistics over the rows"
    if any(fact.mixing or fact.form not in _COMBINABLE for fact in results):
        return "combines rows"
    obstacle = why_not_shown(found, is_nested=True)
    if obstacle:
        return f"may combine rows: {obstacle}"
    return None


def _has_rows(operation: FlatOperation, pairing: Pairing) -> bool:
    return any(map(pairing.row_axes, (*operation.inputs, *operation.outputs)))


def _numbers_rows(operation: FlatOperation, pairing: Pairing) -> bool:
    """Whether it brings in a value for each position. In a body, positions count from the start of each part."""
    if operation.name == "iota":
        return operation.eqn.params["dimension"] in (pairing.row_axes(operation.outputs[0]) or ())
    return any(value.constant is not None and pairing.row_axes(value) for value in operation.inputs)


def _keeps_rows_apart(operation: FlatOperation, analysis: Analysis) -> bool:
    pairing = analysis.pairing
    name = operation.name
    params = operation.eqn.params
    if operation not in pairing.operations:
        takes_rows = any(analysis[value].form is BatchForm.ROWS for value in operation.inputs)
        return not takes_rows and not _has_rows(operation, pairing)
    if any(len(pairing.row_axes(value) or ()) > 1 for value in operation.outputs):
        return False
    if not any(map(pairing.row_axes, operation.inputs)):
        return True
    if name in _KEEP_ROWS_APART or pairing.bodies.get(operation):
        return True
    if name in _ALONG_AN_AXIS:
        return not _mixing.acts_along_rows(pairing, operation)

    first = operation.inputs[0]
    output = operation.outputs[0]
    axes = pairing.row_axes(first) or ()
    if name in _CUTS:
        is_shifted = name == "pad" and any(any(params["padding_config"][axis]) for axis in axes)
        return not is_shifted and all(shape_of(first)[axis] == shape_of(output)[axis] for axis in axes)
    if name == "dynamic_update_slice":
        return bool(axes) and all(shape_of(first)[axis] == shape_of(operation.inputs[1])[axis] for axis in axes)
    if name == "unstack":
        return params["axis"] not in axes
    if name == "reshape":
        return params["dimensions"] is None and _size_before_rows(first, pairing) == _size_before_rows(output, pairing)
    if name == "conv_general_dilated":
        return _convolves_within_rows(operation, pairing)
    if name.startswith(("reduce_window", "select_and_")):
        return all(params["window_dimensions"][axis] == params["window_strides"][axis] == 1 for axis in axes)
    if name == "gather" or name.startswith("scatter"):
        return _indexes_own_rows(operation, pairing)
    return False


def _size_before_rows(value: Value, pairing: Pairing) -> int | None:
    """How many times the elements of `value` run through the rows."""
    axes = pairing.row_axes(value)
    if not axes:
        return None
    return math.prod(shape_of(value)[: axes[0]])


def _convolves_within_rows(convolution: FlatOperation, pairing: Pairing) -> bool:
    """Whether no window slides along the rows. The first two axes of each spec are the batch and the features."""
    values = (*convolution.inputs, *convolution.outputs)
    for value, spec in zip(values, convolution.eqn.params["dimension_numbers"], strict=True):
        if not set(pairing.row_axes(value) or ()) <= set(spec[:2]):
            return False
    return True


def _indexes_own_rows(operation: FlatOperation, pairing: Pairing) -> bool:
    """Whether a gather or a scatter leaves each row in its place, as `h[arange(n), labels]` does."""
    array, indices, *_ = operation.inputs
    axes = pairing.row_axes(array) or ()
    numbers = operation.eqn.params["dimension_numbers"]
    if operation.name == "gather":
        indexed = numbers.start_index_map
    elif axes or operation.name == "scatter-add":
        indexed = numbers.scatter_dims_to_operand_dims
    else:  # The rows overwrite each other.
        return False
    columns = [column for column, axis in enumerate(indexed) if axis in axes]
    if not columns:
        return True
    producers = {output: other for other in pairing.whole.operations for output in other.outputs}
    return all(_counts_rows(indices, column, producers, pairing) for column in columns)


def _counts_rows(indices: Value, column: int, producers: dict[Value, FlatOperation], pairing: Pairing) -> bool:
    """Whether one column of `indices` is `arange` along the rows, as JAX's indexing passes it on."""
    operation = producers.get(indices)
    if operation is None:
        return False
    if operation.name == "iota":
        return _numbers_rows(operation, pairing)
    if operation.name in ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze"):
        return _counts_rows(operation.inputs[0], column, producers, pairing)
    if operation.name in ("concatenate", "stack") and len(operation.inputs) == shape_of(indices)[-1]:
        is_by_column = _mixing.joined_axis(operation) == len(shape_of(indices)) - 1
        return is_by_column and _counts_rows(operation.inputs[column], 0, producers, pairing)
    if operation.name == "select_n":  # It wraps negative indices around, of which `arange` has none.
        predicate, kept, *_ = operation.inputs
        test = producers.get(predicate)
        if test is None or test.name != "lt" or test.inputs[0] is not kept:
            return False
        bound = test.inputs[1].constant
        return is_on_host(bound) and not np.any(bound) and _counts_rows(kept, column, producers, pairing)
    return False
