"""Whether the check could have failed. Agreement on inputs that hide the computation proves nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from perfkit.tuning import _probes
from perfkit.tuning._comparison import Reference, Runnable, Subject, is_inexact
from perfkit.tuning._probes import Rows


class Coverage:
    """What the reference's runs have shown so far. Every rank holds the same."""

    def __init__(
        self, program: Runnable, subject: Subject, rows: list[Rows], gather: Callable[[Any], list[Any]]
    ) -> None:
        self._program = program
        self._subject = subject
        self._gather = gather
        self._unseen = rows
        self._with_nan = set(subject.usage.computed)  # In every run.
        self._constant = subject.usage.computed - set(subject.may_be_constant)
        self._zero = subject.usage.computed - set(subject.may_be_zero)
        self._is_lax = False
        self._checksums: list[int] | None = None

    def add(
        self, reference: Reference, values: Sequence[Any], run: Callable[[Sequence[Any]], Sequence[Any] | None]
    ) -> None:
        """Takes in one set of inputs, with the allowance that the candidates had. `run` gives None on a failure."""
        self.add_results(reference)
        self._is_lax |= any(self._gather(reference.is_lax()))
        decisions = set().union(*self._gather(reference.decisions()))
        for rows in list(self._unseen):
            if rows not in self._unseen:
                continue
            outputs = run(_probes.without(rows, values))
            if outputs is None:
                continue
            noticed = set().union(*self._gather(reference.differing(outputs)))
            self._constant -= noticed
            self._zero -= noticed
            # Under a learning rate of zero the loss still moves, but no fault of the gradient would show.
            weights = self._weights(outputs)
            if weights:
                noticed &= weights
            if not rows.is_single:  # That a quarter of the rows tips one sign says nothing about fewer.
                noticed -= decisions
            if noticed:
                self._unseen = [other for other in self._unseen if other not in (rows, rows._replace(is_single=False))]

    def add_results(self, reference: Reference) -> None:
        self._with_nan &= set().union(*self._gather(reference.with_nan()))
        self._zero &= set.intersection(*map(set, self._gather(reference.all_zero())))
        checksums = reference.checksums()
        self._checksums = self._checksums or checksums
        changed = [n for n, checksum in enumerate(checksums) if checksum != self._checksums[n]]
        self._constant -= set().union(*self._gather(changed))

    def is_complete(self) -> bool:
        """Whether further inputs would add nothing."""
        return not (self._unseen or self._is_lax or self.gap())

    def gap(self) -> str:
        """What no input has let the check see. Empty if there is nothing."""
        if self.nan_gap():
            return self.nan_gap()
        if self._constant or self._zero:
            return f"{self._program.names[min(self._constant | self._zero)]} is the same on every input tried"
        for rows in [rows for rows in self._unseen if not rows.is_single]:
            # A program may never read the far end of a table, such as one of positions.
            is_sliced = any(n in self._subject.usage.sliced for n, _ in rows.axes)
            if not is_sliced or rows._replace(is_last=not rows.is_last) in self._unseen:
                return f"changing {rows} makes no clear difference"
        return ""

    def nan_gap(self) -> str:
        return f"{self._program.names[min(self._with_nan)]} has NaN on every input tried" if self._with_nan else ""

    def _weights(self, outputs: Sequence[Any]) -> set[int]:
        """The new state that is computed from more than its old value."""
        usage = self._subject.usage
        updated = [n for n in self._subject.updated if n in usage.blended]
        return {n for n in updated if is_inexact(outputs[n]) and outputs[n].size > 1}
