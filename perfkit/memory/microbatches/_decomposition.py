"""Cutting a loss into reductions over the rows, and a *tail* that computes the loss from their totals.

The reductions come from the trace of a microbatch. The tail comes from the trace of the whole batch, so a mean
divides by the right number and a sum by none. This is also where a loss that cannot be split is refused.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from perfkit._compat import jaxprs
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Value
from perfkit.memory.microbatches import _facts, _feeds, _keys
from perfkit.memory.microbatches._facts import BatchForm, Fact
from perfkit.memory.microbatches._feeds import Feeds
from perfkit.memory.microbatches._rows import Analysis
from perfkit.memory.microbatches._traces import Traces

_MAX_PASSES = 4
WAYS_OUT = "Use microbatches=1, or pass weight= to take a weighted mean of each microbatch's own loss instead."


@dataclass(frozen=True, eq=False)
class Reduction:
    """A value where the rows end, such as a sum over them."""

    whole: Value  # In the whole batch's trace.
    part: Value  # In the microbatch's trace.
    fact: Fact


@dataclass
class Decomposition:
    """What the loops must compute for a loss: each microbatch's operations, the reductions, and the tail."""

    operations: list[FlatOperation]  # One microbatch's. They may read the whole batch's value of a reduction.
    index: Value  # The microbatch's number.
    loss: Value
    terms: list[Reduction]  # What the tail reads.
    tail: list[FlatOperation] = field(default_factory=list)  # From the totals to the loss and the metrics.
    fed: list[Reduction] = field(default_factory=list)  # What the rows read.
    passes: list[list[Reduction]] = field(default_factory=list)  # Each is reduced before the gradient can be taken.
    metrics: dict[int, Value] = field(default_factory=dict)  # Outputs that the tail computes for the whole batch.
    metric_terms: list[Reduction] = field(default_factory=list)  # What the metrics read.
    is_average: bool = False  # The loss is the mean of the microbatches' own losses.
    has_statistics: bool = False  # Some rows read a reduction of their own microbatch.
    reads_positions: bool = False  # A microbatch is told where its rows are in the batch.
    is_weighted: bool = False  # The caller asked for the mean of the microbatches' own losses.


def decompose(traces: Traces) -> Decomposition:
    """Decompose the loss. Raises a ValueError unless the whole batch's is known to follow from its microbatches."""
    analysis = traces.analysis
    if analysis is None:
        raise _unknown_form(traces.obstacle)
    whole = analysis.pairing.whole
    loss = whole.outputs[traces.value]
    if analysis[loss].mixing:
        raise ValueError(f"The loss cannot be split into microbatches: {analysis[loss].mixing}. {WAYS_OUT}")

    builder = _DecompositionBuilder(traces, analysis)
    terms = builder.reductions_behind([loss])
    _check_terms(builder, loss, terms)

    feeds = _feeds.find(traces, analysis, set(builder.reductions), only_counts=False)
    decomposition = builder.build(loss, terms, feeds)
    if len(decomposition.passes) > _MAX_PASSES:  # Layer after layer of a frozen model normalizes over the batch.
        feeds = _feeds.find(traces, analysis, set(builder.reductions), only_counts=True)
        decomposition = builder.build(loss, terms, feeds)
    if len(decomposition.passes) > _MAX_PASSES:
        raise ValueError(
            f"The loss cannot be split into microbatches: {builder.origin(decomposition.passes[-1][0])} ends a chain "
            f"of more than {_MAX_PASSES} totals over the batch, each of which needs the one before. {WAYS_OUT}"
        )
    if feeds.unmatched:
        raise ValueError(
            f"The loss cannot be split into microbatches: {feeds.unmatched[0].describe()} needs a value of the whole "
            f"batch, and is not traced alike for a microbatch. Divide after summing. {WAYS_OUT}"
        )
    return decomposition


def _check_terms(builder: "_DecompositionBuilder", loss: Value, terms: list[Reduction]) -> None:
    """Raise a ValueError unless each term's total can be combined from the microbatches' values."""
    for term in terms:
        if term.fact.form is BatchForm.DERIVED or term.fact.ratio is None:
            raise ValueError(
                f"The loss cannot be split into microbatches: {builder.origin(term)} gives neither a sum nor a mean "
                "over the rows. If it divides by a count, return the sum and the count from it and divide outside. "
                + WAYS_OUT
            )
    unknown = [term for term in terms if term.fact.form is BatchForm.UNKNOWN]
    if not unknown:
        return
    origin = builder.origin(unknown[0])
    pieces = {term.fact.piece for term in unknown}
    if len(pieces) == 1 and pieces != {None}:
        raise ValueError(
            f"The loss cannot be split into microbatches: {origin} takes only some of the rows, "
            f"by their position. Mask them instead. {WAYS_OUT}"
        )
    if not builder.is_linear(loss, terms):
        raise ValueError(
            f"The loss cannot be split into microbatches: it is no plain mean, and the rows cannot be followed through "
            f"{origin}. Return a value for each row from it, and sum outside. {WAYS_OUT}"
        )
    raise _unknown_form(f"the rows cannot be followed through {origin}")


