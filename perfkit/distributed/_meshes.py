"""Making a mesh, and working under one.

The devices of a machine that is somewhere else: a TPU slice by its name, or any machine by a saved description.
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


def create_mesh(
    axis_dims: Sequence[int], axis_names: Sequence[str], devices: Sequence[Any] | None, topology: Any
) -> Mesh:
    dims, names = _check_axes(axis_dims, axis_names)
    if topology is not None:
        if devices is not None:
            raise ValueError("devices and topology both say which devices to use. Give only one.")
        devices = topology_devices(topology)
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


TOPOLOGY_FORMAT = 1
MAX_CHIPS = 2**14
MAX_TOPOLOGY_BYTES = 2**24
_NAME = re.compile(r"(v\d\w{0,8}|tpu\w{1,8}):([1-9]\d{0,4}(?:x[1-9]\d{0,4}){1,2})", re.ASCII)
_FLAT = ("v2", "v3", "v5e", "v6e")  # The others have three dimensions.
_EXAMPLES = "such as 'v5e:2x2', 'v6e:4x4' or 'v5p:2x2x4', or the path of a file that save_topology wrote"
_PLUGINS = {"tpu": "jax[tpu]", "gpu": "jax[cuda13]"}

_lock = threading.Lock()
_known: dict[Any, list[Any]] = {}  # Meshes are equal only if their devices are the same objects.
_libtpu_flags: list[str] = []  # Those that it was started with, if we did that.


def topology_devices(topology: Any) -> list[Any]:
    if not isinstance(topology, str | os.PathLike):
        raise TypeError(f"topology must be the name of a TPU slice, {_EXAMPLES}, not {topology!r}.")
    with _lock:
        if isinstance(topology, str) and (name := _NAME.fullmatch(topology)):
            if topology not in _known:
                _known[topology] = _slice(name[1], tuple(map(int, name[2].split("x"))), topology)
            return _known[topology]
        if not os.path.isfile(path := os.path.expanduser(topology)):
            raise ValueError(f"topology={os.fspath(topology)!r} is unknown. Name a TPU slice, {_EXAMPLES}.")
        return _from_file(Path(path))


def _slice(generation: str, shape: tuple[int, ...], name: str) -> list[Any]:
    if math.prod(shape) > MAX_CHIPS:
        raise ValueError(f"topology={name!r} has {math.prod(shape):,} chips, and at most {MAX_CHIPS:,} are allowed.")
    facts = _start_libtpu()
    # As Cloud TPU sets them up: up to eight flat chips share one host, and the two cores of a v4 chip are one device.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if generation in ("v5e", "v6e") and len(shape) == 2 and math.prod(shape) <= 8:
        options["chips_per_host_bounds"] = (*shape, 1)
    try:
        if len(shape) != (wanted := 2 if generation in _FLAT else 3):
            backends.tpu_devices(f"{generation}:{'2x2x1'[: 2 * wanted - 1]}")  # An unknown generation comes first.
            raise ValueError(f"topology={name!r} is unknown: a slice of {generation} has {wanted} dimensions.")
        devices = backends.tpu_devices(name, **options)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"topology={name!r} is unknown to libtpu ({cause}). Name a slice, {_EXAMPLES}.") from None
    describe_unattached(devices[0], facts)
    return devices


def _start_libtpu() -> dict[str, str]:
    """What its flags add to the target."""
    if backends.libtpu_file() is None:
        raise ImportError('Compiling for a TPU needs libtpu, which runs on x86 Linux. Run: pip install "jax[tpu]"')
    backends.prefer_attached_tpus()
    given = os.environ.get("LIBTPU_INIT_ARGS", "")
    if not backends.has_started_libtpu():
        _libtpu_flags.append(backends.flags_on_a_tpu(given))
        backends.start_libtpu(_libtpu_flags[0])
    elif not _libtpu_flags and backends.flags_on_a_tpu(given) != given:
        _report.warn(
            PerfkitWarning(
                "JAX has started libtpu without the flags of a real slice, which will therefore compile again. "
                "Set JAX_PLATFORMS=cpu, or make this mesh before the first array."
            )
        )
    return target_flags("LIBTPU_INIT_ARGS", _libtpu_flags[0] if _libtpu_flags else given)


def _check_jax() -> None:
    if not backends.can_serialize():
        raise RuntimeError(f"JAX {jax.__version__} cannot save or read a topology. Upgrade to JAX 0.12.1 or later.")


def save_topology(path: str | os.PathLike[str], devices: list[Any]) -> None:
    if (platform := devices[0].platform) not in _PLUGINS:
        raise RuntimeError(f"save_topology describes GPUs and TPUs, but JAX runs on the {platform.upper()} here.")
    _check_jax()
    hardware = target_hardware([platform], backends.unattached_among(devices))
    data = base64.b64encode(backends.serialize(devices)).decode()
    described = {"format": TOPOLOGY_FORMAT, "platform": platform, "target": hardware, "topology": data}
    _files.write(Path(path).expanduser(), json.dumps(described, indent=1).encode())


def _from_file(path: Path) -> list[Any]:
    try:
        described = json.loads(text := _files.read(path, MAX_TOPOLOGY_BYTES))
        if described["format"] != TOPOLOGY_FORMAT:
            raise ValueError(f"it has format {described['format']}, and this perfkit reads {TOPOLOGY_FORMAT}")
        platform, data = described["platform"], base64.b64decode(described["topology"], validate=True)
        plugin, target = _PLUGINS[platform], {str(name): str(value) for name, value in described["target"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a file that save_topology wrote ({first_line(error)}).") from None
    if text in _known:
        return _known[text]
    _check_jax()
    facts = _start_libtpu() if platform == "tpu" else {"gpu runtime": target.get("gpu runtime", "")}
    try:
        devices = backends.deserialize(data)
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f"JAX cannot compile for {path} here ({first_line(error)}). "
            f'The file is damaged, or its plugin is missing: pip install "{plugin}"'
        ) from None
    facts.update({name: value for name, value in target.items() if name.endswith((" topology", "processes"))})
    describe_unattached(devices[0], facts)
    if changes := changes_between(target, target_hardware([platform], devices[0])):
        _report.warn(PerfkitWarning(f"The machine of {path} will have to compile again, as here {'; '.join(changes)}."))
    return _known.setdefault(text, devices)
