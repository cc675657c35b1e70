"""Flattening a call's arguments so that unflattening gives the same containers back.

JAX sorts the keys of a dictionary, and does not look into a mapping or dataclass that is no pytree. Users expect that
of `jit`, but a rematerialized block or a microbatched loss must see its arguments as a plain call would pass them.
"""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from perfkit.state import Entry, Node, Object, Rule, Static, Tree, Walker, is_traceable

_MAX_DEPTH = 8


@dataclasses.dataclass(frozen=True)
class _ContainerLayout:
    """What it takes to make a mapping or a plain object again, with other values."""

    cls: type
    keys: tuple[Any, ...]
    template: Any = dataclasses.field(compare=False)

    def build(self, values: Iterable[Any]) -> Any:
        """A container like the template, with these values."""
        entries = dict(zip(self.keys, values, strict=True))
        if self.cls is collections.defaultdict:
            return collections.defaultdict(self.template.default_factory, entries)
        if issubclass(self.cls, Mapping):
            return self.cls(entries)  # type: ignore[call-arg]
        built = copy.copy(self.template)
        for name, value in entries.items():
            object.__setattr__(built, name, value)
        return built


class _Opened:
    """A pytree that flattens as its container's entries, in their order, and unflattens as that container."""

    def __init__(self, container: Any, entries: Mapping[Any, Any]) -> None:
        key: Any = GetAttrKey
        if isinstance(container, Mapping):
            key = DictKey
        self.children = [(key(name), value) for name, value in entries.items()]
        self.layout = _ContainerLayout(type(container), tuple(entries), container)


jax.tree_util.register_pytree_with_keys(
    _Opened, lambda opened: (opened.children, opened.layout), _ContainerLayout.build
)


class OrderedWalker(Walker):
    """A `Walker` that keeps the order of a dictionary's keys and of an object's attributes, instead of sorting."""

    def __init__(
        self,
        objects: Iterable[Any] = (),
        arrays: Iterable[Any] = (),
        *,
        opens: Callable[[Any], bool] = lambda _: False,
        originals: Mapping[int, Any] = types.MappingProxyType({}),
        sorts: bool = False,
    ) -> None:
        """Start a walk that already knows these NNX objects and arrays.

        Args:
            objects: As for `Walker`.
            arrays: As for `Walker`.
            opens: A mapping or dataclass that is no pytree is flattened too if it holds a value that this
            accepts.
            originals: By a container's id, a value that takes its place without being flattened.
            sorts: Use JAX's order after all.
        """
        super().__init__(objects, arrays)
        self.static_values: dict[int, Any] = {}  # The values that were taken as they are, by id.
        self._opens = opens
        self._originals = originals
        self._sorts = sorts

    def _tree(self, value: Any, rule: Rule) -> Node:
        if type(value) is Static:
            return value
        if id(value) in self._originals and not self._inside_objects:
            return Static(self._originals[id(value)])
        node = value
        if self._should_open(value):
            node = _Opened(value, _entries(value))
        elif not is_traceable(value) and not isinstance(value, tuple):
            self.static_values[id(value)] = value
            return Static(value, self.containers)
        found, treedef = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
        if found and found[0][1] is node:  # A subclass of tuple that JAX does not know.
            return Static(value, self.containers)
        children = tuple(self._node(leaf, rule) for _, leaf in found)
        paths = tuple(path for path, _ in found)
        return Tree(treedef, children, paths)

    def _should_open(self, value: Any) -> bool:
        if self._sorts and is_traceable(value):
            return False
        if type(value) in (dict, collections.defaultdict):
            return True
        if is_traceable(value):
            return isinstance(value, Mapping) and _loses_order(value) and _can_rebuild(value)
        if id(value) in self._originals or not _holds(value, self._opens, _MAX_DEPTH):
            return False
        return not isinstance(value, Mapping) or _can_rebuild(value)

    def _entry(self, live: Any) -> Entry:
        entry = super()._entry(live)
        if self._sorts or not isinstance(entry, Object):
            return entry
        order = {name: position for position, name in enumerate(vars(live))}
        attributes = sorted(entry.attributes, key=lambda pair: order.get(pair[0], len(order)))
        return entry._replace(attributes=tuple(attributes))


def _entries(value: Any) -> Mapping[Any, Any]:
    """The values of a mapping, namespace or dataclass by name. Anything else has none."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _holds(container: Any, accepts: Callable[[Any], bool], depth: int) -> bool:
    """Whether `container` holds a value that `accepts` accepts, at most `depth` containers down."""
    if type(container).__module__.startswith("omegaconf"):  # It holds no arrays, and reading a missing value raises.
        return False
    leaves = [leaf for value in _entries(container).values() for leaf in jax.tree.leaves(value)]
    return depth > 0 and any(accepts(leaf) or _holds(leaf, accepts, depth - 1) for leaf in leaves)


def _loses_order(mapping: Mapping[Any, Any]) -> bool:
    """Whether a mapping that is a pytree comes back from JAX with its keys in another order."""
    children, treedef = jax.tree.flatten(mapping, lambda part: part is not mapping)
    return list(jax.tree.unflatten(treedef, children)) != list(mapping)


def _can_rebuild(mapping: Mapping[Any, Any]) -> bool:
    try:
        rebuilt = _Opened(mapping, mapping).layout.build(mapping.values())
    except TypeError:  # Its constructor does not take a dictionary.
        return False
    return list(rebuilt) == list(mapping)
