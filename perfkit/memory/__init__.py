"""Rematerialization, its planner, and microbatching. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.memory._blocks import Selector, check_selector
    from perfkit.memory._budget import budget_text, parse_budget
    from perfkit.memory._interception import RematSession, Tagged
    from perfkit.memory._microbatches import value_and_grad
    from perfkit.memory._policies import DOTS, DOTS_NO_BATCH, FULL, NONE, Policy, PolicyLike, parse_policy
    from perfkit.memory._remat import remat

__getattr__, __dir__ = lazy_exports(globals())
