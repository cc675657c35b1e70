"""Following the rows of the batch through a trace, and through the bodies of its loops, branches and kernels.

`Analysis` is an abstract interpreter. It visits the whole batch's operations in order, and derives the `Fact` of each
output from the facts of the operands and from how its shape differs in the microbatch's trace.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perfkit._compat import jaxprs
from perfkit.memory import _operations
from perfkit.memory._operations import FlatOperation, Value, is_on_host
from perfkit.memory.microbatches import _facts, _mixing, _reshapes
from perfkit.memory.microbatches._facts import BatchForm, Fact, Pairing, is_float, pair_traces
from perfkit.memory.microbatches._mixing import either_order

_SUMS = ("reduce_sum", "dot_general", "scatter-add", "conv_general_dilated")
_EXTREMES = {
    "reduce_max": BatchForm.MAX,
    "reduce_or": BatchForm.MAX,
    "reduce_min": BatchForm.MIN,
    "reduce_and": BatchForm.MIN,
    "reduce_prod": BatchForm.PRODUCT,
}
_PICKS = ("slice", "dynamic_slice", "gather", "top_k", "approx_top_k", "argmax", "argmin")
_KEEP_FORM = ("convert_element_type", "reshape", "broadcast_in_dim", "squeeze")
_MAX_TURNS = 4  # How often a scan's body is analysed.


class Analysis:
    """The `Fact` of each value of the whole batch's trace, as `analysis[value]`."""

    def __init__(
        self, pairing: Pairing, inputs: Sequence[Fact], rows: int, *, is_nested: bool = False, by_row: bool = False
    ) -> None:
        """Analyse a pair of traces.

        Args:
            pairing: The traces.
            inputs: The facts of their inputs.
            rows: The number of rows in the whole batch.
            is_nested: For code that runs as it is, with no value of the whole batch fed to it.
            by_row: For the body of a loop over the rows, where no shape depends on their number.
        """
        self.pairing = pairing
        self.rows = rows
        self._is_nested = is_nested
        self.by_row = by_row
        self.within: dict[int, Analysis] = {}  # For each body, by the `id` of its pairing.
        self._orders = _mixing.Orders(pairing, rows)
        self._facts = dict(zip(pairing.whole.inputs, inputs, strict=True))
        for operation in pairing.whole.operations:
            self._facts.update(zip(operation.outputs, self._after(operation), strict=True))

    def __getitem__(self, value: Value) -> Fact:
        if value not in self._facts:
            self._facts[value] = self._of_constant(value)
        return self._facts[value]

    def reduces(self, operation: FlatOperation, output: Value) -> bool:
        """Whether `output` is where rows end: made from them, but with none of its own."""
        forms = {self[value].form for value in operation.inputs}
        form = self[output].form
        if form is BatchForm.ROWS or output not in self.pairing.values:
            return False
        return BatchForm.ROWS in forms or (
            form is not BatchForm.FIXED and forms <= {BatchForm.FIXED}
        )  # A body can make its own rows.

    def _of_constant(self, value: Value) -> Fact:
        fact = Fact()
        if self.pairing.row_axes(value):
            fact = Fact(BatchForm.ROWS, has_position=True, applies=self._orders.of_constant(value))
        counterpart = self.pairing.values.get(value, value)
        whole = _one_number(value)
        part = _one_number(counterpart)
        if whole is None and fact.form is BatchForm.FIXED and _differ(value.constant, counterpart.constant):
            return replace(fact, ratio=None)
        if whole is None or part is None or whole == part or math.isnan(whole):
            return replace(fact, is_zero=whole == 0)
        if whole == 0 or part == 0:
            return replace(fact, ratio=None)
        return replace(fact, ratio=whole / part)

    def _after(self, operation: FlatOperation) -> list[Fact]:
        """The facts of the outputs of `operation`."""
        facts = [self[value] for value in operation.inputs]
        if not self._is_nested and any(self._holds_rows(output, facts) for output in operation.outputs):
            # Here each microbatch is handed the whole batch's value of a size, such as the n of `x / n`.
            facts = [_as_fed(fact) for fact in facts]
        bodies = _bodies(operation, self.pairing)
        if not bodies:
            found = {output: self._of_output(operation, facts, output) for output in operation.outputs}
            return [_reshapes.after(fact, operation, facts, output, self.pairing) for output, fact in found.items()]
        if operation.name == "scan":
            results = self._through_scan(operation, bodies[0], _reshapes.within_scan(operation, facts))
            results = _reshapes.after_scan(operation, facts, results)
        elif operation.name == "cond":
            results = self._through_cond(operation, bodies, facts)
        else:
            results = self._through(bodies[0], facts)
        return [self._fitted(fact, output, facts) for fact, output in zip(results, operation.outputs, strict=True)]

    def _holds_rows(self, value: Value, operands: Sequence[Fact]) -> bool:
        axes = self.pairing.row_axes(value)
        if axes is None or (self.by_row and not axes):
            return any(fact.form is BatchForm.ROWS for fact in operands)
        return bool(axes)

    def _of_output(self, operation: FlatOperation, facts: list[Fact], output: Value) -> Fact:
        """The fact of one output of an operation that has no bodies."""
        fact = replace(_facts.inherited(facts, output), is_zero=_facts.stays_zero(operation, facts))
        forms = {operand.form for operand in facts}
        if self._holds_rows(output, facts):
            ratios = list(map(self._ratio_in_rows, operation.inputs, facts))
            ratio: float | None = 1.0
            if is_float(output):
                ratio = _facts.ratio_after(operation, ratios, facts)
            fact = replace(fact, form=BatchForm.ROWS, ratio=ratio)
            fact = _mixing.with_order(fact, operation, facts, output, self.pairing, self.rows)
            return self._orders.after(fact, operation, facts, output)
        if BatchForm.ROWS in forms:
            return self._reduced(fact, operation, facts)
        if BatchForm.UNKNOWN in forms:
            return replace(fact, form=BatchForm.UNKNOWN)
        if forms <= {BatchForm.FIXED}:
            return replace(fact, ratio=_facts.ratio_after(operation, [operand.ratio for operand in facts], facts))
        is_sum = [operand.form is BatchForm.SUM for operand in facts]
        if forms <= {BatchForm.FIXED, BatchForm.SUM} and _facts.is_linear(operation, is_sum):
            # As a multiple of the mean over the microbatches, a sum behaves like a fixed value.
            ratio = _facts.ratio_after(operation, list(map(self._ratio_to_mean, facts)), facts)
            return self._multiple_of_mean(fact, ratio)
        if len(facts) == 1 and operation.name in _KEEP_FORM and facts[0].form is not BatchForm.SUM:
            return replace(fact, form=facts[0].form)
        return replace(fact, form=BatchForm.DERIVED)

    def _multiple_of_mean(self, fact: Fact, ratio: float | None) -> Fact:
        """The fact of a value that is `ratio` times the mean of the microbatches' values."""
        if ratio is None:
            return _sum(fact, None)
        return _sum(fact, ratio / self.pairing.count)

    def _ratio_to_mean(self, fact: Fact) -> float | None:
        """The ratio of the whole batch's value to the mean of the microbatches' values."""
        if fact.form is BatchForm.SUM and fact.ratio is not None:
            return fact.ratio * self.pairing.count
        return fact.ratio

    def _ratio_in_rows(self, value: Value, fact: Fact) -> float | None:
        """The ratio of an operand, as the rows that are computed from it will see it."""
        if not is_float(value):
            return 1.0
        if fact.form in (BatchForm.FIXED, BatchForm.ROWS):
            return fact.ratio
        # Within a body, a count cannot be replaced by the whole batch's. Anything else is a batch statistic.
        is_count = not fact.has_weights and not fact.is_continuous and fact.form in (BatchForm.SUM, BatchForm.DERIVED)
        if self._is_nested and is_count:
            return None
        return 1.0

    def _reduced(self, fact: Fact, operation: FlatOperation, facts: list[Fact]) -> Fact:
        """The fact of a value that is made from rows and has none."""
        operands = [operand for operand in facts if operand.form is BatchForm.ROWS]
        is_unrolled = operation in self.pairing.unrolled
        if operation.name in _PICKS and not is_unrolled and not any(operand.is_shuffled for operand in operands):
            return _picked(fact, operation, facts[0], self.pairing)
        for operand in operands:
            if isinstance(operand.piece, tuple):  # The other rows may be added later.
                return replace(fact, form=BatchForm.UNKNOWN, piece=operand.piece)
        ratio = _facts.ratio_after(operation, list(map(self._ratio_in_rows, operation.inputs, facts)), facts)
        if operation.name == "scatter-add" and not facts[0].is_zero:
            return replace(fact, form=BatchForm.UNKNOWN)
        if operation.name in _SUMS or (is_unrolled and operation.name == "add"):
            return _sum(fact, ratio)
        if operation.name in _EXTREMES and ratio is not None:
            return replace(fact, form=_EXTREMES[operation.name])
        return replace(fact, form=BatchForm.UNKNOWN)

    def _through(self, body: Pairing, inputs: Sequence[Fact], *, by_row: bool = False) -> list[Fact]:
        """Analyse a body, and return the facts of its outputs."""
        analysis = Analysis(body, inputs, self.rows, is_nested=True, by_row=by_row or self.by_row)
        self.within[id(body)] = analysis
        return [analysis[value] for value in body.whole.outputs]

    def _through_cond(self, operation: FlatOperation, bodies: list[Pairing], facts: list[Fact]) -> list[Fact]:
        branches = [self._through(body, facts[1:]) for body in bodies]
        results = []
        for output, *alternatives in zip(operation.outputs, *branches, strict=True):
            fact = self._either(alternatives, output)
            if fact.form is not BatchForm.ROWS and facts[0].form is not BatchForm.FIXED:
                fact = replace(_facts.inherited([fact, facts[0]], output), form=BatchForm.DERIVED)
            results.append(fact)
        return results

    def _through_scan(self, operation: FlatOperation, body: Pairing, facts: list[Fact]) -> list[Fact]:
        """Analyse a scan's body until the facts of its carry settle."""
        start, carried = jaxprs.scan_counts(operation.eqn)
        if operation.eqn.params["length"] != self.pairing.operations[operation].eqn.params["length"]:
            return self._through_rows(operation, body, facts)
        inputs = list(facts)
        for _ in range(_MAX_TURNS):
            results = self._through(body, inputs)
            before = inputs[start : start + carried]
            after = [self._either([before[n], results[n]], operation.outputs[n]) for n in range(carried)]
            if after == before:
                break
            inputs[start : start + carried] = after
        return [*after, *results[carried:]]

    def _through_rows(self, operation: FlatOperation, body: Pairing, facts: list[Fact]) -> list[Fact]:
        """A scan with a turn for each row or chunk of rows. It may add them up, but carry nothing else."""
        start, carried = jaxprs.scan_counts(operation.eqn)
        inputs = list(facts)
        totals = [n for n in range(carried) if facts[start + n].is_zero and _accumulates(body, start + n, n)]
        results = self._through(body, inputs, by_row=True)
        passed = [n for n in range(carried) if n not in totals and not self.pairing.row_axes(operation.outputs[n])]
        if any(results[n].is_continuous for n in passed):
            mixing = f"{operation.describe()} carries a value from each row to the next"
            for n in passed:
                cause = mixing if results[n].is_continuous else None
                inputs[start + n] = replace(facts[start + n], mixing=cause)
            results[carried:] = self._through(body, inputs, by_row=True)[carried:]
        for n in totals:
            results[n] = _sum(results[n], results[n].ratio)
        for n in passed:
            results[n] = replace(results[n], form=BatchForm.UNKNOWN)
        return results

    def _either(self, alternatives: Sequence[Fact], output: Value) -> Fact:
        """The fact of a value that is one of several."""
        fact = replace(
            _facts.inherited(alternatives, output),
            order=either_order([alternative.order for alternative in alternatives]),
            layout=_reshapes.common([alternative.layout for alternative in alternatives]),
        )
        present = [alternative for alternative in alternatives if not alternative.is_zero]  # A zero fits any form.
        if not present:
            present = list(alternatives)
        forms = {alternative.form for alternative in present}
        if len(forms) == 1:
            ratio = _facts.common_ratio([alternative.ratio for alternative in present])
            is_shuffled = any(alternative.is_shuffled for alternative in present)
            return replace(fact, form=forms.pop(), ratio=ratio, is_zero=present[0].is_zero, is_shuffled=is_shuffled)
        if forms == {BatchForm.FIXED, BatchForm.SUM}:
            ratio = _facts.common_ratio(list(map(self._ratio_to_mean, present)))
            return self._multiple_of_mean(fact, ratio)
        if BatchForm.ROWS in forms:
            return replace(fact, form=BatchForm.ROWS)
        if BatchForm.UNKNOWN in forms:
            return replace(fact, form=BatchForm.UNKNOWN)
        return replace(fact, form=BatchForm.DERIVED)

    def _fitted(self, fact: Fact, output: Value, operands: Sequence[Fact]) -> Fact:
        """The fact that a body gives, checked against the shape that its caller gives the value."""
        if self.pairing.row_axes(output) and fact.form is not BatchForm.ROWS:
            if fact.form is BatchForm.FIXED:
                return replace(fact, form=BatchForm.ROWS)
            return replace(fact, form=BatchForm.ROWS, ratio=1.0)
        if fact.form is BatchForm.ROWS and not self._holds_rows(output, operands):
            return replace(fact, form=BatchForm.UNKNOWN)
        if fact.form is BatchForm.SUM:
            return _sum(fact, fact.ratio)
        return fact


