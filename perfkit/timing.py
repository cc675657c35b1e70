"""The one timer. Internal to perfkit."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

__all__: list[str] = []


def seconds_of(call: Callable[[], Any]) -> float:
    """On the wall clock, until the result is ready."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    seconds = time.perf_counter() - began
    del result  # Freeing it is not part of the call.
    return seconds


class Deadline:
    def __init__(self, seconds: float = float("inf")) -> None:
        self.seconds, self._began = seconds, time.perf_counter()

    def spent(self) -> float:
        return time.perf_counter() - self._began

    def left(self) -> float:
        return max(self.seconds - self.spent(), 0.0)


class Phases:
    """Wall-clock seconds, added up by phase name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - began

    @contextlib.contextmanager
    def of_the_rest(self, phase: str) -> Iterator[None]:
        """Counts the time that no phase within it takes."""
        before = sum(self.seconds.values())
        with self(phase):
            yield
            self.seconds[phase] = self.seconds.get(phase, 0.0) - (sum(self.seconds.values()) - before)
