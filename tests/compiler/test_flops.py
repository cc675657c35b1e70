"""`Status.flops` beside the textbook's count."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import perfkit
import watched
from perfkit.step import engine_of, program_of

X = jnp.ones((8, 16))
W = jnp.ones((16, 16))
MATMUL = 2 * 8 * 16 * 16
ALL = {"fuse": True, "roll": True, "remat": "full", "precision": "bfloat16"}


def flops(function, *args, **options):
    """Without compiling."""
    engine, _ = engine_of(perfkit.compile(function, **options))
    return program_of(engine, engine.flatten(args, {}))[0].program.work.flops


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, *({name: value} for name, value in ALL.items()), ALL], ids=str)
@pytest.mark.parametrize(("model", "expected"), [("nnx_gpt", watched.GPT_FLOPS), ("resnet", watched.RESNET_FLOPS)])
def test_no_option_changes_the_count(model, expected, options):
    step, args = getattr(watched, model)()
    assert flops(step, *args, **options) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (watched.equinox_gpt, ALL),
        (watched.linen_gpt, ALL),
        (lambda: watched.nnx_gpt(optax.contrib.muon(0.1)), {}),
        (lambda: watched.nnx_gpt(attention=perfkit.kernels.attention), {"remat": "dots"}),
    ],
    ids=["equinox", "linen", "muon", "kernel"],
)
def test_nor_does_the_framework_the_optimizer_or_a_kernel(model, options):
    step, args = model()
    assert flops(step, *args, **options) == watched.GPT_FLOPS


def counted_while(x):
    return lax.while_loop(lambda state: state[0] < 7, lambda state: (state[0] + 2, state[1] @ W), (1, x))


@pytest.mark.parametrize(
    ("function", "matmuls"),
    [
        (jnp.sin, 0),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 5, lambda _, x: x @ W, x), x), 15),
        (counted_while, 3),
        (lambda x: lax.while_loop(lambda s: s[0] < 4, lambda s: (1 + s[0], s[1] @ W), (0.0, x)), 4),
        (lambda x: jnp.linalg.solve(W, x.T), 0),
        (optax.microbatch(lambda x: (x @ W).sum(), argnums=0, microbatch_size=4), 1),
        (lambda x: lax.while_loop(lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] @ W), (7, x)), 7),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ W, x), 1),
        (lambda x: lax.cond(x[0, 0] > 0, lambda: x @ W @ W, lambda: x @ W), 2),
        (lambda x: jax.vmap(lambda x: x @ W)(jnp.stack([x] * 4)), 4),
        (jax.grad(lambda x: jnp.tanh(x @ W).sum()), 2),
        (
            jax.value_and_grad(
                jax.checkpoint(lambda x: jnp.tanh(jax.checkpoint(lambda x: jnp.tanh(x @ W))(x) @ W).sum())
            ),
            4,
        ),
        (lambda x: lax.ragged_dot(x, jnp.stack([W] * 4), jnp.full(4, 2)), 1),
    ],
)
def test_control_flow(function, matmuls):
    assert flops(function, X) == matmuls * MATMUL


@pytest.mark.parametrize("by", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_fused_attention_counts_only_the_gradients_that_are_taken(by):
    gradient = jax.grad(lambda *arrays: jnp.square(jax.nn.dot_product_attention(*arrays)).sum(), by)
    arrays = [jnp.ones((1, 512, 2, 8))] * 3
    assert flops(gradient, *arrays, fuse=True) == flops(gradient, *arrays)


def test_a_gradient_that_optax_takes_in_a_loop_is_the_models():
    gradient = optax.microbatch(jax.grad(lambda w, x: jnp.square(x @ w).sum()), argnums=1, microbatch_size=4)
    assert flops(gradient, W, X) == 2 * MATMUL


def test_all_devices_count():
    mesh = perfkit.DistributedUtils.create_mesh((2, 2), ("data", "model"))
    split = jax.shard_map(lambda x: x @ W, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    status = perfkit.compile(split, mesh=mesh).precompile(perfkit.shard_batch(X, mesh))
    assert (status.flops, status.device_count, status.device_kind) == (MATMUL, 4, "cpu")


@pytest.mark.parametrize("reduce", [jnp.mean, lambda y: jnp.sqrt(jnp.mean(y))], ids=["mean", "two passes"])
def test_microbatches_count_as_the_whole_batch(reduce):
    gradient = perfkit.value_and_grad(lambda w, x: reduce(jnp.square(x @ w)), microbatches=4)
    assert flops(gradient, W, X) == 2 * MATMUL


@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_kernel(reduction, wrap):
    def loss_of(arrays):
        labels = jnp.zeros(8, int)
        return perfkit.kernels.linear_cross_entropy(*arrays, labels, chunk_size=2, reduction=reduction).sum()

    assert flops(jax.value_and_grad(wrap(loss_of)), (X, W)) == 3 * MATMUL


@pytest.mark.parametrize(
    ("side", "options", "positions"),
    [
        (8, {"padding": "VALID"}, 6 * 6),
        (8, {"window_strides": (2, 2)}, 4 * 4),
        (8, {"rhs_dilation": (2, 2)}, 8 * 8),
        (8, {"feature_group_count": 4}, 8 * 8),
        (8, {"lhs_dilation": (2, 2), "padding": [(2, 1)] * 2}, 8 * 8),
        (2, {}, 2 * 2),
        (8, {"padding": [(2, 2)] * 2}, 10 * 10),
    ],
    ids=str,
)
def test_each_gradient_of_a_convolution_costs_what_it_does(side, options, positions):
    kernel = jnp.ones((8, 4 // options.get("feature_group_count", 1), 3, 3))
    options = {"window_strides": (1, 1), "padding": "SAME", **options}
    gradient = jax.value_and_grad(lambda arrays: lax.conv_general_dilated(*arrays, **options).sum())
    assert flops(gradient, (jnp.ones((5, 4, side, side)), kernel)) == 3 * 2 * 5 * positions * kernel.size


def layer(x, w):
    return x @ w


@pytest.mark.parametrize("wrap", [perfkit.compile, perfkit.ejit])
def test_a_step_that_is_not_traced_has_its_count(wrap):
    arrays = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    statuses = [wrap(layer).precompile(*arrays) for _ in range(2)]
    assert [(status.traced, status.flops, status.matmul_dtype) for status in statuses] == [
        (True, MATMUL, "bfloat16"),
        (False, MATMUL, "bfloat16"),
    ]
