"""Rewriting a product of Python ints that only becomes a float, as in `step * tokens / total`, so that it cannot wrap.

`modular` maps each weakly typed sum or product in a jaxpr to the equation that makes it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from perfkit._compat import jaxprs
from perfkit.step._arithmetic import MODULAR


def makes_a_float(eqn: Any, modular: dict[Any, Any]) -> bool:
    """Whether `eqn` converts a product of Python ints, or a sum of such products."""
    if eqn.primitive.name != "convert_element_type" or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return False
    return any(part.primitive.name in ("mul", "integer_pow") for part in _terms(eqn.invars[0], modular))


def _terms(variable: Any, modular: dict[Any, Any]) -> list[Any]:
    """The equations among `modular` that `variable` comes from, in order."""
    wanted = {variable}
    found = []
    for made, eqn in reversed(modular.items()):
        if made in wanted:
            found.append(eqn)
            wanted.update(operand for operand in eqn.invars if not jaxprs.is_literal(operand))
    return found[::-1]


def widen(conversion: Any, modular: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The values that a product is made of, and equations that convert it to a float as if it could not wrap.

    They repeat the product in float32, which is rough but tells how many multiples of 2**32 the int has lost.
    """
    product = conversion.invars[0]
    terms = _terms(product, modular)
    operands = [operand for eqn in terms for operand in eqn.invars]
    leaves = [operand for operand in operands if jaxprs.is_literal(operand) or operand not in modular]

    def unwrapped(wrapped: Any, *values: Any) -> Any:
        rough = {id(leaf): jnp.float32(value) for leaf, value in zip(leaves, values, strict=True)}
        for eqn in terms:
            arguments = [rough[id(operand)] for operand in eqn.invars]
            arguments += [eqn.params["y"]] if eqn.primitive.name == "integer_pow" else []
            rough[id(eqn.outvars[0])] = MODULAR[eqn.primitive.name](*arguments)
        low = jnp.float32(wrapped)
        return low + 2.0**32 * jnp.round((rough[id(product)] - low) / 2.0**32)

    (call,) = jax.make_jaxpr(jax.jit(unwrapped))(*[0] * (1 + len(leaves))).eqns
    return leaves, [call.replace(invars=[product, *leaves]), conversion.replace(invars=call.outvars)]
