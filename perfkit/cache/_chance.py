"""Whether a trace may differ from one process to the next although nothing has changed.

The order of a set depends on the hashes of its items, and a default `repr` shows an address. Such a trace gets
no guards, because tracing it again could not confirm them.
"""

import argparse
import collections
import dataclasses
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from perfkit.cache import _access, _flow, _policy
from perfkit.cache._policy import Origin

_MAX_DEPTH = 8
_MAX_ITEMS = 1000
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# Attributes of libraries' objects that are sets.
_LIBRARY_SETS = frozenset({"addressable_devices", "device_set", "model_fields_set", "vma"})
_SHOWN_BY_ADDRESS = (types.FunctionType, types.MethodType, types.GeneratorType)


def is_ordered_by_chance(value: Any) -> bool:
    if not issubclass(type(value), set | frozenset):
        return False
    return len(value) > 1 and not all(map(_flow.has_fixed_hash, value))


def _is_set(value: Any) -> bool:
    """An empty set counts, as the trace may fill it."""
    return (type(value) is set and not value) or is_ordered_by_chance(value)


def _items(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, dict):
        return itertools.islice(dict.values(value), _MAX_ITEMS)
    for base in _SEQUENCES:
        if issubclass(cls, base):
            return itertools.islice(base.__iter__(value), _MAX_ITEMS)  # type: ignore[arg-type]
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
    parts = _access.attributes(value).values() if shows_attributes else _items(value)
    return depth > 0 and any(_shows_address(part, depth - 1) for part in parts)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        return list(dict.items(value))
    if issubclass(cls, tuple):
        return zip(getattr(cls, "_fields", ()), tuple.__iter__(value), strict=False)
    if issubclass(cls, type | types.ModuleType):
        return ()
    return _access.attributes(value).items()


def _namespaces(owner: Any) -> list[Mapping[str, Any]]:
    """Those of a user's class or module."""
    if issubclass(type(owner), type):
        return [vars(base) for base in owner.__mro__ if _policy.origin_of_module(base.__module__) is Origin.USER]
    is_users = issubclass(type(owner), types.ModuleType) and _policy.origin_of_module(owner.__name__) is Origin.USER
    return [vars(owner)] if is_users else []


class Chance:
    """Collects the code that a trace runs and the values that it names, and then matches them by name."""

    def __init__(self) -> None:
        self._flows: dict[int, tuple[types.CodeType, _flow.Flow]] = {}
        self._named: list[tuple[Any, Any]] = []
        self._arguments: dict[int, list[tuple[str, Any]]] = collections.defaultdict(list)
        self._owners: dict[int, Any] = {}
        self._searched: dict[int, Any] = {}

    def on_read(self, name: Any, value: Any) -> None:
        self._named.append((name, value))

    def on_path_through(self, owner: Any) -> None:
        self._owners[id(owner)] = owner

    def on_call(self, frame: types.FrameType, *, has_met_sets: bool) -> None:
        code = frame.f_code
        if id(code) not in self._flows:
            self._flows[id(code)] = code, _flow.analyse(code)
        if not has_met_sets and not self._flows[id(code)][1].printed:
            return
        for name, value in inspect.getargvalues(frame).locals.items():
            self._arguments[id(code)].append((_flow.parameter(name), value))
            if name in code.co_cellvars:
                self._named.append((name, value))
            self._search(value, _MAX_DEPTH)

    def _search(self, value: Any, depth: int) -> None:
        """A step runs on copies of its arguments, whose attributes the fingerprint has not met by name."""
        if depth and id(value) not in self._searched and not isinstance(value, str | int | float):
            self._searched[id(value)] = value
            members = list(_members(value))
            self._named += members
            for part in [*(member for _, member in members), *_items(value)]:
                self._search(part, depth - 1)

    def why_unrepeatable(self, scopes: list[Mapping[Any, Any]], values: list[Any]) -> str | None:
        """`scopes` and `values` are what the fingerprint holds."""
        flows = [flow for _, flow in self._flows.values()]
        wanted = {source for flow in flows for source in flow.ordered | flow.printed}
        wanted |= {source for flow in flows for source, _ in flow.stores}
        owners = list(self._owners.values())
        namespaces = [members for owner in owners for members in _namespaces(owner)]
        tables = [list(members.items()) for members in (*scopes, *namespaces)]
        pairs = itertools.chain(self._named, *tables, *map(_members, values + owners))
        named = list(_with_results(pairs, wanted))

        sets = {_flow.NEW_SET, *_LIBRARY_SETS, *(name for name, value in named if _holds_set(value))}
        if found := self._first_use(sets, _holds_set, lambda flow: flow.ordered):
            return (
                f"{found[0]} may depend on the order of a set ({found[1]}), which differs between processes; "
                "pass it through sorted()"
            )
        printed = {source for flow in flows for source in flow.printed}
        addresses = {name for name, value in named if name in printed and _shows_address(value)}
        if found := self._first_use({_flow.NEW_FUNCTION, *addresses}, _shows_address, lambda flow: flow.printed):
            return (
                f"{found[0]} uses the text of an object ({found[1]}) that shows its address, which differs between "
                "processes; use its name, or give its class a __repr__"
            )
        return None

    def _first_use(
        self, names: set[str], applies: Callable[[Any], bool], uses: Callable[[_flow.Flow], frozenset[str]]
    ) -> tuple[str, str] | None:
        """The first code that uses one of `names`, or an argument to which `applies` does, and that source."""
        parameters = {}
        for key, (_, flow) in self._flows.items():
            relevant = uses(flow) | {source for source, _ in flow.stores}
            parameters[key] = {name for name, value in self._arguments[key] if name in relevant and applies(value)}
        count = 0
        while count != len(names):  # Assignments pass it on to other names.
            count = len(names)
            for key, (_, flow) in self._flows.items():
                names |= {target for source, target in flow.stores if source in names or source in parameters[key]}
        for key, (code, flow) in self._flows.items():
            if found := uses(flow) & (names | parameters[key]):
                return code.co_qualname, min(found).strip("<>")
        return None


def _with_results(pairs: Iterable[tuple[Any, Any]], wanted: set[str]) -> Iterator[tuple[str, Any]]:
    """The wanted pairs. Calling a class without a `__repr__` gives an object like any other of that kind."""
    for name, value in pairs:
        if type(name) is not str:
            continue
        if name in wanted:
            yield name, value
        if issubclass(type(value), type) and _has_default_repr(value):
            yield _flow.result_of(name), object()
