"""Recomputing the cheap operations between matmuls, so that the backward pass saves less.

Under `precision`, casts alone save no memory, as those operations keep float32 residuals. In a rolled loop, each
residual is copied into a stack and out again, where the compiler would otherwise have fused it away.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from perfkit._compat import rules
from perfkit.compiler._precision import Cast
from perfkit.compiler._primitives import ELEMENTWISE, LAYOUTS, LINEAR, MATMULS, REDUCTIONS, is_or_has_matmul
from perfkit.compiler._rewrite import (
    Derivatives,
    Replacement,
    is_rewritten,
    size_of,
)
from perfkit.memory import FlatOperation, Value, derived_from, needed_for
from perfkit.memory import Region as Checkpoint


def saving_narrow_values(operations: list[FlatOperation], derivatives: Derivatives) -> list[FlatOperation]:
    """Put the cheap operations between matmuls in checkpoints, so that only what enters them is saved.

    Each cheap operation is put off until a costly one needs it. A checkpoint then starts with the widening of narrow
    results, and does not keep float32 values from an earlier one.
    """
    waiting: dict[Value, FlatOperation] = {}  # By their results.
    order = {operation: n for n, operation in enumerate(operations)}
    result: list[FlatOperation] = []

    def emit_what_makes(values: Collection[Value]) -> None:
        group = []
        pending = list(values)
        while pending:
            operation = waiting.get(pending.pop())
            if operation is not None:
                for value in operation.outputs:
                    del waiting[value]
                group.append(operation)
                pending += operation.inputs
        group.sort(key=order.__getitem__)
        if _is_worth_recomputing(group, derivatives):
            checkpoint = Checkpoint(policy=None)
            group = [dataclasses.replace(operation, regions=(checkpoint,)) for operation in group]
        result.extend(group)

    for operation in operations:
        if _is_cheap(operation):
            waiting.update(dict.fromkeys(operation.outputs, operation))
        else:
            emit_what_makes(operation.inputs)
            result.append(operation)
    emit_what_makes(list(waiting))
    return result


def saving_matmul_results(operations: list[FlatOperation], derivatives: Derivatives) -> list[FlatOperation]:
    """For a rolled layer: put its matmuls and cheap operations in checkpoints that keep only the matmuls' results."""
    differentiated = derived_from(operations, derivatives.varied)
    fixed = [operation for operation in operations if differentiated.isdisjoint(operation.outputs)]
    costly = [value for operation in fixed if not _is_cheap(operation) for value in operation.outputs]
    # These go first, so that dropout's mask is saved, and not the random bits that it is made from.
    first = dict.fromkeys(needed_for(fixed, derived_from(fixed, costly)))
    checkpoint = Checkpoint(policy=_is_matmul, prevent_cse=False)

    def placed(operation: FlatOperation) -> FlatOperation:
        if _is_cheap(operation) or operation.name in MATMULS:
            return dataclasses.replace(operation, regions=(checkpoint,))
        return operation

    return [*first, *(placed(operation) for operation in operations if operation not in first)]


def _is_matmul(primitive: Any, *avals: Any, **params: Any) -> bool:
    """JAX rounds each value that it saves, and fails to do that for a complex one."""
    return primitive.name in MATMULS and not any(aval.dtype.kind == "c" for aval in avals)


def _is_cheap(operation: FlatOperation) -> bool:
    if isinstance(operation, Cast):
        return True
    if isinstance(operation, Replacement) or is_rewritten(operation) or operation.eqn.effects:
        return False
    if operation.name == "custom_jvp_call":
        return rules.is_jax_rule(operation.eqn) and not is_or_has_matmul(operation.eqn)
    # A named value is left where a policy of the user's can see it.
    return operation.name != "name" and operation.name in (*ELEMENTWISE, *LAYOUTS, *REDUCTIONS, "iota")


def _is_worth_recomputing(group: list[FlatOperation], derivatives: Derivatives) -> bool:
    """Whether the group is beside a narrow matmul, and would save residuals of its own."""
    if not any(isinstance(operation, Cast) for operation in group):
        return False
    return any(_saves_residuals(operation, derivatives) for operation in group)


def _saves_residuals(operation: FlatOperation, derivatives: Derivatives) -> bool:
    if operation.name in LINEAR or operation.name == "reduce_sum":
        return False
    if operation.name in ("mul", "div") and size_of(operation.inputs[1]) == 1:
        return False
    return any(value in derivatives.needed for value in operation.outputs)
