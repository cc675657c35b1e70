"""The three benchmarks: of one function, and of one function at two precisions.

Each checks its options by making an `Experiment`. A comparison runs it twice, with the arguments cast to each
precision, and measures the lower one's outputs against the higher one's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._checks import check_choice
from perfkit._compat import nnx
from perfkit.benchmarking._lowering import Keywords
from perfkit.benchmarking._measuring import Experiment, ExperimentResult
from perfkit.benchmarking._reports import Benchmark, Comparison
from perfkit.state import Call, Cell, Slot, leaves_in


class Precision(NamedTuple):
    """A name, and the dtypes that real and complex arrays are cast to."""

    name: str
    real: Any
    complex: Any


DOUBLE = Precision("double", np.float64, np.complex128)
SINGLE = Precision("single", np.float32, np.complex64)
BFLOAT16 = Precision("bfloat16", jnp.bfloat16, np.complex64)  # There is no narrower complex type.
_SMALLEST_MAGNITUDE = float(np.finfo(np.float32).tiny)


def benchmark_jax_function(
    function: Callable[..., Any],
    *args: Any,
    iterations: int = 25,
    warmup: int = 1,
    clear_caches: bool = True,
    include_hlo: bool = False,
    compare_precision: bool = False,
    jit_kwargs: Keywords = None,
    call_kwargs: Keywords = None,
) -> dict[str, Any]:
    """Time the lowering, compiling and running of `function(*args, **call_kwargs)`, and gather XLA's figures.

    Every run gets copies of what it consumes, so the arguments stay as they are.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        *args: Its arguments, real or abstract. Abstract ones get made-up values.
        iterations: How many runs are timed.
        warmup: How many come between the first one and those.
        clear_caches: Call `jax.clear_caches()` first and bypass JAX's persistent cache, for a truly cold start.
        include_hlo: Add the program's text, as `["hlo"]["text"]`.
        compare_precision: Return what `benchmark_precision` does.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.

    Returns:
        A dictionary that is ready for `json.dumps`, and prints as a table. Its figures are under `timings_s`,
        `memory_bytes`, `device_memory_stats`, `cost_analysis` and `hlo`. The setting is under `function`, `platform`,
        `jax`, `backend`, `devices`, `iterations` and `warmup`.

    Raises:
        TypeError: `function` is not callable, or uses a `jax.Ref`.
        ValueError: An option is not valid, or an argument has been deleted.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import benchmark_jax_function
        >>> report = benchmark_jax_function(lambda x: x @ x, jnp.ones((8, 8)), iterations=3, clear_caches=False)
        >>> report["memory_bytes"]["argument_size_in_bytes"]
        256
        >>> report["timings_s"]["warm_median"] > 0
        True
    """
    check_choice("compare_precision", compare_precision, (True, False))
    experiment = Experiment(function, args, iterations, warmup, clear_caches, include_hlo, jit_kwargs, call_kwargs)
    if compare_precision:
        return _compare(experiment, DOUBLE, SINGLE)
    return experiment.run().report


def benchmark_precision(
    function: Callable[..., Any],
    *args: Any,
    iterations: int = 25,
    warmup: int = 1,
    clear_caches: bool = True,
    include_hlo: bool = False,
    jit_kwargs: Keywords = None,
    call_kwargs: Keywords = None,
) -> dict[str, Any]:
    """Benchmark a function with its real and complex arguments cast to double precision, and then to single.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        *args: Its arguments, real or abstract. Abstract ones get made-up values.
        iterations: How many runs are timed at each precision.
        warmup: How many come between the first one and those.
        clear_caches: Call `jax.clear_caches()` first and bypass JAX's persistent cache, for a truly cold start.
        include_hlo: Add the program's text to each report, as `["hlo"]["text"]`.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.

    Returns:
        A dictionary that prints as tables. `double` and `single` are reports as from `benchmark_jax_function`,
        `accuracy` has the errors of the latter's outputs, and `single_vs_double` its gains in time and memory.

    Raises:
        TypeError: `function` is not callable, or uses a `jax.Ref`.
        ValueError: An option is not valid, an argument has been deleted, or the results' shapes depend on precision.

    Example:
        >>> import numpy as np
        >>> from perfkit.benchmarking import benchmark_precision
        >>> report = benchmark_precision(lambda x: x / 3, np.arange(1.0, 9.0), iterations=1, clear_caches=False)
        >>> list(report)
        ['double', 'single', 'accuracy', 'single_vs_double']
        >>> 0 < report["accuracy"]["max_relative_error"] < 1e-6
        True
    """
    experiment = Experiment(function, args, iterations, warmup, clear_caches, include_hlo, jit_kwargs, call_kwargs)
    return _compare(experiment, DOUBLE, SINGLE)


def benchmark_bfloat16(
    function: Callable[..., Any],
    *args: Any,
    iterations: int = 25,
    warmup: int = 1,
    clear_caches: bool = True,
    include_hlo: bool = False,
    jit_kwargs: Keywords = None,
    call_kwargs: Keywords = None,
) -> dict[str, Any]:
    """Benchmark a function with its real arguments cast to single precision, and then to bfloat16.

    Complex arguments and Flax's running statistics stay in single precision.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        *args: Its arguments, real or abstract. Abstract ones get made-up values.
        iterations: How many runs are timed at each precision.
        warmup: How many come between the first one and those.
        clear_caches: Call `jax.clear_caches()` first and bypass JAX's persistent cache, for a truly cold start.
        include_hlo: Add the program's text to each report, as `["hlo"]["text"]`.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.

    Returns:
        A dictionary that prints as tables. `single` and `bfloat16` are reports as from `benchmark_jax_function`,
        `accuracy` has the errors of the latter's outputs, and `bfloat16_vs_single` its gains in time and memory.

    Raises:
        TypeError: `function` is not callable, or uses a `jax.Ref`.
        ValueError: An option is not valid, an argument has been deleted, or the results' shapes depend on precision.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import benchmark_bfloat16
        >>> report = benchmark_bfloat16(lambda x: x / 3, jnp.arange(1.0, 9.0), iterations=1, clear_caches=False)
        >>> [report[name]["memory_bytes"]["argument_size_in_bytes"] for name in ("single", "bfloat16")]
        [32, 16]
        >>> report["accuracy"]["max_relative_error"] < 0.01
        True
    """
    experiment = Experiment(function, args, iterations, warmup, clear_caches, include_hlo, jit_kwargs, call_kwargs)
    return _compare(experiment, SINGLE, BFLOAT16)


def _compare(experiment: Experiment, high: Precision, low: Precision) -> Comparison:
    wide = _run(experiment, high)
    narrow = _run(experiment, low)
    return Comparison(
        {
            high.name: wide.report,
            low.name: narrow.report,
            "accuracy": _accuracy(wide.outputs, narrow.outputs),
            f"{low.name}_vs_{high.name}": _gains(wide.report, narrow.report),
        }
    )


def _run(experiment: Experiment, precision: Precision) -> ExperimentResult:
    with jax.enable_x64(precision is DOUBLE):  # For this thread alone.
        return experiment.run(functools.partial(_cast_all, precision))


def _cast_all(precision: Precision, call: Call) -> list[Any]:
    precisions = [precision] * len(call.arrays)
    if precision is BFLOAT16:
        # Flax computes running statistics in single precision at least, and refuses to store them in less.
        for position in _statistics(call):
            precisions[position] = SINGLE
    return list(map(_cast, precisions, call.arrays))


def _statistics(call: Call) -> list[int]:
    """The positions of the arrays that are running statistics, such as BatchNorm's."""
    positions = []
    for entry in call.graph.table:
        if isinstance(entry, Cell) and nnx.is_statistic_type(entry.cls):
            positions += [node.position for node in leaves_in(entry) if type(node) is Slot]
    return positions


