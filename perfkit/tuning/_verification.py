"""The check: which candidates give the reference's results, on inputs where a wrong one would not.

`Verifier` compares them on the given inputs, and then on those of `_probes.py`. Agreement on inputs that hide the
computation proves nothing, so `Coverage` tracks whether the check could have failed, and asks for more inputs until
it could.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from perfkit.progress import Progress
from perfkit.tuning._comparison import Nudge, Reference, Runnable, Subject, first_fault, is_inexact
from perfkit.tuning._outcomes import Trial
from perfkit.tuning._probes import Probes, Rows, overwrite_rows

_ON_MADE_UP_INPUTS = "on made-up inputs"


class FirstRun(NamedTuple):
    """A candidate's first run: its time on the slowest rank, and its flat results."""

    seconds: float
    outputs: list[Any]


@dataclass
class CheckResult:
    """What the check found about each candidate, by label."""

    seconds: dict[str, float] = field(default_factory=dict)  # The first run's, of those that passed.
    faults: dict[str, str] = field(default_factory=dict)
    unproven: list[str] = field(default_factory=list)  # They matched, but so would a wrong one have.
    gap: str = ""  # What the check could not see, which is why those are unproven.
    late: list[str] = field(default_factory=list)  # Time ran out before their check ended.

    def agreeing(self) -> list[str]:
        """The candidates that showed no difference, whether or not that proves anything."""
        return [*self.seconds, *self.unproven, *self.late]

    def refuse(self, name: str, fault: str) -> None:
        """Move a candidate from those that passed to those with a fault."""
        self.faults[name] = fault
        del self.seconds[name]

    def withdraw(self, names: Sequence[str]) -> list[str]:
        """Remove `names` from those that passed, and return them."""
        for name in names:
            del self.seconds[name]
        return list(names)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """Runs the check. Every rank takes the same steps, and `gather` gives all ranks' values."""

    first_run: Callable[[str, Runnable], FirstRun | None]  # Gives None if it fails.
    has_time: Callable[[float], bool]
    gather: Callable[[Any], list[Any]]
    progress: Progress
    by_element: bool

    def verify(self, programs: Mapping[str, Runnable]) -> CheckResult:
        """Check `programs` against the first of them that runs."""
        result = CheckResult()
        reference: Reference | None = None
        for name, program in programs.items():
            ran = self.first_run(name, program)
            if ran is None:
                continue
            result.seconds[name] = ran.seconds
            outputs = ran.outputs
            del ran  # Two sets of results may not fit the device.
            if reference is None:
                reference = Reference(outputs, program, by_element=self.by_element)
            else:
                fault = self._fault(reference, program, outputs, result.seconds[name])
                if fault:
                    result.refuse(name, fault)
            del outputs
        if reference is not None and len(result.seconds) > 1:
            self._probe({name: programs[name] for name in result.seconds}, reference, result)
        return result

    def _probe(self, programs: Mapping[str, Runnable], given: Reference, result: CheckResult) -> None:
        """Compare them on further inputs, until the check is known to see every part of the computation."""
        subjects = {name: program.subject for name, program in programs.items() if program.subject is not None}
        first = next(iter(programs))
        subject = subjects[first]
        probes = Probes(subject, [own.usage for own in subjects.values()], self.gather)
        coverage = Coverage(programs[first], subject, probes.rows(), self.gather)

        def rivals() -> list[str]:
            return [name for name in result.seconds if name != first]

        def run(values: Sequence[Any]) -> list[Any] | None:
            outputs, _ = self._run(subject.on(values), None)
            return outputs

        if any(own.usage.may_not_end for own in subjects.values()):
            coverage.add_results(given)
            result.gap = coverage.nan_gap() or self._gap_in_given(given, probes)
        else:
            coverage.add(given, subject.values, run)
            for values in _input_sets(probes, coverage):
                if not rivals():
                    break
                if not self.has_time(sum(result.seconds.values())):
                    result.late = result.withdraw(rivals())
                    return
                reference = self._compare_on(values, subject, {name: subjects[name] for name in rivals()}, result)
                if reference is not None and rivals():
                    coverage.add(reference, values, run)
            result.gap = coverage.gap()
        if result.gap:
            result.unproven = result.withdraw(rivals())

    def _gap_in_given(self, given: Reference, probes: Probes) -> str:
        """Why the given inputs alone prove too little, if they do.

        A loop that does not end cannot be interrupted, so no other inputs are tried.
        """
        is_weak = probes.doubtful or any(self.gather(bool(given.all_zero()) or given.has_allowance()))
        if is_weak:
            return "the inputs may hide a fault, and a while loop may not end on others"
        return ""

    def _compare_on(
        self, values: Sequence[Any], subject: Subject, rivals: Mapping[str, Subject], result: CheckResult
    ) -> Reference | None:
        """Refuse the rivals that differ on `values`. Returns the reference's results, or None if it fails there."""
        program = subject.on(values)
        outputs, _ = self._run(program, None)
        if outputs is None:
            return None
        reference = Reference(outputs, program, by_element=self.by_element)
        for name, rival in rivals.items():
            del outputs
            program = rival.on(values)
            outputs, fault = self._run(program, None)
            if outputs is not None:
                fault = self._fault(reference, program, outputs, result.seconds[name])
            if fault:
                result.refuse(name, f"{fault} {_ON_MADE_UP_INPUTS}")
        return reference

    def _fault(self, reference: Reference, program: Runnable, outputs: list[Any], seconds: float) -> str:
        """What differs once rounding is allowed for. Only the first nudge may overrun the time limit."""
        fault = self._on_any_rank(reference.difference(outputs, program))
        outputs.clear()  # Two sets of results may not fit the device.
        while fault:
            count = max(self.gather(reference.nudges_wanted()))
            if count == 0 or (count > 1 and not self.has_time((count + 1) * seconds)):
                break
            for _ in range(count):
                reference.allow_for_nudge(self._run_nudged)
            again, fault = self._run(program, None)
            if again is not None:
                fault = self._on_any_rank(reference.difference(again, program))
            del again
        return fault

    def _run_nudged(self, program: Runnable, nudge: Nudge) -> list[Any] | None:
        outputs, failure = self._run(program, nudge)
        if failure:
            self.progress.say(f"rounding is not allowed for, as the reference fails on nearby inputs: {failure}")
        return outputs

    def _run(self, program: Runnable, nudge: Nudge | None) -> tuple[list[Any] | None, str]:
        """The outputs, or None and the cause if it fails on any rank, as a program that validates its inputs may."""
        outputs = None
        failure = ""
        try:
            outputs = jax.tree.leaves(jax.block_until_ready(program.compiled(*program.inputs(nudge))))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            failure = Trial.of_error(error).error
        failure = self._on_any_rank(failure)
        if failure:
            return None, failure
        return outputs, ""

    def _on_any_rank(self, fault: str) -> str:
        return first_fault(self.gather(fault))


