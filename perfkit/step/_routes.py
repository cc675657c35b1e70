"""The fast way from a call's arguments to its dispatcher and flat arrays, without walking them again."""

import gc
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from perfkit._compat import nnx, pytrees
from perfkit.state._binding import Binding
from perfkit.state._call import Call
from perfkit.state._graph import Cell, Ref, Slot, leaves_of
from perfkit.state._static import Static, is_hashable
from perfkit.step._buffers import picker
from perfkit.step._dispatch import Dispatcher

MAX_OUTLINES = MAX_ROUTES = 256


class _Route(NamedTuple):
    dispatcher: Dispatcher
    binding: Binding | None
    watchers: list[weakref.ref[Any]]  # They remove the route when one of its objects dies.


class _Outline:
    """What each leaf of the arguments is, for one treedef and one list of leaf types."""

    def __init__(self, call: Call) -> None:
        nodes, table = leaves_of(call.graph.root), call.graph.table
        roots = [n for n, node in enumerate(nodes) if type(node) is Ref]
        self.variable_positions = [n for n in roots if isinstance(table[nodes[n].position], Cell)]  # type: ignore[union-attr]
        self.variables = picker(self.variable_positions)
        self.roots = picker(roots)
        self.objects = picker(sorted(set(roots) - set(self.variable_positions)))
        self.statics = picker([n for n, node in enumerate(nodes) if type(node) is Static])
        slots = [n for n, node in enumerate(nodes) if type(node) is Slot]
        self.arrays = picker(sorted([*slots, *self.variable_positions]))
        self.routes: dict[Hashable, _Route] = {}


class Router:
    def __init__(self, registry: pytrees.Registry) -> None:
        self.hits = self.misses = 0
        self._registry, self._flatten = registry, registry.flatten
        self._outlines: dict[Hashable, _Outline] = {}

    def follow(self, args: Any, kwargs: Any) -> tuple[Dispatcher, list[Any], Sequence[Any]] | None:
        """The dispatcher, arrays and NNX objects, if these arguments are as in an earlier call."""
        leaves, treedef = self._flatten((args, kwargs))
        outline = self._outlines.get((treedef, *map(type, leaves)))
        if outline is None:
            return None
        root_objects = outline.objects(leaves)
        route = outline.routes.get((outline.statics(leaves), *map(id, root_objects)))
        if route is None:
            return None
        dispatcher, binding, _ = route
        if binding is None:
            return dispatcher, list(outline.arrays(leaves)), ()
        inner_arrays = binding.arrays(root_objects, outline.variables(leaves))
        if inner_arrays is None:
            return None
        objects = [*outline.roots(leaves), *binding.inner_objects]
        for position in outline.variable_positions:
            leaves[position] = nnx.get_value(leaves[position])
        return dispatcher, [*outline.arrays(leaves), *inner_arrays], objects

    def remember(self, args: Any, kwargs: Any, call: Call, dispatcher: Dispatcher) -> bool:
        """Returns whether this is the first route for these objects."""
        if not _can_be_routed(call):
            return False
        expected = call.treedef_in(self._registry)
        leaves, treedef = self._flatten((args, kwargs))
        outline = _Outline(call)
        if len(leaves) != expected.num_leaves or not is_hashable(outline.statics(leaves)):
            return False
        outline = _bounded(self._outlines, MAX_OUTLINES).setdefault((treedef, *map(type, leaves)), outline)
        roots, routes = outline.objects(leaves), _bounded(outline.routes, MAX_ROUTES)
        key = (outline.statics(leaves), *map(id, roots))
        is_first = key not in routes
        watchers = [weakref.ref(root, _Forget(outline, key)) for root in roots]
        binding = Binding(call.graph, call.walker) if call.objects else None
        routes[key] = _Route(dispatcher, binding, watchers)
        if binding is not None and binding.reaches_a_root:
            _watch_collections(self)
        return is_first

    def __len__(self) -> int:
        return sum(len(outline.routes) for outline in list(self._outlines.values()))

    def release_cycles(self) -> None:
        for outline in list(self._outlines.values()):
            for key, route in list(outline.routes.items()):
                if route.binding is not None and route.binding.reaches_a_root:
                    outline.routes.pop(key, None)


class _Forget:
    def __init__(self, outline: _Outline, key: Hashable) -> None:
        self._outline, self._key = weakref.ref(outline), key

    def __call__(self, _: Any) -> None:
        if (outline := self._outline()) is not None:
            outline.routes.pop(self._key, None)


def _can_be_routed(call: Call) -> bool:
    """Odd arguments are walked on every call, which is slower and just as right."""
    entries = [call.graph.table[node.position] for node in leaves_of(call.graph.root) if type(node) is Ref]
    return len(entries) == call.walker.outer_objects and all(
        type(entry.value) is Slot for entry in entries if isinstance(entry, Cell)
    )


def _bounded(table: dict[Hashable, Any], limit: int) -> dict[Hashable, Any]:
    if len(table) >= limit:
        table.clear()
    return table


_routers: weakref.WeakValueDictionary[int, Router] = weakref.WeakValueDictionary()


def _watch_collections(router: Router) -> None:
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    _routers[id(router)] = router


def _before_collection(phase: str, info: dict[str, int]) -> None:
    """Let go of models whose parts refer back to them, so that the collector can see if they are garbage."""
    if phase == "start" and info["generation"] == 2:
        for reference in _routers.valuerefs():
            if (router := reference()) is not None:
                router.release_cycles()
