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
    keys = key.shape[1]
    key = _for_each_head(key, heads)
    value = _for_each_head(value, heads)
    wide = _kernel.widened(query.dtype)
    scores = jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=wide)
    scores = _kernel.capped(scores * scale, softcap)
    if bias is not None:
        scores = scores + bias.astype(wide)

    window = None
    if local_window_size is not None:
        back, ahead = local_window_size
        window = (min(back, queries), min(ahead, keys))  # A huge window would overflow int32.
    is_visible = _kernel.allowed_by_position(queries, keys, is_causal, window)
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


def _for_each_head(array: jax.Array, heads: int) -> jax.Array:
    """Keys or values, repeated for all `heads`. In JAX 0.10, `jnp.repeat` refuses an Explicitly split axis."""
    batch, length, key_heads, width = array.shape
    grouped = jnp.broadcast_to(array[:, :, :, None], (batch, length, key_heads, heads // key_heads, width))
    return grouped.reshape(batch, length, heads, width)


def _is_within(lengths: jax.Array, size: int) -> jax.Array:
    """For each sequence, which of `size` positions are not padding."""
    return jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]
