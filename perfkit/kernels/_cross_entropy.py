"""`linear_cross_entropy`: its arguments, and the chunk sizes that it chooses from."""

import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from perfkit._compat import safe_compile
from perfkit.distributed import free_devices
from perfkit.kernels import _chunked, _kernel
from perfkit.tuning import Config, Field, Operation, Site

_REDUCTIONS = ("mean", "sum", "none")
# The logits in a default chunk, and its fewest rows. Below those the matmuls starve.
_DEFAULTS = {"cpu": (2**22, 256), "other": (2**27, 1024)}


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk_size: int | None = None,
) -> jax.Array:
    """The softmax cross-entropy of `hidden @ weight.T + bias`, a chunk of rows at a time, summed in float32.

    Args:
        hidden: `[..., width]`.
        weight: `[vocab, width]`, like an embedding table. Pass a `Linear` layer's kernel transposed.
        labels: Integers, `[...]`. One that is outside the vocabulary and not ignored makes the loss NaN.
        bias: `[vocab]`.
        weights: Each position's weight, which broadcasts to `labels`.
        ignore_index: Positions with this label have weight 0.
        label_smoothing: The share of each target that is spread evenly over the vocabulary.
        reduction: `"mean"` divides the weighted sum by the sum of the weights, and is 0 if that is. `"none"` gives each
            position's weighted loss, and costs a fourth matmul in the backward pass.
        chunk_size: The most rows in a chunk, for each device. None takes the tuned size or the default.
    """
    operands, options, config = _prepare(
        hidden,
        weight,
        labels,
        bias=bias,
        weights=weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        chunk_size=chunk_size,
    )
    config = config or _kernel.config_for(_OPERATION, operands, options)
    loss = safe_compile.with_safe_options(_run)(*operands, **options, **config, devices=_devices(operands[0]))
    if reduction != "mean":
        return loss
    count = operands[-1].sum()
    return loss / jnp.where(count == 0, 1, count)


def _prepare(
    hidden: Any,
    weight: Any,
    labels: Any,
    *,
    bias: Any = None,
    weights: Any = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any], Config]:
    hidden, weight, labels = jnp.asarray(hidden), jnp.asarray(weight), jnp.asarray(labels)
    bias = None if bias is None else jnp.asarray(bias)
    _check(hidden, weight, labels, bias)
    _kernel.check_size("chunk_size", chunk_size)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is not valid. Use {' or '.join(map(repr, _REDUCTIONS))}.")
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} must be a Python number from 0 to 1.")
    if not isinstance(ignore_index, numbers.Integral | None):
        raise ValueError(f"ignore_index={ignore_index!r} must be an integer or None.")
    shares = jnp.ones_like(labels, _kernel.widened(jnp.result_type(hidden, weight)))
    if weights is not None:
        weights = jnp.asarray(weights)
        sizes = zip(weights.shape[::-1], labels.shape[::-1], strict=False)
        if weights.ndim > labels.ndim or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"weights {weights.shape} must broadcast to the labels {labels.shape}.")
        shares *= jnp.expand_dims(weights, range(labels.ndim - weights.ndim)).astype(shares.dtype)
    # An index that the labels' type cannot hold would wrap around to a real label.
    if ignore_index is not None and jnp.iinfo(labels.dtype).min <= ignore_index <= jnp.iinfo(labels.dtype).max:
        is_ignored = labels == jnp.asarray(ignore_index, labels.dtype)
        shares, hidden = jnp.where(is_ignored, 0, shares), jnp.where(is_ignored[..., None], 0, hidden)
    options = {"smoothing": float(label_smoothing), "is_summed": reduction != "none"}
    return (hidden, weight, bias, labels, shares), options, {"chunk_size": chunk_size} if chunk_size else {}


def _check(hidden: Any, weight: Any, labels: Any, bias: Any) -> None:
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.shape[0]:
        hint = " Pass a Linear layer's kernel transposed." * (hidden.shape[-1:] == weight.shape[:1])
        raise ValueError(f"weight {weight.shape} must be [vocab, width] for hidden {hidden.shape}.{hint}")
    if not jnp.issubdtype(jnp.result_type(hidden, weight), jnp.floating):
        raise ValueError(f"hidden and weight must be floats, not {hidden.dtype} and {weight.dtype}.")
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels must be integers of shape {hidden.shape[:-1]}, not {labels.dtype}{list(labels.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias {bias.shape} must have one entry for each of the {weight.shape[0]} rows of weight.")


@functools.partial(jax.jit, static_argnames=("smoothing", "is_summed", "chunk_size", "devices"))
def _run(
    *operands: Any, smoothing: float, is_summed: bool, chunk_size: int | None, devices: int | None = None
) -> jax.Array:
    """Without `chunk_size` it is the reference: all logits at once, differentiated by JAX."""
    hidden = operands[0]
    devices = devices or _devices(hidden)
    loss = functools.partial(
        _chunked.loss, smoothing=smoothing, is_summed=is_summed, rows=chunk_size and chunk_size * devices
    )
    return _kernel.on_auto_axes(
        loss, operands, lambda: PartitionSpec() if is_summed else _kernel.spec_of(hidden, hidden.ndim - 1)
    )


def _devices(hidden: Any) -> int:
    """Over how many a chunk is spread."""
    return free_devices(jax.typeof(hidden).sharding.mesh)


def _field(site: Site) -> Field:
    (hidden, weight, *_), _ = site.arguments()
    logits, fewest = _DEFAULTS.get(site.platform, _DEFAULTS["other"])
    default, rows = max(2 ** (logits // weight.shape[0]).bit_length() // 2, fewest), math.prod(hidden.shape[:-1])
    sizes = (default, default // 4, default // 2, 2 * default, 4 * default)
    configs = [{"chunk_size": max(min(size, rows), 1)} for size in sizes]
    return _kernel.field(configs)


_OPERATION = Operation(
    name="linear_cross_entropy",
    fn=_run,
    field_for=_field,
    engine=_kernel.ENGINE,
    version="perfkit.1",
    reference={"chunk_size": None},
    batched=(0, 3, 4),
)
_kernel.offer_site(linear_cross_entropy, _OPERATION, _prepare)
