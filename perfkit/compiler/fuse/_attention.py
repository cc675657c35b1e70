"""Calling the attention kernel for a region that is a matmul, a proven softmax, and a matmul with the weights."""

import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset

from perfkit.compiler._rewrite import Derivatives, Replacement, replacement, shape_of
from perfkit.compiler.fuse import _masks
from perfkit.compiler.fuse._axes import matmul_labels
from perfkit.compiler.fuse._constants import Constants
from perfkit.compiler.fuse._masks import Dims, all_of, arranged
from perfkit.compiler.fuse._regions import Graph
from perfkit.compiler.fuse._softmax import Form, NoProofError, Proof, Scores, Stage, require
from perfkit.kernels import tiled_attention
from perfkit.memory import FlatOperation, Value

_WIDTH = -1  # In `Dims`, the dimension of a query, key or value that the scores lack.


def as_kernel_call(
    operations: Sequence[FlatOperation],
    graph: Graph,
    constants: Constants,
    narrowed: Collection[FlatOperation],
    derivatives: Derivatives,
) -> Replacement | None:
    """A call of the attention kernel that gives what `operations` do, or None if that is not proven."""
    first, *middle, last = operations
    if graph.results_of(operations) != last.outputs or last.name != "dot_general":
        return None
    is_differentiated = last.outputs[0] in derivatives.needed
    if is_differentiated and not derivatives.allows_vjp_rules:
        return None
    proof = Proof(graph, constants)
    scores = first.outputs[0]
    dims = tuple(None if size == 1 else dim for dim, size in enumerate(shape_of(scores)))
    proof.forms[scores] = Form(Stage.SCORES, dims, Scores())
    try:
        require(_has_usual_precision(first) and _has_usual_precision(last))
        require((first in narrowed) == (last in narrowed))
        proof.follow(middle)
        call = _Call(first, last, proof.forms, is_narrow=first in narrowed)
    except NoProofError:
        return None
    has_gradients = [value in derivatives.needed for value in call.inputs[:3]]
    results = functools.partial(call.results, is_differentiated=is_differentiated, has_gradients=has_gradients)
    return replacement(first, results, call.inputs, last.outputs)


def _has_usual_precision(matmul: FlatOperation) -> bool:
    """The kernel multiplies in its operands' type and adds up in float32, which JAX's attention asks for by name."""
    presets = {"bfloat16": DotAlgorithmPreset.BF16_BF16_F32, "float16": DotAlgorithmPreset.F16_F16_F32}
    return matmul.eqn.params["precision"] in (None, presets.get(matmul.inputs[0].aval.dtype.name))


class _Call:
    """The kernel's call for a region whose weights are proven, from its first matmul to its last."""

    def __init__(self, first: FlatOperation, last: FlatOperation, forms: dict[Value, Form], *, is_narrow: bool) -> None:
        sides = [n for n, value in enumerate(last.inputs) if value in forms]
        require(len(sides) == 1 and forms[last.inputs[sides[0]]].stage is Stage.WEIGHTS)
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
        require(self._key_dim not in self._query_dims and _WIDTH in self._query_dims)
        require(set(self._key_dims) - {None, self._key_dim} <= set(self._query_dims))

        batch_rank = len(matmul.eqn.params["dimension_numbers"][1][0])
        shared = [label for label in labels[1 - key_side] if isinstance(label, int) and label < batch_rank]
        self._batch = shared[: max(len(shared) - 1, 1)]
        self._heads = shared[len(self._batch) :]
        own = [dim for dim in self._query_dims if dim is not None and dim >= batch_rank]
        require(own)
        masked = {dim for condition in self._scores.conditions for dim in condition.dims}
        self._query_dim = max(own, key=lambda dim: (dim in masked, self._sizes[dim]))
        self._group = [dim for dim in own if dim != self._query_dim]
        return matmul.inputs[1 - key_side], matmul.inputs[key_side]

    def _read_last(self, matmul: FlatOperation, side: int, weights: Form) -> Value:
        """Find the value, which must have the key's batch, heads and positions, and the layout of the result."""
        labels = matmul_labels(matmul)
        meanings = {label: dim for label, dim in zip(labels[side], weights.dims, strict=True) if dim is not None}
        value = matmul.inputs[1 - side]
        self._value_dims = _dims_of(value, labels[1 - side], meanings)
        self._result_dims = _dims_of(self._result, labels[2], meanings)
        require(set(self._value_dims) - {None} == set(self._key_dims) - {None})
        require(set(self._result_dims) - {None} == set(self._query_dims) - {None})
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
            require(len(fills) == 1 and not fills & {None, -math.inf})

    def results(self, query: Any, key: Any, value: Any, *masks: Any, **derivatives: Any) -> list[Any]:
        dtype = jnp.bfloat16 if self._is_narrow else max(query.dtype, key.dtype, value.dtype, key=lambda d: d.itemsize)
        all_heads = [*self._heads, *self._group]
        query = self._for_kernel(query, self._query_dims, self._query_dim, all_heads).astype(dtype)
        key = self._for_kernel(key, self._key_dims, self._key_dim, self._heads).astype(dtype)
        value = self._for_kernel(value, self._value_dims, self._key_dim, self._heads).astype(dtype)
        scores = self._scores
        options = {"scale": scores.scale, **self._band}
        if scores.softcap is not None:
            options |= {"scale": scores.scale * scores.factor, "softcap": scores.factor}
        output = tiled_attention(query, key, value, self._mask(masks), **derivatives, **options)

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
    require(dims.count(_WIDTH) <= 1)
    return dims
