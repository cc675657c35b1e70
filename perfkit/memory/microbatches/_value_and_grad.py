"""`perfkit.value_and_grad`: the whole batch's loss and gradient, computed one microbatch at a time.

Averaging the microbatches' gradients is right only for a plain mean over the rows. A masked mean, for one, divides by
a count that differs between microbatches. So perfkit works out how the loss depends on the rows:

1. Trace the loss twice, for one microbatch and for the whole batch (`_traces.py`). Only small parts of the second
   trace ever run. A value whose shape differs between the two holds rows.
2. Give every value a *fact*, which says how the whole batch's value follows from the microbatches' values: side by
   side, as their sum, as their maximum, and so on (`_facts.py`, `_rows.py`). Note where a row's result depends on
   other rows (`_mixing.py`, `_reshapes.py`). Such a loss is refused.
3. Cut the loss at its *reductions*, the values where the rows end (`_decomposition.py`). The whole batch's value of a
   reduction is its *total*, and the *tail* computes the loss from the totals. For `(losses * mask).sum() / mask.sum()`
   the reductions are the two sums, and the tail is the division. Rows may read a total too (`_feeds.py`).
4. Loop over the microbatches (`_accumulation.py`). Forward passes first find the totals that the gradient depends on,
   such as the count. One loop then adds up the gradients. Random keys (`_keys.py`) and custom backward rules
   (`_backward_rules.py`) need care there.

On a mesh, the rows are grouped so that they stay on their devices, if no result can show that (`_schedules.py`). A
loop then runs over *parts* of the batch, which may be smaller than the caller's microbatches.

With `weight=`, the caller states that the loss is a weighted mean of the microbatches' own losses. It is then neither
cut nor refused for mixing rows.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from perfkit._checks import as_tuple
from perfkit._report import log
from perfkit._text import summary
from perfkit.distributed import Axes, in_lanes, may_split_weights
from perfkit.memory.microbatches import _decomposition, _keys, _schedules, _traces
from perfkit.memory.microbatches._accumulation import Accumulation
from perfkit.memory.microbatches._schedules import Arrays, Consecutive, Interleaved, Lanes, Schedule
from perfkit.memory.microbatches._traces import Loss, differentiate
from perfkit.state import (
    KINDS,
    POSITIONAL,
    Call,
    Changes,
    Kind,
    apply_changes,
    argument_of,
    check_mutable,
    parameters_of,
    positional_names,
    unflatten,
)


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    batch_argnums: int | Iterable[int] | None = None,
    wrt: Any = None,
    weight: Callable[..., Any] | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """The loss of a whole batch and its gradient by argument 0, computed on one part of the batch at a time.

    The result is shaped as that of `nnx.value_and_grad` or `eqx.filter_value_and_grad`. NNX state, RNG streams
    included, passes from each microbatch to the next, and a key outside the batch differs for each.

    Args:
        loss_fn: Returns a scalar that is made of sums or means over the rows, or with `has_aux` a pair
            `(loss, aux)`.
        microbatches: Into how many consecutive parts to split the leading axis of the batch.
        batch_argnums: The positions of the batch arguments. By default, the last.
        wrt: For NNX a filter, by default `nnx.Param`. Otherwise a predicate on leaves, or a pytree prefix of
            predicates and bools; by default the inexact arrays.
        weight: Makes the result a weighted mean of the microbatches' own losses instead. It takes a microbatch's batch
            arguments and gives its weight.
        has_aux: The arrays in `aux` come back stacked, with a leading axis of `microbatches`. A metric
            that neither the sum nor the mean of that stack would give, such as a masked mean, has the whole batch's
            value in every entry.

    Returns:
        A function with the arguments of `loss_fn`. It returns `(loss, gradient)`, or with `has_aux`
        `((loss, aux), gradient)`.

    Raises:
        TypeError: If `loss_fn` or `weight` is not a function. A call of the result raises it if the loss is no
            floating-point scalar.
        ValueError: If `microbatches` is not a positive integer. A call of the result raises it if the loss cannot be
            put together from microbatches, as when it compares rows with each other, or if an array that belongs to
            the batch is not split.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> def loss(scale, x):
        ...     return jnp.mean(scale * x, where=x > 0)
        >>> value, gradient = perfkit.value_and_grad(loss, microbatches=2)(jnp.ones(()), jnp.array([1.0, 2, 0, 6]))
        >>> round(float(gradient), 3)
        3.0
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn and weight must be functions, not {loss_fn!r}.")
    if weight is not None and not callable(weight):
        raise TypeError(f"loss_fn and weight must be functions, not {weight!r}.")
    if isinstance(microbatches, bool) or not hasattr(microbatches, "__index__") or microbatches < 1:
        raise ValueError(f"microbatches must be a positive integer, not {microbatches!r}.")
    positions: tuple[int, ...] = (-1,)
    if batch_argnums is not None:
        positions = as_tuple("batch_argnums", batch_argnums, operator.index, "an int")
    count = operator.index(microbatches)
    names = positional_names(loss_fn)

    @functools.wraps(loss_fn, updated=())
    def accumulated(*args: Any, **kwargs: Any) -> Any:
        is_valid = bool(positions) and all(0 < abs(position) < len(args) for position in positions)
        if not is_valid and (count > 1 or batch_argnums is not None):
            raise ValueError(
                f"The batch must be passed by position, after the model, but batch_argnums is {positions} and the "
                f"call has {len(args)} positional arguments."
            )
        if count == 1:
            loss, gradients, aux = differentiate(loss_fn, wrt, has_aux, args, kwargs)
            aux = jax.tree.map(_stack_of_one, aux)
        else:
            batches = list(dict.fromkeys(position % len(args) for position in positions))
            problem = Loss(loss_fn, has_aux, wrt, args, kwargs, names)
            loss, gradients, aux = _accumulate(problem, batches, count, weight)
        if has_aux:
            return (loss, aux), gradients
        return loss, gradients

    return accumulated


