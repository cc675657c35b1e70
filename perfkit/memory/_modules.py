"""Deciding which of a step's modules are blocks: those that `remat_on` selects, or else those that repeat."""

import inspect
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from perfkit.memory import _remat
from perfkit.state import KINDS, POSITIONAL, Kind, is_inexact_array, is_module_type, is_optax_state, parameters_of

Selector = type | tuple[type, ...] | Callable[[Any], bool] | None
_LIBRARIES = ("flax.", "equinox.")


def check_selector(selector: Any) -> Selector:
    """The option `remat_on` as a tuple of module classes, a predicate or None. Raises a TypeError for anything else."""
    if selector is None:
        return None
    classes = tuple(selector) if isinstance(selector, tuple | list) else (selector,)
    if classes and all(isinstance(cls, type) and is_module_type(cls) for cls in classes):
        return classes
    if _is_predicate(selector):
        return selector
    raise TypeError(f"remat_on must be NNX or Equinox module classes, or a predicate on one module, not {selector!r}.")


def _is_predicate(selector: Any) -> bool:
    if not callable(selector) or isinstance(selector, type) or is_module_type(type(selector)):
        return False
    parameters = parameters_of(selector) or ()
    required = [p for p in parameters if p.kind in POSITIONAL and p.default is p.empty]
    return len(required) < 2


def entry_points(cls: type) -> list[str]:
    """The methods to intercept: `__call__` and `forward`, or all the user's public ones if it is not callable."""
    if "__call__" in dir(cls):
        return [name for name in ("__call__", "forward") if callable(getattr(cls, name, None))]
    own = [base for base in cls.__mro__ if not base.__module__.startswith(("flax.", "equinox.", "builtins"))]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    return [name for name in names if isinstance(inspect.getattr_static(cls, name), types.FunctionType)]


class Blocks:
    """Which modules are blocks. Where they are nested, `RematSession` takes the outermost."""

    def __init__(self, arguments: list[Any], selector: Selector, depth: int) -> None:
        modules = list(_descendants(arguments))
        self._selector = selector
        self.modules: list[Any] = []  # Those that repeat. With a selector it is empty.
        self.are_single_layers = False  # They are only a library's layers, such as `nnx.Linear`.
        self._has_stacks = False
        self._repeated: set[tuple[type, int]] = set()
        self._stacked: dict[type, int] = {}  # To the rank of its first weight while the layers are stacked.
        if isinstance(selector, tuple):
            self.classes = {*selector, *(type(module) for module in modules if isinstance(module, selector))}
        elif selector is not None:
            self.classes = {type(module) for module in modules if selector(module)}  # type: ignore[call-arg,unused-ignore]
        else:
            self._discover(arguments, modules, depth)

    def _discover(self, arguments: list[Any], modules: list[Any], depth: int) -> None:
        """Without a selector, the blocks are the repeated modules and the layers of stacks."""
        found = [block.module for argument in arguments for block in _repeated([argument])]
        for _ in range(depth):
            found = _one_level_down(found)
        has_stacked_matrices = False
        inside = {id(part) for block in found for part in (block, *_descendants(block))}
        for module in modules:
            if id(module) in inside:
                continue
            weights = _stacked_weights(module)
            if weights:
                self._stacked[type(module)] = weights[0].ndim
                has_stacked_matrices |= any(weight.ndim > 2 for weight in weights)
        if not found and not has_stacked_matrices:  # The model is just a list of library layers.
            found = _listed_layers(modules)
            self.are_single_layers = True
        self._repeated = {_identity(module) for module in found}
        self.classes = {*map(type, found), *self._stacked}
        self._has_stacks = has_stacked_matrices
        self.modules = found

    def are_regular(self) -> bool:
        """Whether the equations are worth searching: each block has a twin, or the blocks would gain little."""
        if self._selector is not None or self._has_stacks:
            return False
        if self.are_single_layers:
            return True
        forms = Counter((type(module), *(weight.shape for weight in _weights(module))) for module in self.modules)
        classes = set(map(type, self.modules))
        has_own_code = len(set(self.class_names().values())) == len(classes)
        return 1 not in forms.values() and has_own_code and not any(map(_remat.is_explicit, classes))

    def class_names(self) -> dict[types.CodeType, str]:
        """The names of the repeated modules' classes, by the code of the methods that run them."""
        names = {}
        for cls in set(map(type, self.modules)):
            for method in entry_points(cls):
                code = getattr(inspect.unwrap(getattr(cls, method)), "__code__", None)
                if code is not None:
                    names[code] = cls.__name__
        return names

    def includes(self, module: Any) -> bool:
        """Whether `module`, which may be a transformation's copy, is a block."""
        if isinstance(self._selector, tuple):
            return isinstance(module, self._selector)
        if self._selector is not None:
            return bool(self._selector(module))  # type: ignore[call-arg,unused-ignore]
        if type(module) in self._stacked:
            weights = _weights(module)
            if weights and weights[0].ndim < self._stacked[type(module)]:
                return True  # A scan has taken one layer of the stack.
        return _identity(module) in self._repeated


