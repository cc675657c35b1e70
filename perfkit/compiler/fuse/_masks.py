"""Taking an attention mask apart: into a band that the kernel can skip tiles by, and what is left of it.

`Dims` say, for each dimension of an array, which dimension of the scores it is. They have None where its size is 1.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from perfkit.compiler._primitives import COPIES
from perfkit.compiler._rewrite import shape_of
from perfkit.compiler.fuse._constants import Constants
from perfkit.memory import FlatOperation, Value

Dims = tuple[int | None, ...]


class Condition(NamedTuple):
    """A score stays where `value` is not zero, or with `is_inverted` where it is."""

    value: Value
    dims: Dims
    is_inverted: bool
    known: np.ndarray | None  # The value, if it is a constant.

    def allowed(self, array: Any) -> Any:
        """The bools for `array`, which is the value or `known`."""
        if array.dtype != bool:
            array = array != 0
        return ~array if self.is_inverted else array


def dims_after(operation: FlatOperation, dims: Dims) -> Dims | None:
    """The dims of the result, if the operation only reorders dimensions, or adds and drops those of size 1."""
    source = shape_of(operation.inputs[0])
    target = shape_of(operation.outputs[0])
    params = operation.eqn.params
    if operation.name == "transpose":
        return tuple(dims[dim] for dim in params["permutation"])
    if operation.name == "broadcast_in_dim":
        moved = dict(zip(params["broadcast_dimensions"], dims, strict=True))
        return tuple(moved.get(dim) for dim in range(len(target)))
    if operation.name not in ("reshape", "squeeze") or (operation.name == "reshape" and params["dimensions"]):
        return None
    if [size for size in source if size != 1] != [size for size in target if size != 1]:
        return None
    kept = iter(dim for dim, size in zip(dims, source, strict=True) if size != 1)
    return tuple(None if size == 1 else next(kept) for size in target)


def conditions_of(
    value: Value, dims: Dims, is_inverted: bool, producers: Mapping[Value, FlatOperation], constants: Constants
) -> list[Condition]:
    """Conditions that all hold where `value` is true, each in the smallest shape that it is computed in."""
    dims = tuple(None if size == 1 else dim for dim, size in zip(dims, shape_of(value), strict=False))
    whole = [Condition(value, dims, is_inverted, constants.of(value))]
    operation = producers.get(value)
    if operation is None:
        return whole

    def of_operand(number: int, dims: Dims = dims, *, inverts: bool = False) -> list[Condition]:
        return conditions_of(operation.inputs[number], dims, is_inverted != inverts, producers, constants)

    is_bool = bool(operation.inputs) and operation.inputs[0].aval.dtype == bool
    match operation.name:
        case "and" | "or" if is_bool and is_inverted == (operation.name == "or"):
            return of_operand(0) + of_operand(1)
        case "not" if is_bool:
            return of_operand(0, inverts=True)
        case "convert_element_type" if is_bool or value.aval.dtype == bool:
            return of_operand(0)
        case "ne" | "eq" if constants.scalar(operation.inputs[1]) == 0 and shape_of(operation.inputs[0]):
            return of_operand(0, inverts=operation.name == "eq")
        case "broadcast_in_dim":
            return of_operand(0, tuple(dims[dim] for dim in operation.eqn.params["broadcast_dimensions"]))
        case name if name in COPIES:
            return of_operand(0)
    return whole


def arranged(array: Any, dims: Dims, order: Sequence[int]) -> Any:
    """`array` with one dimension for each of the scores' in `order`, of size 1 where it has none."""
    present = [dim for dim in dims if dim is not None]
    sizes = {dim: size for dim, size in zip(dims, array.shape, strict=True) if dim is not None}
    array = array.reshape([sizes[dim] for dim in present])
    array = array.transpose([present.index(dim) for dim in order if dim in sizes])
    return array.reshape([sizes.get(dim, 1) for dim in order])


def all_of(masks: Sequence[Any], both: Callable[[Any, Any], Any] = jnp.logical_and) -> Any:
    result = masks[0]
    for mask in masks[1:]:
        result = both(result, mask)
    return result


class Band(NamedTuple):
    """The narrowest band around the diagonal that holds all scores that a constant mask leaves."""

    back: int  # How far before and after itself a query sees.
    ahead: int
    is_exact: bool  # The mask leaves all of the band.
    has_blind_queries: bool  # It leaves some query no key.


def band_of(allowed: np.ndarray, queries: int, keys: int) -> Band:
    """For a mask whose last two dimensions broadcast to `[queries, keys]`."""
    allowed = np.broadcast_to(allowed, (*allowed.shape[:-1], keys))
    counts = np.count_nonzero(allowed, axis=-1)
    rows = np.arange(queries)
    first = np.where(counts > 0, allowed.argmax(-1), keys + queries)
    last = np.where(counts > 0, keys - 1 - allowed[..., ::-1].argmax(-1), -1)
    back = max(int((rows - first).max()), 0)
    ahead = max(int((last - rows).max()), 0)
    widths = np.minimum(rows + ahead, keys - 1) - np.maximum(rows - back, 0) + 1
    return Band(back, ahead, bool((counts == widths).all()), bool((counts == 0).any()))
