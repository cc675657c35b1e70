"""The pass for arithmetic among a step's Python ints, which Python does exactly and a program does in 32 bits.

`analyse_python_ints` finds that arithmetic in a jaxpr. A product that only becomes a float, or is compared, is widened
so that it cannot wrap. The rest is kept as an `Arithmetic`, which each call repeats on the host to see whether a result
would wrap. If one would, the step is traced again with those ints static.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.state import Call


def _quotient(dividend: int, divisor: int) -> Any:
    """As XLA divides: toward zero."""
    if not divisor:
        return _WRAPPED
    size = abs(dividend) // abs(divisor)
    return size if (dividend < 0) == (divisor < 0) else -size


def _remainder(dividend: int, divisor: int) -> Any:
    if not divisor:
        return _WRAPPED
    return dividend - divisor * _quotient(dividend, divisor)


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
    "div": _quotient,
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
    "rem": _remainder,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else _WRAPPED,
    "shift_right_arithmetic": lambda a, b: a >> b if b >= 0 else _WRAPPED,
    "shift_right_logical": lambda a, b: a >> b if min(a, b) >= 0 else _WRAPPED,  # Of a negative exponent.
    "sign": lambda a: (a > 0) - (a < 0),
    "typed": int,  # It meets a NumPy integer, or is cast.
    "xor": operator.xor,
}
WIDE = "wide "  # Starts the name of a comparison that `_widen` has made exact.
# Up to here, float32 is close enough to tell how often an int32 has wrapped.
_WIDENED_LIMIT = 2**48

_WRAPPED: Any = object()  # The program's value is not the one that Python computes.
_NOT_PYTHON: Any = object()  # It comes from an array, so the program's value is right by definition.


class IntOperation(NamedTuple):
    name: str
    # The positions of earlier operations. For "input" it is the input's position, and for "constant" the value.
    operands: tuple[int, ...]

    def earlier(self) -> tuple[int, ...]:
        return () if self.name in ("input", "constant") else self.operands


class Arithmetic(NamedTuple):
    """The part of a program that computes with Python ints alone, as far as it can wrap."""

    operations: tuple[IntOperation, ...] = ()
    results: tuple[int, ...] = ()  # The operations that the rest of the program reads.
    widened: tuple[int, ...] = ()  # Those that it converts or compares by way of `_widen`.
    bits: int = 32

    @classmethod
    def from_json(cls, data: Any) -> "Arithmetic":
        operations, results, widened, bits = data
        parsed = tuple(IntOperation(name, tuple(operands)) for name, operands in operations)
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

    def _evaluate(self, operation: IntOperation, values: Sequence[Any], inputs: Sequence[Any]) -> Any:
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


def ancestors(operations: Sequence[IntOperation], starts: Sequence[int]) -> list[int]:
    """In order, with `starts` themselves."""
    found = set(starts)
    for position in range(max(starts, default=-1), -1, -1):
        if position in found:
            found.update(operations[position].earlier())
    return sorted(found)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _can_be_widened(eqn: Any, modular: dict[Any, Any]) -> bool:
    """Whether `eqn` converts or compares a product of Python ints, or a sum of such products."""
    name = eqn.primitive.name
    makes_a_float = name == "convert_element_type" and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    if not makes_a_float and name not in _COMPARISONS:
        return False
    return any(term.primitive.name in ("mul", "integer_pow") for term in _terms(eqn.invars, modular))


def _terms(variables: Sequence[Any], modular: dict[Any, Any]) -> list[Any]:
    """The equations among `modular` that `variables` come from, in order."""
    wanted = set(map(id, variables))
    found = []
    for made, eqn in reversed(modular.items()):
        if id(made) in wanted:
            found.append(eqn)
            wanted.update(map(id, eqn.invars))
    return found[::-1]


def _leaves_of_terms(variables: Sequence[Any], modular: dict[Any, Any]) -> list[Any]:
    """What `variables` are sums and products of."""
    operands = [*variables, *(operand for eqn in _terms(variables, modular) for operand in eqn.invars)]
    return [operand for operand in operands if jaxprs.is_literal(operand) or operand not in modular]


def _widen(user: Any, modular: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The leaves of `user`'s operands, and equations that do what it would do if those could not wrap.

    They repeat the arithmetic in float32, which is rough but tells how many multiples of 2**32 each int has lost.
    """
    terms = _terms(user.invars, modular)
    leaves = _leaves_of_terms(user.invars, modular)

    def new_operands(wrapped: list[Any], values: list[Any]) -> list[Any]:
        rough = {id(leaf): jnp.float32(value) for leaf, value in zip(leaves, values, strict=True)}
        for eqn in terms:
            arguments = [rough[id(operand)] for operand in eqn.invars]
            if eqn.primitive.name == "integer_pow":
                arguments.append(eqn.params["y"])
            rough[id(eqn.outvars[0])] = MODULAR[eqn.primitive.name](*arguments)
        lost = [
            jnp.round((rough[id(operand)] - jnp.float32(value)) / 2.0**32)
            for operand, value in zip(user.invars, wrapped, strict=True)
        ]
        if user.primitive.name not in _COMPARISONS:
            return [jnp.float32(wrapped[0]) + 2.0**32 * lost[0]]
        # What they have lost decides, unless that is equal.
        return [jnp.where(lost[0] == lost[1], low, jnp.int32(high)) for low, high in zip(wrapped, lost, strict=True)]

    (call,) = jax.make_jaxpr(jax.jit(new_operands))([0] * len(user.invars), [0] * len(leaves)).eqns
    return leaves, [call.replace(invars=[*user.invars, *leaves]), user.replace(invars=call.outvars)]


