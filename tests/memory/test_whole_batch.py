"""Microbatches against `jax.value_and_grad` of the whole batch."""

import collections
import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import perfkit
import towers
from examples import assert_same
from perfkit._compat import jaxprs

pytestmark = pytest.mark.filterwarnings("error")
RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(3, 3)).astype(np.float32)
MASK = np.arange(4) < np.array([4, 3, 0, 0, 1, 0, 2, 4])[:, None]  # The second of four microbatches is empty.
BATCH = {"x": RANDOM.normal(size=(8, 4, 3)).astype(np.float32), "y": RANDOM.integers(0, 3, (8, 4)), "mask": MASK}


def hidden(w, b):
    return jnp.tanh(b["x"] @ w)


def losses(w, b):
    return jnp.square(hidden(w, b) - 0.3).sum(-1)


def rows(w, b):
    return losses(w, b).sum(-1)


def masked(w, b):
    return (losses(w, b) * b["mask"]).sum() / b["mask"].sum()


def shipped(w, b, **options):
    labels = jnp.where(b["mask"], b["y"], -100)
    return perfkit.kernels.linear_cross_entropy(hidden(w, b), w, labels, ignore_index=-100, **options)


def masked_mean_of(values, b):
    return jnp.mean(values, where=b["mask"])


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
    "normalized_first": lambda w, b: (losses(w, b) * (b["mask"] / b["mask"].sum())).sum(),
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


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(loss, count, *args, **options):
    ours = jax.jit(perfkit.value_and_grad(loss, microbatches=count, **options))
    assert_same(ours(*args), jax.jit(jax.value_and_grad(loss))(*args))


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


def test_callbacks_fire_once_for_each_microbatch_of_a_loss_that_takes_two_passes():
    seen = []

    def loss(w, b):
        io_callback(seen.append, None, b["mask"].sum(), ordered=True)
        return jnp.sqrt(masked(w, b))

    jax.block_until_ready(jax.jit(perfkit.value_and_grad(loss, microbatches=4))(W, BATCH))
    assert list(map(int, seen)) == [7, 0, 1, 6]


@dataclasses.dataclass
class Plain:
    x: object
    mask: object

    def __getitem__(self, name):
        return getattr(self, name)


FORMS = [dict, collections.UserDict, types.MappingProxyType, lambda fields: Plain(**fields)]


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_any_form_is_split(form):
    def ours(x):
        return perfkit.value_and_grad(masked, microbatches=4)(W, form({"x": x, "mask": MASK}))

    assert_same(jax.jit(ours)(BATCH["x"]), jax.jit(jax.value_and_grad(masked))(W, BATCH))


@pytest.mark.parametrize("count", [4, 8])
@pytest.mark.parametrize("form", FORMS)
def test_an_argument_of_any_form_that_is_not_split_is_named(form, count):
    def loss(w, y, *, inputs):
        return jnp.square(rows(w, inputs) - y).mean()

    with pytest.raises(ValueError, match=r"inputs.*x.* has as many rows as the batch"):
        perfkit.value_and_grad(loss, microbatches=count)(W, np.ones(8), inputs=form({"x": BATCH["x"], "mask": None}))


def test_an_array_that_is_closed_over_is_not_broadcast():
    with pytest.raises(ValueError, match="closes over"):
        perfkit.value_and_grad(lambda w, y: (rows(w, BATCH) - y).mean(), microbatches=8)(W, np.ones(8))


def test_an_array_that_is_indexed_by_row_is_not_paired_with_the_wrong_labels():
    def loss(w, x, y):
        return (x @ w)[jnp.arange(len(y)), y].mean()

    args = W, BATCH["x"][:, 0], BATCH["y"][:, 0]
    check(loss, 2, *args)
    with pytest.raises(ValueError, match="is not split"):
        perfkit.value_and_grad(loss, microbatches=2, weight=len)(*args)


def test_a_table_that_happens_to_have_as_many_rows_stays_whole():
    def loss(w, table, b):
        return (losses(w, b) * table[b["y"]]).sum() / table[b["y"]].sum()

    check(loss, 4, W, jnp.arange(8.0), BATCH)


def test_a_dictionary_keeps_its_order():
    def loss(w, b):
        return jnp.square(jnp.stack(list(b.values()), -1) @ w).mean()

    def run(transform):
        return jax.jit(lambda x: transform(loss)(W, {"c": x[..., 0], "a": x[..., 1], "b": x[..., 2]}))(BATCH["x"])

    assert_same(run(lambda loss: perfkit.value_and_grad(loss, microbatches=2)), run(jax.value_and_grad))


