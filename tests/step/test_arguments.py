import copy
import dataclasses
import enum
import functools
import inspect
import threading
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import examples
import perfkit
from counting import counted, note_trace
from examples import assert_same, batch


@pytest.mark.parametrize(("style", "jit"), [("equinox", eqx.filter_jit), ("linen", jax.jit), ("weak", jax.jit)])
@pytest.mark.slow
def test_functional_training_matches_the_frameworks_jit(style, jit):
    init, body = examples.STYLES[style]

    def train(step):
        state, losses = init(), []
        for index in range(3):
            state, loss = examples.advance(step, state, index)
            losses.append(jnp.asarray(loss))
        return state, losses

    assert_same(train(perfkit.compile(body)), train(jit(body)))


def test_equinox_state_dropout_and_wrappers_match_filter_jit():
    class Net(eqx.Module):
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout

        def __call__(self, x, state, key):
            x, state = self.norm(x, state)
            return self.dropout(x, key=key), state

    def forward(model, state, x, key):
        mapped = jax.vmap(model.__call__, (0, None, None), (0, None), axis_name="rows")
        return *mapped(x, state, key), model, eqx.filter_vmap(model.dropout)

    make = eqx.nn.make_with_state(lambda: Net(eqx.nn.BatchNorm(4, "rows", mode="batch"), eqx.nn.Dropout(0.5)))
    step, (model, state) = perfkit.compile(forward), make()
    for variant in model, eqx.nn.inference_mode(model), model:
        actual = step(variant, state, batch(), jax.random.key(0))
        expected = eqx.filter_jit(forward)(variant, state, batch(), jax.random.key(0))
        assert_same(actual, expected)
        assert jax.tree.structure(actual[:3]) == jax.tree.structure(expected[:3])


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    power: int


def test_numbers_are_traced_and_other_plain_values_are_static():
    @perfkit.compile
    def step(x, number, *, negate, name, function, mode, frozen):
        note_trace()
        x = function(x + number if mode is Mode.ADD else x * number) ** frozen.power
        return {"value": -x if negate else x, "name": name.upper(), "number": 2}

    statics = {"negate": True, "name": "a", "function": jnp.abs, "mode": Mode.ADD, "frozen": Frozen(2)}
    first = step(1.0, 2.0, **statics)
    with counted() as counts:
        results = [first, step(1.0, 3.0, **statics)]
    assert ([result["value"] for result in results], counts["traces"], len(step.history())) == ([-9, -16], 0, 1)
    assert results[0]["name"] == "A" and isinstance(results[0]["number"], jax.Array)
    assert step(1.0, 2.0, **{**statics, "negate": False, "mode": Mode.MULTIPLY, "frozen": Frozen(3)})["value"] == 8


def test_static_arguments_by_position_or_name_tell_types_apart():
    step = perfkit.compile(lambda x, factor: x * factor[0], static_argnames="factor")
    x = jnp.ones((), jnp.int32)
    assert [step(x, (1,)).dtype, step(x, (1.0,)).dtype, step(x, factor=(1,)).dtype] == ["int32", "float32", "int32"]
    assert perfkit.compile(lambda x, n: jnp.zeros(n), static_argnums=-1)(0, 3).shape == (3,)


def test_weak_types_give_jits_result_dtypes():
    times, half = perfkit.compile(jnp.multiply), jnp.ones(2, jnp.float16)
    for factor in 2.0, jnp.float32(2), jnp.asarray(2.0), np.float64(2), 2.0:
        expected = jax.jit(jnp.multiply)(half, factor)
        assert times(half, factor).dtype == expected.dtype
    assert times(2.0, 2.0).weak_type


def test_placement_follows_jit():
    double, x, devices = perfkit.compile(lambda x: x * 2), jnp.ones(4), jax.devices()
    assert not double(x).committed
    double(jax.device_put(x, devices[0])), double(np.ones(4, np.float32))
    assert len(double.history()) == 1
    assert double(jax.device_put(x, devices[2])).devices() == {devices[2]}
    with jax.default_device(devices[1]):
        assert double(x).devices() == {devices[1]}
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices)[::-1], "x"), jax.P("x"))
    assert double(jax.device_put(x, sharding)).sharding.is_equivalent_to(sharding, 1)


def test_jax_settings_take_effect_between_calls():
    step = perfkit.compile(lambda x: x + jnp.zeros(()))
    assert step(1.0).dtype == jnp.float32
    with jax.enable_x64(True):
        assert step(1.0).dtype == jnp.float64
    assert "jax_enable_x64" in step.status().reason


