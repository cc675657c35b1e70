"""The arguments of one call, flattened, and the paths by which a user knows their parts.

`Call` walks `(args, kwargs)` into a graph. `parts_of` lists every part of any graph with its key path, from which
messages get names such as `model.layers[0].kernel`, and sharding rules and checkpoints get theirs.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from perfkit._compat.pytrees import Registry
from perfkit.state import _mappings
from perfkit.state._graph import (
    Cell,
    Entry,
    Graph,
    Node,
    Object,
    Ref,
    Rule,
    Slot,
    Tree,
    UnsupportedLeafError,
    Walker,
    leaves_of,
    merged_tree,
)
from perfkit.state._kinds import Static

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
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


class Call:
    """The arguments of one call as a graph and flat arrays.

    Attributes:
        count: How many arguments were passed by position.
        graph: The structure of `(args, kwargs)`.
        arrays: The value of each slot in the graph.
        objects: The NNX object or variable of each entry in the graph's table.
        walker: The walker that found them.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        names: Sequence[str],
        rule: Rule = Rule.ARGUMENT,
        walker: Walker | None = None,
    ) -> None:
        """`names` are those of the function's positional parameters."""
        self.count = len(args)
        self._names = names
        self._keywords = tuple(kwargs)
        self.walker = walker or Walker()
        try:
            self.graph = self.walker.graph((args, kwargs), rule)
        except UnsupportedLeafError as error:
            raise TypeError(
                f"The argument {self.label(error.path_in((args, kwargs)))} is a {type(error.leaf).__name__}, "
                "which is neither an array nor a pytree, and whose contents could change between calls unseen. Pass "
                "its arrays and modules themselves, or register its type as a pytree. If it never changes, name the "
                "argument in static_argnames."
            ) from None
        self.arrays = self.walker.arrays
        self.objects = self.walker.objects

    @functools.cached_property
    def parts(self) -> list[tuple[KeyPath, Part]]:
        """Every part of the arguments, with its path."""
        return list(parts_of(self.graph))

    def slots(self) -> Iterator[tuple[KeyPath, int]]:
        """The path and position of each input."""
        return ((path, part.position) for path, part in self.parts if type(part) is Slot)

    def loose_slots(self) -> list[int]:
        """The positions of the inputs that no NNX object or variable holds."""
        return [node.position for node in leaves_of(self.graph.root) if type(node) is Slot]

    def treedef_in(self, registry: Registry) -> Any:
        """The structure of the arguments, down to their NNX objects. `registry` learns to flatten them that far."""
        for cls in self.walker.mapping_types:
            registry.register(cls, _mappings.flatten, _mappings.unflatten)
        return cast(Tree, merged_tree(self.graph.root, registry)).treedef

    def without_data(self, abstract: Sequence[Any]) -> "Call":
        """A copy to trace later, which has `abstract` for its arrays and keeps no model alive."""
        kept = copy.copy(self)
        kept.walker = Walker()
        kept.walker.outer_arrays = self.walker.outer_arrays
        kept.arrays = list(abstract)
        kept.objects = []
        return kept

    def positional_keys(self) -> list[int | str]:
        """The position or keyword of each argument that has a positional parameter, in the parameters' order."""
        return [*range(self.count), *(name for name in self._names[self.count :] if name in self._keywords)]

    def given_names(self) -> set[str]:
        """The parameters that it has an argument for, by position or by keyword."""
        return {*self._names[: self.count], *self._keywords}

    def label(self, path: KeyPath) -> str:
        """A path into the arguments as the function would write it, such as `model.layers[0].kernel`."""
        if len(path) < 2:
            return "the arguments"
        key = argument_of(path)
        if not isinstance(key, int):
            name = key
        elif key < len(self._names):
            name = self._names[key]
        else:
            name = f"args[{key - len(self._names)}]"
        return name + path_text(path[2:])

    def label_of(self, position: int) -> str:
        """The label of the input at `position`."""
        return next(self.label(path) for path, slot in self.slots() if slot == position)


def argument_of(path: KeyPath) -> int | str:
    """The position or keyword of the argument that `path` leads into."""
    key = path[1]  # The first key chooses between args and kwargs.
    if isinstance(key, SequenceKey):
        return key.idx
    return key.key


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The parameters of `fn`, or None if Python cannot tell them."""
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Some builtins have no signature.
        return None


def positional_names(fn: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    parameters = parameters_of(fn)
    if parameters is None:
        return []
    return [parameter.name for parameter in parameters if parameter.kind in POSITIONAL]


def parts_of(graph: Graph) -> Iterator[tuple[KeyPath, Part]]:
    """Yield every part of `graph` with its path.

    The walk is depth first and in sorted order, so a shared variable gets the path that `nnx.state` gives it.
    """
    first_paths: dict[int, KeyPath] = {}
    pending: list[tuple[KeyPath, Node | Level]] = [((), graph.root)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, Tree):
            inside = [(path + rest, part) for rest, part in _inside(node, node.treedef, (), 0)]
            pending.extend(reversed(inside))
        elif not isinstance(node, Ref):
            yield path, node
        elif node.position in first_paths:
            yield path, Alias(first_paths[node.position])
        else:
            first_paths[node.position] = path
            entry = graph.table[node.position]
            yield path, entry
            pending.extend(reversed(_children(path, entry)))


def path_text(path: KeyPath) -> str:
    """A path as in Python: `.layers[0].kernel`."""
    return "".join(map(str, path))


def path_names(path: KeyPath) -> tuple[str, ...]:
    """A path as in Orbax: `("layers", "0", "kernel")`."""
    # Each of JAX's types of key has one of these three attributes.
    return tuple(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path)


def _children(path: KeyPath, entry: Object | Cell) -> list[tuple[KeyPath, Node]]:
    if isinstance(entry, Cell):
        return [(path, entry.value)]
    return [((*path, _attribute_key(name)), node) for name, node in entry.attributes]


def _attribute_key(name: str) -> Any:
    """The key for an attribute. NNX's lists and dictionaries keep their items as attributes too."""
    if name.isidentifier():
        return GetAttrKey(name)
    if name.isdecimal() and str(int(name)) == name:
        return SequenceKey(int(name))
    return DictKey(name)


def _inside(tree: Tree, treedef: Any, path: KeyPath, first_leaf: int) -> Iterator[tuple[KeyPath, Node | Level]]:
    """The containers and leaves of `treedef`, a part of `tree` whose leaves begin at the index `first_leaf`."""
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
