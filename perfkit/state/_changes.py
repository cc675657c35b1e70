"""What a traced function returned and did to its NNX arguments, so that an executable can do it again.

`find_changes` compares the graphs from before and after the trace. `apply_changes` repeats the difference with an
executable's outputs, in every call. `encode_changes` stores it as JSON that refers to the arguments for types and
static values, so that another process can apply it without a trace.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from perfkit._compat import nnx, treedefs
from perfkit.state._call import Level, parts_of
from perfkit.state._graph import (
    Cell,
    Entry,
    Graph,
    Node,
    Object,
    Ref,
    Slot,
    Tree,
    blank_object,
    build_tree,
    fill,
    leaves_of,
)
from perfkit.state._kinds import Static


class Patch(NamedTuple):
    """A change to an object's attributes, or to more of a variable than its one array."""

    position: int
    entry: Entry  # For an object, only the attributes that changed.
    deleted: tuple[str, ...]  # The names of the attributes that were removed.


class Changes(NamedTuple):
    """The result and the effects of a function. Its slots are positions in the executable's outputs."""

    written: tuple[int, ...]  # The variables that take the first outputs.
    patches: tuple[Patch, ...]
    created: tuple[Entry, ...]  # These extend the arguments' table.
    result: Node
    forwarded: tuple[int, ...]  # Inputs that the result holds as they are: the nth is Slot(-1 - n).


def find_changes(before: Graph, after: Graph, forwardable: int) -> tuple[Changes, list[int]]:
    """The changes, and the slots of `after` that the executable must output.

    `after` is a walk of the result that was given the arguments' objects and arrays. Of the first
    `forwardable` inputs, those that the result holds are passed on instead of being copied.
    """
    written = []
    patches = []
    outputs = []
    forwarded: list[int] = []
    for position, (old, new) in enumerate(zip(before.table, after.table, strict=False)):
        if old == new:
            continue
        if isinstance(old, Object) and isinstance(new, Object):
            patches.append(_object_patch(position, old, new))
        elif isinstance(new, Cell) and type(new.value) is Slot and _differs_only_in_its_array(old, new):
            written.append(position)
            outputs.append(new.value.position)
        else:
            patches.append(Patch(position, new, ()))

    def output(slot: Slot) -> Slot:
        outputs.append(slot.position)
        return Slot(len(outputs) - 1)

    def output_or_forward(slot: Slot) -> Slot:
        if slot.position >= forwardable:
            return output(slot)
        forwarded.append(slot.position)
        return Slot(-len(forwarded))

    patches = [patch._replace(entry=_map_entry(output, patch.entry)) for patch in patches]
    created = [_map_entry(output, entry) for entry in after.table[len(before.table) :]]
    result = _map_slots(output_or_forward, after.root)
    return Changes(tuple(written), tuple(patches), tuple(created), result, tuple(forwarded)), outputs


def apply_changes(changes: Changes, outputs: Sequence[Any], objects: Sequence[Any]) -> Any:
    """Update `objects` in place and return the function's result. `outputs` ends with the forwarded inputs."""
    if changes.written:
        nnx.set_values([objects[position] for position in changes.written], outputs)
    if changes.created or changes.patches:
        created = [blank_object(entry) for entry in changes.created]
        objects = [*objects, *created]
        for live, entry in zip(created, changes.created, strict=True):
            fill(live, entry, outputs, objects)
        for patch in changes.patches:
            live = objects[patch.position]
            for name in patch.deleted:
                vars(live).pop(name, None)
            fill(live, patch.entry, outputs, objects)
    return build_tree(changes.result, outputs, objects)


def check_mutable(changes: Changes, objects: Sequence[Any]) -> None:
    """Raise Flax's error if `changes` touch an object that may not be changed from the current trace."""
    for position in (*changes.written, *(patch.position for patch in changes.patches)):
        nnx.check_mutable(objects[position])


def replacements(changes: Changes, before: Graph) -> Iterator[tuple[int, int]]:
    """Each input that an NNX object or variable holds, with the output that takes its place there."""
    for old, new in zip(before.table, table_of_outputs(changes, before), strict=False):
        olds = _nodes_by_name(old)
        news = _nodes_by_name(new)
        for name in olds.keys() & news.keys():
            for taken, given in zip(leaves_of(olds[name]), leaves_of(news[name]), strict=False):
                if type(taken) is Slot and type(given) is Slot:
                    yield taken.position, given.position


