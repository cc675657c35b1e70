"""Finding the path of each module call, by following the step's weights to the equations that read them.

A call belongs to the module of its class whose weights it reads. That holds through any copy of the model. One call can
have several owners: a rolled loop runs the first layer's equations on the weights of all.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from perfkit._compat import jaxprs, locations
from perfkit.state import Call, Cell, Object, Slot, is_module_type, parts_of, path_names
from perfkit.watching._calls import ModuleCall, call_numbers

Path = tuple[str, ...]  # An argument's name, and the attributes and keys below it.
_Inputs = frozenset[int]  # Positions among the step's flat arrays.

# Their results are still the arrays that they were given, in another form.
_MOVES = frozenset(
    """
    all_gather broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice name pvary reshape
    reshard rev sharding_constraint slice split squeeze stack stop_gradient transpose unstack
    """.split()
)


class Arguments:
    """The paths of a step's arrays and modules.

    Attributes:
        arrays: By their positions.
        modules: The class at each path.
        loose: The paths of the NNX variables that are in no module, as when the step merges a model itself.
    """

    def __init__(self, call: Call) -> None:
        self.arrays: dict[int, Path] = {}
        self.modules: dict[Path, type] = {}
        self.loose: set[Path] = set()
        objects: set[Path] = set()
        for key_path, part in parts_of(call.graph):
            if len(key_path) < 2:
                continue
            path = (call.label(key_path[:2]), *path_names(key_path[2:]))
            if type(part) is Slot:
                self.arrays[part.position] = path
            elif type(part) is Cell and objects.isdisjoint(_prefixes(path)):
                self.loose.add(path)
            elif type(part) is Object:
                objects.add(path)
            cls = getattr(part, "cls", object)
            if is_module_type(cls):
                self.modules[path] = cls


def find_owners(jaxpr: Any, calls: Sequence[ModuleCall], arguments: Arguments) -> list[list[Path]]:
    """The paths that each call stands for. They are its caller's if it has none of its own."""
    read: dict[int, set[int]] = collections.defaultdict(set)
    inputs = [frozenset([position]) for position in range(len(jaxprs.open_jaxpr(jaxpr).invars))]
    _follow(jaxpr, inputs, [], read)
    for number in reversed(range(len(calls))):  # An equation that left a loop has lost the scopes around that.
        caller = calls[number].caller
        if caller is not None:
            read[caller] |= read[number]
    paths = [
        [arguments.arrays[n] for n in sorted(read[number]) if n in arguments.arrays] for number in range(len(calls))
    ]

    owners: list[list[Path]] = []
    roots: dict[int | None, Path] = {}  # For a Linen call, where its model's parameters are.
    for number, call in enumerate(calls):
        around = [] if call.caller is None else owners[call.caller]
        if call.linen_path is None:
            own = _by_class(call.cls, paths[number], around, arguments)
            owners.append(own or _common_start([path for path in paths[number] if path in arguments.loose]) or around)
            continue
        roots[number] = roots.get(call.caller) or _linen_root(number, calls, paths)
        own = _linen_layers(roots[number], call.linen_path, paths[number])
        above = None if call.caller is None else calls[call.caller].linen_path
        if not own and above is not None and call.linen_path[: len(above)] == above:  # It has no parameters.
            own = [(*owner, *call.linen_path[len(above) :]) for owner in around]
        owners.append(own or [(*roots[number], *call.linen_path)])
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
        if eqn.primitive.name in _MOVES or not numbers:  # Outside the modules, a step may scale or perturb weights.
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


def _common_start(paths: Sequence[Path]) -> list[Path]:
    """The deepest path that holds all of these, if there is one."""
    if not paths:
        return []
    holders = [path[:-1] for path in paths]
    shared = [prefix for prefix in _prefixes(holders[0]) if all(other[: len(prefix)] == prefix for other in holders)]
    return shared[-1:]


def _linen_root(outermost: int, calls: Sequence[ModuleCall], paths: Sequence[Sequence[Path]]) -> Path:
    """Where the parameters of a Linen model are. A layer `Dense_0` that reads `state.params.Dense_0.kernel` tells."""
    votes: collections.Counter[Path] = collections.Counter()
    within = {outermost}
    for number in range(outermost, len(calls)):
        module_path = calls[number].linen_path
        if module_path is None or (number != outermost and calls[number].caller not in within):
            continue
        within.add(number)
        for path in paths[number]:
            holder = path[:-2] if path[-1] == "value" else path[:-1]  # A partitioned parameter is in a box.
            if module_path and len(holder) > len(module_path) and holder[-len(module_path) :] == module_path:
                root = holder[: -len(module_path)]
                votes[root] += 2 if "params" in root else 1  # The other collections have the same modules.
    return max(votes, key=votes.__getitem__, default=(calls[outermost].cls.__name__,))


def _linen_layers(root: Path, module_path: Path, paths: Sequence[Path]) -> list[Path]:
    """A Linen module that reads its own parameters, and the other layers whose parameters the same equations read."""
    depth = len(root) + len(module_path)
    layers = dict.fromkeys(path[:depth] for path in paths if len(path) > depth and path[: len(root)] == root)
    return list(layers) if (*root, *module_path) in layers else []
