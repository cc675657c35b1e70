"""Finding where one row's result depends on other rows, which microbatches cannot reproduce.

Only what is certain counts as mixing, because a shuffle may be undone later, as in a mixture of experts.

- `with_order` handles operations that pair, look up, slice or join rows. Slices may be joined again if they all went
  through the same code.
- `Orders` tracks shuffles. An order is a sequence of them, in which a shuffle and its inverse cancel. Data has the
  `order` that its rows are in. Row numbers, like the result of `argsort`, have the shuffles that indexing with them
  `applies`. Combining rows that are in different orders is mixing.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perfkit._compat import arrays, jaxprs
from perfkit.memory._operations import FlatOperation, Value, is_on_host, needed_for
from perfkit.memory.microbatches._facts import BatchForm, Fact, Order, Pairing, Shuffle, is_float, shape_of

_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
_JOINS = ("concatenate", "stack")
# A fact's `piece` is None for all rows in their order, a tuple that says where a slice of them starts, or one of these.
_SORTED = "sorted"
_MOVED = "moved"
_REVERSED = "reversed"


def with_order(
    fact: Fact, operation: FlatOperation, facts: Sequence[Fact], output: Value, pairing: Pairing, rows: int
) -> Fact:
    """`fact`, which is for an output that holds rows, with what `operation` does to their order."""
    operands = [operand for operand in facts if operand.form is BatchForm.ROWS]
    is_shuffled = any(operand.is_shuffled for operand in operands)
    pieces = [operand.piece for operand in operands if operand.has_data]
    is_along_rows = acts_along_rows(pairing, operation)
    name = operation.name

    mixing = None
    piece = next((piece for piece in pieces if piece is not None), None)
    if is_shuffled or operation in pairing.unrolled:
        piece = None
    elif _pairs_rows(operation, facts, output, pairing):
        mixing = "pairs each row with every other"
    elif _looks_up_rows(operation, facts, pairing):
        mixing = "looks rows up by numbers in the batch"
    elif (
        name in ("slice", "dynamic_slice", "reshape") and facts[0].form is BatchForm.FIXED and pairing.row_axes(output)
    ):
        mixing = "cuts an array that is not split to the length of the batch"
    elif _strides_unevenly(operation, pairing):
        mixing = "takes rows by a stride that does not divide a microbatch"
    elif is_along_rows and facts[0].is_continuous and (name in _RUNNING or name == "top_k" or piece == _SORTED):
        mixing = "runs across the rows"
    elif is_along_rows and name in ("slice", "split", "rev"):
        piece = _piece_after(operation, piece, output)
    elif name in _JOINS and is_along_rows:
        piece = _joined(facts)
        if piece is None and any(pieces) and not _are_treated_alike(operation, pairing):
            mixing = "joins slices of the batch that went through different code"
    elif name in _JOINS and stacks(operation):
        piece = None
    elif len(set(pieces)) > 1:
        mixing = "combines a row with another one"

    if is_along_rows and name == "sort" and is_float(output):
        piece = _SORTED
    elif is_along_rows and piece is None and name in (*_RUNNING, "sort", "pad", "concatenate", "tile"):
        is_shuffled = True
    elif is_float(output) and [shape_of(output)[axis] for axis in pairing.row_axes(output) or ()] == [rows]:
        is_shuffled = is_shuffled and not fact.is_continuous  # The rows are back in their places.
    if mixing:
        fact = mark_mixing(fact, operation, mixing)
    if name == "iota" or (is_shuffled and not is_float(output)):
        fact = replace(fact, has_position=True)
    return replace(fact, is_shuffled=is_shuffled, piece=piece)


def mark_mixing(fact: Fact, operation: FlatOperation, reason: str) -> Fact:
    """`fact`, marked as mixing rows. The first cause is the one that is reported."""
    if fact.mixing:
        return fact
    return replace(fact, mixing=f"{operation.describe()} {reason}")


def acts_along_rows(pairing: Pairing, operation: FlatOperation) -> bool:
    """Whether `operation` moves, cuts or accumulates along an axis that holds rows."""
    axes = {axis for value in operation.inputs for axis in pairing.row_axes(value) or ()}
    return not axes.isdisjoint(axes_acted_on(operation))


def stacks(operation: FlatOperation) -> bool:
    """Whether a join puts its operands along a new axis, rather than side by side along one that they have."""
    if operation.name != "concatenate":
        return operation.name == "stack"
    return all(shape_of(value)[joined_axis(operation)] == 1 for value in operation.inputs)


def joined_axis(operation: FlatOperation) -> int:
    """The axis along which a `stack` or a `concatenate` joins its operands."""
    if operation.name == "stack":
        return int(operation.eqn.params["axis"])
    return int(operation.eqn.params["dimension"])


def indexes_rows(pairing: Pairing, operation: FlatOperation) -> bool:
    """Whether the integers that `operation` takes choose among the rows."""
    if not operation.name.startswith(_INDEXING):
        return operation.name.startswith("ragged")
    axes = set(pairing.row_axes(operation.inputs[0]) or ())
    numbers = operation.eqn.params.get("dimension_numbers")
    if numbers is None:
        return bool(axes)
    if operation.name == "gather":
        return not axes.isdisjoint(numbers.start_index_map)
    return not axes.isdisjoint(numbers.scatter_dims_to_operand_dims)


def _looks_up_rows(operation: FlatOperation, facts: Sequence[Fact], pairing: Pairing) -> bool:
    if not operation.name.startswith(("gather", "scatter")) or not indexes_rows(pairing, operation):
        return False
    return facts[1].has_data and not facts[1].has_position


def _strides_unevenly(operation: FlatOperation, pairing: Pairing) -> bool:
    """Whether a slice's stride does not divide a microbatch. Each would start counting anew, and take other rows."""
    if operation.name != "slice":
        return False
    strides = operation.eqn.params["strides"]
    if not strides:
        return False
    array = operation.inputs[0]
    axes = [axis for axis in pairing.row_axes(array) or () if strides[axis] > 1]
    return any(shape_of(array)[axis] % (pairing.count * strides[axis]) for axis in axes)


