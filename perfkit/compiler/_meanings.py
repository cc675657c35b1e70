"""Telling from the data flow which floats are positions, angles or fixed matrices, which bfloat16 must not round."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.compiler._primitives import LINEAR
from perfkit.compiler._rewrite import is_float, shape_of, size_of
from perfkit.memory import FlatOperation, Listing, Value

_SCALING = LINEAR | {"mul", "div", "stop_gradient", "complex"}
_MAX_HISTORY = 32  # How many equations are followed back from a value that a function closes over.


@dataclass
class Meanings:
    """What the values of a listing are made from and used for."""

    generated: set[Value] = field(default_factory=set)  # From scalar literals and iotas alone.
    counts: set[Value] = field(default_factory=set)  # Floats that are integers, scaled or shifted at most.
    angles: set[Value] = field(default_factory=set)  # They reach a sine or cosine, scaled or shifted at most.

    @classmethod
    def of_closure(cls, tracers: Mapping[Value, Any]) -> "Meanings":
        """For the tracers that a function closes over, from the equations that made them."""
        meanings = cls()
        for value, tracer in tracers.items():
            if is_float(value):
                operations: list[FlatOperation] = []
                _add_history(tracer, value, operations, _MAX_HISTORY)
                meanings._follow_forward(operations)
        return meanings

    def follow(self, listing: Listing) -> None:
        """Extend what is known of the listing's inputs and outputs to all its values."""
        self._follow_forward(listing.operations)
        for operation in reversed(listing.operations):
            is_passed_on = operation.name in _SCALING and not self.angles.isdisjoint(operation.outputs)
            is_rotation = operation.name == "exp" and not is_float(operation.outputs[0])
            if operation.name in ("sin", "cos") or is_rotation or is_passed_on:
                self.angles.update(operation.inputs)

    def within(self, operation: FlatOperation, body: Listing) -> "Meanings":
        """What is known of the inputs and outputs of one of the operation's bodies."""
        operands = operation.inputs[len(operation.inputs) - len(body.inputs) :]
        carried = jaxprs.carried_inputs(operation.eqn)
        fixed = [pair for n, pair in enumerate(zip(operands, body.inputs, strict=True)) if n not in carried]
        results = zip(operation.outputs, body.outputs, strict=True)
        return Meanings(
            generated={inner for outer, inner in fixed if self._is_generated(outer)},
            counts={inner for outer, inner in fixed if outer in self.counts},
            angles={inner for outer, inner in results if outer in self.angles},
        )

    def of_layer(self, originals: Mapping[Value, Sequence[Value]]) -> "Meanings":
        """What is known of the values of a rolled layer, each of which stands for several."""

        def among(known: set[Value]) -> set[Value]:
            return {value for value, values in originals.items() if not known.isdisjoint(values)}

        generated = {value for value, values in originals.items() if all(map(self._is_generated, values))}
        return Meanings(generated=generated, counts=among(self.counts), angles=among(self.angles))

    def _follow_forward(self, operations: Sequence[FlatOperation]) -> None:
        for operation in operations:
            if all(map(self._is_generated, operation.inputs)) and not _may_read_arrays(operation):
                self.generated.update(operation.outputs)
            if self._counts(operation):
                self.counts.update(operation.outputs)

    def _is_generated(self, value: Value) -> bool:
        is_literal = value.constant is not None and not shape_of(value)
        return is_literal or value in self.generated

    def _counts(self, operation: FlatOperation) -> bool:
        if operation.name == "convert_element_type":
            source = operation.inputs[0].aval.dtype
            # Bytes, such as pixels, are exact in bfloat16.
            if jnp.issubdtype(source, jnp.integer) and source.itemsize > 1:
                return is_float(operation.outputs[0])
        if operation.name not in _SCALING or self.counts.isdisjoint(operation.inputs):
            return False
        return operation.name == "concatenate" or self._are_all_counts(operation.inputs)

    def _are_all_counts(self, values: Collection[Value]) -> bool:
        return all(value in self.counts or value in self.generated or size_of(value) == 1 for value in values)


def _may_read_arrays(operation: FlatOperation) -> bool:
    """Whether it has more inputs than its operands: a callback does, and a body with constants."""
    bodies = jaxprs.closed_inner_jaxprs(operation.eqn)
    return bool(operation.eqn.effects) or any(getattr(body, "consts", ()) for body in bodies)


def _add_history(tracer: Any, value: Value, operations: list[FlatOperation], limit: int) -> None:
    """Add the operations that made `tracer`, which `value` stands for, until there are about `limit`."""
    eqn, operands = jaxprs.maker_of(tracer)
    if eqn is None or len(operations) >= limit or not limit:
        return
    inputs = [Value(jax.typeof(operand), jaxprs.literal_of(operand)) for operand in operands]
    for operand, source in zip(operands, inputs, strict=True):
        _add_history(operand, source, operations, limit - 1)
    operations.append(FlatOperation(eqn, inputs, [value]))
