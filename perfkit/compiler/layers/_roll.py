"""The pass behind `roll=True`: each stack of repeated layers becomes one `scan`.

The layers' weights are stacked just before the loop, and their gradients are taken apart just after it, so the rest of
the step sees each layer by itself.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perfkit.compiler._primitives import ELEMENTWISE, LAYOUTS
from perfkit.compiler._rewrite import REWRITTEN, is_rewritten, with_weak_type_of
from perfkit.compiler._staging import operands_of, traced_operations
from perfkit.compiler.layers._stacks import Stack
from perfkit.compiler.layers._unstacking import STACKING
from perfkit.memory import FlatOperation, Listing, Value, is_on_host, needed_for, run

# Takes one layer, and the values of all layers that each of its inputs and outputs stands for.
RewriteLayer = Callable[[Listing, Mapping[Value, Sequence[Value]]], list[FlatOperation]]


def rolled(listing: Listing, stacks: Sequence[Stack], rewrite_layer: RewriteLayer, unroll: int) -> list[FlatOperation]:
    """The listing's operations with a loop for each stack. Each turn of a loop runs `unroll` layers."""
    operations = listing.operations
    result: list[FlatOperation] = []
    position = 0
    for stack in stacks:
        read_later = {*listing.outputs, *operands_of([*stack.sides, *operations[stack.repeat.end :]])}
        result += operations[position : stack.repeat.start]
        result += stack.slices
        result += _loop(stack, _masks_for(stack.layer, result), read_later, rewrite_layer, unroll)
        result += stack.sides
        position = stack.repeat.end
    return result + operations[position:]


def _masks_for(layer: Sequence[FlatOperation], before: Sequence[FlatOperation]) -> list[FlatOperation]:
    """The operations that make the layers' shared masks and tables. In the loop, `fuse` can then see what they are."""
    cheap = []
    generated: set[Value] = set()
    for operation in before:
        if operation.name not in (*ELEMENTWISE, *LAYOUTS, "iota") or is_rewritten(operation):
            continue
        if all(value.constant is not None or value in generated for value in operation.inputs):
            generated.update(operation.outputs)
        elif any(value.aval.dtype != bool for value in operation.outputs):
            continue
        cheap.append(dataclasses.replace(operation, regions=()))
    return needed_for(cheap, operands_of(layer))


def _loop(
    stack: Stack, masks: list[FlatOperation], read_later: Collection[Value], rewrite_layer: RewriteLayer, unroll: int
) -> list[FlatOperation]:
    """The operations that stack the operands, run the loop, and take its results apart."""
    body = [*masks, *stack.layer]
    last_values = {stack.results[part.source][-1]: n for n, part in enumerate(stack.carried)}
    emitted = [
        value
        for value, by_layer in stack.results.items()
        if any(result in read_later and result not in last_values for result in by_layer)
    ]
    originals: dict[Value, Sequence[Value]] = {value: [value] for value in operands_of(body)}
    originals |= {part.inner: [*part.initial, *stack.results[part.source]] for part in stack.carried}
    originals |= {part.inner: part.by_layer for part in stack.stacked}
    layer = Listing(list(originals), body, [*(part.source for part in stack.carried), *emitted])
    operations = rewrite_layer(layer, originals | {value: stack.results[value] for value in layer.outputs})

    inputs = [value for values in originals.values() for value in values if value.constant is None]
    made = {result for by_layer in stack.results.values() for result in by_layer}
    inputs = [value for value in dict.fromkeys(inputs) if value not in made]
    outputs = [result for by_layer in stack.results.values() for result in by_layer if result in read_later]

    def loop(*operands: Any) -> list[Any]:
        given = dict(zip(inputs, operands, strict=True))

        def turn(queues: list[list[Any]], own: list[Any]) -> tuple[list[list[Any]], list[Any]]:
            values = {value: given[value] for value in layer.inputs if value in given}
            values |= {part.inner: queue[0] for part, queue in zip(stack.carried, queues, strict=True)}
            values |= {part.inner: with_weak_type_of(part.inner, x) for part, x in zip(stack.stacked, own, strict=True)}
            results = run(operations, values, layer.outputs)
            queues = [[*queue[1:], result] for queue, result in zip(queues, results, strict=False)]
            return queues, results[len(queues) :]

        with jax.named_scope(REWRITTEN):
            queues = [run([], given, part.initial) for part in stack.carried]
            stacked = [_stacked(part.by_layer, given) for part in stack.stacked]
            length = stack.repeat.layers
            queues, columns = jax.lax.scan(turn, queues, stacked, length=length, unroll=_dividing(unroll, length))
            results: dict[Value, Any] = {}
            for value, column in zip(emitted, columns, strict=True):
                results.update(zip(stack.results[value], _unstacked(column), strict=True))
            results.update({value: queues[n][-1] for value, n in last_values.items()})
            return [with_weak_type_of(value, results[value]) for value in outputs]

    return traced_operations(stack.layer[0], loop, inputs, outputs, stack.regions)


def _dividing(unroll: int, length: int) -> int:
    """JAX would write out the layers that do not fill a turn, and a loop of one turn would lose its remat."""
    return max(count for count in range(1, unroll + 1) if length % count == 0 and count < length)


@jax.named_scope(STACKING)
def _unstacked(column: jax.Array) -> Sequence[jax.Array]:
    return jnp.unstack(column)


@jax.named_scope(STACKING)
def _stacked(values: Sequence[Value], given: Mapping[Value, Any]) -> Any:
    dtype = values[0].aval.dtype
    if all(is_on_host(value.constant) for value in values):
        return np.stack([np.asarray(value.constant, dtype) for value in values])
    return jnp.stack([given.get(value, value.constant) for value in values], dtype=dtype)
