"""Attention and a loss that need less time and memory than the stock ones. They tune only when asked."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.kernels._attention import attention, tiled_attention
    from perfkit.kernels._cross_entropy import linear_cross_entropy
    from perfkit.kernels._kernel import KERNEL_ENGINE, config_for, field_of_configs, widened
    from perfkit.kernels._nnx_attention import nnx_attention
    from perfkit.kernels._precision import narrowing_kernels

__all__ = ["attention", "linear_cross_entropy", "nnx_attention"]

__getattr__, __dir__ = lazy_exports(globals())
