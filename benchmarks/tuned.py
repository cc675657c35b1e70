"""A GPT step with perfkit's kernels, untuned and tuned, beside the stock step and the machine's matmul rate."""

import os
import sys
import tempfile
import time

import gpt
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from turns import taking_turns

import perfkit

LAYERS, WIDTH, CONTEXT, VOCAB, ROWS = 2, 128, 1024, 16384, 2
BATCH = np.random.default_rng(0).integers(VOCAB, size=(ROWS, CONTEXT + 1), dtype=np.int32)
SQUARE = 2048


def necessary_flops() -> float:
    """Three matmuls for each in the forward pass, and only the causal half of attention."""
    return 3 * 2 * ROWS * CONTEXT * WIDTH * (VOCAB + LAYERS * (12 * WIDTH + CONTEXT))


def main() -> None:
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}")
    size = LAYERS, WIDTH, CONTEXT, VOCAB
    ours, theirs = gpt.make_state(*size, perfkit.kernels.attention), gpt.make_state(*size)
    steps = {
        "stock": (nnx.jit(gpt.stock_step, donate_argnums=(0, 1)), theirs),
        "untuned": (perfkit.compile(gpt.fused_step), ours),
        "tuned": (perfkit.compile(gpt.fused_step, tune=True), ours),
    }
    temporaries = {}
    for name, (step, state) in steps.items():
        began = time.perf_counter()
        float(step(*state, BATCH))
        print(f"{name}: first loss after {time.perf_counter() - began:.0f} s")
        temporaries[name] = step.lower(*state, BATCH).compile().memory_analysis().temp_size_in_bytes
    calls = {name: lambda step=step, state=state: step(*state, BATCH) for name, (step, state) in steps.items()}
    square, matmul = jnp.ones((SQUARE, SQUARE)), jax.jit(jnp.matmul)
    micros = taking_turns({**calls, "matmul": lambda: matmul(square, square)}, repeats=1, shuffled=True)
    for name, held in temporaries.items():
        print(f"{name}: {micros[name] / 1e3:.0f} ms, {micros['stock'] / micros[name]:.2f}x stock, {held / 1e6:.0f} MB")
    print(f"matmuls alone: {necessary_flops() / (2 * SQUARE**3) * micros['matmul'] / 1e3:.0f} ms")
    print(steps["tuned"][0].status().hyperparams)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(PERFKIT_CACHE_DIR=scratch, PERFKIT_SIGNING_KEY="benchmark")
        main()
