"""Choosing the axis that a region loops over, the size of its chunks, and whether it takes in the rest of a loss."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import jax

from perfkit._compat import tracing
from perfkit.compiler._primitives import LINEAR, MATMULS, WIDE_RANGE_FLOATS
from perfkit.compiler._rewrite import Derivatives, ObstacleError, bytes_of, has_tangent, is_float, shape_of, size_of
from perfkit.compiler.fuse import _chunks
from perfkit.compiler.fuse._axes import Cut, Place, slots_of
from perfkit.compiler.fuse._chunks import ChunkProgram, Spread
from perfkit.compiler.fuse._regions import Graph, Region, links_into, links_out_of
from perfkit.distributed import free_devices
from perfkit.memory import FlatOperation, Value

_CHUNK_ELEMENTS = {"cpu": 2**22, "other": 2**27}  # Of the largest value in a default chunk, on each device.
_MIN_CHUNKS = 4  # With fewer, the loop's own buffers take what it saves.
_USUAL_CHUNKS = 8  # The fewest by default, unless large shared operands ask for larger chunks.
_SHARED_PER_CHUNK = 3  # Every turn reads the shared operands, so they may be only so many times a default chunk.
_KEEPS_SUMS = LINEAR | {"reduce_sum"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Looping:
    """How to loop over a region."""

    operations: Sequence[FlatOperation]  # Those that the loop replaces.
    program: ChunkProgram
    groups: int  # The axis is cut into so many groups, and a chunk has positions from each, so that all devices work.
    chunk_sizes: Sequence[int]  # The candidates for a chunk's positions in each group, the default first.
    loss: int | None  # The number of the output whose gradient is made while each chunk is at hand, if any.


def choose_looping(
    region: Region,
    operations: list[FlatOperation],
    graph: Graph,
    derivatives: Derivatives,
    claimed: Container[FlatOperation],
) -> Looping:
    """The loop over a region's `operations`. It takes in none of those that other regions have `claimed`.

    Raises:
        ObstacleError: No loop is both right and worth it.
    """
    for operation in operations:
        _chunks.check_supported(operation)
    devices = _devices(region)
    largest_input = max(map(size_of, region.start.inputs))
    results = graph.results_of(operations)
    options = []
    obstacles: list[str] = []
    for spread in _spreads(region, operations, obstacles):
        try:
            program = _chunks.program_of(operations, spread, results, graph.producer, largest_input)
            _check_gain(region, program, derivatives, devices)
            _check_derivatives(program, derivatives)
            options.append((spread, program))
        except ObstacleError as obstacle:
            obstacles.append(str(obstacle))
    if not options:
        raise ObstacleError("no axis can be looped over: " + "; ".join(dict.fromkeys(obstacles)))

    spread, program = min(options, key=lambda option: _rank(region, option[1], devices))
    loss = None
    extended = _to_the_loss(operations, spread, graph, derivatives, claimed)
    if extended is not None:
        members, spread, total = extended
        whole = _chunks.program_of(members, spread, graph.results_of(members), graph.producer, largest_input)
        if _can_scale_later(whole):
            operations = members
            program = whole
            loss = [part.value for part in program.outputs].index(total)
    groups = math.gcd(program.size, devices)
    sizes = _chunk_sizes(program.size // groups, _wanted_chunks(region, program, devices))
    return Looping(operations=operations, program=program, groups=groups, chunk_sizes=sizes, loss=loss)


def _devices(region: Region) -> int:
    mesh = region.start.outputs[0].aval.sharding.mesh
    if mesh.empty:
        mesh = jax.sharding.get_abstract_mesh()
    return free_devices(mesh)


def _spreads(region: Region, operations: list[FlatOperation], obstacles: list[str]) -> Iterator[Spread]:
    """Each axis of the large values, followed through the operations. What stops one is added to `obstacles`."""
    made = [value for operation in operations for value in operation.outputs]
    own = set(made)
    seen: set[tuple[Value, Place | None, int]] = set()
    for value in made:
        for dim, size in enumerate(shape_of(value)):
            if value not in region.large or size < _MIN_CHUNKS or (value, Place(dim), size) in seen:
                continue
            spread = Spread(size)
            try:
                spread.follow(operations, {value: Place(dim)}, own)
                if not all(spread.places.get(large) for large in region.large):
                    raise ObstacleError("a large value would be computed whole in every turn")
            except ObstacleError as obstacle:
                obstacles.append(str(obstacle))
            else:
                yield spread
            seen.update((value, place, size) for value, place in spread.places.items())


def _shared_size(program: ChunkProgram) -> int:
    """The elements that every turn reads or writes whole."""
    return sum(size_of(value) for value, place in (*program.inputs, *program.outputs) if place is None)


def _check_gain(region: Region, program: ChunkProgram, derivatives: Derivatives, devices: int) -> None:
    length = program.size // math.gcd(program.size, devices)
    if length < _MIN_CHUNKS:
        raise ObstacleError(f"an axis of {program.size} is too short to save memory")
    # Each turn makes a gradient for the shared operands, beside the sum of those so far.
    gradients = sum(bytes_of(value) for value, place in program.inputs if not place and value in derivatives.needed)
    contributions = sum(map(bytes_of, program.reductions)) * _wanted_chunks(region, program, devices)
    if gradients + contributions > 1.5 * bytes_of(region.start.outputs[0]):
        raise ObstacleError("what all chunks share would take more memory than the loop saves")


def _check_derivatives(program: ChunkProgram, derivatives: Derivatives) -> None:
    for value, reduction in program.reductions.items():
        if reduction != "sum" and value in derivatives.needed:
            raise ObstacleError(f"the gradient of a {reduction} over all rows is shared between equal elements")
    for step in program.steps:
        varied = [n for n, value in enumerate(step.operation.inputs) if value in derivatives.needed]
        if step.operation.name == "custom_jvp_call" and varied:
            _chunks.rule_program(step, program.size, varied)


def _wanted_chunks(region: Region, program: ChunkProgram, devices: int) -> int:
    target = _CHUNK_ELEMENTS.get(tracing.platform(), _CHUNK_ELEMENTS["other"]) * devices
    wanted = max(math.ceil(region.size / target), _USUAL_CHUNKS)
    most = region.size * _SHARED_PER_CHUNK // max(_shared_size(program) * devices, 1)
    return max(min(wanted, most), _MIN_CHUNKS)


def _rank(region: Region, program: ChunkProgram, devices: int) -> tuple[int, int, int]:
    """The lowest is best: an axis that is long enough, then one whose chunks share least, then the longest."""
    length = program.size // math.gcd(program.size, devices)
    lacking = max(_wanted_chunks(region, program, devices) - length, 0)
    return lacking, _shared_size(program), -length


def _chunk_sizes(length: int, wanted: int) -> list[int]:
    sizes = []
    for count in (wanted, 4 * wanted, 2 * wanted, wanted // 2, wanted // 4):
        fewest = min(max(count, _MIN_CHUNKS), length)
        # A remainder takes a second copy of the loop's body, so a few more chunks without one are better.
        even = [chunks for chunks in range(fewest, fewest + fewest // 2 + 1) if length % chunks == 0]
        sizes.append(math.ceil(length / (even or [fewest])[0]))
    return list(dict.fromkeys(sizes))


def _can_scale_later(program: ChunkProgram) -> bool:
    """In float16 a gradient may underflow before its scale is known, which is what loss scaling is there to prevent."""
    values = [value for step in program.steps for value in slots_of(step.operation)]
    return all(value.aval.dtype.name in WIDE_RANGE_FLOATS for value in values if has_tangent(value))


def _to_the_loss(
    operations: list[FlatOperation],
    spread: Spread,
    graph: Graph,
    derivatives: Derivatives,
    claimed: Container[FlatOperation],
) -> tuple[list[FlatOperation], Spread, Value] | None:
    """Extend a region until only one sum of it is differentiated. Returns its operations, their spread and that sum.

    The sum's cotangent is then one number, so the gradient can be made in the forward loop and scaled later.
    """
    spread = spread.copy()
    members = set(operations)
    beyond: set[Value | None] = set()  # Made from the region's results by operations that stay outside it.
    totals: set[Value] = set()
    for operation in graph.operations[graph.order[operations[0]] :]:
        if operation in members:
            continue
        taken = [value for value in operation.inputs if graph.producer.get(value) in members]
        is_beyond = not beyond.isdisjoint(links_into(operation))
        if taken and not is_beyond and operation not in claimed and _take_in(operation, taken, spread, derivatives):
            members.add(operation)
            continue
        if taken or is_beyond:
            beyond.update(links_out_of(operation))
        if any(value in derivatives.needed for value in operation.outputs) and operation.name != "stop_gradient":
            totals.update(value for value in taken if value in derivatives.needed)
        if any(size_of(value) > 1 for value in totals):
            return None
    totals.update(value for value in derivatives.results if graph.producer.get(value) in members)
    if len(totals) != 1:
        return None
    (total,) = totals
    if size_of(total) != 1 or spread.reductions.get(total) != "sum":
        return None
    return graph.sorted(members), spread, total


def _take_in(operation: FlatOperation, taken: list[Value], spread: Spread, derivatives: Derivatives) -> bool:
    """Add to `spread` an operation on the region's results `taken`, if it is small and can run for each chunk."""
    if operation.name in MATMULS or operation.eqn.effects:
        return False
    if sum(map(size_of, operation.outputs)) > sum(map(size_of, taken)):
        return False
    if any(value in spread.reductions for value in taken):
        if not _keeps_sums(operation, taken, spread):
            return False
        spread.add(operation, Cut((None,) * len(slots_of(operation))), ())
        spread.reductions.update(dict.fromkeys(operation.outputs, "sum"))
        return True
    try:
        cut = spread.cut_of(operation, taken[0])
        is_needed = any(value in derivatives.needed for value in operation.outputs)
        if is_needed and cut.reduction not in (None, "sum"):
            return False
        if operation.name == "custom_jvp_call" and is_needed:
            varied = [n for n, value in enumerate(operation.inputs) if value in derivatives.needed]
            _chunks.rule_program(_chunks.Step(operation, cut), spread.size, varied)
        spread.add(operation, cut, {*taken, *operation.outputs})
    except ObstacleError:
        return False
    return True


def _keeps_sums(operation: FlatOperation, taken: list[Value], spread: Spread) -> bool:
    """Whether the operation is linear in these sums, and so can be applied to each chunk's contribution."""
    if not all(spread.reductions.get(value) == "sum" for value in taken):
        return False
    if not all(is_float(value) and value.aval.dtype.itemsize >= 4 for value in slots_of(operation)):
        return False
    if operation.name == "mul":
        return len(taken) == 1
    if operation.name == "div":
        return operation.inputs[1] not in taken
    return operation.name in _KEEPS_SUMS and len(taken) == len(operation.inputs)
