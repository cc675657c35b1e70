"""The public functions and classes of `perfkit.native`.

`compile` and `compile_only` check their arguments, and ask `_lookup.py` for a build. A `Kernel` calls a build through
`jax.ffi`. A `CompiledKernel` holds one for a GPU that need not be present, and can be saved.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import jax

from perfkit import _files, _report
from perfkit._compat import tracing
from perfkit.cache import (
    BUILD_PREFIX,
    HOW_TO_TRUST,
    Artifact,
    Blob,
    LoadError,
    NewerFormatError,
    StrangerError,
    build_call_name,
    build_target,
    changes_between,
    check_trust,
    current_key,
    read_sealed_file,
    seal_manifest,
    use_build,
)
from perfkit.errors import BuildError, CacheError, CorruptArtifactError
from perfkit.native._building import BuildSpec, MissingCompilerError
from perfkit.native._lookup import build_details, check_handler, find_or_build, register

MAX_SOURCE_LENGTH = 2**24
MAX_OPTIONS = 1024
_NAME = re.compile(r"[A-Za-z_]\w{0,199}", re.ASCII)


def compile(
    source: str,
    kernel_name: str,
    *,
    device_id: int = 0,
    options: Iterable[str] = (),
    language: Literal["c++", "cuda"] = "c++",
) -> "Kernel":
    """Build an XLA FFI handler, or find its build in memory, in the restored checkpoint or in the disk cache.

    It may be called while a step is traced, and so within a function that `perfkit.autotune` tunes.

    Args:
        source: Defines the handler with `XLA_FFI_DEFINE_HANDLER_SYMBOL`. For CUDA, it launches on XLA's stream.
        kernel_name: The handler's name.
        device_id: Which of this process's CPU devices or GPUs to build for, and to run on outside a trace.
        options: The compiler's arguments, such as `["-DTILE=64"]`, after the defaults of C++17, `-O3` and FMA.
        language: `"c++"` or `"cuda"`.

    Returns:
        The kernel, ready to be called.

    Raises:
        BuildError: The compiler or the device is missing, or the build fails. It holds the diagnostics.
        TypeError: An argument has the wrong type.
        ValueError: The name, an option, `device_id` or `language` is invalid.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit import native
        >>> SOURCE = '''
        ... #include "xla/ffi/api/ffi.h"
        ... namespace ffi = xla::ffi;
        ... using Floats = ffi::Buffer<ffi::F32>;
        ... static ffi::Error Scale(Floats x, ffi::Result<Floats> y) {
        ...   for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = FACTOR * x.typed_data()[i];
        ...   return ffi::Error::Success();
        ... }
        ... XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
        ... '''
        >>> kernel = native.compile(SOURCE, "scale", options=["-DFACTOR=3"])
        >>> x = jnp.ones(2)
        >>> kernel(x, out=x).tolist()
        [3.0, 3.0]
    """
    if language not in ("c++", "cuda"):
        raise ValueError(f"language={language!r} is not valid. Use 'c++' or 'cuda'.")
    spec = _checked_spec(source, kernel_name, options)
    if language == "cuda":
        device = _device_for("cuda", device_id)
        spec = spec._replace(capability=_capability_of(device))
    else:
        device = _device_for("cpu", device_id)
    can_wait = _is_in_a_modules_body(sys._getframe(1))
    try:
        return Kernel(kernel_name, device, find_or_build(spec, must_load=True, can_wait=can_wait))
    except MissingCompilerError as error:
        if not can_wait:
            raise
        _report.log.warning("%s Its first call fails, unless a checkpoint that has it is restored before.", error)
        return Kernel(kernel_name, device, spec)


def compile_only(
    source: str, kernel_name: str, *, compute_capability: int, options: Iterable[str] = ()
) -> "CompiledKernel":
    """Build CUDA source for GPUs that need not be present, or find its build as `compile` does.

    Args:
        source: Defines an XLA FFI handler, or if it includes nothing from `xla/ffi`, a bare `__global__` function.
        kernel_name: Its name.
        compute_capability: Such as 80 for an A100, or 90 for an H100.
        options: As in `compile`.

    Returns:
        The build, which can be saved, or loaded on such a GPU.

    Raises:
        BuildError: nvcc is missing, or the build fails. It holds the diagnostics.
        TypeError: An argument has the wrong type.
        ValueError: The name, an option or `compute_capability` is invalid.

    Example:
        The last two lines need nvcc.

        >>> from perfkit import native
        >>> source = "__global__ void fill(float* x) { x[threadIdx.x] = 1; }"
        >>> built = native.compile_only(source, "fill", compute_capability=90)  # doctest: +SKIP
        >>> built.compute_capability, built.has_handler  # doctest: +SKIP
        (90, False)
    """
    spec = _checked_spec(source, kernel_name, options)
    if type(compute_capability) is not int or not 10 <= compute_capability < 1000:
        raise ValueError(f"compute_capability={compute_capability!r} must be an integer, such as 90 for 9.0.")
    return CompiledKernel(find_or_build(spec._replace(capability=compute_capability), must_load=False))


class Kernel:
    """A native function that JAX can call. `compile` and `CompiledKernel.load` make one.

    Attributes:
        name: The handler's name in the source.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from perfkit import native
        >>> SOURCE = '''
        ... #include "xla/ffi/api/ffi.h"
        ... namespace ffi = xla::ffi;
        ... using Floats = ffi::Buffer<ffi::F32>;
        ... static ffi::Error Scale(Floats x, ffi::Result<Floats> y) {
        ...   for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = FACTOR * x.typed_data()[i];
        ...   return ffi::Error::Success();
        ... }
        ... XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
        ... '''
        >>> kernel = native.compile(SOURCE, "scale", options=["-DFACTOR=3"])
        >>> jax.jit(lambda x: kernel(x, out=x))(jnp.ones(2)).tolist()
        [3.0, 3.0]
    """

    def __init__(self, name: str, device: Any, origin: BuildSpec | Artifact) -> None:
        """If `origin` is only a `BuildSpec`, the first call finds or makes the build."""
        self.name = name
        self._device = device
        self._origin = origin

    def _artifact(self) -> Artifact:
        if isinstance(self._origin, BuildSpec):
            self._origin = find_or_build(self._origin, must_load=True)
        return self._origin

    def __call__(self, /, *arrays: Any, out: Any, **attributes: Any) -> Any:
        """Run it, or add it to the program that is being traced. Under `jax.vmap` it runs once for each element.

        Args:
            *arrays: The handler's arguments.
            out: A `jax.ShapeDtypeStruct` or an array for the result's shape and dtype, or a pytree of them.
            **attributes: The handler's attributes. A Python float is a `double` and an int an `int64_t`; for other
                types pass NumPy scalars, such as `np.float32(0.1)`.

        Returns:
            Arrays in the structure of `out`.

        Raises:
            TypeError: `out` describes no arrays.
            BuildError: The program is for another platform, or the kernel still has no build.
        """
        tree: Any
        shapes, tree = jax.tree.flatten(out)
        if not shapes or not all(hasattr(shape, "shape") and hasattr(shape, "dtype") for shape in shapes):
            raise TypeError(f"out must be a jax.ShapeDtypeStruct, an array, or a pytree of them, not {out!r}.")
        other = tracing.unattached_device()
        if other is not None and other.platform != self._device.platform:
            raise BuildError(f"{self.name} is built for a {self._device.platform.upper()}, not a {other.device_kind}.")
        call = jax.ffi.ffi_call(build_call_name(self._artifact().manifest), shapes, vmap_method="sequential")
        with jax.default_device(self._device) if tracing.is_top_level() else contextlib.nullcontext():
            return tree.unflatten(call(*arrays, **attributes))

    def __deepcopy__(self, _: Any) -> "Kernel":
        return self

    def __repr__(self) -> str:
        return f"<perfkit.native.Kernel {self.name}>"

    def _perfkit_fingerprint(self) -> Any:
        """What a step that calls it depends on.

        The compiler is left out, so that a machine that has none can resume. Loading checks the headers again.
        """
        manifest = self._artifact().manifest
        return self.name, manifest.request.signature, manifest.request.options, build_details(manifest)["files"]


class CompiledKernel:
    """CUDA source, built for one compute capability. `compile_only` and `open` make one.

    Attributes:
        name: The handler's or the `__global__` function's name.
        compute_capability: Such as 90.
        has_handler: Whether JAX can call it.
        binary: A shared library that holds the handler and its device code, or without a handler a cubin.

    Example:
        The last three lines need nvcc.

        >>> from perfkit import native
        >>> source = "__global__ void fill(float* x) { x[threadIdx.x] = 1; }"
        >>> built = native.compile_only(source, "fill", compute_capability=90)  # doctest: +SKIP
        >>> built.save("fill.kernel")  # doctest: +SKIP
        >>> native.CompiledKernel.open("fill.kernel")  # doctest: +SKIP
        <perfkit.native.CompiledKernel fill for sm_90>
    """

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        request = artifact.manifest.request
        self.name = request.function.removeprefix(BUILD_PREFIX)
        self.compute_capability = int(request.hardware["compute capability"])
        self.has_handler = bool(build_details(artifact.manifest)["has_handler"])
        self.binary = artifact.blob.data()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, signed, to a file.

        Args:
            path: The file.

        Raises:
            OSError: The file cannot be written.
        """
        sealed = seal_manifest(self._artifact.manifest, current_key())
        _files.write(Path(path).expanduser(), sealed + b"\n" + self._artifact.blob.data())

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, trust: bool = False) -> "CompiledKernel":
        """Read what `save` wrote.

        Args:
            path: The file.
            trust: Also read another signer's file, which is native code.

        Returns:
            The build.

        Raises:
            FileNotFoundError: There is no such file.
            CorruptArtifactError: It is damaged, or holds something else.
            CacheError: It was signed with another key, or has a newer format.
        """
        check_trust(trust)
        file = Path(path).expanduser()
        try:
            manifest, data = read_sealed_file(file, current_key(), trust=trust)
            if not manifest.is_build:
                raise ValueError("it holds no native kernel")
            return cls(Artifact(manifest, Blob(manifest.binary, lambda: data), "memory"))
        except StrangerError as error:
            raise CacheError(f"{file} is native code, {error}. {HOW_TO_TRUST}") from None
        except NewerFormatError as error:
            raise CacheError(f"{file} cannot be loaded here: {error}.") from None
        except (ValueError, TypeError, LookupError, LoadError) as error:
            raise CorruptArtifactError(f"{file} is unusable: {error}.") from error

    def load(self, device_id: int = 0) -> Kernel:
        """Make it callable on one of this process's GPUs.

        Args:
            device_id: Which GPU. It must have the compute capability that the kernel was built for.

        Returns:
            The kernel.

        Raises:
            BuildError: It is a bare `__global__` function, there is no GPU, or its library does not load.
            CacheError: It was built for another compute capability, host or jaxlib.
        """
        check_handler(self._artifact)
        device = _device_for("cuda", device_id)
        changes = changes_between(self._artifact.manifest.request.hardware, build_target(_capability_of(device)))
        if changes:
            raise CacheError(f"{self.name} was built for another target: {'; '.join(changes)}.")
        register(self._artifact)
        return Kernel(self.name, device, use_build(self._artifact))

    def __repr__(self) -> str:
        return f"<perfkit.native.CompiledKernel {self.name} for sm_{self.compute_capability}>"


