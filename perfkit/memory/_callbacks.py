"""Finding the operations that call Python, and putting a checkpoint around all the others.

JAX refuses some callbacks in a checkpoint, and repeats the rest in the backward pass.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs, rules
from perfkit.memory._operations import FlatOperation, Region, trace_beside


def calls_back(eqn: Any) -> bool:
    """Whether `eqn` calls Python, or will once it is differentiated."""
    if rules.has_callback(eqn, in_rules=True):
        return True
    inside = [inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body)]
    return any(_jvp_rule_calls_back(candidate) for candidate in [eqn, *inside])


def _jvp_rule_calls_back(eqn: Any) -> bool:
    """Whether `eqn` is a user's `custom_jvp` whose rule has a callback. Only tracing the rule tells."""
    if eqn.primitive.name != "custom_jvp_call" or rules.is_jax_rule(eqn):
        return False
    traced = traced_derivative(eqn)
    return traced is not None and any(rules.has_callback(inner) for inner in traced.jaxpr.eqns)


def traced_derivative(eqn: Any) -> Any:
    """The jaxpr that the rule of a `custom_jvp` or a `custom_vjp` gives for all its inexact operands.

    None if the rule fails, as one that forbids derivatives does.
    """
    avals = [operand.aval for operand in eqn.invars]
    floats = [n for n in range(eqn.params["num_consts"], len(avals)) if _is_inexact(avals[n])]

    def call(operands: Sequence[Any], varied: dict[int, Any]) -> list[Any]:
        results = jaxprs.bind(eqn, [varied.get(n, operand) for n, operand in enumerate(operands)])
        return [result for result, made in zip(results, eqn.outvars, strict=True) if _is_inexact(made.aval)]

    def forward(operands: Sequence[Any], tangents: dict[int, Any]) -> Any:
        return jax.jvp(functools.partial(call, operands), ({n: operands[n] for n in floats},), (tangents,))

    def backward(operands: Sequence[Any], cotangents: list[Any]) -> Any:
        results, pull_back = jax.vjp(functools.partial(call, operands), {n: operands[n] for n in floats})
        return results, pull_back(cotangents)

    try:
        if eqn.primitive.name == "custom_jvp_call":
            return trace_beside(eqn, forward, avals, {n: avals[n] for n in floats})
        return trace_beside(eqn, backward, avals, [made.aval for made in eqn.outvars if _is_inexact(made.aval)])
    except Exception:  # noqa: BLE001  The rule raises this again if a derivative is ever taken.
        return None


def _is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def in_checkpoint(operations: Sequence[FlatOperation], policy: Any, depth: int = 0) -> list[FlatOperation]:
    """Put all operations but the callbacks in a checkpoint, within the `depth` checkpoints that they are all in.

    Each callback is moved to the checkpoint's end. One whose result the block needs ends the checkpoint early.
    """
    used = {value for operation in operations for value in operation.inputs}
    region = Region(policy)
    ordered: list[FlatOperation] = []
    waiting: list[FlatOperation] = []
    for operation in operations:
        if not calls_back(operation.eqn):
            regions = (*operation.regions[:depth], region, *operation.regions[depth:])
            ordered.append(dataclasses.replace(operation, regions=regions))
            continue
        waiting.append(operation)
        if not used.isdisjoint(operation.outputs):
            ordered += waiting
            waiting = []
    return ordered + waiting
