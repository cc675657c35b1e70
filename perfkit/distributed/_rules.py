"""From what the user says about sharding to a sharding for each array. There are two ways to say it.

Rules (`resolve_rules`) are `"replicated"`, `"fsdp"` or patterns of paths, with Flax's annotations for what no pattern
matches. Optimizer state follows its parameter.

A pytree prefix (`spread_prefix`) is what `in_shardings` and `in_specs` take. It is matched by the names in a path, so
that one prefix serves a module, its `nnx.State` and a filtered Equinox model alike.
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
SPEC_ENTRIES = (PartitionSpec,)
SHARDING_ENTRIES = (PartitionSpec, Sharding, Format)
_EXPECTED = "rules must be None, 'replicated', 'fsdp' or a list of (path regex, PartitionSpec) pairs"
Pattern = str | re.Pattern[str]
Rules = Literal["replicated", "fsdp"] | Sequence[tuple[Pattern, PartitionSpec]] | Mapping[str, PartitionSpec] | None
_Pairs = list[tuple[re.Pattern[str], PartitionSpec]]


class _Leaf(NamedTuple):
    """One array of a state."""

    position: int
    path: KeyPath
    shape: tuple[int, ...]
    within_optimizer: tuple[str, ...] | None  # For optimizer state, the end of the path that its parameter shares.

    @property
    def label(self) -> str:
        return f"state{path_text(self.path)}"

    def spellings(self) -> list[str]:
        """The texts that a rule may match.

        They are the path with slashes, with dots and as in Python, each with and without its place in a
        (model, optimizer) tuple.
        """
        paths = [self.path]
        if self.path and hasattr(self.path[0], "idx"):
            paths.append(self.path[1:])
        names = [path_names(path) for path in paths]
        as_in_python = [path_text(path).lstrip(".") for path in paths]
        return [*map("/".join, names), *map(".".join, names), *as_in_python]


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


def check_rules(rules: Any) -> str | _Pairs | None:
    """Validate `rules`, and return them with their patterns compiled."""
    if rules is None:
        return None
    if isinstance(rules, str):
        if rules not in ("replicated", "fsdp"):
            raise ValueError(f"{_EXPECTED}, not {rules!r}.")
        return rules
    if isinstance(rules, Mapping):
        return [_compile_rule(rule) for rule in rules.items()]
    if isinstance(rules, tuple | list):
        return [_compile_rule(rule) for rule in rules]
    raise TypeError(f"{_EXPECTED}, not {rules!r}.")


def _compile_rule(rule: Any) -> tuple[re.Pattern[str], PartitionSpec]:
    is_pair = isinstance(rule, tuple | list) and len(rule) == 2
    if not (is_pair and isinstance(rule[0], str | re.Pattern) and isinstance(rule[1], PartitionSpec)):
        raise TypeError(f"{_EXPECTED}, but it holds {rule!r}.")
    pattern, spec = rule
    try:
        return re.compile(pattern), spec
    except re.error as error:
        raise ValueError(f"The rule {pattern!r} is not a regular expression: {error}.") from None


def own_shardings(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """The sharding that each of `arrays` has already, or None.

    Abstract optimizer state that has none gets its parameter's, as it would have by `zeros_like`.
    """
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
            if found[position] is None:
                found[position] = annotation.layout(np.ndim(arrays[position]))
    return found


def _following_parameters(annotations: dict[int, Annotation], leaves: list[_Leaf]) -> dict[int, Annotation]:
    """`annotations`, with those of optimizer state describing the same dimensions as their parameters'."""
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
            within = None
            if optimizers:
                within = path_names(path[len(optimizers[-1]) + 1 :])
            shape = tuple(getattr(arrays[part.position], "shape", ()))
            leaves.append(_Leaf(part.position, path, shape, within))
    return leaves


def _fsdp(leaf: _Leaf, mesh: Mesh) -> PartitionSpec:
    """Split a large array along its longest dimension that divides evenly."""
    if math.prod(leaf.shape) < FSDP_MIN_ELEMENTS:
        return PartitionSpec()
    axis = "fsdp" if "fsdp" in mesh.axis_names else mesh.axis_names[0]
    dividing = [dimension for dimension, size in enumerate(leaf.shape) if size % mesh.shape[axis] == 0]
    if not dividing:
        raise ValueError(
            f"{leaf.label} has the shape {leaf.shape}, and none of its dimensions divides over the mesh axis "
            f"{axis}={mesh.shape[axis]}. Pad one to a multiple of {mesh.shape[axis]}, or give rules by path."
        )
    longest = max(dividing, key=lambda dimension: leaf.shape[dimension])
    whole = [None] * longest
    return PartitionSpec(*whole, axis)


