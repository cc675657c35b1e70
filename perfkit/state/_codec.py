"""`Changes` as JSON, by reference to the arguments and to importable names.

Treedefs cannot be pickled, and would bring back the functions of another process if they could.
"""

import enum
import sys
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from perfkit.state import _paths
from perfkit.state._changes import Changes, Patch
from perfkit.state._graph import Cell, Entry, Graph, Node, Object, Ref, Slot, Tree
from perfkit.state._static import Static

_LITERALS = (type(None), bool, int, str)
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}
_LEAF = jax.tree.structure(0)


class UndescribableError(ValueError):
    """A value is neither plain, nor importable, nor part of the arguments."""


def _catalog(graph: Graph) -> list[Any]:
    """The arguments' types and static values, in an order that depends on the signature alone."""
    found: list[Any] = []

    def add(value: Any) -> None:
        if type(value) not in _LITERALS:
            found.append(value)
        if type(value) is tuple:
            for item in value:
                add(item)

    for _, part in _paths.parts(graph):
        if isinstance(part, Static):
            add(part.value)
        elif isinstance(part, _paths.Level | Object | Cell):
            add(part.cls)
            if not isinstance(part, Object):
                add(part.metadata.value if isinstance(part, Cell) else part.data)
    return found


def encode(changes: Changes, graph: Graph) -> Any:
    encoder = _Encoder(graph)
    return {
        "written": list(changes.written),
        "patches": [[patch.position, encoder.entry(patch.entry), list(patch.deleted)] for patch in changes.patches],
        "created": [encoder.entry(entry) for entry in changes.created],
        "result": encoder.node(changes.result),
        "forwarded": list(changes.forwarded),
    }


def decode(data: Any, graph: Graph) -> Changes:
    decoder = _Decoder(graph)
    return Changes(
        tuple(data["written"]),
        tuple(Patch(position, decoder.entry(entry), tuple(deleted)) for position, entry, deleted in data["patches"]),
        tuple(decoder.entry(entry) for entry in data["created"]),
        decoder.node(data["result"]),
        tuple(data["forwarded"]),
    )


class _Encoder:
    def __init__(self, graph: Graph) -> None:
        # By identity: values that are merely equal here may differ in another process.
        self._catalog = _catalog(graph)
        self._positions: dict[Hashable, int] = {}
        for position, value in enumerate(self._catalog):
            self._positions.setdefault(id(value), position)

    def entry(self, entry: Entry) -> Any:
        if isinstance(entry, Cell):
            return ["cell", self._value(entry.cls), self._value(entry.metadata.value), self.node(entry.value)]
        return ["object", self._value(entry.cls), [[name, self.node(node)] for name, node in entry.attributes]]

    def node(self, node: Node) -> Any:
        if isinstance(node, Tree):
            return ["tree", self._treedef(node.treedef), [self.node(leaf) for leaf in node.leaves]]
        if isinstance(node, Static):
            return ["static", self._value(node.value)]
        return [node.tag, node.position]

    def _treedef(self, treedef: PyTreeDef) -> Any:
        node_data = treedef.node_data()
        if node_data is None:
            return None
        return [*map(self._value, node_data), [self._treedef(child) for child in treedef.children()]]

    def _value(self, value: Any) -> Any:
        cls = type(value)
        if cls in _LITERALS:
            return value
        if cls is float:
            return ["float", value.hex()]
        if cls in (tuple, list):
            return [cls.__name__, [self._value(item) for item in value]]
        if cls is dict:
            return ["dict", [[self._value(key), self._value(item)] for key, item in value.items()]]
        if id(value) in self._positions:
            return ["argument", self._positions[id(value)]]
        if isinstance(value, np.dtype) and value.fields is None:
            return ["dtype", value.name]
        if cls is jax.sharding.PartitionSpec and value == jax.sharding.PartitionSpec(*value):
            return ["spec", self._value(tuple(value))]
        return ["import", *_import_name(value)]


def _import_name(value: Any) -> tuple[str, str]:
    cls = type(value)
    if value is type(None):
        return "types", "NoneType"
    module = getattr(value, "__module__", None) or cls.__module__
    if isinstance(value, enum.Enum):
        names = [f"{cls.__qualname__}.{value.name}"]
    elif callable(value):
        names = [getattr(value, "__qualname__", ""), getattr(value, "__name__", "")]
    elif module.startswith(("equinox.", "flax.")):  # Their sentinels.
        names = [name for name, member in vars(sys.modules[module]).items() if member is value]
    else:
        names = []
    for name in names:
        if _look_up(module, name) is value:
            return module, name
    raise UndescribableError(f"a {cls.__name__} ({getattr(value, '__qualname__', cls.__qualname__)})")


def _look_up(module: str, name: str) -> Any:
    """Only modules that are already imported are searched: stored names never cause an import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


class _Decoder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._catalog: list[Any] | None = None

    def entry(self, data: Any) -> Entry:
        if data[0] == "cell":
            return Cell(self._value(data[1]), Static(self._value(data[2])), self.node(data[3]))
        return Object(self._value(data[1]), tuple((name, self.node(node)) for name, node in data[2]))

    def node(self, data: Any) -> Node:
        if data[0] == "tree":
            return Tree(self._treedef(data[1]), tuple(self.node(leaf) for leaf in data[2]))
        if data[0] == "static":
            return Static(self._value(data[1]))
        return Slot(data[1]) if data[0] == "slot" else Ref(data[1])

    def _treedef(self, data: Any) -> PyTreeDef:
        if data is None:
            return _LEAF
        node_data = self._value(data[0]), self._value(data[1])
        children = [self._treedef(child) for child in data[2]]
        return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node_data, children)

    def _value(self, data: Any) -> Any:
        match data:
            case ["float", text]:
                return float.fromhex(text)
            case ["tuple" | "list" as kind, items]:
                return _SEQUENCES[kind](map(self._value, items))
            case ["dict", pairs]:
                return {self._value(key): self._value(item) for key, item in pairs}
            case ["argument", position]:
                if self._catalog is None:
                    self._catalog = _catalog(self._graph)
                return self._catalog[position]
            case ["dtype", name]:
                return np.dtype(name)
            case ["spec", axes]:
                return jax.sharding.PartitionSpec(*self._value(axes))
            case ["import", module, name]:
                if (found := _look_up(module, name)) is None:
                    raise UndescribableError(f"{module}.{name}, which is not imported")
                return found
        return data
