"""Finding the operations that must run exactly once, and putting a checkpoint around all the others.

JAX refuses some callbacks in a checkpoint. It repeats the rest in the backward pass, and also each read and write of
a `Ref`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from perfkit._compat import jaxprs, rules
from perfkit.memory._derivatives import differentiable_operands, traced_derivative
from perfkit.memory._operations import FlatOperation, Region, Value


def must_run_once(eqn: Any) -> bool:
    """Whether `eqn` has an effect, makes or takes a `Ref`, calls Python, or will call it once it is differentiated."""
    has_refs = any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in (*eqn.invars, *eqn.outvars))
    if has_refs or jaxprs.has_effects(eqn) or rules.has_callback(eqn, in_rules=True):
        return True
    inside = [inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body)]
    return any(_jvp_rule_calls_back(candidate) for candidate in [eqn, *inside])


def _jvp_rule_calls_back(eqn: Any) -> bool:
    """Whether `eqn` is a user's `custom_jvp` whose rule has a callback. Only tracing the rule tells."""
    if eqn.primitive.name != "custom_jvp_call" or rules.is_jax_rule(eqn):
        return False
    traced = traced_derivative(eqn, differentiable_operands(eqn))
    return traced is not None and any(rules.has_callback(inner) for inner in traced.jaxpr.eqns)


def in_checkpoint(operations: Sequence[FlatOperation], policy: Any, depth: int = 0) -> list[FlatOperation]:
    """Put the operations in a checkpoint, within the `depth` checkpoints that they are all in.

    Those that must run once keep their order, outside it. They go before it for as long as they need nothing from it,
    and from then on after it. One whose result the block needs ends the checkpoint early.
    """
    used = {value for operation in operations for value in operation.inputs}
    region = Region(policy)
    before: list[FlatOperation] = []
    ordered: list[FlatOperation] = []
    waiting: list[FlatOperation] = []
    made_within: set[Value] = set()
    may_go_before = True
    for operation in operations:
        if not must_run_once(operation.eqn):
            regions = (*operation.regions[:depth], region, *operation.regions[depth:])
            ordered.append(dataclasses.replace(operation, regions=regions))
            made_within.update(operation.outputs)
            continue
        may_go_before &= made_within.isdisjoint(operation.inputs)
        if may_go_before:
            before.append(operation)
            continue
        waiting.append(operation)
        if not used.isdisjoint(operation.outputs):
            ordered += waiting
            waiting = []
    return before + ordered + waiting
