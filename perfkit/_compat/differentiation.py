"""The place where JAX is handed a function to differentiate, and the traces that this leaves in equations."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from jax._src.interpreters import ad

# `grad`, `vjp` and `linearize` all call this, and with them the wrappers of Flax and Equinox.
LINEARIZE = (ad, ad.linearize.__name__)


def linearizing(original: Callable[..., Any], wrap: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for `LINEARIZE`, which differentiates `wrap(function, has_aux=..., is_reverse=...)` instead."""

    def linearize(function: Any, primals: Any, has_aux: bool = False, is_vjp: bool = False, **rest: Any) -> Any:
        wrapped = wrap(function, has_aux=has_aux, is_reverse=is_vjp)
        return original(wrapped, primals, has_aux=has_aux, is_vjp=is_vjp, **rest)

    return linearize


def is_in_forward_mode() -> bool:
    """Whether `jax.jvp` surrounds the running code, which then cannot leave a `custom_vjp` undifferentiated."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(ad) and frame.f_code.co_name.startswith("jvp"):
            return True
        frame = frame.f_back
    return False


def is_in_scope(eqn: Any, name: str) -> bool:
    """Whether `eqn` was staged in a named scope or transformation of this name, or is a derivative of such code."""
    return any(entry.name == name for entry in eqn.source_info.name_stack.stack)


def is_backward(eqn: Any) -> bool:
    """Whether `eqn` belongs to a backward pass."""
    return is_in_scope(eqn, "transpose")
