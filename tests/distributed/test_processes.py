import socket

import pytest
from flax import nnx

import processes
from examples import batch, nnx_state, nnx_step

pytestmark = pytest.mark.slow


def start(directory, *scenarios, caches=("a", "b"), keys=("key", "key")):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [
        processes.start(
            "ranks.py",
            *(port, rank, directory, *scenarios),
            JAX_NUM_CPU_DEVICES=2,
            PERFKIT_CACHE_DIR=directory / caches[rank],
            PERFKIT_SIGNING_KEY=keys[rank],
        )
        for rank in (0, 1)
    ]


def run(*args, **options):
    ranks = start(*args, **options)
    try:
        return [processes.finish(rank, timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_job_resumes_warm_and_carries_on_when_one_rank_lacks_the_key(tmp_path):
    cold, warm = run(tmp_path, "train", caches="aa"), run(tmp_path, "train", caches="bc")
    mixed = run(tmp_path, "train", caches="de", keys=("key", "another"))
    state, step = nnx_state(), nnx.jit(nnx_step)
    expected = [float(step(*state, batch(index, 8))) for index in range(6)]
    for rank in 0, 1:
        legs = [leg[rank]["train"] for leg in (cold, warm, mixed)]
        assert [loss for leg in legs for loss in leg["losses"]] == pytest.approx(expected, rel=1e-4)
        assert [(leg["source"], leg["compiles"]) for leg in legs] == [
            ("compiled", 1),
            ("checkpoint", 0),
            ("compiled", 1),
        ]
        assert legs[1]["traces"] == 0
    assert "rank 1 lacked the executable" in mixed[0]["train"]["reason"]
    assert "another key" in mixed[1]["stderr"] and "Warning" not in warm[0]["stderr"] + warm[1]["stderr"]


def test_ranks_adopt_one_winner(tmp_path):
    cold, warm = ([report["tune"] for report in run(tmp_path, "tune", caches=caches)] for caches in ("ab", "cd"))
    assert cold[0] == cold[1] and warm[0] == warm[1]
    assert cold[0]["eager"] in ({"favourite": 0}, {"favourite": 1})
    assert cold[0]["passive"] == {"activate": {"method": "fast"}}
    assert cold[0]["step"][0]["body"] == {"slow": False} and warm[0]["step"][0] == cold[0]["step"][0]
    assert (cold[0]["step"][2:], warm[0]["step"][2:]) == ([1, True], [2, False])


def test_disagreements_fail_on_every_rank_and_a_signal_to_one_saves_on_all(tmp_path):
    ranks = run(tmp_path, "disagree", "by_jax", "by_perfkit", "audit", "endure", "leave")
    for rank, report in enumerate(ranks):
        found = report["disagree"]
        expected = {
            "constant": "scale on rank 0 is not as on rank 1",
            "shape": "on rank 0 but float32[8,4]",
            "trace": "ZeroDivisionError" if rank else "rank 1 failed with ZeroDivisionError",
            "rows": "x on rank 0 is not as on rank 1",
            "later rows": "use shard_batch",
            "later arrays": "x on rank 0 is not as on rank 1",
            "rules": "the sharding of state['w'] on rank 0",
            "seed": "state['w'] on rank 0 is not as on rank 1",
            "init": "would make different states",
            "step": "the step is 1 on rank 0 but 2 on rank 1",
            "extra": "must be JSON",
        }
        for name, text in expected.items():
            assert text in found[name]["error"], name
        assert len(found["local"]) == 1 and "state['own'] on rank 0" in found["local"][0]
        assert found["restored"] == [0, 0]
        assert found["sums"] == pytest.approx([batch(0, 8).sum()] * 2, rel=1e-4)
    for name, is_preempted in ("by_jax", True), ("by_perfkit", True):
        stopped = ranks[0][name]["stopped"]
        assert (
            ranks[0][name] == ranks[1][name] == {"stopped": stopped, "steps": [1, stopped], "preempted": is_preempted}
        )
    assert ranks[0]["by_perfkit"]["stopped"] in (5, 6)
    sums = pytest.approx([batch(0, 8)[:, :n].sum() for n in (1, 2, 1)], rel=1e-4)
    aside = tmp_path / "audit/set-aside/stale-2"
    assert ranks[0]["audit"] == ranks[1]["audit"] == {"sums": sums, "good": 1, "aside": str(aside)}
    assert (aside / "2/state").is_dir() and not (tmp_path / "audit/2").exists()
    assert ranks[0]["endure"] == ranks[1]["endure"] == {"kept": [2, 4, 5], "resumed": 2, "warned": 1, "steps": [2, 3]}
    assert sorted(path.name for path in (tmp_path / "endure/set-aside").iterdir()) == ["damaged-4", "rewound-4"]
    assert "rank 1 exited" in ranks[0]["leave"]["error"]


def test_a_rank_that_runs_on_alone_ends_the_job(tmp_path):
    ranks = start(tmp_path, "run_on")
    try:
        errors = [processes.wait(rank, timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(rank.returncode for rank in ranks)
    assert all("rank 0 ran an executable that it already had" in error for error in errors)


def test_every_rank_profiles_and_monitors_the_whole_step(tmp_path):
    state, step = nnx_state(), nnx.jit(nnx_step)
    expected = [float(step(*state, batch(index, 8))) for index in range(2)]
    matmul = 2 * 8 * 4 * 4
    for report in run(tmp_path, "watch"):
        watched = report["watch"]
        assert watched["losses"] == pytest.approx(expected, rel=1e-4)
        assert watched["flops"] == pytest.approx([5 * matmul] * 3)  # The first layer's input needs no gradient.
        assert {"model.first", "model.last", "optimizer", "communication"} <= set(watched["timed"])
