"""Files and folders as they are published, and as they go wrong."""

import json
import os
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import perfkit

LIKE = {"a": jnp.zeros(2), "b": jnp.zeros(3)}
TENSORS = {"a": np.ones(2, np.float32), "b": np.full(3, 2, np.float32)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def shards(written):
    return {name: written({name: tensor}, f"model-{name}.safetensors").name for name, tensor in TENSORS.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_by_their_folder_or_their_index(encoding, shards, tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}), encoding)
    for source in tmp_path, tmp_path / INDEX:
        assert perfkit.load_weights(LIKE, source)[0]["b"].tolist() == [2, 2, 2]


def test_shards_may_be_links_as_in_the_cache_of_a_hub(shards, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for shard in shards.values():
        (snapshot / shard).symlink_to(f"../{shard}")
    (snapshot / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert perfkit.load_weights(LIKE, snapshot)[0]["a"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"a": "../model-a.safetensors"}}, "points outside its folder"),
        ({"weight_map": {"a": "sub/../../model-a.safetensors"}}, "points outside its folder"),
        ({"weight_map": {"a": "/model-a.safetensors"}}, "points outside its folder"),
        ({"weight_map": {"a": "absent.safetensors"}}, "absent.safetensors is missing"),
        ({"weight_map": {"a": "model-b.safetensors"}}, "not there: a in model-b"),
        ({"weight_map": {"a": 1}}, "weight_map"),
        ([], "weight_map"),
        ("[" * 100_000, "no index"),
        (None, "unclear which"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_index_is_named(index, message, shards, tmp_path):
    if index is not None:
        (tmp_path / INDEX).write_text(index if isinstance(index, str) else json.dumps(index))
    with pytest.raises(perfkit.CheckpointError, match=message):
        perfkit.load_weights(LIKE, tmp_path)


def claiming(shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0]]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: (2**60).to_bytes(8, "little") + data[8:],
        lambda data: claiming([2**40]),
    ],
    ids=["cut in the data", "cut in the header", "empty", "text", "huge header", "huge tensor"],
)
def test_a_damaged_or_foreign_file_is_named(spoil, written):
    file = written(TENSORS)
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(perfkit.CheckpointError, match=r"model\.safetensors cannot be read"):
        perfkit.load_weights(LIKE, file)


def test_no_pickle_is_read(tmp_path):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marking()))
    for source in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises(perfkit.CheckpointError, match="never reads pickles"):
            perfkit.load_weights(LIKE, source)
    assert not (tmp_path / "ran").exists()


def test_other_sources_are_refused_at_once(written, tmp_path):
    with pytest.raises(perfkit.CheckpointError, match="holds no safetensors"):
        perfkit.load_weights(LIKE, tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(perfkit.CheckpointError, match="not a plain file"):
        perfkit.load_weights(LIKE, tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match="download it first"):
        perfkit.load_weights(LIKE, tmp_path / "owner/model")
    with pytest.raises(ValueError, match="is for a run"):
        perfkit.load_weights(LIKE, written(TENSORS), step=1)
    with pytest.raises(TypeError, match="source must be a path"):
        perfkit.load_weights(LIKE, TENSORS)


def test_damage_in_a_run_is_an_error(tmp_path):
    like = {"w": np.random.default_rng(0).random(10_000)}
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, like)
    data = max((tmp_path / "1/state").rglob("d/*"), key=lambda file: file.stat().st_size)
    contents = bytearray(data.read_bytes())
    contents[len(contents) // 2] ^= 1
    data.write_bytes(contents)
    with pytest.raises(perfkit.CheckpointError, match=r"w in .* cannot be read"):
        perfkit.load_weights(like, tmp_path)
