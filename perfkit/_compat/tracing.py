"""JAX's tracing state: the transformations, settings, mesh and devices that surround the running code.

JAX keys its trace caches by this state. An epoch is a value that perfkit adds to the key, to get traces that share
nothing with earlier ones. An `Ambience` keeps the settings of a call, so that a later trace can be made under them.
"""

import contextlib
import contextvars
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import jax
from jax._src import config, core, mesh
from jax._src.interpreters import ad, batching
from jax.extend.backend import register_backend_cache

from perfkit._compat import backends

_epochs = itertools.count(1000)
_unattached: contextvars.ContextVar[Any] = contextvars.ContextVar("unattached device", default=None)


def is_top_level() -> bool:
    """Whether the running code is outside all of JAX's transformations."""
    return core.trace_state_clean()


def current_trace() -> Any:
    """The trace that new tracers belong to."""
    return core.trace_ctx.trace


def can_run_executables() -> bool:
    """False under a transformation, `jax.disable_jit` and `jax.debug_nans`, where only jit behaves."""
    # The public `jax.config.jax_disable_jit` would add a Python call to every call of a step.
    return core.trace_state_clean() and not (config.disable_jit.value or jax.debug_nans.value or jax.debug_infs.value)


def is_differentiating() -> bool:
    """Whether a derivative is being taken of the running code, or of a jit, scan or checkpoint around it."""
    return _is_called_from(ad)


def is_vmapping() -> bool:
    """Whether the running code, or a jit, scan or checkpoint around it, is being mapped."""
    return _is_called_from(batching)


def _is_called_from(module: ModuleType) -> bool:
    # Those stage their bodies in a trace that knows nothing of the outer ones, so only the call stack tells.
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(module):
        frame = frame.f_back
    return frame is not None


def checks_vma() -> bool:
    """True within a `shard_map` that tracks over which axes each value varies."""
    return config._check_vma.value


def without_vma_checks() -> AbstractContextManager[Any]:
    """Within this context JAX does not track over which axes each value varies."""
    return config._check_vma(False)


def named_axes() -> dict[Any, int]:
    """The axes that `shard_map` and `vmap` have bound, with their sizes."""
    return dict(core.get_axis_env().axis_sizes)


def thread_settings() -> dict[str, Any]:
    """The options that context managers have set in this thread, but for those that belong to the running trace."""
    own = ("check_vma", "eager_constant_folding", "jax_pgle_profiling_runs", "jax_debug_nans", "jax_debug_infs")
    states = {name: state for name, state in jax.config._value_holders.items() if isinstance(state, config.State)}
    local = {name: state.get_local() for name, state in states.items() if name not in own}
    return {name: value for name, value in local.items() if value is not config.config_ext.unset}


@contextlib.contextmanager
def with_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """Set in this thread the options that `thread_settings` gave."""
    states: Any = jax.config._value_holders
    before = {name: states[name].swap_local(value) for name, value in settings.items()}
    try:
        yield
    finally:
        for name, value in before.items():
            states[name].set_local(value)


def new_epoch() -> int:
    """A number for `in_epoch` that no trace has used yet."""
    return next(_epochs)


def fresh_trace_caches() -> AbstractContextManager[Any]:
    """Within this context no inner jit, scan or checkpoint reuses a trace made outside it."""
    return in_epoch(new_epoch())


@contextlib.contextmanager
def in_epoch(epoch: int) -> Iterator[None]:
    """Within this context, this thread shares traces and executables only with contexts of the same epoch."""
    # This setting is in the key of every trace cache, and means nothing while PGLE is off. Adding one of our own with
    # `jax.make_user_context` would instead invalidate all that the process has compiled so far.
    with config.pgle_profiling_runs(epoch), config.enable_pgle(False):
        yield


@contextlib.contextmanager
def brief_sharding_errors() -> Iterator[None]:
    """Within this context, asking a tracer for its sharding fails quickly.

    Flax asks whenever it draws a key, and ignores the error. JAX 0.10 searches the whole trace to word that error, so
    tracing a model's `__init__` takes quadratic time.
    """

    def refuse(tracer: Any) -> None:
        raise AttributeError(f"The 'sharding' attribute is not available on {tracer._error_repr()}.")

    tracer_type: Any = jax.core.Tracer
    original = vars(tracer_type)["sharding"]
    if "_origin_msg" not in original.fget.__code__.co_names:
        yield
        return
    tracer_type.sharding = property(refuse)
    try:
        yield
    finally:
        tracer_type.sharding = original


