"""Any function as one that perfkit can lower.

Seeing what a callable is made of.
"""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from perfkit._compat import tracing
from perfkit.state import KINDS, MODULES, Kind, Rule, Static, is_traceable
from perfkit.step import CompiledFunction, ejit_around, engine_of, for_any_signature, with_own_options

Keywords = Mapping[str, Any] | None
_WITH_MODULES = (
    "static_argnums static_argnames donate_argnums donate_argnames in_shardings out_shardings compiler_options".split()
)


def _keywords(name: str, given: Keywords) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a mapping or None, not a {type(given).__name__}.")
    return dict(given or {})


def compilable(function: Any, args: tuple[Any, ...], jit_kwargs: Keywords, call_kwargs: Keywords) -> Peeled:
    """A `CompiledFunction` and its arguments: by `jax.jit`'s rules if they suit it, else by `perfkit.compile`'s."""
    options, kwargs = _keywords("jit_kwargs", jit_kwargs), _keywords("call_kwargs", call_kwargs)
    if not callable(function):
        raise TypeError(f"The first argument must be a function or a callable module, not a {type(function).__name__}.")
    inner = peel(function)
    if (is_compiled(inner.function) or holds_modules(inner)) and not (options and inner.args):
        function, args, kwargs = inner.function, (*inner.args, *args), {**inner.kwargs, **kwargs}
    if tracing.is_filter_jitted(function):
        args, kwargs = jax.tree.map(_static_number, (args, kwargs), is_leaf=lambda part: KINDS[type(part)] in MODULES)
    return Peeled(_wrap(function, args, kwargs, options), args, kwargs)


def _static_number(leaf: Any) -> Any:
    return Static(leaf) if KINDS[type(leaf)] is Kind.NUMBER else leaf


def _wrap(function: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> CompiledFunction[..., Any]:
    if isinstance(function, CompiledFunction):
        if options:
            raise ValueError(f"{function!r} has its options already. Give it {', '.join(options)}, not jit_kwargs.")
        return function
    if tracing.is_jitted(function) and not options:
        return ejit_around(function, function.__wrapped__, {}, {})
    if not is_module(function):
        by_jit = ejit_around(jax.jit(function, **with_own_options(function, options)), function, {}, {})
        if suit_jit(engine_of(by_jit)[0].step.options.mark_static(args, kwargs)):
            return by_jit
    if unknown := [name for name in options if name not in _WITH_MODULES]:
        raise ValueError(f"With modules, jit_kwargs takes only {', '.join(_WITH_MODULES)}, and not {unknown[0]}.")
    return for_any_signature(function, cache=False, **options)


def lower_jax_function(
    function: Callable[..., Any], *args: Any, jit_kwargs: Keywords = None, call_kwargs: Keywords = None
) -> jax.stages.Lowered:
    """Trace and lower `function(*args, **call_kwargs)`, jitted with `jit_kwargs`. Nothing runs."""
    wrapped, args, kwargs = compilable(function, args, jit_kwargs, call_kwargs)
    return wrapped.lower(*args, **kwargs)


def jax_hlo(function: Callable[..., Any], *args: Any, jit_kwargs: Keywords = None, call_kwargs: Keywords = None) -> str:
    """The StableHLO text of what `lower_jax_function` gives."""
    return lower_jax_function(function, *args, jit_kwargs=jit_kwargs, call_kwargs=call_kwargs).as_text()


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


def leaves_or_modules(arguments: Any) -> list[Any]:
    return jax.tree.leaves(arguments, is_leaf=lambda part: KINDS[type(part)] in MODULES)


def holds_modules(peeled: Peeled) -> bool:
    return any(KINDS[type(leaf)] in MODULES for leaf in leaves_or_modules((peeled.args, peeled.kwargs)))


def suit_jit(arguments: Any, rule: Rule = Rule.VARIABLE) -> bool:
    """`jax.jit` refuses other leaves, and would drop the updates to a module."""
    return all(type(leaf) is Static or KINDS[type(leaf)] in rule.kinds for leaf in leaves_or_modules(arguments))


def is_module(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    return is_traceable(owner) or tracing.jit_inside(function) is not None