def axes_acted_on(operation: FlatOperation) -> Sequence[int]:
    """The axes along which `operation` moves, cuts or accumulates."""
    params = operation.eqn.params
    if operation.name in (*_RUNNING, "split"):
        return [params["axis"]]
    if operation.name in ("sort", "concatenate"):
        return [params["dimension"]]
    if operation.name == "rev":
        return params["dimensions"]
    if operation.name == "top_k":
        return [params.get("axis", len(shape_of(operation.inputs[0])) - 1)]
    if operation.name in ("slice", "pad", "tile"):
        before = shape_of(operation.inputs[0])
        after = shape_of(operation.outputs[0])
        strides = params.get("strides") or [1] * len(before)
        # A stride does not count: every second row of each microbatch is every second row of the batch.
        return [axis for axis in range(len(before)) if before[axis] != after[axis] and strides[axis] == 1]
    return []


def _piece_after(operation: FlatOperation, piece: Any, output: Value) -> Any:
    if operation.name == "rev" and piece == _REVERSED:
        return None
    if operation.name == "rev":
        return _REVERSED
    if operation.name == "split":
        return (operation.outputs.index(output),)
    return start_of(operation)


def start_of(operation: FlatOperation) -> tuple[int, ...]:
    """Where a slice begins, on the axes that it cuts."""
    return tuple(int(operation.eqn.params["start_indices"][axis]) for axis in axes_acted_on(operation))


def _joined(facts: Sequence[Fact]) -> Any:
    """The piece that joining these gives. Slices that are put back in their order are whole again, unlike a `roll`."""
    pieces = [fact.piece for fact in facts]
    if all(piece is None for piece in pieces):
        return None
    if all(isinstance(piece, tuple) for piece in pieces) and pieces == sorted(pieces):
        return None
    return _MOVED


def _are_treated_alike(join: FlatOperation, pairing: Pairing) -> bool:
    """Whether the slices that `join` takes all went through the same code.

    If not, a row's result depends on its position in the batch.
    """

    def is_cut(operation: FlatOperation) -> bool:
        return operation.name in ("slice", "split") and acts_along_rows(pairing, operation)

    return _are_computed_alike(join.inputs, pairing.whole.operations, is_cut)


