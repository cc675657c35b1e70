"""How an axis passes through each primitive, and how to apply a primitive to a part of that axis.

Most rules give each dimension of each operand and result a label, as an einsum does. Dimensions with one label are one
axis. The label None marks a dimension that cannot be cut, as when the operation mixes its elements.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from perfkit._compat import random_bits
from perfkit.compiler._primitives import ELEMENTWISE, REDUCTIONS
from perfkit.compiler._rewrite import ObstacleError, shape_of, with_params
from perfkit.memory import FlatOperation, Value

Labels = list[list[Hashable]]  # For each operand and then each result, a label for each dimension.
_COLLECTIVES = ("psum", "psum_invariant", "pmax", "pmin")


class Place(NamedTuple):
    """Where the axis is in an array. A reshape may have merged it with others, and a slice may have shortened it."""

    dim: int
    outer: int = 1  # The dimension's size is `outer * extent * inner`.
    inner: int = 1
    offset: int = 0  # Of the axis's first position within that extent.

    def extent(self, value: Value) -> int:
        return shape_of(value)[self.dim] // (self.outer * self.inner)

    def shape_for(self, value: Value, count: int) -> tuple[int, ...]:
        """The shape of the part of `value` that belongs to `count` positions."""
        shape = list(shape_of(value))
        shape[self.dim] = self.outer * count * self.inner
        return tuple(shape)


class Cut(NamedTuple):
    """Where one operation has the axis."""

    places: tuple[Place | None, ...]  # For each operand and then each result. None if it has no such axis.
    reduction: str | None = None  # Set if the operation reduces the axis away. It says how the parts' results join.


def slots_of(operation: FlatOperation) -> list[Value]:
    return [*operation.inputs, *operation.outputs]


def has_rule(operation: FlatOperation) -> bool:
    if operation.name in _COLLECTIVES:
        return not any(isinstance(axis, int) for axis in operation.eqn.params["axes"])
    if operation.name == "random_bits":
        return random_bits.has_independent_elements(operation.eqn)
    if operation.name == "bitcast_convert_type":
        return shape_of(operation.inputs[0]) == shape_of(operation.outputs[0])
    return operation.name in ELEMENTWISE or operation.name in _RULES or operation.name == "reshape"


def cut_through(operation: FlatOperation, slot: int, place: Place, size: int) -> Cut:
    """The cut of an operation whose operand or result number `slot` has an axis of `size` positions at `place`.

    Raises:
        ObstacleError: The operation mixes the axis's positions.
    """
    if operation.name == "reshape":
        return _through_reshape(operation, slot, place)
    labels = _RULES.get(operation.name, _elementwise)(operation)
    label = labels[slot][place.dim]
    if label is None and operation.name == "slice":
        return _through_slice(operation, slot, place, size)
    if label is None:
        raise _mixing(operation)
    places = tuple(place._replace(dim=own.index(label)) if label in own else None for own in labels)
    if places[-1] is not None:
        return Cut(places)
    if place.extent(slots_of(operation)[slot]) != size:
        raise _mixing(operation)
    return Cut(places, REDUCTIONS.get(operation.name, "sum"))


def _mixing(operation: FlatOperation) -> ObstacleError:
    return ObstacleError(f"{operation.describe()} mixes its rows")


def _through_reshape(operation: FlatOperation, slot: int, place: Place) -> Cut:
    if operation.eqn.params["dimensions"] is not None or len(operation.inputs) != 1:
        raise _mixing(operation)
    slots = slots_of(operation)
    extent = place.extent(slots[slot])
    stride = place.inner * math.prod(shape_of(slots[slot])[place.dim + 1 :])
    shape = shape_of(slots[1 - slot])
    for dim, length in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[dim + 1 :]))
        if inner and not rest and length % (extent * inner) == 0:
            places = [place, place]
            places[1 - slot] = Place(dim, length // (extent * inner), inner, place.offset)
            return Cut(tuple(places))
    raise _mixing(operation)


def _through_slice(operation: FlatOperation, slot: int, place: Place, size: int) -> Cut:
    """For a slice along the axis, as in `logits[:, :-1]`. Only the positions that it keeps are computed."""
    params = operation.eqn.params
    start = params["start_indices"][place.dim]
    has_stride = params["strides"] is not None and params["strides"][place.dim] != 1
    if has_stride or place.outer != 1 or place.inner != 1:
        raise _mixing(operation)
    offset = place.offset
    if slot == 0:
        offset -= start
    if offset < 0 or offset + size > shape_of(operation.outputs[0])[place.dim]:
        raise _mixing(operation)
    return Cut((Place(place.dim, offset=offset + start), Place(place.dim, offset=offset)))


def _elementwise(operation: FlatOperation) -> Labels:
    whole = shape_of(operation.outputs[0])
    return [
        [dim if length == whole[dim] else None for dim, length in enumerate(shape_of(value))]
        for value in slots_of(operation)
    ]


def _all_but(mixed: Callable[[Any], Iterable[int]]) -> Callable[[FlatOperation], Labels]:
    """A rule for a primitive that keeps every dimension in its place, and mixes those that `mixed(params)` gives."""

    def rule(operation: FlatOperation) -> Labels:
        excluded = set(mixed(operation.eqn.params))
        slots = slots_of(operation)
        shapes = [shape_of(value) for value in slots if shape_of(value)]
        for dim, lengths in enumerate(zip(*shapes, strict=True)):
            if len(set(lengths)) > 1:
                excluded.add(dim)
        return [[None if dim in excluded else dim for dim in range(len(shape_of(value)))] for value in slots]

    return rule


def _reduction(operation: FlatOperation) -> Labels:
    params = operation.eqn.params
    removed = params.get("axes", params.get("dimensions"))
    dims = range(len(shape_of(operation.inputs[0])))
    can_join = operation.name in REDUCTIONS
    operand: list[Hashable] = [None if dim in removed and not can_join else dim for dim in dims]
    return [operand, [dim for dim in dims if dim not in removed]]


def _stacking(operation: FlatOperation) -> Labels:
    rank = min(len(shape_of(value)) for value in slots_of(operation))
    single: list[Hashable] = list(range(rank))
    stacked = list(single)
    stacked.insert(operation.eqn.params["axis"], None)
    return [single if len(shape_of(value)) == rank else stacked for value in slots_of(operation)]


def _transpose(operation: FlatOperation) -> Labels:
    permutation = operation.eqn.params["permutation"]
    return [list(range(len(permutation))), list(permutation)]


def _broadcast(operation: FlatOperation) -> Labels:
    whole = shape_of(operation.outputs[0])
    targets = zip(operation.eqn.params["broadcast_dimensions"], shape_of(operation.inputs[0]), strict=True)
    return [[dim if length == whole[dim] else None for dim, length in targets], list(range(len(whole)))]


def matmul_labels(operation: FlatOperation) -> Labels:
    """Labels are the result's dimensions, or ("summed", n) for those that are contracted."""
    contracted, batch = operation.eqn.params["dimension_numbers"]
    rank = len(shape_of(operation.outputs[0]))
    free = iter(range(len(batch[0]), rank))
    labels: Labels = []
    for side, value in enumerate(operation.inputs):
        known: dict[int, Hashable] = {dim: n for n, dim in enumerate(batch[side])}
        known |= {dim: ("summed", n) for n, dim in enumerate(contracted[side])}
        labels.append([known[dim] if dim in known else next(free) for dim in range(len(shape_of(value)))])
    return [*labels, list(range(rank))]


