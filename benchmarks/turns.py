"""Timing contenders so that the machine's drift hits all alike."""

import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(run[name] for run in runs) for name in runs[0]}


def taking_turns(
    calls: dict[str, Callable[[], Any]], repeats: int = 30, count: int = 30, *, shuffled: bool = False
) -> dict[str, float]:
    """Median microseconds for a call, over `count` rounds after one for warming up.

    A step frees its temporaries after its result is ready, at the next one's expense. `shuffled` spreads that cost.
    """
    rounds, shuffler = [], random.Random(0)
    for _ in range(count + 1):
        rounds.append({})
        for name, call in shuffler.sample(list(calls.items()), len(calls)) if shuffled else calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            rounds[-1][name] = (time.perf_counter() - began) / repeats * 1e6
    return medians(rounds[1:])
