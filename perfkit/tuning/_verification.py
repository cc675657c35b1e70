"""The check: which programs give the reference's results, on inputs where a wrong one would not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit.progress import Progress
from perfkit.tuning._comparison import Nudge, Reference, Runnable, Subject
from perfkit.tuning._coverage import Coverage
from perfkit.tuning._outcomes import Trial
from perfkit.tuning._probes import Probes

_INVENTED = "on made-up inputs"


@dataclass
class Verdict:
    seconds: dict[str, float] = field(default_factory=dict)  # The first run's, of those that passed.
    faults: dict[str, str] = field(default_factory=dict)
    unproven: list[str] = field(default_factory=list)  # They matched, but so would a wrong one have.
    gap: str = ""  # Why.
    late: list[str] = field(default_factory=list)  # Time ran out before their check ended.

    def agreeing(self) -> list[str]:
        return [*self.seconds, *self.unproven, *self.late]

    def refuse(self, name: str, fault: str) -> None:
        self.faults[name] = fault
        del self.seconds[name]

    def withdraw(self, names: Sequence[str]) -> list[str]:
        for name in names:
            del self.seconds[name]
        return list(names)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    first_run: Callable[[str, Runnable], tuple[float, Any] | None]  # Gives None if it fails.
    has_time: Callable[[float], bool]
    gather: Callable[[Any], list[Any]]
    progress: Progress
    by_element: bool

    def verify(self, programs: Mapping[str, Runnable]) -> Verdict:
        """The first of them that runs is the reference."""
        verdict = Verdict()
        reference: Reference | None = None
        for name, program in programs.items():
            ran = self.first_run(name, program)
            if ran is None:
                continue
            verdict.seconds[name], outputs = ran
            del ran
            if reference is None:
                reference = Reference(outputs, program, by_element=self.by_element)
            else:
                fault = self._fault(reference, program, outputs, verdict.seconds[name])
                if fault:
                    verdict.refuse(name, fault)
            del outputs
        if reference is not None and len(verdict.seconds) > 1:
            self._probe({name: programs[name] for name in verdict.seconds}, reference, verdict)
        return verdict

    def _probe(self, programs: Mapping[str, Runnable], given: Reference, verdict: Verdict) -> None:
        """Compares them on further inputs, until the check is known to see every part of the computation."""
        subjects = {name: program.subject for name, program in programs.items() if program.subject is not None}
        first = next(iter(programs))
        subject = subjects[first]
        probes = Probes(subject, [own.usage for own in subjects.values()], self.gather)
        coverage = Coverage(programs[first], subject, probes.rows(), self.gather)

        def rivals() -> list[str]:
            return [name for name in verdict.seconds if name != first]

        def run(values: Sequence[Any]) -> list[Any] | None:
            return self._run(subject.on(values), None)[0]

        if any(own.usage.may_not_end for own in subjects.values()):
            coverage.add_results(given)
            verdict.gap = coverage.nan_gap() or self._gap_in_given(given, probes)
        else:
            coverage.add(given, subject.values, run)
            for values in _sequence(probes, coverage):
                if not rivals():
                    break
                if not self.has_time(sum(verdict.seconds.values())):
                    verdict.late = verdict.withdraw(rivals())
                    return
                reference = self._compare_on(values, subject, {name: subjects[name] for name in rivals()}, verdict)
                if reference is not None and rivals():
                    coverage.add(reference, values, run)
            verdict.gap = coverage.gap()
        if verdict.gap:
            verdict.unproven = verdict.withdraw(rivals())

    def _gap_in_given(self, given: Reference, probes: Probes) -> str:
        """A loop that does not end cannot be interrupted, so no other inputs are tried."""
        is_weak = probes.doubtful or any(self.gather(bool(given.all_zero()) or given.has_allowance()))
        return "the inputs may hide a fault, and a while loop may not end on others" if is_weak else ""

    def _compare_on(
        self, values: Sequence[Any], subject: Subject, rivals: Mapping[str, Subject], verdict: Verdict
    ) -> Reference | None:
        """None if the reference refuses these inputs."""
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
                fault = self._fault(reference, program, outputs, verdict.seconds[name])
            if fault:
                verdict.refuse(name, f"{fault} {_INVENTED}")
        return reference

    def _fault(self, reference: Reference, program: Runnable, outputs: list[Any], seconds: float) -> str:
        """What differs once rounding is allowed for. Only the first nudge may overrun the time limit."""
        fault = self._any(reference.difference(outputs, program))
        outputs.clear()  # Two sets of results may not fit the device.
        while fault:
            count = max(self.gather(reference.nudges_wanted()))
            if count == 0 or (count > 1 and not self.has_time((count + 1) * seconds)):
                break
            for _ in range(count):
                reference.allow_for_nudge(self._run_nudged)
            again, fault = self._run(program, None)
            if again is not None:
                fault = self._any(reference.difference(again, program))
            del again
        return fault

    def _run_nudged(self, program: Runnable, nudge: Nudge) -> list[Any] | None:
        outputs, failure = self._run(program, nudge)
        if failure:
            self.progress.say(f"rounding is not allowed for, as the reference fails on nearby inputs: {failure}")
        return outputs

    def _run(self, program: Runnable, nudge: Nudge | None) -> tuple[list[Any] | None, str]:
        """The outputs, or None and the cause if it fails on any rank, as a program that validates its inputs may."""
        outputs, failure = None, ""
        try:
            outputs = jax.tree.leaves(jax.block_until_ready(program.compiled(*program.inputs(nudge))))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            failure = Trial.of_error(error).error
        failure = self._any(failure)
        return (None, failure) if failure else (outputs, "")

    def _any(self, fault: str) -> str:
        return next(filter(None, self.gather(fault)), "")


def _sequence(probes: Probes, coverage: Coverage) -> Iterator[Sequence[Any]]:
    yield from probes.usual()
    thorough = probes.thorough()
    while not coverage.is_complete():
        values = next(thorough, None)
        if values is None:
            return
        yield values
