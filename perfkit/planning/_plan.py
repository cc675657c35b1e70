"""The choices that a trace is made with."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfkit import _text
from perfkit.memory import (
    DOTS,
    DOTS_NO_BATCH,
    FULL,
    NONE,
    Policy,
    RematSession,
    Selector,
    check_selector,
    parse_budget,
    parse_policy,
)
from perfkit.timing import Deadline
from perfkit.tuning import Config, Field, Grid, field_of


@dataclass(frozen=True, kw_only=True)
class Plan:
    policy: Policy | None = None  # For the blocks that `by_block` leaves out. None looks for no blocks.
    by_block: Mapping[str, Policy] = field(default_factory=dict)
    depth: int = 0  # How many levels below the outermost repeated submodules the blocks are.
    hyperparams: Config = field(default_factory=dict)  # The step's own.
    pins: Mapping[str, str] = field(default_factory=dict)  # The label of a tunable call's config, by its record's key.
    deadline: Deadline | None = None  # Set if the trace is to tune its calls.
    script: Mapping[str, list[str]] = field(default_factory=dict)  # Set to repeat an earlier trace's tuned settings.


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    seconds: float | None = None  # None if there is to be no search.
    field: Field = dataclasses.field(default_factory=lambda: field_of({}, {}))  # Of the step's own hyperparameters.
    grid: Grid = dataclasses.field(default_factory=dict)
    check: bool = True

    @staticmethod
    def seconds_of(tune: Any) -> float | None:
        if isinstance(tune, bool):
            return math.inf if tune else None
        if not isinstance(tune, numbers.Real) or not float(tune) > 0:
            raise ValueError(f"tune={tune!r} is not valid. Use True, False or a positive number of seconds.")
        return float(tune)

    def describe(self) -> dict[str, str]:
        labels = [candidate.label for candidate in (self.field.default, *self.field.entrants)]
        named = {
            "tune": self.seconds and ("True" if self.seconds == math.inf else f"{self.seconds:g}"),
            "hyperparams": self.field.default.label and _text.digest_of(labels)[:12],
            "check": not self.check and "False",
        }
        return {name: value for name, value in named.items() if isinstance(value, str) and value}

    def field_without(self, given: Collection[str]) -> Field:
        """What a caller leaves open."""
        open_grid = {name: values for name, values in self.grid.items() if name not in given}
        return field_of(open_grid, self.field.default.config)

    def roots(self) -> dict[str, Any]:
        configs = [candidate.config for candidate in (self.field.default, *self.field.entrants)]
        return {"the option hyperparams": configs} if self.field.default.config else {}


@dataclass(frozen=True)
class MemoryOptions:
    policy: Policy | None = None
    selector: Selector = None
    budget: int | None = None

    @staticmethod
    def parse(remat: Any, remat_on: Any, memory_budget: Any) -> "MemoryOptions":
        policy = None if remat is None else parse_policy(remat, "remat")
        if policy == NONE and remat_on is not None:
            raise ValueError("remat_on selects blocks to rematerialize, but remat is 'none'. Leave out one of them.")
        budget = None if memory_budget is None else parse_budget(memory_budget)
        return MemoryOptions(policy, check_selector(remat_on), budget)

    def describe(self) -> dict[str, str]:
        named = {"remat": self.policy and self.policy.name, "memory_budget": self.budget}
        return {name: str(value) for name, value in named.items() if value}

    def roots(self) -> dict[str, Any]:
        named = {"the option remat": self.policy and self.policy.function, "the option remat_on": self.selector}
        return {name: value for name, value in named.items() if value is not None}

    def fixed_policy(self) -> Policy | None:
        """With a budget, the one for when there can be no search."""
        if self.policy is None and (self.selector is not None or self.budget is not None):
            return FULL
        return None if self.policy == NONE else self.policy

    def choices(self) -> list[Policy]:
        """What a budget may give a block besides none. The last keeps least."""
        if self.policy is None:
            return [DOTS, DOTS_NO_BATCH, FULL]
        return [] if self.policy == NONE else [self.policy]

    def session(self, plan: Plan) -> RematSession | None:
        return None if plan.policy is None else RematSession(plan.policy, plan.by_block, self.selector, plan.depth)
