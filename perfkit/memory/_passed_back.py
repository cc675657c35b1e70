"""What a `custom_vjp` returns in a gradient's place that is no gradient, like the scales and maxima of fp8 layers."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.extend

from perfkit.memory import _backward_rules, _operations
from perfkit.memory._facts import Fact, Form
from perfkit.memory._traces import Traces


@dataclass
class PassedBack:
    """Leaves go by their places in the gradient."""

    facts: dict[int, Fact] = field(default_factory=dict)  # How to combine each leaf that is no gradient.
    constants: list[int] = field(default_factory=list)  # Leaves that depend on nothing, mostly zeros.
    has_offset: bool = False  # A rule adds a term of its own to a gradient, as for a penalty.


def find(traces: Traces, step: Any, *, can_compare: bool) -> PassedBack:
    """`step` takes the loss's cotangent first, and gives the leaves of the gradient first.

    A gradient is computed from that cotangent, and not only from its maximum.
    """
    if not _backward_rules.occur_in(traces.jaxpr):
        return PassedBack()
    with_cotangent: dict[int, list[bool]] = {}  # For each addition, which of its operands have the property.
    with_input: dict[int, list[bool]] = {}

    def keeps_gradient(eqn: Any, marks: list[bool]) -> bool:
        if eqn.primitive.name in ("add", "add_any", "sub"):
            with_cotangent[id(eqn)] = marks
        return not _backward_rules.is_extreme(eqn)

    def keeps_input(eqn: Any, marks: list[bool]) -> bool:
        with_input[id(eqn)] = marks
        return True

    inputs = range(len(step.in_avals))
    is_gradient = _operations.reached(step, [position == 0 for position in inputs], keeps_gradient)
    has_input = _operations.reached(step, [True for _ in inputs], keeps_input)
    leaves = range(len(traces.loss.differentiated))
    others = [leaf for leaf in leaves if has_input[leaf] and not is_gradient[leaf]]
    facts = _facts_of(traces) if others and can_compare else {}
    return PassedBack(
        {leaf: facts.get(leaf, Fact(Form.MAX)) for leaf in others},
        [leaf for leaf in leaves if not has_input[leaf]],
        any(all(with_input[addition]) and not all(marks) for addition, marks in with_cotangent.items()),
    )


def _facts_of(traces: Traces) -> dict[int, Fact]:
    """For the leaves that are sums, means or minima over the rows. Any other takes the maximum, as fp8's must."""
    if traces.analysis is None:
        return {}
    part = _operations.listing_of(_gradient_of(traces, traces.jaxpr), opens_remat=True)
    analysis = traces.analyse(_gradient_of(traces, traces.whole_jaxpr), part, is_nested=True)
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
