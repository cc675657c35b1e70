"""Proving from its equations that a region takes a softmax of scaled, capped and masked scores.

`Proof` gives each value a `Form`, such as "the scores, minus their maximum". An operation that fits no step from one
form to the next ends the proof.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from perfkit._compat import rules
from perfkit.compiler._primitives import COPIES
from perfkit.compiler._rewrite import is_float, shape_of, size_of
from perfkit.compiler.fuse import _masks
from perfkit.compiler.fuse._constants import Constants
from perfkit.compiler.fuse._masks import Condition, Dims
from perfkit.compiler.fuse._regions import Graph
from perfkit.memory import FlatOperation, Value, derived_from, listing_of

_HIDING_SCORE = -1e9  # A score up to this has no weight beside one that a model computes.


class NoProofError(Exception):
    """The region is not shown to be attention. It then gets the general loop."""


class Stage(enum.Enum):
    """How far a softmax has come."""

    SCORES = enum.auto()
    PEAK = enum.auto()  # Their maximum over the keys.
    SHIFTED = enum.auto()  # The scores minus that.
    EXPONENTIALS = enum.auto()
    TOTAL = enum.auto()  # Their sum over the keys.
    WEIGHTS = enum.auto()


@dataclass(frozen=True, eq=False)
class Scores:
    """`softcap * tanh(scale * products / softcap) * factor`, where the conditions hold, and else one of the fills."""

    scale: float = 1.0
    softcap: float | None = None
    factor: float = 1.0
    conditions: tuple[Condition, ...] = ()
    fills: tuple[float | None, ...] = ()  # None stands for a large negative number that is added to the score.

    def times(self, number: float) -> "Scores":
        require(0 < number < math.inf and not self.conditions)
        if self.softcap is None:
            return replace(self, scale=self.scale * number)
        return replace(self, factor=self.factor * number)


@dataclass(frozen=True)
class Form:
    """What a value of the region is proven to be."""

    stage: Stage
    dims: Dims
    scores: Scores  # What the softmax is taken of.
    key_dim: int | None = None  # What it is taken over.


def require(condition: object) -> None:
    if not condition:
        raise NoProofError


class Proof:
    """Holds the `Form` of each value so far. Give it that of the scores, and let it follow the operations."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self.forms: dict[Value, Form] = {}
        self._graph = graph
        self._constants = constants

    def follow(self, operations: Sequence[FlatOperation]) -> None:
        for operation in operations:
            require(len(operation.outputs) == 1 and is_float(operation.outputs[0]))
            self.forms[operation.outputs[0]] = self._after(operation)

    def _after(self, operation: FlatOperation) -> Form:
        forms = [self.forms[value] for value in operation.inputs if value in self.forms]
        require(forms)
        if len(forms) == 2:
            return self._of_two(operation, *forms)
        require(len(forms) == 1)
        (form,) = forms
        if operation.name in COPIES or operation.name == "convert_element_type":
            require(operation.outputs[0].aval.dtype.itemsize >= 2)
            require(not form.scores.fills or form.stage is not Stage.SCORES or _keeps_fills(operation))
            return form
        dims = _masks.dims_after(operation, form.dims)
        if dims is not None:
            is_reduced = form.stage in (Stage.PEAK, Stage.TOTAL)
            require(is_reduced or size_of(operation.outputs[0]) == size_of(operation.inputs[0]))
            return replace(form, dims=dims)
        if form.stage is Stage.SCORES:
            return self._after_scores(operation, form)

        match form.stage, operation.name:
            case Stage.PEAK, "stop_gradient":
                return form
            case Stage.PEAK, "max":
                require(self._number_beside(operation) == -math.inf)
                return form
            case Stage.SHIFTED, "exp":
                return replace(form, stage=Stage.EXPONENTIALS)
            case Stage.EXPONENTIALS, "reduce_sum":
                total = _reduced(operation, form, Stage.TOTAL)
                require(total.key_dim == form.key_dim)
                return total
        raise NoProofError

    def _of_two(self, operation: FlatOperation, whole: Form, reduced: Form) -> Form:
        require(whole.scores is reduced.scores and len(whole.dims) == len(reduced.dims))
        require(reduced.dims == tuple(None if dim == reduced.key_dim else dim for dim in whole.dims))
        require(shape_of(operation.outputs[0]) == shape_of(operation.inputs[0]))
        match whole.stage, operation.name, reduced.stage:
            case Stage.SCORES, "sub", Stage.PEAK:
                return replace(whole, stage=Stage.SHIFTED, key_dim=reduced.key_dim)
            case Stage.EXPONENTIALS, "div", Stage.TOTAL if whole.key_dim == reduced.key_dim:
                return replace(whole, stage=Stage.WEIGHTS)
        raise NoProofError

    def _after_scores(self, operation: FlatOperation, form: Form) -> Form:
        scores = form.scores
        if operation.name == "reduce_max":
            return _reduced(operation, form, Stage.PEAK)
        if operation.name == "custom_jvp_call":
            return self._through_softmax(operation, form)
        (own,) = [value for value in operation.inputs if value in self.forms]
        require(shape_of(operation.outputs[0]) == shape_of(own))
        match operation.name:
            case "mul":
                scores = scores.times(self._number_beside(operation))
            case "div" if own is operation.inputs[0]:
                divisor = self._number_beside(operation)
                require(divisor)
                scores = scores.times(1 / divisor)
            case "tanh":
                require(scores.softcap is None and not scores.conditions)
                scores = replace(scores, softcap=1.0)
            case "select_n":
                scores = self._after_select(operation, form)
            case "add":
                scores = self._after_additive_mask(operation, form)
            case _:
                raise NoProofError
        return replace(form, scores=scores)

    def _through_softmax(self, operation: FlatOperation, form: Form) -> Form:
        """JAX's own softmax has a rule for its true derivative. A user's rule may be anything."""
        require(rules.is_jax_rule(operation.eqn) and len(operation.inputs) == 1)
        body = listing_of(operation.eqn.params["call_jaxpr"], opens_remat=False)
        graph = Graph(body)
        inner = Proof(graph, Constants(graph.producer))
        inner.forms[body.inputs[0]] = form
        of_scores = derived_from(body.operations, body.inputs)
        inner.follow([step for step in body.operations if step.outputs[0] in of_scores])
        result = inner.forms.get(body.outputs[0])
        require(result is not None and result.stage is Stage.WEIGHTS)
        return inner.forms[body.outputs[0]]

    def _number_beside(self, operation: FlatOperation) -> float:
        """The constant that is the other operand."""
        (other,) = [value for value in operation.inputs if value not in self.forms]
        number = self._constants.scalar(other)
        if number is None:
            raise NoProofError
        return number

    def _after_select(self, operation: FlatOperation, form: Form) -> Scores:
        require(len(operation.inputs) == 3 and operation.inputs[0].aval.dtype == bool)
        mask, if_false, if_true = operation.inputs
        is_inverted = if_false in self.forms
        fill = self._constants.scalar(if_true if is_inverted else if_false)
        require(fill is not None and _hides(fill, if_true.aval.dtype))
        conditions = _masks.conditions_of(mask, form.dims, is_inverted, self._graph.producer, self._constants)
        scores = form.scores
        return replace(scores, conditions=(*scores.conditions, *conditions), fills=(*scores.fills, fill))

    def _after_additive_mask(self, operation: FlatOperation, form: Form) -> Scores:
        """For a constant that is 0 or hides the score. Any other bias is left to the general loop."""
        (bias,) = [value for value in operation.inputs if value not in self.forms]
        known = self._constants.of(bias)
        require(known is not None and bool(((known == 0) | _hides(known, bias.aval.dtype)).all()))
        conditions = _masks.conditions_of(bias, form.dims, True, self._graph.producer, self._constants)
        scores = form.scores
        return replace(scores, conditions=(*scores.conditions, *conditions), fills=(*scores.fills, None))


def _hides(score: Any, dtype: Any) -> Any:
    threshold = max(_HIDING_SCORE, float(jnp.finfo(dtype).min))
    return score <= float(np.asarray(threshold, dtype))  # As rounded in that type.


def _keeps_fills(cast: FlatOperation) -> bool:
    """A narrower type could turn a finite fill into minus infinity."""
    return jnp.finfo(cast.outputs[0].aval.dtype).bits >= jnp.finfo(cast.inputs[0].aval.dtype).bits


def _reduced(operation: FlatOperation, form: Form, stage: Stage) -> Form:
    axes = operation.eqn.params["axes"]
    require(len(axes) == 1 and form.dims[axes[0]] is not None)
    dims = tuple(dim for n, dim in enumerate(form.dims) if n not in axes)
    return Form(stage, dims, form.scores, form.dims[axes[0]])
