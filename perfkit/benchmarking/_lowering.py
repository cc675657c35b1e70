"""Any function as one that perfkit can lower."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from perfkit._compat import tracing
from perfkit.benchmarking import _wrappers
from perfkit.benchmarking._wrappers import Peeled
from perfkit.state import KINDS, MODULES, Kind, Static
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
    inner = _wrappers.peel(function)
    if (_wrappers.is_compiled(inner.function) or _wrappers.holds_modules(inner)) and not (options and inner.args):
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
    if not _wrappers.is_module(function):
        by_jit = ejit_around(jax.jit(function, **with_own_options(function, options)), function, {}, {})
        if _wrappers.suit_jit(engine_of(by_jit)[0].step.options.mark_static(args, kwargs)):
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