def dropped(w, key, x):
    kept = jax.random.bernoulli(key, 0.5, x.shape)
    return jnp.mean(w * x, where=kept), kept


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (jax.random.PRNGKey, "argument"),
        (jax.random.key, "closure"),
        slow(jax.random.key, "argument"),
        slow(jax.random.PRNGKey, "batch"),
        slow(jax.random.PRNGKey, "scan"),
    ],
)
@pytest.mark.slow
def test_each_microbatch_draws_its_own_numbers(make, where):
    def in_scan(w, keys, x):
        kept = lax.map(lambda key: dropped(w, key, x)[1], keys)[0]
        return jnp.mean(w * x, where=kept), kept

    key = make(0)
    keys = jax.random.split(key, 1)
    x = np.arange(8 * 32.0, dtype=np.float32).reshape(8, 32)
    loss, args = {
        "argument": (dropped, (key, x)),
        "closure": (lambda w, x: dropped(w, key, x), (x,)),
        "batch": (lambda w, b: dropped(w, *b), ((key, x),)),
        "scan": (lambda w, x: in_scan(w, keys, x), (x,)),
    }[where]
    (value, kept), _ = jax.jit(perfkit.value_and_grad(loss, microbatches=2, has_aux=True))(jnp.ones(()), *args)
    assert not np.array_equal(*kept)
    np.testing.assert_allclose(value, x[np.concatenate(kept)].mean(), rtol=1e-5)


@pytest.mark.slow
def test_a_models_fixed_random_features_stay_fixed():
    key = jax.random.key(0)
    check(lambda w, b: masked(w @ jax.random.normal(key, (3, 3)), b), 4, W, BATCH)


@pytest.mark.slow
def test_a_count_that_an_nnx_stream_draws_is_the_one_that_the_rows_see():
    def loss(model, rngs, x):
        kept = jax.random.bernoulli(rngs(), 0.5, x.shape)
        return jnp.mean(model(x), where=kept), kept

    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    rngs = nnx.Rngs(1)
    (value, kept), _ = nnx.jit(perfkit.value_and_grad(loss, microbatches=4, has_aux=True))(model, rngs, BATCH["x"])
    np.testing.assert_allclose(value, np.mean(model(BATCH["x"]), where=np.concatenate(kept)), rtol=1e-5)
    assert rngs.default.count[...] == 4


@pytest.mark.slow
def test_fp8_scales_and_histories_are_the_whole_batchs():
    layer = linen.Dense(3, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.jit(layer.init)(jax.random.key(0), BATCH["x"])

    def loss(variables, b):
        return masked_mean_of(jnp.square(layer.apply(variables, b["x"])).sum(-1), b)

    check(loss, 4, variables, BATCH)


def test_sums_means_and_maxima_that_a_rule_passes_back():
    @jax.custom_vjp
    def probe(x, slots):
        return x

    def backward(x, g):
        return g, {
            "count": (x > 1).sum() * 1.0,
            "mean": x.mean(),
            "least": x.min(),
            "peak": jnp.abs(g).max(),
            "one": 1.0,
        }

    probe.defvjp(lambda x, slots: (x, x), backward)
    weights = {"w": W, "slots": dict.fromkeys(["count", "mean", "least", "peak", "one"], jnp.zeros(()))}
    check(lambda p, b: masked_mean_of(probe(losses(p["w"], b), p["slots"]) ** 2, b), 4, weights, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("loss", [shipped, EVERYDAY["normalized_first"]])
def test_a_sharded_batch(kind, loss):
    expected = jax.jit(jax.value_and_grad(loss))(W, BATCH)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        batch = jax.device_put(BATCH, P("data"))
        assert_same(jax.jit(perfkit.value_and_grad(loss, microbatches=2))(W, batch), expected)


@pytest.mark.slow
def test_shard_map_inside_and_outside():
    def sums(w, b):
        return lax.psum(((losses(w, b) * b["mask"]).sum(), b["mask"].sum()), "data")

    def mapped(function):
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())

    expected = jax.jit(jax.value_and_grad(masked))(W, BATCH)
    inside = perfkit.value_and_grad(lambda w, b: jnp.divide(*mapped(sums)(w, b)), microbatches=2)
    outside = mapped(perfkit.value_and_grad(lambda w, b: jnp.divide(*sums(w, b)), microbatches=2))
    assert_same(jax.jit(inside)(W, BATCH), expected)
    assert_same(jax.jit(outside)(W, BATCH), expected)


@pytest.mark.slow
def test_batch_norm_keeps_each_microbatchs_statistics_and_the_step_resumes_untraced():
    def loss(model, x):
        return jnp.square(model(x) - x).sum() / (x == x).sum()

    def compiled():
        return perfkit.compile(perfkit.value_and_grad(loss, microbatches=2))

    x = towers.inputs(0, 16)
    ours = towers.Tower(2)
    theirs = towers.Tower(2)
    plain = nnx.jit(nnx.value_and_grad(loss))
    expected = jax.tree.map(lambda a, b: (a + b) / 2, plain(theirs, x[:8]), plain(theirs, x[8:]))
    assert_same((compiled()(ours, x), nnx.state(ours)), (expected, nnx.state(theirs)), rtol=1e-3)
    perfkit.cache.clear_cache()
    assert not compiled().precompile(towers.Tower(2), x).traced


def test_references_are_written_once_for_each_microbatch():
    def run():
        tokens = jax.new_ref(0)

        def loss(w, b):
            tokens[...] += b["mask"].sum()
            return masked(w, b)

        return perfkit.value_and_grad(loss, microbatches=4)(W, BATCH)[0], tokens[...]

    assert_same(jax.jit(run)(), (jax.jit(masked)(W, BATCH), jnp.int32(14)))
