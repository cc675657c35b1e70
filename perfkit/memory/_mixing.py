"""Finding where one row's result depends on other rows. Only what is certain counts: a shuffle may be undone later."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from perfkit.memory import _treatment
from perfkit.memory._facts import Fact, Form, is_float
from perfkit.memory._operations import Operation, Value
from perfkit.memory._pairing import Pairing, shape_of

_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
_JOINS = ("concatenate", "stack")
SORTED = "sorted"
MOVED = "moved"
REVERSED = "reversed"


def with_order(
    fact: Fact, operation: Operation, facts: Sequence[Fact], output: Value, pairing: Pairing, rows: int
) -> Fact:
    """`fact`, which is for an output that holds rows, with what `operation` does to their order."""
    operands = [operand for operand in facts if operand.form is Form.ROWS]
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
    elif name in ("slice", "dynamic_slice", "reshape") and facts[0].form is Form.FIXED and pairing.row_axes(output):
        mixing = "cuts an array that is not split to the length of the batch"
    elif _strides_unevenly(operation, pairing):
        mixing = "takes rows by a stride that does not divide a microbatch"
    elif is_along_rows and facts[0].is_continuous and (name in _RUNNING or name == "top_k" or piece == SORTED):
        mixing = "runs across the rows"
    elif is_along_rows and name in ("slice", "split", "rev"):
        piece = _piece_after(operation, piece, output)
    elif name in _JOINS and (is_along_rows or stacks(operation)):
        piece = _joined(facts) if is_along_rows else None
        if is_along_rows and piece is None and any(pieces) and not _are_treated_alike(operation, pairing):
            mixing = "joins slices of the batch that went through different code"
    elif len(set(pieces)) > 1:
        mixing = "combines a row with another one"

    if is_along_rows and name == "sort" and is_float(output):
        piece = SORTED
    elif is_along_rows and piece is None and name in (*_RUNNING, "sort", "pad", "concatenate", "tile"):
        is_shuffled = True
    elif is_float(output) and [shape_of(output)[axis] for axis in pairing.row_axes(output) or ()] == [rows]:
        is_shuffled = is_shuffled and not fact.is_continuous  # The rows are back in their places.
    if mixing:
        fact = blamed(fact, operation, mixing)
    if name == "iota" or (is_shuffled and not is_float(output)):
        fact = replace(fact, has_position=True)
    return replace(fact, is_shuffled=is_shuffled, piece=piece)


def blamed(fact: Fact, operation: Operation, reason: str) -> Fact:
    """`fact`, marked as mixing rows. The first cause is the one that is reported."""
    return replace(fact, mixing=fact.mixing or f"{operation.describe()} {reason}")


def acts_along_rows(pairing: Pairing, operation: Operation) -> bool:
    axes = {axis for value in operation.inputs for axis in pairing.row_axes(value) or ()}
    return not axes.isdisjoint(axes_acted_on(operation))


def stacks(operation: Operation) -> bool:
    """Whether a join puts its operands along a new axis, rather than making one's features of them all."""
    if operation.name != "concatenate":
        return operation.name == "stack"
    return all(shape_of(value)[joined_axis(operation)] == 1 for value in operation.inputs)


def joined_axis(operation: Operation) -> int:
    return int(operation.eqn.params["axis" if operation.name == "stack" else "dimension"])


def indexes_rows(pairing: Pairing, operation: Operation) -> bool:
    """Whether the integers that `operation` takes choose among the rows."""
    if not operation.name.startswith(_INDEXING):
        return operation.name.startswith("ragged")
    axes = set(pairing.row_axes(operation.inputs[0]) or ())
    numbers = operation.eqn.params.get("dimension_numbers")
    if numbers is None:
        return bool(axes)
    indexed = numbers.start_index_map if operation.name == "gather" else numbers.scatter_dims_to_operand_dims
    return not axes.isdisjoint(indexed)


def _looks_up_rows(operation: Operation, facts: Sequence[Fact], pairing: Pairing) -> bool:
    if not operation.name.startswith(("gather", "scatter")) or not indexes_rows(pairing, operation):
        return False
    return facts[1].has_data and not facts[1].has_position


def _strides_unevenly(operation: Operation, pairing: Pairing) -> bool:
    """Each microbatch would start counting anew, and so take other rows than the whole batch does."""
    strides = operation.eqn.params["strides"] if operation.name == "slice" else None
    if not strides:
        return False
    array = operation.inputs[0]
    axes = [axis for axis in pairing.row_axes(array) or () if strides[axis] > 1]
    return any(shape_of(array)[axis] % (pairing.count * strides[axis]) for axis in axes)


def axes_acted_on(operation: Operation) -> Sequence[int]:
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
        strides = params.get("strides") or [1] * len(before)  # Every second row of a microbatch is so of the batch.
        return [axis for axis in range(len(before)) if before[axis] != after[axis] and strides[axis] == 1]
    return []


def _piece_after(operation: Operation, piece: Any, output: Value) -> Any:
    if operation.name == "rev":
        return None if piece == REVERSED else REVERSED
    if operation.name == "split":
        return (operation.outputs.index(output),)
    return start_of(operation)


def start_of(operation: Operation) -> tuple[int, ...]:
    """Where a slice begins, on the axes that it cuts."""
    return tuple(int(operation.eqn.params["start_indices"][axis]) for axis in axes_acted_on(operation))


def _joined(facts: Sequence[Fact]) -> Any:
    """Pieces that are put back in their order are whole again. Those of `roll` are not."""
    pieces = [fact.piece for fact in facts]
    if all(piece is None for piece in pieces):
        return None
    if all(isinstance(piece, tuple) for piece in pieces) and pieces == sorted(pieces):
        return None
    return MOVED


def _are_treated_alike(join: Operation, pairing: Pairing) -> bool:
    def is_cut(operation: Operation) -> bool:
        return operation.name in ("slice", "split") and acts_along_rows(pairing, operation)

    return _treatment.is_alike(join.inputs, pairing.whole.operations, is_cut)


def _pairs_rows(operation: Operation, facts: Sequence[Fact], output: Value, pairing: Pairing) -> bool:
    with_data = [fact for fact in facts if fact.form is Form.ROWS and fact.has_data]
    axes = pairing.row_axes(output) or ()
    if len(with_data) < 2 or len(axes) < 2 or operation.name in ("gather", "scatter", "scatter-add"):
        return False
    whole = shape_of(output)
    part = shape_of(pairing.values[output])
    growths = [whole[axis] / max(part[axis], 1) for axis in axes]
    return sum(math.isclose(growth, pairing.count) for growth in growths) >= 2
