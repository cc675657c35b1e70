"""Built native kernels as artifacts, and registering them with XLA.

A build is a shared library. Programs call it by a name that holds the digest of all that it was made from, so the
names in an executable's manifest say which builds must be registered before that can load. `load_executable` does
both, and is how every stored executable is loaded.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

import jax
import jaxlib

from perfkit import _report, _text
from perfkit.cache import _disk, _manifest, _target
from perfkit.cache._artifacts import Artifact, Blob, EvictedError, LoadError
from perfkit.cache._manifest import BUILD_PREFIX, Binary, Manifest, Request
from perfkit.cache._settings import cache_directory, is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE, DiskStore

BUILD_ENTRY_POINT = "perfkit_handler"  # The function in every build that returns its FFI handler.
_CALL_NAME = re.compile(r"perfkit_(?P<program>[0-9a-f]{32})_(?P<kernel>\w+)")
_MAX_CANDIDATES = 256
_FENV_BYTES = 1024  # More than any platform's `fenv_t` takes.

_lock = threading.Lock()
_registered: dict[str, Artifact] = {}  # By call name. Nothing is removed, as XLA forgets no handler.


class BuildCalling(TypedDict):
    """A build's `Manifest.calling`."""

    files: dict[str, str | None]  # Digests of the headers and other inputs that the request names only by path.
    has_handler: bool


# Executables that call builds


def load_executable(blob: Blob, lowered: Any = None, on_start: Callable[[], None] = lambda: None) -> Any:
    """`blob.load`, after registering the native kernels that it calls. Raises `LoadError`."""
    for name, build in called_by(blob.binary.custom_calls).items():
        if build is None:
            _, _, kernel = name.split("_", 2)
            raise EvictedError(f"it calls the native kernel {kernel}, which is no longer stored")
        changed = changed_build_input(build.manifest)
        if changed:
            raise EvictedError(f"its native kernel was built from {changed}, which has changed")
        register_build(use_build(build))
    return blob.load(lowered, on_start)


def called_by(custom_calls: Iterable[str]) -> dict[str, Artifact | None]:
    """The builds among a program's custom calls, by name, with None for one that is nowhere to be found."""
    builds = {}
    for name in custom_calls:
        match = _CALL_NAME.fullmatch(name)
        if match is not None:
            builds[name] = _find_build(name, match["program"], match["kernel"])
    return builds


def builds_called_in(program: Any) -> list[str]:
    """The names of the builds that a jaxpr calls. Each stands for all that its build was made from."""
    if not has_builds():
        return []
    return sorted({match[0] for match in _CALL_NAME.finditer(str(program))})


def has_builds() -> bool:
    """Whether this process has registered any build."""
    return bool(_registered)


def _find_build(name: str, program: str, kernel: str) -> Artifact | None:
    if name in _registered:
        return _registered[name]
    for artifact in stored_builds(BUILD_PREFIX + kernel, _manifest.name_pattern(program=program)):
        if build_call_name(artifact.manifest) == name:
            return artifact
    return None


# Describing a build


def make_build(request: Request, data: bytes, files: Mapping[str, str | None], has_handler: bool) -> Artifact:
    """The artifact for a shared library that was just built. `files` is as in `BuildCalling`."""
    binary = Binary(
        sha256=hashlib.sha256(data).hexdigest(),
        size=len(data),
        program=_text.digest_of(request.key, files),
        platform="gpu" if "compute capability" in request.hardware else "cpu",
        devices=[],
        custom_calls=[],
        has_callbacks=False,
        inputs=0,
        outputs=0,
        memory_bytes=None,
    )
    calling = BuildCalling(files=dict(files), has_handler=has_handler)
    return Artifact(Manifest(request, binary, None, calling), Blob(binary, lambda: data), "memory")


def build_target(capability: int | str | None) -> dict[str, str]:
    """The target of a build for the GPUs of a compute capability, or with None for the CPU."""
    if capability is None:
        return {"jaxlib": jaxlib.__version__, "CPU features": _target.cpu_features()}
    host = f"{platform.system()} {platform.machine()}"
    return {"jaxlib": jaxlib.__version__, "host": host, "compute capability": str(capability)}


