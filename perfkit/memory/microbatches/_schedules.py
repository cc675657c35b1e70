"""How a batch is cut into parts, and in which order a loop runs them.

| Schedule | A turn of the loop takes | Rows move | The gradient is reduced over the devices |
|---|---|---|---|
| `Consecutive` | One microbatch, spread over the devices | Yes | In every turn |
| `Interleaved` | A part of every device's rows, as one batch | No | In every turn |
| `Lanes` | A part of every device's rows, each by itself | No | Once |

The caller is promised consecutive microbatches. The two faster schedules group the rows otherwise, so they are used
only where it is shown that no result changes. `why_not_smaller`, `why_not_like` and `why_not_interleaved` decide that,
with `_independence.py` and `_sizes.py`, and the auxiliary outputs are put back in the caller's order. The last part of
this file reshapes and shards the batch for each schedule.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import jaxprs
from perfkit.distributed import Axes, constrain, mesh_of, traced_row_axes
from perfkit.memory import _operations
from perfkit.memory.microbatches import _facts, _independence, _mixing, _sizes
from perfkit.memory.microbatches._decomposition import Decomposition
from perfkit.memory.microbatches._facts import BatchForm, Fact, shape_of
from perfkit.memory.microbatches._independence import has_statistics, nested
from perfkit.memory.microbatches._rows import Analysis
from perfkit.memory.microbatches._traces import Traces

Arrays = dict[int, Any]  # By position in the call.


class Turn(NamedTuple):
    """What a loop hands to one part of the batch."""

    index: Any  # The part's number.
    parts: Arrays


Body = Callable[[Arrays, list[Any], Turn], tuple[Arrays, list[Any], Any]]


class Schedule(Protocol):
    """A way to loop over the parts of a batch."""

    count: int  # Of the caller's microbatches.

    def scan(self, body: Body, state: Arrays, sums: list[Any]) -> tuple[Arrays, list[Any], Any]:
        """Run `body(state, sums, turn)` for every part. It gives the new state, the new sums and values to stack."""

    def entry(self, stack: Any, index: Any) -> Any:
        """Within `scan`, the part's own entry of a stack that has one for every part."""

    def by_microbatch(self, output: int, stack: Any) -> Any:
        """The stack of an output of the loss as the caller expects it, with one entry for each microbatch."""


class Consecutive:
    """Each turn takes one of the caller's microbatches."""

    def __init__(self, stacks: Arrays) -> None:
        self._stacks = stacks
        self.count = len(next(iter(stacks.values())))

    def scan(self, body: Body, state: Arrays, sums: list[Any]) -> tuple[Arrays, list[Any], Any]:
        return _scan(body, state, sums, Turn(jnp.arange(self.count), self._stacks))

    def entry(self, stack: Any, index: Any) -> Any:
        return stack[index]

    def by_microbatch(self, output: int, stack: Any) -> Any:
        return stack


class Interleaved(Consecutive):
    """Each turn takes a microbatch that is made of one part of every device's rows."""

    def __init__(self, traces: Traces, batch: Arrays, axes: Axes) -> None:
        super().__init__({n: _split_interleaved(array, traces.count, axes) for n, array in batch.items()})
        self._traces = traces
        self._devices = devices_along(axes, next(iter(batch.values())))

    def by_microbatch(self, output: int, stack: Any) -> Any:
        return _in_batch_order(self._traces, output, stack, self._devices)


class Lanes:
    """Each device has a lane of `count` consecutive parts, and sums of its own. The traces are of one such part."""

    def __init__(self, traces: Traces, batch: Arrays, axes: Axes, count: int) -> None:
        self._traces = traces
        self._axes = axes
        self.count = count
        self._mesh = jax.typeof(next(iter(batch.values()))).sharding.mesh
        indices = jnp.arange(traces.count).reshape(-1, count)
        indices = _shard_first_on(indices, self._mesh, axes)
        self._turns = Turn(indices, {n: _split_by_device(array, count, axes) for n, array in batch.items()})

    def scan(self, body: Body, state: Arrays, sums: list[Any]) -> tuple[Arrays, list[Any], Any]:
        def lane(turns: Turn) -> tuple[Arrays, list[Any], Any]:
            return _scan(body, state, [jnp.zeros_like(total) for total in sums], turns)

        spmd_axes = None
        if self._mesh.are_all_axes_auto:  # On Explicit axes, the types already say where the lanes are.
            spmd_axes = self._axes
        state, by_lane, stacks = jax.vmap(lane, out_axes=(None, 0, 0), spmd_axis_name=spmd_axes)(self._turns)
        by_lane = [_shard_first_on(array, self._mesh, self._axes) for array in by_lane]
        sums = [total + array.sum(0, dtype=total.dtype) for total, array in zip(sums, by_lane, strict=True)]
        return state, sums, jax.tree.map(_join_lanes, stacks)

    def entry(self, stack: Any, index: Any) -> Any:
        """`stack[index]` without indexing, which under `vmap` is a gather that Explicit axes refuse."""
        is_own = jax.lax.broadcasted_iota(index.dtype, stack.shape, 0) == index
        return jnp.where(is_own, stack, 0).sum(0)

    def by_microbatch(self, output: int, stack: Any) -> Any:
        return _join_parts(self._traces, output, stack, self.count)


