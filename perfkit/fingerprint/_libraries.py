"""Which libraries a trace depends on: their files, and the places in them that it used.

`files_digest` identifies an installed library. A patch changes a library without changing its files, so `_patches`
describes it in memory too. Describing every module would slow each resume, so `LibraryUse` works out a list of
places during the trace, and a later process describes only those. A place is a module's variable, or `Class.member`.
"""

import collections
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

import jax.extend

from perfkit._compat import insides
from perfkit.fingerprint import _access, _origins, _patches
from perfkit.fingerprint._origins import CodeOrigin

# These keep running state in their modules and compute no part of a program.
_UNDESCRIBED = frozenset("absl beartype jax_plugins jaxlib perfkit typing_extensions typing_inspection".split())
_LOWERING_DEPTH = 3
_TRACER_MODULES = ("jax", "jax.core", "jax.lax", "jax.nn", "jax.numpy", insides.ARRAY_METHODS_MODULE)
_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType, _access.TUPLE_FIELD)
_GLOBAL_STATEMENT = re.compile(r"global ([\w, ]+)")
_TOP_LEVEL_LOOP = re.compile(r"\nfor ([\w, ]+?) in ")  # A loop over a set leaves any item in its variable.
_WRITE = re.compile(r"\[.*\] *[-+|]?=[^=]|\.(add|append|clear|discard|extend|insert|pop|remove|setdefault|update)\(")


class LibraryUse:
    """Collects the places in libraries that a trace used, and lists them as keys for `Guards.ran`."""

    def __init__(self) -> None:
        self._variables: dict[str, set[str]] = collections.defaultdict(set)  # By module.
        self._classes: dict[int, type] = {}
        self._names: set[str] = set()  # Any of these may be a class's member that is read.
        self._pending: list[tuple[types.CodeType, dict[str, Any], int]] = []
        self._seen_code: dict[int, types.CodeType] = {}
        self._searched_modules: set[str] = set()
        self._whole_modules: set[str] = set()  # All of their places are listed.
        self._listed: dict[str, set[str]] = collections.defaultdict(set)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Note code of a library's that ran."""
        self._pending.append((code, namespace, 0))

    def add_value(self, value: Any) -> None:
        """Note an object of a library's that the user's code or values hold."""
        if issubclass(type(value), types.ModuleType):  # Code that holds a module can read any of it.
            self._searched_modules.add(value.__name__)
        elif issubclass(type(value), type):
            self._add_class(value)
        elif callable(value):
            module = getattr(value, "__module__", None)
            name = getattr(value, "__name__", "")
            if _is_described(module) and name in vars(sys.modules[module]):
                self._add_variable(module, name)

    def new_keys(self, user_names: set[str]) -> list[str]:
        """Keys for the places that no earlier call has listed. `user_names` are the attributes that user code names."""
        self._resolve()
        names = self._names | user_names
        for module in filter(_is_described, self._searched_modules):
            for variable, value in list(vars(sys.modules[module]).items()):
                if variable in names or _name_of(value) in names:
                    self._add_variable(module, variable)
        places = {module: set(variables) - _running_state(module) for module, variables in self._variables.items()}
        for cls in self._classes.values():
            members = [name for name, member in list(vars(cls).items()) if _is_used(name, member, names)]
            places.setdefault(cls.__module__, set()).update(_patches.places_of(cls, members))
        return self._keys(places)

    def keys_of_patches(self) -> list[str]:
        """Keys for all places in the modules used so far that hold something of the user's. This is slow."""
        describer = _patches.PlaceDescriber()
        places = {}
        for module in self._modules_used():
            everything = _patches.all_places(module, left_out=_running_state(module))
            places[module] = {place for place in everything if describer.is_patched(module, place)}
        return self._keys(places)

    def keys_in_reach(self) -> list[str]:
        """Keys for all places in JAX, in the modules used so far, and in any that those lead to. This is slow."""
        places = {}
        waiting = [*_TRACER_MODULES, *self._modules_used()]
        while waiting:
            module = waiting.pop()
            # An impure module holds what differs in each process, and no trace that names it is skipped.
            if module in self._whole_modules or not _origins.is_pure(module):
                continue
            self._whole_modules.add(module)
            members = dict(vars(sys.modules[module]))
            left_out = set(_running_state(module))
            left_out.update(name for name in members if _is_loaded_on_demand(module, name))
            places[module] = set(_patches.all_places(module, left_out))
            homes = [_home_of(value) for name, value in members.items() if name not in left_out]
            waiting += filter(_is_described, homes)
        return self._keys(places)

    def _modules_used(self) -> list[str]:
        self._resolve()
        modules = {*self._variables, *self._searched_modules, *(cls.__module__ for cls in self._classes.values())}
        return list(filter(_is_described, modules))

    def _keys(self, places: dict[str, set[str]]) -> list[str]:
        keys = []
        for module in sorted(places):
            new = places[module] - self._listed[module]
            if new:
                self._listed[module] |= new
                keys.append(_patches.key_for(module, new))
        return keys

    def _resolve(self) -> None:
        """Turn the pending code into the places that it names."""
        while self._pending:
            code, namespace, depth = self._pending.pop(0)
            module = namespace.get("__name__")
            if id(code) in self._seen_code or not _is_described(module):
                continue
            self._seen_code[id(code)] = code
            self._names.update(code.co_names, [code.co_name])
            self._add_variables_named_by(code, module, depth)

    def _add_variables_named_by(self, code: types.CodeType, module: str, depth: int) -> None:
        """Look each name up in the code's own module, and in the modules that it names."""
        modules = [module]
        for reached in modules:  # It grows, as with `jax.lax.add`.
            names = set(code.co_names)
            if reached == module:
                names.add(code.co_qualname.partition(".")[0])  # The function or class that the code is part of.
            members = vars(sys.modules[reached])
            for name in members.keys() & names:
                value = members[name]
                self._add_variable(reached, name)
                if type(value) is types.ModuleType:
                    if value.__name__ not in modules and _is_described(value.__name__):
                        modules.append(value.__name__)
                elif depth > 1:
                    self._add_unwatched(value, depth - 1)

    def _add_variable(self, module: str, name: str) -> None:
        if name in self._variables[module] or name.startswith("__"):
            return
        if _is_loaded_on_demand(module, name):
            return
        value = vars(sys.modules[module])[name]
        self._variables[module].add(name)
        if issubclass(type(value), type):
            self._add_class(value)
        elif issubclass(type(value), jax.extend.core.Primitive):
            for rule in insides.lowerings(value, insides.lowering_tables()).values():
                self._add_unwatched(rule, _LOWERING_DEPTH)

    def _add_class(self, cls: type) -> None:
        for base in (*cls.__mro__, *type(cls).__mro__):
            if _is_described(base.__module__) and _patches.is_patchable(base):
                self._classes[id(base)] = base

    def _add_unwatched(self, value: Any, depth: int) -> None:
        """Add part of a lowering rule. Nothing watches a lowering, so what it names stands for what it runs."""
        if isinstance(value, functools.partial):
            parts = [value.func, *value.args]
        elif type(value) is types.FunctionType:
            self._pending.append((value.__code__, value.__globals__, depth))
            parts = list(map(_access.cell_contents, value.__closure__ or ()))
        else:
            return
        if depth > 1:
            for part in parts:
                self._add_unwatched(part, depth - 1)


