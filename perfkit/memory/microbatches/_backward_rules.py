"""`custom_vjp` rules that are not linear in their cotangents, or that return something other than a gradient.

For a linear rule it does not matter whether a microbatch's share of the batch is applied before or after the backward
pass. A rule that clips its cotangent, or adds a term of its own, is traced for a microbatch and for the whole batch.
`scaling_for` then finds which of the two places, if either, gives the whole batch's gradient.

Some rules pass statistics back in a gradient's place, like the scales and maxima of fp8 layers. Those must not be
summed. `find_passed_back` finds them, and how to combine them.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.extend
import numpy as np

from perfkit._compat import jaxprs, rules
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Value
from perfkit.memory.microbatches import _facts
from perfkit.memory.microbatches._decomposition import WAYS_OUT, Decomposition
from perfkit.memory.microbatches._facts import BatchForm, Fact, is_float, pair_traces
from perfkit.memory.microbatches._rows import Analysis
from perfkit.memory.microbatches._traces import Traces

_NONLINEAR_NAMES = "abs clamp exp ge gt integer_pow le log log1p logistic lt max min pow rsqrt sign sqrt square tanh"
_NONLINEAR = frozenset(_NONLINEAR_NAMES.split())


class Scaling(enum.Enum):
    """When a microbatch's share is applied, relative to its backward pass."""

    BEFORE = enum.auto()  # Each row has the cotangent that it has in the whole batch. What rules add is summed.
    AFTER = enum.auto()  # What rules add is averaged.


@dataclass
class PassedBack:
    """What backward rules return in a gradient's place. Leaves go by their positions in the gradient."""

    facts: dict[int, Fact] = field(default_factory=dict)  # How to combine each leaf that is no gradient.
    constants: list[int] = field(default_factory=list)  # Leaves that depend on nothing, mostly zeros.
    has_offset: bool = False  # A rule adds a term of its own to a gradient, as for a penalty.


def occur_in(jaxpr: Any) -> bool:
    """Whether `jaxpr` calls a `custom_vjp` function, at any depth."""
    return any(eqn.primitive.name == "custom_vjp_call" for eqn, _ in jaxprs.equations(jaxpr))


def scaling_for(analysis: Analysis, loss: Value, decomposition: Decomposition, step: Any) -> Scaling:
    """The scaling that suits all backward rules of the loss. Raises a ValueError if there is none.

    `step` is the jaxpr of one microbatch's forward and backward pass. It takes the loss's cotangent first.
    """
    if _is_linear(step, [position == 0 for position in range(len(step.in_avals))]):
        return Scaling.BEFORE
    possible = list(Scaling)
    suspects = []
    for outer in _operations.needed_for(analysis.pairing.whole.operations, [loss]):
        for rule, context in _rules_in(outer, analysis):
            suitable = _suitable(
                rule, context, is_in_tail=not decomposition.is_average and _is_on_totals(outer, analysis)
            )
            if suitable is None:
                continue
            suspects.append(rule.describe())
            possible = [scaling for scaling in possible if scaling in suitable]
            if not possible or _runs_twice(outer, analysis, decomposition):
                raise ValueError(
                    f"The loss cannot be split into microbatches: the backward rule of {' and '.join(suspects[-2:])} "
                    "is not linear in its cotangent, and would give another gradient for the parts than for the "
                    f"whole batch. Add a penalty to the loss, and clip the finished gradient. {WAYS_OUT}"
                )
    return possible[0]


def _is_linear(jaxpr: Any, cotangents: Sequence[bool]) -> bool:
    """Whether `jaxpr` does nothing to the marked inputs that is known not to be linear."""
    seen: dict[int, tuple[Any, list[bool]]] = {}
    with_input: dict[int, list[bool]] = {}

    def note_cotangent(eqn: Any, marks: list[bool]) -> bool:
        seen[id(eqn)] = eqn, marks
        return True

    def note_input(eqn: Any, marks: list[bool]) -> bool:
        with_input[id(eqn)] = marks
        return True

    _operations.reached(jaxpr, cotangents, note_cotangent)
    _operations.reached(jaxpr, [True for _ in cotangents], note_input)
    return all(_is_linear_step(eqn, marks, with_input[key]) for key, (eqn, marks) in seen.items())


