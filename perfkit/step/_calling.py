"""What a manifest keeps beside its executable, so that a later process can call it, and audit it, without a trace."""

import json
from typing import Any

from perfkit.cache import _outline
from perfkit.memory._policies import NONE
from perfkit.state import _codec
from perfkit.state._call import Call
from perfkit.step._options import Options
from perfkit.step._plan import Plan
from perfkit.step._step import Trace
from perfkit.tuning._grid import Config


def encode_effects(trace: Trace, call: Call) -> dict[str, Any]:
    """As they read after a round trip through JSON. Raises `UndescribableError`."""
    changes = _codec.encode(trace.changes, call.graph)
    return json.loads(json.dumps({"changes": changes, "donation": trace.donation, "arithmetic": trace.arithmetic}))


def encode_evidence(trace: Trace, options: Options, call: Call) -> dict[str, Any]:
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
        "outline": list(_outline.of_lowered(trace.lowered)),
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
