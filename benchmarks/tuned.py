"""A step with perfkit's kernels, untuned and tuned, beside the stock step and the machine's matmul rate."""

import argparse
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import figures
import gpt
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from turns import taking_turns

import perfkit

sys.path.insert(0, str(Path(__file__).parent.parent / "recipes"))
import finetune_gpt2

CONTEXT, SQUARE = 1024, 2048


class Case(NamedTuple):
    make_state: Callable[[Any], Any]  # From an attention.
    stock_step: Callable[..., jax.Array]
    fused_step: Callable[..., jax.Array]
    layers: int
    width: int
    vocab: int
    rows: int
    rounds: int

    def necessary_flops(self) -> float:
        """Three matmuls for each in the forward pass, and only the causal half of attention."""
        return 3 * 2 * self.rows * CONTEXT * self.width * (self.vocab + self.layers * (12 * self.width + CONTEXT))


def pretrained(attention: Any) -> Any:
    return finetune_gpt2.with_optimizer(finetune_gpt2.load_model("distilbert/distilgpt2", attention=attention), 1e-4)


def gpt2_step_with_kernels(model: Any, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_of(model: Any) -> jax.Array:
        return perfkit.kernels.linear_cross_entropy(model.hidden(batch[:, :-1]), model.wte.embedding[...], batch[:, 1:])

    return gpt.update(model, optimizer, loss_of)


def small(attention: Any) -> Any:
    return gpt.make_state(2, 128, CONTEXT, 16384, attention)


CASES = {
    "small": Case(small, gpt.stock_step, gpt.fused_step, layers=2, width=128, vocab=16384, rows=2, rounds=30),
    "distilgpt2": Case(pretrained, finetune_gpt2.train_step, gpt2_step_with_kernels, 6, 768, 50257, rows=1, rounds=7),
}


def matmul_rate() -> float:
    """FLOPs per second. The best of several, as the first pays for freeing the last step's temporaries."""
    square = jnp.ones((SQUARE, SQUARE))
    return 2 * SQUARE**3 / min(timeit.repeat(lambda: (square @ square).block_until_ready(), number=1, repeat=5))


def compare(title: str, case: Case, tune: float) -> None:
    batch = np.random.default_rng(0).integers(case.vocab, size=(case.rows, CONTEXT + 1), dtype=np.int32)
    ours, theirs = case.make_state(perfkit.kernels.attention), case.make_state(jax.nn.dot_product_attention)
    steps = {
        "stock": (nnx.jit(case.stock_step, donate_argnums=(0, 1)), theirs),
        "kernels": (perfkit.compile(case.fused_step), ours),
        "kernels, tuned": (perfkit.compile(case.fused_step, tune=tune), ours),
    }
    notes = {}
    for name, (step, state) in steps.items():
        began = time.perf_counter()
        float(step(*state, batch))
        notes[name] = f"first loss after {time.perf_counter() - began:.0f} s"
        held = step.lower(*state, batch).compile().memory_analysis().temp_size_in_bytes
        notes[name] += f", {held / 1e6:.0f} MB of temporaries"
    calls = {name: lambda step=step, state=state: step(*state, batch) for name, (step, state) in steps.items()}
    alone: list[float] = []
    millis = taking_turns(
        {**calls, "": lambda: alone.append(case.necessary_flops() / matmul_rate())}, rounds=case.rounds
    )
    del millis[""]
    millis["matmuls alone"] = [1e3 * seconds for seconds in alone[1:]]
    for name in steps:
        notes[name] += f", {median(millis['matmuls alone']) / median(millis[name]):.0%} of the matmul rate"
    figures.show(f"Step, {title}", millis, "ms", against="stock", notes=notes)
    print(f"  {steps['kernels, tuned'][0].status().hyperparams}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES, help="distilgpt2 is a 350 MB download")
    parser.add_argument("--tune", type=float, default=120, metavar="SECONDS", help="to spend on tuning each")
    args = parser.parse_args()
    with figures.benchmark():
        for name in args.models:
            compare(name, CASES[name], args.tune)
