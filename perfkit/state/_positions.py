"""Objects that know their place in a stream of data, such as a loader's iterator or a NumPy `Generator`.

A checkpoint cannot rebuild such an object. It stores the place, and a restore moves the object that `init` made there.
"""

import copy
from typing import Any

import numpy as np

_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def has_position(value: Any) -> bool:
    """Whether a `Position` can be made of `value`."""
    return isinstance(value, np.random.Generator) or _protocol_of(value) is not None


def _protocol_of(value: Any) -> tuple[str, str] | None:
    for names in _PROTOCOLS:
        if all(callable(getattr(type(value), name, None)) for name in names):
            return names
    return None


class Position:
    """Reads and moves the place of `holder`. Among a template's leaves, it stands for that object."""

    def __init__(self, holder: Any, *, is_in_a_module: bool = False) -> None:
        self.holder = holder
        self.is_in_a_module = is_in_a_module

    @property
    def can_be_copied(self) -> bool:
        """A generator can. A loader cannot: it has threads and files, and its data may be larger than the memory."""
        return isinstance(self.holder, np.random.Generator | np.random.RandomState)

    def apart(self) -> "Position":
        """The position of a copy, whose moves leave this holder alone."""
        return Position(copy.deepcopy(self.holder))

    def get(self) -> Any:
        """The holder's description of its place. It may change as the holder goes on."""
        protocol = _protocol_of(self.holder)
        if protocol is None:
            bits = self.holder.bit_generator
            return {"bits": bits.state, "spawned": _spawned(bits)}
        return getattr(self.holder, protocol[0])()

    def set(self, place: Any) -> None:
        """Move the holder to a place that `get` gave."""
        protocol = _protocol_of(self.holder)
        if protocol is not None:
            getattr(self.holder, protocol[1])(place)
            return
        bits = self.holder.bit_generator
        bits.state = place["bits"]
        for _ in range(_spawned(bits), place["spawned"]):  # Or `spawn` would give the same children again.
            bits.seed_seq.spawn(1)


def _spawned(bits: np.random.BitGenerator) -> int:
    return getattr(bits.seed_seq, "n_children_spawned", 0)
