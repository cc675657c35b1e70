"""Running the user's function on tracers.

The user's function as a function of flat arrays, traced and lowered.

Calling a step by `jax.jit`, as under a transformation, where an executable cannot run.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import executables, safe_compile, tracing
from perfkit._compat.pytrees import Registry
from perfkit.compiler import (
    INPUT_IN_ERROR,
    Arithmetic,
    Program,
    Spec,
    SpecsOf,
    Staged,
    StaticNumbers,
    analyse_python_ints,
    are_numbers_passed,
    auto_axes_context,
    blame_numbers,
    check_arithmetic,
    check_silent_uses,
    comes_back_as_it_is,
    from_auto,
    number_positions,
    on_explicit_axes,
    relaxed_specs,
    settle_static_numbers,
    static_numbers_at,
    static_numbers_of,
    substitute_numbers,
    to_auto,
    with_auto_axes_fallback,
    with_static_numbers,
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
from perfkit.step import _donation, _shardings
from perfkit.step._donation import choose_donation
from perfkit.step._shardings import Placement, declared_output_shardings, output_shardings
from perfkit.step._step import Fallback, Step
from perfkit.timing import Phases
from perfkit.tuning import Config, Scope, in_scope, untuned

_MAX_NAMED = 8


def name_after(step: Step, function: Callable[..., Any]) -> None:
    """Profiles and compiler logs then show the user's name for it."""
    function.__name__ = function.__qualname__ = getattr(step.fn, "__name__", step.name.rpartition(".")[2])


def evaluate(
    step: Step,
    graph: Graph,
    arrays: Sequence[Any],
    static: StaticNumbers,
    session: RematSession | None,
    hyperparams: Config,
) -> tuple[Graph, list[Any]]:
    """Run the function on copies of its arguments that hold `arrays`, and walk the result and the copies."""
    (args, kwargs), objects = unflatten(graph, substitute_numbers(arrays, static))
    by_position = step.parameters[: len(args)]
    added = {name: value for name, value in hyperparams.items() if name not in kwargs and name not in by_position}
    with session.over(args, kwargs) if session else contextlib.nullcontext():
        result = step.fn(*args, **kwargs, **added)
    walker = Walker(objects, arrays)
    walker.is_static_number = functools.partial(comes_back_as_it_is, static=static)
    try:
        return walker.graph(result), walker.arrays
    except UnsupportedLeafError as error:
        raise TypeError(
            f"{step.name} returned a {type(error.leaf).__name__} at result{path_text(error.path_in(result))}, "
            "which is neither an array nor a pytree. Register its type as a pytree."
        ) from None


@contextlib.contextmanager
def naming_arguments(call: Call) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        labels = ", ".join(call.label_of(position) for position in number_positions(call)[:_MAX_NAMED])
        if labels:
            error.add_note(f"If it comes from a Python number among {labels}, pass that as a float or as an array.")
        raise
    except (TypeError, IndexError) as error:
        _explain_tracer_error(error, call)
        raise


