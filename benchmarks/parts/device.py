"""The device that JAX chooses, which every other part reads from `Row.device`."""

import os
import platform

import flax
import jax
import numpy as np

import perfkit
from parts import measuring
from parts.row import Row


def describe(row: Row) -> None:
    device = jax.local_devices()[0]
    backend = device.platform
    if backend == "gpu":
        backend = "cuda" if "cuda" in device.client.platform_version else "rocm"
    capability = float(device.compute_capability) if backend == "cuda" else None
    has_bfloat16 = capability is None or capability >= 8
    row.report(
        name=device.device_kind,
        backend=backend,
        count=jax.local_device_count(),
        compute_capability=capability,
        limit_bytes=(device.memory_stats() or {}).get("bytes_limit"),
        dtype="bfloat16" if has_bfloat16 else "float32",
        runtime=" ".join(device.client.platform_version.split()),
        cores=os.cpu_count(),
        python=platform.python_version(),
        jax=jax.__version__,
        flax=flax.__version__,
        perfkit=perfkit.__version__,
        xla_flags=os.environ.get("XLA_FLAGS"),
    )
    square = measuring.normal(0, (256, 256), "float32")
    expected = np.asarray(square) @ np.asarray(square)
    row.check_at_most("matmul_error", measuring.error(square @ square, expected), measuring.BFLOAT16_TOLERANCE)
