"""Storing where each rank's loaders are, and moving a restored state's loaders there.

A position is a literal leaf in the item's notes: a list with one JSON text for each rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from perfkit._text import size, summary
from perfkit.checkpoint._layout import Slots
from perfkit.checkpoint._peers import Peers
from perfkit.checkpoint._tagged import dump_place, load_place
from perfkit.errors import CheckpointMismatchError, RankError
from perfkit.state import Position

MAX_PLACE_BYTES = 2**24


class Move(NamedTuple):
    """A loader of a restored state, and the place that it has yet to be moved to."""

    label: str
    position: Position
    place: str  # This rank's, as JSON.

    def apply(self) -> None:
        """Move the loader. Raises `CheckpointMismatchError` if it refuses the place."""
        try:
            self.position.set(load_place(self.place))
        except (ValueError, TypeError, LookupError) as error:
            raise CheckpointMismatchError(
                f"{self.label} refuses the position that was saved ({summary(error)}). Build the loader as it was "
                "saved. To start other data from its beginning, give it another key in the state and pass partial=True."
            ) from error


def gather_places(leaves: Sequence[Any], slots: Slots, peers: Peers) -> dict[int, list[str]]:
    """Every rank's place for each `Position` among `leaves`. Every rank calls it."""
    indices = {label: index for label, index in slots.values() if isinstance(leaves[index], Position)}
    by_rank = peers.gather({label: _encode(leaves[index], label) for label, index in indices.items()})
    if any(own.keys() != indices.keys() for own in by_rank):
        raise RankError(f"The ranks save different loaders: {[list(own) for own in by_rank]}. Nothing was saved.")
    return {index: [own[label] for own in by_rank] for label, index in indices.items()}


def _encode(position: Position, label: str) -> str:
    text = dump_place(position.get(), label)
    if len(text) > MAX_PLACE_BYTES:
        raise ValueError(
            f"The position of {label} takes {size(len(text))} as JSON, and at most {size(MAX_PLACE_BYTES)} can be "
            "saved. Have the loader describe its place by a seed and an index."
        )
    return text
