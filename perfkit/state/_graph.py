"""Any mix of pytrees, Equinox modules and NNX objects as a hashable structure plus flat arrays.

A `Walker` turns a value into a `Graph`, and `unflatten` turns it back. In the graph an array is a `Slot`, a pytree a
`Tree`, and anything else `Static`. NNX objects and variables can be shared and form cycles, so each is described once
in the graph's table, and a `Ref` stands wherever it is held.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from perfkit._compat import nnx, pytrees
from perfkit.state import _mappings
from perfkit.state._kinds import KINDS, LIVE, Kind, Static, is_hashable


class Slot(NamedTuple):
    """An array, by its position in the flat list."""

    position: int
    tag: str = "slot"  # Named tuples compare as tuples, so without it a `Slot` would equal a `Ref`.


class Ref(NamedTuple):
    """An NNX object or variable, by its position in the graph's table."""

    position: int
    tag: str = "ref"


class Tree(NamedTuple):
    """A pytree: its structure, the node at each of its leaves, and their key paths."""

    treedef: Any
    leaves: tuple["Node", ...]
    paths: tuple[tuple[Any, ...], ...] = ()


Node = Slot | Ref | Tree | Static


class Object(NamedTuple):
    """An NNX module, optimizer or RNG container."""

    cls: type
    attributes: tuple[tuple[str, Node], ...]


class Cell(NamedTuple):
    """An NNX variable."""

    cls: type
    metadata: Static  # Of sorted (name, value) pairs.
    value: Node


Entry = Object | Cell


class Graph(NamedTuple):
    """The structure of a value. `table` has an entry for each NNX object and variable in it."""

    root: Node
    table: tuple[Entry, ...]


class Rule(enum.Enum):
    """Which leaves, besides arrays, become slots."""

    kinds: tuple[Kind, ...]

    def __new__(cls, *kinds: Kind) -> Self:
        """Number the members, so that those with equal kinds are not aliases of each other."""
        rule = object.__new__(cls)
        rule._value_ = len(cls.__members__)
        rule.kinds = kinds
        return rule

    INPUT = (Kind.ARRAY, Kind.NUMBER, Kind.BOOL)  # The arguments of a compiled step.
    ARGUMENT = (Kind.ARRAY, Kind.NUMBER)  # Its result, and the arguments of a function that is mapped.
    ATTRIBUTE = (Kind.ARRAY,)  # What a module holds.
    VARIABLE = (Kind.ARRAY, Kind.NUMBER, Kind.BOOL)  # The value of an NNX variable.  # noqa: PIE796
    CHECKPOINT = (Kind.ARRAY, Kind.NUMBER, Kind.BOOL, Kind.TEXT)  # A state that is saved.
    JIT = tuple(Kind)  # As under `jax.jit`: every leaf, with NNX objects as plain pytrees.


class UnsupportedLeafError(TypeError):
    """A walk met a leaf that can be neither a slot nor a static value."""

    def __init__(self, leaf: Any) -> None:
        super().__init__(type(leaf).__name__)
        self.leaf = leaf

    def path_in(self, tree: Any) -> tuple[Any, ...]:
        """The leaf's key path in `tree`, or an empty one."""
        return next((path for path, found in jax.tree.leaves_with_path(tree) if found is self.leaf), ())


