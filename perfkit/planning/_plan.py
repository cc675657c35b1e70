"""A plan, the options that bound the choice of one, and what a search is given to try plans with."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from perfkit._checks import check_choice
from perfkit._compat import executables
from perfkit._text import digest_of
from perfkit.compiler import Passes, Program, RewriteSession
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
from perfkit.tuning import Config, Field, Grid, Runnable, field_of


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The choices that a trace is made with."""

    policy: Policy | None = None  # For the blocks that `by_block` leaves out. None disables per-block remat.
    by_block: Mapping[str, Policy] = dataclasses.field(default_factory=dict)
    depth: int = 0  # How many levels below the outermost repeated submodules the blocks are.
    fuse: bool = False
    unroll: int = 1  # The most layers in each turn of a loop that `roll` makes.
    hyperparams: Config = dataclasses.field(default_factory=dict)  # The step's own.
    # The label of the config that a tunable call must take, by the key of its record.
    pins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    deadline: Deadline | None = None  # Set if the trace is to tune its calls.
    # Set to repeat the configs of an earlier trace, call by call.
    script: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)

    def without(self, given: Collection[str]) -> "Plan":
        """This plan, less the hyperparameters that the caller has passed."""
        hyperparams = {name: value for name, value in self.hyperparams.items() if name not in given}
        return dataclasses.replace(self, hyperparams=hyperparams)


@dataclass(frozen=True, eq=False)
class Variant:
    """A step as one plan makes it."""

    plan: Plan
    program: Program
    lowered: jax.stages.Lowered
    seconds: float  # That tracing and lowering took.

    def captured(self) -> list[Any]:
        """The arrays that its program closes over."""
        return [*self.program.jaxpr.consts, *executables.constants(self.lowered)]

    def config_labels(self) -> dict[str, str]:
        """The config that each tunable call took, in the form of `Plan.pins`."""
        return {key: decision.candidate.label for key, decision in self.program.trace.decisions.items()}


@dataclass(frozen=True)
class Measured:
    """A variant, compiled but not stored."""

    memory_bytes: int | None  # On each device, if the compiler says.
    runnable: Callable[[], Runnable]  # Prepares it for timing and checking, on copies of the state.


# These two functions are all that a search knows of a step.
Build = Callable[[Plan], Variant]
Measure = Callable[[Variant], Measured]


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """The options `tune`, `hyperparams` and `check`."""

    seconds: float | None = None  # None if there is to be no search.
    grid: Grid = dataclasses.field(default_factory=dict)  # Of the step's own hyperparameters.
    field: Field = dataclasses.field(default_factory=lambda: field_of({}, {}))  # The candidates in that grid.
    check: bool = True

    @staticmethod
    def seconds_of(tune: Any) -> float | None:
        """The time limit that the option `tune` stands for."""
        if tune is False:
            return None
        if tune is True:
            return math.inf
        if not isinstance(tune, numbers.Real) or not float(tune) > 0:
            raise ValueError(f"tune={tune!r} is not valid. Use True, False or a positive number of seconds.")
        return float(tune)

    def describe(self) -> dict[str, str]:
        """Those that are set, for a request."""
        described = {}
        if self.seconds is not None:
            described["tune"] = "True" if self.seconds == math.inf else f"{self.seconds:g}"
        if self.field.default.label:
            labels = [candidate.label for candidate in (self.field.default, *self.field.entrants)]
            described["hyperparams"] = digest_of(labels)[:12]
        if not self.check:
            described["check"] = "False"
        return described

    def roots(self) -> dict[str, Any]:
        """The values that a fingerprint must take in, because `describe` cannot pin them down."""
        if not self.field.default.config:
            return {}
        configs = [candidate.config for candidate in (self.field.default, *self.field.entrants)]
        return {"the option hyperparams": configs}

    def field_without(self, given: Collection[str]) -> Field:
        """The candidates for the hyperparameters that the caller did not pass."""
        open_grid = {name: values for name, values in self.grid.items() if name not in given}
        return field_of(open_grid, self.field.default.config)


@dataclass(frozen=True, kw_only=True)
class RewriteOptions:
    """The options `fuse`, `precision` and `roll`."""

    fuse: bool | None = None  # None leaves it to a search.
    precision: str | None = None
    roll: bool | None = None  # None rolls nothing, but allows the advice to.

    def __post_init__(self) -> None:
        check_choice("fuse", self.fuse, (True, False, None))
        check_choice("precision", self.precision, ("bfloat16", None))
        check_choice("roll", self.roll, (True, False, None))

    def describe(self) -> dict[str, str]:
        """Those that are set, for a request."""
        return {name: str(value) for name, value in vars(self).items() if value is not None}

    def session(self, plan: Plan, remat: RematSession | None, *, is_outermost: bool) -> RewriteSession | None:
        """What rewrites one trace, and looks for the blocks of `remat` in its equations."""
        passes = Passes(fuses=plan.fuse, narrows=self.precision is not None, unroll=plan.unroll if self.roll else None)
        if not passes.kinds() and remat is None:
            return None
        is_asked_for = any((self.fuse, self.precision, self.roll))
        return RewriteSession(passes, remat, is_asked_for=is_asked_for, is_outermost=is_outermost)


@dataclass(frozen=True)
class MemoryOptions:
    """The options `remat`, `remat_on` and `memory_budget`."""

    policy: Policy | None = None
    selector: Selector = None
    budget: int | None = None

    @staticmethod
    def parse(remat: Any, remat_on: Any, memory_budget: Any) -> "MemoryOptions":
        policy = None
        if remat is not None:
            policy = parse_policy(remat, "remat")
        if policy == NONE and remat_on is not None:
            raise ValueError("remat_on selects blocks to rematerialize, but remat is 'none'. Leave out one of them.")
        budget = None
        if memory_budget is not None:
            budget = parse_budget(memory_budget)
        return MemoryOptions(policy, check_selector(remat_on), budget)

    def describe(self) -> dict[str, str]:
        """Those that are set, for a request."""
        described = {}
        if self.policy is not None:
            described["remat"] = self.policy.name
        if self.budget:
            described["memory_budget"] = str(self.budget)
        return described

    def roots(self) -> dict[str, Any]:
        """The values that a fingerprint must take in, because `describe` cannot pin them down."""
        roots: dict[str, Any] = {}
        if self.policy is not None and self.policy.function is not None:
            roots["the option remat"] = self.policy.function
        if self.selector is not None:
            roots["the option remat_on"] = self.selector
        return roots

    def fixed_policy(self) -> Policy | None:
        """The policy of every block when nothing is searched. With a budget, that is under a transformation."""
        if self.policy is None and (self.selector is not None or self.budget is not None):
            return FULL
        if self.policy == NONE:
            return None
        return self.policy

    def choices(self) -> list[Policy]:
        """The policies that a budget may give a block, besides none. The last keeps least."""
        if self.policy is None:
            return [DOTS, DOTS_NO_BATCH, FULL]
        if self.policy == NONE:
            return []
        return [self.policy]

    def session(self, plan: Plan) -> RematSession | None:
        """What applies the plan's policies in one trace."""
        if plan.policy is None:
            return None
        return RematSession(plan.policy, plan.by_block, self.selector, plan.depth)