class Coverage:
    """Whether the check could have failed, by what the reference's runs have shown. Every rank holds the same."""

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
        """Take in one set of inputs: run the reference with rows overwritten, and note what the check notices.

        `reference` has the allowance that the candidates had. `run` gives None on a failure.
        """
        self.add_results(reference)
        self._is_lax |= any(self._gather(reference.is_lax()))
        decisions = self._on_any_rank(reference.decisions())
        for rows in list(self._unseen):
            if rows not in self._unseen:
                continue
            outputs = run(overwrite_rows(rows, values))
            if outputs is None:
                continue
            noticed = self._on_any_rank(reference.differing(outputs))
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
        """Note which results are free of NaN, not zero, or other than on the first set of inputs."""
        self._with_nan &= self._on_any_rank(reference.with_nan())
        self._zero &= set.intersection(*map(set, self._gather(reference.all_zero())))
        checksums = reference.checksums()
        if not self._checksums:
            self._checksums = checksums
        changed = [n for n, checksum in enumerate(checksums) if checksum != self._checksums[n]]
        self._constant -= self._on_any_rank(changed)

    def is_complete(self) -> bool:
        """Whether further inputs would add nothing."""
        return not (self._unseen or self._is_lax or self.gap())

    def gap(self) -> str:
        """What no input has let the check see. Empty if there is nothing."""
        if self.nan_gap():
            return self.nan_gap()
        if self._constant or self._zero:
            return f"{self._program.names[min(self._constant | self._zero)]} is the same on every input tried"
        for rows in self._unseen:
            if rows.is_single:
                continue
            # A program may never read the far end of a table, such as one of positions.
            is_sliced = any(n in self._subject.usage.sliced for n, _ in rows.axes)
            if not is_sliced or rows._replace(is_last=not rows.is_last) in self._unseen:
                return f"changing {rows} makes no clear difference"
        return ""

    def nan_gap(self) -> str:
        """Names a result that has had NaN on every input. Empty if none has."""
        if self._with_nan:
            return f"{self._program.names[min(self._with_nan)]} has NaN on every input tried"
        return ""

    def _on_any_rank(self, positions: list[int]) -> set[int]:
        return set().union(*self._gather(positions))

    def _weights(self, outputs: Sequence[Any]) -> set[int]:
        """The new state that is computed from more than its old value."""
        usage = self._subject.usage
        updated = [n for n in self._subject.updated if n in usage.blended]
        return {n for n in updated if is_inexact(outputs[n]) and outputs[n].size > 1}


def _input_sets(probes: Probes, coverage: Coverage) -> Iterator[Sequence[Any]]:
    """The usual sets of inputs, and then thorough ones for as long as they could add coverage."""
    yield from probes.usual()
    thorough = probes.thorough()
    while not coverage.is_complete():
        values = next(thorough, None)
        if values is None:
            return
        yield values
