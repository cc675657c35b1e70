"""A region as a `ChunkProgram`, which computes its results for any positions of one axis.

`Spread` follows an axis through the region's operations, in both directions. `program_of` then adds the operations that
make large operands from small ones, such as masks and one-hot labels, so that those too exist only in parts.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from perfkit._compat import locations, rules
from perfkit.compiler._rewrite import ObstacleError, bytes_of, has_tangent, shape_of, size_of
from perfkit.compiler.fuse import _axes
from perfkit.compiler.fuse._axes import Cut, Place, slots_of
from perfkit.memory import FlatOperation, Listing, Value, listing_of, trace_beside

_MAX_FEEDING_DEPTH = 64  # How many operations back the makers of a large operand are followed.


class Part(NamedTuple):
    """A value, or with a `place` what a chunk has of it."""

    value: Value
    place: Place | None


class Step(NamedTuple):
    operation: FlatOperation
    cut: Cut

    def parts(self) -> tuple[list[Part], list[Part]]:
        """Its operands and its results."""
        parts = list(map(Part, slots_of(self.operation), self.cut.places))
        count = len(self.operation.inputs)
        return parts[:count], parts[count:]


# Gives a matmul's result in another way than its equation does, or returns None.
Matmul = Callable[[FlatOperation, list[Any]], jax.Array | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class ChunkProgram:
    """Operations that can be run for any positions of an axis."""

    size: int  # Of the axis.
    steps: Sequence[Step]
    inputs: Sequence[Part]
    outputs: Sequence[Part]
    reductions: Mapping[Value, str]  # For the outputs without a place, how the chunks' results join.

    def run(self, operands: Sequence[Any], positions: jax.Array, matmul: Matmul | None = None) -> list[Any]:
        """The outputs' parts for `positions`, from those of the inputs."""
        arrays = dict(zip(self.inputs, operands, strict=True))

        def read(part: Part) -> Any:
            return arrays.get(part, part.value.constant)

        for step in self.steps:
            inputs, outputs = step.parts()
            results = _apply(step, [read(part) for part in inputs], positions, self.size, matmul)
            arrays.update(zip(outputs, results, strict=True))
        return [read(part) for part in self.outputs]


def _apply(step: Step, operands: list[Any], positions: jax.Array, size: int, matmul: Matmul | None) -> list[Any]:
    operation = step.operation
    if operation.name == "custom_jvp_call" and any(step.cut.places):
        return _call_with_rule(step, size, operands, positions)
    if matmul is not None:
        result = matmul(operation, operands)
        if result is not None:
            return [result]
    return _axes.apply_to_part(operation, step.cut, operands, positions)


def check_supported(operation: FlatOperation) -> None:
    """Raise an `ObstacleError` if the operation cannot run on chunks of any axis."""
    if operation.has_effects:
        raise ObstacleError(f"{operation.describe()} has an effect")
    if operation.name == "custom_vjp_call":
        raise ObstacleError(f"{operation.describe()} has a backward rule for whole arrays")
    if operation.name != "custom_jvp_call" and not _axes.has_rule(operation):
        raise ObstacleError(f"there is no rule for {operation.describe()}")


