"""Attention by cuDNN, with the results of JAX's own implementation."""

from typing import Any

import jax
import jax.numpy as jnp

from perfkit.kernels import _kernel


def attend(query: Any, key: Any, value: Any, bias: Any, mask: Any, **options: Any) -> Any:
    """`options` are those of `jax.nn.dot_product_attention`."""
    query, key, value, bias = _kernel.varying_alike([query, key, value, bias], [mask])
    sees_a_key = None
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*mask.shape[:2], query.shape[1], key.shape[1]))
        sees_a_key = (mask & _allowed_by_position(mask.shape[2:], options)).any(-1)
        mask |= ~sees_a_key[..., None]  # cuDNN would give such a query a wrong gradient.

    stock: Any = jax.nn.dot_product_attention
    operands = jax.tree.map(_mapped_axes_first, [query, key, value, bias, mask])
    result = jax.tree.map(_mapped_axes_first, stock(*operands, implementation="cudnn", **options))
    if sees_a_key is None:
        return result
    if options["return_residual"]:
        return _average_unless(sees_a_key, result[0], value), result[1]
    return _average_unless(sees_a_key, result, value)


def _mapped_axes_first(array: jax.Array) -> jax.Array:
    """JAX maps cuDNN only over a leading axis, which is where a reshape leaves the axis of any `vmap`."""
    return jax.lax.reshape(jax.lax.reshape(array, (1, *array.shape)), array.shape)


def _allowed_by_position(shape: tuple[int, ...], options: dict[str, Any]) -> jax.Array:
    distance = jnp.arange(shape[0])[:, None] - jnp.arange(shape[1])[None, :]
    allowed = jnp.ones(shape, bool)
    if options["is_causal"]:
        allowed &= distance >= 0
    if options["local_window_size"] is not None:
        back, ahead = options["local_window_size"]
        allowed &= (distance <= back) & (distance >= -ahead)
    return allowed[None, None]


def _average_unless(sees_a_key: jax.Array, result: jax.Array, value: jax.Array) -> jax.Array:
    """In JAX, a query that sees no key averages all the values."""
    average = jnp.repeat(value.mean(1, keepdims=True), result.shape[2] // value.shape[2], axis=2)
    return jnp.where(sees_a_key.swapaxes(1, 2)[..., None], result, average)
