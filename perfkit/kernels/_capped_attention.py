"""Attention with capped scores that holds all the scores at once. JAX's own attention cannot cap them.

It stands in for `implementation="xla"`, so JAX differentiates it, and the tuner checks the blockwise loop against it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from perfkit.kernels import _kernel


def capped_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    *,
    softcap: float,
    scale: float,
    is_causal: bool,
    query_seq_lengths: jax.Array | None,
    key_value_seq_lengths: jax.Array | None,
    local_window_size: tuple[int, int] | None,
    return_residual: bool,
) -> Any:
    """`jax.nn.dot_product_attention` for arrays of four dimensions, but with `softcap`."""
    queries, heads = query.shape[1:3]
    keys, key_heads = key.shape[1:3]
    key = jnp.repeat(key, heads // key_heads, axis=2)
    value = jnp.repeat(value, heads // key_heads, axis=2)
    wide = _kernel.widened(query.dtype)
    scores = jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=wide)
    scores = _kernel.capped(scores * scale, softcap)
    if bias is not None:
        scores = scores + bias.astype(wide)

    is_visible = _kernel.allowed_by_position(queries, keys, is_causal, local_window_size)
    if mask is not None:
        is_visible = is_visible & mask
    if key_value_seq_lengths is not None:
        is_visible = is_visible & _is_within(key_value_seq_lengths, keys)[:, None, None, :]
    if query_seq_lengths is not None:
        is_visible = is_visible & _is_within(query_seq_lengths, queries)[:, None, :, None]
    scores = jnp.where(is_visible, scores, _kernel.MASKED_SCORE)

    weights = jax.nn.softmax(scores).astype(value.dtype)
    output = jnp.einsum("bhts,bshd->bthd", weights, value)
    if query_seq_lengths is not None:
        output = jnp.where(_is_within(query_seq_lengths, queries)[:, :, None, None], output, 0)
    if not return_residual:
        return output
    residual = jax.nn.logsumexp(scores, axis=-1).swapaxes(1, 2).astype(value.dtype)
    return output, lax.stop_gradient(residual)


def _is_within(lengths: jax.Array, size: int) -> jax.Array:
    """For each sequence, which of `size` positions are not padding."""
    return jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]
