"""Running a `ChunkProgram` in a loop, and differentiating that without keeping what the chunks compute.

In general the backward pass recomputes each chunk. For a loss, one loop makes its value and its gradient.
"""

import contextvars
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from perfkit._compat import tracing
from perfkit.compiler._rewrite import is_float, shape_of, size_of
from perfkit.compiler.fuse import _matmuls
from perfkit.compiler.fuse._axes import Place
from perfkit.compiler.fuse._chunks import ChunkProgram, zero_tangent
from perfkit.kernels import widened
from perfkit.memory import FlatOperation, derived_from, listing_of, run

_is_in_chunk: contextvars.ContextVar[bool] = contextvars.ContextVar("differentiating a chunk", default=False)

# From the operands' parts and their positions, to one list of arrays to keep and one to add up.
_Visit = Callable[[list[Any], jax.Array], tuple[list[Any], list[Any]]]


def is_differentiating_a_chunk() -> bool:
    """Whether the derivative that is being taken is a loop's own, whose function needs no rewriting."""
    return _is_in_chunk.get()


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
        return _closed(whole, place)


def _closed(array: jax.Array, place: Place) -> jax.Array:
    """The inverse of `Chunking.opened`, for any number of positions."""
    return array.reshape(*array.shape[: place.dim], -1, *array.shape[place.dim + 3 :])


