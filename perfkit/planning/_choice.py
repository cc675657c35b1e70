"""Choosing the plan that a step is traced with: as its options fix it, as a record has it, or by a search."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from perfkit import _report, _text
from perfkit._compat import tracing
from perfkit.cache import Search, add_record, find_record, memory_bytes_of
from perfkit.compiler import Program, Spec
from perfkit.distributed import Consensus
from perfkit.errors import TuningWarning
from perfkit.fingerprint import Fingerprint
from perfkit.planning import _budget
from perfkit.planning._budget import fit_budget
from perfkit.planning._plan import Plan
from perfkit.planning._speed import StepSearch, recorded_plan
from perfkit.state import Call
from perfkit.step import Step
from perfkit.timing import Deadline, Phases
from perfkit.tuning import Decision, function_identity


class Planning:
    def __init__(
        self,
        step: Step,
        call: Call,
        specs: Sequence[Spec],
        search: Search,
        peers: Consensus,
        fingerprint: Fingerprint | None,
        phases: Phases,
    ) -> None:
        self.name = step.name
        self.step, self.call, self.specs = step, call, specs
        self._search, self.peers, self._fingerprint, self._phases = search, peers, fingerprint, phases
        self.record: str | None = None  # The key of the one that the chosen plan is kept in.
        self.latest_decisions: Mapping[str, Decision] = {}

    def choose(self) -> Program:
        options = self.step.options
        if not options.needs_search():
            return self.trace(options.fixed_plan())
        self.record = key = self._key()
        is_tuned, may_reuse = options.tuning.seconds is not None, self._search.may_reuse or self.peers.are_ahead()
        is_kept = options.cache or is_tuned  # Timing again could choose otherwise.
        record = self.peers.adopt(find_record(key, on_disk=options.cache) if is_kept and may_reuse else None)
        if is_tuned and tracing.unattached_device() is not None:
            return self._untimed(record)
        if is_tuned:
            with self._phases.of_the_rest("tune"):
                trace, record = StepSearch(self, record).run()
        else:
            trace, record = self._fit(options.fixed_plan(), record)
        if is_kept:
            add_record(key, record, on_disk=options.cache)
        return trace

    def _untimed(self, record: Any) -> Program:
        """The record stays as it is, so that the real machine makes its own search."""
        if record is None:
            message = f"{self.name} is compiled with default settings, as devices that are not attached time nothing."
            _report.warn(TuningWarning(message))
        plan = recorded_plan(self.step.options, self.call, record)
        return self.trace(plan) if self.step.options.memory.budget is None else self._fit(plan, record)[0]

    def _fit(self, base: Plan, record: Any) -> tuple[Program, Any]:
        trace, figure = fit_budget(self, self.step.options.memory, base, record)
        return trace, {"function": self.name, **_budget.to_record(trace, figure)}

    def _key(self) -> str:
        """Without JAX's version and the CPU's features, so that a plan is tried first after they change."""
        request, is_tuned = self._search.request, self.step.options.tuning.seconds is not None
        devices = {name: value for name, value in request.hardware.items() if name.endswith(" devices")}
        selector = self.step.options.memory.selector
        selected = [
            getattr(part, "__qualname__", "") for part in (selector if isinstance(selector, tuple) else [selector])
        ]
        # More candidates or more time add to the same record.
        options = {name: value for name, value in request.options.items() if name not in ("tune", "hyperparams")}
        kind = f"tuning {function_identity(self.step.fn)}" if is_tuned else "plan"
        return _text.digest_of(kind, request.function, request.signature, options, devices, selected)

    def trace(self, plan: Plan) -> Program:
        """With the same settings on every rank, also where only some have a record."""
        trace = self._trace(plan)
        ranks = self.peers.gather({key: made.candidate.label for key, made in trace.decisions.items()})
        if disputed := {key for key, label in ranks[0].items() if any(rank.get(key, label) != label for rank in ranks)}:
            mine = {key: [made.candidate.label, find_record(key)] for key, made in trace.decisions.items()}
            offers, pins = self.peers.gather({key: mine[key] for key in disputed & mine.keys()}), dict(plan.pins)
            for key in disputed:
                pins[key], record = max((offer[key] for offer in offers if key in offer), key=lambda o: bool(o[1]))
                if record:
                    add_record(key, record)
            trace = self._trace(dataclasses.replace(plan, pins=pins))
        self.latest_decisions = trace.decisions
        return trace

    def _trace(self, plan: Plan) -> Program:
        clock = Deadline()
        trace = self.step.trace(self.call, self.specs, self._fingerprint, self._phases, plan)
        return trace._replace(seconds=clock.spent())

    def compile(self, trace: Program) -> jax.stages.Compiled:
        _, jointly = self.peers.must_compile(trace.lowered, self._search, {})
        return (None if jointly else self._search.stored(trace.lowered)) or self._search.trial(trace.lowered)

    def memory_bytes(self, trace: Program) -> float:
        figure: Any
        try:
            figure = memory_bytes_of(self.compile(trace))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            figure = math.inf
        if figure is None:
            raise ValueError("memory_budget needs the compiler's memory figures, which this backend does not give.")
        return max(self.peers.gather(figure))
