"""`attention` as the `attention_fn` of `nnx.MultiHeadAttention`.

It has a file of its own because it imports Flax, which `attention` must work without.
"""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from perfkit.kernels._attention import attention


def nnx_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    promote_dtype: Any = dtypes.promote_dtype,
    is_causal: bool = False,
    implementation: str | None = None,
    **dropout: Any,
) -> jax.Array:
    """`nnx.dot_product_attention` by `attention`.

    Dropout on the weights, and sowing them, need all of them at once, so those calls go to Flax's own function.
    `implementation` is `attention`'s; set it with `functools.partial`.
    """
    if unknown := dropout.keys() - {"broadcast_dropout", "dropout_rng"}:
        raise TypeError(f"nnx_attention has no argument {min(unknown)!r}.")
    is_plain = precision in (None, "default", "high", "highest", *jax.lax.Precision) and key.shape == value.shape
    if (dropout_rate > 0 and not deterministic) or module is not None or not is_plain:
        options = {"dtype": dtype, "precision": precision, "module": module, "promote_dtype": promote_dtype, **dropout}
        return nnx.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            dropout_rate=dropout_rate,
            deterministic=deterministic,
            is_causal=is_causal,
            **options,
        )
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    leading = query.shape[:-3]

    def flat(array: Any) -> Any:
        """With one batch axis."""
        if array is None or len(leading) < 2 or array.ndim < 4:
            return array
        return jnp.broadcast_to(array, (*leading, *array.shape[-3:])).reshape(math.prod(leading), *array.shape[-3:])

    mask = None if mask is None else jnp.asarray(mask, bool)
    name = None if precision is None else jax.lax.Precision(precision).name.lower()
    with contextlib.nullcontext() if name is None else jax.default_matmul_precision(name):
        return attention(
            *map(flat, (query, key, value, bias, mask)), is_causal=is_causal, implementation=implementation
        ).reshape(query.shape)