def _unknown_form(reason: str) -> ValueError:
    return ValueError(
        f"Whether the loss is a mean over the rows cannot be checked, because {reason}. Pass weight= to say what "
        "each microbatch counts for: `weight=lambda *batch: 1` for a plain mean."
    )


def weighted(traces: Traces) -> Decomposition:
    """The decomposition for a caller who says that the loss is a weighted mean of the microbatches' own losses.

    Raises a ValueError if the loss indexes an array by row that is not split, as each would read the first rows.
    """
    analysis = traces.analysis
    if analysis is None:
        return replace(_average(traces), is_weighted=True)
    for operation in analysis.pairing.whole.operations:
        if operation.name not in ("gather", "slice") or analysis[operation.outputs[0]].form is not BatchForm.ROWS:
            continue
        array, *indices = operation.inputs
        is_whole = analysis[array].form is BatchForm.FIXED and array.aval.shape[:1] == (analysis.rows,)
        if is_whole and all(analysis[index].has_position for index in indices):
            raise ValueError(
                f"{operation.describe()} takes the first rows of an array that has as many as the batch, but is not "
                "split. Pass it by position, and name that argument in batch_argnums."
            )
    return replace(_average(traces), is_weighted=True)


def _average(traces: Traces) -> Decomposition:
    """The decomposition into the mean of the microbatches' own losses."""
    index = Value(None)
    operations = _operations.substituted(traces.part.operations, _keys.draws(traces), index)
    own = traces.part.outputs[traces.value]
    mean = Reduction(Value(own.aval), own, Fact(BatchForm.SUM, 1 / traces.count, has_weights=True))
    return Decomposition(operations, index, mean.whole, [mean], is_average=True)


def state_for(traces: Traces, operations: list[FlatOperation], wanted: Iterable[Value]) -> list[int]:
    """The carried inputs that must pass from each microbatch to the next for `wanted` to be right."""
    values = traces.values(traces.part)
    wanted = list(wanted)
    found: list[int] = []
    while True:
        updates = [traces.part.outputs[traces.carried[n]] for n in found]
        sources = _operations.sources_of(operations, [*wanted, *updates])
        needed = [n for n in traces.carried if values[n] in sources]
        if needed == found:
            return found
        found = needed


