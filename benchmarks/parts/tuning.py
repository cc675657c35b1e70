"""A search that only the device's profiler may time, against the wall clock."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp

import perfkit
from parts import measuring
from parts.row import Row


def pooled(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Few values that differ much from row to row. At a TPU's tolerance, the tuner could not check similar ones."""
    return jnp.tanh(x @ weight).reshape(*x.shape[:-1], 8, -1).sum(-1)


def in_chunks(x: jax.Array, weight: jax.Array, rows: int = 32) -> jax.Array:
    return jax.lax.map(lambda vector: pooled(vector, weight), x, batch_size=rows)


def profiled_search(row: Row) -> None:
    count, width = row.sized(cpu=(512, 128), accelerator=(8192, 4096))
    x = measuring.normal(0, (count, width), "float32")
    weight = measuring.normal(1, (width, width), "float32", scale=width**-0.5)
    candidates = [32, count // 8, count]  # The first, which is the default, starves an accelerator.
    tuned = perfkit.autotune(in_chunks, hyperparams={"rows": candidates}, allow_fallback_timing=False)

    began = time.perf_counter()
    result = jax.block_until_ready(tuned(x, weight))
    winner = tuned.optimal_hyperparams["rows"]
    profiled = {timing.hyperparams["rows"]: 1e3 * timing.t_mean for _, timing in tuned.timing_results}
    row.report(search_seconds=time.perf_counter() - began, winner=winner, profiler_ms=profiled)
    row.check_equal("candidates_timed", sorted(profiled), candidates)
    expected = measuring.exactly(pooled, x, weight)
    row.check_at_most("result_error", measuring.error(result, expected), measuring.float32_tolerance(row))

    wall = {}
    for rows in candidates:
        call = functools.partial(jax.jit(functools.partial(in_chunks, rows=rows)), x, weight)
        wall[rows] = statistics.median(measuring.milliseconds(row, call))
    row.report(wall_ms=wall)
    if not row.is_cpu:  # A CPU's times depend on whatever else it runs.
        row.check_at_most("winner_over_fastest", wall[winner] / min(wall.values()), 1.25)
        ratio = profiled[winner] / wall[winner]
        row.check("profiler_over_wall", ratio, passed=0.3 <= ratio <= 1.5, expected="from 0.3 to 1.5")
