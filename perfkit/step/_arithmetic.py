"""Arithmetic among a step's Python ints, which Python does exactly and a program does in 32 bits.

Each call repeats it on the host, to see whether a result would wrap.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# The bits that these keep are right even after an operand has wrapped.
MODULAR: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "integer_pow": operator.pow,
}
OTHER: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "and": operator.and_,
    "bool": bool,
    "copy": int,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else _WRAPPED,
    "eq": operator.eq,
    "ge": operator.ge,
    "gt": operator.gt,
    "invert": operator.invert,
    "le": operator.le,
    "lt": operator.lt,
    "max": max,
    "min": min,
    "ne": operator.ne,
    "not": operator.not_,
    "or": operator.or_,
    "rem": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1) if b else _WRAPPED,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else _WRAPPED,
    "shift_right_arithmetic": lambda a, b: a >> b if b >= 0 else _WRAPPED,
    "shift_right_logical": lambda a, b: a >> b if min(a, b) >= 0 else _WRAPPED,  # Of a negative exponent.
    "sign": lambda a: (a > 0) - (a < 0),
    "typed": int,  # It meets a NumPy integer, or is cast.
    "xor": operator.xor,
}
WIDE = "wide "  # Starts the name of a comparison that `_widening` has made exact.
# Up to here, float32 is close enough to tell how often an int32 has wrapped.
_WIDENED_LIMIT = 2**48

_WRAPPED: Any = object()  # The program's value is not the one that Python computes.
_NOT_PYTHON: Any = object()  # It comes from an array, so the program's value is right by definition.


class Operation(NamedTuple):
    name: str
    # The positions of earlier operations. For "input" it is the input's position, and for "constant" the value.
    operands: tuple[int, ...]

    def earlier(self) -> tuple[int, ...]:
        return () if self.name in ("input", "constant") else self.operands


class Arithmetic(NamedTuple):
    """The part of a program that computes with Python ints alone, as far as it can wrap."""

    operations: tuple[Operation, ...] = ()
    results: tuple[int, ...] = ()  # The operations that the rest of the program reads.
    widened: tuple[int, ...] = ()  # Those that it converts or compares by way of `_widening`.
    bits: int = 32

    @classmethod
    def from_json(cls, data: Any) -> "Arithmetic":
        operations, results, widened, bits = data
        parsed = tuple(Operation(name, tuple(operands)) for name, operands in operations)
        return cls(parsed, tuple(results), tuple(widened), bits)

    def wrapping_inputs(self, inputs: Sequence[Any]) -> set[int]:
        """The positions of the Python ints among `inputs` that lead to a result that would wrap."""
        values: list[Any] = []
        for operation in self.operations:
            values.append(self._evaluate(operation, values, inputs))
        wrong = [n for n in self.results if self._narrowed(values[n]) is _WRAPPED]
        wrong += [n for n in self.widened if values[n] is _WRAPPED]
        if not wrong:
            return set()
        sources = [self.operations[n] for n in ancestors(self.operations, wrong)]
        if any(source.name == "typed" for source in sources):  # JAX cuts a NumPy int64 that meets any traced number.
            return {position for position, value in enumerate(inputs) if type(value) in (int, float)}
        positions = [source.operands[0] for source in sources if source.name == "input"]
        return {position for position in positions if isinstance(inputs[position], int)}

    def _evaluate(self, operation: Operation, values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        name, operands = operation
        if name == "constant":
            return operands[0]
        if name == "input":
            value = inputs[operands[0]]
            return value if isinstance(value, int) else _NOT_PYTHON
        arguments = [values[n] for n in operands]
        if _NOT_PYTHON in arguments:
            return _NOT_PYTHON
        if name.startswith(WIDE):
            name = name.removeprefix(WIDE)
        elif name not in MODULAR:
            arguments = [self._narrowed(argument) for argument in arguments]
        if name == "select_n" and arguments[0] is not _WRAPPED:  # A power computes squares that it does not pick.
            return arguments[1 + arguments[0]]
        if _WRAPPED in arguments:
            return _WRAPPED
        if name not in MODULAR:
            return self._narrowed(OTHER[name](*arguments))
        value = MODULAR[name](*arguments)
        return value if abs(value) < max(_WIDENED_LIMIT, 2 ** (self.bits - 1)) else _WRAPPED

    def _narrowed(self, value: Any) -> Any:
        limit = 2 ** (self.bits - 1)
        return _WRAPPED if isinstance(value, int) and not -limit <= value < limit else value


def ancestors(operations: Sequence[Operation], starts: Sequence[int]) -> list[int]:
    """In order, with `starts` themselves."""
    found = set(starts)
    for position in range(max(starts, default=-1), -1, -1):
        if position in found:
            found.update(operations[position].earlier())
    return sorted(found)
