"""`perfkit.kernels.attention`: its arguments, and the dispatch to an implementation.

A call checks its arguments and brings them into one form (`_prepare`). Unless the caller chose an implementation, the
tuner picks one of those in `_attention_candidates.py`. `_run` then calls JAX's own attention, `_blockwise.py` or
`_vendor_attention.py`.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from perfkit._compat import safe_compile, tracing
from perfkit.kernels import _attention_candidates, _blockwise, _kernel, _vendor_attention
from perfkit.kernels._vendor_attention import MeshSplit, cudnn_attention, pallas_attention, run_per_device
from perfkit.tuning import Config, Operation

_VENDORS = ("cudnn", "pallas")
_IMPLEMENTATIONS = ("blockwise", "xla", *_VENDORS)
_STATIC = ("scale", "is_causal", "window", "return_residual", "implementation", "block_size", "split")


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
    implementation: str | None = None,
    return_residual: bool = False,
    block_size: int | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, by a kernel that suits the device. The arguments are JAX's, but for two.

    Args:
        implementation: `"blockwise"`, JAX's `"xla"` or `"cudnn"`, or `"pallas"` on a TPU. With neither this nor
            `block_size`, the call takes its tuned setting or the default. Only `"xla"` has forward-mode derivatives,
            and the vendors' kernels have no second ones.
        block_size: The most queries and keys in one tile, for `"blockwise"` and `"pallas"`.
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
        implementation=implementation,
        return_residual=return_residual,
        block_size=block_size,
    )
    config = config or _kernel.config_for(_OPERATION, operands, options)
    if config["implementation"] in _VENDORS:
        options["split"] = _vendor_attention.split_for(*operands[:2])
    result = safe_compile.with_safe_options(_run)(*operands, **options, **config)
    shape = jnp.asarray(query).shape
    return (result[0].reshape(shape), result[1].reshape(shape[:-1])) if return_residual else result.reshape(shape)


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
    implementation: str | None = None,
    return_residual: bool = False,
    block_size: int | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any], Config]:
    named = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    query, key, value, bias, mask = (_four_dimensions(name, array) for name, array in named.items())
    _check(query, key, value, bias, mask)
    # Padding in place of lengths, so that a trial's zeros leave every position in use.
    paddings = [
        _padding("query_seq_lengths", query_seq_lengths, query),
        _padding("key_value_seq_lengths", key_value_seq_lengths, key),
    ]
    if np.ndim(scale):
        raise ValueError(f"scale must be one number, not of shape {np.shape(scale)}. Multiply the query instead.")
    if isinstance(scale, jax.Array):
        query, scale = (
            (query.astype(wide := _kernel.widened(query.dtype)) * scale.astype(wide)).astype(query.dtype),
            1.0,
        )
    options = {
        "scale": 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale),
        "is_causal": bool(is_causal),
        "window": _window(local_window_size),
        "return_residual": bool(return_residual),
    }
    return (query, key, value, bias, mask, *paddings), options, _fixed(implementation, block_size)


def _four_dimensions(name: str, array: Any) -> Any:
    if array is None:
        return None
    if (array := jnp.asarray(array)).ndim > 4:
        raise ValueError(f"{name} has the shape {array.shape}, and attention takes at most four dimensions.")
    return jnp.expand_dims(array, range(4 - array.ndim)) if array.ndim < 4 else array


def _check(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> None:
    (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
    if key.shape != value.shape or key.shape[::3] != (batch, width) or not key_heads or heads % key_heads:
        raise ValueError(
            f"query {query.shape}, key {key.shape} and value {value.shape} must be (batch, length, heads, width) with "
            "one batch and width, the key like the value, and the query's heads a multiple of theirs."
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
    if lengths is None:
        return None
    if (lengths := jnp.asarray(lengths)).shape != array.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} must be {array.shape[0]} integers, not {lengths.dtype}{list(lengths.shape)}.")
    return array.shape[1] - lengths.astype(jnp.int32)


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    try:
        back, ahead = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
    except (TypeError, ValueError):
        raise ValueError(f"local_window_size={size!r} must be an integer or a pair of them.") from None
    return back, ahead


def _fixed(implementation: str | None, block_size: int | None) -> Config:
    _kernel.check_size("block_size", block_size)
    if implementation is not None and implementation not in _IMPLEMENTATIONS:
        raise ValueError(f"implementation={implementation!r} is not valid. Use one of {_IMPLEMENTATIONS}, or None.")
    if implementation in ("xla", "cudnn") and block_size is not None:
        raise ValueError(f"implementation={implementation!r} has no block_size.")
    given = {"implementation": implementation or (block_size and "blockwise"), "block_size": block_size}
    return {name: value for name, value in given.items() if value}


@functools.partial(jax.jit, static_argnames=_STATIC)
def _run(
    *operands: Any,
    scale: float,
    is_causal: bool,
    window: tuple[int, int] | None,
    return_residual: bool,
    implementation: str,
    block_size: int | None = None,
    split: MeshSplit | None = None,
) -> Any:
    def run(query: Any, key: Any, value: Any, bias: Any, mask: Any, *paddings: Any) -> Any:
        lengths = [None if p is None else a.shape[1] - p for p, a in zip(paddings, (query, key), strict=True)]
        if implementation == "pallas":
            if return_residual or any(extra is not None for extra in (bias, mask, window, *lengths)):
                raise ValueError("implementation='pallas' takes no bias, mask, lengths or window, and has no residual.")
            size = block_size or _attention_candidates.PALLAS_BLOCK_SIZES[0]
            return pallas_attention(query, key, value, scale=scale, is_causal=is_causal, block_size=size)
        if implementation == "blockwise" and query.size and key.size:
            size = block_size or _attention_candidates.block_sizes(tracing.platform())[0]
            options: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "window": window, "block_size": size}
            results = _blockwise.attend(query, key, value, bias, mask, lengths[0], lengths[1], **options)
            return results if return_residual else results[0]
        stock: Any = functools.partial(jax.nn.dot_product_attention, implementation="xla")
        if implementation == "cudnn":
            stock = cudnn_attention
        return stock(
            *(query, key, value, bias, mask),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            local_window_size=window,
            return_residual=return_residual,
        )

    def specs() -> Any:
        whole = _kernel.spec_of(operands[0], 4)
        return (whole, _kernel.spec_of(operands[0], 3)) if return_residual else whole

    return _kernel.on_auto_axes(functools.partial(run_per_device, run, split), operands, specs)


_OPERATION = Operation(
    name="attention",
    fn=_run,
    field_for=_attention_candidates.field,
    engine=_kernel.ENGINE,
    version="perfkit.1",
    reference={"implementation": "xla"},
    batched=tuple(range(7)),
)
_kernel.offer_site(attention, _OPERATION, _prepare)
