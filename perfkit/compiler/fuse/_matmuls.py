"""A chunk's matmuls, in forms whose backward pass is cheaper than JAX's own."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from perfkit.compiler._precision import NARROW
from perfkit.compiler._primitives import WIDE_RANGE_FLOATS
from perfkit.compiler._rewrite import with_params
from perfkit.kernels import widened
from perfkit.memory import FlatOperation


def in_any_mode(narrowed: Collection[FlatOperation], operation: FlatOperation, operands: list[Any]) -> Any:
    """The operation's result, or None if it has no form here. The matmuls in `narrowed` take bfloat16."""
    if operation in narrowed:
        return _narrow_matmul(operation, *[operand.astype(NARROW) for operand in operands])
    return None


def in_reverse_mode_on_cpu(narrowed: Collection[FlatOperation], operation: FlatOperation, operands: list[Any]) -> Any:
    """As `in_any_mode`, for a chunk that is on one CPU device and is differentiated at once."""
    if is_plain_matmul(operation):
        return _untransposing_matmul(operation, operation in narrowed, *operands)
    return in_any_mode(narrowed, operation, operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _narrow_matmul(operation: FlatOperation, left: Any, right: Any) -> Any:
    """Its result stays float32, since it is never saved."""
    (result,) = with_params(operation, preferred_element_type=jnp.dtype(jnp.float32)).apply([left, right])
    return result


def _narrow_matmul_rule(operation: FlatOperation, primals: Any, tangents: Any) -> tuple[Any, Any]:
    left, right = primals
    # A narrow tangent is what gives the backward pass a narrow cotangent.
    matmul = with_params(operation, preferred_element_type=NARROW)
    terms = []
    for operands in [tangents[0], right], [left, tangents[1]]:
        if not any(isinstance(operand, SymbolicZero) for operand in operands):
            terms.append(matmul.apply(operands)[0].astype(jnp.float32))
    return _narrow_matmul(operation, left, right), sum(terms[1:], terms[0])


_narrow_matmul.defjvp(_narrow_matmul_rule, symbolic_zeros=True)


def is_plain_matmul(operation: FlatOperation) -> bool:
    """Whether it is a product of two matrices of one type, but for how their rows and columns are shaped."""
    if operation.name != "dot_general":
        return False
    (contracted, _), (batch, _) = operation.eqn.params["dimension_numbers"]
    left, right = operation.inputs
    is_alike = left.aval.dtype.name in WIDE_RANGE_FLOATS and left.aval.dtype == right.aval.dtype
    return is_alike and len(contracted) == 1 and not batch and operation.eqn.params["precision"] is None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _untransposing_matmul(matmul: FlatOperation, is_narrow: bool, left: Any, right: Any) -> Any:
    """A matmul whose backward pass transposes its small operands. XLA would transpose the large cotangent."""
    return _forward(matmul, is_narrow, left, right)[0]


def _matrices(matmul: FlatOperation, is_narrow: bool, left: Any, right: Any) -> tuple[Any, Any]:
    """The operands, each as a matrix whose rows are the contracted dimension."""
    (left_dim,), (right_dim,) = matmul.eqn.params["dimension_numbers"][0]
    dtype = NARROW if is_narrow else left.dtype
    matrices = []
    for operand, dim in (left, left_dim), (right, right_dim):
        matrices.append(jnp.moveaxis(operand, dim, 0).reshape(operand.shape[dim], -1).astype(dtype))
    # Without the barrier XLA folds a transpose into the matmul, which is then too odd for its fast kernels.
    return lax.optimization_barrier(matrices[0]), matrices[1]


def _forward(matmul: FlatOperation, is_narrow: bool, left: Any, right: Any) -> tuple[Any, Any]:
    (left_dim,), (right_dim,) = matmul.eqn.params["dimension_numbers"][0]
    by_left, by_right = _matrices(matmul, is_narrow, left, right)
    rows = jnp.moveaxis(left, left_dim, -1).reshape(-1, left.shape[left_dim]).astype(by_left.dtype)
    shape = [size for dim, size in enumerate(left.shape) if dim != left_dim]
    shape += [size for dim, size in enumerate(right.shape) if dim != right_dim]
    result = _product("mk,kn->mn", rows, by_right).reshape(shape).astype(matmul.outputs[0].aval.dtype)
    return result, (left, right, by_left, by_right)


def _backward(matmul: FlatOperation, _: bool, saved: Any, cotangent: Any) -> tuple[Any, Any]:
    left, right, by_left, by_right = saved
    (left_dim,), (right_dim,) = matmul.eqn.params["dimension_numbers"][0]
    cotangent = cotangent.reshape(by_left.shape[1], by_right.shape[1]).astype(by_left.dtype)

    def shaped_like(operand: Any, dim: int, matrix: Any) -> Any:
        shape = jnp.moveaxis(operand, dim, 0).shape
        return jnp.moveaxis(matrix.reshape(shape), 0, dim).astype(operand.dtype)

    to_left = _product("mn,kn->mk", cotangent, by_right).T
    to_right = _product("km,mn->kn", by_left, cotangent)
    return shaped_like(left, left_dim, to_left), shaped_like(right, right_dim, to_right)


def _product(pattern: str, left: Any, right: Any) -> Any:
    return jnp.einsum(pattern, left, right, preferred_element_type=widened(left.dtype))


_untransposing_matmul.defvjp(_forward, _backward)
