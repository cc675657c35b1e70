"""A compiled program, and all that it takes to call it with arguments of one structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from perfkit.distributed._lockstep import Lockstep
from perfkit.state._changes import Changes
from perfkit.step._arithmetic import Arithmetic
from perfkit.step._donation import Donation
from perfkit.step._local_arrays import RowCheck
from perfkit.step._numbers import StaticNumbers


@dataclass(frozen=True, kw_only=True)
class Executable:
    compiled: jax.stages.Compiled
    changes: Changes
    donation: Donation
    captured: Sequence[Any]  # The arrays that it closes over.
    static: StaticNumbers  # It serves only calls that pass these,
    arithmetic: Arithmetic  # and whose other Python ints do not wrap.
    artifact: Any = None  # Held so that checkpoints carry it for as long as it can run.
    lockstep: Lockstep | None = None  # Set if it spans several processes.
    row_check: RowCheck | None = None