def table_of_outputs(changes: Changes, before: Graph) -> tuple[Entry, ...]:
    """The objects after the call, with outputs for slots. An array that is no output shows as a static None."""
    table = [_map_entry(lambda _: Static(None), entry) for entry in before.table]
    for output, position in enumerate(changes.written):
        table[position] = table[position]._replace(value=Slot(output))  # type: ignore[call-arg]
    for position, entry, deleted in changes.patches:
        old = table[position]
        if isinstance(entry, Object) and isinstance(old, Object):
            kept = {name: node for name, node in old.attributes if name not in deleted}
            entry = Object(entry.cls, tuple({**kept, **dict(entry.attributes)}.items()))
        table[position] = entry
    return (*table, *changes.created)


def _object_patch(position: int, old: Object, new: Object) -> Patch:
    kept = set(old.attributes)
    names = {name for name, _ in new.attributes}
    changed = tuple(pair for pair in new.attributes if pair not in kept)
    deleted = tuple(name for name, _ in old.attributes if name not in names)
    return Patch(position, Object(new.cls, changed), deleted)


def _differs_only_in_its_array(old: Entry, new: Cell) -> bool:
    return isinstance(old, Cell) and old.cls == new.cls and old.metadata == new.metadata and type(old.value) is Slot


def _map_slots(convert: Callable[[Slot], Node], node: Node) -> Node:
    if isinstance(node, Tree):
        return node._replace(leaves=tuple([_map_slots(convert, leaf) for leaf in node.leaves]))
    if isinstance(node, Slot):
        return convert(node)
    return node


def _map_entry(convert: Callable[[Slot], Node], entry: Entry) -> Entry:
    if isinstance(entry, Cell):
        return entry._replace(value=_map_slots(convert, entry.value))
    return Object(entry.cls, tuple((name, _map_slots(convert, node)) for name, node in entry.attributes))


def _nodes_by_name(entry: Entry) -> dict[str, Node]:
    if isinstance(entry, Cell):
        return {"": entry.value}
    return dict(entry.attributes)


def encode_changes(changes: Changes, graph: Graph) -> Any:
    """`changes` as JSON data. `graph` is that of the arguments, whose types and static values it refers to."""
    encoder = _ChangesEncoder(_catalog(graph))
    return {
        "written": list(changes.written),
        "patches": [[patch.position, encoder.entry(patch.entry), list(patch.deleted)] for patch in changes.patches],
        "created": [encoder.entry(entry) for entry in changes.created],
        "result": encoder.node(changes.result),
        "forwarded": list(changes.forwarded),
    }


def decode_changes(data: Any, graph: Graph) -> Changes:
    """The inverse of `encode_changes`, given arguments with the same signature."""
    decoder = _ChangesDecoder(functools.cache(lambda: _catalog(graph)))
    return Changes(
        tuple(data["written"]),
        tuple(Patch(position, decoder.entry(entry), tuple(deleted)) for position, entry, deleted in data["patches"]),
        tuple(decoder.entry(entry) for entry in data["created"]),
        decoder.node(data["result"]),
        tuple(data["forwarded"]),
    )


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
        elif isinstance(part, Object):
            add(part.cls)
        elif isinstance(part, Cell):
            add(part.cls)
            add(part.metadata.value)
        elif isinstance(part, Level):
            add(part.cls)
            add(part.data)
    return found


class _ChangesEncoder(treedefs.Encoder):
    """Writes each entry and node as a list that starts with a tag."""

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


class _ChangesDecoder(treedefs.Decoder):
    """Reads the tagged lists that `_ChangesEncoder` writes."""

    def entry(self, data: Any) -> Entry:
        if data[0] == "cell":
            _, cls, metadata, value = data
            return Cell(self.value(cls), Static(self.value(metadata)), self.node(value))
        _, cls, attributes = data
        return Object(self.value(cls), tuple((name, self.node(node)) for name, node in attributes))

    def node(self, data: Any) -> Node:
        tag = data[0]
        if tag == "tree":
            _, treedef, leaves = data
            return Tree(self.treedef(treedef), tuple(self.node(leaf) for leaf in leaves))
        if tag == "static":
            return Static(self.value(data[1]))
        if tag == "slot":
            return Slot(data[1])
        return Ref(data[1])
