"""The user's function as a function of flat arrays, traced and lowered."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.extend

from perfkit._compat import executables, tracing
from perfkit._compat.pytrees import Registry
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._watch import watching
from perfkit.distributed import _meshes, _traced_splits
from perfkit.memory._interception import Session
from perfkit.state import _changes
from perfkit.state._call import Call
from perfkit.state._changes import Changes
from perfkit.state._graph import Rule
from perfkit.step import _donation, _evaluation, _explicit, _integers, _numbers, _pinning, _placement
from perfkit.step._placement import Placement
from perfkit.step._plan import Plan
from perfkit.step._specs import Spec, SpecsOf, relaxed_specs
from perfkit.step._step import Fallback, Step, Trace
from perfkit.step._through_jit import ThroughJit
from perfkit.timing import Phases
from perfkit.tuning import _scopes


@dataclass(frozen=True)
class ModuleStep(Step):
    """`perfkit.compile`'s rules."""

    bound: int = 0  # How many leading arguments the wrapper itself holds.
    placement: Placement = field(default_factory=Placement)

    registry = Registry()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self.parameters, Rule.INPUT)

    def specs_for(self, call: Call, known: Collection[tuple[Spec, ...]] = ()) -> SpecsOf:
        if not self.placement.pins_state:
            return relaxed_specs
        return _placement.Inputs(self.placement, call, self.options.static, known)

    def trace(
        self, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases, plan: Plan
    ) -> Trace:
        batch_slots = _placement.batch_slots(call)
        batches = [(specs[n].shape, specs[n].sharding) for n in sorted(batch_slots)]
        state = [spec.sharding for n, spec in enumerate(specs) if n not in batch_slots]
        added = {name: value for name, value in plan.hyperparams.items() if name not in call.given_names()}
        plan = dataclasses.replace(plan, hyperparams=added)
        shards = {shape[0]: shape[0] // on.shard_shape(shape)[0] for shape, on in batches if on and shape and shape[0]}
        split = {rows: parts for rows, parts in shards.items() if parts > 1}
        scope = _scopes.Scope(deadline=plan.deadline, pins=plan.pins, script=plan.script, shards=split)
        with tracing.fresh_trace_caches(), _traced_splits.knowing(batches, state), _scopes.entered(scope):
            trace = _trace(self, call, specs, fingerprint, phases, plan)
        return trace._replace(plan=plan, decisions=scope.decisions, script=scope.labels)

    def numbers(self, call: Call) -> list[int]:
        return _numbers.positions_in(call)

    def through_jit(self) -> Fallback:
        return ThroughJit(self)

    def context(self) -> AbstractContextManager[Any]:
        return _meshes.using(self.placement.mesh)

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        mesh = self.placement.mesh
        return (
            super().devices(specs)
            | _placement.devices_in(self.placement.outputs)
            | set(mesh.devices.flat if mesh else ())
        )

    def roots(self) -> dict[str, Any]:
        outputs = self.placement.outputs
        roots = {**super().roots(), **self.options.memory.roots(), **self.options.tuning.roots()}
        return roots if outputs is None else {**roots, "the option out_shardings": outputs}

    def describe_options(self) -> dict[str, str]:
        return {**super().describe_options(), **self.placement.describe()}


def _trace(
    step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases, plan: Plan
) -> Trace:
    options, mesh = step.options, step.placement.mesh
    with phases("trace"):
        staged = _stage_checking_numbers(step, call, specs, fingerprint, plan)
        changes = staged.changes
        arithmetic, jaxpr = _integers.analyse(staged.jaxpr, call, may_widen=True)
        _numbers.check_arithmetic(arithmetic, call)
        if staged.session:
            staged.session.check_inputs(jaxpr, len(specs))
        donation = _donation.choose(call, specs, changes, jaxpr, options, step.bound, is_training=staged.is_training)
        shardings = _pinning.choose(step.placement, call, specs, changes, jaxpr)
        if staged.note and mesh:
            final = _explicit.wrap(jaxpr, shardings, mesh)
        else:
            final = staged.function if jaxpr is staged.jaxpr else _as_function(jaxpr)
        _evaluation.name_after(step, final)
        pinned: dict[str, Any] = {"out_shardings": shardings} if any(shardings) else {}
        xla_options = executables.keeping_remat(options.compiler_options, jaxpr, tracing.platform())
        # What to donate and to pin is known only now. JAX finds the trace in its cache.
        jitted = jax.jit(final, donate_argnums=donation.inputs(), compiler_options=xla_options, **pinned)
        traced = jitted.trace(*[spec.abstract() for spec in specs])
    with phases("lower"):
        lowered = traced.lower()
    return Trace(
        lowered,
        changes,
        donation,
        captured=[*jaxpr.consts, *executables.constants(lowered)],
        notes=tuple(filter(None, [staged.note, donation.note()])),
        jaxpr=jaxpr,
        session=staged.session,
        argument_bytes=sum(spec.bytes_per_device() for spec in specs),
        arithmetic=arithmetic,
    )


class _Staged(NamedTuple):
    function: Callable[..., list[Any]]  # Of flat arrays.
    jaxpr: Any
    changes: Changes
    is_training: bool
    session: Session | None
    note: str | None  # Set if the mesh's axes had to be taken as Auto.


def _stage_checking_numbers(
    step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, plan: Plan
) -> _Staged:
    """Raises `NeedsValues` if a Python number that `specs` trace must be static."""
    numbers = [position for position in step.numbers(call) if specs[position].static is None]

    def probe(static: Collection[int]) -> _numbers.Staged:
        other_specs = _numbers.with_static(specs, _numbers.values_at(static, call.arrays))
        with tracing.fresh_trace_caches(), _scopes.entered(_scopes.Scope(pins=plan.pins)):
            other = _stage(step, call, other_specs, None, plan)
        return _numbers.Staged(other.jaxpr, other.changes)

    with _evaluation.naming_arguments(call):
        try:
            staged = _stage(step, call, specs, fingerprint, plan)
        except Exception as error:
            _numbers.blame(error, numbers, call.arrays, probe)
            raise
    _numbers.check_silent_uses(_numbers.Staged(staged.jaxpr, staged.changes), numbers, call, probe)
    return staged


def _stage(step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, plan: Plan) -> _Staged:
    graph, options, mesh = call.graph, step.options, step.placement.mesh
    # Passing on what a training step left alone saves a copy of every frozen weight.
    forwardable = call.walker.outer_arrays if step.placement.outputs is None else 0
    session = options.memory.session(plan)
    static = _numbers.in_specs(specs)
    seen: list[tuple[Changes, bool]] = []

    def flat(*arrays: Any) -> list[Any]:
        with watching(fingerprint) if fingerprint else contextlib.nullcontext():
            after, values = _evaluation.evaluate(step, graph, arrays, static, session, plan.hyperparams)
        is_training = _donation.is_training_step(graph, after)
        changes, outputs = _changes.compare(graph, after, forwardable if is_training and options.donate is None else 0)
        seen.append((changes, is_training))
        return [values[position] for position in outputs]

    def as_given() -> Any:
        return jax.jit(flat).trace(*[spec.abstract() for spec in specs]).jaxpr

    def on_auto_axes() -> Any:
        with _meshes.using(mesh and _meshes.with_auto_axes(mesh)):
            return jax.jit(flat).trace(*[spec._replace(sharding=None, layout=None).abstract() for spec in specs]).jaxpr

    _evaluation.name_after(step, flat)
    jaxpr, note = _explicit.with_fallback(mesh, as_given, on_auto_axes)
    return _Staged(flat, jaxpr, *seen[0], session, note)


def _as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    def flat(*arrays: Any) -> list[Any]:
        return jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)

    return flat
