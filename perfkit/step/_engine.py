"""Everything that one compiled function knows, and the two ways that a call takes through it."""

import threading
from typing import Any

import jax

from perfkit import _report
from perfkit._compat import nnx, tracing
from perfkit._compat.call_sites import Caller
from perfkit._compat.pytrees import Registry
from perfkit.cache import _memory
from perfkit.cache._memory import MemoryStore
from perfkit.distributed import _meshes
from perfkit.state._call import Call
from perfkit.state._graph import Graph
from perfkit.step import _prepare, _specs, _variants
from perfkit.step._aliases import Newcomers
from perfkit.step._audits import Audits
from perfkit.step._dispatch import UNKNOWN, Dispatcher
from perfkit.step._history import History
from perfkit.step._numbers import StaticNumbers
from perfkit.step._routes import Router
from perfkit.step._snapshots import Arguments
from perfkit.step._specs import Spec, SpecsOf
from perfkit.step._status import Status, StatusHolder
from perfkit.step._step import Step
from perfkit.tuning import _scopes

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
        _memory.users.add(self)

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
        except _specs.NeedsJit:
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
            key = _variants.key_of(specs)
            if is_call:
                _meshes.check_attached(self.step.devices(specs), f"Running {self.step.name}")
            with dispatcher.locks.setdefault(key, threading.RLock()):  # Threads that miss together trace once.
                if (executable := dispatcher.executable_for(key, call.arrays)) is not None:
                    return dispatcher, dispatcher.statuses[key, executable.static], False
                prepared = _prepare.prepare(self.step, call, specs, self.earlier(), is_call=is_call)
                holder = dispatcher.statuses[key, prepared.executable.static] = StatusHolder(prepared.status)
                if prepared.audit is not None:
                    self.audits.add(prepared.audit, holder.note_audit)
                dispatcher.add(key, prepared.executable, call)
                dispatcher.known.append(specs)
        if dispatcher.is_full() or len(self._dispatchers) > MAX_STRUCTURES:
            self._drop_executables()
        is_expected = not is_call or _scopes.has_own_epoch()
        if warning := self.history.add(holder, prepared.request, is_expected=is_expected):
            _report.warn(warning)
        return dispatcher, holder, True

    def earlier(self) -> _prepare.Earlier:
        return _prepare.Earlier(self._private_store, list(self.history.requests), self._agreed)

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
    except _specs.MisplacedError as error:
        raise ValueError(f"The argument {call.label_of(error.position)} {error}") from None
    except _specs.BadArrayError as error:
        raise TypeError(f"JAX cannot take the argument {call.label_of(error.position)}: {error}") from None


def specs_ahead_of_time(specs_of: SpecsOf, call: Call) -> tuple[Spec, ...]:
    if not tracing.can_run_executables():
        raise RuntimeError("A step cannot be compiled ahead under a transformation, disable_jit or debug_nans.")
    try:
        return _specs_of(specs_of, call)
    except _specs.NeedsJit:
        raise TypeError("A step that takes a jax.Ref or a hijax variable cannot be compiled ahead.") from None


def _explain_deleted(error: Exception, call: Call) -> None:
    for position, array in enumerate(call.arrays):
        if isinstance(array, jax.Array) and array.is_deleted():
            error.add_note(
                f"The argument {call.label_of(position)} has been deleted. If an earlier step took it as a donation, "
                'use the state that the step returned, or compile that step with donate="none".'
            )
            return
