"""The matmuls of a chunk. With bfloat16 operands, their results stay float32, since they are never saved."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from perfkit.compiler._rewrite import with_params
from perfkit.memory import FlatOperation

_NARROW = jnp.dtype(jnp.bfloat16)


def for_any_mode(narrowed: Collection[FlatOperation], operation: FlatOperation, operands: list[Any]) -> Any:
    if operation not in narrowed:
        return None
    return _narrow_matmul(operation, *[operand.astype(_NARROW) for operand in operands])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _narrow_matmul(operation: FlatOperation, left: Any, right: Any) -> Any:
    (result,) = with_params(operation, preferred_element_type=jnp.dtype(jnp.float32)).apply([left, right])
    return result


def _tangent(operation: FlatOperation, left: Any, right: Any) -> Any:
    (result,) = with_params(operation, preferred_element_type=_NARROW).apply([left, right])
    return result.astype(jnp.float32)


def _narrow_rule(operation, primals, tangents):
    left, right = primals
    terms = []
    if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        terms.append(_tangent(operation, tangents[0], right))
    if not isinstance(tangents[1], jax.custom_derivatives.SymbolicZero):
        terms.append(_tangent(operation, left, tangents[1]))
    return _narrow_matmul(operation, left, right), sum(terms[1:], terms[0])


_narrow_matmul.defjvp(_narrow_rule, symbolic_zeros=True)
for_reverse_mode = for_any_mode
