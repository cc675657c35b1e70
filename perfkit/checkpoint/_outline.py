"""A state's parts by address, and its classes and static values as JSON.

`StateOutline` gives each part an address that is the same in every process, so two states can be compared.
`References` encodes a static value as plain data, as the address of something that `init` gave, or as a name.

A checkpoint may come from a stranger, so a name is looked up only in modules that are imported already, and counts
only if it is a kind of container, a constant, or something of the frameworks' own.
"""

import enum
import functools
import types
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import treedefs
from perfkit._compat.treedefs import UndescribableError
from perfkit.state import KINDS, LIVE, Alias, Cell, Graph, KeyPath, Level, Object, Slot, Static, is_namespace, parts_of

ROOT = "state"
_VARIABLE_KEY = "[...]"
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, PurePath, enum.Enum)
_FRAMEWORKS = ("jax", "flax", "equinox", "optax")

Names = tuple[str, ...]  # A path, as the nested dictionaries of a checkpoint have it.


class OutlineNode(NamedTuple):
    """One part of a state, and where it is."""

    part: Any  # An `Object`, `Cell`, `Level`, `Slot`, `Static` or `Alias` of `perfkit.state`.
    path: KeyPath
    parent: Any  # The part that holds it, or None.
    parent_address: str
    keys: list[str]  # Each child's address is this node's and one of these.


