"""The audit: checking, by a later trace, an executable that was taken on guards alone.

`Audit` traces the step again and compares the programs. `Audits` decides when that happens for one function, and the
functions at the end tell the open checkpointers what follows from a stale executable.
"""

import enum
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from perfkit import _report, _spending
from perfkit._compat import python, tracing
from perfkit._text import summary
from perfkit.cache import (
    Manifest,
    Outline,
    Suspect,
    changes_between,
    distrust,
    guard_changes,
    outline_difference,
    outline_of,
    set_unconfirmed,
    suspect_key,
)
from perfkit.compiler import Spec
from perfkit.errors import StaleExecutableError
from perfkit.fingerprint import Fingerprint, starting_point
from perfkit.state import Call
from perfkit.step._lookup import Description
from perfkit.step._signature import describe_signature
from perfkit.step._step import Step
from perfkit.step._stored import Calling, Effects

# An audit waits for so many times the tracing time, so that it takes a small part of any run.
PATIENCE = 20
LEAST_WAIT_SECONDS = 60


class _Verdict(enum.Enum):
    SOUND = "a trace gives the same program"
    STALE = "a trace gives another program"
    MOVED_ON = "a trace gives another program, but so it would have after any first call"
    UNTRACEABLE = "no trace can be made, or none that two traces agree on"


class _Judgement(NamedTuple):
    verdict: _Verdict
    detail: str = ""


class _Traced(NamedTuple):
    outline: Outline
    effects: Effects


@dataclass(frozen=True)
class Audit:
    """The check of one executable. It holds no array of the call's, and no model."""

    step: Step
    call: Call
    specs: Sequence[Spec]
    manifest: Manifest
    calling: Calling
    ambience: tracing.Ambience

    @classmethod
    def of(cls, description: Description, manifest: Manifest, calling: Calling) -> "Audit":
        """Call this under the settings that the executable was looked up with."""
        call = description.call.without_data([spec.abstract() for spec in description.specs])
        return cls(description.step, call, description.specs, manifest, calling, tracing.capture_ambience())

    @property
    def tracing_seconds(self) -> float:
        return self.calling.evidence.seconds

    def run(self) -> _Judgement:
        """It compiles nothing, and runs the step's Python body on abstract arguments."""
        with tracing.restored_ambience(self.ambience), tracing.for_devices(self.step.devices(self.specs)):
            try:
                return self._judge()
            except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and the run must go on
                return _Judgement(_Verdict.UNTRACEABLE, f"tracing it failed with {summary(error)}")

    def _judge(self) -> _Judgement:
        change = self._change_since_first_call()  # First, since tracing may change values too.
        traced = self._trace()
        difference = outline_difference(self.calling.evidence.outline, traced.outline)
        if not difference and traced.effects != self.calling.effects:
            difference = "the structure or the static values of its result are not those of a trace now"
        if not difference:
            return _Judgement(_Verdict.SOUND)
        if change:
            return _Judgement(_Verdict.MOVED_ON, change)
        if not self._change_since_first_call() and self._trace() != traced:
            return _Judgement(_Verdict.UNTRACEABLE, "each trace of it gives another program")
        return _Judgement(_Verdict.STALE, difference)

    def _trace(self) -> _Traced:
        plan = self.calling.evidence.plan(self.step.options, self.call)
        with python.collector_paused():
            variant = self.step.build(self.call, self.specs, plan)
        return _Traced(outline_of(variant.lowered), Effects.of(variant.program, self.call))

    def _change_since_first_call(self) -> str:
        """What the program has changed since. As under `jax.jit`, an executable keeps its first call's values."""
        stored = self.manifest.guards
        assert stored is not None
        signature, roots = describe_signature(self.call, self.specs)
        changes = changes_between(self.manifest.request.signature, signature)
        if changes:
            return changes[0]
        fingerprint = Fingerprint(starting_point({**self.step.roots(), **roots}), {})
        fingerprint.replay(stored.ran)
        if fingerprint.guards() != stored:
            _, words = guard_changes(stored, fingerprint.guards())
            return words or "its code changed"
        return fingerprint.uncacheable_reason or self.calling.changed_settings()


class Finding(NamedTuple):
    """A stale executable. It is plain JSON, as ranks share it."""

    function: str
    code: str
    difference: str

    def suspect(self) -> Suspect:
        return Suspect(suspect_key(self.function), self.code)


class _AuditReport(NamedTuple):
    findings: list[Finding]
    warnings: list[str]


class AuditedRun(Protocol):
    """An open checkpointer, whose state a stale executable may have spoiled."""

    is_shared: bool  # With other ranks, which learn of a finding at the next save.

    def hold(self, audits: "Audits") -> None:
        """Keep them until the next save, even if their function is dropped."""

    def note(self, findings: Sequence[Finding]) -> None: ...
    def last_good_step(self) -> int | None: ...
    def describe_last_good(self) -> str: ...


