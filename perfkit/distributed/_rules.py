"""From sharding rules to a sharding for each leaf of a state.

Spreading a pytree prefix of shardings or specs over the arrays of a graph, by name.

Names let one prefix serve every spelling: a module, its `nnx.State`, or a filtered Equinox model.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from perfkit._compat import layouts, nnx
from perfkit.distributed import _shardings
from perfkit.distributed._annotations import Annotation, Sightings, annotates_a_layout, find_annotations
from perfkit.distributed._shardings import fit_spec
from perfkit.state import (
    KINDS,
    Alias,
    Call,
    Cell,
    Graph,
    KeyPath,
    Kind,
    Level,
    Part,
    Slot,
    argument_of,
    is_optax_state,
    parts_of,
    path_names,
    path_text,
)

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
        annotations = _following_parameters(find_annotations(graph, arrays, sightings), leaves)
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
    if annotates_a_layout(graph):
        for position, annotation in find_annotations(graph, arrays).items():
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


SPEC_ENTRIES = (PartitionSpec,)
SHARDING_ENTRIES = (PartitionSpec, Sharding, Format)


def _is_entry(value: Any) -> bool:
    is_variable = KINDS[type(value)] is Kind.VARIABLE
    return value is None or isinstance(value, SHARDING_ENTRIES) or is_variable or nnx.is_state_sharding(value)


def prefix_entries(prefix: Any) -> dict[tuple[str, ...], Any]:
    return {
        path_names(path): nnx.get_value(entry) if KINDS[type(entry)] is Kind.VARIABLE else entry
        for path, entry in jax.tree.leaves_with_path(prefix, _is_entry)
    }


def spread_prefix(
    prefix: Any,
    parts: Iterable[tuple[KeyPath, Part]],
    kinds: tuple[type, ...],
    option: str,
    label: Callable[[KeyPath], str],
) -> Iterator[tuple[KeyPath, int, Any]]:
    """The path, position and entry of each slot. An entry is None, or one of `kinds`."""
    table = prefix_entries(prefix)
    unused = {names for names, entry in table.items() if entry is not None}
    cell: tuple[KeyPath, Cell] | None = None
    for path, part in parts:
        names = path_names(path)
        unused.discard(names)
        if isinstance(part, Alias):
            unused = {other for other in unused if other[: len(names)] != names}
        elif isinstance(part, Cell):
            cell = path, part
        elif type(part) is Slot:
            depth = next((n for n in range(len(names) + 1) if names[:n] in table), None)
            if depth is None:
                raise ValueError(f"{option} has no entry for {label(path)}. Give it the same structure, or a prefix.")
            entry = table[names[:depth]]
            if nnx.is_state_sharding(entry):
                holder = cell[1] if cell and path[: len(cell[0])] == cell[0] else None
                variable = holder and nnx.empty_variable(holder.cls, dict(holder.metadata.value))
                entry = entry.map_prefix(tuple(int(n) if n.isdecimal() else n for n in names[depth:]), variable)
            if entry is not None and not isinstance(entry, kinds):
                allowed = "PartitionSpec or Sharding" if Sharding in kinds else "PartitionSpec"
                raise TypeError(f"{option} gives {label(path)} {entry!r}, which is not a {allowed}.")
            yield path, part.position, entry
    if unused:
        raise ValueError(f"{option} has an entry at {'/'.join(min(unused))}, where {label(())} has nothing.")


def spread_over_arguments(
    prefix: Any, call: Call, static: Container[int | str], kinds: tuple[type, ...], option: str
) -> Iterator[tuple[KeyPath, int, Any]]:
    """`spread` for a call. A sequence has an entry for each argument, or, as in JAX, for each that is not `static`."""
    keys = call.positional_keys()
    if type(prefix) not in (tuple, list):
        by_key = dict.fromkeys(keys, prefix)
    else:
        keys = keys if len(prefix) == len(keys) else [key for key in keys if key not in static]
        if len(prefix) != len(keys):
            raise ValueError(f"{option} has {len(prefix)} entries, but the call has {len(keys)} arguments.")
        by_key = dict(zip(keys, prefix, strict=True))
    for start, found in itertools.groupby(call.parts, lambda found: found[0][:2]):
        if len(start) == 2:
            parts = [(path[2:], part) for path, part in found]
            label = functools.partial(_label_within, call, start)
            for path, position, entry in spread_prefix(by_key.get(argument_of(start)), parts, kinds, option, label):
                yield (*start, *path), position, entry


def _label_within(call: Call, start: KeyPath, path: KeyPath) -> str:
    return call.label((*start, *path))
