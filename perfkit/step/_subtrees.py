"""Arguments and results as nested containers, to tell which argument a part of the result continues."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from perfkit.state import _optax
from perfkit.state._graph import Cell, Entry, Node, Ref, Slot, Tree


class Subtree(NamedTuple):
    form: Hashable  # Equal for subtrees with the same containers.
    slots: tuple[int, ...]
    cls: type | None
    children: tuple["Subtree", ...]

    def descendants(self) -> Iterator["Subtree"]:
        yield self
        for child in self.children:
            yield from child.descendants()

    def is_optax_state(self) -> bool:
        return _optax.is_state(self.cls)

    def optax_states(self) -> Iterator["Subtree"]:
        if self.is_optax_state():
            yield self
        else:
            for child in self.children:
                yield from child.optax_states()


_NO_ARRAY = -1


def subtree(node: Node, variables: Mapping[int, int]) -> Subtree:
    """`variables` gives the slots of the NNX variables that count as plain leaves, as in an `nnx.State`."""
    if isinstance(node, Tree):
        return _level(node.treedef, iter(node.leaves), variables)
    if isinstance(node, Ref):
        return Subtree("ref", (variables.get(node.position, _NO_ARRAY),), None, ())
    return Subtree("slot", (node.position,), None, ()) if isinstance(node, Slot) else Subtree("static", (), None, ())


def _level(treedef: Any, leaves: Iterator[Node], variables: Mapping[int, int]) -> Subtree:
    if (node_data := treedef.node_data()) is None:
        return subtree(next(leaves), variables)
    cls, children = node_data[0], tuple([_level(child, leaves, variables) for child in treedef.children()])
    slots = tuple([slot for child in children for slot in child.slots])
    return Subtree(hash((cls, *(child.form for child in children))), slots, cls, children)


def slots_of_variables(entries: Sequence[Entry], first: int = 0) -> dict[int, int]:
    cells = {position: entry.value for position, entry in enumerate(entries, first) if isinstance(entry, Cell)}
    return {position: value.position for position, value in cells.items() if type(value) is Slot}
