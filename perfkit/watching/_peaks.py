"""The most FLOPs a second that a device's matmuls reach: from its maker's data sheet, or else measured."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._compat import safe_compile
from perfkit.distributed import without_mesh
from perfkit.timing import Deadline, seconds_of

# In TFLOP/s without sparsity, for float32, 16-bit floats and 8-bit floats. None is a type without fast instructions.
# By default JAX multiplies float32 as TensorFloat-32 on a GPU that has it, and as bfloat16 on a TPU.
# The first pattern that is found in the device's kind counts.
_DATA_SHEETS = {
    r"\bGB200\b": (1250, 2500, 5000),
    r"\bB200\b": (1125, 2250, 4500),
    r"\bH[12]00 NVL\b": (418, 835, 1671),
    r"\bH100 PCIe\b": (378, 756, 1513),
    r"\bG?H[12]00\b": (495, 989, 1979),
    r"\bA100\b": (156, 312, None),
    r"\bA10G\b": (35, 70, None),
    r"\bA10\b": (62.5, 125, None),
    r"\bL40S\b": (183, 362, 733),
    r"\bL4\b": (60, 121, 242),
    r"\bRTX 4090$": (82.6, 165, 330),
    r"\bRTX 3090$": (35.6, 71, None),
    r"^TPU v3$": (61.5, 61.5, None),  # JAX's device is one of a chip's two cores.
    r"^TPU v4$": (275, 275, None),
    r"^TPU v5( lite|e)$": (197, 197, None),
    r"^TPU v5p?$": (459, 459, None),
    r"^TPU v6( lite|e)$": (918, 918, None),
}
_MEASURING_SECONDS = 0.5
_LONG_ENOUGH_SECONDS = 0.005  # For one product, beside which launching it does not count.
_LARGEST_SIZE = 8192


def published_peak(kind: str, dtype: str) -> float | None:
    """The peak rate of one such device, if it is in the table."""
    if "MIG" in kind or not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
        return None
    rates = next((rates for pattern, rates in _DATA_SHEETS.items() if re.search(pattern, kind)), None)
    column = {4: 0, 2: 1, 1: 2}.get(jnp.dtype(dtype).itemsize)
    if rates is None or column is None:
        return None
    rate = rates[column]
    return None if rate is None else rate * 1e12


def peak_rate(kind: str, count: int, dtype: str) -> float:
    """The peak rate of `count` devices together. A process's CPU devices share its cores, and count as one."""
    if kind == "cpu":
        count = -(-count // jax.local_device_count("cpu"))
    return count * (published_peak(kind, dtype) or measured_peak(kind, dtype))


@functools.cache
def measured_peak(kind: str, dtype: str) -> float:
    """The best rate of square matmuls on a local device of this kind, in about half a second."""
    device = jax.local_devices(backend="cpu" if kind == "cpu" else None)[0]
    wide = jnp.float32 if dtype == "bfloat16" else None  # On the CPU, only that form is fast.
    multiply = safe_compile.safe_jit(lambda x: jnp.matmul(x, x, preferred_element_type=wide))
    size = 512
    with without_mesh():
        while True:
            matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32).astype(dtype), device)
            product = functools.partial(multiply, matrix)
            seconds_of(product)  # It compiles.
            best = seconds_of(product)
            if best > _LONG_ENOUGH_SECONDS or size == _LARGEST_SIZE:
                break
            size *= 2
        deadline = Deadline(_MEASURING_SECONDS)
        while deadline.left() > best:
            best = min(best, seconds_of(product))
    return 2 * size**3 / best
