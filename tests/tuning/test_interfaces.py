import concurrent.futures
import dataclasses
import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from counting import counted
from perfkit import tuning
from perfkit.tuning import AutotuningResult, ConfigCache, ConfigSelectorChain
from tunables import activate, activation

X = np.linspace(-2, 2, 8, dtype=np.float32)


def recorded(action):
    with tuning.record():
        action()
    return tuning.autotune_recorded(ConfigSelectorChain(ConfigCache()))


def with_method(result, method):
    return AutotuningResult(result.device, [dataclasses.replace(e, cfg={"method": method}) for e in result.entries])


def test_autotuner_measures_every_config_in_order():
    def make(method):
        return lambda x, *, name: {name: [activate(x, method)]}

    data = tuning.Autotuner(warmup=1, iters=2).autotune(make, (X,), {"name": "y"}, ["slow", "broken", "fast"])
    assert [(m.cfg, math.isinf(m.seconds)) for m in data.measurements] == [("slow", 0), ("broken", 1), ("fast", 0)]
    assert data.fastest_config == "fast"
    with pytest.raises(ValueError, match="None of the 1 configs"):
        _ = tuning.Autotuner().autotune(make, (X,), {"name": "y"}, ["broken"]).fastest_config


def test_benchmark_compiles_once_and_runs_as_often_as_asked():
    runs = []

    def function(x, count, *, method):
        jax.debug.callback(lambda: runs.append(1))
        return [activate(x, method) for _ in range(count)]

    with counted() as counts:
        seconds = tuning.benchmark(function, X, 1, warmup=2, iters=3, method="fast")
    assert seconds > 0 and (len(runs), counts["output"]) == (5, "[fast]\n")
    with pytest.raises(ValueError, match="iters=0"):
        tuning.benchmark(function, iters=0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, perfkit.ejit, perfkit.compile])
@pytest.mark.slow
def test_overlays_nest_reach_compiled_functions_and_stay_in_their_thread(wrap):
    tuned = activation(["slow", "fast"])
    function = wrap(lambda x: tuned(x))
    function(X)
    result = recorded(lambda: function(X))
    assert list(result.as_overlay().values()) == [{"method": "fast"}]

    def is_wrong():
        return bool(np.allclose(function(X), np.sin(X), atol=1e-5))

    with with_method(result, "wrong"), concurrent.futures.ThreadPoolExecutor(1) as other:
        assert is_wrong() and not other.submit(is_wrong).result()
        with result:
            assert not is_wrong()
        with AutotuningResult(result.device, []):
            assert is_wrong()
    assert not is_wrong()
    with with_method(result, "wrong"), counted() as counts:
        assert is_wrong()
    assert counts["compiles"] == 0


@pytest.mark.slow
def test_recording_keeps_each_distinct_call_of_a_kernel_without_its_arrays(monkeypatch, capsys):
    monkeypatch.setenv("PERFKIT_OPS_RECORD", "1")
    x = jnp.ones((1, 8, 1, 4))
    with jax.checking_leaks():
        jax.jit(lambda x: [perfkit.kernels.attention(y, y, y) for y in (x, x, x[:, :4])])(x)
    perfkit.kernels.attention(x, x, x)
    reference, x = weakref.ref(x), None
    gc.collect()
    chain = ConfigSelectorChain(ConfigCache(), ConfigCache())
    result = tuning.autotune_recorded(chain, repetition_count=2)
    assert reference() is None and capsys.readouterr().err == ""
    assert len(result.entries) == 2 and chain.cache.keys() == chain.persistent.keys() == list(result.as_overlay())
    assert tuning.autotune_recorded(chain).entries == ()


def test_repetitions_multiply_the_profilers_rounds(capsys):
    options = {"allow_fallback_timing": False, "enable_detailed_logging": True, "timing_warmup_iterations": 0}
    with tuning.record():
        activation(["fast"], check=False, profiling_samples=2, **options)(np.ones(2**18, np.float32))
    capsys.readouterr()
    tuning.autotune_recorded(ConfigSelectorChain(ConfigCache()), show_progress=True, repetition_count=3)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if " took " in line]
    assert len(line.partition(" took ")[2].split(",")) == 6


def test_the_chain_goes_from_arguments_to_tuning_and_persists_only_what_it_measured():
    tuned, cache, disk = activation(["slow", "fast"]), ConfigCache(), ConfigCache()
    chain = ConfigSelectorChain(cache, disk)
    assert chain.choose(tuned, X, method="slow") == {} and cache.size() == 0
    assert chain.choose(activation(sample_num=0, cache_key="none"), X) == {"method": "slow"} and disk.size() == 0
    assert chain.choose(tuned, X) == {"method": "fast"}
    (key,) = disk.keys()
    cache.clear(), disk.put(*key, {"method": "from disk"})
    assert chain.choose(tuned, X) == {"method": "from disk"}
    cache.put(*key, {"method": "from memory"})
    assert chain.choose(tuned, X) == {"method": "from memory"}
    with AutotuningResult(key[0], [tuning.Entry(*key[1:], {"method": "from overlay"})]):
        assert chain.choose(tuned, X) == {"method": "from overlay"}
    with pytest.raises(TypeError, match="neither a shipped kernel"):
        chain.choose(jnp.sin, X)


@pytest.mark.slow
def test_the_chain_works_within_a_search():
    inner, chain = activation(["slow", "fast"]), ConfigSelectorChain(ConfigCache())
    outer = perfkit.autotune(lambda x, n=0: inner(x, **chain.choose(inner, x)), hyperparams={"n": [0, 1]})
    np.testing.assert_allclose(outer(X), np.tanh(X), rtol=1e-5)


@pytest.mark.slow
def test_the_chain_tunes_a_kernel_for_later_steps():
    shapes = jax.ShapeDtypeStruct((600, 4), "float32"), np.ones((8192, 4), "float32"), np.zeros(600, "int32")
    config = ConfigSelectorChain(ConfigCache()).choose(perfkit.kernels.linear_cross_entropy, *shapes)
    step = perfkit.compile(perfkit.kernels.linear_cross_entropy)
    assert step.precompile(*shapes).hyperparams == {"linear_cross_entropy": config}
