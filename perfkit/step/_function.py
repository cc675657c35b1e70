"""What `perfkit.compile` returns, and the `Lowered` and `Compiled` of it, which take the step's own arguments."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax

from perfkit._compat import backends, executables, safe_compile, treedefs
from perfkit._compat.call_sites import Caller
from perfkit.compiler import Spec, static_numbers_of
from perfkit.planning import Variant
from perfkit.state import Call, Static, is_traceable
from perfkit.step import _dispatch, _interruptions
from perfkit.step._buffers import Arguments
from perfkit.step._dispatch import Dispatcher, dispatch_key
from perfkit.step._engine import Engine, specs_ahead_of_time
from perfkit.step._executable import Executable, Status
from perfkit.step._interruptions import forget_result
from perfkit.step._pipeline import variant_of
from perfkit.step._signature import describe_signature
from perfkit.step._step import Step, unmarked

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class CompiledFunction(Generic[P, R_co]):
    """A function wrapped by `perfkit.compile` or `perfkit.ejit`, which are the only ways to make one.

    Call it like the function that it wraps. Its methods compile ahead of time, and tell how each executable came to be.

    Example:
        >>> import jax, jax.numpy as jnp, perfkit
        >>> step = perfkit.compile(lambda x: 2 * x)
        >>> step.precompile(jax.ShapeDtypeStruct((3,), jnp.float32)).source
        'compiled'
        >>> step(jnp.ones(3))
        Array([2., 2., 2.], dtype=float32)
        >>> len(step.history())
        1
    """

    def __init__(self, step: Step, wrapped: Callable[..., Any], leading: tuple[Any, ...] = ()) -> None:
        functools.update_wrapper(self, wrapped, updated=())
        self._engine = Engine(step)
        self._leading = leading  # The module or `self` that is bound as argument 0.

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        forget_result()
        caller = Caller(args, kwargs)
        try:
            return self._engine.call(self._leading + args, kwargs, caller)
        except BaseException:
            _interruptions.hand_back()
            raise

    def precompile(self, /, *args: Any, **kwargs: Any) -> Status:
        """Prepare the executable for real or abstract arguments. The state does not change.

        Args:
            *args: The function's arguments. Any array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The same, by keyword.

        Returns:
            How the executable came to be.
        """
        return self._engine.precompile(self._leading + args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Trace and lower for real or abstract arguments, as in JAX. This bypasses perfkit's cache.

        Args:
            *args: The function's arguments. Any array may be a `jax.ShapeDtypeStruct`.
            **kwargs: The same, by keyword.

        Returns:
            A `jax.stages.Lowered`. What it compiles to is called like this function.
        """
        return _lower(self._engine, self._leading, args, kwargs)

    def audit(self) -> None:
        """Check now, by a trace, each executable that was taken without one. Nothing is compiled, and no state changes.

        It also happens by itself, before the first save or after some time. `status().audited` records it.

        Raises:
            StaleExecutableError: A trace gives another program. The function is traced from then on.
        """
        self._engine.audits.run_now()

    def status(self) -> Status | None:
        """How the latest executable came to be, or None before the first."""
        return self._engine.history.latest()

    def history(self) -> list[Status]:
        """The status of every executable, oldest first."""
        return self._engine.history.statuses()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "CompiledFunction[P, R_co]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "CompiledFunction[..., R_co]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or self._leading:
            return self
        bound = object.__new__(type(self))
        first = instance if is_traceable(instance) else Static(instance)
        method = types.MethodType(self._engine.step.fn, instance)
        vars(bound).update(vars(self), _leading=(first,), _unbound=self, __wrapped__=method)
        return bound

    def __reduce__(self) -> Any:
        """As a function: `pickle` stores its name, and `cloudpickle` its code. A copy has no executables yet."""
        if "_unbound" in vars(self):
            (first,) = self._leading
            return type(self).__get__, (vars(self)["_unbound"], unmarked(first))
        if treedefs.look_up(self.__module__, getattr(self, "__qualname__", "")) is self:
            return self._remake, ()
        return type(self), self._parts()

    def _parts(self) -> tuple[Any, ...]:
        return self._engine.step, vars(self)["__wrapped__"], self._leading

    @functools.cached_property
    def _remake(self) -> Callable[[], Any]:
        """A real function under this one's name, so that each pickler treats it as it would have the decorated one."""
        original = _NotPickled(self)
        cls = type(self)
        parts = self._parts()

        def remake() -> Any:
            return original.value or cls(*parts)

        remake.__module__ = self.__module__
        remake.__qualname__ = f"{vars(self)['__qualname__']}._remake"
        return remake

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the executables, and has its own copy of a bound module."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _leading=copy.deepcopy(self._leading, memo))
        return copied

    def __repr__(self) -> str:
        return f"<perfkit.CompiledFunction {self._engine.step.name}>"

    def _perfkit_fingerprint(self) -> Any:
        """What a step that calls this one depends on."""
        step = self._engine.step
        return step.roots(), step.options, tuple(map(unmarked, self._leading))


