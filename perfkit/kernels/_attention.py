"""`perfkit.kernels.attention`: its arguments, and the dispatch to an implementation.

A call checks its arguments and brings them into one form (`_prepare`). Unless the caller chose an implementation, the
tuner picks one of those in `_attention_candidates.py`. `_run` then calls JAX's own attention, `_blockwise.py`,
`_capped_attention.py` or `_vendor_attention.py`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from perfkit import _flop_marks
from perfkit._compat import safe_compile, tracing
from perfkit.kernels import _attention_candidates, _blockwise, _kernel, _precision, _vendor_attention
from perfkit.kernels._capped_attention import capped_attention
from perfkit.kernels._vendor_attention import MeshSplit, cudnn_attention, pallas_attention, run_per_device
from perfkit.tuning import Config, Operation

_VENDORS = ("cudnn", "pallas")
_IMPLEMENTATIONS = ("blockwise", "xla", *_VENDORS)
_STATIC = ("scale", "softcap", "is_causal", "window", "return_residual", "implementation", "block_size", "split")


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    block_size: int | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, by a kernel that suits the device.

    It takes all of JAX's arguments, and adds `segment_ids`, `softcap`, `block_size` and more implementations.

    Args:
        query: `[batch, queries, heads, width]`. The batch axis may be left out here and in `key` and `value`.
        key: `[batch, keys, key_heads, width]`, where `key_heads` divides `heads`.
        value: Of the shape and dtype of `key`, but it may have another width.
        bias: Added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
        mask: Bools that broadcast like `bias`. True lets a query see a key.
        scale: The factor of the scores. By default `1 / sqrt(width)`.
        is_causal: Whether a query sees only the keys up to its own position.
        query_seq_lengths: For each sequence, how many queries are not padding.
        key_value_seq_lengths: For each sequence, how many keys are not padding.
        local_window_size: How far a query sees before and after itself: one number for both, or a pair.
        segment_ids: For packed sequences, integers of shape `[batch, length]`. A query sees only the keys with its
            own id. A tuple of two arrays gives the queries' ids and the keys'.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the bias and the masks.
        implementation: `"blockwise"`, JAX's `"xla"` or `"cudnn"`, or `"pallas"` on a TPU. With neither this nor
            `block_size`, the call takes its tuned setting or the default. Only `"xla"` has forward-mode
            derivatives, and the vendors' kernels have no second ones.
        return_residual: Whether to return the log-sum-exp of each query's scores too.
        block_size: The most queries and keys in one tile, for `"blockwise"` and `"pallas"`.

    Returns:
        An array of the shape of `query`, with the width of `value`. With `return_residual`, that and one of
        `[batch, queries, heads]`.

    Raises:
        ValueError: If the shapes or dtypes do not fit together, or an option is invalid for the implementation.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> query = jnp.zeros((1, 2, 1, 1))
        >>> value = jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> perfkit.kernels.attention(query, query, value, is_causal=True).ravel().tolist()
        [2.0, 3.0]
        >>> perfkit.kernels.attention(query, query, value, segment_ids=jnp.array([[0, 1]])).ravel().tolist()
        [2.0, 4.0]
    """
    operands, options, config = _prepare(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        softcap=softcap,
        implementation=implementation,
        return_residual=return_residual,
        block_size=block_size,
    )
    dtype = operands[0].dtype
    if not return_residual:  # A log-sum-exp would be too coarse in bfloat16.
        operands = (*_precision.narrowed(*operands[:3]), *operands[3:])
    result = _dispatch(_OPERATION, _kernel.KernelCall(operands, options, config))
    shape = (*jnp.asarray(query).shape[:-1], operands[2].shape[-1])
    if return_residual:
        output, residual = result
        return output.reshape(shape), residual.reshape(shape[:-1])
    return result.reshape(shape).astype(dtype)


