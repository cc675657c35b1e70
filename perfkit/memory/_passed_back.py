"""What a `custom_vjp` returns in a gradient's place that is no gradient, like the scales and maxima of fp8 layers."""

from typing import Any

import jax
import jax.extend

from perfkit._compat import jaxprs
from perfkit.memory import _operations
from perfkit.memory._facts import Fact, Form
from perfkit.memory._traces import Traces


def find(traces: Traces, step: Any, *, can_compare: bool) -> dict[int, Fact]:
    """How to combine each such leaf over the microbatches, by its place among the first outputs of `step`.

    A gradient is computed from the cotangent, which is the first input, and not only from its maximum.
    """
    if not any(eqn.primitive.name == "custom_vjp_call" for eqn, _ in jaxprs.equations(traces.jaxpr)):
        return {}
    seeds = [position == 0 for position in range(len(step.in_avals))]
    leaves = range(len(traces.loss.differentiated))
    is_gradient = _operations.reached(step, seeds, _keeps_gradient)
    has_operands = _operations.reached(step, [True] * len(seeds), lambda _: True)
    found = [leaf for leaf in leaves if not is_gradient[leaf] and has_operands[leaf]]  # The rest are constants.
    facts = _facts_of(traces) if found and can_compare else {}
    return {leaf: facts.get(leaf, Fact(Form.MAX)) for leaf in found}


def _keeps_gradient(eqn: Any) -> bool:
    return eqn.primitive.name not in ("reduce_max", "reduce_min")


def _facts_of(traces: Traces) -> dict[int, Fact]:
    """For the leaves that are sums, means or minima over the rows. Any other takes the maximum, as fp8's must."""
    if traces.analysis is None:
        return {}
    part = _operations.listing_of(_gradient_of(traces, traces.jaxpr), opens_remat=True)
    analysis = traces.analyse(_gradient_of(traces, traces.whole_jaxpr), part)
    facts = [analysis[output] for output in analysis.pairing.whole.outputs]
    return {leaf: fact for leaf, fact in enumerate(facts) if fact.form in (Form.SUM, Form.MIN)}


def _gradient_of(traces: Traces, jaxpr: Any) -> Any:
    def loss(weights: list[Any], inputs: dict[int, Any]) -> Any:
        given = inputs | dict(zip(traces.loss.differentiated, weights, strict=True))
        return jax.extend.core.jaxpr_as_fun(jaxpr)(*given.values())[traces.value]

    def gradient(*arrays: Any) -> list[Any]:
        inputs = dict(zip(traces.inputs, arrays, strict=True))
        weights = [inputs[n] for n in traces.loss.differentiated]
        return jax.grad(lambda weights: loss(weights, inputs))(weights)

    whole = {n: traces.loss.call.arrays[n] for n in traces.batch if jaxpr is traces.whole_jaxpr}
    return jax.make_jaxpr(gradient)(*(traces.inputs | whole).values())
