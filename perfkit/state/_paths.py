"""Every part of a graph, with the path that a user would write to reach it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from perfkit.state._graph import Cell, Entry, Graph, Node, Object, Ref, Slot, Tree
from perfkit.state._static import Static

KeyPath = tuple[Any, ...]


class Level(NamedTuple):
    """One container of a pytree."""

    cls: type
    data: Any
    size: int


class Alias(NamedTuple):
    """An NNX object or variable that an earlier path has reached."""

    path: KeyPath


Part = Slot | Static | Level | Alias | Entry


def parts_of(graph: Graph) -> Iterator[tuple[KeyPath, Part]]:
    """Depth first and in sorted order, so a shared variable gets the path that `nnx.state` gives it."""
    first_paths: dict[int, KeyPath] = {}
    pending: list[tuple[KeyPath, Node | Level]] = [((), graph.root)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, Tree):
            pending.extend(reversed([(path + rest, part) for rest, part in _inside(node, node.treedef, (), 0)]))
        elif not isinstance(node, Ref):
            yield path, node
        elif node.position in first_paths:
            yield path, Alias(first_paths[node.position])
        else:
            first_paths[node.position] = path
            entry = graph.table[node.position]
            yield path, entry
            pending.extend(reversed(_children(path, entry)))


def _children(path: KeyPath, entry: Object | Cell) -> list[tuple[KeyPath, Node]]:
    if isinstance(entry, Cell):
        return [(path, entry.value)]
    return [((*path, _attribute_key(name)), node) for name, node in entry.attributes]


def _attribute_key(name: str) -> Any:
    if name.isidentifier():
        return GetAttrKey(name)
    return SequenceKey(int(name)) if name.isdecimal() and str(int(name)) == name else DictKey(name)


def _inside(tree: Tree, treedef: Any, path: KeyPath, first_leaf: int) -> Iterator[tuple[KeyPath, Node | Level]]:
    node_data = treedef.node_data()
    if node_data is None:
        yield path, tree.leaves[first_leaf]
        return
    children = treedef.children()
    yield path, Level(node_data[0], node_data[1], len(children))
    for position, child in enumerate(children):
        # JAX names paths to leaves only, so a container without leaves goes by its position.
        key = tree.paths[first_leaf][len(path)] if child.num_leaves else SequenceKey(position)
        yield from _inside(tree, child, (*path, key), first_leaf)
        first_leaf += child.num_leaves


def path_text(path: KeyPath) -> str:
    """As in Python: `.layers[0].kernel`."""
    return "".join(map(str, path))


def path_names(path: KeyPath) -> tuple[str, ...]:
    """As in Orbax: `("layers", "0", "kernel")`."""
    return tuple(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path)
