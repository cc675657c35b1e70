"""Tracing and analysing a step by the rules of `perfkit.compile`."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit._compat import tracing
from perfkit._compat.pytrees import Registry
from perfkit.compiler import (
    Program,
    Spec,
    SpecsOf,
    Trace,
    blaming_numbers,
    check_python_ints,
    check_silent_uses,
    fitted_to_device,
    number_positions,
    relaxed_specs,
    static_numbers_of,
    with_auto_axes_fallback,
)
from perfkit.distributed import knowing_splits, using_mesh, with_auto_axes
from perfkit.fingerprint import Fingerprint
from perfkit.planning import Plan
from perfkit.state import (
    Call,
    Rule,
)
from perfkit.step import _shardings
from perfkit.step._donation import choose_donation
from perfkit.step._running import Observed, Settings, as_trace, name_after, naming_arguments, run_flat
from perfkit.step._shardings import Placement, output_shardings
from perfkit.step._step import Fallback, Step
from perfkit.step._through_jit import ThroughJit
from perfkit.tuning import Scope, in_scope


@dataclass(frozen=True)
class ModuleStep(Step):
    """`perfkit.compile`'s rules: modules and pytrees are arguments, and NNX objects are updated in place."""

    bound: int = 0  # How many leading arguments the wrapper itself holds.
    placement: Placement = field(default_factory=Placement)

    registry = Registry()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self.parameters, Rule.INPUT)

    def specs_for(self, call: Call, known: Collection[tuple[Spec, ...]] = ()) -> SpecsOf:
        if not self.placement.pins_state:
            return relaxed_specs
        return _shardings.PlacedSpecs(self.placement, call, self.options.static, known)

    def trace(self, call: Call, specs: Sequence[Spec], plan: Plan, fingerprint: Fingerprint | None = None) -> Trace:
        numbers = [position for position in self.numbers(call) if specs[position].static is None]

        def probe(static: Collection[int]) -> Trace:
            """A trace that is thrown away, so it tunes nothing."""
            with tracing.fresh_trace_caches(), in_scope(Scope(pins=plan.pins)):
                return self._stage(call, self.with_static_numbers(call, specs, static), plan, None)

        batch_slots = _shardings.batch_slots(call)
        batches = [(specs[n].shape, specs[n].sharding) for n in sorted(batch_slots)]
        state = [spec.sharding for n, spec in enumerate(specs) if n not in batch_slots]
        scope = Scope(deadline=plan.deadline, pins=plan.pins, script=plan.script, shards=_parts_by_rows(batches))

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with knowing_splits(batches, state), in_scope(scope):
                yield

        with tracing.fresh_trace_caches(), context():
            with naming_arguments(call), blaming_numbers(call, numbers, probe):
                trace = self._stage(call, specs, plan, fingerprint)
            check_silent_uses(trace, numbers, call, probe)
        return dataclasses.replace(trace, decisions=scope.decisions, script=scope.labels, context=context)

    def _stage(self, call: Call, specs: Sequence[Spec], plan: Plan, fingerprint: Fingerprint | None) -> Trace:
        mesh = self.placement.mesh
        # Passing on what a training step left alone saves a copy of every frozen weight.
        may_forward = self.placement.outputs is None and self.options.donate is None
        remat = self.options.memory.session(plan)
        settings = Settings(
            static=static_numbers_of(specs),
            plan=plan,
            remat=remat,
            rewrites=self.options.rewrites.session(plan, remat, is_outermost=True),
            fingerprint=fingerprint,
            forwardable=call.walker.outer_arrays if may_forward else 0,
        )

        def flat(*arrays: Any) -> tuple[Observed, list[Any]]:
            return run_flat(self, call.graph, arrays, settings)

        def attempt(as_auto: bool) -> jax.stages.Traced:
            if not as_auto:
                return jax.jit(flat).trace(*[spec.abstract() for spec in specs])
            assert mesh is not None
            unplaced = [spec._replace(sharding=None, layout=None) for spec in specs]
            with using_mesh(with_auto_axes(mesh)):
                return jax.jit(flat).trace(*[spec.abstract() for spec in unplaced])

        name_after(self, flat)
        traced, why_auto_axes = with_auto_axes_fallback(mesh, attempt)
        trace = as_trace(traced, remat=remat, why_auto_axes=why_auto_axes)
        session = settings.rewrites
        if session is None:
            return trace
        return dataclasses.replace(trace, rewrites=tuple(session.found), rolled_layers=session.rolled_layers)

    def analyse(self, call: Call, specs: Sequence[Spec], trace: Trace) -> Program:
        arithmetic, jaxpr = check_python_ints(trace, call, may_widen=True)
        if trace.remat is not None:
            trace.remat.check_inputs(jaxpr, len(specs))
        program = Program(
            name=self.short_name,
            trace=trace,
            jaxpr=jaxpr,
            inputs=tuple(specs),
            paths={position: call.label(path) for path, position in call.slots()},
            donation=choose_donation(call, specs, trace, jaxpr, self.options.donate, self.bound),
            arithmetic=arithmetic,
            out_shardings=tuple(output_shardings(self.placement, call, specs, trace.changes, jaxpr)),
            compiler_options=self.options.compiler_options,
            explicit_mesh=self.placement.mesh if trace.why_auto_axes else None,
        )
        return fitted_to_device(program)

    def numbers(self, call: Call) -> list[int]:
        return number_positions(call)

    def may_advise_rolling(self) -> bool:
        return self.options.rewrites.roll is None

    def through_jit(self) -> Fallback:
        return ThroughJit(self, self.placement)

    def context(self) -> AbstractContextManager[Any]:
        return using_mesh(self.placement.mesh)

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        devices = super().devices(specs) | _shardings.devices_in(self.placement.outputs)
        if self.placement.mesh is not None:
            devices.update(self.placement.mesh.devices.flat)
        return devices

    def roots(self) -> dict[str, Any]:
        roots = {**super().roots(), **self.options.memory.roots(), **self.options.tuning.roots()}
        if self.placement.outputs is not None:
            roots["the option out_shardings"] = self.placement.outputs
        return roots

    def describe_options(self) -> dict[str, str]:
        return {**super().describe_options(), **self.placement.describe()}


def _parts_by_rows(batches: Sequence[tuple[tuple[int, ...], Any]]) -> dict[int, int]:
    """For `Scope.shards`: into how many parts a batch of so many rows is split, if into several."""
    parts = {}
    for shape, sharding in batches:
        if sharding is not None and shape and shape[0]:
            parts[shape[0]] = shape[0] // sharding.shard_shape(shape)[0]
    return {rows: count for rows, count in parts.items() if count > 1}
