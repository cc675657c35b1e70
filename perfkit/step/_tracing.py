"""The user's function as a function of flat arrays, traced and lowered."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from perfkit._compat import executables, tracing
from perfkit._compat.pytrees import Registry
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._watch import watching
from perfkit.state import _changes, _paths
from perfkit.state._changes import Changes
from perfkit.state._graph import Graph, UnsupportedLeafError, Walker, unflatten
from perfkit.state._kinds import KINDS, Kind
from perfkit.step import _donation
from perfkit.step._call import Call
from perfkit.step._specs import Spec, relaxed_specs
from perfkit.step._step import Fallback, Step, Trace
from perfkit.timing import Phases


@dataclass(frozen=True)
class ModuleStep(Step):
    """`perfkit.compile`'s rules."""

    bound: int = 0  # How many leading arguments the wrapper itself holds.

    registry = Registry()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self.parameters)

    def specs_of(self, arrays: Sequence[Any]) -> tuple[Spec, ...]:
        return relaxed_specs(arrays)

    def trace(self, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases) -> Trace:
        return _trace(self, call, specs, fingerprint, phases)

    def through_jit(self) -> Fallback:
        return _ThroughJit(self)


def _name_after(step: Step, function: Callable[..., Any]) -> None:
    """Profiles and compiler logs then show the user's name for it."""
    function.__name__ = function.__qualname__ = getattr(step.fn, "__name__", step.name.rpartition(".")[2])


def _evaluate(step: Step, graph: Graph, arrays: Sequence[Any]) -> tuple[Graph, list[Any]]:
    """Run the function on copies of its arguments that hold `arrays`, and walk the result and the copies."""
    (args, kwargs), objects = unflatten(graph, arrays)
    result = step.fn(*args, **kwargs)
    walker = Walker(objects, arrays)
    try:
        return walker.graph(result), walker.arrays
    except UnsupportedLeafError as error:
        raise TypeError(
            f"{step.name} returned a {type(error.leaf).__name__} at result{_paths.text(error.path_in(result))}, "
            "which is neither an array nor a pytree. Register its type as a pytree."
        ) from None


def _trace(
    step: ModuleStep, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases
) -> Trace:
    graph, outer_arrays, options = call.graph, call.walker.outer_arrays, step.options
    seen: list[tuple[Changes, bool]] = []

    def flat(*arrays: Any) -> list[Any]:
        with watching(fingerprint) if fingerprint else contextlib.nullcontext():
            after, values = _evaluate(step, graph, arrays)
        trains = options.donate is None and _donation.is_training_step(graph, after)
        # Passing on what a training step left alone saves a copy of every frozen weight.
        changes, outputs = _changes.compare(graph, after, outer_arrays if trains else 0)
        seen.append((changes, trains))
        return [values[position] for position in outputs]

    _name_after(step, flat)
    abstract = [spec.abstract() for spec in specs]
    with tracing.fresh_trace_caches():
        with phases("trace"):
            try:
                jaxpr = jax.jit(flat).trace(*abstract).jaxpr
            except (TypeError, IndexError) as error:
                _explain_tracer_error(error, call)
                raise
            changes, trains = seen[0]
            donation = _donation.choose(call, specs, changes, jaxpr, options.donate, step.bound if trains else None)
            # What to donate is known only now. JAX finds the trace in its cache.
            donated = (*donation.variables, *donation.plain)
            traced = jax.jit(flat, donate_argnums=donated, compiler_options=dict(options.compiler_options)).trace(
                *abstract
            )
        with phases("lower"):
            lowered = traced.lower()
    return Trace(lowered, changes, donation, [*jaxpr.consts, *executables.constants(lowered)])


def _explain_tracer_error(error: Exception, call: Call) -> None:
    """JAX's message names positions in our flat list. Put the user's names there, and say what to do."""
    if not error.args or not isinstance(message := error.args[0], str) or not re.search("[Tt]race[rd]", message):
        return
    named = [int(position) for position in re.findall(r"\barrays\[(\d+)\]", message)]
    labels = {position: call.label(path) for path, position in call.slots()}
    message = re.sub(r"\barrays\[(\d+)\]", lambda match: labels.get(int(match[1]), match[0]), message)
    suspects = [position for position in named or labels if position in labels]
    if numbers := [labels[position] for position in suspects if KINDS[type(call.arrays[position])] is Kind.NUMBER]:
        message += (
            f"\nperfkit traces Python numbers, such as {', '.join(numbers[:5])}. If one must be concrete, "
            "name its argument in static_argnames."
        )
    error.args = (message, *error.args[1:])


@jax.tree_util.register_static
class _Carrier:
    """Takes `Changes` out of `jax.jit`, also when the trace is cached."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes


class _ThroughJit:
    def __init__(self, step: Step) -> None:
        def flat(graph: Graph, *arrays: Any) -> tuple[_Carrier, list[Any]]:
            after, values = _evaluate(step, graph, arrays)
            changes, outputs = _changes.compare(graph, after, 0)
            return _Carrier(changes), [values[position] for position in outputs]

        _name_after(step, flat)
        self._step = step
        self._nested = jax.jit(flat, static_argnums=0)
        # JAX takes compiler options at the top level only.
        self._outermost = jax.jit(flat, static_argnums=0, compiler_options=dict(step.options.compiler_options))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._step.flatten(*self._step.options.mark_static(args, kwargs))
        try:
            carrier, outputs = (self._outermost if tracing.is_top_level() else self._nested)(call.graph, *call.arrays)
        except (TypeError, IndexError) as error:
            _explain_tracer_error(error, call)
            raise
        _changes.check_mutable(carrier.changes, call.objects)
        return _changes.apply(carrier.changes, outputs, call.objects)
