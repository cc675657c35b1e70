"""Tracing the rule of a `custom_jvp` or a `custom_vjp`, to see what it does before any derivative is taken."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.memory._operations import trace_beside


def differentiable_operands(eqn: Any) -> list[int]:
    """The positions of the operands that the equation's rule can get a tangent for."""
    positions = range(eqn.params["num_consts"], len(eqn.invars))
    return [position for position in positions if _is_inexact(eqn.invars[position].aval)]


def traced_derivative(eqn: Any, positions: Sequence[int]) -> Any:
    """The jaxpr of the equation's derivative by these operands. None if its rule fails, as one that forbids it does."""
    avals = [operand.aval for operand in eqn.invars]

    def call(operands: Sequence[Any], varied: dict[int, Any]) -> list[Any]:
        results = jaxprs.bind(eqn, [varied.get(n, operand) for n, operand in enumerate(operands)])
        return [result for result, made in zip(results, eqn.outvars, strict=True) if _is_inexact(made.aval)]

    def forward(operands: Sequence[Any], tangents: dict[int, Any]) -> Any:
        return jax.jvp(functools.partial(call, operands), ({n: operands[n] for n in positions},), (tangents,))

    def backward(operands: Sequence[Any], cotangents: list[Any]) -> Any:
        results, pull_back = jax.vjp(functools.partial(call, operands), {n: operands[n] for n in positions})
        return results, pull_back(cotangents)

    try:
        if eqn.primitive.name == "custom_jvp_call":
            return trace_beside(eqn, forward, avals, {n: avals[n] for n in positions})
        return trace_beside(eqn, backward, avals, [made.aval for made in eqn.outvars if _is_inexact(made.aval)])
    except Exception:  # noqa: BLE001  The user's rule raises this again if that derivative is ever taken.
        return None


def _is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)
