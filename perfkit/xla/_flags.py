"""The XLA flags that perfkit recommends, and merging them into the environment.

XLA ends a process over a flag that it does not know, so each is first checked against the installed version.
"""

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
FAST_MATH = {
    "cpu": ("--xla_cpu_enable_fast_math=true",),
    "gpu": ("--xla_gpu_enable_fast_min_max=true",),
    "tpu": (),
}
_FLAG_NAME = re.compile(r"(?<!\S)--?(?:no(?=xla))?(\w+)")  # --noxla_a sets the flag xla_a.


def get_xla_flags(backend: str, *, fast_math: bool = False) -> list[str]:
    """The flags that perfkit recommends for a backend. Without `fast_math` they change no result.

    Args:
        backend: `"cpu"`, `"gpu"` or `"tpu"`.
        fast_math: Adds the flags that change results: on the CPU sums are reordered, and on both the CPU and GPUs
            a NaN can get lost.

    Returns:
        Those of the flags that the installed XLA accepts. The others are logged.

    Raises:
        ValueError: There is no such backend, or it has no fast math.

    Example:
        >>> from perfkit import xla
        >>> xla.get_xla_flags("cpu")
        []
        >>> xla.get_xla_flags("cpu", fast_math=True)
        ['--xla_cpu_enable_fast_math=true']
    """
    check_choice("backend", backend, BACKENDS)
    check_choice("fast_math", fast_math, (True, False))
    flags = list(FLAGS[backend])
    if fast_math:
        if not FAST_MATH[backend]:
            raise ValueError(f"The {backend} compiler has no fast math. Lower jax_default_matmul_precision instead.")
        flags += FAST_MATH[backend]
    if not flags or _accepts(backend, *flags):
        return flags
    accepted = [flag for flag in flags if _accepts(backend, flag)]
    refused = [flag for flag in flags if flag not in accepted]
    _report.log.warning("This XLA does not accept %s.", " ".join(refused))
    return accepted


def apply_xla_flags(backend: str, *, fast_math: bool = False) -> None:
    """Add `get_xla_flags(backend)` to `XLA_FLAGS`, or for TPUs to `LIBTPU_INIT_ARGS`. Flags that are set already stay.

    Call it before the first array is made. Later it gives a `PerfkitWarning`, and reaches only child processes.

    Args:
        backend: `"cpu"`, `"gpu"` or `"tpu"`.
        fast_math: As in `get_xla_flags`.

    Raises:
        ValueError: There is no such backend, or it has no fast math.

    Example:
        >>> from perfkit import xla
        >>> xla.apply_xla_flags("gpu")  # doctest: +SKIP
        >>> xla.apply_xla_flags("tpu", fast_math=True)
        Traceback (most recent call last):
        ValueError: The tpu compiler has no fast math. Lower jax_default_matmul_precision instead.
    """
    flags = get_xla_flags(backend, fast_math=fast_math)
    variable = "LIBTPU_INIT_ARGS" if backend == "tpu" else "XLA_FLAGS"
    present = _flags_in(variable)
    names_present = set(_FLAG_NAME.findall(present))
    missing = [flag for flag in flags if names_present.isdisjoint(_FLAG_NAME.findall(flag))]
    if flags and not missing:  # They were applied before.
        return
    if backends.have_started():
        _report.warn(
            PerfkitWarning(
                f"JAX's backend has already started, so {variable} no longer has any effect on this process. "
                "Apply flags before the first array is made."
            )
        )
        if missing:
            keep_target_flags(variable)
    if missing:
        os.environ[variable] = " ".join([present, *missing]).strip()


def _accepts(backend: str, *flags: str) -> bool:
    if backend == "tpu":
        return backends.libtpu_accepts(flags)
    return backends.jaxlib_accepts(flags)


def _flags_in(variable: str) -> str:
    text = os.environ.get(variable, "").strip()
    if text and not text.startswith("-") and Path(text).is_file():  # XLA then reads the flags from that file.
        return " ".join(Path(text).read_text().split())
    return text
