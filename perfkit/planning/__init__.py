"""Searches over plans, for a memory budget or for speed."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.planning._budget import remat_shortcomings
    from perfkit.planning._choice import Choice, Goal, choose_plan
    from perfkit.planning._plan import Measure, Measured, MemoryOptions, Plan, RewriteOptions, TuningOptions, Variant

__getattr__, __dir__ = lazy_exports(globals())
