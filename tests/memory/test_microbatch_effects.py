"""State and side effects of a loss that runs in microbatches."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import io_callback

import perfkit
import towers
from examples import assert_same
from masked_losses import BATCH, W, masked

pytestmark = pytest.mark.filterwarnings("error")


def test_callbacks_fire_once_for_each_microbatch_of_a_loss_that_takes_two_passes():
    seen = []

    def loss(w, b):
        io_callback(seen.append, None, b["mask"].sum(), ordered=True)
        return jnp.sqrt(masked(w, b))

    jax.block_until_ready(jax.jit(perfkit.value_and_grad(loss, microbatches=4))(W, BATCH))
    assert list(map(int, seen)) == [7, 0, 1, 6]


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
