"""A cheap check that NNX objects still have the structure that a walk found.

NNX has no mutation hook and no version counter, so the check compares every attribute by identity.
"""

from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import jax

from perfkit._compat import nnx
from perfkit.state._graph import Cell, Graph, Slot, Walker

_one_level = jax.tree_util.default_registry.flatten_one_level


class Binding:
    """Reads the arrays inside the NNX objects of one call, and of later calls while nothing has changed.

    It holds no reference to the roots: the objects and variables that were passed directly.
    """

    def __init__(self, graph: Graph, walker: Walker) -> None:
        roots = walker.outer_objects
        entries = list(zip(walker.objects, graph.table, strict=True))
        self.inner_objects = walker.objects[roots:]
        self._variables = [live for live, entry in entries[roots:] if isinstance(entry, Cell)]
        self._variable_ids = set(map(id, self._variables))
        self._metadata = [dict(nnx.get_metadata(variable)) for variable in self._variables]
        self._root_metadata = [dict(nnx.get_metadata(live)) for live, entry in entries[:roots] if type(entry) is Cell]

        holders = {
            entry.value.position: live
            for live, entry in entries[roots:]
            if isinstance(entry, Cell) and type(entry.value) is Slot
        }
        self.holders = [
            holders[position] if position in holders else nnx.Constant(walker.arrays[position])
            for position in range(walker.outer_arrays, len(walker.arrays))
        ]
        # Variables that hold a pytree, or something static.
        self._irregular = [
            live for live, entry in entries[roots:] if isinstance(entry, Cell) and type(entry.value) is not Slot
        ]

        self._nodes = [live for live, entry in entries[roots:] if not isinstance(entry, Cell)]
        self._types = list(map(type, self._nodes))
        self._views: list[Any] = [vars(live).values() for live, entry in entries if not isinstance(entry, Cell)]
        self._custom: list[tuple[Any, Any]] = []
        for container in {id(container): container for container in walker.containers}.values():
            if isinstance(container, dict):
                self._views += container.keys(), container.values()
            elif isinstance(container, list | set):
                self._views.append(container)
            elif (level := _one_level(container)) is not None:
                self._custom.append((container, (list(level[0]), level[1])))
        self._sizes = list(map(len, self._views))
        self._contents = [*chain.from_iterable(self._views), *map(nnx.get_value, self._irregular)]

    def holds(self, root_variables: Sequence[Any]) -> bool:
        """Whether a walk would now find the same structure, given the same root objects."""
        contents = chain(chain.from_iterable(self._views), map(nnx.get_value, self._irregular))
        try:
            return (
                list(map(len, self._views)) == self._sizes
                and all(map(is_, contents, self._contents))
                and list(map(nnx.get_metadata, self._variables)) == self._metadata
                and list(map(type, self._nodes)) == self._types
                and all(_is_unchanged(container, *level) for container, level in self._custom)
                and (not root_variables or self._holds_for(root_variables))
            )
        except ValueError:  # Metadata was replaced by an array, whose `==` has no truth value.
            return False

    def _holds_for(self, variables: Sequence[Any]) -> bool:
        ids = set(map(id, variables))
        return (
            len(ids) == len(variables)
            and ids.isdisjoint(self._variable_ids)
            and list(map(nnx.get_metadata, variables)) == self._root_metadata
        )


def _is_unchanged(container: Any, children: list[Any], data: Any) -> bool:
    level: Any = _one_level(container)
    now = list(level[0])
    return len(now) == len(children) and all(map(is_, now, children)) and (level[1] is data or level[1] == data)
