"""JAX's tracing state."""

import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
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


def platform() -> str:
    """Where the program that is being traced will run, as far as a trace can know."""
    if (current := concrete_mesh()) is not None:
        return current.devices.flat[0].platform
    chosen = jax.config.jax_default_device
    return getattr(chosen, "platform", chosen) or jax.default_backend()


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


def selected_arguments(jitted: Any) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """The positions and names of the static arguments, and of the donated ones, as `jax.jit` resolved them."""
    info = jitted._jit_info
    return [(info.static_argnums, info.static_argnames), (info.donate_argnums, info.donate_argnames)]
