"""A cheap check that NNX objects still have the structure that a walk found.

NNX has no mutation hook and no version counter, so the check compares every attribute by identity.
"""

import gc
from collections.abc import Sequence
from itertools import chain, starmap
from typing import Any

import jax

from perfkit._compat import memory, nnx
from perfkit.state._graph import Cell, Graph, Node, Object, Ref, Slot, Walker, leaves_in
from perfkit.state._kinds import is_namespace

_one_level = jax.tree_util.default_registry.flatten_one_level

# A registered pytree node, its children and its static data. It is a plain tuple, which `starmap` passes on without
# copying it in every call.
_CustomNode = tuple[Any, list[Any], Any]


class Binding:
    """Reads the arrays inside the NNX objects of one call, and of later calls while nothing has changed.

    It holds no reference to the roots: the objects and variables that were passed directly. It still
    keeps one alive if `reaches_a_root`, because another object refers to it.
    """

    def __init__(self, graph: Graph, walker: Walker) -> None:
        root_count = walker.outer_objects
        entries = list(zip(walker.objects, graph.table, strict=True))
        roots = entries[:root_count]
        cells = [(live, entry.value) for live, entry in entries[root_count:] if isinstance(entry, Cell)]
        self.inner_objects = walker.objects[root_count:]
        self.reaches_a_root = _refers_to_a_root(graph, root_count)
        self._holders = _holders(cells, walker)

        self._variables = [variable for variable, _ in cells]
        self._variable_ids = set(map(id, self._variables))
        self._irregular = [variable for variable, value in cells if type(value) is not Slot]  # Not just one array.
        self._root_metadata = [dict(nnx.get_metadata(live)) for live, entry in roots if type(entry) is Cell]

        containers, states = _containers(walker)
        self._sized = [container for container in containers if isinstance(container, dict | list | set)]
        self._sizes = list(map(len, self._sized))
        self._custom = _custom_nodes(containers)
        dicts = [container for container in self._sized if isinstance(container, dict)]
        # From Python 3.13, the collector finds nothing in a dictionary whose values an instance stores.
        self._opaque_dicts = [table for table in dicts if len(gc.get_referents(table)) < len(table)]

        objects = [live for live, entry in entries if type(entry) is Object]
        root_objects = [live for live, entry in roots if type(entry) is Object]
        # Values alone do not show a renamed key. Renaming an attribute that Flax has marked replaces the
        # marks, and the metadata that every variable has cannot be renamed.
        self._keyed = [
            *(vars(live) for live in objects if not nnx.marks_data(live)),
            *dicts,
            *filter(nnx.unusual_metadata, nnx.metadata(self._variables)),
        ]
        self._keys = list(chain.from_iterable(self._keyed))

        self._traversed = (
            *objects[len(root_objects) :],
            *map(vars, objects),
            *nnx.metadata(self._variables),
            *self._sized,
            *filter(is_namespace, containers),
            *states,
            *map(vars, states),
        )
        self._contents = self._read(root_objects)  # Held, so that nothing else can take their addresses.
        self._identities = memory.identities(self._contents)

    def _read(self, root_objects: Sequence[Any]) -> list[Any]:
        # The collector's traversal lists each object's class and each container's items in one C call,
        # several times faster than iterating over them.
        contents = gc.get_referents(*self._traversed)
        contents += gc.get_referents(*root_objects)
        contents += chain.from_iterable(map(dict.values, self._opaque_dicts))
        contents += nnx.metadata(self._variables)
        contents += nnx.values(self._irregular)
        return contents

    def arrays(self, root_objects: Sequence[Any], root_variables: Sequence[Any]) -> list[Any] | None:
        """The arrays within the objects, or None if a walk of these roots would now find another structure."""
        try:
            is_unchanged = (
                memory.identities(self._read(root_objects)) == self._identities
                and list(chain.from_iterable(self._keyed)) == self._keys
                and list(map(len, self._sized)) == self._sizes
                and all(starmap(_is_unchanged, self._custom))
                and (not root_variables or self._holds_for(root_variables))
            )
        except ValueError:  # Metadata was replaced by an array, whose `==` has no truth value.
            return None
        if is_unchanged:
            return nnx.values(self._holders)
        return None

    def _holds_for(self, variables: Sequence[Any]) -> bool:
        """Whether root variables are distinct, held by none of the objects, and have the metadata they had."""
        ids = set(map(id, variables))
        return (
            len(ids) == len(variables)
            and ids.isdisjoint(self._variable_ids)
            and nnx.metadata(variables) == self._root_metadata
        )


def _refers_to_a_root(graph: Graph, root_count: int) -> bool:
    nodes = chain.from_iterable(map(leaves_in, graph.table))
    return any(type(node) is Ref and node.position < root_count for node in nodes)


def _holders(cells: list[tuple[Any, Node]], walker: Walker) -> list[Any]:
    """For each array within the objects, its variable, or a stand-in for one if an attribute holds it directly."""
    variables = {value.position: variable for variable, value in cells if type(value) is Slot}
    holders = []
    for position in range(walker.outer_arrays, len(walker.arrays)):
        if position in variables:
            holders.append(variables[position])
        else:
            holders.append(nnx.Constant(walker.arrays[position]))
    return holders


def _containers(walker: Walker) -> tuple[list[Any], list[Any]]:
    """The distinct mutable containers to watch, and the `nnx.State`s that some of them stand for."""
    containers = []
    states = []
    distinct = {id(container): container for container in walker.containers}
    for container in distinct.values():
        # Flattening an optimizer's `nnx.State` would sort it in every call, so its dictionary is watched instead.
        if nnx.is_state(container):
            states.append(container)
            containers.append(nnx.entries_of(container))
        else:
            containers.append(container)
    return containers, states


def _custom_nodes(containers: list[Any]) -> list[_CustomNode]:
    nodes = []
    for container in containers:
        if isinstance(container, dict | list | set):
            continue
        level = _one_level(container)
        if level is not None:
            children, data = level
            nodes.append((container, list(children), data))
    return nodes


def _is_unchanged(container: Any, children: list[Any], data: Any) -> bool:
    level: Any = _one_level(container)
    children_now, data_now = level
    if memory.identities(list(children_now)) != memory.identities(children):
        return False
    return data_now is data or data_now == data
