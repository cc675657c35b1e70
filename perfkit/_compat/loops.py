"""How often an equation runs its body: a loop's turns, a kernel's grid, or the devices of a `shard_map`."""

import math
from typing import Any

import jax

from perfkit._compat import jaxprs

_UNCHANGING = ("convert_element_type", "pvary")


def bodies_that_run(eqn: Any) -> list[Any]:
    """An equation's inner jaxprs, without those that are there only for its derivatives."""
    if eqn.primitive.name == "custom_linear_solve":
        return [eqn.params["jaxprs"].solve]
    return list(jaxprs.inner_jaxprs(eqn))


def runs_of_body(eqn: Any, holder: Any) -> int:
    """For an equation of the open jaxpr `holder`. It is 1 where only the data can tell."""
    match eqn.primitive.name:
        case "while":
            return _counted_turns(eqn, holder)
        case "shard_map":
            split = set(jax.tree.leaves([tuple(spec.partitions) for spec in eqn.params["in_specs"]]))
            return math.prod(size for axis, size in eqn.params["mesh"].shape.items() if axis in split)
        case "pallas_call":
            return math.prod(size for size in eqn.params["grid_mapping"].grid if isinstance(size, int))
    return jaxprs.repeats(eqn)


def _counted_turns(loop: Any, holder: Any) -> int:
    """The turns of a `while` whose counter goes from one constant to another, in equal steps."""
    condition = jaxprs.open_jaxpr(loop.params["cond_jaxpr"])
    body = jaxprs.open_jaxpr(loop.params["body_jaxpr"])
    count = len(loop.outvars)
    test = _maker(condition.outvars[0], condition)
    if test is None or test.primitive.name not in ("lt", "le", "gt", "ge", "ne"):
        return 1
    carried = condition.invars[-count:]
    index = next((n for n, variable in enumerate(carried) if variable is _source(test.invars[0], condition)), None)
    if index is None:
        return 1
    update = _maker(body.outvars[index], body)
    if update is None or update.primitive.name not in ("add", "sub"):
        return 1
    counter, increment = update.invars
    if update.primitive.name == "add" and jaxprs.is_literal(_source(counter, body)):
        counter, increment = increment, counter
    if _source(counter, body) is not body.invars[-count:][index]:
        return 1

    atoms = [(loop.invars[-count:][index], holder), (test.invars[1], condition), (increment, body)]
    literals = [_source(atom, jaxpr) for atom, jaxpr in atoms]
    if not all(jaxprs.is_literal(atom) and float(atom.val).is_integer() for atom in literals):
        return 1
    start, stop, stride = (int(atom.val) for atom in literals)
    if update.primitive.name == "sub":
        stride = -stride
    if not stride:
        return 1
    beyond = {"le": 1, "ge": -1}.get(test.primitive.name, 0)
    return len(range(start, stop + beyond, stride))


def _maker(atom: Any, jaxpr: Any) -> Any:
    source = _source(atom, jaxpr)
    return None if jaxprs.is_literal(source) else jaxprs.producers_of(jaxpr).get(source)


def _source(atom: Any, jaxpr: Any) -> Any:
    producers = jaxprs.producers_of(jaxpr)
    while not jaxprs.is_literal(atom) and atom in producers and producers[atom].primitive.name in _UNCHANGING:
        atom = producers[atom].invars[0]
    return atom
