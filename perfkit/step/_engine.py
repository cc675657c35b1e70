"""Everything that one compiled function knows, and the way of a call through it.

A warm call goes from `Engine.call` to `Router.follow`, which recognises its arguments without walking them, and on to
their `Dispatcher`. Any other call is walked in full, and `_pipeline.prepare` finds its executable if it has none yet.
"""

import gc
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from perfkit import _report, _spending
from perfkit._compat import nnx, tracing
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
from perfkit.step._executable import History, Status, StatusHolder, Tally
from perfkit.step._lookup import Earlier
from perfkit.step._step import Step
from perfkit.tuning import has_own_epoch

MAX_STRUCTURES = 256
MAX_SHAPES = 256
MAX_ROUTES = 256
_routers: weakref.WeakValueDictionary[int, "Router"] = weakref.WeakValueDictionary()


class Engine:
    """The state behind a `CompiledFunction`: its executables, their history and their audits."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.history = History(may_warn=step.warns_of_recompiles)
        self.tally = Tally()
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
            route = router.follow(args, kwargs)
            if route is not None:
                dispatcher, arrays, objects = route
                result = dispatcher.run(arrays, objects, arguments)
                if result is not UNKNOWN:
                    router.hits += 1
                    return result
                del route, arrays, objects  # They hold the arrays, which would then look shared.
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
        _, holder, _ = self._ensure(self.flatten(args, kwargs), is_call=False)
        return holder.status

    def dispatcher_for(self, call: Call) -> Dispatcher:
        """One that has an executable for `call`."""
        dispatcher, _, _ = self._ensure(call, is_call=False)
        return dispatcher

    def _ensure(self, call: Call, *, is_call: bool) -> tuple[Dispatcher, StatusHolder, bool]:
        """A dispatcher with an executable for `call`, the status of that, and whether it is new."""
        dispatcher = self._dispatchers.get(call.graph)
        if dispatcher is None:
            known: list[tuple[Spec, ...]] = []
            dispatcher = Dispatcher(self.step, self.step.specs_for(call, known), self.tally, known)
            dispatcher = self._dispatchers.setdefault(call.graph, dispatcher)
        with self.step.context():
            if is_call:
                specs = _specs_of(dispatcher.specs_of, call)
                check_attached(self.step.devices(specs), f"Running {self.step.name}")
            else:
                specs = specs_ahead_of_time(dispatcher.specs_of, call)
            key = dispatch_key(specs)
            with dispatcher.locks.setdefault(key, threading.RLock()):  # Threads that miss together trace once.
                executable = dispatcher.executable_for(key, call.arrays)
                if executable is not None:
                    return dispatcher, dispatcher.statuses[key, executable.static], False
                with _spending.Spending("compiling"):
                    prepared = _pipeline.prepare(self.step, call, specs, self.earlier(), is_call=is_call)
                holder = StatusHolder(prepared.status)
                dispatcher.statuses[key, prepared.executable.static] = holder
                if prepared.audit is not None:
                    self.audits.add(prepared.audit, holder.note_audit)
                dispatcher.add(key, prepared.executable, call)
                dispatcher.known.append(specs)
        if dispatcher.is_full() or len(self._dispatchers) > MAX_STRUCTURES:
            self._drop_executables()
        is_expected = not is_call or has_own_epoch()
        warning = self.history.add(holder, prepared.request, is_expected=is_expected)
        if warning is not None:
            _report.warn(warning)
        return dispatcher, holder, True

    def earlier(self) -> Earlier:
        return Earlier(self._private_store, list(self.history.requests), self._agreed)

    def _drop_executables(self) -> None:
        """Those that are still stored somewhere are found again when needed."""
        self._thread = _PerThread(self.step.registry)
        self._dispatchers = {}

    # The rest is what the cache asks of its users.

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
    """For `precompile` and `lower`, which have no fallback through `jax.jit`."""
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


class _PerThread(threading.local):
    def __init__(self, registry: Registry) -> None:
        self.router = Router(registry)


class _Route(NamedTuple):
    dispatcher: Dispatcher
    binding: Binding | None
    watchers: list[weakref.ref[Any]]  # They remove the route when one of its objects dies.


class _LeafRoles:
    """What each leaf of the arguments is, for one treedef and one list of leaf types."""

    def __init__(self, call: Call) -> None:
        nodes = leaves_of(call.graph.root)
        entries = {n: call.graph.table[node.position] for n, node in enumerate(nodes) if type(node) is Ref}
        roots = list(entries)
        self.variable_positions = [n for n, entry in entries.items() if isinstance(entry, Cell)]
        self.variables = picker(self.variable_positions)
        self.roots = picker(roots)
        self.objects = picker(sorted(set(roots) - set(self.variable_positions)))
        self.statics = picker([n for n, node in enumerate(nodes) if type(node) is Static])
        slots = [n for n, node in enumerate(nodes) if type(node) is Slot]
        self.arrays = picker(sorted([*slots, *self.variable_positions]))
        self.routes: dict[Hashable, _Route] = {}


class Router:
    """One thread's fast way from arguments that it has seen before to their dispatcher and flat arrays."""

    def __init__(self, registry: Registry) -> None:
        self.hits = 0
        self.misses = 0
        self._registry = registry
        self._flatten = registry.flatten
        self._roles_by_shape: dict[Hashable, _LeafRoles] = {}

    def follow(self, args: Any, kwargs: Any) -> tuple[Dispatcher, list[Any], Sequence[Any]] | None:
        """The dispatcher, arrays and NNX objects, if these arguments are as in an earlier call."""
        leaves, treedef = self._flatten((args, kwargs))
        roles = self._roles_by_shape.get((treedef, *map(type, leaves)))
        if roles is None:
            return None
        root_objects = roles.objects(leaves)
        route = roles.routes.get((roles.statics(leaves), *map(id, root_objects)))
        if route is None:
            return None
        dispatcher, binding, _ = route
        if binding is None:
            return dispatcher, list(roles.arrays(leaves)), ()
        inner_arrays = binding.arrays(root_objects, roles.variables(leaves))
        if inner_arrays is None:
            return None
        objects = [*roles.roots(leaves), *binding.inner_objects]
        for position in roles.variable_positions:
            leaves[position] = nnx.get_value(leaves[position])
        return dispatcher, [*roles.arrays(leaves), *inner_arrays], objects

    def remember(self, args: Any, kwargs: Any, call: Call, dispatcher: Dispatcher) -> bool:
        """Add a route for arguments that were just walked. Returns whether it is the first for these objects."""
        if not _can_be_routed(call):
            return False
        expected = call.treedef_in(self._registry)
        leaves, treedef = self._flatten((args, kwargs))
        roles = _LeafRoles(call)
        if len(leaves) != expected.num_leaves or not is_hashable(roles.statics(leaves)):
            return False
        roles = _bounded(self._roles_by_shape, MAX_SHAPES).setdefault((treedef, *map(type, leaves)), roles)
        roots = roles.objects(leaves)
        routes = _bounded(roles.routes, MAX_ROUTES)
        key = (roles.statics(leaves), *map(id, roots))
        is_first = key not in routes
        watchers = [weakref.ref(root, _Forget(roles, key)) for root in roots]
        binding = Binding(call.graph, call.walker) if call.objects else None
        routes[key] = _Route(dispatcher, binding, watchers)
        if binding is not None and binding.reaches_a_root:
            _watch_collections(self)
        return is_first

    def __len__(self) -> int:
        return sum(len(roles.routes) for roles in list(self._roles_by_shape.values()))

    def release_cycles(self) -> None:
        """Drop the routes that would keep a model alive, because its parts refer back to it."""
        for roles in list(self._roles_by_shape.values()):
            for key, route in list(roles.routes.items()):
                if route.binding is not None and route.binding.reaches_a_root:
                    roles.routes.pop(key, None)


class _Forget:
    """Removes a route when one of its objects dies."""

    def __init__(self, roles: _LeafRoles, key: Hashable) -> None:
        self._roles = weakref.ref(roles)
        self._key = key

    def __call__(self, _: Any) -> None:
        roles = self._roles()
        if roles is not None:
            roles.routes.pop(self._key, None)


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


def _watch_collections(router: Router) -> None:
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    _routers[id(router)] = router


def _before_collection(phase: str, info: dict[str, int]) -> None:
    """Let go of models whose parts refer back to them, so that the collector can see if they are garbage."""
    if phase == "start" and info["generation"] == 2:
        for reference in _routers.valuerefs():
            router = reference()
            if router is not None:
                router.release_cycles()