def _scan(body: Body, state: Arrays, sums: list[Any], turns: Turn) -> tuple[Arrays, list[Any], Any]:
    def one(carry: tuple[Arrays, list[Any]], turn: Turn) -> Any:
        state, sums, stacked = body(*carry, turn)
        return (state, sums), stacked

    (state, sums), stacks = jax.lax.scan(one, (state, sums), turns)
    return state, sums, stacks


def why_not_smaller(traces: Traces, decomposition: Decomposition) -> str | None:
    """Why the small parts that were traced cannot stand in for the caller's microbatches, or None."""
    obstacle = _why_groups_matter(traces, decomposition)
    if obstacle:
        return obstacle
    if traces.whole_changes != traces.changes:
        return "the loss gives a Python value that depends on the number of rows"
    if any(eqn.primitive.name == "conv_general_dilated" for eqn, _ in jaxprs.equations(traces.jaxpr)):
        return "XLA would compute all devices' gradients of a convolution on each"
    for output in _stacked(traces, decomposition):
        fact = _fact_of_output(traces, output)
        is_plain = fact.form is not BatchForm.SUM or _is_sum(fact) or _facts.is_close(fact.ratio, 1 / traces.count)
        is_combined = fact.form in (BatchForm.SUM, BatchForm.MAX, BatchForm.MIN) and is_plain
        is_constant = fact.form is BatchForm.FIXED and _facts.is_close(fact.ratio, 1)
        if not (is_combined or is_constant or _row_axis(traces, output) is not None):
            return "an auxiliary output cannot be put together from smaller parts"
    return None


