"""From a call's signature to an executable: found if it can be, traced if it must be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax

from perfkit._compat import treedefs
from perfkit.cache import _explain, _fingerprint, _report, _settings, _target
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._manifest import Request
from perfkit.cache._memory import MemoryStore
from perfkit.cache._search import Found, Search
from perfkit.state import _codec
from perfkit.state._changes import Changes
from perfkit.step import _signature
from perfkit.step._call import Call
from perfkit.step._donation import Donation
from perfkit.step._specs import Spec
from perfkit.step._status import Source, Status
from perfkit.step._step import Step, Trace
from perfkit.timing import Phases


@dataclass(frozen=True)
class Executable:
    """A compiled program, and how to call it with arguments of one structure."""

    compiled: jax.stages.Compiled
    changes: Changes
    donation: Donation
    captured: Sequence[Any]
    artifact: Any = None  # Held so that checkpoints carry it for as long as it can run.


def prepare(
    step: Step, call: Call, specs: Sequence[Spec], private: MemoryStore, earlier: Sequence[Request]
) -> tuple[Executable, Status, Request]:
    """`private` is the function's own store, for when it may use no other. `earlier` are its other signatures."""
    phases, options = Phases(), step.options
    with phases("lookup"):
        signature, roots = _signature.describe(call, specs)
        hardware = _target.hardware(step.platforms(specs))
        request = Request(step.name, signature, step.describe_options(), hardware, _target.settings())
        search = Search(request, None if options.cache and _settings.is_enabled() else private, options.strict, phases)
    is_new = all(other.key != request.key for other in earlier)
    change = (_explain.nearest(earlier, request) if is_new else None) or ""

    fingerprint = None
    if options.verify == "guards":
        with phases("fingerprint"):
            roots = _fingerprint.starting_point({**step.roots(), **roots})
        outcome = search.by_guards(roots, lambda calling: _decode(calling, call))
        if not isinstance(outcome, Fingerprint):
            found, (changes, donation) = outcome
            captured = [array for array, _ in search.array_hashes.values()]
            executable = Executable(found.compiled, changes, donation, captured, found.artifact)
            return executable, _status(found, False, [change], phases), request
        fingerprint = outcome

    trace = step.trace(call, specs, fingerprint, phases)
    calling = _encode(trace, call, fingerprint) if fingerprint else None
    with phases("lookup"):
        reasons = [change or search.why_missed(has_guards=fingerprint is not None and not fingerprint.doubt)]
    if fingerprint is None:
        reasons.append('verify="lowering" always traces')
    elif fingerprint.doubt:
        reasons.append(f"it is traced in every process, because {fingerprint.doubt}")
    guards = fingerprint.guards() if fingerprint and not fingerprint.doubt else None
    found = search.by_program(trace.lowered, guards, calling if guards else None)
    captured = [*trace.captured, *(array for array, _ in search.array_hashes.values())]
    executable = Executable(found.compiled, trace.changes, trace.donation, captured, found.artifact)
    status = _status(found, True, [*reasons, *search.faults()], phases)
    _report.log.info("Traced %s: %s", step.name, status.reason)
    return executable, status, request


def _encode(trace: Trace, call: Call, fingerprint: Fingerprint) -> Any:
    try:
        return {"changes": _codec.encode(trace.changes, call.graph), "donation": list(map(list, trace.donation))}
    except treedefs.UndescribableError as error:
        fingerprint.cannot_vouch(f"its result holds {error} that only tracing can make")
        return None


def _decode(calling: Any, call: Call) -> tuple[Changes, Donation] | None:
    try:
        return _codec.decode(calling["changes"], call.graph), Donation(*map(tuple, calling["donation"]))
    except (LookupError, TypeError, ValueError) as error:
        _report.log.info("A stored result cannot be rebuilt without tracing: %s", error)
        return None


def _status(found: Found, traced: bool, reasons: Sequence[str], phases: Phases) -> Status:
    distinct = [reason for n, reason in enumerate(reasons) if not any(reason in other for other in reasons[:n])]
    return Status(
        source=cast(Source, found.source),
        traced=traced,
        reason="; ".join(filter(None, distinct)),
        memory_bytes=found.memory_bytes,
        seconds=dict(phases.seconds),
    )
