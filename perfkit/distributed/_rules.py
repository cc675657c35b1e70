"""From sharding rules to a sharding for each leaf of a state."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import layouts
from perfkit.distributed import _annotations, _shardings
from perfkit.distributed._annotations import Annotation, Sightings
from perfkit.distributed._shardings import fit_spec
from perfkit.state import Graph, KeyPath, Level, Slot, is_optax_state, parts_of, path_names, path_text

FSDP_MIN_ELEMENTS = 65_536
Pattern = str | re.Pattern[str]
Rules = Literal["replicated", "fsdp"] | Sequence[tuple[Pattern, PartitionSpec]] | Mapping[str, PartitionSpec] | None
_Pairs = list[tuple[re.Pattern[str], PartitionSpec]]
_EXPECTED = "rules must be None, 'replicated', 'fsdp' or a list of (path regex, PartitionSpec) pairs"


class _Leaf(NamedTuple):
    position: int
    path: KeyPath
    shape: tuple[int, ...]
    within_optimizer: tuple[str, ...] | None  # For optimizer state, the end of the path that its parameter shares.

    @property
    def label(self) -> str:
        return f"state{path_text(self.path)}"

    def spellings(self) -> list[str]:
        """With slashes, with dots and as in Python, with and without its place in a (model, optimizer) tuple."""
        paths = [self.path, self.path[1:]] if self.path and hasattr(self.path[0], "idx") else [self.path]
        names = [path_names(path) for path in paths]
        return [*map("/".join, names), *map(".".join, names), *(path_text(path).lstrip(".") for path in paths)]


def check_rules(rules: Any) -> str | _Pairs | None:
    if rules is None or (isinstance(rules, str) and rules in ("replicated", "fsdp")):
        return rules
    if not isinstance(rules, tuple | list | Mapping):
        raise (ValueError if isinstance(rules, str) else TypeError)(f"{_EXPECTED}, not {rules!r}.")
    pairs = []
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        is_pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], str | re.Pattern) and isinstance(rule[1], PartitionSpec)):
            raise TypeError(f"{_EXPECTED}, but it holds {rule!r}.")
        try:
            pairs.append((re.compile(rule[0]), rule[1]))
        except re.error as error:
            raise ValueError(f"The rule {rule[0]!r} is not a regular expression: {error}.") from None
    return pairs


def resolve_rules(
    graph: Graph, arrays: Sequence[Any], mesh: Mesh, rules: Any, sightings: Sightings = ()
) -> list[NamedSharding]:
    """A sharding for each of `arrays`, which may be abstract, or Python values."""
    rules = check_rules(rules)
    leaves = _leaves(graph, arrays)
    if rules == "replicated":
        specs = {leaf.position: PartitionSpec() for leaf in leaves}
    elif rules == "fsdp":
        specs = {leaf.position: _fsdp(leaf, mesh) for leaf in leaves}
    else:
        annotations = _following_parameters(_annotations.of_arrays(graph, arrays, sightings), leaves)
        specs = _by_path(leaves, annotations, arrays, mesh, rules)
    shardings = {leaf.position: fit_spec(specs[leaf.position], leaf.shape, mesh, leaf.label) for leaf in leaves}
    return [_shardings.in_memory(shardings[n], _shardings.host_memory(array)) for n, array in enumerate(arrays)]


def own_shardings(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """Abstract optimizer state that has none gets its parameter's, as it would have by `zeros_like`."""
    shardings = [_shardings.placement_of(array) for array in arrays]
    if any(shardings):
        for position, parameter in _parameters(_leaves(graph, arrays)).items():
            if shardings[position] is None and isinstance(arrays[position], jax.ShapeDtypeStruct):
                shardings[position] = shardings[parameter.position]
    return shardings