class _Indexing(NamedTuple):
    """The dimension numbers of a gather or a scatter, under common names."""

    window_dims: Sequence[int]  # Of the gather's result, or of the scatter's updates.
    collapsed: Sequence[int]  # This and the next two are dimensions of the operand.
    indexed: Sequence[int]
    batched: Sequence[int]
    batched_indices: Sequence[int]


def _indexed(numbers: _Indexing, operand: Value, indices: Value, windows: Value) -> Labels:
    """Labels for the operand, the indices and the windows, which are those of the windows' dimensions."""
    window_shape = shape_of(windows)
    by_index: list[Hashable] = [dim for dim in range(len(window_shape)) if dim not in numbers.window_dims]
    of_windows: list[Hashable] = list(range(len(window_shape)))
    of_operand: list[Hashable] = [None] * len(shape_of(operand))
    for dim, index_dim in zip(numbers.batched, numbers.batched_indices, strict=True):
        of_operand[dim] = by_index[index_dim]
    kept = [dim for dim in range(len(of_operand)) if dim not in (*numbers.collapsed, *numbers.batched)]
    for dim, window_dim in zip(kept, numbers.window_dims, strict=True):
        if dim not in numbers.indexed and shape_of(operand)[dim] == window_shape[window_dim]:
            of_operand[dim] = window_dim
        else:
            of_windows[window_dim] = None
    return [of_operand, [*by_index, None][: len(shape_of(indices))], of_windows]


