"""`Changes` as JSON, by reference to the arguments, so that another process can apply them without a trace."""

import functools
from typing import Any

from perfkit._compat import treedefs
from perfkit.state import _paths
from perfkit.state._changes import Changes, Patch
from perfkit.state._graph import Cell, Entry, Graph, Node, Object, Ref, Slot, Tree
from perfkit.state._paths import parts_of
from perfkit.state._static import Static


def _catalog(graph: Graph) -> list[Any]:
    """The arguments' types and static values, in an order that depends on the signature alone."""
    found: list[Any] = []

    def add(value: Any) -> None:
        if type(value) not in treedefs.LITERALS:
            found.append(value)
        if type(value) is tuple:
            for item in value:
                add(item)

    for _, part in parts_of(graph):
        if isinstance(part, Static):
            add(part.value)
        elif isinstance(part, _paths.Level | Object | Cell):
            add(part.cls)
            if not isinstance(part, Object):
                add(part.metadata.value if isinstance(part, Cell) else part.data)
    return found


def encode_changes(changes: Changes, graph: Graph) -> Any:
    encoder = _Encoder(_catalog(graph))
    return {
        "written": list(changes.written),
        "patches": [[patch.position, encoder.entry(patch.entry), list(patch.deleted)] for patch in changes.patches],
        "created": [encoder.entry(entry) for entry in changes.created],
        "result": encoder.node(changes.result),
        "forwarded": list(changes.forwarded),
    }


def decode_changes(data: Any, graph: Graph) -> Changes:
    decoder = _Decoder(functools.cache(lambda: _catalog(graph)))
    return Changes(
        tuple(data["written"]),
        tuple(Patch(position, decoder.entry(entry), tuple(deleted)) for position, entry, deleted in data["patches"]),
        tuple(decoder.entry(entry) for entry in data["created"]),
        decoder.node(data["result"]),
        tuple(data["forwarded"]),
    )


class _Encoder(treedefs.Encoder):
    def entry(self, entry: Entry) -> Any:
        if isinstance(entry, Cell):
            return ["cell", self.value(entry.cls), self.value(entry.metadata.value), self.node(entry.value)]
        return ["object", self.value(entry.cls), [[name, self.node(node)] for name, node in entry.attributes]]

    def node(self, node: Node) -> Any:
        if isinstance(node, Tree):
            return ["tree", self.treedef(node.treedef), [self.node(leaf) for leaf in node.leaves]]
        if isinstance(node, Static):
            return ["static", self.value(node.value)]
        return [node.tag, node.position]


class _Decoder(treedefs.Decoder):
    def entry(self, data: Any) -> Entry:
        if data[0] == "cell":
            return Cell(self.value(data[1]), Static(self.value(data[2])), self.node(data[3]))
        return Object(self.value(data[1]), tuple((name, self.node(node)) for name, node in data[2]))

    def node(self, data: Any) -> Node:
        if data[0] == "tree":
            return Tree(self.treedef(data[1]), tuple(self.node(leaf) for leaf in data[2]))
        if data[0] == "static":
            return Static(self.value(data[1]))
        return Slot(data[1]) if data[0] == "slot" else Ref(data[1])
