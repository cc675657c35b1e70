"""Calling a step by `jax.jit`, as under a transformation, where an executable cannot run."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import safe_compile, tracing
from perfkit.distributed import _meshes, _shardings
from perfkit.state import _changes
from perfkit.state._call import Call
from perfkit.state._changes import Changes
from perfkit.state._graph import Graph
from perfkit.step import _evaluation, _explicit, _integers, _numbers, _pinning, _placement
from perfkit.step._arithmetic import Arithmetic
from perfkit.step._numbers import StaticNumbers
from perfkit.tuning import _scopes

if TYPE_CHECKING:
    from perfkit.step._tracing import ModuleStep

_MAX_VARIANTS = 256


@jax.tree_util.register_static
class _Carrier:
    """Takes `Changes` out of `jax.jit`, also when the trace is cached."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes


class _Variant(NamedTuple):
    static: StaticNumbers
    arithmetic: Arithmetic


class ThroughJit:
    def __init__(self, step: "ModuleStep") -> None:
        def flat(
            graph: Graph, declared: tuple[Any, ...], static: StaticNumbers, as_auto: bool, *arrays: Any
        ) -> tuple[_Carrier, list[Any]]:
            with _scopes.untuned():
                return _run(step, graph, declared, static, as_auto, list(arrays))

        _evaluation.name_after(step, flat)
        self._step = step
        self._nested = jax.jit(flat, static_argnums=(0, 1, 2, 3))
        # JAX takes compiler options at the top level only.
        xla_options = dict(step.options.compiler_options)
        self._outermost = jax.jit(flat, static_argnums=(0, 1, 2, 3), compiler_options=xla_options)
        self._variants: dict[Hashable, list[_Variant]] = {}  # JAX does not remember the traces that failed.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, mesh = self._step, self._step.placement.mesh
        call = step.flatten(*step.options.mark_static(args, kwargs))
        declared = tuple(
            (n, _placement.resolve(entry, np.shape(call.arrays[n]), f"The argument {label}", mesh)[0])
            for n, (entry, label) in step.placement.declared_inputs(call, step.options.static).items()
        )

        def apply(function: Callable[..., Any], static: StaticNumbers) -> Any:
            return _explicit.with_fallback(
                mesh,
                lambda: function(call.graph, declared, static, False, *call.arrays),
                lambda: function(call.graph, declared, static, True, *call.arrays),
            )[0]

        with _meshes.using(mesh), _evaluation.naming_arguments(call):
            jitted = safe_compile.with_safe_options(self._outermost) if tracing.is_top_level() else self._nested
            static = self._static_numbers(call, functools.partial(apply, jitted.trace))
            carrier, outputs = apply(jitted, static)
        _changes.check_mutable(carrier.changes, call.objects)
        return _changes.apply(carrier.changes, outputs, call.objects)

    def _static_numbers(self, call: Call, trace: Callable[[StaticNumbers], Any]) -> StaticNumbers:
        numbers = self._step.numbers(call)
        if not numbers or jax.config.jax_disable_jit:
            return ()
        if len(self._variants) > _MAX_VARIANTS:
            self._variants.clear()
        key = call.graph, tuple(numbers), tuple(map(jax.typeof, call.arrays)), tracing.context_key()
        variants = self._variants.setdefault(key, [])
        for static, arithmetic in variants:
            if _numbers.are_passed(static, call.arrays) and not arithmetic.wrapping_inputs(call.arrays):
                return static
        found = _numbers.settle(functools.partial(_attempt, call, numbers, trace))
        variants[:] = [found, *variants[:_MAX_VARIANTS]]
        return found.static


def _attempt(call: Call, numbers: list[int], trace: Callable[[StaticNumbers], Any], static: frozenset[int]) -> _Variant:
    """JAX keeps the trace that succeeds, so the call does not repeat it."""

    def stage(further: Collection[int]) -> _numbers.Staged:
        traced = trace(_numbers.values_at(static.union(further), call.arrays))
        return _numbers.Staged(traced.jaxpr, traced.out_info[0].changes)

    traced_numbers = [position for position in numbers if position not in static]
    try:
        staged = stage(())
    except Exception as error:
        _numbers.blame(error, traced_numbers, call.arrays, stage)
        raise
    _numbers.check_silent_uses(staged, traced_numbers, call, stage)
    arithmetic, _ = _integers.analyse(staged.jaxpr, call, may_widen=False)
    _numbers.check_arithmetic(arithmetic, call)
    return _Variant(_numbers.values_at(static, call.arrays), arithmetic)


def _run(
    step: "ModuleStep", graph: Graph, declared: tuple[Any, ...], static: StaticNumbers, as_auto: bool, arrays: list[Any]
) -> tuple[_Carrier, list[Any]]:
    mesh, plan = step.placement.mesh, step.options.fixed_plan()
    session = step.options.memory.session(plan)
    for n, sharding in declared:
        arrays[n] = _shardings.constrain(arrays[n], sharding)
    if mesh is not None and tracing.concrete_mesh() is None and not jax.sharding.get_abstract_mesh().manual_axes:
        arrays = [_anchor(array, mesh) for array in arrays]
    if as_auto and mesh is not None:
        with _explicit.auto_context(mesh):
            inputs = _explicit.to_auto(arrays)
            after, values = _evaluation.evaluate(step, graph, inputs, static, session, plan.hyperparams)
    else:
        after, values = _evaluation.evaluate(step, graph, arrays, static, session, plan.hyperparams)
    changes, positions = _changes.compare(graph, after, 0)
    outputs = [values[position] for position in positions]
    shardings = _pinning.declared(step.placement, graph, changes, [jax.typeof(output) for output in outputs])
    if as_auto and mesh is not None:
        for n, output in _changes.replacements(changes, graph):
            shardings.setdefault(output, NamedSharding(mesh, jax.typeof(arrays[n]).sharding.spec))
        outputs = [_explicit.from_auto(output, shardings.get(n), mesh) for n, output in enumerate(outputs)]
    else:
        for n, sharding in shardings.items():
            outputs[n] = _shardings.constrain(outputs[n], getattr(sharding, "sharding", sharding))
    return _Carrier(changes), outputs


def _anchor(array: Any, mesh: Any) -> Any:
    """Within a trace a mesh can be set only without its devices. A constraint that asks nothing names them."""
    if isinstance(array, jax.Ref) or not mesh.are_all_axes_auto:
        return array
    return _shardings.constrain(
        array, NamedSharding(mesh, PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * np.ndim(array)))
    )
