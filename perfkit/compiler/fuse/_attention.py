"""Proving from its equations that a region is attention, so that a kernel can take it.

`_Proof` gives each value of the region a `_Form`, such as "the scores, minus their maximum". An operation that fits no
step from one form to the next ends the proof, and the region then gets the general loop.
"""

import enum
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset

from perfkit._compat import jaxprs
from perfkit.compiler._primitives import COPIES
from perfkit.compiler._rewrite import Replacement, is_float, replacement, shape_of, size_of
from perfkit.compiler.fuse import _masks
from perfkit.compiler.fuse._axes import matmul_labels
from perfkit.compiler.fuse._constants import Constants
from perfkit.compiler.fuse._masks import Condition, Dims, all_of, arranged
from perfkit.compiler.fuse._regions import Graph
from perfkit.kernels import tiled_attention
from perfkit.memory import FlatOperation, Value, listing_of

_HIDING_SCORE = -1e9  # A score up to this has no weight beside one that a model computes.


class _NoProofError(Exception):
    pass


class _Stage(enum.Enum):
    SCORES = enum.auto()
    PEAK = enum.auto()  # Their maximum over the keys.
    SHIFTED = enum.auto()  # The scores minus that.
    EXPONENTIALS = enum.auto()
    TOTAL = enum.auto()  # Their sum over the keys.
    WEIGHTS = enum.auto()


@dataclass(frozen=True, eq=False)
class _Scores:
    """`softcap * tanh(scale * products / softcap) * factor`, where the conditions hold, and else one of the fills."""

    scale: float = 1.0
    softcap: float | None = None
    factor: float = 1.0
    conditions: tuple[Condition, ...] = ()
    fills: tuple[float | None, ...] = ()  # None stands for a large negative number that is added to the score.

    def times(self, number: float) -> "_Scores":
        _require(0 < number < math.inf and not self.conditions)
        if self.softcap is None:
            return replace(self, scale=self.scale * number)
        return replace(self, factor=self.factor * number)


@dataclass(frozen=True)
class _Form:
    stage: _Stage
    dims: Dims
    scores: _Scores  # What the softmax is taken of.
    key_dim: int | None = None  # What it is taken over.


def _require(condition: object) -> None:
    if not condition:
        raise _NoProofError


def as_kernel_call(
    operations: Sequence[FlatOperation], graph: Graph, constants: Constants, narrowed: Collection[FlatOperation]
) -> Replacement | None:
    """A call of the attention kernel that gives what `operations` do, or None if that is not proven."""
    first, *middle, last = operations
    if graph.results_of(operations) != last.outputs or last.name != "dot_general":
        return None
    proof = _Proof(graph, constants)
    scores = first.outputs[0]
    dims = tuple(None if size == 1 else dim for dim, size in enumerate(shape_of(scores)))
    proof.forms[scores] = _Form(_Stage.SCORES, dims, _Scores())
    try:
        _require(_has_usual_precision(first) and _has_usual_precision(last))
        _require((first in narrowed) == (last in narrowed))
        proof.follow(middle)
        call = _Call(first, last, proof.forms, is_narrow=first in narrowed)
    except _NoProofError:
        return None
    return replacement(first, call.results, call.inputs, last.outputs)


def _has_usual_precision(matmul: FlatOperation) -> bool:
    """The kernel multiplies in its operands' type and adds up in float32, which JAX's attention asks for by name."""
    presets = {"bfloat16": DotAlgorithmPreset.BF16_BF16_F32, "float16": DotAlgorithmPreset.F16_F16_F32}
    return matmul.eqn.params["precision"] in (None, presets.get(matmul.inputs[0].aval.dtype.name))


