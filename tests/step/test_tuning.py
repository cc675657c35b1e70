import dataclasses

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.interpreters import mlir
from jax.sharding import AxisType

import perfkit
import towers
from counting import counted, note_trace
from examples import assert_same
from perfkit.kernels import _attention
from processes import run
from tunables import activation, delayed

X = towers.inputs(0)


def step_with(activate):
    def step(model, optimizer, x):
        note_trace()
        loss, gradients = nnx.value_and_grad(lambda m: jnp.square(activate(activate(m(x))) - x).mean())(model)
        optimizer.update(model, gradients)
        return loss

    return step


def fresh():
    return towers.with_optimizer(towers.Tower(2))


@pytest.mark.slow
def test_tuning_leaves_parameters_optimizer_and_rng_streams_alone(capsys):
    step, ours, theirs = perfkit.compile(step_with(activation()), tune=True), fresh(), fresh()
    stock = nnx.jit(step_with(jnp.tanh))
    for index in range(2):
        assert_same(step(*ours, towers.inputs(index)), stock(*theirs, towers.inputs(index)))
    assert_same(nnx.state(ours), nnx.state(theirs))
    assert step.status().hyperparams == {"activate": {"method": "fast"}} and step.status().seconds["tune"] > 0
    assert capsys.readouterr().err.count("Tuning activate") == 1


@pytest.mark.slow
def test_a_functional_step_keeps_the_state_that_it_will_donate():
    def body(model, state, optimizer, x, key, slow=True):
        return towers.equinox_step(model, state, optimizer, delayed(x) if slow else x, key)

    step, arguments = perfkit.compile(body, tune=True, hyperparams={"slow": [True, False]}), (X, jax.random.key(0))
    assert_same(
        step(*towers.equinox_tower(2), *arguments)[-1], towers.equinox_step(*towers.equinox_tower(2), *arguments)[-1]
    )
    assert step.status().hyperparams == {"body": {"slow": False}}


@pytest.mark.slow
def test_without_tune_a_step_takes_the_default_and_then_the_record():
    activate = activation()
    first, second, third = (perfkit.compile(lambda x: activate(x)) for _ in range(3))
    assert first.precompile(X).hyperparams == {"activate": {"method": "slow"}}
    activate(X)
    status = second.precompile(X)
    assert status.hyperparams == {"activate": {"method": "fast"}} and "tuned settings of activate" in status.reason
    status = third.precompile(X)
    assert (status.traced, status.hyperparams) == (False, {"activate": {"method": "fast"}})


@pytest.mark.slow
def test_the_whole_step_overrules_the_call_alone():
    @perfkit.autotune(hyperparams={"late": ["first", "second"]})
    def pair(x, late="first"):
        return (delayed(x, 10_000), x) if late == "first" else (x, delayed(x, 60_000))

    (step := perfkit.compile(lambda x: pair(x)[0], tune=True))(X)
    assert step.status().hyperparams["pair"] == pair.optimal_hyperparams == {"late": "second"}