def _pairs_rows(operation: FlatOperation, facts: Sequence[Fact], output: Value, pairing: Pairing) -> bool:
    """Whether `output` has two axes of rows, as a matrix of similarities does."""
    with_data = [fact for fact in facts if fact.form is BatchForm.ROWS and fact.has_data]
    axes = pairing.row_axes(output) or ()
    if len(with_data) < 2 or len(axes) < 2 or operation.name in ("gather", "scatter", "scatter-add"):
        return False
    whole = shape_of(output)
    part = shape_of(pairing.values[output])
    growths = [whole[axis] / max(part[axis], 1) for axis in axes]
    return sum(math.isclose(growth, pairing.count) for growth in growths) >= 2


def _are_computed_alike(
    slices: Sequence[Value], operations: Sequence[FlatOperation], is_cut: Callable[[FlatOperation], bool]
) -> bool:
    """Whether all `slices` are computed in the same way, but for where they were cut.

    Sizes are left out of the comparison, as slices may differ in length. So are random keys.
    """
    numbers: dict[Hashable, int] = {}  # For each distinct way of computing a value.
    computed: dict[Value, int] = {}

    def number_of(value: Value) -> int:
        if value in computed:
            return computed[value]
        return numbers.setdefault(_source_key(value), len(numbers))

    for operation in needed_for(operations, slices):
        operands = tuple(map(number_of, operation.inputs))
        for position, output in enumerate(operation.outputs):
            way: Hashable = operands, _code_key(operation), position
            if is_cut(operation):
                way = operands
            elif hasattr(output.aval, "dtype") and arrays.is_key(output.aval):
                way = "a key"
            computed[output] = numbers.setdefault(way, len(numbers))
    return len(set(map(number_of, slices))) == 1


def _source_key(value: Value) -> Hashable:
    if value.constant is None:
        return value
    if is_on_host(value.constant) and np.size(value.constant) == 1:
        return "number", np.asarray(value.constant).item()
    return "constant", id(value.constant)


def _code_key(operation: FlatOperation) -> Hashable:
    settings = [(name, setting) for name, setting in operation.eqn.params.items() if name in ("y", "axes", "new_dtype")]
    inner = [eqn.primitive.name for body in jaxprs.inner_jaxprs(operation.eqn) for eqn, _ in jaxprs.equations(body)]
    return operation.name, tuple(settings), tuple(inner)


