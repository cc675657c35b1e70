"""Attention one tile of scores at a time, with a running softmax and a backward pass that recomputes each tile.

One loop visits the tiles that a causal mask and a window leave, so the program is the same size at any length.
Axes: batch, key heads, query heads for each of those, then positions and features.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perfkit.kernels import _kernel

_MASKED = -0.7 * float(np.finfo(np.float32).max)  # As in JAX, whose residual shows it.
_ALIGNMENT = 8


class _Tiling(NamedTuple):
    rows: int  # Of one tile.
    columns: int
    queries: int  # Before padding.
    keys: int
    back: int | None  # How far before and after itself a query sees.
    ahead: int | None
    scale: float

    def corners(self) -> np.ndarray:
        row, column = np.meshgrid(range(0, self.queries, self.rows), range(0, self.keys, self.columns), indexing="ij")
        is_seen = np.ones_like(row, bool)
        if self.ahead is not None:
            is_seen &= column <= row + self.rows - 1 + self.ahead
        if self.back is not None:
            is_seen &= column + self.columns - 1 >= row - self.back
        return np.stack([row[is_seen], column[is_seen]], -1).astype(np.int32)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    *,
    scale: float,
    is_causal: bool,
    window: tuple[int, int] | None,
    block_size: int,
) -> tuple[jax.Array, jax.Array]:
    """The result and the log-sum-exp, for arrays of four dimensions in JAX's order."""
    (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
    back, ahead = [max(min(side, queries + keys), -queries - keys) for side in window] if window else (None, None)
    ahead = min(ahead or 0, 0) if is_causal else ahead
    if jnp.finfo(query.dtype).bits >= 32:  # In a narrower type this would round once more than JAX does.
        query, scale = query * scale, 1.0
    tiling = _Tiling(_even_size(queries, block_size), _even_size(keys, block_size), queries, keys, back, ahead, scale)

    def by_head(array: jax.Array, size: int) -> jax.Array:
        grouped = array.reshape(batch, array.shape[1], key_heads, -1, width)
        return _padded(grouped.transpose(0, 2, 3, 1, 4), 3, size)

    def by_tile(array: jax.Array) -> jax.Array:
        grouped = array.reshape(array.shape[0], min(key_heads, array.shape[1]), -1, *array.shape[2:])
        for axis, size in (3, tiling.rows), (4, tiling.columns):
            grouped = grouped if grouped.shape[axis] == 1 else _padded(grouped, axis, size)
        return grouped

    bias = None if bias is None else by_tile(bias).astype(_kernel.widened(bias.dtype))
    mask = None if mask is None else by_tile(mask)
    operands = (
        by_head(query, tiling.rows),
        by_head(key, tiling.columns)[:, :, 0],
        by_head(value, tiling.columns)[:, :, 0],
    )
    floats = _kernel.varying_alike([*operands, bias], [mask, key_lengths])
    output, peak, total = (part[:, :, :, :queries] for part in _tiles(tiling, *floats, mask, key_lengths))

    is_blind = peak <= _MASKED  # JAX spreads such a query evenly over all keys.
    if mask is not None or bias is not None or key_lengths is not None or window is not None:
        output = jnp.where(is_blind, value.mean(1, output.dtype)[:, :, None, None], output)
    residual = jnp.where(is_blind, _MASKED, peak + jnp.log(total))
    if query_lengths is not None:
        is_real = (jnp.arange(queries, dtype=jnp.int32)[None] < query_lengths[:, None])[:, None, None, :, None]
        output, residual = jnp.where(is_real, output, 0), jnp.where(is_real, residual, _MASKED)
    output = output.astype(key.dtype).transpose(0, 3, 1, 2, 4).reshape(query.shape)
    return output, lax.stop_gradient(residual.astype(key.dtype).transpose(0, 3, 1, 2, 4).reshape(batch, queries, heads))


def _even_size(length: int, most: int) -> int:
    """Equal blocks, so that one position more than a block does not double the work."""
    size = -(-length // -(-length // most))
    return min(most, length, -(-size // _ALIGNMENT) * _ALIGNMENT)


def _padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    missing = -array.shape[axis] % size
    return jnp.pad(array, [(0, missing * (n == axis)) for n in range(array.ndim)]) if missing else array


def _part(array: jax.Array, start: Any, size: int, axis: int = -2) -> jax.Array:
    if array.shape[axis] in (1, size):
        return array
    return lax.dynamic_slice_in_dim(array, start, size, array.ndim + axis, allow_negative_indices=False)


def _put(array: jax.Array, part: jax.Array, start: Any, axis: int = -2) -> jax.Array:
    if array.shape[axis] == part.shape[axis]:
        return part
    return lax.dynamic_update_slice_in_dim(array, part, start, array.ndim + axis, allow_negative_indices=False)


def _add(array: jax.Array, part: jax.Array, start: Any, axis: int = -2) -> jax.Array:
    return _put(array, _part(array, start, part.shape[axis], axis) + part, start, axis)


def _dot(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """In the type of `right`, summed in at least float32."""
    wide = _kernel.widened(right.dtype)
    return jnp.einsum(pattern, left.astype(right.dtype), right, preferred_element_type=wide)


def _scores(tiling: _Tiling, corner: Any, query: Any, key: Any, bias: Any, mask: Any, lengths: Any) -> jax.Array:
    def tile(array: jax.Array) -> jax.Array:
        return _part(_part(array, corner[0], tiling.rows), corner[1], tiling.columns, -1)

    scores = _dot("bkgth,bksh->bkgts", query, key) * tiling.scale
    if bias is not None:
        scores = (scores + tile(bias)).astype(scores.dtype)
    rows = corner[0] + jnp.arange(tiling.rows, dtype=jnp.int32)[:, None]
    columns = corner[1] + jnp.arange(tiling.columns, dtype=jnp.int32)
    seen = [
        None if mask is None else tile(mask),
        None if lengths is None else (columns[None] < lengths[:, None])[:, None, None, None],
        None if tiling.keys % tiling.columns == 0 else columns < tiling.keys,
        None if tiling.ahead is None else columns[None] <= rows + tiling.ahead,
        None if tiling.back is None else columns[None] >= rows - tiling.back,
    ]
    conditions = [jnp.broadcast_to(condition, scores.shape) for condition in seen if condition is not None]
    return jnp.where(functools.reduce(jnp.logical_and, conditions), scores, _MASKED) if conditions else scores


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiles(tiling: _Tiling, query: Any, key: Any, value: Any, bias: Any, mask: Any, lengths: Any) -> Any:
    return _forward(tiling, query, key, value, bias, mask, lengths)[0]


def _forward(tiling: _Tiling, query: Any, key: Any, value: Any, bias: Any, mask: Any, lengths: Any) -> Any:
    def visit(carry: Any, corner: Any) -> tuple[Any, None]:
        output, peak, total = (_part(whole, corner[0], tiling.rows) for whole in carry)
        keys, values = _part(key, corner[1], tiling.columns), _part(value, corner[1], tiling.columns)
        scores = _scores(tiling, corner, _part(query, corner[0], tiling.rows), keys, bias, mask, lengths)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fading = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # Rounded before they are summed, or what all values have in common would leak into the gradient.
        weights = weights.astype(values.dtype).astype(scores.dtype)
        output = fading * output + _dot("bkgts,bksh->bkgth", weights, values)
        parts = output, new_peak, fading * total + weights.sum(-1, keepdims=True)
        return tuple(_put(whole, part, corner[0]) for whole, part in zip(carry, parts, strict=True)), None

    zeros = jnp.zeros_like(query, _kernel.widened(query.dtype))
    (output, peak, total), _ = lax.scan(visit, (zeros, zeros[..., :1] + _MASKED, zeros[..., :1]), tiling.corners())
    total = jnp.where(total == 0, 1, total)
    # The peak and the total stay apart, as their log-sum-exp would round the total away under a large bias.
    results = output / total, peak, total
    return results, (query, key, value, bias, mask, lengths, *results)


def _backward(tiling: _Tiling, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    query, key, value, bias, mask, lengths, output, peak, total = saved
    # Dividing the cotangent spares work on each tile, but in a narrow type it would be rounded, or underflow.
    is_narrow = query.dtype != output.dtype
    scaled = cotangents[0] if is_narrow else cotangents[0] / total  # The residual has no gradient.
    offset = (scaled * output).sum(-1, keepdims=True)
    scaled = scaled.astype(query.dtype)

    def visit(carry: Any, corner: Any) -> tuple[Any, None]:
        queries, incoming, peaks, offsets = (_part(a, corner[0], tiling.rows) for a in (query, scaled, peak, offset))
        keys, values = _part(key, corner[1], tiling.columns), _part(value, corner[1], tiling.columns)
        weights = jnp.exp(_scores(tiling, corner, queries, keys, bias, mask, lengths) - peaks)
        weights = weights / _part(total, corner[0], tiling.rows) if is_narrow else weights
        to_scores = weights * (_dot("bkgth,bksh->bkgts", incoming, values) - offsets)
        return (
            _add(carry[0], _dot("bkgts,bksh->bkgth", to_scores, keys), corner[0]),
            # These two are summed with positions last, which spares transposing the tile.
            _add(carry[1], _dot("bkgth,bkgts->bkhs", queries, to_scores.astype(query.dtype)), corner[1], -1),
            _add(carry[2], _dot("bkgth,bkgts->bkhs", incoming, weights.astype(query.dtype)), corner[1], -1),
            None if bias is None else _add_to_bias(carry[3], to_scores, corner),
        ), None

    zeros = [jnp.zeros_like(array, output.dtype) for array in (query, key.mT, value.mT)]
    start: Any = (*zeros, None if bias is None else jnp.zeros_like(bias))
    (to_query, to_key, to_value, to_bias), _ = lax.scan(visit, start, tiling.corners())
    sums = to_query * tiling.scale, to_key.mT * tiling.scale, to_value.mT
    return *(total.astype(query.dtype) for total in sums), to_bias, None, None


def _add_to_bias(total: jax.Array, tile: jax.Array, corner: Any) -> jax.Array:
    tile = tile.sum([axis for axis, size in enumerate(total.shape) if size == 1], keepdims=True).astype(total.dtype)
    starts = [jnp.zeros((), jnp.int32)] * 3 + [corner[0], corner[1]]  # A start past an axis of size 1 is clamped.
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, starts, tile.shape) + tile, starts)


_tiles.defvjp(_forward, _backward)
