"""Ordering remat plans from the plain one to the leanest, so that a few compiles can find the first that fits.

`estimate_blocks` reads what each block keeps and recomputes from the step's jaxpr. Only there do blocks have their real
sizes: after `vmap`, within `scan`, and not at all if nothing differentiates them. `ladder` turns the estimates into
plans, and `search` picks among those by the compiler's figures.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from perfkit._compat import jaxprs
from perfkit.memory import NONE, Policy, Tagged

MAX_PROBES = 4  # Compiles, beyond those of the plain plan and of the leanest.
_CLOSE_ENOUGH = 0.985
ByBlock = dict[str, Policy]


# How many matmul flops take as long as writing one byte of an elementwise result, fusion allowed for.
_FLOPS_PER_BYTE = {"cpu": 8.0}
_ACCELERATOR_FLOPS_PER_BYTE = 50.0
_FREE = frozenset("broadcast_in_dim convert_element_type iota name reshape squeeze stop_gradient".split())


class Estimate(NamedTuple):
    """One block under one policy."""

    kept: int  # Bytes that the backward pass takes in. Weights are among them, and cancel between policies.
    kept_plainly: int  # The same without remat.
    recomputed: int  # Bytes that the backward pass makes for itself, in one layer if it is scanned.
    cost: float  # Of doing so, in flops.
    repeats: int


def estimate_blocks(jaxpr: Any, platform: str) -> dict[str, Estimate]:
    """For the rematerialized blocks that have a backward pass."""
    found: dict[str, Estimate] = {}
    for eqn, repeats in jaxprs.equations(jaxpr):
        tag = jaxprs.backward_remat_policy(eqn)
        if not isinstance(tag, Tagged):
            continue
        own_repeats = max(repeats // len(tag.blocks), 1)  # The blocks of a rolled stack share its turns.
        estimate = _estimate(jaxprs.open_jaxpr(eqn.params["jaxpr"]), own_repeats, platform)
        for block in tag.blocks:
            other = found.get(block)
            found[block] = estimate
            if other is not None:  # An inner jit traces the block once, however often it is called.
                total = Estimate(*map(operator.add, estimate, other))
                found[block] = total._replace(recomputed=max(estimate.recomputed, other.recomputed))
    return found


def _estimate(body: Any, repeats: int, platform: str) -> Estimate:
    """`body` is a block's backward pass, with the forward equations that it recomputes."""
    forward = [eqn for eqn in body.eqns if jaxprs.is_recomputation(eqn)]
    backward = [eqn for eqn in body.eqns if not jaxprs.is_recomputation(eqn)]
    made = {variable for eqn in forward for variable in eqn.outvars}
    read = {variable for eqn in backward for variable in eqn.invars if not jaxprs.is_literal(variable)}
    recomputed = _bytes(read & made)
    return Estimate(
        kept=repeats * _bytes(body.invars),
        kept_plainly=repeats * (_bytes(read & set(body.invars)) + recomputed),
        recomputed=recomputed,
        cost=repeats * sum(_cost(eqn, platform) for eqn in forward),
        repeats=repeats,
    )


def estimated_saving(estimates: Iterable[Estimate]) -> int:
    """The bytes that remat saves. A lone block's activations exist at some moment whatever is done."""
    listed = list(estimates)
    saved = sum(estimate.kept_plainly - estimate.kept for estimate in listed)
    return saved - (listed[0].recomputed if len(listed) == 1 else 0)


def _bytes(variables: Iterable[Any]) -> int:
    avals = [variable.aval for variable in variables if hasattr(variable.aval, "dtype")]
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


def _cost(eqn: Any, platform: str) -> float:
    name = eqn.primitive.name
    bodies = jaxprs.inner_jaxprs(eqn)
    if bodies:
        return jaxprs.repeats(eqn) * sum(_cost(inner, platform) for body in bodies for inner in body.eqns)
    flops = 0
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        flops = 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        output_features = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        flops = 2 * eqn.outvars[0].aval.size * kernel.size // max(output_features, 1)
    if name in _FREE:
        return flops
    return flops + _bytes(eqn.outvars) * _FLOPS_PER_BYTE.get(platform, _ACCELERATOR_FLOPS_PER_BYTE)


class Rung(NamedTuple):
    """One plan of the ladder."""

    by_block: ByBlock
    peak: float  # An estimate, of which only differences mean anything.


class _Option(NamedTuple):
    kept: float
    cost: float
    policy: Policy


def ladder(blocks: list[str], estimates: Mapping[Policy, Mapping[str, Estimate]]) -> list[Rung]:
    """Plans from the plain one to the leanest. Each saves the next bytes at the lowest price in recomputation.

    `blocks` are in the order of their calls.
    """
    options = {block: _frontier(block, estimates) for block in blocks if any(block in e for e in estimates.values())}
    repeats = {block: estimate.repeats for table in estimates.values() for block, estimate in table.items()}
    last = list(options)[-1:] if options and repeats[list(options)[-1]] == 1 else []
    moves = []
    for order, (block, frontier) in enumerate(options.items()):
        for old, new in itertools.pairwise(frontier):
            # The last block's backward pass comes first, so it helps only if the peak lies before that, in the loss.
            price = (new.cost - old.cost) / (old.kept - new.kept)
            moves.append((block in last, price, order, -new.kept, block, new))
    chosen = {block: frontier[0] for block, frontier in options.items()}

    def rung() -> Rung:
        total = 0.0
        peak = 0.0
        for block, option in chosen.items():
            peak = max(peak, total + option.kept + (options[block][0].kept - option.kept) / repeats[block])
            total += option.kept
        return Rung({block: option.policy for block, option in chosen.items()}, peak + total / 8)

    rungs = [rung()]
    for *_, block, option in sorted(moves, key=lambda move: move[:4]):
        chosen[block] = option
        rungs.append(rung())
    return rungs


def _frontier(block: str, estimates: Mapping[Policy, Mapping[str, Estimate]]) -> list[_Option]:
    """The policies that no mix of others beats, from the one that keeps most."""
    known = {policy: table[block] for policy, table in estimates.items() if block in table}
    frontier = [_Option(max(estimate.kept_plainly for estimate in known.values()), 0.0, NONE)]
    rest = [_Option(estimate.kept, estimate.cost, policy) for policy, estimate in known.items()]
    while rest := [option for option in rest if option.kept < frontier[-1].kept]:
        top = frontier[-1]
        frontier.append(min(rest, key=lambda option: (option.cost - top.cost) / (top.kept - option.kept)))
    return frontier


def search(rungs: list[Rung], plain: float, leanest: float, budget: int, measure: Callable[[ByBlock], float]) -> None:
    """Measure a few rungs, closing in on the first that fits. The two ends are known to lie either side of it."""
    low = 0
    high = len(rungs) - 1
    memory_bytes = {low: plain, high: leanest}
    for _ in range(MAX_PROBES):
        if high - low < 2 or memory_bytes[high] >= _CLOSE_ENOUGH * budget:
            return
        if memory_bytes[low] == math.inf:
            probe = (low + high) // 2
        else:
            share = (memory_bytes[low] - budget) / (memory_bytes[low] - memory_bytes[high])
            target = rungs[low].peak - share * (rungs[low].peak - rungs[high].peak)
            probe = next((n for n in range(low + 1, high) if rungs[n].peak <= target), high - 1)
        memory_bytes[probe] = measure(rungs[probe].by_block)
        if memory_bytes[probe] <= budget:
            high = probe
        else:
            low = probe
