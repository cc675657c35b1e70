"""The end of every search, of a single call or of a whole step: compiled candidates are checked and then raced.

`Contest.hold` sets equal programs aside, runs each other one once and checks it (`_verification.py`), drops those that
are far slower, picks a clock, and races the rest (`_timing.py`).
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from perfkit import timing
from perfkit.errors import TuningError
from perfkit.progress import Progress
from perfkit.timing import Deadline
from perfkit.tuning import _timing
from perfkit.tuning._comparison import Runnable, first_fault
from perfkit.tuning._options import EngineOptions
from perfkit.tuning._outcomes import Outcome, Trial
from perfkit.tuning._timing import ProfilerUnavailableError, RaceRules, Samples, Timing, far_slower
from perfkit.tuning._verification import CheckResult, FirstRun, Verifier
from perfkit.tuning._workers import OutOfTime, Task

_SETTLED_BY_FIRST_RUN_SECONDS = 0.25  # A shorter first run may be all warming up.
_PROFILED_ON_CPU_SECONDS = 1e-3  # Beyond this dispatch does not matter, and the CPU's profiler slows loops down.
_GRACE_SECONDS = 1.0  # For a first run that starts as time runs out.
_FIRST_RUN_FACTOR = 10  # A first run that takes this many times the fastest one's settles the matter.
_WARM_RUN_FACTOR = 4  # So does a warm run that takes this many times.


@dataclass(frozen=True, kw_only=True)
class Contest:
    """Checks and times the compiled candidates of one search, which it knows by their labels."""

    engine: EngineOptions
    rules: RaceRules
    deadline: Deadline
    progress: Progress
    platform: str
    check: bool
    is_whole_step: bool = False
    pattern: str | None = None  # A regex for the profiler's events that count.
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # Each rank's value, so that all decide alike.
    _trials: dict[str, Trial] = field(default_factory=dict)
    mismatched: set[str] = field(default_factory=set)  # Those that gave other results than the reference.
    _passed: dict[str, float] = field(default_factory=dict)  # The seconds of their first runs.

    def hold(self, programs: Mapping[str, Runnable | Exception], entrants: Sequence[str], first: str) -> Outcome:
        """Check `programs`, and race those that are `entrants`.

        `first` is the reference, and the incumbent if it is an entrant.
        """
        distinct, runs_as = self._deduplicate(programs, first)
        passed = self._screen(distinct, first)
        for name, representative in runs_as.items():
            if representative in passed:
                self._passed[name] = passed[representative]
            if representative in self.mismatched:
                self.mismatched.add(name)

        racers = {runs_as[name] for name in entrants}
        seconds = {name: own for name, own in passed.items() if name in racers}
        fastest = self._time({name: distinct[name] for name in seconds}, seconds, first)

        trials = {name: self._trials[runs_as[name]] for name in entrants}
        if fastest in trials:
            return Outcome(fastest, trials)
        for name in entrants:  # An entrant that is the reference's program has run under the reference's name.
            if runs_as[name] == fastest:
                return Outcome(name, trials)
        return self.with_default(Outcome(None, trials), first)

    def with_default(self, outcome: Outcome, default: str) -> Outcome:
        """`outcome`, in which no entrant is left, won by a default outside the grid if that works."""
        if default in outcome.trials or not self.has_run(default):
            return outcome
        return Outcome(default, {**outcome.trials, default: Trial(seconds=self._passed[default])})

    def has_run(self, name: str) -> bool:
        """Whether it ran, and matched the reference."""
        return name in self._passed

    def difference(self, reference: Runnable | Exception, program: Runnable | Exception) -> Trial | None:
        """Check one more pair of programs. This contest's own trials stay as they are.

        Returns a trial that has no error if they match, or None if either cannot run.
        """
        if isinstance(reference, Exception) or isinstance(program, Exception):
            return None
        if reference.digest is not None and reference.digest == program.digest:
            return Trial()
        result = dataclasses.replace(self, _trials={})._verify({"reference": reference, "other": program})
        if "reference" not in result.seconds:
            return None
        if "other" in result.seconds:
            return Trial()
        return _refusals(result).get("other")

    def _deduplicate(
        self, programs: Mapping[str, Runnable | Exception], first: str
    ) -> tuple[dict[str, Runnable], dict[str, str]]:
        """The distinct programs, the reference's first, and for every label the label that it runs under."""
        distinct: dict[str, Runnable] = {}
        runs_as = {name: name for name in programs}
        by_digest: dict[str, str] = {}
        for name in sorted(programs, key=lambda name: name != first):
            program = programs[name]
            if isinstance(program, Exception):
                self._trials[name] = Trial.of_error(program)
                continue
            twin = by_digest.setdefault(program.digest or name, name)
            if twin != name and program.is_like(distinct[twin]):
                runs_as[name] = twin
            else:
                distinct[name] = program
        return distinct, runs_as

    def _screen(self, programs: Mapping[str, Runnable], first: str) -> dict[str, float]:
        """Run and check each program. Returns the seconds of the first run, for those that passed."""
        result = self._verify(programs)
        if self.check and first not in result.seconds:
            if first in self._trials and self._trials[first].limit is not None:
                # The reference only ran out of time. It may work, so nothing replaces it.
                result.late += result.withdraw(list(result.seconds))
            elif result.faults:
                result = self._by_majority(programs, result)
        self.mismatched.update(result.faults)
        self._trials.update(_refusals(result))
        return result.seconds

    def _by_majority(self, programs: Mapping[str, Runnable], result: CheckResult) -> CheckResult:
        """If the reference fails, trust the result that most candidates share. If they are tied, trust none."""
        groups = [result]
        while groups[-1].faults:
            groups.append(self._verify({name: programs[name] for name in groups[-1].faults}))
        chosen, runner_up, *_ = sorted(groups, key=lambda group: -len(group.agreeing()))
        if len(chosen.agreeing()) == len(runner_up.agreeing()):
            chosen = CheckResult()
        outvoted = []
        for group in groups:
            if group is not chosen:
                outvoted += group.agreeing()
        fault = "the default fails, and no more candidates give its results than give others"
        return dataclasses.replace(chosen, faults=dict.fromkeys(outvoted, fault))

    def _verify(self, programs: Mapping[str, Runnable]) -> CheckResult:
        """Check them against the first that runs. Without `check`, every one that runs passes."""
        if self.check:
            verifier = Verifier(
                first_run=self._first_run,
                has_time=self._has_time,
                gather=self.gather,
                progress=self.progress,
                by_element=not self.is_whole_step,
            )
            return verifier.verify(programs)
        result = CheckResult()
        for name, program in programs.items():
            ran = self._first_run(name, program)
            if ran is not None:
                result.seconds[name] = ran.seconds
            del ran  # Two sets of results may not fit the device.
        return result

    def _first_run(self, name: str, program: Runnable) -> FirstRun | None:
        """Run it once. If that fails on any rank, note the cause and return None."""

        def run() -> tuple[float, Any]:
            inputs = jax.block_until_ready(program.inputs(None))
            clock = Deadline()
            outputs = jax.block_until_ready(program.compiled(*inputs))
            return clock.spent(), outputs

        failure = None
        seconds = 0.0
        outputs = None
        try:
            if self.is_whole_step or self.deadline.seconds == math.inf:
                seconds, outputs = run()
            else:
                seconds, outputs = self._in_time(run)
        except (jax.errors.JaxRuntimeError, ValueError, OutOfTime) as error:
            failure = Trial.of_error(error)
        fault = first_fault(self.gather(failure.error if failure else ""))
        if fault:
            self._trials[name] = failure or Trial(error=fault)
            return None
        return FirstRun(max(self.gather(seconds)), jax.tree.leaves(outputs))

    def _in_time(self, run: Callable[[], Any]) -> Any:
        """Call `run` in a thread, and abandon that with `OutOfTime` if it takes too long."""
        if self.deadline.spent() > self.deadline.seconds + _GRACE_SECONDS:
            raise OutOfTime("time ran out before it ran")
        task = Task(run)
        if not task.wait(max(self.deadline.left() / 2, _GRACE_SECONDS)):
            raise OutOfTime("its first run outlasted the time limit")
        return task.result()

    def _time(self, programs: Mapping[str, Runnable], seconds: dict[str, float], first: str) -> str | None:
        """Time the programs, whose first runs took `seconds`. Notes their trials, and returns the winner's label."""
        alive = self._warm_up(programs, seconds)
        timings = {name: Timing(own, 0.0) for name, own in seconds.items()}
        winner: str | None = first
        if first not in alive:
            winner = min(alive, key=seconds.__getitem__, default=None)
        needs_race = len(alive) > 1
        if not self.is_whole_step:  # Even a lone candidate of a call is timed, as its time is reported.
            needs_race = len(alive) > 0 and self.deadline.left() > 0
        if needs_race:
            measure, rules = self._clock({name: programs[name] for name in alive}, seconds)
            winner, raced = _timing.race(alive, first, measure, rules, self._has_time)
            timings.update(raced)
        for name, (mean, std) in timings.items():
            self._trials.setdefault(name, Trial(mean, std, programs[name].memory_bytes))
        return winner

    def _warm_up(self, programs: Mapping[str, Runnable], seconds: dict[str, float]) -> list[str]:
        """Warm them up, and lower `seconds` to each one's best time. Returns those that are worth a race."""
        slow = {
            name for name in far_slower(seconds, _FIRST_RUN_FACTOR) if seconds[name] > _SETTLED_BY_FIRST_RUN_SECONDS
        }
        alive = [name for name in programs if name not in slow]
        if self.is_whole_step and len(alive) < 2:
            return alive
        for _ in range(self.engine.timing_warmup_iterations):
            if self._has_time(sum(seconds[name] for name in alive)):
                warm = self._across_ranks({name: [self._wall_seconds(name, programs[name], 1)] for name in alive})
                seconds.update({name: min(seconds[name], own[0]) for name, own in warm.items()})
                alive = [name for name in alive if math.isfinite(warm[name][0])]
        if self.rules.drops_losers and self.engine.timing_warmup_iterations:
            slow = far_slower({name: seconds[name] for name in alive}, _WARM_RUN_FACTOR)
            alive = [name for name in alive if name not in slow]
        return alive

    def _has_time(self, seconds: float) -> bool:
        return all(self.gather(seconds < self.deadline.left()))

    def _across_ranks(self, samples: Samples) -> Samples:
        """The slowest rank's time for each sample, since a step is as slow as that."""
        ranks = self.gather(samples)
        slowest: Samples = {}
        for name in samples:
            by_rank = [rank[name] for rank in ranks]
            slowest[name] = [max(times) for times in zip(*by_rank, strict=True)]
            if not all(map(math.isfinite, slowest[name])):
                self._trials.setdefault(name, Trial(error="it failed on another rank"))
            if self.engine.enable_detailed_logging:
                milliseconds = ", ".join(f"{1e3 * seconds:.4g}" for seconds in slowest[name])
                self.progress.say(f"{name} took {milliseconds} ms")
        return slowest

    def _wall_seconds(self, name: str, program: Runnable, calls: int) -> float:
        """The median of `calls` calls by the wall clock, which is infinite if one fails."""
        try:
            inputs = jax.block_until_ready(program.inputs(None))
            return statistics.median(timing.seconds_of(lambda: program.compiled(*inputs)) for _ in range(calls))
        except jax.errors.JaxRuntimeError as error:
            self._trials[name] = Trial.of_error(error)
            return math.inf

    def _clock(
        self, programs: Mapping[str, Runnable], seconds: Mapping[str, float]
    ) -> tuple[_timing.Measure, RaceRules]:
        """Choose between the profiler and the wall clock. Returns how to measure rounds, and the rules to race by."""
        engine = self.engine
        is_asked_for = self.pattern or engine.profiler_verbose or not engine.allow_fallback_timing
        is_useful = self.platform != "cpu" or max(seconds[name] for name in programs) < _PROFILED_ON_CPU_SECONDS
        profiled: set[str] = set()
        if not self.is_whole_step and (is_asked_for or is_useful):
            profiled = self._visible(programs)
        measure = functools.partial(self._measure, programs, profiled)
        if not profiled:
            return measure, self.rules
        count = engine.profiling_samples * self.rules.rounds // engine.timing_rounds  # More rounds suit either clock.
        return measure, RaceRules(rounds=count, batch=count, spare_seconds=0, drops_losers=self.rules.drops_losers)

    def _measure(
        self, programs: Mapping[str, Runnable], profiled: set[str], rounds: Sequence[Sequence[str]]
    ) -> Samples:
        """Time some rounds: the `profiled` programs in one profile, and the others by the wall clock."""
        turns = list(itertools.chain.from_iterable(rounds))
        from_profile: Iterator[float | None] = iter(())
        if profiled:
            from_profile = iter(self._profile([programs[name] for name in turns if name in profiled]))
        samples: Samples = {name: [] for name in rounds[0]}
        for name in turns:
            seconds = next(from_profile) if name in profiled else None
            if seconds is None and not self.engine.allow_fallback_timing:
                self._trials[name] = Trial(error="it has no event of profiler_min_duration_ns in the profile")
                seconds = math.inf
            if not seconds:
                seconds = self._wall_seconds(name, programs[name], self.engine.calls_per_round)
            samples[name].append(seconds)
        self.progress.advance(0)
        return self._across_ranks(samples)

    def _visible(self, programs: Mapping[str, Runnable]) -> set[str]:
        """The programs to time by the profiler, which are none if too few show up in a profile."""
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
        if is_verbose:
            for name, nanoseconds in events.most_common(20):
                self.progress.say(f"the profile has {name} for {nanoseconds / 1e3:.1f} µs")
        return seconds


def _refusals(result: CheckResult) -> dict[str, Trial]:
    """A failed trial for each candidate that ran but did not pass the check."""
    refusals = {name: Trial(error=fault) for name, fault in result.faults.items()}
    refusals |= dict.fromkeys(result.unproven, Trial.unproven(result.gap))
    refusals |= dict.fromkeys(result.late, Trial.of_error(OutOfTime("time ran out before it was checked")))
    return refusals


def _run(program: Runnable, inputs: Sequence[Any]) -> None:
    jax.block_until_ready(program.compiled(*inputs))
