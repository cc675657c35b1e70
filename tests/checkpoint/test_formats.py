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
from perfkit.cache import _bundle
from perfkit.cli._main import main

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


def test_format_1_has_no_checksums_and_is_ranked_and_retired_like_any_step(tmp_path, capsys):
    run = shutil.copytree(DATA / "format-1", tmp_path / "run")
    assert main(["inspect", str(run), "--verify"]) == 0
    assert "no checksums" in capsys.readouterr().out
    with perfkit.Checkpointer(run, max_to_keep=1) as checkpointer:
        checkpointer.save(8, jnp.full(1, jnp.nan))
        checkpointer.wait()
        assert checkpointer.all_steps() == [7, 8]
        checkpointer.save(9, jnp.ones(1))
    assert checkpointer.all_steps() == [9]


FORMAT_2_EXTRA = {**EXTRA, "shape": (2, 3), "by epoch": {1: 0.5}}


def format_2_init(value=0, rate=0.5):
    moments = optax.inject_hyperparams(optax.sgd)(rate).init(jnp.ones(1))
    return {**format_1_state(value), "moments": moments, "dropouts": [eqx.nn.Dropout(rate), eqx.nn.Dropout(0.5)]}


def format_2_trained():
    """With every kind of change that format 2 records."""
    state = format_2_init(7)
    first, second = state["model"].layers
    first.scale = nnx.BatchStat(jnp.full(1, 7.0))
    first.out_features = 7
    second.bias = first.bias
    state["model"].layers.append(nnx.Dropout(0.125))
    state["arrays"] = [jnp.full(2, 7.001), *state["arrays"][1:], (jnp.ones(1), None)]
    state["dropouts"][1] = eqx.nn.Dropout(0.25)
    return state


def test_format_2_opens_whole_with_what_training_changed_and_follows_an_edit(tmp_path):
    shutil.copytree(DATA / "format-2", tmp_path / "run")
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        state, step = checkpointer.restore_or_init(lambda: format_2_init(rate=0.75))
        assert (step, checkpointer.best_step(), checkpointer.metrics()) == (7, 7, {"loss": 0.5})
        assert checkpointer.extra() == FORMAT_2_EXTRA
        first, second, third = state["model"].layers
        assert (first.out_features, third.rate, second.bias is first.bias) == (7, 0.125, True)
        assert [dropout.p for dropout in state.pop("dropouts")] == [0.75, 0.25]
        assert state.pop("moments").hyperparams["learning_rate"] == 0.75
        expected = format_2_trained()
        assert_same(jax.tree.leaves(state), jax.tree.leaves({name: expected[name] for name in state}), rtol=0)
        assert checkpointer.save(8, state)
    assert main(["inspect", str(tmp_path / "run"), "--step", "7", "--verify"]) == 0


def test_a_pool_of_format_2_is_read_by_little_endian_stretches():
    table = bytes.fromhex("0300000000000000 0600000000000000 0000000000000000 0200000000000000")
    item = {"pool": np.frombuffer(b"abcdef", np.uint8), "pieces": {"digest": np.frombuffer(table, np.uint8)}}
    assert _bundle.blobs_in(item)["digest"].tobytes() == b"defab"
