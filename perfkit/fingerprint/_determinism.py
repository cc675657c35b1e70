"""Whether a trace may differ from one process to the next although nothing has changed.

The order of a set depends on the hashes of its items, and a default `repr` shows an address. Such a trace gets
no guards, because tracing it again could not confirm them.

`_flow` says which names each piece of code iterates or turns into text. `DeterminismCheck` finds the names that
hold a set or an object with an address, and reports a name that is in both groups.
"""

import argparse
import builtins
import collections
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from perfkit.fingerprint import _dataclasses, _flow, _origins
from perfkit.fingerprint._access import attributes_of
from perfkit.fingerprint._origins import CodeOrigin

_MAX_DEPTH = 8
_MAX_ITEMS = 1000
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# Attributes of libraries' objects that are sets.
_LIBRARY_SETS = frozenset({"addressable_devices", "device_set", "model_fields_set", "vma"})
_LEAVES = (str, int, float, jax.core.Tracer, types.FunctionType)
# A user's function may have one of these names too, so a call by that name need not be a call of it.
_BUILTIN_NAMES = frozenset(name for owner in (builtins, str, list, dict) for name in dir(owner))
_SHOWN_BY_ADDRESS = (types.FunctionType, types.MethodType, types.GeneratorType)


def has_unstable_order(value: Any) -> bool:
    """Whether the value is a set whose order of iteration can differ between processes."""
    if not issubclass(type(value), set | frozenset):
        return False
    return len(value) > 1 and not all(map(_flow.has_fixed_hash, value))


def _is_set(value: Any) -> bool:
    """Whether it is a set of unstable order. An empty set counts, as the trace may fill it."""
    return (type(value) is set and not value) or has_unstable_order(value)


def _items(value: Any) -> Iterable[Any]:
    """The first items of a built-in container, without running a subclass's code."""
    cls = type(value)
    if issubclass(cls, dict):
        return itertools.islice(dict.values(value), _MAX_ITEMS)
    for base in _SEQUENCES:
        if issubclass(cls, base):
            return itertools.islice(base.__iter__(value), _MAX_ITEMS)
    return ()


def _holds_set(value: Any, depth: int = 3) -> bool:
    return _is_set(value) or (depth > 0 and any(_holds_set(item, depth - 1) for item in _items(value)))


def _has_default_repr(cls: type) -> bool:
    return cls.__repr__ is object.__repr__ and cls.__str__ is object.__str__


def _shows_address(value: Any, depth: int = 3) -> bool:
    cls = type(value)
    if cls in _SHOWN_BY_ADDRESS or _has_default_repr(cls):
        return True
    shows_attributes = dataclasses.is_dataclass(cls) or cls in (argparse.Namespace, types.SimpleNamespace)
    parts: Iterable[Any]
    if shows_attributes:
        parts = attributes_of(value).values()
    else:
        parts = _items(value)
    return depth > 0 and any(_shows_address(part, depth - 1) for part in parts)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """The names and values in a dictionary, a named tuple or an instance."""
    cls = type(value)
    if issubclass(cls, dict):
        return list(dict.items(value))
    if issubclass(cls, tuple):
        return zip(getattr(cls, "_fields", ()), tuple.__iter__(value), strict=False)
    if issubclass(cls, type | types.ModuleType):
        return ()
    return attributes_of(value).items()


def _namespaces(owner: Any) -> list[Mapping[str, Any]]:
    """The dictionaries of members of a user's class or module."""
    if issubclass(type(owner), type):
        return [vars(base) for base in owner.__mro__ if _origins.origin_of_module(base.__module__) is CodeOrigin.USER]
    if issubclass(type(owner), types.ModuleType) and _origins.origin_of_module(owner.__name__) is CodeOrigin.USER:
        return [vars(owner)]
    return []


@dataclasses.dataclass
class _Suspects:
    """The sources that hold a set, or those that show an address."""

    applies: Callable[[Any], bool]
    names: set[str]
    parameters: set[tuple[int, str]] = dataclasses.field(default_factory=set)  # Each with its code's identity.

    def among(self, sources: Iterable[str], code: int) -> list[str]:
        return sorted(source for source in sources if source in self.names or (code, source) in self.parameters)


