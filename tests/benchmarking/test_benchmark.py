import functools
import json
import math
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perfkit
from counting import counted
from examples import STYLES, assert_same, batch, nnx_state, nnx_step
from perfkit import benchmarking
from perfkit.benchmarking import benchmark_bfloat16, benchmark_jax_function, benchmark_precision

X = np.random.default_rng(0).normal(size=(64, 32))
QUICK = {"iterations": 2, "clear_caches": False}


def test_the_report_is_json_with_the_sizes_of_the_arrays():
    report = benchmark_jax_function(lambda x, y: x @ y, jnp.ones((64, 32)), jnp.ones((32, 16)), include_hlo=True)
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    memory, seconds = report["memory_bytes"], report["timings_s"]
    assert (memory["argument_size_in_bytes"], memory["output_size_in_bytes"]) == (4 * (64 * 32 + 32 * 16), 4 * 64 * 16)
    assert report["cost_analysis"]["flops"] == 2 * 64 * 32 * 16
    warm = [seconds[f"warm_{name}"] for name in ("min", "p10", "median", "p90", "max")]
    assert warm == sorted(warm)
    assert seconds["cold_total"] == pytest.approx(sum(map(seconds.get, ("lowering", "compilation", "first_execution"))))
    assert "dot_general" in report["hlo"]["text"] and report["hlo"]["characters"] == len(report["hlo"]["text"])
    assert report["device_memory_stats"]["after"].keys() == set(map(str, jax.local_devices()))


def test_the_peak_includes_temporaries():
    compiled = benchmarking.lower_jax_function(
        lambda x: jnp.linalg.norm(jnp.outer(x, x) @ jnp.outer(x, x)), X[0]
    ).compile()
    stats = benchmarking.jax_memory_stats(compiled)
    assert stats["peak_memory_in_bytes"] >= stats["temp_size_in_bytes"] >= 4 * 32 * 32


def test_timings_include_asynchronous_work_and_every_run_happens():
    runs = []

    def slow(x):
        runs.append(time.sleep(0.02))
        return x

    def function(x):
        return jax.experimental.io_callback(slow, jax.ShapeDtypeStruct((), x.dtype), (x @ x).sum())

    seconds = benchmark_jax_function(function, jnp.ones((300, 300)), iterations=3, warmup=2)["timings_s"]
    assert len(runs) == 6 and min(seconds["warm_min"], seconds["first_execution"]) >= 0.02


@pytest.mark.parametrize("wrap", ["jit_kwargs", jax.jit, perfkit.ejit, perfkit.compile])
def test_static_and_donated_arguments_work_and_survive(wrap):
    def function(x, mode, *, power):
        return x**power if mode == "power" else x

    x, options = jnp.ones(100), {"static_argnums": 1, "static_argnames": ("mode", "power"), "donate_argnums": 0}
    given = (function, options) if wrap == "jit_kwargs" else (wrap(function, **options), None)
    report = benchmark_jax_function(given[0], x, "power", jit_kwargs=given[1], call_kwargs={"power": 2}, **QUICK)
    assert report["memory_bytes"]["alias_size_in_bytes"] == 400 and not x.is_deleted()


@pytest.mark.parametrize(
    "style, wrap",
    [
        ("nnx", perfkit.compile),
        ("nnx", nnx.jit),
        ("nnx", None),
        ("equinox", perfkit.compile),
        ("equinox", eqx.filter_jit),
    ],
)
@pytest.mark.slow
def test_the_callers_state_is_left_as_it_was(style, wrap):
    make, step = STYLES[style]
    state = make()
    report = benchmark_jax_function(wrap(step) if wrap else step, *state, batch(), **QUICK)
    assert_same(state, make(), rtol=0)
    assert bool(report["memory_bytes"]["alias_size_in_bytes"]) == (wrap is perfkit.compile)


def test_a_module_is_its_own_first_argument():
    model = nnx_state()[0]
    for function in model, perfkit.compile(model):
        benchmark_jax_function(function, batch(), **QUICK)
    assert_same(model, nnx_state()[0], rtol=0)


def test_a_cold_start_compiles_whatever_is_cached():
    function = perfkit.compile(lambda x: x * 3)
    function(X)
    with counted() as counts:
        benchmark_jax_function(function, X, iterations=1)
    assert counts["compiles"] == 1


def test_precision_errors_match_numpys():
    z = X + 1j * X[::-1]
    report = benchmark_jax_function(lambda x, z, n: (x, z, n + 1), X, z, np.arange(3), compare_precision=True, **QUICK)
    exact = np.concatenate([X.ravel(), z.ravel()])
    difference = np.abs(exact - exact.astype(np.complex64))
    assert report["accuracy"] == pytest.approx(
        {
            "max_absolute_error": difference.max(),
            "max_relative_error": (difference / np.abs(exact)).max(),
            "relative_l2_error": np.linalg.norm(difference) / np.linalg.norm(exact),
            "elements_compared": exact.size,
        }
    )
    sizes = [report[name]["memory_bytes"]["argument_size_in_bytes"] for name in ("double", "single")]
    assert sizes == [24 * X.size + 24, 12 * X.size + 12] and not jax.config.jax_enable_x64


