"""Which outputs of a jaxpr are an input plus an optimizer's update.

Structure cannot tell new parameters from their gradients, a student from its teacher, or a residual
network's prediction from its batch. The data flow can.
"""

import math
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from perfkit._compat import jaxprs, locations

_KEEPS_FIRST_OPERAND = frozenset(
    "convert_element_type copy device_put max min optimization_barrier pvary reshard sharding_constraint "
    "stop_gradient".split()
)


class Lineage(NamedTuple):
    """The input that a value is, as it was or after an optimizer's update."""

    position: int  # Of the input.
    is_updated: bool


def output_lineages(jaxpr: Any) -> list[Lineage | None]:
    """For each output, the input that it is, as it was or updated."""
    return _follow(jaxpr, [Lineage(position, False) for position in range(len(jaxprs.open_jaxpr(jaxpr).invars))])


def output_distances(closed: Any, sources: Collection[int]) -> list[float]:
    """For each output, the fewest equations that lie between it and one of the inputs `sources`."""
    jaxpr = jaxprs.open_jaxpr(closed)
    known: dict[int, float] = {id(jaxpr.invars[position]): 0 for position in sources}
    for eqn in jaxpr.eqns:
        nearest = min((known.get(id(variable), math.inf) for variable in eqn.invars), default=math.inf)
        known.update(dict.fromkeys(map(id, eqn.outvars), nearest + 1))
    return [known.get(id(variable), math.inf) for variable in jaxpr.outvars]


def _follow(closed: Any, inputs: Sequence[Lineage | None]) -> list[Lineage | None]:
    jaxpr = jaxprs.open_jaxpr(closed)
    known: dict[Any, Lineage | None] = dict(zip(jaxpr.invars, inputs, strict=True))
    producers: dict[Any, Any] = {}

    def read(variable: Any) -> Lineage | None:
        return None if jaxprs.is_literal(variable) else known.get(variable)

    for eqn in jaxpr.eqns:
        producers.update(dict.fromkeys(eqn.outvars, eqn))
        operands = [read(variable) for variable in eqn.invars]
        if not any(operands):
            continue
        name = eqn.primitive.name
        if name in ("add", "sub"):
            is_reversed = name == "add" and _is_update(eqn.invars[0], producers)
            base = operands[1] if is_reversed else operands[0]
            is_update = is_reversed or _applies_updates(eqn) or _is_update(eqn.invars[1], producers)
            known[eqn.outvars[0]] = Lineage(base.position, True) if base and is_update else None
        elif name in _KEEPS_FIRST_OPERAND:
            known.update(zip(eqn.outvars, operands, strict=False))
        elif name == "select_n":
            known[eqn.outvars[0]] = _either(operands[1:])
        else:
            by_body = [_follow(body, list(map(read, variables))) for body, variables in jaxprs.bodies(eqn)]
            for variable, *cases in zip(eqn.outvars, *by_body, strict=True):
                known[variable] = _either(cases)
    return [read(variable) for variable in jaxpr.outvars]


def _either(cases: Sequence[Lineage | None]) -> Lineage | None:
    """The lineage of a value that is one of several, if they are all of one input."""
    if None in cases or len({case.position for case in cases if case}) != 1:
        return None
    return max(case for case in cases if case)


def _runs_in(eqn: Any, packages: set[str], functions: tuple[str, ...]) -> bool:
    return any(
        code.co_name in functions and not packages.isdisjoint(PurePath(code.co_filename).parts[-4:-1])
        for code in locations.call_stack(eqn)
    )


def _applies_updates(eqn: Any) -> bool:
    return _runs_in(eqn, {"optax", "equinox"}, ("apply_updates",))


def _is_update(variable: Any, producers: dict[Any, Any], depth: int = 3) -> bool:
    """Whether an Optax transformation computed it, give or take a learning rate."""
    eqn = None if jaxprs.is_literal(variable) else producers.get(variable)
    if eqn is None:
        return False
    if _runs_in(eqn, {"optax"}, ("update_fn", "update")):
        return True
    is_scaling = depth > 0 and eqn.primitive.name in ("convert_element_type", "mul", "neg")
    return is_scaling and any(_is_update(operand, producers, depth - 1) for operand in eqn.invars)
