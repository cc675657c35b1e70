"""A GPT-2 training step in mixed precision: under `jax.jit`, and the same model rewritten by perfkit."""

import functools
import time
from collections.abc import Callable
from typing import Any

import finetune_gpt2
import gpt
import jax
import optax
from finetune_gpt2 import GPT2
from flax import nnx

import perfkit
from parts import gpt2, measuring
from parts.row import Row


def make_state(sizes: gpt2.Sizes) -> tuple[GPT2, nnx.Optimizer]:
    config = finetune_gpt2.Config(
        vocab_size=sizes.vocab,
        n_positions=sizes.context,
        n_embd=sizes.width,
        n_head=sizes.heads,
        n_layer=sizes.layers,
        layer_norm_epsilon=gpt2.NORM_EPSILON,
    )
    model = nnx.eval_shape(lambda: GPT2(config))
    weights = gpt2.weights(sizes)
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        variable.set_value(jax.device_put(weights[".".join(map(str, path))]))
    rule = optax.adamw(gpt2.LEARNING_RATE, weight_decay=gpt2.WEIGHT_DECAY)
    return model, nnx.Optimizer(model, rule, wrt=nnx.Param)


def stock_loss(model: GPT2, batch: jax.Array) -> jax.Array:
    logits = model(batch[:, :-1]).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def training_step(loss_of: Callable[[GPT2, jax.Array], jax.Array], dtype: str) -> Callable[..., jax.Array]:
    """The weights and the optimizer stay in float32, and the model computes in `dtype`."""

    def train_step(model: GPT2, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
        def narrow_loss(model: GPT2) -> jax.Array:
            return loss_of(jax.tree.map(lambda array: array.astype(dtype), model), batch)

        return gpt.update(model, optimizer, narrow_loss)

    return train_step


def inputs(row: Row) -> tuple[Any, jax.Array]:
    sizes = gpt2.sizes_for(row)
    return jax.block_until_ready(make_state(sizes)), jax.device_put(gpt2.batch(sizes))


def stock(row: Row) -> None:
    state, batch = inputs(row)
    began = time.perf_counter()
    step = measuring.PlainStep(training_step(stock_loss, row.device["dtype"]), state, batch)
    losses, _ = gpt2.measure(row, step, began)
    row.report(step_bytes=measuring.memory_bytes(step.compiled), peak_bytes=measuring.peak_bytes())
    gpt2.check_training(row, losses)


def with_perfkit(row: Row, roll: bool = False) -> None:
    state, batch = inputs(row)
    began = time.perf_counter()
    if row.device["dtype"] == "bfloat16":
        step = perfkit.compile(finetune_gpt2.train_step, fuse=True, precision="bfloat16", roll=roll)
    else:
        step = perfkit.compile(training_step(stock_loss, row.device["dtype"]), fuse=True, roll=roll)
    losses, median = gpt2.measure(row, functools.partial(step, *state, batch), began)
    status = step.status()
    row.report(step_bytes=status.memory_bytes, peak_bytes=measuring.peak_bytes())
    row.report(**status.hyperparams)
    gpt2.compare_with_stock(row, losses, median)
    row.check_equal("is_rolled", "roll" in status.hyperparams, roll)


def rolled(row: Row) -> None:
    with_perfkit(row, roll=True)
