"""Keeping the results of a stale executable out of a run's checkpoints.

An executable that was taken on its guards is audited later, by tracing its function. `Auditor` runs the waiting audits
before a save, shares the findings between ranks, and remembers the last step that is known to be good. It marks a
stale function in the run's directory, so that every later start traces it.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from perfkit import _report
from perfkit.cache import Suspect, distrust
from perfkit.checkpoint._layout import Unaudited
from perfkit.checkpoint._peers import Peers
from perfkit.errors import StaleExecutableError
from perfkit.step import Audits, Finding, audited_runs, audits_are_unsettled, retire_stale, run_audits, stale_error

ALWAYS_TRACED = "always-traced"  # A file for each function that was found stale. Only the files' names are read.
_MARKER = re.compile(r"([0-9a-f]{64})-([0-9a-f]{32})")
_MAX_HELD = 64


class AuditReview(NamedTuple):
    """What the audits before a save found, on all ranks together."""

    findings: list[Finding]
    warnings: list[str]
    unaudited: Unaudited | None  # For the step's metadata, if some audit has yet to run, or settled nothing.


class Auditor:
    """One checkpointer's part in the audits of this process. It is an `AuditedRun` to `perfkit.step`."""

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
        """Stop taking part in the audits."""
        audited_runs.discard(self)
        self._held.clear()

    def start_from(self, step: int | None, unaudited: Unaudited | None = None) -> None:
        """Note that the state is now that of `step`, or a fresh one. No executable here has touched it."""
        if unaudited is None:
            self._last_good = step
        else:
            self._last_good = unaudited.get("last_good_step")
        if self._has_refused or not self.is_shared:  # Otherwise the other ranks have yet to hear of them.
            self._findings = []
            self._has_refused = False
        self._read_markers()  # The restored records have replaced this process's own.

    def review(self, *, has_time: bool) -> AuditReview:
        """Run the waiting audits before a save. Each rank audits alone, and all then learn what any has found."""
        with self._peers.together("auditing"):
            warnings = run_audits() if has_time else []
            ranks = self._peers.gather({"findings": self._findings, "are_unsettled": audits_are_unsettled()})
        findings: list[Finding] = []
        for rank in ranks:
            findings += [Finding(*fields) for fields in rank["findings"]]
        findings = list(dict.fromkeys(findings))
        self.note([finding for finding in findings if finding not in self._findings])
        unaudited = None
        if any(rank["are_unsettled"] for rank in ranks):
            unaudited = self.unaudited_note()
        return AuditReview(findings, warnings, unaudited)

    def note_saved(self, step: int, review: AuditReview) -> None:
        """Note that `step` is being saved. It is known to be good if every audit had passed."""
        if review.unaudited is None:
            self._last_good = step
            self._held.clear()
        for warning in review.warnings:  # Only now: a warning that is turned into an error must not cost the weights.
            _report.fallback(warning)

    def unaudited_note(self) -> Unaudited:
        """The note for a step that is saved although the audits have not cleared it."""
        return {"last_good_step": self._last_good}

    def rewind(self, step: int) -> None:
        """Note that the steps after `step` are set aside."""
        if self._last_good is not None:
            self._last_good = min(self._last_good, step)

    def refusal(self, set_aside: str) -> StaleExecutableError:
        """Make the error that ends this save, and every later one until the state has been restored."""
        self._has_refused = True
        retire_stale(self._findings)
        return stale_error(self._findings, self, set_aside)

    def hold(self, audits: Audits) -> None:
        """Keep a function's audits until the next save, even if the function is dropped."""
        if audits not in self._held:
            self._held.append(audits)

    def note(self, findings: Sequence[Finding]) -> None:
        """Log findings and mark them in the run's directory at once, as no later step may come to carry them."""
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
        """The last step that no stale executable can have touched."""
        return self._last_good

    def describe_last_good(self) -> str:
        """A sentence about `last_good_step`, for an error message."""
        if self._last_good is None:
            return f"No step in {self._directory} is known to be good."
        return f"The last step that is known to be good is {self._last_good}, in {self._directory}."

    def _read_markers(self) -> None:
        folder = self._directory / ALWAYS_TRACED
        if not folder.is_dir():
            return
        for path in folder.iterdir():
            marker = _MARKER.fullmatch(path.name)
            if marker:
                distrust(Suspect(*marker.groups()))
