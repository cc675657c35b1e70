"""The pass behind `roll=True`: each stack of repeated layers becomes one `scan`.

The layers' weights are stacked just before the loop, and their gradients are taken apart just after it, so the rest of
the step sees each layer by itself.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perfkit._compat import differentiation, jaxprs
from perfkit.compiler._primitives import ELEMENTWISE, LAYOUTS, is_or_has_matmul
from perfkit.compiler._rewrite import (
    REWRITTEN,
    Derivatives,
    Rewrite,
    user_location,
    with_weak_type_of,
)
from perfkit.compiler._staging import operands_of, traced_operations
from perfkit.compiler.layers._likeness import Likeness, of_policy, types_of
from perfkit.compiler.layers._repeats import Repeat, find_repeats
from perfkit.compiler.layers._stacks import Stack, Wiring
from perfkit.compiler.layers._unstacking import STACKING
from perfkit.memory import FlatOperation, Listing, Value, calls_back, is_on_host, listing_of, needed_for, run

# Takes one layer, and the values of all layers that each of its inputs and outputs stands for.
RewriteLayer = Callable[[Listing, Mapping[Value, Sequence[Value]]], list[FlatOperation]]


def find_stacks(
    operations: Sequence[FlatOperation], derivatives: Derivatives, excluded: Collection[FlatOperation]
) -> tuple[list[Stack], list[Rewrite]]:
    """The stacks among the operations that are not `excluded`, with a report for each, and for each near miss."""
    likeness = Likeness()
    wiring = Wiring(operations, derivatives)
    aspects = {op: _aspects(op, derivatives, likeness) for op in operations if op not in excluded}
    keys = [likeness.number(tuple(aspects[op].values()) if op in aspects else op) for op in operations]
    repeats = find_repeats(operations, keys, wiring.fitting_layers)
    reports = {repeat: _report(operations, repeat, form=f"{repeat.layers} layers") for repeat in repeats}

    for repeat in repeats:
        for operation in operations[repeat.start : repeat.end]:
            del aspects[operation]
    outlines = [likeness.number(types_of(op.eqn) if op in aspects else op) for op in operations]
    for repeat in find_repeats(operations, outlines, wiring.chained_layers):
        reports[repeat] = _report(operations, repeat, reason=_why_not_alike(repeat.of(operations), aspects))
    return list(map(wiring.stack, repeats)), [reports[repeat] for repeat in sorted(reports)]


def deepest_stack(jaxpr: Any) -> int:
    """For a trace without `roll`: the most layers that one loop could take from its forward pass."""
    listing = listing_of(jaxpr, opens_remat=True)
    forward = list(itertools.takewhile(lambda op: not differentiation.is_backward(op.eqn), listing.operations))
    derivatives = Derivatives((), (), (), allows_vjp_rules=True)
    likeness = Likeness(orders=0)
    keys = [likeness.number(op if op.has_effects else _computation(op, likeness)) for op in forward]
    repeats = find_repeats(forward, keys, Wiring(forward, derivatives).fitting_layers)
    return max((repeat.layers for repeat in repeats), default=0)


def _aspects(operation: FlatOperation, derivatives: Derivatives, likeness: Likeness) -> dict[str, Any]:
    """What must be equal in all layers, each under the reason to give if it is not."""
    # A loop would run an effect only once if its operands are the same in every layer.
    is_pure = not operation.has_effects and not calls_back(operation.eqn)
    difference = "its layers differ in {}"
    if jaxprs.has_rule(operation.eqn):
        difference += ", or in its derivative rule"
    return {
        "{} has an effect or calls Python": None if is_pure else operation,
        difference: _computation(operation, likeness),
        "{} is differentiated in only some of its layers": tuple(v in derivatives.needed for v in operation.outputs),
        "its layers have different remat policies": tuple(of_policy(region.policy) for region in operation.regions),
    }


def _computation(operation: FlatOperation, likeness: Likeness) -> Any:
    if operation.name == "slice":  # `Wiring` compares where it is taken.
        return types_of(operation.eqn), operation.eqn.ctx
    return likeness.of_equation(operation.eqn)


def _why_not_alike(layers: Sequence[Sequence[FlatOperation]], aspects: Mapping[FlatOperation, dict[str, Any]]) -> str:
    for earlier, later in itertools.pairwise(layers):
        for one, other in zip(earlier, later, strict=True):
            for reason, aspect in aspects[one].items():
                if aspect != aspects[other][reason]:
                    return reason.format(f"{one.name.removesuffix('_call')} at {user_location(one)}")
    return "its layers are connected in different ways, or only some of their weights are trained"


def _report(operations: Sequence[FlatOperation], repeat: Repeat, *, reason: str = "", form: str = "") -> Rewrite:
    first = next(operation for operation in operations[repeat.start :] if is_or_has_matmul(operation.eqn))
    return Rewrite("roll", user_location(first), not reason, reason, form)


def rolled(listing: Listing, stacks: Sequence[Stack], rewrite_layer: RewriteLayer, unroll: int) -> list[FlatOperation]:
    """The listing's operations with a loop for each stack. Each turn of a loop runs `unroll` layers."""
    operations = listing.operations
    result: list[FlatOperation] = []
    position = 0
    for stack in stacks:
        before = operations[: stack.repeat.start]
        read_later = {*listing.outputs, *operands_of(operations[stack.repeat.end :])}
        result += before[position:]
        result += stack.slices
        result += _loop(stack, _masks_for(stack.layer, before), read_later, rewrite_layer, unroll)
        position = stack.repeat.end
    return result + operations[position:]


def _masks_for(layer: Sequence[FlatOperation], before: Sequence[FlatOperation]) -> list[FlatOperation]:
    """The operations that make the layers' shared masks and tables. In the loop, `fuse` can then see what they are."""
    cheap = []
    generated: set[Value] = set()
    for operation in before:
        if operation.name not in (*ELEMENTWISE, *LAYOUTS, "iota"):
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