@dataclass(frozen=True, kw_only=True, eq=False)
class Loop:
    """A region's replacement. Call `results` with the whole operands."""

    program: ChunkProgram
    chunking: Chunking
    varied: Collection[int]  # The numbers of the operands that are likely to be differentiated.
    narrowed: Collection[FlatOperation]  # The matmuls that take bfloat16.
    loss: int | None  # As in `Looping`.

    def results(self, *operands: Any) -> list[Any]:
        if self.loss is None:
            return self._recomputing(*operands)
        with_rule = jax.custom_jvp(lambda *operands: self._recomputing(*operands))
        with_rule.defjvp(self._with_gradient_at_hand, symbolic_zeros=True)
        return with_rule(*operands)

    def _recomputing(self, *operands: Any) -> list[Any]:
        """The results, by a loop that JAX can differentiate in any mode."""
        matmul = functools.partial(_matmuls.in_any_mode, self.narrowed)
        dtypes = [operand.dtype for operand in operands]
        # The backward loop adds up a shared operand's gradient in that operand's dtype.
        shared = [n for n in self.varied if self.program.inputs[n].place is None]
        wide = [
            operand.astype(widened(operand.dtype)) if n in shared else operand for n, operand in enumerate(operands)
        ]

        def visit(parts: list[Any], positions: jax.Array) -> tuple[list[Any], list[Any]]:
            parts = [part.astype(dtypes[n]) if n in shared else part for n, part in enumerate(parts)]
            return self.program.run(parts, positions, matmul), []

        stacked, rest, _ = self._scan(jax.checkpoint(visit), wide, [], self.varied)
        return self._outputs(stacked, rest)

    def _with_gradient_at_hand(self, operands: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        """The JVP of `results`. The loss's tangent is the product of its gradient with the operands' tangents."""
        assert self.loss is not None
        varied = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        results, gradients = self._value_and_gradient(list(operands), varied)
        loss = results[self.loss]
        wide = widened(loss.dtype)
        terms = [(gradients[n].astype(wide) * self._covered(tangents[n], n).astype(wide)).sum() for n in varied]
        result_tangents: list[Any] = list(map(zero_tangent, results))
        if terms:
            result_tangents[self.loss] = sum(terms[1:], terms[0]).astype(loss.dtype).reshape(loss.shape)

        others = [n for n, part in enumerate(self.program.outputs) if is_float(part.value) and n != self.loss]
        if others and varied:  # They are not expected to be differentiated, and then this is dead code.

            def recompute(*arguments: Any) -> list[Any]:
                replaced = dict(zip(varied, arguments, strict=True))
                found = self._recomputing(*[replaced.get(n, operand) for n, operand in enumerate(operands)])
                return [found[n] for n in others]

            _, found = jax.jvp(recompute, [operands[n] for n in varied], [tangents[n] for n in varied])
            for n, tangent in zip(others, found, strict=True):
                result_tangents[n] = tangent
        return results, result_tangents

    def _covered(self, array: jax.Array, number: int) -> jax.Array:
        """As much of an operand as the chunks read."""
        place = self.program.inputs[number].place
        if place is None:
            return array
        return _closed(self.chunking.opened(array, place), place)

    def _value_and_gradient(self, operands: list[Any], varied: list[int]) -> tuple[list[Any], dict[int, Any]]:
        """The results, and the loss's gradient for each operand in `varied`."""
        assert self.loss is not None
        loss = self.loss
        places = [part.place for part in self.program.inputs]
        cut = [n for n in varied if places[n] is not None]
        shared = [n for n in varied if places[n] is None]
        matmul = functools.partial(_matmuls.in_any_mode, self.narrowed)
        transposed = set()
        if tracing.platform() == "cpu" and all(jax.typeof(operand).sharding.mesh.empty for operand in operands):
            matmul = functools.partial(_matmuls.in_reverse_mode_on_cpu, self.narrowed)
            transposed = self._transposed_weights().intersection(shared)
        operands = [operand.T if n in transposed else operand for n, operand in enumerate(operands)]

        def visit(parts: list[Any], positions: jax.Array) -> tuple[list[Any], list[Any]]:
            def loss_of(arguments: dict[int, Any]) -> tuple[Any, list[Any]]:
                given = [arguments.get(n, part) for n, part in enumerate(parts)]
                as_written = [part.T if n in transposed else part for n, part in enumerate(given)]
                found = self.program.run(as_written, positions, matmul)
                return found[loss].sum(), found

            token = _is_in_chunk.set(True)
            try:
                gradients, found = jax.grad(loss_of, has_aux=True)({n: parts[n] for n in varied})
            finally:
                _is_in_chunk.reset(token)
            return [*found, *(gradients[n] for n in cut)], [gradients[n] for n in shared]

        zeros = [jnp.zeros_like(operands[n], widened(operands[n].dtype)) for n in shared]
        stacked, rest, sums = self._scan(visit, operands, zeros, (), hoists=True)
        count = len(self.program.outputs)
        gradients = {n: total.T if n in transposed else total for n, total in zip(shared, sums, strict=True)}
        for n, parts, last in zip(cut, stacked[count:], rest[count:], strict=True):
            place = places[n]
            assert place is not None
            gradients[n] = self.chunking.joined(parts, last, place)
        return self._outputs(stacked[:count], rest[:count]), gradients

    def _transposed_weights(self) -> set[int]:
        """The operands whose gradient a chunk makes transposed. It is added up so, and transposed once."""
        weights = set()
        for step in self.program.steps:
            if _matmuls.is_plain_matmul(step.operation):
                (_, contracted), _ = step.operation.eqn.params["dimension_numbers"]
                if tuple(contracted) == (1,) and len(shape_of(step.operation.inputs[1])) == 2:
                    weights.add(step.operation.inputs[1])
        return {n for n, part in enumerate(self.program.inputs) if part.value in weights}

    def _outputs(self, stacked: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        outputs = []
        for (value, place), parts, last in zip(self.program.outputs, stacked, rest, strict=True):
            if place is not None:
                outputs.append(self.chunking.joined(parts, last, place))
                continue
            if last is not None:
                parts = jnp.concatenate([parts, last[None]])
            join = getattr(parts, self.program.reductions[value])
            outputs.append(join(axis=0).astype(value.aval.dtype))
        return outputs

    def _scan(
        self, visit: _Visit, operands: list[Any], sums: list[Any], scanned: Collection[int], *, hoists: bool = False
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """Visit every chunk. Returns what the loop's turns keep, what the remainder keeps or Nones, and the sums.

        The operands in `scanned` are rearranged for the loop, which costs a copy. The others are sliced in it, which
        would make their gradient costly.
        """
        chunking = self.chunking
        count, remainder = divmod(chunking.length, chunking.size)
        covered = count * chunking.size
        places = {n: part.place for n, part in enumerate(self.program.inputs) if part.place is not None}
        opened = {n: chunking.opened(operands[n], place) for n, place in places.items()}

        def by_turn(n: int) -> jax.Array:
            axis = places[n].dim + 1
            array = lax.slice_in_dim(opened[n], 0, covered, axis=axis)
            array = array.reshape(*array.shape[:axis], count, chunking.size, *array.shape[axis + 1 :])
            return jnp.moveaxis(array, axis, 0)

        def visit_at(start: Any, size: int, given: dict[int, Any]) -> tuple[list[Any], list[Any]]:
            parts = list(operands)
            for n, place in places.items():
                part = given.get(n)
                if part is None:
                    part = lax.dynamic_slice_in_dim(opened[n], start, size, place.dim + 1, allow_negative_indices=False)
                parts[n] = _closed(part, place)
            return visit(parts, chunking.positions(start, size))

        def added(sums: list[Any], terms: list[Any]) -> list[Any]:
            return [total + term.astype(total.dtype) for total, term in zip(sums, terms, strict=True)]

        starts = jnp.arange(count, dtype=jnp.int32) * chunking.size
        visit_whole_chunk: Callable[..., Any] = functools.partial(visit_at, size=chunking.size)
        if hoists:
            hoisted = _with_invariants_outside(functools.partial(visit_whole_chunk, given={}), starts[0])
            visit_whole_chunk = lambda start, given: hoisted(start)  # noqa: E731

        def turn(sums: list[Any], inputs: Any) -> tuple[list[Any], list[Any]]:
            start, given = inputs
            kept, terms = visit_whole_chunk(start, given=given)
            return added(sums, terms), kept

        sums, stacked = lax.scan(turn, sums, (starts, {n: by_turn(n) for n in places if n in scanned}))
        if not remainder:
            return stacked, [None] * len(stacked), sums
        rest, terms = visit_at(covered, remainder, {})
        return stacked, rest, added(sums, terms)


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
        results = run(within, {**invariants, listing.inputs[0]: argument}, listing.outputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return remaining