class StateOutline:
    """A table of a state's parts by address.

    An address reads as Python does: `state[0].layers[1].kernel[...]`.

    Attributes:
        nodes: Every part. Parents come before their children.
        slots: The parts that are leaves, with their addresses.
        statics: The parts that are static values, with their addresses.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[str, OutlineNode] = {}
        self.slots: list[tuple[str, OutlineNode]] = []
        self.statics: list[tuple[str, OutlineNode]] = []
        self._first_addresses: dict[KeyPath, str] = {}
        parts = parts_of(graph)
        path, root = next(parts)
        self._add(ROOT, path, root, "", parts)

    def ancestors(self, address: str) -> Iterator[str]:
        """Yield the addresses above `address`, the nearest first."""
        while address != ROOT:
            address = self.nodes[address].parent_address
            yield address

    def target_of(self, alias: Alias) -> str:
        """The address where the object or variable that `alias` refers to first appears."""
        if not self._first_addresses:
            for address, node in self.nodes.items():
                if type(node.part) in (Object, Cell):
                    self._first_addresses.setdefault(node.path, address)
        return self._first_addresses[alias.path]

    def _add(self, address: str, path: KeyPath, part: Any, parent_address: str, rest: Iterator[Any]) -> None:
        """Add a part and all below it. `rest` yields the paths and parts that follow, depth first."""
        parent = self.nodes[parent_address].part if parent_address else None
        node = OutlineNode(part, path, parent, parent_address, [])
        self.nodes[address] = node
        kind = type(part)
        if kind is Static:
            self.statics.append((address, node))
        elif kind is Slot:
            self.slots.append((address, node))
        elif kind is Cell:
            self._add_child(address, node, _VARIABLE_KEY, next(rest), rest)
        elif kind is Object:
            for name, _ in part.attributes:
                self._add_child(address, node, f".{name}", next(rest), rest)
        elif kind is Level:
            for index in range(part.size):
                child = next(rest)
                child_path, _ = child
                if part.cls is dict:
                    key = f"[{part.data[index]!r}]"
                else:
                    key = str(child_path[-1])
                self._add_child(address, node, key, child, rest)

    def _add_child(
        self, address: str, node: OutlineNode, key: str, child: tuple[Any, Any], rest: Iterator[Any]
    ) -> None:
        while address + key in self.nodes:  # A container without leaves goes by its position, which may be a key too.
            key += "'"
        node.keys.append(key)
        path, part = child
        self._add(address + key, path, part, address, rest)


class References:
    """Static values to JSON and back, by reference to the outline of what `init` gave."""

    def __init__(self, outline: StateOutline | None) -> None:
        self._outline = outline

    def encode(self, value: Any) -> Any:
        """Turn a value into JSON. Raises `UndescribableError` if it could not be decoded again."""
        return self._encoder.value(value)

    def decode(self, data: Any) -> Any:
        """Undo `encode`. Raises `UndescribableError` if it refers to something missing or not allowed."""
        try:
            return _ReferenceDecoder(lambda: self._catalog).value(data)
        except KeyError as error:
            raise UndescribableError(f"what `init` gave at {error}") from None

    def difference(self, old: Any, new: Any) -> tuple[Any, bool]:
        """Encode how a static value has changed, and a tuple item by item.

        Returns the change for `patched`, or None if there is none, and whether a change had to be left out.
        """
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            differences = [self.difference(*pair) for pair in zip(old, new, strict=True)]
            changes = [change for change, _ in differences]
            is_any_lost = any(is_lost for _, is_lost in differences)
            if any(changes):
                return ["each", changes], is_any_lost
            return None, is_any_lost
        if Static(old) == Static(new):
            return None, False
        try:
            return ["value", self.encode(new)], False
        except UndescribableError:
            return None, not may_be_remade(old, new)

    def patched(self, value: Any, difference: Any) -> Any:
        """Apply a change from `difference` to `value`."""
        if difference is None:
            return value
        if difference[0] == "value":
            return self.decode(difference[1])
        if type(value) is not tuple or len(value) != len(difference[1]):
            raise UndescribableError("the static fields that `init` gave then")
        return tuple(map(self.patched, value, difference[1]))

    @functools.cached_property
    def _encoder(self) -> "_ReferenceEncoder":
        return _ReferenceEncoder(self._catalog)

    @functools.cached_property
    def _catalog(self) -> Any:
        """The classes and objects that `init` gave. They go by address, so an edit elsewhere shifts nothing."""
        catalog: dict[str, Any] = {}

        def add(place: str, value: Any) -> None:
            if type(value) is tuple:
                for index, item in enumerate(value):
                    add(f"{place} {index}", item)
            elif getattr(value, "__module__", None) == "builtins" or isinstance(value, _PLAIN):  # Stored as such.
                return
            elif not isinstance(value, list | dict | set) and not is_namespace(value):  # These change in place.
                catalog[place] = value

        if self._outline is None:
            return catalog
        for address, node in self._outline.nodes.items():
            part = node.part
            if type(part) is Static:
                add(address, part.value)
            elif type(part) is Level:
                add(address, (part.cls, part.data))
            elif type(part) is Cell:
                add(address, (part.cls, part.metadata.value))
            elif type(part) is Object:
                add(address, part.cls)
        return catalog


def may_be_remade(first: Any, second: Any) -> bool:
    """Whether two unequal objects may just be from two calls of `init`, as closures and most instances would be."""
    if first is second or type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        if len(first) != len(second):
            return False
        return all(Static(a) == Static(b) or may_be_remade(a, b) for a, b in zip(first, second, strict=True))
    if isinstance(first, types.FunctionType):
        return first.__code__ is second.__code__
    return callable(first) or type(first).__eq__ is object.__eq__


class _ReferenceEncoder(treedefs.Encoder):
    """Adds a few plain types to the base class, refers to the catalog by address, and refuses unsafe names."""

    def __init__(self, catalog: dict[str, Any]) -> None:
        super().__init__(list(catalog.values()))
        self._places = list(catalog)

    def value(self, value: Any) -> Any:
        if type(value) is complex:
            return ["complex", value.real.hex(), value.imag.hex()]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return ["scalar", value.dtype.name, self.value(value.item())]
        if isinstance(value, Path):
            return ["path", str(value)]
        if type(value) is set:
            return ["set", self.value(frozenset(value))]
        data = super().value(value)
        match data:
            case ["known", position]:
                return ["known", self._places[position], _name(value)]
            case ["import", module, name] if not _is_harmless(value):
                raise UndescribableError(f"{module}.{name}")
        return data


class _ReferenceDecoder(treedefs.Decoder):
    """The inverse of `_ReferenceEncoder`. It checks each name again, as the checkpoint may be a stranger's."""

    def value(self, data: Any) -> Any:
        match data:
            case ["complex", real, imaginary]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["scalar", dtype, number]:
                return np.dtype(dtype).type(self.value(number))
            case ["path", text]:
                return Path(text)
            case ["set", items]:
                return set(self.value(items))
            case ["known", place, name]:
                found = super().value(["known", place])
                if _name(found) != name:
                    raise UndescribableError(f"{name}, where `init` now gives {_name(found)} ({place})")
                return found
            case ["import", module, name] if not _is_harmless(super().value(data)):
                raise UndescribableError(f"{module}.{name}, which a checkpoint may not name")
        return super().value(data)


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _is_harmless(value: Any) -> bool:
    """Whether a checkpoint may refer to `value` by name."""
    if isinstance(value, enum.Enum):
        return True
    if isinstance(value, type):
        is_container = KINDS[value] in LIVE or jax.tree_util.default_registry.is_node(value)
        if is_container or issubclass(value, tuple | np.generic) or value in (bool, int, float, complex):
            return True
    module = getattr(value, "__module__", None) or type(value).__module__
    return str(module).partition(".")[0] in _FRAMEWORKS
