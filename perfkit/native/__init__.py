"""Kernels built from C++ or CUDA source, called through `jax.ffi` and stored like executables."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.native._api import CompiledKernel, Kernel, compile, compile_only
    from perfkit.native._building import MissingCompilerError as MissingCompilerError

__all__ = ["CompiledKernel", "Kernel", "compile", "compile_only"]

__getattr__, __dir__ = lazy_exports(globals())
