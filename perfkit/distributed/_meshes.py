"""Making a mesh, and working under one.

A mesh's devices are the job's own, or those of a topology: a machine that is somewhere else, given as the name of a
TPU slice or as a file that `save_topology` wrote. A topology's devices can be compiled for, but hold no arrays.
"""

import base64
import contextlib
import json
import math
import operator
import os
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from perfkit import _files, _report
from perfkit._compat import backends, tracing
from perfkit._text import first_line
from perfkit.cache import changes_between, describe_unattached, target_flags, target_hardware
from perfkit.errors import PerfkitWarning

TOPOLOGY_FORMAT = 1
MAX_CHIPS = 2**14
MAX_TOPOLOGY_BYTES = 2**24
_SLICE_NAME = re.compile(r"(v\d\w{0,8}|tpu\w{1,8}):([1-9]\d{0,4}(?:x[1-9]\d{0,4}){1,2})", re.ASCII)
_TWO_DIMENSIONAL = ("v2", "v3", "v5e", "v6e")  # Slices of the other generations have three dimensions.
_EXAMPLES = "such as 'v5e:2x2', 'v6e:4x4' or 'v5p:2x2x4', or the path of a file that save_topology wrote"
_PLUGINS = {"tpu": "jax[tpu]", "gpu": "jax[cuda13]"}
_lock = threading.Lock()
# By a slice's name or a file's contents. Meshes are equal only if their devices are the same objects.
_known: dict[str | bytes, list[Any]] = {}
_libtpu_flags: str | None = None  # The flags that libtpu was started with, if perfkit started it.


def create_mesh(
    axis_dims: Sequence[int], axis_names: Sequence[str], devices: Sequence[Any] | None, topology: Any
) -> Mesh:
    """Check the arguments of `DistributedUtils.create_mesh`, and make its mesh."""
    dims, names = _check_axes(axis_dims, axis_names)
    if topology is not None:
        if devices is not None:
            raise ValueError("devices and topology both say which devices to use. Give only one.")
        devices = topology_devices(topology)
    available = _check_devices(devices)
    wanted = "A mesh of " + ", ".join(f"{name}={size}" for name, size in zip(names, dims, strict=True))
    shape = _resolve_shape(dims, available, wanted)
    used = available[: math.prod(shape)]
    if devices is None and len({device.process_index for device in used}) < jax.process_count():
        raise ValueError(
            f"{wanted} takes {len(used)} of the job's {len(available)} devices, and so none of some processes. "
            "Use -1 for one axis, or pass devices=."
        )
    return Mesh(arrange(shape, used), names, axis_types=(AxisType.Auto,) * len(names))


def _check_devices(devices: Sequence[Any] | None) -> list[Any]:
    if devices is None:
        return jax.devices()
    listed = list(np.asarray(devices, object).flat)
    if not all(isinstance(device, jax.Device) for device in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"devices must be a sequence of distinct JAX devices, not {devices!r}.")
    return listed


def _resolve_shape(dims: tuple[int, ...], available: Sequence[Any], wanted: str) -> tuple[int, ...]:
    """`dims`, with -1 replaced by the size that takes the remaining devices. `wanted` names the mesh in errors."""
    fixed = abs(math.prod(dims))
    if fixed > len(available):
        message = f"{wanted} needs {fixed} devices, but only {len(available)} are available."
        if all(device.platform == "cpu" for device in available):
            message += f" For virtual CPU devices, set JAX_NUM_CPU_DEVICES={fixed} before JAX starts."
        raise ValueError(message)
    if -1 not in dims:
        return dims
    if len(available) % fixed:
        raise ValueError(f"{wanted} needs a multiple of {fixed} devices, but {len(available)} are available.")
    shape = list(dims)
    shape[dims.index(-1)] = len(available) // fixed
    return tuple(shape)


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
    """The grid of a mesh's devices.

    The last axes get the fastest links. Slices, which only a network joins, lie along the first.
    """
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
    """Return `mesh`, or raise `TypeError` unless it is a mesh with devices."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as DistributedUtils.create_mesh makes, not {mesh!r}.")
    return mesh


def check_attached(devices: Iterable[Any], what: str) -> None:
    """Raise `ValueError` if `devices` are a topology's. `what` names the operation that needs real ones."""
    if backends.unattached_among(devices) is not None:
        raise ValueError(
            f"{what} needs devices that are attached, and those of a topology are not. They take only abstract arrays, "
            "as from nnx.eval_shape or jax.ShapeDtypeStruct, and precompile()."
        )


