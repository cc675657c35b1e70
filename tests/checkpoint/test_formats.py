"""Checkpoints that released versions wrote. The files in `data/` are never regenerated or edited."""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perfkit
from examples import assert_same

DATA = Path(__file__).parents[1] / "data"
EXTRA = {"epoch": 3, "shard": "données-07", "offsets": [0, 2**40], "best": 0.125, "done": None}


def format_1_state(value):
    """Every kind of leaf that format 1 stores, with contents that depend on `value` alone."""
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    model.layers[0].kernel[...] = value * jnp.arange(6.0).reshape(2, 3)
    model.layers[1].kernel = model.layers[0].kernel
    linear = eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(2, 2, False, key=jax.random.key(0)), value * jnp.eye(2))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    optimizer.step[...] = value
    arrays = [jnp.full(2, value, jnp.bfloat16), jnp.asarray(value / 2), jax.random.key(value), jnp.zeros((0, 2))]
    plain = [np.full(2, value * 2**40), np.float32(value), value, value / 4, value > 0, value * 2**70, str(value), b"x"]
    return {"model": model, "optimizer": optimizer, "linear": linear, "arrays": arrays, "plain": plain}


def format_1_step(model, x):
    return model.layers[0](x)


def test_format_1_opens_whole_and_training_goes_on(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path / "run")
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        with pytest.warns(perfkit.CacheWarning, match="another key"):
            state, step = checkpointer.restore_or_init(lambda: format_1_state(0))
        assert (step, checkpointer.extra()) == (7, EXTRA)
        expected = format_1_state(7)
        assert_same(jax.tree.leaves(state), jax.tree.leaves(expected), rtol=0)
        assert list(map(type, state["plain"])) == list(map(type, expected["plain"])) and state["arrays"][1].weak_type
        assert perfkit.compile(format_1_step)(state["model"], np.ones(2, np.float32)).tolist() == [21, 35, 49]
        assert checkpointer.save(8, state)


def test_format_1_manifests_are_read_and_another_target_just_recompiles(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "format 1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    state = perfkit.Checkpointer(shutil.copytree(DATA / "format-1", tmp_path / "run")).restore(format_1_state(0))
    assert perfkit.cache.cache_stats()["checkpoint"]["entries"] == 1
    assert perfkit.compile(format_1_step).precompile(state["model"], np.ones(2, np.float32)).source == "compiled"
