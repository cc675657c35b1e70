"""The executables never cost the weights."""

import asyncio
import resource
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from perfkit._compat.orbax import ocp
from perfkit.cache import _bundle

TABLE = np.random.default_rng(0).random((500, 1000), dtype=np.float32)


def look_up(rows):
    return jnp.asarray(TABLE)[rows].sum()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_weights_are_saved_where_there_is_no_room_for_an_executable(tmp_path):
    perfkit.compile(look_up)(np.arange(2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with (
            pytest.warns(perfkit.CacheWarning, match="without the executables.*too large"),
            perfkit.Checkpointer(tmp_path) as checkpointer,
        ):
            checkpointer.save(1, jnp.ones(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert perfkit.Checkpointer(tmp_path).restore(jnp.zeros(2)).tolist() == [1, 1]
    assert size_of(tmp_path) < 2**15


def test_a_failed_executable_is_cleared_away_only_when_the_writes_beside_it_have_ended(tmp_path, monkeypatch):
    write = ocp.type_handlers.NumpyHandler._open_and_write
    started = []
    ended = []

    async def slow_or_failing(self, value, *args):
        if value.nbytes > 2**20:
            raise OSError("no room")
        started.append(value)
        await asyncio.sleep(0.05)
        await write(self, value, *args)
        ended.append(value)

    monkeypatch.setattr(ocp.type_handlers.NumpyHandler, "_open_and_write", slow_or_failing)
    perfkit.compile(look_up)(np.arange(2))
    with pytest.warns(perfkit.CacheWarning, match="no room"), perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, jnp.ones(2))
    assert len(ended) == len(started) > 0
    assert perfkit.Checkpointer(tmp_path).restore(jnp.zeros(2)).tolist() == [1, 1]


def test_earlier_executables_give_way_to_new_weights(tmp_path, monkeypatch):
    perfkit.compile(look_up)(np.arange(2))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, jnp.full(2, step))
        checkpointer.wait()
        total = size_of(tmp_path)
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=total - size_of(tmp_path)))
        checkpointer.save(3, jnp.full(2, 3))
        assert checkpointer.restore(jnp.zeros(2, int), 1).tolist() == [1, 1]
    assert [(tmp_path / step / "perfkit").exists() for step in "123"] == [False, True, True]


@pytest.mark.slow
def test_captured_data_is_stored_once_for_all_executables(tmp_path, monkeypatch):
    step = perfkit.compile(look_up)
    for count in range(1, 7):
        step.precompile(np.arange(count))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, jnp.ones(1))
    assert size_of(tmp_path / "run") < 1.3 * TABLE.nbytes

    perfkit.cache.clear_cache()
    monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path / "another cache"))
    perfkit.Checkpointer(tmp_path / "run").restore(jnp.ones(1))
    step = perfkit.compile(look_up)
    for count in range(1, 7):
        assert step(np.arange(count)) == pytest.approx(TABLE[:count].sum(), rel=1e-5)
        assert step.status().source == "checkpoint"


@pytest.mark.parametrize("shared", [TABLE, np.arange(500_000, dtype=np.float32)], ids=["random", "regular"])
def test_blobs_share_their_common_stretches_at_any_offset(shared):
    blobs = {f"{size} {shared.ndim}": b"x" * size + shared.tobytes() + b"end" for size in (0, 3, 5001)}
    blobs["tiny"] = b"abc"
    pool, tables = _bundle.share(blobs)
    assert len(pool) < 1.1 * shared.nbytes
    assert {name: data.tobytes() for name, data in _bundle.join(pool, tables, 2**30).items()} == blobs


def test_pieces_that_overreach_are_refused_before_anything_is_built():
    pool = np.zeros(2**10, np.uint8)
    for stretches, message in ([0, 2**11], "outside"), ([-1, 4], "outside"), ([0, 2**10] * 100, "at most"):
        with pytest.raises(ValueError, match=message):
            _bundle.join(pool, {"blob": np.array(stretches, "<i8").view(np.uint8)}, 2**12)
