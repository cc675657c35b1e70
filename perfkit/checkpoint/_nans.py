"""Finding NaNs in the host copies that a save makes anyway, in the thread that writes them."""

import jax.numpy as jnp
import numpy as np


class NanScan:
    """Call it with each piece of each array."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __call__(self, name: str, piece: np.ndarray) -> None:
        if name not in self.names and has_nan(piece):
            self.names.add(name)


def has_nan(array: np.ndarray) -> bool:
    """The common types take a reduction, which allocates nothing and runs at the speed of memory."""
    if not array.size or not jnp.issubdtype(array.dtype, jnp.inexact):
        return False
    if array.dtype in (np.float32, np.float64):
        return bool(np.isnan(array.max()))
    if array.dtype in (np.float16, jnp.bfloat16):
        # NumPy has no fast arithmetic for these. As an integer, a NaN lies beyond the infinity of its sign.
        positive, negative = np.array([np.inf, -np.inf], array.dtype)
        is_beyond_positive = array.view(np.int16).max() > positive.view(np.int16)
        return bool(is_beyond_positive or array.view(np.uint16).max() > negative.view(np.uint16))
    return bool(np.isnan(array).any())
