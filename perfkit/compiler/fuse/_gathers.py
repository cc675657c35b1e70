"""Giving `x[arange(n), labels]` the form of `take_along_axis`, which shows that each row picks from itself alone."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax import lax

from perfkit.compiler._rewrite import Replacement, shape_of, with_params
from perfkit.compiler.fuse._constants import Constants
from perfkit.memory import FlatOperation, Listing, Value


def with_batched_gathers(listing: Listing) -> Listing:
    """The listing, in whose gathers each index that only counts the rows has become a batching dimension."""
    producers = {value: operation for operation in listing.operations for value in operation.outputs}
    constants = Constants(producers)
    operations = []
    for operation in listing.operations:
        if operation.name == "gather":
            operations += _batched(operation, producers.get(operation.inputs[1]), constants)
        else:
            operations.append(operation)
    return dataclasses.replace(listing, operations=operations)


def _batched(gather: FlatOperation, joining: FlatOperation | None, constants: Constants) -> list[FlatOperation]:
    """`joining` makes the gather's indices. It must put one column for each indexed dimension side by side."""
    operand, indices = gather.inputs
    numbers = gather.eqn.params["dimension_numbers"]
    last = len(shape_of(indices)) - 1
    if joining is None or joining.name != "concatenate" or joining.eqn.params["dimension"] != last:
        return [gather]
    if len(joining.inputs) != len(numbers.start_index_map) or any(indices.aval.sharding.spec.partitions):
        return [gather]

    batched = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    kept = {}
    for dim, column in zip(numbers.start_index_map, joining.inputs, strict=True):
        along = _counted_dim(constants.of(column), shape_of(operand)[dim])
        if along is None or along in batched or dim not in numbers.collapsed_slice_dims:
            kept[dim] = column
        else:
            batched[along] = dim
    if len(kept) in (0, len(joining.inputs)):
        return [gather]

    fewer = Value(indices.aval.update(shape=(*shape_of(indices)[:-1], len(kept))))
    join = functools.partial(_side_by_side, dim=last)
    numbers = numbers._replace(
        collapsed_slice_dims=tuple(dim for dim in numbers.collapsed_slice_dims if dim not in batched.values()),
        start_index_map=tuple(kept),
        operand_batching_dims=tuple(sorted(batched.values())),
        start_indices_batching_dims=tuple(sorted(batched, key=batched.__getitem__)),
    )
    changed = with_params(gather, dimension_numbers=numbers, indices_are_sorted=False, unique_indices=False)
    return [
        Replacement(joining.eqn, list(kept.values()), [fewer], function=join),
        dataclasses.replace(changed, inputs=[operand, fewer]),
    ]


def _side_by_side(*columns: Any, dim: int) -> list[Any]:
    return [lax.concatenate(columns, dim)]


def _counted_dim(column: np.ndarray | None, length: int) -> int | None:
    """The dimension along which `column` is `arange(length)`, if it is the same along all others."""
    if column is None or length < 2 or column.size != length or length not in column.shape:
        return None
    if not np.array_equal(column.ravel(), np.arange(length)):
        return None
    return column.shape.index(length)
