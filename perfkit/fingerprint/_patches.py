"""The state of places in a library, which differs from what its files say once something is patched.

A patch cannot be told from the original by looking at it: it may be a number, or another of the library's own
functions. So each place that a trace used is described as it stands, and a later process compares.
"""

import dataclasses
import enum
import functools
import importlib
import os
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax.extend
import numpy as np

from perfkit._compat import arrays, insides
from perfkit._text import hash_text
from perfkit.fingerprint import _access, _data, _origins
from perfkit.fingerprint._access import MISSING, added_by_stand_ins, original_of
from perfkit.fingerprint._origins import CodeOrigin

KEY_PREFIX = "library module "
_MAX_DEPTH = 5
_MAX_TEXT = 400

# What libraries import for themselves.
_DEPENDENCIES = frozenset(
    "antlr4 etils filelock flatbuffers msgpack orbax rich tensorflow tensorstore toolz yaml".split()
)
_TABLES = (dict, list, set)
_UNDESCRIBED_MEMBERS = _origins.CLASS_MACHINERY | {"__doc__", "__match_args__", "__module__", "__slots__"}
_LITERALS = frozenset({type(None), bool, int, float, complex, bytes})
_WRAPPED_PARTS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}
_KINDS: list[tuple[Any, str]] = [
    (functools.partial | functools.partialmethod, "partial"),
    (tuple, "tuple"),
    (frozenset, "frozenset"),
    (types.ModuleType | types.BuiltinFunctionType | np.ufunc, "named"),
    (enum.Enum | np.dtype | np.generic, "printable"),
    (np.ndarray | arrays.ConcreteArray, "array"),
    (jax.extend.core.Primitive, "primitive"),
]


class ModuleState(NamedTuple):
    """The present state of some places in one module."""

    module: str
    digest: str
    foreign: list[tuple[str, Any]]  # What is not the library's own, each with the place where it was found.
    foreign_lowerings: list[str]  # The primitives that something foreign lowers.


def key_for(module: str, places: Iterable[str]) -> str:
    """The entry of `Guards.ran` that stands for these places in a module."""
    return KEY_PREFIX + " ".join([module, *sorted(places)])


def is_patchable(cls: type) -> bool:
    """Whether the class's members can be assigned, and a later process can find it by name."""
    if cls.__flags__ & _access.IMMUTABLE_TYPE:
        return False
    return vars(sys.modules[cls.__module__]).get(cls.__qualname__) is cls


def places_of(cls: type, members: Iterable[str]) -> list[str]:
    """The places of these members, and `Class.`, which stands for the bases and the list of members."""
    described = [name for name in members if name not in _UNDESCRIBED_MEMBERS and name.isidentifier()]
    return [f"{cls.__qualname__}.{name}" for name in ("", *described)]


def all_places(module: str, left_out: Collection[str]) -> list[str]:
    """The places of a module's variables, but for `left_out`, and of the members of its own classes."""
    places = []
    for name, value in list(vars(sys.modules[module]).items()):
        if name.isidentifier() and not name.startswith("__") and name not in left_out:
            places.append(name)
            if issubclass(type(value), type) and value.__module__ == module and is_patchable(value):
                places += places_of(value, list(vars(value)))
    return places


