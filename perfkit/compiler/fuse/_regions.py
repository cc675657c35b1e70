"""Finding regions: a matmul whose result is much larger than an operand, and all that is computed at that size."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from perfkit._compat import jaxprs
from perfkit.compiler._primitives import MATMULS
from perfkit.compiler._rewrite import Kind, is_float, is_rewritten, size_of
from perfkit.memory import FlatOperation, Listing, Value

_MIN_GROWTH = 4  # Of a matmul's result over its smaller operand.
# Over its larger operand. A feed-forward layer grows by 4 at most, and would only get slower.
_GROWTH_WITHOUT_SOFTMAX = 4
_GROWTH_WITH_SOFTMAX = 0.5  # An output layer's weights may be as large as its logits.
_LARGE_SHARE = 1 / 3  # Of the first matmul's result.


@dataclass(eq=False)
class Region:
    """Operations that take or make large values."""

    start: FlatOperation  # The matmul that makes the first.
    operations: set[FlatOperation] = field(default_factory=set)
    large: set[Value] = field(default_factory=set)
    stays_large: bool = False  # A matmul makes another large value from one, so it is part of a model's trunk.

    @property
    def size(self) -> int:
        return size_of(self.start.outputs[0])

    def is_large(self, value: Value) -> bool:
        return size_of(value) > _LARGE_SHARE * self.size

    def kind(self) -> Kind:
        """What to call it in a report. Nothing else depends on this."""
        if not self.has_softmax():
            return "chunk"
        matmuls = [operation for operation in self.operations if operation.name in MATMULS]
        if any(not self.large.isdisjoint(operation.inputs) for operation in matmuls):
            return "attention"
        return "cross_entropy"

    def has_softmax(self) -> bool:
        names = set()
        for operation in self.operations:
            names.add(operation.name)
            for body in jaxprs.inner_jaxprs(operation.eqn):
                names.update(eqn.primitive.name for eqn, _ in jaxprs.equations(body))
        return {"exp", "reduce_max", "reduce_sum"} <= names


class Graph:
    """A listing, with what it takes to follow its data flow in either direction."""

    def __init__(self, listing: Listing) -> None:
        self.operations = listing.operations
        self.outputs = set(listing.outputs)
        self.order = {operation: n for n, operation in enumerate(listing.operations)}
        self.producer = {value: operation for operation in listing.operations for value in operation.outputs}
        self.consumers: dict[Value, list[FlatOperation]] = defaultdict(list)
        for operation in listing.operations:
            for value in operation.inputs:
                self.consumers[value].append(operation)

    def sorted(self, operations: Iterable[FlatOperation]) -> list[FlatOperation]:
        return sorted(operations, key=self.order.__getitem__)

    def with_those_between(self, members: Collection[FlatOperation]) -> list[FlatOperation]:
        """`members`, and each operation that both depends on one and is needed by one, in order."""
        positions = [self.order[member] for member in members]
        derived: set[Value | None] = set()
        dependent = []
        for operation in self.operations[min(positions) : max(positions) + 1]:
            if operation in members or not derived.isdisjoint(links_into(operation)):
                derived.update(links_out_of(operation))
                dependent.append(operation)
        needed: set[Value | None] = set()
        found = []
        for operation in reversed(dependent):
            if operation in members or not needed.isdisjoint(links_out_of(operation)):
                needed.update(links_into(operation))
                found.append(operation)
        return found[::-1]

    def results_of(self, members: Collection[FlatOperation]) -> list[Value]:
        """The values that `members` make for other operations, or for the listing's outputs."""
        inside = set(members)
        made = [value for member in members for value in member.outputs]
        return [value for value in made if value in self.outputs or not inside.issuperset(self.consumers[value])]


def links_into(operation: FlatOperation) -> list[Value | None]:
    """Its operands. None stands for the effects before it, which it must follow if it has any itself."""
    if operation.eqn.effects:
        return [*operation.inputs, None]
    return [*operation.inputs]


def links_out_of(operation: FlatOperation) -> list[Value | None]:
    if operation.eqn.effects:
        return [*operation.outputs, None]
    return [*operation.outputs]


def find_regions(listing: Listing) -> list[Region]:
    """The regions in the order of their first matmuls. No two share an operation."""
    regions: dict[Region, None] = {}
    region_of: dict[Value, Region] = {}
    for operation in listing.operations:
        touched = [region_of[value] for value in operation.inputs if value in region_of]
        touched = [region for region in dict.fromkeys(touched) if not region.stays_large]
        if _growth(operation) >= _MIN_GROWTH and not is_rewritten(operation):
            touched.append(Region(operation))
            regions[touched[-1]] = None
        if not touched:
            continue

        region = max(touched, key=lambda region: region.size)
        is_matmul = operation.name in MATMULS
        for other in touched:
            if other is region:
                continue
            if is_matmul or not region.is_large(other.start.outputs[0]):
                other.stays_large = True
                continue
            region.operations |= other.operations
            region.large |= other.large
            region_of.update(dict.fromkeys(other.large, region))
            del regions[other]
        large = list(filter(region.is_large, operation.outputs))
        if is_matmul and large and operation is not region.start:
            region.stays_large = True
        region.operations.add(operation)
        region.large.update(large)
        region_of.update(dict.fromkeys(large, region))
    return list(_candidates(regions))


def _candidates(regions: Iterable[Region]) -> Iterator[Region]:
    for region in regions:
        least = _GROWTH_WITH_SOFTMAX if region.has_softmax() else _GROWTH_WITHOUT_SOFTMAX
        if not region.stays_large and region.size > least * max(map(size_of, region.start.inputs)):
            yield region


def _growth(operation: FlatOperation) -> float:
    if operation.name != "dot_general" or not all(map(is_float, operation.inputs)):
        return 0
    smaller = min(map(size_of, operation.inputs))
    if not smaller:
        return 0
    return size_of(operation.outputs[0]) / smaller
