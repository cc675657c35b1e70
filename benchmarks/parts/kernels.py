"""Each implementation of attention, and the loss, against the stock computation in true float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import perfkit
from parts import measuring
from parts.row import Row, Skip


def with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(cotangent: jax.Array, *inputs: jax.Array) -> Any:
        result, pull_back = jax.vjp(function, *inputs)
        return result, pull_back(cotangent)

    return both


def attention(row: Row, implementation: str | None) -> None:
    shape = row.sized(cpu=(1, 384, 1, 64), accelerator=(4, 2048, 12, 64))  # Batch, length, heads, width.
    cotangent, *inputs = (measuring.normal(seed, shape, row.device["dtype"]) for seed in range(4))
    row.report(shape=list(shape))
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla")
    expected, expected_gradients = measuring.exactly(with_gradients(stock), cotangent, *inputs)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return perfkit.kernels.attention(query, key, value, is_causal=True, implementation=implementation)

    forward = perfkit.compile(attend)
    row.check_at_most("forward_error", measuring.error(forward(*inputs), expected), measuring.BFLOAT16_TOLERANCE)
    row.report(
        chosen=forward.status().hyperparams.get("attention"),
        forward_ms=measuring.milliseconds(row, lambda: forward(*inputs)),
        forward_bytes=forward.status().memory_bytes,
    )

    both = perfkit.compile(with_gradients(attend))
    error = measuring.error(both(cotangent, *inputs), (expected, expected_gradients))
    row.check_at_most("backward_error", error, measuring.BFLOAT16_TOLERANCE)
    row.report(
        with_backward_ms=measuring.milliseconds(row, lambda: both(cotangent, *inputs)),
        with_backward_bytes=both.status().memory_bytes,
    )


def default_attention(row: Row) -> None:
    attention(row, None)


def xla_attention(row: Row) -> None:
    attention(row, "xla")


def blockwise_attention(row: Row) -> None:
    attention(row, "blockwise")


def cudnn_attention(row: Row) -> None:
    if row.device["compute_capability"] < 8:
        raise Skip(f"cuDNN's attention needs compute capability 8.0, not {row.device['compute_capability']}")
    attention(row, "cudnn")


def pallas_attention(row: Row) -> None:
    if not row.is_cpu:
        attention(row, "pallas")
        return
    from jax.experimental.pallas import tpu  # Here, because it takes a second to import.

    with tpu.force_tpu_interpret_mode():
        attention(row, "pallas")
    raise Skip("it needs a TPU. It was checked in Pallas's interpreter")


def loss(row: Row) -> None:
    tokens, width, vocab = row.sized(cpu=(600, 32, 16384), accelerator=(6144, 768, 50257))
    hidden = measuring.normal(0, (tokens, width), row.device["dtype"])
    weight = measuring.normal(1, (vocab, width), row.device["dtype"], scale=2 / width**0.5)
    labels = np.random.default_rng(2).integers(vocab, size=tokens, dtype=np.int32)
    row.report(tokens=tokens, width=width, vocab=vocab)

    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def stock(hidden: jax.Array, weight: jax.Array) -> jax.Array:
        logits = (hidden @ weight.T).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @perfkit.compile
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def chunked(hidden: jax.Array, weight: jax.Array) -> jax.Array:
        return perfkit.kernels.linear_cross_entropy(hidden, weight, labels)

    value, gradients = chunked(hidden, weight)
    row.report(
        chosen=chunked.status().hyperparams.get("linear_cross_entropy"),
        kernel_ms=measuring.milliseconds(row, lambda: chunked(hidden, weight)),
        kernel_bytes=chunked.status().memory_bytes,
    )
    expected, expected_gradients = measuring.exactly(stock, hidden, weight)
    row.check_at_most("loss_error", measuring.error(value, expected), 5e-3)
    row.check_at_most("gradient_error", measuring.error(gradients, expected_gradients), measuring.BFLOAT16_TOLERANCE)

    plain = jax.jit(stock).lower(hidden, weight).compile()
    row.report(
        stock_ms=measuring.milliseconds(row, lambda: plain(hidden, weight)),
        stock_bytes=measuring.memory_bytes(plain),
    )
