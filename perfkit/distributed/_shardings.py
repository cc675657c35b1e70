"""Single shardings: checked against a shape, compared, described and imposed.

The second half answers how the arrays of a running trace are split. Tracers on Auto axes do not show that, so whoever
traces a step declares its arguments' shardings with `knowing_splits`, and kernels and microbatches ask here.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from perfkit._compat import arrays, tracing

Axes = tuple[str, ...]


class _Splits(NamedTuple):
    """How the arguments of the step that is being traced are split."""

    by_rows: Mapping[int, Axes]  # The axes that split the rows of each batch, by its number of rows.
    state: frozenset[str]  # The axes that split any other argument.


_traced_splits: contextvars.ContextVar[_Splits | None] = contextvars.ContextVar("traced splits", default=None)
_lanes: contextvars.ContextVar[Axes] = contextvars.ContextVar("lanes", default=())


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    if isinstance(entry, tuple | list):
        return tuple(entry)
    return (entry,)


def named_axes(spec: PartitionSpec) -> list[Any]:
    """The mesh axes in all entries of `spec`, in order."""
    return [axis for entry in spec.partitions for axis in axes_of(entry)]


def fit_spec(spec: PartitionSpec, shape: Sequence[int], mesh: Any, label: str, *, parts: Any = None) -> NamedSharding:
    """The sharding that `spec` gives an array of `shape`, or a `ValueError` that calls the array `label`.

    A scalar is replicated whatever the spec. If `shape` is only one process's share, `parts` is the number of pieces
    that this process has in each dimension.
    """
    check_axes(spec, mesh, label)
    if not shape:
        spec = PartitionSpec()
    sharding = canonical_sharding(NamedSharding(mesh, spec))
    entries = sharding.spec.partitions
    if len(entries) > len(shape):
        raise ValueError(f"{label} has the shape {tuple(shape)}, which has too few dimensions for {spec}.")
    for dimension, axes in enumerate(map(axes_of, entries)):
        total = math.prod(mesh.shape[axis] for axis in axes)
        pieces = total if parts is None else parts[dimension]
        if shape[dimension] % pieces:
            over = " x ".join(f"{axis}={mesh.shape[axis]}" for axis in axes)
            count = str(pieces)
            if pieces != total:
                count = f"the process-local {pieces}"
            raise ValueError(
                f"{label} has the shape {tuple(shape)}, and its dimension {dimension} of size {shape[dimension]} does "
                f"not divide into {count} parts, as {spec} asks "
                f"over {over}. Pad it to a multiple of {pieces}, or split it another way."
            )
    return sharding


def check_axes(spec: PartitionSpec, mesh: Any, label: str) -> None:
    """Raise `ValueError` if `spec` names an axis that `mesh` lacks, or names one twice."""
    named = named_axes(spec)
    for axis in named:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{label} is to be split as {spec}, but the mesh ({describe_axes(mesh)}) has no axis {axis!r}."
            )
        if named.count(axis) > 1:
            raise ValueError(f"{label} is to be split as {spec}, which uses the axis {axis!r} twice.")


def describe_axes(mesh: Any) -> str:
    """A mesh's axes as text, such as `data=4, model=2`."""
    return ", ".join(f"{name}={size}" for name, size in mesh.shape.items())


def placement_of(leaf: Any) -> Any:
    """The sharding that a real or abstract array is bound to, or None if it goes wherever a program runs."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref | jax.core.Tracer):
        if arrays.is_committed(leaf) or isinstance(leaf.sharding, NamedSharding):
            return canonical_sharding(leaf.sharding)
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        return canonical_sharding(leaf.sharding)
    return None


def host_memory(leaf: Any) -> str | None:
    """The kind of host memory that a real or abstract array is offloaded to, if any."""
    if not isinstance(leaf, arrays.ConcreteArray | jax.ShapeDtypeStruct):
        return None
    kind = getattr(leaf.sharding, "memory_kind", None)
    if kind in arrays.HOST_MEMORY:
        return kind
    return None


def in_memory(sharding: Any, host_kind: str | None) -> Any:
    """`sharding` in that kind of host memory, or for None, in the devices' own."""
    if host_kind is not None:
        return arrays.offloaded(sharding).with_memory_kind(host_kind)
    if sharding.memory_kind in arrays.HOST_MEMORY:
        return sharding.with_memory_kind("device")
    return sharding


