import functools
import gc
import pickle
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from counting import counted
from perfkit.tuning import FNAutotuner
from processes import run
from tunables import activate, activation, delayed, traced_methods

X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(8, 2)
FAST = {"method": "fast"}


def test_the_fastest_correct_candidate_wins_and_the_table_says_why_the_others_lost(capsys):
    tuned = activation()
    assert (tuned.optimal_hyperparams, tuned.timing_results, tuned.__name__) == ({}, [], "activate")
    np.testing.assert_allclose(tuned(X), np.tanh(X), rtol=1e-5)
    assert tuned.optimal_hyperparams == FAST
    assert [(index, result.hyperparams["method"]) for index, result in tuned.timing_results] == [
        (3, "fast"),
        (0, "slow"),
    ]
    table = " ".join(capsys.readouterr().err.split())
    assert "no such kernel" in table and "differs" in table
    with counted() as counts:
        tuned(X + 1)
    assert (counts["output"], counts["compiles"]) == ("", 0)


MESH = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
TRANSFORMS = {
    "jit": jax.jit,
    "ejit": perfkit.ejit,
    "vmap": jax.vmap,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "remat": jax.checkpoint,
    "shard_map": lambda f: jax.jit(jax.shard_map(f, mesh=MESH, in_specs=P("data"), out_specs=P("data"))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_under_a_transformation_and_a_gradient_it_times_concrete_shards_and_checks_gradients(name):
    shapes = set()

    @perfkit.autotune(hyperparams={"method": ["slow", "wrong gradient", "fast"]})
    def tuned(x, method="slow"):
        shapes.add(x.shape)
        return activate(x, method)

    with jax.checking_leaks():
        gradient = jax.grad(lambda x: TRANSFORMS[name](lambda x: tuned(x))(x).sum())(X)
    np.testing.assert_allclose(gradient, 1 - np.tanh(X) ** 2, atol=1e-5)
    assert [index for index, _ in tuned.timing_results] == [2, 0]
    assert shapes == {{"vmap": (2,), "scan": (2,), "shard_map": (2, 2)}.get(name, X.shape)}


@pytest.mark.parametrize("wrong", [lambda x, axis: x, jax.lax.psum, jax.lax.pmax])
@pytest.mark.slow
def test_a_wrong_collective_is_caught(wrong):
    @perfkit.autotune(hyperparams={"is_right": [True, False]})
    def mean(x, is_right=True):
        return jax.lax.pmean(delayed(x), "data") if is_right else wrong(x, "data")

    TRANSFORMS["shard_map"](mean)(X)
    assert mean.optimal_hyperparams == {"is_right": True}


def test_candidates_that_look_alike_are_all_tried():
    class Opaque:
        __slots__ = ()

    policies = [jax.checkpoint_policies.save_only_these_names(name) for name in "ab"]
    (tuned := perfkit.autotune(lambda x, p: x, hyperparams={"p": [*policies, Opaque(), Opaque(), 1, 1]}))(X)
    assert len(tuned.timing_results) == 5


@pytest.mark.slow
def test_a_process_that_gave_up_on_a_compile_exits_cleanly(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import functools, jax.numpy as jnp, perfkit\n"
        "def f(x, n=0):\n"
        "    return x + 0 * functools.reduce(lambda y, i: jnp.sort(y * i), range(n), x)\n"
        "perfkit.autotune(f, hyperparams={'n': [0, 400]}, timeout=1)(jnp.ones(8))\n"
        "print('{}')\n"
    )
    assert "Tuning f" in run(program)["stderr"]


def test_collectives_work_in_trials():
    @perfkit.autotune(hyperparams={"method": ["slow", "fast"]})
    def shifted(x, method="slow"):
        return jax.lax.ppermute(activate(x, method), "data", [(n, (n + 1) % 4) for n in range(4)])

    np.testing.assert_allclose(TRANSFORMS["shard_map"](shifted)(X), np.roll(np.tanh(X), 2, 0), rtol=1e-5)
    assert shifted.optimal_hyperparams == FAST


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_trials_have_the_callers_mesh_and_settings(kind):
    @perfkit.autotune(hyperparams={"method": ["slow", "fast"]})
    def tuned(x, method="slow"):
        assert jax.config.jax_default_matmul_precision == "highest"
        move = jax.reshard if kind is AxisType.Explicit else jax.lax.with_sharding_constraint
        return activate(move(x, P("data")), method)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))), jax.default_matmul_precision("highest"):
        jax.jit(jax.grad(lambda x: tuned(x).sum()))(jax.device_put(X, P("data")))
    assert tuned.optimal_hyperparams == FAST