class _Submodule(NamedTuple):
    module: Any
    is_listed: bool  # In a list or dictionary of a module's, as opposed to an attribute or an argument by itself.


def _is_library(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def _family(cls: type) -> type:
    """The user's own base class, which blocks of several kinds have in common."""
    for base in reversed(cls.__mro__):
        if is_module_type(base) and not _is_library(base):
            return base
    return cls


def _is_layer(value: Any) -> bool:
    """Whether `value` is a module that computes. `nnx.List` and other uncallable library modules only hold some."""
    return is_module_type(type(value)) and (callable(value) or not _is_library(type(value)))


def _parts(value: Any) -> list[Any]:
    """What a module or a container holds directly."""
    kind = KINDS[type(value)]
    if kind in (Kind.OBJECT, Kind.MODULE):
        return list(vars(value).values())
    if kind is not Kind.OTHER or is_optax_state(type(value)):
        return []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    return [leaf for leaf in jax.tree.leaves(value, is_leaf=lambda part: part is not value) if leaf is not value]


def _children(holder: Any) -> list[_Submodule]:
    """The nearest layers within `holder`, looking through containers."""
    found = []
    seen = {id(holder)}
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
    seen = {id(holder)}
    pending = [holder]
    while pending:
        for module, _ in _children(pending.pop()):
            if id(module) not in seen:
                seen.add(id(module))
                pending.append(module)
                yield module


def _identity(module: Any) -> tuple[type, int]:
    """A key that a module's copies share, and that still tells a `Sequential` from those inside it."""
    return type(module), sum(1 for _ in _descendants(module))


def _weights(module: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(module) if is_inexact_array(leaf)]


def _repeated(holder: Any, ancestors: frozenset[int] = frozenset()) -> list[_Submodule]:
    """The outermost modules within `holder` that have a sibling of their class. `ancestors` guards against cycles."""
    by_class = defaultdict(list)
    for child in _children(holder):
        if id(child.module) in ancestors:
            continue
        cls = type(child.module)
        if child.is_listed:
            cls = _family(cls)
        by_class[cls].append(child)
    blocks = []
    for cls, members in by_class.items():
        is_stack = not _is_library(cls) and any(member.is_listed for member in members)
        if len(members) > 1 and is_stack:
            blocks += members
            continue
        inner = []
        for member in members:
            inner += _repeated(member.module, ancestors | {id(member.module)})
        is_composite = not _is_library(cls) or bool(_children(members[0].module))
        # An encoder and a decoder, or a model and its average, are two of a class too. Their own stacks matter more.
        if len(members) > 1 and is_composite and not any(block.is_listed for block in inner):
            blocks += members
        else:
            blocks += inner
    return blocks


def _one_level_down(blocks: list[Any]) -> list[Any]:
    """Each block replaced by the repeated modules within it, if it has any."""
    found = []
    for block in blocks:
        inner = [child.module for child in _repeated(block)]
        if inner:
            found += inner
        else:
            found.append(block)
    return found


def _stacked_weights(module: Any) -> list[Any]:
    """The weights of a module that may be a stack of layers for a scan, since they all share a leading axis."""
    if _is_library(type(module)) and not _children(module):
        return []
    weights = _weights(module)
    leading = {weight.shape[:1] for weight in weights}
    if len(leading) == 1 and leading != {()}:
        return weights
    return []


def _listed_layers(modules: list[Any]) -> list[Any]:
    """The layers in the modules' lists whose class occurs there more than once."""
    listed = [child.module for module in modules for child in _children(module) if child.is_listed]
    counts = Counter(type(module) for module in listed)
    return [module for module in listed if counts[type(module)] > 1]
