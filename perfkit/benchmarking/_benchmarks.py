"""The three benchmarks.

One experiment at two precisions.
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
from perfkit.benchmarking._measuring import Experiment
from perfkit.benchmarking._reports import Benchmark, Comparison
from perfkit.state import Call, Cell, Slot, leaves_in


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

    Every run gets copies of what it consumes, so the arguments stay as they are. The result is ready for
    `json.dumps`, and prints as a table.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        args: Real or abstract. Abstract ones get made-up values.
        iterations: How many runs are timed.
        warmup: How many come between the first one and those.
        clear_caches: Call `jax.clear_caches()` first and bypass JAX's persistent cache, for a truly cold start.
        include_hlo: Add the program's text, as `["hlo"]["text"]`.
        compare_precision: Return what `benchmark_precision` does.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.
    """
    check_choice("compare_precision", compare_precision, (True, False))
    experiment = Experiment(function, args, iterations, warmup, clear_caches, include_hlo, jit_kwargs, call_kwargs)
    if compare_precision:
        return _compare(experiment, DOUBLE, SINGLE)
    return experiment.run()[0]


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
    """`benchmark_jax_function` with the real and complex arguments cast to double precision, and then to single.

    Returns the reports `double` and `single`, the `accuracy` of the latter, and its gains as `single_vs_double`.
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
    """`benchmark_precision` for training: `single`, `bfloat16`, `accuracy` and `bfloat16_vs_single`."""
    experiment = Experiment(function, args, iterations, warmup, clear_caches, include_hlo, jit_kwargs, call_kwargs)
    return _compare(experiment, SINGLE, BFLOAT16)


class Precision(NamedTuple):
    name: str
    real: Any
    complex: Any


DOUBLE = Precision("double", np.float64, np.complex128)
SINGLE = Precision("single", np.float32, np.complex64)
BFLOAT16 = Precision("bfloat16", jnp.bfloat16, np.complex64)  # There is no narrower complex type.
_SMALLEST_MAGNITUDE = float(np.finfo(np.float32).tiny)


def _compare(experiment: Experiment, high: Precision, low: Precision) -> Comparison:
    (wide, expected), (narrow, actual) = _run(experiment, high), _run(experiment, low)
    gains = {
        "cold_speedup": _ratio(wide["timings_s"]["cold_total"], narrow["timings_s"]["cold_total"]),
        "warm_speedup": _ratio(wide["timings_s"]["warm_median"], narrow["timings_s"]["warm_median"]),
    }
    for name, field in ("temporary", "temp_size_in_bytes"), ("peak", "peak_memory_in_bytes"):
        more, less = wide["memory_bytes"][field], narrow["memory_bytes"][field]
        gains[f"{name}_memory_ratio"] = _ratio(more, less)
        gains[f"{name}_bytes_saved"] = None if None in (more, less) else more - less
    return Comparison(
        {
            high.name: wide,
            low.name: narrow,
            "accuracy": _accuracy(expected, actual),
            f"{low.name}_vs_{high.name}": gains,
        }
    )


def _run(experiment: Experiment, precision: Precision) -> tuple[Benchmark, list[Any]]:
    with jax.enable_x64(precision is DOUBLE):  # For this thread alone.
        return experiment.run(functools.partial(_cast_all, precision))


def _cast_all(precision: Precision, call: Call) -> list[Any]:
    """Flax computes running statistics in single precision at least, and refuses to store them in less."""
    cells = [entry for entry in call.graph.table if isinstance(entry, Cell) and nnx.is_statistic_type(entry.cls)]
    kept = {node.position for cell in cells for node in leaves_in(cell) if type(node) is Slot and precision is BFLOAT16}
    return [_cast(SINGLE if position in kept else precision, leaf) for position, leaf in enumerate(call.arrays)]


def _cast(precision: Precision, leaf: Any) -> Any:
    """Python numbers are weakly typed, and follow by themselves."""
    if not hasattr(leaf, "dtype") or isinstance(leaf, jax.Ref) or not jax.dtypes.issubdtype(leaf.dtype, np.number):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if jax.dtypes.issubdtype(leaf.dtype, np.inexact):
        dtype = precision.complex if jax.dtypes.issubdtype(leaf.dtype, np.complexfloating) else precision.real
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    return leaf if leaf.dtype == dtype else leaf.astype(dtype)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def _accuracy(expected: Sequence[np.ndarray | None], actual: Sequence[np.ndarray | None]) -> dict[str, float]:
    """A NaN on either side makes every error NaN. Equal infinities agree."""
    if [getattr(output, "shape", None) for output in expected] != [getattr(output, "shape", None) for output in actual]:
        raise ValueError("The function's results have other shapes at each precision, so they cannot be compared.")
    absolute, relative, distances, norms, count = [0.0], [0.0], [], [], 0
    for reference, candidate in zip(expected, actual, strict=True):
        if reference is None or candidate is None or not reference.size:
            continue
        wide = np.complex128 if np.iscomplexobj(reference) or np.iscomplexobj(candidate) else np.float64
        reference, candidate = reference.astype(wide).ravel(), candidate.astype(wide).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.where(reference == candidate, 0.0, np.abs(reference - candidate))
            magnitude = np.where(np.isinf(reference), 0.0, np.abs(reference))
            relative.append(np.max(difference / np.maximum(magnitude, _SMALLEST_MAGNITUDE)))
            absolute.append(np.max(difference))
        distances.append(_norm(difference))
        norms.append(_norm(magnitude))
        count += reference.size
    distance, norm = _norm(np.array(distances)), _norm(np.array(norms))
    return {
        "max_absolute_error": float(np.max(absolute)),
        "max_relative_error": float(np.max(relative)),
        "relative_l2_error": distance / norm if norm else distance,
        "elements_compared": count,
    }


def _norm(magnitudes: np.ndarray) -> float:
    """Scaled, so that the squares do not overflow."""
    largest = float(np.max(magnitudes, initial=0.0))
    return largest * float(np.linalg.norm(magnitudes / largest)) if 0 < largest < math.inf else largest
