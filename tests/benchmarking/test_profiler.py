import concurrent.futures
import dataclasses
import functools
import gc
import json
import time
import tracemalloc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perfkit
from counting import counted
from examples import assert_same, batch, nnx_state, nnx_step
from perfkit.benchmarking import CompilationProfiler, _profiler

X = np.ones(4, np.float32)


@dataclasses.dataclass(frozen=True)
class Config:
    power: int


def fresh():
    def step(data, rate, config):
        return data["x"] ** config.power * rate

    return step


WRAPPERS = {
    "plain": lambda f: f,
    "jit": lambda f: jax.jit(f, static_argnums=2),
    "ejit": lambda f: perfkit.ejit(f, static_argnames="config"),
    "compile": perfkit.compile,
    "nnx": lambda f: nnx.jit(f, static_argnums=2),
    "equinox": eqx.filter_jit,
}
CHANGES = {
    "shape of `data['x']`": {0: {"x": np.ones(5, np.float32)}},
    "dtype of `data['x']`": {0: {"x": X.astype(np.float16)}},
    "weak type of `rate`": {1: np.float32(0.5)},
    "static value of `config`": {2: Config(3)},
    "structure of `data`": {0: {"x": X, "y": X}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_recompile_is_counted_and_blamed_on_its_argument(wrapper, change):
    profiler, first = CompilationProfiler(), [{"x": X}, jnp.asarray(0.5), Config(2)]
    second = [CHANGES[change].get(position, value) for position, value in enumerate(first)]
    step = profiler.profile_function("my_step")(WRAPPERS[wrapper](fresh()))
    with counted() as counts:
        for arguments in first, first, second, first, second:
            step(*arguments)
    report = json.loads(json.dumps(profiler.generate_report()))
    assert report["summary"]["total_compilations"] == counts["compiles"] == 2
    assert (profiler.cache_hits, profiler.cache_misses, report["summary"]["cache_hit_rate"]) == (3, 2, 0.6)
    assert list(profiler.cache_status.values()) == [[False, True, True], [False, True]]
    (advice,) = report["recommendations"]
    assert advice.startswith("my_step ") and change in advice


def test_a_traced_number_is_not_blamed_and_a_steady_function_gets_no_advice():
    profiler = CompilationProfiler()
    step = profiler.profile_function("step")(jax.jit(lambda count, n: count * n, static_argnums=1))
    for count in range(3):
        step(count, 1)
    assert profiler.generate_report()["recommendations"] == []
    step(9, 2)
    (advice,) = profiler.generate_report()["recommendations"]
    assert "`n`" in advice and "count" not in advice


@pytest.mark.parametrize("wrap", [lambda f: f, perfkit.compile])
@pytest.mark.slow
def test_modules_are_updated_blamed_by_path_and_not_kept_alive(wrap):
    profiler, state, expected = CompilationProfiler(), nnx_state(), nnx_state()
    step = profiler.profile_function("step")(wrap(nnx_step))
    step(*state, batch()), nnx.jit(nnx_step)(*expected, batch())
    assert_same(state, expected)
    state[0].dropout.deterministic = True
    step(*state, batch())
    assert "`model.dropout.deterministic` changed (False, then True)" in str(profiler)
    model = weakref.ref(state[0])
    del state
    gc.collect()
    assert model() is None


def test_large_arguments_are_blamed_too_and_shapes_are_counted_by_call():
    profiler = CompilationProfiler()
    step = profiler.profile_function("step")(lambda weights, x: weights[70].sum() + x)
    for weights, x in ([X] * 99, X), ([X] * 99, X[:2]), ([X] * 99, X[:2]), ([X] * 70 + [X[:1]] + [X] * 28, X[:2]):
        step(weights, x)
    report = profiler.generate_report()
    assert "shape of `weights[70]`" in report["recommendations"][1]
    assert report["shape_analysis"]["most_common_shapes"] == [((None, (2,)), 3), ((None, (4,)), 1)]


def test_times_match_jaxs_events_and_include_asynchronous_work():
    profiler, durations = CompilationProfiler(), []

    def listen(event, seconds, **_):
        durations.extend([seconds] * event.endswith("backend_compile_duration"))

    @profiler.profile_function("slow")
    def slow(model, x):
        model.bias[...] = jax.pure_callback(lambda x: time.sleep(0.03) or x, model.bias[...], (x @ x)[0, :1])

    model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), np.ones((300, 300), np.float32)
    jax.monitoring.register_event_duration_secs_listener(listen)
    slow(model, x), slow(model, x)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert profiler.generate_report()["summary"]["total_compile_time_s"] == pytest.approx(sum(durations))
    assert min(next(iter(profiler.execution_times.values()))) >= 0.03


def test_threads_and_transformations_do_not_confuse_it():
    profiler = CompilationProfiler()
    step = profiler.profile_function("step")(lambda x: x.sum())
    assert jax.grad(step)(X).tolist() == [1] * 4 and profiler.cache_hits + profiler.cache_misses == 0
    with counted() as counts, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(step, [np.ones(n % 4 + 5, np.float32) for n in range(200)]))
    assert profiler.cache_hits + profiler.cache_misses == 200
    assert profiler.generate_report()["summary"]["total_compilations"] == counts["compiles"]


