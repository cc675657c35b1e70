"""One search among the candidates of one call.

`search` finds inputs, traces and compiles each candidate, and hands the programs to a `Contest`. All of that runs in a
new thread, which is outside the caller's transformations, so it also works while the caller is being traced.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from perfkit import _report
from perfkit._compat import executables, safe_compile
from perfkit.cache import builds_called_in, memory_bytes_of
from perfkit.progress import Progress
from perfkit.timing import Deadline
from perfkit.tuning import _comparison, _programs, _sites, _workers
from perfkit.tuning._candidates import Candidate, Field
from perfkit.tuning._comparison import Nudge, Runnable, Subject, comparable_digest
from perfkit.tuning._contest import Contest
from perfkit.tuning._outcomes import Outcome
from perfkit.tuning._programs import Surroundings, TrialInputs, place_arrays, trace_with_layouts, trial_program
from perfkit.tuning._sites import Site, in_scope
from perfkit.tuning._timing import RaceRules
from perfkit.tuning._usage import usage_of

SEARCH_LOCK = threading.RLock()  # Two searches at once would spoil each other's timings.
_LONG_SECONDS = 60
_CLOSES_OVER_TRACER = "it closes over a traced value; pass that as an argument"


class Unsearchable(Exception):
    """A call cannot be run apart from its caller. The message says why."""


def search(
    site: Site, field: Field, values: Sequence[Any] | None, seconds: float, *, rules: RaceRules | None = None
) -> Outcome:
    """Check and time the candidates in `field` within `seconds`, and show the table of results.

    `values` are the call's arrays, if it has any that are concrete. Raises `Unsearchable`.
    """
    engine = site.operation.engine
    options = site.operation.options
    progress = Progress(f"Tuning {site.operation.name}({site.summary})", len(field.entrants) + 1)
    deadline = Deadline(seconds)
    if rules is None:
        rules = RaceRules(rounds=engine.timing_rounds, patience=2 if site.operation.is_kernel else 4)
    contest = Contest(
        engine=engine,
        rules=rules,
        deadline=deadline,
        progress=progress,
        platform=site.platform,
        check=site.operation.check,
        pattern=options.event_filter_regex or engine.profiler_event_regex,
    )
    with SEARCH_LOCK, progress.shown():
        try:
            task = _workers.Task(lambda: _CallSearch(site, field, values, contest).run())
            if not site.operation.is_kernel and not task.wait(_LONG_SECONDS):  # The shipped kernels' loops end.
                progress.say("still at work. A loop that made-up inputs never end needs example_args; timeout ends it")
            outcome = task.result()
        finally:
            deadline.seconds = 0  # After Ctrl-C the thread must not go on.
    outcome.show(progress)
    return outcome


def native_kernels(site: Site, candidate: Candidate) -> list[str]:
    """The native kernels that a candidate calls, forward and backward. No digest of Python code covers their source."""

    def trace(backward: bool) -> list[str]:
        with Surroundings(site).entered(), in_scope(_sites.Scope(is_trial=True)):
            function = trial_program(site, candidate.config, backward, site.axes)
            return builds_called_in(function.trace(*(site.leaves[n] for n in site.positions)).jaxpr)

    for backward in True, False:
        try:
            return _workers.Task(functools.partial(trace, backward)).result()
        except Exception as error:  # noqa: BLE001 - it may have no derivative, or no longer build
            _report.log.info("%s with %s cannot be traced: %s", site.operation.name, candidate.label, error)
    return []


class _CallSearch:
    """The part of a search that runs in its own thread."""

    def __init__(self, site: Site, field: Field, values: Sequence[Any] | None, contest: Contest) -> None:
        self._site = site
        self._field = field
        self._contest = contest
        self._surroundings = Surroundings(site)
        self._axes: dict[Any, int] = {}  # Only those that a candidate names, as each multiplies the work.
        with self._surroundings.entered():
            self._inputs = _place_inputs(site, self._surroundings.inputs(values, contest.progress.say))

    def run(self) -> Outcome:
        """Build every candidate, hold the contest, and check the winner's gradients."""
        site = self._site
        default = self._field.default
        entrants = self._field.entrants
        wanted = list(entrants)
        if site.operation.check:
            wanted.insert(0, default)
        with self._surroundings.entered():
            programs = self._build(wanted, backward=site.backward)
            # Within a gradient, a call may still have no derivative taken, and need none.
            if site.backward and all(_is_refused(program) for program in programs.values()):
                programs = self._build(wanted, backward=False)
            errors = [program for program in programs.values() if isinstance(program, Exception)]
            for error in errors:
                if isinstance(error, Unsearchable):
                    raise error
                if isinstance(error, jax.errors.UnexpectedTracerError) and len(errors) == len(programs):
                    raise Unsearchable(_CLOSES_OVER_TRACER)
            outcome = self._contest.hold(programs, [entrant.label for entrant in entrants], default.label)
            if site.backward or not site.operation.check:
                return outcome._replace(has_gradients=True)
            return self._check_gradients(outcome)

    def _check_gradients(self, outcome: Outcome) -> Outcome:
        """Check the winner's gradients too, and replace it by the next fastest while those differ.

        A winner of the forward pass may be differentiated later, in a trace that JAX has kept.
        """
        default = self._field.default
        programs: dict[str, Runnable | Exception] = {}
        while True:
            winner = self._field.find(outcome.winner)
            if winner is None or winner.label == default.label:
                return outcome
            unbuilt = [candidate for candidate in (default, winner) if candidate.label not in programs]
            programs |= self._build(unbuilt, backward=True)
            compared = self._contest.difference(programs[default.label], programs[winner.label])
            if compared is None:
                return outcome
            if not compared.error:
                return outcome._replace(has_gradients=True)
            rest = Outcome(None, {**outcome.trials, winner.label: compared})
            ranking = rest.ranking()
            if not ranking:
                return self._contest.with_default(rest, default.label)
            outcome = rest._replace(winner=ranking[0])

    def _build(self, candidates: Sequence[Candidate], *, backward: bool) -> dict[str, Runnable | Exception]:
        """Trace and compile `candidates`. If they use a named axis that is not bound, bind it and start again."""
        site = self._site
        contest = self._contest
        tracers = {
            c.label: functools.partial(_trace, site, self._surroundings, c, backward, dict(self._axes), self._inputs)
            for c in candidates
        }
        limit = site.operation.engine.max_compilation_time_seconds
        workers = site.operation.options.max_workers
        programs = _workers.build_all(tracers, workers, limit, contest.deadline, contest.progress.advance)
        unbound = " ".join(str(error) for error in programs.values() if isinstance(error, NameError | ValueError))
        named = {name: size for name, size in site.axes.items() if name not in self._axes and str(name) in unbound}
        if named:
            self._axes |= named
            return self._build(candidates, backward=backward)
        return programs


