"""`precision="bfloat16"` narrows the model's matmuls, forward and backward, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perfkit
from perfkit.compiler import _devices
from perfkit.compiler.fuse import _pass

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(256, 16)).astype(np.float32)
W = RANDOM.normal(size=(16, 16)).astype(np.float32) / 4


def narrowed(step):
    return perfkit.compile(step, precision="bfloat16")


def operand_types(step, *args):
    """For each matmul and convolution of the lowered step, how many of its operands are bfloat16."""
    lines = step.lower(*args).as_text().splitlines()
    matmuls = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    return [line.rsplit(" : ", 1)[1].split("->")[0].count("bf16") for line in matmuls]


def assert_near(got, expected, tolerance=0.03):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def layer(w, x):
    return jnp.tanh(x @ w)


@pytest.mark.parametrize(
    "model",
    [
        layer,
        jax.checkpoint(layer),
        lambda w, x: jax.lax.scan(lambda x, _: (layer(w, x), None), x, length=2)[0],
        lambda w, x: jax.lax.cond(x[0, 0] > 0, layer, lambda w, x: -layer(w, x), w, x),
        lambda w, x: jax.vmap(lambda row: jnp.tanh(w @ row))(x),
        lambda w, x: jnp.tanh(jax.lax.conv(x.T[None], w[:, :, None], (1,), "SAME")),
    ],
)
def test_matmuls_are_narrow_in_both_passes_wherever_they_are(model):
    step = jax.value_and_grad(lambda w, x: jnp.square(model(w, x)).mean(), (0, 1))
    assert set(operand_types(narrowed(step), W, X)) == {2}
    assert_near(narrowed(step)(W, X), step(W, X))


def test_a_step_without_a_gradient_is_narrowed_too_and_under_debug_nans():
    step = narrowed(layer)
    result = step(W, X)
    assert 1e-4 < np.abs(result - layer(W, X)).max() < 0.05
    with jax.debug_nans():
        assert 1e-4 < np.abs(step(W, X) - layer(W, X)).max() < 0.05


def by_positions_from_outside_the_gradient(w, x):
    positions = (1000 * x).astype(jnp.int32).astype(jnp.float32) / 3
    return jax.grad(lambda w: jnp.sin(positions @ w).sum())(w)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: jnp.dot(x, w, precision="highest"), "explicit precision"),
        (lambda w, x: jnp.einsum("t,f->tf", 1000 * x[:, 0], w[0]), "outer product"),
        (lambda w, x: (1000 * x).astype(jnp.int32).astype(jnp.float32) / 7 @ w, "positions or other integers"),
        (lambda w, x: jnp.sin(100 * (x[:, :2] @ w[:2])), "coordinates into angles"),
        (lambda w, x: jnp.sin(jax.checkpoint(jnp.dot)(x[:, :2], w[:2])), "coordinates into angles"),
        (lambda w, x: jnp.exp(1j * (x[:, :2] @ w[:2])), "coordinates into angles"),
        (lambda w, x: jax.checkpoint(jnp.dot)(jnp.tril(jnp.ones((256, 256))), x), "matrix that the step generates"),
        (by_positions_from_outside_the_gradient, "positions or other integers"),
        (lambda w, x: jnp.vdot(x, x), "sum of products"),
        (lambda w, x: jnp.tril(jnp.ones((256, 256))) @ x, "matrix that the step generates"),
    ],
)
def test_positions_sums_and_explicit_precisions_stay_wide(function, reason):
    step = narrowed(function)
    np.testing.assert_array_equal(step(W, X), perfkit.compile(function)(W, X))
    (rewrite,) = step.status().rewrites
    assert (rewrite.kind, rewrite.applied) == ("precision", False) and reason in rewrite.reason
    assert rewrite.where.startswith(__file__)


@pytest.mark.slow
def test_an_optimizer_with_matmuls_stays_wide():
    def update(w, state, gradient):
        updates, state = rule.update(gradient, state, w)
        return optax.apply_updates(w, updates), state

    def step(w, state):
        gradient = jax.grad(lambda w: layer(w, X).sum())(w)
        return update(w, state, gradient @ gradient.T @ gradient)

    rule = optax.contrib.muon(0.1)
    assert set(operand_types(narrowed(update), W, rule.init(W), W)) == {0}
    assert operand_types(narrowed(step), W, rule.init(W)).count(2) == 2


@pytest.mark.slow
def test_what_the_backward_pass_keeps_is_narrow():
    def loss_of(weights, x):
        for up, down in weights:
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return jnp.square(x).mean()

    weights = [(np.tile(W, 4), np.tile(W, 4).T / 4)] * 6
    args = weights, np.tile(X, (8, 1))
    step = jax.grad(loss_of)
    assert narrowed(step).precompile(*args).memory_bytes < 0.7 * perfkit.compile(step).precompile(*args).memory_bytes
    assert_near(narrowed(step)(*args), step(*args))


@pytest.mark.slow
@pytest.mark.parametrize("uses_kernels", [False, True])
def test_fused_regions_and_kernels_are_narrow_too(uses_kernels, monkeypatch):
    monkeypatch.setattr(_pass, "MIN_BYTES", 0)
    labels = RANDOM.integers(128, size=(2, 128))

    def loss_of(model, x):
        heads = model.layers[0](x).reshape(2, 128, 2, 8)
        attention = perfkit.kernels.attention if uses_kernels else jax.nn.dot_product_attention
        hidden = attention(heads, heads, heads, is_causal=True).reshape(2, 128, 16)
        if uses_kernels:
            return perfkit.kernels.linear_cross_entropy(hidden, model.layers[1].kernel[...].T, labels)
        return optax.softmax_cross_entropy_with_integer_labels(model.layers[1](hidden), labels).mean()

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 128, use_bias=False, rngs=rngs))
    step = perfkit.compile(nnx.value_and_grad(loss_of), precision="bfloat16", fuse=True)
    assert set(operand_types(step, model, X)) == {2}
    assert_near(step(model, X), nnx.jit(nnx.value_and_grad(loss_of))(model, X))
    assert not [rewrite for rewrite in step.status().rewrites if rewrite.kind == "precision" and rewrite.reason]


def test_a_users_own_rule_is_left_and_reported():
    own = jax.custom_jvp(layer)
    own.defjvp(lambda primals, tangents: (layer(*primals), 3 * tangents[1]))
    step = jax.grad(lambda w, x: own(w, x).sum(), 1)
    compiled = narrowed(step)
    np.testing.assert_array_equal(compiled(W, X), np.full_like(X, 3))
    assert "rule of its own" in compiled.status().rewrites[0].reason


def test_status_says_when_the_processor_gains_nothing(monkeypatch):
    monkeypatch.setattr(_devices, "cpu_features", lambda: "Linux x86_64 avx2")
    assert "makes no matmul faster" in narrowed(layer).precompile(W, X).reason
    monkeypatch.setattr(_devices, "cpu_features", lambda: "Linux x86_64 avx2 avx512_bf16")
    assert "no matmul faster" not in narrowed(layer).precompile(W, X[:8]).reason


def test_each_precision_has_its_own_executable():
    wide = perfkit.compile(layer)(W, X)
    assert not np.array_equal(narrowed(layer)(W, X), wide)
    np.testing.assert_array_equal(perfkit.compile(layer)(W, X), wide)


def test_an_unknown_precision_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"precision='float16' is not valid\. Use 'bfloat16' or None"):
        perfkit.compile(layer, precision="float16")