class _DecompositionBuilder:
    """Finds the reductions in the whole batch's trace, and cuts the trace at them."""

    def __init__(self, traces: Traces, analysis: Analysis) -> None:
        self._traces = traces
        self._analysis = analysis
        self._whole = analysis.pairing.whole
        self._origins = {
            output: operation
            for operation in self._whole.operations
            for output in operation.outputs
            if analysis.reduces(operation, output)
        }
        self.reductions = {
            value: Reduction(value, analysis.pairing.values[value], analysis[value]) for value in self._origins
        }

    def origin(self, reduction: Reduction) -> str:
        """The operation that makes `reduction`, for errors."""
        return self._origins[reduction.whole].describe()

    def reductions_behind(self, values: list[Value]) -> list[Reduction]:
        """The last reductions that `values` are computed from."""
        sources = _operations.sources_of(self._whole.operations, values, self.reductions)
        return [reduction for value, reduction in self.reductions.items() if value in sources]

    def is_linear(self, loss: Value, terms: list[Reduction]) -> bool:
        """Whether the loss is a weighted sum of `terms`, plus something that does not depend on them."""
        tail = self._tail([loss])
        dependent = _operations.derived_from(tail, [term.whole for term in terms])
        uses = {operation: [value in dependent for value in operation.inputs] for operation in tail}
        return all(_facts.is_linear(operation, used) for operation, used in uses.items() if any(used))

    def build(self, loss: Value, terms: list[Reduction], feeds: Feeds) -> Decomposition:
        """The decomposition in which the rows are given `feeds`."""
        traces = self._traces
        metrics = self._metrics(feeds)
        fact = self._analysis[loss]
        is_mean = fact.form is BatchForm.SUM and _facts.is_close(fact.ratio, 1 / traces.count)
        if is_mean and not feeds.substitutes:
            decomposition = _average(traces)
        else:
            handed = [substitute.value for substitute in feeds.substitutes]
            index = Value(None)
            own = _operations.substituted(traces.part.operations, [*feeds.substitutes, *_keys.draws(traces)], index)
            operations = [*self._tail(handed), *own]
            decomposition = Decomposition(operations, index, loss, terms, fed=self.reductions_behind(handed))
            decomposition.passes = self._passes(operations, [*decomposition.fed, *self._needed_first(loss, terms)])
            self._check_repeatable(self._tail([loss, *handed]))
        decomposition.tail = self._tail([loss, *metrics.values()])
        decomposition.metrics = metrics
        decomposition.has_statistics = bool(feeds.statistics or feeds.inexact)
        decomposition.reads_positions = any(substitute.function for substitute in feeds.substitutes)
        decomposition.metric_terms = self.reductions_behind(list(metrics.values()))
        return decomposition

    def _tail(self, wanted: list[Value]) -> list[FlatOperation]:
        """The whole batch's operations that lead from the reductions to `wanted`."""
        needed = _operations.needed_for(self._whole.operations, wanted, self.reductions)
        return [replace(operation, regions=()) for operation in needed]

    def _needed_first(self, loss: Value, terms: list[Reduction]) -> list[Reduction]:
        """The terms whose totals the tail's derivative depends on. At best they are counts, which need no model."""
        sums = [term for term in terms if term.fact.form in (BatchForm.SUM, BatchForm.FIXED)]
        for linear in sums, [term for term in sums if term.fact.has_weights]:
            if self.is_linear(loss, linear):
                return [term for term in terms if term not in linear]
        return terms

    def _passes(self, operations: list[FlatOperation], wanted: list[Reduction]) -> list[list[Reduction]]:
        """Group reductions into passes. One whose rows read another's total comes in a later pass."""
        traces = self._traces
        inputs = traces.values(traces.part)
        pending = list(dict.fromkeys(wanted))
        passes: list[list[Reduction]] = []
        while pending and len(passes) <= _MAX_PASSES:
            blocked = {reduction.whole for reduction in pending}
            while True:
                blocked = _operations.derived_from(operations, blocked)
                state = {inputs[n] for n, output in traces.carried.items() if traces.part.outputs[output] in blocked}
                if state <= blocked:
                    break
                blocked |= state
            ready = [reduction for reduction in pending if reduction.part not in blocked]
            if not ready:
                raise ValueError(
                    f"The loss cannot be split into microbatches: {self.origin(pending[0])} depends on state that the "
                    f"loss updates from that very value. {WAYS_OUT}"
                )
            self._check_repeatable(_operations.needed_for(operations, [reduction.part for reduction in ready]))
            passes.append(ready)
            pending = [reduction for reduction in pending if reduction not in ready]
        if pending:  # There are too many passes, which the caller reports.
            passes.append(pending)
        return passes

    def _check_repeatable(self, operations: list[FlatOperation]) -> None:
        for operation in operations:
            if operation.has_effects and not jaxprs.is_repeatable(operation.eqn):
                raise ValueError(
                    f"The loss cannot be split into microbatches: it needs a total over the whole batch, for which "
                    f"{operation.describe()} would have its side effect twice. {WAYS_OUT}"
                )

    def _metrics(self, feeds: Feeds) -> dict[int, Value]:
        """The auxiliary outputs whose stack would give the whole batch's value neither by its sum nor by its mean."""
        traces = self._traces
        operations = self._whole.operations
        inputs = traces.values(self._whole)
        rescaled = _operations.derived_from(operations, feeds.rescaled)
        inexact = _operations.derived_from(operations, feeds.inexact)
        changing = {inputs[n] for n in (*traces.carried, *_keys.passed(traces))}
        metrics = {}
        for output in traces.aux:
            value = self._whole.outputs[output]
            fact = self._analysis[value]
            if output in traces.carried.values() or value in inexact or fact.mixing:
                continue
            is_plain = fact.form is BatchForm.SUM and value not in rescaled
            if is_plain and any(_facts.is_close(fact.ratio, ratio) for ratio in (1, 1 / traces.count)):
                continue
            if fact.form not in (BatchForm.SUM, BatchForm.DERIVED):
                continue
            sources = _operations.sources_of(operations, [value], self.reductions)
            forms = {self._analysis[source].form for source in sources if source in self.reductions}
            is_own = not sources.isdisjoint(changing) or not sources.isdisjoint(feeds.statistics)
            has_effects = any(operation.has_effects for operation in self._tail([value]))
            if not is_own and not has_effects and forms.isdisjoint((BatchForm.DERIVED, BatchForm.UNKNOWN)):
                metrics[output] = value
        return metrics