def on_clear_caches(callback: Callable[[], None]) -> None:
    """Have `jax.clear_caches()` call `callback`, for as long as that is alive."""
    vars(callback).update(cache_clear=callback, cache_info=lambda: None)
    register_backend_cache(callback, "perfkit")


def context_key() -> Hashable:
    """The ambient state that makes `jax.jit` trace again within one process."""
    return config.trace_context(), concrete_mesh()


def concrete_mesh() -> Any:
    """The mesh set by `jax.set_mesh`, or None."""
    current = mesh.get_concrete_mesh()
    if current is None or current.empty:
        return None
    return current


def platform() -> str:
    """Where the program that is being traced will run, as far as a trace can know."""
    current = concrete_mesh()
    if current is not None:
        return current.devices.flat[0].platform
    chosen = unattached_device()
    if chosen is None:
        chosen = jax.config.jax_default_device
    if not chosen:
        return jax.default_backend()
    return getattr(chosen, "platform", chosen)  # The setting is a device or the name of a platform.


def has_other_ranks() -> bool:
    """Whether this process is one of a job's several."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def device_count() -> int:
    """The number of devices of the machine that the program is for."""
    device = unattached_device()
    if device is None:
        return jax.device_count()
    return len(device.client.devices())


def unattached_device() -> Any:
    """One of the devices that the program is for, if they are not attached."""
    current = concrete_mesh()
    if current is None:
        return _unattached.get()
    return backends.unattached_among(current.devices.flat)


@contextlib.contextmanager
def for_devices(devices: Iterable[Any]) -> Iterator[None]:
    """Tell `platform` and `device_count` the devices of a trace, where only its arguments name them."""
    token = _unattached.set(backends.unattached_among(devices))
    try:
        yield
    finally:
        _unattached.reset(token)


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


def is_jitted(function: Any) -> bool:
    """Whether `jax.jit` made it. `functools.wraps` copies the attributes of one that it did."""
    return type(function).__name__ == "PjitFunction"


def jit_inside(function: Any) -> Any:
    """The `jax.jit` that `nnx.jit` is made of, or None for any other function."""
    if not type(function).__module__.startswith("flax.nnx"):
        return None
    inner = getattr(function, "jitted_fn", None)
    return inner if is_jitted(inner) else None


def is_filter_jitted(function: Any) -> bool:
    """Whether `eqx.filter_jit` made it."""
    return type(function).__module__ == "equinox._jit"


class Ambience(NamedTuple):
    """The settings that surround a call."""

    jax_settings: list[tuple[Any, Any]]  # Each of JAX's holders, the mesh's among them, with its value.
    axis_rules: Any  # Flax's, or None if it is not imported.


def _holders() -> list[Any]:
    """The objects that hold JAX's settings.

    That of `with mesh:` is left out, as it is only a cache key for state that JAX keeps elsewhere.
    """
    members = [*jax.config._value_holders.values(), *vars(config).values(), *vars(mesh).values()]
    found = {id(member): member for member in members if isinstance(member, config.config_ext.Config)}
    return [holder for holder in found.values() if holder is not config.mesh_context_manager]


def capture_ambience() -> Ambience:
    """The settings that are in force in this thread."""
    spmd = sys.modules.get("flax.core.spmd")
    axis_rules = None
    if spmd is not None:
        axis_rules = spmd.get_logical_axis_rules()
    return Ambience([(holder, holder.value) for holder in _holders()], axis_rules)


@contextlib.contextmanager
def restored_ambience(ambience: Ambience) -> Iterator[None]:
    """Put the captured settings in force, for this thread only."""
    with contextlib.ExitStack() as stack:
        for holder, value in ambience.jax_settings:
            if holder.value is not value:
                stack.callback(holder.set_local, holder.swap_local(value))
        if ambience.axis_rules is not None:
            stack.enter_context(sys.modules["flax.core.spmd"].logical_axis_rules(ambience.axis_rules))
        yield
