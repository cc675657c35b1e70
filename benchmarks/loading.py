"""`load_weights` beside safetensors' own loader, and how much of a slow loader's time `prefetch` hides."""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

import figures
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import perfkit

SHAPE = (1024, 4096)
TENSORS = 64  # Of 16 MiB each.
OWN_LOADER = "load_file, device_put"
LOADERS = (OWN_LOADER, "load_weights", "load_weights, transposed")
STEPS = 50


def status_bytes(field: str) -> int:
    """A figure of this process's memory, on Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def load_once(loader: str, file: str) -> None:
    """Print the seconds that one loader takes in this process, and how far it raises the peak of memory."""
    load_weights = perfkit.load_weights
    jnp.zeros(1).block_until_ready()
    before = status_bytes("VmRSS")
    began = time.perf_counter()
    if loader == OWN_LOADER:
        state = jax.device_put(safetensors.numpy.load_file(file))
    elif loader == "load_weights":
        state, _ = load_weights(lambda: {f"w{n}": jnp.zeros(SHAPE) for n in range(TENSORS)}, file)
    else:
        names = [("{name}", "{name}", "transpose")]
        state, _ = load_weights(lambda: {f"w{n}": jnp.zeros(SHAPE[::-1]) for n in range(TENSORS)}, file, names=names)
    jax.block_until_ready(state)
    print(json.dumps([time.perf_counter() - began, status_bytes("VmHWM") - before]))


def loads(file: Path, rounds: int) -> None:
    rng = np.random.default_rng(0)
    safetensors.numpy.save_file({f"w{n}": rng.random(SHAPE, np.float32) for n in range(TENSORS)}, file)
    seconds = defaultdict(list)
    peaks = defaultdict(list)
    for _ in range(rounds):
        for loader in random.sample(LOADERS, len(LOADERS)):
            command = [sys.executable, __file__, "--once", loader, str(file)]
            taken, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            seconds[loader].append(taken)
            peaks[loader].append(peak / file.stat().st_size)
    notes = {loader: f"peak {median(peaks[loader]):.2f}x the weights" for loader in LOADERS}
    figures.show("Loading 1 GiB", {name: seconds[name] for name in LOADERS}, "s", against=OWN_LOADER, notes=notes)


def prefetches(rounds: int) -> None:
    step = perfkit.compile(lambda weights, x: jnp.tanh(jnp.tanh(x @ weights) @ weights).mean())
    weights = jnp.ones((1024, 1024)) / 1024
    batch = np.ones((512, 1024), np.float32)

    def loop(batches: Iterable[np.ndarray]) -> float:
        """Milliseconds for each step, in a loop that reads each loss."""
        began = time.perf_counter()
        for x in batches:
            float(step(weights, x))
        return 1e3 * (time.perf_counter() - began) / STEPS

    def slow_loader(millis: float) -> Iterator[np.ndarray]:
        for _ in range(STEPS):
            time.sleep(millis / 1e3)
            yield batch

    loop([batch] * STEPS)
    millis = defaultdict(list)
    for _ in range(rounds):
        alone = loop([batch] * STEPS)
        millis["no loader"].append(alone)
        millis["loader"].append(loop(slow_loader(alone)))
        millis["prefetch"].append(loop(perfkit.prefetch(slow_loader(alone))))
    alone, serial, ahead = np.array(list(millis.values()))
    hidden = figures.spread(100 * (serial - ahead) / (serial - alone))
    figures.show(
        "A loader as slow as the step", millis, "ms", against="no loader", notes={"prefetch": f"hides {hidden}%"}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        load_once(*args.once)
    else:
        with figures.benchmark() as scratch:
            loads(scratch / "model.safetensors", args.rounds)
            prefetches(args.rounds)
