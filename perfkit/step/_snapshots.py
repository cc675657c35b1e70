"""Which parts of a functional state the caller still holds under another name, so that they must not be donated.

A part that only its container holds is gone once the caller has taken the new state. Any further reference, to it or
to anything that it is in, is a snapshot.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax

from perfkit._compat.call_sites import Caller
from perfkit._compat.pytrees import Registry
from perfkit.cache import _policy
from perfkit.state._call import Call
from perfkit.state._graph import Ref, Slot, leaves_of
from perfkit.step import _buffers
from perfkit.step._subtrees import slots_of_variables

_ARGUMENT_DEPTH = 2  # Below the pair of positional and keyword arguments, and each of these.


class Arguments(NamedTuple):
    """As the step takes them, and who passed them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: Caller


class Node(NamedTuple):
    """A container or a leaf of the arguments."""

    position: int  # In the order that flattening meets them.
    parent: int
    depth: int
    slots: tuple[int, ...]  # The inputs in it.
    kind: type | None  # `Slot` for an array, `Ref` for an NNX variable, or None.


def nodes_of(call: Call, registry: Registry) -> list[Node]:
    leaves = iter(leaves_of(call.graph.root))
    held = slots_of_variables(call.graph.table)
    nodes: list[Node] = []

    def visit(treedef: Any, parent: int, depth: int) -> tuple[int, ...]:
        position = len(nodes)
        nodes.append(Node(position, parent, depth, (), None))
        slots: tuple[int, ...] = ()
        kind: type | None = None
        if treedef.node_data() is not None:
            slots = tuple([slot for child in treedef.children() for slot in visit(child, position, depth + 1)])
        elif type(leaf := next(leaves)) is Slot:
            slots, kind = (leaf.position,), Slot
        elif type(leaf) is Ref and leaf.position in held:
            slots, kind = (held[leaf.position],), Ref
        nodes[position] = Node(position, parent, depth, slots, kind)
        return slots

    visit(call.treedef_in(registry), -1, 0)
    return nodes


class Snapshots:
    """For arguments of one structure, of which these inputs are to be donated."""

    def __init__(self, nodes: Sequence[Node], donated: Collection[int], registry: Registry) -> None:
        self._flatten = registry.flatten
        self._count = len(nodes)
        self.donated = frozenset(donated)
        self._last_kept: tuple[int, Callable[[], Any]] = 0, object  # An input that the latest copying call spared.
        watched = [node for node in nodes if not self.donated.isdisjoint(node.slots)]
        self._roots = [node for node in watched if node.depth == _ARGUMENT_DEPTH]
        self._inner = [node for node in watched if node.depth > _ARGUMENT_DEPTH]
        # Flattening stops at a variable, so its array is looked up among the inputs and listed at the end.
        variables = [node for node in watched if node.kind is Ref]
        self._values = _buffers.picker([node.slots[0] for node in variables])
        self._inner += [Node(len(nodes) + n, -1, -1, node.slots, Slot) for n, node in enumerate(variables)]
        self._pick_inner = _buffers.picker([node.position for node in self._inner])
        # A leaf is in the call's list of arrays or of objects too.
        self._usual_counts = [_buffers.SOLE_OWNER + (node.kind is not None) for node in self._inner]

    def held_elsewhere(self, arguments: Arguments, arrays: Sequence[Any]) -> Collection[int]:
        """The donated inputs that would be missed. In doubt, all."""
        # A loop that passes a state again, as after a step that gave NaN, may go back to it once more.
        slot, last_kept = self._last_kept
        held = self.donated if last_kept() is arrays[slot] else self._with_second_owners(arguments, arrays)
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
    is_users = _policy.origin_of_code(frame.f_globals, frame.f_code) is _policy.Origin.USER
    return is_users and not _policy.is_installed(frame.f_code.co_filename)
