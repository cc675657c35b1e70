"""Statistics that backward rules pass back in a gradient's place."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen

from masked_losses import BATCH, W, check, losses, masked_mean_of

pytestmark = pytest.mark.filterwarnings("error")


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
