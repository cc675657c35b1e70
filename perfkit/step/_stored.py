"""What a manifest keeps beside its executable, so that a later process can call it, and audit it, without a trace.

It is read only after the guards have held, and those cover perfkit's own files. So it is always in today's format.
"""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from perfkit.cache import Outline, outline_of
from perfkit.compiler import Arithmetic, Donation, Program, Rewrite, Work
from perfkit.memory import NONE
from perfkit.planning import Plan, Variant
from perfkit.state import Call, encode_changes
from perfkit.step._step import Options
from perfkit.tuning import Config, config_from_json, decision_basis


@dataclass(frozen=True)
class Effects:
    """How to call the executable, and what to make of its outputs."""

    changes: Any  # As `encode_changes` gives them, after a round trip through JSON.
    donation: Donation
    arithmetic: Arithmetic

    @classmethod
    def of(cls, program: Program, call: Call) -> "Effects":
        """Raises `UndescribableError` if the result holds something that only tracing can make."""
        changes = json.loads(json.dumps(encode_changes(program.changes, call.graph)))
        return cls(changes, program.donation, program.arithmetic)


class StoredDecision(NamedTuple):
    """A record that the executable's tuned settings rest on."""

    key: str
    name: str  # Of the tunable function, or of the step.
    is_pinned: bool  # The step's own record fixes its config, whatever becomes of this one.
    basis: str | None  # What `decision_basis` gave when it was traced.


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What an audit needs: the plan to trace with, the outline to expect, and how long tracing took."""

    policy: str | None  # Policies go by name.
    by_block: Mapping[str, str]
    depth: int
    fuse: bool
    unroll: int
    hyperparams: int  # A position among `_own_configs`, since their values need not be JSON.
    script: Mapping[str, list[str]]
    outline: Outline
    seconds: float

    @classmethod
    def of(cls, variant: Variant, options: Options, call: Call) -> "Evidence":
        plan = variant.plan
        is_chosen = [
            all(config[name] is value for name, value in plan.hyperparams.items())
            for config in _own_configs(options, call)
        ]
        return cls(
            policy=None if plan.policy is None else plan.policy.name,
            by_block={block: policy.name for block, policy in plan.by_block.items()},
            depth=plan.depth,
            fuse=plan.fuse,
            unroll=plan.unroll,
            hyperparams=is_chosen.index(True),
            script=dict(variant.program.trace.script),
            outline=outline_of(variant.lowered),
            seconds=variant.seconds,
        )

    def plan(self, options: Options, call: Call) -> Plan:
        """The plan that repeats the trace."""
        choices = [NONE, options.memory.fixed_policy(), *options.memory.choices()]
        policies = {policy.name: policy for policy in choices if policy is not None}
        return Plan(
            policy=None if self.policy is None else policies[self.policy],
            by_block={block: policies[name] for block, name in self.by_block.items()},
            depth=self.depth,
            fuse=self.fuse,
            unroll=self.unroll,
            hyperparams=_own_configs(options, call)[self.hyperparams],
            script=self.script,
        )


@dataclass(frozen=True, kw_only=True)
class Calling:
    """A step's `Manifest.calling`."""

    effects: Effects
    program: str  # The digest that the ranks agreed on. It is empty if the executable spans one process.
    remat: Mapping[str, str] | None  # This and the next are as in `Status`.
    rewrites: tuple[Rewrite, ...]
    work: Work
    layers_to_roll: int  # For the advice to set `roll`, if loading is slow.
    configs: Mapping[str, Mapping[str, str]]  # `Status.hyperparams`, with each value as text.
    decisions: tuple[StoredDecision, ...]
    records: tuple[str, ...]  # The keys of the records of the step's own searches.
    evidence: Evidence

    def to_json(self) -> dict[str, Any]:
        fields = {
            **vars(self.effects),
            "program": self.program,
            "remat": self.remat,
            "rewrites": [astuple(rewrite) for rewrite in self.rewrites],
            "work": self.work,
            "layers_to_roll": self.layers_to_roll,
            "hyperparams": list(self.configs.items()),
            "decisions": self.decisions,
            "records": self.records,
            "audit": vars(self.evidence),
        }
        return json.loads(json.dumps(fields))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Calling":
        effects = Effects(
            data["changes"], Donation.from_json(data["donation"]), Arithmetic.from_json(data["arithmetic"])
        )
        evidence = {**data["audit"], "outline": Outline(*data["audit"]["outline"])}
        return cls(
            effects=effects,
            program=data["program"],
            remat=data["remat"],
            rewrites=tuple(Rewrite(*fields) for fields in data["rewrites"]),
            work=Work(*data["work"]),
            layers_to_roll=data["layers_to_roll"],
            configs=dict(data["hyperparams"]),
            decisions=tuple(StoredDecision(*decision) for decision in data["decisions"]),
            records=tuple(data["records"]),
            evidence=Evidence(**evidence),
        )

    def hyperparams(self) -> dict[str, dict[str, Any]]:
        """As in `Status`."""
        return {name: config_from_json(texts) for name, texts in self.configs.items()}

    def changed_settings(self) -> str:
        """Which tuned settings a trace now would choose otherwise, in words. Empty if none."""
        changed = [
            decision.name
            for decision in self.decisions
            if decision_basis(decision.key, is_pinned=decision.is_pinned) != decision.basis
        ]
        if not changed:
            return ""
        return f"the tuned settings of {', '.join(dict.fromkeys(changed))} changed"


def _own_configs(options: Options, call: Call) -> list[Config]:
    """The values that a plan can give the step's own hyperparameters, in the same order in every process."""
    field = options.tuning.field_without(call.given_names())
    return [candidate.config for candidate in (field.default, *field.entrants)]
