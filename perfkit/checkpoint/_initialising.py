"""Making the leaves that a partial restore does not find in its step.

`init` may derive a leaf from the weights, as it does an average of them or a schedule-free optimizer's state. Derived
from `init`'s own random weights, such a leaf would ruin the restored ones. So it is computed from those instead.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays, safe_compile
from perfkit.checkpoint._matching import Match, Mismatch
from perfkit.checkpoint._optimizers import optax_states
from perfkit.checkpoint._outline import StateOutline
from perfkit.checkpoint._templates import EvaluatedLike, initial_leaves
from perfkit.distributed import put_arrays, using_mesh
from perfkit.memory import Value, derived_from, listing_of, needed_for, run
from perfkit.state import path_names


class Initialiser:
    """Makes the missing leaves of a state as `maker` would. Leaves go by their index in that state's template."""

    def __init__(self, maker: EvaluatedLike, outline: StateOutline, match: Match, shardings: Sequence[Any]) -> None:
        """Raises `Mismatch` if `maker` has no value for one."""
        self._maker = maker
        self._shardings = shardings
        own = {address: node.part.position for address, node in StateOutline(maker.template.graph).slots}
        addresses = {node.part.position: address for address, node in outline.slots}
        lacking = [
            addresses[n] for n in match.missing if addresses[n] not in own or maker.is_abstract(own[addresses[n]])
        ]
        if lacking:
            problems = [f"{address}: not in the checkpoint, and with no initial value here" for address in lacking]
            raise Mismatch(problems, "Pass a function that makes the state, or a real state.")

        # From an index in the state to the one in the maker's template.
        self._missing = {n: own[addresses[n]] for n in match.missing}
        self._weights = {
            n: own[addresses[n]] for n in _outside_optimizers(outline) & match.pairs.keys() if addresses[n] in own
        }
        self._find_derived()

    def independent_leaves(self) -> dict[int, Any]:
        """The missing leaves that owe nothing to a restored weight."""
        indices = {n: own for n, own in self._missing.items() if n not in self._derived}
        wanted = {}
        for n, own in indices.items():
            is_on_host = isinstance(self._maker.template.leaves[own], np.ndarray | np.generic)
            wanted[own] = None if is_on_host else self._shardings[n]
        made = initial_leaves(self._maker, wanted)
        return {n: made[own] for n, own in indices.items()}

    def derived_leaves(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """The other ones, from the state's restored `leaves`."""
        if not self._derived:
            return {}
        wanted = list(self._derived.values())
        operations = needed_for(self._operations, wanted, self._sources)
        read = {*wanted, *(value for operation in operations for value in operation.inputs)}
        sources = {value: leaves[n] for value, n in self._sources.items() if value in read}

        def derive(weights: list[Any]) -> list[Any]:
            given = {value: weight.astype(value.aval.dtype) for value, weight in zip(sources, weights, strict=True)}
            return run(operations, given, wanted)

        mesh = self._maker.traced_mesh
        weights = list(sources.values())
        if mesh != self._maker.mesh:
            weights = [arrays.on_equal_sharding(weight, weight.sharding.update(mesh=mesh)) for weight in weights]
        with using_mesh(mesh):
            made = safe_compile.safe_jit(derive)(weights)
        return dict(zip(self._derived, put_arrays(made, [self._shardings[n] for n in self._derived]), strict=True))

    def _find_derived(self) -> None:
        """Find the values of the maker's trace that are restored weights, and the missing leaves that follow."""
        recipe = self._maker.recipe
        values: dict[int, Value] = {}
        self._operations = []
        if recipe.positions:
            listing = listing_of(recipe.jaxpr, opens_remat=False)
            self._operations = listing.operations
            values = dict(zip(recipe.positions, listing.outputs, strict=True))
        # Of real arrays, it is known only if two are the same one.
        by_identity: dict[int, Value] = {}
        for own, leaf in enumerate(recipe.template.leaves):
            if type(leaf) is arrays.ConcreteArray:
                values[own] = by_identity.setdefault(id(leaf), Value(jax.typeof(leaf)))

        leaves = recipe.template.leaves
        self._sources = {values[own]: n for n, own in self._weights.items() if own in values and _is_float(leaves[own])}
        following = derived_from(self._operations, self._sources)
        self._derived = {n: values[own] for n, own in self._missing.items() if values.get(own) in following}


def _is_float(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _outside_optimizers(outline: StateOutline) -> set[int]:
    """The leaves that are in no Optax state. Those in one may begin as the same zeros."""
    states = {state.path for state in optax_states(outline)}
    found = set()
    for _, node in outline.slots:
        path = path_names(node.path)
        if not any(path[:length] in states for length in range(len(path))):
            found.add(node.part.position)
    return found
