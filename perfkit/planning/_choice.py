"""Choosing the plan that a step is compiled with: as its options fix it, as a record has it, or by a search."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from perfkit import _report
from perfkit._compat import tracing
from perfkit._text import digest_of
from perfkit.cache import Request, add_record, find_record
from perfkit.distributed import Consensus
from perfkit.errors import TuningWarning
from perfkit.planning._budget import BudgetSearch, Fit
from perfkit.planning._plan import Build, Measure, MemoryOptions, Plan, TuningOptions, Variant
from perfkit.planning._speed import SpeedSearch, recorded_plan
from perfkit.timing import Phases
from perfkit.tuning import function_identity


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What a plan is chosen for."""

    request: Request
    function: Callable[..., Any]  # Only its code is read, since a record of its speed holds for that code alone.
    memory: MemoryOptions
    tuning: TuningOptions
    may_fuse: bool  # Whether a search is to choose `Plan.fuse`.
    default: Plan
    given: Collection[str]  # The names of the arguments that the caller passes.
    uses_disk: bool
    may_reuse: bool


@dataclass(frozen=True)
class Choice:
    """The chosen plan, already built."""

    variant: Variant
    record_key: str | None = None  # Set if it came from a search.


def choose_plan(goal: Goal, build: Build, measure: Measure, ranks: Consensus, phases: Phases) -> Choice:
    """Every rank gets the same plan. Without a budget or `tune`, `build` is called for the default one alone."""
    is_tuned = goal.tuning.seconds is not None
    if goal.memory.budget is None and not is_tuned:
        return Choice(_with_agreed_configs(build(goal.default), build, ranks))

    def build_alike(plan: Plan) -> Variant:
        return _with_agreed_configs(build(plan), build, ranks)

    name = goal.request.function
    key = _record_key(goal)
    keeps_record = goal.uses_disk or is_tuned  # Timing again could choose otherwise.
    record = None
    if keeps_record and (goal.may_reuse or ranks.are_ahead()):
        record = find_record(key, on_disk=goal.uses_disk)
    record = ranks.adopt(record)

    if is_tuned and tracing.unattached_device() is not None:
        return Choice(_without_timing(goal, record, build_alike, measure, ranks), key)
    if is_tuned:
        plan = _recorded_plan(goal, record)
        search = SpeedSearch(
            name, goal.memory, goal.tuning, goal.given, build_alike, measure, ranks, may_fuse=goal.may_fuse
        )
        with phases.of_the_rest("tune"):
            variant, record = search.run(plan, record)
    else:
        fit = _fit(goal, goal.default, record, build_alike, measure, ranks)
        variant = fit.variant
        record = {"function": name, **fit.to_record()}
    if keeps_record:
        add_record(key, record, on_disk=goal.uses_disk)
    return Choice(variant, key)


def _fit(goal: Goal, base: Plan, record: Any, build: Build, measure: Measure, ranks: Consensus) -> Fit:
    search = BudgetSearch(goal.request.function, goal.memory, build, measure, ranks, may_fuse=goal.may_fuse)
    return search.run(base, record)


def _recorded_plan(goal: Goal, record: Any) -> Plan:
    return recorded_plan(goal.default, goal.tuning.field_without(goal.given), record, may_fuse=goal.may_fuse)


def _without_timing(goal: Goal, record: Any, build: Build, measure: Measure, ranks: Consensus) -> Variant:
    """For devices that are not attached. The record stays as it is, so that the real machine makes its own search."""
    if record is None:
        name = goal.request.function
        message = f"{name} is compiled with default settings, as devices that are not attached time nothing."
        _report.warn(TuningWarning(message))
    plan = _recorded_plan(goal, record)
    if goal.memory.budget is None:
        return build(plan)
    return _fit(goal, plan, record, build, measure, ranks).variant


def _record_key(goal: Goal) -> str:
    """It leaves out JAX's version and the CPU's features, so that the plan is tried first after those change."""
    request = goal.request
    devices = {name: value for name, value in request.hardware.items() if name.endswith(" devices")}
    # More candidates or more time add to the same record.
    options = {name: value for name, value in request.options.items() if name not in ("tune", "hyperparams")}
    selector = goal.memory.selector
    selectors = selector if isinstance(selector, tuple) else (selector,)
    selected = [getattr(part, "__qualname__", "") for part in selectors]
    kind = "plan"
    if goal.tuning.seconds is not None:
        kind = f"tuning {function_identity(goal.function)}"
    return digest_of(kind, request.function, request.signature, options, devices, selected)


def _with_agreed_configs(variant: Variant, build: Build, ranks: Consensus) -> Variant:
    """Build again if the ranks' tunable calls took different configs, as when only some ranks have a record."""
    own = variant.config_labels()
    by_rank = ranks.gather(own)
    disputed = set()
    for key, label in by_rank[0].items():
        if any(labels.get(key, label) != label for labels in by_rank):
            disputed.add(key)
    if not disputed:
        return variant

    offers_by_rank = ranks.gather({key: [own[key], find_record(key)] for key in disputed & own.keys()})
    pins = dict(variant.plan.pins)
    for key in disputed:
        offers = [offers[key] for offers in offers_by_rank if key in offers]
        with_records = [(label, record) for label, record in offers if record]
        pins[key], record = (with_records or offers)[0]
        if record:
            add_record(key, record)
    return build(dataclasses.replace(variant.plan, pins=pins))
