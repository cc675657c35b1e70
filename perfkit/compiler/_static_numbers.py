"""Which of a call's Python numbers and bools must be static.

`jax.jit` traces them all and `eqx.filter_jit` none. To stand in for both, a step traces them all, and starts again
with one static if the trace turns out to need its value.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

from perfkit._compat import jaxprs
from perfkit._text import summary
from perfkit.compiler import _python_ints
from perfkit.compiler._program import Trace
from perfkit.compiler._python_ints import Arithmetic, analyse_python_ints
from perfkit.compiler._specs import STATIC_PREFIX, Spec
from perfkit.state import KINDS, Call, Kind, Static

T = TypeVar("T")
StaticNumbers = tuple[tuple[int, Static], ...]  # Positions among the inputs, in order, with the values there.
INPUT_IN_ERROR = re.compile(r"\barrays\[(\d+)\]")  # How JAX's messages name an input of the flat function.


class NeedsValues(BaseException):
    """The trace must start again with these inputs static. It is no `Exception`, so that no search swallows it."""

    def __init__(self, positions: Collection[int]) -> None:
        super().__init__(sorted(positions))
        self.positions = set(positions)


TraceWith = Callable[[Collection[int]], Trace]  # Traces the step with these further inputs static.


@contextlib.contextmanager
def blaming_numbers(call: Call, numbers: Sequence[int], trace_with: TraceWith) -> Iterator[None]:
    """Around a trace. If that fails because some of `numbers` are traced, this raises `NeedsValues` instead."""
    try:
        yield
    except Exception as error:
        _blame(error, numbers, call.arrays, trace_with)
        raise


def is_number(value: Any) -> bool:
    return KINDS[type(value)] in (Kind.NUMBER, Kind.BOOL)


def number_positions(call: Call) -> list[int]:
    """Those that NNX objects hold are left out, since every jit traces them."""
    return [position for position in call.loose_slots() if is_number(call.arrays[position])]


def static_numbers_at(positions: Collection[int], inputs: Sequence[Any]) -> StaticNumbers:
    return tuple((position, Static(inputs[position])) for position in sorted(positions))


def are_numbers_passed(static: StaticNumbers, inputs: Sequence[Any]) -> bool:
    return all(is_number(inputs[position]) and Static(inputs[position]) == value for position, value in static)


def static_numbers_of(specs: Sequence[Spec]) -> StaticNumbers:
    return tuple((position, spec.static) for position, spec in enumerate(specs) if spec.static is not None)


def with_static_numbers(specs: Sequence[Spec], static: StaticNumbers) -> tuple[Spec, ...]:
    values = dict(static)
    return tuple(spec._replace(static=values[n]) if n in values else spec for n, spec in enumerate(specs))


def substitute_numbers(tracers: Sequence[Any], static: StaticNumbers) -> list[Any]:
    """A static number stays an input of the program, which then ignores it."""
    values = dict(static)
    return [values[n].value if n in values else tracer for n, tracer in enumerate(tracers)]


def comes_back_as_it_is(number: Any, static: StaticNumbers) -> bool:
    """Whether a number in the result stays Python's: a static one that may be passed again, or a huge one."""
    is_too_large = isinstance(number, int) and not -(2**31) <= number < 2**31 and not jax.config.jax_enable_x64
    return is_too_large or any(number is value.value for _, value in static)


def static_in_signature(signature: Mapping[str, str], call: Call, numbers: Collection[int]) -> frozenset[int]:
    """Those of `numbers` that are static in a stored signature."""
    labels = {position: call.label(path) for path, position in call.slots() if position in numbers}
    return frozenset(n for n, label in labels.items() if signature.get(label, "").startswith(STATIC_PREFIX))


def settle_static_numbers(attempt: Callable[[frozenset[int]], T]) -> T:
    """Call `attempt` with the positions of the static numbers, at first none, until it needs no more."""
    static = frozenset[int]()
    while True:
        try:
            return attempt(static)
        except NeedsValues as need:
            static |= need.positions


