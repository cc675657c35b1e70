"""Seeing what a callable is made of."""

import functools
import inspect
import types
from typing import Any, NamedTuple

import jax

from perfkit._compat import tracing
from perfkit.state import KINDS, MODULES, Rule, Static, is_traceable
from perfkit.step import CompiledFunction

PROFILED = "_perfkit_profiled"  # On a profiled function: itself, as `functools.wraps` copies attributes.
_MAX_LAYERS = 32


class Peeled(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_compiled(function: Any) -> bool:
    is_jitted = tracing.is_jitted(function) or tracing.is_filter_jitted(function) or tracing.jit_inside(function)
    return bool(is_jitted) or isinstance(function, CompiledFunction | jax.stages.Compiled)


def peel(function: Any) -> Peeled:
    """Without partials and profilers, and with what they bind. A compiled method is parted from its object too."""
    args, kwargs = tuple[Any, ...](), dict[str, Any]()
    for _ in range(_MAX_LAYERS):
        if isinstance(function, functools.partial):
            function, args, kwargs = function.func, (*function.args, *args), {**function.keywords, **kwargs}
        elif isinstance(function, types.MethodType) and is_compiled(peel(function.__func__).function):
            function, args = function.__func__, (function.__self__, *args)
        elif isinstance(function, types.FunctionType) and vars(function).get(PROFILED) is function:
            function = vars(function)["__wrapped__"]
        else:
            break
    return Peeled(function, args, kwargs)


def wraps_compiled(function: Any) -> bool:
    return is_compiled(inspect.unwrap(function, stop=is_compiled))


def leaves(arguments: Any) -> list[Any]:
    return jax.tree.leaves(arguments, is_leaf=lambda part: KINDS[type(part)] in MODULES)


def holds_modules(peeled: Peeled) -> bool:
    return any(KINDS[type(leaf)] in MODULES for leaf in leaves((peeled.args, peeled.kwargs)))


def suit_jit(arguments: Any, rule: Rule = Rule.VARIABLE) -> bool:
    """`jax.jit` refuses other leaves, and would drop the updates to a module."""
    return all(type(leaf) is Static or KINDS[type(leaf)] in rule.kinds for leaf in leaves(arguments))


def is_module(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    return is_traceable(owner) or tracing.jit_inside(function) is not None