class Spread:
    """Where one axis is in the values that some operations make."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cuts: dict[FlatOperation, Cut] = {}
        self.places: dict[Value, Place | None] = {}
        self.reductions: dict[Value, str] = {}  # The values of which a chunk has only a contribution.

    def follow(
        self, operations: Sequence[FlatOperation], known: Mapping[Value, Place | None], own: Collection[Value]
    ) -> None:
        """Follow the axis from `known`. The values in `own` have one place, and others one for each use.

        Raises:
            ObstacleError: An operation mixes its positions, or needs the whole of a value that has the axis.
        """
        users: dict[Value, list[FlatOperation]] = {value: [] for value in (*own, *known)}
        for operation in operations:
            for value in slots_of(operation):
                if value in users:
                    users[value].append(operation)
        self.places.update(known)
        pending = [value for value, place in known.items() if place is not None]
        while pending:
            value = pending.pop()
            for operation in users[value]:
                if operation not in self.cuts:
                    cut = self.cut_of(operation, value)
                    pending += self.add(operation, cut, users)
        for operation in operations:
            if not self.reductions.keys().isdisjoint(operation.inputs):
                raise ObstacleError(f"{operation.describe()} needs a reduction over all rows")
            self.cuts.setdefault(operation, Cut((None,) * len(slots_of(operation))))

    def cut_of(self, operation: FlatOperation, value: Value) -> Cut:
        """The cut of an operation that takes or makes `value`, which has the axis."""
        place = self.places[value]
        assert place is not None
        return cut_through(operation, slots_of(operation).index(value), place, self.size)

    def add(self, operation: FlatOperation, cut: Cut, own: Collection[Value]) -> list[Value]:
        """Note an operation's cut, unless it contradicts an earlier one. Returns the values that now have the axis."""
        found: dict[Value, Place | None] = {}
        for value, place in zip(slots_of(operation), cut.places, strict=True):
            if value in own and found.setdefault(value, self.places.get(value, place)) != place:
                raise ObstacleError(f"{operation.describe()} needs one value by rows and by columns")
        placed = [value for value, place in found.items() if value not in self.places and place is not None]
        self.places.update(found)
        self.cuts[operation] = cut
        if cut.reduction is not None:
            self.reductions[operation.outputs[0]] = cut.reduction
        return placed

    def copy(self) -> "Spread":
        spread = Spread(self.size)
        spread.cuts.update(self.cuts)
        spread.places.update(self.places)
        spread.reductions.update(self.reductions)
        return spread


def cut_through(operation: FlatOperation, slot: int, place: Place, size: int) -> Cut:
    """As `_axes.cut_through`, and also for a function with a `custom_jvp`."""
    check_supported(operation)
    if operation.name != "custom_jvp_call":
        return _axes.cut_through(operation, slot, place, size)
    body = listing_of(operation.eqn.params["call_jaxpr"], opens_remat=False)
    program = _program_of_listing(body, {slot: place}, size)
    return Cut(tuple(part.place for part in (*program.inputs, *program.outputs)))


def _program_of_listing(listing: Listing, known: Mapping[int, Place | None], size: int) -> ChunkProgram:
    """For a function's body or rule. `known` has the places of some of its inputs and outputs, by their number."""
    ends = [*listing.inputs, *listing.outputs]
    values = {*ends, *(value for operation in listing.operations for value in slots_of(operation))}
    spread = Spread(size)
    spread.follow(listing.operations, {ends[slot]: place for slot, place in known.items()}, values)
    has_cut_constant = any(value.constant is not None and place for value, place in spread.places.items())
    is_as_known = all(spread.places[ends[slot]] == place for slot, place in known.items())
    if spread.reductions or has_cut_constant or not is_as_known:
        raise ObstacleError("a function with a custom derivative needs all rows at once")
    return ChunkProgram(
        size=size,
        steps=[Step(operation, spread.cuts[operation]) for operation in listing.operations],
        inputs=[Part(value, spread.places.get(value)) for value in listing.inputs],
        outputs=[Part(value, spread.places.get(value)) for value in listing.outputs],
        reductions={},
    )


def rule_program(step: Step, size: int, varied: Sequence[int]) -> ChunkProgram:
    """A `custom_jvp`'s rule: from the operands and the tangents of those in `varied`, to results and their tangents."""
    operation = step.operation
    floats = [n for n, value in enumerate(operation.outputs) if has_tangent(value)]

    def derivative(operands: list[Any], tangents: list[Any]) -> list[Any]:
        def call(*arguments: Any) -> list[Any]:
            replaced = dict(zip(varied, arguments, strict=True))
            return operation.apply([replaced.get(n, operand) for n, operand in enumerate(operands)])

        results, result_tangents = jax.jvp(call, [operands[n] for n in varied], tangents)
        return [*results, *(result_tangents[n] for n in floats)]

    avals = [value.aval for value in operation.inputs]
    traced = trace_beside(operation.eqn, derivative, avals, [avals[n].to_tangent_aval() for n in varied])
    inputs, outputs = step.parts()
    ends = [*inputs, *(inputs[n] for n in varied), *outputs, *(outputs[n] for n in floats)]
    known = {slot: part.place for slot, part in enumerate(ends)}
    return _program_of_listing(listing_of(traced, opens_remat=False), known, size)


