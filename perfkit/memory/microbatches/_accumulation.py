"""The loops over the microbatches, which evaluate a `Decomposition`.

1. Forward passes compute the totals that must be known first, such as the count of a masked mean.
2. One loop takes each microbatch's gradient and adds them up.
3. If rows read a total that depends on the weights, as in a variance, the passes of step 1 run again in reverse order
   and add the gradient that flows through those totals.

A plain mean needs only step 2. `_value_and_grad.py` explains the terms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from perfkit import _flop_marks
from perfkit._compat import arrays as compat
from perfkit._compat import jaxprs, rebinding
from perfkit.memory import _operations
from perfkit.memory._operations import Value, Values
from perfkit.memory.microbatches import _backward_rules, _decomposition, _facts, _keys
from perfkit.memory.microbatches._backward_rules import Scaling, find_passed_back
from perfkit.memory.microbatches._decomposition import Decomposition, Reduction
from perfkit.memory.microbatches._facts import BatchForm, combine, combine_passed_back, is_float, scaled
from perfkit.memory.microbatches._schedules import Arrays, Schedule, Turn
from perfkit.memory.microbatches._traces import Traces

_CLOSURE = (
    "The loss is no plain mean, and a custom derivative rule in it closes over one of its arrays. Pass that array to "
    "the custom_vjp or custom_jvp function as an argument, or pass weight= for a weighted mean of the microbatches."
)
_CLOSURE_WITH_OFFSET = (
    "A backward rule adds a term of its own to a gradient, which cannot be checked for microbatches because a custom "
    "derivative rule closes over one of the loss's arrays. Pass that array to the function as an argument."
)


class _PartResult(NamedTuple):
    """What one microbatch gives in the loop that takes the gradient."""

    gradients: list[Any]
    to_fed: list[Any]  # The cotangents of the totals that its rows read.
    loss: Any
    outputs: dict[int, Any]  # All but the loss.
    metric_terms: list[Any]


class Accumulation:
    """Runs the loops for one call, and holds the totals that pass between them."""

    def __init__(self, traces: Traces, decomposition: Decomposition, schedule: Schedule) -> None:
        self._traces = traces
        self._decomposition = decomposition
        self._schedule = schedule
        self._keys = _keys.passed(traces)
        self._totals: Values = {}  # Those that the forward passes have computed.
        self._slopes: dict[Reduction, Any] = {}  # The derivative of a total by each microbatch's value.
        self._calls_loss_again = False  # Whether the loop runs the user's function instead of its jaxpr.
        self._summed: list[int] = []  # The leaves of the gradient that are true gradients.
        self._others = [n for n in range(len(traces.part.outputs)) if n != traces.value]  # All outputs but the loss.

    def run(self, shares: jax.Array, *, may_be_empty: bool) -> tuple[list[Any], list[Any]]:
        """Return the outputs of the loss function, and the leaves of its gradient.

        `shares` says what each part counts for. With `may_be_empty` a share may be 0, and that part's loss NaN.
        """
        with _flop_marks.uncounted():
            for reductions in self._decomposition.passes:
                self._compute_totals(reductions)
        outputs, gradients, cotangents = self._differentiate(shares, may_be_empty)
        with _flop_marks.uncounted():
            for reductions in reversed(self._decomposition.passes):
                gradients, cotangents = self._pull_back(reductions, gradients, cotangents)
        weights = [self._traces.inputs[n] for n in self._traces.loss.differentiated]
        gradients = [total.astype(jax.typeof(weight).dtype) for total, weight in zip(gradients, weights, strict=True)]
        return outputs, gradients

    def _inputs(self, state: Arrays, turn: Turn) -> Arrays:
        """The loss's inputs for one turn of a loop."""
        keys = {n: _keys.folded(self._traces.inputs[n], turn.index) for n in self._keys}
        return self._traces.inputs | state | turn.parts | keys

    def _given(self, inputs: Arrays, totals: Values) -> Values:
        """The inputs and totals by their `Value`s in both traces. The whole batch's never gets its rows."""
        traces = self._traces
        given = {value: inputs[n] for n, value in traces.values(traces.part).items()}
        if traces.analysis is not None:
            whole = traces.values(traces.analysis.pairing.whole)
            given |= {value: inputs[n] for n, value in whole.items() if n not in traces.batch}
        return given | {value: _on_mesh(total, value.aval.sharding.mesh) for value, total in totals.items()}

    def _evaluate(
        self, inputs: Arrays, totals: Values, index: Any, wanted: Sequence[Value], *, with_effects: bool = False
    ) -> list[Any]:
        """Compute `wanted`, which are values of the microbatch's trace."""
        if self._calls_loss_again:
            outputs, _ = self._traces.loss(inputs)
            found = dict(zip(self._traces.part.outputs, outputs, strict=True))
            return [found[value] for value in wanted]
        given = self._given(inputs, totals) | {self._decomposition.index: index}
        operations = _operations.needed_for(self._decomposition.operations, wanted, given, with_effects=with_effects)
        mesh = jax.sharding.get_abstract_mesh()
        return [_on_mesh(result, mesh) for result in _operations.run(operations, given, wanted)]

    def _tail(self, inputs: Arrays, totals: Values, wanted: list[Value]) -> list[Any]:
        """Compute `wanted`, which are values of the whole batch's trace, from the totals."""
        given = self._given(inputs, totals)
        return _operations.run(_operations.needed_for(self._decomposition.tail, wanted, given), given, wanted)

    def _with_weights(self, inputs: Arrays, weights: Sequence[Any]) -> Arrays:
        return inputs | dict(zip(self._traces.loss.differentiated, weights, strict=True))

    def _state_for(self, wanted: list[Value]) -> tuple[Arrays, list[Value]]:
        """The carried inputs that `wanted` depends on, and the values that replace them."""
        traces = self._traces
        positions = sorted(_decomposition.state_for(traces, self._decomposition.operations, wanted))
        first = {n: traces.inputs[n] for n in positions}
        updates = [traces.part.outputs[traces.carried[n]] for n in positions]
        return first, updates

    def _compute_totals(self, reductions: list[Reduction]) -> None:
        """One forward pass over all parts, of only what these reductions need."""
        wanted = [reduction.part for reduction in reductions]
        first, updates = self._state_for(wanted)

        def one(state: Arrays, sums: list[Any], turn: Turn) -> tuple[Arrays, list[Any], list[Any]]:
            found = self._evaluate(self._inputs(state, turn), self._totals, turn.index, [*updates, *wanted])
            return dict(zip(first, found, strict=False)), sums, found[len(updates) :]

        _, _, stacks = self._schedule.scan(one, first, [])
        for reduction, stack in zip(reductions, stacks, strict=True):
            self._totals[reduction.whole] = combine(reduction.fact, stack)
            if reduction.fact.form not in (BatchForm.SUM, BatchForm.FIXED) and is_float(reduction.whole):
                total, pull = jax.vjp(functools.partial(combine, reduction.fact), stack)
                (self._slopes[reduction],) = pull(jnp.ones_like(total))

    def _slope(self, reduction: Reduction, index: Any) -> Any:
        """The derivative of a reduction's total by the value of the part `index`."""
        if reduction in self._slopes:
            return self._schedule.entry(self._slopes[reduction], index)
        return _facts.sum_factor(reduction.fact, self._traces.count)

    def _fed_totals(self) -> list[Reduction]:
        """The totals through which the rows depend on the weights."""
        return [reduction for reduction in self._decomposition.fed if _is_differentiable(reduction)]

    def _linearize(
        self, inputs: Arrays, index: Any, targets: list[Value], others: list[Value], *, with_effects: bool
    ) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        """`jax.vjp` of `targets` by the weights and the fed totals, with `others` as auxiliary outputs."""
        fed = [reduction.whole for reduction in self._fed_totals()]

        def rows(weights: list[Any], totals: list[Any]) -> tuple[list[Any], list[Any]]:
            given = self._totals | dict(zip(fed, totals, strict=True))
            wanted = [*targets, *others]
            found = self._evaluate(self._with_weights(inputs, weights), given, index, wanted, with_effects=with_effects)
            return found[: len(targets)], found[len(targets) :]

        weights = [inputs[n] for n in self._traces.loss.differentiated]
        return jax.vjp(rows, weights, [self._totals[value] for value in fed], has_aux=True)

    def _step(self, seed: Any, inputs: Arrays, index: Any) -> _PartResult:
        """One microbatch's forward and backward pass. `seed` is the cotangent of its loss.

        Where the tail is linear, it is given this microbatch's estimate of a total. The mean of those losses is exact.
        """
        decomposition = self._decomposition
        count = self._traces.count
        targets = [term for term in decomposition.terms if _is_differentiable(term)]
        constants = [term for term in decomposition.terms if term not in targets and term.whole not in self._totals]

        # Forward through the rows.
        others = [self._traces.part.outputs[n] for n in self._others]
        extra = [term.part for term in (*constants, *decomposition.metric_terms)]
        parts = [term.part for term in targets]
        found, pull_rows, rest = self._linearize(inputs, index, parts, [*others, *extra], with_effects=True)
        outputs = dict(zip(self._others, rest, strict=False))
        extra_values = rest[len(others) :]
        constant_values = extra_values[: len(constants)]
        metric_values = extra_values[len(constants) :]
        totals = {}
        for term, value in zip((*targets, *constants), (*found, *constant_values), strict=True):
            totals[term.whole] = scaled(value, _facts.sum_factor(term.fact, count) * count)
        totals |= self._totals

        # Forward and backward through the tail.
        def tail(weights: list[Any], values: list[Any]) -> Any:
            given = totals | {term.whole: value for term, value in zip(targets, values, strict=True)}
            return self._tail(self._with_weights(inputs, weights), given, [decomposition.loss])[0]

        weights = [inputs[n] for n in self._traces.loss.differentiated]
        loss, pull_tail = jax.vjp(tail, weights, [totals[term.whole] for term in targets])
        direct, to_totals = pull_tail(jnp.ones_like(loss) * seed.astype(loss.dtype))

        # Backward through the rows.
        slopes = [self._slope(term, index) * count for term in targets]
        gradients, to_fed = pull_rows(list(map(scaled, to_totals, slopes)))
        if not decomposition.is_average:  # The tail may read the weights too, as for a penalty.
            gradients = list(map(jnp.add, gradients, direct))
        return _PartResult(gradients, to_fed, loss, outputs, metric_values)

    def _stage_step(self, seed: Any) -> tuple[Any, Any]:
        """The jaxpr of `_step`, and the structure of its result."""

        def step(seed: Any, index: Any, *arrays: Any) -> Any:
            inputs = dict(zip(self._traces.inputs, arrays, strict=True))
            inputs |= {n: _keys.folded(inputs[n], index) for n in self._keys}
            return self._step(seed, inputs, index)

        def stage() -> tuple[Any, Any]:
            arguments = seed, jnp.arange(1)[0], *self._traces.inputs.values()
            # A new function each time, or JAX would reuse the earlier trace.
            staged, shapes = jax.make_jaxpr(lambda *given: step(*given), return_shape=True)(*arguments)
            return staged, jax.tree.structure(shapes)

        # A derivative rule that closes over one of the loss's values works only while the loss is running.
        try:
            staged, structure = stage()
            if all(jaxprs.trace_of(constant) not in self._traces.loss.staged_in for constant in staged.consts):
                rebinding.check_same_types(self._traces.jaxpr, staged)
                return staged, structure
        except jax.errors.UnexpectedTracerError as error:
            if not self._decomposition.is_average:
                raise ValueError(_CLOSURE) from error
        if not self._decomposition.is_average or self._traces.is_in_lanes:
            raise ValueError(_CLOSURE)
        self._calls_loss_again = True
        self._decomposition.metrics.clear()
        self._decomposition.metric_terms.clear()
        return stage()

    def _differentiate(self, shares: jax.Array, may_be_empty: bool) -> tuple[list[Any], list[Any], list[Any]]:
        """The main loop. It returns the outputs, the gradients, and the cotangents of the fed totals."""
        traces = self._traces
        step, structure = self._stage_step(jnp.ones((), shares.dtype))
        avals = jax.tree.unflatten(structure, step.out_avals)
        passed_back = find_passed_back(traces, step, can_compare=not self._calls_loss_again)
        self._summed = [leaf for leaf in range(len(avals.gradients)) if leaf not in passed_back.facts]
        stacked = [n for n in traces.stacked_outputs() if n not in self._decomposition.metrics]
        seeds = _seeds(shares, avals.loss.dtype, self._scaling(step, has_offset=passed_back.has_offset))

        def summands(result: _PartResult) -> list[Any]:
            return [result.loss, *[result.gradients[leaf] for leaf in self._summed], *result.to_fed]

        # For each summand, whether it is the same for any seed.
        is_unseeded = [True, *[leaf in passed_back.constants for leaf in self._summed], *[False for _ in avals.to_fed]]

        def one(state: Arrays, sums: list[Any], turn: Turn) -> tuple[Arrays, list[Any], Any]:
            share = self._schedule.entry(shares, turn.index)
            seed = self._schedule.entry(seeds, turn.index)
            operands = [*step.consts, seed, turn.index, *(traces.inputs | state | turn.parts).values()]
            if may_be_empty:
                operands = [_frozen_unless(share != 0, operand) for operand in operands]
            result = jax.tree.unflatten(structure, jaxprs.evaluate(step, operands))
            new_sums = []
            for total, term, unseeded in zip(sums, summands(result), is_unseeded, strict=True):
                if may_be_empty:  # With nothing to count the loss is 0 / 0, which a share of zero would let through.
                    term = jnp.where(share != 0, term, 0)
                factor = share if unseeded else share / seed
                new_sums.append(total + (factor * term).astype(total.dtype))
            state = {n: result.outputs[output] for n, output in traces.carried.items()}
            outputs = {n: result.outputs[n] for n in stacked}
            returned = {leaf: result.gradients[leaf] for leaf in passed_back.facts}
            return state, new_sums, (outputs, returned, result.metric_terms)

        first = {n: traces.inputs[n] for n in traces.carried}
        zeros = [_wide_zeros(aval, shares) for aval in summands(avals)]
        state, sums, (stacks, returned, metric_terms) = self._schedule.scan(one, first, zeros)
        loss, *sums = sums

        outputs = self._outputs(state, stacks) | self._metrics(metric_terms)
        outputs[traces.value] = loss.astype(avals.loss.dtype)
        gradients = dict(zip(self._summed, sums, strict=False))
        for leaf, fact in passed_back.facts.items():
            gradients[leaf] = combine_passed_back(fact, returned[leaf], shares)
        return _in_order(outputs), _in_order(gradients), sums[len(self._summed) :]

    def _outputs(self, state: Arrays, stacks: dict[int, Any]) -> dict[int, Any]:
        """Auxiliary outputs stay stacked. Any other, such as a variable that the loss sets, is the last one's."""
        outputs = {output: state[n] for n, output in self._traces.carried.items()}
        for n, by_part in stacks.items():
            stack = self._schedule.by_microbatch(n, by_part)
            if n in self._traces.aux:
                outputs[n] = stack
            else:
                outputs[n] = stack[-1]
        return outputs

    def _scaling(self, step: Any, *, has_offset: bool) -> Scaling:
        """Whether the shares are applied before or after each backward pass."""
        traces = self._traces
        if traces.analysis is None or self._decomposition.is_weighted:
            if has_offset:
                return Scaling.AFTER
            return Scaling.BEFORE
        if self._calls_loss_again and has_offset:  # Such a rule cannot be traced by itself.
            raise ValueError(_CLOSURE_WITH_OFFSET)
        if self._calls_loss_again or not _backward_rules.occur_in(traces.jaxpr):
            return Scaling.BEFORE
        loss = traces.analysis.pairing.whole.outputs[traces.value]
        return _backward_rules.scaling_for(traces.analysis, loss, self._decomposition, step)

    def _metrics(self, stacks: list[Any]) -> dict[int, Any]:
        """The metrics of the whole batch, each repeated for every microbatch."""
        decomposition = self._decomposition
        totals = {
            term.whole: combine(term.fact, stack)
            for term, stack in zip(decomposition.metric_terms, stacks, strict=True)
        }
        values = self._tail(self._traces.inputs, totals, list(decomposition.metrics.values()))
        return {
            n: jax.lax.broadcast(value, [self._schedule.count])
            for n, value in zip(decomposition.metrics, values, strict=True)
        }

    def _pull_back(
        self, reductions: list[Reduction], gradients: list[Any], cotangents: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Add what flows from the rows, through the totals of one pass, back to the weights and to earlier totals."""
        by_total = dict(zip(self._fed_totals(), cotangents, strict=True))
        targets = [reduction for reduction in reductions if reduction in by_total]
        if not targets:
            return gradients, cotangents
        wanted = [target.part for target in targets]
        first, updates = self._state_for(wanted)

        def one(state: Arrays, sums: list[Any], turn: Turn) -> tuple[Arrays, list[Any], None]:
            found, pull, updated = self._linearize(
                self._inputs(state, turn), turn.index, wanted, updates, with_effects=False
            )
            seeds = [by_total[target] * self._slope(target, turn.index) for target in targets]
            to_weights, to_fed = pull([seed.astype(value.dtype) for seed, value in zip(seeds, found, strict=True)])
            terms = [*[to_weights[leaf] for leaf in self._summed], *to_fed]
            return dict(zip(first, updated, strict=True)), list(map(jnp.add, sums, terms)), None

        sums = [*[gradients[leaf] for leaf in self._summed], *cotangents]
        _, sums, _ = self._schedule.scan(one, first, sums)
        updated = dict(enumerate(gradients)) | dict(zip(self._summed, sums, strict=False))
        return _in_order(updated), sums[len(self._summed) :]


def _on_mesh(array: Any, mesh: Any) -> Any:
    """`array`, typed for `mesh`. A reduction may be made within `auto_axes`, where the axes have other types."""
    own = jax.typeof(array).sharding.mesh
    if own.empty or mesh.empty or own.explicit_axes == mesh.explicit_axes or own.manual_axes or mesh.manual_axes:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(array, jax.sharding.PartitionSpec())


def _is_differentiable(reduction: Reduction) -> bool:
    return reduction.fact.has_weights and is_float(reduction.whole)


def _seeds(shares: jax.Array, dtype: Any, scaling: Scaling) -> jax.Array:
    """The cotangent that each part's backward pass starts from.

    Starting from the share gives the pass the values that it has in the whole batch, which fp8 layers measure.
    """
    if scaling is Scaling.AFTER:
        return jnp.ones(shares.shape, shares.dtype)
    seeds = jnp.full(shares.shape, 1 / len(shares), shares.dtype)
    if not compat.varies(shares):
        seeds = jax.lax.stop_gradient(jnp.where(shares == 0, seeds, shares))
    return jnp.maximum(seeds, jnp.finfo(dtype).tiny).astype(dtype).astype(shares.dtype)


def _frozen_unless(condition: Any, operand: Any) -> Any:
    """`operand`, with no derivative unless `condition` holds.

    Discarding an empty microbatch's results still leaves NaN in their derivatives. This keeps that from
    spreading.
    """
    if not isinstance(operand, jax.core.Tracer) or not compat.is_plain(jax.typeof(operand)):
        return operand
    if not jnp.issubdtype(operand.dtype, jnp.inexact):
        return operand
    if compat.varies(condition) and not compat.varies(operand):  # The result would no longer fit the staged step.
        return operand
    return jnp.where(condition, operand, jax.lax.stop_gradient(operand))


def _wide_zeros(aval: Any, shares: jax.Array) -> jax.Array:
    """Zeros to sum values of this type in, at least as precise as the shares."""
    return compat.zeros(aval.update(dtype=jnp.promote_types(aval.dtype, shares.dtype), weak_type=False), like=shares)


def _in_order(by_position: dict[int, Any]) -> list[Any]:
    return [by_position[position] for position in range(len(by_position))]
