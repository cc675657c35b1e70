"""Describing a call, and accepting a stored executable for it without a trace.

`_look_up` accepts an executable if it is for the same request, its guards hold, and `_why_refused` finds nothing
against it. Anything else is a miss, which `Lookup.why_missed` explains.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfkit import _report
from perfkit._compat import tracing
from perfkit.cache import (
    Found,
    GuardCheck,
    MemoryStore,
    Request,
    Stores,
    is_cache_enabled,
    is_distrusted,
    is_unconfirmed,
    name_pattern,
    nearest_change,
    target_hardware,
    target_settings,
)
from perfkit.compiler import Spec, StaticNumbers, static_in_signature
from perfkit.distributed import Consensus
from perfkit.fingerprint import Fingerprint, starting_point
from perfkit.state import Call, Changes, decode_changes
from perfkit.step._signature import describe_signature
from perfkit.step._step import Step
from perfkit.step._stored import Calling
from perfkit.timing import Phases
from perfkit.tuning import is_recording

_MAX_GUESSES = 4


@dataclass(frozen=True)
class Earlier:
    """What a function remembers of its earlier executables."""

    store: MemoryStore  # Its own, for when it may use no other.
    requests: Sequence[Request]
    # The static numbers that all ranks have prepared together, by the key of the request in which none is static.
    agreed: dict[str, list[StaticNumbers]]


@dataclass(frozen=True, kw_only=True)
class Description:
    """A call, with one choice of static numbers, and what its executable is wanted for."""

    step: Step
    call: Call
    specs: Sequence[Spec]
    request: Request
    roots: Mapping[str, Any]  # The values among the arguments that the signature cannot pin down.
    uses_guards: bool
    change: str  # How it differs from the function's earlier calls, if it does.
    earlier: Earlier
    stores: Stores
    phases: Phases


@dataclass(frozen=True, kw_only=True)
class Hit:
    """A stored executable that may run without a trace."""

    description: Description
    found: Found
    calling: Calling
    changes: Changes
    captured: list[Any]  # The arrays that the step's code and values hold.


@dataclass(frozen=True)
class Lookup:
    """The outcome of looking for one description's executable."""

    description: Description
    guard_check: GuardCheck | None = None  # None if the step uses no guards.
    hit: Hit | None = None
    passed_over: str = ""  # Why an executable whose guards hold is not taken.
    fingerprint: Fingerprint | None = None  # To watch the trace with.

    def why_missed(self, *, has_guards: bool) -> str:
        with self.description.phases("lookup"):
            known = self.description.change or self.passed_over
            return known or self.description.stores.why_missed(self.guard_check if has_guards else None)

    def captured(self) -> list[Any]:
        """The arrays that the step's code and values hold."""
        return [] if self.guard_check is None else self.guard_check.arrays_met()


def describe(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier, phases: Phases) -> Description:
    """The first stage of a first call."""
    with phases("lookup"):
        signature, roots = describe_signature(call, specs)
        unattached = tracing.unattached_device()
        hardware = target_hardware(step.platforms(specs), unattached)
        if unattached is not None:  # The trace may ask JAX about this machine, so the real one must trace too.
            roots["the machine that builds ahead"] = target_hardware()
        request = Request(step.name, signature, step.describe_options(), hardware, target_settings())
        is_shared = step.options.cache and is_cache_enabled()
        private = None if is_shared else earlier.store
        stores = Stores(request, phases, private=private, strict=step.options.strict, can_load=unattached is None)
        is_trusted = not is_distrusted(step.name, step.code_digest)
    change = ""
    if all(other.key != request.key for other in earlier.requests):
        change = nearest_change(earlier.requests, request) or ""
    return Description(
        step=step,
        call=call,
        specs=specs,
        request=request,
        roots=roots,
        uses_guards=is_trusted and step.options.verify != "lowering",
        change=change,
        earlier=earlier,
        stores=stores,
        phases=phases,
    )