def _stack_of_one(leaf: Any) -> Any:
    if KINDS[type(leaf)] is Kind.ARRAY:
        return jnp.asarray(leaf)[None]
    return leaf


class _Accumulated(NamedTuple):
    """The result of the loops, still as flat arrays."""

    changes: Changes  # How to rebuild the loss function's result from `outputs`, and update its NNX objects.
    outputs: list[Any]
    gradients: list[Any]


def _accumulate(loss: Loss, batches: list[int], count: int, weight: Any) -> tuple[Any, Any, Any]:
    """The loss, its gradient and the auxiliary output. `batches` are the positions of the batch arguments."""
    call = loss.call
    labels = {n: call.label(path) for path, n in call.slots() if argument_of(path) in batches}
    arrays = {n: call.arrays[n] for n in labels}
    batch = _schedules.arrays_with_rows(_keys.without_lone_keys(arrays), labels, count)
    axes: Axes = ()
    if weight is None:  # A weighted mean is one of consecutive microbatches, so its rows are never regrouped.
        axes = _schedules.row_mesh_axes(next(iter(batch.values())))
    found = _in_lanes(loss, batch, count, axes)
    if found is None:
        found = _in_turn(loss, batch, count, axes, batches, weight)
    check_mutable(found.changes, call.objects)
    value, aux = apply_changes(found.changes, found.outputs, call.objects)
    return value, jax.tree.unflatten(loss.gradient_structure, found.gradients), aux


def _in_lanes(loss: Loss, batch: Arrays, count: int, axes: Axes) -> _Accumulated | None:
    """Let each device add up the gradients of its own rows. None where that cannot be done, or would cost memory."""
    example = next(iter(batch.values()))
    parts = count * _schedules.devices_along(axes, example)
    weights = [loss.call.arrays[n] for n in loss.differentiated]
    if not axes or len(example) % parts or may_split_weights(weights, axes):
        return None
    try:
        with in_lanes(axes):
            traces = _traces.trace(loss, {n: _schedules.first_part(array, parts) for n, array in batch.items()}, parts)
        traces.is_in_lanes = True
        decomposition = _decomposition.decompose(traces)
        obstacle = _schedules.why_not_smaller(traces, decomposition)
        if obstacle is None:
            first = {n: _schedules.first_part(array, count) for n, array in batch.items()}
            with in_lanes(axes):
                obstacle = _schedules.why_not_like(traces, _traces.retrace(traces, first, count))
        if obstacle is None:
            accumulation = Accumulation(traces, decomposition, Lanes(traces, batch, axes, count))
            return _Accumulated(traces.changes, *accumulation.run(_even_shares(parts), may_be_empty=False))
    except Exception as error:  # noqa: BLE001 - a fault of the loss itself is raised again by the other schedules
        obstacle = f"it cannot run on each device by itself ({summary(error)})"
    log.info("The microbatches' gradient is reduced in every turn, because %s.", obstacle)
    return None


def _in_turn(loss: Loss, batch: Arrays, count: int, axes: Axes, batches: list[int], weight: Any) -> _Accumulated:
    """Run one microbatch after the other, each on all devices."""
    stacks = {n: _schedules.split_consecutive(array, count) for n, array in batch.items()}
    traces = _traces.trace(loss, {n: stack[0] for n, stack in stacks.items()}, count)
    decompose = _decomposition.decompose
    if weight is not None:
        decompose = _decomposition.weighted
    decomposition = decompose(traces)
    schedule: Schedule = Consecutive(stacks)
    if axes:
        devices = _schedules.devices_along(axes, next(iter(batch.values())))
        obstacle = _schedules.why_not_interleaved(traces, decomposition, devices)
        if obstacle:
            log.info("The microbatches' rows move between devices, because %s.", obstacle)
        else:
            schedule = Interleaved(traces, batch, axes)
    shares = _shares(loss.call, batches, stacks, weight, count)
    accumulation = Accumulation(traces, decomposition, schedule)
    return _Accumulated(traces.changes, *accumulation.run(shares, may_be_empty=weight is not None))


def _even_shares(count: int) -> jax.Array:
    return jnp.full(count, 1 / count, jnp.result_type(float))


def _shares(call: Call, batches: list[int], stacks: Arrays, weight: Any, count: int) -> jax.Array:
    """What each microbatch counts for. The shares add up to 1."""
    even = _even_shares(count)
    if weight is None:
        return even

    def weigh(parts: dict[int, Any]) -> jax.Array:
        arrays = [parts.get(n, array) for n, array in enumerate(call.arrays)]
        (args, _), _ = unflatten(call.graph, arrays)
        given = tuple(args[position] for position in batches)
        if len(given) > 1 and _takes_one_argument(weight):
            given = (given,)
        found = jnp.asarray(weight(*given), even.dtype)
        if found.shape:
            raise ValueError(f"weight must return one number for a microbatch, not an array of shape {found.shape}.")
        return found

    weights = jax.lax.map(weigh, stacks)
    total = weights.sum()
    # If nothing counts, the result is whatever the loss makes of that, as it would be for the whole batch.
    return jnp.where(total != 0, weights / jnp.where(total != 0, total, 1), even)


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    parameters = parameters_of(function)
    return parameters is not None and len(parameters) == 1 and parameters[0].kind in POSITIONAL
