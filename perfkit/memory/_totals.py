"""Combining the microbatches' values of a reduction into the whole batch's."""

from typing import Any

import jax
import jax.numpy as jnp

from perfkit.memory._facts import Fact, Form


def sum_factor(fact: Fact, count: int) -> float:
    """What the sum over the microbatches is multiplied by."""
    ratio = 1.0 if fact.ratio is None else fact.ratio
    return ratio / count if fact.form is Form.FIXED else ratio


def times(array: Any, factor: Any) -> Any:
    """In the dtype of `array`."""
    if isinstance(factor, float) and abs(factor - 1) < 1e-9:
        return array
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array * round(factor)
    return (array * factor).astype(array.dtype)


def total(fact: Fact, stack: Any) -> Any:
    """The whole batch's value of a reduction, from the stack of each microbatch's."""
    if fact.form is Form.MAX:
        return stack.max(0)
    if fact.form is Form.MIN:
        return stack.min(0)
    if fact.form is Form.FIRST:
        return stack[0]
    if fact.form is Form.PRODUCT:
        return stack.prod(0, dtype=stack.dtype)
    if not jnp.issubdtype(stack.dtype, jnp.inexact):
        return times(stack[0] if fact.form is Form.FIXED else stack.sum(0, dtype=stack.dtype), fact.ratio)
    wide = stack.astype(jnp.promote_types(stack.dtype, jnp.float32))
    return times(wide.sum(0), sum_factor(fact, len(stack))).astype(stack.dtype)


def of_passed_back(fact: Fact, stack: Any, shares: jax.Array) -> Any:
    """A microbatch without a share may have passed back NaN, so the one with the largest stands in for it."""
    if fact.form is Form.SUM:
        return total(fact, stack)
    counts = jnp.expand_dims(shares != 0, range(1, stack.ndim))
    return total(fact, jnp.where(counts, stack, stack[jnp.argmax(shares != 0)]))