def test_bfloat16_errors_match_numpys():
    x = X.astype(np.float32)
    report = benchmark_bfloat16(lambda x: -x, x, **QUICK)
    assert report["accuracy"]["max_absolute_error"] == np.abs(x - x.astype(jnp.bfloat16).astype(np.float32)).max()
    assert report["bfloat16"]["memory_bytes"]["output_size_in_bytes"] == 2 * x.size
    assert report["bfloat16_vs_single"]["peak_bytes_saved"] > 0


@pytest.mark.slow
def test_a_training_step_is_compared_in_bfloat16():
    report = benchmark_bfloat16(perfkit.compile(nnx_step), *nnx_state(), batch(), **QUICK)
    assert 0 < report["accuracy"]["relative_l2_error"] < 0.05 and report["accuracy"]["elements_compared"] > 100


@pytest.mark.parametrize("position", [0, 1])
def test_a_nan_is_never_hidden(position):
    def function(x):
        return [x, jnp.sin(jnp.exp(x))][:: 1 if position else -1]

    accuracy = benchmark_precision(function, np.array([1.0, 100.0]), **QUICK)["accuracy"]
    assert [math.isnan(value) for value in accuracy.values()] == [True, True, True, False]


def test_equal_infinities_agree_and_x64_is_left_as_found():
    with jax.enable_x64():
        assert benchmark_precision(jnp.log, np.array([0.0, 1.0]), **QUICK)["accuracy"]["relative_l2_error"] == 0
        with pytest.raises(ZeroDivisionError):
            benchmark_precision(lambda x: 1 // 0, X)
        assert jax.config.jax_enable_x64


@pytest.mark.parametrize("benchmark", [benchmark_jax_function, benchmark_precision, benchmark_bfloat16])
@pytest.mark.parametrize("bad", [{"iterations": 0}, {"warmup": -1}, {"iterations": 2.5}, {"clear_caches": "no"}])
def test_bad_counts_are_refused(benchmark, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        benchmark(jnp.sin, X, **bad)


def test_what_cannot_be_left_unchanged_is_refused():
    total = jax.new_ref(0.0)
    with pytest.raises(TypeError, match=r"jax\.Ref"):
        benchmark_jax_function(lambda x: jax.ref.addupdate(total, ..., x), 1.0, **QUICK)
    assert total[...] == 0
    with pytest.raises(ValueError, match="has its options already"):
        benchmark_jax_function(perfkit.compile(jnp.sin), X, jit_kwargs={"static_argnums": 0})


def test_the_text_is_jaxs_own():
    def function(x, n):
        return x * n

    expected = jax.jit(function, static_argnames="n").lower(X, n=3).as_text()
    assert benchmarking.jax_hlo(function, X, jit_kwargs={"static_argnames": "n"}, call_kwargs={"n": 3}) == expected


def test_names_stay_text_in_tables():
    def function(x):
        return x

    function.__qualname__ = "<script>[bold]\x1b[2J"
    for report in benchmark_jax_function(function, X, **QUICK), benchmark_precision(function, X, **QUICK):
        assert r"<script>[bold]\x1b[2J" in str(report) and "warm run, median" in str(report)
        assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


@pytest.mark.slow
def test_wrappers_keep_their_static_and_donated_arguments():
    def zeroed(x, n):
        return x.at[:n].set(0)

    x, jitted = jnp.ones(100), jax.jit(zeroed, static_argnums=1, donate_argnums=0)
    profiled = benchmarking.CompilationProfiler().profile_function("zeroed")(jitted)
    reports = [
        benchmark_jax_function(functools.partial(profiled, n=1), x, **QUICK),
        benchmark_jax_function(jitted, x, 1, jit_kwargs={"keep_unused": True}, **QUICK),
        benchmark_jax_function(nnx.jit(zeroed, static_argnums=1), x, 1, jit_kwargs={"donate_argnums": 0}, **QUICK),
        benchmark_jax_function(eqx.filter_jit(zeroed), x, 1, jit_kwargs={"donate_argnums": 0}, **QUICK),
    ]
    assert [report["memory_bytes"]["alias_size_in_bytes"] for report in reports] == [400] * 4
    state = nnx_state()
    benchmark_jax_function(functools.partial(perfkit.compile(nnx_step), *state), batch(), **QUICK)
    assert state[1].step[...] == 0
