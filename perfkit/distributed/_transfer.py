"""Putting concrete arrays into shards, in one process or many.

The results share no memory with their sources, so a step may take them as donations. Arrays move in batches, which
bounds the extra memory. Across processes each rank fills its own shards, after a check that all hold the same values.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, layouts
from perfkit.distributed import _agreement
from perfkit.distributed._agreement import open_channel
from perfkit.distributed._meshes import without_mesh
from perfkit.distributed._shardings import describe_sharding
from perfkit.errors import RankError
from perfkit.fingerprint import hash_array

_BATCH_BYTES = 2**26
_WORTH_A_CHECK_BYTES = 2**24  # Asking where an array lies waits for its transfer.


def put_arrays(values: list[Any], shardings: Sequence[Any]) -> list[jax.Array]:
    """Copy each of `values` into its sharding. A sharding of None means the default device.

    This empties `values` as it goes, which frees them if nobody else holds them.
    """
    placed: list[jax.Array] = []
    with without_mesh():
        for batch in _batches(values):
            placements = shardings[len(placed) : len(placed) + len(batch)]
            placed += _put(batch, placements)
    return placed


def in_layout(array: jax.Array, layout: Any) -> jax.Array:
    """`array` in `layout`. None leaves it as it is."""
    if layout is None:
        return array
    with without_mesh():
        return jax.block_until_ready(layouts.imposed(array, layout))  # So that one array at a time exists twice.


def _batches(values: list[Any]) -> Iterator[list[Any]]:
    """Take `values` out in batches. Placing many at once is three times as fast, and briefly doubles their memory."""
    batch = []
    size = 0
    values.reverse()
    while values:
        batch.append(values.pop())
        size += arrays.physical(batch[-1]).nbytes
        if size >= _BATCH_BYTES or not values:
            yield batch
            batch = []
            size = 0


def _put(values: list[Any], shardings: Sequence[Any]) -> list[jax.Array]:
    placed = [_via_host(arrays.physical(value), sharding) for value, sharding in zip(values, shardings, strict=True)]
    # A host array has no sharding. The default is not None, which stands for the default device.
    pending = [n for n, sharding in enumerate(shardings) if getattr(placed[n], "sharding", ...) != sharding]
    moved = jax.device_put([placed[n] for n in pending], [shardings[n] for n in pending])
    for n, array in zip(pending, moved, strict=True):
        placed[n] = array
    del moved  # So that each of them is freed when its copy replaces it.
    shared = [n for n, value in enumerate(values) if _may_share_memory(value, placed[n])]
    for n, copy in zip(shared, arrays.copies([placed[n] for n in shared]), strict=True):
        placed[n] = copy
    return list(map(typed_like, values, jax.block_until_ready(placed)))


def _may_share_memory(value: Any, placed: jax.Array) -> bool:
    """The CPU backend adopts host memory that is aligned, and then cannot reuse it for a donation."""
    if isinstance(value, jax.Array):
        return True
    if not is_on_cpu(placed.sharding):
        return False
    if not isinstance(value, np.ndarray) or value.nbytes < _WORTH_A_CHECK_BYTES or placed.sharding.num_devices > 1:
        return True
    return placed.unsafe_buffer_pointer() == value.ctypes.data or not value.flags.c_contiguous


def _via_host(value: Any, sharding: Any) -> Any:
    """Go by way of the host where `device_put` would compile a program or compare whole arrays between processes."""
    if sharding is None or not is_process_local(value):
        return value
    if not sharding.is_fully_addressable:
        return jax.make_array_from_callback(value.shape, sharding, np.asarray(value).__getitem__, value.dtype)
    if isinstance(value, jax.Array) and is_on_cpu(value.sharding) and value.sharding != sharding:
        return np.asarray(value)
    return value


def typed_like(source: Any, bits: jax.Array) -> jax.Array:
    """`bits`, with the key type or the weak type of the array that they were copied from."""
    if not isinstance(source, jax.Array):
        return bits
    if arrays.is_key(source):
        return arrays.wrap_keys(bits, source.dtype)
    return arrays.relabel(bits, weak_type=source.weak_type, committed=arrays.is_committed(bits))


def is_process_local(value: Any) -> bool:
    """Whether this process alone holds `value`, so that other processes may have another."""
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def is_on_cpu(sharding: Any) -> bool:
    """Whether the devices of `sharding` are CPUs."""
    return next(iter(sharding.device_set)).platform == "cpu"


def together(devices: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """A block for placing arrays on `devices`. If it fails on one of their ranks, it fails on all."""
    channel = open_channel("values", _agreement.ranks_of(devices))
    if channel is None:
        return contextlib.nullcontext()
    return channel.together("placing arrays on a mesh")


def check_same_on_all_ranks(placed: Mapping[str, tuple[Any, Any]], devices: Any, advice: str) -> None:
    """Raise `RankError` unless all ranks have the same value and sharding under each label of `placed`.

    Each rank contributes its own shards, which make one array only in that case.
    """
    channel = open_channel("values", _agreement.ranks_of(devices))
    if channel is None:
        return
    with together(devices):
        table = {label: hash_array(value) for label, (value, _) in placed.items() if is_process_local(value)}
        table |= {f"the sharding of {label}": describe_sharding(sharding) for label, (_, sharding) in placed.items()}
        difference = channel.compare(table, show_values=False)
        if difference:
            raise RankError(f"The ranks place different arrays: {difference}. {advice}")
