"""Computing a state's new leaves from the weights that were read, where its maker derives them from the weights.

An average of the weights is such a leaf, and so is a schedule-free optimizer's state. Derived from the maker's own
random weights, it would ruin the ones that were read.

Unrelated leaves may begin as one array of zeros or ones, a *fill*. So a leaf follows a weight that begins as a fill
only if it is in an optimizer's state, or in a tree whose other leaves follow their weights.
"""

import collections
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays, safe_compile
from perfkit.checkpoint._optimizers import optax_states
from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.checkpoint._templates import EvaluatedLike
from perfkit.distributed import put_arrays, using_mesh
from perfkit.errors import CheckpointMismatchError
from perfkit.memory import FlatOperation, Value, listing_of, needed_for, run
from perfkit.state import path_names

_PLACEMENTS = ("device_put", "reshard", "sharding_constraint")
_CAST = "convert_element_type"
_KEEPING_VALUES = (*_PLACEMENTS, _CAST, "broadcast_in_dim", "copy")


class _Fill(NamedTuple):
    """A leaf that follows a weight which begins as a fill."""

    value: Value
    origin: Value  # The fill.
    weight: int


class Derivation:
    """The missing leaves that follow from weights. Leaves go by their index in the maker's template.

    Attributes:
        indices: Those of the leaves that it derives.
    """

    def __init__(self, maker: EvaluatedLike, present: Collection[int], missing: Collection[int]) -> None:
        """Raises `CheckpointMismatchError` if a missing leaf could follow from either of two that are present."""
        self._maker = maker
        self._operations, values = _dataflow_of(maker)
        self._producers = {value: operation for operation in self._operations for value in operation.outputs}
        outline = StateOutline(maker.template.graph)
        self._slots = {node.part.position: (address, path_names(node.path)) for address, node in outline.slots}
        outside = _outside_optimizers(outline)
        weights = [index for index in sorted(outside) if index in present and index in values]
        owners = self._owners({index: values[index] for index in weights if _is_float(values[index])})
        origins = self._origins(owners)

        unplaced = {index: self._behind(values[index], _PLACEMENTS) for index in missing if index in values}
        following = {index: origins[value] for index, value in unplaced.items() if value in origins}
        from_fills = {index: origin for index, origin in following.items() if self._is_fill(origin)}
        self._wanted = {index: unplaced[index] for index in following if index not in from_fills}
        self._needed = needed_for(self._operations, self._wanted.values(), owners)
        read = {*self._wanted.values(), *(value for operation in self._needed for value in operation.inputs)}
        self._sources = {value: self._only(indices) for value, indices in owners.items() if value in read}

        # Pairs of trees, such as `params` and `average`, in which a leaf of the second follows its twin in the first.
        mirrors = {self._roots(self._only(owners[following[index]]), index) for index in self._wanted}
        self._fills: dict[int, _Fill] = {}
        for index, origin in from_fills.items():
            candidates = [weight for weight in owners[origin] if self._roots(weight, index) in mirrors]
            if not candidates and index not in outside:
                candidates = owners[origin]
            if candidates:
                self._fills[index] = _Fill(unplaced[index], origin, self._only(candidates))
        self.indices = {*self._wanted, *self._fills}

        for index in sorted(unplaced.keys() - self.indices - outside):
            self._check_no_copy(index, values[index], weights)

    def traced(self, leaves: Mapping[int, Any] | Sequence[Any]) -> dict[int, Any]:
        """The derived leaves, given the present ones, as operations of the running trace."""
        given = {value: leaves[index].astype(value.aval.dtype) for value, index in self._sources.items()}
        made = dict(zip(self._wanted, run(self._needed, given, list(self._wanted.values())), strict=True))
        for index, (value, origin, weight) in self._fills.items():  # Each by itself, as one fill may be many weights.
            given = {origin: leaves[weight].astype(origin.aval.dtype)}
            (made[index],) = run(needed_for(self._operations, [value], given), given, [value])
        return made

    def computed(self, leaves: Mapping[int, Any] | Sequence[Any], shardings: Mapping[int, Any]) -> dict[int, Any]:
        """The same by one program, and placed as `shardings` says for each."""
        if not self.indices:
            return {}
        mesh = self._maker.traced_mesh
        read = [*self._sources.values(), *(fill.weight for fill in self._fills.values())]
        weights = {index: leaves[index] for index in read}
        if mesh != self._maker.mesh:
            for index, weight in weights.items():
                weights[index] = arrays.on_equal_sharding(weight, weight.sharding.update(mesh=mesh))
        with using_mesh(mesh):
            made = safe_compile.safe_jit(self.traced)(weights)
        return dict(zip(made, put_arrays(list(made.values()), [shardings[index] for index in made]), strict=True))

    def _check_no_copy(self, index: int, value: Value, weights: Sequence[int]) -> None:
        """A real state does not show how its arrays were made, and an optimizer would put its old weights back."""
        leaves = self._maker.template.leaves
        if type(leaves[index]) is not arrays.ConcreteArray or not _is_float(value) or self._is_fill(value):
            return
        numbers = _numbers_of(leaves[index])
        for weight in weights:
            other = leaves[weight]
            if type(other) is not arrays.ConcreteArray or other.shape != leaves[index].shape:
                continue
            if np.array_equal(_numbers_of(other).astype(numbers.dtype), numbers):
                raise CheckpointMismatchError(
                    f"{self._slots[index][0]} is a copy of the old {self._slots[weight][0]}, and would undo it. "
                    "Nothing was restored. Pass the function that makes the state, so that the copy can be made anew."
                )

    def _owners(self, weights: Mapping[int, Value]) -> dict[Value, list[int]]:
        """The weights that each value is, before or after they are placed. Those that are cast least often count."""
        by_casts: dict[Value, dict[int, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for index, weight in weights.items():
            casts = 0
            value: Value | None = weight
            while value is not None and _is_float(value):
                by_casts[value][casts].append(index)
                earlier = self._operand(value, (*_PLACEMENTS, _CAST))
                if earlier is not None and earlier.aval.dtype != value.aval.dtype:
                    casts += 1
                value = earlier
        return {value: found[min(found)] for value, found in by_casts.items()}

    def _origins(self, weights: Collection[Value]) -> dict[Value, Value]:
        """Map each value that depends on these weights to one of them. A weight that is no fill is preferred."""
        origins = {value: value for value in weights}
        is_fill = functools.cache(self._is_fill)  # It may read a whole array.
        for operation in self._operations:
            found = [origins[value] for value in operation.inputs if value in origins]
            if not found:
                continue
            origin = found[0] if len(found) == 1 else min(found, key=is_fill)
            for value in operation.outputs:
                origins.setdefault(value, origin)
        return origins

    def _is_fill(self, value: Value) -> bool:
        constant = self._behind(value, _KEEPING_VALUES).constant
        if constant is None or isinstance(constant, jax.core.Tracer):
            return False
        numbers = _numbers_of(constant)
        return bool((numbers == numbers[:1]).all())

    def _roots(self, weight: int, leaf: int) -> tuple[Names, Names]:
        """The paths of the two, without the end that they have in common."""
        first = self._slots[weight][1]
        second = self._slots[leaf][1]
        while first and second and first[-1] == second[-1]:
            first = first[:-1]
            second = second[:-1]
        return first, second

    def _only(self, weights: Sequence[int]) -> int:
        if len(weights) == 1:
            return weights[0]
        first, second = (self._slots[index][0] for index in weights[:2])
        raise CheckpointMismatchError(
            f"A new leaf is made from an array that begins as both {first} and {second}, so it could follow either. "
            "Nothing was restored. Where the state is made, give the one that it should not follow a `jnp.copy`."
        )

    def _behind(self, value: Value, names: Collection[str]) -> Value:
        """What it was before the operations of these names that made it."""
        while (earlier := self._operand(value, names)) is not None:
            value = earlier
        return value

    def _operand(self, value: Value, names: Collection[str]) -> Value | None:
        """The value that it was made of, if one of these operations made it."""
        operation = self._producers.get(value)
        if operation is None or operation.name not in names:
            return None
        return operation.inputs[operation.outputs.index(value)]


def _dataflow_of(maker: EvaluatedLike) -> tuple[list[FlatOperation], dict[int, Value]]:
    """The operations of the maker's trace, and the value of each of JAX's arrays among its leaves."""
    recipe = maker.recipe
    operations = []
    values: dict[int, Value] = {}
    if recipe.positions:
        listing = listing_of(recipe.jaxpr, opens_remat=False)
        operations = listing.operations
        values = dict(zip(recipe.positions, listing.outputs, strict=True))
    # Of real arrays, it is known only if two are the same one.
    by_identity: dict[int, Value] = {}
    for index, leaf in enumerate(recipe.template.leaves):
        if type(leaf) is arrays.ConcreteArray:
            values[index] = by_identity.setdefault(id(leaf), Value(jax.typeof(leaf), leaf))
    return operations, values


def _numbers_of(array: Any) -> np.ndarray:
    """Flat, and of an array on several devices only those on the first."""
    if isinstance(array, jax.Array):
        array = array.addressable_data(0)
    return np.asarray(array).ravel()


def _is_float(value: Value) -> bool:
    return jax.dtypes.issubdtype(value.aval.dtype, np.inexact)


def _outside_optimizers(outline: StateOutline) -> set[int]:
    """The leaves that are in no Optax state. Those in one may begin as the same zeros."""
    states = {state.path for state in optax_states(outline)}
    found = set()
    for _, node in outline.slots:
        path = path_names(node.path)
        if not any(path[:length] in states for length in range(len(path))):
            found.add(node.part.position)
    return found