audited_runs: weakref.WeakSet[AuditedRun] = weakref.WeakSet()
_all: weakref.WeakSet["Audits"] = weakref.WeakSet()


@dataclass(eq=False)
class _Waiting:
    audit: Audit
    on_sound: Callable[[], None]
    due: float = math.inf  # Until the first call has returned.


class Audits:
    """The audits that one compiled function is waiting for."""

    def __init__(self, step: Step, forget_executables: Callable[[], None]) -> None:
        self._step = step
        self._forget_executables = weakref.WeakMethod(forget_executables)
        self._lock = threading.RLock()
        self._next_due = math.inf
        self.waiting: list[_Waiting] = []
        self.has_unstarted = False
        self.is_inconclusive = False  # Set once an audit has settled nothing.

    def add(self, audit: Audit, on_sound: Callable[[], None]) -> None:
        self.waiting.append(_Waiting(audit, on_sound))
        self.has_unstarted = True
        _all.add(self)
        for run in list(audited_runs):
            run.hold(self)

    def start_clocks(self) -> None:
        """After a call that may have been an executable's first."""
        self.has_unstarted = False
        for waiting in list(self.waiting):
            if waiting.due == math.inf:
                waiting.due = time.monotonic() + max(LEAST_WAIT_SECONDS, PATIENCE * waiting.audit.tracing_seconds)
            self._next_due = min(self._next_due, waiting.due)

    def run_due(self) -> None:
        """At the start of a call. Ranks that share a run raise together, at its next save."""
        now = time.monotonic()
        if now >= self._next_due:
            report = self.run(due_by=now)
            if any(run.is_shared for run in audited_runs):
                report = report._replace(findings=[])
            self._act_on(report)

    def run_now(self) -> None:
        self._act_on(self.run())

    def run(self, due_by: float = math.inf) -> _AuditReport:
        """Run the audits that are due by then. Every open run hears of the findings."""
        report = _AuditReport([], [])
        with self._lock, _spending.Spending("compiling"):
            for waiting in [waiting for waiting in self.waiting if waiting.due <= due_by]:
                self._run(waiting, report)
                self.waiting.remove(waiting)
            self._next_due = min((waiting.due for waiting in self.waiting), default=math.inf)
        return report

    def _run(self, waiting: _Waiting, report: _AuditReport) -> None:
        name = self._step.name
        verdict, detail = waiting.audit.run()
        if verdict in (_Verdict.MOVED_ON, _Verdict.UNTRACEABLE):
            self.is_inconclusive = True
            set_unconfirmed(waiting.audit.manifest.request, True)
        if verdict is _Verdict.SOUND:
            waiting.on_sound()
        elif verdict is _Verdict.MOVED_ON:
            message = "%s keeps the values of its first call, so it cannot be audited (%s). The next start traces it."
            _report.log.warning(message, name, detail)
        elif verdict is _Verdict.UNTRACEABLE:
            report.warnings.append(f"The stored executable of {name} goes on unaudited, because {detail}.")
        else:
            finding = Finding(name, self._step.code_digest(), detail)
            report.findings.append(finding)
            distrust(finding.suspect())
            for run in list(audited_runs):
                run.note([finding])

    def _act_on(self, report: _AuditReport) -> None:
        if report.findings:
            retire_stale(report.findings)
            raise stale_error(report.findings, next(iter(audited_runs), None))
        for warning in report.warnings:
            _report.fallback(warning, strict=self._step.options.strict)

    def retire(self, functions: set[str]) -> None:
        forget_executables = self._forget_executables()
        if self._step.name in functions and forget_executables is not None:
            forget_executables()


def audits_are_unsettled() -> bool:
    """Whether any executable in this process has not been confirmed by a trace."""
    return any(audits.waiting or audits.is_inconclusive for audits in list(_all))


def run_audits() -> list[str]:
    """Run every waiting audit, and return the warnings. The open runs hear of the findings."""
    return [warning for audits in list(_all) for warning in audits.run().warnings]


def retire_stale(findings: Sequence[Finding]) -> None:
    """Have the functions traced from now on."""
    for finding in findings:
        distrust(finding.suspect())
    for audits in list(_all):
        audits.retire({finding.function for finding in findings})


def stale_error(
    findings: Sequence[Finding], run: AuditedRun | None, set_aside: str | None = None
) -> StaleExecutableError:
    """The error for these findings. `set_aside` is where the state was written instead of being saved."""
    sentences = [f"A stored executable of {found.function} was stale: {found.difference}." for found in findings]
    sentences = list(dict.fromkeys(sentences))
    sentences.append("Something that guards cannot see has changed, so what it computed in this process may be wrong.")
    if run is not None:
        sentences.append(run.describe_last_good())
    if set_aside is not None:
        sentences.append(f"The state is not saved as a step of the run. It is set aside in {set_aside}.")
    sentences.append("The function is traced from now on, so it is safe to start again.")
    error = StaleExecutableError(" ".join(sentences))
    error.last_good_step = None if run is None else run.last_good_step()
    error.set_aside = set_aside
    return error
