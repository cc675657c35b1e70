"""A digest for any Python value, equal across processes when the value is.

Data is digested by its contents, and the functions and classes of Python and of libraries by their names. The
user's functions, classes, modules and instances get only a label here. They are queued as `Function`s and
`Namespace`s, whose parts the fingerprint reads once running code asks for them.
"""

import abc
import argparse
import collections
import enum
import functools
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from perfkit._compat import arrays, configs, insides
from perfkit._text import hash_text
from perfkit.fingerprint import _access, _data, _origins
from perfkit.fingerprint._access import MISSING, attributes_of, original_of
from perfkit.fingerprint._determinism import has_unstable_order
from perfkit.fingerprint._origins import CodeOrigin

MAX_DEPTH = 64
MAX_VALUES = 500_000

_NEUTRAL_BASES = (object, abc.ABC, argparse.Namespace, argparse.Namespace.__base__, typing.Generic, typing.Protocol)
_FUNCTION_MACHINERY = ("__annotations__", "__annotate__", "__doc__", "__signature__", "__source__", "__orig_class__")
_MATCHES_AS_COLLECTION = 1 << 5 | 1 << 6  # Bits of `type.__flags__` that registering as `Sequence` or `Mapping` sets.


class Digest(NamedTuple):
    """The text that stands for a value."""

    text: str
    unverifiable: str | None = None  # What inside the value cannot be checked again.


class Function(NamedTuple):
    """A function of the user's that a value holds."""

    label: str
    function: types.FunctionType


class Namespace(NamedTuple):
    """A class, module or instance, with its members as they were when it was first met."""

    label: str
    owner: Any
    members: Mapping[str, Any]


def _opaque(what: str) -> Digest:
    """The digest of something that cannot be checked again."""
    return Digest("opaque", what)


