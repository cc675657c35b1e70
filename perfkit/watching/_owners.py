"""Finding the path of each module call, by following the step's weights to the equations that read them.

A call belongs to the module of its class whose weights it reads. That holds through any copy of the model. One call can
have several owners: a rolled loop runs the first layer's equations on the weights of all.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from perfkit._compat import jaxprs, locations
from perfkit.state import Call, Slot, is_module_type, parts_of, path_names
from perfkit.watching._calls import ModuleCall, call_numbers

Path = tuple[str, ...]  # An argument's name, and the attributes and keys below it.
_Inputs = frozenset[int]  # Positions among the step's flat arrays.

# Their results are still the arrays that they were given, in another form.
MOVES = frozenset(
    """
    all_gather broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice name pvary reshape
    reshard rev sharding_constraint slice split squeeze stack stop_gradient transpose unstack
    """.split()
)


class Arguments:
    """The paths of a step's arrays and modules."""

    def __init__(self, call: Call) -> None:
        self.arrays: dict[int, Path] = {}
        self.modules: dict[Path, type] = {}
        for key_path, part in parts_of(call.graph):
            if len(key_path) < 2:
                continue
            path = (call.label(key_path[:2]), *path_names(key_path[2:]))
            if type(part) is Slot:
                self.arrays[part.position] = path
            elif is_module_type(getattr(part, "cls", object)):
                self.modules[path] = part.cls  # type: ignore[union-attr]


def find_owners(jaxpr: Any, calls: Sequence[ModuleCall], arguments: Arguments) -> list[list[Path]]:
    """The paths that each call stands for. They are its caller's if it has none of its own."""
    read: dict[int, set[int]] = collections.defaultdict(set)
    inputs = [frozenset([position]) for position in range(len(jaxprs.open_jaxpr(jaxpr).invars))]
    _follow(jaxpr, inputs, [], read)
    for number in reversed(range(len(calls))):  # An equation that left a loop has lost the scopes around that.
        caller = calls[number].caller
        if caller is not None:
            read[caller] |= read[number]

    owners: list[list[Path]] = []
    roots: list[list[Path]] = []  # For a Linen call, where its model's variables are.
    for number, call in enumerate(calls):
        around = [] if call.caller is None else owners[call.caller]
        paths = [arguments.arrays[position] for position in sorted(read[number]) if position in arguments.arrays]
        if call.linen_path is None:
            roots.append([])
            owners.append(_by_class(call.cls, paths, around, arguments) or around)
            continue
        own_roots = [] if call.caller is None else roots[call.caller]
        roots.append(own_roots or _linen_root(number, calls, read, arguments))
        owners.append(_by_linen_path(call.linen_path, roots[-1][0], paths, around, calls, call))
    return owners


def _follow(jaxpr: Any, inputs: Sequence[_Inputs], around: list[int], read: dict[int, set[int]]) -> list[_Inputs]:
    """Note in `read` which inputs each call's equations take. Returns the inputs that each output still is."""
    opened = jaxprs.open_jaxpr(jaxpr)
    known = dict(zip(opened.invars, inputs, strict=False))

    def origins(atoms: Sequence[Any]) -> list[_Inputs]:
        return [frozenset() if jaxprs.is_literal(atom) else known.get(atom, frozenset()) for atom in atoms]

    for eqn in opened.eqns:
        numbers = around + call_numbers(locations.scopes(eqn))
        bodies = list(jaxprs.bodies(eqn))
        for body, operands in bodies:
            known.update(zip(eqn.outvars, _follow(body, origins(operands), numbers, read), strict=True))
        if bodies:
            continue
        taken = frozenset().union(*origins(eqn.invars))
        if numbers:
            read[numbers[-1]] |= taken
        if eqn.primitive.name in MOVES:
            known.update(dict.fromkeys(eqn.outvars, taken))
    return origins(opened.outvars)


def _prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(1, len(path) + 1))


def _is_below(path: Path, owners: Sequence[Path]) -> bool:
    return any(len(path) > len(owner) and path[: len(owner)] == owner for owner in owners)


def _by_class(cls: type, paths: Sequence[Path], around: Sequence[Path], arguments: Arguments) -> list[Path]:
    """The outermost modules of this class that hold the arrays at `paths`, within the caller's if there are such."""
    found = {}
    for path in paths:
        holders = [prefix for prefix in _prefixes(path) if arguments.modules.get(prefix) is cls]
        inside = [holder for holder in holders if _is_below(holder, around)]
        found.update(dict.fromkeys((inside or holders)[:1]))
    if found:
        return list(found)
    # It has no weights, so it is known only if its caller has one such module.
    alike = [
        path for path, other in arguments.modules.items() if other is cls and (not around or _is_below(path, around))
    ]
    return alike if len(alike) == max(len(around), 1) else []


def _linen_root(
    number: int, calls: Sequence[ModuleCall], read: dict[int, set[int]], arguments: Arguments
) -> list[Path]:
    """Where the parameters of an outermost Linen call are: the commonest start of the paths that its modules read."""
    starts: collections.Counter[Path] = collections.Counter()
    within = {number}
    for inner in range(number, len(calls)):
        own = calls[inner].linen_path
        if (inner != number and calls[inner].caller not in within) or own is None:
            continue
        within.add(inner)
        for position in sorted(read[inner]):
            holder = arguments.arrays.get(position, ())[:-1]
            if holder[-1:] == ("value",) or len(holder) <= len(own):
                holder = holder[:-1]
            if holder and own and holder[-len(own) :] == own:
                starts[holder[: -len(own)]] += 1 + ("params" in holder)
    return [max(starts, key=starts.__getitem__, default=(calls[number].cls.__name__,))]


def _by_linen_path(
    own: Path, root: Path, paths: Sequence[Path], around: Sequence[Path], calls: Sequence[ModuleCall], call: ModuleCall
) -> list[Path]:
    """The module's own path, and those of the other layers whose weights its equations read."""
    depth = len(root) + len(own)
    layers = dict.fromkeys(path[:depth] for path in paths if len(path) > depth and path[: len(root)] == root)
    if (*root, *own) in layers:
        return list(layers)
    above = None if call.caller is None else calls[call.caller].linen_path
    if above is not None and own[: len(above)] == above:
        return [(*owner, *own[len(above) :]) for owner in around]
    return [(*root, *own)]