def _explain_tracer_error(error: Exception, call: Call) -> None:
    """JAX's message names positions in our flat list. Put the user's names there."""
    if not error.args or not isinstance(message := error.args[0], str) or not re.search("[Tt]race[rd]", message):
        return
    labels = {position: call.label(path) for path, position in call.slots()}
    message = INPUT_IN_ERROR.sub(lambda match: labels.get(int(match[1]), match[0]), message)
    error.args = (message, *error.args[1:])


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
        return _shardings.Inputs(self.placement, call, self.options.static, known)

    def trace(
        self, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases, plan: Plan
    ) -> Program:
        batch_slots = _shardings.batch_slots(call)
        batches = [(specs[n].shape, specs[n].sharding) for n in sorted(batch_slots)]
        state = [spec.sharding for n, spec in enumerate(specs) if n not in batch_slots]
        added = {name: value for name, value in plan.hyperparams.items() if name not in call.given_names()}
        plan = dataclasses.replace(plan, hyperparams=added)
        shards = {shape[0]: shape[0] // on.shard_shape(shape)[0] for shape, on in batches if on and shape and shape[0]}
        split = {rows: parts for rows, parts in shards.items() if parts > 1}
        scope = Scope(deadline=plan.deadline, pins=plan.pins, script=plan.script, shards=split)
        with tracing.fresh_trace_caches(), knowing_splits(batches, state), in_scope(scope):
            trace = _trace(self, call, specs, fingerprint, phases, plan)
        return trace._replace(plan=plan, decisions=scope.decisions, script=scope.labels)

    def numbers(self, call: Call) -> list[int]:
        return number_positions(call)

    def through_jit(self) -> Fallback:
        return ThroughJit(self)

    def context(self) -> AbstractContextManager[Any]:
        return using_mesh(self.placement.mesh)

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        mesh = self.placement.mesh
        return (
            super().devices(specs)
            | _shardings.devices_in(self.placement.outputs)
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
) -> Program:
    options, mesh = step.options, step.placement.mesh
    with phases("trace"):
        staged = _stage_checking_numbers(step, call, specs, fingerprint, plan)
        changes = staged.changes
        arithmetic, jaxpr = analyse_python_ints(staged.jaxpr, call, may_widen=True)
        check_arithmetic(arithmetic, call)
        if staged.session:
            staged.session.check_inputs(jaxpr, len(specs))
        donation = choose_donation(call, specs, changes, jaxpr, options, step.bound, is_training=staged.is_training)
        shardings = output_shardings(step.placement, call, specs, changes, jaxpr)
        if staged.note and mesh:
            final = on_explicit_axes(jaxpr, shardings, mesh)
        else:
            final = staged.function if jaxpr is staged.jaxpr else _as_function(jaxpr)
        name_after(step, final)
        pinned: dict[str, Any] = {"out_shardings": shardings} if any(shardings) else {}
        xla_options = executables.keeping_remat(options.compiler_options, jaxpr, tracing.platform())
        # What to donate and to pin is known only now. JAX finds the trace in its cache.
        jitted = jax.jit(final, donate_argnums=donation.inputs(), compiler_options=xla_options, **pinned)
        traced = jitted.trace(*[spec.abstract() for spec in specs])
    with phases("lower"):
        lowered = traced.lower()
    return Program(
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
    session: RematSession | None
    note: str | None  # Set if the mesh's axes had to be taken as Auto.


def _stage_checking_numbers(
    step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, plan: Plan
) -> _Staged:
    """Raises `NeedsValues` if a Python number that `specs` trace must be static."""
    numbers = [position for position in step.numbers(call) if specs[position].static is None]

    def probe(static: Collection[int]) -> Staged:
        other_specs = with_static_numbers(specs, static_numbers_at(static, call.arrays))
        with tracing.fresh_trace_caches(), in_scope(Scope(pins=plan.pins)):
            other = _stage(step, call, other_specs, None, plan)
        return Staged(other.jaxpr, other.changes)

    with naming_arguments(call):
        try:
            staged = _stage(step, call, specs, fingerprint, plan)
        except Exception as error:
            blame_numbers(error, numbers, call.arrays, probe)
            raise
    check_silent_uses(Staged(staged.jaxpr, staged.changes), numbers, call, probe)
    return staged


def _stage(step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, plan: Plan) -> _Staged:
    graph, options, mesh = call.graph, step.options, step.placement.mesh
    # Passing on what a training step left alone saves a copy of every frozen weight.
    forwardable = call.walker.outer_arrays if step.placement.outputs is None else 0
    session = options.memory.session(plan)
    static = static_numbers_of(specs)
    seen: list[tuple[Changes, bool]] = []

    def flat(*arrays: Any) -> list[Any]:
        with watching(fingerprint) if fingerprint else contextlib.nullcontext():
            after, values = evaluate(step, graph, arrays, static, session, plan.hyperparams)
        is_training = _donation.is_training_step(graph, after)
        changes, outputs = find_changes(graph, after, forwardable if is_training and options.donate is None else 0)
        seen.append((changes, is_training))
        return [values[position] for position in outputs]

    def as_given() -> Any:
        return jax.jit(flat).trace(*[spec.abstract() for spec in specs]).jaxpr

    def on_auto_axes() -> Any:
        with using_mesh(mesh and with_auto_axes(mesh)):
            return jax.jit(flat).trace(*[spec._replace(sharding=None, layout=None).abstract() for spec in specs]).jaxpr

    name_after(step, flat)
    jaxpr, note = with_auto_axes_fallback(mesh, as_given, on_auto_axes)
    return _Staged(flat, jaxpr, *seen[0], session, note)


def _as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    def flat(*arrays: Any) -> list[Any]:
        return jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)

    return flat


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
            with untuned():
                return _run(step, graph, declared, static, as_auto, list(arrays))

        name_after(step, flat)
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
            (n, _shardings.resolve(entry, np.shape(call.arrays[n]), f"The argument {label}", mesh)[0])
            for n, (entry, label) in step.placement.declared_inputs(call, step.options.static).items()
        )

        def apply(function: Callable[..., Any], static: StaticNumbers) -> Any:
            return with_auto_axes_fallback(
                mesh,
                lambda: function(call.graph, declared, static, False, *call.arrays),
                lambda: function(call.graph, declared, static, True, *call.arrays),
            )[0]

        with using_mesh(mesh), naming_arguments(call):
            jitted = safe_compile.with_safe_options(self._outermost) if tracing.is_top_level() else self._nested
            static = self._static_numbers(call, functools.partial(apply, jitted.trace))
            carrier, outputs = apply(jitted, static)
        check_mutable(carrier.changes, call.objects)
        return apply_changes(carrier.changes, outputs, call.objects)

    def _static_numbers(self, call: Call, trace: Callable[[StaticNumbers], Any]) -> StaticNumbers:
        numbers = self._step.numbers(call)
        if not numbers or jax.config.jax_disable_jit:
            return ()
        if len(self._variants) > _MAX_VARIANTS:
            self._variants.clear()
        key = call.graph, tuple(numbers), tuple(map(jax.typeof, call.arrays)), tracing.context_key()
        variants = self._variants.setdefault(key, [])
        for static, arithmetic in variants:
            if are_numbers_passed(static, call.arrays) and not arithmetic.wrapping_inputs(call.arrays):
                return static
        found = settle_static_numbers(functools.partial(_attempt, call, numbers, trace))
        variants[:] = [found, *variants[:_MAX_VARIANTS]]
        return found.static


