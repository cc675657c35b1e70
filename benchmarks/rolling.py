"""What `roll` costs or gains in one step's time and memory. starts.py times what it gains at a start."""

import argparse

import figures
import gpt
import numpy as np
from turns import taking_turns

import perfkit

SIZES = {"small": (64, 32, 2), "larger": (256, 256, 4)}  # Width, context, rows.
OPTIONS = {"unrolled": {"roll": False}, "rolled": {"roll": True}}


def steps(layers: int, size: str) -> None:
    width, context, rows = SIZES[size]
    state = gpt.make_state(layers, width, context)
    batch = np.random.default_rng(0).integers(256, size=(rows, context + 1), dtype=np.int32)
    compiled = {name: perfkit.compile(gpt.stock_step, **options) for name, options in OPTIONS.items()}
    millis = taking_turns({name: lambda step=step: step(*state, batch) for name, step in compiled.items()}, rounds=20)
    notes = {name: f"{step.status().memory_bytes / 1e6:.0f} MB" for name, step in compiled.items()}
    figures.show(f"Step of {layers} blocks, {size}", millis, "ms", against="unrolled", notes=notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    args = parser.parse_args()
    with figures.benchmark():
        for size in SIZES:
            steps(args.layers, size)
