"""Running the user's function on tracers.

`run_flat` is the only place where it is called. `ModuleStep.trace` stages that for an executable. `ThroughJit` hands it
to `jax.jit` where no executable can run, as under `grad`, `vmap` or `debug_nans`. So remat and the rewrites apply
either way.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from perfkit.compiler import (
    INPUT_IN_ERROR,
    RewriteSession,
    StaticNumbers,
    Trace,
    comes_back_as_it_is,
    number_positions,
    substitute_numbers,
)
from perfkit.fingerprint import Fingerprint, watching
from perfkit.memory import RematSession
from perfkit.planning import Plan
from perfkit.state import (
    Call,
    Changes,
    Graph,
    UnsupportedLeafError,
    Walker,
    find_changes,
    path_text,
    unflatten,
)
from perfkit.step._donation import is_training_step
from perfkit.step._step import Step

_MAX_NUMBERS_NAMED = 8


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Observed:
    """What a run on tracers has shown. As a static output it leaves `jax.jit`, also when the trace is cached."""

    changes: Changes
    is_training: bool


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to run a step on tracers."""

    static: StaticNumbers
    plan: Plan
    remat: RematSession | None
    rewrites: RewriteSession | None
    fingerprint: Fingerprint | None = None  # Set to record what the function reads.
    forwardable: int = 0  # So many leading inputs are passed on as they are if a training step only returns them.


def run_flat(step: Step, graph: Graph, arrays: Sequence[Any], settings: Settings) -> tuple[Observed, list[Any]]:
    """Run the user's function on copies of its arguments that hold `arrays`. Returns the arrays that must be output."""
    run = functools.partial(_run_as_written, step, graph, arrays, settings)
    with contextlib.nullcontext() if settings.fingerprint is None else watching(settings.fingerprint):
        # Under `disable_jit` the function may branch on values, which a rewrite would have to trace.
        if settings.rewrites is None or jax.config.jax_disable_jit:
            return run()
        return settings.rewrites.run(run, _location_of(step))


def _location_of(step: Step) -> str:
    code = getattr(inspect.unwrap(step.fn), "__code__", None)
    if code is None:
        return step.name
    return f"{code.co_filename}:{code.co_firstlineno}"


def _run_as_written(step: Step, graph: Graph, arrays: Sequence[Any], settings: Settings) -> tuple[Observed, list[Any]]:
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
    return Observed(changes, is_training), [walker.arrays[position] for position in positions]


def _walk_result(step: Step, walker: Walker, result: Any) -> Graph:
    try:
        return walker.graph(result)
    except UnsupportedLeafError as error:
        raise TypeError(
            f"{step.name} returned a {type(error.leaf).__name__} at result{path_text(error.path_in(result))}, "
            "which is neither an array nor a pytree. Register its type as a pytree."
        ) from None


def as_trace(traced: jax.stages.Traced, **fields: Any) -> Trace:
    """For a trace of `run_flat`."""
    observed, _ = traced.out_info
    return Trace(jaxpr=traced.jaxpr, changes=observed.changes, is_training=observed.is_training, **fields)


def name_after(step: Step, function: Callable[..., Any]) -> None:
    """JAX's errors then show the user's name for it."""
    function.__name__ = step.short_name
    function.__qualname__ = step.short_name


@contextlib.contextmanager
def naming_arguments(call: Call) -> Iterator[None]:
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
