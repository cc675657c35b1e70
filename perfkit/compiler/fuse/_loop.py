"""Running a `ChunkProgram` in a loop, and differentiating that without keeping what the chunks compute.

In general the backward pass recomputes each chunk. For a loss, one loop makes its value and its gradient.
"""

import contextvars
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from perfkit import _flop_marks
from perfkit._compat import tracing
from perfkit.compiler._rewrite import has_tangent, is_float, shape_of
from perfkit.compiler.fuse import _matmuls
from perfkit.compiler.fuse._axes import Place
from perfkit.compiler.fuse._chunking import Chunking, closed, visit_chunks
from perfkit.compiler.fuse._chunks import ChunkProgram, zero_tangent
from perfkit.kernels import widened
from perfkit.memory import FlatOperation

_is_in_chunk: contextvars.ContextVar[bool] = contextvars.ContextVar("differentiating a chunk", default=False)


def is_differentiating_a_chunk() -> bool:
    """Whether the derivative that is being taken is a loop's own, whose function needs no rewriting."""
    return _is_in_chunk.get()


@dataclass(frozen=True, kw_only=True, eq=False)
class Loop:
    """A region's replacement. Call `results` with the whole operands."""

    program: ChunkProgram
    chunking: Chunking
    varied: Collection[int]  # The numbers of the operands that are likely to be differentiated.
    narrowed: Collection[FlatOperation]  # The matmuls that take bfloat16.
    loss: int | None  # As in `Looping`.

    @property
    def _places(self) -> dict[int, Place]:
        """Where the axis is, by the number of each operand that has it."""
        return {n: part.place for n, part in enumerate(self.program.inputs) if part.place is not None}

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
        shared = [n for n in self.varied if n not in self._places and is_float(self.program.inputs[n].value)]
        wide = [
            operand.astype(widened(operand.dtype)) if n in shared else operand for n, operand in enumerate(operands)
        ]

        def visit(parts: list[Any], positions: jax.Array) -> tuple[list[Any], list[Any]]:
            parts = [part.astype(dtypes[n]) if n in shared else part for n, part in enumerate(parts)]
            return self.program.run(parts, positions, matmul), []

        stacked, rest, _ = visit_chunks(self.chunking, jax.checkpoint(visit), wide, self._places, scanned=self.varied)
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

        others = [n for n, part in enumerate(self.program.outputs) if has_tangent(part.value) and n != self.loss]
        if others and varied:  # They are not expected to be differentiated, and then this is dead code.

            def recompute(*arguments: Any) -> list[Any]:
                replaced = dict(zip(varied, arguments, strict=True))
                found = self._recomputing(*[replaced.get(n, operand) for n, operand in enumerate(operands)])
                return [found[n] for n in others]

            with _flop_marks.uncounted():
                _, found = jax.jvp(recompute, [operands[n] for n in varied], [tangents[n] for n in varied])
            for n, tangent in zip(others, found, strict=True):
                result_tangents[n] = tangent
        return results, result_tangents

    def _covered(self, array: jax.Array, number: int) -> jax.Array:
        """As much of an operand as the chunks read."""
        place = self.program.inputs[number].place
        if place is None:
            return array
        return closed(self.chunking.opened(array, place), place)

    def _value_and_gradient(self, operands: list[Any], varied: list[int]) -> tuple[list[Any], dict[int, Any]]:
        """The results, and the loss's gradient for each operand in `varied`."""
        assert self.loss is not None
        loss = self.loss
        places = self._places
        cut = [n for n in varied if n in places]
        shared = [n for n in varied if n not in places]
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
        stacked, rest, sums = visit_chunks(self.chunking, visit, operands, self._places, sums=zeros, hoists=True)
        count = len(self.program.outputs)
        gradients = {n: total.T if n in transposed else total for n, total in zip(shared, sums, strict=True)}
        for n, parts, last in zip(cut, stacked[count:], rest[count:], strict=True):
            gradients[n] = self.chunking.joined(parts, last, places[n])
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
