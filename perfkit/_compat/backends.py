"""What can be known about the backends without starting one, and devices that are not attached.

XLA reads its flags once, when a backend starts, so the first half finds out what it needs from files and from
other processes. The second half asks libtpu or a plugin for devices that can be compiled for, but cannot run.
"""

import contextlib
import functools
import importlib.util
import inspect
import mmap
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import cloud_tpu_init, hardware_utils, lib, xla_bridge
from jax._src.lib import xla_client
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_PARSE_FLAGS = "from jaxlib import xla_client; xla_client.CompileOptions()"
_SECONDS_TO_PARSE = 120
_CUDA_LIBRARIES = {
    "CUDA runtime": "cuda_runtime_get_version",
    "cuDNN": "cudnn_get_version",
    "cuBLAS": "cublas_get_version",
}
_KINDS = {"cuda": "gpu", "rocm": "gpu", "gpu": "gpu", "tpu": "tpu"}
_LAUNCH_FLAG = "--xla_tpu_use_enhanced_launch_barrier"
# Without the first three, libtpu asks the cloud's metadata service. Without the last, it takes a machine-wide lock.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def have_started() -> bool:
    """Whether JAX has started its backends, after which new flags have no effect."""
    return xla_bridge.backends_are_initialized()


def likely_default() -> str:
    """The kind of backend that JAX uses or would start: `"cpu"`, `"gpu"` or `"tpu"`."""
    if have_started():
        return _KINDS.get(jax.default_backend(), "cpu")
    chosen = jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"]
    if chosen:
        return _KINDS.get(chosen.split(",")[0].strip().lower(), "cpu")
    if libtpu_file() is not None and hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "tpu"
    plugins = _plugin_names()
    if "cuda" in plugins and hardware_utils.has_visible_nvidia_gpu():
        return "gpu"
    if "rocm" in plugins and Path("/dev/kfd").exists():
        return "gpu"
    return "cpu"


def _plugin_names() -> str:
    package = importlib.util.find_spec("jax_plugins")
    if package is None:
        return ""
    return " ".join(plugin.name for plugin in pkgutil.iter_modules(package.submodule_search_locations))


@functools.cache
def cuda_library_versions() -> dict[str, str]:
    """The versions of the CUDA plugin's libraries. An executable holds the plans and algorithms that they chose."""
    if lib.cuda_versions is None:
        return {}
    versions = {}
    for name, getter in _CUDA_LIBRARIES.items():
        try:
            versions[name] = str(getattr(lib.cuda_versions, getter)())
        except (RuntimeError, SystemError):  # The plugin raises either, for a library that it cannot load.
            versions[name] = "missing"
    return versions


def libtpu_file() -> Path | None:
    """The libtpu that JAX would load, if there is one."""
    given = os.environ.get("TPU_LIBRARY_PATH")
    if given and Path(given).is_file():
        return Path(given)
    package = importlib.util.find_spec("libtpu")
    if package is None or not package.origin:
        return None
    return Path(package.origin).with_name("libtpu.so")


@functools.cache
def jaxlib_accepts(flags: tuple[str, ...]) -> bool:
    """Whether XLA knows the flags. It is asked in another process, as an unknown flag ends the process."""
    environment = {**os.environ, "XLA_FLAGS": " ".join(flags), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _PARSE_FLAGS]
    return subprocess.run(command, env=environment, capture_output=True, timeout=_SECONDS_TO_PARSE).returncode == 0


@functools.cache
def libtpu_accepts(flags: tuple[str, ...]) -> bool:
    """Whether libtpu's file holds the name of each flag.

    Starting libtpu to ask would claim the chips, or ask the cloud what machine this is.
    """
    path = libtpu_file()
    if path is None:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        names = [flag.partition("=")[0].lstrip("-") for flag in flags]
        return all(contents.find(f"{name}\0".encode()) >= 0 for name in names)


def reopen_jax_cache() -> None:
    """Make JAX read its cache's settings again. It looks at them once, at its first compile."""
    reset_cache()


def is_attached(device: Any) -> bool:
    """Whether the device can run programs, as opposed to being described only for compiling."""
    return type(device.client).__name__ != "CompileOnlyPyClient"


def unattached_among(devices: Iterable[Any]) -> Any:
    """The first device if it is not attached, otherwise None. A program's devices are all of one kind."""
    first = next(iter(devices), None)
    if first is None or is_attached(first):
        return None
    return first


def flags_on_a_tpu(flags: str) -> str:
    """`LIBTPU_INIT_ARGS` as importing JAX would leave it on a machine with TPUs."""
    if _LAUNCH_FLAG not in flags and _LAUNCH_FLAG in inspect.getsource(cloud_tpu_init):
        return f"{flags} {_LAUNCH_FLAG}=true".strip()
    return flags


def has_started_libtpu() -> bool:
    """Whether libtpu has read its flags in this process."""
    return xla_client.pjrt_plugin_loaded("tpu") and xla_client.pjrt_plugin_initialized("tpu")


def prefer_attached_tpus() -> None:
    """Start the backend if this machine has TPUs. libtpu starts only once, and that must be for them."""
    if hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        jax.devices()


def start_libtpu(flags: str) -> None:
    """Start libtpu with these flags, for compiling on a machine without TPUs."""
    if not have_started() and not jax.config.values["jax_platforms"] and likely_default() == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Or JAX would look for TPUs.
    with _environment({**_WITHOUT_A_TPU, "LIBTPU_INIT_ARGS": flags}):
        _topologies().get_topology_desc("v5e:2x2", platform="tpu")


def tpu_devices(name: str, **options: Any) -> list[Any]:
    """The unattached devices of a topology such as `"v5e:2x2"`."""
    with _environment(_WITHOUT_A_TPU):
        return _topologies().get_topology_desc(name, platform="tpu", **options).devices


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def can_serialize() -> bool:
    """Whether this version of JAX can store a description of devices."""
    return hasattr(_topologies().TopologyDescription, "deserialize")


def serialize(devices: Sequence[Any]) -> bytes:
    """A description of the devices, for compiling on another machine."""
    return _topologies().TopologyDescription(list(devices)).serialize()


def deserialize(data: bytes) -> list[Any]:
    """The unattached devices that `serialize` described."""
    jax.devices()  # This loads the plugins.
    with _environment(_WITHOUT_A_TPU):
        return _topologies().TopologyDescription.deserialize(data).devices


def _topologies() -> Any:
    from jax.experimental import topologies

    return topologies