def _checked_spec(source: Any, name: Any, options: Any) -> BuildSpec:
    if not isinstance(source, str):
        raise TypeError(f"source must be text, not a {type(source).__name__}. Read a file with Path.read_text().")
    if len(source) > MAX_SOURCE_LENGTH:
        raise ValueError(f"source has {len(source):,} characters, and at most {MAX_SOURCE_LENGTH:,} are allowed.")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"kernel_name={name!r} must be a C identifier of at most 200 characters.")
    is_sequence = isinstance(options, Iterable) and not isinstance(options, str | dict | set)
    words = tuple(options) if is_sequence else ()
    if not is_sequence or not all(isinstance(word, str) for word in words):
        raise TypeError(f"options must be a sequence of strings, such as ['-DTILE=64'], not {options!r}.")
    if len(words) > MAX_OPTIONS or any(not word or not set(word).isdisjoint("\0\n\r") for word in words):
        raise ValueError(f"options must be at most {MAX_OPTIONS} words, none of them empty or with a line break.")
    return BuildSpec(source.removeprefix("\N{BYTE ORDER MARK}"), name, words, None)


def _is_in_a_modules_body(frame: FrameType | None) -> bool:
    """Whether `frame` is a module's body, or runs within an import.

    There a program has had no chance to restore a checkpoint.
    """
    is_direct = frame is not None and frame.f_code.co_name == "<module>"
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return is_direct or frame is not None


def _device_for(backend: str, device_id: int) -> Any:
    if type(device_id) is not int:
        raise TypeError(f"device_id must be an integer, not {device_id!r}.")
    try:
        devices = jax.local_devices(backend=backend)
    except RuntimeError:
        if backend != "cuda":
            raise BuildError("JAX has no CPU backend here.") from None
        raise BuildError(
            'JAX has no NVIDIA GPU here. Run pip install "jax[cuda13]" on a machine with one, or use compile_only.'
        ) from None
    if not 0 <= device_id < len(devices):
        raise ValueError(f"device_id={device_id} is out of range: this process has {len(devices)} {backend} devices.")
    return devices[device_id]


def _capability_of(device: Any) -> int:
    return int(device.compute_capability.replace(".", ""))
