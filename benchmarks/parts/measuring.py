"""The errors, times and memory that the JAX parts report, and the plain `jax.jit` that they compare with."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from turns import taking_turns

from parts.row import Row

BFLOAT16_TOLERANCE = 3e-2


def float32_tolerance(row: Row) -> float:
    """By default a float32 matmul rounds its inputs: to TF32 on a GPU, and to bfloat16 on a TPU."""
    return {"cpu": 1e-3, "tpu": BFLOAT16_TOLERANCE}.get(row.device["backend"], 1e-2)


def error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error of any array in two pytrees. It is NaN if any is, which passes no check."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if np.shape(ours) != np.shape(theirs):
            raise ValueError(f"a result has the shape {np.shape(ours)}, and its reference {np.shape(theirs)}")
        reference = np.asarray(theirs).astype(np.float64)
        difference = np.asarray(ours).astype(np.float64) - reference
        errors.append(np.linalg.norm(difference) / max(np.linalg.norm(reference), 1e-30))
    return float(np.max(errors))


def milliseconds(row: Row, call: Callable[[], Any]) -> list[float]:
    """Samples of a call's time. On an accelerator each is a run of calls, which hides their dispatch."""
    effort = row.sized(cpu={"repeats": 1, "rounds": 3}, accelerator={"repeats": 5, "rounds": 7})
    return taking_turns({"call": call}, **effort)["call"]


def normal(seed: int, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> jax.Array:
    """Drawn on the host, which needs no compile."""
    values = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jax.device_put(values.astype(jax.numpy.dtype(dtype)))


def exactly(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Its result in true float32, whatever the arrays' type and the device's default precision."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda *arrays: function(*(array.astype("float32") for array in arrays)))(*arrays)


def peak_bytes() -> int | None:
    """The most that this process has held on the device, or None if its allocator does not count."""
    device = jax.local_devices()[0]
    counters = device.memory_stats() or {}
    if not counters.get("peak_bytes_in_use"):
        return None
    if device.platform == "tpu":  # It reserves a program's temporaries, apart from the arrays in use.
        return counters["peak_bytes_in_use"] + counters.get("peak_bytes_reserved", 0)
    return counters["peak_bytes_in_use"]


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """The compiler's figure, as perfkit's `status()` adds it up."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


class PlainStep:
    """An NNX step under a flat, donating `jax.jit`. It takes over the state's arrays, and a call returns the loss."""

    def __init__(self, body: Callable[..., jax.Array], state: tuple[Any, ...], batch: Any) -> None:
        graph, variables = nnx.split(state)
        self._arrays, self._tree = jax.tree.flatten(variables)
        self._batch = batch

        def pure(arrays: list[jax.Array], batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
            state = nnx.merge(graph, self._tree.unflatten(arrays))
            loss = body(*state, batch)
            return jax.tree.leaves(nnx.state(state)), loss

        self.compiled = jax.jit(pure, donate_argnums=0).lower(self._arrays, batch).compile()

    def __call__(self) -> jax.Array:
        self._arrays, loss = self.compiled(self._arrays, self._batch)
        return loss

    def variables(self) -> nnx.State:
        return self._tree.unflatten(self._arrays)
