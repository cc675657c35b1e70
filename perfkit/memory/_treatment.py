"""Whether slices of the batch have all gone through the same code. If not, a row's result depends on its position."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from perfkit._compat import arrays, jaxprs
from perfkit.memory._operations import Operation, Value, is_on_host, needed_for


def is_alike(slices: Sequence[Value], operations: Sequence[Operation], is_cut: Callable[[Operation], bool]) -> bool:
    """Sizes are left out of the comparison, as slices may differ in length. So are keys."""
    numbers: dict[Hashable, int] = {}  # For each distinct way of computing a value.
    computed: dict[Value, int] = {}

    def number_of(value: Value) -> int:
        return computed[value] if value in computed else numbers.setdefault(_source(value), len(numbers))

    for operation in needed_for(operations, slices):
        operands = tuple(map(number_of, operation.inputs))
        for position, output in enumerate(operation.outputs):
            way: Hashable = operands, _code(operation), position
            if is_cut(operation):
                way = operands
            elif hasattr(output.aval, "dtype") and arrays.is_key(output.aval):
                way = "a key"
            computed[output] = numbers.setdefault(way, len(numbers))
    return len(set(map(number_of, slices))) == 1


def _source(value: Value) -> Hashable:
    if value.constant is None:
        return value
    if is_on_host(value.constant) and np.size(value.constant) == 1:
        return "number", np.asarray(value.constant).item()
    return "constant", id(value.constant)


def _code(operation: Operation) -> Hashable:
    settings = [(name, setting) for name, setting in operation.eqn.params.items() if name in ("y", "axes", "new_dtype")]
    inner = [eqn.primitive.name for body in jaxprs.inner_jaxprs(operation.eqn) for eqn, _ in jaxprs.equations(body)]
    return operation.name, tuple(settings), tuple(inner)
