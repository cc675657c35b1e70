"""Keeping donation from destroying an array that someone still needs."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

import jax

from perfkit._compat import arrays as compat
from perfkit._compat import memory
from perfkit.step import _exposure

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(positions: Sequence[int]) -> Picker:
    """Like `itemgetter`, but always gives a tuple."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: tuple([items[n] for n in positions])


def _reference_counts(picked: Sequence[Any]) -> Iterable[int]:
    return map(sys.getrefcount, picked)


SOLE_OWNER = memory.SOLE_OWNER + 1  # What a picked item shows, as it is in a list and in the picked tuple.
_SMALL_BYTES = 16 * 2**20


def are_small(arrays: list[Any], positions: Iterable[int]) -> bool:
    """Whether to copy these arrays rather than search every array of the process for aliases of them."""
    return sum(getattr(arrays[position], "nbytes", 0) for position in positions) <= _SMALL_BYTES


def shared_variables(arrays: list[Any], positions: Sequence[int], pick: Picker, *, are_on_loan: bool) -> list[int]:
    """Of the arrays of variables, those that a clone, a snapshot or a second argument holds too."""
    usual = SOLE_OWNER - are_on_loan  # Then their variables do not hold them.
    if max(_reference_counts(pick(arrays))) <= usual:
        return []
    counts = list(_reference_counts(pick(arrays)))
    return [position for position, count in zip(positions, counts, strict=True) if count > usual]


def copy_repeated(arrays: list[Any], positions: Sequence[int], captured: Collection[int]) -> None:
    """Copy the arrays that are passed twice, or that the function also closes over (`captured`, by id)."""
    ids = set(memoryview(memory.identities(arrays)).cast("P"))
    if len(ids) < len(arrays) or (captured and not ids.isdisjoint(captured)):
        counts = Counter([*map(id, arrays), *captured])
        copy(arrays, [position for position in positions if counts[id(arrays[position])] > 1])


def copy_aliased(arrays: list[Any], protected: Sequence[int], given_up: Sequence[int]) -> bool:
    """Copy the arrays whose buffers another array object uses, as after `device_put`. Says if there were any.

    For those that the caller has `given_up`, only the other inputs count. For the `protected` ones, this goes through
    every array of the process. It also waits for the inputs to be computed, so it is not for every call.
    """
    if not protected and not given_up:
        return False
    inputs = {id(array): array for array in map(compat.physical, arrays) if _is_live(array)}
    jax.block_until_ready(list(inputs.values()))
    addresses = {key: compat.buffer_addresses(array) for key, array in inputs.items()}
    among_inputs = Counter(address for found in addresses.values() for address in found)
    own = {*inputs, *(key for array in inputs.values() for key in _unshared_parts(array))}
    others = [other for other in (jax.live_arrays() if protected else ()) if id(other) not in own]
    # Asking for an address waits for the array. One that is still being computed is no alias, unless it is marked.
    others = [other for other in others if other.is_ready() or id(other) in _exposure.marked]
    elsewhere = {address for other in others for address in compat.buffer_addresses(other)}

    def is_aliased(position: int, outside: Collection[int]) -> bool:
        found = addresses.get(id(arrays[position]), ())
        return any(among_inputs[address] > 1 or address in outside for address in found) and arrays[position].size > 0

    aliased = [n for n in protected if is_aliased(n, elsewhere)] + [n for n in given_up if is_aliased(n, ())]
    copy(arrays, aliased)
    for position in protected:  # Each is now alone on its buffers.
        _exposure.marked.pop(id(arrays[position]), None)
    return bool(aliased)


def _unshared_parts(array: Any) -> list[int]:
    """The ids of the shards that only `array` holds."""
    parts = compat.objects_within(array)
    counts = list(_reference_counts(parts))
    return [id(part) for part, count in zip(parts, counts, strict=True) if count <= memory.SOLE_OWNER]


def _is_live(array: Any) -> bool:
    return type(array) is compat.ConcreteArray and not array.is_deleted()


def copy(arrays: list[Any], positions: Iterable[int]) -> int:
    """Put copies in their places, so that the executable consumes those. Returns how many it made."""
    live = [n for n in positions if isinstance(arrays[n], jax.Array) and not arrays[n].is_deleted()]
    for position, bits in zip(live, compat.copies([compat.physical(arrays[n]) for n in live]), strict=True):
        original = arrays[position]
        arrays[position] = compat.wrap_keys(bits, original.dtype) if compat.is_key(original) else bits
    return len(live)