def _gather(operation: FlatOperation) -> Labels:
    operand, indices = operation.inputs
    return _indexed(_Indexing(*operation.eqn.params["dimension_numbers"]), operand, indices, operation.outputs[0])


def _scatter(operation: FlatOperation) -> Labels:
    numbers = _Indexing(*operation.eqn.params["dimension_numbers"])
    of_operand, *others = _indexed(numbers, *operation.inputs)
    others = [[label if label in of_operand else None for label in labels] for labels in others]
    return [of_operand, *others, of_operand]


def _random_bits(operation: FlatOperation) -> Labels:
    return [list(range(len(shape_of(value)))) for value in slots_of(operation)]


def _padded_dims(params: Any) -> list[int]:
    return [dim for dim, amounts in enumerate(params["padding_config"]) if any(amounts)]


_RULES: dict[str, Callable[[FlatOperation], Labels]] = {
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "argmax", "argmin", "squeeze"], _reduction),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _all_but(lambda p: [p["axis"]])),
    **dict.fromkeys(["top_k", "split"], _all_but(lambda p: [p["axis"]])),
    **dict.fromkeys(["sort", "concatenate"], _all_but(lambda p: [p["dimension"]])),
    **dict.fromkeys(["slice", "dynamic_slice", "dynamic_update_slice", "tile", "iota"], _all_but(lambda p: [])),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"], _scatter),
    **dict.fromkeys(["stack", "unstack"], _stacking),
    "rev": _all_but(lambda p: p["dimensions"]),
    "pad": _all_but(_padded_dims),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "dot_general": matmul_labels,
    "gather": _gather,
    "random_bits": _random_bits,
}


def apply_to_part(operation: FlatOperation, cut: Cut, operands: list[Any], positions: jax.Array) -> list[Any]:
    """Apply the operation to the parts of its operands that belong to these positions of the axis."""
    params = operation.eqn.params
    place = cut.places[-1]
    if place is None:
        return operation.apply(operands)
    shape = place.shape_for(operation.outputs[-1], len(positions))
    changes: dict[str, Any] = {}
    match operation.name:
        case "iota" if params["dimension"] == place.dim:
            return [_iota_part(operation.outputs[0], place, positions, params["dtype"])]
        case "random_bits" if cut.places[0] is None:
            return [_random_bits_part(operation, operands[0], place, positions)]
        case "iota" | "broadcast_in_dim":
            changes = {"shape": shape}
        case "reshape":
            changes = {"new_sizes": shape}
        case "dynamic_slice":
            changes = {"slice_sizes": shape}
        case "slice":
            changes = {
                "start_indices": _with_entry(params["start_indices"], place.dim, 0),
                "limit_indices": _with_entry(params["limit_indices"], place.dim, shape[place.dim]),
            }
        case "gather" if place.dim in params["dimension_numbers"].offset_dims:
            assert cut.places[0] is not None
            changes = {"slice_sizes": _with_entry(params["slice_sizes"], cut.places[0].dim, shape[place.dim])}
    return with_params(operation, **changes).apply(operands)


def _with_entry(entries: Sequence[int], position: int, entry: int) -> tuple[int, ...]:
    return (*entries[:position], entry, *entries[position + 1 :])


def _random_bits_part(operation: FlatOperation, keys: jax.Array, place: Place, positions: jax.Array) -> jax.Array:
    """The same bits as in the whole array, so that dropout drops the same elements."""
    (whole,) = operation.outputs
    shape = place.shape_for(whole, len(positions))
    flat = jnp.zeros(shape, jnp.uint32)
    for dim in range(keys.ndim, len(shape)):
        indices = lax.broadcasted_iota(jnp.uint32, shape, dim)
        if dim == place.dim:
            indices = _iota_part(whole, place, positions, jnp.uint32)
        flat = flat * jnp.uint32(shape_of(whole)[dim]) + indices
    return random_bits.bits_at(keys, flat, whole.aval.dtype)


def _iota_part(value: Value, place: Place, positions: jax.Array, dtype: Any) -> jax.Array:
    outer = jnp.arange(place.outer, dtype=positions.dtype)[:, None, None]
    inner = jnp.arange(place.inner, dtype=positions.dtype)[None, None, :]
    numbers = (outer * place.extent(value) + place.offset + positions[None, :, None]) * place.inner + inner
    shape = place.shape_for(value, len(positions))
    return lax.broadcast_in_dim(numbers.ravel().astype(dtype), shape, [place.dim])
