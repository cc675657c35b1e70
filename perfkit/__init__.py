"""Training steps for Flax NNX and Equinox that resume without tracing or compiling.

The names in `__all__` are the public interface. They load on first use, so importing perfkit
imports nothing else, changes no setting and touches no file.
"""

from typing import TYPE_CHECKING, Any

from perfkit._lazy import lazy_exports
from perfkit._version import __version__ as __version__

if TYPE_CHECKING:
    from perfkit import benchmarking, cache, kernels, native, tuning, xla
    from perfkit.checkpoint import Checkpointer, Ledger, export_cache, import_cache
    from perfkit.compiler import Rewrite
    from perfkit.distributed import DistributedUtils, Prefetcher, prefetch, shard, shard_batch, shard_map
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
    from perfkit.memory import remat, value_and_grad
    from perfkit.step import CompiledFunction, Status, compile, ejit
    from perfkit.tuning import autotune
    from perfkit.watching import ModuleProfile, Monitor, Profile, profile
    from perfkit.weights import WeightsReport, load_weights, save_weights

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
    "Ledger",
    "MemoryBudgetError",
    "ModuleProfile",
    "Monitor",
    "PerfkitError",
    "PerfkitWarning",
    "Prefetcher",
    "Profile",
    "RankError",
    "RecompileWarning",
    "RematWarning",
    "Rewrite",
    "StaleExecutableError",
    "Status",
    "TuningError",
    "TuningWarning",
    "WeightsReport",
    "autotune",
    "benchmarking",
    "cache",
    "compile",
    "ejit",
    "export_cache",
    "import_cache",
    "kernels",
    "load_weights",
    "native",
    "prefetch",
    "profile",
    "remat",
    "save_weights",
    "shard",
    "shard_batch",
    "shard_map",
    "tuning",
    "value_and_grad",
    "xla",
]

_load, __dir__ = lazy_exports(globals())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'perfkit' has no attribute {name!r}")
    from perfkit._compat.python import collector_paused

    with collector_paused():  # A full collection in the middle takes longer than the imports.
        return _load(name)
