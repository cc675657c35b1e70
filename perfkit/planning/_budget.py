"""Searching for the plan that fits a memory budget and recomputes least, and saying so when remat achieves nothing.

The search compiles the step as it is, then fused if it may choose that, and then with the strongest policy on every
block. If the budget lies between the last two, `_ladder` orders the plans in between by estimates, and a few more
compiles pick one of those.
"""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax

from perfkit._compat import jaxprs, tracing
from perfkit.compiler import Program, may_have_regions
from perfkit.distributed import Consensus
from perfkit.errors import MemoryBudgetError
from perfkit.memory import NONE, budget_text
from perfkit.planning import _ladder
from perfkit.planning._ladder import estimate_blocks, estimated_saving
from perfkit.planning._plan import Build, Measure, MemoryOptions, Plan, Variant
from perfkit.progress import Progress

_SAME_MEMORY = 0.02  # A recorded plan still holds if its memory has changed by less than this share.
_DEPTHS = (0, 1, 2)
_NOTICEABLE_SAVING = 0.01


@dataclass(frozen=True)
class Fit:
    """A variant that is within the budget, if there is one."""

    variant: Variant
    memory_bytes: float | None = None  # Set under a budget.

    def to_record(self) -> dict[str, Any]:
        """The part of a record that `BudgetSearch.run` reads."""
        if self.memory_bytes is None:
            return {}
        program = self.variant.program
        depth = None if program.trace.remat is None else program.trace.remat.depth
        plan = {"remat": program.block_policies(), "depth": depth, "fuse": self.variant.plan.fuse}
        return {**plan, "memory_bytes": int(self.memory_bytes)}


class BudgetSearch:
    """Nothing that it builds is run or stored."""

    def __init__(
        self, name: str, options: MemoryOptions, build: Build, measure: Measure, ranks: Consensus, *, may_fuse: bool
    ) -> None:
        assert options.budget is not None
        self._name = name
        self._options = options
        self._budget = options.budget
        self._build = build
        self._measure = measure
        self._ranks = ranks
        self._may_fuse = may_fuse
        self._latest_fit: Fit | None = None

    def run(self, base: Plan, record: Any) -> Fit:
        """Add remat and perhaps `fuse` to `base`: as `record` says if that still holds, and otherwise by a search.

        Raises:
            MemoryBudgetError: No plan fits.
        """
        recalled = self._recall(base, record)
        if recalled is not None:
            return recalled
        title = f"Fitting {self._name} into {budget_text(self._budget)}"
        with Progress(title, 2 + self._may_fuse + _ladder.MAX_PROBES).shown() as progress:
            self._search(base, progress)
        assert self._latest_fit is not None
        return self._latest_fit

    def memory_bytes(self, variant: Variant) -> float:
        """The most that any rank needs. It is infinite if the compiler refuses the program for its size."""
        needed: float | None
        try:
            needed = self._measure(variant).memory_bytes
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            needed = math.inf
        if needed is None:
            raise ValueError("memory_budget needs the compiler's memory figures, which this backend does not give.")
        return max(self._ranks.gather(needed))

    def _recall(self, base: Plan, record: Any) -> Fit | None:
        """The recorded plan, if it takes the memory that it did. If not, the code has changed, and so may the plan."""
        if not isinstance(record, dict):
            return None
        names = record.get("remat")
        recorded_bytes = record.get("memory_bytes")
        if not isinstance(names, dict) or type(recorded_bytes) is not int:
            return None
        policies = {policy.name: policy for policy in self._options.choices()}
        by_block = {block: policies.get(str(name), NONE) for block, name in names.items()}
        depth = 0
        if record.get("depth") in _DEPTHS:
            depth = int(record["depth"])
        if self._may_fuse and record.get("fuse") is True:
            base = dataclasses.replace(base, fuse=True)

        variant = self._build(dataclasses.replace(base, policy=NONE, by_block=by_block, depth=depth))
        needed = self.memory_bytes(variant)
        if needed > self._budget or abs(needed - recorded_bytes) > _SAME_MEMORY * recorded_bytes:
            return None
        return Fit(variant, recorded_bytes)

    def _search(self, base: Plan, progress: Progress) -> None:
        """Each variant that it tries and that fits recomputes less than the one before, so the latest is the best."""
        plain = self._build(dataclasses.replace(base, policy=NONE))
        most = self._try(plain, progress)
        if most > self._budget and self._may_fuse and not base.fuse:
            plain, most = self._fused_if_leaner(plain, most, progress)
            base = dataclasses.replace(base, fuse=plain.plan.fuse)
        if most <= self._budget:
            return
        if not plain.program.block_policies():
            raise self._refusal(most, plain, _why_no_blocks(plain.program))
        if not self._options.choices():
            raise self._refusal(most, plain, "remat is 'none'")

        *milder, strongest = self._options.choices()
        lean, least = self._leanest(dataclasses.replace(base, policy=strongest), progress)
        if least > self._budget:
            raise self._refusal(min(most, least), plain, _why_no_leaner(lean, has_helped=least < most))

        base = dataclasses.replace(base, depth=lean.plan.depth)
        estimates = {strongest: estimate_blocks(lean.program.jaxpr, tracing.platform())}
        for policy in milder:
            variant = self._build(dataclasses.replace(base, policy=policy))
            estimates[policy] = estimate_blocks(variant.program.jaxpr, tracing.platform())

        def try_policies(by_block: _ladder.ByBlock) -> float:
            return self._try(self._build(dataclasses.replace(base, policy=NONE, by_block=by_block)), progress)

        rungs = _ladder.ladder(list(lean.program.block_policies()), estimates)
        _ladder.search(rungs, most, least, self._budget, try_policies)

    def _fused_if_leaner(self, plain: Variant, needed: float, progress: Progress) -> tuple[Variant, float]:
        """The variant with `fuse` and its memory, or else the arguments."""
        if not may_have_regions(plain.program.jaxpr):
            return plain, needed
        fused = self._build(dataclasses.replace(plain.plan, fuse=True))
        if not fused.program.is_fused():
            return plain, needed
        fused_needs = self._try(fused, progress)
        if fused_needs > needed or fused_needs == needed < math.inf:
            return plain, needed
        return fused, fused_needs

    def _leanest(self, plan: Plan, progress: Progress) -> tuple[Variant, float]:
        """The variant of `plan`, and the least memory reached. Blocks get finer for as long as it does not fit."""
        lean = self._build(plan)
        least = self._try(lean, progress)
        if self._options.selector is not None:
            return lean, least
        for depth in _DEPTHS[1:]:  # One stage of several blocks can be too much.
            if least <= self._budget:
                break
            finer = self._build(dataclasses.replace(plan, depth=depth))
            if finer.program.block_policies() == lean.program.block_policies():
                break
            lean = finer
            least = min(least, self._try(finer, progress))
        return lean, least

    def _try(self, variant: Variant, progress: Progress) -> float:
        needed = self.memory_bytes(variant)
        if needed <= self._budget:
            self._latest_fit = Fit(variant, needed)
        counts = Counter(variant.program.block_policies().values())
        policies = ", ".join(f"{count} x {name}" for name, count in counts.items())
        fusing = ", fused," if variant.program.is_fused() else ""
        progress.say(f"{policies or 'no remat'}{fusing} takes {budget_text(needed)}")
        progress.advance()
        return needed

    def _refusal(self, smallest: float, plain: Variant, cause: str) -> MemoryBudgetError:
        arguments = plain.program.argument_bytes()
        if arguments > self._budget:
            advice = (
                f"Its arguments alone take {budget_text(arguments)}, so shard the state with rules='fsdp', or use "
                "smaller dtypes or a leaner optimizer"
            )
        else:
            advice = (
                "Try perfkit.value_and_grad(microbatches=...), a smaller batch, finer blocks with remat_on, "
                "fuse=True, precision='bfloat16' or more devices"
            )
        if plain.program.trace.rolled_layers:
            cause += ", and roll=True holds a stacked copy of the layers' weights and all their gradients at once"
        reached = budget_text(smallest)
        if smallest < math.inf:
            reached += f" ({smallest:,.0f} bytes)"
        error = MemoryBudgetError(
            f"{self._name} does not fit memory_budget={budget_text(self._budget)}. The smallest figure reached is "
            f"{reached} on each device: {cause}. {advice}, or raise the budget."
        )
        error.budget = self._budget
        error.smallest = int(smallest) if smallest < math.inf else None
        return error


