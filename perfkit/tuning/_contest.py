"""Compiled candidates, checked against a reference and raced. Single calls and whole steps both come here."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit import timing
from perfkit.errors import TuningError
from perfkit.progress import Progress
from perfkit.timing import Deadline
from perfkit.tuning import _timing
from perfkit.tuning._comparison import Runnable
from perfkit.tuning._options import EngineOptions
from perfkit.tuning._outcomes import Outcome, Trial
from perfkit.tuning._timing import ProfilerUnavailableError, RaceRules, far_slower, race
from perfkit.tuning._verification import CheckResult, Verifier
from perfkit.tuning._workers import OutOfTime, Task

_SETTLED_BY_FIRST_RUN_SECONDS = 0.25  # A shorter first run may be all warming up.
_PROFILED_ON_CPU_SECONDS = 1e-3  # Beyond this dispatch does not matter, and the CPU's profiler slows loops down.
_GRACE_SECONDS = 1.0  # For a first run that starts as time runs out.


@dataclass(frozen=True, kw_only=True)
class Contest:
    engine: EngineOptions
    rules: RaceRules
    deadline: Deadline
    progress: Progress
    platform: str
    check: bool
    is_whole_step: bool = False
    pattern: str | None = None
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # All ranks then take the same decisions.
    _trials: dict[str, Trial] = field(default_factory=dict)
    mismatched: set[str] = field(default_factory=set)
    _passed: dict[str, float] = field(default_factory=dict)  # The seconds of their first runs.

    def hold(self, programs: Mapping[str, Runnable | Exception], entrants: Sequence[str], first: str) -> Outcome:
        """`first` is the reference, and the incumbent if it is an entrant."""
        working: dict[str, Runnable] = {}
        twins, by_digest = {}, dict[str, str]()
        for name in sorted(programs, key=lambda name: name != first):
            if isinstance(program := programs[name], Exception):
                self._trials[name] = Trial.of_error(program)
                continue
            twin = by_digest.setdefault(program.digest or name, name)
            if twin != name and program.is_like(working[twin]):
                twins[name] = twin
            else:
                working[name] = program
        # An entrant that is the reference's program runs under the reference's name.
        racers = {twins.get(name, name) for name in entrants}
        passed = self._screen(working, first)
        self._passed.update(
            {name: passed[twins.get(name, name)] for name in programs if twins.get(name, name) in passed}
        )
        seconds = {name: own for name, own in passed.items() if name in racers}
        winner = self._time({name: working[name] for name in seconds}, seconds, first)
        self.mismatched.update(name for name, twin in twins.items() if twin in self.mismatched)
        trials = {name: self._trials[twins.get(name, name)] for name in entrants}
        winners = [name for name in (winner, *entrants) if name in trials and twins.get(name, name) == winner]
        return Outcome(winners[0], trials) if winners else self.with_default(Outcome(None, trials), first)

    def with_default(self, outcome: Outcome, default: str) -> Outcome:
        """For when no entrant is left. A default outside the grid then wins, if it works."""
        if default in outcome.trials or not self.has_run(default):
            return outcome
        return Outcome(default, {**outcome.trials, default: Trial(seconds=self._passed[default])})

    def has_run(self, name: str) -> bool:
        """Whether it ran, and matched the reference."""
        return name in self._passed

    def difference(self, reference: Runnable | Exception, program: Runnable | Exception) -> Trial | None:
        """Without an error if they match, and None if either cannot run. This contest's own trials stay as they are."""
        if isinstance(reference, Exception) or isinstance(program, Exception):
            return None
        if reference.digest is not None and reference.digest == program.digest:
            return Trial()
        verdict = dataclasses.replace(self, _trials={})._verify({"reference": reference, "other": program})
        if "reference" not in verdict.seconds:
            return None
        return Trial() if "other" in verdict.seconds else _refusals(verdict).get("other")

    def _screen(self, programs: Mapping[str, Runnable], first: str) -> dict[str, float]:
        """The first run's time, of those that run and match."""
        verdict = self._verify(programs)
        if self.check and first not in verdict.seconds:
            if first in self._trials and self._trials[first].limit is not None:  # It may work, so nothing replaces it.
                verdict.late += verdict.withdraw(list(verdict.seconds))
            elif verdict.faults:
                verdict = self._by_majority(programs, verdict)
        self.mismatched.update(verdict.faults)
        self._trials.update(_refusals(verdict))
        return verdict.seconds

    def _by_majority(self, programs: Mapping[str, Runnable], verdict: CheckResult) -> CheckResult:
        """If the reference fails, trust the result that most candidates share. If they are tied, trust none."""
        groups = [verdict]
        while groups[-1].faults:
            groups.append(self._verify({name: programs[name] for name in groups[-1].faults}))
        ranked = sorted(groups, key=lambda group: -len(group.agreeing()))
        is_tied = len(ranked[0].agreeing()) == len(ranked[1].agreeing())
        chosen = CheckResult() if is_tied else ranked[0]
        fault = "the default fails, and no more candidates give its results than give others"
        others = [name for group in groups if group is not chosen for name in group.agreeing()]
        return dataclasses.replace(chosen, faults=dict.fromkeys(others, fault))

    def _verify(self, programs: Mapping[str, Runnable]) -> CheckResult:
        if self.check:
            verifier = Verifier(
                first_run=self._first_run,
                has_time=self._has_time,
                gather=self.gather,
                progress=self.progress,
                by_element=not self.is_whole_step,
            )
            return verifier.verify(programs)
        verdict = CheckResult()
        for name, program in programs.items():
            ran = self._first_run(name, program)
            if ran is not None:
                verdict.seconds[name] = ran[0]
            del ran  # Two sets of results may not fit the device.
        return verdict

    def _any(self, fault: str) -> str:
        return next(filter(None, self.gather(fault)), "")

    def _first_run(self, name: str, program: Runnable) -> tuple[float, Any] | None:
        def run() -> tuple[float, Any]:
            inputs = jax.block_until_ready(program.inputs(None))
            clock, outputs = Deadline(), jax.block_until_ready(program.compiled(*inputs))
            return clock.spent(), outputs

        failure, seconds, outputs = None, 0.0, None
        try:
            seconds, outputs = run() if self.is_whole_step or self.deadline.seconds == math.inf else self._in_time(run)
        except (jax.errors.JaxRuntimeError, ValueError, OutOfTime) as error:
            failure = Trial.of_error(error)
        if fault := self._any(failure.error if failure else ""):
            self._trials[name] = failure or Trial(error=fault)
            return None
        return max(self.gather(seconds)), jax.tree.leaves(outputs)

    def _in_time(self, run: Callable[[], Any]) -> Any:
        if self.deadline.spent() > self.deadline.seconds + _GRACE_SECONDS:
            raise OutOfTime("time ran out before it ran")
        if not (task := Task(run)).wait(max(self.deadline.left() / 2, _GRACE_SECONDS)):
            raise OutOfTime("its first run outlasted the time limit")
        return task.result()

    def _time(self, programs: Mapping[str, Runnable], seconds: dict[str, float], first: str) -> str | None:
        slow = {name for name in far_slower(seconds, 10) if seconds[name] > _SETTLED_BY_FIRST_RUN_SECONDS}
        alive = [name for name in programs if name not in slow]
        for _ in range(self.engine.timing_warmup_iterations if len(alive) > 1 or not self.is_whole_step else 0):
            if self._has_time(sum(seconds[name] for name in alive)):
                warm = self._agreed({name: [self._wall(name, programs[name], 1)] for name in alive})
                seconds.update({name: min(seconds[name], own[0]) for name, own in warm.items()})
                alive = [name for name in alive if math.isfinite(warm[name][0])]
        if self.rules.drops_losers and self.engine.timing_warmup_iterations:
            slow |= far_slower({name: seconds[name] for name in alive}, 4)
        alive = [name for name in alive if name not in slow]
        timings = {name: _timing.Timing(own, 0.0) for name, own in seconds.items()}
        winner = first if first in alive else min(alive, key=seconds.__getitem__, default=None)
        is_decided = len(alive) < 2 and (self.is_whole_step or not alive)
        if not is_decided and (self.deadline.left() > 0 or self.is_whole_step):
            measure, rules = self._clock({name: programs[name] for name in alive}, seconds)
            winner, raced = race(alive, first, measure, rules, self._has_time)
            timings.update(raced)
        for name, (mean, std) in timings.items():
            self._trials.setdefault(name, Trial(mean, std, programs[name].memory_bytes))
        return winner

    def _has_time(self, seconds: float) -> bool:
        return all(self.gather(seconds < self.deadline.left()))

    def _agreed(self, samples: _timing.Samples) -> _timing.Samples:
        """A step is as slow as its slowest rank."""
        ranks = self.gather(samples)
        agreed = {name: list(map(max, zip(*(rank[name] for rank in ranks), strict=True))) for name in samples}
        for name, own in agreed.items():
            if not all(map(math.isfinite, own)):
                self._trials.setdefault(name, Trial(error="it failed on another rank"))
            if self.engine.enable_detailed_logging:
                self.progress.say(f"{name} took {', '.join(f'{1e3 * one:.4g}' for one in own)} ms")
        return agreed

    def _wall(self, name: str, program: Runnable, calls: int) -> float:
        try:
            inputs = jax.block_until_ready(program.inputs(None))
            return statistics.median(timing.seconds_of(lambda: program.compiled(*inputs)) for _ in range(calls))
        except jax.errors.JaxRuntimeError as error:
            self._trials[name] = Trial.of_error(error)
            return math.inf

    def _clock(
        self, programs: Mapping[str, Runnable], seconds: Mapping[str, float]
    ) -> tuple[_timing.Measure, RaceRules]:
        engine, rules = self.engine, self.rules
        is_asked_for = self.pattern or engine.profiler_verbose or not engine.allow_fallback_timing
        is_useful = self.platform != "cpu" or max(seconds[name] for name in programs) < _PROFILED_ON_CPU_SECONDS
        profiled = self._visible(programs) if not self.is_whole_step and (is_asked_for or is_useful) else set()

        def measure(rounds: Sequence[Sequence[str]]) -> _timing.Samples:
            turns = [name for order in rounds for name in order]
            shown = iter(self._profile([programs[name] for name in turns if name in profiled]) if profiled else ())
            samples: _timing.Samples = {name: [] for name in rounds[0]}
            for name in turns:
                own = next(shown) if name in profiled else None
                if own is None and not engine.allow_fallback_timing:
                    self._trials[name] = Trial(error="it has no event of profiler_min_duration_ns in the profile")
                    own = math.inf
                samples[name].append(own or self._wall(name, programs[name], engine.calls_per_round))
            self.progress.advance(0)
            return self._agreed(samples)

        count = engine.profiling_samples * rules.rounds // engine.timing_rounds  # More rounds apply to either clock.
        by_profile = RaceRules(rounds=count, batch=count, spare_seconds=0, drops_losers=rules.drops_losers)
        return measure, by_profile if profiled else rules

    def _visible(self, programs: Mapping[str, Runnable]) -> set[str]:
        """Those to time by the profiler, which is none if too few show up."""
        try:
            seconds = self._profile(list(programs.values()), is_verbose=self.engine.profiler_verbose)
            found = {name for name, own in zip(programs, seconds, strict=True) if own is not None}
            if found and len(found) >= self.engine.must_find_profiler_fraction * len(programs):
                return found
            cause = f"{len(found)} of {len(programs)} candidates show up in the profile (see profiler_min_duration_ns)"
        except ProfilerUnavailableError as error:
            cause = f"the profiler is unavailable: {error}"
        if not self.engine.allow_fallback_timing:
            raise TuningError(f"The candidates cannot be timed, as {cause}, and allow_fallback_timing is off.")
        if self.engine.profiler_verbose or self.engine.enable_detailed_logging:
            self.progress.say(f"timing by the wall clock, as {cause}")
        return set()

    def _profile(self, programs: Sequence[Runnable], *, is_verbose: bool = False) -> list[float | None]:
        calls = [functools.partial(_run, program, jax.block_until_ready(program.inputs(None))) for program in programs]
        seconds, events = _timing.device_seconds(calls, self.engine, self.pattern)
        for name, nanoseconds in events.most_common(20) if is_verbose else ():
            self.progress.say(f"the profile has {name} for {nanoseconds / 1e3:.1f} µs")
        return seconds


def _refusals(verdict: CheckResult) -> dict[str, Trial]:
    refusals = {name: Trial(error=fault) for name, fault in verdict.faults.items()}
    refusals |= dict.fromkeys(verdict.unproven, Trial.unproven(verdict.gap))
    refusals |= dict.fromkeys(verdict.late, Trial.of_error(OutOfTime("time ran out before it was checked")))
    return refusals


def _run(program: Runnable, inputs: Sequence[Any]) -> None:
    jax.block_until_ready(program.compiled(*inputs))