_CAN_WRAP = frozenset({*MODULAR, "abs", "shift_left", "shift_right_logical"})
_MOVES = frozenset({"convert_element_type", "copy", "pvary", "stop_gradient"})
_RUN_THEIR_BODY_ONCE = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"})


def analyse_python_ints(closed: Any, call: Call, *, may_widen: bool) -> tuple[Arithmetic, Any]:
    """The arithmetic in a trace of `call`, and the jaxpr to run, which is a new one if it was widened."""
    jaxpr = jaxprs.open_jaxpr(closed)
    reader = _Reader()
    inputs = reader.add_inputs(jaxpr, call)
    if all(operation is None for operation in inputs):
        return Arithmetic(), closed
    replacements: dict[int, list[Any]] = {}
    outputs = reader.follow(jaxpr, inputs, replacements if may_widen and reader.bits == 32 else None)
    reader.note_results(outputs)
    if replacements:
        eqns = [new for n, eqn in enumerate(jaxpr.eqns) for new in replacements.get(n, [eqn])]
        closed = jaxprs.with_equations(closed, eqns)
    return reader.arithmetic(), closed


def inverted_inputs(closed: Any, call: Call) -> set[int]:
    """The positions of the inputs that lead to a logical `not`, which Python's `~` is not."""
    reader = _Reader()
    reader.follow(closed, reader.add_inputs(jaxprs.open_jaxpr(closed), call))
    return reader.inputs_behind("not")