def _is_loaded_on_demand(module: str, name: str) -> bool:
    """Whether a variable holds a module that is there only once someone has imported it, or asked for it."""
    members = vars(sys.modules[module])
    value = members[name]
    return type(value) is types.ModuleType and (value.__name__ == f"{module}.{name}" or "__getattr__" in members)


def _home_of(value: Any) -> Any:
    """The name of the module that holds the code of `value`. JAX gives `__module__` the public name instead."""
    value = _access.original_of(value)
    if type(value) is types.ModuleType:
        return value.__name__
    if issubclass(type(value), type):
        return value.__module__
    function = _access.own_dict(value).get("__wrapped__", value)
    if type(function) is types.FunctionType:
        return function.__globals__.get("__name__")
    return type(value).__module__


def _name_of(value: Any) -> Any:
    if type(value) is types.FunctionType:
        return value.__name__
    return _access.own_dict(value).get("__name__")


def _is_used(name: str, member: Any, names: set[str]) -> bool:
    """Whether a member of a class may have played a part in the trace.

    Python calls special methods, and a library may fetch a method by a name that it computes.
    """
    if type(member) in _SLOTS:
        return False
    if name in names:
        return True
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    if type(member) is types.FunctionType:
        return member.__code__.co_name in names  # One that did not run plays no part, even if it is special.
    return name.startswith("__") and type(member) not in (dict, list, set)


def _is_described(module: Any) -> TypeGuard[str]:
    return isinstance(module, str) and module in sys.modules and _is_described_library(module)


@functools.cache
def _is_described_library(module: str) -> bool:
    if _origins.package_of(module) in _UNDESCRIBED:
        return False
    return _origins.origin_of_module(module) is CodeOrigin.LIBRARY


@functools.cache
def _running_state(module: str) -> frozenset[str]:
    """The variables that the module's own functions change, such as caches, counters and registries."""
    members = vars(sys.modules[module])
    file = members.get("__file__") or ""
    if not file.endswith(".py") or not os.path.isfile(file):
        return frozenset()
    source = Path(file).read_text(errors="replace")
    statements = _GLOBAL_STATEMENT.findall(source) + _TOP_LEVEL_LOOP.findall(source)
    names: set[str] = set()
    for listed in statements:
        names.update(name.strip() for name in listed.split(","))
    for name, value in list(members.items()):
        if type(value) in (dict, list, set) and not name.startswith("__") and _is_written(name, source):
            names.add(name)
    return frozenset(names)


def _is_written(name: str, source: str) -> bool:
    return any(_WRITE.match(following) for following in source.split(name)[1:])


@functools.cache
def files_digest(package: str) -> str:
    """A digest of an imported package's files.

    It comes from the hashes that the installer recorded, as people rebuild under one version number.
    """
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None:
        return "no files"
    root = Path(file)
    if root.stem == "__init__":
        root = root.parent
    digest = hashlib.blake2b(digest_size=16)
    recorded = []
    for distribution in importlib.metadata.distributions(name=package, path=[str(root.parent)]):
        record = distribution.read_text("RECORD") or ""
        for line in record.splitlines():
            if line.startswith(root.name) and "sha256=" in line and ".dist-info/" not in line and ".pyc," not in line:
                recorded.append(line)
    if recorded:
        digest.update("\n".join(sorted(recorded)).encode())
    else:  # An editable install, or a checkout on the path.
        for source in sorted(_sources(root)):
            with open(source, "rb", buffering=0) as stream:
                digest.update(source.removeprefix(str(root.parent)).encode() + stream.read())
    return digest.hexdigest()


def _sources(root: Path) -> Iterator[str]:
    if not root.is_dir():
        yield str(root)
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
