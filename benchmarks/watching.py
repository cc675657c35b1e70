"""How well a profile's rows add up to the step, and what `Monitor` costs in time and memory."""

import contextlib
import io
import time
import tracemalloc
from collections.abc import Iterable
from statistics import median

import figures
import gpt
import jax.numpy as jnp
import numpy as np
from turns import taking_turns

import perfkit

OPTIONS = {"as written": {}, "fused": {"fuse": True}, "rolled, remat": {"roll": True, "remat": "full"}}
STEP_SECONDS = 0.005
STEPS = 600


class Terminal(io.StringIO):
    """Makes the monitor draw, and keeps none of it."""

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        return len(text)


def profiles() -> None:
    print("\nA GPT of 4 blocks: the step's own time in ms; its profile's rows against that; the share of `idle`")
    state = gpt.make_state(4, 128, 512)
    batch = np.random.default_rng(0).integers(256, size=(4, 513), dtype=np.int32)
    for name, options in OPTIONS.items():
        step = perfkit.compile(gpt.stock_step, **options)
        calls = {name: lambda step=step: step(*state, batch)}
        millis = []
        ratios = []
        for _ in range(3):
            before = taking_turns(calls, rounds=5)[name]
            modules = perfkit.profile(step, *state, batch).modules
            around = before + taking_turns(calls, rounds=5)[name]
            total = sum(row.seconds for path, row in modules.items() if "." not in path)
            millis += around
            ratios.append(1e3 * total / median(around))
        idle = modules["idle"].seconds / total
        print(f"  {name:16} {figures.spread(millis):20} {figures.spread(ratios):20} {idle:.1%}", flush=True)


def micros_between_steps(batches: Iterable[int]) -> float:
    """The time for each step that a loop spends outside its steps."""
    inside = 0.0
    began = time.perf_counter()
    for _ in batches:
        start = time.perf_counter()
        time.sleep(STEP_SECONDS)
        inside += time.perf_counter() - start
    return 1e6 * (time.perf_counter() - began - inside) / STEPS


def monitors() -> None:
    step = perfkit.compile(lambda x: x @ x)
    step(jnp.ones((8, 8)))
    monitor = perfkit.Monitor(step, items_per_step=8, peak_flops=1e12)
    for name, stream in ("no terminal", io.StringIO()), ("drawing", Terminal()):
        added = []
        with contextlib.redirect_stderr(stream):
            for _ in range(5):
                added.append(micros_between_steps(monitor.track(range(STEPS))) - micros_between_steps(range(STEPS)))
        share = median(added) / 1e6 / STEP_SECONDS
        print(f"Monitor adds to a step of 5 ms, {name}: {figures.spread(added)} us, or {share:.2%}", flush=True)

    tracemalloc.start()
    for index in monitor.track(range(1_000_001)):
        if index in (10_000, 1_000_000):
            print(
                f"Memory allocated and still held after {index:,} steps: {tracemalloc.get_traced_memory()[0]:,} bytes"
            )
    tracemalloc.stop()


if __name__ == "__main__":
    with figures.benchmark():
        profiles()
        monitors()
