"""The fast way from a call's arguments to its dispatcher and flat arrays, without walking them again.

Everything that one compiled function knows, and the two ways that a call takes through it.
"""

import gc
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from perfkit import _report
from perfkit._compat import nnx, pytrees, tracing
from perfkit._compat.call_sites import Caller
from perfkit._compat.pytrees import Registry
from perfkit.cache import MemoryStore, store_users
from perfkit.compiler import BadArrayError, MisplacedError, NeedsJit, Spec, SpecsOf, StaticNumbers
from perfkit.distributed import check_attached
from perfkit.state import Binding, Call, Cell, Graph, Ref, Slot, Static, is_hashable, leaves_of
from perfkit.step import _pipeline
from perfkit.step._audit import Audits
from perfkit.step._buffers import Arguments, picker
from perfkit.step._dispatch import UNKNOWN, Dispatcher, Newcomers, dispatch_key
from perfkit.step._executable import History, Status, StatusHolder
from perfkit.step._lookup import Earlier
from perfkit.step._step import Step
from perfkit.tuning import has_own_epoch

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


MAX_STRUCTURES = 256


class _PerThread(threading.local):
    def __init__(self, registry: Registry) -> None:
        self.router = Router(registry)


class Engine:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.history = History(may_warn=step.warns_of_recompiles)
        self.audits = Audits(step, self.forget)
        self._marks_static = any(step.options.static)
        self._through_jit = step.through_jit()
        self._thread = _PerThread(step.registry)
        self._dispatchers: dict[Graph, Dispatcher] = {}
        self._newcomers = Newcomers()
        self._private_store = MemoryStore()
        self._agreed: dict[str, list[StaticNumbers]] = {}  # Outlives `forget`, which one rank may call alone.
        store_users.add(self)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self.step.flatten(*self.step.options.mark_static(args, kwargs))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: Caller) -> Any:
        nnx.take_cached_partial()
        if not tracing.can_run_executables():
            return self._through_jit(args, kwargs)
        if self.audits.waiting:
            self.audits.run_due()
        if self._marks_static:
            args, kwargs = self.step.options.mark_static(args, kwargs)
        arguments = Arguments(args, kwargs, caller)
        router = self._thread.router
        try:
            if (route := router.follow(args, kwargs)) is not None:
                if (result := route[0].run(route[1], route[2], arguments)) is not UNKNOWN:
                    router.hits += 1
                    return result
                del route  # It holds the arrays, which would make them look shared.
            router.misses += 1
            return self._walk_and_call(arguments)
        except (RuntimeError, ValueError) as error:
            if "deleted" in str(error):
                _explain_deleted(error, self.step.flatten(args, kwargs))
            raise
        finally:
            if self.audits.has_unstarted:
                self.audits.start_clocks()

    def _walk_and_call(self, arguments: Arguments) -> Any:
        args, kwargs, _ = arguments
        call = self.step.flatten(args, kwargs)
        for position, cls in enumerate(map(type, call.arrays)):
            if cls is jax.ShapeDtypeStruct:
                raise TypeError(f"The argument {call.label_of(position)} has no data. Only precompile() takes those.")
        try:
            dispatcher, _, is_new = self._ensure(call, is_call=True)
        except NeedsJit:
            return self._through_jit(args, kwargs)
        if self._thread.router.remember(args, kwargs, call, dispatcher) or is_new:
            self._newcomers.protect(call, dispatcher, is_slow_anyway=is_new)
        return dispatcher.run(call.arrays, call.objects, arguments)

    def precompile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Status:
        return self._ensure(self.flatten(args, kwargs), is_call=False)[1].status

    def dispatcher_for(self, call: Call) -> Dispatcher:
        """One that has an executable for `call`."""
        return self._ensure(call, is_call=False)[0]

    def _ensure(self, call: Call, *, is_call: bool) -> tuple[Dispatcher, StatusHolder, bool]:
        dispatcher = self._dispatchers.get(call.graph)
        if dispatcher is None:
            known: list[tuple[Spec, ...]] = []
            dispatcher = Dispatcher(self.step, self.step.specs_for(call, known), known)
            dispatcher = self._dispatchers.setdefault(call.graph, dispatcher)
        with self.step.context():
            specs = (_specs_of if is_call else specs_ahead_of_time)(dispatcher.specs_of, call)
            key = dispatch_key(specs)
            if is_call:
                check_attached(self.step.devices(specs), f"Running {self.step.name}")
            with dispatcher.locks.setdefault(key, threading.RLock()):  # Threads that miss together trace once.
                if (executable := dispatcher.executable_for(key, call.arrays)) is not None:
                    return dispatcher, dispatcher.statuses[key, executable.static], False
                prepared = _pipeline.prepare(self.step, call, specs, self.earlier(), is_call=is_call)
                holder = dispatcher.statuses[key, prepared.executable.static] = StatusHolder(prepared.status)
                if prepared.audit is not None:
                    self.audits.add(prepared.audit, holder.note_audit)
                dispatcher.add(key, prepared.executable, call)
                dispatcher.known.append(specs)
        if dispatcher.is_full() or len(self._dispatchers) > MAX_STRUCTURES:
            self._drop_executables()
        is_expected = not is_call or has_own_epoch()
        if warning := self.history.add(holder, prepared.request, is_expected=is_expected):
            _report.warn(warning)
        return dispatcher, holder, True

    def earlier(self) -> Earlier:
        return Earlier(self._private_store, list(self.history.requests), self._agreed)

    def _drop_executables(self) -> None:
        """Those that are still stored somewhere are found again when needed."""
        self._thread, self._dispatchers = _PerThread(self.step.registry), {}

    def name_if_uncalled(self) -> str | None:
        return None if self.history.requests else self.step.name

    def forget(self) -> None:
        self._drop_executables()
        self._private_store.clear()

    def forget_fast_path(self) -> None:
        self._thread.router = Router(self.step.registry)

    def fast_path_counts(self) -> tuple[int, int, int]:
        router = self._thread.router
        return len(router), router.hits, router.misses


def _specs_of(specs_of: SpecsOf, call: Call) -> tuple[Spec, ...]:
    try:
        return specs_of(call.arrays)
    except MisplacedError as error:
        raise ValueError(f"The argument {call.label_of(error.position)} {error}") from None
    except BadArrayError as error:
        raise TypeError(f"JAX cannot take the argument {call.label_of(error.position)}: {error}") from None


def specs_ahead_of_time(specs_of: SpecsOf, call: Call) -> tuple[Spec, ...]:
    if not tracing.can_run_executables():
        raise RuntimeError("A step cannot be compiled ahead under a transformation, disable_jit or debug_nans.")
    try:
        return _specs_of(specs_of, call)
    except NeedsJit:
        raise TypeError("A step that takes a jax.Ref or a hijax variable cannot be compiled ahead.") from None


def _explain_deleted(error: Exception, call: Call) -> None:
    for position, array in enumerate(call.arrays):
        if isinstance(array, jax.Array) and array.is_deleted():
            error.add_note(
                f"The argument {call.label_of(position)} has been deleted. If an earlier step took it as a donation, "
                'use the state that the step returned, or compile that step with donate="none".'
            )
            return