class Orders:
    """Tracks which shuffles the rows have been through, in one pair of traces."""

    def __init__(self, pairing: Pairing, rows: int) -> None:
        self._pairing = pairing
        self._rows = rows
        self._originals: dict[Value, Hashable] = {}
        self._counters = {operation.outputs[0] for operation in pairing.whole.operations if operation.name == "iota"}

    def after(self, fact: Fact, operation: FlatOperation, facts: Sequence[Fact], output: Value) -> Fact:
        """`fact`, which is for an output that holds rows, with the shuffles that `operation` leaves it in."""
        facts = [operand if operand.form is BatchForm.ROWS else Fact() for operand in facts]
        is_indexing = indexes_rows(self._pairing, operation)
        if operation.name == "sort" and acts_along_rows(self._pairing, operation):
            source = facts[operation.outputs.index(output)]
            shuffles = self._of_sort(operation, facts[0])
            return replace(fact, order=_compose(source.order, shuffles), applies=_compose(source.applies, shuffles))

        if operation.name == "gather" and is_indexing:
            shuffles = self._of_indices(operation, facts[1])
            order = _compose(facts[0].order, shuffles)
            applies = _compose(facts[0].applies, shuffles)
            aligned = [order, facts[1].order]
        elif operation.name.startswith("scatter") and is_indexing:
            shuffles = _inverse(self._of_indices(operation, facts[1]))
            order = _compose(facts[2].order, shuffles)
            applies = _compose(facts[2].applies, shuffles)
            aligned = [order, facts[0].order]
        else:
            aligned = [operand.order for operand in facts]
            order = _common_order(aligned)
            applies = self._of_arithmetic(fact, operation, facts, output)

        if order is None and applies == () and is_float(output):  # Such as a weight for each position.
            order = ()
        if is_float(output):
            applies = None
        fact = replace(fact, order=order, applies=applies)
        is_join = operation.name == "concatenate" and acts_along_rows(self._pairing, operation)
        if len(set(aligned) - {None}) > 1 and not is_join and _is_transparent(operation):
            return mark_mixing(fact, operation, "combines shuffled rows with rows in another order")
        if operation.name == "convert_element_type" and is_float(output) and _is_rank(facts[0]):
            return mark_mixing(fact, operation, "computes with a row's rank in the batch")
        return fact

    def of_constant(self, value: Value) -> Order | None:
        """What indexing with row numbers that NumPy made does, if it takes rows out of their microbatch."""
        if not is_on_host(value.constant) or value.aval.dtype.kind not in "iu" or shape_of(value) != (self._rows,):
            return None
        size = self._rows // self._pairing.count
        stays = np.array_equal(np.asarray(value.constant) // size, np.arange(self._rows) // size)
        if stays:
            return ()
        return self._new([value], self._rows)

    def _of_sort(self, operation: FlatOperation, key: Fact) -> Order | None:
        if key.applies and key.order is None:  # As in `argsort(argsort(x))`.
            return _inverse(key.applies)
        params = operation.eqn.params
        keys = operation.inputs[: params["num_keys"]]
        return self._new(keys, shape_of(keys[0])[params["dimension"]])

    def _of_indices(self, operation: FlatOperation, indices: Fact) -> Order | None:
        is_drawn = indices.form is BatchForm.ROWS and not indices.has_position and not indices.has_data
        if is_drawn:
            return self._new([operation.inputs[1]], shape_of(operation.inputs[1])[0])
        return indices.applies

    def _of_arithmetic(
        self, fact: Fact, operation: FlatOperation, facts: Sequence[Fact], output: Value
    ) -> Order | None:
        if operation.name == "iota":
            row_axes = self._pairing.row_axes(output) or ()
            if operation.eqn.params["dimension"] in row_axes:
                return ()
            return None
        if getattr(output.aval, "dtype", None) == np.dtype(bool):
            return None
        applies = _common_order([operand.applies for operand in facts])
        is_moved = fact.piece in (_MOVED, _REVERSED) or self._shifts(operation)
        if applies == () and is_moved and shape_of(output) == (self._rows,):  # As in `(arange(n) + 1) % n`.
            return self._new([output], self._rows)
        return applies

    def _shifts(self, operation: FlatOperation) -> bool:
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
        """The order of one new shuffle, which these values determine."""
        if not self._originals:
            self._originals = _originals(self._pairing.whole.operations)
        return (Shuffle(tuple(_identity(value, self._originals) for value in causes), length),)


def _common_order(orders: Sequence[Order | None]) -> Order | None:
    """The one order that is known among `orders`, if there is just one."""
    known = set(orders) - {None}
    if len(known) == 1:
        return known.pop()
    return None


def either_order(orders: Sequence[Order | None]) -> Order | None:
    """The order of rows that are in one of several. If they may be shuffled, they count as shuffled."""
    return max((order for order in orders if order is not None), key=len, default=None)


def _compose(first: Order | None, second: Order | None) -> Order | None:
    """The shuffles of `first` and then those of `second`, without the ones that cancel."""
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
    """Whether a value is each row's rank in the batch, as from `argsort(argsort(x))`."""
    return fact.has_data and any(shuffle.is_inverse for shuffle in fact.applies or ())


def _is_transparent(operation: FlatOperation) -> bool:
    """Whether the analysis sees what `operation` does. Code that is not followed may undo a shuffle."""
    return operation.name not in ("while", "pallas_call", "ffi_call", "pure_callback", "optimization_barrier")


def _originals(operations: Sequence[FlatOperation]) -> dict[Value, Hashable]:
    """For each value, the first that is computed in the same way. Two sorts by equal keys are one shuffle."""
    originals: dict[Value, Hashable] = {}
    firsts: dict[Hashable, FlatOperation] = {}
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
