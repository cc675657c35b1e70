"""Rematerializing the blocks of an unmodified model, for the length of one trace."""

import contextlib
import inspect
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit._compat import nnx, tracing
from perfkit.fingerprint import standing_in
from perfkit.memory import _policies, _remat
from perfkit.memory._blocks import Blocks, Selector
from perfkit.memory._policies import Policy

_LEAK = (
    "A rematerialized block must not store an array in a list, global or plain object that outlives it. Return the "
    "array, keep it in an NNX variable, or leave that block out with remat_on."
)


@dataclass(frozen=True, eq=False)
class Tagged:
    """A JAX policy by which a block's backward pass can be found in the jaxpr."""

    block: str
    policy: Callable[..., Any]

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.policy(*args, **params)


@dataclass
class RematSession:
    """One trace. Transformations copy modules, so blocks go by their class and the order of their calls."""

    default: Policy
    by_block: Mapping[str, Policy]
    selector: Selector
    depth: int = 0
    applied: dict[str, Policy] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._is_inside = False

    @contextlib.contextmanager
    def over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        self._blocks = Blocks([*args, *kwargs.values()], self.selector, self.depth)
        self._counts.clear()
        self.applied.clear()
        outer, _current.session = _current.session, self
        try:
            with contextlib.ExitStack() as stack:
                for cls in self._blocks.classes:
                    for name in _entry_points(cls):
                        stack.enter_context(standing_in(cls, name, _intercepting))
                yield
        except jax.errors.UnexpectedTracerError as error:
            if self._rematerializes():
                error.add_note(_LEAK)
            raise
        finally:
            _current.session = outer

    def _rematerializes(self) -> bool:
        return any(policy != _policies.NONE for policy in self.applied.values())

    def check_inputs(self, jaxpr: Any, count: int) -> None:
        """JAX may take a tracer that has escaped from a block for one more input of the step."""
        if self._rematerializes() and len(jaxpr.in_avals) > count:
            raise ValueError(_LEAK)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = args[0]
        if self._is_inside or not self._blocks.includes(module):
            return method(*args, **kwargs)
        kind = type(module).__name__
        block = f"{kind} {self._counts[kind]}"
        self._counts[kind] += 1
        policy = self.applied[block] = self.by_block.get(block, self.default)
        self._is_inside = True
        try:
            if _remat.is_explicit(type(module)):
                self.applied[block] = Policy("its own")
            elif policy != _policies.NONE:
                try:
                    return _remat.checkpointed(method, Tagged(block, policy.for_jax(tracing.platform())), args, kwargs)
                except _side_effect_errors() as error:
                    is_ours = isinstance(error, _remat.ContainerChangedError)
                    cause = "a container that it is passed" if is_ours else "an NNX object that it is not passed"
                    self.refusals[f"{kind} is not rematerialized, because it changes {cause}"] = None
                    self.applied[block] = _policies.NONE
            return method(*args, **kwargs)
        finally:
            self._is_inside = False


class _Current(threading.local):
    session: RematSession | None = None


_current = _Current()


def bookmark() -> Callable[[], None]:
    """A function that rewinds the numbering of blocks to now, so that code which is traced again repeats it."""
    counts = Counter[str]() if _current.session is None else _current.session._counts
    before = counts.copy()

    def rewind() -> None:
        counts.clear()
        counts.update(before)

    return rewind


def _side_effect_errors() -> tuple[type[Exception], ...]:
    return _remat.ContainerChangedError, *nnx.trace_level_errors()


def _entry_points(cls: type) -> list[str]:
    if "__call__" in dir(cls):
        return [name for name in ("__call__", "forward") if callable(getattr(cls, name, None))]
    own = [base for base in cls.__mro__ if not base.__module__.startswith(("flax.", "equinox.", "builtins"))]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    return [name for name in names if isinstance(inspect.getattr_static(cls, name), types.FunctionType)]


def _intercepting(original: Any) -> Callable[..., Any]:
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(module, type(module)) if hasattr(type(original), "__get__") else original
        return bound(*args, **kwargs)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        session = _current.session
        return method(*args, **kwargs) if session is None else session.call(method, args, kwargs)

    return intercepted