def tiled_attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    *,
    is_differentiated: bool,
    has_gradients: Sequence[bool],
    **options: Any,
) -> jax.Array:
    """For `fuse`: `attention` of four dimensions, by an implementation that never holds all scores at once.

    Unless it `is_differentiated` now, in reverse mode, it is ready for any later derivative, by JAX's own attention.
    """

    def attend(arrays: Any, mask: Any, implementation: str | None = None) -> jax.Array:
        query, key, value = arrays
        call = _prepare(query, key, value, mask=mask, implementation=implementation, **options)
        return _dispatch(_TILED_OPERATION, call, has_gradients)

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        arrays, mask = primals
        return jax.jvp(lambda arrays: attend(arrays, mask, "xla"), (arrays,), tangents[:1])

    if is_differentiated:
        return attend((query, key, value), mask)
    in_any_mode = jax.custom_jvp(lambda arrays, mask: attend(arrays, mask))
    in_any_mode.defjvp(rule)
    return in_any_mode((query, key, value), mask)


def _dispatch(operation: Operation, call: _kernel.KernelCall, has_gradients: Sequence[bool] = (True,) * 3) -> Any:
    """Run the call. `has_gradients` says if the query, the key and the value are differentiated, for the FLOPs."""
    operands, options, config = call
    if not config:
        config = _kernel.config_for(operation, operands, options)
    if config["implementation"] in _VENDORS:
        options = {**options, "split": _vendor_attention.split_for(*operands[:2])}
    with _flop_marks.uncounted():  # An implementation may skip tiles, and recompute others.
        result = safe_compile.with_safe_options(_run)(*operands, **options, **config)
    flops = _flops_per_element(operands[1], operands[2], has_gradients)
    if options["return_residual"]:
        output, residual = result
        return _flop_marks.worth(output, *flops), residual
    return _flop_marks.worth(result, *flops)


def _flops_per_element(key: Any, value: Any, has_gradients: Sequence[bool]) -> tuple[float, float]:
    """Those of attention as two plain matmuls, forward and backward, for each element of its result."""
    mixing = 2 * key.shape[1]
    scoring = mixing * key.shape[-1] / max(value.shape[-1], 1)
    to_query, to_key, to_value = has_gradients
    return scoring + mixing, scoring * (to_query + to_key) + mixing * (to_value + (to_query or to_key))


def _prepare(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    segment_ids: Any = None,
    softcap: Any = None,
    implementation: str | None = None,
    return_residual: bool = False,
    block_size: int | None = None,
) -> _kernel.KernelCall:
    """Check the arguments of `attention`, and turn them into those of `_run`."""
    query = _four_dimensions("query", query)
    key = _four_dimensions("key", key)
    value = _four_dimensions("value", value)
    bias = _four_dimensions("bias", bias)
    mask = _four_dimensions("mask", mask)
    _check(query, key, value, bias, mask)
    # The tuner times a kernel on zeros. As lengths those would leave nothing to compute, so paddings are passed.
    paddings = [
        _padding("query_seq_lengths", query_seq_lengths, query),
        _padding("key_value_seq_lengths", key_value_seq_lengths, key),
    ]
    if np.ndim(scale):
        raise ValueError(f"scale must be one number, not of shape {np.shape(scale)}. Multiply the query instead.")
    if isinstance(scale, jax.Array):
        # The kernels take a static scale, so an array is multiplied into the query.
        wide = _kernel.widened(query.dtype)
        query = (query.astype(wide) * scale.astype(wide)).astype(query.dtype)
        scale = 1.0
    elif scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    options = {
        "scale": float(scale),
        "is_causal": bool(is_causal),
        "window": _window(local_window_size),
        "return_residual": bool(return_residual),
    }
    # A cap and segment ids are passed only if given, since all that is passed is part of a tuning record's key.
    if softcap is not None:
        options["softcap"] = _kernel.checked_softcap(softcap)
    operands = (query, key, value, bias, mask, *paddings, *_segment_ids(segment_ids, query, key))
    return _kernel.KernelCall(operands, options, _fixed(implementation, block_size))


def _four_dimensions(name: str, array: Any) -> Any:
    if array is None:
        return None
    array = jnp.asarray(array)
    if array.ndim > 4:
        raise ValueError(f"{name} has the shape {array.shape}, and attention takes at most four dimensions.")
    if array.ndim == 4:
        return array
    return jnp.expand_dims(array, range(4 - array.ndim))


