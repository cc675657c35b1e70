"""Making the leaves that a partial restore does not find in its step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perfkit.checkpoint._deriving import Derivation
from perfkit.checkpoint._matching import Match, Mismatch
from perfkit.checkpoint._outline import StateOutline
from perfkit.checkpoint._templates import EvaluatedLike, initial_leaves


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
        self._present = {n: own[addresses[n]] for n in match.pairs if addresses[n] in own}
        self._derivation = Derivation(maker, set(self._present.values()), list(self._missing.values()))

    def independent_leaves(self) -> dict[int, Any]:
        """The missing leaves that owe nothing to a restored weight."""
        indices = {n: own for n, own in self._missing.items() if own not in self._derivation.indices}
        wanted = {}
        for n, own in indices.items():
            is_on_host = isinstance(self._maker.template.leaves[own], np.ndarray | np.generic)
            wanted[own] = None if is_on_host else self._shardings[n]
        made = initial_leaves(self._maker, wanted)
        return {n: made[own] for n, own in indices.items()}

    def derived_leaves(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """The other ones, from the state's restored `leaves`."""
        present = {own: leaves[n] for n, own in self._present.items()}
        shardings = {own: self._shardings[n] for n, own in self._missing.items()}
        made = self._derivation.computed(present, shardings)
        return {n: made[own] for n, own in self._missing.items() if own in made}
