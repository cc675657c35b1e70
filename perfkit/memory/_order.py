"""Which shuffles the rows have been through, to tell one that is undone from one that pairs a row with another.

An order is a sequence of shuffles, in which a shuffle and its inverse cancel. Data has the `order` that its rows are
in. Row numbers, like the result of `argsort`, have the shuffles that indexing with them `applies`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from perfkit.memory import _mixing
from perfkit.memory._facts import Fact, Form, Order, Shuffle, is_float
from perfkit.memory._operations import Operation, Value, is_on_host
from perfkit.memory._pairing import Pairing, shape_of


class Orders:
    def __init__(self, pairing: Pairing, rows: int) -> None:
        self._pairing = pairing
        self._rows = rows
        self._originals: dict[Value, Hashable] = {}
        self._counters = {operation.outputs[0] for operation in pairing.whole.operations if operation.name == "iota"}

    def after(self, fact: Fact, operation: Operation, facts: Sequence[Fact], output: Value) -> Fact:
        """`fact`, which is for an output that holds rows, with the shuffles that `operation` leaves it in."""
        facts = [operand if operand.form is Form.ROWS else Fact() for operand in facts]
        is_indexing = _mixing.indexes_rows(self._pairing, operation)
        if operation.name == "sort" and _mixing.acts_along_rows(self._pairing, operation):
            source = facts[operation.outputs.index(output)]
            shuffles = self._of_sort(operation, facts[0])
            return replace(fact, order=_then(source.order, shuffles), applies=_then(source.applies, shuffles))

        if operation.name == "gather" and is_indexing:
            shuffles = self._of_indices(operation, facts[1])
            order = _then(facts[0].order, shuffles)
            applies = _then(facts[0].applies, shuffles)
            aligned = [order, facts[1].order]
        elif operation.name.startswith("scatter") and is_indexing:
            shuffles = _inverse(self._of_indices(operation, facts[1]))
            order = _then(facts[2].order, shuffles)
            applies = _then(facts[2].applies, shuffles)
            aligned = [order, facts[0].order]
        else:
            aligned = [operand.order for operand in facts]
            order = _common(aligned)
            applies = self._of_arithmetic(fact, operation, facts, output)

        if order is None and applies == () and is_float(output):  # Such as a weight for each position.
            order = ()
        fact = replace(fact, order=order, applies=None if is_float(output) else applies)
        is_join = operation.name == "concatenate" and _mixing.acts_along_rows(self._pairing, operation)
        if len(set(aligned) - {None}) > 1 and not is_join and _is_transparent(operation):
            return _mixing.blamed(fact, operation, "combines shuffled rows with rows in another order")
        if operation.name == "convert_element_type" and is_float(output) and _is_rank(facts[0]):
            return _mixing.blamed(fact, operation, "computes with a row's rank in the batch")
        return fact

    def of_constant(self, value: Value) -> Order | None:
        """What indexing with row numbers that NumPy made does, if it takes rows out of their microbatch."""
        if not is_on_host(value.constant) or value.aval.dtype.kind not in "iu" or shape_of(value) != (self._rows,):
            return None
        size = self._rows // self._pairing.count
        stays = np.array_equal(np.asarray(value.constant) // size, np.arange(self._rows) // size)
        return () if stays else self._new([value], self._rows)

    def _of_sort(self, operation: Operation, key: Fact) -> Order | None:
        if key.applies and key.order is None:  # As in `argsort(argsort(x))`.
            return _inverse(key.applies)
        params = operation.eqn.params
        keys = operation.inputs[: params["num_keys"]]
        return self._new(keys, shape_of(keys[0])[params["dimension"]])

    def _of_indices(self, operation: Operation, indices: Fact) -> Order | None:
        is_drawn = indices.form is Form.ROWS and not indices.has_position and not indices.has_data
        if is_drawn:
            return self._new([operation.inputs[1]], shape_of(operation.inputs[1])[0])
        return indices.applies

    def _of_arithmetic(self, fact: Fact, operation: Operation, facts: Sequence[Fact], output: Value) -> Order | None:
        if operation.name == "iota":
            return () if operation.eqn.params["dimension"] in (self._pairing.row_axes(output) or ()) else None
        if getattr(output.aval, "dtype", None) == np.dtype(bool):
            return None
        applies = _common([operand.applies for operand in facts])
        is_moved = fact.piece in (_mixing.MOVED, _mixing.REVERSED) or self._shifts(operation)
        if applies == () and is_moved and shape_of(output) == (self._rows,):  # As in `(arange(n) + 1) % n`.
            return self._new([output], self._rows)
        return applies

    def _shifts(self, operation: Operation) -> bool:
        """Whether `operation` turns each row's number into another's. Adding the length, as JAX does, is no shift."""
        if operation.name not in ("add", "sub"):
            return operation.name == "rem"
        first, second = operation.inputs
        if operation.name == "sub" and second in self._counters:
            return first.constant is not None
        step = second if first in self._counters else first
        if self._counters.isdisjoint(operation.inputs) or not is_on_host(step.constant) or shape_of(step):
            return False
        return bool(step.constant != 0 and step.constant == self._pairing.values.get(step, step).constant)

    def _new(self, causes: Sequence[Value], length: int) -> Order:
        if not self._originals:
            self._originals = _originals(self._pairing.whole.operations)
        return (Shuffle(tuple(_identity(value, self._originals) for value in causes), length),)


def _common(orders: Sequence[Order | None]) -> Order | None:
    """The one order that is known among `orders`, if there is just one."""
    known = set(orders) - {None}
    return known.pop() if len(known) == 1 else None


def either(orders: Sequence[Order | None]) -> Order | None:
    """For rows in one of several orders. If they may be shuffled, they count as shuffled."""
    return max((order for order in orders if order is not None), key=len, default=None)


def _then(first: Order | None, second: Order | None) -> Order | None:
    if first is None or second is None:
        return None
    while first and second and first[-1:] == _inverse(second[:1]):
        first = first[:-1]
        second = second[1:]
    return first + second


def _inverse(order: Order | None) -> Order | None:
    if order is None:
        return None
    return tuple(replace(shuffle, is_inverse=not shuffle.is_inverse) for shuffle in reversed(order))


def _is_rank(fact: Fact) -> bool:
    return fact.has_data and any(shuffle.is_inverse for shuffle in fact.applies or ())


def _is_transparent(operation: Operation) -> bool:
    """Code that is not followed may itself undo a shuffle."""
    return operation.name not in ("while", "pallas_call", "ffi_call", "pure_callback", "optimization_barrier")


def _originals(operations: Sequence[Operation]) -> dict[Value, Hashable]:
    """For each value, the first that is computed in the same way. Two sorts by equal keys are one shuffle."""
    originals: dict[Value, Hashable] = {}
    firsts: dict[Hashable, Operation] = {}
    for operation in operations:
        operands = tuple(_identity(value, originals) for value in operation.inputs)
        first = firsts.setdefault((operation.name, tuple(operation.eqn.params.items()), operands), operation)
        originals.update(zip(operation.outputs, first.outputs, strict=True))
    return originals


def _identity(value: Value, originals: dict[Value, Hashable]) -> Hashable:
    if value.constant is None:
        return originals.get(value, value)
    if is_on_host(value.constant):
        return value.aval, hash(np.asarray(value.constant).tobytes())
    return id(value.constant)
