"""Attention one tile of scores at a time, with a running softmax and a backward pass that recomputes each tile.

One loop visits the tiles that a causal mask and a window leave, so the program is the same size at any length.
Axes: batch, key heads, query heads for each of those, then positions and features.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perfkit.kernels import _kernel
from perfkit.kernels._kernel import MASKED_SCORE

_ALIGNMENT = 8


class _Tiling(NamedTuple):
    """How the matrix of scores is cut into tiles. It is static."""

    rows: int  # Of one tile.
    columns: int
    queries: int  # Before padding.
    keys: int
    back: int | None  # How far before and after itself a query sees.
    ahead: int | None
    scale: float
    softcap: float | None

    def corners(self) -> np.ndarray:
        """The first query and the first key of each tile that the causal mask and the window leave."""
        row, column = np.meshgrid(range(0, self.queries, self.rows), range(0, self.keys, self.columns), indexing="ij")
        is_seen = np.ones_like(row, bool)
        if self.ahead is not None:
            is_seen &= column <= row + self.rows - 1 + self.ahead
        if self.back is not None:
            is_seen &= column + self.columns - 1 >= row - self.back
        return np.stack([row[is_seen], column[is_seen]], -1).astype(np.int32)


class _Visibility(NamedTuple):
    """The arrays that hide keys from queries. Each is None if it was not given."""

    mask: Any
    key_lengths: Any
    query_segments: Any  # This and the next broadcast like the mask.
    key_segments: Any


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    segment_ids: Sequence[jax.Array],
    *,
    scale: float,
    softcap: float | None,
    is_causal: bool,
    window: tuple[int, int] | None,
    block_size: int,
) -> tuple[jax.Array, jax.Array]:
    """The output of attention and its log-sum-exp, for arrays of four dimensions in JAX's order.

    `segment_ids` holds those of the queries and those of the keys, or is empty.
    """
    batch, queries, heads, _ = query.shape
    _, keys, key_heads, _ = key.shape
    back, ahead = _reach(window, is_causal, limit=queries + keys)
    if jnp.finfo(query.dtype).bits >= 32:  # In a narrower type this would round once more than JAX does.
        query = query * scale
        scale = 1.0
    rows = _even_size(queries, block_size)
    columns = _even_size(keys, block_size)
    tiling = _Tiling(rows, columns, queries, keys, back, ahead, scale, softcap)

    def by_head(array: jax.Array, size: int) -> jax.Array:
        grouped = array.reshape(batch, array.shape[1], key_heads, -1, array.shape[-1])
        return _padded(grouped.transpose(0, 2, 3, 1, 4), 3, size)

    def by_tile(array: jax.Array) -> jax.Array:
        grouped = array.reshape(array.shape[0], min(key_heads, array.shape[1]), -1, *array.shape[2:])
        for axis, size in (3, tiling.rows), (4, tiling.columns):
            if grouped.shape[axis] != 1:
                grouped = _padded(grouped, axis, size)
        return grouped

    if bias is not None:
        bias = by_tile(bias).astype(_kernel.widened(bias.dtype))
    if mask is not None:
        mask = by_tile(mask)
    query_segments = None
    key_segments = None
    if segment_ids:
        query_segments = by_tile(segment_ids[0][:, None, :, None])
        key_segments = by_tile(segment_ids[1][:, None, None, :])
    visibility = _Visibility(mask, key_lengths, query_segments, key_segments)
    operands = (
        by_head(query, tiling.rows),
        by_head(key, tiling.columns)[:, :, 0],
        by_head(value, tiling.columns)[:, :, 0],
    )
    floats = _kernel.varying_alike([*operands, bias], visibility)
    output, peak, total = (part[:, :, :, :queries] for part in _tiles(tiling, *floats, visibility))

    sees_no_key = peak <= MASKED_SCORE  # JAX spreads such a query evenly over all keys.
    if any(part is not None for part in (*visibility, bias, window)):
        output = jnp.where(sees_no_key, value.mean(1, output.dtype)[:, :, None, None], output)
    residual = jnp.where(sees_no_key, MASKED_SCORE, peak + jnp.log(total))
    if query_lengths is not None:
        is_real = (jnp.arange(queries, dtype=jnp.int32)[None] < query_lengths[:, None])[:, None, None, :, None]
        output = jnp.where(is_real, output, 0)
        residual = jnp.where(is_real, residual, MASKED_SCORE)
    output = output.astype(key.dtype).transpose(0, 3, 1, 2, 4).reshape(batch, queries, heads, value.shape[-1])
    residual = residual.astype(key.dtype).transpose(0, 3, 1, 2, 4).reshape(batch, queries, heads)
    return output, lax.stop_gradient(residual)


def _reach(window: tuple[int, int] | None, is_causal: bool, limit: int) -> tuple[int | None, int | None]:
    """How far a query sees before and after itself, or None for all the way. `limit` keeps both within int32."""
    if window is None:
        if is_causal:
            return None, 0
        return None, None
    back, ahead = (max(min(side, limit), -limit) for side in window)
    if is_causal:
        ahead = min(ahead, 0)
    return back, ahead


def _even_size(length: int, most: int) -> int:
    """The size of equal blocks that cover `length`, so that one position more than a block does not double the work."""
    blocks = math.ceil(length / most)
    size = math.ceil(length / blocks)
    aligned = math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    return min(most, length, aligned)


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Pad `axis` with zeros to a multiple of `size`."""
    missing = -array.shape[axis] % size
    if not missing:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, missing)
    return jnp.pad(array, widths)


