"""Cutting a batch into microbatches, each of which is still spread over the devices."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit.distributed import Axes, constrain, mesh_of, traced_row_axes


def with_rows(arrays: Mapping[int, Any], labels: Mapping[int, str], count: int) -> dict[int, jax.Array]:
    """Each array but the scalars. Raises `ValueError` unless they have the same rows, which `count` divides."""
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


def row_axes(array: jax.Array) -> Axes:
    """The axes of the mesh that split the rows, as far as that is known here."""
    mesh = jax.typeof(array).sharding.mesh
    is_traced_on_auto_axes = mesh.are_all_axes_auto and isinstance(array, jax.core.Tracer)
    if mesh.empty or not (_has_typed_split(array) or is_traced_on_auto_axes):
        return ()
    axes = traced_row_axes(array)
    return axes if devices_along(axes, array) > 1 else ()


def devices_along(axes: Axes, array: jax.Array) -> int:
    return math.prod(jax.typeof(array).sharding.mesh.shape[axis] for axis in axes)


def consecutive(array: jax.Array, count: int) -> jax.Array:
    """With a new leading axis of `count` consecutive parts. Rows move, so that no device waits for the others."""
    size = len(array) // count
    axes = row_axes(array)
    while size % devices_along(axes, array):
        axes = axes[:-1]
    stack = whole(array, 1).reshape(count, size, *array.shape[1:])
    return place(stack, (None, axes or None)) if row_axes(array) else stack


def by_device(array: jax.Array, count: int, axes: Axes) -> jax.Array:
    """With the leading axes `(devices, count, rows)`. Every row stays where it is."""
    devices = devices_along(axes, array)
    sizes = (devices, count, len(array) // (devices * count))
    return _reshape(place(array, (axes,)), sizes, (axes, None, None))


def interleaved(array: jax.Array, count: int, axes: Axes) -> jax.Array:
    """With a new leading axis of `count` microbatches, each of one part of every device's rows."""
    parts = by_device(array, count, axes).swapaxes(0, 1)
    return _reshape(parts, (count, len(array) // count), (None, axes), replaced=3)


def first_part(array: jax.Array, count: int) -> jax.Array:
    """To trace with: one of `count` parts, whose rows are not split."""
    return whole(array, 1)[: len(array) // count]


def join_lanes(stack: jax.Array) -> jax.Array:
    """Merge the leading axes `(devices, count)`."""
    return whole(stack, 2).reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])


def whole(array: jax.Array, dimensions: int) -> jax.Array:
    """On Explicit axes, gather the leading dimensions, which JAX would otherwise refuse to slice or regroup."""
    return place(array, (None,) * dimensions) if _has_typed_split(array) else array


def on_mesh(array: jax.Array, mesh: Any, axes: Axes) -> jax.Array:
    """Split the first dimension of an array whose type may name no mesh yet."""
    return constrain(array, _sharding(array, (axes,), 1, mesh))


def place(array: jax.Array, leading: tuple[Any, ...]) -> jax.Array:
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
    sharding = jax.typeof(array).sharding
    mesh = mesh or mesh_of(array)
    rest = sharding.spec.partitions[replaced:]
    if mesh.are_all_axes_auto:
        rest = (PartitionSpec.UNCONSTRAINED,) * (array.ndim - replaced)
    return NamedSharding(mesh, PartitionSpec(*leading, *rest))
