"""One function, lowered, compiled and run on copies of its state.

What XLA and the devices say of themselves, as plain data.
"""

import functools
import numbers
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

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
from perfkit.step import TrialInputs, engine_of, program_of
from perfkit.tuning import function_name


@dataclass(frozen=True)
class Experiment:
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

    def run(self, cast: Callable[[Call], list[Any]] | None = None) -> tuple[Benchmark, list[Any]]:
        """The report, and if the arrays are `cast` first, the first run's outputs on the host."""
        function, args, kwargs = _lowering.compilable(self.function, self.args, self.jit_kwargs, self.call_kwargs)
        engine, leading = engine_of(function)
        call = engine.flatten((*leading, *args), kwargs)
        for position, array in enumerate(call.arrays):
            if isinstance(array, jax.Array) and not isinstance(array, jax.Ref) and array.is_deleted():
                raise ValueError(f"The argument {call.label_of(position)} has been deleted, as by a donation.")
        if cast is not None:
            call.arrays[:] = cast(call)
        jax.block_until_ready(call.arrays)
        if self.clear_caches:
            jax.clear_caches()

        before, phases = jax_device_memory_stats(), timing.Phases()
        with phases("lowering"):
            trace, specs = program_of(engine, call)
        if executables.uses_refs(trace.lowered):
            raise TypeError(f"{engine.step.name} cannot be benchmarked, as every run would change its jax.Ref.")
        with phases("compilation"):
            if self.clear_caches:
                compiled = executables.compile_afresh(trace.lowered)[0]
            else:
                compiled = safe_compile.compile_safely(trace.lowered)

        rehearsal = TrialInputs(call, specs)

        def next_run() -> Callable[[], Any]:
            return functools.partial(_run, compiled, jax.block_until_ready(rehearsal.inputs(trace)))

        first = next_run()
        with phases("first_execution"):
            outputs = jax.block_until_ready(first())
        outputs = [_on_host(output) for output in outputs if cast is not None]
        samples = [timing.seconds_of(next_run()) for _ in range(self.warmup + self.iterations)][self.warmup :]

        quantiles = zip(
            ("median", "min", "max", "p10", "p90"), np.percentile(samples, [50, 0, 100, 10, 90]), strict=True
        )
        warm = {f"warm_{name}": float(seconds) for name, seconds in quantiles}
        text, devices = trace.lowered.as_text(), executables.devices_of(compiled)
        return Benchmark(
            function=_name(self.function),
            platform=platform.platform(),
            jax=jax.__version__,
            backend=devices[0].platform,
            devices=[str(device) for device in jax.devices(devices[0].platform)],
            iterations=int(self.iterations),
            warmup=int(self.warmup),
            timings_s={**phases.seconds, "cold_total": sum(phases.seconds.values()), **warm},
            memory_bytes=jax_memory_stats(compiled),
            device_memory_stats={"before": before, "after": jax_device_memory_stats()},
            cost_analysis=costs(compiled),
            hlo={
                "characters": len(text),
                "lines": len(text.splitlines()),
                **({"text": text} if self.include_hlo else {}),
            },
        ), outputs


def _run(compiled: jax.stages.Compiled, inputs: list[Any]) -> Any:
    outputs = compiled(*inputs)
    if not outputs:  # Then its effects are all that there is to wait for.
        jax.effects_barrier()
    return outputs


def _on_host(output: Any) -> np.ndarray | None:
    """None for what has no rounding error. Of an array that spans processes, this process's part."""
    if not jax.dtypes.issubdtype(output.dtype, np.inexact):
        return None
    if output.is_fully_addressable or output.is_fully_replicated:
        return np.array(output)
    return np.stack([np.asarray(shard.data) for shard in output.addressable_shards])


def _name(function: Any) -> str:
    return name if isinstance(name := getattr(function, "__qualname__", None), str) else function_name(function)


T = TypeVar("T")
_PARTS = ("argument", "output", "alias", "temp")
_FIELDS = (
    *(f"{part}_size_in_bytes" for part in (*_PARTS, "generated_code")),
    *(f"host_{part}_size_in_bytes" for part in _PARTS),
    "peak_memory_in_bytes",
)


def block_until_ready(tree: T) -> T:
    """Wait for every array in a pytree or a module, and return it."""
    return jax.block_until_ready(tree)


def jax_memory_stats(compiled: jax.stages.Compiled) -> dict[str, int | None]:
    """The compiler's figures for one device, in bytes, with None for those that it does not give.

    On the CPU, where XLA's own peak leaves out temporaries, the peak is arguments + outputs - aliased + temporaries.
    """
    if not callable(getattr(compiled, "memory_analysis", None)):
        raise TypeError(f"jax_memory_stats takes what lower(...).compile() returns, not a {type(compiled).__name__}.")
    sizes = compiled.memory_analysis()
    stats = {name: None if (size := getattr(sizes, name, None)) is None else int(size) for name in _FIELDS}
    is_on_cpu = isinstance(compiled, jax.stages.Compiled) and executables.devices_of(compiled)[0].platform == "cpu"
    if is_on_cpu and stats["temp_size_in_bytes"]:
        stats["peak_memory_in_bytes"] = max(stats["peak_memory_in_bytes"] or 0, memory_bytes_of(compiled) or 0)
    return stats


def jax_device_memory_stats() -> dict[str, dict[str, int] | None]:
    """The allocator's counters for each of this process's devices, or None for one that keeps none, such as a CPU."""
    found = {str(device): device.memory_stats() for device in jax.local_devices()}
    return {
        device: None if stats is None else {k: int(v) for k, v in stats.items() if isinstance(v, numbers.Integral)}
        for device, stats in found.items()
    }


def costs(compiled: jax.stages.Compiled) -> dict[str, Any]:
    return {name: float(value) for name, value in (compiled.cost_analysis() or {}).items()}
