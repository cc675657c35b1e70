"""One search among the candidates of one call."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from perfkit._compat import executables
from perfkit.cache import _artifact
from perfkit.progress import Progress
from perfkit.timing import Deadline
from perfkit.tuning import _comparison, _contest, _programs, _race, _scopes, _workers
from perfkit.tuning._contest import Contest, Program
from perfkit.tuning._grid import Candidate, Field
from perfkit.tuning._inputs import Setting
from perfkit.tuning._outcomes import Outcome
from perfkit.tuning._sites import Site

LOCK = threading.RLock()  # Two searches at once would spoil each other's timings.
_CLOSES_OVER_TRACER = "it closes over a traced value; pass that as an argument"


class Unsearchable(Exception):
    """Its message says why this call cannot be run apart from its caller."""


def search(
    site: Site, field: Field, values: Sequence[Any] | None, seconds: float, *, rules: _race.Rules | None = None
) -> Outcome:
    engine, options = site.operation.engine, site.operation.options
    progress, stop = (
        Progress(f"Tuning {site.operation.name}({site.summary})", len(field.entrants) + 1),
        Deadline(seconds),
    )
    contest = Contest(
        engine=engine,
        rules=rules or _race.Rules(rounds=engine.timing_rounds, patience=4 if site.operation.reference is None else 2),
        deadline=stop,
        progress=progress,
        platform=site.platform,
        check=site.operation.check,
        pattern=options.event_filter_regex or engine.profiler_event_regex,
    )
    with LOCK, progress.shown():
        try:
            outcome = _workers.Task(lambda: _search(site, field, values, contest)).result()
        finally:
            stop.seconds = 0  # After Ctrl-C the thread must not go on.
    outcome.show(progress)
    return outcome


def _search(site: Site, field: Field, values: Sequence[Any] | None, contest: Contest) -> Outcome:
    setting, operation = Setting(site), site.operation
    labels = [entrant.label for entrant in field.entrants]
    wanted = {c.label: c for c in (*[field.default] * operation.check, *field.entrants)}
    with setting.entered():
        inputs = _programs.placed(site, setting.inputs(values))
        for backward, axes in _attempts(site):
            tracers = {
                label: functools.partial(_trace, site, setting, candidate, backward, axes, inputs)
                for label, candidate in wanted.items()
            }
            limit, workers = operation.engine.max_compilation_time_seconds, operation.options.max_workers
            programs = _workers.build_all(tracers, workers, limit, contest.deadline, contest.progress.advance)
            errors = [program for program in programs.values() if isinstance(program, Exception)]
            if len(errors) < len(programs) or any(isinstance(error, TimeoutError) for error in errors):
                break
        for error in errors:
            if isinstance(error, Unsearchable):
                raise error
            if isinstance(error, jax.errors.UnexpectedTracerError) and len(errors) == len(programs):
                raise Unsearchable(_CLOSES_OVER_TRACER)
        return contest.hold(programs, labels, field.default.label)


def _attempts(site: Site) -> list[tuple[bool, Mapping[Any, int]]]:
    """One shard's work is timed with axes of size 1. A function that cannot work so is given its real axes."""
    sizes = [dict.fromkeys(site.axes, 1), *[site.axes] * (math.prod(site.axes.values()) > 1)]
    # Within a gradient, a call may still have no derivative taken, and need none.
    return [(backward, axes) for backward in (*[True] * site.backward, False) for axes in sizes]


def _trace(
    site: Site, setting: Setting, candidate: Candidate, backward: bool, axes: Mapping[Any, int], inputs: Sequence[Any]
) -> Callable[[], Program]:
    with setting.entered(), _scopes.entered(_scopes.Scope(is_trial=True)):
        traced = _programs.trace(site, _programs.trial(site, candidate.config, backward, axes), inputs)
        if len(traced.jaxpr.in_avals) > len(inputs) or any(isinstance(c, jax.core.Tracer) for c in traced.jaxpr.consts):
            raise Unsearchable(_CLOSES_OVER_TRACER)
        lowered = traced.lower()
    if executables.uses_refs(lowered):
        raise Unsearchable("a trial would change the jax.Ref that it uses")
    bits = _comparison.mantissa_bits(traced.jaxpr, site.platform)

    def finish() -> Program:
        with setting.entered():
            compiled = lowered.compile()
            ready = _programs.laid_out(site, compiled, inputs)
            names = [_name(path) for path, _ in jax.tree.leaves_with_path(lowered.out_info)]
            digest = None if executables.has_callbacks(lowered) else _artifact.portable_digest(lowered)

        def inputs_for(nudge: int | None) -> Sequence[Any]:
            return ready if nudge is None else _programs.laid_out(site, compiled, _contest.nudged(inputs, nudge))

        return Program(compiled, inputs_for, bits, _artifact.memory_bytes(compiled), digest, names)

    return finish


def _name(path: Any) -> str:
    return f"the {path[0].key}{jax.tree_util.keystr(path[1:])}"
