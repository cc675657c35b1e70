"""Keeping donation from destroying an array that someone still needs."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

import jax

from perfkit._compat import arrays as compat
from perfkit._compat import memory

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(positions: Sequence[int]) -> Picker:
    """Like `itemgetter`, but always gives a tuple."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: tuple([items[n] for n in positions])


def _reference_counts(picked: tuple[Any, ...]) -> Iterable[int]:
    return map(sys.getrefcount, picked)


def _count_for_sole_owner() -> int:
    """What a picked item shows when only its list and one owner hold it. Python versions differ."""
    owner = [object()]
    listed = [owner[0]]
    return max(_reference_counts(picker([0])(listed)))


SOLE_OWNER = _count_for_sole_owner()


def shared_variables(arrays: list[Any], positions: Sequence[int], pick: Picker, *, are_on_loan: bool) -> list[int]:
    """Of the arrays of variables, those that a clone, a snapshot or a second argument holds too."""
    usual = SOLE_OWNER - are_on_loan  # Then their variables do not hold them.
    if sum(_reference_counts(pick(arrays))) == usual * len(positions):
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
    every array of the process. It also waits for the inputs to be computed, so it is for state that is new to a step.
    """
    if not protected and not given_up:
        return False
    inputs = {id(array): array for array in map(compat.physical, arrays) if _is_live(array)}
    shards = {key: compat.shards(array) for key, array in inputs.items()}
    addresses = {key: [shard.unsafe_buffer_pointer() for shard in found] for key, found in shards.items()}
    among_inputs = Counter(address for found in addresses.values() for address in found)
    own = {*inputs, *(id(shard) for found in shards.values() for shard in found)}
    others = [other for other in (jax.live_arrays() if protected else ()) if id(other) not in own]
    elsewhere = {address for other in others if other.is_ready() for address in compat.buffer_addresses(other)}

    def is_aliased(position: int, outside: Collection[int]) -> bool:
        found = addresses.get(id(arrays[position]), ())
        return any(among_inputs[address] > 1 or address in outside for address in found) and arrays[position].size > 0

    aliased = [n for n in protected if is_aliased(n, elsewhere)] + [n for n in given_up if is_aliased(n, ())]
    copy(arrays, aliased)
    return bool(aliased)


def _is_live(array: Any) -> bool:
    return type(array) is compat.ConcreteArray and not array.is_deleted()


def copy(arrays: list[Any], positions: Iterable[int]) -> int:
    """Put copies in their places, so that the executable consumes those. Returns how many it made."""
    live = [n for n in positions if isinstance(arrays[n], jax.Array) and not arrays[n].is_deleted()]
    for position, bits in zip(live, compat.copies([compat.physical(arrays[n]) for n in live]), strict=True):
        original = arrays[position]
        arrays[position] = compat.wrap_keys(bits, original.dtype) if compat.is_key(original) else bits
    return len(live)
