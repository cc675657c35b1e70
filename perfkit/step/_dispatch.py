"""Running the right executable for arguments of one structure, without losing an array that someone still needs.

`Dispatcher.run` copies the donated arrays that are held elsewhere, has an `Overload` pick and run the executable by
JAX's C++ dispatcher, and writes the outputs back. Reference counts tell who holds an array, so this code must keep no
array in a variable of its own.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from perfkit import _report
from perfkit._compat import dispatch, nnx, python, tracing
from perfkit.cache import CrashMarker
from perfkit.compiler import Arithmetic, BadArrayError, NeedsJit, Spec, SpecsOf, StaticNumbers, are_numbers_passed
from perfkit.distributed import Lockstep
from perfkit.state import Call, Ref, apply_changes, argument_of, merged_tree
from perfkit.step import _buffers, _shardings
from perfkit.step._buffers import (
    Arguments,
    Picker,
    Snapshots,
    copy_arrays,
    exposed_among,
    exposed_ids,
    picker,
    watch_exposure,
)
from perfkit.step._donation import slots_of_variables
from perfkit.step._executable import Executable, StatusHolder, Tally
from perfkit.step._interruptions import Loan, watch_result
from perfkit.step._step import Step

UNKNOWN = object()  # What `Dispatcher.run` returns if no executable fits.
MAX_SIGNATURES = 1024
_FEW_ARRAYS = 2000
# A search goes through every array of the process. Past these first ones, a new state that is small is copied instead.
_FREE_SEARCHES = 4
_NOTHING = picker(())


def dispatch_key(specs: Sequence[Spec]) -> Hashable:
    """What tells apart the executables for arguments of one structure, besides their static numbers."""
    return specs, tracing.context_key()


class Overload:
    """The executables that were traced with the same static numbers.

    `call(arrays)` gives `{tag: outputs}`, None if no executable fits, or an exception to raise.
    """

    def __init__(self, step: Step, specs_of: SpecsOf, static: StaticNumbers) -> None:
        self._static = static
        self._arithmetic: list[Arithmetic] = []
        self._chooser = _Chooser(step, specs_of)
        self.markers = self._chooser.markers  # Of loaded executables whose first run has begun.
        self.call = dispatch.dispatcher(step.name, self._chooser)

    def add(self, key: Hashable, tag: int, executable: Executable) -> None:
        if executable.arithmetic.operations and executable.arithmetic not in self._arithmetic:
            self._arithmetic.append(executable.arithmetic)
        self._chooser.known[key] = tag, executable

    def admits(self, arrays: Sequence[Any]) -> bool:
        """Whether the Python numbers among `arrays` suit whichever executable `call` would pick."""
        if self._static and not are_numbers_passed(self._static, arrays):
            return False
        for arithmetic in self._arithmetic:
            if arithmetic.wrapping_inputs(arrays):  # That may be the arithmetic of other shapes.
                found = self._chooser.find(arrays)
                if found is None:
                    return False
                _, executable, _ = found
                return not executable.arithmetic.wrapping_inputs(arrays)
        return True

    def tag_for(self, key: Hashable, arrays: Sequence[Any]) -> int | None:
        if key not in self._chooser.known or not are_numbers_passed(self._static, arrays):
            return None
        tag, executable = self._chooser.known[key]
        return None if executable.arithmetic.wrapping_inputs(arrays) else tag


class _Chooser:
    """Answers the C++ dispatcher's misses. As a part of `Overload` it would form a cycle through that object."""

    def __init__(self, step: Step, specs_of: SpecsOf) -> None:
        self._step = step
        self._specs_of = specs_of
        self.known: dict[Hashable, tuple[int, Executable]] = {}
        self.markers: list[CrashMarker] = []

    def find(self, arrays: Sequence[Any]) -> tuple[int, Executable, tuple[Spec, ...]] | None:
        try:
            with self._step.context():
                specs = self._specs_of(arrays)
                found = self.known.get(dispatch_key(specs))
        except (BadArrayError, NeedsJit):  # A variable now holds something else.
            return None
        if found is None:
            return None
        tag, executable = found
        return tag, executable, specs

    def __call__(self, arrays: Sequence[Any]) -> dispatch.Choice | None:
        found = self.find(arrays)
        if found is None:
            return None
        tag, executable, specs = found
        placed = _shardings.split_as(arrays, specs)
        if executable.row_check is not None and executable.row_check.compare(arrays):
            placed = list(placed)  # Another list, so that the dispatcher asks again in the next call.
        if executable.artifact is not None and executable.artifact.blob.awaits_first_run:
            self.markers.append(executable.artifact.blob.begin_first_run())
        return tag, executable.compiled, placed