def _is_linear_step(eqn: Any, marks: list[bool], has_input: list[bool]) -> bool:
    """Whether `eqn` may be linear in its marked operands. `has_input` tells which are not constants."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        return not all(marks)
    if name == "div":
        return not marks[1]
    if name not in ("add", "add_any", "sub", "select_n"):
        return name not in _NONLINEAR
    terms = range(len(marks))
    if name == "select_n":
        terms = terms[1:]  # The first operand is the predicate.
    return not any(has_input[n] or _is_nonzero_literal(eqn.invars[n]) for n in terms if not marks[n])


def _is_nonzero_literal(atom: Any) -> bool:
    return jaxprs.is_literal(atom) and bool(np.any(atom.val))


def _rules_in(operation: FlatOperation, analysis: Analysis) -> Iterator[tuple[FlatOperation, Analysis]]:
    """The calls of `custom_vjp` functions that the gradient passes through, at any depth."""
    if not any(analysis[value].has_weights and is_float(value) for value in operation.inputs):
        return
    if operation.name == "custom_vjp_call" and operation in analysis.pairing.operations:
        yield operation, analysis
        return
    for body in analysis.pairing.bodies.get(operation, ()):
        inner = analysis.within[id(body)]
        for member in body.whole.operations:
            yield from _rules_in(member, inner)


def _is_on_totals(operation: FlatOperation, analysis: Analysis) -> bool:
    """Whether `operation` is part of the tail."""
    facts = [analysis[value] for value in (*operation.inputs, *operation.outputs)]
    return any(fact.has_data for fact in facts) and all(fact.form is not BatchForm.ROWS for fact in facts)


def _runs_twice(operation: FlatOperation, analysis: Analysis, decomposition: Decomposition) -> bool:
    """Whether the cotangent of `operation` arrives in portions, each in a backward pass of its own."""
    if decomposition.is_average:
        return False
    operations = analysis.pairing.whole.operations
    terms = [term.whole for term in decomposition.terms]
    fed = [total.whole for total in decomposition.fed if total.fact.has_weights and is_float(total.whole)]
    is_in_rows = operation in _operations.needed_for(operations, terms)
    is_in_tail = operation in _operations.needed_for(operations, [decomposition.loss], terms)
    return (is_in_rows and is_in_tail) or operation in _operations.needed_for(operations, fed)


def _suitable(rule: FlatOperation, analysis: Analysis, *, is_in_tail: bool) -> list[Scaling] | None:
    """The scalings under which `rule` gives the whole batch's gradient. None if it is linear, but for rounding."""
    chosen = differentiated_operands(rule, analysis)
    whole = _backward(rule, chosen)
    cotangents = [n >= len(rule.inputs) for n in range(len(whole.in_avals))]
    if _is_linear(whole, cotangents) or _quantizes(whole):
        return None
    if is_in_tail:  # It is given the whole batch's totals.
        return [Scaling.AFTER]

    part = _backward(analysis.pairing.operations[rule], chosen)
    whole_listing = _operations.listing_of(whole, opens_remat=True)
    part_listing = _operations.listing_of(part, opens_remat=True)
    pairing = pair_traces(whole_listing, part_listing, analysis.pairing.count)
    is_gradient = _operations.reached(whole, cotangents, lambda eqn, _: not _is_extreme(eqn))
    gradients = {pairing.whole.outputs[n]: rule.inputs[chosen[n]] for n in range(len(chosen)) if is_gradient[n]}

    def fact_of(value: Value) -> Fact:
        """Within a loop over the rows, the rule runs for each of them, even if it is given only weights."""
        if analysis.by_row:
            return replace(analysis[value], form=BatchForm.ROWS)
        return analysis[value]

    def suits(scaling: Scaling) -> bool:
        factor = 1.0
        if scaling is Scaling.AFTER:
            factor = 1 / pairing.count
        given = [_cotangent(fact_of(value), factor) for value in rule.outputs if is_float(value)]
        inputs = [*map(fact_of, rule.inputs), *given]
        found = Analysis(pairing, inputs, analysis.rows, is_nested=True, by_row=analysis.by_row)
        if _rows_read_totals(found, list(gradients)):
            return False
        return all(_agree(found[ours], _cotangent(fact_of(value), factor)) for ours, value in gradients.items())

    return [scaling for scaling in Scaling if suits(scaling)]


def _is_extreme(eqn: Any) -> bool:
    return eqn.primitive.name in ("reduce_max", "reduce_min")


def _quantizes(jaxpr: Any) -> bool:
    """Whether `jaxpr` converts to eight bits. Scaling and clipping on the way there count as rounding."""
    conversions = [eqn for eqn, _ in jaxprs.equations(jaxpr) if eqn.primitive.name == "convert_element_type"]
    return any(eqn.params["new_dtype"].itemsize == 1 and eqn.params["new_dtype"] != np.bool_ for eqn in conversions)


def has_own_rule(operation: FlatOperation) -> bool:
    """Whether the derivative of `operation` may be another than that of its body."""
    return operation.name in ("custom_vjp_call", "custom_jvp_call") and not rules.is_jax_rule(operation.eqn)


def differentiated_operands(rule: FlatOperation, analysis: Analysis) -> list[int]:
    """The positions of the operands that the gradient passes through."""
    return [n for n, value in enumerate(rule.inputs) if analysis[value].has_weights and is_float(value)]


def backward_listing(rule: FlatOperation, chosen: list[int]) -> _operations.Listing:
    """The forward and backward pass of `rule`, as `_backward` traces them."""
    return _operations.listing_of(_backward(rule, chosen), opens_remat=True)