def _by_path(
    leaves: list[_Leaf], annotations: dict[int, Annotation], arrays: Sequence[Any], mesh: Mesh, rules: Any
) -> dict[int, PartitionSpec]:
    """The spec of each leaf, by position: from the first rule that matches, else from its annotation."""
    pairs: _Pairs = rules or []
    matches = _matches(leaves, pairs)
    parameters = _parameters(leaves)

    def own_spec(leaf: _Leaf) -> PartitionSpec | None:
        if leaf.position in annotations:
            return annotations[leaf.position].spec()
        if pairs:
            return None
        return _current_spec(arrays[leaf.position], mesh)

    def spec_of(leaf: _Leaf) -> PartitionSpec:
        if leaf.position in parameters:
            return spec_of_optimizer_state(leaf, parameters[leaf.position])
        matched = matches[leaf.position]
        spec = pairs[matched[0]][1] if matched else own_spec(leaf)
        if spec is None:
            return PartitionSpec()
        if leaf.within_optimizer is not None and not _can_split(leaf.shape, spec, mesh):
            return PartitionSpec()  # Such as Adafactor's row statistics, which have a weight's path but not its shape.
        return spec

    def spec_of_optimizer_state(leaf: _Leaf, parameter: _Leaf) -> PartitionSpec:
        matched = matches[leaf.position]
        inherited = matches[parameter.position]
        # Only a rule that names the optimizer's array, ahead of any that names the parameter, sets the two apart.
        if matched and (not inherited or matched[0] < inherited[0]):
            return pairs[matched[0]][1]
        if not inherited:
            spec = own_spec(leaf)
            if spec is not None:
                return spec
        return spec_of(parameter)

    return {leaf.position: spec_of(leaf) for leaf in leaves}


def _matches(leaves: list[_Leaf], pairs: _Pairs) -> dict[int, list[int]]:
    """The numbers of the rules that match each leaf, in order. A rule that matches none is an error."""
    if not pairs:
        return {leaf.position: [] for leaf in leaves}
    matches = {}
    for leaf in leaves:
        spellings = leaf.spellings()
        matches[leaf.position] = [n for n, (pattern, _) in enumerate(pairs) if any(map(pattern.search, spellings))]
    used = set(itertools.chain.from_iterable(matches.values()))
    for number, (pattern, _) in enumerate(pairs):
        if number not in used:
            weights = [leaf for leaf in leaves if leaf.within_optimizer is None and leaf.shape]
            examples = weights or leaves
            shown = ", ".join(f"{leaf.spellings()[0]} {leaf.shape}" for leaf in examples[:12])
            raise ValueError(
                f"The rule {pattern.pattern!r} matches none of the state's {len(leaves)} arrays. Their paths are such "
                f"as: {shown}."
            )
    return matches


def _can_split(shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh) -> bool:
    if len(spec.partitions) > len(shape):
        return False
    for size, entry in zip(shape, spec.partitions, strict=False):
        pieces = math.prod(mesh.shape.get(axis, 1) for axis in _shardings.axes_of(entry))
        if size % pieces:
            return False
    return True


def _current_spec(array: Any, mesh: Mesh) -> PartitionSpec | None:
    """How the array is split already, if the mesh has those axes."""
    spec = getattr(_shardings.placement_of(array), "spec", PartitionSpec())
    axes = set(_shardings.named_axes(spec))
    if axes and axes <= set(mesh.axis_names):
        return spec
    return None


def _parameters(leaves: list[_Leaf]) -> dict[int, _Leaf]:
    """For each array of optimizer state, the parameter of its shape whose path ends the same way."""
    by_ending: dict[Any, list[tuple[int, _Leaf]]] = defaultdict(list)
    for order, leaf in enumerate(leaves):
        if leaf.within_optimizer is None:
            names = path_names(leaf.path)
            # A scalar needs a name in common, or an optimizer's count would follow any scalar.
            for start in range(len(names) + bool(leaf.shape)):
                by_ending[names[start:], leaf.shape].append((order, leaf))
    found = {}
    for order, leaf in enumerate(leaves):
        candidates = by_ending.get((leaf.within_optimizer, leaf.shape))
        if candidates:
            # The shortest path wins. Of two models that are built alike, take the one just before the optimizer.
            ranked = [(len(other.path), place > order, abs(order - place)) for place, other in candidates]
            found[leaf.position] = candidates[ranked.index(min(ranked))][1]
    return found


