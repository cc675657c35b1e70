"""Choosing which inputs an executable may overwrite: `choose_donation`.

By default those are the arrays of the NNX variables that the step replaces, and the parameters and Optax state that a
functional training step returns updated. To find the latter, arguments and result are compared as `Subtree`s, and the
jaxpr's data flow tells new parameters from anything else of their shape.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from perfkit._compat import jaxprs
from perfkit.compiler import Donation, Lineage, Spec, Trace, output_distances, output_lineages
from perfkit.state import (
    Call,
    Cell,
    Changes,
    Entry,
    Graph,
    Node,
    Ref,
    Slot,
    Tree,
    argument_of,
    is_optax_state,
    leaves_in,
    leaves_of,
)
from perfkit.step._step import Donated, Offer

_NO_ARRAY = -1


def choose_donation(
    call: Call, specs: Sequence[Spec], trace: Trace, jaxpr: Any, donate: Donated, bound: int
) -> Donation:
    """What to donate, as the option `donate` allows.

    The first `bound` arguments belong to the wrapper, and are kept.
    """
    changes = trace.changes
    outputs = [(aval.shape, aval.dtype) for aval in jaxpr.out_avals]
    # Keys are tiny, and several key arrays can wrap one buffer.
    inputs = [None if _is_key(spec) else (spec.shape, spec.dtype) for spec in specs]
    held = slots_of_variables(call.graph.table)
    written = [held[position] for position in changes.written]
    variables = {slot for slot, output in zip(written, outputs, strict=False) if inputs[slot] == output}
    needed = _still_needed(call.graph, changes)
    arguments = subtree(call.graph.root, {position: slot for position, slot in held.items() if position not in needed})

    def reusable(slots: set[int]) -> set[int]:
        lineages = output_lineages(jaxpr)[len(written) :]
        return _reusable(slots.intersection(arguments.slots), inputs, outputs[len(written) :], lineages)

    successors = {}
    if trace.is_training:
        result = subtree(changes.result, slots_of_variables(changes.created, len(call.graph.table)))
        lineages = output_lineages(jaxpr)
        for slot, output in _replaced(arguments, result, jaxpr, lineages, bound):
            if min(slot, output) >= 0 and inputs[slot] == outputs[output] and lineages[output] != (slot, False):
                successors[slot] = output

    if donate is None:
        plain = set(successors)
    elif isinstance(donate, Offer):
        variables -= donate.withheld(call, bound)
        plain = reusable(donate.inputs(call, specs, bound))
    else:
        selected = {slot for path, slot in call.slots() if donate.includes(argument_of(path), call.count)}
        variables &= selected
        plain = selected.intersection(arguments.slots)

    variables.difference_update(changes.forwarded)
    plain.difference_update(changes.forwarded)
    is_asked_for = donate is not None
    if not is_asked_for and (variables or plain) and jaxprs.calls_back(jaxpr):
        return Donation(is_withheld=True)
    pairs = tuple(sorted((slot, output) for slot, output in successors.items() if slot in plain))
    return Donation(tuple(sorted(variables)), tuple(sorted(plain)), pairs, is_asked_for)


def is_training_step(arguments: Graph, result: Graph) -> bool:
    """Whether the function takes an Optax state and returns one."""
    taken = {state.form for state in subtree(arguments.root, {}).optax_states()}
    returned = {state.form for state in subtree(result.root, {}).optax_states()}
    return not taken.isdisjoint(returned)


class Subtree(NamedTuple):
    """A part of the arguments or of the result, as nested containers."""

    form: Hashable  # Equal for subtrees with the same containers.
    slots: tuple[int, ...]
    cls: type | None
    children: tuple["Subtree", ...]

    def descendants(self) -> Iterator["Subtree"]:
        yield self
        for child in self.children:
            yield from child.descendants()

    def is_optax_state(self) -> bool:
        return is_optax_state(self.cls)

    def optax_states(self) -> Iterator["Subtree"]:
        if self.is_optax_state():
            yield self
        else:
            for child in self.children:
                yield from child.optax_states()


def subtree(node: Node, variables: Mapping[int, int]) -> Subtree:
    """`variables` gives the slots of the NNX variables that count as plain leaves, as in an `nnx.State`."""
    if isinstance(node, Tree):
        return _level(node.treedef, iter(node.leaves), variables)
    if isinstance(node, Ref):
        return Subtree("ref", (variables.get(node.position, _NO_ARRAY),), None, ())
    if isinstance(node, Slot):
        return Subtree("slot", (node.position,), None, ())
    return Subtree("static", (), None, ())


def _level(treedef: Any, leaves: Iterator[Node], variables: Mapping[int, int]) -> Subtree:
    node_data = treedef.node_data()
    if node_data is None:
        return subtree(next(leaves), variables)
    cls = node_data[0]
    children = tuple([_level(child, leaves, variables) for child in treedef.children()])
    slots = tuple([slot for child in children for slot in child.slots])
    return Subtree(hash((cls, *(child.form for child in children))), slots, cls, children)


def slots_of_variables(entries: Sequence[Entry], first: int = 0) -> dict[int, int]:
    """The array of each variable that holds just one, by its position among `entries`, which start at `first`."""
    cells = {position: entry.value for position, entry in enumerate(entries, first) if isinstance(entry, Cell)}
    return {position: value.position for position, value in cells.items() if type(value) is Slot}


def _is_key(spec: Spec) -> bool:
    return jax.dtypes.issubdtype(spec.dtype, jax.dtypes.extended)


def _reusable(
    slots: set[int], inputs: Sequence[Any], outputs: Sequence[Any], lineages: Sequence[Lineage | None]
) -> set[int]:
    """One input for each output of its type: the one that it updates, or else the first."""
    free = Counter(outputs)
    chosen = set()
    updated = {lineage.position for lineage in lineages if lineage and lineage.is_updated}
    for slot in sorted(slots, key=lambda slot: (slot not in updated, slot)):
        if free[inputs[slot]]:
            free[inputs[slot]] -= 1
            chosen.add(slot)
    return chosen


def _still_needed(graph: Graph, changes: Changes) -> set[int]:
    """The variables that live on after the call: in a module, in the result, or updated in place."""
    entries = [*graph.table, *changes.created, *(patch.entry for patch in changes.patches)]
    nodes = [*leaves_of(changes.result), *(node for entry in entries for node in leaves_in(entry))]
    updated = [*changes.written, *(patch.position for patch in changes.patches)]
    return {*updated, *(node.position for node in nodes if type(node) is Ref)}


def _replaced(
    arguments: Subtree, result: Subtree, jaxpr: Any, lineages: Sequence[Lineage | None], first: int
) -> Iterator[tuple[int, int]]:
    """Pairs of an input and the output that takes its place."""
    returned = defaultdict(list)
    for part in result.descendants():
        returned[part.form].append(part)
    states = list(result.optax_states())
    # Momentum adds to the gradients, which may be an argument too.
    in_states = {slot for state in states for slot in state.slots}
    successors = {
        lineage.position: output
        for output, lineage in enumerate(lineages)
        if lineage and lineage.is_updated and output not in in_states
    }
    taken = Counter(state.form for state in arguments.optax_states())

    def match(argument: Subtree) -> Iterator[tuple[int, int]]:
        if argument.is_optax_state():
            # With fewer states returned than taken, nothing says which ones come back.
            candidates = [state for state in states if state.form == argument.form]
            if argument.slots and len(candidates) >= taken[argument.form]:
                successor = _nearest(argument, candidates, jaxpr)
                states.remove(successor)
                taken[argument.form] -= 1
                yield from zip(argument.slots, successor.slots, strict=True)
            return
        # A model or a TrainState comes back as a whole. A plain container may just bundle state with a batch.
        if argument.cls not in (dict, list, tuple) and any(slot in successors for slot in argument.slots):
            for candidate in returned[argument.form]:
                pairs = list(zip(argument.slots, candidate.slots, strict=True))
                if any(successors.get(slot) == output for slot, output in pairs):
                    yield from pairs
                    return
        for child in argument.children:
            yield from match(child)

    positional, by_keyword = arguments.children
    for argument in (*positional.children[first:], *by_keyword.children):
        yield from match(argument)


def _nearest(state: Subtree, candidates: Sequence[Subtree], jaxpr: Any) -> Subtree:
    """Of several new states with one form, as of a generator and a critic, the one that continues `state`."""
    if len(candidates) == 1:
        return candidates[0]
    distances = output_distances(jaxpr, [slot for slot in state.slots if slot >= 0])
    return min(candidates, key=lambda new: min((distances[n] for n in new.slots if n >= 0), default=math.inf))