def why_not_like(parts: Traces, microbatch: Traces) -> str | None:
    """Why running the small parts is not shown to be the same as running the caller's microbatches, or None."""
    assert microbatch.analysis is not None
    if microbatch.changes != parts.changes:
        return "the loss gives a Python value that depends on the number of rows"
    weights = [n for n, position in enumerate(parts.inputs) if position in parts.loss.differentiated]
    small = _operations.listing_of(parts.jaxpr, opens_remat=True)
    for jaxpr, factor in (microbatch.jaxpr, parts.count // microbatch.count), (parts.whole_jaxpr, parts.count):
        difference = _sizes.first_difference(_operations.listing_of(jaxpr, opens_remat=True), small, factor, weights)
        if difference:
            return f"the loss runs other code for another number of rows ({difference})"
    return _independence.why_not_shown(microbatch.analysis)


def why_not_interleaved(traces: Traces, decomposition: Decomposition, devices: int) -> str | None:
    """Why a microbatch cannot be made of one part of every device's rows, or None."""
    obstacle = _why_groups_matter(traces, decomposition)
    if obstacle:
        return obstacle
    assert traces.analysis is not None
    if traces.analysis.rows % (traces.count * devices):
        return "a microbatch has no equal share for each device"
    if decomposition.reads_positions:
        return "the loss reads the rows' positions"
    for analysis, value in _values(traces.analysis):
        fact = analysis[value]
        sizes = [shape_of(value)[axis] for axis in analysis.pairing.row_axes(value) or ()]
        if (
            fact.form is BatchForm.FIRST
            or fact.piece is not None
            or any(size % (traces.count * devices) for size in sizes)
        ):
            return "the loss takes rows by their position, or in groups"
    for output in _stacked(traces, decomposition):
        if _fact_of_output(traces, output).form is not BatchForm.FIXED and _row_axis(traces, output) is None:
            return "an auxiliary output is each microbatch's own"
    return _independence.why_not_shown(traces.analysis)


def _join_parts(traces: Traces, output: int, stack: Any, count: int) -> Any:
    """An output's stack for `count` microbatches, from its stack for their consecutive parts."""
    fact = _fact_of_output(traces, output)
    if fact.form is BatchForm.FIXED:
        return stack[:count]
    groups = stack.reshape(count, -1, *stack.shape[1:])
    if fact.form is BatchForm.MAX:
        return groups.max(1)
    if fact.form is BatchForm.MIN:
        return groups.min(1)
    if fact.form is BatchForm.SUM and _is_sum(fact):
        return groups.sum(1, dtype=stack.dtype)
    if fact.form is BatchForm.SUM:
        return groups.mean(1).astype(stack.dtype)
    axis = _row_axis(traces, output)
    assert axis is not None
    shape = [count, *stack.shape[1:]]
    shape[axis + 1] *= len(stack) // count
    return jnp.moveaxis(groups, 1, axis + 1).reshape(shape)


def _in_batch_order(traces: Traces, output: int, stack: Any, devices: int) -> Any:
    """An output's stack for consecutive microbatches, from its stack for interleaved ones."""
    axis = _row_axis(traces, output)
    if axis is None:
        return stack
    rows = _unsharded(jnp.moveaxis(stack, axis + 1, 1), 2)
    ordered = rows.reshape(len(rows), devices, -1, *rows.shape[2:]).swapaxes(0, 1).reshape(rows.shape)
    return jnp.moveaxis(ordered, 1, axis + 1)


def _why_groups_matter(traces: Traces, decomposition: Decomposition) -> str | None:
    """Why a result depends on which rows share a microbatch, or None."""
    analysis = traces.analysis
    if analysis is None or decomposition.is_weighted:
        return "weight= makes the loss that of consecutive microbatches"
    if traces.jaxpr.effects:
        return "the loss has side effects"
    if any(_fact_of_output(traces, output).has_data for output in traces.carried.values()):
        return "the loss updates state from the rows"
    if decomposition.has_statistics or any(has_statistics(body) for body in nested(analysis)):
        return "the model takes statistics over a microbatch"
    if any(inner[value].mixing or inner[value].is_shuffled for inner, value in _values(analysis)):
        return "the loss routes or combines rows"
    analyses = [analysis, *nested(analysis)]
    if any(_iterates_on_rows(inner) for inner in analyses):
        return "a while_loop may run for as long as any row of a microbatch needs"
    if any(_picks_some_rows(inner) for inner in analyses):
        return "the loss reads or writes some of the rows by their position"
    return None


def _values(analysis: Analysis) -> Iterator[tuple[Analysis, Any]]:
    """Every value of the whole batch's trace, at any depth, with the analysis that has its fact."""
    for inner in (analysis, *nested(analysis)):
        for operation in inner.pairing.whole.operations:
            yield from ((inner, value) for value in operation.outputs)


def _iterates_on_rows(analysis: Analysis) -> bool:
    loops = [operation for operation in analysis.pairing.whole.operations if operation.name == "while"]
    return any(analysis[value].has_data for loop in loops for value in loop.inputs)


def _picks_some_rows(analysis: Analysis) -> bool:
    """Whether a gather or a scatter chooses among the rows with indices that the parts have no equal shares of."""
    pairing = analysis.pairing
    for operation in pairing.whole.operations:
        if operation.name.startswith(("gather", "scatter")) and _mixing.indexes_rows(pairing, operation):
            indices = operation.inputs[1]
            sizes = [shape_of(indices)[axis] for axis in pairing.row_axes(indices) or ()]
            if not sizes or any(size % pairing.count for size in sizes):
                return True
    return False


def _stacked(traces: Traces, decomposition: Decomposition) -> list[int]:
    """The outputs that the loop collects from every part."""
    return [output for output in traces.stacked_outputs() if output not in decomposition.metrics]


def _fact_of_output(traces: Traces, output: int) -> Fact:
    assert traces.analysis is not None
    return traces.analysis[traces.analysis.pairing.whole.outputs[output]]


def _is_sum(fact: Fact) -> bool:
    """Whether a value of the form `SUM` is a plain sum, rather than a mean."""
    return _facts.is_close(fact.ratio, 1)


def _row_axis(traces: Traces, output: int) -> int | None:
    """The axis of an output that runs once through the batch's rows, if it has just that one."""
    assert traces.analysis is not None
    analysis = traces.analysis
    value = analysis.pairing.whole.outputs[output]
    fact = analysis[value]
    axes = analysis.pairing.row_axes(value) or ()
    if fact.form is not BatchForm.ROWS or len(axes) != 1 or fact.layout.spread or not _facts.is_close(fact.ratio, 1):
        return None
    is_made_of_positions = not fact.has_data and (fact.has_position or fact.order is not None)
    if is_made_of_positions or fact.piece is not None or fact.order:
        return None
    if len(shape_of(value)) != len(shape_of(analysis.pairing.values[value])):
        return None
    if fact.layout.blocks == 1 or shape_of(value)[axes[0]] == analysis.rows:
        return axes[0]
    return None


def arrays_with_rows(arrays: Mapping[int, Any], labels: Mapping[int, str], count: int) -> dict[int, jax.Array]:
    """All but the scalars. Raises a ValueError unless they have the same rows, which `count` divides."""
    rows = {n: np.shape(array)[0] for n, array in arrays.items() if np.ndim(array)}
    if not rows:
        raise ValueError("The batch holds no array with a leading axis to split. Name it with batch_argnums.")
    first = next(iter(rows))
    for n, size in rows.items():
        if size != rows[first]:
            raise ValueError(
                f"{labels[first]} has {rows[first]} rows, but {labels[n]} has {size}. Pass what is not to be split as "
                "an argument of its own, outside batch_argnums."
            )
        if size % count or not size:
            raise ValueError(f"{labels[n]} has {size} rows, which do not divide into {count} microbatches.")
    return {n: jnp.asarray(arrays[n]) for n in rows}


def row_mesh_axes(array: jax.Array) -> Axes:
    """The axes of the mesh that split the rows, as far as that is known while tracing."""
    mesh = jax.typeof(array).sharding.mesh
    is_traced_on_auto_axes = mesh.are_all_axes_auto and isinstance(array, jax.core.Tracer)
    if mesh.empty or not (_has_typed_split(array) or is_traced_on_auto_axes):
        return ()
    axes = traced_row_axes(array)
    if devices_along(axes, array) > 1:
        return axes
    return ()


def devices_along(axes: Axes, array: jax.Array) -> int:
    """The number of devices along these axes of the array's mesh."""
    return math.prod(jax.typeof(array).sharding.mesh.shape[axis] for axis in axes)


def split_consecutive(array: jax.Array, count: int) -> jax.Array:
    """Reshape to `count` consecutive microbatches. Rows move, so that each is spread over the devices."""
    size = len(array) // count
    axes = row_mesh_axes(array)
    while size % devices_along(axes, array):
        axes = axes[:-1]
    stack = _unsharded(array, 1).reshape(count, size, *array.shape[1:])
    if not row_mesh_axes(array):
        return stack
    return _shard_leading(stack, (None, axes or None))


def _split_by_device(array: jax.Array, count: int, axes: Axes) -> jax.Array:
    """Reshape to the leading axes `(devices, count, rows)`. Every row stays where it is."""
    devices = devices_along(axes, array)
    sizes = (devices, count, len(array) // (devices * count))
    return _reshape(_shard_leading(array, (axes,)), sizes, (axes, None, None))


def _split_interleaved(array: jax.Array, count: int, axes: Axes) -> jax.Array:
    """Reshape to `count` microbatches, each of one part of every device's rows."""
    parts = _split_by_device(array, count, axes).swapaxes(0, 1)
    return _reshape(parts, (count, len(array) // count), (None, axes), replaced=3)


def first_part(array: jax.Array, count: int) -> jax.Array:
    """The first of `count` parts, to trace with. Its rows are not split over devices."""
    return _unsharded(array, 1)[: len(array) // count]


def _join_lanes(stack: jax.Array) -> jax.Array:
    """Merge the leading axes `(devices, count)`."""
    return _unsharded(stack, 2).reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])


def _unsharded(array: jax.Array, dimensions: int) -> jax.Array:
    """On Explicit axes, gather the leading dimensions, which JAX would otherwise refuse to slice or regroup."""
    if not _has_typed_split(array):
        return array
    return _shard_leading(array, (None,) * dimensions)


def _shard_first_on(array: jax.Array, mesh: Any, axes: Axes) -> jax.Array:
    """Split the first dimension of an array whose type may name no mesh yet."""
    return constrain(array, _sharding(array, (axes,), 1, mesh))


def _shard_leading(array: jax.Array, leading: tuple[Any, ...]) -> jax.Array:
    """Split the leading dimensions as given. The others keep their split."""
    return constrain(array, _sharding(array, leading, len(leading)))


def _has_typed_split(array: jax.Array) -> bool:
    return any(jax.typeof(array).sharding.spec.partitions)


def _reshape(array: jax.Array, sizes: tuple[int, ...], leading: tuple[Any, ...], replaced: int = 1) -> jax.Array:
    """Replace the first dimensions by `sizes`, which are split as `leading` says."""
    shape = (*sizes, *array.shape[replaced:])
    sharding = _sharding(array, leading, replaced)
    if sharding.mesh.are_all_axes_auto:
        return constrain(array.reshape(shape), sharding)
    return jax.lax.reshape(array, shape, out_sharding=sharding)


def _sharding(array: jax.Array, leading: tuple[Any, ...], replaced: int, mesh: Any = None) -> NamedSharding:
    """The sharding of `array`, with `leading` in place of that of its first `replaced` dimensions."""
    sharding = jax.typeof(array).sharding
    if mesh is None:
        mesh = mesh_of(array)
    rest = sharding.spec.partitions[replaced:]
    if mesh.are_all_axes_auto:
        rest = (PartitionSpec.UNCONSTRAINED,) * (array.ndim - replaced)
    return NamedSharding(mesh, PartitionSpec(*leading, *rest))
