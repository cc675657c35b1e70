"""Keeping narrow what the backward pass saves.

Casts alone save no memory, as the operations between the matmuls keep float32 residuals. So those operations are
recomputed from the matmuls' rounded results.
"""

import dataclasses
from collections.abc import Collection

from perfkit._compat import jaxprs
from perfkit.compiler._precision import Cast
from perfkit.compiler._primitives import ELEMENTWISE, LAYOUTS, LINEAR, REDUCTIONS, is_or_has_matmul
from perfkit.compiler._rewrite import (
    Derivatives,
    Replacement,
    is_rewritten,
    size_of,
)
from perfkit.memory import FlatOperation, Value
from perfkit.memory import Region as Checkpoint


def saving_narrow_values(operations: list[FlatOperation], derivatives: Derivatives, always=False) -> list[FlatOperation]:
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
        if _is_worth_recomputing(group, derivatives) or (always and any(_saves_residuals(o, derivatives) for o in group)):
            checkpoint = Checkpoint(policy=None, prevent_cse=not always)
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


def _is_cheap(operation: FlatOperation) -> bool:
    if isinstance(operation, Cast):
        return True
    if isinstance(operation, Replacement) or is_rewritten(operation) or operation.eqn.effects:
        return False
    if operation.name == "custom_jvp_call":
        return jaxprs.is_jax_rule(operation.eqn) and not is_or_has_matmul(operation.eqn)
    # A named value is left where a policy of the user's can see it.
    return operation.name != "name" and operation.name in (*ELEMENTWISE, *LAYOUTS, *REDUCTIONS)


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


def saving_matmul_results(operations: list[FlatOperation], derivatives: Derivatives) -> list[FlatOperation]:
    """For a rolled layer: recompute the cheap operations from the results of the matmuls and the costly ones."""
    import os
    mode = os.environ.get("MODE", "dots")
    if mode == "none":
        return operations
    if mode == "groups":
        return saving_narrow_values(operations, derivatives, True)
    names = {"dots": (), "exp": ("exp", "tanh", "logistic", "erf"), "red": ("reduce_sum", "reduce_max"), "expred": ("exp", "tanh", "reduce_sum", "reduce_max")}[mode]
    import jax
    from perfkit.compiler._primitives import MATMULS
    checkpoint = Checkpoint(policy=lambda primitive, *_, **__: primitive.name in MATMULS or primitive.name in names, prevent_cse=False)
    return [dataclasses.replace(op, regions=(checkpoint,)) if _is_cheap(op) or op.name in MATMULS or op.name == "iota" else op for op in operations]
