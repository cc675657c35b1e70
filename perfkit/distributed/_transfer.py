"""Putting concrete arrays into shards that share no memory with their source, in one process or many."""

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


def put_arrays(values: list[Any], shardings: Sequence[Any]) -> list[jax.Array]:
    """Empties `values` as it goes, which frees them if nobody else holds them. None is the default device."""
    placed: list[jax.Array] = []
    with without_mesh():
        for batch in _batches(values):
            placements = shardings[len(placed) : len(placed) + len(batch)]
            placed += _put(batch, placements)
    return placed


def in_layout(array: jax.Array, layout: Any) -> jax.Array:
    """None leaves it as it is."""
    if layout is None:
        return array
    with without_mesh():
        return jax.block_until_ready(layouts.imposed(array, layout))  # So that one array at a time exists twice.


def _batches(values: list[Any]) -> Iterator[list[Any]]:
    """Placing many arrays at once is three times as fast, and needs twice their memory for a moment."""
    batch, size = [], 0
    values.reverse()
    while values:
        batch.append(values.pop())
        size += arrays.physical(batch[-1]).nbytes
        if size >= _BATCH_BYTES or not values:
            yield batch
            batch, size = [], 0


def _put(values: list[Any], shardings: Sequence[Any]) -> list[jax.Array]:
    placed = [_start(arrays.physical(value), sharding) for value, sharding in zip(values, shardings, strict=True)]
    pending = [n for n, sharding in enumerate(shardings) if getattr(placed[n], "sharding", ...) != sharding]
    for n, array in zip(
        pending, jax.device_put([placed[n] for n in pending], [shardings[n] for n in pending]), strict=True
    ):
        placed[n] = array
    # The CPU backend adopts host memory without copying, and then cannot reuse it for a donation.
    shared = [n for n, value in enumerate(values) if isinstance(value, jax.Array) or is_on_cpu(placed[n].sharding)]
    for n, copy in zip(shared, arrays.copies([placed[n] for n in shared]), strict=True):
        placed[n] = copy
    return list(map(typed_like, values, jax.block_until_ready(placed)))


def _start(value: Any, sharding: Any) -> Any:
    """By way of the host, where `device_put` would compile a program or compare whole arrays between processes."""
    if sharding is None or not is_process_local(value):
        return value
    if not sharding.is_fully_addressable:
        return jax.make_array_from_callback(value.shape, sharding, np.asarray(value).__getitem__, value.dtype)
    is_moved_by_host = isinstance(value, jax.Array) and is_on_cpu(value.sharding) and value.sharding != sharding
    return np.asarray(value) if is_moved_by_host else value


def typed_like(source: Any, bits: jax.Array) -> jax.Array:
    if not isinstance(source, jax.Array):
        return bits
    if arrays.is_key(source):
        return arrays.wrap_keys(bits, source.dtype)
    return arrays.relabel(bits, weak_type=source.weak_type, committed=arrays.is_committed(bits))


def is_process_local(value: Any) -> bool:
    """Whether this process alone holds it, so that other processes may have another value."""
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def is_on_cpu(sharding: Any) -> bool:
    return next(iter(sharding.device_set)).platform == "cpu"


def together(devices: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    channel = open_channel("values", _agreement.ranks_of(devices))
    return channel.together("placing arrays on a mesh") if channel else contextlib.nullcontext()


def check_same_on_all_ranks(placed: Mapping[str, tuple[Any, Any]], devices: Any, advice: str) -> None:
    """Each rank contributes its own shards, which make one array only if all have the same value and sharding."""
    if (channel := open_channel("values", _agreement.ranks_of(devices))) is None:
        return
    with together(devices):
        table = {label: hash_array(value) for label, (value, _) in placed.items() if is_process_local(value)}
        table |= {f"the sharding of {label}": describe_sharding(sharding) for label, (_, sharding) in placed.items()}
        if difference := channel.compare(table, show_values=False):
            raise RankError(f"The ranks place different arrays: {difference}. {advice}")
