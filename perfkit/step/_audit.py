"""Checking, by a trace, an executable that was taken on guards alone."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perfkit._compat import ambient, python, tracing
from perfkit._text import summary
from perfkit.cache import _explain, _fingerprint, _outline
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._manifest import Manifest
from perfkit.cache._outline import Outline
from perfkit.state._call import Call
from perfkit.step import _calling, _decisions, _signature
from perfkit.step._specs import Spec
from perfkit.step._step import Step
from perfkit.timing import Phases


class Verdict(enum.Enum):
    SOUND = "a trace gives the same program"
    STALE = "a trace gives another program"
    MOVED_ON = "a trace gives another program, but so it would have after any first call"
    UNTRACEABLE = "no trace can be made, or none that two traces agree on"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class _Traced(NamedTuple):
    outline: Outline
    effects: dict[str, object]


@dataclass(frozen=True)
class Audit:
    """It holds no array of the call's, and no model."""

    step: Step
    call: Call
    specs: Sequence[Spec]
    manifest: Manifest
    ambience: ambient.Ambience

    @classmethod
    def of(cls, step: Step, call: Call, specs: Sequence[Spec], manifest: Manifest) -> "Audit":
        """Call this under the settings that the executable was looked up with."""
        return cls(step, call.without_data([spec.abstract() for spec in specs]), specs, manifest, ambient.capture())

    @property
    def tracing_seconds(self) -> float:
        return self.manifest.calling["audit"]["seconds"]

    def run(self) -> Outcome:
        """It compiles nothing, and runs the step's Python body on abstract arguments."""
        with ambient.restored(self.ambience), tracing.for_devices(self.step.devices(self.specs)):
            try:
                return self._judge()
            except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and the run must go on
                return Outcome(Verdict.UNTRACEABLE, f"tracing it failed with {summary(error)}")

    def _judge(self) -> Outcome:
        change = self._change_since_first_call()  # First, since tracing may change values too.
        traced = self._trace()
        calling = self.manifest.calling
        difference = _outline.difference(Outline(*calling["audit"]["outline"]), traced.outline)
        if not difference and any(calling[name] != value for name, value in traced.effects.items()):
            difference = "the structure or the static values of its result are not those of a trace now"
        if not difference:
            return Outcome(Verdict.SOUND)
        if change:
            return Outcome(Verdict.MOVED_ON, change)
        if not self._change_since_first_call() and self._trace() != traced:
            return Outcome(Verdict.UNTRACEABLE, "each trace of it gives another program")
        return Outcome(Verdict.STALE, difference)

    def _trace(self) -> _Traced:
        plan = _calling.decode_plan(self.manifest.calling["audit"], self.step.options, self.call)
        with python.collector_paused():
            trace = self.step.trace(self.call, self.specs, None, Phases(), plan)
        return _Traced(_outline.of_lowered(trace.lowered), _calling.encode_effects(trace, self.call))

    def _change_since_first_call(self) -> str:
        """As under `jax.jit`, an executable keeps the values that it was first called with."""
        stored = self.manifest.guards
        assert stored is not None
        signature, roots = _signature.describe(self.call, self.specs)
        if changes := _explain.between(self.manifest.request.signature, signature):
            return changes[0]
        fingerprint = Fingerprint(_fingerprint.starting_point({**self.step.roots(), **roots}), {})
        fingerprint.replay(stored.ran)
        if fingerprint.guards() != stored:
            return _explain.guard_changes(stored, fingerprint.guards())[1] or "its code changed"
        return fingerprint.doubt or _decisions.what_changed(self.manifest.calling)