def with_auto_axes(mesh: Mesh) -> Mesh:
    """The same devices and names, with every axis of type Auto."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def using_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """A context that sets `mesh`, by `jax.set_mesh` where JAX allows it. Within a trace, a mesh that is set stays."""
    if mesh is not None and tracing.is_top_level():
        return jax.set_mesh(mesh)
    if mesh is not None and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return contextlib.nullcontext()


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """A context for work on single devices, which `jax.set_mesh` would spread over its mesh or refuse."""
    if tracing.concrete_mesh() is not None and tracing.is_top_level():
        return jax.set_mesh(None)
    return contextlib.nullcontext()


def topology_devices(topology: Any) -> list[Any]:
    """The devices of a TPU slice with this name, or of the machine that this file describes."""
    if not isinstance(topology, str | os.PathLike):
        raise TypeError(f"topology must be the name of a TPU slice, {_EXAMPLES}, not {topology!r}.")
    with _lock:
        match = _SLICE_NAME.fullmatch(topology) if isinstance(topology, str) else None
        if match:
            name = match[0]
            if name not in _known:
                shape = tuple(map(int, match[2].split("x")))
                _known[name] = _slice_devices(match[1], shape, name)
            return _known[name]
        path = os.path.expanduser(topology)
        if not os.path.isfile(path):
            raise ValueError(f"topology={os.fspath(topology)!r} is unknown. Name a TPU slice, {_EXAMPLES}.")
        return _load_topology(Path(path))


def _slice_devices(generation: str, shape: tuple[int, ...], name: str) -> list[Any]:
    chips = math.prod(shape)
    if chips > MAX_CHIPS:
        raise ValueError(f"topology={name!r} has {chips:,} chips, and at most {MAX_CHIPS:,} are allowed.")
    facts = _start_libtpu()
    # As Cloud TPU sets them up: the two cores of a v4 chip are one device, and up to eight flat chips share one host.
    options: dict[str, Any] = {}
    if generation == "v4":
        options["chip_config_name"] = "megacore"
    if generation in ("v5e", "v6e") and len(shape) == 2 and chips <= 8:
        options["chips_per_host_bounds"] = (*shape, 1)
    if generation in _TWO_DIMENSIONAL:
        dimensions = 2
        smallest = "2x2"
    else:
        dimensions = 3
        smallest = "2x2x1"
    try:
        if len(shape) != dimensions:
            backends.tpu_devices(f"{generation}:{smallest}")  # If the generation is unknown, report that instead.
            raise ValueError(f"topology={name!r} is unknown: a slice of {generation} has {dimensions} dimensions.")
        devices = backends.tpu_devices(name, **options)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"topology={name!r} is unknown to libtpu ({cause}). Name a slice, {_EXAMPLES}.") from None
    describe_unattached(devices[0], facts)
    return devices


def _start_libtpu() -> dict[str, str]:
    """Start libtpu with the flags of a real slice, unless it runs. Returns what its flags add to the target."""
    global _libtpu_flags
    if backends.libtpu_file() is None:
        raise ImportError('Compiling for a TPU needs libtpu, which runs on x86 Linux. Run: pip install "jax[tpu]"')
    backends.prefer_attached_tpus()
    given = os.environ.get("LIBTPU_INIT_ARGS", "")
    if not backends.has_started_libtpu():
        if _libtpu_flags is None:
            _libtpu_flags = backends.flags_on_a_tpu(given)
        backends.start_libtpu(_libtpu_flags)
    if _libtpu_flags is not None:
        return target_flags("LIBTPU_INIT_ARGS", _libtpu_flags)
    if backends.flags_on_a_tpu(given) != given:
        _report.warn(
            PerfkitWarning(
                "JAX has started libtpu without the flags of a real slice, which will therefore compile again. "
                "Set JAX_PLATFORMS=cpu, or make this mesh before the first array."
            )
        )
    return target_flags("LIBTPU_INIT_ARGS", given)


def _check_can_serialize() -> None:
    if not backends.can_serialize():
        raise RuntimeError(f"JAX {jax.__version__} cannot save or read a topology. Upgrade to JAX 0.12.1 or later.")


def save_topology(path: str | os.PathLike[str], devices: list[Any]) -> None:
    """Describe `devices` and their target in a JSON file, which `topology_devices` reads."""
    platform = devices[0].platform
    if platform not in _PLUGINS:
        raise RuntimeError(f"save_topology describes GPUs and TPUs, but JAX runs on the {platform.upper()} here.")
    _check_can_serialize()
    hardware = target_hardware([platform], backends.unattached_among(devices))
    data = base64.b64encode(backends.serialize(devices)).decode()
    described = {"format": TOPOLOGY_FORMAT, "platform": platform, "target": hardware, "topology": data}
    _files.write(Path(path).expanduser(), json.dumps(described, indent=1).encode())


def _load_topology(path: Path) -> list[Any]:
    try:
        text = _files.read(path, MAX_TOPOLOGY_BYTES)
        described = json.loads(text)
        if described["format"] != TOPOLOGY_FORMAT:
            raise ValueError(f"it has format {described['format']}, and this perfkit reads {TOPOLOGY_FORMAT}")
        platform = described["platform"]
        data = base64.b64decode(described["topology"], validate=True)
        plugin = _PLUGINS[platform]
        target = {str(name): str(value) for name, value in described["target"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a file that save_topology wrote ({first_line(error)}).") from None
    if text in _known:
        return _known[text]

    _check_can_serialize()
    facts: dict[str, str] = {}
    if platform == "tpu":
        facts = _start_libtpu()
    else:
        facts["gpu runtime"] = target.get("gpu runtime", "")
    try:
        devices = backends.deserialize(data)
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f"JAX cannot compile for {path} here ({first_line(error)}). "
            f'The file is damaged, or its plugin is missing: pip install "{plugin}"'
        ) from None
    facts.update({name: value for name, value in target.items() if name.endswith((" topology", "processes"))})
    describe_unattached(devices[0], facts)
    changes = changes_between(target, target_hardware([platform], devices[0]))
    if changes:
        _report.warn(PerfkitWarning(f"The machine of {path} will have to compile again, as here {'; '.join(changes)}."))
    return _known.setdefault(text, devices)
