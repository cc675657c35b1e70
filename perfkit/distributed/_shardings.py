"""One sharding: checked against a shape, compared, described and imposed.

How the arguments of the step that is being traced are split, which tracers on Auto axes do not show.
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


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def fit_spec(spec: PartitionSpec, shape: Sequence[int], mesh: Any, label: str, *, parts: Any = None) -> NamedSharding:
    """The sharding of an array that `label` names. A scalar is replicated whatever the spec.

    `parts` is the number of pieces in each dimension, if `shape` is only one process's share.
    """
    check_axes(spec, mesh, label)
    sharding = canonical_sharding(NamedSharding(mesh, spec if shape else PartitionSpec()))
    entries = sharding.spec.partitions
    if len(entries) > len(shape):
        raise ValueError(f"{label} has the shape {tuple(shape)}, which has too few dimensions for {spec}.")
    for dimension, axes in enumerate(map(axes_of, entries)):
        total = math.prod(mesh.shape[axis] for axis in axes)
        pieces = total if parts is None else parts[dimension]
        if shape[dimension] % pieces:
            over = " x ".join(f"{axis}={mesh.shape[axis]}" for axis in axes)
            raise ValueError(
                f"{label} has the shape {tuple(shape)}, and its dimension {dimension} of size {shape[dimension]} does "
                f"not divide into {'' if pieces == total else 'the process-local '}{pieces} parts, as {spec} asks "
                f"over {over}. Pad it to a multiple of {pieces}, or split it another way."
            )
    return sharding


def check_axes(spec: PartitionSpec, mesh: Any, label: str) -> None:
    named = [axis for entry in spec.partitions for axis in axes_of(entry)]
    for axis in named:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{label} is to be split as {spec}, but the mesh ({describe_axes(mesh)}) has no axis {axis!r}."
            )
        if named.count(axis) > 1:
            raise ValueError(f"{label} is to be split as {spec}, which uses the axis {axis!r} twice.")


def describe_axes(mesh: Any) -> str:
    return ", ".join(f"{name}={size}" for name, size in mesh.shape.items())


def placement_of(leaf: Any) -> Any:
    """The sharding that a real or abstract array insists on, or None."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref | jax.core.Tracer):
        is_placed = arrays.is_committed(leaf) or isinstance(leaf.sharding, NamedSharding)
        return canonical_sharding(leaf.sharding) if is_placed else None
    return canonical_sharding(leaf.sharding) if isinstance(leaf, jax.ShapeDtypeStruct) else None


def host_memory(leaf: Any) -> str | None:
    """The kind of host memory that a real or abstract array is offloaded to, if any."""
    if not isinstance(leaf, arrays.ConcreteArray | jax.ShapeDtypeStruct):
        return None
    kind = getattr(leaf.sharding, "memory_kind", None)
    return kind if kind in arrays.HOST_MEMORY else None


def in_memory(sharding: Any, host_kind: str | None) -> Any:
    """`sharding` in that kind of host memory, or else in the devices' own."""
    if host_kind is not None:
        return arrays.offloaded(sharding).with_memory_kind(host_kind)
    return sharding.with_memory_kind("device") if sharding.memory_kind in arrays.HOST_MEMORY else sharding


