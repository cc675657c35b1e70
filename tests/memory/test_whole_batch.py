"""Losses in microbatches against `jax.value_and_grad` of the whole batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import perfkit
import towers
from examples import assert_same
from masked_losses import BATCH, W, check, hidden, losses, masked, masked_mean_of, normalized_first, rows, shipped, slow
from perfkit._compat import jaxprs

pytestmark = pytest.mark.filterwarnings("error")


def flattened(w, b):
    logits = hidden(w, b).reshape(-1, 3)
    picked = jax.nn.log_softmax(logits)[jnp.arange(len(logits)), b["y"].ravel()]
    return -picked @ b["mask"].ravel() / b["mask"].sum()


def attention(w, b):
    heads = hidden(w, b)[:, :, None]
    return masked_mean_of(jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).sum((2, 3)), b)


def layers_with_a_penalty(w, b):
    def layer(carry, w):
        x = jnp.tanh(carry[0] @ w)
        return (x, carry[1] + jnp.square(x).mean()), jnp.abs(x).sum()

    (x, penalty), sizes = lax.scan(jax.checkpoint(layer), (b["x"], 0.0), jnp.stack([w, w.T]))
    return masked_mean_of(x.sum(-1), b) + penalty + 0.01 * sizes.sum()


def row_by_row(w, b):
    def add(totals, row):
        return (totals[0] + (losses(w, row) * row["mask"]).sum(), totals[1] + row["mask"].sum()), None

    (total, count), _ = lax.scan(add, (0.0, 0), b)
    return total / count


def routed(w, b):
    tokens = b["x"].reshape(-1, 3)
    experts = b["y"].ravel()
    order = jnp.argsort(experts)
    sizes = jnp.bincount(experts, length=3)
    results = lax.ragged_dot(tokens[order], jnp.stack([w, w.T, w * w]), sizes)[jnp.argsort(order)]
    return masked_mean_of(jnp.square(results).sum(-1).reshape(b["mask"].shape), b)


def two_views(w, b):
    first, second = jnp.split(jnp.concatenate([b["x"], 2 * b["x"]]) @ w, 2)
    return jnp.square(first - second).mean()


@jax.custom_vjp
def doubled_mean(x):
    return x.mean()


doubled_mean.defvjp(lambda x: (x.mean(), x), lambda x, g: (jnp.full_like(x, 2 * g / x.size),))


@jax.custom_vjp
def decayed(w):
    return w


decayed.defvjp(lambda w: (w, w), lambda w, g: (g + 0.1 * w,))


def closing_rule(w, b):
    @jax.custom_vjp
    def gate(x):
        return x

    mask = b["mask"] * 1.0
    gate.defvjp(lambda x: (x, None), lambda _, g: (g * mask,))
    return gate(losses(w, b)).mean()


EVERYDAY = {
    "masked": masked,
    "shipped": shipped,
    "where": lambda w, b: masked_mean_of(losses(w, b), b),
    "sum": lambda w, b: losses(w, b).sum(),
    "terms": lambda w, b: masked(w, b) + jnp.mean(hidden(w, b)[..., 0], where=b["y"] > 0) + jnp.square(w).sum(),
    "root": lambda w, b: jnp.sqrt(masked(w, b)),
    "normalized_first": normalized_first,
    "flattened": flattened,
    "variance": lambda w, b: rows(w, b).var(),
}
RARER = {
    "layers": layers_with_a_penalty,
    "average": lambda w, b: jnp.average(losses(w, b), weights=b["mask"] * 1.0),
    "maximum": lambda w, b: jnp.where(b["mask"], losses(w, b), 0).sum() / jnp.maximum(b["mask"].sum(), 1),
    "epsilon": lambda w, b: (losses(w, b) * b["mask"]).mean() / (b["mask"].mean() + 1e-2),
    "nanmean": lambda w, b: jnp.nanmean(jnp.where(b["mask"], losses(w, b), jnp.nan)),
    "guarded": lambda w, b: lax.cond(b["mask"].any(), jnp.divide, jnp.multiply, rows(w, b).sum(), b["mask"].sum()),
    "einsum": lambda w, b: jnp.einsum("bt,bt->", losses(w, b), b["mask"] * 1.0) / jnp.count_nonzero(b["mask"]),
    "constant_divisor": lambda w, b: losses(w, b).sum() / 64,
    "size_in_rows": lambda w, b: (rows(w, b) + jnp.square(w).sum() / len(b["x"])).mean(),
    "uniform_weights": lambda w, b: rows(w, b) @ np.full(len(b["x"]), 1 / len(b["x"]), np.float32),
    "valid_rows": lambda w, b: jnp.mean(rows(w, b), where=jnp.arange(len(b["x"])) < 5),
    "broadcast_count": lambda w, b: (
        losses(w, b) / jnp.broadcast_to(b["mask"].sum(0)[None] + 1.0, (len(b["x"]), 4))
    ).sum(),
    "balanced_classes": lambda w, b: (losses(w, b) / jnp.bincount(b["y"].ravel(), length=3)[b["y"]]).sum(),
    "advantages": lambda w, b: (losses(w, b) * (b["x"][..., 0] - b["x"].mean()) / b["x"].std()).mean(),
    "log": lambda w, b: jnp.log(losses(w, b).mean()) * w[0, 0],
    "dice": lambda w, b: (losses(w, b) * b["mask"]).sum() / (losses(w, b).sum() + b["mask"].sum()),
    "worst": lambda w, b: rows(w, b).max(),
    "logsumexp": lambda w, b: jax.nn.logsumexp(rows(w, b)),
    "softmax_weights": lambda w, b: jax.nn.softmax(rows(w, b)) @ rows(w, b),
    "first_row": lambda w, b: masked(w, b) * b["x"][0, 0, 0] + rows(w, b)[0],
    "inner_step": lambda w, b: masked(w - 0.1 * jax.grad(masked)(w, b), b),
    "own_count": lambda w, b: jnp.mean(losses(w, b), where=losses(w, b) > 1),
    "checked_count": lambda w, b: losses(w, b).sum() / eqx.error_if(b["mask"].sum(), ~b["mask"].any(), "empty"),
    "covariance": lambda w, b: jnp.square(jnp.cov(hidden(w, b)[:, 0].T)).sum(),
    "weights_only": lambda w, b: jnp.square(w).sum(),
    "shipped_chunks": lambda w, b: shipped(w, b, chunk_size=3, weights=b["x"][..., 0] ** 2),
    "shipped_sum": lambda w, b: shipped(w, b, reduction="sum", chunk_size=16),
    "shipped_rows": lambda w, b: shipped(w, b, reduction="none", chunk_size=5).sum() / b["mask"].sum(),
    "optax": lambda w, b: masked_mean_of(optax.softmax_cross_entropy_with_integer_labels(hidden(w, b), b["y"]), b),
    "jit": jax.jit(masked),
    "checkpoint": jax.checkpoint(masked),
    "vmap": lambda w, b: masked_mean_of(jax.vmap(losses, (None, 0))(w, b), b),
    "map": lambda w, b: masked_mean_of(lax.map(lambda row: losses(w, row), b), b),
    "row_by_row": row_by_row,
    "python_loop": lambda w, b: sum(jnp.square(x @ w).sum() for x in b["x"]) / len(b["x"]),
    "attention": attention,
    "routed": routed,
    "two_views": two_views,
    "custom_mean": lambda w, b: doubled_mean(losses(w, b)) + masked(w, b),
    "penalty_in_rule": lambda w, b: masked(decayed(w), b),
    "closing_rule": closing_rule,
}


@pytest.mark.parametrize("name", EVERYDAY)
@pytest.mark.slow
def test_a_loss_equals_the_whole_batchs(name):
    check(EVERYDAY[name], 4, W, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("name", RARER)
def test_rarer_losses_also_in_microbatches_of_one_row(name, thorough):
    for count in (2, 4, 8) if thorough else (8,):
        check(RARER[name], count, W, BATCH)


def matmuls(function, *args):
    traced = jax.make_jaxpr(function)(*args)
    return sum(eqn.primitive.name == "dot_general" for eqn, _ in jaxprs.equations(traced))


def test_a_masked_mean_runs_the_model_once():
    assert matmuls(perfkit.value_and_grad(masked, microbatches=4), W, BATCH) == matmuls(jax.grad(masked), W, BATCH)


@pytest.mark.slow
def test_a_masked_mean_of_rematerialized_blocks_saves_memory():
    def loss(model, x):
        return jnp.mean(jnp.square(model(x)), where=x > 0)

    def prepared(count, **options):
        step = perfkit.compile(perfkit.value_and_grad(loss, microbatches=count), **options)
        return step.precompile(towers.Tower(3), towers.inputs(0, 8192))

    both = prepared(8, remat="full")
    assert both.memory_bytes < prepared(8).memory_bytes < prepared(1).memory_bytes / 3
    assert list(both.remat) == [f"Block {n}" for n in range(3)]


def embeddings(w, b):
    return hidden(w, b)[:, 0]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w, b: jax.nn.logsumexp(embeddings(w, b) @ b["x"][:, 1].T, -1).mean(), "dot_general at .* pairs each"),
        (lambda w, b: jnp.abs(rows(w, b)[:, None] - rows(w, b)).mean(), "pairs each row"),
        (lambda w, b: (rows(w, b) * jnp.roll(rows(w, b), 1)).mean(), "combines a row with another"),
        (lambda w, b: (rows(w, b) * rows(w, b)[::-1]).mean(), "combines a row with another"),
        (lambda w, b: rows(w, b)[: len(b["x"]) // 2].mean(), "only some of the rows"),
        (lambda w, b: (rows(w, b) * rows(w, b)[b["y"][:, 0]]).mean(), "looks rows up"),
        (lambda w, b: jnp.cumsum(rows(w, b)).mean(), "runs across the rows"),
        (lambda w, b: lax.top_k(rows(w, b), 2)[0].mean(), "neither a sum nor a mean"),
        (lambda w, b: jnp.median(rows(w, b)), "neither a sum nor a mean"),
        (lambda w, b: lax.map(lambda w: masked(w, b), w[None]).sum(), "scan at .* divide outside"),
    ],
)
def test_a_loss_that_does_not_split_is_refused_unless_it_is_weighted(loss, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(perfkit.value_and_grad(loss, microbatches=2), W, BATCH)
    jax.eval_shape(perfkit.value_and_grad(loss, microbatches=2, weight=lambda b: 1), W, BATCH)


def test_a_loss_that_cannot_be_checked_needs_a_weight():
    def loss(w, b):
        return losses(w, b).reshape(8).mean()

    with pytest.raises(ValueError, match=r"raises TypeError for the whole batch.*weight="):
        jax.eval_shape(perfkit.value_and_grad(loss, microbatches=4), W, BATCH)
    value, _ = jax.jit(perfkit.value_and_grad(loss, microbatches=4, weight=lambda *batch: 1))(W, BATCH)
    assert_same(value, losses(W, BATCH).mean())


def test_the_mean_or_sum_of_a_stacked_metric_is_the_whole_batchs():
    def loss(w, b):
        hits = hidden(w, b).argmax(-1) == b["y"]
        means = {"accuracy": masked_mean_of(hits, b), "perplexity": jnp.exp(masked(w, b)), "plain": hits.mean()}
        return losses(w, b).mean(), (means, b["mask"].sum(), hits)

    (_, (means, tokens, hits)), _ = jax.jit(perfkit.value_and_grad(loss, microbatches=4, has_aux=True))(W, BATCH)
    assert_same((jax.tree.map(np.mean, means), tokens.sum(), hits.reshape(8, 4)), jax.jit(loss)(W, BATCH)[1])
    assert tokens.tolist() == [7, 0, 1, 6] and means["accuracy"].shape == (4,)


@pytest.mark.parametrize(
    ("loss", "weight"),
    [
        slow(masked, None),
        (masked, lambda b: b["mask"].sum()),
        slow(EVERYDAY["root"], None),
        slow(EVERYDAY["variance"], None),
        slow(shipped, None),
    ],
)
def test_second_derivatives_with_an_empty_microbatch(loss, weight):
    def second(transform):
        def size(w, scale):
            value, gradient = transform(lambda w, b: scale * loss(w, b))(w, BATCH)
            return value + jnp.square(gradient).sum()

        return jax.jit(jax.grad(size, (0, 1)))(W, 2.0)

    ours = second(lambda loss: perfkit.value_and_grad(loss, microbatches=4, weight=weight))
    assert_same(ours, second(jax.value_and_grad))
