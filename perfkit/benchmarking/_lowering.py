"""Lowering any callable: a plain or jitted function, a module, a partial, or what `perfkit.compile` returns.

`peel` takes the wrappers off a callable. `compilable` then makes it a `CompiledFunction`, which follows the rules of
`jax.jit` if its arguments suit them, and otherwise those of `perfkit.compile`.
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
# The attribute that marks a profiled function. It holds the function itself, since `functools.wraps` copies attributes.
PROFILED = "_perfkit_profiled"
_MAX_LAYERS = 32
_MODULE_OPTIONS = (
    "static_argnums static_argnames donate_argnums donate_argnames in_shardings out_shardings compiler_options".split()
)


class Peeled(NamedTuple):
    """A function without its wrappers, and the arguments that it is to get."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def lower_jax_function(
    function: Callable[..., Any], *args: Any, jit_kwargs: Keywords = None, call_kwargs: Keywords = None
) -> jax.stages.Lowered:
    """Trace and lower `function(*args, **call_kwargs)`. Nothing runs.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        *args: Its arguments, real or abstract.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.

    Returns:
        The `jax.stages.Lowered`, which can be printed or compiled.

    Raises:
        TypeError: `function` is not callable, or `jit_kwargs` or `call_kwargs` is not a mapping.
        ValueError: `jit_kwargs` is given for a function that perfkit has compiled, or has an option that modules do
            not allow.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import jax_memory_stats, lower_jax_function
        >>> lowered = lower_jax_function(lambda x, n: x[:n], jnp.ones(8), 2, jit_kwargs={"static_argnums": 1})
        >>> jax_memory_stats(lowered.compile())["output_size_in_bytes"]
        8
    """
    wrapped, args, kwargs = compilable(function, args, jit_kwargs, call_kwargs)
    return wrapped.lower(*args, **kwargs)


def jax_hlo(function: Callable[..., Any], *args: Any, jit_kwargs: Keywords = None, call_kwargs: Keywords = None) -> str:
    """Show the program that `function(*args, **call_kwargs)` lowers to. Nothing runs.

    Args:
        function: A plain or jitted function, a module, or what `perfkit.compile` returns.
        *args: Its arguments, real or abstract.
        jit_kwargs: Options for `jax.jit`, such as `static_argnums`.
        call_kwargs: The function's keyword arguments.

    Returns:
        The StableHLO text, before XLA has optimized it.

    Raises:
        TypeError: As `lower_jax_function` does.
        ValueError: As `lower_jax_function` does.

    Example:
        >>> import jax.numpy as jnp
        >>> from perfkit.benchmarking import jax_hlo
        >>> "stablehlo.dot_general" in jax_hlo(lambda x: x @ x, jnp.ones((2, 2)))
        True
    """
    return lower_jax_function(function, *args, jit_kwargs=jit_kwargs, call_kwargs=call_kwargs).as_text()


def compilable(function: Any, args: tuple[Any, ...], jit_kwargs: Keywords, call_kwargs: Keywords) -> Peeled:
    """A `CompiledFunction` and its arguments: by `jax.jit`'s rules if they suit it, else by `perfkit.compile`'s."""
    options = _keywords("jit_kwargs", jit_kwargs)
    kwargs = _keywords("call_kwargs", call_kwargs)
    if not callable(function):
        raise TypeError(f"The first argument must be a function or a callable module, not a {type(function).__name__}.")
    inner = peel(function)
    needs_peeling = is_compiled(inner.function) or holds_modules(inner)
    would_shift_argnums = bool(options and inner.args)
    if needs_peeling and not would_shift_argnums:
        function = inner.function
        args = (*inner.args, *args)
        kwargs = {**inner.kwargs, **kwargs}
    if tracing.is_filter_jitted(function):  # It takes Python numbers as static.
        args, kwargs = jax.tree.map(_static_number, (args, kwargs), is_leaf=_is_module_leaf)
    return Peeled(_wrap(function, args, kwargs, options), args, kwargs)


def _keywords(name: str, given: Keywords) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a mapping or None, not a {type(given).__name__}.")
    return dict(given or {})


def _static_number(leaf: Any) -> Any:
    if KINDS[type(leaf)] is Kind.NUMBER:
        return Static(leaf)
    return leaf


def _is_module_leaf(part: Any) -> bool:
    return KINDS[type(part)] in MODULES


def _wrap(function: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> CompiledFunction[..., Any]:
    if isinstance(function, CompiledFunction):
        if options:
            raise ValueError(f"{function!r} has its options already. Give it {', '.join(options)}, not jit_kwargs.")
        return function
    if tracing.is_jitted(function) and not options:
        return ejit_around(function, function.__wrapped__, {}, {})
    if not is_module(function):
        by_jit = ejit_around(jax.jit(function, **with_own_options(function, options)), function, {}, {})
        engine, _ = engine_of(by_jit)
        if suit_jit(engine.step.options.mark_static(args, kwargs)):
            return by_jit
    for name in options:
        if name not in _MODULE_OPTIONS:
            raise ValueError(f"With modules, jit_kwargs takes only {', '.join(_MODULE_OPTIONS)}, and not {name}.")
    return for_any_signature(function, cache=False, **options)


def is_compiled(function: Any) -> bool:
    """Whether `function` is jitted or compiled already, by JAX, NNX, Equinox or perfkit."""
    is_jitted = tracing.is_jitted(function) or tracing.is_filter_jitted(function) or tracing.jit_inside(function)
    return bool(is_jitted) or isinstance(function, CompiledFunction | jax.stages.Compiled)


def peel(function: Any) -> Peeled:
    """Take off partials and profilers, and collect what they bind. A compiled method is parted from its object too."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    for _ in range(_MAX_LAYERS):
        if isinstance(function, functools.partial):
            args = (*function.args, *args)
            kwargs = {**function.keywords, **kwargs}
            function = function.func
        elif isinstance(function, types.MethodType) and is_compiled(peel(function.__func__).function):
            args = (function.__self__, *args)
            function = function.__func__
        elif isinstance(function, types.FunctionType) and vars(function).get(PROFILED) is function:
            function = vars(function)["__wrapped__"]
        else:
            break
    return Peeled(function, args, kwargs)


def wraps_compiled(function: Any) -> bool:
    """Whether `function` is compiled, or is a decorator's wrapper around one that is."""
    return is_compiled(inspect.unwrap(function, stop=is_compiled))


def leaves_or_modules(arguments: Any) -> list[Any]:
    """The leaves of a pytree, with each module and NNX variable as one leaf."""
    return jax.tree.leaves(arguments, is_leaf=_is_module_leaf)


def holds_modules(peeled: Peeled) -> bool:
    """Whether a module or an NNX variable is among the bound arguments."""
    return any(map(_is_module_leaf, leaves_or_modules((peeled.args, peeled.kwargs))))


def suit_jit(arguments: Any, rule: Rule = Rule.VARIABLE) -> bool:
    """Whether `jax.jit` is right for `arguments`. It refuses other leaves, and would drop the updates to a module."""
    return all(type(leaf) is Static or KINDS[type(leaf)] in rule.kinds for leaf in leaves_or_modules(arguments))


def is_module(function: Any) -> bool:
    """Whether `function` is a module or another pytree, a method of one, or under `nnx.jit`."""
    owner = getattr(function, "__self__", function)
    return is_traceable(owner) or tracing.jit_inside(function) is not None