def _check(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> None:
    batch, queries, heads, width = query.shape
    key_batch, keys, key_heads, key_width = key.shape
    has_whole_groups = key_heads > 0 and heads % key_heads == 0
    if key.shape[:-1] != value.shape[:-1] or key_batch != batch or key_width != width or not has_whole_groups:
        raise ValueError(
            f"query {query.shape}, key {key.shape} and value {value.shape} must be (batch, length, heads, width) with "
            "one batch. The key needs the query's width, and the value's length and heads. The query's heads must be a "
            "multiple of the key's."
        )
    if not query.dtype == key.dtype == value.dtype or not jnp.issubdtype(key.dtype, jnp.floating):
        raise ValueError(
            f"query, key and value must be of one float type, not {query.dtype}, {key.dtype} and {value.dtype}."
        )
    if mask is not None and mask.dtype != bool:
        raise ValueError(f"mask must be bool, not {mask.dtype}. Pass an additive mask as bias.")
    scores = batch, heads, queries, keys
    for name, array in ("bias", bias), ("mask", mask):
        if array is not None and any(size not in (1, full) for size, full in zip(array.shape, scores, strict=True)):
            raise ValueError(f"{name} {array.shape} does not broadcast to (batch, heads, queries, keys) = {scores}.")


def _padding(name: str, lengths: Any, array: Any) -> Any:
    """How many positions at the end of each sequence of `array` are padding."""
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if lengths.shape != array.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} must be {array.shape[0]} integers, not {lengths.dtype}{list(lengths.shape)}.")
    return array.shape[1] - lengths.astype(jnp.int32)


def _segment_ids(ids: Any, query: Any, key: Any) -> tuple[jax.Array, ...]:
    """The ids of the queries and of the keys, each `[batch, length]`, or nothing."""
    if ids is None:
        return ()
    pair = ids
    if not isinstance(ids, tuple):
        pair = (ids, ids)
    if len(pair) != 2:
        raise ValueError(f"segment_ids is a tuple of {len(pair)}. Pass one array, or the queries' and the keys'.")
    checked = []
    for name, given, array in zip(("queries", "keys"), pair, (query, key), strict=True):
        given = jnp.atleast_2d(jnp.asarray(given))
        batch, length = array.shape[:2]
        if given.shape not in ((batch, length), (1, length)) or not jnp.issubdtype(given.dtype, jnp.integer):
            raise ValueError(
                f"segment_ids must be integers of shape {(batch, length)} for the {name}, not "
                f"{given.dtype}{list(given.shape)}. If queries and keys differ in length, pass a tuple of two arrays."
            )
        checked.append(jnp.broadcast_to(given, (batch, length)))
    if checked[0].dtype != checked[1].dtype:
        raise ValueError(f"segment_ids must be of one type, not {checked[0].dtype} and {checked[1].dtype}.")
    return tuple(checked)


def _window(size: Any) -> tuple[int, int] | None:
    """How far a query sees before and after itself."""
    if size is None:
        return None
    sides = size
    if not isinstance(size, tuple | list):
        sides = (size, size)
    try:
        back, ahead = map(operator.index, sides)
    except (TypeError, ValueError):
        raise ValueError(f"local_window_size={size!r} must be an integer or a pair of them.") from None
    return back, ahead


def _fixed(implementation: str | None, block_size: int | None) -> Config:
    """The config that the caller chose. It is empty if the choice is left to the tuner."""
    _kernel.check_size("block_size", block_size)
    if implementation is not None and implementation not in _IMPLEMENTATIONS:
        raise ValueError(f"implementation={implementation!r} is not valid. Use one of {_IMPLEMENTATIONS}, or None.")
    if implementation in ("xla", "cudnn") and block_size is not None:
        raise ValueError(f"implementation={implementation!r} has no block_size.")
    if block_size is not None:
        return {"implementation": implementation or "blockwise", "block_size": block_size}
    if implementation is not None:
        return {"implementation": implementation}
    return {}


