"""Reading one step into a new state."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import python
from perfkit._text import first_line
from perfkit.cache import PROCESS_STORE, adopt_bundle, is_cache_enabled
from perfkit.checkpoint import _directory, _integrity, _item, _layout, _matching, _templates, _weights
from perfkit.checkpoint._origin import Origin
from perfkit.checkpoint._resuming import Resumption
from perfkit.checkpoint._run import Run
from perfkit.distributed import Rules
from perfkit.errors import CheckpointError, PerfkitWarning
from perfkit.state import instantiate

_MAX_LISTED = 3


class Request(NamedTuple):
    like: Any
    is_init: bool  # Whether `like` is the function that a fresh run would call.
    mesh: Mesh | None
    rules: Rules
    trust: bool


class Restored(NamedTuple):
    step: int
    state: Any
    leaves: list[Any]
    origin: Origin
    unaudited: Any
    warnings: list[str]
    cache_faults: dict[str, Any]  # Each with its cause, for which one warning is enough.

    def warn(self) -> None:
        for warning in self.warnings:
            _report.warn(PerfkitWarning(warning))
        for fault, cause in self.cache_faults.items():
            _report.fallback(fault, cause=cause)


def newest_intact(run: Run, request: Request) -> Restored | None:
    """None if the run has no step. Every rank calls it, and all pass over a step that any finds damaged."""
    passed_over: dict[int, str] = {}
    while True:
        # Listed anew each time, since a job that writes here may have replaced the step that failed.
        step = max((step for step in run.steps() if step not in passed_over), default=None)
        advice = "They need one shared directory."
        run.peers.check_same({"the latest step": step}, "The ranks see different checkpoints", advice)
        if step is None and passed_over:
            run.damaged.update(passed_over)
            causes = " ".join(list(passed_over.values())[:_MAX_LISTED])
            raise CheckpointError(f"{causes} No step is intact. To start anew, call rewind(0).")
        if step is None:
            run.warn_of_unmarked_steps()
            return None
        restored, damage = None, None
        try:
            restored = restore(run, step, request)
        except _integrity.DamageError as error:
            damage = str(error)
        damage = next(filter(None, run.peers.gather(damage)), None)
        if restored is not None and damage is None:
            restored.warnings.extend(f"{cause} Step {step} is restored instead." for cause in passed_over.values())
            run.damaged.update(passed_over)
            return restored
        passed_over[step] = str(damage)


def restore(run: Run, step: int, request: Request) -> Restored:
    """Raises `DamageError` if the step's weights are damaged, and `CheckpointError` for a failure that may pass."""
    with _diagnosing(run, step):
        directory = run.manager.path_of(step)
        item = _directory.state_item(directory)
        with python.collector_paused():  # A full collection would hold up the start of the load.
            faults = _adopt_executables(directory / "perfkit", request.trust)
        contents = _layout.read_contents(item)
    template, value_of, sightings, mesh = _templates.evaluate(request.like, request.mesh)
    with _matching.explained(f"step {step} in {run.directory}"), python.collector_paused():
        resumption = Resumption(template, value_of, contents, mesh, is_init=request.is_init)
        pairs = _matching.match(resumption.template, resumption.outline, contents, resumption.obstacle)
    template = resumption.template
    placements = _templates.placements(template, mesh, request.rules, sightings)
    with _diagnosing(run, step), python.collector_paused():  # A full collection costs as much as a small read.
        values = _weights.read(item, contents, template, pairs, placements)
    for names, amend in resumption.amendments.items():
        if isinstance(values.get(names), np.ndarray):
            values[names] = amend(values[names])
    with run.reading(step), python.collector_paused():
        leaves = _weights.assemble(values, contents, template, pairs, placements, places_numpy=request.mesh is not None)
        state = instantiate(template, leaves)
    causes = {fault: (run.directory, fault.replace(str(directory), "")) for fault in faults}
    return Restored(step, state, leaves, resumption.origin, contents.unaudited, resumption.warnings, causes)


@contextlib.contextmanager
def _diagnosing(run: Run, step: int) -> Iterator[None]:
    """Orbax's errors do not say whose fault they are, so a failed read is followed by a plain one of every array."""
    try:
        with run.reading(step):
            yield
    except CheckpointError as error:
        if error.__cause__ is None:  # One of our own, such as that the format is too new.
            raise
        with run.reading(step):
            damage = _integrity.find_damage(run.manager.new_path_of(step))
        if damage is None:
            raise
        message = f"Step {step} in {run.directory} cannot be read, as it is damaged: {damage}."
        raise _integrity.DamageError(message) from error.__cause__


def _adopt_executables(item: Any, trust: bool) -> list[str]:
    if not is_cache_enabled():
        return []
    try:
        if not item.exists():
            return []
        bundle = _item.read(item)
    except Exception as error:  # noqa: BLE001 - Orbax raises bare Exceptions, and the weights come first
        fault = f"The executables in {item.parent} are skipped: they cannot be read ({first_line(error)})."
        PROCESS_STORE.notes[fault] = None
        return [fault]
    return adopt_bundle(bundle, str(item.parent), trust=trust)
