"""Built native kernels as artifacts, and making them known to XLA.

A build is a shared library. Programs call it by a name that holds the digest of all that it was made from, so the
names in an executable's manifest say which builds must be registered before that can load.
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
from typing import Any

import jax
import jaxlib

from perfkit import _report, _text
from perfkit.cache import _disk, _manifest, _target
from perfkit.cache._artifacts import Artifact, Blob, EvictedError, LoadError
from perfkit.cache._manifest import BUILD_PREFIX, Binary, Manifest, Request
from perfkit.cache._settings import cache_directory, is_cache_enabled
from perfkit.cache._stores import PROCESS_STORE, DiskStore

BUILD_ENTRY_POINT = "perfkit_handler"
_CALL_NAME = re.compile(r"perfkit_([0-9a-f]{32})_(\w+)")
_MAX_CANDIDATES = 256

_lock = threading.Lock()
_registered: dict[str, Artifact] = {}  # By call name, for good, as XLA forgets no handler.


def build_target(capability: int | str | None) -> dict[str, str]:
    """For the CPU, or for the GPUs of a compute capability."""
    if capability is None:
        return {"jaxlib": jaxlib.__version__, "CPU features": _target.cpu_features()}
    host = f"{platform.system()} {platform.machine()}"
    return {"jaxlib": jaxlib.__version__, "host": host, "compute capability": str(capability)}


def digest_file(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # As on a machine that has the checkpoint, but not the sources.
        return None


def make_build(request: Request, data: bytes, files: Mapping[str, str | None], has_handler: bool) -> Artifact:
    """`files` are the digests of the headers and other inputs that the request names only by their paths."""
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
    manifest = Manifest(request, binary, None, {"files": dict(files), "has_handler": has_handler})
    return Artifact(manifest, Blob(binary, lambda: data), "memory")


def build_call_name(manifest: Manifest) -> str:
    return f"perfkit_{manifest.binary.program[:32]}_{manifest.request.function.removeprefix(BUILD_PREFIX)}"


def changed_build_input(manifest: Manifest, *, must_exist: bool = False) -> str | None:
    found = ((path, digest, digest_file(path)) for path, digest in manifest.calling["files"].items())
    return next((path for path, then, now in found if now != then and (must_exist or now is not None)), None)


@contextlib.contextmanager
def build_store_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _report.fallback(
            f"perfkit cannot keep native kernels in its disk cache: {error}. Checkpoints still carry them.",
            cause="builds on disk",
        )


def build_store() -> DiskStore | None:
    with build_store_faults():
        if is_cache_enabled():
            return DiskStore(cache_directory(), _manifest.current_key())
    return None


def stored_builds(function: str, pattern: str) -> Iterator[Artifact]:
    """Intact ones, from memory and then from disk. `pattern` narrows the latter."""
    yield from (held for held in PROCESS_STORE.artifacts() if held.manifest.request.function == function)
    if (store := build_store()) is None:
        return
    with build_store_faults():
        for artifact in store.find(function, pattern, _MAX_CANDIDATES):
            try:
                artifact.blob.data()
            except LoadError as error:
                artifact.discard()
                if not isinstance(error, EvictedError):
                    _report.fallback(
                        f"{function} must be built again, as its copy in the disk cache is unusable: {error}."
                    )
            else:
                yield artifact


def use_build(artifact: Artifact) -> Artifact:
    """Later checkpoints carry it."""
    if artifact.source == "disk" and (store := build_store()) is not None:
        store.touch(artifact)
    artifact.source = "memory"
    return PROCESS_STORE.add(artifact)


def register_build(artifact: Artifact) -> str:
    """Returns the name to call it by. This runs the library's code, and raises `LoadError` if that fails."""
    binary, name = artifact.manifest.binary, build_call_name(artifact.manifest)
    with _lock:
        if name not in _registered:
            try:
                with _disk.marked(binary.sha256), _same_arithmetic():
                    entry = getattr(_open_library(artifact.blob.data()), BUILD_ENTRY_POINT)
                    entry.restype = ctypes.c_void_p
                    jax.devices()  # Until the backends have started, JAX only notes a handler, and hides its faults.
                    capsule = jax.ffi.pycapsule(ctypes.c_void_p(entry()))
                    jax.ffi.register_ffi_target(name, capsule, platform="CUDA" if binary.platform == "gpu" else "cpu")
            except (OSError, AttributeError, RuntimeError) as error:
                raise LoadError(f"{artifact.manifest.request.function} cannot be loaded: {error}") from error
            _registered[name] = artifact
    return name


@contextlib.contextmanager
def _same_arithmetic() -> Iterator[None]:
    """Loading a library that was linked with -ffast-math would make this thread flush subnormal numbers to zero."""
    process, saved = ctypes.CDLL(None), ctypes.create_string_buffer(1024)
    process.fegetenv(saved)
    try:
        yield
    finally:
        process.fesetenv(saved)


def _open_library(data: bytes) -> ctypes.CDLL:
    """From the very bytes that were checked. A file could be swapped meanwhile, or lie where nothing may run."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create("perfkit kernel")  # Never closed: the loader knows a library by its path.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    with tempfile.TemporaryDirectory(prefix="perfkit-") as directory:
        (path := Path(directory) / "kernel.so").write_bytes(data)
        return ctypes.CDLL(str(path))


def has_builds() -> bool:
    return bool(_registered)


def builds_called_in(program: Any) -> list[str]:
    """The builds that a jaxpr calls. Each name stands for all that its build was made from."""
    return sorted({found[0] for found in _CALL_NAME.finditer(str(program))}) if has_builds() else []


def called_by(custom_calls: Iterable[str]) -> dict[str, Artifact | None]:
    """The builds that a program calls, by name, with None for one that is nowhere to be found."""
    return {name: _find(name, *match.groups()) for name in custom_calls if (match := _CALL_NAME.fullmatch(name))}


def _find(name: str, program: str, kernel: str) -> Artifact | None:
    if name in _registered:
        return _registered[name]
    candidates = stored_builds(BUILD_PREFIX + kernel, _manifest.name_pattern(program=program))
    return next((artifact for artifact in candidates if build_call_name(artifact.manifest) == name), None)


def load_executable(blob: Blob, lowered: Any = None, on_start: Callable[[], None] = lambda: None) -> Any:
    """`blob.load`, after registering the native kernels that it calls. Raises `LoadError`."""
    for name, artifact in called_by(blob.binary.custom_calls).items():
        if artifact is None:
            raise EvictedError(f"it calls the native kernel {name.split('_', 2)[2]}, which is no longer stored")
        if changed := changed_build_input(artifact.manifest):
            raise EvictedError(f"its native kernel was built from {changed}, which has changed")
        register_build(use_build(artifact))
    return blob.load(lowered, on_start)
