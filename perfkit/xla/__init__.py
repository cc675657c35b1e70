"""Compiler flags, and small helpers around `perfkit.compile`."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.distributed import DistributedUtils
    from perfkit.xla._compilation import MemoryEfficientCompilation, SmartCompilation
    from perfkit.xla._flags import apply_xla_flags, get_xla_flags
    from perfkit.xla._optimizer import XLAOptimizer

__all__ = [
    "DistributedUtils",
    "MemoryEfficientCompilation",
    "SmartCompilation",
    "XLAOptimizer",
    "apply_xla_flags",
    "get_xla_flags",
]

__getattr__, __dir__ = lazy_exports(globals())
