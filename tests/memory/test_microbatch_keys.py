"""Random numbers in microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import perfkit
from masked_losses import BATCH, W, check, masked, slow

pytestmark = pytest.mark.filterwarnings("error")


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
