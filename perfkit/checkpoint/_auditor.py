"""Keeping the results of a stale executable out of a run's checkpoints."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from perfkit import _report
from perfkit.cache import Suspect, distrust
from perfkit.checkpoint._peers import Peers
from perfkit.errors import StaleExecutableError
from perfkit.step import Audits, Finding, audited_runs, audits_are_unsettled, retire_stale, run_audits, stale_error

ALWAYS_TRACED = "always-traced"  # A file for each function that was found stale. Only the files' names are read.
_MARKER = re.compile(r"([0-9a-f]{64})-([0-9a-f]{32})")
_MAX_HELD = 64


class AuditReview(NamedTuple):
    findings: list[Finding]
    warnings: list[str]
    unaudited: dict[str, Any] | None  # For the step's metadata, if some audit has yet to run, or settled nothing.


class Auditor:
    """One checkpointer's part in the audits of this process."""

    def __init__(self, directory: epath.Path, options: Any, peers: Peers, latest_step: int | None) -> None:
        self.is_shared = peers.are_several
        self._directory = directory
        self._peers = peers
        self._last_good = latest_step
        self._findings: list[Finding] = []
        self._has_refused = False
        self._held: deque[Audits] = deque(maxlen=_MAX_HELD)
        self._read_markers()
        if not options.read_only:
            audited_runs.add(self)

    def close(self) -> None:
        audited_runs.discard(self)
        self._held.clear()

    def start_from(self, step: int | None, unaudited: Mapping[str, Any] | None = None) -> None:
        """The state is now that of `step`, or a fresh one. No executable of this process has touched it."""
        self._last_good = step if unaudited is None else unaudited.get("last_good_step")
        if self._has_refused or not self.is_shared:  # Otherwise the other ranks have yet to hear of them.
            self._findings = []
            self._has_refused = False
        self._read_markers()  # The restored records have replaced this process's own.

    def review(self, *, has_time: bool) -> AuditReview:
        """Before a save. Each rank audits alone, and all then learn what any has found."""
        with self._peers.together("auditing"):
            warnings = run_audits() if has_time else []
            ranks = self._peers.gather({"findings": self._findings, "are_unsettled": audits_are_unsettled()})
        findings = list(dict.fromkeys(Finding(*finding) for rank in ranks for finding in rank["findings"]))
        self.note([finding for finding in findings if finding not in self._findings])
        is_unaudited = any(rank["are_unsettled"] for rank in ranks)
        return AuditReview(findings, warnings, self.doubt() if is_unaudited else None)

    def note_saved(self, step: int, review: AuditReview) -> None:
        if review.unaudited is None:
            self._last_good = step
            self._held.clear()
        for warning in review.warnings:  # Only now: a warning that is turned into an error must not cost the weights.
            _report.fallback(warning)

    def doubt(self) -> dict[str, Any]:
        return {"last_good_step": self._last_good}

    def rewind(self, step: int) -> None:
        if self._last_good is not None:
            self._last_good = min(self._last_good, step)

    def refusal(self, set_aside: str) -> StaleExecutableError:
        """Every save ends so until the state has been restored."""
        self._has_refused = True
        retire_stale(self._findings)
        return stale_error(self._findings, self, set_aside)

    def hold(self, audits: Audits) -> None:
        if audits not in self._held:
            self._held.append(audits)

    def note(self, findings: Sequence[Finding]) -> None:
        """The run's directory learns of them at once, as no later checkpoint may come to carry them."""
        self._findings += findings
        folder = self._directory / ALWAYS_TRACED
        for finding in findings:
            _report.log.error("A stored executable of %s was stale: %s.", finding.function, finding.difference)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "-".join(finding.suspect())).write_text(f"{finding.function}: {finding.difference}\n")
            except OSError as error:
                _report.log.error("A later start will have to find that out again: %s", error)

    def last_good_step(self) -> int | None:
        return self._last_good

    def describe_last_good(self) -> str:
        if self._last_good is None:
            return f"No step in {self._directory} is known to be good."
        return f"The last step that is known to be good is {self._last_good}, in {self._directory}."

    def _read_markers(self) -> None:
        folder = self._directory / ALWAYS_TRACED
        for path in folder.iterdir() if folder.is_dir() else ():
            if marker := _MARKER.fullmatch(path.name):
                distrust(Suspect(*marker.groups()))
