"""Timing contenders so that the machine's drift hits all alike."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(run[name] for run in runs) for name in runs[0]}


def taking_turns(calls: dict[str, Callable[[], Any]], repeats: int = 30, count: int = 30) -> dict[str, float]:
    """Median microseconds for a call, over `count` rounds after one for warming up."""
    rounds = []
    for _ in range(count + 1):
        rounds.append({})
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            rounds[-1][name] = (time.perf_counter() - began) / repeats * 1e6
    return medians(rounds[1:])
