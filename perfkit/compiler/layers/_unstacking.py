"""Taking stacks apart so that XLA's CPU compiler makes one kernel for all layers, and not one for each.

XLA fuses a layer's slice of the stacked gradient into that layer's update. With the layer's number as a constant in
it, every update is another kernel to compile. So the numbers become operands, which a barrier keeps from being folded.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from perfkit._compat import differentiation, jaxprs
from perfkit.memory import trace_beside

STACKING = "stacking"  # The named scope in which stacks are made along their first axis, and taken apart.


def with_shared_kernels(closed: Any) -> Any:
    """The jaxpr, in which the stacks of rolled loops are taken apart by dynamic slices."""
    eqns = []
    for eqn in jaxprs.open_jaxpr(closed).eqns:
        if jaxprs.has_plain_bodies(eqn):
            eqns.append(jaxprs.with_bodies(eqn, with_shared_kernels))
        elif eqn.primitive.name == "unstack" and differentiation.is_in_scope(eqn, STACKING):
            (call,) = trace_beside(eqn, _layers_of, eqn.invars[0].aval).eqns
            eqns.append(call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info))
        else:
            eqns.append(eqn)
    return jaxprs.with_equations(closed, eqns)


@jax.jit
def _layers_of(stack: jax.Array) -> list[jax.Array]:
    numbers = lax.optimization_barrier([np.uint32(number) for number in range(len(stack))])
    return [lax.dynamic_index_in_dim(stack, number, keepdims=False) for number in numbers]
