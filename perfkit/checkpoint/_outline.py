"""A state as a table of its parts by address, which two states, or two processes, can compare."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from perfkit.state import Alias, Cell, Graph, KeyPath, Level, Object, Slot, Static, parts_of

ROOT = "state"
_CONTENTS = "[...]"


class Node(NamedTuple):
    part: Any  # A `_paths.Part`.
    path: KeyPath
    parent: Any  # The part that holds it, or None.
    parent_address: str
    keys: list[str]  # Each child's address is this node's and one of these.


class Outline:
    """An address reads as Python does: `state[0].layers[1].kernel[...]`. Parents come before their children."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[str, Node] = {}
        self.slots: list[tuple[str, Node]] = []
        self.statics: list[tuple[str, Node]] = []
        self._first_addresses: dict[KeyPath, str] = {}
        parts = parts_of(graph)
        self._add(ROOT, *next(parts), "", parts)

    def ancestors(self, address: str) -> Iterator[str]:
        while address != ROOT:
            address = self.nodes[address].parent_address
            yield address

    def target_of(self, alias: Alias) -> str:
        if not self._first_addresses:
            shared = [(node.path, at) for at, node in self.nodes.items() if type(node.part) in (Object, Cell)]
            self._first_addresses = dict(reversed(shared))
        return self._first_addresses[alias.path]

    def _add(self, address: str, path: KeyPath, part: Any, parent: str, rest: Iterator[Any]) -> None:
        node = self.nodes[address] = Node(part, path, self.nodes[parent].part if parent else None, parent, [])
        kind = type(part)
        if kind is Static:
            self.statics.append((address, node))
        elif kind is Slot:
            self.slots.append((address, node))
        elif kind is Cell:
            self._add_child(address, node, _CONTENTS, next(rest), rest)
        elif kind is Object:
            for name, _ in part.attributes:
                self._add_child(address, node, f".{name}", next(rest), rest)
        elif kind is Level:
            for index in range(part.size):
                child = next(rest)
                key = f"[{part.data[index]!r}]" if part.cls is dict else str(child[0][-1])
                self._add_child(address, node, key, child, rest)

    def _add_child(self, address: str, node: Node, key: str, child: tuple[Any, Any], rest: Iterator[Any]) -> None:
        while address + key in self.nodes:  # A container without leaves goes by its position, which may be a key too.
            key += "'"
        node.keys.append(key)
        self._add(address + key, *child, address, rest)