class PlaceDescriber:
    """Describes places in libraries as text, and collects the foreign objects in them, which are the user's.

    It is faster and shallower than a `Digester`, as it meets thousands of functions on the way to the first step.
    """

    def __init__(self) -> None:
        self._known: list[dict[int, str]] = [{} for _ in range(_MAX_DEPTH + 1)]  # By depth and identity.
        self._kept_alive: list[Any] = []
        self._rule_tables = insides.rule_tables()
        self._lowering_tables = insides.lowering_tables()
        self._foreign: list[Any] = []
        self._foreign_lowerings: list[str] = []

    def describe(self, key: str) -> ModuleState:
        """The state of the places that a key from `key_for` lists."""
        module, *places = key.removeprefix(KEY_PREFIX).split()
        loaded = sys.modules.get(module)
        if loaded is None:  # The trace that listed it may have imported it.
            loaded = importlib.import_module(module)
        members = vars(loaded)
        self._foreign_lowerings = []
        texts = []
        foreign = []
        for place in places:
            texts.append(self._place(members, place))
            if self._foreign:
                foreign += [(f"{module}.{place}", value) for value in self._foreign]
                self._foreign.clear()
        return ModuleState(module, hash_text("\n".join(texts)), foreign, self._foreign_lowerings)

    def is_patched(self, module: str, place: str) -> bool:
        """Whether the place holds something of the user's."""
        self._foreign.clear()
        self._place(vars(sys.modules[module]), place)
        return bool(self._foreign)

    def _place(self, members: dict[str, Any], place: str) -> str:
        variable, dot, name = place.partition(".")
        value = original_of(members.get(variable, MISSING))
        if value is MISSING:  # A module may make a variable when it is first asked for.
            value = getattr(sys.modules[members["__name__"]], variable, MISSING)
        if not dot or not issubclass(type(value), type):
            if type(value) in _TABLES:
                return self._table(value)
            return self._text(value, 0)
        if not name:
            return _outline(value)
        member = original_of(value.__dict__.get(name, MISSING))
        if type(member) in _TABLES and not name.startswith("_"):
            return self._table(member)
        return self._text(member, 0)

    def _table(self, table: Any) -> str:
        """The text of a dictionary, list or set. It is sorted, because some tables are made from sets.

        Types and primitives are left out, as every import may register more.
        """
        keys = [key for key in list(table) if not issubclass(type(key), type | jax.extend.core.Primitive)]
        if type(table) is dict:
            return str(sorted([self._texts((key, table[key]), 1) for key in keys]))
        return str(sorted([self._text(key, 1) for key in keys]))

    def _texts(self, values: Iterable[Any], depth: int) -> str:
        return ",".join([self._text(value, depth) for value in values])

    def _text(self, value: Any, depth: int) -> str:
        cls = type(value)
        if cls in _LITERALS:
            return repr(value)
        if cls is str:
            if value.startswith(os.sep):  # It depends on where the library is installed.
                return "a path"
            return repr(value)
        if depth > _MAX_DEPTH:
            return cls.__name__
        known = self._known[depth].get(id(value))
        if known is not None:
            return known
        foreign_before = len(self._foreign)
        if cls is types.FunctionType:
            text = self._function(value, depth + 1)
        else:
            text = self._other(value, cls, depth + 1)
        if len(text) > _MAX_TEXT:
            text = hash_text(text)
        if len(self._foreign) == foreign_before:  # Each place must report what is foreign in it.
            self._known[depth][id(value)] = text
            self._kept_alive.append(value)
        return text

    def _function(self, function: types.FunctionType, depth: int) -> str:
        code = function.__code__
        namespace = function.__globals__
        module = namespace.get("__name__")
        if code.co_filename == namespace.get("__file__") and _is_own_file(module, code.co_filename):
            text = f"{module}.{code.co_name}:{code.co_firstlineno}"
        elif _origins.origin_of_code(namespace, code) is CodeOrigin.USER and not _is_dependency(module):
            self._foreign.append(function)
            return "foreign"
        else:  # Generated, as a dataclass's methods are.
            text = f"{code.co_name}{code.co_names}"
        if module == "functools" and hasattr(function, "registry"):  # `singledispatch` keeps a cache in its closure.
            return str(sorted([self._texts(entry, depth) for entry in function.registry.items()]))
        if function.__defaults__:
            text += f"({self._texts(function.__defaults__, depth)})"
        if function.__kwdefaults__:
            text += f"({self._keywords(function.__kwdefaults__, depth)})"
        if function.__closure__:
            text += f"[{self._texts(map(_access.cell_contents, function.__closure__), depth)}]"
        return text

    def _keywords(self, keywords: dict[str, Any], depth: int) -> str:
        return ",".join([f"{name}={self._text(value, depth)}" for name, value in keywords.items()])

    def _other(self, value: Any, cls: type, depth: int) -> str:
        match _kind(cls):
            case "class":
                if _is_foreign(value.__module__):
                    self._foreign.append(value)
                return f"{value.__module__}.{value.__qualname__}"
            case "wrapper":
                parts = [getattr(value, part) for part in _WRAPPED_PARTS[cls]]
                return f"{cls.__name__}({self._texts(parts, depth)})"
            case "foreign":
                self._foreign.append(value)
                return "foreign"
            case "partial":
                arguments = self._texts((value.func, *value.args), depth)
                return f"{cls.__name__}({arguments},{self._keywords(value.keywords, depth)})"
            case "tuple":
                return f"({self._texts(value, depth)})"
            case "frozenset":
                return str(sorted(self._text(item, depth) for item in value))
            case "named":
                return value.__name__
            case "printable":
                return str(value)
            case "array":
                reason = _data.why_unreadable(value)
                if reason is not None:
                    return reason
                return _data.hash_array(value)
            case "primitive" if depth == 1:
                return self._primitive(value, depth)
            case "primitive":  # Its own rules hold it again.
                return value.name
            case "settings":
                return f"{cls.__name__}({self._keywords(_settings(value), depth)})"
        return cls.__name__

    def _primitive(self, primitive: Any, depth: int) -> str:
        rules = self._texts([table.get(primitive) for table in self._rule_tables], depth)
        before = len(self._foreign)
        lowerings = self._keywords(insides.lowerings(primitive, self._lowering_tables), depth)
        if len(self._foreign) > before:
            self._foreign_lowerings.append(primitive.name)
        return f"{self._keywords(vars(primitive), depth)} {rules} {lowerings}"


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> str:
    """How to describe an instance. Of any other object only the type counts, as it may hold running state."""
    if issubclass(cls, type):
        return "class"
    if cls in _WRAPPED_PARTS:
        return "wrapper"
    if cls.__module__ == "unittest.mock":
        return "foreign"
    if _is_foreign(cls.__module__) and not cls.__module__.startswith("_cython"):  # Cython's type of function.
        return "foreign"
    for base, kind in _KINDS:
        if issubclass(cls, base):
            return kind
    is_callable = _access.class_member(cls, "__call__") is not MISSING
    if is_callable or cls is types.SimpleNamespace or _is_frozen(cls):
        return "settings"
    return "other"


def _outline(cls: type) -> str:
    """The names of a class's bases and members. A new member can override an inherited one."""
    members = sorted(cls.__dict__.keys() - _UNDESCRIBED_MEMBERS - added_by_stand_ins(cls))
    return " ".join([*(base.__qualname__ for base in cls.__bases__), *members])


def _settings(value: Any) -> dict[str, Any]:
    """An object's public attributes. Private ones tend to be caches, and cached properties are."""
    settings = {}
    for name, held in _access.own_dict(value).items():
        is_public = name[0] != "_" or name in ("__name__", "__wrapped__")
        if is_public and type(_access.class_member(type(value), name)) is not functools.cached_property:
            settings[name] = held
    return settings


def _is_frozen(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _is_own_file(module: Any, file: str) -> bool:
    return _origins.origin_of_file(module, file) is not CodeOrigin.USER


def _is_dependency(module: Any) -> bool:
    return isinstance(module, str) and _origins.package_of(module) in _DEPENDENCIES


@functools.lru_cache(maxsize=4096)
def _is_foreign(module: Any) -> bool:
    if not isinstance(module, str) or module not in sys.modules:  # Extensions make up names for their types.
        return False
    return _origins.origin_of_module(module) is CodeOrigin.USER and not _is_dependency(module)
