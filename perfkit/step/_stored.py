"""What a manifest keeps beside its executable, so that a later process can call it, and audit it, without a trace.

The tuned settings that an executable was built with, as its manifest keeps them.
"""

import json
from collections import Counter
from typing import Any

from perfkit.cache import outline_of
from perfkit.compiler import Program
from perfkit.memory import NONE
from perfkit.planning import Plan
from perfkit.state import Call, encode_changes
from perfkit.step._step import Options, Step
from perfkit.tuning import Config, config_from_json, config_to_json, decision_basis, function_name


def encode_effects(trace: Program, call: Call) -> dict[str, Any]:
    """As they read after a round trip through JSON. Raises `UndescribableError`."""
    changes = encode_changes(trace.changes, call.graph)
    return json.loads(json.dumps({"changes": changes, "donation": trace.donation, "arithmetic": trace.arithmetic}))


def encode_evidence(trace: Program, options: Options, call: Call) -> dict[str, Any]:
    """What an audit needs: the plan to trace with, the outline to expect, and how long tracing took."""
    plan = trace.plan
    configs = _own_configs(options, call)
    is_chosen = [all(config[name] is value for name, value in plan.hyperparams.items()) for config in configs]
    return {
        "policy": plan.policy and plan.policy.name,
        "by_block": {block: policy.name for block, policy in plan.by_block.items()},
        "depth": plan.depth,
        "hyperparams": is_chosen.index(True),
        "script": dict(trace.script),
        "outline": list(outline_of(trace.lowered)),
        "seconds": trace.seconds,
    }


def decode_plan(evidence: Any, options: Options, call: Call) -> Plan:
    choices = [NONE, options.memory.fixed_policy(), *options.memory.choices()]
    policies = {policy.name: policy for policy in choices if policy is not None}
    return Plan(
        policy=evidence["policy"] and policies[evidence["policy"]],
        by_block={block: policies[name] for block, name in evidence["by_block"].items()},
        depth=evidence["depth"],
        hyperparams=_own_configs(options, call)[evidence["hyperparams"]],
        script=evidence["script"],
    )


def _own_configs(options: Options, call: Call) -> list[Config]:
    """The values that a plan can give the step's own hyperparameters, in the same order in every process."""
    field = options.tuning.field_without(call.given_names())
    return [candidate.config for candidate in (field.default, *field.entrants)]


def hyperparams(step: Step, trace: Program) -> dict[str, dict[str, Any]]:
    """By call name. Further calls of one function, with other signatures, are `name#2` and so on."""
    named = [(made.site.operation.name, made.candidate.config) for made in trace.decisions.values()]
    counts, found = Counter[str](), {}
    for name, config in [(function_name(step.fn), trace.plan.hyperparams), *named]:
        if config:
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = dict(config)
    return found


def encode(step: Step, trace: Program, own_record: str | None) -> dict[str, Any]:
    """A tuned step has a record of its own, which pins its calls whatever becomes of theirs."""
    is_pinned = own_record is not None
    entries = [(key, made.site.operation.name, is_pinned) for key, made in trace.decisions.items()]
    entries += [] if own_record is None else [(own_record, step.name, False)]
    return {
        "hyperparams": [[name, config_to_json(config)] for name, config in hyperparams(step, trace).items()],
        "decisions": [[key, name, pinned, decision_basis(key, is_pinned=pinned)] for key, name, pinned in entries],
    }


def decode_hyperparams(calling: Any) -> dict[str, dict[str, Any]]:
    return {name: config_from_json(texts) for name, texts in calling["hyperparams"]}


def what_changed(calling: Any) -> str:
    """Empty if tracing now would choose the same settings."""
    entries = calling["decisions"]
    changed = [name for key, name, pinned, basis in entries if decision_basis(key, is_pinned=pinned) != basis]
    return f"the tuned settings of {', '.join(dict.fromkeys(changed))} changed" if changed else ""