def _part(array: jax.Array, start: Any, size: int, axis: int = -2) -> jax.Array:
    """A tile's slice along a negative `axis`. An axis of size 1 is broadcast, and so is not sliced."""
    if array.shape[axis] in (1, size):
        return array
    return lax.dynamic_slice_in_dim(array, start, size, array.ndim + axis, allow_negative_indices=False)


def _put(array: jax.Array, part: jax.Array, start: Any, axis: int = -2) -> jax.Array:
    """Write a tile's slice back."""
    if array.shape[axis] == part.shape[axis]:
        return part
    return lax.dynamic_update_slice_in_dim(array, part, start, array.ndim + axis, allow_negative_indices=False)


def _add(array: jax.Array, part: jax.Array, start: Any, axis: int = -2) -> jax.Array:
    return _put(array, _part(array, start, part.shape[axis], axis) + part, start, axis)


def _dot(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum in the dtype of `right`, summed in at least float32."""
    wide = _kernel.widened(right.dtype)
    return jnp.einsum(pattern, left.astype(right.dtype), right, preferred_element_type=wide)


def _products(tiling: _Tiling, query: Any, key: Any) -> jax.Array:
    """The scores of a tile's own queries and keys, scaled and capped."""
    products = _dot("bkgth,bksh->bkgts", query, key) * tiling.scale
    if tiling.softcap is None:
        return products
    return _kernel.capped(products, tiling.softcap)


def _scores(tiling: _Tiling, corner: Any, products: jax.Array, bias: Any, visibility: _Visibility) -> jax.Array:
    """The `products` of the tile at `corner`, with its part of the bias, and masked."""

    def tile(array: jax.Array) -> jax.Array:
        return _part(_part(array, corner[0], tiling.rows), corner[1], tiling.columns, -1)

    scores = products
    if bias is not None:
        scores = (scores + tile(bias)).astype(scores.dtype)
    rows = corner[0] + jnp.arange(tiling.rows, dtype=jnp.int32)[:, None]
    columns = corner[1] + jnp.arange(tiling.columns, dtype=jnp.int32)
    conditions = []
    if visibility.mask is not None:
        conditions.append(tile(visibility.mask))
    if visibility.key_lengths is not None:
        conditions.append((columns[None] < visibility.key_lengths[:, None])[:, None, None, None])
    if visibility.query_segments is not None:
        conditions.append(tile(visibility.query_segments) == tile(visibility.key_segments))
    if tiling.keys % tiling.columns:  # The last tile has padding.
        conditions.append(columns < tiling.keys)
    if tiling.ahead is not None:
        conditions.append(columns[None] <= rows + tiling.ahead)
    if tiling.back is not None:
        conditions.append(columns[None] >= rows - tiling.back)
    if not conditions:
        return scores
    conditions = [jnp.broadcast_to(condition, scores.shape) for condition in conditions]
    return jnp.where(functools.reduce(jnp.logical_and, conditions), scores, MASKED_SCORE)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiles(tiling: _Tiling, query: Any, key: Any, value: Any, bias: Any, visibility: _Visibility) -> Any:
    """The output, each query's highest score (its peak), and the sum of its `exp(score - peak)` (its total)."""
    return _forward(tiling, query, key, value, bias, visibility)[0]


def _forward(tiling: _Tiling, query: Any, key: Any, value: Any, bias: Any, visibility: _Visibility) -> Any:
    def visit(carry: Any, corner: Any) -> tuple[Any, None]:
        output, peak, total = (_part(whole, corner[0], tiling.rows) for whole in carry)
        keys = _part(key, corner[1], tiling.columns)
        values = _part(value, corner[1], tiling.columns)
        products = _products(tiling, _part(query, corner[0], tiling.rows), keys)
        scores = _scores(tiling, corner, products, bias, visibility)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        fading = jnp.exp(peak - new_peak)  # Rescales the earlier tiles' sums to the new peak.
        # Rounded before they are summed, or what all values have in common would leak into the gradient.
        weights = weights.astype(values.dtype).astype(scores.dtype)
        output = fading * output + _dot("bkgts,bksh->bkgth", weights, values)
        total = fading * total + weights.sum(-1, keepdims=True)
        parts = (output, new_peak, total)
        return tuple(_put(whole, part, corner[0]) for whole, part in zip(carry, parts, strict=True)), None

    zeros = jnp.zeros_like(query, _kernel.widened(query.dtype))
    if value.shape[-1] != query.shape[-1]:  # `zeros_like` with a shape would drop the query's Explicit sharding.
        zeros = jnp.broadcast_to(zeros[..., :1], (*query.shape[:-1], value.shape[-1]))
    (output, peak, total), _ = lax.scan(visit, (zeros, zeros[..., :1] + MASKED_SCORE, zeros[..., :1]), tiling.corners())
    total = jnp.where(total == 0, 1, total)
    # The peak and the total stay apart, as their log-sum-exp would round the total away under a large bias.
    results = output / total, peak, total
    return results, (query, key, value, bias, visibility, *results)


def _backward(tiling: _Tiling, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """Recompute each tile's weights, and add its terms to the gradients. `to_x` is the cotangent of `x`."""
    query, key, value, bias, visibility, output, peak, total = saved
    to_output = cotangents[0]  # The residual has no gradient.
    # Dividing the cotangent spares work on each tile, but in a narrow type it would be rounded, or underflow.
    is_narrow = query.dtype != output.dtype
    if not is_narrow:
        to_output = to_output / total
    offset = (to_output * output).sum(-1, keepdims=True)
    to_output = to_output.astype(query.dtype)

    def visit(carry: Any, corner: Any) -> tuple[Any, None]:
        to_query, to_key, to_value, to_bias = carry
        queries = _part(query, corner[0], tiling.rows)
        incoming = _part(to_output, corner[0], tiling.rows)
        peaks = _part(peak, corner[0], tiling.rows)
        offsets = _part(offset, corner[0], tiling.rows)
        keys = _part(key, corner[1], tiling.columns)
        values = _part(value, corner[1], tiling.columns)
        products = _products(tiling, queries, keys)
        weights = jnp.exp(_scores(tiling, corner, products, bias, visibility) - peaks)
        if is_narrow:
            weights = weights / _part(total, corner[0], tiling.rows)
        to_scores = weights * (_dot("bkgth,bksh->bkgts", incoming, values) - offsets)
        to_products = to_scores
        if tiling.softcap is not None:
            to_products = to_scores * _kernel.slope_of_cap(products, tiling.softcap)
        to_query = _add(to_query, _dot("bkgts,bksh->bkgth", to_products, keys), corner[0])
        # These two are summed with positions last, which spares transposing the tile.
        to_key = _add(to_key, _dot("bkgth,bkgts->bkhs", queries, to_products.astype(query.dtype)), corner[1], -1)
        to_value = _add(to_value, _dot("bkgth,bkgts->bkhs", incoming, weights.astype(query.dtype)), corner[1], -1)
        if bias is not None:
            to_bias = _add_to_bias(to_bias, to_scores, corner)
        return (to_query, to_key, to_value, to_bias), None

    zeros = [jnp.zeros_like(array, output.dtype) for array in (query, key.mT, value.mT)]
    start: Any = (*zeros, jax.tree.map(jnp.zeros_like, bias))
    (to_query, to_key, to_value, to_bias), _ = lax.scan(visit, start, tiling.corners())
    to_query = to_query * tiling.scale
    to_key = to_key.mT * tiling.scale
    to_value = to_value.mT
    return to_query.astype(query.dtype), to_key.astype(query.dtype), to_value.astype(query.dtype), to_bias, None


def _add_to_bias(total: jax.Array, tile: jax.Array, corner: Any) -> jax.Array:
    tile = tile.sum([axis for axis, size in enumerate(total.shape) if size == 1], keepdims=True).astype(total.dtype)
    starts = [jnp.zeros((), jnp.int32)] * 3 + [corner[0], corner[1]]  # A start past an axis of size 1 is clamped.
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, starts, tile.shape) + tile, starts)


_tiles.defvjp(_forward, _backward)