def _why_no_blocks(program: Program) -> str:
    session = program.trace.remat
    assert session is not None
    if session.obstacle:
        return f"no repeated block was found among its modules, and its equations are hidden, as {session.obstacle}"
    return (
        "no repeated block was found among its modules or in the code that it differentiates; wrap the blocks' "
        "function in perfkit.remat, or name their NNX or Equinox class in remat_on"
    )


def _why_no_leaner(lean: Variant, *, has_helped: bool) -> str:
    session = lean.program.trace.remat
    assert session is not None
    if not has_helped:
        return "remat does not lower it"
    return "; ".join(session.refusals) or f"every block has the policy {session.default.name!r}"


def remat_shortcomings(program: Program, memory_bytes: int | None) -> list[str]:
    """The ways in which a fixed policy does less than the user must expect."""
    session = program.trace.remat
    if session is None:
        return []
    if not session.applied and session.selector is None:
        return [f"nothing is rematerialized: {_why_no_blocks(program)}"]
    if not session.applied:
        return ["nothing is rematerialized: it calls no module that remat_on selects"]

    found = list(session.refusals)
    missing = sorted(set(session.default.saved_names) - jaxprs.checkpoint_names(program.jaxpr))
    if missing:
        found.append(f"no value has the checkpoint name {' or '.join(map(repr, missing))}")
    if session.default not in session.applied.values() or session.default.name == "offload":
        return found

    estimates = estimate_blocks(program.jaxpr, tracing.platform())
    if not estimates:
        return [*found, "memory does not fall with remat, because no block is differentiated"]
    saving = estimated_saving(estimates.values())
    total = memory_bytes or 0
    if saving <= _NOTICEABLE_SAVING * total:
        found.append(
            f"memory does not fall with remat: it spares about {budget_text(max(saving, 0))} of {budget_text(total)}. "
            "Choose other blocks with remat_on, or another policy"
        )
    return found
