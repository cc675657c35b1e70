"""The flags that perfkit recommends, and merging them into the environment."""

import os
import re
from pathlib import Path

from perfkit import _report
from perfkit._checks import check_choice
from perfkit._compat import backends
from perfkit.cache import keep_target_flags
from perfkit.errors import PerfkitWarning

BACKENDS = ("cpu", "gpu", "tpu")
# These move work and copies around. Combining reductions is left out, as it can change the order of a sum.
FLAGS = {
    "cpu": (),
    "gpu": (
        "--xla_gpu_enable_latency_hiding_scheduler=true",
        f"--xla_gpu_all_gather_combine_threshold_bytes={2**27}",
    ),
    # Fusing the collectives as well is reported to keep some generations of TPU from starting.
    "tpu": ("--xla_enable_async_all_gather=true",),
}
FAST_MATH = {"cpu": ("--xla_cpu_enable_fast_math=true",), "gpu": ("--xla_gpu_enable_fast_min_max=true",), "tpu": ()}
_NAME = re.compile(r"(?<!\S)--?(?:no(?=xla))?(\w+)")


def get_xla_flags(backend: str, *, fast_math: bool = False) -> list[str]:
    """The flags for `"cpu"`, `"gpu"` or `"tpu"` that the installed XLA accepts. They leave numerics alone.

    `fast_math` adds those that do not: on the CPU sums are reordered, and on both the CPU and GPUs a NaN can get lost.
    """
    check_choice("backend", backend, BACKENDS)
    check_choice("fast_math", fast_math, (True, False))
    if fast_math and not FAST_MATH[backend]:
        raise ValueError(f"The {backend} compiler has no fast math. Lower jax_default_matmul_precision instead.")
    flags = (*FLAGS[backend], *(FAST_MATH[backend] if fast_math else ()))
    accepts = backends.libtpu_accepts if backend == "tpu" else backends.jaxlib_accepts
    if not flags or accepts(flags):
        return list(flags)
    accepted = [flag for flag in flags if accepts((flag,))]
    _report.log.warning("This XLA does not accept %s.", " ".join(flag for flag in flags if flag not in accepted))
    return accepted


def apply_xla_flags(backend: str, *, fast_math: bool = False) -> None:
    """Add `get_xla_flags(backend)` to `XLA_FLAGS`, or for TPUs to `LIBTPU_INIT_ARGS`. Flags that are set already stay.

    Call it before the first array is made. Later it warns, and reaches only child processes.
    """
    flags = get_xla_flags(backend, fast_math=fast_math)
    variable = "LIBTPU_INIT_ARGS" if backend == "tpu" else "XLA_FLAGS"
    present = os.environ.get(variable, "").strip()
    if present and not present.startswith("-") and Path(present).is_file():  # XLA then reads the flags from that file.
        present = " ".join(Path(present).read_text().split())
    taken = set(_NAME.findall(present))
    missing = [flag for flag in flags if taken.isdisjoint(_NAME.findall(flag))]
    if backends.have_started() and (missing or not flags):
        _report.warn(
            PerfkitWarning(
                f"JAX's backend has already started, so {variable} no longer has any effect on this process. "
                "Apply flags before the first array is made."
            )
        )
        if missing:
            keep_target_flags(variable)
    if missing:
        os.environ[variable] = " ".join(filter(None, [present, *missing]))
