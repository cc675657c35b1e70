"""Computing a state's new leaves from the weights that were read, where its maker derives them from the weights.

An average of the weights is such a leaf, and so is a schedule-free optimizer's state. Derived from the maker's own
random weights, it would ruin the ones that were read.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, safe_compile
from perfkit.checkpoint._optimizers import optax_states
from perfkit.checkpoint._outline import StateOutline
from perfkit.checkpoint._templates import EvaluatedLike
from perfkit.distributed import put_arrays, using_mesh
from perfkit.errors import CheckpointMismatchError
from perfkit.memory import FlatOperation, Value, derived_from, listing_of, needed_for, run
from perfkit.state import path_names

_PLACEMENTS = ("device_put", "reshard", "sharding_constraint")
_CAST = "convert_element_type"


class Derivation:
    """The missing leaves that follow from weights. Leaves go by their index in the maker's template.

    Attributes:
        indices: Those of the leaves that it derives.
    """

    def __init__(self, maker: EvaluatedLike, present: Collection[int], missing: Collection[int]) -> None:
        """Raises `CheckpointMismatchError` if a missing leaf could follow from either of two that are present."""
        self._maker = maker
        self._operations, values = _dataflow_of(maker) if missing else ([], {})
        self._producers = {value: operation for operation in self._operations for value in operation.outputs}
        outline = StateOutline(maker.template.graph)
        weights = [index for index in _outside_optimizers(outline) if index in present and index in values]
        owners = self._owners({index: values[index] for index in weights if _is_float(values[index])})

        following = derived_from(self._operations, owners)
        unplaced = {index: self._before_placement(values[index]) for index in missing if index in values}
        self._wanted = {index: value for index, value in unplaced.items() if value in following}
        self.indices = self._wanted.keys()

        self._needed = needed_for(self._operations, self._wanted.values(), owners)
        read = {*self._wanted.values(), *(value for operation in self._needed for value in operation.inputs)}
        self._sources = {value: _only(indices, outline) for value, indices in owners.items() if value in read}

    def traced(self, leaves: Mapping[int, Any] | Sequence[Any]) -> dict[int, Any]:
        """The derived leaves, given the present ones, as operations of the running trace."""
        given = {value: leaves[index].astype(value.aval.dtype) for value, index in self._sources.items()}
        return dict(zip(self._wanted, run(self._needed, given, list(self._wanted.values())), strict=True))

    def computed(self, leaves: Mapping[int, Any] | Sequence[Any], shardings: Mapping[int, Any]) -> dict[int, Any]:
        """The same by one program, and placed as `shardings` says for each."""
        if not self._wanted:
            return {}
        mesh = self._maker.traced_mesh
        weights = {index: leaves[index] for index in self._sources.values()}
        if mesh != self._maker.mesh:
            for index, weight in weights.items():
                weights[index] = arrays.on_equal_sharding(weight, weight.sharding.update(mesh=mesh))
        with using_mesh(mesh):
            made = safe_compile.safe_jit(self.traced)(weights)
        return dict(zip(made, put_arrays(list(made.values()), [shardings[index] for index in made]), strict=True))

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

    def _before_placement(self, value: Value) -> Value:
        while (earlier := self._operand(value, _PLACEMENTS)) is not None:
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
            values[index] = by_identity.setdefault(id(leaf), Value(jax.typeof(leaf)))
    return operations, values


def _only(indices: Sequence[int], outline: StateOutline) -> int:
    if len(indices) == 1:
        return indices[0]
    first, second, *_ = [address for address, node in outline.slots if node.part.position in indices]
    raise CheckpointMismatchError(
        f"A new leaf is made from an array that begins as both {first} and {second}, so it could follow either. "
        "Nothing was restored. Where the state is made, give the one that it should not follow a `jnp.copy`."
    )


def _is_float(value: Value) -> bool:
    return jax.dtypes.issubdtype(value.aval.dtype, np.inexact)


def _outside_optimizers(outline: StateOutline) -> list[int]:
    """The leaves that are in no Optax state. Those in one may begin as the same zeros."""
    states = {state.path for state in optax_states(outline)}
    found = []
    for _, node in outline.slots:
        path = path_names(node.path)
        if not any(path[:length] in states for length in range(len(path))):
            found.append(node.part.position)
    return found