def engine_of(function: CompiledFunction[..., Any]) -> tuple[Engine, tuple[Any, ...]]:
    """For perfkit's own upper layers: the engine, and the arguments that are bound."""
    return function._engine, function._leading


class _NotPickled:
    """Holds a value that a pickled copy loses."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return _NotPickled, ()


class _LoweredCall:
    """The call that was lowered, without its arrays."""

    def __init__(
        self, engine: Engine, leading: tuple[Any, ...], call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        args = (*leading, *args)
        static = engine.step.options.static
        self.engine = engine
        self.leading = leading
        self.count = len(args)
        self.specs_of = engine.step.specs_for(call)
        with engine.step.context():
            self.specs: tuple[Spec, ...] = specs_ahead_of_time(self.specs_of, call)
            self.key = dispatch_key(self.specs)
        self.call = call.without_data([spec.abstract() for spec in self.specs])
        self.static_args = {n: value for n, value in enumerate(args) if static.includes(n, len(args))}
        self.static_kwargs = {name: value for name, value in kwargs.items() if static.includes(name, 0)}


class Compiled(jax.stages.Compiled):
    """JAX's, but it is called like the step, and updates NNX objects in place."""

    _origin: _LoweredCall
    _dispatcher: Dispatcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, static arguments are left out. Passing them again works too."""
        forget_result()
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
                _interruptions.hand_back()
                raise
        if result is _dispatch.UNKNOWN:
            raise TypeError(
                f"{origin.engine.step.name} was lowered for other structures, static values, shapes, dtypes, "
                "shardings or JAX settings than this call has."
            )
        return result


class Lowered(jax.stages.Lowered):
    """JAX's, but it compiles to the `Compiled` of this module."""

    _origin: _LoweredCall
    _variant: Variant

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        program = self._variant.program
        executable = Executable(
            compiled=safe_compile.compile_safely(self._variant.lowered, *args, **kwargs),
            changes=program.changes,
            donation=program.donation,
            captured=self._variant.captured(),
            static=static_numbers_of(program.inputs),
            arithmetic=program.arithmetic,
            flops=program.work.flops,
        )
        return _compiled(self._origin, executable)


def _compiled(origin: _LoweredCall, executable: Executable) -> Compiled:
    compiled = executables.recast(executable.compiled, Compiled)
    compiled._origin = origin
    compiled._dispatcher = Dispatcher(origin.engine.step, origin.specs_of, origin.engine.tally)
    compiled._dispatcher.add(origin.key, executable, origin.call)
    return compiled


def program_of(engine: Engine, call: Call) -> tuple[Variant, tuple[Spec, ...]]:
    """Trace without consulting the executable cache."""
    with engine.step.context():
        specs = specs_ahead_of_time(engine.step.specs_for(call), call)
        variant = variant_of(engine.step, call, specs, engine.earlier())
    return variant, variant.program.inputs


def _lower(engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowered:
    call = engine.flatten((*leading, *args), kwargs)
    variant, _ = program_of(engine, call)
    lowered = executables.recast(variant.lowered, Lowered)
    lowered._origin = _LoweredCall(engine, leading, call, args, kwargs)
    lowered._variant = variant
    return lowered


def compile_ahead(
    engine: Engine, leading: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Compiled, dict[str, str]]:
    """Like `lower(...).compile()`, but from the executable cache where possible. Also returns the signature."""
    call = engine.flatten((*leading, *args), kwargs)
    origin = _LoweredCall(engine, leading, call, args, kwargs)
    signature, _ = describe_signature(call, origin.specs)
    if backends.unattached_among(engine.step.devices(origin.specs)) is None:  # Otherwise none can be loaded.
        # A step that has run may serve these arguments by placing them as an earlier executable takes them.
        executable = engine.dispatcher_for(call).executable_for(origin.key, call.arrays)
        if executable is not None:
            return _compiled(origin, executable), signature
    return _lower(engine, leading, args, kwargs).compile(), signature
