"""Dtypes that TensorStore lacks, such as uint4. They are stored in a wider one, and a step's notes say which it was."""

import functools
from typing import Any

import jax
import numpy as np

from perfkit._compat import orbax_arrays, safe_compile
from perfkit.distributed import in_memory, without_mesh


def storable(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    return _cast(value, orbax_arrays.stored_as(value.dtype))


def as_saved(value: Any, dtype_name: str) -> Any:
    """The inverse of `storable`, for a value that was read."""
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    dtype = _widened_dtype(dtype_name)
    return value if dtype is None else _cast(value, dtype)


@functools.cache
def _widened_dtype(name: str) -> np.dtype[Any] | None:
    if name not in np.sctypeDict:  # Such as a key's.
        return None
    dtype = np.dtype(name)
    return None if orbax_arrays.stored_as(dtype) == dtype else dtype


def _cast(value: Any, dtype: Any) -> Any:
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    on_devices = in_memory(value.sharding, None)
    with without_mesh():
        cast = _caster(dtype, on_devices)(jax.device_put(value, on_devices))
        return jax.device_put(cast, value.sharding)


@functools.lru_cache(maxsize=64)
def _caster(dtype: Any, sharding: Any) -> Any:
    return safe_compile.safe_jit(lambda array: array.astype(dtype), out_shardings=sharding)