class Lookups:
    """One call's lookups, each for one choice of static numbers. None is made twice."""

    def __init__(self, description: Description) -> None:
        """`description` has no static numbers."""
        self._description = description
        self._done: dict[frozenset[int], Lookup] = {frozenset(): _look_up(description)}

    def first_hit(self) -> Hit | None:
        """Only a trace shows which numbers must be static, but stored signatures show which ones were."""
        hit = self._with_static(frozenset()).hit
        if hit is not None:
            return hit
        for static in self._stored_choices():
            hit = self._with_static(static).hit
            if hit is not None:
                return hit
        return None

    def for_tracing(self, static: frozenset[int], ranks: Consensus) -> Lookup:
        """The lookup with the numbers at these positions static, and a fingerprint if the step uses guards."""
        lookup = self._with_static(static)
        if lookup.guard_check is None:
            return lookup
        fingerprint = lookup.guard_check.new_fingerprint()
        if lookup.hit is not None:  # Another rank has to trace, so this one does too.
            lookup = dataclasses.replace(lookup, passed_over=ranks.reason)
        return dataclasses.replace(lookup, fingerprint=fingerprint)

    def _with_static(self, static: frozenset[int]) -> Lookup:
        if static not in self._done:
            plain = self._description
            specs = plain.step.with_static_numbers(plain.call, plain.specs, static)
            self._done[static] = _look_up(describe(plain.step, plain.call, specs, plain.earlier, plain.phases))
        return self._done[static]

    def _stored_choices(self) -> list[frozenset[int]]:
        """The static numbers that stored executables of this function were traced with, the latest first."""
        description = self._description
        numbers = description.step.numbers(description.call)
        if not numbers or not description.uses_guards:
            return []
        choices = []
        with description.phases("lookup"):
            for signature in description.stores.guarded_signatures():
                if signature.keys() != description.request.signature.keys():
                    continue
                static = static_in_signature(signature, description.call, numbers)
                if static and static not in choices:
                    choices.append(static)
        return choices[:_MAX_GUESSES]


def _look_up(description: Description) -> Lookup:
    """The second stage of a first call."""
    if not description.uses_guards:
        return Lookup(description)
    request = description.request
    stores = description.stores
    with description.phases("fingerprint"):
        roots = starting_point({**description.step.roots(), **description.roots})
    guard_check = GuardCheck(roots, description.phases)

    passed_over = ""
    for artifact in stores.candidates(name_pattern(request=request, start=guard_check.start)):
        manifest = artifact.manifest
        if manifest.request.key != request.key or not guard_check.holds(manifest.guards):
            continue
        calling = Calling.from_json(manifest.calling)
        passed_over = _why_refused(description, calling)
        if passed_over or calling.effects.arithmetic.wrapping_inputs(description.call.arrays):
            continue
        changes = _decoded_changes(description, calling)
        if changes is None:
            continue
        compiled = stores.load(artifact)
        if compiled is None:
            continue
        found = stores.take(artifact, compiled)
        captured = guard_check.arrays_met()
        hit = Hit(description=description, found=found, calling=calling, changes=changes, captured=captured)
        return Lookup(description, guard_check, hit)
    return Lookup(description, guard_check, passed_over=passed_over)


def _why_refused(description: Description, calling: Calling) -> str:
    """Why an executable whose guards hold must be traced all the same. Empty if it need not."""
    if is_recording() and calling.decisions:
        reason = "its tunable calls are being recorded"
    else:
        reason = calling.changed_settings()
    if description.stores.is_shared and is_unconfirmed(description.request):
        return "an audit could not confirm its stored executable"
    return reason


def _decoded_changes(description: Description, calling: Calling) -> Changes | None:
    try:
        return decode_changes(calling.effects.changes, description.call.graph)
    except (LookupError, TypeError, ValueError) as error:
        _report.log.info("A stored result cannot be rebuilt without tracing: %s", error)
        return None
