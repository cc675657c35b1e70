"""Wall-clock timers for one call, for a time limit, and for the phases of a first call. Internal to perfkit."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

__all__: list[str] = []


def seconds_of(call: Callable[[], Any]) -> float:
    """The seconds from calling `call` until its arrays are ready."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    seconds = time.perf_counter() - began
    del result  # Freeing it is not part of the call.
    return seconds


class Deadline:
    """A time limit of `seconds`, counted from when this object is made."""

    def __init__(self, seconds: float = float("inf")) -> None:
        self.seconds = seconds
        self._began = time.perf_counter()

    def spent(self) -> float:
        """The seconds that have passed."""
        return time.perf_counter() - self._began

    def left(self) -> float:
        """The seconds that remain, or 0 once the limit has passed."""
        return max(self.seconds - self.spent(), 0.0)


class Phases:
    """Wall-clock seconds, added up by phase name: `with phases("trace"): ...`."""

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
        """Time a block as `phase`, leaving out the time of the phases that are nested in it."""
        before = sum(self.seconds.values())
        with self(phase):
            yield
            nested = sum(self.seconds.values()) - before
            self.seconds[phase] = self.seconds.get(phase, 0.0) - nested
