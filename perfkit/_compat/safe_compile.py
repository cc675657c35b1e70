"""Compiling around the faults of some versions of JAX.

`compile_safely` and `safe_jit` add the options that keep XLA from computing wrong numbers. The former also avoids a
build for profiling, and makes the executable accept dtypes of under 8 bits, which devices pack several to a byte.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
from jax._src import config, pjit
from jax.experimental.layout import Layout

from perfkit._compat import tracing

# A matrix-vector product and a sum, mapped over 32,769 rows, get one row wrong (jax issue 39103).
_MISCOMPILES_FUSED_REDUCTIONS = jax.__version_info__ < (0, 11)

_safe_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By the jit that each replaces.


def accepting_packed(compiled: Any) -> jax.stages.Compiled:
    """`compiled`, changed so that it takes placed arrays with dtypes of under 8 bits.

    On JAX 0.10's CPU backend they are packed, but their layouts say that they are not. An executable that was compiled
    ahead of time compares the layouts and refuses them, where `jax.jit` runs.
    """
    executable = compiled._executable
    required = list(executable._xla_in_layouts)
    for position, layout in enumerate(required):
        if layout is None or not layout.sub_byte_element_size_in_bits:
            continue
        if list(layout.major_to_minor) != sorted(layout.major_to_minor):  # These report it rightly.
            continue
        aval = executable.in_avals[position]
        device = executable._in_shardings[position]._device_assignment[0]
        if device.platform == "cpu" and not _reports_packing(device, aval.dtype):
            required[position] = Layout(layout.major_to_minor, layout.tiling)
    executable._xla_in_layouts = required
    return compiled


def _reports_packing(device: Any, dtype: Any) -> bool:
    default = Layout.from_pjrt_layout(device.client.get_default_layout(dtype, (8,), device))
    return bool(default.sub_byte_element_size_in_bits)


def safe_options(platform: str) -> dict[str, Any]:
    """Compiler options without which this version of JAX computes wrong numbers on `platform`."""
    if platform == "cpu" and _MISCOMPILES_FUSED_REDUCTIONS:
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return {}


def missing_options(lowered: Any) -> dict[str, Any]:
    """The safe options that the user has not set."""
    given = dict(lowered._lowering._compiler_options_kvs)
    options = safe_options(lowered._lowering._platforms[0])
    return {name: value for name, value in options.items() if name not in given}


def compile_safely(lowered: Any, compiler_options: Mapping[str, Any] | None = None, **rest: Any) -> jax.stages.Compiled:
    """`lowered.compile`, with the safe options. Everything that perfkit compiles goes through this."""
    options = {**missing_options(lowered), **(compiler_options or {})}
    # Under either setting JAX makes a slower build, for profiling. Only `jax.jit` ever replaces that with the real one.
    with config.enable_pgle(False), config.compilation_cache_expect_pgle(False):
        compiled = jax.stages.Lowered.compile(lowered, options or None, **rest)
    return accepting_packed(compiled)


def is_pgle_enabled() -> bool:
    """Whether `jax.jit` would profile its first runs, and then compile again."""
    return config.enable_pgle.value and config.pgle_profiling_runs.value > 0


def with_safe_options(jitted: Any) -> Any:
    """What to call here in the place of a `jax.jit` that JAX compiles by itself.

    Within another transformation it is `jitted`, since JAX takes compiler options at the top level only.
    """
    options = safe_options(tracing.platform())
    if not options or not tracing.is_top_level():
        return jitted
    if jitted not in _safe_twins:
        info = jitted._jit_info
        merged = {**options, **dict(info.compiler_options_kvs)}
        _safe_twins[jitted] = pjit._cpp_pjit(jitted._fun, info._replace(compiler_options_kvs=tuple(merged.items())))
    return _safe_twins[jitted]


class _SafeJit:
    """A jitted function that adds the safe options wherever JAX takes them."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_safe_options(self._jitted)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(with_safe_options(object.__getattribute__(self, "_jitted")), name)


def safe_jit(function: Any, **options: Any) -> Any:
    """`jax.jit`, or on a version of JAX that needs the safe options, a proxy that adds them."""
    jitted = jax.jit(function, **options)
    if _MISCOMPILES_FUSED_REDUCTIONS:
        return _SafeJit(jitted)
    return jitted
