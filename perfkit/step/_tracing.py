"""Tracing and analysing a step by the rules of `perfkit.compile`.

`_run_flat` is the only place where the user's function is called. `ModuleStep.trace` stages it for an executable.
`ThroughJit` hands it to `jax.jit` where no executable can run, as under `grad`, `vmap` or `debug_nans`. So whatever
`_run_flat` does to a step applies either way.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import safe_compile, tracing
from perfkit._compat.pytrees import Registry
from perfkit.compiler import (
    INPUT_IN_ERROR,
    Arithmetic,
    Program,
    Spec,
    SpecsOf,
    StaticNumbers,
    Trace,
    are_numbers_passed,
    auto_axes_context,
    blaming_numbers,
    check_python_ints,
    check_silent_uses,
    comes_back_as_it_is,
    from_auto,
    number_positions,
    relaxed_specs,
    settle_static_numbers,
    static_numbers_at,
    static_numbers_of,
    substitute_numbers,
    to_auto,
    with_auto_axes_fallback,
)
from perfkit.distributed import constrain, knowing_splits, using_mesh, with_auto_axes
from perfkit.fingerprint import Fingerprint, watching
from perfkit.memory import RematSession
from perfkit.planning import Plan
from perfkit.state import (
    Call,
    Changes,
    Graph,
    Rule,
    UnsupportedLeafError,
    Walker,
    apply_changes,
    check_mutable,
    find_changes,
    path_text,
    replacements,
    unflatten,
)
from perfkit.step import _shardings
from perfkit.step._donation import choose_donation, is_training_step
from perfkit.step._shardings import Placement, declared_output_shardings, output_shardings
from perfkit.step._step import Fallback, Step
from perfkit.tuning import Scope, in_scope, untuned

_MAX_NUMBERS_NAMED = 8
_MAX_REMEMBERED = 256


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Observed:
    """What a run on tracers has shown. As a static output it leaves `jax.jit`, also when the trace is cached."""

    changes: Changes
    is_training: bool


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """How to run a step on tracers."""

    static: StaticNumbers
    plan: Plan
    remat: RematSession | None
    fingerprint: Fingerprint | None = None  # Set to record what the function reads.
    forwardable: int = 0  # So many leading inputs are passed on as they are if a training step only returns them.


def _run_flat(step: Step, graph: Graph, arrays: Sequence[Any], settings: _Settings) -> tuple[_Observed, list[Any]]:
    """Run the user's function on copies of its arguments that hold `arrays`. Returns the arrays that must be output."""
    with contextlib.ExitStack() as watched:
        if settings.fingerprint is not None:
            watched.enter_context(watching(settings.fingerprint))
        (args, kwargs), objects = unflatten(graph, substitute_numbers(arrays, settings.static))
        given = {*kwargs, *step.parameters[: len(args)]}
        hyperparams = {name: value for name, value in settings.plan.hyperparams.items() if name not in given}
        with contextlib.nullcontext() if settings.remat is None else settings.remat.over(args, kwargs):
            result = step.fn(*args, **kwargs, **hyperparams)
        walker = Walker(objects, arrays)
        walker.is_static_number = functools.partial(comes_back_as_it_is, static=settings.static)
        after = _walk_result(step, walker, result)

    is_training = is_training_step(graph, after)
    changes, positions = find_changes(graph, after, settings.forwardable if is_training else 0)
    return _Observed(changes, is_training), [walker.arrays[position] for position in positions]


def _walk_result(step: Step, walker: Walker, result: Any) -> Graph:
    try:
        return walker.graph(result)
    except UnsupportedLeafError as error:
        raise TypeError(
            f"{step.name} returned a {type(error.leaf).__name__} at result{path_text(error.path_in(result))}, "
            "which is neither an array nor a pytree. Register its type as a pytree."
        ) from None


