"""Marks in a trace for the count of its FLOPs, where perfkit computes something otherwise than it is written.

They are named scopes, which JAX carries through derivatives, `vmap` and loops, and which change no executable.
"""

from typing import Any

import jax
import numpy as np

UNCOUNTED = "perfkit_uncounted"
GRADIENT = "perfkit_gradient"
WORTH = "perfkit_flops_"  # And the FLOPs for each element.


def uncounted() -> Any:
    """A context for matmuls that repeat others, or that `worth` accounts for."""
    return jax.named_scope(UNCOUNTED)


def gradient() -> Any:
    """A context for matmuls of the backward pass that a kernel runs early, beside those of the forward pass."""
    return jax.named_scope(GRADIENT)


def worth(result: jax.Array, flops_per_element: float) -> jax.Array:
    """`result`, which counts as so many FLOPs of matmuls for each of its elements, and twice that on the way back."""
    if not isinstance(result, jax.core.Tracer):
        return result
    with jax.named_scope(f"{WORTH}{flops_per_element}"):
        return jax.lax.mul(result, np.ones((), result.dtype))  # The compiler drops it.
