"""Marks in a trace for the count of its FLOPs, where perfkit computes something otherwise than it is written.

They are named scopes, which JAX carries through derivatives, `vmap` and loops, and which change no executable.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

UNCOUNTED = "perfkit_uncounted"
GRADIENT = "perfkit_gradient"
_WORTH = "perfkit_flops_"


def uncounted() -> Any:
    """A context for matmuls that repeat others, or that `worth` accounts for."""
    return jax.named_scope(UNCOUNTED)


def gradient() -> Any:
    """A context for matmuls of the backward pass that a kernel runs early, beside those of the forward pass."""
    return jax.named_scope(GRADIENT)


def worth(result: jax.Array, forward: float, backward: float) -> jax.Array:
    """`result`, each element of which counts as so many FLOPs of matmuls in the two passes."""
    if not isinstance(result, jax.core.Tracer):
        return result
    with jax.named_scope(f"{_WORTH}{forward}_{backward}"):
        return jax.lax.mul(result, np.ones((), result.dtype))  # The compiler drops it.


def worth_in(scopes: Iterable[str]) -> tuple[float, float]:
    """What `worth` was given, for a multiplication in these scopes."""
    for scope in scopes:
        if scope.startswith(_WORTH):
            forward, backward = scope.removeprefix(_WORTH).split("_")
            return float(forward), float(backward)
    return 0, 0
