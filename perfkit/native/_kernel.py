"""`Kernel` and `CompiledKernel`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax

from perfkit import _files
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
from perfkit.native import _finding
from perfkit.native._toolchains import Job


def device_for(backend: str, device_id: int) -> Any:
    if type(device_id) is not int:
        raise TypeError(f"device_id must be an integer, not {device_id!r}.")
    try:
        devices = jax.local_devices(backend=backend)
    except RuntimeError:
        advice = ' Run pip install "jax[cuda13]" on a machine with one, or use compile_only.' * (backend == "cuda")
        raise BuildError(f"JAX has no {'NVIDIA GPU' if backend == 'cuda' else 'CPU backend'} here.{advice}") from None
    if not 0 <= device_id < len(devices):
        raise ValueError(f"device_id={device_id} is out of range: this process has {len(devices)} {backend} devices.")
    return devices[device_id]


def capability_of(device: Any) -> int:
    return int(device.compute_capability.replace(".", ""))


class Kernel:
    """A native function that JAX can call. `compile` and `CompiledKernel.load` make one.

    Attributes:
        name: The handler's name in the source.
    """

    def __init__(self, name: str, device: Any, origin: Job | Artifact) -> None:
        """A `Job` is looked up or built by the first call."""
        self.name, self._device, self._origin = name, device, origin

    def _artifact(self) -> Artifact:
        if isinstance(self._origin, Job):
            self._origin = _finding.obtain(self._origin, is_loaded=True)
        return self._origin

    def __call__(self, /, *arrays: Any, out: Any, **attributes: Any) -> Any:
        """Run it, or add it to the program that is being traced. Under `jax.vmap` it runs once for each element.

        Args:
            arrays: The handler's arguments.
            out: A `jax.ShapeDtypeStruct` or an array for the result's shape and dtype, or a pytree of them.
            attributes: The handler's attributes. A Python float is a `double` and an int an `int64_t`; for other
                types pass NumPy scalars, such as `np.float32(0.1)`.
        """
        tree: Any
        shapes, tree = jax.tree.flatten(out)
        if not shapes or not all(hasattr(shape, "shape") and hasattr(shape, "dtype") for shape in shapes):
            raise TypeError(f"out must be a jax.ShapeDtypeStruct, an array, or a pytree of them, not {out!r}.")
        if (other := tracing.unattached_device()) is not None and other.platform != self._device.platform:
            raise BuildError(f"{self.name} is built for a {self._device.platform.upper()}, not a {other.device_kind}.")
        call = jax.ffi.ffi_call(build_call_name(self._artifact().manifest), shapes, vmap_method="sequential")
        with jax.default_device(self._device) if tracing.is_top_level() else contextlib.nullcontext():
            return tree.unflatten(call(*arrays, **attributes))

    def __deepcopy__(self, _: Any) -> "Kernel":
        return self

    def __repr__(self) -> str:
        return f"<perfkit.native.Kernel {self.name}>"

    def _perfkit_fingerprint(self) -> Any:
        """Without the compiler, so that a machine that has none can resume. Loading checks the headers again."""
        manifest = self._artifact().manifest
        return self.name, manifest.request.signature, manifest.request.options, manifest.calling["files"]


class CompiledKernel:
    """CUDA source, built for one compute capability. `compile_only` and `open` make one.

    Attributes:
        name: The handler's or the `__global__` function's name.
        compute_capability: Such as 90.
        has_handler: Whether JAX can call it.
        binary: A shared library that holds the handler and its device code, or without a handler a cubin.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, request = artifact, artifact.manifest.request
        self.name = request.function.removeprefix(BUILD_PREFIX)
        self.compute_capability = int(request.hardware["compute capability"])
        self.has_handler = bool(artifact.manifest.calling["has_handler"])
        self.binary = artifact.blob.data()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, signed, to the file `path`."""
        sealed = seal_manifest(self._artifact.manifest, current_key())
        _files.write(Path(path).expanduser(), sealed + b"\n" + self._artifact.blob.data())

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, trust: bool = False) -> "CompiledKernel":
        """Read what `save` wrote. `trust=True` also reads another signer's file, which is native code.

        Raises:
            FileNotFoundError: There is no such file.
            CorruptArtifactError: It is damaged, or holds something else.
            CacheError: It was signed with another key.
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
        """The kernel for one of this process's GPUs, which must have the capability that it was built for."""
        _finding.check_handler(self._artifact)
        device = device_for("cuda", device_id)
        if changes := changes_between(self._artifact.manifest.request.hardware, build_target(capability_of(device))):
            raise CacheError(f"{self.name} was built for another target: {'; '.join(changes)}.")
        _finding.load(self._artifact)
        return Kernel(self.name, device, use_build(self._artifact))

    def __repr__(self) -> str:
        return f"<perfkit.native.CompiledKernel {self.name} for sm_{self.compute_capability}>"
