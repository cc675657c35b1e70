"""Measuring one function: an `Experiment` lowers, compiles and runs it on copies of its arguments.

The functions after it read what XLA and the devices say about memory, as plain data.
"""

import functools
import numbers
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from perfkit import timing
from perfkit._checks import check_choice, check_count
from perfkit._compat import executables, safe_compile
from perfkit.benchmarking import _lowering
from perfkit.benchmarking._lowering import Keywords
from perfkit.benchmarking._reports import Benchmark
from perfkit.cache import memory_bytes_of
from perfkit.state import Call
from perfkit.step import TrialRunner, engine_of, program_of
from perfkit.tuning import function_name

T = TypeVar("T")
_WARM_PERCENTILES = {"warm_median": 50, "warm_min": 0, "warm_max": 100, "warm_p10": 10, "warm_p90": 90}
_MEMORY_FIELDS = (
    "argument_size_in_bytes",
    "output_size_in_bytes",
    "alias_size_in_bytes",
    "temp_size_in_bytes",
    "generated_code_size_in_bytes",
    "host_argument_size_in_bytes",
    "host_output_size_in_bytes",
    "host_alias_size_in_bytes",
    "host_temp_size_in_bytes",
    "peak_memory_in_bytes",
)


class ExperimentResult(NamedTuple):
    """An experiment's report, and the outputs of its first run if they are to be compared."""

    report: Benchmark
    outputs: list[np.ndarray | None]


@dataclass(frozen=True)
class Experiment:
    """A function, its arguments and the options of a benchmark, which `benchmark_jax_function` describes."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    iterations: int
    warmup: int
    clear_caches: bool
    include_hlo: bool
    jit_kwargs: Keywords
    call_kwargs: Keywords

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations, 1)
        check_count("warmup", self.warmup, 0)
        check_choice("clear_caches", self.clear_caches, (True, False))
        check_choice("include_hlo", self.include_hlo, (True, False))

    def run(self, cast: Callable[[Call], list[Any]] | None = None) -> ExperimentResult:
        """Run the benchmark. With `cast`, its arrays replace the arguments', and the first outputs are kept."""
        function, args, kwargs = _lowering.compilable(self.function, self.args, self.jit_kwargs, self.call_kwargs)
        engine, leading = engine_of(function)
        call = engine.flatten((*leading, *args), kwargs)
        _check_not_deleted(call)
        if cast is not None:
            call.arrays[:] = cast(call)
        jax.block_until_ready(call.arrays)
        if self.clear_caches:
            jax.clear_caches()

        stats_before = jax_device_memory_stats()
        phases = timing.Phases()
        with phases("lowering"):
            trace, specs = program_of(engine, call)
        if executables.uses_refs(trace.lowered):
            raise TypeError(f"{engine.step.name} cannot be benchmarked, as every run would change its jax.Ref.")
        with phases("compilation"):
            compiled = self._compile(trace.lowered)

        trial_inputs = TrialRunner(call, specs)

        def next_run() -> Callable[[], Any]:
            return functools.partial(_run, compiled, jax.block_until_ready(trial_inputs.inputs(trace)))

        first = next_run()
        with phases("first_execution"):
            outputs = jax.block_until_ready(first())
        outputs = [] if cast is None else list(map(_on_host, outputs))  # This frees the devices' copies.
        samples = [timing.seconds_of(next_run()) for _ in range(self.warmup + self.iterations)]

        timings = _timings(phases, samples[self.warmup :])
        return ExperimentResult(self._report(trace.lowered, compiled, timings, stats_before), outputs)

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if not self.clear_caches:
            return safe_compile.compile_safely(lowered)
        compiled, _ = executables.compile_afresh(lowered)
        return compiled

    def _report(
        self, lowered: jax.stages.Lowered, compiled: jax.stages.Compiled, timings: dict[str, float], stats_before: Any
    ) -> Benchmark:
        text = lowered.as_text()
        hlo: dict[str, Any] = {"characters": len(text), "lines": len(text.splitlines())}
        if self.include_hlo:
            hlo["text"] = text
        backend = executables.devices_of(compiled)[0].platform
        return Benchmark(
            function=_name(self.function),
            platform=platform.platform(),
            jax=jax.__version__,
            backend=backend,
            devices=[str(device) for device in jax.devices(backend)],
            iterations=int(self.iterations),
            warmup=int(self.warmup),
            timings_s=timings,
            memory_bytes=jax_memory_stats(compiled),
            device_memory_stats={"before": stats_before, "after": jax_device_memory_stats()},
            cost_analysis=_costs(compiled),
            hlo=hlo,
        )