class Walker:
    """Flattens values, sharing one table of objects and one list of arrays between them."""

    def __init__(self, objects: Iterable[Any] = (), arrays: Iterable[Any] = ()) -> None:
        """Given `objects` and `arrays` keep their positions, so two walks of them can be compared."""
        self.objects = list(objects)
        self.arrays = list(arrays)
        self.containers: list[Any] = []  # Mutable values inside objects.
        self.mapping_types: set[type] = set()  # Those that are no pytrees, and were taken as `Entries`.
        # Chooses the numbers outside NNX objects that stay static under `Rule.ARGUMENT`.
        self.is_static_number: Callable[[Any], bool] = lambda number: False
        # How many of `objects` and of `arrays` are held by no NNX object. They come first.
        self.outer_objects = 0
        self.outer_arrays = 0
        self._known_arrays = {id(array): position for position, array in enumerate(self.arrays)}
        self._positions = {id(live): position for position, live in enumerate(self.objects)}
        self._entries: dict[int, Entry] = {}
        self._inside_objects = False

    def graph(self, value: Any, rule: Rule = Rule.ARGUMENT) -> Graph:
        """Flatten `value`. Arrays and objects that no NNX object holds come first."""
        root = self._as_jit_would(value) if rule is Rule.JIT else self._node(value, rule)
        self.outer_objects = len(self.objects)
        self.outer_arrays = len(self.arrays)
        self._inside_objects = True
        for position, live in enumerate(self.objects):  # The list grows as objects are met.
            if position not in self._entries:
                self._entries[position] = self._entry(live)
        return Graph(root, tuple([self._entries[position] for position in range(len(self.objects))]))

    def _as_jit_would(self, value: Any) -> Tree:
        found, treedef = jax.tree_util.tree_flatten_with_path(value)
        leaves = [leaf if type(leaf) is Static else self._slot(leaf) for _, leaf in found]
        return Tree(treedef, tuple(leaves), tuple([path for path, _ in found]))

    def _node(self, value: Any, rule: Rule) -> Node:
        kind = KINDS[type(value)]
        if kind is Kind.NUMBER and rule is Rule.ARGUMENT and self.is_static_number(value):
            return Static(value)
        if kind in rule.kinds:
            return self._slot(value)
        if kind in LIVE:
            return self._ref(value, kind)
        if kind is Kind.MODULE:
            return self._tree(value, Rule.ATTRIBUTE)
        if kind is Kind.OTHER and value is not None:
            return self._tree(value, rule)
        return Static(value)

    def _slot(self, array: Any) -> Slot:
        position = self._known_arrays.get(id(array))
        if position is None:
            position = len(self.arrays)
            self.arrays.append(array)
        return Slot(position)

    def _ref(self, live: Any, kind: Kind) -> Ref:
        position = self._positions.get(id(live))
        if position is None:
            position = len(self.objects)
            self._positions[id(live)] = position
            self.objects.append(live)
            if kind is Kind.VARIABLE:
                self._entries[position] = self._entry(live)
        return Ref(position)

    def _tree(self, value: Any, rule: Rule) -> Node:
        if type(value) is Static:
            return value

        def is_leaf(part: Any) -> bool:
            kind = KINDS[type(part)]
            if kind is Kind.OTHER and self._inside_objects and not isinstance(part, tuple):
                self.containers.append(part)
            return kind in LIVE or (kind is Kind.MODULE and rule is not Rule.ATTRIBUTE)

        found, treedef = jax.tree_util.tree_flatten_with_path(value, is_leaf)
        if found and found[0][1] is value:  # It is no pytree.
            if rule is Rule.INPUT and _mappings.holds_data(value):
                self.mapping_types.add(type(value))
                return self._tree(_mappings.Entries(value), rule)
            if not _is_safe_as_static(value, rule):
                raise UnsupportedLeafError(value)
            return Static(value, self.containers)
        leaves = tuple([self._node(leaf, rule) for _, leaf in found])
        paths = tuple([path for path, _ in found])
        return Tree(treedef, leaves, paths)

    def _entry(self, live: Any) -> Entry:
        if KINDS[type(live)] is Kind.VARIABLE:
            metadata = Static(tuple(sorted(nnx.get_metadata(live).items())), self.containers)
            return Cell(type(live), metadata, self._node(nnx.get_value(live), Rule.VARIABLE))
        attributes = [(name, self._attribute(value, is_data)) for name, value, is_data in nnx.attributes(live)]
        return Object(type(live), tuple(attributes))

    def _attribute(self, value: Any, is_data: bool | None) -> Node:
        """`is_data` is how Flax has marked the attribute, or None if it has not."""
        if is_data is False:
            return Static(value, self.containers)
        if is_data and KINDS[type(value)] in Rule.VARIABLE.kinds:
            return self._slot(value)
        return self._node(value, Rule.ATTRIBUTE)