def _blame(error: Exception, numbers: Sequence[int], inputs: Sequence[Any], trace_with: TraceWith) -> None:
    """After a trace has failed, raise `NeedsValues` if that is because some of `numbers` are traced."""
    if not numbers:
        return
    named = {int(position) for position in INPUT_IN_ERROR.findall(str(error))}.intersection(numbers)
    if named:
        raise NeedsValues(named)
    failures: list[str | None] = []

    def traces(static: Collection[int]) -> bool:
        failures.append(_failure(trace_with, static))
        return failures[-1] is None

    # Many libraries check a type or hash a value, and then nothing names the argument. The likeliest go first.
    groups = [tuple(n for n in numbers if isinstance(inputs[n], kinds)) for kinds in (bool, int, object)]
    for group in dict.fromkeys(filter(None, groups)):
        if traces(group):
            raise NeedsValues(_fewest(group, traces))
    if failures[-1] != summary(error):
        error.add_note(f"With its Python numbers static, the step fails too: {failures[-1]}")


def _fewest(positions: Sequence[int], suffice: Callable[[Collection[int]], bool]) -> set[int]:
    """Drop ever smaller parts of `positions` for as long as the rest suffices."""
    needed = set(positions)
    parts = [positions]
    while parts:
        part = parts.pop()
        rest = needed.difference(part)
        if rest and suffice(rest):
            needed = rest
        elif len(part) > 1:
            middle = len(part) // 2
            parts += part[:middle], part[middle:]
    return needed


def check_python_ints(trace: Trace, call: Call, *, may_widen: bool) -> tuple[Arithmetic, Any]:
    """`analyse_python_ints`, which also raises `NeedsValues` for the ints whose arithmetic only Python gets right."""
    arithmetic, jaxpr = analyse_python_ints(trace.jaxpr, call, may_widen=may_widen)
    wrapping = arithmetic.wrapping_inputs(call.arrays)
    if wrapping:
        raise NeedsValues(wrapping.intersection(call.loose_slots()))
    return arithmetic, jaxpr


def check_silent_uses(trace: Trace, numbers: Sequence[int], call: Call, trace_with: TraceWith) -> None:
    """Raise `NeedsValues` for traced numbers that Python may have looked at without an error.

    `flag is True`, `isinstance(rate, float)` and `f"top{k}"` raise nothing on a tracer, and silently go another way.
    """
    flags = [position for position in numbers if type(call.arrays[position]) is bool]
    others = [position for position in numbers if position not in flags]
    if flags:
        _check_flags(trace, flags, call, trace_with)
    if others:
        read = jaxprs.inputs_read(trace.jaxpr, len(call.arrays)).union(trace.changes.forwarded)
        _check_unread(trace, [position for position in others if position not in read], trace_with)


def _check_flags(trace: Trace, flags: Sequence[int], call: Call, trace_with: TraceWith) -> None:
    """A bool has two values, so it is static unless it must be an array: for `~flag`, or for `flag.astype`."""
    inverted = _python_ints.inverted_inputs(trace.jaxpr, call)
    plain = [position for position in flags if position not in inverted]
    for group in dict.fromkeys([tuple(plain), *[(position,) for position in plain]]):
        if group and _failure(trace_with, group) is None:
            raise NeedsValues(group)


def _failure(trace_with: TraceWith, static: Collection[int]) -> str | None:
    try:
        trace_with(static)
    except Exception as error:  # noqa: BLE001 - it only rules out this choice of static numbers
        return summary(error)
    return None


def _check_unread(trace: Trace, unread: Sequence[int], trace_with: TraceWith) -> None:
    if not unread:
        return

    def outcome(static: Collection[int]) -> Any:
        try:
            return _sketch(trace_with(static))
        except Exception as failure:  # noqa: BLE001 - the next attempt raises it
            return summary(failure)

    expected = outcome(unread)
    if expected != _sketch(trace):
        raise NeedsValues(_fewest(unread, lambda static: outcome(static) == expected))


def _sketch(trace: Trace) -> Any:
    """Enough of a trace to tell whether Python went another way."""
    return jaxprs.sketch(trace.jaxpr), trace.changes