def test_it_behaves_as_jit_under_transformations_and_debugging():
    cube = perfkit.compile(lambda x: x**3, compiler_options={"xla_embed_ir_in_executable": True})
    assert (cube(2.0), jax.grad(cube)(2.0), jax.jit(cube)(2.0)) == (8, 12, 8)
    assert jax.vmap(cube)(jnp.arange(3.0)).tolist() == [0, 1, 8]
    with jax.disable_jit():
        assert perfkit.compile(lambda x: x if x > 0 else -x)(jnp.asarray(-2.0)) == 2
    log = perfkit.compile(jnp.log)
    assert np.isnan(log(-1.0))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        log(-1.0)


class Metrics(NamedTuple):
    loss: jax.Array
    tags: tuple


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Report:
    metrics: Metrics
    title: str = dataclasses.field(metadata={"static": True})


def test_results_keep_their_containers_without_a_trace():
    def report(x, earlier):
        return [Report(Metrics(x, ("a", None, True, jnp.float16, Mode.ADD)), earlier.title + "!"), {1: (), 2: earlier}]

    earlier = Report(Metrics(jnp.ones(1), ()), "hello")
    first, second = perfkit.compile(report), perfkit.compile(report)
    results = [step(jnp.ones(1), earlier) for step in (first, second, second)]
    assert results == [report(jnp.ones(1), earlier)] * 3
    assert not second.status().traced


def test_a_result_with_static_shapes_and_structures_needs_no_trace():
    title = jax.ShapeDtypeStruct((2, 3), jnp.bfloat16), jax.tree.structure({"a": [0, None]})
    for is_traced in True, False:
        step = perfkit.compile(lambda x: Report(x, (jax.ShapeDtypeStruct((2, 3), "bfloat16"), title[1])))
        assert step(1.0).title == title and step.status().traced == is_traced


def test_a_result_that_only_a_trace_can_make_is_traced_and_not_compiled():
    def make(x):
        return x, lambda: 7

    for source in "compiled", "memory":
        step = perfkit.compile(make)
        assert step(1.0)[1]() == 7
        assert (step.status().traced, step.status().source) == (True, source)
    assert "only tracing can make" in step.status().reason


def test_precompile_takes_abstract_state_and_runs_nothing():
    step = perfkit.compile(examples.nnx_step)
    assert step.status() is None
    status = step.precompile(*nnx.eval_shape(examples.nnx_state), jax.ShapeDtypeStruct((6, 4), jnp.float32))
    assert (status.source, status.traced) == ("compiled", True) and status.memory_bytes > 0
    assert {"trace", "lower", "compile"} <= set(status.seconds)
    model, optimizer = examples.nnx_state()
    with counted() as counts:
        step.precompile(model, optimizer, batch())
        untouched = np.asarray(optimizer.step.get_raw_value()).copy()
        step(model, optimizer, batch())
    assert (untouched, optimizer.step[...], counts["traces"], counts["compiles"]) == (0, 1, 0, 0)


def test_lower_gives_jaxs_stages_which_take_the_original_arguments():
    def bump(model, by, times):
        model.first.kernel[...] += by * times
        return model.first.kernel[...].sum()

    model = examples.Net()
    expected = model.first.kernel[...].sum() + 16 * 6
    lowered = perfkit.compile(bump, static_argnums=2).lower(model, 2.0, 3)
    compiled = lowered.compile()
    assert isinstance(lowered, jax.stages.Lowered) and "jit_bump" in lowered.as_text()
    assert compiled.memory_analysis().argument_size_in_bytes > 0
    assert compiled(model, 2.0) == pytest.approx(expected) == model.first.kernel[...].sum()
    with pytest.raises(TypeError, match="lowered for other"):
        compiled(model, jnp.ones(4))