def canonical_sharding(sharding: Any) -> Any:
    """One form for shardings that mean the same, so that they compare equal.

    It is on the current mesh's devices if it names none itself, and its spec has no trailing `None`s.
    """
    if not isinstance(sharding, NamedSharding):
        return sharding
    if sharding.mesh.empty:
        return None
    if isinstance(sharding.mesh, AbstractMesh):
        mesh = tracing.concrete_mesh()
        if mesh is not None and mesh.shape_tuple == sharding.mesh.shape_tuple:
            sharding = sharding.update(mesh=mesh)
    spec: PartitionSpec = sharding.spec
    axes = list(spec.partitions)
    while axes and axes[-1] is None:  # P() and P(None) compare unequal but mean the same.
        axes.pop()
    if len(axes) == len(spec):
        return sharding
    return sharding.update(spec=spec.update(partitions=axes))


def has_devices(sharding: Any) -> bool:
    """Whether `sharding` names real devices, as one on an abstract mesh does not."""
    return not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def default_device() -> Any:
    """The device that gets an array which names none."""
    chosen = jax.config.jax_default_device  # A device, the name of a platform, or None.
    if isinstance(chosen, jax.Device):
        return chosen
    return jax.local_devices(backend=chosen)[0]


@functools.lru_cache(maxsize=256)
def describe_sharding(sharding: Any) -> str:
    """A sharding as text that follows an array's name, such as `on cpu 0`."""
    if isinstance(sharding, NamedSharding):
        text = f"as {sharding.spec} of {describe_mesh(sharding.mesh)}"
    else:
        text = f"on {_describe_devices(arrays.device_order(sharding))}"
        if len(sharding.device_set) != 1:
            text = f"as {sharding!r} {text}"
    if sharding.memory_kind not in (None, "device"):
        text += f" in {sharding.memory_kind}"
    return text


def describe_mesh(mesh: Any) -> str:
    """A mesh as text, such as `data=4 Auto on cpu 0-3`."""
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    text = " x ".join(f"{name}={size} {kind.name}" for name, size, kind in axes)
    if isinstance(mesh, AbstractMesh):
        return text
    return f"{text} on {_describe_devices(list(mesh.devices.flat))}"


def _describe_devices(devices: Sequence[Any]) -> str:
    platform = devices[0].platform
    ids = [device.id for device in devices]
    is_range = len(ids) > 1 and ids == list(range(ids[0], ids[-1] + 1))
    if is_range:
        return f"{platform} {ids[0]}-{ids[-1]}"
    return f"{platform} {', '.join(map(str, ids))}"


def as_traced(mesh: Any) -> Any:
    """`mesh`, with the axis types that the running trace gives it."""
    current = jax.sharding.get_abstract_mesh()
    if current.shape_tuple == mesh.shape_tuple and current.axis_types != mesh.axis_types:
        return current
    return mesh


def constrain(array: Any, sharding: Any) -> Any:
    """Impose a sharding within a trace. Explicit axes take one operation, and Auto axes another."""
    if not isinstance(sharding, NamedSharding):
        return jax.lax.with_sharding_constraint(array, sharding)
    mesh = as_traced(sharding.mesh)
    if mesh.explicit_axes:
        explicit = _over_axes_of_type(sharding, mesh, AxisType.Explicit)
        if jax.sharding.get_abstract_mesh().empty and not isinstance(mesh, AbstractMesh):
            # A transfer does what `reshard` does, and also tells a jit that has no mesh set which devices to use.
            array = jax.device_put(array, explicit)
        else:
            array = jax.sharding.reshard(array, explicit)
    if mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, _over_axes_of_type(sharding, mesh, AxisType.Auto))
    return array


