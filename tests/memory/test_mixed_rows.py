"""Losses that regroup or shuffle rows, or change their gradient, against `jax.value_and_grad` of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import perfkit
from examples import assert_same

pytestmark = pytest.mark.filterwarnings("error")
RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(3, 3)).astype(np.float32)
X = RANDOM.normal(size=(8, 4, 3)).astype(np.float32)


def of_hidden(function):
    return lambda w, x: function(jnp.tanh(x @ w))


def halves(h):
    return h.reshape(2, -1, 4, 3)


def product(pair):
    first, second = pair
    return (first * second).mean()


def centred(h, axis):
    return jnp.square(h - h.mean(axis, keepdims=True)).mean()


def time_major(h):
    folded = jnp.sin(h.swapaxes(0, 1).reshape(-1, 3) @ W)
    return product(folded.reshape(4, -1, 3)[:2])


def recurrent_over_halves(h):
    last, _ = lax.scan(lambda state, x: (jnp.sin(state + x), None), jnp.zeros(halves(h).shape[1:]), halves(h))
    return last.mean()


def permutation(h):
    return jax.random.permutation(jax.random.key(0), len(h))


def ranking(h):
    return jnp.argsort(h[:, 0, 0])


def routed(h, unsort):
    tokens = h.reshape(-1, 3)
    gates, experts = lax.top_k(tokens, 2)
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=3)
    results = lax.ragged_dot(tokens[order // 2], jnp.stack([W, W.T, W * W]), sizes)
    results *= gates.ravel()[order, None] * (1 + jnp.sort(experts.ravel()))[:, None]
    return (unsort(results, order).reshape(-1, 2, 3).sum(1) * tokens).mean()


def by_inverse(results, order):
    return results[jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))]


def sorted_cross_entropy(w, x):
    order = ranking(x)
    return perfkit.kernels.linear_cross_entropy((x @ w)[order], w, x.argmax(-1)[order], chunk_size=8)


def with_rule(backward):
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return identity


penalized = with_rule(lambda x, g: g + 0.1 * x)
clipped = with_rule(lambda x, g: jnp.clip(g, -0.005, 0.005))
clipped_by_row = with_rule(lambda x, g: g / jnp.maximum(1, 100 * jnp.linalg.norm(g, axis=-1, keepdims=True)))


def in_shard_map(h):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    return jnp.square(jax.shard_map(penalized, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(h)).mean()


def decayed_and_squared(w, x):
    w = penalized(w)
    return jnp.sqrt(jnp.square(x @ w).mean()) + jnp.square(w).sum()


SPLITTING = {
    "adjacent_pairs": of_hidden(lambda h: product(h.reshape(-1, 2, 4, 3).swapaxes(0, 1))),
    "time_major": of_hidden(time_major),
    "views_joined_in_the_loss": of_hidden(lambda h: product(halves(jnp.sin(jnp.concatenate([h, 2 * h]))))),
    "halves_merged_again": of_hidden(lambda h: (jnp.sin(halves(h) @ W).reshape(h.shape) * h).mean()),
    "halves_summed": of_hidden(lambda h: jnp.square(halves(h)).sum(-1).mean()),
    "mean_of_group_means": of_hidden(lambda h: jnp.square(halves(h)).mean(1).mean()),
    "chunks": of_hidden(lambda h: (lax.map(jnp.sin, halves(h)).reshape(h.shape) * h).mean()),
    "sums_of_chunks": of_hidden(lambda h: lax.map(lambda chunk: jnp.sin(chunk).sum(), halves(h)).sum()),
    "shuffled_alike": of_hidden(lambda h: (h[permutation(h)] * jnp.sin(h)[permutation(h)]).mean()),
    "sorted_and_unsorted": of_hidden(lambda h: (jnp.sin(h[ranking(h)])[jnp.argsort(ranking(h))] * h).mean()),
    "sorted_cross_entropy": sorted_cross_entropy,
    "experts": of_hidden(lambda h: routed(h, lambda results, order: results[jnp.argsort(order)])),
    "experts_scattered": of_hidden(lambda h: routed(h, lambda y, order: jnp.zeros_like(y).at[order].add(y))),
    "experts_by_inverse": of_hidden(lambda h: routed(h, by_inverse)),
    "penalty_for_each_row": of_hidden(lambda h: jnp.square(penalized(h)).mean()),
    "penalty_in_a_sum": of_hidden(lambda h: jnp.square(penalized(h)).sum()),
    "penalty_in_a_masked_mean": of_hidden(lambda h: jnp.mean(jnp.square(penalized(h)), where=h > 0)),
    "penalty_in_a_scan": of_hidden(lambda h: lax.scan(lambda h, _: (penalized(h @ W), None), h, length=2)[0].mean()),
    "penalty_in_shard_map": of_hidden(in_shard_map),
    "penalty_in_a_loop_over_rows": lambda w, x: jnp.square(lax.map(lambda row: row @ penalized(w), x)).mean(),
    "mean_penalty": of_hidden(lambda h: jnp.square(with_rule(lambda x, g: g + x / x.size)(h)).mean()),
    "constant_penalty": of_hidden(lambda h: jnp.square(with_rule(lambda x, g: g + 0.1)(h)).mean()),
    "clipped": of_hidden(lambda h: jnp.square(clipped(h)).mean()),
    "clipped_by_row": of_hidden(lambda h: jnp.square(clipped_by_row(h)).sum()),
    "clipped_and_penalized": of_hidden(lambda h: jnp.square(clipped(penalized(h))).mean()),
    "clipped_loss": of_hidden(lambda h: clipped(jnp.square(h).mean())),
    "clipped_root": of_hidden(lambda h: clipped(jnp.sqrt(jnp.square(h).mean()))),
}
MIXING = {
    "stacked_views": (of_hidden(lambda h: product(halves(h))), "combines a row"),
    "indexed_views": (of_hidden(lambda h: (halves(h)[0] * halves(h)[1]).mean()), "combines a row"),
    "views_as_features": (of_hidden(lambda h: jnp.concatenate(list(halves(h)), -1).prod(-1).mean()), "combines a row"),
    "one_view": (of_hidden(lambda h: halves(h)[0].mean()), "only some of the rows"),
    "product_of_views": (of_hidden(lambda h: halves(h).prod(0).mean()), "groups of rows"),
    "transposed_views": (of_hidden(lambda h: halves(h).swapaxes(0, 1).reshape(-1, 24).prod(1).mean()), "groups of"),
    "weighted_views": (of_hidden(lambda h: (h.reshape(2, -1) * jnp.array([[1.0], [3.0]])).mean()), "groups of rows"),
    "statistics_across_groups": (of_hidden(lambda h: centred(halves(h), 0)), "groups of rows"),
    "statistics_within_groups": (of_hidden(lambda h: centred(halves(h), 1)), "groups of rows"),
    "statistics_in_a_loop": (of_hidden(lambda h: jnp.square(lax.map(jnp.mean, halves(h))).sum()), "groups of rows"),
    "unfolded_wrongly": (of_hidden(lambda h: centred(h.reshape(-1, 3).reshape(4, -1, 3), 0)), "groups of rows"),
    "taken_views": (of_hidden(lambda h: (halves(h)[jnp.array([1, 0])] * halves(h)).mean()), "groups of rows"),
    "split_and_stacked": (of_hidden(lambda h: jnp.stack(jnp.split(h, 2)).prod(0).mean()), "groups of rows"),
    "carried_between_groups": (of_hidden(recurrent_over_halves), "groups of rows"),
    "flattened_differently": (of_hidden(lambda h: (h.swapaxes(0, 1).ravel() * h.ravel()).mean()), "different orders"),
    "mixup": (of_hidden(lambda h: jnp.square(0.7 * h + 0.3 * h[permutation(h)]).mean()), "shuffled rows"),
    "shuffled_directly": (of_hidden(lambda h: (h * jax.random.permutation(jax.random.key(0), h)).mean()), "shuffled"),
    "sorted": (of_hidden(lambda h: (h * h[ranking(h)]).mean()), "shuffled rows"),
    "sorted_twice": (of_hidden(lambda h: (h * h[ranking(h)][ranking(h)]).mean()), "shuffled rows"),
    "scattered": (of_hidden(lambda h: (h * jnp.zeros_like(h).at[ranking(h)].set(h)).mean()), "shuffled rows"),
    "never_unsorted": (of_hidden(lambda h: routed(h, lambda results, order: results)), "shuffled rows"),
    "sorted_neighbours": (of_hidden(lambda h: h[ranking(h)].reshape(-1, 2, 12).prod(1).mean()), "groups of rows"),
    "ranks": (of_hidden(lambda h: (h[:, 0, 1] * jnp.argsort(ranking(h))).mean()), "rank in the batch"),
    "next_row": (of_hidden(lambda h: (h * h[(jnp.arange(len(h)) + 1) % len(h)]).mean()), "shuffled rows"),
    "mirrored": (of_hidden(lambda h: (h * h[len(h) - 1 - jnp.arange(len(h))]).mean()), "shuffled rows"),
    "neighbour": (of_hidden(lambda h: (h * h[jnp.maximum(jnp.arange(len(h)) - 1, 0)]).mean()), "shuffled rows"),
    "weighted_by_rank": (of_hidden(lambda h: (h[ranking(h), 0, 0] * jnp.arange(len(h))).mean()), "shuffled rows"),
    "perhaps_shuffled": (
        of_hidden(lambda h: (h * lax.cond(True, lambda: h[ranking(h)], lambda: h)).mean()),
        "shuffled",
    ),
    "numpy_order": (of_hidden(lambda h: (h * h[np.roll(np.arange(len(h)), 1)]).mean()), "shuffled rows"),
    "clipped_by_the_batchs_norm": (
        of_hidden(lambda h: jnp.square(with_rule(lambda x, g: g / jnp.linalg.norm(g))(h)).mean()),
        "not linear",
    ),
    "clipped_weights": (lambda w, x: jnp.square(x @ clipped(w)).mean(), "not linear"),
    "clipped_in_two_passes": (of_hidden(lambda h: clipped(h).var()), "not linear"),
    "summed_and_averaged_terms": (lambda w, x: jnp.square(penalized(x @ penalized(w))).mean(), "not linear"),
    "penalty_in_rows_and_tail": (decayed_and_squared, "not linear"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITTING)
def test_a_loss_that_splits_equals_the_whole_batchs(name):
    loss = SPLITTING[name]
    ours = jax.jit(perfkit.value_and_grad(loss, microbatches=2))
    assert_same(ours(W, X), jax.jit(jax.value_and_grad(loss))(W, X))


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_rows_is_refused_unless_it_is_weighted(name):
    loss, message = MIXING[name]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(perfkit.value_and_grad(loss, microbatches=2), W, X)
    jax.eval_shape(perfkit.value_and_grad(loss, microbatches=2, weight=lambda x: 1), W, X)


def in_two_slices(first, second):
    return of_hidden(lambda h: jnp.square(jnp.concatenate([first(h[: len(h) // 4]), second(h[len(h) // 4 :])])).mean())


def test_slices_that_go_through_the_same_code_split():
    loss = in_two_slices(*[lambda h: jax.nn.relu(2 * h @ W)] * 2)
    assert_same(perfkit.value_and_grad(loss, microbatches=2)(W, X), jax.value_and_grad(loss)(W, X))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (jnp.sin, jnp.tanh),
        (lambda h: h, jnp.sin),
        (lambda h: 2 * h, lambda h: 3 * h),
        (lambda h: h**2, lambda h: h**3),
        (lambda h: h @ W, lambda h: h @ W.T),
    ],
)
def test_slices_that_go_through_different_code_are_refused(first, second):
    with pytest.raises(ValueError, match="went through different code"):
        perfkit.value_and_grad(in_two_slices(first, second), microbatches=2)(W, X)
