"""Attention by JAX's Pallas kernel for TPUs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from perfkit._compat import tracing
from perfkit.kernels import _kernel


def attend(query: Any, key: Any, value: Any, *, scale: float, is_causal: bool, block_size: int) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import flash_attention  # Here, because it takes a second to import.

    sizes = dict.fromkeys(flash_attention.BlockSizes.__dataclass_fields__, block_size) | {"block_b": 1}
    kernel = functools.partial(
        flash_attention.flash_attention,
        causal=is_causal,
        sm_scale=scale,
        block_sizes=flash_attention.BlockSizes(**sizes),
    )
    heads = query.shape[2]
    operands = [
        jnp.repeat(operand, heads // operand.shape[2], axis=2).swapaxes(1, 2)
        for operand in _kernel.varying_alike([query, key, value])
    ]
    if tracing.checks_vma():
        return _within_shard_map(kernel, *operands).swapaxes(1, 2)
    return kernel(*operands).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _within_shard_map(kernel: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """The kernel does not say over which axes its results vary, which `check_vma` requires of a Pallas call."""
    return _unchecked(kernel, *operands)


def _forward(kernel: Callable[..., jax.Array], *operands: jax.Array) -> tuple[jax.Array, Any]:
    return _unchecked(functools.partial(jax.vjp, kernel), *operands)


def _backward(_: Any, pull_back: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    return _unchecked(lambda cotangent, pull_back: pull_back(cotangent), cotangent, pull_back)


_within_shard_map.defvjp(_forward, _backward)


def _unchecked(function: Callable[..., Any], *operands: Any) -> Any:
    """Trace `function` without the check, for types that vary over nothing. Its results vary as its operands do."""
    leaves = jax.tree.leaves(operands)
    untyped = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), operands)
    with tracing.without_vma_checks():
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*untyped)
        results = jax.extend.core.jaxpr_as_fun(jaxpr)(*leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), [_varying_like(result, leaves[0]) for result in results])


def _varying_like(array: jax.Array, model: jax.Array) -> jax.Array:
    axes = jax.typeof(model).manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(sorted(axes, key=str)), to="varying")
