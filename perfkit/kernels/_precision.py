"""Letting the kernels follow a step's `precision`, which cannot reach into their derivative rules."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

_report: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("narrowing", default=None)


@contextlib.contextmanager
def narrowing_kernels(report: Callable[[], None] | None) -> Iterator[None]:
    """Within this context the kernels round float32 operands to bfloat16, and call `report`. None switches that off."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def narrowed(*operands: Any) -> tuple[Any, ...]:
    """The operands of a kernel's matmuls, in the type to multiply them in."""
    report = _report.get()
    if report is None or jax.config.jax_default_matmul_precision is not None:
        return operands
    if not all(operand.dtype == jnp.float32 for operand in operands):
        return operands
    report()
    return tuple(operand.astype(jnp.bfloat16) for operand in operands)
