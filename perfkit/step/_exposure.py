"""Noticing the arrays whose buffers JAX may have handed out under a second array object.

`device_put` returns a new object on the same buffer if it can, and a shard is one too. Donation deletes these with the
original, and no reference count shows them. Searching every live array in each call would be too slow, so once a step
donates unasked, the functions that make such objects are wrapped to mark what they touch. One search finds
those that were made before.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from perfkit._compat import arrays as compat
from perfkit.cache import _stand_ins

marked: dict[int, weakref.ref[Any]] = {}  # By id, for as long as the array lives.
_patches = contextlib.ExitStack()


@functools.cache
def watch() -> None:
    for owner, name, wrap in compat.alias_makers():
        _patches.enter_context(_stand_ins.standing_in(owner, name, functools.partial(wrap, mark=_mark)))
    _mark_earlier_aliases()


def _mark_earlier_aliases() -> None:
    """A step searches for aliases of its first state only, but a second may be as old, like two copies of one base."""
    addresses = []
    for array in jax.live_arrays():
        if not array.is_ready():  # Asking for its address would wait for it.
            _mark(array)
        elif array.size:
            addresses.append((array, compat.buffer_addresses(array)))
    users = Counter(address for _, found in addresses for address in found)
    for array, found in addresses:
        if any(users[address] > 1 for address in found):
            _mark(array)


def _mark(array: Any) -> None:
    key = id(array)
    if key not in marked:
        marked[key] = weakref.ref(array, functools.partial(marked.pop, key))


def among(arrays: Sequence[Any]) -> set[int]:
    """The positions of the marked ones."""
    if marked.keys().isdisjoint(map(id, arrays)):
        return set()
    return {position for position, array in enumerate(arrays) if id(array) in marked}