def _backward(rule: FlatOperation, chosen: list[int]) -> Any:
    """A jaxpr from the operands and the results' cotangents to the cotangents of the chosen operands."""

    def backward(operands: list[Any], cotangents: list[Any]) -> Any:
        def forward(*varied: Any) -> list[Any]:
            given = dict(enumerate(operands)) | dict(zip(chosen, varied, strict=True))
            results = rule.apply(list(given.values()))
            return [result for result, value in zip(results, rule.outputs, strict=True) if is_float(value)]

        _, pull_back = jax.vjp(forward, *[operands[n] for n in chosen])
        return pull_back(cotangents)

    results = [value.aval for value in rule.outputs if is_float(value)]
    return _operations.trace_beside(rule.eqn, backward, [value.aval for value in rule.inputs], results)


def _cotangent(fact: Fact, factor: float) -> Fact:
    """The fact that must hold for the cotangent of a value with this fact."""
    forms = {BatchForm.ROWS: BatchForm.ROWS, BatchForm.FIXED: BatchForm.SUM}
    ratio = factor / (fact.ratio or 1.0)
    return replace(fact, form=forms.get(fact.form, BatchForm.FIXED), ratio=ratio, is_continuous=True, is_zero=False)


def _agree(found: Fact, expected: Fact) -> bool:
    if found.form is BatchForm.UNKNOWN:  # A kernel's sum over the rows, which is taken on trust as in a linear rule.
        return not found.mixing
    return not found.mixing and found.form is expected.form and _facts.is_close(found.ratio, expected.ratio or 1.0)


def _rows_read_totals(analysis: Analysis, gradients: list[Value]) -> bool:
    """Whether a row's gradient depends on other rows, as when it is clipped by the norm of them all."""
    for operation in _operations.needed_for(analysis.pairing.whole.operations, gradients):
        has_rows = any(analysis[value].form is BatchForm.ROWS for value in operation.outputs)
        if has_rows and any(
            analysis[value].form not in (BatchForm.ROWS, BatchForm.FIXED) for value in operation.inputs
        ):
            return True
    return False


def find_passed_back(traces: Traces, step: Any, *, can_compare: bool) -> PassedBack:
    """Find the leaves of the gradient that are no gradients.

    `step` takes the loss's cotangent first, and gives the leaves of the gradient first. A true gradient is
    computed from that cotangent, and not only from its maximum.
    """
    if not occur_in(traces.jaxpr):
        return PassedBack()
    with_cotangent: dict[int, list[bool]] = {}  # For each addition, which of its operands have the property.
    with_input: dict[int, list[bool]] = {}

    def keeps_gradient(eqn: Any, marks: list[bool]) -> bool:
        if eqn.primitive.name in ("add", "add_any", "sub"):
            with_cotangent[id(eqn)] = marks
        return not _is_extreme(eqn)

    def keeps_input(eqn: Any, marks: list[bool]) -> bool:
        with_input[id(eqn)] = marks
        return True

    inputs = range(len(step.in_avals))
    is_gradient = _operations.reached(step, [position == 0 for position in inputs], keeps_gradient)
    has_input = _operations.reached(step, [True for _ in inputs], keeps_input)
    leaves = range(len(traces.loss.differentiated))
    others = [leaf for leaf in leaves if has_input[leaf] and not is_gradient[leaf]]
    facts = {}
    if others and can_compare:
        facts = _gradient_facts(traces)
    return PassedBack(
        facts={leaf: facts.get(leaf, Fact(BatchForm.MAX)) for leaf in others},
        constants=[leaf for leaf in leaves if not has_input[leaf]],
        has_offset=any(all(with_input[addition]) and not all(marks) for addition, marks in with_cotangent.items()),
    )


def _gradient_facts(traces: Traces) -> dict[int, Fact]:
    """The facts of the leaves that are sums, means or minima over the rows.

    Any other leaf that is passed back takes the maximum, as fp8's must.
    """
    if traces.analysis is None:
        return {}
    part = _operations.listing_of(_gradient_of(traces, traces.jaxpr), opens_remat=True)
    analysis = traces.analyse(_gradient_of(traces, traces.whole_jaxpr), part, is_nested=True)
    facts = [analysis[output] for output in analysis.pairing.whole.outputs]
    return {leaf: fact for leaf, fact in enumerate(facts) if fact.form in (BatchForm.SUM, BatchForm.MIN)}


def _gradient_of(traces: Traces, jaxpr: Any) -> Any:
    """The jaxpr of the gradient of either trace."""

    def loss(weights: list[Any], inputs: dict[int, Any]) -> Any:
        given = inputs | dict(zip(traces.loss.differentiated, weights, strict=True))
        return jax.extend.core.jaxpr_as_fun(jaxpr)(*given.values())[traces.value]

    def gradient(*arrays: Any) -> list[Any]:
        inputs = dict(zip(traces.inputs, arrays, strict=True))
        weights = [inputs[n] for n in traces.loss.differentiated]
        return jax.grad(lambda weights: loss(weights, inputs))(weights)

    inputs = traces.inputs
    if jaxpr is traces.whole_jaxpr:
        inputs = inputs | {n: traces.loss.call.arrays[n] for n in traces.batch}
    return jax.make_jaxpr(gradient)(*inputs.values())