class _Donated(NamedTuple):
    """What any of the executables donates, since copies are made before one is chosen."""

    variables: Sequence[int] = ()
    pick_arrays: Picker = _NOTHING
    pick_variables: Picker = _NOTHING  # From the call's objects.
    plain: Sequence[int] = ()
    captured: frozenset[int] = frozenset()  # The ids of the arrays that they close over.
    snapshots: Snapshots | None = None  # Set if `plain` is perfkit's choice, and not the user's.


class _Registered(NamedTuple):
    executable: Executable
    pick_donated: Picker
    pick_successors: Picker


class Dispatcher:
    """A function's executables for arguments of one structure."""

    def __init__(
        self, step: Step, specs_of: SpecsOf, tally: Tally, known: list[tuple[Spec, ...]] | None = None
    ) -> None:
        self._step = step
        self._tally = tally
        self.specs_of = specs_of
        self.known = [] if known is None else known
        self.statuses: dict[Hashable, StatusHolder] = {}  # By an executable's key and static numbers.
        self.locks: dict[Hashable, Any] = {}
        self._lock = threading.Lock()
        self._lockstep: Lockstep | None = None  # Set if its executables span several processes.
        self._overloads: dict[StaticNumbers, Overload] = {}  # Replaced whole, so that calls need no lock.
        self._entries: list[_Registered] = []  # By tag.
        self._donated = _Donated()
        self._has_told_of_copies = False
        self._live_arrays = 0  # At the last search for aliases.

    def is_full(self) -> bool:
        return len(self._entries) >= MAX_SIGNATURES

    def add(self, key: Hashable, executable: Executable, call: Call) -> None:
        changes = executable.changes._replace(result=merged_tree(executable.changes.result, self._step.registry))
        executable = dataclasses.replace(executable, changes=changes)
        pairs = executable.donation.successors
        entry = _Registered(executable, picker([slot for slot, _ in pairs]), picker([output for _, output in pairs]))
        with self._lock:
            self._donated = self._donated_with(executable, call)
            if self.protected():
                watch_exposure()
            self._lockstep = self._lockstep or executable.lockstep
            self._entries.append(entry)
            overload = self._overloads.get(executable.static) or Overload(self._step, self.specs_of, executable.static)
            overload.add(key, len(self._entries) - 1, executable)
            self._overloads = {**self._overloads, executable.static: overload}

    def _donated_with(self, executable: Executable, call: Call) -> _Donated:
        before = self._donated
        donation = executable.donation
        registry = self._step.registry
        variables = sorted({*before.variables, *donation.variables})
        plain = sorted({*before.plain, *donation.plain})
        holder_of = {slot: position for position, slot in slots_of_variables(call.graph.table).items()}
        snapshots = before.snapshots
        if donation.plain and not donation.is_asked_for:
            snapshots = Snapshots(_buffers.nodes_of(call, registry), plain, registry)
        return _Donated(
            variables=variables,
            pick_arrays=picker(variables),
            pick_variables=picker([holder_of[slot] for slot in variables]),
            plain=plain,
            captured=before.captured.union(map(id, executable.captured)),
            snapshots=snapshots,
        )

    def executable_for(self, key: Hashable, arrays: Sequence[Any]) -> Executable | None:
        for overload in self._overloads.values():
            tag = overload.tag_for(key, arrays)
            if tag is not None:
                return self._entries[tag].executable
        return None

    def protected(self) -> list[int]:
        """The inputs that are donated, but that must survive wherever else they are held."""
        donated = self._donated
        if donated.snapshots is None:
            return list(donated.variables)
        return [*donated.variables, *donated.plain]

    def copy_aliased(self, arrays: list[Any]) -> bool:
        """Copy the donated arrays whose buffers another array object uses. Returns whether there were any."""
        donated = self._donated
        given_up = donated.plain if donated.snapshots is None else ()
        return _buffers.copy_aliased(arrays, self.protected(), given_up)

    def run(self, arrays: list[Any], objects: Sequence[Any], arguments: Arguments) -> Any:
        """The function's result, or `UNKNOWN` if no executable fits. `arrays` must be the only list that holds them."""
        donated = self._donated
        if donated.snapshots is not None:
            self._copy_held(arrays, donated.snapshots.held_elsewhere(arguments, arrays))
        if exposed_ids:
            self._copy_exposed(arrays)
        if donated.plain:
            _buffers.copy_repeated(arrays, donated.plain, donated.captured)
        for overload in self._overloads.values():
            if not overload.admits(arrays):
                continue
            try:
                result = self._execute(overload, arrays, objects, arguments)
            except (RuntimeError, ValueError) as error:
                if not _is_aliasing_error(error, arrays) or not self.copy_aliased(arrays):
                    raise
                result = self._execute(overload, arrays, objects, arguments)
            if result is not UNKNOWN:
                return result
        return UNKNOWN

    def _copy_exposed(self, arrays: list[Any]) -> None:
        marked = exposed_among(arrays)
        if not marked:
            return
        exposed = sorted(marked.intersection(self.protected()))
        if not exposed:
            return
        # A loop may read a shard in each step and keep its losses, and a search goes through all of those.
        if self._live_arrays > _FEW_ARRAYS and _buffers.are_small(arrays, exposed):
            copy_arrays(arrays, exposed)
        else:
            self._live_arrays = len(jax.live_arrays())
            _buffers.copy_aliased(arrays, exposed, ())

    def _copy_held(self, arrays: list[Any], held: Collection[int]) -> None:
        if not held:
            return
        count = copy_arrays(arrays, held)
        if count and not self._has_told_of_copies:
            self._has_told_of_copies = True
            _report.log.info("%s donates copies of %d arrays that are held elsewhere too.", self._step.name, count)

    def _execute(self, overload: Overload, arrays: list[Any], objects: Sequence[Any], arguments: Arguments) -> Any:
        donated = self._donated
        lockstep = self._lockstep
        results: list[Any] = []
        settle = functools.partial(self._settle, donated, results, arrays, objects, arguments)
        loan = None
        if donated.variables and python.can_be_interleaved():
            loan = Loan(donated.pick_variables(objects), settle)
        if lockstep is not None:
            lockstep.calls += 1  # Beforehand, since the call itself may wait for the other ranks.
        try:
            if loan is not None:
                self._borrow(loan, donated, arrays, objects)
            elif donated.variables:
                held = _buffers.shared_variables(arrays, donated.variables, donated.pick_arrays, are_on_loan=False)
                self._copy_held(arrays, held)
            # A signal handler runs as soon as the call returns. By then the outputs must be within
            # reach, as the donated inputs are gone, so they are stored without returning to Python.
            results.extend(map(overload.call, (arrays,)))
            result = settle()
            if overload.markers:  # A crash may come at any time until the outputs are ready.
                jax.block_until_ready(results)
        except BaseException:
            settle()
            raise
        finally:
            while overload.markers:
                overload.markers.pop().remove()
            if loan is not None:
                loan.end()
            if lockstep is not None and not (results and type(results[0]) is dict):
                lockstep.calls -= 1
        if isinstance(results[0], Exception):
            raise results.pop()
        return result

    def _borrow(self, loan: Loan, donated: _Donated, arrays: list[Any], objects: Sequence[Any]) -> None:
        """Take the arrays out of their variables. Those that anything else holds go back, and copies are donated."""
        held = donated.variables
        if loan.begin():
            held = _buffers.shared_variables(arrays, donated.variables, donated.pick_arrays, are_on_loan=True)
            if held:
                variables = dict(zip(donated.variables, donated.pick_variables(objects), strict=True))
                nnx.set_values([variables[slot] for slot in held], [arrays[slot] for slot in held])
        self._copy_held(arrays, held)

    def _settle(
        self, donated: _Donated, results: list[Any], arrays: list[Any], objects: Sequence[Any], arguments: Arguments
    ) -> Any:
        """Leave the state whole: updated if the executable has run, and otherwise as it was. It can be repeated."""
        if not results or type(results[0]) is not dict:
            _refill(donated, arrays, objects)
            return UNKNOWN
        ((tag, outputs),) = results[0].items()
        entry = self._entries[tag]
        self._tally.flops += entry.executable.flops
        changes = entry.executable.changes
        donation = entry.executable.donation
        if len(donation.variables) < len(donated.variables):
            _refill(donated, arrays, objects)
        if donation.successors:
            watch_result(entry.pick_donated(arrays), entry.pick_successors(outputs), arguments.caller.frame)
        if donation.is_withheld:
            _wait_or_discard(results)
        if changes.forwarded:
            kept = [arrays[position] for position in reversed(changes.forwarded)]
            outputs = [*outputs, *[array if isinstance(array, jax.Array) else jnp.asarray(array) for array in kept]]
        return apply_changes(changes, outputs, objects)


