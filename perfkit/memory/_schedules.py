"""The orders in which the parts of a batch can be run.

| Schedule | A turn of the loop takes | Rows move | The gradient is reduced over the devices |
|---|---|---|---|
| `Consecutive` | One microbatch, spread over the devices | Yes | In every turn |
| `Interleaved` | A part of every device's rows, as one batch | No | In every turn |
| `Lanes` | A part of every device's rows, each by itself | No | Once |
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from perfkit.distributed import Axes
from perfkit.memory import _regrouping, _splitting
from perfkit.memory._traces import Traces

Arrays = dict[int, Any]  # By position in the call.


class Turn(NamedTuple):
    """What a loop hands to one part of the batch."""

    index: Any
    parts: Arrays


Body = Callable[[Arrays, list[Any], Turn], tuple[Arrays, list[Any], Any]]


class Schedule(Protocol):
    count: int  # Of the caller's microbatches.

    def scan(self, body: Body, state: Arrays, sums: list[Any]) -> tuple[Arrays, list[Any], Any]:
        """Run `body(state, sums, turn)` for every part. It gives the new state, the new sums and values to stack."""

    def entry(self, stack: Any, index: Any) -> Any:
        """Within `scan`, the part's own entry of a stack that has one for every part."""

    def by_microbatch(self, output: int, stack: Any) -> Any:
        """The stack of an output of the loss as the caller expects it, with one entry for each microbatch."""


class Consecutive:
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
    def __init__(self, traces: Traces, batch: Arrays, axes: Axes) -> None:
        super().__init__({n: _splitting.interleaved(array, traces.count, axes) for n, array in batch.items()})
        self._traces = traces
        self._devices = _splitting.devices_along(axes, next(iter(batch.values())))

    def by_microbatch(self, output: int, stack: Any) -> Any:
        return _regrouping.in_batch_order(self._traces, output, stack, self._devices)


class Lanes:
    """Each device has a lane of `count` consecutive parts, and sums of its own. The traces are of one such part."""

    def __init__(self, traces: Traces, batch: Arrays, axes: Axes, count: int) -> None:
        self._traces = traces
        self._axes = axes
        self.count = count
        self._mesh = jax.typeof(next(iter(batch.values()))).sharding.mesh
        indices = jnp.arange(traces.count).reshape(-1, count)
        indices = _splitting.on_mesh(indices, self._mesh, axes)
        self._turns = Turn(indices, {n: _splitting.by_device(array, count, axes) for n, array in batch.items()})

    def scan(self, body: Body, state: Arrays, sums: list[Any]) -> tuple[Arrays, list[Any], Any]:
        def lane(turns: Turn) -> tuple[Arrays, list[Any], Any]:
            return _scan(body, state, [jnp.zeros_like(total) for total in sums], turns)

        on_auto_axes: dict[str, Any] = {"spmd_axis_name": self._axes} if self._mesh.are_all_axes_auto else {}
        state, by_lane, stacks = jax.vmap(lane, out_axes=(None, 0, 0), **on_auto_axes)(self._turns)
        by_lane = [_splitting.on_mesh(array, self._mesh, self._axes) for array in by_lane]
        sums = [total + array.sum(0, dtype=total.dtype) for total, array in zip(sums, by_lane, strict=True)]
        return state, sums, jax.tree.map(_splitting.join_lanes, stacks)

    def entry(self, stack: Any, index: Any) -> Any:
        """Without indexing, which under `vmap` is a gather that Explicit axes refuse."""
        is_own = jax.lax.broadcasted_iota(index.dtype, stack.shape, 0) == index
        return jnp.where(is_own, stack, 0).sum(0)

    def by_microbatch(self, output: int, stack: Any) -> Any:
        return _regrouping.joined(self._traces, output, stack, self.count)


def _scan(body: Body, state: Arrays, sums: list[Any], turns: Turn) -> tuple[Arrays, list[Any], Any]:
    def one(carry: tuple[Arrays, list[Any]], turn: Turn) -> Any:
        state, sums, stacked = body(*carry, turn)
        return (state, sums), stacked

    (state, sums), stacks = jax.lax.scan(one, (state, sums), turns)
    return state, sums, stacks