class Digester:
    """Digests values, and collects the user's functions and namespaces that it meets in them.

    It remembers each object as it was when first met, so later changes by the trace do not alter a digest.
    """

    def __init__(self, array_hashes: dict[int, tuple[Any, str]]) -> None:
        """`array_hashes` may be shared between digesters that look at the same moment."""
        self.array_hashes = array_hashes
        self.discovered: collections.deque[Function | Namespace | abc.ABCMeta] = collections.deque()
        self.named: set[str] = set()  # The qualified names of the library's and Python's objects met.
        self.library_values: list[Any] = []  # The objects that have those names.
        self.has_met_sets = False  # Whose order differs between processes.
        self._held: set[int] = set()
        self._namespaces: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._cells: dict[int, tuple[types.CellType, Any]] = {}
        self._memo: dict[int, tuple[Any, Digest]] = {}
        self._labels: dict[int, tuple[Any, str]] = {}
        self._label_counts: collections.Counter[str] = collections.Counter()
        self._depth = 0
        self._count = 0

    def label(self, owner: Any, name: str) -> str:
        """`name`, numbered if another object already has it."""
        if id(owner) not in self._labels:
            self._label_counts[name] += 1
            count = self._label_counts[name]
            if count > 1:
                name = f"{name}#{count}"
            self._labels[id(owner)] = owner, name
        return self._labels[id(owner)][1]

    def holds(self, value: Any) -> bool:
        """Whether code can get hold of the object itself, and so change it. Its contents are known from before."""
        if type(value) is type:
            return any(id(base) in self._held for base in value.__mro__)
        return id(value) in self._held

    def variables(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """A module's globals before the trace assigned any, which is how a later process will find them."""
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace, dict(namespace)
        return self._namespaces[id(namespace)][1]

    def closure(self, function: types.FunctionType) -> dict[str, Any]:
        """The function's closure variables before the trace assigned any. Several functions can share one."""
        found = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found[name] = self._cells.setdefault(id(cell), (cell, _access.cell_contents(cell)))[1]
        return found

    def values_met(self) -> list[Any]:
        """Every object that has been digested, apart from scalars."""
        return [value for value, _ in self._memo.values()]

    def digest(self, value: Any) -> Digest:
        """The value's digest. One that is too large or too deeply nested is `unverifiable`."""
        cls = type(value)
        self._count += 1
        if self._count > MAX_VALUES:
            return _opaque(f"more than {MAX_VALUES:,} values")
        describe = _data.SCALARS.get(cls)
        if describe is not None:
            return Digest(f"{cls.__name__} {describe(value)}")
        known = self._memo.get(id(value))
        if known is not None:
            return known[1]
        if self._depth >= MAX_DEPTH:
            return _opaque(f"values nested more than {MAX_DEPTH} deep")
        self._memo[id(value)] = value, Digest(f"cycle to depth {self._depth}")
        self._depth += 1
        try:
            digest = self._compute(value, cls)
        finally:
            self._depth -= 1
        self._memo[id(value)] = value, digest
        return digest

    def _join(self, tag: str, values: Iterable[Any], *, ordered: bool = True) -> Digest:
        """One digest for several values, with the first `unverifiable` among them."""
        texts = []
        unverifiable = None
        for value in values:
            text, inner = self.digest(value)
            texts.append(text)
            if unverifiable is None and inner is not None:
                unverifiable = inner
            if self._count > MAX_VALUES:
                break
        if not ordered:
            texts.sort()
        return Digest(hash_text("\0".join([tag, *texts])), unverifiable)

    def _compute(self, value: Any, cls: type) -> Digest:
        if cls is list or cls is dict:
            self._held.add(id(value))
        if cls is tuple or cls is list:
            return self._join(cls.__name__, value)
        if cls is set or cls is frozenset:
            is_unstable = has_unstable_order(value)
            self.has_met_sets |= is_unstable
            return self._join(cls.__name__, value, ordered=not is_unstable)
        if cls is dict:
            return self._join("dict", [part for pair in value.items() for part in pair])
        if cls is object:  # A sentinel, which has nothing but its identity.
            return Digest(self.label(value, "object"))
        if issubclass(cls, arrays.ARRAY_TYPES) and cls is not jax.ShapeDtypeStruct:
            return self._array(value)
        if issubclass(cls, types.ModuleType):
            return self._module(value)
        if issubclass(cls, type):
            return self._class(value)
        if cls is types.FunctionType:
            return self._function(value)
        if cls is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType | None):
            return self._join("method", (value.__name__, value.__self__))
        contents = _data.contents(value)
        if contents is not MISSING:
            tag = cls.__name__ if contents != "output" else ""  # The type of `sys.stdout` depends on what captures it.
            return self._join(tag, (contents,))
        named = self._by_name(value)
        if named is not None:
            return named
        return self._instance(value, cls)

    def _array(self, value: Any) -> Digest:
        reason = _data.why_unreadable(value)
        if reason:
            return _opaque(reason)
        if id(value) not in self.array_hashes:
            self.array_hashes[id(value)] = value, _data.hash_array(value)
        extras: tuple[Any, ...] = ()
        if isinstance(value, jax.Array) and arrays.is_committed(value):
            extras = (value.sharding,)
        elif isinstance(value, np.ma.MaskedArray):
            extras = (value.mask, value.fill_value)
        if isinstance(value, np.ndarray) and _origins.origin_of_module(type(value).__module__) is CodeOrigin.USER:
            extras += (type(value), attributes_of(value))
        # Equal arrays are numbered, as JAX makes one constant of an array that is captured twice, and two of copies.
        return self._join(self.label(value, f"{type(value).__name__} {self.array_hashes[id(value)][1]}"), extras)

    def _named(self, module: str, name: str) -> Digest:
        """The digest of something of Python's or of a library's, which its name identifies."""
        qualified = f"{module.lstrip('_')}.{name}".rstrip(".")
        self.named.add(qualified)
        if _origins.is_pure(module, name):
            return Digest(qualified)
        return Digest(qualified, unverifiable=qualified)

    def _by_name(self, value: Any) -> Digest | None:
        """The digest of a function, class or constant that Python or a library defines. Otherwise None."""
        cls = type(value)
        if _origins.origin_of_module(cls.__module__) is CodeOrigin.USER:
            return None
        own = _access.own_dict(value)
        is_native = not own and callable(value) and _access.native_base(cls) is not object
        if issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc) or is_native:
            own = {name: getattr(value, name, None) for name in ("__module__", "__qualname__", "__name__")}
        modules: tuple[str, ...]
        if cls is np.ufunc:
            modules = ("numpy", "scipy.special")
        else:
            modules = (own.get("__module__") or cls.__module__,)
        for module in modules:
            if _origins.origin_of_module(module) is not CodeOrigin.USER:
                for name in own.get("__qualname__"), own.get("__name__"):
                    if isinstance(name, str) and _find(module, name) is value:
                        self.library_values.append(value)
                        return self._named(module, name)
        return None

    def _module(self, module: types.ModuleType) -> Digest:
        name = module.__name__
        label = self.label(vars(module), name)
        if _origins.origin_of_module(name) is CodeOrigin.USER:
            self._held.update((id(module), id(vars(module))))
            self.discovered.append(Namespace(label, module, self.variables(vars(module))))
            return self._join(label, (type(module),))
        self.library_values.append(module)
        digest = self._named(name, "")
        if digest.unverifiable is None:
            self.discovered.append(Namespace(label, module, vars(module)))
        return digest

    def _class(self, cls: type) -> Digest:
        origin = _origins.origin_of_module(cls.__module__)
        if origin is not CodeOrigin.USER:
            named = self._by_name(cls)
            if named is not None:
                if isinstance(cls, abc.ABCMeta):
                    self.discovered.append(cls)
                return named
            if _is_native(cls):
                return self._named(cls.__module__, cls.__qualname__)
            self.named.add(cls.__module__)
        label = self.label(cls, _access.type_name(cls))
        members = {name: original_of(member) for name, member in vars(cls).items()}
        members = {name: member for name, member in members.items() if member is not MISSING}
        self._held.add(id(cls))
        self.discovered.append(Namespace(label, cls, members))
        return self._join(label, (cls.__name__, cls.__flags__ & _MATCHES_AS_COLLECTION, type(cls), *cls.__bases__))

    def _function(self, function: types.FunctionType) -> Digest:
        code = function.__code__
        namespace = function.__globals__
        attributes = {name: held for name, held in vars(function).items() if name not in _FUNCTION_MACHINERY}
        if _origins.origin_of_code(namespace, code) is CodeOrigin.USER:
            self._held.add(id(function))
            label = self.label(function, f"{namespace.get('__name__')}.{code.co_qualname}")
            self.discovered.append(Function(label, function))
            return self._join(label, (function.__name__, attributes))
        named = self._by_name(function)
        if named is not None:
            return named
        checked = insides.type_checked(function)
        if checked is not None:
            self.named.update(insides.TYPE_CHECKERS & sys.modules.keys())
            own = {name: held for name, held in attributes.items() if not name.startswith("__")}
            return self._join("type-checked", (*checked, own))
        self.library_values.append(function)
        home = self._named(namespace.get("__name__", "equinox"), code.co_qualname)
        if hasattr(function, "registry") and hasattr(function, "dispatch"):  # functools.singledispatch
            return self._join("singledispatch", (function.registry,))
        # The line tells one lambda from another. It cannot move unless the library's files change.
        parts = (*captured_by(function), attributes)
        digest = self._join(f"{home.text} {code.co_firstlineno}", parts)
        return Digest(digest.text, home.unverifiable or digest.unverifiable)

    def _instance(self, value: Any, cls: type) -> Digest:
        name = _access.type_name(cls)
        if name in insides.INERT_TYPES:
            return Digest(name)
        settings = insides.settings_of(value)
        if settings is not None:
            label = self.label(value, cls.__name__)
            self.discovered.append(Namespace(label, value, settings))
            return Digest(label)
        if configs.is_node(value):
            return self._config_node(value)
        if any(base.__module__.startswith("flax.") for base in cls.__mro__):
            tag = self.label(value, cls.__name__)  # Flax ties weights by which objects are the same.
        else:
            tag = name
        parts = insides.parts(value, name)
        if parts is not None:
            return self._join(tag, (parts,))
        describe = _access.class_member(cls, "_perfkit_fingerprint")  # perfkit's own wrappers say what counts in them.
        if isinstance(describe, types.FunctionType):
            return self._join(name, (describe(value),))
        if issubclass(cls, enum.Enum):
            own = {key: held for key, held in vars(value).items() if key not in ("__objclass__", "_inverted_")}
            return self._join("enum", (cls, own))
        if cls.__module__ in ("typing", "typing_extensions"):
            metadata = _access.own_dict(value).get("__metadata__")
            return self._join(name, (getattr(value, "__name__", ""), getattr(value, "__args__", ()), metadata))

        native: Callable[[Any], Any] | None = _data.NATIVE_CONTENTS.get(_native_kind(cls))
        kind = self.digest(cls)
        if native is None or kind.unverifiable or issubclass(cls, jax.extend.core.Primitive):
            return _opaque(f"a {name.removeprefix('builtins.')}")
        members = attributes_of(value)
        self._held.add(id(value))
        if is_plain_instance(cls):
            label = self.instance_label(value)
            if configs.is_model_class(cls):
                members = configs.model_members(members)
            self.discovered.append(Namespace(label, value, members))
            return self._join(label, (cls,))
        for machinery in _FUNCTION_MACHINERY:
            members.pop(machinery, None)
        return self._join(tag, (cls, native(value), members))

    def instance_label(self, value: Any) -> str:
        """A label such as `Config()`, which is numbered for further instances of the class."""
        return self.label(value, f"{type(value).__name__}()")

    def _config_node(self, node: Any) -> Digest:
        """The digest of an OmegaConf node."""
        self.named.add("omegaconf")
        self._held.add(id(node))
        entries = configs.entries(node)
        if entries is not None:
            label = self.instance_label(node)
            self.discovered.append(Namespace(label, node, entries))
            return self._join(label, configs.node_kind(node))
        return self._join("node", configs.node_parts(node))