def _as_fed(fact: Fact) -> Fact:
    if fact.form is BatchForm.FIXED:
        return replace(fact, ratio=1.0)
    return fact


def _sum(fact: Fact, ratio: float | None) -> Fact:
    if ratio is None:
        return replace(fact, form=BatchForm.DERIVED, ratio=None)
    return replace(fact, form=BatchForm.SUM, ratio=ratio)


def _picked(fact: Fact, operation: FlatOperation, operand: Fact, pairing: Pairing) -> Fact:
    """The fact of a fixed number of rows, chosen by position or by value."""
    if operation.name != "slice":
        return replace(fact, form=BatchForm.DERIVED)
    starts = operation.eqn.params["start_indices"]
    is_first = not any(starts[axis] for axis in pairing.row_axes(operation.inputs[0]) or ())
    is_exact = is_first and operand.piece is None and _facts.is_close(operand.ratio, 1)
    form = BatchForm.FIRST if is_exact else BatchForm.DERIVED
    return replace(fact, form=form, piece=_mixing.start_of(operation))


def _one_number(value: Value) -> float | None:
    """The number that fills a constant, if it is at hand."""
    constant = value.constant
    if not is_on_host(constant) or np.iscomplexobj(constant) or not np.size(constant):
        return None
    numbers = np.asarray(constant)
    first = numbers.flat[0]
    if numbers.flat[-1] == first and (numbers == first).all():  # The first test spares most large arrays the second.
        return float(first)
    return None


