"""Making a mesh, and working under one."""

import contextlib
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from perfkit._compat import backends, tracing
from perfkit.distributed import _topologies


def create(axis_dims: Sequence[int], axis_names: Sequence[str], devices: Sequence[Any] | None, topology: Any) -> Mesh:
    dims, names = _check_axes(axis_dims, axis_names)
    if topology is not None:
        if devices is not None:
            raise ValueError("devices and topology both say which devices to use. Give only one.")
        devices = _topologies.devices_of(topology)
    available = jax.devices() if devices is None else list(np.asarray(devices, object).flat)
    if not all(isinstance(device, jax.Device) for device in available) or len(set(available)) < len(available):
        raise ValueError(f"devices must be a sequence of distinct JAX devices, not {devices!r}.")
    wanted = "A mesh of " + ", ".join(f"{name}={size}" for name, size in zip(names, dims, strict=True))
    fixed = abs(math.prod(dims))
    if fixed > len(available):
        is_cpu = all(device.platform == "cpu" for device in available)
        hint = f" For virtual CPU devices, set JAX_NUM_CPU_DEVICES={fixed} before JAX starts." if is_cpu else ""
        raise ValueError(f"{wanted} needs {fixed} devices, but only {len(available)} are available.{hint}")
    if -1 in dims and len(available) % fixed:
        raise ValueError(f"{wanted} needs a multiple of {fixed} devices, but {len(available)} are available.")
    shape = tuple(len(available) // fixed if size == -1 else size for size in dims)
    used = available[: math.prod(shape)]
    if devices is None and len({device.process_index for device in used}) < jax.process_count():
        raise ValueError(
            f"{wanted} takes {len(used)} of the job's {len(available)} devices, and so none of some processes. "
            "Use -1 for one axis, or pass devices=."
        )
    return Mesh(arrange(shape, used), names, axis_types=(AxisType.Auto,) * len(names))


def _check_axes(axis_dims: Any, axis_names: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    try:
        dims = tuple(map(operator.index, axis_dims))
    except TypeError:
        raise TypeError(f"axis_dims must be a sequence of integers, such as (-1, 2), not {axis_dims!r}.") from None
    if not isinstance(axis_names, tuple | list) or not all(isinstance(name, str) for name in axis_names):
        raise TypeError(f"axis_names must be a sequence of strings, such as ('data',), not {axis_names!r}.")
    names = tuple(axis_names)
    if not dims or len(dims) != len(names) or len(set(names)) < len(names):
        raise ValueError(f"A mesh needs one distinct name for each of its sizes, but got {dims} and {names}.")
    if any(size < 1 and size != -1 for size in dims) or dims.count(-1) > 1:
        raise ValueError(f"The sizes of a mesh must be positive, and at most one may be -1, but got {dims}.")
    return dims, names


def arrange(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """The last axes get the fastest links. Slices, which only a network joins, lie along the first."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    between = []
    for size in shape:
        between.append(math.gcd(size, slices))
        slices //= between[-1]
    within = [size // count for size, count in zip(shape, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)


def check_mesh(mesh: Any) -> Mesh:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as DistributedUtils.create_mesh makes, not {mesh!r}.")
    return mesh


def check_attached(devices: Iterable[Any], what: str) -> None:
    if backends.unattached_among(devices) is not None:
        raise ValueError(
            f"{what} needs devices that are attached, and those of a topology are not. They take only abstract arrays, "
            "as from nnx.eval_shape or jax.ShapeDtypeStruct, and precompile()."
        )


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def using_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """`jax.set_mesh` where JAX allows it. Within a trace, a mesh that is already set stays."""
    if mesh is not None and tracing.is_top_level():
        return jax.set_mesh(mesh)
    if mesh is not None and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return contextlib.nullcontext()


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """For work on single devices, which `jax.set_mesh` would spread over its mesh or refuse."""
    is_set = tracing.concrete_mesh() is not None and tracing.is_top_level()
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()
