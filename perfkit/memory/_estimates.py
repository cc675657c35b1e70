"""What each block keeps and recomputes, read from the step's jaxpr.

Only there do blocks have their real sizes: after `vmap`, within `scan`, and not at all if nothing differentiates them.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from perfkit._compat import jaxprs
from perfkit.memory._interception import Tagged

# How many matmul flops take as long as writing one byte of an elementwise result, fusion allowed for.
_FLOPS_PER_BYTE = {"cpu": 8.0}
_ACCELERATOR_FLOPS_PER_BYTE = 50.0
_FREE = frozenset("broadcast_in_dim convert_element_type iota name reshape squeeze stop_gradient".split())


class Estimate(NamedTuple):
    kept: int  # Bytes that the backward pass takes in. Weights are among them, and cancel between policies.
    kept_plainly: int  # The same without remat.
    recomputed: int  # Bytes that the backward pass makes for itself, in one layer if it is scanned.
    cost: float  # Of doing so, in flops.
    repeats: int


def of_blocks(jaxpr: Any, platform: str) -> dict[str, Estimate]:
    """For the rematerialized blocks that have a backward pass."""
    found: dict[str, Estimate] = {}
    for eqn, repeats in jaxprs.equations(jaxpr):
        if isinstance(tag := jaxprs.backward_remat_policy(eqn), Tagged):
            body = jaxprs.open_jaxpr(eqn.params["jaxpr"])
            forward = [inner for inner in body.eqns if jaxprs.is_recomputation(inner)]
            made = {variable for inner in forward for variable in inner.outvars}
            backward = (inner for inner in body.eqns if not jaxprs.is_recomputation(inner))
            read = {variable for inner in backward for variable in inner.invars if not jaxprs.is_literal(variable)}
            recomputed = _bytes(read & made)
            estimate = Estimate(
                repeats * _bytes(body.invars),
                repeats * (_bytes(read & set(body.invars)) + recomputed),
                recomputed,
                repeats * sum(_cost(inner, platform) for inner in forward),
                repeats,
            )
            if other := found.get(tag.block):  # An inner jit traces the block once, however often it is called.
                total = Estimate(*map(operator.add, estimate, other))
                estimate = total._replace(recomputed=max(recomputed, other.recomputed))
            found[tag.block] = estimate
    return found


def saving(estimates: Iterable[Estimate]) -> int:
    """One block's activations exist at some moment whatever is done."""
    listed = list(estimates)
    saved = sum(estimate.kept_plainly - estimate.kept for estimate in listed)
    return saved - (listed[0].recomputed if len(listed) == 1 else 0)


def _bytes(variables: Iterable[Any]) -> int:
    avals = [variable.aval for variable in variables if hasattr(variable.aval, "dtype")]
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


def _cost(eqn: Any, platform: str) -> float:
    name = eqn.primitive.name
    if bodies := jaxprs.inner_jaxprs(eqn):
        return jaxprs.repeats(eqn) * sum(_cost(inner, platform) for body in bodies for inner in body.eqns)
    flops = 0
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        flops = 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        flops = (
            2
            * eqn.outvars[0].aval.size
            * kernel.size
            // max(kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
        )
    return flops + (
        0 if name in _FREE else _bytes(eqn.outvars) * _FLOPS_PER_BYTE.get(platform, _ACCELERATOR_FLOPS_PER_BYTE)
    )