def test_repeated_recompiles_warn_once_and_name_the_argument():
    step = perfkit.compile(lambda weights, batch: weights * batch["x"].sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(1, 8):
            step(1.0, {"x": np.ones(length, np.float32)})
    assert [(warning.category, warning.filename) for warning in caught] == [(perfkit.RecompileWarning, __file__)]
    assert "batch['x']" in str(caught[0].message)
    assert step.status().reason == "batch['x'] changed from float32[6] to float32[7]"


def test_precompiled_variants_do_not_warn():
    step = perfkit.compile(jnp.sum)
    for length in range(1, 6):
        step.precompile(np.ones(length))
    assert [step(np.ones(length)) for length in range(1, 6)] == [1, 2, 3, 4, 5]


def test_threads_that_call_together_trace_once():
    step, x, results = perfkit.compile(lambda x: (note_trace(), x + 1)[1]), jnp.ones(2), []
    threads = [threading.Thread(target=lambda: results.append(step(x))) for _ in range(4)]
    with counted() as counts:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (counts["traces"], counts["compiles"], np.sum(results)) == (1, 1, 16)


def test_the_wrapper_looks_like_the_function():
    @perfkit.compile(donate="none")
    def step(x, scale=2.0):
        """Scales."""
        return x * scale

    assert (step.__name__, step.__doc__, str(inspect.signature(step))) == ("step", "Scales.", "(x, scale=2.0)")
    assert copy.deepcopy(step)(2.0) == 4
    assert perfkit.compile(functools.partial(jnp.add, 1))(2) == 3


def test_methods_of_equinox_modules_and_plain_classes():
    class Scaler(eqx.Module):
        weight: jax.Array

        @perfkit.compile
        def scale(self, x):
            return x * self.weight

        def shift(self, x):
            return x + self.weight

    class Trainer:
        def __init__(self, rate):
            self.rate = rate

        @perfkit.compile
        def scale(self, x):
            return x * self.rate

    assert [Scaler(jnp.asarray(weight)).scale(2.0) for weight in (2.0, 3.0)] == [4, 6]
    assert len(Scaler.scale.history()) == 1
    assert perfkit.compile(Scaler(jnp.asarray(2.0)).shift)(1.0) == 3
    assert [Trainer(rate).scale(2.0) for rate in (2, 3)] == [4, 6]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"donate": "some"}, ValueError, "'auto' or 'none' or 'all'"),
        ({"verify": True}, ValueError, "'guards' or 'lowering'"),
        ({"cache": "/tmp"}, ValueError, "cache='/tmp'"),
        ({"static_argnums": 5}, ValueError, "static_argnums has 5"),
        ({"static_argnums": "x"}, TypeError, "must be an int"),
        ({"donate_argnames": ["z"]}, ValueError, "'z'.*takes x, y"),
        ({"static_argnames": "x", "donate_argnums": 0}, ValueError, "both static and donated"),
        ({"compiler_options": ["fast"]}, TypeError, "compiler_options"),
        ({"no_such_option": 1}, TypeError, "no_such_option"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        perfkit.compile(lambda x, y: x, **options)


@pytest.mark.parametrize("value", [object(), {1, 2}, np.array(["text"]), 2**80, jax.ShapeDtypeStruct((), jnp.int32)])
def test_an_unsupported_argument_is_named_and_the_state_is_intact(value):
    model, optimizer = examples.nnx_state()
    step = perfkit.compile(lambda model, optimizer, batch: examples.nnx_step(model, optimizer, batch["x"]))
    with pytest.raises(TypeError, match=r"batch\['odd'\]"):
        step(model, optimizer, {"x": batch(), "odd": value})
    assert optimizer.step[...] == 0


@pytest.mark.parametrize(
    "hide", [lambda net: net.__call__, Frozen, lambda net: functools.partial(examples.nnx_eval, net)]
)
def test_a_model_inside_a_static_argument_is_refused_rather_than_frozen(hide):
    with pytest.raises(TypeError, match="could change between calls unseen"):
        perfkit.compile(lambda hidden, x: x)(hide(examples.Net()), 1.0)


@pytest.mark.parametrize("where", ["step", "custom_jvp", "microbatch"])
def test_a_type_that_needs_a_local_x64_is_never_truncated(where):
    def noisy(x):
        with jax.enable_x64(True):
            return x + jax.random.bits(jax.random.key(0), x.shape, jnp.uint64).astype(jnp.float32)

    with_rule = jax.custom_jvp(noisy)
    with_rule.defjvp(lambda primals, tangents: (noisy(*primals), *tangents))
    gradient = perfkit.value_and_grad(lambda w, x: noisy(w * x).mean(), microbatches=2)
    step = {"step": noisy, "custom_jvp": with_rule, "microbatch": lambda x: gradient(x[0], x)}[where]
    with warnings.catch_warnings(), pytest.raises(TypeError, match=r"random_bits at .*uint64.*uint32.*enable_x64"):
        warnings.simplefilter("ignore")  # JAX warns of the truncation.
        perfkit.compile(step)(jnp.ones(4))
