"""What `perfkit.compile` returns."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax

from perfkit._compat import treedefs
from perfkit._compat.call_sites import Caller
from perfkit.state._graph import is_traceable
from perfkit.state._static import Static
from perfkit.step import _interrupts, _stages
from perfkit.step._engine import Engine
from perfkit.step._status import Status
from perfkit.step._step import Step

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class _NotPickled:
    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return _NotPickled, ()


class CompiledFunction(Generic[P, R_co]):
    """A function wrapped by `perfkit.compile` or `perfkit.ejit`, which are the only ways to make one."""

    def __init__(self, step: Step, wrapped: Callable[..., Any], leading: tuple[Any, ...] = ()) -> None:
        functools.update_wrapper(self, wrapped, updated=())
        self._engine = Engine(step)
        self._leading = leading  # The module or `self` that is bound as argument 0.

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        _interrupts.forget()
        caller = Caller(args, kwargs)
        try:
            return self._engine.call(self._leading + args, kwargs, caller)
        except BaseException:
            _interrupts.hand_back()
            raise

    def precompile(self, /, *args: Any, **kwargs: Any) -> Status:
        """Prepare the executable for real or abstract arguments. Nothing changes, and only trials run."""
        return self._engine.precompile(self._leading + args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Trace and lower for real or abstract arguments, as in JAX. This bypasses perfkit's cache."""
        return _stages.lower(self._engine, self._leading, args, kwargs)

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
            return type(self).__get__, (vars(self)["_unbound"], first.value if type(first) is Static else first)
        if treedefs.look_up(self.__module__, getattr(self, "__qualname__", "")) is self:
            return self._remake, ()
        return type(self), self._parts()

    def _parts(self) -> tuple[Any, ...]:
        return self._engine.step, vars(self)["__wrapped__"], self._leading

    @functools.cached_property
    def _remake(self) -> Callable[[], Any]:
        """A real function under this one's name, so that each pickler treats it as it would have the decorated one."""
        original, cls, parts = _NotPickled(self), type(self), self._parts()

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
        return (
            step.roots(),
            step.options,
            tuple(first.value if type(first) is Static else first for first in self._leading),
        )


def insides(function: CompiledFunction[..., Any]) -> tuple[Engine, tuple[Any, ...]]:
    """For perfkit's own upper layers: the engine, and the arguments that are bound."""
    return function._engine, function._leading
