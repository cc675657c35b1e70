"""Keeping donation from destroying an array that someone still needs, by donating a copy of it instead.

An array can have a second owner in three ways, and each has a part of this file:

- Another array object is on the same buffer, as after `device_put` or reading a shard. No reference count shows that,
  and searching every live array in each call would be too slow. So once a step donates unasked, the functions that make
  such objects are wrapped to mark what they touch as exposed. One search finds those that were made before.
- A clone or a second argument holds an NNX variable's array, which its reference count shows.
- The caller holds a part of a functional state under another name. `Snapshots` counts the references to the array and
  to every container that it is in.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

import jax

from perfkit._compat import arrays as compat
from perfkit._compat import memory
from perfkit._compat.call_sites import Caller
from perfkit._compat.pytrees import Registry
from perfkit.fingerprint import CodeOrigin, is_installed, origin_of_code, standing_in
from perfkit.state import Call, Ref, Slot, leaves_of
from perfkit.step._donation import slots_of_variables

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
SOLE_OWNER = memory.SOLE_OWNER + 1  # What a picked item shows, as it is in a list and in the picked tuple.
_SMALL_BYTES = 16 * 2**20
_ARGUMENT_DEPTH = 2  # Below the pair of positional and keyword arguments, and each of these.


exposed_ids: dict[int, weakref.ref[Any]] = {}  # By id, for as long as the array lives.
_patches = contextlib.ExitStack()


@functools.cache
def watch_exposure() -> None:
    """From now on, mark each array whose buffer JAX may hand out under a second object."""
    for owner, name, wrap in compat.alias_makers():
        _patches.enter_context(standing_in(owner, name, functools.partial(wrap, mark=_mark)))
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
    if key not in exposed_ids:
        exposed_ids[key] = weakref.ref(array, functools.partial(exposed_ids.pop, key))


def exposed_among(arrays: Sequence[Any]) -> set[int]:
    """The positions of the marked ones."""
    if exposed_ids.keys().isdisjoint(map(id, arrays)):
        return set()
    return {position for position, array in enumerate(arrays) if id(array) in exposed_ids}


def picker(positions: Sequence[int]) -> Picker:
    """Like `itemgetter`, but always gives a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple([items[n] for n in positions])


def _reference_counts(picked: Sequence[Any]) -> Iterable[int]:
    return map(sys.getrefcount, picked)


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
        copy_arrays(arrays, [position for position in positions if counts[id(arrays[position])] > 1])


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
    others = []
    if protected:
        others = [other for other in jax.live_arrays() if id(other) not in own]
    # Asking for an address waits for the array. One that is still being computed is no alias, unless it is marked.
    others = [other for other in others if other.is_ready() or id(other) in exposed_ids]
    elsewhere = {address for other in others for address in compat.buffer_addresses(other)}

    def is_aliased(position: int, outside: Collection[int]) -> bool:
        found = addresses.get(id(arrays[position]), ())
        return any(among_inputs[address] > 1 or address in outside for address in found) and arrays[position].size > 0

    aliased = [n for n in protected if is_aliased(n, elsewhere)] + [n for n in given_up if is_aliased(n, ())]
    copy_arrays(arrays, aliased)
    for position in protected:  # Each is now alone on its buffers.
        exposed_ids.pop(id(arrays[position]), None)
    return bool(aliased)


def _unshared_parts(array: Any) -> list[int]:
    """The ids of the shards that only `array` holds."""
    parts = compat.objects_within(array)
    counts = list(_reference_counts(parts))
    return [id(part) for part, count in zip(parts, counts, strict=True) if count <= memory.SOLE_OWNER]


def _is_live(array: Any) -> bool:
    return type(array) is compat.ConcreteArray and not array.is_deleted()


def copy_arrays(arrays: list[Any], positions: Iterable[int]) -> int:
    """Put copies in their places, so that the executable consumes those. Returns how many it made."""
    live = [n for n in positions if isinstance(arrays[n], jax.Array) and not arrays[n].is_deleted()]
    for position, bits in zip(live, compat.copies([compat.physical(arrays[n]) for n in live]), strict=True):
        original = arrays[position]
        arrays[position] = compat.wrap_keys(bits, original.dtype) if compat.is_key(original) else bits
    return len(live)


