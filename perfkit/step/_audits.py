"""When audits run, and what follows from a stale executable."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from perfkit import _report
from perfkit.cache import _distrust
from perfkit.errors import StaleExecutableError
from perfkit.step._audit import Audit, Verdict
from perfkit.step._step import Step

# An audit waits for so many times the tracing time, so that it takes a small part of any run.
PATIENCE = 20
LEAST_WAIT_SECONDS = 60


class Finding(NamedTuple):
    """A stale executable. It is plain JSON, as ranks share it."""

    function: str
    code: str
    difference: str

    def suspect(self) -> _distrust.Suspect:
        return _distrust.Suspect(_distrust.key_of(self.function), self.code)


class Report(NamedTuple):
    findings: list[Finding]
    warnings: list[str]


class Run(Protocol):
    """An open checkpointer, whose state a stale executable may have spoiled."""

    is_shared: bool  # With other ranks, which learn of a finding at the next save.

    def hold(self, audits: "Audits") -> None:
        """Keep them until the next save, even if their function is dropped."""

    def note(self, findings: Sequence[Finding]) -> None: ...
    def last_good_step(self) -> int | None: ...
    def describe_last_good(self) -> str: ...


runs: weakref.WeakSet[Run] = weakref.WeakSet()
_all: weakref.WeakSet["Audits"] = weakref.WeakSet()


@dataclass(eq=False)
class _Waiting:
    audit: Audit
    on_sound: Callable[[], None]
    due: float = math.inf  # Until the first call has returned.


class Audits:
    """Those of one compiled function."""

    def __init__(self, step: Step, forget_executables: Callable[[], None]) -> None:
        self._step = step
        self._forget_executables = weakref.WeakMethod(forget_executables)
        self._lock = threading.RLock()
        self._next_due = math.inf
        self.waiting: list[_Waiting] = []
        self.has_unstarted = False
        self.has_doubts = False  # Set once an audit has settled nothing.

    def add(self, audit: Audit, on_sound: Callable[[], None]) -> None:
        self.waiting.append(_Waiting(audit, on_sound))
        self.has_unstarted = True
        _all.add(self)
        for run in list(runs):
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
            if any(run.is_shared for run in runs):
                report = report._replace(findings=[])
            self._act_on(report)

    def run_now(self) -> None:
        self._act_on(self.run())

    def run(self, due_by: float = math.inf) -> Report:
        """Every open run hears of the findings."""
        report = Report([], [])
        with self._lock:
            for waiting in [waiting for waiting in self.waiting if waiting.due <= due_by]:
                self._run(waiting, report)
                self.waiting.remove(waiting)
            self._next_due = min((waiting.due for waiting in self.waiting), default=math.inf)
        return report

    def _run(self, waiting: _Waiting, report: Report) -> None:
        name = self._step.name
        verdict, detail = waiting.audit.run()
        if verdict in (Verdict.MOVED_ON, Verdict.UNTRACEABLE):
            self.has_doubts = True
            _distrust.set_unconfirmed(waiting.audit.manifest.request, True)
        if verdict is Verdict.SOUND:
            waiting.on_sound()
        elif verdict is Verdict.MOVED_ON:
            message = "%s keeps the values of its first call, so it cannot be audited (%s). The next start traces it."
            _report.log.warning(message, name, detail)
        elif verdict is Verdict.UNTRACEABLE:
            report.warnings.append(f"The stored executable of {name} goes on unaudited, because {detail}.")
        else:
            finding = Finding(name, self._step.code_digest(), detail)
            report.findings.append(finding)
            _distrust.add(finding.suspect())
            for run in list(runs):
                run.note([finding])

    def _act_on(self, report: Report) -> None:
        if report.findings:
            retire(report.findings)
            raise error_for(report.findings, next(iter(runs), None))
        for warning in report.warnings:
            _report.fallback(warning, strict=self._step.options.strict)

    def retire(self, functions: set[str]) -> None:
        forget_executables = self._forget_executables()
        if self._step.name in functions and forget_executables is not None:
            forget_executables()


def are_unsettled() -> bool:
    return any(audits.waiting or audits.has_doubts for audits in list(_all))


def run_all() -> list[str]:
    """Returns the warnings. The open runs hear of the findings."""
    return [warning for audits in list(_all) for warning in audits.run().warnings]


def retire(findings: Sequence[Finding]) -> None:
    """Have the functions traced from now on."""
    for finding in findings:
        _distrust.add(finding.suspect())
    for audits in list(_all):
        audits.retire({finding.function for finding in findings})


def error_for(findings: Sequence[Finding], run: Run | None, set_aside: str | None = None) -> StaleExecutableError:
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
