"""Cutting a batch into microbatches, each of which is still spread over the devices."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit.distributed import _shardings, _traced_splits


def split(arrays: Mapping[int, Any], labels: Mapping[int, str], count: int) -> dict[int, jax.Array]:
    """Each array but the scalars, with a new leading axis of `count` consecutive parts."""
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
    return {n: _stack(jnp.asarray(arrays[n]), count) for n in rows}


def _stack(array: jax.Array, count: int) -> jax.Array:
    """A plain reshape would leave each microbatch on a few devices, while the others wait."""
    size, sharding = array.shape[0] // count, jax.typeof(array).sharding
    shape, mesh = (count, size, *array.shape[1:]), sharding.mesh
    if any(sharding.spec.partitions):
        rows, *rest = sharding.spec.partitions
        fits = size % math.prod(mesh.shape[axis] for axis in _shardings.axes_of(rows)) == 0
        whole = _shardings.constrain(array, NamedSharding(mesh, PartitionSpec(None, *rest))).reshape(shape)
        return _shardings.constrain(whole, NamedSharding(mesh, PartitionSpec(None, rows if fits else None, *rest)))
    stack = array.reshape(shape)
    if not (mesh.are_all_axes_auto and mesh.size > 1 and isinstance(array, jax.core.Tracer)):
        return stack
    axes = list(_traced_splits.row_axes(array))
    while size % math.prod(mesh.shape[axis] for axis in axes):
        axes.pop()
    free = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
    return _shardings.constrain(stack, NamedSharding(mesh, PartitionSpec(None, tuple(axes) or None, *free)))