class Arguments(NamedTuple):
    """A call's arguments as the step takes them, and who passed them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: Caller


class ArgumentNode(NamedTuple):
    """A container or a leaf of the arguments."""

    position: int  # In the order that flattening meets them.
    parent: int
    depth: int
    slots: tuple[int, ...]  # The inputs in it.
    kind: type | None  # `Slot` for an array, `Ref` for an NNX variable, or None.


def nodes_of(call: Call, registry: Registry) -> list[ArgumentNode]:
    """Every container and leaf of the call's arguments, in the order that `registry` flattens them."""
    leaves = iter(leaves_of(call.graph.root))
    held = slots_of_variables(call.graph.table)
    nodes: list[ArgumentNode] = []

    def visit(treedef: Any, parent: int, depth: int) -> tuple[int, ...]:
        position = len(nodes)
        nodes.append(ArgumentNode(position, parent, depth, (), None))
        slots: tuple[int, ...] = ()
        kind: type | None = None
        if treedef.node_data() is not None:
            slots = tuple([slot for child in treedef.children() for slot in visit(child, position, depth + 1)])
        else:
            leaf = next(leaves)
            if type(leaf) is Slot:
                slots = (leaf.position,)
                kind = Slot
            elif type(leaf) is Ref and leaf.position in held:
                slots = (held[leaf.position],)
                kind = Ref
        nodes[position] = ArgumentNode(position, parent, depth, slots, kind)
        return slots

    visit(call.treedef_in(registry), -1, 0)
    return nodes


class Snapshots:
    """Finds which donated inputs the caller still holds under another name, for arguments of one structure."""

    def __init__(self, nodes: Sequence[ArgumentNode], donated: Collection[int], registry: Registry) -> None:
        self._flatten = registry.flatten
        self._count = len(nodes)
        self.donated = frozenset(donated)
        self._last_kept: tuple[int, Callable[[], Any]] = 0, object  # An input that the latest copying call spared.
        watched = [node for node in nodes if not self.donated.isdisjoint(node.slots)]
        self._roots = [node for node in watched if node.depth == _ARGUMENT_DEPTH]
        self._inner = [node for node in watched if node.depth > _ARGUMENT_DEPTH]
        # Flattening stops at a variable, so its array is looked up among the inputs and listed at the end.
        variables = [node for node in watched if node.kind is Ref]
        self._values = picker([node.slots[0] for node in variables])
        self._inner += [ArgumentNode(len(nodes) + n, -1, -1, node.slots, Slot) for n, node in enumerate(variables)]
        self._pick_inner = picker([node.position for node in self._inner])
        # A leaf is in the call's list of arrays or of objects too.
        self._usual_counts = [SOLE_OWNER + (node.kind is not None) for node in self._inner]

    def held_elsewhere(self, arguments: Arguments, arrays: Sequence[Any]) -> Collection[int]:
        """The donated inputs that would be missed. In doubt, all."""
        # A loop that passes a state again, as after a step that gave NaN, may go back to it once more.
        slot, last_kept = self._last_kept
        held: Collection[int] = self.donated
        if last_kept() is not arrays[slot]:
            held = self._with_second_owners(arguments, arrays)
        kept = next((slot for slot in held if isinstance(arrays[slot], jax.Array)), None)
        if kept is not None:
            self._last_kept = kept, weakref.ref(arrays[kept])
        return held

    def _with_second_owners(self, arguments: Arguments, arrays: Sequence[Any]) -> Collection[int]:
        met: list[Any] = []
        self._flatten((arguments.args, arguments.kwargs), met.append)
        if len(met) != self._count:
            return self.donated
        met += self._values(arrays)
        counts = list(map(sys.getrefcount, self._pick_inner(met)))
        roots = {node: id(met[node.position]) for node in self._roots}
        holders = arguments.caller.holders(set(roots.values()))
        if holders is None or _is_named_by_another_thread(holders.names):
            return self.donated
        surplus = {node: holders.surplus.get(key, 1) for node, key in roots.items()}
        shared = [node for node, key in roots.items() if surplus[node] > 0 or key in holders.aliased]
        if counts != self._usual_counts:
            # As in `step((model, state), batch)`, where the tuple holds what a variable does.
            temporaries = {node.position for node in roots if surplus[node] < 0}
            for node, count, usual in zip(self._inner, counts, self._usual_counts, strict=True):
                if count > usual + (node.parent in temporaries):
                    shared.append(node)
        return self.donated.intersection(slot for node in shared for slot in node.slots)


def _is_named_by_another_thread(names: Collection[Any]) -> bool:
    """Such a thread could read the state after the check and before the caller has replaced it."""
    if not names or threading.active_count() == 1:
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    for frame in (frame for innermost in frames.values() for frame in _stack(innermost)):
        code = frame.f_code
        mentioned = (*code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_consts)
        if any(type(name) is str and name in names for name in mentioned) and _is_the_programs(frame):
            return True
    return False


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_the_programs(frame: FrameType) -> bool:
    is_users = origin_of_code(frame.f_globals, frame.f_code) is CodeOrigin.USER
    return is_users and not is_installed(frame.f_code.co_filename)
