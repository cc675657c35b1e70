"""Which devices multiply faster in bfloat16 than in float32."""

from collections.abc import Collection
from typing import Any

from perfkit.cache import cpu_features
from perfkit.distributed import default_device

_CPU_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.
_FIRST_CAPABILITY = 8  # Of NVIDIA's GPUs with bfloat16 tensor cores.


def why_bfloat16_is_no_faster(devices: Collection[Any]) -> str:
    """For `Status.reason`. Empty if the devices gain by it, as far as is known."""
    device = next(iter(devices), None) or default_device()
    major, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform == "cpu" and _CPU_INSTRUCTIONS.isdisjoint(cpu_features().lower().split()):
        cause = "this processor shows no instructions for it"
    elif device.platform == "gpu" and major.isdigit() and int(major) < _FIRST_CAPABILITY:
        cause = f"a {device.device_kind} has no tensor cores for it"
    elif device.platform == "tpu":
        cause = "a TPU multiplies in it by default"
    else:
        return ""
    return f"bfloat16 saves memory here, but makes no matmul faster, as {cause}"
