"""Computing any part of an array of random bits by itself, as JAX's default generator allows."""

import math
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp


def has_independent_elements(eqn: Any) -> bool:
    """For an equation of `random_bits`: whether `bits_at` gives its elements."""
    is_partitionable = getattr(eqn.ctx, "threefry_partitionable", jax.config.jax_threefry_partitionable)
    is_threefry = eqn.invars[0].aval.dtype.name == "key<fry>"
    fits_32_bits = eqn.params["bit_width"] <= 32 and math.prod(eqn.params["shape"]) < 2**32
    return is_partitionable and is_threefry and fits_32_bits and len(eqn.outvars) == 1


def bits_at(keys: jax.Array, positions: jax.Array, dtype: Any) -> jax.Array:
    """The elements at these flat positions of each key's bits. The keys' dimensions lead those of `positions`."""
    words = jax.random.key_data(keys)
    own_dims = range(keys.ndim, positions.ndim)
    halves = [jnp.broadcast_to(jnp.expand_dims(words[..., n], own_dims), positions.shape) for n in (0, 1)]
    first, second = jax.extend.random.threefry2x32_p.bind(*halves, jnp.zeros_like(positions), positions)
    return (first ^ second).astype(dtype)
