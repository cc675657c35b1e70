"""Choosing the plan that a step is traced with: as its options fix it, as a record has it, or by a search."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from perfkit.cache import _artifact, _manifest, _records
from perfkit.cache._fingerprint import Fingerprint
from perfkit.cache._search import Search
from perfkit.state._call import Call
from perfkit.step import _fitting
from perfkit.step._peers import Peers
from perfkit.step._plan import Plan
from perfkit.step._specs import Spec
from perfkit.step._step import Step, Trace
from perfkit.timing import Phases


class Planning:
    def __init__(
        self,
        step: Step,
        call: Call,
        specs: Sequence[Spec],
        search: Search,
        peers: Peers,
        fingerprint: Fingerprint | None,
        phases: Phases,
    ) -> None:
        self.name = step.name
        self.step, self.call, self.specs = step, call, specs
        self._search, self._peers, self._fingerprint, self._phases = search, peers, fingerprint, phases
        self.records: list[str] = []  # The keys of those that the chosen plan came from.

    def choose(self) -> Trace:
        memory = self.step.options.memory
        if memory.budget is None:
            return self.trace(memory.fixed_plan())
        key, is_kept = self._key(), self.step.options.cache
        self.records.append(key)
        record = self._peers.adopt(_records.find(key) if is_kept and self._search.may_reuse else None)
        if (trace := _fitting.recall(self, memory, Plan(), record)) is None:
            trace, figure = _fitting.fit(self, memory, Plan(), memory.budget)
            record = {"function": self.name, **_fitting.to_record(trace, figure)}
        if is_kept:
            _records.add(key, record)
        return trace

    def _key(self) -> str:
        """Without JAX's version and the CPU's features, so that a plan is tried first after they change."""
        request = self._search.request
        devices = {name: value for name, value in request.hardware.items() if name.endswith(" devices")}
        selector = self.step.options.memory.selector
        selected = [
            getattr(part, "__qualname__", "") for part in (selector if isinstance(selector, tuple) else [selector])
        ]
        return _manifest.digest_of("plan", request.function, request.signature, request.options, devices, selected)

    def trace(self, plan: Plan) -> Trace:
        return self.step.trace(self.call, self.specs, self._fingerprint, self._phases, plan)

    def compile(self, trace: Trace) -> jax.stages.Compiled:
        _, jointly = self._peers.must_compile(trace.lowered, self._search, {})
        return (None if jointly else self._search.stored(trace.lowered)) or self._search.trial(trace.lowered)

    def memory_bytes(self, trace: Trace) -> float:
        figure: Any
        try:
            figure = _artifact.memory_bytes(self.compile(trace))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            figure = math.inf
        if figure is None:
            raise ValueError("memory_budget needs the compiler's memory figures, which this backend does not give.")
        return max(self._peers.gather(figure))
