"""Reading a `state` item into arrays that are as a fresh run's: placed alike, typed alike, and free to donate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, layouts
from perfkit._compat.orbax import ocp
from perfkit.checkpoint import _narrow_types
from perfkit.checkpoint._layout import Contents, Names, Stored
from perfkit.distributed import default_device, in_layout, is_on_cpu, own_layouts, place_state, put_arrays
from perfkit.state import Template

# Orbax takes twice as long over a small array when it places it itself. Large ones it streams to the device.
_SMALL_BYTES = 2**20
_DEVICE_KINDS = ("jax", "weak", "key")


def read(
    item: Any, contents: Contents, template: Template, pairs: Mapping[int, Names], placements: Sequence[Any]
) -> dict[Names, Any]:
    """`placements` has a sharding, or None, for each of the template's leaves. Small arrays stay on the host."""
    shardings = {names: placements[position] for position, names in pairs.items()}
    kinds = _kinds(contents, template, pairs)

    def arguments(name: Any) -> ocp.RestoreArgs:
        names = name.parts
        return _restore_arguments(contents.leaves[names], kinds.get(names, "python"), shardings.get(names))

    handler = ocp.PyTreeCheckpointHandler()
    tree = handler.restore(item, args=ocp.args.PyTreeRestore(restore_args=jax.tree.map(arguments, contents.tree)))
    values = {name.parts: value for name, value in zip(*map(jax.tree.leaves, (contents.tree, tree)), strict=True)}
    del tree
    for names, value in values.items():
        values[names] = _narrow_types.as_saved(value, contents.leaves[names].dtype)
    return values


def assemble(
    values: dict[Names, Any],
    contents: Contents,
    template: Template,
    pairs: Mapping[int, Names],
    placements: Sequence[Any],
    *,
    places_numpy: bool,
) -> list[Any]:
    """The state's leaves. It takes the host copies out of `values`, to free each once its array is placed."""
    shardings = {names: placements[position] for position, names in pairs.items()}
    kinds = _kinds(contents, template, pairs)
    on_devices = [names for names, kind in kinds.items() if kind in _DEVICE_KINDS and names in values]
    placed = put_arrays([values.pop(names) for names in on_devices], [shardings[names] for names in on_devices])
    values.update(zip(on_devices, placed, strict=True))
    del placed

    leaves = list(template.leaves)
    for position, like in enumerate(template.leaves):
        if (names := pairs.get(position)) is not None:
            leaves[position] = _finish(
                values.pop(names, None), contents.leaves[names], kinds[names], like, shardings[names]
            )
        elif isinstance(like, jax.ShapeDtypeStruct):  # An empty array.
            leaves[position] = put_arrays([np.zeros(like.shape, like.dtype)], [placements[position]])[0]
    wanted = own_layouts(template.graph, template.leaves)
    for position, like in enumerate(template.leaves):
        if wanted[position] is not None and isinstance(leaves[position], jax.Array):
            if leaves[position].dtype != getattr(like, "dtype", None):
                wanted[position] = layouts.order_of(wanted[position])
            leaves[position] = in_layout(leaves[position], wanted[position])
    if places_numpy:
        hosted = [
            placement if isinstance(leaf, np.ndarray | np.generic) else None
            for leaf, placement in zip(leaves, placements, strict=True)
        ]
        leaves = place_state(template.graph, leaves, hosted, "state", is_same_everywhere=True, wanted_layouts=wanted)
    return leaves


def _kinds(contents: Contents, template: Template, pairs: Mapping[int, Names]) -> dict[Names, str]:
    return {names: _kind(contents.leaves[names], template.leaves[position]) for position, names in pairs.items()}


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
        sharding = sharding or jax.sharding.make_single_device_sharding(default_device())
        if len(sharding.device_set) > 1 or not is_on_cpu(sharding):
            return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding, global_shape=stored.shape)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _finish(value: Any, stored: Stored, kind: str, like: Any, sharding: Any) -> Any:
    if kind == "literal":
        return stored.literal_value()
    if value is None:  # An empty array.
        value = np.zeros(arrays.physical_shape(like), np.uint32 if kind == "key" else stored.dtype)
        value = put_arrays([value], [sharding])[0] if kind in _DEVICE_KINDS else value
    if kind == "python":
        return value if isinstance(value, str) else value.item()
    if kind in ("numpy", "scalar"):
        return value if kind == "numpy" else value[()]
    value = arrays.relabel(value, weak_type=kind == "weak", committed=sharding is not None)
    return arrays.wrap_keys(value, like.dtype) if kind == "key" else value