class _Proof:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self.forms: dict[Value, _Form] = {}
        self._graph = graph
        self._constants = constants

    def follow(self, operations: Sequence[FlatOperation]) -> None:
        for operation in operations:
            _require(len(operation.outputs) == 1 and is_float(operation.outputs[0]))
            self.forms[operation.outputs[0]] = self._after(operation)

    def _after(self, operation: FlatOperation) -> _Form:
        forms = [self.forms[value] for value in operation.inputs if value in self.forms]
        _require(forms)
        if len(forms) == 2:
            return self._of_two(operation, *forms)
        _require(len(forms) == 1)
        (form,) = forms
        if operation.name in COPIES or operation.name == "convert_element_type":
            _require(operation.outputs[0].aval.dtype.itemsize >= 2)
            _require(not form.scores.fills or form.stage is not _Stage.SCORES or _keeps_fills(operation))
            return form
        dims = _masks.dims_after(operation, form.dims)
        if dims is not None:
            is_reduced = form.stage in (_Stage.PEAK, _Stage.TOTAL)
            _require(is_reduced or size_of(operation.outputs[0]) == size_of(operation.inputs[0]))
            return replace(form, dims=dims)
        if form.stage is _Stage.SCORES:
            return self._after_scores(operation, form)

        match form.stage, operation.name:
            case _Stage.PEAK, "stop_gradient":
                return form
            case _Stage.PEAK, "max":
                _require(self._number_beside(operation) == -math.inf)
                return form
            case _Stage.SHIFTED, "exp":
                return replace(form, stage=_Stage.EXPONENTIALS)
            case _Stage.EXPONENTIALS, "reduce_sum":
                total = _reduced(operation, form, _Stage.TOTAL)
                _require(total.key_dim == form.key_dim)
                return total
        raise _NoProofError

    def _of_two(self, operation: FlatOperation, whole: _Form, reduced: _Form) -> _Form:
        _require(whole.scores is reduced.scores and len(whole.dims) == len(reduced.dims))
        _require(reduced.dims == tuple(None if dim == reduced.key_dim else dim for dim in whole.dims))
        _require(shape_of(operation.outputs[0]) == shape_of(operation.inputs[0]))
        match whole.stage, operation.name, reduced.stage:
            case _Stage.SCORES, "sub", _Stage.PEAK:
                return replace(whole, stage=_Stage.SHIFTED, key_dim=reduced.key_dim)
            case _Stage.EXPONENTIALS, "div", _Stage.TOTAL if whole.key_dim == reduced.key_dim:
                return replace(whole, stage=_Stage.WEIGHTS)
        raise _NoProofError

    def _after_scores(self, operation: FlatOperation, form: _Form) -> _Form:
        scores = form.scores
        if operation.name == "reduce_max":
            return _reduced(operation, form, _Stage.PEAK)
        if operation.name == "custom_jvp_call":
            return self._through_softmax(operation, form)
        (own,) = [value for value in operation.inputs if value in self.forms]
        _require(shape_of(operation.outputs[0]) == shape_of(own))
        match operation.name:
            case "mul":
                scores = scores.times(self._number_beside(operation))
            case "div" if own is operation.inputs[0]:
                divisor = self._number_beside(operation)
                _require(divisor)
                scores = scores.times(1 / divisor)
            case "tanh":
                _require(scores.softcap is None and not scores.conditions)
                scores = replace(scores, softcap=1.0)
            case "select_n":
                scores = self._after_select(operation, form)
            case "add":
                scores = self._after_additive_mask(operation, form)
            case _:
                raise _NoProofError
        return replace(form, scores=scores)

    def _through_softmax(self, operation: FlatOperation, form: _Form) -> _Form:
        """JAX's own softmax has a rule for its true derivative. A user's rule may be anything."""
        _require(jaxprs.is_jax_rule(operation.eqn) and len(operation.inputs) == 1)
        body = listing_of(operation.eqn.params["call_jaxpr"], opens_remat=False)
        self.forms[body.inputs[0]] = form
        self.follow(body.operations)
        result = self.forms.get(body.outputs[0])
        _require(result is not None and result.stage is _Stage.WEIGHTS)
        return self.forms[body.outputs[0]]

    def _number_beside(self, operation: FlatOperation) -> float:
        """The constant that is the other operand."""
        (other,) = [value for value in operation.inputs if value not in self.forms]
        number = self._constants.scalar(other)
        if number is None:
            raise _NoProofError
        return number

    def _after_select(self, operation: FlatOperation, form: _Form) -> _Scores:
        _require(len(operation.inputs) == 3 and operation.inputs[0].aval.dtype == bool)
        mask, if_false, if_true = operation.inputs
        is_inverted = if_false in self.forms
        fill = self._constants.scalar(if_true if is_inverted else if_false)
        _require(fill is not None and _hides(fill, if_true.aval.dtype))
        conditions = _masks.conditions_of(mask, form.dims, is_inverted, self._graph.producer, self._constants)
        scores = form.scores
        return replace(scores, conditions=(*scores.conditions, *conditions), fills=(*scores.fills, fill))

    def _after_additive_mask(self, operation: FlatOperation, form: _Form) -> _Scores:
        """For a constant that is 0 or hides the score. Any other bias is left to the general loop."""
        (bias,) = [value for value in operation.inputs if value not in self.forms]
        known = self._constants.of(bias)
        _require(known is not None and bool(((known == 0) | _hides(known, bias.aval.dtype)).all()))
        conditions = _masks.conditions_of(bias, form.dims, True, self._graph.producer, self._constants)
        scores = form.scores
        return replace(scores, conditions=(*scores.conditions, *conditions), fills=(*scores.fills, None))