def own_layouts(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """The layout that each of `arrays` has or is annotated with, or None. Rules choose shardings only."""
    found = [layouts.of_leaf(array) for array in arrays]
    if _annotations.name_a_layout(graph):
        for position, annotation in _annotations.of_arrays(graph, arrays).items():
            found[position] = found[position] or annotation.layout(np.ndim(arrays[position]))
    return found


def _following_parameters(annotations: dict[int, Annotation], leaves: list[_Leaf]) -> dict[int, Annotation]:
    """Optimizer state is stacked as its parameter is."""
    found = dict(annotations)
    for position, parameter in _parameters(leaves).items():
        if position in found and parameter.position in found:
            dimensions = found[parameter.position].dimensions
            if len(dimensions) == len(found[position].dimensions):
                found[position] = found[position]._replace(dimensions=dimensions)
    return found


def _leaves(graph: Graph, arrays: Sequence[Any]) -> list[_Leaf]:
    leaves = []
    optimizers: list[KeyPath] = []  # The Optax states that enclose the current part.
    for path, part in parts_of(graph):
        optimizers = [outer for outer in optimizers if path[: len(outer)] == outer]
        if isinstance(part, Level) and is_optax_state(part.cls):
            optimizers.append(path)
        elif type(part) is Slot:
            within = path_names(path[len(optimizers[-1]) + 1 :]) if optimizers else None
            shape = tuple(getattr(arrays[part.position], "shape", ()))
            leaves.append(_Leaf(part.position, path, shape, within))
    return leaves


def _fsdp(leaf: _Leaf, mesh: Mesh) -> PartitionSpec:
    if math.prod(leaf.shape) < FSDP_MIN_ELEMENTS:
        return PartitionSpec()
    axis = "fsdp" if "fsdp" in mesh.axis_names else mesh.axis_names[0]
    dividing = [dimension for dimension, size in enumerate(leaf.shape) if size % mesh.shape[axis] == 0]
    if not dividing:
        raise ValueError(
            f"{leaf.label} has the shape {leaf.shape}, and none of its dimensions divides over the mesh axis "
            f"{axis}={mesh.shape[axis]}. Pad one to a multiple of {mesh.shape[axis]}, or give rules by path."
        )
    return PartitionSpec(*[None] * max(dividing, key=lambda dimension: leaf.shape[dimension]), axis)


def _by_path(
    leaves: list[_Leaf], annotations: dict[int, Annotation], arrays: Sequence[Any], mesh: Mesh, rules: Any
) -> dict[int, PartitionSpec]:
    pairs: _Pairs = rules or []
    matches = _matches(leaves, pairs)
    parameters = _parameters(leaves)

    def own(leaf: _Leaf) -> PartitionSpec | None:
        if leaf.position in annotations:
            return annotations[leaf.position].spec()
        return None if rules else _current_spec(arrays[leaf.position], mesh)

    def spec_of(leaf: _Leaf) -> PartitionSpec:
        matched = matches[leaf.position]
        if (parameter := parameters.get(leaf.position)) is not None:
            inherited = matches[parameter.position]
            # Only a rule that names the optimizer's array and not the parameter sets the two apart.
            if matched and matched[0] not in inherited and matched[0] < min(inherited, default=len(pairs)):
                return pairs[matched[0]][1]
            return spec_of(parameter) if inherited or (spec := own(leaf)) is None else spec
        spec = pairs[matched[0]][1] if matched else own(leaf)
        if spec is None or (leaf.within_optimizer is not None and not _can_split(leaf.shape, spec, mesh)):
            return PartitionSpec()  # Such as Adafactor's row statistics, which have a weight's path but not its shape.
        return spec

    return {leaf.position: spec_of(leaf) for leaf in leaves}


def _matches(leaves: list[_Leaf], pairs: _Pairs) -> dict[int, list[int]]:
    """The numbers of the rules that match each leaf."""
    matches = {}
    for leaf in leaves:
        spellings = leaf.spellings() if pairs else []
        matches[leaf.position] = [n for n, (pattern, _) in enumerate(pairs) if any(map(pattern.search, spellings))]
    used = {number for numbers in matches.values() for number in numbers}
    for number, (pattern, _) in enumerate(pairs):
        if number not in used:
            weights = [leaf for leaf in leaves if leaf.within_optimizer is None and leaf.shape] or leaves
            shown = ", ".join(f"{leaf.spellings()[0]} {leaf.shape}" for leaf in weights[:12])
            raise ValueError(
                f"The rule {pattern.pattern!r} matches none of the state's {len(leaves)} arrays. Their paths are such "
                f"as: {shown}."
            )
    return matches


def _can_split(shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh) -> bool:
    parts = [math.prod(mesh.shape.get(axis, 1) for axis in _shardings.axes_of(entry)) for entry in spec.partitions]
    return len(parts) <= len(shape) and all(size % count == 0 for size, count in zip(shape, parts, strict=False))


def _current_spec(array: Any, mesh: Mesh) -> PartitionSpec | None:
    """How the array is split already, if the mesh has those axes."""
    spec = getattr(_shardings.placement_of(array), "spec", PartitionSpec())
    axes = {axis for entry in spec.partitions for axis in _shardings.axes_of(entry)}
    return spec if axes and axes <= set(mesh.axis_names) else None


def _parameters(leaves: list[_Leaf]) -> dict[int, _Leaf]:
    """For each array of optimizer state, the parameter of its shape whose path ends the same way."""
    by_ending: dict[Any, list[tuple[int, _Leaf]]] = defaultdict(list)
    for order, leaf in enumerate(leaves):
        if leaf.within_optimizer is None and leaf.shape:
            names = path_names(leaf.path)
            for start in range(len(names) + 1):
                by_ending[names[start:], leaf.shape].append((order, leaf))
    found = {}
    for order, leaf in enumerate(leaves):
        if candidates := by_ending.get((leaf.within_optimizer, leaf.shape)):
            # Of two models that are built alike, the one just before the optimizer.
            ranked = [(len(other.path), place > order, abs(order - place)) for place, other in candidates]
            found[leaf.position] = candidates[ranked.index(min(ranked))][1]
    return found
