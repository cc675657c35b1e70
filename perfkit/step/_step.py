"""A function to compile, its options, and the rules by which it takes its arguments.

`Step` has one subclass for `perfkit.compile`, in `_tracing`, and one for `perfkit.ejit`, in `_ejit`.
"""

import abc
import contextlib
import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax

from perfkit._checks import as_tuple
from perfkit._compat import tracing
from perfkit._compat.pytrees import Registry
from perfkit.compiler import (
    Program,
    Spec,
    SpecsOf,
    Trace,
    devices_of_specs,
    lower,
    static_numbers_at,
    with_static_numbers,
)
from perfkit.distributed import default_device
from perfkit.fingerprint import Fingerprint
from perfkit.planning import MemoryOptions, Plan, RewriteOptions, TuningOptions, Variant
from perfkit.state import POSITIONAL, Call, Static, argument_of, parameters_of
from perfkit.timing import Deadline
from perfkit.tuning import code_digest

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class ArgumentSelection(NamedTuple):
    """Some of a function's arguments, however they are passed."""

    positions: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    def includes(self, key: int | str, count: int) -> bool:
        """`key` is a keyword, or a position among `count` positional arguments."""
        if isinstance(key, str):
            return key in self.names
        return key in self.positions or key - count in self.positions


class Offer(abc.ABC):
    """Arguments that are donated as far as an output can reuse their memory."""

    @abc.abstractmethod
    def describe(self) -> str:
        """For a request."""

    @abc.abstractmethod
    def inputs(self, call: Call, specs: Sequence[Spec], bound: int) -> set[int]:
        """The positions of their arrays. The first `bound` arguments belong to the wrapper."""

    def withheld(self, call: Call, bound: int) -> set[int]:
        """The positions of arrays that must survive even if the step replaces them in an NNX variable."""
        return set()


@dataclass(frozen=True)
class AllFrom(Offer):
    """Every argument from this position on, and every keyword."""

    position: int

    def describe(self) -> str:
        return next(name for name, mode in DONATE_MODES.items() if mode == self)

    def inputs(self, call: Call, specs: Sequence[Spec], bound: int) -> set[int]:
        earlier = range(bound + self.position)
        return {slot for path, slot in call.slots() if argument_of(path) not in earlier}

    def withheld(self, call: Call, bound: int) -> set[int]:
        earlier = range(bound, bound + self.position)
        return {slot for path, slot in call.slots() if argument_of(path) in earlier}


