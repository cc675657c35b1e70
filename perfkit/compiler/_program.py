"""TODO"""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from perfkit.compiler._python_ints import Arithmetic
from perfkit.memory import RematSession
from perfkit.planning import Plan
from perfkit.state import Changes
from perfkit.tuning import Decision


class Donation(NamedTuple):
    """Inputs and outputs go by their positions."""

    variables: tuple[int, ...] = ()  # Replaced in place, so nobody may notice that they are gone.
    plain: tuple[int, ...] = ()  # Gone after the call, as with `jax.jit`.
    successors: tuple[tuple[int, int], ...] = ()  # Inputs among `plain`, each with the output that takes its place.
    is_asked_for: bool = True  # If not, whatever else the caller holds must survive.
    is_withheld: bool = False  # The step updates a state, but can fail halfway, so it donates nothing.

    @classmethod
    def from_json(cls, data: Any) -> "Donation":
        variables, plain, successors, *flags = data
        return cls(tuple(variables), tuple(plain), tuple(map(tuple, successors)), *flags)

    def inputs(self) -> tuple[int, ...]:
        return (*self.variables, *self.plain)

    def note(self) -> str:
        return "it donates nothing, as a callback that raises would destroy the state" if self.is_withheld else ""


class Program(NamedTuple):
    lowered: jax.stages.Lowered  # Of a function from flat arrays to a list.
    changes: Changes
    donation: Donation
    captured: list[Any]  # The arrays that it closes over.
    notes: tuple[str, ...] = ()  # For `Status.reason`.
    jaxpr: Any = None
    session: RematSession | None = None  # Set if it was traced with an eye for blocks.
    argument_bytes: int = 0  # On each device.
    plan: Plan = Plan()
    decisions: Mapping[str, Decision] = types.MappingProxyType({})  # Of its tunable calls, by their records' keys.
    script: Mapping[str, list[str]] = types.MappingProxyType({})  # What `Plan.script` takes to repeat them.
    arithmetic: Arithmetic = Arithmetic()
    seconds: float = 0  # That tracing and lowering took.

    def remat(self) -> dict[str, str]:
        """Each block's policy."""
        return {block: policy.name for block, policy in self.session.applied.items()} if self.session else {}
