"""`jax.checkpoint` for a block that calls Python: JAX refuses some callbacks there, and repeats the others."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.memory import _operations
from perfkit.memory._operations import Operation, Region


def checkpoint(block: Callable[[], list[Any]], policy: Any) -> list[Any]:
    """Call `block` so that all but its callbacks is recomputed in the backward pass."""
    traced = jax.make_jaxpr(jax.checkpoint(block, policy=policy))()
    if not any(_calls_back(eqn) for eqn in traced.jaxpr.eqns):
        return jax.extend.core.jaxpr_as_fun(traced)()

    outer = _operations.listing_of(traced, opens_remat=False)
    (call,) = [operation for operation in outer.operations if jaxprs.is_remat(operation.eqn)]
    body = _operations.listing_of(call.eqn.params["jaxpr"], opens_remat=False)
    operands = _operations.run(_operations.needed_for(outer.operations, call.inputs), {}, call.inputs)
    operations = _around_callbacks(body.operations, policy)
    results = _operations.run(operations, dict(zip(body.inputs, operands, strict=True)), body.outputs)
    return _operations.run([], dict(zip(call.outputs, results, strict=True)), outer.outputs)


def _calls_back(eqn: Any) -> bool:
    """Whether `eqn` calls Python, or will once it is differentiated."""
    if jaxprs.has_callback(eqn, in_rules=True):
        return True
    inside = [inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body)]
    return any(map(_jvp_rule_calls_back, [eqn, *inside]))


def _jvp_rule_calls_back(eqn: Any) -> bool:
    if eqn.primitive.name != "custom_jvp_call" or jaxprs.is_jax_rule(eqn):
        return False
    avals = [operand.aval for operand in eqn.invars]
    floats = [n for n in range(eqn.params["num_consts"], len(avals)) if jnp.issubdtype(avals[n].dtype, jnp.inexact)]

    def derivative(*operands: Any) -> Any:
        def call(varied: dict[int, Any]) -> list[Any]:
            return jaxprs.bind(eqn, [varied.get(n, operand) for n, operand in enumerate(operands)])

        varied = {n: operands[n] for n in floats}
        return jax.jvp(call, (varied,), (varied,))

    try:
        traced = _operations.trace_beside(eqn, derivative, *avals)
    except Exception:  # noqa: BLE001  A rule may forbid derivatives. It raises this again if one is ever taken.
        return False
    return any(jaxprs.has_callback(inner) for inner in traced.jaxpr.eqns)


def _around_callbacks(operations: list[Operation], policy: Any) -> list[Operation]:
    """Each callback waits for the end of the checkpoint. One whose result the block needs ends it early."""
    used = {value for operation in operations for value in operation.inputs}
    region = Region(policy)
    ordered: list[Operation] = []
    waiting: list[Operation] = []
    for operation in operations:
        if not _calls_back(operation.eqn):
            ordered.append(dataclasses.replace(operation, regions=(region,)))
            continue
        waiting.append(operation)
        if not used.isdisjoint(operation.outputs):
            ordered += waiting
            waiting = []
    return ordered + waiting
