"""Which inputs an executable may overwrite."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from perfkit.state._changes import Changes
from perfkit.state._graph import Cell, Graph, Node, Slot, Tree
from perfkit.step import _lineage
from perfkit.step._call import Call, argument_of
from perfkit.step._options import Selection
from perfkit.step._specs import Spec


class Donation(NamedTuple):
    """Positions of inputs."""

    variables: tuple[int, ...]  # Replaced in place, so nobody may notice that they are gone.
    plain: tuple[int, ...]  # Gone after the call, as with `jax.jit`.


class _Subtree(NamedTuple):
    form: Hashable  # Equal for subtrees with the same containers.
    slots: tuple[int, ...]
    is_optax_state: bool
    children: tuple["_Subtree", ...]

    def descendants(self) -> Iterator["_Subtree"]:
        yield self
        for child in self.children:
            yield from child.descendants()

    def optax_states(self) -> Iterator["_Subtree"]:
        if self.is_optax_state:
            yield self
        else:
            for child in self.children:
                yield from child.optax_states()


def _subtree(node: Node) -> _Subtree:
    if isinstance(node, Tree):
        return _level(node.treedef, iter(node.leaves))
    return _Subtree(type(node).__name__, (node.position,) if type(node) is Slot else (), False, ())


def _level(treedef: Any, leaves: Iterator[Node]) -> _Subtree:
    if (node_data := treedef.node_data()) is None:
        return _subtree(next(leaves))
    cls, children = node_data[0], tuple([_level(child, leaves) for child in treedef.children()])
    slots = tuple([slot for child in children for slot in child.slots])
    is_state = issubclass(cls, tuple) and cls.__module__.startswith("optax.") and "update" not in cls._fields
    return _Subtree(hash((cls, *(child.form for child in children))), slots, is_state, children)


def is_training_step(arguments: Graph, result: Graph) -> bool:
    """Whether the function takes an Optax state and returns one."""
    taken, returned = ({state.form for state in _subtree(graph.root).optax_states()} for graph in (arguments, result))
    return not taken.isdisjoint(returned)


def choose(
    call: Call, specs: Sequence[Spec], changes: Changes, jaxpr: Any, selection: Selection | None, first: int | None
) -> Donation:
    """`first` is the first argument that a training step may give away, or None for any other function."""
    outputs = [(aval.shape, aval.dtype) for aval in jaxpr.out_avals]
    # Keys are tiny, and several key arrays can wrap one buffer.
    inputs = [None if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.extended) else spec[:2] for spec in specs]
    cells = {position: entry.value for position, entry in enumerate(call.graph.table) if isinstance(entry, Cell)}
    in_variables = {node.position for node in cells.values() if type(node) is Slot}
    written = [cells[position].position for position in changes.written]  # type: ignore[union-attr]
    variables = {slot for slot, output in zip(written, outputs, strict=False) if inputs[slot] == output}
    if selection is not None:
        selected = {slot for path, slot in call.slots() if selection.includes(argument_of(path), call.count)}
        variables &= selected
        plain = selected & set(_subtree(call.graph.root).slots) - in_variables
    elif first is not None:
        pairs = _updated(call.graph, changes, _lineage.updated_inputs(jaxpr), first)
        plain = {slot for slot, output in pairs if output >= 0 and inputs[slot] == outputs[output]}
    else:
        plain = set()
    kept = set(changes.forwarded)
    return Donation(tuple(sorted(variables - kept)), tuple(sorted(plain - kept)))


def _updated(graph: Graph, changes: Changes, updates: Sequence[int | None], first: int) -> Iterator[tuple[int, int]]:
    """Pairs of an input and the output that replaces it."""
    arguments, result = _subtree(graph.root), _subtree(changes.result)
    returned = defaultdict(list)
    for subtree in result.descendants():
        returned[subtree.form].append(subtree)
    states = list(result.optax_states())
    # Momentum adds to the gradients, which may be an argument too.
    in_states = {slot for state in states for slot in state.slots}
    successors = {position: output for output, position in enumerate(updates) if output not in in_states}
    taken = Counter(state.form for state in arguments.optax_states())

    def match(argument: _Subtree) -> Iterator[tuple[int, int]]:
        if argument.is_optax_state:
            # With fewer states returned than taken, nothing says which ones come back.
            candidates = [state for state in states if state.form == argument.form]
            if len(candidates) >= taken[argument.form]:
                for candidate in candidates:
                    yield from zip(argument.slots, candidate.slots, strict=True)
            return
        if any(slot in successors for slot in argument.slots):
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
