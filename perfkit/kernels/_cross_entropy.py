"""`perfkit.kernels.linear_cross_entropy`: an output layer and its loss, without all logits in memory at once.

The rows are cut into chunks, whose size can be tuned, and a loop computes the logits of one chunk at a time. For a sum
or a mean, the same loop makes the gradient while each chunk's logits are at hand, so they are never recomputed. For
a loss per row, the backward pass recomputes them.
"""

import functools
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from perfkit import _flop_marks
from perfkit._compat import safe_compile
from perfkit.distributed import free_devices
from perfkit.kernels import _kernel, _precision
from perfkit.tuning import Config, Field, Operation, Site

_REDUCTIONS = ("mean", "sum", "none")
# The logits in a default chunk, and its fewest rows. With fewer, the matmuls are inefficient.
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
    softcap: float | None = None,
    z_loss: float = 0.0,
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
        softcap: Turns each logit `x`, with its bias, into `softcap * tanh(x / softcap)`.
        z_loss: Each position's loss gains this times the square of its logits' log-sum-exp.
        reduction: `"mean"` divides the weighted sum by the sum of the weights, and is 0 if that is. `"none"` gives each
            position's weighted loss, and costs a fourth matmul in the backward pass.
        chunk_size: The most rows in a chunk, for each device. None takes the tuned size or the default.

    Returns:
        A scalar, or for `reduction="none"` an array of the shape of `labels`. Its dtype is at least float32.

    Raises:
        ValueError: If the shapes or dtypes do not fit together, or an option is invalid.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> hidden = jnp.ones((3, 8))
        >>> table = jnp.zeros((4, 8))  # Four equally likely tokens, so the loss is log(4).
        >>> labels = jnp.array([0, 3, -100])
        >>> loss = perfkit.kernels.linear_cross_entropy(hidden, table, labels, ignore_index=-100)
        >>> round(float(loss), 3)
        1.386
    """
    operands, options, config = _prepare(
        hidden,
        weight,
        labels,
        bias=bias,
        weights=weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
        reduction=reduction,
        chunk_size=chunk_size,
    )
    operands = (*_precision.narrowed(*operands[:2]), *operands[2:])
    if not config:
        config = _kernel.config_for(_OPERATION, operands, options)
    loss = safe_compile.with_safe_options(_run)(*operands, **options, **config, devices=_devices(operands[0]))
    if reduction != "mean":
        return loss
    shares = operands[-1]
    count = shares.sum()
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
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> _kernel.KernelCall:
    """Check the arguments of `linear_cross_entropy`, and turn them into those of `_run`.

    `weights` and `ignore_index` become one array of *shares*, by which each position's loss is multiplied.
    """
    hidden = jnp.asarray(hidden)
    weight = jnp.asarray(weight)
    labels = jnp.asarray(labels)
    if bias is not None:
        bias = jnp.asarray(bias)
    _check(hidden, weight, labels, bias)
    _kernel.check_size("chunk_size", chunk_size)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is not valid. Use {' or '.join(map(repr, _REDUCTIONS))}.")
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} must be a Python number from 0 to 1.")
    if not isinstance(z_loss, numbers.Real) or not 0 <= float(z_loss) < math.inf:
        raise ValueError(f"z_loss={z_loss!r} must be a finite Python number that is not negative.")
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
        shares = jnp.where(is_ignored, 0, shares)
        hidden = jnp.where(is_ignored[..., None], 0, hidden)
    options = {"smoothing": float(label_smoothing), "is_summed": reduction != "none"}
    # These are passed only if given, since all that is passed is part of a tuning record's key.
    if softcap is not None:
        options["softcap"] = _kernel.checked_softcap(softcap)
    if z_loss:
        options["z_loss"] = float(z_loss)
    config: Config = {}
    if chunk_size is not None:
        config["chunk_size"] = chunk_size
    return _kernel.KernelCall((hidden, weight, bias, labels, shares), options, config)


def _check(hidden: Any, weight: Any, labels: Any, bias: Any) -> None:
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.shape[0]:
        message = f"weight {weight.shape} must be [vocab, width] for hidden {hidden.shape}."
        if hidden.shape[-1:] == weight.shape[:1]:
            message += " Pass a Linear layer's kernel transposed."
        raise ValueError(message)
    if not jnp.issubdtype(jnp.result_type(hidden, weight), jnp.floating):
        raise ValueError(f"hidden and weight must be floats, not {hidden.dtype} and {weight.dtype}.")
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels must be integers of shape {hidden.shape[:-1]}, not {labels.dtype}{list(labels.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias {bias.shape} must have one entry for each of the {weight.shape[0]} rows of weight.")


@functools.partial(jax.jit, static_argnames=("smoothing", "softcap", "z_loss", "is_summed", "chunk_size", "devices"))
def _run(
    *operands: Any,
    smoothing: float,
    is_summed: bool,
    chunk_size: int | None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    devices: int | None = None,
) -> jax.Array:
    """The loss for one chunk size. This is what the tuner times.

    Without `chunk_size` it is the reference: all logits at once, differentiated by JAX.
    """
    hidden = operands[0]
    if devices is None:
        devices = _devices(hidden)
    rows = None
    if chunk_size is not None:
        rows = chunk_size * devices

    def spec() -> PartitionSpec:
        if is_summed:
            return PartitionSpec()
        return _kernel.spec_of(hidden, hidden.ndim - 1)

    form = _LossForm(smoothing, softcap, z_loss)
    loss = functools.partial(_chunked_loss, form=form, is_summed=is_summed, rows=rows)
    return _kernel.on_auto_axes(loss, operands, spec)


def _devices(hidden: Any) -> int:
    """The number of devices that a chunk is spread over."""
    return free_devices(jax.typeof(hidden).sharding.mesh)


def _field(site: Site) -> Field:
    """The chunk sizes that the tuner may choose from for this call, the default first."""
    (hidden, weight, *_), _ = site.arguments()
    logits, fewest = _DEFAULTS.get(site.platform, _DEFAULTS["other"])
    fitting_rows = logits // weight.shape[0]
    power_of_two = 2 ** fitting_rows.bit_length() // 2  # Rounded down.
    default = max(power_of_two, fewest)
    rows = math.prod(hidden.shape[:-1])
    sizes = (default, default // 4, default // 2, 2 * default, 4 * default)
    configs = [{"chunk_size": max(min(size, rows), 1)} for size in sizes]
    return _kernel.field_of_configs(configs)


_OPERATION = Operation(
    name="linear_cross_entropy",
    fn=_run,
    field_for=_field,
    engine=_kernel.KERNEL_ENGINE,
    version="perfkit.1",
    reference={"chunk_size": None},
    batched=(0, 3, 4),
)
_kernel.offer_site(linear_cross_entropy, _OPERATION, _prepare)


class _LossForm(NamedTuple):
    """The static options that say how a row's logits become its loss."""

    smoothing: float
    softcap: float | None
    z_loss: float