class _Reader:
    """Collects the operations of a jaxpr. A value is known by its operation's position, and None is any other."""

    def __init__(self) -> None:
        self._dtype = jax.dtypes.canonicalize_dtype(int)
        self.bits = 8 * self._dtype.itemsize
        self._operations: list[IntOperation] = []
        self._from_inputs: set[int] = set()
        self._can_wrap: set[int] = set()
        self._results: set[int] = set()
        self._widened: set[int] = set()

    def add_inputs(self, jaxpr: Any, call: Call) -> list[int | None]:
        first = len(jaxpr.invars) - len(call.arrays)  # Before them come the tracers that it closes over.
        inputs: list[int | None] = [None] * len(jaxpr.invars)
        for position in call.loose_slots():
            inputs[first + position] = self._add_input(jaxpr.invars[first + position], position)
        return inputs

    def inputs_behind(self, name: str) -> set[int]:
        starts = [n for n, operation in enumerate(self._operations) if operation.name == name]
        sources = [self._operations[n] for n in ancestors(self._operations, starts)]
        return {source.operands[0] for source in sources if source.name == "input"}

    def _add_input(self, variable: Any, position: int) -> int | None:
        """A weakly typed array counts too, as its executable also serves a Python int."""
        if not self._is_scalar(variable) or not (variable.aval.weak_type or variable.aval.dtype == bool):
            return None
        added = self._add("input", position)
        self._from_inputs.add(added)
        return added

    def note_results(self, values: Sequence[int | None]) -> None:
        self._results.update(value for value in values if value is not None)

    def arithmetic(self) -> Arithmetic:
        """Without the operations that nothing risky needs."""
        risky = self._from_inputs & self._can_wrap
        results = sorted(self._results & risky)
        widened = sorted(self._widened & risky)
        kept = ancestors(self._operations, [*results, *widened])
        renumber = {old: new for new, old in enumerate(kept)}.__getitem__
        operations = []
        for old in kept:
            operation = self._operations[old]
            if operation.earlier():
                operation = operation._replace(operands=tuple(map(renumber, operation.operands)))
            operations.append(operation)
        return Arithmetic(tuple(operations), tuple(map(renumber, results)), tuple(map(renumber, widened)), self.bits)

    def follow(
        self, closed: Any, inputs: Sequence[int | None], replacements: dict[int, list[Any]] | None = None
    ) -> list[int | None]:
        """Given `replacements`, it widens what it can, and puts the new equations there under the old one's index."""
        jaxpr = jaxprs.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        modular: dict[Any, Any] = {}  # The equation that makes each weakly typed sum or product.

        def read(variable: Any) -> int | None:
            if not jaxprs.is_literal(variable):
                return known.get(variable)
            return self._add("constant", int(variable.val)) if self._is_scalar(variable) else None

        for index, eqn in enumerate(jaxpr.eqns):
            operands = [read(variable) for variable in eqn.invars]
            if all(operand is None for operand in operands):
                continue
            is_all_known = None not in operands
            can_widen = replacements is not None and is_all_known and not self._from_inputs.isdisjoint(operands)
            if can_widen and replacements is not None and _can_be_widened(eqn, modular):
                leaves, replacements[index] = _widen(eqn, modular)
                self.note_results([read(leaf) for leaf in leaves])
                self._widened.update(operand for operand in operands if operand is not None)
                if self._is_operation(eqn):  # A comparison, whose result is now exact.
                    known[eqn.outvars[0]] = self._add_equation(eqn, operands, prefix=WIDE)
            elif is_all_known and self._is_operation(eqn):
                known[eqn.outvars[0]] = self._add_equation(eqn, operands)
                if eqn.primitive.name in MODULAR and eqn.outvars[0].aval.weak_type:
                    modular[eqn.outvars[0]] = eqn
            elif _takes_low_bits(eqn):  # As a seed does. Sums and products keep those, however they wrap.
                self.note_results([read(leaf) for leaf in _leaves_of_terms(eqn.invars, modular)])
            elif eqn.primitive.name in _RUN_THEIR_BODY_ONCE and list(jaxprs.bodies(eqn)):
                body, _ = next(iter(jaxprs.bodies(eqn)))
                known.update(zip(eqn.outvars, self.follow(body, operands), strict=True))
            else:
                self.note_results(operands)
                for body, variables in jaxprs.bodies(eqn):
                    self.note_results(self.follow(body, [read(variable) for variable in variables]))
        return [read(variable) for variable in jaxpr.outvars]

    def _is_scalar(self, variable: Any) -> bool:
        return getattr(variable.aval, "shape", None) == () and variable.aval.dtype in (self._dtype, bool)

    def _is_operation(self, eqn: Any) -> bool:
        name = eqn.primitive.name
        is_known = name in MODULAR or name in OTHER or name in _MOVES or name == "select_n"
        return is_known and len(eqn.outvars) == 1 and self._is_scalar(eqn.outvars[0])

    def _add_equation(self, eqn: Any, operands: list[Any], prefix: str = "") -> int:
        name = eqn.primitive.name
        is_bool = eqn.outvars[0].aval.dtype == bool
        if name in _MOVES and is_bool:
            name = "bool"
        elif name in _MOVES:
            name = "copy" if eqn.outvars[0].aval.weak_type else "typed"
        elif name == "not" and not is_bool:
            name = "invert"
        elif name == "integer_pow":
            operands = [*operands, self._add("constant", eqn.params["y"])]
        added = self._add(prefix + name, *operands)
        if not self._from_inputs.isdisjoint(operands):
            self._from_inputs.add(added)
        if name in _CAN_WRAP or not self._can_wrap.isdisjoint(operands):
            self._can_wrap.add(added)
        return added

    def _add(self, name: str, *operands: int) -> int:
        self._operations.append(IntOperation(name, operands))
        return len(self._operations) - 1


def _takes_low_bits(eqn: Any) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return eqn.outvars[0].aval.dtype == jnp.uint32
    return eqn.primitive.name in ("random_seed", "random_fold_in")
