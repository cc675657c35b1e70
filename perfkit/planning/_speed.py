"""Searching for the plan that makes the whole step fastest.

Tracing tunes each call alone. Then one thing varies at a time, each in a stage of its own: the step's hyperparameters,
whether to fuse, each tunable call over its shortlist, the unrolling of rolled loops, and the remat plan. The record
lists what has been tried, so with a complete one nothing runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from perfkit import _report
from perfkit._compat import executables, tracing
from perfkit._text import digest_of
from perfkit.cache import builds_called_in
from perfkit.compiler import may_have_regions
from perfkit.distributed import Consensus
from perfkit.errors import MemoryBudgetError, RankError, TuningWarning
from perfkit.memory import Policy, budget_text
from perfkit.planning._budget import BudgetSearch, Fit
from perfkit.planning._plan import Build, Measure, MemoryOptions, Plan, TuningOptions, Variant
from perfkit.progress import Progress
from perfkit.timing import Deadline
from perfkit.tuning import (
    CHECK_VERSION,
    UNCOMPILED,
    Contest,
    Decision,
    EngineOptions,
    Field,
    Outcome,
    OutOfTime,
    RaceRules,
    Runnable,
    Trial,
    candidate_of,
    overlaid,
    record_winner,
    shortlist,
)

T = TypeVar("T")
_Maker = Callable[[], Fit]

_ENGINE = EngineOptions(timing_warmup_iterations=1, calls_per_round=1)
_RULES = RaceRules(rounds=4, patience=3)
_AS_WRITTEN = "as written"
_FUSED = "fused"
_UNROLLINGS = (1, 2, 3, 4)
_PLANNED = "least recomputation"  # The label of the remat plan that the budget's search found.


@dataclass(frozen=True, kw_only=True)
class _Stage:
    """One thing to vary. Its candidates go by label."""

    topic: str  # Starts the names of its trials in the record.
    title: str  # For the progress bar and for warnings.
    makers: Mapping[str, _Maker]
    entrants: list[str]  # Those that may win.
    current: str  # The one that the best variant so far has.
    reference: str  # The one whose results the others must give.
    check: bool = True


def recorded_plan(default: Plan, field: Field, record: Any, *, may_fuse: bool) -> Plan:
    """`default` with the settings in a step's record, if they make sense and have passed today's check."""
    if not isinstance(record, dict) or record.get("check") != CHECK_VERSION:
        record = {}
    hyperparams = field.find(record.get("hyperparams")) or field.default
    pins = record.get("pins")
    if not isinstance(pins, dict):
        pins = {}
    fuse = default.fuse or (may_fuse and record.get("fuse") is True)
    unroll = next((count for count in _UNROLLINGS if count == record.get("unroll")), default.unroll)
    return dataclasses.replace(default, hyperparams=hyperparams.config, pins=pins, fuse=fuse, unroll=unroll)


class SpeedSearch:
    """Trials run on copies of the state, and every rank takes part in each."""

    def __init__(
        self,
        name: str,
        memory: MemoryOptions,
        tuning: TuningOptions,
        given: Collection[str],
        build: Build,
        measure: Measure,
        ranks: Consensus,
        *,
        may_fuse: bool,
    ) -> None:
        self._name = name
        self._memory = memory
        self._tuning = tuning
        self._field = tuning.field_without(given)
        self._build_variant = build
        self._measure = measure
        self._ranks = ranks
        self._may_fuse = may_fuse
        self._deadline = Deadline(tuning.seconds or math.inf)
        self._plan = Plan()  # What the next stage varies.
        self._best: Fit | Exception = OutOfTime(UNCOMPILED)  # An exception while no variant works.
        self._trials: dict[str, Trial] = {}
        self._latest_decisions: Mapping[str, Decision] = {}
        self._slowest_build_seconds = 0.0
        self._mismatched: set[str] = set()  # The latest stage's candidates that gave other results.

    def run(self, plan: Plan, record: Any) -> tuple[Variant, dict[str, Any]]:
        """Start from `plan`, and try what `record` does not list. Returns the fastest variant and the new record."""
        self._start(plan, record)
        if isinstance(self._best, Fit) and executables.uses_refs(self._best.variant.lowered):
            _report.warn(TuningWarning(f"{self._name} is not timed, as a trial would change its jax.Ref."))
        else:
            self._choose_hyperparams()
            self._choose_fuse()
            for key in self._best_fit().variant.config_labels():
                self._choose_for_call(key)
            self._choose_unrolling()
            self._choose_remat()
        return self._best_fit().variant, self._to_record()

    def _start(self, plan: Plan, record: Any) -> None:
        self._trials = dict(Outcome.from_json(record).trials)
        if not isinstance(record, dict):
            record = {}
        self._plan = dataclasses.replace(plan, deadline=self._deadline)
        self._best = _attempt(lambda: self._fit(self._plan, record))
        if isinstance(self._best, Fit) and record.get("kernels", []) != _native_kernels(self._best.variant):
            self._trials.clear()  # They were of other native code.
        if isinstance(self._best, MemoryBudgetError):
            self._try_leanest_configs()

    def _try_leanest_configs(self) -> None:
        """The fastest config of each call does not fit the budget, but the one that needs least memory may."""
        decisions = self._latest_decisions
        leanest = self._ranks.adopt({key: shortlist(decision.site)[1] for key, decision in decisions.items()})
        pins = {key: label for key, label in leanest.items() if label}
        if any(label != decisions[key].candidate.label for key, label in pins.items()):
            self._plan = dataclasses.replace(self._plan, pins=pins)
            self._best = _attempt(lambda: self._fit(self._plan))

    def _to_record(self) -> dict[str, Any]:
        fit = self._best_fit()
        variant = fit.variant
        hyperparams = candidate_of(variant.plan.hyperparams).label
        chosen: dict[str, Any] = {"hyperparams": hyperparams, "pins": variant.config_labels()}
        if variant.plan.fuse:
            chosen["fuse"] = True
        if variant.plan.unroll > 1:
            chosen["unroll"] = variant.plan.unroll
        outcome = Outcome(digest_of(chosen, variant.program.block_policies()), self._trials)
        kernels = _native_kernels(variant)
        return {"function": self._name, **chosen, **fit.to_record(), "kernels": kernels, **outcome.to_json()}

    def _best_fit(self) -> Fit:
        if isinstance(self._best, Exception):
            raise self._best
        return self._best

    def _build(self, plan: Plan) -> Variant:
        variant = self._build_variant(plan)
        self._latest_decisions = variant.program.trace.decisions
        return variant

    def _budget_search(self) -> BudgetSearch:
        return BudgetSearch(self._name, self._memory, self._build, self._measure, self._ranks, may_fuse=self._may_fuse)

    def _fit(self, plan: Plan, record: Any = None) -> Fit:
        if self._memory.budget is None:
            return Fit(self._build(plan))
        return self._budget_search().run(plan, record)

    def _maker(self, **changes: Any) -> _Maker:
        """Makes the variant of the current plan with these changes."""
        return functools.partial(self._fit, dataclasses.replace(self._plan, **changes))

    def _choose_hyperparams(self) -> None:
        default = self._field.default
        if not default.config:
            return
        candidates = (default, *self._field.entrants)
        stage = _Stage(
            topic="hyperparams",
            title="hyperparams",
            makers={candidate.label: self._maker(hyperparams=candidate.config) for candidate in candidates},
            entrants=[candidate.label for candidate in self._field.entrants],
            current=candidate_of(self._plan.hyperparams).label,
            reference=default.label,
        )
        outcome = self._run_stage(stage)
        if outcome is not None and outcome.winner is None and not _ran_out_of_time(outcome):
            cause = self._best if isinstance(self._best, Exception) else None
            raise outcome.failure(self._name) from cause

    def _choose_fuse(self) -> None:
        """A step that its budget has had fused stays so."""
        if not self._may_fuse or self._best_fit().variant.plan.fuse:
            return
        if not may_have_regions(self._best_fit().variant.program.jaxpr):
            return
        makers = {_AS_WRITTEN: self._best_fit, _FUSED: self._maker(fuse=True)}
        stage = _Stage(
            topic="fuse", title="fuse", makers=makers, entrants=list(makers), current=_AS_WRITTEN, reference=_AS_WRITTEN
        )
        if self._what_is_left(stage) is None or not all(self._ranks.gather(self._deadline.left() > 0)):
            return
        untuned = dataclasses.replace(self._best_fit().variant.plan, fuse=True, deadline=None)
        if self._build_variant(untuned).program.is_fused():
            self._run_stage(stage)

    def _choose_for_call(self, key: str) -> None:
        variant = self._best_fit().variant
        decision = variant.program.trace.decisions.get(key)
        if decision is None or overlaid(decision.site):
            return
        site = decision.site
        current = decision.candidate.label
        listed, _ = self._ranks.adopt(shortlist(site))
        entrants = list(dict.fromkeys([current, *listed]))
        reference = current
        if site.operation.check and self._tuning.check:
            # Alone it ran on made-up values, which can hide a fault, as a mask that is all true does.
            reference = site.field.default.label
        pins = variant.config_labels()
        stage = _Stage(
            topic=key[:16],
            title=f"{site.operation.name}({site.summary})",
            makers={label: self._maker(pins={**pins, key: label}) for label in (reference, *entrants)},
            entrants=entrants,
            current=current,
            reference=reference,
            check=site.operation.check,
        )
        outcome = self._run_stage(stage)
        if outcome is not None:
            winner = self._best_fit().variant.config_labels().get(key, current)
            faults = {label: trial for label, trial in outcome.trials.items() if label in self._mismatched}
            record_winner(site, winner, faults)

    def _choose_unrolling(self) -> None:
        """With several layers in a turn, the compiler can fuse and overlap across them."""
        variant = self._best_fit().variant
        layers = variant.program.trace.rolled_layers
        counts = [count for count in _UNROLLINGS if count < layers and layers % count == 0]
        if len(counts) < 2:
            return
        pins = variant.config_labels()
        makers = {f"unroll={count}": self._maker(unroll=count, pins=pins) for count in (*counts, variant.plan.unroll)}
        current = f"unroll={variant.plan.unroll}"
        stage = _Stage(
            topic="roll", title="unrolling", makers=makers, entrants=list(makers), current=current, reference=current
        )
        self._run_stage(stage)

    def _choose_remat(self) -> None:
        """Recomputing more can be faster than recomputing least, as when the activations then fit a cache."""
        planned = self._best_fit().variant
        policies_in_use = set(planned.program.block_policies().values())
        if self._memory.budget is None or not policies_in_use:
            return
        makers: dict[str, _Maker] = {_PLANNED: self._best_fit}
        for policy in self._memory.choices():
            if policies_in_use != {policy.name}:
                makers[f"{policy.name} for every block"] = functools.partial(self._with_one_policy, planned, policy)
        stage = _Stage(
            topic="remat", title="remat", makers=makers, entrants=list(makers), current=_PLANNED, reference=_PLANNED
        )
        self._run_stage(stage)

    def _with_one_policy(self, planned: Variant, policy: Policy) -> Fit:
        plan = dataclasses.replace(planned.plan, policy=policy, by_block={}, pins=planned.config_labels())
        variant = self._build(plan)
        needed = self._budget_search().memory_bytes(variant)
        if needed > (self._memory.budget or math.inf):
            raise MemoryBudgetError(f"it takes {budget_text(needed)}, which is over the budget")
        return Fit(variant, needed)

    def _run_stage(self, whole_stage: _Stage) -> Outcome | None:
        """Race what has not been tried against the best variant, and keep the winner. None if nothing ran."""
        stage = self._what_is_left(whole_stage)
        if stage is None:
            return None
        had_variant = isinstance(self._best, Fit)
        labels = _in_building_order(stage)
        with Progress(f"Tuning {self._name} by {stage.title}", len(labels) + 1).shown() as progress:
            fits = {}
            runnables = {}
            for label in labels:
                fits[label], runnables[label] = self._prepare(stage, label)
                progress.advance()
            if had_variant and all(isinstance(fits[label], OutOfTime) for label in labels if label != stage.current):
                progress.say("no time is left to compile another candidate")
                return None
            contest = Contest(
                engine=_ENGINE,
                rules=_RULES,
                deadline=self._deadline,
                progress=progress,
                platform=tracing.platform(),
                check=stage.check,
                is_whole_step=True,
                gather=self._ranks.gather,
            )
            outcome = contest.hold(runnables, stage.entrants, stage.reference).within(self._deadline.seconds)
        outcome.show(progress)
        self._mismatched = contest.mismatched
        for label, trial in outcome.trials.items():
            self._trials[f"{stage.topic}: {label}"] = trial

        if outcome.winner is None and had_variant and not any(map(contest.has_run, labels)):
            if not _ran_out_of_time(outcome):
                _report.warn(TuningWarning(f"{outcome.failure(self._name)}\nIt is compiled without a trial."))
            return None
        cause = outcome.unproven_cause()
        if cause:
            _report.warn(TuningWarning(f"{self._name} keeps {stage.reference} for {stage.title}: {cause}."))
        chosen = outcome.winner or stage.reference
        fit = fits.get(chosen)
        if isinstance(fit, Fit) and contest.has_run(chosen):
            self._best = fit
            chosen_plan = fit.variant.plan
            self._plan = dataclasses.replace(
                self._plan, hyperparams=chosen_plan.hyperparams, fuse=chosen_plan.fuse, unroll=chosen_plan.unroll
            )
        return outcome

    def _what_is_left(self, stage: _Stage) -> _Stage | None:
        """`stage` without the entrants that the record has settled, or None if that leaves nothing to compare."""
        tried = {}
        if isinstance(self._best, Fit):
            names = {label: f"{stage.topic}: {label}" for label in stage.entrants}
            tried = {label: self._trials[name] for label, name in names.items() if name in self._trials}
        limit = self._deadline.seconds
        new = [label for label in stage.entrants if label not in tried or not tried[label].is_final(limit)]
        reference = stage.reference
        if stage.current in tried and not tried[stage.current].error:
            reference = stage.current  # It has matched the reference, and stands in for it.
        entrants = [label for label in stage.entrants if label == stage.current or label in new]
        if not new or {reference, *entrants} == {stage.current}:
            return None
        check = stage.check and self._tuning.check
        return dataclasses.replace(stage, entrants=entrants, reference=reference, check=check)

    def _prepare(self, stage: _Stage, label: str) -> tuple[Fit | Exception, Runnable | Exception]:
        """Build and compile one candidate. A compile cannot be interrupted, so none starts that would end too late."""
        is_current = label == stage.current
        is_needed = is_current or isinstance(self._best, Exception)
        has_time = self._slowest_build_seconds < self._deadline.left()
        if not all(self._ranks.gather(is_needed or has_time)):
            too_late = OutOfTime(UNCOMPILED)
            return too_late, too_late

        clock = Deadline()
        fit = _attempt(self._best_fit if is_current else stage.makers[label])
        if isinstance(fit, Exception):
            return fit, fit
        runnable = _attempt(lambda: self._measure(fit.variant).runnable())
        self._slowest_build_seconds = max(self._slowest_build_seconds, clock.spent())
        return fit, runnable


def _in_building_order(stage: _Stage) -> list[str]:
    """The reference and the current candidate come first, in case time runs out."""
    labels = []
    if stage.check:
        labels.append(stage.reference)
    if stage.current in stage.entrants:
        labels.append(stage.current)
    return list(dict.fromkeys([*labels, *stage.entrants]))


def _attempt(make: Callable[[], T]) -> T | Exception:
    try:
        return make()
    except (RankError, Warning):
        raise
    except Exception as error:  # noqa: BLE001 - a variant's failure is kept, and raised if no other works
        return error


def _ran_out_of_time(outcome: Outcome) -> bool:
    return any(trial.limit is not None for trial in outcome.trials.values())


def _native_kernels(variant: Variant) -> list[str]:
    return builds_called_in(variant.program.jaxpr)
