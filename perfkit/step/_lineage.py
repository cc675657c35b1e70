"""Which outputs of a jaxpr are an input plus an optimizer's update.

Structure cannot tell new parameters from their gradients, a student from its teacher, or a residual
network's prediction from its batch. The data flow can.
"""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from perfkit._compat import tracing

_KEEPS_FIRST_OPERAND = frozenset(
    "convert_element_type copy device_put max min optimization_barrier pvary reshard sharding_constraint "
    "stop_gradient".split()
)


class Lineage(NamedTuple):
    position: int  # Of the input.
    is_updated: bool


def updated_inputs(jaxpr: Any) -> list[int | None]:
    """For each output, the input that it updates."""
    inputs = [Lineage(position, False) for position in range(len(tracing.open_jaxpr(jaxpr).invars))]
    return [found.position if found and found.is_updated else None for found in _follow(jaxpr, inputs)]


def _follow(closed: Any, inputs: Sequence[Lineage | None]) -> list[Lineage | None]:
    jaxpr = tracing.open_jaxpr(closed)
    known: dict[Any, Lineage | None] = dict(zip(jaxpr.invars, inputs, strict=True))
    producers: dict[Any, Any] = {}

    def read(variable: Any) -> Lineage | None:
        return None if tracing.is_literal(variable) else known.get(variable)

    for eqn in jaxpr.eqns:
        producers.update(dict.fromkeys(eqn.outvars, eqn))
        operands = [read(variable) for variable in eqn.invars]
        if not any(operands):
            continue
        name = eqn.primitive.name
        if name in ("add", "sub") and operands[0]:
            delta = None if tracing.is_literal(eqn.invars[1]) else producers.get(eqn.invars[1])
            is_optimizers = delta is not None and _is_optimizer(delta) and not _applies_updates(delta)
            is_update = is_optimizers or _applies_updates(eqn)
            known[eqn.outvars[0]] = Lineage(operands[0].position, True) if is_update else None
        elif name in _KEEPS_FIRST_OPERAND:
            known.update(zip(eqn.outvars, operands, strict=False))
        elif name == "select_n":
            known[eqn.outvars[0]] = _either(operands[1:])
        elif results := [_follow(body, list(map(read, variables))) for body, variables in tracing.bodies(eqn)]:
            known.update(zip(eqn.outvars, map(_either, zip(*results, strict=True)), strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _either(cases: Sequence[Lineage | None]) -> Lineage | None:
    if None in cases or len({case.position for case in cases if case}) != 1:
        return None
    return max(case for case in cases if case)


def _applies_updates(eqn: Any) -> bool:
    return any(
        code.co_name == "apply_updates" and not {"optax", "equinox"}.isdisjoint(PurePath(code.co_filename).parts)
        for code in tracing.call_stack(eqn)
    )


def _is_optimizer(eqn: Any) -> bool:
    files = (PurePath(code.co_filename).parts for code in tracing.call_stack(eqn) if "optax" in code.co_filename)
    return any("optax" in parts[-3:] and "losses" not in parts[-2:] for parts in files)
