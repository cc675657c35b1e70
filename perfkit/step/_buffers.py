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
    """What an array shows when only its variable and the list of inputs hold it. Python versions differ."""
    variable = [object()]
    inputs = [variable[0]]
    return max(_reference_counts(picker([0])(inputs)))


_SOLE_OWNER = _count_for_sole_owner()


def copy_shared_variables(arrays: list[Any], positions: Sequence[int], pick: Picker) -> None:
    """Copy the arrays that a clone, a snapshot or a second argument holds too."""
    if sum(_reference_counts(pick(arrays))) > _SOLE_OWNER * len(positions):
        counts = list(_reference_counts(pick(arrays)))
        _copy(arrays, [position for position, count in zip(positions, counts, strict=True) if count > _SOLE_OWNER])


def copy_repeated(arrays: list[Any], positions: Sequence[int], captured: Collection[int]) -> None:
    """Copy the arrays that are passed twice, or that the function also closes over (`captured`, by id)."""
    ids = set(memoryview(memory.identities(arrays)).cast("P"))
    if len(ids) < len(arrays) or (captured and not ids.isdisjoint(captured)):
        counts = Counter([*map(id, arrays), *captured])
        _copy(arrays, [position for position in positions if counts[id(arrays[position])] > 1])


def copy_aliased(arrays: list[Any], variables: Sequence[int], plain: Sequence[int]) -> bool:
    """Copy the arrays whose buffers another array object uses, as after `device_put`. Says if there were any.

    This waits for the arrays to be computed, so it is for state that is new to a function.
    """
    if not variables and not plain:
        return False
    inputs = {id(array): array for array in map(compat.physical, arrays) if _is_live(array)}
    shards = {key: compat.shards(array) for key, array in inputs.items()}
    addresses = {key: [shard.unsafe_buffer_pointer() for shard in found] for key, found in shards.items()}
    among_inputs = Counter(address for found in addresses.values() for address in found)
    own = {*inputs, *(id(shard) for found in shards.values() for shard in found)}
    others = [other for other in (jax.live_arrays() if variables else ()) if id(other) not in own]
    elsewhere = {address for other in others if other.is_ready() for address in compat.buffer_addresses(other)}

    def is_aliased(position: int, outside: Collection[int]) -> bool:
        found = addresses.get(id(arrays[position]), ())
        return any(among_inputs[address] > 1 or address in outside for address in found) and arrays[position].size > 0

    aliased = [n for n in variables if is_aliased(n, elsewhere)] + [n for n in plain if is_aliased(n, ())]
    _copy(arrays, aliased)
    return bool(aliased)


def _is_live(array: Any) -> bool:
    return type(array) is compat.ConcreteArray and not array.is_deleted()


def _copy(arrays: list[Any], positions: Iterable[int]) -> None:
    for position in positions:
        if isinstance(array := arrays[position], jax.Array) and not array.is_deleted():
            (bits,) = compat.copies([compat.physical(array)])
            arrays[position] = compat.wrap_keys(bits, array.dtype) if compat.is_key(array) else bits
