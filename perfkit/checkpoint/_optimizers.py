"""Matching an optimizer's arrays by the type of their Optax state, and not by their place in a chain.

Adding clipping before Adam moves Adam's state from `opt_state/0` to `opt_state/1/0`, and may put a state of another
type in its old place. So each step records which Optax states it has, and `match_optimizers` pairs their arrays with
today's by the optimizer that they belong to, their state's type, and their path within that state.
"""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.state import Level, is_optax_state, path_names


class OptaxState(NamedTuple):
    """One of Optax's states within a training state. A step stores its fields in this order."""

    path: Names
    depth: int  # How many names of the path lead to the whole optimizer's state.
    type_name: str


class OptimizerMatch(NamedTuple):
    """The result of `match_optimizers`."""

    pairs: dict[Names, Names]  # For a path of today, the stored one.
    decided: set[Names]  # Today's paths that take no stored array of the same path, unless `pairs` says so.
    ambiguities: list[str]


class _Role(NamedTuple):
    """What an array is to its optimizer."""

    optimizer: Names
    type_name: str
    within: Names  # A field such as `mu`, and then the parameter's path if there is one.


def optax_states(outline: StateOutline) -> list[OptaxState]:
    """List the Optax states that hold leaves."""
    holders = {owner for address, _ in outline.slots for owner in outline.ancestors(address)}
    states = []
    for address, node in outline.nodes.items():
        if address in holders and type(node.part) is Level and is_optax_state(node.part.cls):
            root = outline.nodes[_root_of(outline, address)]
            states.append(OptaxState(path_names(node.path), len(root.path), node.part.cls.__name__))
    return states


def _root_of(outline: StateOutline, address: str) -> str:
    """The address of the outermost Optax state or chain around the state at `address`."""
    root = address
    for owner in outline.ancestors(address):
        part = outline.nodes[owner].part
        if type(part) is Level and is_optax_state(part.cls):
            root = owner
    for owner in outline.ancestors(root):
        if not _is_chain(outline, owner):
            break
        root = owner
    return root


def _is_chain(outline: StateOutline, address: str) -> bool:
    """Whether it is a tuple of states. Those of the user's own transformations are named tuples too."""
    node = outline.nodes[address]
    if type(node.part) is not Level or node.part.cls is not tuple:
        return False
    for key in node.keys:
        child = outline.nodes[address + key].part
        is_state = type(child) is Level and hasattr(child.cls, "_fields")
        if not is_state and not _is_chain(outline, address + key):
            return False
    return True


def guess_states(today: Sequence[OptaxState], paths: Iterable[Names], stored: Iterable[Names]) -> list[OptaxState]:
    """The Optax states of a step that does not record them: its parts that have just the fields of one of today's."""
    fields = _children(paths)
    kinds = {(state.path[: state.depth], frozenset(fields[state.path])): state for state in today}
    found = []
    for path, children in _children(stored).items():
        for (optimizer, names), state in kinds.items():
            if children == names and path[: state.depth] == optimizer:
                found.append(state._replace(path=path))
    return found


def _children(paths: Iterable[Names]) -> dict[Names, set[str]]:
    children = collections.defaultdict(set)
    for path in paths:
        for length in range(len(path)):
            children[path[:length]].add(path[length])
    return children


def match_optimizers(
    today: Sequence[OptaxState], paths: Collection[Names], saved: Sequence[OptaxState], stored: Collection[Names]
) -> OptimizerMatch:
    """Pair today's leaves, which are at `paths` in the states `today`, with the `stored` ones in the states `saved`."""
    wanted = _by_role(today, paths)
    offered = _by_role(saved, stored)
    pairs: dict[Names, Names] = {}
    open_roles = []
    for role, here in wanted.items():
        there = offered.get(role, [])
        pairs |= _pair(here, there)
        if there and not all(path in pairs for path in here):
            open_roles.append(role)

    sources = collections.defaultdict(set)  # For each of today's states, the stored ones that its arrays come from.
    for role, here in wanted.items():
        for path in filter(pairs.__contains__, here):
            sources[_state_of(path, role)].add(_state_of(pairs[path], role))

    ambiguities = []
    for role in open_roles:
        for path in wanted[role]:
            if path in pairs:
                continue
            candidates = [other for other in offered[role] if _state_of(other, role) in sources[_state_of(path, role)]]
            if len(candidates) == 1 and len(role.within) == 1:  # A count goes with the moments beside it.
                pairs[path] = candidates[0]
            elif not set(offered[role]) <= set(pairs.values()) or not _is_labelled_apart(path, wanted[role]):
                ambiguities.append(_describe_ambiguity(role, wanted[role], offered[role]))

    typed = {path for there in offered.values() for path in there}
    decided = {path for here in wanted.values() for path in here if path in typed}
    return OptimizerMatch(pairs, decided, list(dict.fromkeys(ambiguities)))


def _by_role(states: Iterable[OptaxState], paths: Iterable[Names]) -> dict[_Role, list[Names]]:
    """Group the paths that lie in an Optax state. Of nested states, the innermost counts."""
    by_path = {state.path: state for state in states}
    groups = collections.defaultdict(list)
    for path in paths:
        for length in reversed(range(len(path))):
            state = by_path.get(path[:length])
            if state is not None:
                groups[_Role(path[: state.depth], state.type_name, path[length:])].append(path)
                break
    return groups


def _pair(here: Sequence[Names], there: Sequence[Names]) -> dict[Names, Names]:
    """Pair the arrays of one role, as far as there is only one way."""
    if len(here) == len(there) == 1:
        return {here[0]: there[0]}
    if set(here) == set(there):
        return {path: path for path in here}
    pairs = {}
    for path in here:  # The parts of `optax.partition` and `optax.named_chain` are told apart by their labels.
        alike = [other for other in there if _labels(other) == _labels(path)]
        if len(alike) == 1 and _is_labelled_apart(path, here):
            pairs[path] = alike[0]
    return pairs


def _labels(path: Names) -> list[str]:
    return [name for name in path if not name.isdecimal()]


def _is_labelled_apart(path: Names, group: Sequence[Names]) -> bool:
    return sum(_labels(other) == _labels(path) for other in group) == 1


def _state_of(path: Names, role: _Role) -> Names:
    return path[: -len(role.within)]


def _describe_ambiguity(role: _Role, here: Sequence[Names], there: Sequence[Names]) -> str:
    def places(paths: Sequence[Names]) -> str:
        return " and ".join("/".join(_state_of(path, role)) for path in paths)

    return f"{role.type_name} is ambiguous: it is at {places(here)} here, and at {places(there)} in the checkpoint"