@pytest.mark.slow
def test_trials_take_real_inputs_then_examples_then_made_up_ones():
    def seen_by_trials(call, **options):
        seen = []

        def function(x, count, mask, n=0):
            jax.debug.callback(lambda *values: seen.append(values), x, count, mask)
            return x

        perfkit.cache.clear_cache(disk=True)
        call(perfkit.autotune(function, hyperparams={"n": [0, 1]}, **options))(X, np.int32(3), mask=np.array(False))
        return [np.asarray(value).tolist() for value in seen[0]]

    examples = {"example_args": (2 * X, np.int32(7)), "example_kws": {"mask": np.array(False)}}
    assert seen_by_trials(lambda f: f, **examples) == [X.tolist(), 3, False]
    assert seen_by_trials(jax.jit, **examples) == [(2 * X).tolist(), 7, False]
    x, *rest = seen_by_trials(jax.jit)
    assert rest == [0, True] and 0.5 < np.std(x) < 2


@pytest.mark.slow
def test_an_explicit_argument_is_not_tuned_and_a_changing_float_causes_no_search():
    @perfkit.autotune(hyperparams={"method": ["slow", "fast"], "unroll": 2})
    def tuned(x, scale, method="slow", unroll=1):
        return scale * activate(x, method)

    assert traced_methods(lambda: tuned(X, 1.0, "wrong")) == {"wrong"}
    assert tuned.optimal_hyperparams == {"unroll": 2}
    tuned(X, 1.0)
    assert traced_methods(lambda: np.testing.assert_allclose(tuned(X, 3.0), 3 * np.tanh(X), rtol=1e-5)) == {"fast"}


def test_a_method_changes_its_module_once():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        @perfkit.autotune(hyperparams={"method": ["slow", "fast"]})
        def __call__(self, x, method="slow"):
            self.calls[...] += 1
            return activate(x, method)

    (module := Counter())(X)
    assert (module.calls[...], Counter.__call__.optimal_hyperparams) == (1, FAST)


def test_what_cannot_run_apart_from_its_caller_keeps_its_default():
    def closing(y):
        return perfkit.autotune(lambda x, n=1: x * y * n / n, hyperparams={"n": [1, 2]})(X)

    with pytest.warns(perfkit.TuningWarning, match="closes over a traced value"):
        np.testing.assert_allclose(jax.jit(closing)(2.0), 2 * X)

    def bump(x, n=1):
        total[...] += 1
        return x

    total = jax.new_ref(jnp.zeros(()))
    with pytest.warns(perfkit.TuningWarning, match="jax.Ref"):
        perfkit.autotune(bump, hyperparams={"n": [1, 2]})(X)
    assert total[...] == 1


@pytest.mark.parametrize("limit", [{"max_compilation_time_seconds": 5}, {"timeout": 8}])
@pytest.mark.slow
def test_a_candidate_that_hangs_is_given_up_on(limit):
    release = threading.Event()

    def function(x, hangs=False):
        if hangs:
            release.wait()
        return x + 1

    try:
        (tuned := perfkit.autotune(function, hyperparams={"hangs": [True, False]}, **limit))(X)
    finally:
        release.set()
    assert [index for index, _ in tuned.timing_results] == [1]


def test_a_sample_is_seeded_and_holds_the_default():
    def sampled(count):
        tuned = perfkit.autotune(lambda x, a=7, b=0: x, hyperparams={"a": range(10**6), "b": [0, 1]}, sample_num=count)
        tuned(X)
        return sorted(index for index, _ in tuned.timing_results)

    assert len(first := sampled(4)) == 4 and 14 in first
    perfkit.cache.clear_cache(disk=True)
    assert (sampled(4), sampled(0)) == (first, [])


def test_equal_programs_are_one_entrant_so_the_default_stays():
    (tuned := perfkit.autotune(lambda x, n=2: x + 1, hyperparams={"n": [1, 2, 3]}))(X)
    assert tuned.optimal_hyperparams == {"n": 2}
    assert len({result.t_mean for _, result in tuned.timing_results}) == 1


