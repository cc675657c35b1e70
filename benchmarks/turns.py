"""Timing contenders so that the machine's drift hits all alike."""

import random
import time
from collections.abc import Callable
from typing import Any

import jax


def taking_turns(
    calls: dict[str, Callable[[], Any]],
    *,
    repeats: int = 1,
    rounds: int = 30,
    per_second: float = 1e3,
    pause: float = 0.0,
) -> dict[str, list[float]]:
    """The time of a call in each round, after one for warming up. By default in milliseconds.

    A step frees its temporaries after its result is ready, at the next one's expense. Shuffling spreads that cost.
    `pause` is the seconds to wait before each turn.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            time.sleep(pause)
            began = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            samples[name].append((time.perf_counter() - began) / repeats * per_second)
    return {name: values[1:] for name, values in samples.items()}