def _is_safe_as_static(leaf: Any, rule: Rule) -> bool:
    """Whether nothing is missed by taking `leaf` as it is: no change between calls, and no data in a checkpoint."""
    if rule not in (Rule.INPUT, Rule.ARGUMENT, Rule.CHECKPOINT) or leaf is Ellipsis or isinstance(leaf, np.dtype):
        return True
    if rule is Rule.CHECKPOINT:
        return callable(leaf)
    is_comparable = callable(leaf) or isinstance(leaf, enum.Enum) or type(leaf).__eq__ is not object.__eq__
    return is_comparable and is_hashable(leaf) and not _holds_live_objects(leaf)


def _holds_live_objects(value: Any, depth: int = 8) -> bool:
    """Whether a bound method, a partial or a dataclass has an NNX object or variable in it."""
    parts: Any = ()
    if isinstance(value, types.MethodType):
        parts = value.__self__
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif dataclasses.is_dataclass(type(value)):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    leaves = jax.tree.leaves(parts, is_leaf=lambda part: not isinstance(part, tuple | list | dict))
    return depth > 0 and any(KINDS[type(leaf)] in LIVE or _holds_live_objects(leaf, depth - 1) for leaf in leaves)


def is_traceable(value: Any) -> bool:
    """Whether `value` is a module or another pytree, as opposed to a plain Python object."""
    return KINDS[type(value)] in LIVE or jax.tree_util.default_registry.is_node(type(value))


def leaves_of(node: Node) -> list[Node]:
    """The nodes that are not trees, in the order of `jax.tree.leaves`."""
    if not isinstance(node, Tree):
        return [node]
    leaves = []
    for child in node.leaves:
        leaves += leaves_of(child)
    return leaves


def leaves_in(entry: Entry) -> list[Node]:
    """`leaves_of` a variable's value, or of all an object's attributes."""
    if isinstance(entry, Cell):
        return leaves_of(entry.value)
    leaves = []
    for _, node in entry.attributes:
        leaves += leaves_of(node)
    return leaves


def merged_tree(node: Node, registry: pytrees.Registry) -> Node:
    """`node` as a single tree in the hot path's registry. `build_tree` builds that faster than nested ones."""

    def treedef(part: Node) -> Any:
        if isinstance(part, Tree):
            return registry.adopt(part.treedef, map(treedef, part.leaves))
        return registry.leaf

    if isinstance(node, Tree):
        return Tree(treedef(node), tuple(leaves_of(node)))
    return node


def build_tree(node: Node, arrays: Sequence[Any], objects: Sequence[Any]) -> Any:
    """The value that `node` describes."""
    if type(node) is Tree:  # This runs in every call of a step, so a slot is read without a call of its own.
        return node.treedef.unflatten(
            [arrays[leaf.position] if type(leaf) is Slot else build_tree(leaf, arrays, objects) for leaf in node.leaves]
        )
    if isinstance(node, Static):
        return node.value
    if type(node) is Slot:
        return arrays[node.position]
    return objects[node.position]  # type: ignore[union-attr]


def blank_object(entry: Entry) -> Any:
    """An object or variable with nothing in it yet. All are made before any is filled, as they can form cycles."""
    if isinstance(entry, Cell):
        return nnx.new_variable(entry.cls)
    return object.__new__(entry.cls)


def fill(live: Any, entry: Entry, arrays: Sequence[Any], objects: Sequence[Any]) -> None:
    """Give an NNX object the attributes, or a variable the metadata and value, that `entry` describes."""
    if isinstance(entry, Cell):
        nnx.set_metadata(live, dict(entry.metadata.value))
        nnx.set_values([live], [build_tree(entry.value, arrays, objects)])
    else:
        for name, node in entry.attributes:
            nnx.set_attribute(live, name, build_tree(node, arrays, objects))


def unflatten(graph: Graph, arrays: Sequence[Any], objects: Sequence[Any] | None = None) -> tuple[Any, Sequence[Any]]:
    """Build the value of `graph`. Returns it and its NNX objects, which are new unless `objects` gives them."""
    if objects is None:
        objects = [blank_object(entry) for entry in graph.table]
    for live, entry in zip(objects, graph.table, strict=True):
        fill(live, entry, arrays, objects)
    return build_tree(graph.root, arrays, objects), objects