def _is_native(cls: type) -> bool:
    """Whether the class is written in C."""
    if not cls.__flags__ & _access.HEAP_TYPE or cls.__flags__ & _access.IMMUTABLE_TYPE:
        return True
    return _access.native_base(cls) is cls


def _native_kind(cls: type) -> Any:
    """The one type written in C that `cls` is built on, or None if there are others."""
    base = _access.native_base(cls)
    known = (*base.__mro__, collections.OrderedDict, collections.defaultdict, typing.Generic)
    if all(other in known or not _is_native(other) for other in cls.__mro__):
        return base
    return None


@functools.lru_cache(maxsize=1024)
def _has_only_user_bases(cls: type) -> bool:
    bases = [base for base in cls.__mro__ if base not in _NEUTRAL_BASES]
    if configs.is_model_class(cls):  # The watch tells when Pydantic reads a model's attributes.
        bases = [base for base in bases if _origins.package_of(base.__module__) != "pydantic"]
    return all(_origins.origin_of_module(base.__module__) is CodeOrigin.USER for base in bases)


def is_plain_instance(cls: type) -> bool:
    """Whether only user code can read the instance's attributes."""
    return _has_only_user_bases(cls) and insides.pytree_functions(cls) is None


def captured_by(function: types.FunctionType) -> tuple[Any, ...]:
    """The function's defaults and the values of its closure variables."""
    return function.__defaults__, function.__kwdefaults__, *map(_access.cell_contents, function.__closure__ or ())


def _find(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