@pytest.mark.parametrize("candidates", [[True, False], [False]])
@pytest.mark.slow
def test_real_data_exposes_a_fault_that_made_up_data_hides(candidates):
    @perfkit.autotune(hyperparams={"masks": candidates})
    def masked(x, mask, masks=True):
        return jnp.where(mask, delayed(x), 0) if masks else x

    def body(x):
        return masked(x, x > 0)

    for step in perfkit.compile(body, tune=True), perfkit.compile(body), jax.jit(body):
        np.testing.assert_allclose(step(X), np.maximum(X, 0), atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_small_update_in_the_wrong_direction_is_caught(dtype):
    def body(weights, x, sign=1):
        gradient = jax.grad(lambda w: jnp.square(x.astype(dtype) @ w.astype(dtype)).mean())(weights["w"])
        return {"w": weights["w"] - 1e-4 * (delayed(gradient) if sign == 1 else -gradient)}

    step = perfkit.compile(body, tune=True, hyperparams={"sign": [1, -1]})
    assert step.precompile({"w": X[:8]}, X).hyperparams == {"body": {"sign": 1}}


def test_a_result_of_another_form_is_caught_and_a_passed_hyperparameter_is_left_alone():
    def body(x, name="a", scale=1):
        return {name: scale * (delayed(x) if name == "a" else x)}

    step = perfkit.compile(body, tune=True, hyperparams={"name": ["a", "b"], "scale": [1, 2]})
    np.testing.assert_allclose(step(X, scale=3)["a"], 3 * X, rtol=1e-6)
    assert step.status().hyperparams == {"body": {"name": "a"}}


@pytest.mark.slow
def test_the_steps_own_hyperparams_are_checked_unless_that_is_waived():
    def body(x, scale=1):
        return delayed(x) if scale == 1 else x * {"same": 1, "other": 2}[scale]

    def chosen(scales, **options):
        return (
            perfkit.compile(body, hyperparams={"scale": scales}, **options).precompile(X).hyperparams["body"]["scale"]
        )

    assert chosen([1, "same"]) == 1
    assert chosen([1, "other", "broken"], tune=True) == 1
    assert chosen([1, "other", "broken", "same"], tune=True) == "same"
    assert chosen([1, "other"], tune=True, check=False) == "other"
    only_the_default_works = perfkit.compile(body, hyperparams={"scale": ["other", "gone"]}, tune=True)
    np.testing.assert_allclose(only_the_default_works(X[:2]), X[:2])
    with pytest.raises(perfkit.TuningError, match=r"(?s)'lost'.*KeyError.*'gone'.*KeyError"):
        perfkit.compile(lambda x, scale: body(x, scale), hyperparams={"scale": ["lost", "gone"]}, tune=True)(X[:2])
    step = perfkit.compile(body, hyperparams={"scale": ["same"]})
    np.testing.assert_array_equal([step(X, "other"), step(X, scale="other")], [2 * X] * 2)
    np.testing.assert_allclose(jax.vmap(step)(X), X)


def test_a_new_candidate_races_only_the_incumbent():
    def body(x, turns=30_000):
        print(f"[{turns}]")
        return delayed(x, turns) if turns else x

    def traced(turns):
        with counted() as counts:
            perfkit.compile(body, tune=True, hyperparams={"turns": turns})(X)
        return set(counts["output"].split())

    assert [traced([30_000, 0]), traced([30_000, 0, 40_000])] == [{"[30000]", "[0]"}, {"[0]", "[40000]"}]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_adam_magnifying_rounding_disqualifies_no_kernel(dtype, capsys):
    layer = nnx.MultiHeadAttention(
        2, 8, decode=False, dtype=dtype, attention_fn=perfkit.kernels.nnx_attention, rngs=nnx.Rngs(0)
    )
    step = perfkit.compile(towers.step, tune=True)
    step(layer, nnx.Optimizer(layer, optax.adam(1e-2), wrt=nnx.Param), towers.inputs(0, 100)[None])
    table = capsys.readouterr().err
    assert "by attention" in table and "differs" not in table and "Error" not in table


@pytest.mark.slow
def test_when_every_candidate_of_a_kernel_fails_its_reference_serves(monkeypatch):
    def failing(*args, **kwargs):
        raise MemoryError("no room")

    monkeypatch.setattr(_attention, "_OPERATION", dataclasses.replace(_attention._OPERATION, fn=failing))
    x = X.reshape(1, 64, 2, 4)
    with pytest.warns(perfkit.TuningWarning, match=r"(?s)no room.*reference is used"):
        result = (step := perfkit.compile(lambda x: perfkit.kernels.attention(x, x, x), tune=True))(x)
    np.testing.assert_allclose(result, jax.nn.dot_product_attention(x, x, x), atol=1e-5)
    assert step.status().hyperparams == {"attention": {"implementation": "xla"}}


def test_nothing_over_the_budget_runs_or_wins():
    runs = []

    def body(x, size=1):
        jax.debug.callback(lambda: runs.append(size))
        return delayed(x) if size == 1 else x + 0 * jnp.sort(jnp.resize(x, size))[0]

    step = perfkit.compile(body, tune=True, memory_budget="100kB", hyperparams={"size": [1, 10**5]}, cache=False)
    step(X).block_until_ready()
    assert set(runs) == {1} and step.status().memory_bytes <= 100_000


@pytest.mark.slow
def test_a_leaner_candidate_serves_where_the_fastest_does_not_fit():
    @perfkit.autotune(hyperparams={"is_lean": [False, True]})
    def total(x, is_lean=False):
        return delayed(x, 100_000) if is_lean else x + 0 * jnp.cumsum(jnp.resize(x, 50_000))[:: 50_000 // 7].sum()

    (step := perfkit.compile(lambda x: total(x), tune=True, memory_budget="100kB"))(X)
    assert step.status().hyperparams == {"total": {"is_lean": True}}


@pytest.mark.slow
def test_time_chooses_among_the_remat_plans_that_fit(capsys):
    x, state, plain = (
        towers.inputs(0, 512),
        towers.with_optimizer(towers.Tower(4)),
        towers.with_optimizer(towers.Tower(4)),
    )
    budget = int(0.8 * perfkit.compile(towers.step).precompile(*state, x).memory_bytes)
    step = perfkit.compile(towers.step, tune=True, memory_budget=budget)
    assert_same(step(*state, x), nnx.jit(towers.step)(*plain, x))
    assert step.status().memory_bytes <= budget and "full for every block" in capsys.readouterr().err
    again = perfkit.compile(towers.step, tune=True, memory_budget=budget, verify="lowering").precompile(*state, x)
    assert again.remat == step.status().remat and capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::perfkit.TuningWarning")
def test_too_little_time_keeps_the_default_until_there_is_more():
    def body(x, turns=30_000):
        return delayed(x, turns) if turns else x

    def chosen(seconds):
        return perfkit.compile(body, tune=seconds, hyperparams={"turns": [30_000, 0]}).precompile(X).hyperparams

    assert [chosen(1e-6), chosen(600)] == [{"body": {"turns": 30_000}}, {"body": {"turns": 0}}]


@pytest.mark.slow
def test_abstract_arguments_are_tuned_on_made_up_values():
    step = perfkit.compile(step_with(activation()), tune=True)
    status = step.precompile(*nnx.eval_shape(fresh), jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert status.hyperparams == {"activate": {"method": "fast"}}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_on_a_mesh_a_kernel_is_shortlisted_on_one_devices_rows(kind, capsys):
    def loss(table, x, rate):
        return rate * perfkit.kernels.linear_cross_entropy(x, table, x.argmax(-1))

    mesh, table, x = jax.make_mesh((4,), ("data",), (kind,)), np.ones((2**14, 8), np.float32), towers.inputs(0, 512)
    step = perfkit.compile(jax.value_and_grad(loss), mesh=mesh, tune=True)
    result = step(perfkit.shard(table, mesh), perfkit.shard_batch(x, mesh), 2.0)
    assert result[0] == pytest.approx(2 * np.log(2**14), rel=1e-5)
    assert "Tuning linear_cross_entropy(float32[128,8]" in (err := capsys.readouterr().err) and "Error" not in err


@pytest.mark.slow
def test_a_failing_default_costs_one_search_and_a_resumed_run_tunes_nothing(tmp_path):
    cold, warm = (run("tuned.py", tmp_path / "run", PERFKIT_CACHE_DIR=tmp_path / name) for name in "ab")
    stranger = run("tuned.py", tmp_path / "run", PERFKIT_CACHE_DIR=tmp_path / "c", PERFKIT_SIGNING_KEY="another")
    assert cold["stderr"].count("Tuning activate(float32[64,8])") == 1 and "'method': 'fast'" in cold["chosen"]
    assert cold["chosen"] == warm["chosen"] == stranger["chosen"] and warm["is_finite"]
    assert (warm["traces"], warm["compiles"], stranger["traces"], stranger["compiles"]) == (0, 0, 1, 1)
    assert "Tuning" not in warm["stderr"] + stranger["stderr"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tune": 0}, "tune=0"), ({"tune": "yes"}, "tune='yes'"), ({"hyperparams": {"size": [1]}}, "step takes model")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        perfkit.compile(towers.step, **options)


@pytest.mark.filterwarnings("ignore:.*will be traced again at every start")
@pytest.mark.parametrize(
    ("wrap", "traced_with"), [(perfkit.compile, {False}), (perfkit.ejit, {False, True})], ids=["compile", "ejit"]
)
def test_a_tunable_call_in_a_lowering_rule_belongs_to_the_step(wrap, traced_with):
    seen = set()

    @perfkit.autotune(hyperparams={"by_sum": [False, True]})
    def double(x, by_sum=False):
        seen.add(by_sum)
        return x + x if by_sum else 2 * x

    primitive = jax.extend.core.Primitive("double")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(double, multiple_results=False))
    step = wrap(lambda x: primitive.bind(x))
    assert step(jnp.ones(2)).tolist() == [2, 2]
    assert seen == traced_with
    assert list(step.status().hyperparams) == ["double"]