def _call_with_rule(step: Step, size: int, operands: list[Any], positions: jax.Array) -> list[Any]:
    """Apply a function with a `custom_jvp` to a chunk. Its body can have another derivative, as relu's has at 0."""
    operation = step.operation
    body = listing_of(operation.eqn.params["call_jaxpr"], opens_remat=False)
    program = _program_of_listing(body, dict(enumerate(step.cut.places)), size)
    if rules.is_logsumexp(operation.eqn):  # Its rule has the body's derivative, but takes every exponential again.
        return program.run(operands, positions)

    @jax.custom_jvp
    def call(operands: list[Any], positions: jax.Array) -> list[Any]:
        return program.run(operands, positions)

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        operands, positions = primals
        varied = [n for n, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)]
        found = rule_program(step, size, varied).run([*operands, *(tangents[0][n] for n in varied)], positions)
        results = found[: len(operation.outputs)]
        float_tangents = iter(found[len(results) :])
        result_tangents = []
        for value, result in zip(operation.outputs, results, strict=True):
            result_tangents.append(next(float_tangents) if has_tangent(value) else zero_tangent(result))
        return results, result_tangents

    call.defjvp(rule, symbolic_zeros=True)
    with locations.in_context_of(operation.eqn):
        return call(operands, positions)


def zero_tangent(array: Any) -> SymbolicZero:
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def program_of(
    operations: Sequence[FlatOperation],
    spread: Spread,
    results: Sequence[Value],
    producers: Mapping[Value, FlatOperation],
    largest_input: int,
) -> ChunkProgram:
    """The program for a region's operations. An operand of over `largest_input` elements is made in parts if it can be.

    Raises:
        ObstacleError: A result has more positions than the axis, as when a slice of it is used and the whole too.
    """
    outputs = [Part(value, spread.places.get(value)) for value in results]
    for value, place in outputs:
        is_partial = place.extent(value) != spread.size if place else value not in spread.reductions
        if is_partial:
            raise ObstacleError(f"the result of {producers[value].describe()} is needed for other rows too")

    feeding = _Feeding(producers, spread.size, largest_input)
    for operation in operations:
        feeding.add(Step(operation, spread.cuts[operation]))
    reductions = {value: spread.reductions[value] for value in results if value in spread.reductions}
    return ChunkProgram(
        size=spread.size, steps=feeding.steps, inputs=feeding.inputs, outputs=outputs, reductions=reductions
    )


class _Feeding:
    """Collects a program's steps, and finds for each operand whether to pass it in or to make it in the loop."""

    def __init__(self, producers: Mapping[Value, FlatOperation], size: int, largest_input: int) -> None:
        self.steps: list[Step] = []
        self.inputs: list[Part] = []
        self._available: set[Part] = set()
        self._producers = producers
        self._size = size
        self._largest_input = largest_input
        self._cheapest = functools.cache(self._find_cheapest)

    def add(self, step: Step, depth: int = 0) -> None:
        operands, results = step.parts()
        for part in operands:
            if part in self._available or _is_literal(part.value):
                continue
            _, maker = self._cheapest(part, depth)
            if maker is None:
                self.inputs.append(part)
                self._available.add(part)
            else:
                self.add(maker, depth + 1)
        self.steps.append(step)
        self._available.update(results)

    def _find_cheapest(self, part: Part, depth: int) -> tuple[int, Step | None]:
        """The fewest bytes that must exist whole for a chunk to have `part`, and the step that then makes it."""
        value, place = part
        operation = self._producers.get(value)
        if operation is None or place is None or depth > _MAX_FEEDING_DEPTH:
            return bytes_of(value), None
        if size_of(value) <= self._largest_input and operation.name != "broadcast_in_dim":
            return bytes_of(value), None
        try:
            step = Step(operation, cut_through(operation, slots_of(operation).index(value), place, self._size))
        except ObstacleError:
            return bytes_of(value), None
        operands, _ = step.parts()
        cost = sum(self._cheapest(operand, depth + 1)[0] for operand in set(operands))
        if cost >= bytes_of(value):
            return bytes_of(value), None
        return cost, step


def _is_literal(value: Value) -> bool:
    return value.constant is not None and not shape_of(value) and not isinstance(value.constant, jax.Array)