def test_memory_is_bounded(monkeypatch, thorough):
    monkeypatch.setattr(_profiler, "MAX_SIGNATURES", 3)
    profiler, x, calls = CompilationProfiler(), jnp.ones(1), 10**6 if thorough else 20_000
    step = profiler.profile_function("step")(lambda x: x + 1)
    for size in range(2, 8):
        step(np.ones(size))
    assert len(profiler.execution_times) == len(profiler.compilation_times) == 3
    step(x)
    tracemalloc.start()
    for _ in range(calls):
        step(x)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 150_000 and profiler.cache_hits == calls and profiler.cache_misses == 7


def test_detailed_logging_names_the_cause_and_changes_no_setting(caplog):
    settings = dict(jax.config.values)
    step = CompilationProfiler().profile_function("step", enable_detailed_logging=True)(lambda x: x + 1)
    step(X), step(X[:1])
    assert len(caplog.messages) == 2 and "shape of `x`" in caplog.messages[1] and settings == jax.config.values
    with pytest.raises(TypeError, match="takes a name first"):
        CompilationProfiler().profile_function(step)


def test_partials_and_methods_run_as_they_would_unprofiled():
    profiler = CompilationProfiler()
    profile = profiler.profile_function("step")

    class Trainer:
        rate = 1.0

        @profile
        def step(self, x):
            return x * self.rate

        @functools.partial(jax.jit, static_argnums=(0, 2), donate_argnums=1)
        def cut(self, x, n):
            return x.at[:n].set(0)

    trainer, x = Trainer(), jnp.ones(4)
    trainer.step(X)
    trainer.rate = 0.5
    assert trainer.step(X)[0] == 0.5
    cut = profile(trainer.cut)
    assert cut(cut(x, 1), 2).tolist() == [0, 0, 1, 1] and x.is_deleted()
    assert "static value of `n`" in str(profiler)
    assert profile(lambda x, train: x * 2 if train else x)(X, True)[0] == 2


@pytest.mark.parametrize("wrap", [lambda f: f, perfkit.compile, nnx.jit, "cached"])
@pytest.mark.slow
def test_bound_modules_are_updated(wrap):
    state = nnx_state()
    bound = (
        nnx.cached_partial(nnx.jit(nnx_step), *state) if wrap == "cached" else functools.partial(wrap(nnx_step), *state)
    )
    CompilationProfiler().profile_function("step")(bound)(batch())
    assert state[1].step[...] == 1


def test_a_compiled_functions_methods_stay_and_keywords_are_blamed():
    profiler = CompilationProfiler()
    step = profiler.profile_function("step")(perfkit.ejit(lambda x: x + 1))
    step(X), step(x=X)
    assert len(step.history()) == 2
    jitted = profiler.profile_function("jitted")(jax.jit(lambda x: x + 1))
    jitted(X), jitted(x=X)
    assert "way of passing of `x`" in str(profiler)
