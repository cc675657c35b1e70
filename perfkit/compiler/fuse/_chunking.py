"""Cutting arrays into chunks along an axis, visiting the chunks in a scan, and joining what the visits give."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from perfkit.compiler._rewrite import REWRITTEN, shape_of, size_of
from perfkit.compiler.fuse._axes import Place
from perfkit.memory import derived_from, listing_of, run

# From the operands' parts and their positions, to one list of arrays to keep and one to add up.
_Visit = Callable[[list[Any], jax.Array], tuple[list[Any], list[Any]]]


class Chunking(NamedTuple):
    """How an axis is cut: into `groups` of `length` positions. A chunk has `size` consecutive ones from each."""

    groups: int
    length: int
    size: int

    def positions(self, start: Any, count: int) -> jax.Array:
        firsts = jnp.arange(self.groups, dtype=jnp.int32) * self.length
        return (firsts[:, None] + jnp.arange(count, dtype=jnp.int32)[None, :] + start).ravel()

    def opened(self, array: jax.Array, place: Place) -> jax.Array:
        """`array` with three dimensions for the one at `place`. The middle one has each group's positions."""
        positions = self.groups * self.length
        before = array.shape[: place.dim]
        after = array.shape[place.dim + 1 :]
        if array.shape[place.dim] != place.outer * positions * place.inner:
            array = array.reshape(*before, place.outer, -1, place.inner, *after)
            array = lax.slice_in_dim(array, place.offset, place.offset + positions, axis=place.dim + 1)
        return array.reshape(*before, place.outer * self.groups, self.length, place.inner, *after)

    def joined(self, stacked: jax.Array, rest: jax.Array | None, place: Place) -> jax.Array:
        """The whole array, from the loop's stacked parts and the part for the remainder."""
        before = stacked.shape[1 : place.dim + 1]
        after = stacked.shape[place.dim + 2 :]
        outer = place.outer * self.groups
        parts = stacked.reshape(len(stacked), *before, outer, self.size, place.inner, *after)
        whole = jnp.moveaxis(parts, 0, place.dim + 1).reshape(*before, outer, -1, place.inner, *after)
        if rest is not None:
            whole = jnp.concatenate([whole, rest.reshape(*before, outer, -1, place.inner, *after)], place.dim + 1)
        return closed(whole, place)


def closed(array: jax.Array, place: Place) -> jax.Array:
    """The inverse of `Chunking.opened`, for any number of positions."""
    return array.reshape(*array.shape[: place.dim], -1, *array.shape[place.dim + 3 :])


class Visited(NamedTuple):
    """What the visits to all chunks have given."""

    stacked: list[Any]  # What the loop's turns keep.
    rest: list[Any]  # What the visit to the remainder keeps, or Nones.
    sums: list[Any]


def visit_chunks(
    chunking: Chunking,
    visit: _Visit,
    operands: Sequence[Any],
    places: Mapping[int, Place],
    *,
    sums: Sequence[Any] = (),
    scanned: Collection[int] = (),
    hoists: bool = False,
) -> Visited:
    """Call `visit` for every chunk.

    Args:
        chunking: How the axis is cut.
        visit: What to compute for a chunk.
        operands: Whole arrays.
        places: Where the axis is, by the number of each operand that has it.
        sums: The zeros to add the visits' terms to.
        scanned: The operands to rearrange for the loop, which costs a copy. The others are sliced in it, which would
            make their gradient costly.
        hoists: Whether to compute before the loop what all visits have in common.
    """
    count, remainder = divmod(chunking.length, chunking.size)
    covered = count * chunking.size
    opened = {n: chunking.opened(operands[n], place) for n, place in places.items()}

    def by_turn(n: int) -> jax.Array:
        axis = places[n].dim + 1
        array = lax.slice_in_dim(opened[n], 0, covered, axis=axis)
        array = array.reshape(*array.shape[:axis], count, chunking.size, *array.shape[axis + 1 :])
        return jnp.moveaxis(array, axis, 0)

    def visit_at(size: int, inputs: tuple[Any, dict[int, Any]]) -> tuple[list[Any], list[Any]]:
        start, given = inputs
        parts = list(operands)
        for n, place in places.items():
            part = given.get(n)
            if part is None:
                part = lax.dynamic_slice_in_dim(opened[n], start, size, place.dim + 1, allow_negative_indices=False)
            parts[n] = closed(part, place)
        return visit(parts, chunking.positions(start, size))

    def added(sums: Sequence[Any], terms: list[Any]) -> list[Any]:
        return [total + term.astype(total.dtype) for total, term in zip(sums, terms, strict=True)]

    starts = jnp.arange(count, dtype=jnp.int32) * chunking.size
    all_inputs = starts, {n: by_turn(n) for n in places if n in scanned}
    visit_in_loop: Callable[[Any], Any] = functools.partial(visit_at, chunking.size)
    if hoists:
        visit_in_loop = _with_invariants_outside(visit_in_loop, jax.tree.map(lambda array: array[0], all_inputs))

    def turn(sums: list[Any], inputs: Any) -> tuple[list[Any], list[Any]]:
        with jax.named_scope(REWRITTEN):  # JAX may move some equations out of the loop, without the scopes around it.
            kept, terms = visit_in_loop(inputs)
        return added(sums, terms), kept

    sums, stacked = lax.scan(turn, list(sums), all_inputs)
    if not remainder:
        return Visited(stacked, [None] * len(stacked), sums)
    rest, terms = visit_at(remainder, (covered, {}))
    return Visited(stacked, rest, added(sums, terms))


def _with_invariants_outside(function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """`function`, with what does not depend on its argument computed now, such as a weight's cast or transpose.

    XLA's CPU compiler would leave that in the loop. What makes a larger array, as a broadcast does, stays there too.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    listing = listing_of(traced, opens_remat=False)
    inside = derived_from(listing.operations, listing.inputs)
    before = []
    within = []
    for operation in listing.operations:
        grows = sum(map(size_of, operation.outputs)) > sum(map(size_of, operation.inputs))
        if grows or not inside.isdisjoint(operation.inputs) or not any(map(shape_of, operation.outputs)):
            inside.update(operation.outputs)
            within.append(operation)
        else:
            before.append(operation)
    made = [value for operation in before for value in operation.outputs]
    invariants = dict(zip(made, run(before, {}, made), strict=True))

    def remaining(argument: Any) -> Any:
        given = dict(zip(listing.inputs, jax.tree.leaves(argument), strict=True))
        results = run(within, {**invariants, **given}, listing.outputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return remaining