def canonical_sharding(sharding: Any) -> Any:
    """On the current mesh's devices if it names none itself, and without trailing `None`s."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    if sharding.mesh.empty:
        return None
    if isinstance(sharding.mesh, AbstractMesh) and (mesh := tracing.concrete_mesh()) is not None:
        sharding = sharding.update(mesh=mesh) if mesh.shape_tuple == sharding.mesh.shape_tuple else sharding
    spec: PartitionSpec = sharding.spec
    axes = list(spec.partitions)
    while axes and axes[-1] is None:  # P() and P(None) compare unequal but mean the same.
        axes.pop()
    return sharding if len(axes) == len(spec) else sharding.update(spec=spec.update(partitions=axes))


def has_devices(sharding: Any) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.lru_cache(maxsize=256)
def describe_sharding(sharding: Any) -> str:
    memory = "" if sharding.memory_kind in (None, "device") else f" in {sharding.memory_kind}"
    if isinstance(sharding, NamedSharding):
        return f"as {sharding.spec} of {describe_mesh(sharding.mesh)}{memory}"
    text = "" if len(sharding.device_set) == 1 else f"as {sharding!r} "
    return f"{text}on {_describe_devices(arrays.device_order(sharding))}{memory}"


def describe_mesh(mesh: Any) -> str:
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    text = " x ".join(f"{name}={size} {kind.name}" for name, size, kind in axes)
    return text if isinstance(mesh, AbstractMesh) else f"{text} on {_describe_devices(list(mesh.devices.flat))}"


def _describe_devices(devices: Sequence[Any]) -> str:
    ids = [device.id for device in devices]
    is_run = len(ids) > 1 and ids == list(range(ids[0], ids[-1] + 1))
    return f"{devices[0].platform} {f'{ids[0]}-{ids[-1]}' if is_run else str(ids)[1:-1]}"


def as_traced(mesh: Any) -> Any:
    """`mesh`, with the axis types that the running trace gives it."""
    current = jax.sharding.get_abstract_mesh()
    return current if current.shape_tuple == mesh.shape_tuple and current.axis_types != mesh.axis_types else mesh


def constrain(array: Any, sharding: Any) -> Any:
    """Impose a sharding within a trace. Explicit axes take one operation, and Auto axes another."""
    if not isinstance(sharding, NamedSharding):
        return jax.lax.with_sharding_constraint(array, sharding)
    mesh = as_traced(sharding.mesh)
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))

    def over(kind: AxisType) -> NamedSharding:
        entries = [
            entry if entry is PartitionSpec.UNCONSTRAINED else tuple(a for a in axes_of(entry) if kinds[a] == kind)
            for entry in sharding.spec.partitions
        ]
        return sharding.update(mesh=mesh, spec=PartitionSpec(*[entry or None for entry in entries]))

    if mesh.explicit_axes:
        # A transfer does the same, and also tells a jit that has no mesh set which devices to use.
        is_adrift = jax.sharding.get_abstract_mesh().empty and not isinstance(mesh, AbstractMesh)
        array = (jax.device_put if is_adrift else jax.sharding.reshard)(array, over(AxisType.Explicit))
    return jax.lax.with_sharding_constraint(array, over(AxisType.Auto)) if mesh.auto_axes else array


Axes = tuple[str, ...]


class _Splits(NamedTuple):
    by_rows: Mapping[int, Axes]  # What splits the rows of each batch, by their number.
    state: frozenset[str]  # What splits any other argument.


_current: contextvars.ContextVar[_Splits | None] = contextvars.ContextVar("traced splits", default=None)
_lanes: contextvars.ContextVar[Axes] = contextvars.ContextVar("lanes", default=())


@contextlib.contextmanager
def knowing_splits(batches: Iterable[tuple[tuple[int, ...], Any]], state: Iterable[Any]) -> Iterator[None]:
    """`batches` are shapes with their shardings, and `state` the shardings of the other arguments."""
    by_rows = {}
    for shape, sharding in batches:
        entries = _entries(sharding)
        if shape and entries and entries[0]:
            by_rows[shape[0]] = entries[0]
    state_axes = frozenset(axis for sharding in state for entry in _entries(sharding) for axis in entry)
    token = _current.set(_Splits(by_rows, state_axes))
    try:
        yield
    finally:
        _current.reset(token)


def mesh_of(array: Any) -> Any:
    """The abstract mesh that a traced array is on. It is empty if the trace knows none."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def traced_row_axes(array: Any) -> Axes:
    """The axes that split its rows: by its type, or as the step's batch is split, or else the mesh's first."""
    mesh = mesh_of(array)
    typed = axes_of(jax.typeof(array).sharding.spec.partitions[0])
    if typed or not mesh.auto_axes:
        return typed
    splits = _current.get()
    by_rows = splits.by_rows if splits else {}
    axes = by_rows.get(len(array)) or next(iter(by_rows.values()), mesh.axis_names[:1])
    return tuple(axis for axis in axes if axis in mesh.auto_axes and axis in free_axes(mesh))


def may_split_weights(weights: Sequence[Any], axes: Axes) -> bool:
    """False only if these traced weights are known to be whole along `axes`."""
    typed = {axis for weight in weights for entry in _entries(jax.typeof(weight).sharding) for axis in entry}
    splits = _current.get()
    if not typed.isdisjoint(axes):
        return True
    if all(set(axes) <= set(mesh_of(weight).explicit_axes) for weight in weights):
        return False
    return splits is None or not splits.state.isdisjoint(axes)


@contextlib.contextmanager
def in_lanes(axes: Axes) -> Iterator[None]:
    """For a trace that will be mapped over these axes, and so must split nothing over them."""
    token = _lanes.set(axes)
    try:
        yield
    finally:
        _lanes.reset(token)


def free_axes(mesh: Any) -> Axes:
    """Those over which the arrays of the running trace may be split."""
    return tuple(axis for axis in mesh.axis_names if axis not in (*mesh.manual_axes, *_lanes.get()))


def free_devices(mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in free_axes(mesh))


def _entries(sharding: Any) -> list[Axes]:
    if not isinstance(sharding, NamedSharding):
        return []
    return [axes_of(entry) for entry in sharding.spec.partitions]