def block_until_ready(tree: T) -> T:
    """Wait until every array in a pytree or a module has been computed, as a timer must before it stops.

    Args:
        tree: An array, a pytree or a module. Other leaves are passed over.

    Returns:
        `tree` itself.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import block_until_ready
        >>> result = block_until_ready({"loss": jnp.ones(3).sum()})
        >>> result["loss"].is_ready()
        True
    """
    return jax.block_until_ready(tree)


def jax_memory_stats(compiled: jax.stages.Compiled) -> dict[str, int | None]:
    """Read how much memory a compiled program needs on one device, by the compiler's own figures.

    On the CPU, where XLA's own peak leaves out temporaries, the peak is arguments + outputs - aliased + temporaries.

    Args:
        compiled: What `lower(...).compile()` returns.

    Returns:
        Bytes by name, with None for a figure that the compiler does not give. The names are `peak_memory_in_bytes`,
        `generated_code_size_in_bytes`, and `argument_size_in_bytes`, `output_size_in_bytes`, `alias_size_in_bytes`
        and `temp_size_in_bytes`. The last four also come with `host_` in front.

    Raises:
        TypeError: `compiled` is not a compiled program.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import jax_memory_stats
        >>> compiled = jax.jit(jnp.sin).lower(jnp.ones(100)).compile()
        >>> jax_memory_stats(compiled)["output_size_in_bytes"]
        400
    """
    if not callable(getattr(compiled, "memory_analysis", None)):
        raise TypeError(f"jax_memory_stats takes what lower(...).compile() returns, not a {type(compiled).__name__}.")
    sizes = compiled.memory_analysis()
    stats: dict[str, int | None] = dict.fromkeys(_MEMORY_FIELDS)
    for name in _MEMORY_FIELDS:
        size = getattr(sizes, name, None)
        if size is not None:
            stats[name] = int(size)
    is_on_cpu = isinstance(compiled, jax.stages.Compiled) and executables.devices_of(compiled)[0].platform == "cpu"
    if is_on_cpu and stats["temp_size_in_bytes"]:
        stats["peak_memory_in_bytes"] = max(stats["peak_memory_in_bytes"] or 0, memory_bytes_of(compiled) or 0)
    return stats


def jax_device_memory_stats() -> dict[str, dict[str, int] | None]:
    """Read the allocator's counters, such as `bytes_in_use`, on each of this process's devices.

    Returns:
        The counters by device name, or None for a device that keeps none, such as a CPU.

    Example:
        >>> import jax
        >>> from perfkit.benchmarking import jax_device_memory_stats
        >>> list(jax_device_memory_stats()) == [str(device) for device in jax.local_devices()]
        True
    """
    return {str(device): _counters(device) for device in jax.local_devices()}


def _run(compiled: jax.stages.Compiled, inputs: list[Any]) -> Any:
    outputs = compiled(*inputs)
    if not outputs:  # Then its effects are all that there is to wait for.
        jax.effects_barrier()
    return outputs


def _on_host(output: Any) -> np.ndarray | None:
    """An output on the host, or None if it has no rounding error. If it spans processes, this process's part."""
    if not jax.dtypes.issubdtype(output.dtype, np.inexact):
        return None
    if output.is_fully_addressable or output.is_fully_replicated:
        return np.array(output)
    return np.stack([np.asarray(shard.data) for shard in output.addressable_shards])


def _check_not_deleted(call: Call) -> None:
    for position, array in enumerate(call.arrays):
        if isinstance(array, jax.Array) and not isinstance(array, jax.Ref) and array.is_deleted():
            raise ValueError(f"The argument {call.label_of(position)} has been deleted, as by a donation.")


def _timings(phases: timing.Phases, warm_samples: list[float]) -> dict[str, float]:
    timings = {**phases.seconds, "cold_total": sum(phases.seconds.values())}
    for name, percentile in _WARM_PERCENTILES.items():
        timings[name] = float(np.percentile(warm_samples, percentile))
    return timings


def _name(function: Any) -> str:
    name = getattr(function, "__qualname__", None)
    if isinstance(name, str):
        return name
    return function_name(function)


def _counters(device: Any) -> dict[str, int] | None:
    stats = device.memory_stats()
    if stats is None:
        return None
    return {name: int(value) for name, value in stats.items() if isinstance(value, numbers.Integral)}


def _costs(compiled: jax.stages.Compiled) -> dict[str, float]:
    costs = compiled.cost_analysis() or {}
    return {name: float(value) for name, value in costs.items()}
