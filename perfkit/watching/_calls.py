"""Marking each call of a module with a named scope, for the length of one trace.

Transformations copy modules, so a call cannot tell which of the step's modules it is. It records only its class, or for
Linen its place in the variables, and `_owners` finds the rest.
"""

import contextlib
import contextvars
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from perfkit.fingerprint import standing_in

SCOPE = "perfkit_call_"  # And the call's number.


class ModuleCall(NamedTuple):
    """One call of a module's method."""

    cls: type
    caller: int | None  # The number of the call that it is within.
    linen_path: tuple[str, ...] | None = None


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []
        self._running: list[tuple[Any, int]] = []

    def run(self, module: Any, linen_path: tuple[str, ...] | None, call: Callable[[], Any]) -> Any:
        innermost, caller = self._running[-1] if self._running else (None, None)
        if innermost is module:  # One of its methods calls another.
            return call()
        number = len(self.calls)
        self.calls.append(ModuleCall(type(module), caller, linen_path))
        self._running.append((module, number))
        try:
            with jax.named_scope(f"{SCOPE}{number}"):
                return call()
        finally:
            self._running.pop()

    def intercept_linen(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or context.method_name == "setup":
            return method(*args, **kwargs)
        return self.run(module, tuple(module.path), lambda: method(*args, **kwargs))


_recorder: contextvars.ContextVar[_Recorder | None] = contextvars.ContextVar("module calls", default=None)


@contextlib.contextmanager
def marking_calls(classes: Iterable[type]) -> Iterator[list[ModuleCall]]:
    """Mark the calls of these NNX and Equinox classes, and of all Linen's. Yields the list that they are added to."""
    recorder = _Recorder()
    with contextlib.ExitStack() as stack:
        stack.callback(_recorder.reset, _recorder.set(recorder))
        for cls in classes:
            for name in _methods_of(cls):
                stack.enter_context(standing_in(cls, name, _marking, purpose="profile"))
        if "flax.linen" in sys.modules:
            stack.enter_context(sys.modules["flax.linen"].intercept_methods(recorder.intercept_linen))
        yield recorder.calls


def all_nnx_classes() -> set[type]:
    """Every NNX module's class, for a step that builds its model from a graph definition."""
    found = set()
    pending = [sys.modules["flax.nnx"].Module]
    while pending:
        subclasses = type.__subclasses__(pending.pop())
        found.update(subclasses)
        pending += subclasses
    return found


def call_numbers(scopes: Iterable[str]) -> list[int]:
    """The calls among an equation's scopes, the outermost first."""
    return [int(scope.removeprefix(SCOPE)) for scope in scopes if scope.startswith(SCOPE)]


def _methods_of(cls: type) -> list[str]:
    """`__call__` and the public methods, such as an embedding's `attend`. The frameworks' containers have none."""
    is_callable = "__call__" in dir(cls)
    if not is_callable and cls.__module__.startswith(("flax.", "equinox.")):
        return []
    roots = [sys.modules[name].Module for name in ("flax.nnx", "equinox") if name in sys.modules]
    own = [base for base in cls.__mro__ if not any(base in root.__mro__ for root in roots)]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    methods = [name for name in sorted(names) if isinstance(inspect.getattr_static(cls, name), types.FunctionType)]
    return ["__call__", *methods] if is_callable else methods


def _marking(original: Any) -> Callable[..., Any]:
    def marked(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = original
        if hasattr(type(original), "__get__"):
            method = original.__get__(module, type(module))
        recorder = _recorder.get()
        if recorder is None:
            return method(*args, **kwargs)
        return recorder.run(module, None, lambda: method(*args, **kwargs))

    return marked
