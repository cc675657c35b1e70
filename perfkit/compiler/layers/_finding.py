"""Finding the stacks that `roll` makes loops of, and saying why layers that look alike are none."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from perfkit._compat import differentiation, jaxprs
from perfkit.compiler._primitives import is_or_has_matmul
from perfkit.compiler._rewrite import Derivatives, Rewrite, user_location
from perfkit.compiler.layers._likeness import Likeness, of_policy, types_of
from perfkit.compiler.layers._repeats import MIN_LAYERS, Repeat, find_repeats
from perfkit.compiler.layers._stacks import Stack, Wiring
from perfkit.memory import FlatOperation, listing_of, must_run_once


class _Traits(NamedTuple):
    """What an operation must have in common with those at its place in the other layers."""

    computation: Hashable
    is_needed: tuple[bool, ...]  # Whether each result has a cotangent.
    policies: tuple[Hashable, ...]  # Of the checkpoints that it is in.


def find_stacks(
    operations: Sequence[FlatOperation], derivatives: Derivatives, excluded: Collection[FlatOperation]
) -> tuple[list[Stack], list[Rewrite]]:
    """The stacks among the operations that are not `excluded`, with a report for each, and for each near miss."""
    likeness = Likeness()
    wiring = Wiring(operations, derivatives)
    candidates = [operation for operation in operations if operation not in excluded]
    # A loop would run an effect only once if its operands are the same in every layer.
    traits = {op: _traits(op, derivatives, likeness) for op in candidates if not must_run_once(op.eqn)}
    outlines = {operation: types_of(operation.eqn) for operation in candidates}

    stacks = []
    reports = {}
    for repeat in find_repeats(operations, list(map(traits.get, operations)), wiring.fitting_layers):
        for operation in operations[repeat.start : repeat.end]:
            del outlines[operation]
        if derivatives.varied and not derivatives.is_one_reverse_pass:
            repeat = _without_first_layers(wiring.stack(repeat))
        if repeat.layers < MIN_LAYERS:
            reports[repeat] = _report(operations, repeat, reason="it has too few layers for this kind of derivative")
            continue
        stacks.append(wiring.stack(repeat))
        reports[repeat] = _report(operations, repeat, form=f"{repeat.layers} layers")
    for repeat in find_repeats(operations, list(map(outlines.get, operations)), wiring.chained_layers):
        reports[repeat] = _report(operations, repeat, reason=_why_not_alike(repeat.of(operations), traits))
    return stacks, [reports[repeat] for repeat in sorted(reports)]


def deepest_stack(jaxpr: Any) -> int:
    """For a trace without `roll`: the most layers that one loop could take from its forward pass."""
    listing = listing_of(jaxpr, opens_remat=True)
    forward = list(itertools.takewhile(lambda op: not differentiation.is_backward(op.eqn), listing.operations))
    derivatives = Derivatives((), (), (), allows_vjp_rules=True)
    likeness = Likeness(orders=0)
    keys = [None if operation.has_effects else _computation(operation, likeness) for operation in forward]
    repeats = find_repeats(forward, keys, Wiring(forward, derivatives).fitting_layers)
    return max((repeat.layers for repeat in repeats), default=0)


def _traits(operation: FlatOperation, derivatives: Derivatives, likeness: Likeness) -> _Traits:
    return _Traits(
        computation=_computation(operation, likeness),
        is_needed=tuple(value in derivatives.needed for value in operation.outputs),
        policies=tuple(of_policy(region.policy) for region in operation.regions),
    )


def _computation(operation: FlatOperation, likeness: Likeness) -> Hashable:
    if operation.name == "slice":  # `Wiring` compares where it is taken.
        return types_of(operation.eqn), operation.eqn.ctx
    return likeness.of_equation(operation.eqn)


def _without_first_layers(stack: Stack) -> Repeat:
    """The layers whose carried values all come from other layers.

    What enters a stack may have no tangent. A loop would give it zeros, which an infinite slope turns into NaN. One
    reverse pass throws that NaN away, but forward mode and a second derivative do not.
    """
    start, period, layers = stack.repeat
    first = max((len(part.initial) for part in stack.carried), default=1)
    return Repeat(start + first * period, period, layers - first)


def _why_not_alike(layers: Sequence[Sequence[FlatOperation]], traits: Mapping[FlatOperation, _Traits]) -> str:
    pairs = (pair for earlier, later in itertools.pairwise(layers) for pair in zip(earlier, later, strict=True))
    for one, other in pairs:
        if one in traits and traits[one] == traits.get(other):
            continue
        what = f"{one.name} at {user_location(one)}"
        if one not in traits or other not in traits:
            return f"{what} has an effect or calls Python"
        if traits[one].computation != traits[other].computation:
            rule = ", or in its derivative rule" if jaxprs.has_rule(one.eqn) else ""
            return f"its layers differ in {what}{rule}"
        if traits[one].is_needed != traits[other].is_needed:
            return f"{what} is differentiated in only some of its layers"
        return "its layers have different remat policies"
    return "its layers are connected in different ways, or only some of their weights are trained"


def _report(operations: Sequence[FlatOperation], repeat: Repeat, *, reason: str = "", form: str = "") -> Rewrite:
    first = next(operation for operation in operations[repeat.start :] if is_or_has_matmul(operation.eqn))
    return Rewrite("roll", user_location(first), not reason, reason, form)
