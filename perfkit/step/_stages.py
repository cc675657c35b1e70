"""JAX's `Lowered` and `Compiled`, taking the step's own arguments instead of flat arrays."""

from typing import Any

import jax

from perfkit._compat import executables, safe_compile, topologies
from perfkit._compat.call_sites import Caller
from perfkit.state._call import Call
from perfkit.step import _dispatch, _interrupts, _numbers, _signature, _variants
from perfkit.step._dispatch import Dispatcher
from perfkit.step._engine import Engine, specs_ahead_of_time
from perfkit.step._executable import Executable
from perfkit.step._numbers import StaticNumbers
from perfkit.step._prepare import trace_alone
from perfkit.step._snapshots import Arguments
from perfkit.step._specs import Spec
from perfkit.step._step import Trace


class _Origin:
    """The call that was lowered, without its arrays."""

    def __init__(
        self, engine: Engine, leading: tuple[Any, ...], call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        args, static = (*leading, *args), engine.step.options.static
        self.engine, self.leading, self.count = engine, leading, len(args)
        self.specs_of = engine.step.specs_for(call)
        with engine.step.context():
            self.specs: tuple[Spec, ...] = specs_ahead_of_time(self.specs_of, call)
            self.key = _variants.key_of(self.specs)
        self.call = call.without_data([spec.abstract() for spec in self.specs])
        self.static_args = {n: value for n, value in enumerate(args) if static.includes(n, len(args))}
        self.static_kwargs = {name: value for name, value in kwargs.items() if static.includes(name, 0)}


class Compiled(jax.stages.Compiled):
    _origin: _Origin
    _dispatcher: Dispatcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, static arguments are left out. Passing them again works too."""
        _interrupts.forget()
        caller = Caller(args, kwargs)
        origin = self._origin
        given = [*origin.leading, *args]
        if len(given) < origin.count:
            for position, value in origin.static_args.items():
                given.insert(position, value)
        marked = origin.engine.step.options.mark_static(given, {**origin.static_kwargs, **kwargs})
        call = origin.engine.step.flatten(*marked)
        result = _dispatch.UNKNOWN
        with origin.engine.step.context():
            fits = call.graph == origin.call.graph and specs_ahead_of_time(origin.specs_of, call) == origin.specs
        if fits:
            try:
                result = self._dispatcher.run(call.arrays, call.objects, Arguments(*marked, caller))
            except BaseException:
                _interrupts.hand_back()
                raise
        if result is _dispatch.UNKNOWN:
            raise TypeError(
                f"{origin.engine.step.name} was lowered for other structures, static values, shapes, dtypes, "
                "shardings or JAX settings than this call has."
            )
        return result


class Lowered(jax.stages.Lowered):
    _origin: _Origin
    _trace: Trace
    _static: StaticNumbers

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        trace = self._trace
        executable = Executable(
            compiled=safe_compile.compile_safely(trace.lowered, *args, **kwargs),
            changes=trace.changes,
            donation=trace.donation,
            captured=trace.captured,
            static=self._static,
            arithmetic=trace.arithmetic,
        )
        return _compiled(self._origin, executable)


def _compiled(origin: _Origin, executable: Executable) -> Compiled:
    compiled = executables.recast(executable.compiled, Compiled)
    compiled._origin, compiled._dispatcher = origin, Dispatcher(origin.engine.step, origin.specs_of)
    compiled._dispatcher.add(origin.key, executable, origin.call)
    return compiled


def trace_of(engine: Engine, call: Call) -> tuple[Trace, tuple[Spec, ...]]:
    """Trace without consulting the executable cache."""
    with engine.step.context():
        specs = specs_ahead_of_time(engine.step.specs_for(call), call)
        return trace_alone(engine.step, call, specs, engine.earlier())


def lower(engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowered:
    call = engine.flatten((*leading, *args), kwargs)
    trace, specs = trace_of(engine, call)
    lowered = executables.recast(trace.lowered, Lowered)
    lowered._origin, lowered._trace = _Origin(engine, leading, call, args, kwargs), trace
    lowered._static = _numbers.in_specs(specs)
    return lowered


def compile_ahead(
    engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Compiled, dict[str, str]]:
    """What `lower(...).compile()` gives, by way of the cache where that has it as such, and its signature."""
    call = engine.flatten((*leading, *args), kwargs)
    origin = _Origin(engine, leading, call, args, kwargs)
    signature = _signature.describe(call, origin.specs)[0]
    is_attached = topologies.unattached_among(engine.step.devices(origin.specs)) is None  # Or none can be loaded.
    # A step that has run may serve these arguments by placing them as an earlier executable takes them.
    executable = engine.dispatcher_for(call).executable_for(origin.key, call.arrays) if is_attached else None
    if executable is not None:
        return _compiled(origin, executable), signature
    return lower(engine, leading, args, kwargs).compile(), signature
