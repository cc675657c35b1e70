"""What `fuse` and `precision` add to a cold start, at several depths, and what they gain on one step."""

import argparse
import time

import figures
import gpt
import numpy as np
from flax import nnx
from turns import taking_turns

import perfkit

WIDTH, CONTEXT, VOCAB, ROWS = 128, 1024, 16384, 2
OPTIONS = {"as written": {}, "fuse": {"fuse": True}, "fuse and bfloat16": {"fuse": True, "precision": "bfloat16"}}
BATCH = np.random.default_rng(0).integers(VOCAB, size=(ROWS, CONTEXT + 1), dtype=np.int32)


def cold_starts(layers: int, rounds: int) -> None:
    state = nnx.eval_shape(lambda: gpt.make_state(layers, WIDTH, CONTEXT, VOCAB))
    seconds: dict[str, list[float]] = {name: [] for name in OPTIONS}
    notes = {}
    for _ in range(rounds):
        for name, options in OPTIONS.items():
            began = time.perf_counter()
            status = perfkit.compile(gpt.stock_step, cache=False, **options).precompile(*state, BATCH)
            seconds[name].append(time.perf_counter() - began)
            notes[name] = f"of which {status.seconds['trace']:.2f} s is tracing"
    figures.show(f"Cold start, {layers} blocks", seconds, "s", against="as written", notes=notes)


def steps() -> None:
    state = gpt.make_state(2, WIDTH, CONTEXT, VOCAB)
    compiled = {name: perfkit.compile(gpt.stock_step, **options) for name, options in OPTIONS.items()}
    millis = taking_turns({name: lambda step=step: step(*state, BATCH) for name, step in compiled.items()}, rounds=15)
    notes = {name: f"{step.status().memory_bytes / 1e6:.0f} MB" for name, step in compiled.items()}
    figures.show("Rewritten step, 2 blocks", millis, "ms", against="as written", notes=notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 6, 18], help="the depths to start")
    parser.add_argument("--rounds", type=int, default=3, help="cold starts of each kind")
    args = parser.parse_args()
    with figures.benchmark():
        steps()
        for depth in args.layers:
            cold_starts(depth, args.rounds)
