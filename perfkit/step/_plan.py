"""The choices that a trace is made with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from perfkit.memory import _blocks, _budget, _policies
from perfkit.memory._blocks import Selector
from perfkit.memory._interception import Session
from perfkit.memory._policies import Policy


@dataclass(frozen=True, kw_only=True)
class Plan:
    policy: Policy | None = None  # For the blocks that `by_block` leaves out. None looks for no blocks.
    by_block: Mapping[str, Policy] = field(default_factory=dict)
    depth: int = 0  # How many levels below the outermost repeated submodules the blocks are.


@dataclass(frozen=True)
class MemoryOptions:
    policy: Policy | None = None
    selector: Selector = None
    budget: int | None = None

    @staticmethod
    def parse(remat: Any, remat_on: Any, memory_budget: Any) -> "MemoryOptions":
        policy = None if remat is None else _policies.parse(remat, "remat")
        if policy == _policies.NONE and remat_on is not None:
            raise ValueError("remat_on selects blocks to rematerialize, but remat is 'none'. Leave out one of them.")
        budget = None if memory_budget is None else _budget.parse(memory_budget)
        return MemoryOptions(policy, _blocks.check_selector(remat_on), budget)

    def describe(self) -> dict[str, str]:
        named = {"remat": self.policy and self.policy.name, "memory_budget": self.budget}
        return {name: str(value) for name, value in named.items() if value}

    def roots(self) -> dict[str, Any]:
        named = {"the option remat": self.policy and self.policy.function, "the option remat_on": self.selector}
        return {name: value for name, value in named.items() if value is not None}

    def fixed_plan(self) -> Plan:
        """With a budget, the plan for when there can be no search."""
        if self.policy is None and (self.selector is not None or self.budget is not None):
            return Plan(policy=_policies.FULL)
        return Plan(policy=None if self.policy == _policies.NONE else self.policy)

    def choices(self) -> list[Policy]:
        """What a budget may give a block besides none. The last keeps least."""
        if self.policy is None:
            return [_policies.DOTS, _policies.DOTS_NO_BATCH, _policies.FULL]
        return [] if self.policy == _policies.NONE else [self.policy]

    def session(self, plan: Plan) -> Session | None:
        return None if plan.policy is None else Session(plan.policy, plan.by_block, self.selector, plan.depth)
