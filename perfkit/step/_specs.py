"""The part of a signature that the arrays give: shapes, dtypes, weak types and placement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import arrays, tracing


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: Any  # None if the array goes wherever the program runs.
    layout: Any

    def abstract(self) -> jax.ShapeDtypeStruct:
        placement = self.sharding if self.layout is None else Format(self.layout, self.sharding)
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type, sharding=placement)

    def __str__(self) -> str:
        text = f"{'weak ' * self.weak_type}{self.dtype}[{','.join(map(str, self.shape))}]"
        text += "" if self.sharding is None else f" {describe_sharding(self.sharding)}"
        return text if self.layout is None else f"{text} with {self.layout}"


class NeedsJit(Exception):
    """An argument, such as a `jax.Ref`, that only `jax.jit` itself can dispatch."""


class BadArrayError(TypeError):
    def __init__(self, position: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.position = position


def exact_specs(leaves: Sequence[Any]) -> tuple[Spec, ...]:
    return tuple([_spec(position, leaf) for position, leaf in enumerate(leaves)])


def relaxed_specs(leaves: Sequence[Any]) -> tuple[Spec, ...]:
    specs = exact_specs(leaves)
    placements = {(spec.sharding, spec.layout) for spec in specs} - {(None, None)}
    if len(placements) == 1 and placements == {(jax.sharding.make_single_device_sharding(default_device()), None)}:
        # One executable then serves fresh, restored and placed state, and commits no output.
        return tuple([spec._replace(sharding=None) for spec in specs])
    return specs


def _spec(position: int, leaf: Any) -> Spec:
    try:
        aval = arrays.abstract_value(leaf)
    except (TypeError, OverflowError) as error:
        raise BadArrayError(position, error) from error
    if not arrays.is_plain(aval):
        raise NeedsJit
    sharding = placement_of(leaf)
    layout = None if sharding is None else arrays.custom_layout(leaf)
    return Spec(aval.shape, aval.dtype, aval.weak_type, sharding, layout)


def placement_of(leaf: Any) -> Any:
    """The sharding that a real or abstract array insists on, or None."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref):
        is_placed = arrays.is_committed(leaf) or isinstance(leaf.sharding, NamedSharding)
        return _canonical(leaf.sharding) if is_placed else None
    return _canonical(leaf.sharding) if isinstance(leaf, jax.ShapeDtypeStruct) else None


def _canonical(sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return sharding
    if sharding.mesh.empty:
        return None
    if isinstance(sharding.mesh, jax.sharding.AbstractMesh) and (mesh := tracing.concrete_mesh()) is not None:
        sharding = NamedSharding(mesh, sharding.spec) if mesh.abstract_mesh == sharding.mesh else sharding
    spec: PartitionSpec = sharding.spec
    axes = list(spec.partitions)
    while axes and axes[-1] is None:  # P() and P(None) compare unequal but mean the same.
        axes.pop()
    return sharding if len(axes) == len(spec) else sharding.update(spec=spec.update(partitions=axes))


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platforms(specs: Sequence[Spec]) -> set[str]:
    """Where a program with these arguments may run."""
    shardings = [sharding for sharding in {spec.sharding for spec in specs} if sharding and _has_devices(sharding)]
    return {default_device().platform, *(next(iter(sharding.device_set)).platform for sharding in shardings)}


def _has_devices(sharding: Any) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def describe_sharding(sharding: Any) -> str:
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
        text = f"as {sharding.spec} of " + " x ".join(f"{name}={size} {kind.name}" for name, size, kind in axes)
        if not _has_devices(sharding):
            return text
        devices = list(mesh.devices.flat)
    else:
        text = "" if len(sharding.device_set) == 1 else f"as {sharding!r}"
        devices = arrays.device_order(sharding)
    ids = [device.id for device in devices]
    where = f"{ids[0]}-{ids[-1]}" if len(ids) > 1 and ids == list(range(ids[0], ids[-1] + 1)) else str(ids)[1:-1]
    memory = "" if sharding.memory_kind in (None, "device") else f" in {sharding.memory_kind}"
    return f"{text} on {devices[0].platform} {where}{memory}".strip()