def _place_inputs(site: Site, inputs: TrialInputs) -> TrialInputs:
    values = place_arrays(site, inputs.values)
    examples = {}
    for n, example in inputs.examples.items():
        if example is inputs.values[n]:
            examples[n] = values[n]
        else:
            examples[n] = jax.device_put(example, values[n].sharding)
    return TrialInputs(values, inputs.made_up, examples)


def _is_refused(program: Runnable | Exception) -> bool:
    """Whether it failed for another cause than a time limit."""
    return isinstance(program, Exception) and not isinstance(program, _workers.OutOfTime | _workers.SlowCompile)


def _trace(
    site: Site,
    surroundings: Surroundings,
    candidate: Candidate,
    backward: bool,
    axes: Mapping[Any, int],
    given: TrialInputs,
) -> Callable[[], Runnable]:
    """Trace and lower one candidate. Returns the function that compiles it."""
    inputs = given.values
    with surroundings.entered(), in_scope(_sites.Scope(is_trial=True)):
        traced = trace_with_layouts(site, trial_program(site, candidate.config, backward, axes), inputs)
        if len(traced.jaxpr.in_avals) > len(inputs) or any(isinstance(c, jax.core.Tracer) for c in traced.jaxpr.consts):
            raise Unsearchable(_CLOSES_OVER_TRACER)
        lowered = traced.lower()
    if executables.uses_refs(lowered):
        raise Unsearchable("a trial would change the jax.Ref that it uses")
    bits = _comparison.mantissa_bits(traced.jaxpr, site.platform)

    def finish() -> Runnable:
        with surroundings.entered():
            compiled = safe_compile.compile_safely(lowered)
            paths = [path for path, _ in jax.tree.leaves_with_path(lowered.out_info)]
            names = [_result_name(path) for path in paths]
            digest = comparable_digest(lowered)
        memory_bytes = memory_bytes_of(compiled)

        def on(values: Sequence[Any]) -> Runnable:
            def inputs_for(nudge: Nudge | None) -> Sequence[Any]:
                return _programs.laid_out(site, compiled, _comparison.nudged(values, nudge))

            return Runnable(compiled, inputs_for, bits, memory_bytes, digest, names, form=names)

        subject = Subject(
            values=inputs,
            on=on,
            usage=usage_of(traced.jaxpr),
            may_be_constant=[n for n, path in enumerate(paths) if path[0].key == "gradient"],
            may_be_zero=(),
            made_up=given.made_up,
            examples=given.examples,
            updated={},
            is_whole_step=False,
        )
        return on(inputs)._replace(subject=subject)

    return finish


def _result_name(path: Any) -> str:
    return f"the {path[0].key}{jax.tree_util.keystr(path[1:])}"
