"""Microbatches on a mesh: the results are those on one device, and the devices exchange no more than they must."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import perfkit

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
PARAMS = {"w": RANDOM.normal(size=(24, 40)).astype(np.float32) / 5}
X = RANDOM.normal(size=(32, 24)).astype(np.float32)
ONCE, EVERY_TURN, MOVING = "once", "every turn", "moving rows"


def hidden(params, x):
    return jnp.tanh(x @ params["w"])


def plain(params, x):
    return hidden(params, x).mean(), ()


def masked(params, x):
    mask = x[:, 0] > 0
    loss = (hidden(params, x).sum(-1) * mask).sum() / mask.sum()
    return loss, {"perplexity": jnp.exp(loss), "count": mask.sum()}


def with_metrics(params, x):
    h = hidden(params, x)
    return h.mean(), (h[:, 0].mean(), h.max(), params["w"].sum())


def with_rows(params, x):
    h = hidden(params, x)
    return h.mean(), h[:, :3].T


def variance(params, x):
    return hidden(params, x)[:, 0].var(), ()


def by_position(params, x):
    return (hidden(params, x).sum(-1) * jnp.arange(len(x))).mean(), ()


def constrained(params, x):
    h = jax.lax.with_sharding_constraint(hidden(params, x), P("data")) if has_mesh() else hidden(params, x)
    return h.mean(), h[:, 0]


def normalized(params, x):
    h = hidden(params, x)
    return (jnp.square((h - h.mean(0)) @ params["w"].T)).mean(), ()


def in_groups(params, x):
    return jnp.square(hidden(params, x).reshape(-1, 8, 40).sum(1)).mean(), ()


def kernels(params, x):
    h = x.reshape(-1, 3, 1, 8)
    h = perfkit.kernels.attention(h, h, h, implementation="blockwise").reshape(x.shape)
    return perfkit.kernels.linear_cross_entropy(h, params["w"].T, (x[:, 0] > 0).astype(int), chunk_size=2), ()


def convolved(params, x):
    return jnp.tanh(jax.lax.conv(x[:, :, None], params["w"].T[:, :, None], (1,), "VALID")).mean(), ()


def in_pairs(params, x):
    h = hidden(params, x)
    return (h[::8] * h[4::8]).mean(), ()


def iterated(params, x):
    x = jax.lax.while_loop(lambda x: abs(x).max() > 1, lambda x: 0.9 * x, x)
    return hidden(params, x).mean(), ()


def without_first(params, x):
    return hidden(params, x).at[0].set(0).mean(), ()


def by_labels(params, x):
    return hidden(params, x)[jnp.arange(len(x)), (x[:, 0] > 0).astype(int)].mean(), ()


def with_size(params, x):
    return hidden(params, x).mean(), len(x)


def with_positions(params, x):
    return hidden(params, x).mean(), jnp.arange(len(x))


def with_sorted_rows(params, x):
    h = hidden(params, x)
    return h.mean(), jnp.sort(h[:, 0])


def by_size(params, x):
    h = hidden(params, x)
    return (jnp.sin(h) if len(x) > 8 else jnp.cos(h)).mean(), ()


def by_size_in_a_loop(params, x):
    h = jax.lax.fori_loop(0, 2, lambda _, h: jnp.where(h > 2 / len(h), h, -h), hidden(params, x))
    return h.mean(), ()


def with_backward_rule(rule):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, g: (rule(g),))
    return lambda params, x: (jnp.square(identity(hidden(params, x))).mean(), ())


def with_neighbours(params, x):
    h = hidden(params, x)
    return (h * h[jnp.arange(len(x)) ^ 5]).mean(), ()


def has_mesh():
    return not jax.sharding.get_abstract_mesh().empty


def traffic(step, *arguments):
    text = step.lower(*arguments).compile().as_text()
    loops = text.partition("\nENTRY ")[0]
    if re.search(r"f32\[[\d,]*24\]\S* (all-to-all|all-gather|collective-permute)|all-to-all\(", text):
        return MOVING
    return EVERY_TURN if re.search(r"f32\[(1,)?(24,\d\d|\d\d,24)(,1)?\].* all-reduce", loops) else ONCE


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


def check(loss, mesh, rules=None, spec=None):
    gradient = perfkit.value_and_grad(loss, microbatches=2, has_aux=True)
    step = perfkit.compile(gradient, mesh=mesh)
    arguments = perfkit.shard(PARAMS, mesh, rules), perfkit.shard_batch(X, mesh, spec)
    assert_same(step(*arguments), jax.jit(gradient)(PARAMS, X))
    return traffic(step, *arguments)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        *[(loss, ONCE) for loss in (plain, masked, with_metrics, with_rows, variance, by_position, kernels)],
        (constrained, EVERY_TURN),
        (convolved, EVERY_TURN),
        (with_size, EVERY_TURN),
        (by_labels, ONCE),
        (without_first, MOVING),
        *[(loss, MOVING) for loss in (normalized, in_groups, in_pairs, iterated, with_positions, with_sorted_rows)],
    ],
)
def test_rows_stay_and_the_gradient_is_reduced_once_where_no_result_can_tell(loss, expected):
    assert check(loss, perfkit.DistributedUtils.create_mesh((4,), ("data",))) == expected


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (by_size, EVERY_TURN),
        (by_size_in_a_loop, EVERY_TURN),
        (with_backward_rule(lambda g: g / len(g) * 100), EVERY_TURN),
        (with_backward_rule(lambda g: g - g.mean(0)), MOVING),
        (with_backward_rule(lambda g: g[::-1]), MOVING),
        (with_backward_rule(lambda g: g - g.mean(1, keepdims=True)), ONCE),
        (with_neighbours, MOVING),
    ],
)
def test_rows_are_regrouped_only_where_that_is_shown_to_change_nothing(loss, expected):
    assert check(loss, perfkit.DistributedUtils.create_mesh((4,), ("data",))) == expected


def test_a_stride_that_does_not_divide_a_microbatch_is_refused():
    with pytest.raises(ValueError, match="stride that does not divide a microbatch"):
        perfkit.value_and_grad(in_pairs, microbatches=8, has_aux=True)(PARAMS, X)


@pytest.mark.parametrize("loss", [masked, with_rows])
def test_on_explicit_axes_too(loss):
    assert check(loss, jax.make_mesh((4,), ("data",), (AxisType.Explicit,))) == ONCE


def test_beside_a_model_axis_too():
    mesh = perfkit.DistributedUtils.create_mesh((2, 2), ("model", "data"))
    assert check(masked, mesh, [("w", P(None, "model"))], P("data")) == ONCE


@pytest.mark.parametrize("loss", [masked, with_rows, by_position])
def test_no_device_keeps_a_whole_gradient_of_weights_that_are_split_like_the_batch(loss):
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
    check(loss, mesh, [("w", P("data"))])
    step = perfkit.compile(perfkit.value_and_grad(loss, microbatches=2, has_aux=True), mesh=mesh)
    text = step.lower(perfkit.shard(PARAMS, mesh, [("w", P("data"))]), perfkit.shard_batch(X, mesh)).as_text()
    assert "4x24x40" not in text


def test_every_row_gets_its_own_dropout_and_the_stream_counts_microbatches():
    def loss(model, x):
        dropped = model.layers[1](jnp.ones_like(model.layers[0](x)))
        return (dropped * model.layers[0](x)).mean(), dropped

    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
    rngs = nnx.Rngs(0)
    model = perfkit.shard(nnx.Sequential(nnx.Linear(24, 40, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)), mesh)
    step = perfkit.compile(perfkit.value_and_grad(loss, microbatches=2, has_aux=True), mesh=mesh)
    batch = perfkit.shard_batch(X, mesh)
    masks = np.concatenate([np.reshape(step(model, batch)[0][1], (32, 40)) for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 64
    assert model.layers[1].rngs.count[...] == 4
    assert traffic(step, model, batch) == ONCE


def test_an_equinox_model_with_an_embedding_exchanges_nothing_in_the_loop():
    def loss(model, tokens):
        logits = jax.vmap(lambda row: jax.vmap(model[1])(jax.vmap(model[0])(row)))(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    key = jax.random.key(0)
    model = [eqx.nn.Embedding(10, 6, key=key), eqx.nn.Linear(6, 10, key=key)]
    tokens = RANDOM.integers(10, size=(16, 5), dtype=np.int32)
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
    step = perfkit.compile(perfkit.value_and_grad(loss, microbatches=2), mesh=mesh)
    arguments = perfkit.shard(model, mesh), perfkit.shard_batch(tokens, mesh)
    assert_same(step(*arguments), eqx.filter_value_and_grad(loss)(model, tokens))
    loops = step.lower(*arguments).compile().as_text().partition("\nENTRY ")[0]
    assert not re.findall(r" (all-\w+|all-to-all|collective-permute)\(", loops)