def _as_trace(traced: jax.stages.Traced, **fields: Any) -> Trace:
    """For a trace of `_run_flat`."""
    observed, _ = traced.out_info
    return Trace(jaxpr=traced.jaxpr, changes=observed.changes, is_training=observed.is_training, **fields)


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
            with _naming_arguments(call), blaming_numbers(call, numbers, probe):
                trace = self._stage(call, specs, plan, fingerprint)
            check_silent_uses(trace, numbers, call, probe)
        return dataclasses.replace(trace, decisions=scope.decisions, script=scope.labels, context=context)

    def _stage(self, call: Call, specs: Sequence[Spec], plan: Plan, fingerprint: Fingerprint | None) -> Trace:
        mesh = self.placement.mesh
        # Passing on what a training step left alone saves a copy of every frozen weight.
        may_forward = self.placement.outputs is None and self.options.donate is None
        settings = _Settings(
            static=static_numbers_of(specs),
            plan=plan,
            remat=self.options.memory.session(plan),
            fingerprint=fingerprint,
            forwardable=call.walker.outer_arrays if may_forward else 0,
        )

        def flat(*arrays: Any) -> tuple[_Observed, list[Any]]:
            return _run_flat(self, call.graph, arrays, settings)

        def attempt(as_auto: bool) -> jax.stages.Traced:
            if not as_auto:
                return jax.jit(flat).trace(*[spec.abstract() for spec in specs])
            assert mesh is not None
            unplaced = [spec._replace(sharding=None, layout=None) for spec in specs]
            with using_mesh(with_auto_axes(mesh)):
                return jax.jit(flat).trace(*[spec.abstract() for spec in unplaced])

        _name_after(self, flat)
        traced, why_auto_axes = with_auto_axes_fallback(mesh, attempt)
        return _as_trace(traced, remat=settings.remat, why_auto_axes=why_auto_axes)

    def analyse(self, call: Call, specs: Sequence[Spec], trace: Trace) -> Program:
        arithmetic, jaxpr = check_python_ints(trace, call, may_widen=True)
        if trace.remat is not None:
            trace.remat.check_inputs(jaxpr, len(specs))
        return Program(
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

    def numbers(self, call: Call) -> list[int]:
        return number_positions(call)

    def through_jit(self) -> Fallback:
        return ThroughJit(self)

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

    def __init__(self, step: ModuleStep) -> None:
        def flat(key: _JitKey, *arrays: Any) -> tuple[_Observed, list[Any]]:
            with untuned():
                return _run_with_constraints(step, key, list(arrays))

        _name_after(step, flat)
        self._step = step
        self._nested = jax.jit(flat, static_argnums=0)
        # JAX takes compiler options at the top level only.
        self._outermost = jax.jit(flat, static_argnums=0, compiler_options=dict(step.options.compiler_options))
        self._known: dict[Hashable, list[_Numbers]] = {}  # JAX does not remember the traces that failed.

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._step
        mesh = step.placement.mesh
        call = step.flatten(*step.options.mark_static(args, kwargs))
        in_shardings = self._in_shardings(call)

        def apply(function: Callable[..., Any], static: StaticNumbers) -> Any:
            def attempt(as_auto: bool) -> Any:
                return function(_JitKey(call.graph, in_shardings, static, as_auto), *call.arrays)

            result, _ = with_auto_axes_fallback(mesh, attempt)
            return result

        with using_mesh(mesh), _naming_arguments(call):
            jitted = self._nested
            if tracing.is_top_level():
                jitted = safe_compile.with_safe_options(self._outermost)
            static = self._static_numbers(call, functools.partial(apply, jitted.trace))
            observed, outputs = apply(jitted, static)
        check_mutable(observed.changes, call.objects)
        return apply_changes(observed.changes, outputs, call.objects)

    def _in_shardings(self, call: Call) -> tuple[tuple[int, Any], ...]:
        placement = self._step.placement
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
        return _as_trace(trace(static_numbers_at(static.union(further), call.arrays)))

    traced_numbers = [position for position in numbers if position not in static]
    with blaming_numbers(call, traced_numbers, trace_with):
        found = trace_with(())
    check_silent_uses(found, traced_numbers, call, trace_with)
    arithmetic, _ = check_python_ints(found, call, may_widen=False)
    return _Numbers(static_numbers_at(static, call.arrays), arithmetic)


def _run_with_constraints(step: ModuleStep, key: _JitKey, arrays: list[Any]) -> tuple[_Observed, list[Any]]:
    """`_run_flat` within another trace, where only constraints can stand for `in_shardings` and `out_shardings`."""
    mesh = step.placement.mesh
    plan = step.options.fixed_plan()
    settings = _Settings(static=key.static, plan=plan, remat=step.options.memory.session(plan))
    for position, sharding in key.in_shardings:
        arrays[position] = constrain(arrays[position], sharding)
    if mesh is not None and tracing.concrete_mesh() is None and not jax.sharding.get_abstract_mesh().manual_axes:
        arrays = [_tied_to_devices(array, mesh) for array in arrays]

    if not key.as_auto:
        observed, outputs = _run_flat(step, key.graph, arrays, settings)
        for output, sharding in _out_shardings(step, key.graph, observed.changes, outputs).items():
            outputs[output] = constrain(outputs[output], getattr(sharding, "sharding", sharding))
        return observed, outputs

    assert mesh is not None
    with auto_axes_context(mesh):
        observed, outputs = _run_flat(step, key.graph, to_auto(arrays), settings)
    shardings = _out_shardings(step, key.graph, observed.changes, outputs)
    for position, output in replacements(observed.changes, key.graph):
        shardings.setdefault(output, NamedSharding(mesh, jax.typeof(arrays[position]).sharding.spec))
    return observed, [from_auto(array, shardings.get(output), mesh) for output, array in enumerate(outputs)]


def _out_shardings(step: ModuleStep, graph: Graph, changes: Changes, outputs: Sequence[Any]) -> dict[int, Any]:
    return declared_output_shardings(step.placement, graph, changes, [jax.typeof(output) for output in outputs])


def _tied_to_devices(array: Any, mesh: Mesh) -> Any:
    """Within a trace a mesh can be set only without its devices. A constraint that asks nothing names them."""
    if isinstance(array, jax.Ref) or not mesh.are_all_axes_auto:
        return array
    unconstrained = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * np.ndim(array))
    return constrain(array, NamedSharding(mesh, unconstrained))


def _name_after(step: Step, function: Callable[..., Any]) -> None:
    """JAX's errors then show the user's name for it."""
    function.__name__ = step.short_name
    function.__qualname__ = step.short_name


@contextlib.contextmanager
def _naming_arguments(call: Call) -> Iterator[None]:
    """Make errors from a trace name the user's arguments."""
    try:
        yield
    except OverflowError as error:
        positions = number_positions(call)[:_MAX_NUMBERS_NAMED]
        labels = ", ".join(call.label_of(position) for position in positions)
        if labels:
            error.add_note(f"If it comes from a Python number among {labels}, pass that as a float or as an array.")
        raise
    except (TypeError, IndexError) as error:
        _name_inputs_in(error, call)
        raise


def _name_inputs_in(error: Exception, call: Call) -> None:
    """JAX's message names positions among the flat arrays. Put the user's names there."""
    if not error.args:
        return
    message, *rest = error.args
    if not isinstance(message, str) or not re.search("[Tt]race[rd]", message):
        return
    labels = {position: call.label(path) for path, position in call.slots()}
    message = INPUT_IN_ERROR.sub(lambda match: labels.get(int(match[1]), match[0]), message)
    error.args = (message, *rest)
