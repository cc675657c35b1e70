"""Flax's sharding annotations, and the dimensions of its array that each one describes.

An annotation with too few entries has two meanings. Flax applies it to the first dimensions of the array that the
layer makes. If `vmap` or `scan` then stacks that layer, those are the last dimensions, and unless the transformation
was given metadata, nothing records that it did. So the stack is inferred from the state, unless the function that
made the state was watched.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.experimental.layout import Layout
from jax.sharding import PartitionSpec

from perfkit._compat import annotations, treedefs
from perfkit._compat.annotations import Written
from perfkit.distributed import _shardings
from perfkit.state import Cell, Graph, KeyPath, Level, Object, Slot, Static, parts_of, path_names

# The text of each annotation that a function applied, and the shape that it applied it to.
Sightings = Collection[tuple[str, tuple[int, ...]]]


class Annotation(NamedTuple):
    """A sharding annotation, with the dimensions of its array that it describes."""

    written: Written
    dimensions: tuple[int, ...]  # The dimension that each entry of the spec describes.

    def spec(self) -> PartitionSpec:
        """The spec for the whole array."""
        entries = dict(zip(self.dimensions, self.written.spec.partitions, strict=True))
        partitions = [entries.get(dimension) for dimension in range(max(entries, default=-1) + 1)]
        return self.written.spec.update(partitions=partitions)

    def layout(self, rank: int) -> Any:
        """The layout for an array with `rank` dimensions, or None.

        A layout names every dimension of one layer, so any others are those of a stack. They come first.
        """
        layout = self.written.layout
        if layout is None or len(layout.major_to_minor) > rank:
            return None
        depth = rank - len(layout.major_to_minor)
        if depth == 0:
            return layout
        return Layout((*range(depth), *(depth + dimension for dimension in layout.major_to_minor)))


class _Variable(NamedTuple):
    """An array in an NNX variable or a Linen box, or one beside them."""

    position: int
    path: KeyPath  # Of the variable or box.
    shape: tuple[int, ...]
    written: Written | None
    rank: int | None  # Its number of dimensions in one layer, if that is known.


def find_annotations(graph: Graph, arrays: Sequence[Any], sightings: Sightings = ()) -> dict[int, Annotation]:
    """The annotation of each of `arrays` that has one, by position."""
    variables = _variables(graph, arrays, sightings)
    stacks = _Stacks(variables)
    found = {}
    for variable in variables:
        if variable.written is None:
            continue
        count = len(variable.written.spec)
        dimensions = tuple(range(count))
        if count < len(variable.shape):
            depth = stacks.depth(variable)
            inferred = tuple(range(depth, depth + count))
            dimensions = _as_placed(variable.written.spec, arrays[variable.position], inferred)
        found[variable.position] = Annotation(variable.written, dimensions)
    return found


def annotates_a_layout(graph: Graph) -> bool:
    """Whether any NNX variable in `graph` is annotated with a layout."""
    cells = (entry for entry in graph.table if isinstance(entry, Cell))
    return any(annotations.names_a_layout(dict(cell.metadata.value)) for cell in cells)


def _variables(graph: Graph, arrays: Sequence[Any], sightings: Sightings) -> list[_Variable]:
    variables = []
    ranks: dict[tuple[str, ...], int] = {}
    holder: KeyPath | None = None  # The variable or box that encloses the current part.
    written = None
    for path, part in parts_of(graph):
        if holder is not None and path[: len(holder)] != holder:
            holder = None
            written = None
        if isinstance(part, Object):
            statics = {name: node.value for name, node in part.attributes if isinstance(node, Static)}
            for name, count in annotations.ranks_in_layer(part.cls, statics).items():
                ranks[*path_names(path), name] = count
        elif isinstance(part, Cell):
            holder = path
            written = annotations.of_variable(dict(part.metadata.value))
        elif isinstance(part, Level) and annotations.is_box_type(part.cls):
            holder = path
            written = annotations.of_box(treedefs.assemble(part.cls, part.data, [None] * part.size))
        elif type(part) is Slot:
            shape = tuple(getattr(arrays[part.position], "shape", ()))
            own_path = path if holder is None else holder
            rank = ranks.get(path_names(own_path))
            if not rank:
                rank = _sighted_rank(written, shape, sightings)
            variables.append(_Variable(part.position, own_path, shape, written, rank))
    return variables


def _sighted_rank(written: Written | None, shape: tuple[int, ...], sightings: Sightings) -> int | None:
    """The rank of the array that the annotation was seen applied to, if just one ending of `shape` fits."""
    if written is None:
        return None
    ranks = [len(shape) - depth for depth in range(len(shape)) if (written.text, shape[depth:]) in sightings]
    if len(ranks) == 1:
        return ranks[0]
    return None


def _as_placed(spec: PartitionSpec, array: Any, inferred: tuple[int, ...]) -> tuple[int, ...]:
    """The dimensions that `spec` describes: those along which Flax has split the array, else `inferred`."""
    placed = getattr(_shardings.placement_of(array), "spec", PartitionSpec())
    held = dict(enumerate(map(_shardings.axes_of, placed.partitions)))
    wanted = [_shardings.axes_of(entry) for entry in spec.partitions]
    for dimensions in (inferred, *itertools.combinations(range(len(array.shape)), len(wanted))):
        if all(held.get(dimension) == axes for dimension, axes in zip(dimensions, wanted, strict=True) if axes):
            return dimensions
    return inferred


class _Stacks:
    """Infers how many leading dimensions a variable has from being stacked."""

    def __init__(self, variables: list[_Variable]) -> None:
        self._variables = variables
        self._below: dict[KeyPath, list[_Variable]] = {}

    def depth(self, variable: _Variable) -> int:
        """The number of stacked dimensions of a variable whose annotation has too few entries."""
        own = self._shown_by(variable)
        if own is not None:
            return min(own, _missing_entries(variable))
        # A single entry is also the usual way to split the rows of a matrix, so the layers around it decide.
        for group in self._groups_around(variable):
            depths = [depth for depth in map(self._shown_by, group) if depth is not None]
            if not depths:
                continue
            if min(depths) > 0 and _start_alike(group, min(depths)):
                return _missing_entries(variable)
            return 0
        return 0

    def _shown_by(self, variable: _Variable) -> int | None:
        """The depth, if the variable's own layer shows it."""
        if variable.rank is not None:
            return max(len(variable.shape) - variable.rank, 0)
        missing = _missing_entries(variable)
        if variable.written is None or len(variable.written.spec) < 2 or missing <= 0:
            return None
        groups = self._groups_around(variable) or [[variable]]
        layer = groups[0]
        if variable.written.is_linen:  # Linen's attention gives one annotation to kernels of more dimensions.
            layer = next((group for group in groups if len(group) > 1), layer)
        if _start_alike(layer, missing):
            return missing
        return 0

    def _groups_around(self, variable: _Variable) -> list[list[_Variable]]:
        """The arrays in each container that encloses it, from the inside out."""
        if not self._below:
            below = defaultdict(list)
            for other in self._variables:
                if other.shape:  # Counters and keys often stay out of a stack.
                    for length in range(len(other.path)):
                        below[other.path[:length]].append(other)
            self._below = dict(below)
        return [self._below[variable.path[:length]] for length in reversed(range(len(variable.path)))]


def _missing_entries(variable: _Variable) -> int:
    """How many more dimensions the array has than its annotation has entries."""
    if variable.written is None:
        return 0
    return len(variable.shape) - len(variable.written.spec)


def _start_alike(group: list[_Variable], depth: int) -> bool:
    """Whether all have the same first `depth` dimensions, as the arrays of one stack do."""
    return len({variable.shape[:depth] for variable in group}) == 1
