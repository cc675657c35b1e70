"""Arrays that a trace refers to, and that are read from storage only if a program needs their values.

In a jaxpr such an array is an equation without operands. `constant_outputs` recognises it, so that it can go straight
to its shards. A program that computes with it takes it in as a constant when it is lowered.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir


@dataclass(frozen=True, eq=False)
class Deferred:
    """An array that has not been read. `np.asarray` reads it, each time anew."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], np.ndarray]
    serial: int = field(default_factory=itertools.count().__next__)  # They are best read in this order.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"Deferred({self.dtype}{list(self.shape)})"


def _value(*, array: Deferred) -> jax.Array:
    return jnp.asarray(array.read())


deferred_p = Primitive("deferred")
deferred_p.def_impl(_value)
deferred_p.def_abstract_eval(lambda *, array: jax.core.ShapedArray(array.shape, array.dtype))
mlir.register_lowering(deferred_p, mlir.lower_fun(_value, multiple_results=False))


def staged(array: Deferred) -> jax.Array:
    """A value of the running trace that stands for `array`."""
    return deferred_p.bind(array=array)
