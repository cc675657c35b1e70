"""The shardings of a step's outputs. Left to the compiler, state drifts, and the second call compiles again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jax.experimental.layout import Format

from perfkit._compat import jaxprs
from perfkit.distributed import _prefixes
from perfkit.state import _changes, _paths
from perfkit.state._call import Call
from perfkit.state._changes import Changes
from perfkit.state._graph import Graph
from perfkit.step import _lineage, _placement
from perfkit.step._placement import Placement
from perfkit.step._specs import Spec
from perfkit.step._subtrees import Subtree, slots_of_variables, subtree


def declared(placement: Placement, graph: Graph, changes: Changes, avals: Sequence[Any]) -> dict[int, Any]:
    """What `out_shardings` says of each output that it names."""
    if placement.outputs is None:
        return {}

    def label(path: _paths.Path) -> str:
        return f"result{_paths.text(path)}"

    parts = _paths.parts(Graph(changes.result, _changes.table_of_outputs(changes, graph)))
    found = {}
    for path, output, entry in _prefixes.spread(placement.outputs, parts, _prefixes.SHARDINGS, "out_shardings", label):
        if entry is not None:
            sharding, layout = _placement.resolve(entry, avals[output].shape, label(path), placement.mesh)
            found[output] = sharding if layout is None else Format(layout, sharding)
    return found


def choose(placement: Placement, call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any) -> list[Any]:
    """A sharding for each output, or None where the compiler may choose."""
    shardings: list[Any] = [None] * len(jaxpr.out_avals)
    if placement.pins_state:
        for output, slot in updated_state(call, specs, changes, jaxpr).items():
            shardings[output] = specs[slot].placement()
    for output, sharding in declared(placement, call.graph, changes, jaxpr.out_avals).items():
        shardings[output] = sharding
    return shardings


def updated_state(call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any) -> dict[int, int]:
    """The input that each output takes the place of."""
    pairs = [*_continued(call, specs, changes, jaxpr), *_changes.replacements(changes, call.graph)]
    return {output: slot for slot, output in pairs if specs[slot].shape == jaxpr.out_avals[output].shape}


def _continued(call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any) -> Iterator[tuple[int, int]]:
    """Pairs of an input and an output, wherever a part of the result is built like a part of the arguments."""
    arguments = subtree(call.graph.root, slots_of_variables(call.graph.table))
    result = subtree(changes.result, slots_of_variables(changes.created, len(call.graph.table)))
    lineages, imposed, avals = _lineage.of_outputs(jaxpr), jaxprs.output_shardings(jaxpr), jaxpr.out_avals
    by_form = defaultdict(list)
    for group in arguments.children:
        for argument in group.children:
            for part in argument.descendants():
                by_form[part.form].append(part)
    continued: set[int] = set()

    def pair(argument: Subtree, returned: Subtree) -> list[tuple[int, int]]:
        pairs = [pair for pair in zip(argument.slots, returned.slots, strict=True) if min(pair) >= 0]
        return pairs if all(specs[slot].shape == avals[output].shape for slot, output in pairs) else []

    def rank(pairs: list[tuple[int, int]]) -> tuple[bool, bool]:
        """A student rather than its teacher, and otherwise the first that nothing continues yet."""
        flows = any((lineage := lineages[output]) and lineage.position == slot for slot, output in pairs)
        return not flows, pairs[0][0] in continued

    def match(returned: Subtree) -> Iterator[tuple[int, int]]:
        if returned.form == "slot" and (output := returned.slots[0]) >= 0:
            # A lone array may be no state at all, so what the code or its type says of it stands.
            is_typed = bool(avals[output].sharding.mesh.explicit_axes)
            if not lineages[output] and (imposed[output] is not None or is_typed):
                return
        candidates = [pairs for argument in by_form[returned.form] if (pairs := pair(argument, returned))]
        if candidates:
            best = min(candidates, key=rank)
            continued.update(slot for slot, _ in best)
            yield from best
        else:
            for child in returned.children:
                yield from match(child)

    return match(result)
