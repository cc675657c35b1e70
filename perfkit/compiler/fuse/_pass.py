"""Replacing each region of a listing by the attention kernel or by a loop, or saying why it stays."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from perfkit._compat import jaxprs
from perfkit._text import digest_of, summary
from perfkit.compiler._rewrite import (
    Derivatives,
    ObstacleError,
    Replacement,
    Rewrite,
    bytes_of,
    replacement,
    shape_of,
    user_location,
)
from perfkit.compiler.fuse import _attention, _gathers, _regions
from perfkit.compiler.fuse._choice import Looping, choose_looping
from perfkit.compiler.fuse._chunking import Chunking
from perfkit.compiler.fuse._constants import Constants
from perfkit.compiler.fuse._loop import Loop
from perfkit.compiler.fuse._regions import Graph, Region
from perfkit.kernels import KERNEL_ENGINE, config_for, field_of_configs
from perfkit.memory import FlatOperation, Listing, budget_text
from perfkit.tuning import Operation

MIN_BYTES = 2**21  # A smaller value costs less to keep than to loop over.


def fused(
    listing: Listing, derivatives: Derivatives, narrowed: Collection[FlatOperation]
) -> tuple[list[FlatOperation], list[Rewrite]]:
    """The listing's operations with its regions replaced, and a report for each region.

    The matmuls in `narrowed` take bfloat16 within the replacements.
    """
    batched = _gathers.with_batched_gathers(listing)
    graph = Graph(batched)
    constants = Constants(graph.producer)
    regions = _regions.find_regions(batched)
    claimed = {operation for region in regions for operation in region.operations}
    replacements: dict[FlatOperation, Replacement] = {}  # By each operation that it replaces.
    reports = []
    for region in regions:
        reason = ""
        form = ""
        try:
            new = _replace(region, graph, constants, derivatives, narrowed, claimed)
            if not replacements.keys().isdisjoint(new.replaced):
                raise ObstacleError("it overlaps another region")
            replacements.update(dict.fromkeys(new.replaced, new.operation))
            claimed.update(new.replaced)
            form = new.form
        except ObstacleError as obstacle:
            reason = str(obstacle)
        except Warning:
            raise
        except Exception as error:  # noqa: BLE001 - JAX has several kinds of error for shardings that do not fit
            reason = f"its replacement cannot be traced ({summary(error)})"
        reports.append(Rewrite(region.kind(), user_location(region.start), not reason, reason, form))
    if not replacements:
        return listing.operations, reports
    return _in_order(batched, replacements), reports


def may_have_regions(jaxpr: Any) -> bool:
    """For a trace without `fuse`. False only if no matmul in it is large enough, so that a search need not try."""
    matmuls = [eqn for eqn, _ in jaxprs.equations(jaxpr) if eqn.primitive.name == "dot_general"]
    results = [eqn.outvars[0].aval for eqn in matmuls]
    # Under `precision`, a result has half the bytes that it is judged by.
    return any(2 * aval.size * aval.dtype.itemsize >= MIN_BYTES for aval in results)


class _Fused(NamedTuple):
    operation: Replacement
    replaced: Sequence[FlatOperation]
    form: str  # As in `Rewrite`.


def _replace(
    region: Region,
    graph: Graph,
    constants: Constants,
    derivatives: Derivatives,
    narrowed: Collection[FlatOperation],
    claimed: Collection[FlatOperation],
) -> _Fused:
    largest = region.start.outputs[0]
    if not region.large.isdisjoint(graph.outputs):
        raise ObstacleError(
            "a large value is returned from its function or loop, so it must exist whole; compute metrics in there"
        )
    if bytes_of(largest) < MIN_BYTES:
        raise ObstacleError(f"its values take {budget_text(bytes_of(largest))}, which is too little to gain by")
    operations = graph.with_those_between(region.operations)
    if len(operations) > 1:
        call = _attention.as_kernel_call(operations, graph, constants, narrowed, derivatives)
        if call is not None:
            return _Fused(call, operations, "kernel")
    looping = choose_looping(region, operations, graph, derivatives, claimed)
    inputs = [part.value for part in looping.program.inputs]
    outputs = [part.value for part in looping.program.outputs]
    operation = _tunable(looping, derivatives, narrowed)

    def results(*operands: Any) -> list[Any]:
        return operation.fn(*operands, **config_for(operation, operands, {}))

    form = "recomputing loop" if looping.loss is None else "loop"
    return _Fused(replacement(region.start, results, inputs, outputs), looping.operations, form)


def _tunable(looping: Looping, derivatives: Derivatives, narrowed: Collection[FlatOperation]) -> Operation:
    """The loop as an operation whose `chunk_size` a search can choose."""
    program = looping.program
    varied = [n for n, part in enumerate(program.inputs) if part.value in derivatives.needed]
    own_narrowed = {step.operation for step in program.steps if step.operation in narrowed}

    def loop(*operands: Any, chunk_size: int) -> list[Any]:
        chunking = Chunking(looping.groups, program.size // looping.groups, chunk_size)
        built = Loop(program=program, chunking=chunking, varied=varied, narrowed=own_narrowed, loss=looping.loss)
        return built.results(*operands)

    configs = [{"chunk_size": size} for size in looping.chunk_sizes]
    outline = [
        (step.operation.name, step.operation in own_narrowed, shape_of(step.operation.outputs[0]), step.cut.places)
        for step in program.steps
    ]
    return Operation(
        name="fused_loop",
        fn=loop,
        field_for=lambda _: field_of_configs(configs),
        engine=KERNEL_ENGINE,
        version=f"perfkit.1.{digest_of(repr(outline), looping.loss, looping.groups)[:16]}",
        reference=configs[0],
    )


def _in_order(listing: Listing, replacements: dict[FlatOperation, Replacement]) -> list[FlatOperation]:
    """The operations that stay and the replacements, in an order in which they can run. Effects keep theirs."""
    staying = [operation for operation in listing.operations if operation not in replacements]
    # The replaced operations come first, for a loop that makes an operand again from what one of them made.
    makers = (*listing.operations, *replacements.values())
    producers = {value: operation for operation in makers for value in operation.outputs}
    with_effects = [operation for operation in staying if operation.eqn.effects]
    previous_effect = dict(zip(with_effects[1:], with_effects, strict=False))

    def sources_of(operation: FlatOperation) -> list[FlatOperation]:
        sources = [producers[value] for value in operation.inputs if value in producers]
        if operation in previous_effect:
            sources.append(previous_effect[operation])
        return sources

    ordered: dict[FlatOperation, None] = {}
    for root in (*staying, *(producers[value] for value in listing.outputs if value in producers)):
        path = {root: None}  # As an ordered set.
        while path:
            operation = next(reversed(path))
            source = next((source for source in sources_of(operation) if source not in ordered), None)
            if source is None:
                del path[operation]
                ordered[operation] = None
            elif source in path:
                raise ObstacleError("two regions need each other's results")
            else:
                path[source] = None
    return list(ordered)
