"""Computing, with NumPy and while tracing, the values that depend on no input, such as masks and scales."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from perfkit._compat import jaxprs
from perfkit.compiler._primitives import COPIES
from perfkit.compiler._rewrite import shape_of
from perfkit.memory import FlatOperation, Value, is_on_host

MAX_ELEMENTS = 2**28  # A larger value counts as unknown. This is a mask for 16,384 positions.
_MAX_DEPTH = 64
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "rem": np.fmod,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    **dict.fromkeys([*COPIES, "stop_gradient"], lambda x: x),
}
_OTHERS = ("div", "select_n", "convert_element_type", "iota", "broadcast_in_dim", "transpose", "squeeze")
_ON_WHOLE_ARRAYS = ("reshape", "slice")


class Constants:
    """The known values of a listing. An array here has size 1 in each dimension along which it is only broadcast."""

    def __init__(self, producers: Mapping[Value, FlatOperation]) -> None:
        self._producers = producers
        self._by_value: dict[Value, np.ndarray | None] = {}
        self._by_recipe: dict[Hashable, np.ndarray | None] = {}  # Each layer makes the same mask anew.

    def of(self, value: Value, depth: int = 0) -> np.ndarray | None:
        """None if it is not known."""
        if value not in self._by_value:
            self._by_value[value] = self._find(value, depth)
        return self._by_value[value]

    def scalar(self, value: Value) -> float | None:
        """The number that all its elements are, if that is known."""
        array = self.of(value)
        if array is None or array.size != 1:
            return None
        return float(array.item())

    def _find(self, value: Value, depth: int) -> np.ndarray | None:
        if value.constant is not None:
            return self._given(value)
        operation = self._producers.get(value)
        if operation is None or depth > _MAX_DEPTH or operation.name not in (*_FUNCTIONS, *_OTHERS, *_ON_WHOLE_ARRAYS):
            return None
        if not isinstance(value.aval.dtype, np.dtype):
            return None
        operands = []
        for operand in operation.inputs:
            array = self.of(operand, depth + 1)
            if array is None:
                return None
            operands.append(array)
        shapes = tuple(map(shape_of, operation.inputs))
        recipe = (operation.name, repr(operation.eqn.params), shapes, *map(id, operands))
        if recipe not in self._by_recipe:
            with np.errstate(all="ignore"):
                result = _computed(operation, operands)
                self._by_recipe[recipe] = None if result is None else np.asarray(result, value.aval.dtype)
        return self._by_recipe[recipe]

    def _given(self, value: Value) -> np.ndarray | None:
        constant = value.constant
        if jaxprs.trace_of(constant) is not None or not isinstance(value.aval.dtype, np.dtype):
            return None
        if not is_on_host(constant) and not (isinstance(constant, jax.Array) and constant.is_fully_addressable):
            return None
        if math.prod(shape_of(value)) > MAX_ELEMENTS:
            return None
        array = np.asarray(constant, value.aval.dtype)
        if array.ndim:
            return array
        return self._by_recipe.setdefault((array.dtype, array.tobytes()), array)


def _computed(operation: FlatOperation, operands: list[np.ndarray]) -> Any:
    params = operation.eqn.params
    shape = shape_of(operation.outputs[0])
    match operation.name:
        case "iota":
            others = tuple(dim for dim in range(len(shape)) if dim != params["dimension"])
            return np.expand_dims(np.arange(shape[params["dimension"]]), others)
        case "broadcast_in_dim":
            dims = params["broadcast_dimensions"]
            in_order = operands[0].transpose(np.argsort(dims))
            return np.expand_dims(in_order, tuple(dim for dim in range(len(shape)) if dim not in dims))
        case "transpose":
            return operands[0].transpose(params["permutation"])
        case "squeeze":
            return operands[0].squeeze(tuple(params["dimensions"]))
        case "reshape" | "slice":
            return _rearranged(operation, operands[0])

    if math.prod(np.broadcast_shapes(*(operand.shape for operand in operands))) > MAX_ELEMENTS:
        return None
    is_integer = np.issubdtype(operands[-1].dtype, np.integer)
    if is_integer and operation.name in ("div", "rem") and not operands[1].all():
        return None
    match operation.name:
        case "convert_element_type":
            is_rounding = (
                not is_integer and operands[0].dtype != bool and np.issubdtype(params["new_dtype"], np.integer)
            )
            return None if is_rounding else operands[0]
        case "select_n":
            return np.where(operands[0], operands[2], operands[1]) if operands[0].dtype == bool else None
        case "div" if is_integer:  # It rounds toward zero.
            return (operands[0] - np.fmod(*operands)) // operands[1]
        case "div":
            return np.divide(*operands)
    return _FUNCTIONS[operation.name](*operands)


def _rearranged(operation: FlatOperation, operand: np.ndarray) -> np.ndarray | None:
    params = operation.eqn.params
    source = shape_of(operation.inputs[0])
    if operation.name == "slice":
        strides = params["strides"] or [1] * len(source)
        ranges = map(slice, params["start_indices"], params["limit_indices"], strides)
        return operand[
            tuple(part if size > 1 else slice(None) for part, size in zip(ranges, operand.shape, strict=True))
        ]
    target = shape_of(operation.outputs[0])
    if params["dimensions"] is not None:
        return None
    if [size for size in source if size != 1] == [size for size in target if size != 1]:
        kept = iter(own for own, size in zip(operand.shape, source, strict=True) if size != 1)
        return operand.reshape([1 if size == 1 else next(kept) for size in target])
    if math.prod(source) > MAX_ELEMENTS:
        return None
    return np.broadcast_to(operand, source).reshape(target)
