"""Matching a trace of the whole batch with one of a microbatch. What changes its shape between them holds rows."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from perfkit._compat import jaxprs
from perfkit.memory._operations import Listing, Operation, Value


@dataclass
class Pairing:
    """Each key is part of `whole`, and its value is the counterpart in `part`."""

    whole: Listing
    part: Listing
    count: int  # Of microbatches.
    operations: dict[Operation, Operation] = field(default_factory=dict)
    values: dict[Value, Value] = field(default_factory=dict)
    unrolled: set[Operation] = field(default_factory=set)  # From a Python loop over the rows.
    bodies: dict[Operation, list["Pairing"]] = field(default_factory=dict)  # Filled as they are needed.

    def row_axes(self, value: Value) -> tuple[int, ...] | None:
        """The axes that grow with the batch, or None if `value` has no counterpart."""
        if value not in self.values:
            return None
        whole = shape_of(value)
        part = shape_of(self.values[value])
        if len(whole) != len(part):  # An axis of one row was squeezed.
            return tuple(range(len(whole)))[:1]
        return tuple(axis for axis in range(len(whole)) if whole[axis] != part[axis])


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple(getattr(value.aval, "shape", ()))


def pair(whole: Listing, part: Listing, count: int) -> Pairing:
    pairing = Pairing(whole, part, count)
    if [operation.name for operation in whole.operations] == [operation.name for operation in part.operations]:
        pairing.operations.update(zip(whole.operations, part.operations, strict=True))
    else:
        # JAX leaves out some reshapes and broadcasts of a single row, and kernels choose their code by size.
        counterparts = _by_site(part)
        for site, operations in _by_site(whole).items():
            if len(operations) == len(counterparts[site]):
                pairing.operations.update(zip(operations, counterparts[site], strict=True))
            elif len(operations) >= count * max(len(counterparts[site]), 1):
                pairing.unrolled.update(operations)

    matches = pairing.operations.items()
    groups = [(whole.inputs, part.inputs)]
    groups += [(ours.outputs, theirs.outputs) for ours, theirs in matches]
    groups += [(ours.inputs, theirs.inputs) for ours, theirs in matches]
    groups += [(whole.outputs, part.outputs)]
    for ours, theirs in groups:
        if len(ours) == len(theirs):
            for value, counterpart in zip(ours, theirs, strict=True):
                pairing.values.setdefault(value, counterpart)
    return pairing


def _by_site(listing: Listing) -> dict[Hashable, list[Operation]]:
    found: dict[Hashable, list[Operation]] = defaultdict(list)
    for operation in listing.operations:
        site = tuple(jaxprs.call_site(eqn) for eqn in (*operation.callers, operation.eqn))
        found[operation.name, site].append(operation)
    return found
