"""Calling a step of `perfkit.compile` through `jax.jit`, where an executable would not behave like it."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import safe_compile, tracing
from perfkit.compiler import (
    Arithmetic,
    StaticNumbers,
    Trace,
    are_numbers_passed,
    auto_axes_context,
    blaming_numbers,
    check_python_ints,
    check_silent_uses,
    from_auto,
    settle_static_numbers,
    static_numbers_at,
    to_auto,
    with_auto_axes_fallback,
)
from perfkit.distributed import constrain, using_mesh
from perfkit.state import (
    Call,
    Changes,
    Graph,
    apply_changes,
    check_mutable,
    replacements,
)
from perfkit.step import _shardings
from perfkit.step._running import Observed, Settings, as_trace, name_after, naming_arguments, run_flat
from perfkit.step._shardings import Placement, declared_output_shardings
from perfkit.step._step import Step
from perfkit.tuning import untuned

_MAX_REMEMBERED = 256


class _JitKey(NamedTuple):
    """The static argument of the function that `ThroughJit` jits."""

    graph: Graph
    in_shardings: tuple[tuple[int, Any], ...]  # By an input's position.
    static: StaticNumbers
    as_auto: bool


class _Numbers(NamedTuple):
    """A choice of static numbers that has worked, and the arithmetic among the others that must not wrap."""

    static: StaticNumbers
    arithmetic: Arithmetic


class ThroughJit:
    """Calls a step by `jax.jit`. Nothing is donated, tuned or stored."""

    def __init__(self, step: Step, placement: Placement) -> None:
        def flat(key: _JitKey, *arrays: Any) -> tuple[Observed, list[Any]]:
            with untuned():
                return _run_with_constraints(step, placement, key, list(arrays))

        name_after(step, flat)
        self._step = step
        self._placement = placement
        self._nested = jax.jit(flat, static_argnums=0)
        # JAX takes compiler options at the top level only.
        self._outermost = jax.jit(flat, static_argnums=0, compiler_options=dict(step.options.compiler_options))
        self._known: dict[Hashable, list[_Numbers]] = {}  # JAX does not remember the traces that failed.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._step
        mesh = self._placement.mesh
        call = step.flatten(*step.options.mark_static(args, kwargs))
        in_shardings = self._in_shardings(call)

        def apply(function: Callable[..., Any], static: StaticNumbers) -> Any:
            def attempt(as_auto: bool) -> Any:
                return function(_JitKey(call.graph, in_shardings, static, as_auto), *call.arrays)

            result, _ = with_auto_axes_fallback(mesh, attempt)
            return result

        with using_mesh(mesh), naming_arguments(call):
            jitted = self._nested
            if tracing.is_top_level():
                jitted = safe_compile.with_safe_options(self._outermost)
            static = self._static_numbers(call, functools.partial(apply, jitted.trace))
            observed, outputs = apply(jitted, static)
        check_mutable(observed.changes, call.objects)
        return apply_changes(observed.changes, outputs, call.objects)

    def _in_shardings(self, call: Call) -> tuple[tuple[int, Any], ...]:
        placement = self._placement
        found = []
        for position, (entry, label) in placement.declared_inputs(call, self._step.options.static).items():
            shape = np.shape(call.arrays[position])
            sharding, _ = _shardings.resolve(entry, shape, f"The argument {label}", placement.mesh)
            found.append((position, sharding))
        return tuple(found)

    def _static_numbers(self, call: Call, trace: Callable[[StaticNumbers], Any]) -> StaticNumbers:
        numbers = self._step.numbers(call)
        if not numbers or jax.config.jax_disable_jit:
            return ()
        if len(self._known) > _MAX_REMEMBERED:
            self._known.clear()
        key = call.graph, tuple(numbers), tuple(map(jax.typeof, call.arrays)), tracing.context_key()
        choices = self._known.setdefault(key, [])
        for static, arithmetic in choices:
            if are_numbers_passed(static, call.arrays) and not arithmetic.wrapping_inputs(call.arrays):
                return static
        found = settle_static_numbers(functools.partial(_try_numbers, call, numbers, trace))
        choices[:] = [found, *choices[:_MAX_REMEMBERED]]
        return found.static


def _try_numbers(
    call: Call, numbers: list[int], trace: Callable[[StaticNumbers], Any], static: frozenset[int]
) -> _Numbers:
    """Raises `NeedsValues` unless `static` suffices. JAX keeps the trace that succeeds, for the call."""

    def trace_with(further: Collection[int]) -> Trace:
        return as_trace(trace(static_numbers_at(static.union(further), call.arrays)))

    traced_numbers = [position for position in numbers if position not in static]
    with blaming_numbers(call, traced_numbers, trace_with):
        found = trace_with(())
    check_silent_uses(found, traced_numbers, call, trace_with)
    arithmetic, _ = check_python_ints(found, call, may_widen=False)
    return _Numbers(static_numbers_at(static, call.arrays), arithmetic)


def _run_with_constraints(
    step: Step, placement: Placement, key: _JitKey, arrays: list[Any]
) -> tuple[Observed, list[Any]]:
    """`run_flat` within another trace, where only constraints can stand for `in_shardings` and `out_shardings`."""
    mesh = placement.mesh
    plan = step.options.fixed_plan()
    remat = step.options.memory.session(plan)
    settings = Settings(
        static=key.static,
        plan=plan,
        remat=remat,
        rewrites=step.options.rewrites.session(plan, remat, is_outermost=False),
    )
    for position, sharding in key.in_shardings:
        arrays[position] = constrain(arrays[position], sharding)
    if mesh is not None and tracing.concrete_mesh() is None and not jax.sharding.get_abstract_mesh().manual_axes:
        arrays = [_tied_to_devices(array, mesh) for array in arrays]

    if not key.as_auto:
        observed, outputs = run_flat(step, key.graph, arrays, settings)
        for output, sharding in _out_shardings(placement, key.graph, observed.changes, outputs).items():
            outputs[output] = constrain(outputs[output], getattr(sharding, "sharding", sharding))
        return observed, outputs

    assert mesh is not None
    with auto_axes_context(mesh):
        observed, outputs = run_flat(step, key.graph, to_auto(arrays), settings)
    shardings = _out_shardings(placement, key.graph, observed.changes, outputs)
    for position, output in replacements(observed.changes, key.graph):
        shardings.setdefault(output, NamedSharding(mesh, jax.typeof(arrays[position]).sharding.spec))
    return observed, [from_auto(array, shardings.get(output), mesh) for output, array in enumerate(outputs)]


def _out_shardings(placement: Placement, graph: Graph, changes: Changes, outputs: Sequence[Any]) -> dict[int, Any]:
    return declared_output_shardings(placement, graph, changes, [jax.typeof(output) for output in outputs])


def _tied_to_devices(array: Any, mesh: Mesh) -> Any:
    """Within a trace a mesh can be set only without its devices. A constraint that asks nothing names them."""
    if isinstance(array, jax.Ref) or not mesh.are_all_axes_auto:
        return array
    unconstrained = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * np.ndim(array))
    return constrain(array, NamedSharding(mesh, unconstrained))
