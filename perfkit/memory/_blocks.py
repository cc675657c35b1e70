"""Finding the repeated blocks of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from perfkit.state import KINDS, POSITIONAL, Kind, is_inexact_array, is_module_type, is_optax_state, parameters_of

Selector = type | tuple[type, ...] | Callable[[Any], bool] | None
_LIBRARIES = ("flax.", "equinox.")


class _Child(NamedTuple):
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


def _children(holder: Any) -> list[_Child]:
    found, seen = [], {id(holder)}
    pending = [(part, False) for part in reversed(_parts(holder))]
    while pending:
        value, is_listed = pending.pop()
        if _is_layer(value):
            found.append(_Child(value, is_listed and _is_layer(holder)))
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


def _repeated(holder: Any, ancestors: frozenset[int]) -> list[_Child]:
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