class DeterminismCheck:
    """Collects the code that a trace runs and the values that it names, and then matches them by name.

    It keeps no argument of a call, since JAX would report the tracers in it as leaked.
    """

    def __init__(self) -> None:
        self._flows: dict[int, _flow.Flow] = {}  # By the identity of the code, which the flow keeps alive.
        self._named: list[tuple[Any, Any]] = []
        self._owners: dict[int, Any] = {}
        self._sets = _Suspects(_holds_set, {_flow.NEW_SET, *_LIBRARY_SETS})
        self._addresses = _Suspects(_shows_address, {_flow.NEW_FUNCTION})
        self._passes_new_sets = False

    def on_read(self, name: Any, value: Any) -> None:
        """Note that code reads `value` by this name."""
        self._named.append((name, value))

    def on_path_through(self, owner: Any) -> None:
        """Note an object that code reads a member of."""
        self._owners[id(owner)] = owner

    def on_call(self, frame: types.FrameType, *, has_met_sets: bool) -> None:
        """Note the code that is starting, and which of its arguments hold a set or show an address."""
        code = frame.f_code
        is_first_call = id(code) not in self._flows
        if is_first_call:
            flow = _flow.analyse(code)
            self._flows[id(code)] = flow
            self._passes_new_sets |= any(source == _flow.NEW_SET for source, _ in flow.passed | flow.stores)
            made_as_sets = _dataclasses.fields_made_as_sets(frame)
            self._sets.names.update(made_as_sets)
            self._passes_new_sets |= bool(made_as_sets)
        kinds = []
        if has_met_sets or self._passes_new_sets:
            kinds.append(self._sets)
        if self._flows[id(code)].printed:
            kinds.append(self._addresses)
        if not kinds:
            return
        arguments = dict(frame.f_locals)
        # A step runs on copies of its arguments, whose attributes the fingerprint has not met by name.
        members = []
        if is_first_call:
            members = _members_within(arguments.values())
        members += [(name, arguments[name]) for name in code.co_cellvars if name in arguments]
        for suspects in kinds:
            found = [name for name, value in arguments.items() if suspects.applies(value)]
            suspects.parameters.update((id(code), _flow.parameter(name)) for name in found)
            suspects.names.update(name for name, value in members if type(name) is str and suspects.applies(value))

    def why_unrepeatable(self, scopes: list[Mapping[Any, Any]], values: list[Any]) -> str | None:
        """Why the trace may differ between processes, or None. The arguments are what the fingerprint holds."""
        self._add_names(scopes, values)
        # The arguments of these were looked at when they were called.
        watched = {flow.code.co_name for flow in self._flows.values()} - _BUILTIN_NAMES
        for key, flow in self._flows.items():
            code = flow.code
            unfollowed = {source for source, function in flow.passed if function not in watched}
            found = self._sets.among(flow.ordered | unfollowed, key)
            if found:
                return (
                    f"{code.co_qualname} may depend on the order of a set ({found[0].strip('<>')}), which differs "
                    "between processes; pass it through sorted()"
                )
            found = self._addresses.among(flow.printed, key)
            if found:
                return (
                    f"{code.co_qualname} uses the text of an object ({found[0].strip('<>')}) that shows its address, "
                    "which differs between processes; use its name, or give its class a __repr__"
                )
        return None

    def _add_names(self, scopes: list[Mapping[Any, Any]], values: list[Any]) -> None:
        """Find the suspects among the names that the code iterates, prints, stores or passes."""
        wanted: set[str] = set()
        for flow in self._flows.values():
            wanted.update(flow.ordered, flow.printed, [source for source, _ in flow.stores | flow.passed])
        owners = list(self._owners.values())
        namespaces = list(scopes)
        for owner in owners:
            namespaces += _namespaces(owner)
        tables = [list(members.items()) for members in namespaces]
        pairs = itertools.chain(self._named, *tables, *map(_members, values + owners))
        named = list(_with_results(pairs, wanted))
        for suspects in self._sets, self._addresses:
            suspects.names.update(name for name, value in named if suspects.applies(value))
            self._follow_assignments(suspects)

    def _follow_assignments(self, suspects: _Suspects) -> None:
        """Add each name that a suspect is assigned to, until no more are found."""
        count = 0
        while count != len(suspects.names):
            count = len(suspects.names)
            for key, flow in self._flows.items():
                suspects.names.update([target for source, target in flow.stores if suspects.among([source], key)])


def _members_within(values: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The named members of `values`, and of what they hold, breadth first and up to a limit."""
    found: list[tuple[Any, Any]] = []
    seen = set()
    level = list(values)
    for _ in range(_MAX_DEPTH):
        parts = []
        for value in level:
            if id(value) not in seen and not issubclass(type(value), _LEAVES):
                seen.add(id(value))
                members = list(_members(value))
                found += members
                parts += [*(member for _, member in members), *_items(value)]
        level = parts[:_MAX_ITEMS]
    return found


def _with_results(pairs: Iterable[tuple[Any, Any]], wanted: set[str]) -> Iterator[tuple[str, Any]]:
    """The wanted pairs. Calling a class without a `__repr__` gives an object like any other of that kind."""
    for name, value in pairs:
        if type(name) is not str:
            continue
        if name in wanted:
            yield name, value
        if issubclass(type(value), type) and _has_default_repr(value):
            yield _flow.result_of(name), object()
