"""Timing contenders so that the machine's drift hits all alike."""

import time
from collections.abc import Callable
from typing import Any

import jax


def taking_turns(calls: dict[str, Callable[[], Any]], repeats: int = 30) -> dict[str, float]:
    rounds = []
    for _ in range(31):
        rounds.append({})
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            rounds[-1][name] = (time.perf_counter() - began) / repeats * 1e6
    return medians(rounds[1:])