def _cast(precision: Precision, leaf: Any) -> Any:
    """`leaf` at `precision`. Python numbers stay as they are: they are weakly typed, and follow by themselves."""
    if not hasattr(leaf, "dtype") or isinstance(leaf, jax.Ref) or not jax.dtypes.issubdtype(leaf.dtype, np.number):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, np.complexfloating):
        dtype = precision.complex
    elif jax.dtypes.issubdtype(leaf.dtype, np.inexact):
        dtype = precision.real
    else:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    if leaf.dtype == dtype:
        return leaf
    return leaf.astype(dtype)


def _gains(wide: Benchmark, narrow: Benchmark) -> dict[str, float | None]:
    """What the lower precision saves in time and memory, with None where a figure is missing."""
    gains = {
        "cold_speedup": _ratio(wide["timings_s"]["cold_total"], narrow["timings_s"]["cold_total"]),
        "warm_speedup": _ratio(wide["timings_s"]["warm_median"], narrow["timings_s"]["warm_median"]),
    }
    for name, field in {"temporary": "temp_size_in_bytes", "peak": "peak_memory_in_bytes"}.items():
        wide_bytes = wide["memory_bytes"][field]
        narrow_bytes = narrow["memory_bytes"][field]
        saved = None
        if wide_bytes is not None and narrow_bytes is not None:
            saved = wide_bytes - narrow_bytes
        gains[f"{name}_memory_ratio"] = _ratio(wide_bytes, narrow_bytes)
        gains[f"{name}_bytes_saved"] = saved
    return gains


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or not denominator:
        return None
    return numerator / denominator


def _accuracy(expected: Sequence[np.ndarray | None], actual: Sequence[np.ndarray | None]) -> dict[str, float]:
    """The errors of `actual`, over all outputs. A NaN on either side makes every error NaN. Equal infinities agree."""
    if [getattr(output, "shape", None) for output in expected] != [getattr(output, "shape", None) for output in actual]:
        raise ValueError("The function's results have other shapes at each precision, so they cannot be compared.")
    absolute = [0.0]
    relative = [0.0]
    distances = []
    norms = []
    count = 0
    for reference, candidate in zip(expected, actual, strict=True):
        if reference is None or candidate is None or not reference.size:
            continue
        is_complex = np.iscomplexobj(reference) or np.iscomplexobj(candidate)
        dtype = np.complex128 if is_complex else np.float64
        reference = reference.astype(dtype).ravel()
        candidate = candidate.astype(dtype).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.where(reference == candidate, 0.0, np.abs(reference - candidate))
            magnitude = np.where(np.isinf(reference), 0.0, np.abs(reference))
            relative.append(np.max(difference / np.maximum(magnitude, _SMALLEST_MAGNITUDE)))
            absolute.append(np.max(difference))
        distances.append(_norm(difference))
        norms.append(_norm(magnitude))
        count += reference.size

    l2_error = _norm(np.array(distances))
    norm = _norm(np.array(norms))
    if norm:
        l2_error /= norm
    return {
        "max_absolute_error": float(np.max(absolute)),
        "max_relative_error": float(np.max(relative)),
        "relative_l2_error": l2_error,
        "elements_compared": count,
    }


def _norm(magnitudes: np.ndarray) -> float:
    """The Euclidean norm, scaled so that the squares do not overflow."""
    largest = float(np.max(magnitudes, initial=0.0))
    if 0 < largest < math.inf:
        return largest * float(np.linalg.norm(magnitudes / largest))
    return largest