class _Softmax(NamedTuple):
    """The losses of some rows, and the parts of their softmax that the gradient needs."""

    losses: jax.Array
    unnormalized: jax.Array  # `exp(logits - max(logits))`.
    totals: jax.Array  # Their sum in each row.
    peaks: jax.Array  # The highest logit of each row.
    logits: jax.Array  # After any cap.


def _chunked_loss(
    hidden: Any,
    weight: Any,
    bias: Any,
    labels: Any,
    shares: Any,
    *,
    form: _LossForm,
    is_summed: bool,
    rows: int | None,
) -> jax.Array:
    """Each row's loss times its share, or the sum of those. `rows` is the most in a chunk, or None for no chunks."""
    shape = labels.shape
    count = labels.size
    dtype = jnp.result_type(hidden, weight)
    wide = labels.astype(jnp.int64 if labels.dtype.itemsize > 4 else jnp.int32)
    is_known = (wide >= 0) & (wide < weight.shape[0])
    labels = jnp.where(is_known, wide, 0)
    # An unknown label that counts gets the share log(-1), which is NaN. A literal NaN would trip `debug_nans` always.
    shares = shares + jnp.log(jnp.where(is_known | (shares == 0), 1.0, -1.0))
    hidden = hidden.astype(dtype).reshape(count, weight.shape[1])
    weight = weight.astype(dtype)
    if bias is not None:
        bias = bias.astype(shares.dtype)
    if rows is None or not count:
        losses = _weighted(_softmax(hidden, weight, bias, labels.ravel(), form).losses, shares.ravel())
        if is_summed:
            return losses.sum()
        return losses.reshape(shape)

    chunks = _chunk_count(count, rows)
    hidden, labels, shares = (_split_round_robin(array, chunks) for array in (hidden, labels.ravel(), shares.ravel()))
    hidden, weight, bias, shares = _kernel.varying_alike([hidden, weight, bias, shares], [labels])
    if is_summed:
        unit = jnp.ones((), shares.dtype)
        if dtype == jnp.float16:  # The shares enter a matmul, where float16 has little range.
            unit = lax.stop_gradient(jnp.abs(shares).max())
        unit = jnp.where(unit == 0, 1, unit)
        return unit * _summed(form, hidden, weight, bias, shares / unit, labels)

    table = weight.astype(shares.dtype)  # So that its gradient is summed over the chunks in float32.

    def chunk_losses(chunk: Any) -> jax.Array:
        own_rows, own_labels = chunk
        return _softmax(own_rows, table.astype(dtype), bias, own_labels, form).losses

    losses = lax.map(jax.checkpoint(chunk_losses, prevent_cse=False), (hidden, labels))
    in_row_order = _weighted(losses, shares).swapaxes(0, 1).ravel()
    return in_row_order[:count].reshape(shape)


