"""The monitor's arithmetic, on a clock that only the tests move."""

import io
import itertools
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import pytest

import perfkit
from perfkit import _spending
from perfkit.watching import _bar, _monitor, _peaks

X = jnp.ones((8, 8))
FLOPS = 2 * 8**3


@pytest.fixture
def step():
    compiled = perfkit.compile(lambda x: x @ x)
    compiled(X)
    return compiled


def test_rates_and_shares(step, clock):
    def loader():
        for _ in range(10):
            clock.advance(1)
            yield X

    monitor = perfkit.Monitor(step, items_per_step=16, peak_flops=FLOPS)
    assert set(monitor.metrics().values()) == {0.0}
    clock.advance(1000)
    for batch in monitor.track(loader()):
        step(batch)
        for activity, seconds in ("training", 1), ("saving", 2), ("compiling", 4):
            with _spending.Spending(activity):
                clock.advance(seconds)
    monitor.metrics()
    clock.advance(1000)
    assert monitor.metrics() == pytest.approx(
        {
            "steps_per_second": 1 / 4,
            "items_per_second": 4,
            "flops_per_second": FLOPS / 4,
            "utilization": 1 / 4,
            "data_wait_share": 1 / 8,
            "save_share": 2 / 8,
            "compile_share": 4 / 8,
        }
    )


def test_real_saves_compiles_and_a_prefetcher_are_counted_once(tmp_path):
    step = perfkit.compile(lambda x: x @ x)
    monitor = perfkit.Monitor(step, peak_flops=1e12)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for index, batch in enumerate(monitor.track(perfkit.prefetch([X] * 2))):
            checkpointer.save(index, step(batch))
    shares = [value for name, value in monitor.metrics().items() if name.endswith("share")]
    assert min(shares) > 0 and sum(shares) <= 1
    assert "items_per_second" not in monitor.metrics()


def test_it_follows_the_recent_steps_over_several_loops_in_bounded_memory(step, clock):
    monitor = perfkit.Monitor(step, peak_flops=1)
    for seconds in 10, 2:
        for _ in monitor.track(range(1000)):
            clock.advance(seconds)
        assert monitor.metrics()["steps_per_second"] == pytest.approx(1 / seconds)
        clock.advance(500)
    assert len(monitor._readings) == _monitor._READINGS


def test_it_takes_no_batch_beyond_its_steps(step):
    batches = itertools.count()
    assert (list(perfkit.Monitor(step).track(batches, steps=3)), next(batches)) == ([0, 1, 2], 3)


def test_the_loop_never_waits_for_the_device_and_its_time_ends_with_the_last_step(step, clock, monkeypatch):
    released = threading.Event()
    marker = types.SimpleNamespace(block_until_ready=lambda: released.wait(60))
    monkeypatch.setattr(_monitor, "_markers", lambda: [marker])
    monitor = perfkit.Monitor(step, peak_flops=1)
    assert len(list(monitor.track(range(4)))) == 4
    clock.advance(8)
    released.set()
    assert monitor.metrics()["steps_per_second"] == 0.5


def test_metrics_wait_for_the_steps_in_flight():
    step = perfkit.compile(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x))
    x = jnp.ones((256, 256))
    monitor = perfkit.Monitor(step, peak_flops=1)
    for _ in monitor.track(range(3)):
        x = step(step(x))
        monitor.metrics()
        assert x.is_ready()


def test_each_call_counts_with_its_own_flops(step, clock):
    step(X[:2, :2])
    monitor = perfkit.Monitor(step, peak_flops=1)
    for batch in monitor.track([X, X, X[:2, :2]]):
        step(batch)
        clock.advance(1)
    assert monitor.metrics()["flops_per_second"] == (2 * FLOPS + 16) / 3


def test_another_threads_time_is_not_the_loops(step, clock):
    def compile_something():
        with _spending.Spending("compiling"):
            clock.advance(1)

    monitor = perfkit.Monitor(step, peak_flops=1)
    for _ in monitor.track(range(2)):
        thread = threading.Thread(target=compile_something)
        thread.start()
        thread.join()
    assert (monitor.metrics()["steps_per_second"], monitor.metrics()["compile_share"]) == (1, 0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "is_first_rank"), [(Terminal, True), (Terminal, False), (io.StringIO, True)])
def test_only_the_first_rank_draws_and_only_in_a_terminal(stream, is_first_rank, step, clock, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", output := stream())
    monkeypatch.setattr("perfkit.progress._is_other_rank", lambda: not is_first_rank)
    for _ in perfkit.Monitor(step, peak_flops=FLOPS).track(range(3)):
        step(X)
        clock.advance(2)
        print("a line for a file")
    drawn = output.getvalue()
    assert ("0.5 steps/s, 50% of peak" in drawn) == bool(drawn) == (stream is Terminal and is_first_rank)
    assert capsys.readouterr().out == "a line for a file\n" * 3


def test_the_bar_names_what_the_loop_waits_for():
    metrics = {"steps_per_second": 2, "utilization": 0, "data_wait_share": 0.4, "save_share": 0, "compile_share": 0}
    assert _bar.describe(metrics) == "2 steps/s, data 40%"


@pytest.mark.parametrize(
    ("kind", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 PCIe", "float32", 378),
        ("NVIDIA A100-SXM4-40GB", "float16", 312),
        ("NVIDIA L40S", "float8_e4m3fn", 733),
        ("TPU v5 lite", "float32", 197),
        ("TPU v5", "bfloat16", 459),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bfloat16", 0),
        ("NVIDIA RTX A1000", "bfloat16", 0),
        ("NVIDIA H100 80GB HBM3", "float64", 0),
    ],
)
def test_a_device_is_in_the_table_by_its_whole_name(kind, dtype, teraflops):
    assert (_peaks.published_peak(kind, dtype) or 0) == teraflops * 1e12


def test_another_devices_peak_is_measured_once(step, monkeypatch):
    monkeypatch.setattr(_peaks, "_MEASURING_SECONDS", 0)
    monitor = perfkit.Monitor(step)
    for batch in monitor.track([X] * 3):
        step(batch)
    metrics = monitor.metrics()
    assert metrics["utilization"] == metrics["flops_per_second"] / _peaks.measured_peak("cpu", "float32") > 0
    assert _peaks.peak_rate("cpu", 4, "float32") == _peaks.peak_rate("cpu", 1, "float32")


def test_bad_arguments(step):
    with pytest.raises(TypeError, match=r"perfkit\.compile"):
        perfkit.Monitor(jax.jit(time.time))
    for name, value in ("items_per_step", 0), ("peak_flops", "1e12"), ("peak_flops", float("nan")):
        with pytest.raises(ValueError, match=name):
            perfkit.Monitor(step, **{name: value})
    with pytest.raises(TypeError, match="not iterable"):
        perfkit.Monitor(step).track(3)
