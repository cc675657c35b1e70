"""Choosing a step's plan by the time of the whole step.

Tracing tunes each call alone. Then one thing varies at a time: the step's own hyperparameters, each call over its
shortlist, and the remat plan. The record lists what has been tried, so with a complete one nothing runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from perfkit import _report, _text
from perfkit._compat import executables, tracing
from perfkit.cache import builds_called_in
from perfkit.compiler import Program
from perfkit.errors import MemoryBudgetError, RankError, TuningWarning
from perfkit.memory import Policy, budget_text
from perfkit.planning import _budget
from perfkit.planning._budget import fit_budget
from perfkit.planning._plan import Plan
from perfkit.progress import Progress
from perfkit.state import Call
from perfkit.step import Options, TrialInputs
from perfkit.timing import Deadline
from perfkit.tuning import (
    CHECK_VERSION,
    UNCOMPILED,
    Contest,
    EngineOptions,
    Outcome,
    OutOfTime,
    RaceRules,
    Runnable,
    candidate_of,
    overlaid,
    record_winner,
    shortlist,
)

if TYPE_CHECKING:
    from perfkit.planning._choice import Planning

_ENGINE = EngineOptions(timing_warmup_iterations=1, calls_per_round=1)
_RULES = RaceRules(rounds=4, patience=3)
_PLANNED = "least recomputation"


class _Variant(NamedTuple):
    trace: Program
    figure: float | None  # Set under a budget.


_Maker = Callable[[], _Variant]


def recorded_plan(options: Options, call: Call, record: Any) -> Plan:
    """The settings in a step's record, if they make sense and have passed today's check, or else the defaults."""
    if not isinstance(record, dict) or record.get("check") != CHECK_VERSION:
        record = {}
    field = options.tuning.field_without(call.given_names())
    own, pins = field.find(record.get("hyperparams")) or field.default, record.get("pins")
    return dataclasses.replace(
        options.fixed_plan(), hyperparams=own.config, pins=pins if isinstance(pins, dict) else {}
    )


class StepSearch:
    def __init__(self, shop: "Planning", record: Any) -> None:
        self._shop, self._options = shop, shop.step.options
        self._record = record if isinstance(record, dict) else {}
        self._deadline = Deadline(self._options.tuning.seconds or math.inf)
        self._trials = dict(Outcome.from_json(record).trials)
        self._rehearsal = TrialInputs(shop.call, shop.specs)
        self._build_seconds, self._mismatched = 0.0, set[str]()
        self._field = self._options.tuning.field_without(shop.call.given_names())
        self._plan = dataclasses.replace(recorded_plan(self._options, shop.call, record), deadline=self._deadline)
        self._best = _attempt(functools.partial(self._build, self._plan, self._record))
        if isinstance(self._best, _Variant) and self._record.get("kernels", []) != _kernels(self._best.trace):
            self._trials.clear()  # They were of other native code.

    def run(self) -> tuple[Program, dict[str, Any]]:
        """The chosen trace, and its record."""
        if isinstance(self._best, MemoryBudgetError):
            self._slim_down()
        if not isinstance(self._best, Exception) and executables.uses_refs(self._best.trace.lowered):
            _report.warn(TuningWarning(f"{self._shop.name} is not timed, as a trial would change its jax.Ref."))
        else:
            self._choose_hyperparams()
            for key in list(self._variant().trace.decisions):
                self._choose_for_call(key)
            self._choose_remat()
        trace, figure = self._variant()
        chosen = {"hyperparams": candidate_of(trace.plan.hyperparams).label, "pins": _labels(trace)}
        fitted = {} if figure is None else _budget.to_record(trace, figure)
        named = {"function": self._shop.name, **chosen, **fitted, "kernels": _kernels(trace)}
        return trace, {**named, **Outcome(_text.digest_of(chosen, trace.remat()), self._trials).to_json()}

    def _variant(self) -> _Variant:
        if isinstance(self._best, Exception):
            raise self._best
        return self._best

    def _build(self, plan: Plan, record: Any = None) -> _Variant:
        shop, memory = self._shop, self._options.memory
        if memory.budget is None:
            return _Variant(shop.trace(plan), None)
        return _Variant(*fit_budget(shop, memory, plan, record))

    def _slim_down(self) -> None:
        """The fastest config of each call does not fit, but the leanest may."""
        decisions = self._shop.latest_decisions
        lean = self._shop.peers.adopt({key: shortlist(made.site)[1] for key, made in decisions.items()})
        if any(label and label != decisions[key].candidate.label for key, label in lean.items()):
            self._plan = dataclasses.replace(self._plan, pins={key: label for key, label in lean.items() if label})
            self._best = _attempt(functools.partial(self._build, self._plan))

    def _changed(self, **changes: Any) -> _Maker:
        return functools.partial(self._build, dataclasses.replace(self._plan, **changes))

    def _choose_hyperparams(self) -> None:
        field = self._field
        if not field.default.config:
            return
        makers = {c.label: self._changed(hyperparams=c.config) for c in (field.default, *field.entrants)}
        current, entrants = candidate_of(self._plan.hyperparams).label, [c.label for c in field.entrants]
        outcome = self._stage("hyperparams", "hyperparams", makers, entrants, current, field.default.label)
        if outcome is not None and outcome.winner is None and all(t.limit is None for t in outcome.trials.values()):
            raise outcome.failure(self._shop.name) from (self._best if isinstance(self._best, Exception) else None)

    def _choose_for_call(self, key: str) -> None:
        trace = self._variant().trace
        if (made := trace.decisions.get(key)) is None or overlaid(made.site):
            return
        site, current = made.site, made.candidate.label
        (listed, _), default = self._shop.peers.adopt(shortlist(site)), site.field.default.label
        # Alone it ran on made-up values, which can hide a fault, as a mask that is all true does.
        reference = default if site.operation.check and self._options.tuning.check else current
        entrants = list(dict.fromkeys([current, *listed]))
        makers = {label: self._changed(pins={**_labels(trace), key: label}) for label in (reference, *entrants)}
        title = f"{site.operation.name}({site.summary})"
        if outcome := self._stage(key[:16], title, makers, entrants, current, reference, check=site.operation.check):
            faults = {label: trial for label, trial in outcome.trials.items() if label in self._mismatched}
            record_winner(site, _labels(self._variant().trace).get(key, current), faults)

    def _choose_remat(self) -> None:
        trace, memory = self._variant().trace, self._options.memory
        if memory.budget is None or not trace.remat():
            return
        uniform = {*trace.remat().values()}
        makers: dict[str, _Maker] = {_PLANNED: self._variant}
        for policy in memory.choices():
            if uniform != {policy.name}:
                makers[f"{policy.name} for every block"] = functools.partial(self._uniformly, trace, policy)
        self._stage("remat", "remat", makers, list(makers), _PLANNED, _PLANNED)

    def _uniformly(self, planned: Program, policy: Policy) -> _Variant:
        trace = self._shop.trace(dataclasses.replace(planned.plan, policy=policy, by_block={}, pins=_labels(planned)))
        if (figure := self._shop.memory_bytes(trace)) > (self._options.memory.budget or math.inf):
            raise MemoryBudgetError(f"it takes {budget_text(figure)}, which is over the budget")
        return _Variant(trace, figure)

    def _stage(
        self,
        topic: str,
        title: str,
        makers: Mapping[str, _Maker],
        entrants: list[str],
        current: str,
        reference: str,
        *,
        check: bool = True,
    ) -> Outcome | None:
        """Race whatever has not been tried against the current variant. None if there is nothing to do."""
        limit, works = self._deadline.seconds, not isinstance(self._best, Exception)
        tried = {label: trial for label in entrants if (trial := self._trials.get(f"{topic}: {label}")) and works}
        new = [label for label in entrants if label not in tried or not tried[label].is_final(limit)]
        if current in tried and not tried[current].error:  # It has matched the reference, and stands in for it.
            reference = current
        entrants = [label for label in entrants if label == current or label in new]
        if not new or {reference, *entrants} == {current}:
            return None
        check = check and self._options.tuning.check
        labels = list(dict.fromkeys([*[reference] * check, *[current] * (current in entrants), *entrants]))
        with Progress(f"Tuning {self._shop.name} by {title}", len(labels) + 1).shown() as progress:
            variants, programs = {}, {}
            for label in labels:
                variants[label], programs[label] = self._prepare(self._variant if label == current else makers[label])
                progress.advance()
            if works and all(isinstance(variants[label], OutOfTime) for label in labels if label != current):
                progress.say("no time is left to compile another candidate")
                return None
            contest = Contest(
                engine=_ENGINE,
                rules=_RULES,
                deadline=self._deadline,
                progress=progress,
                platform=tracing.platform(),
                check=check,
                is_whole_step=True,
                gather=self._shop.peers.gather,
            )
            outcome = contest.hold(programs, entrants, reference).within(limit)
        outcome.show(progress)
        self._mismatched = contest.mismatched
        self._trials.update({f"{topic}: {label}": trial for label, trial in outcome.trials.items()})
        if outcome.winner is None and works and not any(map(contest.has_run, labels)):
            if all(trial.limit is None for trial in outcome.trials.values()):
                _report.warn(TuningWarning(f"{outcome.failure(self._shop.name)}\nIt is compiled without a trial."))
            return None
        cause = outcome.unproven_cause()
        if cause:
            _report.warn(TuningWarning(f"{self._shop.name} keeps {reference} for {title}: {cause}."))
        chosen = outcome.winner or reference
        if isinstance(variant := variants.get(chosen), _Variant) and contest.has_run(chosen):
            self._best = variant
            self._plan = dataclasses.replace(self._plan, hyperparams=variant.trace.plan.hyperparams)
        return outcome

    def _prepare(self, make: _Maker) -> tuple[_Variant | Exception, Runnable | Exception]:
        """A compile cannot be interrupted, so none starts unless the slowest so far would end in time."""
        is_needed = make == self._variant or isinstance(self._best, Exception)
        if not all(self._shop.peers.gather(is_needed or self._build_seconds < self._deadline.left())):
            return (late := OutOfTime(UNCOMPILED)), late
        clock = Deadline()
        if isinstance(variant := _attempt(make), Exception):
            return variant, variant
        program = _attempt(lambda: self._rehearsal.program(variant.trace, self._shop.compile(variant.trace)))
        self._build_seconds = max(self._build_seconds, clock.spent())
        return variant, program


def _attempt(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (RankError, Warning):
        raise
    except Exception as error:  # noqa: BLE001 - a variant's failure is kept, and raised if no other works
        return error


def _kernels(trace: Program) -> list[str]:
    return builds_called_in(trace.jaxpr)


def _labels(trace: Program) -> dict[str, str]:
    return {key: made.candidate.label for key, made in trace.decisions.items()}
