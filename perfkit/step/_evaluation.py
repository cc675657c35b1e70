"""Running the user's function on tracers."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perfkit.memory._interception import Session
from perfkit.state import _paths
from perfkit.state._call import Call
from perfkit.state._graph import Graph, UnsupportedLeafError, Walker, unflatten
from perfkit.step import _numbers
from perfkit.step._numbers import INPUT_IN_ERROR, StaticNumbers
from perfkit.step._step import Step
from perfkit.tuning._grid import Config

_MAX_NAMED = 8


def name_after(step: Step, function: Callable[..., Any]) -> None:
    """Profiles and compiler logs then show the user's name for it."""
    function.__name__ = function.__qualname__ = getattr(step.fn, "__name__", step.name.rpartition(".")[2])


def evaluate(
    step: Step, graph: Graph, arrays: Sequence[Any], static: StaticNumbers, session: Session | None, hyperparams: Config
) -> tuple[Graph, list[Any]]:
    """Run the function on copies of its arguments that hold `arrays`, and walk the result and the copies."""
    (args, kwargs), objects = unflatten(graph, _numbers.substituted(arrays, static))
    by_position = step.parameters[: len(args)]
    added = {name: value for name, value in hyperparams.items() if name not in kwargs and name not in by_position}
    with session.over(args, kwargs) if session else contextlib.nullcontext():
        result = step.fn(*args, **kwargs, **added)
    walker = Walker(objects, arrays)
    walker.is_static_number = functools.partial(_numbers.comes_back_as_it_is, static=static)
    try:
        return walker.graph(result), walker.arrays
    except UnsupportedLeafError as error:
        raise TypeError(
            f"{step.name} returned a {type(error.leaf).__name__} at result{_paths.text(error.path_in(result))}, "
            "which is neither an array nor a pytree. Register its type as a pytree."
        ) from None


@contextlib.contextmanager
def naming_arguments(call: Call) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        labels = ", ".join(call.label_of(position) for position in _numbers.positions_in(call)[:_MAX_NAMED])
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
