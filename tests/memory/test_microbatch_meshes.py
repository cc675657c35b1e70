"""Microbatches of a sharded batch, and with `shard_map`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import perfkit
from examples import assert_same
from masked_losses import BATCH, W, losses, masked, normalized_first, shipped

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("loss", [shipped, normalized_first])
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
