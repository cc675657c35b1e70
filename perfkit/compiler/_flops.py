"""Counting the FLOPs of a program's matmuls and convolutions, as its author wrote them.

The count is taken of the finished jaxpr, where the backward pass is explicit. What JAX recomputes is in a scope of its
own, and where perfkit computes something otherwise than it is written, `_flop_marks` says what it is worth.
"""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from perfkit._compat import jaxprs, locations, loops
from perfkit._flop_marks import GRADIENT, UNCOUNTED, worth_in
from perfkit.compiler._rewrite import folder_of

Scopes = tuple[str, ...]  # The named scopes and transformations around an equation, the outermost first.

_RECOMPUTED = "rematted_computation"
_OPTAX_AROUND_THE_MODEL = ("losses", "microbatching", "perturbations")
# For each element of the query and each key. The backward pass has four matmuls to the forward one's two.
_CUDNN_ATTENTION = {"dot_product_attention_fwd_wrapper": 4, "dot_product_attention_bwd_wrapper": 8}


class Work(NamedTuple):
    """The matmuls and convolutions of one call."""

    flops: int
    dtype: str | None  # That of the operands of most of them.


def work_of(jaxpr: Any) -> Work:
    """Count a step's FLOPs."""
    by_dtype = count_flops(jaxpr, lambda eqn, _: eqn.invars[0].aval.dtype.name)
    return Work(round(by_dtype.total()), max(by_dtype, key=by_dtype.__getitem__, default=None))


def count_flops(jaxpr: Any, key: Callable[[Any, Scopes], Hashable], around: Scopes = ()) -> collections.Counter[Any]:
    """A jaxpr's FLOPs, summed by the `key` of each equation that has some. `around` are the scopes of its callers."""
    counts: collections.Counter[Any] = collections.Counter()
    opened = jaxprs.open_jaxpr(jaxpr)
    for eqn in opened.eqns:
        scopes = around + locations.scopes(eqn)
        if UNCOUNTED in scopes:
            continue
        flops = 0 if _is_recomputed(scopes) else _own_flops(eqn, scopes)
        if flops and not _is_the_optimizers(eqn, scopes):
            counts[key(eqn, scopes)] += flops
        inside = [count_flops(body, key, scopes) for body in loops.bodies_that_run(eqn)]
        if not any(inside):
            continue
        if eqn.primitive.name == "cond":
            inside = [max(inside, key=collections.Counter.total)]
        times = loops.runs_of_body(eqn, opened)
        for body_counts in inside:
            counts.update({name: times * count for name, count in body_counts.items()})
    return counts


def _is_recomputed(scopes: Scopes) -> bool:
    """A loss that makes its gradient early makes it only in the recomputation, if it is in a checkpoint."""
    passes = [scope for scope in scopes if scope in (_RECOMPUTED, "transpose", GRADIENT)]
    return passes[-1:] == [_RECOMPUTED]


def is_in_optax(eqn: Any) -> bool:
    """Whether one of Optax's transformations staged the equation."""
    optax = folder_of("optax")
    if optax is None:
        return False
    files = [code.co_filename for code in locations.call_stack(eqn)]
    within = [file.removeprefix(optax) for file in files if file.startswith(optax)]
    return any(not any(part in file for part in _OPTAX_AROUND_THE_MODEL) for file in within)


def _is_the_optimizers(eqn: Any, scopes: Scopes) -> bool:
    """Muon and Shampoo multiply matrices too. What Optax differentiates, as for a line search, is the model."""
    return "jvp" not in scopes and is_in_optax(eqn)


def _own_flops(eqn: Any, scopes: Scopes) -> Any:
    name = eqn.primitive.name
    if name == "mul":
        forward, backward = worth_in(scopes)
        return eqn.outvars[0].aval.size * (backward if "transpose" in scopes else forward)
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    if name == "ragged_dot_general":
        return _ragged_flops(eqn)
    if name == "conv_general_dilated":
        return _convolution_flops(eqn, is_gradient="transpose" in scopes)
    if name in _CUDNN_ATTENTION:
        query, key = (variable.aval for variable in eqn.invars[:2])
        return _CUDNN_ATTENTION[name] * query.size * key.shape[-3]
    return 0


def _ragged_flops(eqn: Any) -> int:
    """Each row meets one group's matrix."""
    left, right = (variable.aval for variable in eqn.invars[:2])
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    return 2 * left.size * math.prod(size for axis, size in enumerate(right.shape) if axis not in shared)


def _convolution_flops(eqn: Any, *, is_gradient: bool) -> int:
    """As the textbook counts: a gradient costs what the convolution does, whatever zeros padding and strides add."""
    numbers = eqn.params["dimension_numbers"]
    left = [eqn.invars[0].aval.shape[axis] for axis in numbers.lhs_spec]
    right = [eqn.invars[1].aval.shape[axis] for axis in numbers.rhs_spec]
    result = [eqn.outvars[0].aval.shape[axis] for axis in numbers.out_spec]
    # The positions are those of the forward pass's result, or if that is a transposed convolution, of its input.
    is_dilated = max(eqn.params["lhs_dilation"], default=1) > 1
    is_strided = max(eqn.params["window_strides"], default=1) > 1
    if not is_gradient:
        window = right[2:]
        positions = left[2:] if is_dilated else result[2:]
    elif numbers.lhs_spec[0] > numbers.lhs_spec[1]:  # The kernel's, for which batch and features swap places.
        window = result[2:]
        positions = left[2:] if is_dilated else right[2:]
    else:
        window = right[2:]
        positions = result[2:] if is_strided else left[2:]
    return 2 * result[0] * result[1] * right[1] * math.prod(window) * math.prod(positions)
