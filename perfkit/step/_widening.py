"""Rewriting a product of Python ints that only becomes a float or is compared, so that it cannot wrap.

`modular` maps each weakly typed sum or product in a jaxpr to the equation that makes it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.step._arithmetic import MODULAR

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def can_be_widened(eqn: Any, modular: dict[Any, Any]) -> bool:
    """Whether `eqn` converts or compares a product of Python ints, or a sum of such products."""
    name = eqn.primitive.name
    makes_a_float = name == "convert_element_type" and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    if not makes_a_float and name not in _COMPARISONS:
        return False
    return any(term.primitive.name in ("mul", "integer_pow") for term in _terms(eqn.invars, modular))


def _terms(variables: Sequence[Any], modular: dict[Any, Any]) -> list[Any]:
    """The equations among `modular` that `variables` come from, in order."""
    wanted = set(map(id, variables))
    found = []
    for made, eqn in reversed(modular.items()):
        if id(made) in wanted:
            found.append(eqn)
            wanted.update(map(id, eqn.invars))
    return found[::-1]


def leaves_of(variables: Sequence[Any], modular: dict[Any, Any]) -> list[Any]:
    """What `variables` are sums and products of."""
    operands = [*variables, *(operand for eqn in _terms(variables, modular) for operand in eqn.invars)]
    return [operand for operand in operands if jaxprs.is_literal(operand) or operand not in modular]


def widen(user: Any, modular: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The leaves of `user`'s operands, and equations that do what it would do if those could not wrap.

    They repeat the arithmetic in float32, which is rough but tells how many multiples of 2**32 each int has lost.
    """
    terms = _terms(user.invars, modular)
    leaves = leaves_of(user.invars, modular)

    def new_operands(wrapped: list[Any], values: list[Any]) -> list[Any]:
        rough = {id(leaf): jnp.float32(value) for leaf, value in zip(leaves, values, strict=True)}
        for eqn in terms:
            arguments = [rough[id(operand)] for operand in eqn.invars]
            arguments += [eqn.params["y"]] if eqn.primitive.name == "integer_pow" else []
            rough[id(eqn.outvars[0])] = MODULAR[eqn.primitive.name](*arguments)
        lost = [
            jnp.round((rough[id(operand)] - jnp.float32(value)) / 2.0**32)
            for operand, value in zip(user.invars, wrapped, strict=True)
        ]
        if user.primitive.name not in _COMPARISONS:
            return [jnp.float32(wrapped[0]) + 2.0**32 * lost[0]]
        # What they have lost decides, unless that is equal.
        return [jnp.where(lost[0] == lost[1], low, jnp.int32(high)) for low, high in zip(wrapped, lost, strict=True)]

    (call,) = jax.make_jaxpr(jax.jit(new_operands))([0] * len(user.invars), [0] * len(leaves)).eqns
    return leaves, [call.replace(invars=[*user.invars, *leaves]), user.replace(invars=call.outvars)]
