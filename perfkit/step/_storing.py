"""Deciding whether a traced executable gets guards, and writing down what a later process needs to take it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from perfkit._compat import executables, treedefs
from perfkit.cache import guard_partitioning_rules
from perfkit.compiler import Program
from perfkit.fingerprint import Guards
from perfkit.planning import Choice, Variant
from perfkit.step._lookup import Description, Lookup
from perfkit.step._step import Step
from perfkit.step._stored import Calling, Effects, Evidence, StoredDecision
from perfkit.tuning import config_to_json, decision_basis, function_name


@dataclass(frozen=True)
class Guarding:
    """Whether the next process may skip the trace."""

    guards: Guards | None = None  # Set if it may.
    effects: Effects | None = None  # Set with the guards.
    obstacle: str | None = None  # Why it may not, and the cure, unless the user asked for that.
    reads: Mapping[str, str] = field(default_factory=dict)  # What the trace read. It explains why ranks differ.


def decide_guarding(lookup: Lookup, variant: Variant) -> Guarding:
    """Finish the fingerprint that watched the trace."""
    fingerprint = lookup.fingerprint
    if lookup.description.step.options.verify == "lowering":
        return Guarding()
    if fingerprint is None:
        return Guarding(
            obstacle="an audit found a stored executable of it stale; have it read whatever changed as a plain value, "
            "as any edit to its code lifts this"
        )

    guard_partitioning_rules(fingerprint, variant.lowered)
    effects = None
    try:
        effects = Effects.of(variant.program, lookup.description.call)
    except treedefs.UndescribableError as error:
        fingerprint.mark_uncacheable(f"its result holds {error} that only tracing can make")
    guards = fingerprint.guards()

    if fingerprint.uncacheable_reason:
        cause, _, cure = fingerprint.uncacheable_reason.partition("; ")
        cure = cure or "move that out of the step, and pass the step what it needs"
        return Guarding(obstacle=f"{cause}; {cure}", reads=guards.items)
    if executables.has_callbacks(variant.lowered):
        cure = "return the values from the step instead, and print or check them outside it"
        return Guarding(obstacle=f"it calls back into Python; {cure}", reads=guards.items)
    return Guarding(guards, effects, reads=guards.items)


def calling_for(
    description: Description, choice: Choice, guarding: Guarding, program_digest: str, layers_to_roll: int
) -> Any:
    """The manifest's `calling`, as JSON. An executable without guards is never taken untraced, and needs none."""
    if guarding.effects is None:
        return None
    step = description.step
    variant = choice.variant
    with description.phases("store"):
        evidence = Evidence.of(variant, step.options, description.call)
    calling = Calling(
        effects=guarding.effects,
        program=program_digest,
        remat=remat_of(variant.program),
        rewrites=variant.program.rewrites,
        work=variant.program.work,
        layers_to_roll=layers_to_roll,
        configs={name: config_to_json(config) for name, config in hyperparams_of(step, variant).items()},
        decisions=_decisions(step, choice),
        records=() if choice.record_key is None else (choice.record_key,),
        evidence=evidence,
    )
    return calling.to_json()


def remat_of(program: Program) -> dict[str, str] | None:
    """As in `Status`."""
    return None if program.trace.remat is None else program.block_policies()


def hyperparams_of(step: Step, variant: Variant) -> dict[str, dict[str, Any]]:
    """As in `Status`: by function name. Calls of one function with further signatures are `name#2` and so on."""
    configs = [(function_name(step.fn), variant.plan.hyperparams)]
    for decision in variant.program.trace.decisions.values():
        configs.append((decision.site.operation.name, decision.candidate.config))
    if variant.program.trace.rolled_layers:
        configs.append(("roll", {"unroll": variant.plan.unroll}))
    counts = Counter[str]()
    found = {}
    for name, config in configs:
        if config:
            counts[name] += 1
            suffix = f"#{counts[name]}" if counts[name] > 1 else ""
            found[name + suffix] = dict(config)
    return found


def _decisions(step: Step, choice: Choice) -> tuple[StoredDecision, ...]:
    """A tuned step has a record of its own, which pins its calls whatever becomes of theirs."""
    own_key = choice.record_key if step.options.tuning.seconds else None
    is_pinned = own_key is not None
    decisions = [
        StoredDecision(key, decision.site.operation.name, is_pinned, decision_basis(key, is_pinned=is_pinned))
        for key, decision in choice.variant.program.trace.decisions.items()
    ]
    if own_key is not None:
        decisions.append(StoredDecision(own_key, step.name, False, decision_basis(own_key, is_pinned=False)))
    return tuple(decisions)