@pytest.mark.slow
def test_the_profiler_times_what_its_filters_let_through(capsys, tmp_path):
    def tune(**options):
        perfkit.cache.clear_cache(disk=True)
        function = lambda x, n=1: jax.lax.map(jnp.sin, x.reshape(n, -1)).ravel()  # noqa: E731
        return FNAutotuner(**options).tune(function, args=(np.ones(2**16, np.float32),), hyperparams={"n": [1, 2]})[2]

    assert len(tune(allow_fallback_timing=False, profiler_verbose=True)) == 2
    assert "the profile has" in capsys.readouterr().err
    for hiding in {"profiler_prefix_filter": "x"}, {"profiler_event_regex": "^$"}, {"profiler_min_duration_ns": 1e12}:
        with pytest.raises(perfkit.TuningError, match="0 of 2 candidates show up"):
            tune(allow_fallback_timing=False, **hiding)
    with jax.profiler.trace(tmp_path):
        assert len(tune(enable_detailed_logging=True, profiler_event_regex=".")) == 2
    assert "by the wall clock" in capsys.readouterr().err


@pytest.mark.parametrize("layouts", [False, True])
@pytest.mark.slow
def test_tune_takes_abstract_arguments_and_returns_the_winner_bound(layouts):
    tuner, grid = FNAutotuner(find_optimal_layouts_automatically=layouts), {"method": ["slow", "fast"]}
    bound, winner, timings = tuner.tune(
        activate, args=(jax.ShapeDtypeStruct(X.shape, X.dtype),), kwargs={}, hyperparams=grid
    )
    assert winner == FAST and [index for index, _ in timings] == [1, 0] and timings[0][1].t_mean > 0
    np.testing.assert_allclose(bound(X), np.tanh(X), rtol=1e-5)
    np.testing.assert_allclose(tuner.decorate(activate, hyperparams=grid)(X), np.tanh(X), rtol=1e-5)


@pytest.mark.slow
def test_placement_options_hold_for_calls():
    rows, whole, device = NamedSharding(MESH, P("data")), NamedSharding(MESH, P()), jax.devices()[2]
    assert activation(["fast"], in_shardings=(rows,))(X).sharding.is_equivalent_to(rows, 2)
    assert activation(["fast"], in_shardings=rows, out_shardings=whole)(X).sharding.is_equivalent_to(whole, 2)
    assert activation(["fast"], device=device)(X).devices() == {device}


@pytest.mark.slow
def test_it_keeps_no_array_and_only_so_many_compiled_winners():
    tuned, x = activation(["slow", "fast"], cache_size_limit=1), jnp.asarray(X)
    tuned(x), tuned(X[:1])
    assert traced_methods(functools.partial(tuned, x)) == {"fast"}
    reference, x = weakref.ref(x), None
    gc.collect()
    assert reference() is None
    np.testing.assert_allclose(pickle.loads(pickle.dumps(tuned))(X), np.tanh(X), rtol=1e-5)


def test_bare_it_only_jits():
    np.testing.assert_allclose((bare := perfkit.autotune(jnp.sin))(X), np.sin(X), rtol=1e-5)
    assert bare.optimal_hyperparams == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hyperparams": ["a"]}, ValueError, "must map names"),
        ({"hyperparams": {"method": []}}, ValueError, "no candidates"),
        ({"hyperparams": {"methd": [1]}}, ValueError, "activate takes x, method"),
        ({"hyperparams": {"method": range(10**9)}}, ValueError, "at most 2,048"),
        ({"hyperparams": {"method": iter(int, 1)}}, ValueError, "more than 2,048"),
        ({"max_workers": 0}, ValueError, "max_workers=0"),
        ({"sample_num": -1}, ValueError, "sample_num=-1"),
        ({"timeout": float("nan")}, ValueError, "timeout=nan"),
        ({"event_filter_regex": "("}, ValueError, "regular expression"),
        ({"timing_round": 3}, TypeError, "no option 'timing_round'"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        perfkit.autotune(activate, **options)


def test_only_a_function_can_be_tuned():
    with pytest.raises(TypeError, match="not a int"):
        perfkit.autotune(3)
