"""A function to compile, and the rules by which it takes its arguments."""

import abc
import contextlib
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax

from perfkit._compat import tracing
from perfkit._compat.pytrees import Registry
from perfkit.cache._fingerprint import Fingerprint
from perfkit.distributed._shardings import default_device
from perfkit.memory._interception import Session
from perfkit.state._call import Call
from perfkit.state._changes import Changes
from perfkit.step import _specs
from perfkit.step._arithmetic import Arithmetic
from perfkit.step._donation import Donation
from perfkit.step._options import Options
from perfkit.step._plan import Plan
from perfkit.step._specs import Spec, SpecsOf
from perfkit.timing import Phases
from perfkit.tuning import _names
from perfkit.tuning._scopes import Decision

Fallback = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Trace(NamedTuple):
    lowered: jax.stages.Lowered  # Of a function from flat arrays to a list.
    changes: Changes
    donation: Donation
    captured: list[Any]  # The arrays that it closes over.
    notes: tuple[str, ...] = ()  # For `Status.reason`.
    jaxpr: Any = None
    session: Session | None = None  # Set if it was traced with an eye for blocks.
    argument_bytes: int = 0  # On each device.
    plan: Plan = Plan()
    decisions: Mapping[str, Decision] = types.MappingProxyType({})  # Of its tunable calls, by their records' keys.
    script: Mapping[str, list[str]] = types.MappingProxyType({})  # What `Plan.script` takes to repeat them.
    arithmetic: Arithmetic = Arithmetic()
    seconds: float = 0  # That tracing and lowering took.

    def remat(self) -> dict[str, str]:
        """Each block's policy."""
        return {block: policy.name for block, policy in self.session.applied.items()} if self.session else {}


@dataclass(frozen=True)
class Step(abc.ABC):
    fn: Callable[..., Any]
    name: str
    parameters: Sequence[str]
    options: Options

    registry: ClassVar[Registry]
    warns_of_recompiles: ClassVar[bool] = True
    compares_local_arrays: ClassVar[bool] = True  # Between ranks.

    @abc.abstractmethod
    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Static arguments have been marked."""

    @abc.abstractmethod
    def specs_for(self, call: Call, known: Collection[tuple[Spec, ...]] = ()) -> SpecsOf:
        """`known` are the specs that have an executable already, now and later."""

    @abc.abstractmethod
    def trace(
        self, call: Call, specs: Sequence[Spec], fingerprint: Fingerprint | None, phases: Phases, plan: Plan
    ) -> Trace: ...

    @abc.abstractmethod
    def through_jit(self) -> Fallback:
        """Makes a way to call the function by `jax.jit`, for when an executable would not behave like it."""

    def numbers(self, call: Call) -> list[int]:
        """The positions of the Python numbers that may become static."""
        return []

    def context(self) -> AbstractContextManager[Any]:
        """What it is looked up, traced and compiled under."""
        return contextlib.nullcontext()

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        """Those that it is known to run on before it is traced."""
        return _specs.devices(specs)

    def platforms(self, specs: Sequence[Spec]) -> set[str]:
        return {default_device().platform, tracing.platform(), *(device.platform for device in self.devices(specs))}

    def roots(self) -> dict[str, Any]:
        """Where its fingerprint starts, besides the arguments."""
        return {"the function": self.fn}

    def code_digest(self) -> str:
        """Tells it from other functions of its name. It is the same on every rank, and whatever values it reads."""
        return _names.code_digest(self.fn, with_constants=False)

    def describe_options(self) -> dict[str, str]:
        return self.options.describe()
