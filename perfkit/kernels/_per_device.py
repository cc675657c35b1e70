"""Running a vendor's attention on each device's share of a mesh.

XLA cannot split a Pallas kernel, and JAX's rule for cuDNN fails the compile for many splits that XLA may choose.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from perfkit._compat import tracing
from perfkit.distributed import Axes, free_axes, mesh_of, traced_row_axes


def is_possible(mesh: Any) -> bool:
    """Whether a call under this mesh is known to reach the kernel as one device's share."""
    if mesh.empty:
        return tracing.device_count() == 1
    if mesh.size == 1 or mesh.are_all_axes_manual:
        return True
    return not mesh.manual_axes and not tracing.is_vmapping()


class Split(NamedTuple):
    batch: Axes
    heads: Axes


def split_for(query: Any, key: Any) -> Split | None:
    """The batch is split as the step's is, and the heads over the other axes. None leaves the call as it is."""
    mesh = mesh_of(query)
    # `shard_map` would give every device the whole of a mapped axis, which is usually the batch.
    if mesh.empty or mesh.size == 1 or mesh.manual_axes or tracing.is_vmapping():
        return None
    batch = _dividing(len(query), traced_row_axes(query), mesh)
    others = [axis for axis in free_axes(mesh) if axis not in batch]
    return Split(batch, _dividing(key.shape[2], others, mesh))


def run(attend: Callable[..., Any], split: Split | None, *operands: Any) -> Any:
    """`operands` are the query, key, value, bias and mask, and then lengths."""
    if split is None:
        return attend(*operands)
    batch, heads = split

    def of_scores(array: Any) -> PartitionSpec:
        if array is None:
            return PartitionSpec()
        return PartitionSpec(batch if array.shape[0] > 1 else None, heads if array.shape[1] > 1 else None)

    spec = PartitionSpec(batch, None, heads)
    lengths = [PartitionSpec(batch) for _ in operands[5:]]
    in_specs = (spec, spec, spec, *map(of_scores, operands[3:5]), *lengths)
    mesh = mesh_of(operands[0])
    return jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=spec)(*operands)


def _dividing(size: int, axes: Sequence[str], mesh: Any) -> Axes:
    chosen = []
    for axis in axes:
        if size % mesh.shape[axis] == 0:
            chosen.append(axis)
            size //= mesh.shape[axis]
    return tuple(chosen)
