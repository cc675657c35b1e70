"""What a first call leaves behind: an executable, and its status in the function's history."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax

from perfkit.cache import Artifact, Request, changed_names
from perfkit.compiler import Arithmetic, Donation, Rewrite, StaticNumbers
from perfkit.distributed import Lockstep, RowCheck
from perfkit.errors import RecompileWarning
from perfkit.state import Changes

Source = Literal["compiled", "memory", "disk", "checkpoint"]
RECOMPILES_BEFORE_WARNING = 3
_SIGNATURES_COMPARED = 8
_MAX_STATUSES = 10_000


@dataclass(frozen=True, kw_only=True)
class Executable:
    """A compiled program, and all that it takes to call it with arguments of one structure."""

    compiled: jax.stages.Compiled
    changes: Changes
    donation: Donation
    captured: Sequence[Any]  # The arrays that it closes over.
    static: StaticNumbers  # It serves only calls that pass these,
    arithmetic: Arithmetic  # and whose other Python ints do not wrap.
    flops: int
    artifact: Artifact | None = None  # Held so that checkpoints carry it for as long as it can run.
    lockstep: Lockstep | None = None  # Set if it spans several processes.
    row_check: RowCheck | None = None  # Set if ranks must pass it the same local arrays.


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
        flops: Those of the model's matmuls and convolutions in one call, forward and backward, on all devices
            together. Every turn of a loop counts. Recomputation and the optimizer do not.
        matmul_dtype: The type that most of them multiply, or None if there are none.
        device_kind: What it runs on, as JAX names it.
        device_count: On how many devices.
        hyperparams: The settings of tunable calls, and the step's own, by function name. Calls of one function with
            further signatures are `name#2` and so on.
        remat: Each block's policy, such as `{"Block 0": "full", "Block 1": "none"}`, with blocks numbered in the order
            of their calls. None if neither `remat` nor `memory_budget` is set.
        rewrites: Each candidate for `fuse`, `precision` and `roll` as a `Rewrite`, applied or with the reason why not.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> total = perfkit.compile(lambda x: x.sum())
        >>> _ = total(jnp.ones(2)), total(jnp.ones(3))
        >>> total.status().source, total.status().reason
        ('compiled', 'x changed from float32[2] to float32[3]')
    """

    source: Source
    traced: bool
    reason: str
    seconds: Mapping[str, float]
    memory_bytes: int | None
    flops: int = 0
    matmul_dtype: str | None = None
    device_kind: str = ""
    device_count: int = 1
    hyperparams: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    remat: Mapping[str, str] | None = None
    rewrites: tuple[Rewrite, ...] = ()
    audited: bool = False


@dataclass
class Tally:
    """The work of all a function's calls so far."""

    flops: int = 0


@dataclass
class StatusHolder:
    """Holds an executable's current `Status`, which its audit replaces."""

    status: Status

    def note_audit(self) -> None:
        self.status = replace(self.status, audited=True)


class History:
    """A function's executables so far. It warns when there keep being more."""

    def __init__(self, *, may_warn: bool) -> None:
        self._holders: deque[StatusHolder] = deque(maxlen=_MAX_STATUSES)
        self.requests: deque[Request] = deque(maxlen=_SIGNATURES_COMPARED)  # The latest first.
        self._causes: Counter[str] = Counter()
        self.may_warn = may_warn

    def statuses(self) -> list[Status]:
        return [holder.status for holder in list(self._holders)]

    def latest(self) -> Status | None:
        return self._holders[-1].status if self._holders else None

    def add(self, holder: StatusHolder, request: Request, *, is_expected: bool) -> RecompileWarning | None:
        """`is_expected` executables were asked for, by `precompile` or a tuning context, and are no surprise."""
        earlier = list(self.requests)
        status = holder.status
        self._holders.append(holder)
        self.requests.appendleft(request)
        if is_expected or not self.may_warn or not status.traced or not earlier:
            return None
        changed = min((changed_names(other.signature, request.signature) for other in earlier), key=len)
        cause = changed[0] if changed else "a static value"
        self._causes[cause] += 1
        if self._causes[cause] < RECOMPILES_BEFORE_WARNING:
            return None
        self.may_warn = False
        return RecompileWarning(
            f"{request.function} was traced {self._causes[cause]} more times because {cause} keeps changing. The last "
            f"time, {status.reason}. Keep shapes and dtypes fixed, pass changing values as arrays, and make functions "
            "once, outside the loop. If the variants are intended, precompile() them."
        )
