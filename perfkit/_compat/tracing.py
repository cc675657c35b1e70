"""JAX's tracing state, and the insides of jaxprs."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax
from jax._src import config, core, mesh, util

_epochs = itertools.count(1000)


def is_top_level() -> bool:
    return core.trace_state_clean()


def can_run_executables() -> bool:
    """False under a transformation, `jax.disable_jit` and `jax.debug_nans`, where only jit behaves."""
    return core.trace_state_clean() and not (
        config.disable_jit.value or config.debug_nans.value or config.debug_infs.value
    )


def fresh_trace_caches() -> AbstractContextManager[Any]:
    """Within this context no inner jit, scan or checkpoint reuses a trace made outside it."""
    # This setting is in the key of every trace cache and shapes no program. Adding one of our own with
    # `jax.make_user_context` would instead invalidate all that the process has compiled so far.
    return config.pgle_profiling_runs(next(_epochs))


def on_clear_caches(callback: Callable[[], None]) -> None:
    """Have `jax.clear_caches()` call `callback`, for as long as that is alive."""
    vars(callback).update(cache_clear=callback, cache_info=lambda: None)
    util.register_cache(callback, "perfkit")


def context_key() -> Hashable:
    """The ambient state that makes `jax.jit` trace again within one process."""
    return config.trace_context(), concrete_mesh()


def concrete_mesh() -> Any:
    """The mesh set by `jax.set_mesh`, or None."""
    current = mesh.get_concrete_mesh()
    return None if current is None or current.empty else current


def contexts() -> dict[str, Any]:
    """The ambient state that shapes programs and is not a named `jax.config` option."""
    options = jax.config.values
    found: dict[str, Any] = {"set_mesh": concrete_mesh()}
    for name, value in zip(config.trace_context_names(), config.trace_context(), strict=True):
        if name not in options and name != "axis_env_state":
            while name in found:  # All user contexts have the same name.
                name += "'"
            found[name] = getattr(value, "val", value)
    return found


def bodies(eqn: Any) -> Iterator[tuple[Any, list[Any]]]:
    """The jaxprs whose results become `eqn`'s results, each with the variables that it receives."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        for branch in params["branches"]:
            yield branch, eqn.invars[1:]
    elif name == "while":
        yield params["body_jaxpr"], eqn.invars[params["cond_nconsts"] :]
    elif (body := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
        inner = open_jaxpr(body)
        if (len(inner.invars), len(inner.outvars)) == (len(eqn.invars), len(eqn.outvars)):
            yield body, eqn.invars


def open_jaxpr(jaxpr: Any) -> Any:
    """Older JAX wraps a jaxpr and its constants in a `ClosedJaxpr`."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def is_literal(variable: Any) -> bool:
    return isinstance(variable, core.Literal)


def call_stack(eqn: Any) -> list[CodeType]:
    """The code that was running when `eqn` was staged, innermost first."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else traceback.raw_frames()[0]


def selected_arguments(jitted: Any) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """The positions and names of the static arguments, and of the donated ones, as `jax.jit` resolved them."""
    info = jitted._jit_info
    return [(info.static_argnums, info.static_argnames), (info.donate_argnums, info.donate_argnames)]
