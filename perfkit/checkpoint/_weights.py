"""Reading a `state` item into arrays that are as a fresh run's: placed alike, typed alike, and free to donate."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit._compat.orbax import ocp
from perfkit.checkpoint._layout import Contents, Names, Stored
from perfkit.state._abstract import Template
from perfkit.state._graph import Cell, Slot, unflatten
from perfkit.step import _specs

# Orbax takes twice as long over a small array when it places it itself. Large ones it streams to the device.
_SMALL_BYTES = 2**20
_BATCH_BYTES = 2**26
_DEVICE_KINDS = ("jax", "weak", "key")


def restore(item: Any, contents: Contents, template: Template, pairs: Mapping[int, Names]) -> Any:
    shardings = {names: _specs.placement_of(template.leaves[position]) for position, names in pairs.items()}
    kinds = {names: _kind(contents.leaves[names], template.leaves[position]) for position, names in pairs.items()}

    def arguments(name: Any) -> ocp.RestoreArgs:
        names = name.parts
        return _restore_arguments(contents.leaves[names], kinds.get(names, "python"), shardings.get(names))

    handler = ocp.PyTreeCheckpointHandler()
    read = handler.restore(item, args=ocp.args.PyTreeRestore(restore_args=jax.tree.map(arguments, contents.tree)))
    values = {name.parts: value for name, value in zip(*map(jax.tree.leaves, (contents.tree, read)), strict=True)}
    del read  # Each host copy is freed as soon as its array is placed.

    on_devices = [names for names, kind in kinds.items() if kind in _DEVICE_KINDS and names in values]
    for batch in _batches(on_devices, values):
        values.update(zip(batch, _place([values.pop(n) for n in batch], [shardings[n] for n in batch]), strict=True))

    leaves = list(template.leaves)
    for position, like in enumerate(template.leaves):
        if (names := pairs.get(position)) is not None:
            leaves[position] = _finish(values.get(names), contents.leaves[names], kinds[names], like, shardings[names])
        elif isinstance(like, jax.ShapeDtypeStruct):  # An empty array.
            leaves[position] = jax.device_put(np.zeros(like.shape, like.dtype))
    for position in _references(template):
        leaves[position] = jax.new_ref(leaves[position])
    return unflatten(template.graph, leaves, template.objects)[0]


def _references(template: Template) -> set[int]:
    cells = [entry for entry in template.graph.table if isinstance(entry, Cell) and dict(entry.metadata.value)["ref"]]
    positions = {cell.value.position for cell in cells if type(cell.value) is Slot}
    return positions | {position for position, like in enumerate(template.leaves) if isinstance(like, jax.Ref)}


def _kind(stored: Stored, like: Any) -> str:
    """What was saved comes back. Plain Orbax does not say, so then `like` decides."""
    if stored.kind != "unknown":
        return stored.kind
    if isinstance(like, np.ndarray | np.generic):
        return "numpy" if isinstance(like, np.ndarray) else "scalar"
    if not hasattr(like, "dtype"):
        return "python"
    return "key" if arrays.is_key(like) else "weak" if like.weak_type and stored.dtype == str(like.dtype) else "jax"


def _restore_arguments(stored: Stored, kind: str, sharding: Any) -> ocp.RestoreArgs:
    if stored.dtype == "str":
        return ocp.RestoreArgs()
    if kind in ("jax", "weak") and math.prod(stored.shape) * np.dtype(stored.dtype).itemsize > _SMALL_BYTES:
        sharding = sharding or jax.sharding.make_single_device_sharding(_specs.default_device())
        if len(sharding.device_set) > 1 or not _is_on_cpu(sharding):
            return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding, global_shape=stored.shape)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _is_on_cpu(sharding: Any) -> bool:
    return next(iter(sharding.device_set)).platform == "cpu"


def _finish(value: Any, stored: Stored, kind: str, like: Any, sharding: Any) -> Any:
    if kind == "literal":
        return bytes.fromhex(stored.literal) if stored.dtype == "bytes" else stored.literal
    if value is None:  # An empty array.
        value = np.zeros(arrays.physical_shape(like), np.uint32 if kind == "key" else stored.dtype)
        value = _place([value], [sharding])[0] if kind in _DEVICE_KINDS else value
    if kind == "python":
        return value if isinstance(value, str) else value.item()
    if kind in ("numpy", "scalar"):
        return value if kind == "numpy" else value[()]
    value = arrays.relabel(value, weak_type=kind == "weak", committed=sharding is not None)
    return arrays.wrap_keys(value, like.dtype) if kind == "key" else value


def _batches(paths: Sequence[Names], values: Mapping[Names, Any]) -> Iterator[list[Names]]:
    """Placing many arrays at once is three times as fast, and needs twice their memory for a moment."""
    batch, size = [], 0
    for names in paths:
        batch.append(names)
        size += values[names].nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _place(values: list[Any], shardings: list[Any]) -> list[jax.Array]:
    for position, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
        if isinstance(value, np.ndarray) and sharding is not None and not sharding.is_fully_addressable:
            values[position] = jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    placed = jax.device_put(values, shardings)
    # The CPU backend adopts host memory without copying, and then cannot reuse it for a donation.
    may_alias = [False if _is_on_cpu(array.sharding) else None for array in placed]
    return jax.block_until_ready(jax.device_put(placed, [array.sharding for array in placed], may_alias=may_alias))
