import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import perfkit
from perfkit.cli._main import main

MATRIX = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def saved(tmp_path):
    """Saves a state, and gives the file's tensors as lists."""

    def save(state, names=None):
        perfkit.save_weights(state, tmp_path / "model.safetensors", names=names)
        return {name: tensor.tolist() for name, tensor in load_file(tmp_path / "model.safetensors").items()}

    return save


def test_views_and_shards_are_written_by_value(saved):
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))
    state = {"view": MATRIX.T[::2], "sharded": [jax.device_put(MATRIX, jax.NamedSharding(mesh, P(None, "model")))]}
    assert saved(state) == {"view": MATRIX.T[::2].tolist(), "sharded/0": MATRIX.tolist()}


def test_rules_stack_and_unstack_as_they_do_in_loading(saved, tmp_path):
    stacked = {"layers": {"w": np.stack([MATRIX, -MATRIX])}}
    listed = {"layers": [{"w": MATRIX}, {"w": -MATRIX}]}
    by_layer = [("h.{i}.weight", "layers/{i}/w", "transpose")]
    whole = [("h.weight", "layers/w", "transpose")]
    for state in stacked, listed:
        for names, expected in [
            (by_layer, {"h.0.weight": MATRIX.T.tolist(), "h.1.weight": (-MATRIX).T.tolist()}),
            (whole, {"h.weight": [MATRIX.T.tolist(), (-MATRIX).T.tolist()]}),
        ]:
            assert saved(state, names) == expected
            back, _ = perfkit.load_weights(jax.tree.map(np.zeros_like, state), tmp_path, names=names)
            assert jax.tree.all(jax.tree.map(np.array_equal, back, state))


def test_a_layers_number_stands_for_no_other_part_of_a_stacked_path(saved):
    state = {"layers": {"fc": {"w": MATRIX}, "attn": {"q": {"w": MATRIX}}}}
    names = [("h.{i}.{x}", "layers/{i}/{x}/w"), ("h.{i}.attn.{x}", "layers/{i}/attn/{x}/w")]
    assert sorted(saved(state, names)) == ["h.0.attn.q", "h.0.fc", "h.1.attn.q", "h.1.fc"]


def test_a_shared_variable_is_written_once_unless_rules_name_more(saved):
    shared = nnx.Param(jnp.ones(1))
    model = nnx.Dict(embed=shared, head=shared)
    assert list(saved(model)) == ["embed"]
    assert list(saved(model, [("out", "head")])) == ["out"]
    assert sorted(saved(model, [("in", "embed"), ("out", "head")])) == ["in", "out"]


def test_two_arrays_have_one_name_only_if_they_are_equal(saved):
    names = [("w", "embed"), ("w", "head", "transpose")]
    assert saved({"embed": MATRIX, "head": MATRIX.T}, names) == {"w": MATRIX.tolist()}
    with pytest.raises(perfkit.CheckpointMismatchError, match="embed and head differ"):
        saved({"embed": MATRIX, "head": -MATRIX.T}, names)


@pytest.mark.parametrize(
    ("state", "names", "error", "message"),
    [
        ({"kernel": MATRIX}, [("w", "kernal")], perfkit.CheckpointMismatchError, "matches no path .*near: kernel"),
        ({"a": {"w": MATRIX}}, [("{x}.{y}", "{x}/{y}/w")], perfkit.CheckpointMismatchError, "matches no path"),
        ({"w": MATRIX}, [("a", "w"), ("b", "w")], perfkit.CheckpointMismatchError, "w would have two names"),
        ({"w": MATRIX}, [("a", "w", np.ravel)], ValueError, "serves only to load"),
        ({"a.b": MATRIX, "a": {"b": MATRIX}}, None, ValueError, "one path"),
        ({"w": np.ones(2, jnp.int4)}, None, perfkit.CheckpointError, "w has the dtype int4"),
        ({"__metadata__": MATRIX}, None, ValueError, "format's own"),
        ({"w": jax.ShapeDtypeStruct((2,), float)}, None, TypeError, "no data"),
        ({"w": object()}, None, TypeError, "object"),
        ({}, None, ValueError, "nothing to save"),
    ],
)
def test_a_refusal_leaves_the_file_as_it_was(state, names, error, message, saved, tmp_path):
    saved({"old": MATRIX})
    with pytest.raises(error, match=message):
        saved(state, names)
    assert list(load_file(tmp_path / "model.safetensors")) == ["old"]
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_write_that_fails_halfway_leaves_the_file_as_it_was(saved, tmp_path, monkeypatch):
    def fail(tensors, file):
        Path(file).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    saved({"old": MATRIX})
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(perfkit.CheckpointError, match=r"is as it was .*No space"):
        saved({"new": MATRIX})
    assert list(load_file(tmp_path / "model.safetensors")) == ["old"]
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_file_gets_the_usual_mode_and_keeps_its_own(saved, tmp_path):
    file = tmp_path / "model.safetensors"
    (tmp_path / "usual").touch()
    saved({"w": MATRIX})
    assert file.stat().st_mode == (tmp_path / "usual").stat().st_mode
    file.chmod(0o600)
    saved({"w": MATRIX})
    assert file.stat().st_mode & 0o777 == 0o600


def test_export_writes_a_step_or_a_part_of_it(tmp_path, capsys):
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        for step in 1, 2:
            model = {"w": jnp.full(2, step, jnp.bfloat16)}
            checkpointer.save(step, (model, {"count": step, "note": "text", "rng": np.random.default_rng(0)}))
    file = tmp_path / "out/model.safetensors"
    command = ["export", str(tmp_path / "run"), str(file)]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"] == 2
    assert {name: tensor.tolist() for name, tensor in load_file(file).items()} == {"0/w": [2, 2], "1/count": 2}

    assert main([*command, "--at", "0", "--step", "1"]) == 0
    assert main([*command, "--at", "model"]) == 1
    assert "It has: 0, 1" in capsys.readouterr().err
    (tensor,) = load_file(file).values()
    assert (tensor.dtype, tensor.tolist()) == (jnp.bfloat16, [1, 1])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "run/2/state/_METADATA")]) == 1


def test_export_opens_format_1(tmp_path):
    run = Path(__file__).parents[1] / "data/format-1"
    assert main(["export", str(run), str(tmp_path / "model.safetensors"), "--at", "linear"]) == 0
    assert load_file(tmp_path / "model.safetensors")["weight"].tolist() == [[7, 0], [0, 7]]
