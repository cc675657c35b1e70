"""A digest for any Python value, equal across processes when the value is.

User functions, classes, modules and instances get only a label here. They are queued as `Function`s
and `Scope`s, whose parts the fingerprint reads once running code asks for them.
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


class Digest(NamedTuple):
    text: str
    doubt: str | None = None  # What inside the value cannot be checked again.


class Function(NamedTuple):
    label: str
    function: types.FunctionType


class Namespace(NamedTuple):
    """Something with named members, as they were when it was first met."""

    label: str
    owner: Any
    members: Mapping[str, Any]


def _opaque(what: str) -> Digest:
    return Digest("opaque", what)


class Digester:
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
        self._depth = self._count = 0

    def label(self, owner: Any, name: str) -> str:
        """`name`, numbered if another object already has it."""
        if id(owner) not in self._labels:
            self._label_counts[name] += 1
            count = self._label_counts[name]
            self._labels[id(owner)] = owner, name if count == 1 else f"{name}#{count}"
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
        """Its closure variables before the trace assigned any. Several functions can share one."""
        found = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found[name] = self._cells.setdefault(id(cell), (cell, _access.cell_contents(cell)))[1]
        return found

    def values_met(self) -> list[Any]:
        return [value for value, _ in self._memo.values()]

    def digest(self, value: Any) -> Digest:
        cls = type(value)
        self._count += 1
        if self._count > MAX_VALUES:
            return _opaque(f"more than {MAX_VALUES:,} values")
        if (describe := _data.SCALARS.get(cls)) is not None:
            return Digest(f"{cls.__name__} {describe(value)}")
        if (known := self._memo.get(id(value))) is not None:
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
        texts, doubt = [], None
        for value in values:
            text, inner = self.digest(value)
            texts.append(text)
            if doubt is None and inner is not None:
                doubt = inner
            if self._count > MAX_VALUES:
                break
        return Digest(hash_text("\0".join([tag, *(texts if ordered else sorted(texts))])), doubt)

    def _compute(self, value: Any, cls: type) -> Digest:
        if cls is list or cls is dict:
            self._held.add(id(value))
        if cls is tuple or cls is list:
            return self._join(cls.__name__, value)
        if cls is set or cls is frozenset:
            is_by_chance = has_unstable_order(value)
            self.has_met_sets |= is_by_chance
            return self._join(cls.__name__, value, ordered=not is_by_chance)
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
        if (contents := _data.contents(value)) is not MISSING:
            return self._join(cls.__name__ if contents != "output" else "", (contents,))
        return self._by_name(value) or self._instance(value, cls)

    def _array(self, value: Any) -> Digest:
        if reason := _data.why_unreadable(value):
            return _opaque(reason)
        if id(value) not in self.array_hashes:
            self.array_hashes[id(value)] = value, _data.hash_array(value)
        is_placed = isinstance(value, jax.Array) and arrays.is_committed(value)
        extras: tuple[Any, ...] = (
            (value.sharding,)
            if is_placed
            else (value.mask, value.fill_value)
            if isinstance(value, np.ma.MaskedArray)
            else ()
        )
        if isinstance(value, np.ndarray) and _origins.origin_of_module(type(value).__module__) is CodeOrigin.USER:
            extras += (type(value), attributes_of(value))
        # Equal arrays are numbered, as JAX makes one constant of an array that is captured twice, and two of copies.
        return self._join(self.label(value, f"{type(value).__name__} {self.array_hashes[id(value)][1]}"), extras)

    def _vouch(self, module: str, name: str) -> Digest:
        """Something of Python's or of a library's, which its name identifies."""
        qualified = f"{module.lstrip('_')}.{name}".rstrip(".")
        self.named.add(qualified)
        return Digest(qualified, None if _origins.is_pure(module, name) else qualified)

    def _by_name(self, value: Any) -> Digest | None:
        """For a function, class or constant that a module of Python's or of a library's defines."""
        cls = type(value)
        if _origins.origin_of_module(cls.__module__) is CodeOrigin.USER:
            return None
        own = _access.own_dict(value)
        is_native = not own and callable(value) and _access.native_base(cls) is not object
        if issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc) or is_native:
            own = {name: getattr(value, name, None) for name in ("__module__", "__qualname__", "__name__")}
        modules = ("numpy", "scipy.special") if cls is np.ufunc else (own.get("__module__") or cls.__module__,)
        for module in modules:
            if _origins.origin_of_module(module) is not CodeOrigin.USER:
                for name in own.get("__qualname__"), own.get("__name__"):
                    if isinstance(name, str) and _find(module, name) is value:
                        self.library_values.append(value)
                        return self._vouch(module, name)
        return None

    def _module(self, module: types.ModuleType) -> Digest:
        name = module.__name__
        label = self.label(vars(module), name)
        if _origins.origin_of_module(name) is CodeOrigin.USER:
            self._held.update((id(module), id(vars(module))))
            self.discovered.append(Namespace(label, module, self.variables(vars(module))))
            return self._join(label, (type(module),))
        self.library_values.append(module)
        if (digest := self._vouch(name, "")).doubt is None:
            self.discovered.append(Namespace(label, module, vars(module)))
        return digest

    def _class(self, cls: type) -> Digest:
        origin = _origins.origin_of_module(cls.__module__)
        if origin is not CodeOrigin.USER:
            if named := self._by_name(cls):
                if isinstance(cls, abc.ABCMeta):
                    self.discovered.append(cls)
                return named
            if _is_native(cls):
                return self._vouch(cls.__module__, cls.__qualname__)
            self.named.add(cls.__module__)
        label = self.label(cls, _access.type_name(cls))
        members = {name: original_of(member) for name, member in vars(cls).items()}
        self._held.add(id(cls))
        self.discovered.append(
            Namespace(label, cls, {name: held for name, held in members.items() if held is not MISSING})
        )
        return self._join(label, (cls.__name__, cls.__flags__ & _MATCHES_AS_COLLECTION, type(cls), *cls.__bases__))

    def _function(self, function: types.FunctionType) -> Digest:
        code, namespace = function.__code__, function.__globals__
        attributes = {name: held for name, held in vars(function).items() if name not in _FUNCTION_MACHINERY}
        if _origins.origin_of_code(namespace, code) is CodeOrigin.USER:
            self._held.add(id(function))
            label = self.label(function, f"{namespace.get('__name__')}.{code.co_qualname}")
            self.discovered.append(Function(label, function))
            return self._join(label, (function.__name__, attributes))
        if named := self._by_name(function):
            return named
        if (checked := insides.type_checked(function)) is not None:
            self.named.update(insides.TYPE_CHECKERS & sys.modules.keys())
            own = {name: held for name, held in attributes.items() if not name.startswith("__")}
            return self._join("type-checked", (*checked, own))
        self.library_values.append(function)
        home = self._vouch(namespace.get("__name__", "equinox"), code.co_qualname)
        if hasattr(function, "registry") and hasattr(function, "dispatch"):  # functools.singledispatch
            return self._join("singledispatch", (function.registry,))
        # The line tells one lambda from another. It cannot move unless the library's files change.
        parts = (*captured_by(function), attributes)
        digest = self._join(f"{home.text} {code.co_firstlineno}", parts)
        return Digest(digest.text, home.doubt or digest.doubt)

    def _instance(self, value: Any, cls: type) -> Digest:
        name = _access.type_name(cls)
        if name in insides.INERT_TYPES:
            return Digest(name)
        if (settings := insides.settings_of(value)) is not None:
            self.discovered.append(Namespace(label := self.label(value, cls.__name__), value, settings))
            return Digest(label)
        if configs.is_node(value):
            return self._config_node(value)
        if any(base.__module__.startswith("flax.") for base in cls.__mro__):
            tag = self.label(value, cls.__name__)  # Flax ties weights by which objects are the same.
        else:
            tag = name
        if (parts := insides.parts(value, name)) is not None:
            return self._join(tag, (parts,))
        if isinstance(stand_in := _access.class_member(cls, "_perfkit_fingerprint"), types.FunctionType):
            return self._join(name, (stand_in(value),))
        if issubclass(cls, enum.Enum):
            own = {key: held for key, held in vars(value).items() if key not in ("__objclass__", "_inverted_")}
            return self._join("enum", (cls, own))
        if cls.__module__ in ("typing", "typing_extensions"):
            metadata = _access.own_dict(value).get("__metadata__")
            return self._join(name, (getattr(value, "__name__", ""), getattr(value, "__args__", ()), metadata))

        native: Callable[[Any], Any] | None = _data.NATIVE_CONTENTS.get(_native_kind(cls))
        kind = self.digest(cls)
        if native is None or kind.doubt or issubclass(cls, jax.extend.core.Primitive):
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
        return self.label(value, f"{type(value).__name__}()")

    def _config_node(self, node: Any) -> Digest:
        self.named.add("omegaconf")
        self._held.add(id(node))
        if (entries := configs.entries(node)) is not None:
            label = self.instance_label(node)
            self.discovered.append(Namespace(label, node, entries))
            return self._join(label, configs.node_kind(node))
        return self._join("node", configs.node_parts(node))


_FUNCTION_MACHINERY = ("__annotations__", "__annotate__", "__doc__", "__signature__", "__source__", "__orig_class__")
_MATCHES_AS_COLLECTION = 1 << 5 | 1 << 6  # Registering with `Sequence` or `Mapping` sets these.


def _is_native(cls: type) -> bool:
    if not cls.__flags__ & _access.HEAP_TYPE or cls.__flags__ & _access.IMMUTABLE_TYPE:
        return True
    return _access.native_base(cls) is cls


def _native_kind(cls: type) -> Any:
    """The one type written in C that `cls` is built on, or None if there are others."""
    base = _access.native_base(cls)
    known = (*base.__mro__, collections.OrderedDict, collections.defaultdict, typing.Generic)
    return base if all(other in known or not _is_native(other) for other in cls.__mro__) else None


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
    return function.__defaults__, function.__kwdefaults__, *map(_access.cell_contents, function.__closure__ or ())


def _find(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
