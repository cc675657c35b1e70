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
    """`nnx.dot_product_attention` by `attention`, to pass as the `attention_fn` of `nnx.MultiHeadAttention`.

    Dropout on the weights, and sowing them, need all of them at once, so those calls go to Flax's own function.
    So do calls whose key and value differ in shape, or whose `precision` is not one of JAX's three levels.

    Args:
        query: `[..., queries, heads, width]`.
        key: `[..., keys, heads, width]`.
        value: `[..., keys, heads, width]`.
        bias: Added to the scores. It broadcasts to `[..., heads, queries, keys]`.
        mask: Broadcasts like `bias`. A true value lets a query see a key.
        dropout_rate: The share of attention weights to drop.
        deterministic: Turns dropout off.
        dtype: The dtype to compute in. By default that of the inputs.
        precision: The precision of the matmuls.
        module: A module to sow the attention weights into.
        promote_dtype: The function that casts the query, key and value to `dtype`.
        is_causal: Whether a query sees only the keys up to its own position.
        implementation: As for `attention`. Set it with `functools.partial`.
        **dropout: Flax's `broadcast_dropout` and `dropout_rng`.

    Returns:
        `[..., queries, heads, width]`.

    Raises:
        TypeError: For an unknown keyword argument.
        ValueError: As `attention` does.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> from flax import nnx
        >>> layer = nnx.MultiHeadAttention(
        ...     2, 4, attention_fn=perfkit.kernels.nnx_attention, decode=False, rngs=nnx.Rngs(0)
        ... )
        >>> layer(jnp.ones((1, 3, 4))).shape
        (1, 3, 4)
    """
    unknown = dropout.keys() - {"broadcast_dropout", "dropout_rng"}
    if unknown:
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
        """Merge the batch axes into the one that `attention` takes."""
        if array is None or len(leading) < 2 or array.ndim < 4:
            return array
        return jnp.broadcast_to(array, (*leading, *array.shape[-3:])).reshape(math.prod(leading), *array.shape[-3:])

    if mask is not None:
        mask = jnp.asarray(mask, bool)
    with _matmul_precision(precision):
        operands = [flat(array) for array in (query, key, value, bias, mask)]
        output = attention(*operands, is_causal=is_causal, implementation=implementation)
        return output.reshape(query.shape)


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(jax.lax.Precision(precision).name.lower())
