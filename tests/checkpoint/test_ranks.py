"""Checkpointers in a job of two processes."""

import socket

import numpy as np
import pytest
from etils import epath

import perfkit
import processes
from perfkit.cache import _bundle
from perfkit.checkpoint import _items

pytestmark = pytest.mark.slow


def run(directory, *scenarios):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"JAX_NUM_CPU_DEVICES": 1, "PERFKIT_CACHE_DIR": directory / "cache", "PERFKIT_SIGNING_KEY": "key"}
    ranks = [
        processes.start("checkpointing_ranks.py", port, rank, directory, *scenarios, **variables) for rank in (0, 1)
    ]
    try:
        return [processes.finish(rank, timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_every_sigterm_forces_one_save_on_all_ranks_whatever_the_step_numbers(tmp_path):
    first, second = run(tmp_path, "taken_by_jax", "several_open", "repeated", "unanswered", "dropped")
    assert "No save has acted on SIGTERM" in second.pop("stderr")
    del first["stderr"]
    assert first == second
    assert first["taken_by_jax"] == {"saved": [[0]], "preempted": True}
    several = first["several_open"]
    assert (several["before"], several["calm"], several["preempted"]) == ([[0]] * 3, True, [True] * 3)
    assert all(several["after"])
    assert first["repeated"].pop("before") == [[]]
    for saved in first["repeated"].values():  # A rank may have passed the first call before it hears of the signal.
        assert saved in ([[0]], [[1]])
    assert first["unanswered"] == {"inside": [[0]], "between": [[0]]}
    assert first["dropped"] == {"saved": False, "successor": [[0]]}


def test_each_rank_gets_its_own_position_and_its_own_shards_of_a_file(tmp_path):
    for rank, report in enumerate(run(tmp_path, "positions", "weights")):
        assert report["positions"]["resumed"] == report["positions"]["expected"]
        assert report["positions"]["resumed"][0] == [1, 1, 11, 11]
        assert report["weights"] == [[rank, rank]]
    like = {"x": np.zeros(4, np.float32), "data": perfkit.prefetch(range(5)), "rng": np.random.default_rng(0)}
    with perfkit.Checkpointer(tmp_path / "positions") as checkpointer:
        with pytest.raises(perfkit.CheckpointMismatchError, match="for each of 2 processes"):
            checkpointer.restore(like)
        assert checkpointer.restore(like, partial=True)["x"].tolist() == [0, 0, 1, 1]


def test_orbaxs_options_for_ranks_work_or_are_refused_on_all(tmp_path):
    expected = {
        "broadcast": "single_host_load_and_broadcast=True",
        "one rank's broadcast": "single_host_load_and_broadcast=True",
        "no primary": "primary_host=None",
        "absent primary": "primary_host=2",
        "two primaries": "primary_host is 0 on rank 0 but 1 on rank 1",
        "absent rank": "active_processes={0, 1, 2}",
        "signals": "handle_signals is False on rank 0",
    }
    for rank, report in enumerate(run(tmp_path, "refused", "alone", "second_is_primary", "sync_point")):
        for name, text in expected.items():
            assert text in report["refused"][name], name
        assert report["alone"]["values"] == [[rank + 1] * 2] * 2
        assert f"state['x'] has shards on rank {1 - rank}" in report["alone"]["spanning"]
        assert report["second_is_primary"] == {"x": [0, 0, 1, 1], "count": 7}
        assert report["sync_point"]
        assert "CacheWarning" not in report["stderr"]
    assert not (tmp_path / "refused").exists()
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["2"]
    assert _bundle.manifests_in(_items.read_bundle_item(epath.Path(tmp_path / "second/2/perfkit")))
