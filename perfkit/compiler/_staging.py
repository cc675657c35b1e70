"""Turning a function that is being traced into a jaxpr or a listing, and a rewritten body back into a jaxpr."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.extend

from perfkit._compat import jaxprs, tracing
from perfkit.compiler._rewrite import ObstacleError
from perfkit.memory import Listing, Value, listing_of, trace_beside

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


def listing_and_closure(traced: Any) -> tuple[Listing, dict[Value, Any]]:
    """A jaxpr's listing, and the tracers among its constants.

    They are taken out of the listing, since derivative rules keep parts of that after the trace has ended.
    """
    listing = listing_of(traced, opens_remat=False)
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
