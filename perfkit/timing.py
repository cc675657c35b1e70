"""The one timer. Internal to perfkit."""

import contextlib
import time
from collections.abc import Iterator

__all__: list[str] = []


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
