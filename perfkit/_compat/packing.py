"""Dtypes of under 8 bits, which devices pack several to a byte."""

from typing import Any

import jax
from jax.experimental.layout import Layout


def accepting_packed(compiled: Any) -> jax.stages.Compiled:
    """`compiled`, changed so that it takes placed arrays of such dtypes.

    On JAX 0.10's CPU backend they are packed, but their layouts say that they are not. An executable that was compiled
    ahead of time compares the layouts and refuses them, where `jax.jit` runs.
    """
    executable = compiled._executable
    required = list(executable._xla_in_layouts)
    for position, layout in enumerate(required):
        if layout is None or not layout.sub_byte_element_size_in_bits:
            continue
        if list(layout.major_to_minor) != sorted(layout.major_to_minor):  # These report it rightly.
            continue
        aval = executable.in_avals[position]
        device = executable._in_shardings[position]._device_assignment[0]
        if device.platform == "cpu" and not _reports_packing(device, aval.dtype):
            required[position] = Layout(layout.major_to_minor, layout.tiling)
    executable._xla_in_layouts = required
    return compiled


def _reports_packing(device: Any, dtype: Any) -> bool:
    default = Layout.from_pjrt_layout(device.client.get_default_layout(dtype, (8,), device))
    return bool(default.sub_byte_element_size_in_bits)
