"""Finding the arithmetic among Python ints in a jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.state._call import Call
from perfkit.step._arithmetic import MODULAR, OTHER, WIDE, Arithmetic, Operation, ancestors
from perfkit.step._widening import can_be_widened, leaves_of, widen

_CAN_WRAP = frozenset({*MODULAR, "abs", "shift_left", "shift_right_logical"})
_MOVES = frozenset({"convert_element_type", "copy", "pvary", "stop_gradient"})
_RUN_THEIR_BODY_ONCE = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"})


def analyse(closed: Any, call: Call, *, may_widen: bool) -> tuple[Arithmetic, Any]:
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
        self._operations: list[Operation] = []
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
            if can_widen and replacements is not None and can_be_widened(eqn, modular):
                leaves, replacements[index] = widen(eqn, modular)
                self.note_results([read(leaf) for leaf in leaves])
                self._widened.update(operand for operand in operands if operand is not None)
                if self._is_operation(eqn):  # A comparison, whose result is now exact.
                    known[eqn.outvars[0]] = self._add_equation(eqn, operands, prefix=WIDE)
            elif is_all_known and self._is_operation(eqn):
                known[eqn.outvars[0]] = self._add_equation(eqn, operands)
                if eqn.primitive.name in MODULAR and eqn.outvars[0].aval.weak_type:
                    modular[eqn.outvars[0]] = eqn
            elif _takes_low_bits(eqn):  # As a seed does. Sums and products keep those, however they wrap.
                self.note_results([read(leaf) for leaf in leaves_of(eqn.invars, modular)])
            elif eqn.primitive.name in _RUN_THEIR_BODY_ONCE and (bodies := list(jaxprs.bodies(eqn))):
                known.update(zip(eqn.outvars, self.follow(bodies[0][0], operands), strict=True))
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
        if name in _MOVES:
            name = "copy" if eqn.outvars[0].aval.weak_type else "typed"
            name = "bool" if is_bool else name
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
        self._operations.append(Operation(name, operands))
        return len(self._operations) - 1


def _takes_low_bits(eqn: Any) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return eqn.outvars[0].aval.dtype == jnp.uint32
    return eqn.primitive.name in ("random_seed", "random_fold_in")