@functools.partial(jax.jit, static_argnames=_STATIC)
def _run(
    *operands: Any,
    scale: float,
    is_causal: bool,
    window: tuple[int, int] | None,
    return_residual: bool,
    implementation: str,
    softcap: float | None = None,
    block_size: int | None = None,
    split: MeshSplit | None = None,
) -> Any:
    """Attention by one implementation. This is what the tuner times."""

    def run(query: Any, key: Any, value: Any, bias: Any, mask: Any, *by_sequence: Any) -> Any:
        query_padding, key_padding, *segment_ids = by_sequence
        query_lengths = _lengths(query_padding, query)
        key_lengths = _lengths(key_padding, key)
        attend: Callable[..., Any]
        if implementation == "pallas":
            extras = (bias, mask, window, softcap, query_lengths, key_lengths, *segment_ids)
            if return_residual or any(extra is not None for extra in extras):
                raise ValueError(
                    "implementation='pallas' takes no bias, mask, lengths, window, segment_ids or softcap, "
                    "and has no residual."
                )
            size = block_size or _attention_candidates.PALLAS_BLOCK_SIZES[0]
            attend = functools.partial(pallas_attention, scale=scale, is_causal=is_causal, block_size=size)
            return _at_one_width(attend, query, key, value)

        if implementation == "blockwise" and query.size and key.size and value.size:  # Empty arrays go to JAX's own.
            output, residual = _blockwise.attend(
                query,
                key,
                value,
                bias,
                mask,
                query_lengths,
                key_lengths,
                segment_ids,
                scale=scale,
                softcap=softcap,
                is_causal=is_causal,
                window=window,
                block_size=block_size or _attention_candidates.block_sizes(tracing.platform())[0],
            )
            if return_residual:
                return output, residual
            return output

        attend = functools.partial(
            _like_jax(implementation, softcap),
            bias=bias,
            mask=_with_segments(mask, segment_ids),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
            local_window_size=window,
            return_residual=return_residual,
        )
        return _at_one_width(attend, query, key, value)

    def specs() -> Any:
        query = operands[0]
        if return_residual:
            return _kernel.spec_of(query, 4), _kernel.spec_of(query, 3)
        return _kernel.spec_of(query, 4)

    return _kernel.on_auto_axes(functools.partial(run_per_device, run, split), operands, specs)


def _like_jax(implementation: str, softcap: float | None) -> Callable[..., Any]:
    """The implementation, as a function with the arguments of `jax.nn.dot_product_attention`."""
    if implementation == "cudnn":
        if softcap is not None:
            raise ValueError("implementation='cudnn' takes no softcap. Use 'blockwise' or 'xla'.")
        return cudnn_attention
    if softcap is not None:
        return functools.partial(capped_attention, softcap=softcap)
    return functools.partial(jax.nn.dot_product_attention, implementation="xla")


def _with_segments(mask: Any, segment_ids: Sequence[jax.Array]) -> Any:
    """`mask`, which also hides the keys of other segments."""
    if not segment_ids:
        return mask
    query_ids, key_ids = segment_ids
    is_same = query_ids[:, None, :, None] == key_ids[:, None, None, :]
    if mask is None:
        return is_same
    return mask & is_same


def _at_one_width(attend: Callable[..., Any], query: Any, key: Any, value: Any) -> Any:
    """Call an implementation that takes only one width. Zeros widen the narrower side, and change no score."""
    width = max(key.shape[-1], value.shape[-1])
    if key.shape[-1] == value.shape[-1]:
        return attend(query, key, value)
    wide = [jnp.pad(array, [(0, 0)] * 3 + [(0, width - array.shape[-1])]) for array in (query, key, value)]
    result = attend(*wide)
    if isinstance(result, tuple):
        output, residual = result
        return output[..., : value.shape[-1]], residual
    return result[..., : value.shape[-1]]


def _lengths(padding: Any, array: Any) -> Any:
    """The inverse of `_padding`."""
    if padding is None:
        return None
    return array.shape[1] - padding


_OPERATION = Operation(
    name="attention",
    fn=_run,
    field_for=_attention_candidates.field,
    engine=_kernel.KERNEL_ENGINE,
    version="perfkit.1",
    reference={"implementation": "xla"},
    batched=tuple(range(9)),
)
_TILED_OPERATION = dataclasses.replace(_OPERATION, name="fused_attention", field_for=_attention_candidates.tiled_field)
_kernel.offer_site(attention, _OPERATION, _prepare)