def _differ(whole: Any, part: Any) -> bool:
    """Whether two constants that the loss made with NumPy are unlike."""
    if whole is part or not is_on_host(whole) or not is_on_host(part):
        return False
    return np.asarray(whole).tobytes() != np.asarray(part).tobytes()


def _accumulates(body: Pairing, taken: int, given: int) -> bool:
    """Whether all that a loop's body does with a carried value is to add to it."""
    listing = body.whole
    carry = listing.inputs[taken]
    dependent = _operations.derived_from(listing.operations, [carry])
    if [n for n, output in enumerate(listing.outputs) if output in dependent] != [given]:
        return False
    for operation in _operations.needed_for(listing.operations, [listing.outputs[given]]):
        uses = [value in dependent for value in operation.inputs]
        is_addition = operation.name in ("add", "add_any", "convert_element_type", "pvary") and sum(uses) == 1
        is_update = operation.name in ("sub", "scatter-add") and uses[0] and sum(uses) == 1
        if any(uses) and not is_addition and not is_update:
            return False
    return True


def _bodies(operation: FlatOperation, pairing: Pairing) -> list[Pairing]:
    """The bodies of an operation that has the same ones in both traces."""
    counterpart = pairing.operations.get(operation)
    if counterpart is None or operation.name in ("while", "pallas_call"):
        return []
    if operation not in pairing.bodies:
        ours = [_listing(body) for body, _ in jaxprs.bodies(operation.eqn)]
        theirs = [_listing(body) for body, _ in jaxprs.bodies(counterpart.eqn)]
        is_alike = [len(body.inputs) for body in ours] == [len(body.inputs) for body in theirs]
        pairing.bodies[operation] = []
        if is_alike:
            for whole, part in zip(ours, theirs, strict=True):
                pairing.bodies[operation].append(pair_traces(whole, part, pairing.count))
    return pairing.bodies[operation]


def _listing(body: Any) -> _operations.Listing:
    return _operations.listing_of(body, opens_remat=True)
