"""How often a search finds a winner within 5% of the best, by an exhaustive timing of every candidate."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean, median

import jax
import numpy as np
from turns import medians, taking_turns

import perfkit

SEARCHES = 20
SIZES = (32, 64, 96, 128, 176, 256, 512)
INPUTS = [jax.device_put(np.random.default_rng(n).normal(size=(1, 512, 4, 32)).astype(np.float32)) for n in range(3)]
BURSTS = """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0, 0.1)
    while time.perf_counter() < end:
        pass
    time.sleep(random.uniform(0, 0.2))
"""


def attend(query: jax.Array, key: jax.Array, value: jax.Array, size: int = SIZES[0]) -> jax.Array:
    return perfkit.kernels.attention(query, key, value, is_causal=True, block_size=size)


@contextlib.contextmanager
def neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    os.environ.update(PERFKIT_CACHE="0", PERFKIT_PROGRESS="0")
    calls = {str(size): functools.partial(jax.jit(functools.partial(attend, size=size)), *INPUTS) for size in SIZES}
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}")
    for title, noise in ("as it is", contextlib.nullcontext), ("beside a process that works in bursts", neighbour):
        winners, seconds, exhaustive = [], [], []
        with noise():
            for n in range(SEARCHES):
                search = perfkit.autotune(attend, hyperparams={"size": SIZES}, cache_key=f"{title} {n}")
                began = time.perf_counter()
                search(*INPUTS)
                seconds.append(time.perf_counter() - began)
                winners.append(str(search.optimal_hyperparams["size"]))
                # Spread over the whole run, since ratios from any one spell are off by several percent.
                exhaustive.append(taking_turns(calls, repeats=3, count=25, shuffled=True))
        truth = medians([{size: own / geometric_mean(run.values()) for size, own in run.items()} for run in exhaustive])
        excess = {size: round(own / min(truth.values()), 3) for size, own in truth.items()}
        good = sum(excess[winner] <= 1.05 for winner in winners)
        print(f"{title}: {good} of {SEARCHES} within 5%, in {median(seconds):.1f} s each")
        print(f"  times {excess}, winners {dict(Counter(winners))}", flush=True)


if __name__ == "__main__":
    main()
