"""`perfkit.Monitor`: a training loop's rate, its share of the hardware's peak, and what it waits for."""

import atexit
import collections
import itertools
import math
import numbers
import operator
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from perfkit import _spending
from perfkit._checks import check_count
from perfkit._compat import tracing
from perfkit.distributed import without_mesh
from perfkit.step import CompiledFunction, Status, engine_of
from perfkit.watching._bar import Bar
from perfkit.watching._peaks import peak_rate, published_peak

T = TypeVar("T")

_READING_SECONDS = 1.0  # The least time between two readings, and two drawings of the bar.
_READINGS = 60  # They make the window: a minute, or so many steps if those take longer.
_EXIT_SECONDS = 30
_END = object()

_finishing_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _join_finishing_threads() -> None:
    """The interpreter must not end while one is inside XLA, nor wait for ever on a rank that has died."""
    for thread in list(_finishing_threads):
        thread.join(_EXIT_SECONDS)


class _Reading(NamedTuple):
    """The clocks at one moment. Time outside the tracked loops does not count."""

    steps: int
    flops: int
    seconds: float
    data_wait: float
    saving: float
    compiling: float

    def since(self, earlier: "_Reading") -> "_Reading":
        return _Reading(*map(operator.sub, self, earlier))


class Monitor:
    """Watches a training loop without making it wait for the device, and draws a progress bar in a terminal.

    Args:
        step: The function from `perfkit.compile` or `perfkit.ejit` that the loop calls once for each batch.
        items_per_step: How many examples or tokens a step takes, in all processes together.
        peak_flops: The FLOPs a second of all the step's devices together. By default it comes from a table of GPUs
            and TPUs, or is measured once, in about a second.

    Raises:
        TypeError: `step` is another kind of function.
        ValueError: `items_per_step` or `peak_flops` is not a positive number.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> step = perfkit.compile(lambda x: x @ x)
        >>> monitor = perfkit.Monitor(step, items_per_step=8, peak_flops=1e12)
        >>> for batch in monitor.track([jnp.ones((8, 8))] * 5):
        ...     result = step(batch)
        >>> metrics = monitor.metrics()
        >>> round(metrics["flops_per_second"] / metrics["steps_per_second"])
        1024
    """

    def __init__(
        self, step: CompiledFunction[..., Any], *, items_per_step: float | None = None, peak_flops: float | None = None
    ) -> None:
        if not isinstance(step, CompiledFunction):
            raise TypeError(f"Monitor needs a function from perfkit.compile or perfkit.ejit, not {step!r}.")
        for name, value in ("items_per_step", items_per_step), ("peak_flops", peak_flops):
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value < math.inf):
                raise ValueError(f"{name}={value!r} must be a positive number, or None.")
        self._step = step
        self._tally = engine_of(step)[0].tally
        self._clock = _spending.own_clock()  # That of the thread that the loop runs in.
        self._finishing: threading.Thread | None = None
        self._bar: Bar | None = None
        self._items_per_step = items_per_step
        self._peak_flops = peak_flops
        self._peaks: dict[tuple[str, int, str], float] = {}
        self._loops = 0
        self._steps = 0
        self._readings = collections.deque([_Reading(0, 0, 0.0, 0.0, 0.0, 0.0)], maxlen=_READINGS)
        self._offset: _Reading | None = None  # From the process's clocks to these. None while no loop runs.

    def track(self, batches: Iterable[T], steps: int | None = None) -> Iterator[T]:
        """Go through `batches`, timing the wait for each. It never waits for the device.

        Args:
            batches: Any iterable. If it has a length, the bar shows the time that is left.
            steps: Stop after so many, without taking another.

        Returns:
            An iterator over the same batches.
        """
        total = operator.length_hint(batches) or None
        if steps is None:
            return self._tracked(iter(batches), total)
        check_count("steps", steps, 0)
        return self._tracked(itertools.islice(batches, steps), min(steps, total or steps))

    def metrics(self) -> dict[str, float]:
        """The loop's figures over the last minute, or over the last 60 steps if those took longer.

        Like reading a loss, this waits for the steps that are still queued on the device.

        Returns:
            `steps_per_second`, `flops_per_second`, `utilization`, which is their share of the peak, and with
            `items_per_step` also `items_per_second`. Those rates leave out the time of compiling. `data_wait_share`,
            `save_share` and `compile_share` are shares of all the loop's time.
        """
        if self._offset is not None:
            jax.block_until_ready(_markers())
        return self._figures()

    def _figures(self) -> dict[str, float]:
        self._finish_last_loop()
        peak = self._peak_for(self._step.status())
        window = self._now().since(self._readings[0])
        rate = _ratio(window.steps, window.seconds - window.compiling)
        flops_per_second = _ratio(window.flops, window.seconds - window.compiling)
        metrics = {
            "steps_per_second": rate,
            "flops_per_second": flops_per_second,
            "utilization": _ratio(flops_per_second, peak),
            "data_wait_share": min(_ratio(window.data_wait, window.seconds), 1.0),
            "save_share": min(_ratio(window.saving, window.seconds), 1.0),
            "compile_share": min(_ratio(window.compiling, window.seconds), 1.0),
        }
        if self._items_per_step is not None:
            metrics["items_per_second"] = rate * float(self._items_per_step)
        return metrics

    def _tracked(self, batches: Iterator[T], total: int | None) -> Iterator[T]:
        first = self._steps
        bar = self._begin(total)
        self._loops += 1
        loop = self._loops
        clock = self._clock
        due = time.perf_counter() + _READING_SECONDS
        try:
            while True:
                outer = clock.switch_to("data_wait")  # As `Spending` does, in fewer calls.
                try:
                    batch: Any = next(batches, _END)
                finally:
                    clock.switch_to(outer)
                if batch is _END:
                    return
                self._steps += 1
                yield batch
                del batch
                if time.perf_counter() >= due:
                    self._readings.append(self._now())
                    if bar is not None:
                        bar.draw(self._steps - first, self._figures())
                    due = time.perf_counter() + _READING_SECONDS
        finally:
            if loop == self._loops and not sys.is_finalizing():  # Unless a later loop has taken over.
                self._end()

    def _begin(self, total: int | None) -> Bar | None:
        if self._bar is not None:  # That of a loop that was left while its iterator lived on.
            self._bar.close()
        self._finish_last_loop()
        _markers()  # The first ones compile.
        reading = self._now()
        self._clock = _spending.own_clock()
        self._resume_from(reading)
        self._bar = Bar.in_terminal(total)
        return self._bar

    def _end(self) -> None:
        """Stop the clocks. The steps that are still queued belong to the loop, so a thread notes when they end."""
        if self._bar is not None:
            self._bar.close()
        reading = self._now()
        ended = time.perf_counter()
        self._readings.append(reading)
        self._offset = None
        markers = _markers()

        def note_the_end() -> None:
            jax.block_until_ready(markers)
            self._readings[-1] = reading._replace(seconds=reading.seconds + time.perf_counter() - ended)

        self._finishing = threading.Thread(target=note_the_end, name="perfkit-monitor", daemon=True)
        self._finishing.start()
        _finishing_threads.add(self._finishing)

    def _finish_last_loop(self) -> None:
        if self._finishing is not None:
            self._finishing.join()
            self._finishing = None

    def _now(self) -> _Reading:
        if self._offset is None:
            return self._readings[-1]
        return self._process_clocks().since(self._offset)

    def _resume_from(self, reading: _Reading) -> None:
        self._offset = self._process_clocks().since(reading)

    def _process_clocks(self) -> _Reading:
        spent = self._clock.totals()
        return _Reading(
            self._steps, self._tally.flops, time.perf_counter(), spent["data_wait"], spent["saving"], spent["compiling"]
        )

    def _peak_for(self, status: Status | None) -> float:
        if self._peak_flops is not None:
            return float(self._peak_flops)
        if status is None or status.matmul_dtype is None:
            return 0.0
        key = status.device_kind, status.device_count, status.matmul_dtype
        if key not in self._peaks:
            if published_peak(status.device_kind, status.matmul_dtype) is None:
                jax.block_until_ready(_markers())
            before = self._now()
            self._peaks[key] = peak_rate(*key)
            if self._offset is not None:  # Measuring is no part of the loop.
                self._resume_from(before)
        return self._peaks[key]


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def _markers() -> list[jax.Array]:
    """Arrays that are ready when the steps that are queued now have ended, since a device runs programs in order."""
    if not tracing.is_top_level():
        return []
    with without_mesh():
        return [jax.lax.neg(jax.device_put(np.int32(0), device)) for device in jax.local_devices()]
