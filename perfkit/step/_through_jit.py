"""Calling a step by `jax.jit`, as under a transformation, where an executable cannot run."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import tracing
from perfkit.distributed import _meshes, _shardings
from perfkit.state import _changes
from perfkit.state._changes import Changes
from perfkit.state._graph import Graph
from perfkit.step import _evaluation, _explicit, _pinning, _placement
from perfkit.tuning import _scopes

if TYPE_CHECKING:
    from perfkit.step._tracing import ModuleStep


@jax.tree_util.register_static
class _Carrier:
    """Takes `Changes` out of `jax.jit`, also when the trace is cached."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes


class ThroughJit:
    def __init__(self, step: "ModuleStep") -> None:
        def flat(graph: Graph, declared: tuple[Any, ...], as_auto: bool, *arrays: Any) -> tuple[_Carrier, list[Any]]:
            with _scopes.untuned():
                return _run(step, graph, declared, as_auto, list(arrays))

        _evaluation.name_after(step, flat)
        self._step = step
        self._nested = jax.jit(flat, static_argnums=(0, 1, 2))
        # JAX takes compiler options at the top level only.
        self._outermost = jax.jit(flat, static_argnums=(0, 1, 2), compiler_options=dict(step.options.compiler_options))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, mesh = self._step, self._step.placement.mesh
        call = step.flatten(*step.options.mark_static(args, kwargs))
        jitted = self._outermost if tracing.is_top_level() else self._nested
        declared = tuple(
            (n, _placement.resolve(entry, np.shape(call.arrays[n]), f"The argument {label}", mesh)[0])
            for n, (entry, label) in step.placement.declared_inputs(call, step.options.static).items()
        )
        with _meshes.using(mesh), _evaluation.naming_arguments(call):
            (carrier, outputs), _ = _explicit.with_fallback(
                mesh,
                lambda: jitted(call.graph, declared, False, *call.arrays),
                lambda: jitted(call.graph, declared, True, *call.arrays),
            )
        _changes.check_mutable(carrier.changes, call.objects)
        return _changes.apply(carrier.changes, outputs, call.objects)


def _run(
    step: "ModuleStep", graph: Graph, declared: tuple[Any, ...], as_auto: bool, arrays: list[Any]
) -> tuple[_Carrier, list[Any]]:
    mesh, plan = step.placement.mesh, step.options.fixed_plan()
    session = step.options.memory.session(plan)
    for n, sharding in declared:
        arrays[n] = _shardings.constrain(arrays[n], sharding)
    if mesh is not None and tracing.concrete_mesh() is None and not jax.sharding.get_abstract_mesh().manual_axes:
        arrays = [_anchor(array, mesh) for array in arrays]
    if as_auto and mesh is not None:
        with _explicit.auto_context(mesh):
            after, values = _evaluation.evaluate(step, graph, _explicit.to_auto(arrays), session, plan.hyperparams)
    else:
        after, values = _evaluation.evaluate(step, graph, arrays, session, plan.hyperparams)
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
