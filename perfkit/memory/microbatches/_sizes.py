"""Showing that a loss runs the same code for any number of rows.

Python code can read `len(x)`, and only its traces at two sizes show what it did with that. They are the same code if
they have the same operations on the same operands, and differ only in the length of the axis that holds the rows and
in constants that the whole batch's will replace.
"""

import enum
from typing import Any

import numpy as np

from perfkit._compat import jaxprs
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Listing, Value, is_on_host
from perfkit.memory.microbatches import _backward_rules, _independence
from perfkit.memory.microbatches._facts import is_float, shape_of

# JAX leaves some of these out for a single row. What they did shows in the shapes that the next operation takes.
_ONLY_SHAPE = ("broadcast_in_dim", "reshape", "squeeze")
# These parameters show in the shapes too, or change no value.
_SIZE_PARAMETERS = frozenset("length limit_indices out_sharding shape sharding sizes slice_sizes".split())


class _Place(enum.Enum):
    """Where a constant is, which decides whether it may depend on the number of rows."""

    LOSS = enum.auto()  # The whole batch's value replaces it.
    BODY = enum.auto()  # In a loop or a branch it stays. The analysis corrects the result for a factor only.
    RULE = enum.auto()  # In a backward rule nothing corrects it.


def first_difference(large: Listing, small: Listing, factor: int, weights: list[int]) -> str | None:
    """Where a trace for `factor` times the rows of another one runs other code, or None.

    `weights` are the positions of the inputs that are differentiated.
    """
    return _Comparison(large, small, factor, _Place.LOSS).first_difference([large.inputs[n] for n in weights])


class _Comparison:
    """Walks two listings side by side."""

    def __init__(self, large: Listing, small: Listing, factor: int, place: _Place) -> None:
        self._large = large
        self._small = small
        self._factor = factor
        self._place = place
        self._counterparts = dict(zip(large.inputs, small.inputs, strict=False))
        self._unshaped: dict[Value, Value] = {}  # For the result of a change of shape, what it was made from.
        self._sizes: set[Value] = set()  # Values of the large listing that are made of differing constants alone.

    def first_difference(self, weights: list[Value]) -> str | None:
        """`weights` are the inputs of the large listing that are differentiated."""
        ours = self._computations(self._large)
        theirs = self._computations(self._small)
        with_weights = _operations.derived_from(self._large.operations, weights)
        for large, small in zip(ours, theirs, strict=False):
            is_varied = [value in with_weights and is_float(value) for value in large.inputs]
            if not self._is_same_operation(large, small):
                return small.describe()
            difference = self._in_bodies(large, small, any(is_varied)) or self._in_rule(large, small, is_varied)
            if difference:
                return difference
            self._counterparts.update(zip(large.outputs, small.outputs, strict=True))
        unmatched = ours[len(theirs) :] + theirs[len(ours) :]
        if unmatched:
            return unmatched[0].describe()
        if not self._are_same(self._large.outputs, self._small.outputs, may_differ=self._place is _Place.LOSS):
            return "its results"
        return None

    def _computations(self, listing: Listing) -> list[FlatOperation]:
        """The operations but for those that only change a shape."""
        found = []
        for operation in listing.operations:
            transposes = operation.name == "reshape" and operation.eqn.params["dimensions"] is not None
            if operation.name in _ONLY_SHAPE and not transposes:
                self._unshaped[operation.outputs[0]] = self._source(operation.inputs[0])
            else:
                found.append(operation)
        return found

    def _source(self, value: Value) -> Value:
        return self._unshaped.get(value, value)

    def _is_same_operation(self, large: FlatOperation, small: FlatOperation) -> bool:
        if large.name != small.name or len(large.outputs) != len(small.outputs):
            return False
        if not all(map(self._is_same_type, large.outputs, small.outputs)):
            return False
        is_factor = large.name in ("mul", "div") and is_float(large.outputs[0])
        may_differ = self._place is _Place.LOSS or (self._place is _Place.BODY and is_factor)
        if not self._are_same(large.inputs, small.inputs, may_differ=may_differ):
            return False

        sources = list(map(self._source, large.inputs))
        sizes = [value for value in sources if value in self._sizes]
        if jaxprs.inner_jaxprs(large.eqn) and not all(map(is_float, sizes)):  # A body keeps its own integers.
            return False
        if sizes and all(value in self._sizes or value.constant is not None for value in sources):
            self._sizes.update(large.outputs)
        return _settings(large) == _settings(small)

    def _are_same(self, large: list[Value], small: list[Value], *, may_differ: bool) -> bool:
        """Whether these operands correspond. With `may_differ`, constants among them may have other values."""
        if len(large) != len(small) or not all(map(self._is_same_type, large, small)):
            return False
        for ours, theirs in zip(map(self._source, large), map(self._source, small), strict=True):
            if ours.constant is None or theirs.constant is None:
                if self._counterparts.get(ours) is not theirs:
                    return False
            elif not _is_same_constant(ours.constant, theirs.constant):
                if not (may_differ and is_on_host(ours.constant) and is_on_host(theirs.constant)):
                    return False
                self._sizes.add(ours)
        return True

    def _is_same_type(self, large: Value, small: Value) -> bool:
        ours = shape_of(large)
        theirs = shape_of(small)
        if getattr(large.aval, "dtype", None) != getattr(small.aval, "dtype", None) or len(ours) != len(theirs):
            return False
        grown = [(size, other) for size, other in zip(ours, theirs, strict=True) if size != other]
        return len(grown) <= 1 and all(size == other * self._factor for size, other in grown)

    def _in_bodies(self, large: FlatOperation, small: FlatOperation, is_varied: bool) -> str | None:
        ours = _bodies(large)
        theirs = _bodies(small)
        if len(ours) != len(theirs):
            return small.describe()
        place = _Place.BODY
        if self._place is _Place.RULE:
            place = _Place.RULE
        for body, other in zip(ours, theirs, strict=True):
            weights = []
            if is_varied and not _independence.is_trusted(large):
                weights = body.inputs
            difference = _Comparison(body, other, self._factor, place).first_difference(weights)
            if difference:
                return difference
        return None

    def _in_rule(self, large: FlatOperation, small: FlatOperation, is_varied: list[bool]) -> str | None:
        chosen = [n for n, varies in enumerate(is_varied) if varies and n >= large.eqn.params.get("num_consts", 0)]
        if not chosen or not _backward_rules.has_own_rule(large) or _independence.is_trusted(large):
            return None
        ours = _backward_rules.backward_listing(large, chosen)
        theirs = _backward_rules.backward_listing(small, chosen)
        difference = _Comparison(ours, theirs, self._factor, _Place.RULE).first_difference([])
        if difference:
            return f"the backward rule of {small.describe()}"
        return None


def _bodies(operation: FlatOperation) -> list[Listing]:
    return [_operations.listing_of(body, opens_remat=True) for body in jaxprs.closed_inner_jaxprs(operation.eqn)]


def _settings(operation: FlatOperation) -> dict[str, Any]:
    """The parameters that must be equal at every size."""
    settings = jaxprs.plain_parameters(operation.eqn)
    return {name: setting for name, setting in settings.items() if name not in _SIZE_PARAMETERS}


def _is_same_constant(large: Any, small: Any) -> bool:
    if large is small:
        return True
    return is_on_host(large) and is_on_host(small) and np.asarray(large).tobytes() == np.asarray(small).tobytes()