def build_call_name(manifest: Manifest) -> str:
    """The name that programs call a build by."""
    kernel = manifest.request.function.removeprefix(BUILD_PREFIX)
    return f"perfkit_{manifest.binary.program[:32]}_{kernel}"


def changed_build_input(manifest: Manifest, *, must_exist: bool = False) -> str | None:
    """The path of a file that has changed since the build was made. A missing one counts only with `must_exist`."""
    calling: BuildCalling = manifest.calling
    for path, stored_digest in calling["files"].items():
        digest = digest_file(path)
        if digest is None and not must_exist:
            continue
        if digest != stored_digest:
            return path
    return None


def digest_file(path: str) -> str | None:
    """The SHA-256 of a file, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # As on a machine that has the checkpoint, but not the sources.
        return None


# Storing builds


def stored_builds(function: str, pattern: str) -> Iterator[Artifact]:
    """A kernel's intact builds, from memory and then from disk. `pattern` narrows only the latter."""
    for artifact in PROCESS_STORE.artifacts():
        if artifact.manifest.request.function == function:
            yield artifact
    store = build_store()
    if store is None:
        return
    with build_store_faults():
        for artifact in store.find(function, pattern, _MAX_CANDIDATES):
            try:
                artifact.blob.data()
            except EvictedError:
                artifact.discard()
            except LoadError as error:
                artifact.discard()
                _report.fallback(f"{function} must be built again, as its copy in the disk cache is unusable: {error}.")
            else:
                yield artifact


def use_build(artifact: Artifact) -> Artifact:
    """Put a build to use, so that later checkpoints carry it."""
    if artifact.source == "disk":
        store = build_store()
        if store is not None:
            store.touch(artifact)
    artifact.source = "memory"
    return PROCESS_STORE.add(artifact)


def build_store() -> DiskStore | None:
    """The disk cache, unless it is off or unusable."""
    with build_store_faults():
        if is_cache_enabled():
            return DiskStore(cache_directory(), _manifest.current_key())
    return None


@contextlib.contextmanager
def build_store_faults() -> Iterator[None]:
    """Turn a fault of the disk cache into a warning."""
    try:
        yield
    except (OSError, ValueError) as error:
        _report.fallback(
            f"perfkit cannot keep native kernels in its disk cache: {error}. Checkpoints still carry them.",
            cause="builds on disk",
        )


# Registering a build


def register_build(artifact: Artifact) -> str:
    """Make a build known to XLA, and return the name to call it by.

    This runs the library's code, and raises `LoadError` if that fails.
    """
    name = build_call_name(artifact.manifest)
    with _lock:
        if name not in _registered:
            try:
                with _disk.crash_protection(artifact.manifest.binary.sha256), _keeping_the_floating_point_mode():
                    _register_handler(name, artifact)
            except (OSError, AttributeError, RuntimeError) as error:
                raise LoadError(f"{artifact.manifest.request.function} cannot be loaded: {error}") from error
            _registered[name] = artifact
    return name


def _register_handler(name: str, artifact: Artifact) -> None:
    get_handler = getattr(_open_library(artifact.blob.data()), BUILD_ENTRY_POINT)
    get_handler.restype = ctypes.c_void_p
    jax.devices()  # Until the backends have started, JAX only notes a handler, and hides its faults.
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(get_handler()))
    ffi_platform = "CUDA" if artifact.manifest.binary.platform == "gpu" else "cpu"
    jax.ffi.register_ffi_target(name, capsule, platform=ffi_platform)


@contextlib.contextmanager
def _keeping_the_floating_point_mode() -> Iterator[None]:
    """Loading a library that was linked with -ffast-math would make this thread flush subnormal numbers to zero."""
    process = ctypes.CDLL(None)
    saved = ctypes.create_string_buffer(_FENV_BYTES)
    process.fegetenv(saved)
    try:
        yield
    finally:
        process.fesetenv(saved)


def _open_library(data: bytes) -> ctypes.CDLL:
    """Load the very bytes that were checked. The cache's file could be swapped meanwhile, or be on a noexec mount."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create("perfkit kernel")  # Never closed: the loader knows a library by its path.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    with tempfile.TemporaryDirectory(prefix="perfkit-") as directory:
        path = Path(directory) / "kernel.so"
        path.write_bytes(data)
        return ctypes.CDLL(str(path))
