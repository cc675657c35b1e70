"""Two ways to make a step need less memory. Internal to perfkit.

- Rematerialization: `_remat.py` checkpoints one call, `_modules.py` finds the blocks among a model's modules,
  `_session.py` gives each block of a trace its policy, and `_policies.py` says what a checkpoint keeps.
- Gradient accumulation: `microbatches/`.

Both use `_operations.py` to run parts of a jaxpr, and `_containers.py` to flatten a call's arguments.
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.memory._derivatives import differentiable_operands, traced_derivative
    from perfkit.memory._effects import in_checkpoint, must_run_once
    from perfkit.memory._modules import Selector, check_selector
    from perfkit.memory._operations import (
        FlatOperation,
        Listing,
        Region,
        Value,
        derived_from,
        is_on_host,
        listing_of,
        needed_for,
        run,
        trace_beside,
    )
    from perfkit.memory._policies import (
        DOTS,
        DOTS_NO_BATCH,
        FULL,
        NONE,
        Policy,
        PolicyLike,
        budget_text,
        parse_budget,
        parse_policy,
    )
    from perfkit.memory._remat import remat
    from perfkit.memory._session import NeedsModulesError, RematSession, Tagged
    from perfkit.memory.microbatches import value_and_grad

__getattr__, __dir__ = lazy_exports(globals())
