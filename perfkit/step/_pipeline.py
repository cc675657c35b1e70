"""From a call's signature to an executable: found if it can be, traced if it must be."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax

from perfkit import _report
from perfkit._compat import executables, safe_compile, tracing, treedefs
from perfkit.cache import (
    Found,
    MemoryStore,
    Request,
    Search,
    Start,
    StartChoices,
    find_record,
    guard_partitioning_rules,
    is_cache_enabled,
    is_distrusted,
    is_unconfirmed,
    nearest_change,
    note_start,
    set_unconfirmed,
    target_hardware,
    target_settings,
)
from perfkit.compiler import (
    Arithmetic,
    Donation,
    NeedsValues,
    Program,
    Spec,
    StaticNumbers,
    are_numbers_passed,
    settle_static_numbers,
    static_in_signature,
    static_numbers_at,
    static_numbers_of,
    with_static_numbers,
)
from perfkit.distributed import Consensus, RowCheck
from perfkit.errors import PerfkitWarning, RematWarning
from perfkit.fingerprint import Fingerprint, starting_point
from perfkit.planning import Planning, remat_shortcomings
from perfkit.state import Call, Changes, decode_changes
from perfkit.step import _stored
from perfkit.step._audit import Audit
from perfkit.step._executable import Executable, Source, Status
from perfkit.step._signature import describe_signature
from perfkit.step._step import Step
from perfkit.timing import Phases
from perfkit.tuning import candidate_of, is_recording

_MAX_GUESSES = 4
_NO_AUTOMATIC_PGLE = (
    "JAX_ENABLE_PGLE does not apply to the steps that perfkit compiles, which get the ordinary build. To guide them by "
    "a profile, name it in XLA_FLAGS with --xla_gpu_pgle_profile_file_or_directory_path."
)


class Earlier(NamedTuple):
    """What a function remembers of its earlier executables."""

    store: MemoryStore  # Its own, for when it may use no other.
    requests: Sequence[Request]
    # What all ranks have prepared together, by the key of the request in which every number is traced.
    agreed: dict[str, list[StaticNumbers]]


class Prepared(NamedTuple):
    executable: Executable
    status: Status
    request: Request
    audit: Audit | None  # Set if a trace is to check it later.


class _Hit(NamedTuple):
    """An executable whose guards hold."""

    found: Found
    changes: Changes
    calling: Any


def trace_alone(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier) -> tuple[Program, tuple[Spec, ...]]:
    """The trace that `prepare` would compile, and its specs. Only a search for its plan compiles anything."""

    def attempt(static: frozenset[int]) -> tuple[Program, tuple[Spec, ...]]:
        final = with_static_numbers(specs, static_numbers_at(static, call.arrays))
        if not step.options.needs_search():
            return step.trace(call, final, None, Phases(), step.options.fixed_plan()), final
        preparation = _Preparation(step, call, final, earlier, Phases())
        with preparation.peers(is_agreed=False, is_call=False) as peers:
            try:
                return preparation.planning(peers).choose(), final
            except NeedsValues as need:  # Every rank has it, so it is no failure to tell them of.
                needed = need
        raise needed

    with tracing.for_devices(step.devices(specs)):
        return settle_static_numbers(attempt)


def prepare(step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier, *, is_call: bool) -> Prepared:
    if safe_compile.is_pgle_enabled():
        _report.warn_once(PerfkitWarning(_NO_AUTOMATIC_PGLE))
    phases = Phases()

    @functools.cache
    def with_static(positions: frozenset[int]) -> _Preparation:
        final = with_static_numbers(specs, static_numbers_at(positions, call.arrays))
        return _Preparation(step, call, final, earlier, phases)

    def guesses() -> Iterator[_Preparation]:
        """Only a trace shows which numbers must be static, but stored signatures show which ones were."""
        yield plain
        yield from map(with_static, plain.static_numbers_stored())

    with tracing.for_devices(step.devices(specs)):
        plain = with_static(frozenset())
        agreed = earlier.agreed.get(plain.request.key, [])
        is_agreed = any(are_numbers_passed(static, call.arrays) for static in agreed)
        with plain.peers(is_agreed=is_agreed, is_call=is_call) as peers:
            found = next((guess for guess in guesses() if guess.hit is not None), plain)
            prepared = found.without_tracing(peers)
            prepared = prepared or settle_static_numbers(lambda static: with_static(static).by_tracing(peers))
    if peers.took_part:
        earlier.agreed[plain.request.key] = [*agreed, prepared.executable.static]
    row_check = None
    if peers.lockstep is not None and step.compares_local_arrays:
        row_check = RowCheck(step.name, call, peers.lockstep)
    executable = dataclasses.replace(prepared.executable, lockstep=peers.lockstep, row_check=row_check)
    return prepared._replace(executable=executable)


class _Preparation:
    """For one choice of static numbers."""

    def __init__(self, step: Step, call: Call, specs: Sequence[Spec], earlier: Earlier, phases: Phases) -> None:
        self._step, self._call, self._specs, self._phases = step, call, specs, phases
        with self._phases("lookup"):
            signature, self._roots = describe_signature(call, specs)
            unattached = tracing.unattached_device()
            hardware = target_hardware(step.platforms(specs), unattached)
            if unattached is not None:  # The trace may ask JAX about this machine, so the real one must trace too.
                self._roots["the machine that builds ahead"] = target_hardware()
            self.request = request = Request(step.name, signature, step.describe_options(), hardware, target_settings())
            self._is_stored = step.options.cache and is_cache_enabled()
            private = None if self._is_stored else earlier.store
            self._search = Search(request, private, step.options.strict, self._phases, can_load=not unattached)
            self._is_distrusted = is_distrusted(step.name, step.code_digest)
        is_new = all(other.key != request.key for other in earlier.requests)
        self._change = (nearest_change(earlier.requests, request) if is_new else None) or ""
        self._passed_over = ""  # Why an executable whose guards hold was not taken.
        self._uses_guards = step.options.verify != "lowering" and not self._is_distrusted
        self._fingerprint: Fingerprint | None = None

    def peers(self, *, is_agreed: bool, is_call: bool) -> Consensus:
        compared = self._call if self._step.compares_local_arrays else None
        return Consensus(
            self.request.function, self._step.devices(self._specs), is_agreed, compared, is_call, self._phases
        )

    def static_numbers_stored(self) -> list[frozenset[int]]:
        """The choices that stored executables of this function were traced with, the latest first."""
        numbers = self._step.numbers(self._call)
        if not numbers or not self._uses_guards:
            return []
        with self._phases("lookup"):
            alike = [other for other in self._search.signatures() if other.keys() == self.request.signature.keys()]
            choices = [static_in_signature(signature, self._call, numbers) for signature in alike]
        return list(dict.fromkeys(filter(None, choices)))[:_MAX_GUESSES]

    @functools.cached_property
    def hit(self) -> _Hit | None:
        if not self._uses_guards:
            return None
        with self._phases("fingerprint"):
            roots = starting_point({**self._step.roots(), **self._roots})
        outcome = self._search.by_guards(roots, self._accept)
        if isinstance(outcome, Fingerprint):
            self._fingerprint = outcome
            return None
        found, (changes, calling) = outcome
        return _Hit(found, changes, calling)

    def _accept(self, calling: Any) -> tuple[Changes, Any] | None:
        """For an executable whose guards hold."""
        is_wanted = is_recording() and calling["decisions"]
        self._passed_over = "its tunable calls are being recorded" if is_wanted else _stored.what_changed(calling)
        if self._is_stored and is_unconfirmed(self.request):
            self._passed_over = "an audit could not confirm its stored executable"
        if self._passed_over or Arithmetic.from_json(calling["arithmetic"]).wrapping_inputs(self._call.arrays):
            return None
        try:
            return decode_changes(calling["changes"], self._call.graph), calling
        except (LookupError, TypeError, ValueError) as error:
            _report.log.info("A stored result cannot be rebuilt without tracing: %s", error)
            return None

    def without_tracing(self, peers: Consensus) -> Prepared | None:
        hit = self.hit
        if not peers.all_found(hit and hit.calling["program"]) or hit is None:
            return None
        found, changes, calling = hit
        for key in calling["records"]:  # Later checkpoints then carry them too.
            find_record(key)
        donation, arithmetic = Donation.from_json(calling["donation"]), Arithmetic.from_json(calling["arithmetic"])
        hyperparams = _stored.decode_hyperparams(calling)
        status = self._status(found, [self._change], traced=False, remat=calling["remat"], hyperparams=hyperparams)
        executable = self._executable(found, changes, donation, arithmetic, [])
        audit = None
        if self._step.options.verify == "audit" and tracing.unattached_device() is None and found.artifact:
            audit = Audit.of(self._step, self._call, self._specs, found.artifact.manifest)
        return Prepared(executable, status, self.request, audit)

    def planning(self, peers: Consensus) -> Planning:
        return Planning(self._step, self._call, self._specs, self._search, peers, self._fingerprint, self._phases)

    def by_tracing(self, peers: Consensus) -> Prepared:
        step, search = self._step, self._search
        if self.hit is not None:  # Another rank has to trace, so this one does too.
            self._fingerprint, self._change = search.new_fingerprint(), self._change or peers.reason
        fingerprint, planning = self._fingerprint, self.planning(peers)
        trace = planning.choose()
        if fingerprint is not None:
            guard_partitioning_rules(fingerprint, trace.lowered)
        effects = self._encode_effects(trace)
        obstacle = self._obstacle_to_guards(trace)
        has_guards = fingerprint is not None and obstacle is None
        with self._phases("lookup"):
            reasons = [self._change or self._passed_over or search.why_missed(has_guards=has_guards), *trace.notes]
        if step.options.verify == "lowering":
            reasons.append('verify="lowering" always traces')
        elif obstacle is not None:
            reasons.append(f"it is traced in every process, because {obstacle.cause}; {obstacle.cure}")

        reads = fingerprint.guards() if fingerprint else None
        program, jointly = peers.must_compile(trace.lowered, search, reads.items if reads else {})
        remat = trace.remat() if trace.session else None
        calling = None
        if has_guards:
            with self._phases("store"):
                evidence = _stored.encode_evidence(trace, step.options, self._call)
            tuned = _stored.encode(step, trace, planning.record if step.options.tuning.seconds else None)
            records = list(filter(None, [planning.record]))
            calling = {**effects, **tuned, "program": program, "remat": remat, "records": records, "audit": evidence}
        found = search.by_program(trace.lowered, reads if has_guards else None, calling, jointly=jointly)
        if self._is_stored:
            set_unconfirmed(self.request, False)

        # What cannot be stored at all has had its own warning.
        if obstacle is not None and self._is_stored and found.artifact is not None:
            _warn_of_tracing(step.name, obstacle)
        faults = [] if step.options.memory.budget else remat_shortcomings(trace, found.memory_bytes)
        for fault in faults:
            _report.warn(RematWarning(f"In {step.name}, {fault}."))
        reasons += [peers.reason, *search.faults(), *faults]
        status = self._status(found, reasons, traced=True, remat=remat, hyperparams=_stored.hyperparams(step, trace))
        _report.log.info("Traced %s: %s", step.name, status.reason)
        executable = self._executable(found, trace.changes, trace.donation, trace.arithmetic, trace.captured)
        return Prepared(executable, status, self.request, None)

    def _encode_effects(self, trace: Program) -> dict[str, Any]:
        if self._fingerprint is None:
            return {}
        try:
            return _stored.encode_effects(trace, self._call)
        except treedefs.UndescribableError as error:
            self._fingerprint.cannot_vouch(f"its result holds {error} that only tracing can make")
            return {}

    def _obstacle_to_guards(self, trace: Program) -> "_Obstacle | None":
        """Why a step that wants to resume untraced cannot."""
        if self._step.options.verify == "lowering":
            return None
        if self._is_distrusted:
            cure = "have it read whatever changed as a plain value, as any edit to its code lifts this"
            return _Obstacle("an audit found a stored executable of it stale", cure)
        if self._fingerprint is not None and self._fingerprint.doubt:
            cause, _, cure = self._fingerprint.doubt.partition("; ")
            return _Obstacle(cause, cure or "move that out of the step, and pass the step what it needs")
        if executables.has_callbacks(trace.lowered):
            cure = "return the values from the step instead, and print or check them outside it"
            return _Obstacle("it calls back into Python", cure)
        return None

    def _executable(
        self, found: Found, changes: Changes, donation: Donation, arithmetic: Arithmetic, captured: list[Any]
    ) -> Executable:
        return Executable(
            compiled=found.compiled,
            changes=changes,
            donation=donation,
            captured=[*captured, *(array for array, _ in self._search.array_hashes.values())],
            static=static_numbers_of(self._specs),
            arithmetic=arithmetic,
            artifact=found.artifact,
        )

    def _status(self, found: Found, reasons: Sequence[str], **fields: Any) -> Status:
        """It also goes into the figures that checkpoints keep."""
        distinct = [reason for n, reason in enumerate(reasons) if not any(reason in other for other in reasons[:n])]
        status = Status(
            source=cast(Source, found.source),
            reason="; ".join(filter(None, distinct)),
            memory_bytes=found.memory_bytes,
            seconds=dict(self._phases.seconds),
            **fields,
        )
        if self._step.options.cache:
            _note_start(self.request, status, found.compiled, self._step.options.memory.budget)
        return status


class _Obstacle(NamedTuple):
    cause: str
    cure: str


def _warn_of_tracing(name: str, obstacle: _Obstacle) -> None:
    """Once for each function. Nothing has failed, so `strict` does not apply."""
    _report.fallback(
        f"{name} will be traced again at every start, because {obstacle.cause}; {obstacle.cure}. "
        'To accept that without this warning, compile it with verify="lowering".',
        cause=("traced in every process", name),
    )


def _note_start(request: Request, status: Status, compiled: jax.stages.Compiled, budget: int | None) -> None:
    hyperparams = {name: candidate_of(config).label for name, config in status.hyperparams.items()}
    start = Start(time.time(), status.source, status.reason, dict(status.seconds))
    plan = StartChoices(budget, dict(status.remat or {}), hyperparams)
    note_start(request.key, request.function, start, plan, compiled)
