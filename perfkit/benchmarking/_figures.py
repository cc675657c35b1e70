"""What XLA and the devices say of themselves, as plain data."""

import numbers
from typing import Any, TypeVar

import jax

from perfkit._compat import executables
from perfkit.cache import memory_bytes_of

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