def _attempt(call: Call, numbers: list[int], trace: Callable[[StaticNumbers], Any], static: frozenset[int]) -> _Variant:
    """JAX keeps the trace that succeeds, so the call does not repeat it."""

    def stage(further: Collection[int]) -> Staged:
        traced = trace(static_numbers_at(static.union(further), call.arrays))
        return Staged(traced.jaxpr, traced.out_info[0].changes)

    traced_numbers = [position for position in numbers if position not in static]
    try:
        staged = stage(())
    except Exception as error:
        blame_numbers(error, traced_numbers, call.arrays, stage)
        raise
    check_silent_uses(staged, traced_numbers, call, stage)
    arithmetic, _ = analyse_python_ints(staged.jaxpr, call, may_widen=False)
    check_arithmetic(arithmetic, call)
    return _Variant(static_numbers_at(static, call.arrays), arithmetic)


def _run(
    step: "ModuleStep", graph: Graph, declared: tuple[Any, ...], static: StaticNumbers, as_auto: bool, arrays: list[Any]
) -> tuple[_Carrier, list[Any]]:
    mesh, plan = step.placement.mesh, step.options.fixed_plan()
    session = step.options.memory.session(plan)
    for n, sharding in declared:
        arrays[n] = constrain(arrays[n], sharding)
    if mesh is not None and tracing.concrete_mesh() is None and not jax.sharding.get_abstract_mesh().manual_axes:
        arrays = [_anchor(array, mesh) for array in arrays]
    if as_auto and mesh is not None:
        with auto_axes_context(mesh):
            inputs = to_auto(arrays)
            after, values = evaluate(step, graph, inputs, static, session, plan.hyperparams)
    else:
        after, values = evaluate(step, graph, arrays, static, session, plan.hyperparams)
    changes, positions = find_changes(graph, after, 0)
    outputs = [values[position] for position in positions]
    shardings = declared_output_shardings(step.placement, graph, changes, [jax.typeof(output) for output in outputs])
    if as_auto and mesh is not None:
        for n, output in replacements(changes, graph):
            shardings.setdefault(output, NamedSharding(mesh, jax.typeof(arrays[n]).sharding.spec))
        outputs = [from_auto(output, shardings.get(n), mesh) for n, output in enumerate(outputs)]
    else:
        for n, sharding in shardings.items():
            outputs[n] = constrain(outputs[n], getattr(sharding, "sharding", sharding))
    return _Carrier(changes), outputs


def _anchor(array: Any, mesh: Any) -> Any:
    """Within a trace a mesh can be set only without its devices. A constraint that asks nothing names them."""
    if isinstance(array, jax.Ref) or not mesh.are_all_axes_auto:
        return array
    return constrain(array, NamedSharding(mesh, PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * np.ndim(array))))
