"""What the GPT-2 contenders share: sizes, weights, the batch, timing and checks. It needs only NumPy."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parts.row import Row

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
NORM_EPSILON = 1e-5
CHECKED_STEPS = 3


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    vocab: int
    rows: int


def sizes_for(row: Row) -> Sizes:
    """The stock step holds every block's attention scores, so the batch follows the device's memory."""
    if row.is_cpu:
        return Sizes(layers=2, width=64, heads=2, context=64, vocab=512, rows=2)
    rows = 8 if (row.device["limit_bytes"] or 0) >= 28e9 else 4
    return Sizes(layers=12, width=768, heads=12, context=1024, vocab=50257, rows=rows)


def weights(sizes: Sizes) -> dict[str, np.ndarray]:
    """By their paths in the GPT2 of recipes/finetune_gpt2.py."""
    width = sizes.width
    linears = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    matrices = {"wte.embedding": (sizes.vocab, width), "wpe.embedding": (sizes.context, width)}
    norms = ["ln_f"]
    arrays = {}
    for layer in range(sizes.layers):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, shape in linears.items():
            matrices[f"h.{layer}.{name}.kernel"] = shape
            arrays[f"h.{layer}.{name}.bias"] = np.zeros(shape[1], np.float32)
    for name in norms:
        arrays[f"{name}.scale"] = np.ones(width, np.float32)
        arrays[f"{name}.bias"] = np.zeros(width, np.float32)
    generator = np.random.default_rng(0)
    for name, shape in matrices.items():
        arrays[name] = 0.02 * generator.standard_normal(shape, np.float32)
    return arrays


def batch(sizes: Sizes) -> np.ndarray:
    return np.random.default_rng(1).integers(sizes.vocab, size=(sizes.rows, sizes.context + 1), dtype=np.int32)


def measure(row: Row, step: Callable[[], Any], began: float) -> tuple[list[float], float]:
    """The first losses, and a step's median milliseconds. `step` trains once, and returns the loss on the device."""
    sizes = sizes_for(row)
    losses = [float(step())]
    row.report(batch=f"{sizes.rows}x{sizes.context}", first_loss_seconds=time.perf_counter() - began)
    losses += [float(step()) for _ in range(CHECKED_STEPS - 1)]
    row.report(losses=losses)

    rounds, repeats = row.sized(cpu=(3, 1), accelerator=(5, 5))
    samples = []
    for _ in range(rounds):
        float(step())  # The device is then busy with this step's update, as it is with the last one's at the end.
        began = time.perf_counter()
        for _ in range(repeats):
            loss = step()
        float(loss)
        samples.append(1e3 * (time.perf_counter() - began) / repeats)
    median = statistics.median(samples)
    row.report(step_ms=samples, tokens_per_second=1e3 * sizes.rows * sizes.context / median)
    return losses, median


def check_training(row: Row, losses: list[float]) -> None:
    """Untrained, the model guesses about evenly. Training on one batch lowers its loss."""
    row.check_at_most("even_guess_error", abs(losses[0] / math.log(sizes_for(row).vocab) - 1), 0.05)
    row.check_at_least("progress", losses[0] - losses[-1], 1e-3)


def compare_with_stock(row: Row, losses: list[float], median: float) -> None:
    expected = row.figure_of("gpt2.stock", "losses")
    row.check_at_most("loss_error", abs(losses[0] / expected[0] - 1), 2e-3)
    progress = (losses[0] - losses[-1]) / (expected[0] - expected[-1])
    row.check_at_most("progress_error", abs(progress - 1), 0.1)
    row.report(speedup_over_stock=statistics.median(row.figure_of("gpt2.stock", "step_ms")) / median)
