"""What can be known about the backends without starting one.

Devices that can be compiled for, but are not attached.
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
from jax._src import cloud_tpu_init, compilation_cache, hardware_utils, lib, xla_bridge
from jax._src.lib import xla_client

_PARSE_FLAGS = "from jaxlib import xla_client; xla_client.CompileOptions()"
_SECONDS_TO_PARSE = 120
_CUDA_LIBRARIES = {
    "CUDA runtime": "cuda_runtime_get_version",
    "cuDNN": "cudnn_get_version",
    "cuBLAS": "cublas_get_version",
}
_KINDS = {"cuda": "gpu", "rocm": "gpu", "gpu": "gpu", "tpu": "tpu"}


def have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def likely_default() -> str:
    """`"cpu"`, `"gpu"` or `"tpu"`."""
    if have_started():
        return _KINDS.get(jax.default_backend(), "cpu")
    if chosen := jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"]:
        return _KINDS.get(chosen.split(",")[0].strip().lower(), "cpu")
    if libtpu_file() is not None and hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "tpu"
    plugins = importlib.util.find_spec("jax_plugins")
    names = (
        " ".join(found.name for found in pkgutil.iter_modules(plugins.submodule_search_locations)) if plugins else ""
    )
    has_nvidia = "cuda" in names and hardware_utils.has_visible_nvidia_gpu()
    return "gpu" if has_nvidia or ("rocm" in names and Path("/dev/kfd").exists()) else "cpu"


@functools.cache
def cuda_library_versions() -> dict[str, str]:
    """Of the libraries that the CUDA plugin loads. An executable holds the plans and algorithms that they chose."""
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
    if (given := os.environ.get("TPU_LIBRARY_PATH")) and Path(given).is_file():
        return Path(given)
    found = importlib.util.find_spec("libtpu")
    return Path(found.origin).with_name("libtpu.so") if found and found.origin else None


@functools.cache
def jaxlib_accepts(flags: tuple[str, ...]) -> bool:
    """In another process, because XLA ends the one in which it meets an unknown flag."""
    environment = {**os.environ, "XLA_FLAGS": " ".join(flags), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _PARSE_FLAGS]
    return subprocess.run(command, env=environment, capture_output=True, timeout=_SECONDS_TO_PARSE).returncode == 0


@functools.cache
def libtpu_accepts(flags: tuple[str, ...]) -> bool:
    """By the names in its file. Starting it would claim the chips, or ask the cloud what machine this is."""
    if (path := libtpu_file()) is None:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return all(contents.find(f"{flag.partition('=')[0].lstrip('-')}\0".encode()) >= 0 for flag in flags)


def reopen_jax_cache() -> None:
    """JAX looks at its cache's settings once, at its first compile."""
    compilation_cache.reset_cache()


_LAUNCH_FLAG = "--xla_tpu_use_enhanced_launch_barrier"
# Without the first three, libtpu asks the cloud's metadata service. Without the last, it takes a machine-wide lock.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def is_attached(device: Any) -> bool:
    return type(device.client).__name__ != "CompileOnlyPyClient"


def unattached_among(devices: Iterable[Any]) -> Any:
    """One of them, if they are not attached. A program's devices are all of one kind."""
    return next((None if is_attached(device) else device for device in devices), None)


def flags_on_a_tpu(flags: str) -> str:
    """`LIBTPU_INIT_ARGS` as importing JAX would leave it on a machine with TPUs."""
    is_added = _LAUNCH_FLAG not in flags and _LAUNCH_FLAG in inspect.getsource(cloud_tpu_init)
    return f"{flags} {_LAUNCH_FLAG}=true".strip() if is_added else flags


def has_started_libtpu() -> bool:
    return xla_client.pjrt_plugin_loaded("tpu") and xla_client.pjrt_plugin_initialized("tpu")


def prefer_attached_tpus() -> None:
    """libtpu starts once. On a machine with TPUs, that must be for them."""
    if hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        jax.devices()


def start_libtpu(flags: str) -> None:
    if not have_started() and not jax.config.values["jax_platforms"] and likely_default() == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Or JAX would look for TPUs.
    with _environment({**_WITHOUT_A_TPU, "LIBTPU_INIT_ARGS": flags}):
        _module().get_topology_desc("v5e:2x2", platform="tpu")


def tpu_devices(name: str, **options: Any) -> list[Any]:
    with _environment(_WITHOUT_A_TPU):
        return _module().get_topology_desc(name, platform="tpu", **options).devices


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def can_serialize() -> bool:
    return hasattr(_module().TopologyDescription, "deserialize")


def serialize(devices: Sequence[Any]) -> bytes:
    return _module().TopologyDescription(list(devices)).serialize()


def deserialize(data: bytes) -> list[Any]:
    jax.devices()  # This loads the plugins.
    with _environment(_WITHOUT_A_TPU):
        return _module().TopologyDescription.deserialize(data).devices


def _module() -> Any:
    from jax.experimental import topologies

    return topologies
