"""Rematerializing the repeated blocks of an unmodified model.

`Blocks` looks through a step's arguments and decides which modules are blocks: those that `remat_on` selects, or else
those that repeat. For the length of one trace, `RematSession` replaces the methods of their classes with ones that
run each block in a checkpoint.
"""

import contextlib
import inspect
import threading
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from perfkit._compat import nnx, tracing
from perfkit.fingerprint import standing_in
from perfkit.memory import _policies, _remat
from perfkit.memory._policies import Policy
from perfkit.state import KINDS, POSITIONAL, Kind, is_inexact_array, is_module_type, is_optax_state, parameters_of

Selector = type | tuple[type, ...] | Callable[[Any], bool] | None
_LIBRARIES = ("flax.", "equinox.")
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


class _CurrentSession(threading.local):
    session: RematSession | None = None


_current = _CurrentSession()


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


class _Submodule(NamedTuple):
    module: Any
    is_listed: bool  # In a list or dictionary of a module's, as opposed to an attribute or an argument by itself.


def check_selector(selector: Any) -> Selector:
    classes = tuple(selector) if isinstance(selector, tuple | list) else (selector,)
    if classes and all(isinstance(cls, type) and is_module_type(cls) for cls in classes):
        return classes
    if selector is None or (
        callable(selector) and not isinstance(selector, type) and not is_module_type(type(selector))
    ):
        parameters = parameters_of(selector) if selector else None
        if sum(p.kind in POSITIONAL and p.default is p.empty for p in parameters or ()) < 2:
            return selector
    raise TypeError(f"remat_on must be NNX or Equinox module classes, or a predicate on one module, not {selector!r}.")


def _is_library(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def _family(cls: type) -> type:
    """The user's own base class, which blocks of several kinds have in common."""
    return next((base for base in reversed(cls.__mro__) if is_module_type(base) and not _is_library(base)), cls)


def _is_layer(value: Any) -> bool:
    """A library's modules that cannot be called, such as `nnx.List`, are only containers."""
    return is_module_type(type(value)) and (callable(value) or not _is_library(type(value)))


def _parts(value: Any) -> list[Any]:
    kind = KINDS[type(value)]
    if kind in (Kind.OBJECT, Kind.MODULE):
        return list(vars(value).values())
    if kind is not Kind.OTHER or is_optax_state(type(value)):
        return []
    if isinstance(value, tuple | list | dict):
        return list(value.values() if isinstance(value, dict) else value)
    return [leaf for leaf in jax.tree.leaves(value, is_leaf=lambda part: part is not value) if leaf is not value]


def _children(holder: Any) -> list[_Submodule]:
    found, seen = [], {id(holder)}
    pending = [(part, False) for part in reversed(_parts(holder))]
    while pending:
        value, is_listed = pending.pop()
        if _is_layer(value):
            found.append(_Submodule(value, is_listed and _is_layer(holder)))
        elif id(value) not in seen:
            seen.add(id(value))
            pending += [(part, True) for part in reversed(_parts(value))]
    return found


def _descendants(holder: Any) -> Iterator[Any]:
    seen, pending = {id(holder)}, [holder]
    while pending:
        for module, _ in _children(pending.pop()):
            if id(module) not in seen:
                seen.add(id(module))
                pending.append(module)
                yield module


def _identity(module: Any) -> tuple[type, int]:
    """Transformations copy modules. This survives them, and still tells a `Sequential` from those inside it."""
    return type(module), sum(1 for _ in _descendants(module))


def _weights(module: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(module) if is_inexact_array(leaf)]


def _repeated(holder: Any, ancestors: frozenset[int]) -> list[_Submodule]:
    by_class = defaultdict(list)
    for child in _children(holder):
        if id(child.module) not in ancestors:
            by_class[_family(type(child.module)) if child.is_listed else type(child.module)].append(child)
    blocks = []
    for cls, members in by_class.items():
        is_stack = not _is_library(cls) and any(member.is_listed for member in members)
        if len(members) > 1 and is_stack:
            blocks += members
            continue
        inner = [block for member in members for block in _repeated(member.module, ancestors | {id(member.module)})]
        is_composite = not _is_library(cls) or bool(_children(members[0].module))
        # An encoder and a decoder, or a model and its average, are two of a class too. Their own stacks matter more.
        is_block = len(members) > 1 and is_composite and not any(block.is_listed for block in inner)
        blocks += members if is_block else inner
    return blocks


class Blocks:
    """Which calls of modules are calls of blocks. Of nested ones, the caller takes the outermost."""

    def __init__(self, arguments: list[Any], selector: Selector, depth: int) -> None:
        modules = list(_descendants(arguments))
        self._selector = selector
        self._repeated: set[tuple[type, int]] = set()
        self._stacked: dict[type, int] = {}  # To the rank of its first weight while the layers are stacked.
        if isinstance(selector, tuple):
            self.classes = {*selector, *(type(module) for module in modules if isinstance(module, selector))}
        elif selector is not None:
            self.classes = {type(module) for module in modules if selector(module)}  # type: ignore[call-arg,unused-ignore]
        else:
            self._discover(arguments, modules, depth)

    def _discover(self, arguments: list[Any], modules: list[Any], depth: int) -> None:
        found = [block.module for argument in arguments for block in _repeated([argument], frozenset())]
        for _ in range(depth):
            found = [part for block in found for part in [c.module for c in _repeated(block, frozenset())] or [block]]
        has_stacked_matrices = False
        inside = {id(part) for block in found for part in (block, *_descendants(block))}
        for module in (module for module in modules if id(module) not in inside):
            is_composite = not _is_library(type(module)) or bool(_children(module))
            leading = {weight.shape[:1] for weight in _weights(module)} if is_composite else set()
            if len(leading) == 1 and leading != {()}:
                self._stacked[type(module)] = _weights(module)[0].ndim
                has_stacked_matrices |= any(weight.ndim > 2 for weight in _weights(module))
        if not found and not has_stacked_matrices:  # A plain list of layers is all there is.
            listed = [child.module for module in modules for child in _children(module) if child.is_listed]
            kinds = [type(module) for module in listed]
            found = [module for module in listed if kinds.count(type(module)) > 1]
        self._repeated = set(map(_identity, found))
        self.classes = {*map(type, found), *self._stacked}

    def includes(self, module: Any) -> bool:
        if isinstance(self._selector, tuple):
            return isinstance(module, self._selector)
        if self._selector is not None:
            return bool(self._selector(module))  # type: ignore[call-arg,unused-ignore]
        if (rank := self._stacked.get(type(module))) and (weights := _weights(module)) and weights[0].ndim < rank:
            return True  # A scan has taken one layer of the stack.
        return _identity(module) in self._repeated