def _over_axes_of_type(sharding: NamedSharding, mesh: Any, axis_type: AxisType) -> NamedSharding:
    """`sharding` on `mesh`, without the axes that have another type there."""
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    entries: list[Any] = []
    for entry in sharding.spec.partitions:
        if entry is PartitionSpec.UNCONSTRAINED:
            entries.append(entry)
        else:
            axes = tuple(axis for axis in axes_of(entry) if types[axis] == axis_type)
            entries.append(axes or None)
    return sharding.update(mesh=mesh, spec=PartitionSpec(*entries))


@contextlib.contextmanager
def knowing_splits(batches: Iterable[tuple[tuple[int, ...], Any]], state: Iterable[Any]) -> Iterator[None]:
    """Declare how the arguments of the step that is traced in this block are split.

    `batches` are shapes with their shardings, and `state` the shardings of the other arguments.
    """
    by_rows = {}
    for shape, sharding in batches:
        entries = _entries(sharding)
        if shape and entries and entries[0]:
            by_rows[shape[0]] = entries[0]
    token = _traced_splits.set(_Splits(by_rows, _axes_used(state)))
    try:
        yield
    finally:
        _traced_splits.reset(token)


def mesh_of(array: Any) -> Any:
    """The abstract mesh that a traced array is on. It is empty if the trace knows none."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty:
        return jax.sharding.get_abstract_mesh()
    return mesh


def traced_row_axes(array: Any) -> Axes:
    """The axes that split a traced array's rows: by its type, else as the step's batch, else the mesh's first."""
    mesh = mesh_of(array)
    typed = axes_of(jax.typeof(array).sharding.spec.partitions[0])
    if typed or not mesh.auto_axes:
        return typed
    splits = _traced_splits.get()
    rows = len(array)
    if splits is None or not splits.by_rows:
        axes = mesh.axis_names[:1]
    elif rows in splits.by_rows:
        axes = splits.by_rows[rows]
    else:
        axes = next(iter(splits.by_rows.values()))
    return tuple(axis for axis in axes if axis in mesh.auto_axes and axis in free_axes(mesh))


def may_split_weights(weights: Sequence[Any], axes: Axes) -> bool:
    """Whether `axes` may split these traced weights. False only if they are known to be whole along them."""
    typed = _axes_used(jax.typeof(weight).sharding for weight in weights)
    splits = _traced_splits.get()
    if not typed.isdisjoint(axes):
        return True
    if all(set(axes) <= set(mesh_of(weight).explicit_axes) for weight in weights):
        return False
    return splits is None or not splits.state.isdisjoint(axes)


@contextlib.contextmanager
def in_lanes(axes: Axes) -> Iterator[None]:
    """A block for a trace that will be mapped over `axes`, and so must split nothing over them."""
    token = _lanes.set(axes)
    try:
        yield
    finally:
        _lanes.reset(token)


def free_axes(mesh: Any) -> Axes:
    """The axes of `mesh` over which the arrays of the running trace may be split."""
    return tuple(axis for axis in mesh.axis_names if axis not in (*mesh.manual_axes, *_lanes.get()))


def free_devices(mesh: Any) -> int:
    """The number of devices over which the arrays of the running trace may be split."""
    return math.prod(mesh.shape[axis] for axis in free_axes(mesh))


def _entries(sharding: Any) -> list[Axes]:
    if not isinstance(sharding, NamedSharding):
        return []
    return [axes_of(entry) for entry in sharding.spec.partitions]


def _axes_used(shardings: Iterable[Any]) -> frozenset[str]:
    axes: set[str] = set()
    for sharding in shardings:
        axes.update(*_entries(sharding))
    return frozenset(axes)