Donated = ArgumentSelection | Offer | None  # None leaves the choice to perfkit.
DONATE_MODES: dict[str, Donated] = {
    "auto": None,
    "none": ArgumentSelection(),
    "all": AllFrom(0),
    "all-except-first": AllFrom(1),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `compile`, checked, and resolved against the function's parameters."""

    static: ArgumentSelection
    donate: Donated
    compiler_options: Mapping[str, Any]
    verify: str
    cache: bool
    strict: bool
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    rewrites: RewriteOptions = field(default_factory=RewriteOptions)
    tuning: TuningOptions = field(default_factory=TuningOptions)

    def describe(self) -> dict[str, str]:
        """The options that shape an executable. Which arguments are static shows in the signature."""
        xla = {f"compiler option {name}": repr(value) for name, value in self.compiler_options.items()}
        planned = {**self.memory.describe(), **self.rewrites.describe(), **self.tuning.describe()}
        return {"donation": self._describe_donation(), **xla, **planned}

    def _describe_donation(self) -> str:
        if self.donate is None:
            return "auto"
        if isinstance(self.donate, Offer):
            return self.donate.describe()
        return str([*self.donate.positions, *self.donate.names])

    def needs_search(self) -> bool:
        return self.memory.budget is not None or self.tuning.seconds is not None

    def fixed_plan(self) -> Plan:
        """The plan for when nothing is searched."""
        hyperparams = self.tuning.field.default.config
        return Plan(policy=self.memory.fixed_policy(), fuse=bool(self.rewrites.fuse), hyperparams=hyperparams)

    def mark_static(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with those that the options name wrapped in `Static`."""

        def mark(key: int | str, value: Any) -> Any:
            if self.static.includes(key, len(args)) and type(value) is not Static:
                return Static(value)
            return value

        marked_args = tuple(mark(position, value) for position, value in enumerate(args))
        return marked_args, {name: mark(name, value) for name, value in kwargs.items()}


def unmarked(value: Any) -> Any:
    """An argument as it was before `mark_static`."""
    return value.value if type(value) is Static else value


def check_compiler_options(options: Any) -> dict[str, Any]:
    """The option `compiler_options`, sorted by name."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"compiler_options must map XLA option names to values, not be {options!r}.")
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, bool | int | float | str):
            raise TypeError(f"compiler_options[{name!r}]={value!r} is not a bool, number or string under a name.")
    return dict(sorted(options.items()))


def select(fn: Callable[..., Any], prefix: str, argnums: Any, argnames: Any) -> ArgumentSelection:
    """Resolve `{prefix}_argnums` and `{prefix}_argnames`, so that either covers both ways of passing."""
    positions = as_tuple(f"{prefix}_argnums", argnums, operator.index, "an int")
    names = as_tuple(f"{prefix}_argnames", argnames, str.__str__, "a string")
    parameters = parameters_of(fn)
    if parameters is None:
        return ArgumentSelection(positions, names)
    kinds = {parameter.kind for parameter in parameters}
    positional = [parameter for parameter in parameters if parameter.kind in POSITIONAL]
    keywords = [parameter.name for parameter in parameters if parameter.kind in _BY_KEYWORD]
    title = getattr(fn, "__name__", "the function")
    for position in positions:
        if inspect.Parameter.VAR_POSITIONAL not in kinds and not -len(positional) <= position < len(positional):
            raise ValueError(f"{prefix}_argnums has {position}, but {title} takes {len(positional)} by position.")
    for name in names:
        if inspect.Parameter.VAR_KEYWORD not in kinds and name not in keywords:
            raise ValueError(f"{prefix}_argnames has {name!r}, but {title} takes {', '.join(keywords) or 'no names'}.")
    all_positions = set(positions)
    all_names = set(names)
    for position, parameter in enumerate(positional):
        if parameter.name in keywords and (position in positions or parameter.name in names):
            all_positions.add(position)
            all_names.add(parameter.name)
    return ArgumentSelection(tuple(sorted(all_positions)), tuple(sorted(all_names)))


def check_disjoint(static: ArgumentSelection, donate: ArgumentSelection) -> None:
    shared = {*static.positions, *static.names} & {*donate.positions, *donate.names}
    if shared:
        raise ValueError(f"An argument cannot be both static and donated, but {sorted(shared, key=str)[-1]!r} is.")


Fallback = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Step(abc.ABC):
    """A function and its options. It holds no state: `Engine` has the executables."""

    fn: Callable[..., Any]
    name: str
    parameters: Sequence[str]
    options: Options

    registry: ClassVar[Registry]
    warns_of_recompiles: ClassVar[bool] = True
    compares_local_arrays: ClassVar[bool] = True  # Between ranks.

    @property
    def short_name(self) -> str:
        """Without its module."""
        return getattr(self.fn, "__name__", self.name.rpartition(".")[2])

    @abc.abstractmethod
    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Walk the arguments, of which the static ones have been marked."""

    @abc.abstractmethod
    def specs_for(self, call: Call, known: Collection[tuple[Spec, ...]] = ()) -> SpecsOf:
        """A function that gives the specs of arguments like these. `known` lists those that have an executable."""

    @abc.abstractmethod
    def trace(self, call: Call, specs: Sequence[Spec], plan: Plan, fingerprint: Fingerprint | None = None) -> Trace:
        """Run the function on tracers. Raises `NeedsValues` if a Python number that `specs` trace must be static."""

    @abc.abstractmethod
    def analyse(self, call: Call, specs: Sequence[Spec], trace: Trace) -> Program:
        """Run the passes, and choose the donation and the outputs' shardings. It may raise `NeedsValues` too."""

    def may_advise_rolling(self) -> bool:
        """Whether it has the option `roll`, and that is unset."""
        return False

    def lower(self, program: Program) -> jax.stages.Lowered:
        """The program as a function from flat arrays to a list."""
        return lower(program)

    def build(self, call: Call, specs: Sequence[Spec], plan: Plan) -> Variant:
        """Trace, analyse and lower for a caller that stores nothing, and so needs no fingerprint."""
        clock = Deadline()
        plan = plan.without(call.given_names())
        program = self.analyse(call, specs, self.trace(call, specs, plan))
        return Variant(plan, program, self.lower(program), clock.spent())

    @abc.abstractmethod
    def through_jit(self) -> Fallback:
        """Makes a way to call the function by `jax.jit`, for when an executable would not behave like it."""

    def numbers(self, call: Call) -> list[int]:
        """The positions of the Python numbers that may become static."""
        return []

    def with_static_numbers(self, call: Call, specs: Sequence[Spec], positions: Collection[int]) -> tuple[Spec, ...]:
        """`specs`, with the numbers at these positions static too."""
        return with_static_numbers(specs, static_numbers_at(positions, call.arrays))

    def context(self) -> AbstractContextManager[Any]:
        """The context that it is looked up, traced and compiled in."""
        return contextlib.nullcontext()

    def devices(self, specs: Sequence[Spec]) -> set[Any]:
        """The devices that it is known to run on before it is traced."""
        return devices_of_specs(specs)

    def platforms(self, specs: Sequence[Spec]) -> set[str]:
        return {default_device().platform, tracing.platform(), *(device.platform for device in self.devices(specs))}

    def roots(self) -> dict[str, Any]:
        """Where its fingerprint starts, besides the arguments."""
        return {"the function": self.fn}

    def code_digest(self) -> str:
        """Tells it from other functions of its name. It is the same on every rank, and whatever values it reads."""
        return code_digest(self.fn, with_constants=False)

    def describe_options(self) -> dict[str, str]:
        return self.options.describe()
