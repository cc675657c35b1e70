"""What `status()` and `history()` report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Source = Literal["compiled", "memory", "disk", "checkpoint"]


@dataclass(frozen=True, kw_only=True)
class Status:
    """How one executable came to be.

    Attributes:
        source: Where it came from when it was first needed.
        traced: Whether the function's Python body had to run.
        audited: Whether a later trace has confirmed an executable that was taken without one.
        reason: What changed or was missing, by argument path, variable or file. Empty if nothing did.
        seconds: Time spent, by phase: `lookup`, `fingerprint`, `trace`, `lower`, `compile`, `load`, `store`,
            `agree`, which is the wait for other ranks, and `tune`, the trials of the whole step.
        memory_bytes: Arguments + outputs - aliased + temporaries on each device, if the compiler says.
        hyperparams: The settings of tunable calls, and the step's own, by function name. Calls of one function with
            further signatures are `name#2` and so on.
        remat: Each block's policy, such as `{"Block 0": "full", "Block 1": "none"}`, with blocks numbered in the order
            of their calls. None if neither `remat` nor `memory_budget` is set.
    """

    source: Source
    traced: bool
    reason: str
    seconds: Mapping[str, float]
    memory_bytes: int | None
    hyperparams: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    remat: Mapping[str, str] | None = None
    audited: bool = False


@dataclass
class StatusHolder:
    """Holds an executable's current `Status`, which its audit replaces."""

    status: Status

    def note_audit(self) -> None:
        self.status = replace(self.status, audited=True)
