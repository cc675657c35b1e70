"""Turning a function that is being traced into a jaxpr or a listing, and parts of a listing back into equations."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.extend

from perfkit._compat import jaxprs, locations, tracing
from perfkit.compiler._rewrite import ObstacleError, is_users_file
from perfkit.memory import FlatOperation, Listing, Region, Value, listing_of, run, trace_beside

T = TypeVar("T")


def staged(function: Callable[[], T], ended: set[Any]) -> tuple[Any, Callable[[list[Any]], T]]:
    """Trace `function`. Returns its jaxpr, and a function that makes its result from values for the outputs.

    The jaxpr has no inputs. What the function closes over are its constants, tracers among them. `ended` has
    the traces of earlier calls, and gains this one.
    """
    leaves: list[Any] = []
    traced_positions: list[int] = []
    tree: Any = None

    def flat() -> list[Any]:
        nonlocal leaves, tree
        leaves, tree = jax.tree.flatten(function())
        traced_positions.extend(n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer))
        tracers = [leaves[n] for n in traced_positions]
        ended.add(tracing.current_trace())
        for position in traced_positions:
            leaves[position] = None
        return tracers

    def rebuild(outputs: list[Any]) -> T:
        filled = list(leaves)
        for position, output in zip(traced_positions, outputs, strict=True):
            filled[position] = output
        return tree.unflatten(filled)

    traced = jax.make_jaxpr(flat)()
    # JAX takes an escaped tracer for a constant, and fails much later.
    if any(jaxprs.trace_of(constant) in ended for constant in traced.consts):
        raise ObstacleError("a differentiated function keeps an array in a list, a global or a derivative rule")
    return traced, rebuild


def without_aux(rebuild: Callable[[list[Any]], Any], outputs: list[Value]) -> list[Value]:
    """The outputs that belong to the first of a function's two results."""
    result = rebuild(outputs)
    if not isinstance(result, tuple | list) or not result:  # JAX has an error for it.
        return []
    return [leaf for leaf in jax.tree.leaves(result[0]) if isinstance(leaf, Value)]


def listing_and_closure(traced: Any, *, opens_remat: bool) -> tuple[Listing, dict[Value, Any]]:
    """A jaxpr's listing, and the tracers among its constants.

    They are taken out of the listing, since derivative rules keep parts of that after the trace has ended.
    """
    listing = listing_of(traced, opens_remat=opens_remat)
    operands = [value for operation in listing.operations for value in operation.inputs]
    values = (*operands, *listing.outputs)
    closure = {value: value.constant for value in values if isinstance(value.constant, jax.core.Tracer)}
    for value in closure:
        value.constant = None
    return listing, closure


def traced_like(body: Any, function: Callable[..., list[Any]]) -> Any:
    """The jaxpr of `function` for the inputs of `body`, with no constants, which some primitives do not take."""
    opened = jaxprs.open_jaxpr(body)
    avals = [variable.aval for variable in opened.invars]
    traced = trace_beside(opened.eqns[0], function, *avals)
    if not traced.consts:
        return traced
    return trace_beside(opened.eqns[0], jax.jit(jax.extend.core.jaxpr_as_fun(traced)), *avals)


def operands_of(operations: Sequence[FlatOperation]) -> list[Value]:
    """The values that the operations read and do not make, but for constants."""
    made = {value for operation in operations for value in operation.outputs}
    read = dict.fromkeys(value for operation in operations for value in operation.inputs)
    return [value for value in read if value not in made and value.constant is None]


def traced_operations(
    origin: FlatOperation,
    function: Callable[..., list[Any]],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    regions: tuple[Region, ...] = (),
) -> list[FlatOperation]:
    """The operations by which `function` makes `outputs` from `inputs`, to go in the place of `origin` and others.

    Raises:
        ObstacleError: The results would have other types, as when they are sharded otherwise.
    """
    traced = trace_beside(origin.eqn, function, *(value.aval for value in inputs))
    listing = listing_of(traced, opens_remat=False)
    for value, result in zip(outputs, listing.outputs, strict=True):
        if result.aval != value.aval:
            raise ObstacleError(f"it would give {result.aval} in place of {value.aval}")
    names = dict(zip((*listing.inputs, *listing.outputs), (*inputs, *outputs), strict=True))
    return [
        dataclasses.replace(
            operation,
            inputs=[names.get(value, value) for value in operation.inputs],
            outputs=[names.get(value, value) for value in operation.outputs],
            regions=regions,
        )
        for operation in listing.operations
    ]


def with_users_lines(operations: Sequence[FlatOperation]) -> list[FlatOperation]:
    """For operations that go into a new body, which forgets their callers. Those from a library's jit need them."""

    def located(operation: FlatOperation) -> FlatOperation:
        for eqn in (operation.eqn, *reversed(operation.callers)):
            if any(is_users_file(code.co_filename) for code in locations.call_stack(eqn)):
                return dataclasses.replace(operation, eqn=locations.placed_like(operation.eqn, eqn))
        return operation

    return [located(operation) if operation.callers else operation for operation in operations]


def with_closed_checkpoints(listing: Listing) -> list[FlatOperation]:
    """The listing's operations, with one for each checkpoint in place of those that are in it."""
    last_reads = {value: n for n, operation in enumerate(listing.operations) for value in operation.inputs}
    last_reads.update(dict.fromkeys(listing.outputs, len(listing.operations)))
    result: list[FlatOperation] = []
    end = 0
    for regions, group in itertools.groupby(listing.operations, lambda operation: operation.regions[:1]):
        members = list(group)
        end += len(members)
        if regions:
            outputs = [value for member in members for value in member.outputs if last_reads.get(value, -1) >= end]
            members = _closed(with_users_lines(members), outputs)
        result += members
    return result


def _closed(members: list[FlatOperation], outputs: list[Value]) -> list[FlatOperation]:
    inputs = operands_of(members)

    def function(*operands: Any) -> list[Any]:
        return run(members, dict(zip(inputs, operands, strict=True)), outputs)

    return traced_operations(members[0], function, inputs, outputs)
