"""A stock GPT-2 step with `fuse` and `precision`, beside `nnx.jit` and beside PyTorch, eager and compiled.

All start from the same weights and train on the same batch, and their losses must agree. PyTorch runs in processes of
its own, which take turns with this one.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import figures
import jax
import numpy as np
import optax
from flax import nnx
from parts import gpt2
from turns import taking_turns

import perfkit

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "recipes"))
import finetune_gpt2  # noqa: E402

TOLERANCES = {"float32": 1e-3, "bfloat16": 2e-2}  # Of the first losses, beside those of `nnx.jit`.
SETTLING_SECONDS = 0.1  # PyTorch's threads spin for a while after its step, which would slow the next contender.


class Case(NamedTuple):
    sizes: gpt2.Sizes
    rounds: int
    pretrained: str | None = None


CASES = {
    "small": Case(gpt2.Sizes(layers=2, width=128, heads=4, context=1024, vocab=16384, rows=2), rounds=20),
    "distilgpt2": Case(gpt2.Sizes(6, 768, 12, 1024, 50257, rows=1), rounds=5, pretrained="distilbert/distilgpt2"),
}


def make_state(case: Case) -> tuple[finetune_gpt2.GPT2, nnx.Optimizer]:
    sizes = case.sizes
    if case.pretrained is None:
        model = finetune_gpt2.GPT2(
            finetune_gpt2.Config(sizes.vocab, sizes.context, sizes.width, sizes.heads, sizes.layers)
        )
    else:
        model = finetune_gpt2.load_model(case.pretrained)
    rule = optax.adamw(gpt2.LEARNING_RATE, weight_decay=gpt2.WEIGHT_DECAY)
    return model, nnx.Optimizer(model, rule, wrt=nnx.Param)


def save_for_torch(model: finetune_gpt2.GPT2, batch: np.ndarray, file: Path) -> None:
    weights = {".".join(map(str, path)): np.asarray(leaf[...]) for path, leaf in nnx.to_flat_state(nnx.state(model))}
    np.savez(file, batch=batch, **weights)


@contextlib.contextmanager
def torch_step(python: str, *arguments: Any) -> Iterator[Callable[[], float]]:
    """A function that has a worker take one step, and returns the loss."""
    command = [python, "-m", "parts.torch_worker", *map(str, arguments)]
    with subprocess.Popen(command, cwd=HERE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def step() -> float:
            print(file=worker.stdin, flush=True)
            line = worker.stdout.readline()
            if not line:
                sys.exit(f"error: PyTorch's step failed under {python}. Pass --torch-python one that has torch.")
            return float(line)

        yield step


def jax_step(step: Callable[..., jax.Array], state: Any, batch: np.ndarray) -> float:
    loss = step(*state, batch)
    jax.block_until_ready(nnx.state(state[0])["wte"])
    return float(loss)


def compare(title: str, case: Case, dtype: str, python: str, scratch: Path) -> None:
    batch = gpt2.batch(case.sizes)
    ours = perfkit.compile(finetune_gpt2.train_step, fuse=True, precision=None if dtype == "float32" else dtype)
    stock = nnx.jit(finetune_gpt2.train_step, donate_argnums=(0, 1))
    state = make_state(case)
    file = scratch / "start.npz"
    save_for_torch(state[0], batch, file)
    with contextlib.ExitStack() as workers:
        calls = {
            "nnx.jit, float32": functools.partial(jax_step, stock, make_state(case), batch),
            "perfkit": functools.partial(jax_step, ours, state, batch),
        }
        for mode in ("eager", "compiled"):
            calls[f"PyTorch, {mode}"] = workers.enter_context(
                torch_step(python, file, json.dumps(case.sizes), dtype, mode)
            )
        notes = {}
        losses = {}
        for name, call in calls.items():
            began = time.perf_counter()
            first = call()
            notes[name] = f"first loss after {time.perf_counter() - began:.0f} s"
            losses[name] = [first, call()]
            np.testing.assert_allclose(losses[name], losses["nnx.jit, float32"], rtol=TOLERANCES[dtype], err_msg=name)
        notes["perfkit"] += f", {ours.status().memory_bytes / 1e6:.0f} MB"
        millis = taking_turns(calls, rounds=case.rounds, pause=SETTLING_SECONDS)
    figures.show(f"Stock model, {title}, {dtype}", millis, "ms", against="perfkit", notes=notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES, help="distilgpt2 is a 350 MB download")
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=TOLERANCES)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torch and NumPy")
    args = parser.parse_args()
    with figures.benchmark() as folder:
        for model_name in args.models:
            for dtype_name in args.dtypes:
                compare(model_name, CASES[model_name], dtype_name, args.torch_python, folder)