def _hides(score: Any, dtype: Any) -> Any:
    return score <= max(_HIDING_SCORE, float(jnp.finfo(dtype).min))


def _keeps_fills(cast: FlatOperation) -> bool:
    """A narrower type could turn a finite fill into minus infinity."""
    return jnp.finfo(cast.outputs[0].aval.dtype).bits >= jnp.finfo(cast.inputs[0].aval.dtype).bits


def _reduced(operation: FlatOperation, form: _Form, stage: _Stage) -> _Form:
    axes = operation.eqn.params["axes"]
    _require(len(axes) == 1 and form.dims[axes[0]] is not None)
    dims = tuple(dim for n, dim in enumerate(form.dims) if n not in axes)
    return _Form(stage, dims, form.scores, form.dims[axes[0]])


_WIDTH = -1  # In `Dims`, the dimension of a query, key or value that the scores lack.


class _Call:
    """The kernel's call for a region whose weights are proven, from its first matmul to its last."""

    def __init__(
        self, first: FlatOperation, last: FlatOperation, forms: dict[Value, _Form], *, is_narrow: bool
    ) -> None:
        sides = [n for n, value in enumerate(last.inputs) if value in forms]
        _require(len(sides) == 1 and forms[last.inputs[sides[0]]].stage is _Stage.WEIGHTS)
        weights = forms[last.inputs[sides[0]]]
        assert weights.key_dim is not None
        self._scores = weights.scores
        self._key_dim = weights.key_dim
        self._sizes = shape_of(first.outputs[0])
        self._is_narrow = is_narrow
        self._result = last.outputs[0]
        query, key = self._read_first(first)
        value = self._read_last(last, sides[0], weights)
        self._read_masks()
        self.inputs = [query, key, value, *(condition.value for condition in self._passed)]

    def _read_first(self, matmul: FlatOperation) -> tuple[Value, Value]:
        """Find the query, the key and the roles of their dimensions."""
        labels = matmul_labels(matmul)
        dims = [_dims_of(matmul.inputs[side], labels[side], {n: n for n in labels[2]}) for side in (0, 1)]
        key_side = int(self._key_dim in dims[1])
        self._query_dims = dims[1 - key_side]
        self._key_dims = dims[key_side]
        _require(self._key_dim not in self._query_dims and _WIDTH in self._query_dims)
        _require(set(self._key_dims) - {None, self._key_dim} <= set(self._query_dims))

        batch_rank = len(matmul.eqn.params["dimension_numbers"][1][0])
        shared = [label for label in labels[1 - key_side] if isinstance(label, int) and label < batch_rank]
        self._batch = shared[: max(len(shared) - 1, 1)]
        self._heads = shared[len(self._batch) :]
        own = [dim for dim in self._query_dims if dim is not None and dim >= batch_rank]
        _require(own)
        masked = {dim for condition in self._scores.conditions for dim in condition.dims}
        self._query_dim = max(own, key=lambda dim: (dim in masked, self._sizes[dim]))
        self._group = [dim for dim in own if dim != self._query_dim]
        return matmul.inputs[1 - key_side], matmul.inputs[key_side]

    def _read_last(self, matmul: FlatOperation, side: int, weights: _Form) -> Value:
        """Find the value, which must have the key's batch, heads and positions, and the layout of the result."""
        labels = matmul_labels(matmul)
        meanings = {label: dim for label, dim in zip(labels[side], weights.dims, strict=True) if dim is not None}
        value = matmul.inputs[1 - side]
        self._value_dims = _dims_of(value, labels[1 - side], meanings)
        self._result_dims = _dims_of(self._result, labels[2], meanings)
        _require(set(self._value_dims) - {None} == set(self._key_dims) - {None})
        _require(set(self._result_dims) - {None} == set(self._query_dims) - {None})
        return value

    def _read_masks(self) -> None:
        """Find the band of the constant conditions, and which conditions the kernel needs beside it."""
        conditions = self._scores.conditions
        queries = self._sizes[self._query_dim]
        keys = self._sizes[self._key_dim]
        self._mask_order = [*self._batch, *self._heads, *self._group, self._query_dim, self._key_dim]
        self._passed = [condition for condition in conditions if condition.known is None]
        self._band: dict[str, Any] = {}
        may_have_blind_queries = bool(self._passed)
        known = [condition for condition in conditions if condition.known is not None]
        if known:
            masks = [arranged(part.allowed(part.known), part.dims, self._mask_order) for part in known]
            band = _masks.band_of(all_of(masks, np.logical_and), queries, keys)
            may_have_blind_queries |= band.has_blind_queries
            if not band.is_exact:
                self._passed += known
            self._band["is_causal"] = band.ahead == 0
            if band.back < queries - 1 or 0 < band.ahead < keys - 1:
                self._band["local_window_size"] = (band.back, band.ahead)
        if may_have_blind_queries:  # The kernel spreads such a query over all keys, as one finite fill does.
            fills = set(self._scores.fills)
            _require(len(fills) == 1 and not fills & {None, -math.inf})

    def results(self, query: Any, key: Any, value: Any, *masks: Any) -> list[Any]:
        dtype = jnp.bfloat16 if self._is_narrow else max(query.dtype, key.dtype, value.dtype, key=lambda d: d.itemsize)
        all_heads = [*self._heads, *self._group]
        query = self._for_kernel(query, self._query_dims, self._query_dim, all_heads).astype(dtype)
        key = self._for_kernel(key, self._key_dims, self._key_dim, self._heads).astype(dtype)
        value = self._for_kernel(value, self._value_dims, self._key_dim, self._heads).astype(dtype)
        scores = self._scores
        options = {"scale": scores.scale, **self._band}
        if scores.softcap is not None:
            options |= {"scale": scores.scale * scores.factor, "softcap": scores.factor}
        output = tiled_attention(query, key, value, mask=self._mask(masks), **options)

        order = [*self._batch, self._query_dim, *all_heads]
        output = output.reshape(*(self._sizes[dim] for dim in order), -1)
        dims = tuple(None if size == 1 else dim for dim, size in zip([*order, _WIDTH], output.shape, strict=True))
        output = arranged(output, dims, [dim for dim in self._result_dims if dim is not None])
        return [output.reshape(shape_of(self._result)).astype(self._result.aval.dtype)]

    def _for_kernel(self, array: Any, dims: Dims, position_dim: int, heads: list[int]) -> Any:
        """As `[batch, positions, heads, width]`."""
        array = arranged(array, dims, [*self._batch, position_dim, *heads, _WIDTH])
        return array.reshape(self._count(self._batch), self._sizes[position_dim], self._count(heads), -1)

    def _mask(self, arrays: Sequence[Any]) -> Any:
        """As `[batch, heads, queries, keys]`, with size 1 wherever it can be."""
        if not arrays:
            return None
        pairs = zip(self._passed, arrays, strict=True)
        mask = all_of([arranged(part.allowed(array), part.dims, self._mask_order) for part, array in pairs])
        sizes = dict(zip(self._mask_order, mask.shape, strict=True))
        merged = []
        for dims in self._batch, [*self._heads, *self._group]:
            if any(sizes[dim] > 1 for dim in dims):
                sizes.update({dim: self._sizes[dim] for dim in dims})
            merged.append(math.prod(sizes[dim] for dim in dims))
        return jnp.broadcast_to(mask, tuple(sizes.values())).reshape(*merged, *mask.shape[-2:])

    def _count(self, dims: Sequence[int]) -> int:
        return math.prod(self._sizes[dim] for dim in dims)


def _dims_of(value: Value, labels: Sequence[Hashable], meanings: dict[Any, Any]) -> Dims:
    """For an operand or result of a matmul, of whose dimensions one at most may be unknown to the scores."""
    pairs = zip(labels, shape_of(value), strict=True)
    dims = tuple(None if size == 1 else meanings.get(label, _WIDTH) for label, size in pairs)
    _require(dims.count(_WIDTH) <= 1)
    return dims