def _refill(donated: _Donated, arrays: list[Any], objects: Sequence[Any]) -> None:
    """Put the inputs back into the variables that a loan has left empty."""
    for variable, array in zip(donated.pick_variables(objects), donated.pick_arrays(arrays), strict=True):
        nnx.fill_if_empty(variable, array)


def _wait_or_discard(results: list[Any]) -> None:
    """The outputs of a run that fails are errors in disguise, and must not replace the state."""
    try:
        jax.block_until_ready(results[0])
    except Exception:
        results.clear()
        raise


def _is_aliasing_error(error: Exception, arrays: Sequence[Any]) -> bool:
    """XLA refuses to donate a buffer that the call uses twice, and does so before it consumes any."""
    is_intact = not any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays)
    return is_intact and "same call to Execute" in str(error)


class Newcomers:
    """Protects second array objects on a state's buffers, as `device_put` makes, when that state is new to a step.

    It remembers which NNX objects the step has been passed, without keeping them alive.
    """

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._searches = 0

    def protect(self, call: Call, dispatcher: Dispatcher, *, is_slow_anyway: bool) -> None:
        """For a call with new objects or a new executable. A loop may pass a fresh `nnx.Rngs` every time."""
        fresh = self._fresh_slots(call).intersection(dispatcher.protected())
        if self._searches >= _FREE_SEARCHES and _buffers.are_small(call.arrays, fresh) and not is_slow_anyway:
            copy_arrays(call.arrays, fresh)
        else:
            self._searches += 1
            dispatcher.copy_aliased(call.arrays)

    def _fresh_slots(self, call: Call) -> set[int]:
        """The inputs in each argument but those that consist of objects that were passed before."""
        is_known: dict[int | str, bool] = {}
        for path, leaf in zip(call.graph.root.paths, call.graph.root.leaves, strict=True):  # type: ignore[union-attr]
            live = call.objects[leaf.position] if type(leaf) is Ref else None
            was_passed = live is not None and self._seen.get(id(live)) is live
            is_known[argument_of(path)] = was_passed and is_known.get(argument_of(path), True)
            if hasattr(type(live), "__weakref__"):
                self._seen[id(live)] = live
        return {slot for path, slot in call.slots() if not is_known[argument_of(path)]}
