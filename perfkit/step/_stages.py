"""JAX's `Lowered` and `Compiled`, taking the step's own arguments instead of flat arrays."""

from typing import Any

import jax

from perfkit._compat import executables
from perfkit.state._graph import Graph
from perfkit.step import _dispatch
from perfkit.step._dispatch import Dispatcher
from perfkit.step._engine import Engine, specs_ahead_of_time
from perfkit.step._prepare import Executable, trace_alone
from perfkit.step._specs import Spec


class _Origin:
    """The call that was lowered, without its arrays."""

    def __init__(self, engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args = (*leading, *args)
        call, static = engine.flatten(args, kwargs), engine.step.options.static
        self.engine, self.leading, self.count = engine, leading, len(args)
        self.graph: Graph = call.graph
        self.specs_of = engine.step.specs_for(call)
        with engine.step.context():
            self.specs: tuple[Spec, ...] = specs_ahead_of_time(self.specs_of, call)
            self.trace = trace_alone(engine.step, call, self.specs, engine.memory())
        self.static_args = {n: value for n, value in enumerate(args) if static.includes(n, len(args))}
        self.static_kwargs = {name: value for name, value in kwargs.items() if static.includes(name, 0)}


class Compiled(jax.stages.Compiled):
    _origin: _Origin
    _dispatcher: Dispatcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, static arguments are left out. Passing them again works too."""
        origin = self._origin
        given = [*origin.leading, *args]
        if len(given) < origin.count:
            for position, value in origin.static_args.items():
                given.insert(position, value)
        call = origin.engine.flatten(tuple(given), {**origin.static_kwargs, **kwargs})
        result = _dispatch.UNKNOWN
        with origin.engine.step.context():
            fits = call.graph == origin.graph and specs_ahead_of_time(origin.specs_of, call) == origin.specs
        if fits:
            result = self._dispatcher.run(call.arrays, call.objects)
        if result is _dispatch.UNKNOWN:
            raise TypeError(
                f"{origin.engine.step.name} was lowered for other structures, static values, shapes, dtypes, "
                "shardings or JAX settings than this call has."
            )
        return result


class Lowered(jax.stages.Lowered):
    _origin: _Origin

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        origin = self._origin
        step, trace = origin.engine.step, origin.trace
        flat = trace.lowered.compile(*args, **kwargs)
        compiled = executables.recast(flat, Compiled)
        compiled._origin, compiled._dispatcher = origin, Dispatcher(step, origin.specs_of)
        with step.context():
            key = _dispatch.key_of(origin.specs)
        compiled._dispatcher.add(key, Executable(flat, trace.changes, trace.donation, trace.captured))
        return compiled


def lower(engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowered:
    origin = _Origin(engine, leading, args, kwargs)
    lowered = executables.recast(origin.trace.lowered, Lowered)
    lowered._origin = origin
    return lowered
