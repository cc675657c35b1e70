"""Fitting a step into its memory budget, and saying so when remat achieves nothing."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from perfkit._compat import jaxprs, tracing
from perfkit.compiler import Program
from perfkit.errors import MemoryBudgetError
from perfkit.memory import NONE, budget_text
from perfkit.planning import _ladder
from perfkit.planning._ladder import estimate_blocks, estimated_saving
from perfkit.planning._plan import MemoryOptions, Plan
from perfkit.progress import Progress

_SAME_FIGURE = 0.02
_DEPTHS = (0, 1, 2)
_NOTICEABLE_SAVING = 0.01
NO_BLOCKS = "no repeated block was found among the modules that it calls; name the blocks' class in remat_on"


class Workshop(Protocol):
    """Makes variants of one step. Nothing that it makes is run or stored."""

    name: str

    def trace(self, plan: Plan) -> Program: ...
    def memory_bytes(self, trace: Program) -> float:
        """Compiles. Infinite if the compiler refuses the program for its size."""


def to_record(trace: Program, figure: float) -> dict[str, Any]:
    return {"remat": trace.remat(), "depth": trace.session and trace.session.depth, "memory_bytes": int(figure)}


def fit_budget(shop: Workshop, options: MemoryOptions, base: Plan, record: Any) -> tuple[Program, float]:
    """A trace within the budget, with its figure: by `record` if that still holds, and otherwise by a search."""
    if (trace := _recall(shop, options, base, record)) is not None:
        return trace, record["memory_bytes"]
    return _search(shop, options, base, options.budget or 0)


def _recall(shop: Workshop, options: MemoryOptions, base: Plan, record: Any) -> Program | None:
    """The recorded plan, if it takes the memory that it did. If not, the code has changed and so may the best plan."""
    policies = {policy.name: policy for policy in options.choices()}
    names, figure = (record.get("remat"), record.get("memory_bytes")) if isinstance(record, dict) else (None, None)
    if not isinstance(names, dict) or type(figure) is not int or options.budget is None:
        return None
    by_block = {block: policies.get(str(name), NONE) for block, name in names.items()}
    depth = _DEPTHS.index(record["depth"]) if record.get("depth") in _DEPTHS else 0
    trace = shop.trace(dataclasses.replace(base, policy=NONE, by_block=by_block, depth=depth))
    found = shop.memory_bytes(trace)
    return trace if found <= options.budget and abs(found - figure) <= _SAME_FIGURE * figure else None


def _search(shop: Workshop, options: MemoryOptions, base: Plan, budget: int) -> tuple[Program, float]:
    """The trace that recomputes least and fits, with its figure."""
    with Progress(f"Fitting {shop.name} into {budget_text(budget)}", 2 + _ladder.MAX_PROBES).shown() as progress:
        best: list[tuple[Program, float]] = []

        def measure(trace: Program) -> float:
            figure = shop.memory_bytes(trace)
            if figure <= budget:
                best[:] = [(trace, figure)]
            counts = Counter(trace.remat().values())
            summary = ", ".join(f"{count} x {name}" for name, count in counts.items()) or "no remat"
            progress.say(f"{summary} takes {budget_text(figure)}")
            progress.advance()
            return figure

        plain = shop.trace(dataclasses.replace(base, policy=NONE))
        if (most := measure(plain)) > budget:
            _descend(shop, options, base, budget, plain, most, measure)
    return best[0]


def _descend(
    shop: Workshop,
    options: MemoryOptions,
    base: Plan,
    budget: int,
    plain: Program,
    most: float,
    measure: Callable[[Program], float],
) -> None:
    blocks = list(plain.remat())
    if not blocks or not options.choices():
        raise _refusal(shop.name, budget, most, plain, "remat is 'none'" if blocks else NO_BLOCKS)
    *milder, strongest = options.choices()
    lean = shop.trace(dataclasses.replace(base, policy=strongest))
    least = measure(lean)
    for depth in _DEPTHS[1:] if options.selector is None else ():  # One stage of several blocks can be too much.
        if least <= budget:
            break
        finer = shop.trace(dataclasses.replace(base, policy=strongest, depth=depth))
        if finer.remat() == lean.remat():
            break
        base, lean, least = dataclasses.replace(base, depth=depth), finer, min(least, measure(finer))
    if least > budget:
        cause = (
            "; ".join(lean.session.refusals if lean.session else ()) or f"every block has the policy {strongest.name!r}"
        )
        raise _refusal(shop.name, budget, min(most, least), plain, cause if least < most else "remat does not lower it")
    estimates = {strongest: estimate_blocks(lean.jaxpr, tracing.platform())}
    for policy in milder:
        jaxpr = shop.trace(dataclasses.replace(base, policy=policy)).jaxpr
        estimates[policy] = estimate_blocks(jaxpr, tracing.platform())

    def measure_plan(by_block: _ladder.ByBlock) -> float:
        return measure(shop.trace(dataclasses.replace(base, policy=NONE, by_block=by_block)))

    _ladder.search(_ladder.ladder(list(lean.remat()), estimates), most, least, budget, measure_plan)


def _refusal(name: str, budget: int, smallest: float, plain: Program, cause: str) -> MemoryBudgetError:
    arguments = plain.argument_bytes
    if arguments > budget:
        advice = (
            f"Its arguments alone take {budget_text(arguments)}, so shard the state with rules='fsdp', or use smaller "
            "dtypes or a leaner optimizer"
        )
    else:
        advice = (
            "Try perfkit.value_and_grad(microbatches=...), a smaller batch, finer blocks with remat_on, "
            "perfkit.kernels for attention and the loss, or more devices"
        )
    exact = "" if smallest == math.inf else f" ({smallest:,.0f} bytes)"
    error = MemoryBudgetError(
        f"{name} does not fit memory_budget={budget_text(budget)}. The smallest figure reached is "
        f"{budget_text(smallest)}{exact} on each device: {cause}. {advice}, or raise the budget."
    )
    error.budget, error.smallest = budget, None if smallest == math.inf else int(smallest)
    return error


def remat_shortcomings(trace: Program, memory_bytes: int | None) -> list[str]:
    """Why a fixed policy does less than the user must expect."""
    if (session := trace.session) is None:
        return []
    if not session.applied:
        cause = NO_BLOCKS if session.selector is None else "it calls no module that remat_on selects"
        return [f"nothing is rematerialized: {cause}"]
    found = list(session.refusals)
    if missing := sorted({*session.default.saved_names} - jaxprs.checkpoint_names(trace.jaxpr)):
        found.append(f"no value has the checkpoint name {' or '.join(map(repr, missing))}")
    if session.default not in session.applied.values() or session.default.name == "offload":
        return found
    estimates = estimate_blocks(trace.jaxpr, tracing.platform())
    if not estimates:
        found.append("memory does not fall with remat, because no block is differentiated")
    elif (saving := estimated_saving(estimates.values())) <= _NOTICEABLE_SAVING * (memory_bytes or 0):
        found.append(
            f"memory does not fall with remat: it spares about {budget_text(max(saving, 0))} of "
            f"{budget_text(memory_bytes or 0)}. Choose other blocks with remat_on, or another policy"
        )
    return found
