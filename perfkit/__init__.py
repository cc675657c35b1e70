"""Training steps for Flax NNX and Equinox that resume without tracing or compiling.

The names in `__all__` are the public interface. They load on first use, so importing perfkit
imports nothing else, changes no setting and touches no file.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfkit.checkpoint._checkpointer import Checkpointer
    from perfkit.checkpoint._item import export_cache, import_cache
    from perfkit.errors import (
        CacheError,
        CacheWarning,
        CheckpointError,
        CheckpointMismatchError,
        PerfkitError,
        PerfkitWarning,
        RecompileWarning,
    )
    from perfkit.step._api import compile
    from perfkit.step._function import CompiledFunction
    from perfkit.step._status import Status

__version__ = "0.1.0"

__all__ = [
    "CacheError",
    "CacheWarning",
    "CheckpointError",
    "CheckpointMismatchError",
    "Checkpointer",
    "CompiledFunction",
    "PerfkitError",
    "PerfkitWarning",
    "RecompileWarning",
    "Status",
    "compile",
    "export_cache",
    "import_cache",
]

_HOMES = {
    "Checkpointer": "checkpoint._checkpointer",
    "CompiledFunction": "step._function",
    "Status": "step._status",
    "compile": "step._api",
    "export_cache": "checkpoint._item",
    "import_cache": "checkpoint._item",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'perfkit' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"perfkit.{_HOMES.get(name, 'errors')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
