"""The pass behind `precision="bfloat16"`.

`choose` picks the model's matmuls and convolutions, and `narrow` gives them bfloat16 operands. They accumulate in
float32, and their results are rounded to bfloat16 and widened again. That rounding is what narrows the two matmuls of
the backward pass, whose cotangent would otherwise be float32.
"""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import lax

from perfkit._compat import differentiation, jaxprs, locations
from perfkit.compiler._meanings import Meanings
from perfkit.compiler._primitives import MATMULS
from perfkit.compiler._rewrite import (
    Replacement,
    Rewrite,
    folder_of,
    is_rewritten,
    shape_of,
    user_location,
    with_params,
)
from perfkit.memory import FlatOperation, Listing, Value

NARROW = jnp.dtype(jnp.bfloat16)
_WIDE = jnp.dtype(jnp.float32)
_MAX_COORDINATES = 4  # A contraction up to this length that makes an angle is taken for one over coordinates.


def after_gradient(listing: Listing, *, from_inputs: bool) -> set[FlatOperation]:
    """The operations that compute with a gradient. With `from_inputs`, the listing's inputs count as one."""
    derived = set(listing.inputs) if from_inputs else set()
    found = set()
    for operation in listing.operations:
        if not derived.isdisjoint(operation.inputs):
            found.add(operation)
        if operation in found or _makes_gradient(operation.eqn):
            derived.update(operation.outputs)
    return found


def _makes_gradient(eqn: Any) -> bool:
    if differentiation.is_backward(eqn):
        return True
    if not jaxprs.has_plain_bodies(eqn):  # A linear solve holds its own transpose.
        return False
    return any(_makes_gradient(inner) for body in jaxprs.inner_jaxprs(eqn) for inner in jaxprs.open_jaxpr(body).eqns)


def choose(
    listing: Listing, meanings: Meanings, optimizing: Collection[FlatOperation]
) -> tuple[set[FlatOperation], list[Rewrite]]:
    """The operations to narrow, and a report for each candidate. Those in `optimizing` compute with a gradient."""
    chosen = set()
    reports = []
    for operation in listing.operations:
        if is_rewritten(operation):
            continue
        if operation.name in MATMULS:
            if not all(value.aval.dtype in (_WIDE, NARROW) for value in operation.inputs[:2]):
                continue
            if all(value.aval.dtype == NARROW for value in operation.inputs[:2]):
                continue
            reason = _reason_to_stay_wide(operation, meanings, operation in optimizing)
        elif not jaxprs.has_plain_bodies(operation.eqn) and _has_wide_matmuls(operation.eqn):
            reason = f"it is within {operation.name.removesuffix('_call')}, which has a derivative rule of its own"
        else:
            continue
        reports.append(Rewrite("precision", user_location(operation), not reason, reason))
        if not reason:
            chosen.add(operation)
    return chosen, reports


def _has_wide_matmuls(eqn: Any) -> bool:
    inside = (inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body))
    return any(inner.primitive.name in MATMULS and inner.invars[0].aval.dtype == _WIDE for inner in inside)


def _reason_to_stay_wide(operation: FlatOperation, meanings: Meanings, is_optimizing: bool) -> str:
    operands = operation.inputs[:2]
    if operation.eqn.params["precision"] is not None:
        return "it has an explicit precision"
    if operation.outputs[0].aval.dtype != _WIDE:
        return f"it accumulates in {operation.outputs[0].aval.dtype}"
    if is_optimizing or _is_from_optax(operation):
        return "it comes after a gradient, as an optimizer's matmuls do"
    if not meanings.counts.isdisjoint(operands):
        return "it takes positions or other integers, which bfloat16 would round"
    if not meanings.generated.isdisjoint(operands):
        return "it is a sum or a fixed transform, with a matrix that the step generates"
    if operation.name != "dot_general":
        return ""

    (contracted, _), (batch, _) = operation.eqn.params["dimension_numbers"]
    length = math.prod(shape_of(operands[0])[dim] for dim in contracted)
    if length == 1:
        return "it is an outer product, as of positions and frequencies"
    if length <= _MAX_COORDINATES and operation.outputs[0] in meanings.angles:
        return "it turns coordinates into angles"
    if len(shape_of(operation.outputs[0])) == len(batch):
        return "it is a sum of products, as in a loss or a norm"
    return ""


def _is_from_optax(operation: FlatOperation) -> bool:
    """For a step that is passed its gradient. Optax's losses have no matmul to narrow either."""
    jax_folder = folder_of("jax") or ""
    callers = (file for file, _ in locations.source_lines(operation.eqn) if not file.startswith(jax_folder))
    optax_folder = folder_of("optax")
    return optax_folder is not None and next(callers, "").startswith(optax_folder)


def narrow(operations: list[FlatOperation], chosen: Collection[FlatOperation]) -> list[FlatOperation]:
    """The operations, with casts around each chosen one."""
    result: list[FlatOperation] = []

    def cast(origin: FlatOperation, source: Value, target: Value) -> Value:
        function = functools.partial(_converted, dtype=target.aval.dtype)
        result.append(Cast(origin.eqn, [source], [target], origin.callers, origin.regions, function))
        return target

    for operation in operations:
        if operation not in chosen:
            result.append(operation)
            continue
        # Each use gets its own cast, so that a value's cotangents are added up in float32. XLA merges the casts.
        operands = [cast(operation, value, _narrow_like(value)) for value in operation.inputs[:2]]
        (wide_result,) = operation.outputs
        narrow_result = _narrow_like(wide_result)
        narrowed = with_params(operation, preferred_element_type=NARROW)
        inputs = [*operands, *operation.inputs[2:]]
        result.append(dataclasses.replace(narrowed, inputs=inputs, outputs=[narrow_result]))
        cast(operation, narrow_result, wide_result)
    return result


class Cast(Replacement):
    """A conversion to or from bfloat16 beside a narrowed matmul."""

    @property
    def name(self) -> str:
        return "convert_element_type"


def _converted(array: Any, dtype: Any) -> list[Any]:
    return [lax.convert_element_type(array, dtype)]


def _narrow_like(value: Value) -> Value:
    return Value(value.aval.update(dtype=NARROW, weak_type=False))
