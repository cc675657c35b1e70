"""The options of `compile`, checked and resolved against the function's parameters."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perfkit._checks import as_tuple
from perfkit.state._call import POSITIONAL, parameters_of
from perfkit.state._static import Static
from perfkit.step._plan import MemoryOptions, Plan, TuningOptions

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Selection(NamedTuple):
    """Some of a function's arguments, however they are passed."""

    positions: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    def includes(self, key: int | str, count: int) -> bool:
        """`key` is a keyword, or a position among `count` positional arguments."""
        return key in self.names if isinstance(key, str) else key in self.positions or key - count in self.positions


@dataclass(frozen=True)
class AllFrom:
    """Every argument from this position on, and every keyword, as far as an output can reuse its memory."""

    position: int


DONATE_MODES: dict[str, Selection | AllFrom | None] = {
    "auto": None,
    "none": Selection(),
    "all": AllFrom(0),
    "all-except-first": AllFrom(1),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    static: Selection
    donate: Selection | AllFrom | None  # None leaves the choice to perfkit.
    compiler_options: Mapping[str, Any]
    verify: str
    cache: bool
    strict: bool
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    tuning: TuningOptions = field(default_factory=TuningOptions)
    donate_above: int | None = None  # Elements. If set, such arguments are donated as far as outputs can reuse them.

    def describe(self) -> dict[str, str]:
        """The options that shape an executable. Which arguments are static shows in the signature."""
        xla = {f"compiler option {name}": repr(value) for name, value in self.compiler_options.items()}
        return {"donation": self._describe_donation(), **xla, **self.memory.describe(), **self.tuning.describe()}

    def _describe_donation(self) -> str:
        if self.donate_above is not None:
            return f"above {self.donate_above} elements"
        if isinstance(self.donate, Selection):
            return str([*self.donate.positions, *self.donate.names])
        return next(name for name, mode in DONATE_MODES.items() if mode == self.donate)

    def needs_search(self) -> bool:
        return self.memory.budget is not None or self.tuning.seconds is not None

    def fixed_plan(self) -> Plan:
        return Plan(policy=self.memory.fixed_policy(), hyperparams=self.tuning.field.default.config)

    def mark_static(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def mark(key: int | str, value: Any) -> Any:
            return Static(value) if self.static.includes(key, len(args)) and type(value) is not Static else value

        return tuple(map(mark, range(len(args)), args)), {name: mark(name, value) for name, value in kwargs.items()}


def check_compiler_options(options: Any) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"compiler_options must map XLA option names to values, not be {options!r}.")
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, bool | int | float | str):
            raise TypeError(f"compiler_options[{name!r}]={value!r} is not a bool, number or string under a name.")
    return dict(sorted(options.items()))


def select(fn: Callable[..., Any], prefix: str, argnums: Any, argnames: Any) -> Selection:
    """Resolve `{prefix}_argnums` and `{prefix}_argnames`, so that either covers both ways of passing."""
    positions = as_tuple(f"{prefix}_argnums", argnums, operator.index, "an int")
    names = as_tuple(f"{prefix}_argnames", argnames, str.__str__, "a string")
    parameters = parameters_of(fn)
    if parameters is None:
        return Selection(positions, names)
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
    both = [(n, p.name) for n, p in enumerate(positional) if p.name in keywords and (n in positions or p.name in names)]
    return Selection(
        tuple(sorted({*positions, *(position for position, _ in both)})),
        tuple(sorted({*names, *(name for _, name in both)})),
    )


def check_disjoint(static: Selection, donate: Selection) -> None:
    if shared := {*static.positions, *static.names} & {*donate.positions, *donate.names}:
        raise ValueError(f"An argument cannot be both static and donated, but {sorted(shared, key=str)[-1]!r} is.")
