import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import perfkit
import towers
from examples import Net, assert_same, batch, equinox_loss, equinox_state

X = batch(0, 16)


def linear():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


def squared(model, x):
    return jnp.square(model(x) - x).mean()


@pytest.mark.parametrize("count", [1, 4])
def test_the_gradient_is_the_full_batchs(count):
    assert_same(
        perfkit.value_and_grad(squared, microbatches=count)(linear(), X), nnx.value_and_grad(squared)(linear(), X)
    )
    model = equinox_state()[0]
    ours = eqx.filter_jit(perfkit.value_and_grad(equinox_loss, microbatches=count))
    assert_same(ours(model, X), eqx.filter_value_and_grad(equinox_loss)(model, X))


def test_a_masked_mean_is_weighted_even_where_a_microbatch_is_empty():
    def loss(weights, x, mask, *, scale):
        return scale * (jnp.square(x @ weights["w"]).sum(-1) * mask).sum() / mask.sum()

    weights, mask = {"w": jnp.ones((4, 3)), "name": "w"}, np.repeat([1, 0, 1, 0, 0, 0, 1, 1], 2).astype(np.float32)
    expected = eqx.filter_value_and_grad(loss)(weights, X, mask, scale=2)
    for weight in lambda x, mask: mask.sum(), lambda pair: pair[1].sum():
        ours = perfkit.value_and_grad(loss, microbatches=4, batch_argnums=(1, 2), weight=weight)
        assert_same(ours(weights, X, mask, scale=2), expected)


@pytest.mark.slow
def test_nnx_state_and_rng_pass_from_one_microbatch_to_the_next():
    def loss(model, noise, x):
        y = model(x) + jax.random.normal(noise(), x.shape)
        return jnp.square(y).mean(), {"y": y, "tag": "text"}

    ours, theirs = (Net(), nnx.Rngs(1)), (Net(), nnx.Rngs(1))
    (value, aux), gradients = perfkit.compile(perfkit.value_and_grad(loss, microbatches=4, has_aux=True))(*ours, X)
    results = [nnx.value_and_grad(loss, has_aux=True)(*theirs, part) for part in np.split(X, 4)]
    expected = jax.tree.map(lambda *parts: sum(parts) / 4, *[(loss, grads) for (loss, _), grads in results])
    assert_same((value, gradients), expected)
    assert_same(aux, {"y": jnp.stack([aux["y"] for (_, aux), _ in results]), "tag": "text"})
    assert_same(nnx.state(ours), nnx.state(theirs))


def test_a_variable_that_is_also_returned_and_one_that_is_created():
    def loss(model, x):
        model.count[...] += x.sum()
        model.last = nnx.Intermediate(x)
        return squared(model, x), model.count[...]

    model = linear()
    model.count = nnx.Variable(0.0)
    (_, counts), _ = perfkit.value_and_grad(loss, microbatches=2, has_aux=True)(model, X)
    assert_same([counts, model.count[...], model.last[...]], [np.array([X[:8].sum(), X.sum()]), X.sum(), X[8:]])


@pytest.mark.slow
def test_equinox_state_is_threaded_and_stacked():
    (model, state, _), key, x = towers.equinox_tower(1), jax.random.key(0), towers.inputs(0, 8)
    (_, states), _ = perfkit.value_and_grad(towers.equinox_loss, microbatches=2, has_aux=True)(model, state, key, x)
    for part in np.split(x, 2):
        _, state = towers.equinox_loss(model, state, key, part)
    assert_same(jax.tree.map(lambda stack: stack[-1], states), state)


def test_wrt_selects_what_is_differentiated():
    gradients = perfkit.value_and_grad(squared, microbatches=2, wrt=nnx.PathContains("bias"))(linear(), X)[1]
    assert list(gradients) == ["bias"]
    gradients = perfkit.value_and_grad(equinox_loss, microbatches=2, wrt=lambda a: a.ndim == 1)(equinox_state()[0], X)[
        1
    ]
    assert gradients.layers[0].weight is None and gradients.layers[0].bias.shape == (8,)


def test_bfloat16_gradients_are_summed_in_float32():
    ours = perfkit.value_and_grad(lambda w, x: (w * x).mean(), microbatches=1024)
    gradient = ours(jnp.ones((), jnp.bfloat16), jnp.ones(1024, jnp.bfloat16))[1]
    assert (gradient.dtype, float(gradient)) == (jnp.bfloat16, 1.0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.slow
def test_each_microbatch_is_spread_over_the_mesh(kind, count):
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (kind, kind))
    compiled = perfkit.compile(perfkit.value_and_grad(squared, microbatches=count), mesh=mesh)
    arguments = perfkit.shard(linear(), mesh), perfkit.shard_batch(batch(0, 48), mesh, P(("data", "fsdp")))
    assert_same(compiled(*arguments), nnx.value_and_grad(squared)(linear(), batch(0, 48)))
    assert "Auto" not in compiled.status().reason
    assert count == 8 or "f32[6,4]" in compiled.lower(*arguments).compile().as_text()


def test_microbatches_within_shard_map():
    def body(model, x):
        return perfkit.value_and_grad(lambda m, x: jax.lax.pmean(squared(m, x), "x"), microbatches=2)(model, x)

    mesh = perfkit.DistributedUtils.create_mesh((4,), ("x",))
    mapped = perfkit.shard_map(body, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    assert_same(perfkit.compile(mapped, mesh=mesh)(linear(), X), nnx.value_and_grad(squared)(linear(), X))


@pytest.mark.slow
def test_microbatches_save_memory():
    def figure(count):
        loss = perfkit.value_and_grad(squared, microbatches=count)
        return perfkit.compile(loss).precompile(towers.Tower(), towers.inputs(0, 4096)).memory_bytes

    assert figure(8) < figure(1) / 3


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"microbatches": 3}, X, "x has 16 rows, which do not divide into 3"),
        ({"microbatches": 2}, {"a": X, "b": X[:4]}, r"x\['a'\] has 16 rows, but x\['b'\] has 4"),
        ({"microbatches": 0}, X, "positive integer"),
        ({"microbatches": 2, "batch_argnums": 0}, X, "after the model"),
        ({"microbatches": 2, "weight": lambda x: x}, X, "one number"),
        ({"has_aux": True}, X, r"\(loss, aux\)"),
    ],
)
def test_bad_input_is_named(options, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        perfkit.value_and_grad(squared, **options)(linear(), x)


def test_an_argument_that_looks_like_the_batch_but_is_not_split():
    def loss(w, x, y):
        return jnp.square(x * w - y).mean()

    with pytest.raises(ValueError, match="x has as many rows"):
        perfkit.value_and_grad(loss, microbatches=4)(jnp.ones(()), jnp.ones(4), jnp.ones(4))


def test_a_filter_that_selects_nothing():
    with pytest.raises(ValueError, match="no variable to differentiate"):
        perfkit.value_and_grad(lambda m, x: m(x).sum(), wrt=nnx.Cache)(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2))