def prefix_entries(prefix: Any) -> dict[tuple[str, ...], Any]:
    """The entries of a pytree prefix, by the names in their paths."""
    entries = {}
    for path, entry in jax.tree.leaves_with_path(prefix, _is_entry):
        if KINDS[type(entry)] is Kind.VARIABLE:
            entry = nnx.get_value(entry)
        entries[path_names(path)] = entry
    return entries


def spread_prefix(
    prefix: Any,
    parts: Iterable[tuple[KeyPath, Part]],
    kinds: tuple[type, ...],
    option: str,
    label: Callable[[KeyPath], str],
) -> Iterator[tuple[KeyPath, int, Any]]:
    """Yield the path, the position and the entry of `prefix` for each slot among `parts`.

    An entry is None, or one of `kinds`. Errors call the prefix `option`, and name a path by `label`.
    """
    table = prefix_entries(prefix)
    unused = {names for names, entry in table.items() if entry is not None}
    cell: Cell | None = None  # The latest NNX variable among the parts.
    cell_path: KeyPath = ()
    for path, part in parts:
        names = path_names(path)
        unused.discard(names)
        if isinstance(part, Alias):
            unused = {other for other in unused if other[: len(names)] != names}
        elif isinstance(part, Cell):
            cell = part
            cell_path = path
        elif type(part) is Slot:
            depth = next((n for n in range(len(names) + 1) if names[:n] in table), None)
            if depth is None:
                raise ValueError(f"{option} has no entry for {label(path)}. Give it the same structure, or a prefix.")
            entry = table[names[:depth]]
            if nnx.is_state_sharding(entry):
                variable = None
                if cell is not None and path[: len(cell_path)] == cell_path:
                    variable = nnx.empty_variable(cell.cls, dict(cell.metadata.value))
                entry = entry.map_prefix(tuple(map(_nnx_key, names[depth:])), variable)
            if entry is not None and not isinstance(entry, kinds):
                allowed = "PartitionSpec or Sharding" if Sharding in kinds else "PartitionSpec"
                raise TypeError(f"{option} gives {label(path)} {entry!r}, which is not a {allowed}.")
            yield path, part.position, entry
    if unused:
        raise ValueError(f"{option} has an entry at {'/'.join(min(unused))}, where {label(())} has nothing.")


def _nnx_key(name: str) -> str | int:
    """One name of a path, as NNX's filters see it."""
    if name.isdecimal():
        return int(name)
    return name


def spread_over_arguments(
    prefix: Any, call: Call, static: Container[int | str], kinds: tuple[type, ...], option: str
) -> Iterator[tuple[KeyPath, int, Any]]:
    """`spread_prefix` for the arguments of a call.

    A tuple or list has an entry for each argument, or, as in JAX, for each that is not `static`.
    """
    keys = call.positional_keys()
    if type(prefix) not in (tuple, list):
        by_key = dict.fromkeys(keys, prefix)
    else:
        if len(prefix) != len(keys):
            keys = [key for key in keys if key not in static]
        if len(prefix) != len(keys):
            raise ValueError(f"{option} has {len(prefix)} entries, but the call has {len(keys)} arguments.")
        by_key = dict(zip(keys, prefix, strict=True))
    # The first two keys of a path choose between args and kwargs, and then the argument.
    for start, found in itertools.groupby(call.parts, lambda found: found[0][:2]):
        if len(start) == 2:
            parts = [(path[2:], part) for path, part in found]
            label = functools.partial(_label_within, call, start)
            for path, position, entry in spread_prefix(by_key.get(argument_of(start)), parts, kinds, option, label):
                yield (*start, *path), position, entry


def _is_entry(value: Any) -> bool:
    is_variable = KINDS[type(value)] is Kind.VARIABLE
    return value is None or isinstance(value, SHARDING_ENTRIES) or is_variable or nnx.is_state_sharding(value)


def _label_within(call: Call, start: KeyPath, path: KeyPath) -> str:
    return call.label((*start, *path))
