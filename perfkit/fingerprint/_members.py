"""Which members of the classes, modules and instances that a fingerprint holds are part of it.

Recording every member would make a step trace again after a change to a setting that it never reads. So a member
counts once running code names it, and all members count once code reads them without naming them.
"""

import dataclasses
import types
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from perfkit._compat import configs, insides
from perfkit.fingerprint import _origins
from perfkit.fingerprint._digests import Digester, Namespace
from perfkit.fingerprint._origins import CodeOrigin

_READ_BY_NAME_ONLY = frozenset({"__doc__", "__file__", "__module__", "__path__", "__dataclass_fields__"})


class _RecordItem(Protocol):
    """Adds one item to the fingerprint."""

    def __call__(self, label: str, value: Any, *, is_read: bool = True) -> None: ...


class Shortcut(NamedTuple):
    """A path such as `CONFIG.model.rate`, of which only the end was recorded."""

    variable: str
    owners: tuple[Any, ...]  # The objects along it.
    attributes: list[str]


class Members:
    """Records the members of namespaces as code comes to name them.

    An attribute that running code names counts on every object, as bytecode does not say which one is meant.
    """

    def __init__(self, digester: Digester, record: _RecordItem) -> None:
        self.scopes: list[Namespace] = []
        self.names: set[str] = set()
        self.shortcuts: list[Shortcut] = []
        self.rebound: set[str] = set()  # The global and closure variables that running code assigns.
        self.reads_whole_configs = False
        self._digester = digester
        self._record = record
        self._abstract_bases: list[type] = []
        self._is_reflective = False
        self._whole_classes: set[str] = set()  # By qualified name.

    def add_scope(self, scope: Namespace) -> None:
        """Record those members of a new namespace that count so far."""
        self.scopes.append(scope)
        if isinstance(scope.owner, type):
            self._add_class(scope)
        if _is_users(scope):
            special = {name for name in _unnamed_members(scope) if str(name).startswith("__")} - _READ_BY_NAME_ONLY
            self._read(scope, special | _origins.DUCK_ATTRIBUTES)
        self._read(scope, self.names)
        if self._is_reflective and _is_users(scope):
            self._read_all(scope)
        if _class_name(scope) in self._whole_classes:
            self._read_class(scope)
        if self.reads_whole_configs:
            self._read_config(scope)

    def add_names(self, names: set[str]) -> None:
        """Make these attributes count on every namespace, now and later."""
        names = names - self.names
        if names:
            self.names |= names
            for scope in self.scopes:
                self._read(scope, names)

    def add_abstract_class(self, cls: type) -> None:
        """Note an abstract class of Python's or a library's, which a class can match without inheriting it."""
        if insides.is_protocol(cls):
            self.add_names(set(insides.protocol_members(cls)))
        elif _origins.origin_of_module(cls.__module__) is CodeOrigin.PYTHON:
            self._abstract_bases.append(cls)
            for scope in self.scopes:
                self._check_base(scope, cls)

    def drop_shortcuts(self) -> bool:
        """Make a path's attributes count everywhere once the trace can redirect it. True if there was one."""
        kept = []
        names: set[str] = set()
        for shortcut in self.shortcuts:
            is_rebound = shortcut.variable in self.rebound or not self.rebound.isdisjoint(shortcut.attributes)
            if is_rebound or any(map(self._digester.holds, shortcut.owners)):
                names.update(shortcut.attributes)
            else:
                kept.append(shortcut)
        self.shortcuts = kept
        self.add_names(names)
        return bool(names)

    def reflect(self) -> None:
        """Record all members of the user's namespaces, and their order, for code that reads them unnamed."""
        if not self._is_reflective:
            self._is_reflective = True
            for scope in filter(_is_users, self.scopes):
                self._read_all(scope)

    def read_whole_class(self, name: str) -> None:
        """Record all members of the classes of this qualified name, now and later."""
        self._whole_classes.add(name)
        for scope in self.scopes:
            if _class_name(scope) == name:
                self._read_class(scope)

    def read_whole_configs(self) -> None:
        """Record all that OmegaConf's nodes, Pydantic's models and dataclasses hold, now and later."""
        self.reads_whole_configs = True
        for scope in self.scopes:
            self._read_config(scope)

    def _add_class(self, scope: Namespace) -> None:
        cls = scope.owner
        # A library may call any method of a class, and read any attribute of one that extends its own.
        extends_library = any(_origins.origin_of_module(base.__module__) is CodeOrigin.LIBRARY for base in cls.__mro__)
        for name in sorted(set(_unnamed_members(scope)) - {"__doc__", "__module__"}):
            member = scope.members[name]
            if extends_library or callable(member) or hasattr(type(member), "__get__"):
                self._record(f"{scope.label}.{name}", member, is_read=False)
        registered = insides.registered_subclasses(cls)
        if registered:
            self._record(f"the classes registered with {scope.label}", registered)
        if not extends_library:
            functions = insides.pytree_functions(cls)
            if functions:
                self._record(f"the pytree registration of {scope.label}", functions)
        if insides.is_protocol(cls):
            members = insides.protocol_members(cls)
            self._record(f"the members of the protocol {scope.label}", members)
            self.add_names(set(members))
        for base in self._abstract_bases:
            self._check_base(scope, base)

    def _check_base(self, scope: Namespace, base: type) -> None:
        if isinstance(scope.owner, type) and issubclass(scope.owner, base):
            self._record(f"that {scope.label} is a {base.__name__}", True)

    def _read(self, scope: Namespace, names: Collection[Any]) -> None:
        _load_lazy_exports(scope.owner, names)
        for name in sorted((scope.members.keys() & names) - _origins.CLASS_MACHINERY, key=str):
            self._record(f"{scope.label}.{name}", scope.members[name])

    def _read_all(self, scope: Namespace) -> None:
        names = _unnamed_members(scope)
        self._record(f"the order of the attributes of {scope.label}", names)
        self._read(scope, names)

    def _read_class(self, scope: Namespace) -> None:
        # A dataclass's docstring shows its defaults, with their addresses.
        self._read(scope, set(_unnamed_members(scope)) - {"__doc__"})

    def _read_config(self, scope: Namespace) -> None:
        if isinstance(scope.owner, type):
            if configs.is_model_class(scope.owner):
                self._read(scope, configs.MODEL_SCHEMA)
            return
        # A model's methods also look into the dataclasses that it holds.
        cls = type(scope.owner)
        if configs.is_node(scope.owner) or configs.is_model_class(cls) or dataclasses.is_dataclass(cls):
            self._read_all(scope)


def _load_lazy_exports(owner: Any, names: Collection[Any]) -> None:
    """Load these exports of a package of perfkit, so that it does not matter which ones the process used earlier."""
    if type(owner) is types.ModuleType and _origins.package_of(owner.__name__) == "perfkit":
        for name in dir(owner):
            if name in names:
                getattr(owner, name)


def _unnamed_members(scope: Namespace) -> list[Any]:
    """The members that code can come upon without naming them, in their order."""
    names = [name for name in scope.members if name not in _origins.CLASS_MACHINERY]
    if isinstance(scope.owner, type):
        return [name for name in names if not configs.is_model_machinery(name)]
    return names


def _class_name(scope: Namespace) -> str | None:
    return scope.owner.__qualname__ if isinstance(scope.owner, type) else None


def _is_users(scope: Namespace) -> bool:
    if isinstance(scope.owner, types.ModuleType):
        return _origins.origin_of_module(scope.owner.__name__) is CodeOrigin.USER
    return insides.settings_of(scope.owner) is None or insides.is_flags(scope.owner)
