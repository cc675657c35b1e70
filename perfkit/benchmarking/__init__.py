"""Where a function's time and memory go, what lower precision costs it, and why it recompiles."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.benchmarking._benchmarks import benchmark_bfloat16, benchmark_jax_function, benchmark_precision
    from perfkit.benchmarking._lowering import jax_hlo, lower_jax_function
    from perfkit.benchmarking._measuring import block_until_ready, jax_device_memory_stats, jax_memory_stats
    from perfkit.benchmarking._profiler import CompilationProfiler

__all__ = [
    "CompilationProfiler",
    "benchmark_bfloat16",
    "benchmark_jax_function",
    "benchmark_precision",
    "block_until_ready",
    "jax_device_memory_stats",
    "jax_hlo",
    "jax_memory_stats",
    "lower_jax_function",
]

__getattr__, __dir__ = lazy_exports(globals())
