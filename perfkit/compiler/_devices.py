"""What the device changes for a rewritten step: whether bfloat16 is faster there, and how to compile it for a CPU."""

import dataclasses
from collections.abc import Collection
from typing import Any

from perfkit._compat import cpu_speed, tracing
from perfkit.cache import cpu_features
from perfkit.compiler._program import Program
from perfkit.compiler.layers import with_shared_kernels
from perfkit.distributed import default_device

_CPU_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.
_FIRST_CAPABILITY = 8  # Of NVIDIA's GPUs with bfloat16 tensor cores.


def why_bfloat16_is_no_faster(devices: Collection[Any]) -> str:
    """For `Status.reason`. Empty if the devices gain by it, as far as is known."""
    device = next(iter(devices), None) or default_device()
    major, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform == "cpu" and _CPU_INSTRUCTIONS.isdisjoint(_cpu_features()):
        cause = "this processor shows no instructions for it"
    elif device.platform == "gpu" and major.isdigit() and int(major) < _FIRST_CAPABILITY:
        cause = f"a {device.device_kind} has no tensor cores for it"
    elif device.platform == "tpu":
        cause = "a TPU multiplies in it by default"
    else:
        return ""
    return f"bfloat16 saves memory here, but makes no matmul faster, as {cause}"


def fitted_to_device(program: Program) -> Program:
    """`program`, with what makes its rewrites faster on the device. One without any is compiled as by `jax.jit`."""
    applied = {rewrite.kind for rewrite in program.rewrites if rewrite.applied}
    if not applied or tracing.platform() != "cpu":
        return program
    jaxpr = program.jaxpr
    if "precision" in applied:
        jaxpr = cpu_speed.with_fast_narrow_matmuls(jaxpr)
    if "roll" in applied:
        jaxpr = with_shared_kernels(jaxpr)
    options = cpu_speed.with_widest_vectors(program.compiler_options, _cpu_features())
    return dataclasses.replace(program, jaxpr=jaxpr, compiler_options=options)


def _cpu_features() -> list[str]:
    return cpu_features().lower().split()