def _chunk_count(count: int, most: int) -> int:
    """How many chunks to cut `count` rows into: a number that needs no padding, if there is one near the fewest."""
    fewest = math.ceil(count / most)
    for chunks in range(fewest, fewest + fewest // 2 + 1):
        if count % chunks == 0:
            return chunks
    return fewest


def _split_round_robin(array: jax.Array, chunks: int) -> jax.Array:
    """Deal the rows out to `chunks` in turn. Consecutive ones would put a whole chunk on one device."""
    padded = jnp.pad(array, [(0, -len(array) % chunks)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(len(padded) // chunks, chunks, *array.shape[1:]).swapaxes(0, 1)


def _weighted(losses: jax.Array, shares: jax.Array) -> jax.Array:
    """`losses * shares`, but 0 for an infinite loss without a share, as when a bias rules a row's label out."""
    return jnp.where((shares == 0) & ~jnp.isfinite(losses), 0, losses) * shares


def _dot(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(pattern, left, right, preferred_element_type=_kernel.widened(left.dtype))


def _softmax(hidden: Any, weight: Any, bias: Any, labels: Any, form: _LossForm) -> _Softmax:
    logits = _dot("rd,vd->rv", hidden, weight)
    if bias is not None:
        logits = logits + bias[None]
    if form.softcap is not None:
        logits = _kernel.capped(logits, form.softcap)
    peaks = lax.stop_gradient(logits.max(-1, keepdims=True))
    unnormalized = jnp.exp(logits - peaks)
    totals = unnormalized.sum(-1, keepdims=True)
    targets = jnp.take_along_axis(logits, labels[:, None], -1, mode="promise_in_bounds") - peaks
    if form.smoothing:
        targets = (1 - form.smoothing) * targets + form.smoothing * (logits.mean(-1, keepdims=True) - peaks)
    losses = jnp.log(totals) - targets
    if form.z_loss:
        losses = losses + form.z_loss * jnp.square(jnp.log(totals) + peaks)
    return _Softmax(losses[:, 0], unnormalized, totals, peaks, logits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(form: _LossForm, hidden: Any, weight: Any, bias: Any, shares: Any, labels: Any) -> jax.Array:
    """The sum of the rows' losses times their shares, for operands that are cut into chunks."""

    def chunk_losses(chunk: Any) -> jax.Array:
        rows, own_labels = chunk
        return _softmax(rows, weight, bias, own_labels, form).losses

    losses = lax.map(chunk_losses, (hidden, labels))
    return _weighted(losses, shares).sum()


def _summed_with_tangent(form: _LossForm, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The JVP of `_summed`. One loop makes the losses and each needed gradient, `to_x` for the operand `x`."""
    hidden, weight, bias, shares, labels = primals
    is_wanted = [tangent is not None and not isinstance(tangent, SymbolicZero) for tangent in tangents[:4]]
    wants_hidden, wants_weight, wants_bias, _ = is_wanted

    def visit(sums: Any, chunk: Any) -> tuple[Any, Any]:
        to_weight, to_bias = sums
        rows, own_labels, own_shares = chunk
        softmax = _softmax(rows, weight, bias, own_labels, form)
        to_logits = _unnormalized_gradient(softmax, own_labels, form)
        scales = own_shares[:, None]
        if weight.dtype == to_logits.dtype:  # Dividing the small arrays instead spares a pass over the logits.
            scales /= softmax.totals
        else:
            to_logits /= softmax.totals
        narrow = to_logits.astype(weight.dtype)
        # Without the barrier XLA folds the transpose into the matmul, which is then too odd for its fast CPU kernels.
        columns = lax.optimization_barrier((rows.astype(scales.dtype) * scales).astype(rows.dtype).T)
        if wants_weight:
            with _flop_marks.gradient():
                to_weight = to_weight + _dot("dr,rv->dv", columns, narrow)
        if wants_bias:
            to_bias = to_bias + (to_logits * scales).sum(0)
        to_rows = None
        if wants_hidden:
            with _flop_marks.gradient():
                to_rows = _dot("rv,vd->rd", narrow, weight) * scales
        return (to_weight, to_bias), (softmax.losses, to_rows)

    to_weight = None
    if wants_weight:
        to_weight = jnp.zeros_like(weight.T, shares.dtype)
    to_bias = None
    if wants_bias:
        to_bias = jnp.zeros_like(bias, shares.dtype)
    (to_weight, to_bias), (losses, to_hidden) = lax.scan(visit, (to_weight, to_bias), (hidden, labels, shares))
    if to_weight is not None:
        to_weight = to_weight.T
    to_shares = jnp.where(jnp.isfinite(losses), losses, 0)

    total = _weighted(losses, shares).sum()
    gradients = (to_hidden, to_weight, to_bias, to_shares)
    terms = [(gradients[n] * tangents[n].astype(total.dtype)).sum() for n in range(4) if is_wanted[n]]
    if not terms:
        return total, jnp.zeros_like(total)
    return total, sum(terms[1:], terms[0])


def _unnormalized_gradient(softmax: _Softmax, labels: jax.Array, form: _LossForm) -> jax.Array:
    """The gradient of each row's loss by its logits, times the row's total."""
    rows, vocab = softmax.unnormalized.shape
    gradient = softmax.unnormalized
    if form.z_loss:
        gradient = gradient * (1 + 2 * form.z_loss * (jnp.log(softmax.totals) + softmax.peaks))
    if form.smoothing:
        gradient = gradient - form.smoothing / vocab * softmax.totals
    # The target is taken off before any rounding, or a confident row's small gradient would be lost.
    targets = (form.smoothing - 1) * softmax.totals[:, 0]
    gradient = gradient.at[jnp.arange(rows), labels].add(
        targets, unique_indices=True, indices_are_sorted=True, mode="promise_in_bounds"
    )
    if form.softcap is None:
        return gradient
    return gradient * _kernel.slope_of_cap(softmax.logits, form.softcap)


_summed.defjvp(_summed_with_tangent, symbolic_zeros=True)
