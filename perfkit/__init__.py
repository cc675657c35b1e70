"""Training steps for Flax NNX and Equinox that resume without tracing or compiling.

The names in `__all__` are the public interface. They load on first use, so importing perfkit
imports nothing else, changes no setting and touches no file.
"""

import importlib
from typing import TYPE_CHECKING, Any

from perfkit._version import __version__ as __version__

if TYPE_CHECKING:
    from perfkit import benchmarking, cache, kernels, native, tuning, xla
    from perfkit.checkpoint._checkpointer import Checkpointer
    from perfkit.checkpoint._item import export_cache, import_cache
    from perfkit.distributed._placing import DistributedUtils, shard, shard_batch
    from perfkit.distributed._shard_map import shard_map
    from perfkit.errors import (
        BuildError,
        CacheError,
        CacheWarning,
        CheckpointError,
        CheckpointMismatchError,
        CorruptArtifactError,
        MemoryBudgetError,
        PerfkitError,
        PerfkitWarning,
        RankError,
        RecompileWarning,
        RematWarning,
        StaleExecutableError,
        TuningError,
        TuningWarning,
    )
    from perfkit.memory._microbatches import value_and_grad
    from perfkit.memory._remat import remat
    from perfkit.step._api import compile
    from perfkit.step._ejit import ejit
    from perfkit.step._function import CompiledFunction
    from perfkit.step._status import Status
    from perfkit.tuning._tunable import autotune

__all__ = [
    "BuildError",
    "CacheError",
    "CacheWarning",
    "CheckpointError",
    "CheckpointMismatchError",
    "Checkpointer",
    "CompiledFunction",
    "CorruptArtifactError",
    "DistributedUtils",
    "MemoryBudgetError",
    "PerfkitError",
    "PerfkitWarning",
    "RankError",
    "RecompileWarning",
    "RematWarning",
    "StaleExecutableError",
    "Status",
    "TuningError",
    "TuningWarning",
    "autotune",
    "benchmarking",
    "cache",
    "compile",
    "ejit",
    "export_cache",
    "import_cache",
    "kernels",
    "native",
    "remat",
    "shard",
    "shard_batch",
    "shard_map",
    "tuning",
    "value_and_grad",
    "xla",
]

_HOMES = {
    "Checkpointer": "checkpoint._checkpointer",
    "CompiledFunction": "step._function",
    "DistributedUtils": "distributed._placing",
    "Status": "step._status",
    "autotune": "tuning._tunable",
    "compile": "step._api",
    "ejit": "step._ejit",
    "export_cache": "checkpoint._item",
    "import_cache": "checkpoint._item",
    "remat": "memory._remat",
    "value_and_grad": "memory._microbatches",
    "shard": "distributed._placing",
    "shard_batch": "distributed._placing",
    "shard_map": "distributed._shard_map",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'perfkit' has no attribute {name!r}")
    if name in ("benchmarking", "cache", "kernels", "native", "tuning", "xla"):
        return importlib.import_module(f"perfkit.{name}")
    from perfkit._compat.python import collector_paused

    with collector_paused():  # A full collection in the middle takes longer than the imports.
        value = getattr(importlib.import_module(f"perfkit.{_HOMES.get(name, 'errors')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
