"""One job writes to a run, and what a dead one left never blocks the next."""

import errno
import fcntl
import multiprocessing
import shutil
import threading
import time

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import perfkit
from perfkit.checkpoint import _integrity, _writers
from processes import start

MARKER_FILES = ocp.CheckpointManagerOptions(
    atomicity_options=ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
)


def state(value=0.0):
    return {"w": jnp.full(8, value, jnp.float32)}


def is_locked(directory):
    with open(directory / _writers.LOCK_FILE, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.fixture
def without_locks(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(_writers, "RENEWAL_SECONDS", 0.2)


@pytest.mark.slow
def test_another_job_is_refused_until_the_first_is_dead_and_readers_never_are(tmp_path):
    first = start("abrupt_end.py", tmp_path, "hold")
    try:
        assert first.stdout.readline() == "saved\n"
        second = perfkit.Checkpointer(tmp_path)
        assert second.restore_or_init(state)[1] == 2
        for write in lambda: second.save(3, state()), lambda: second.rewind(1):
            with pytest.raises(perfkit.CheckpointError, match=f"Another job .process {first.pid} "):
                write()
    finally:
        first.kill()
        first.communicate()
    with second:
        assert second.save(3, state(3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]


def test_the_lock_lasts_from_the_first_save_until_close(tmp_path):
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.restore_or_init(state)
        assert not is_locked(tmp_path / "run")
        checkpointer.save(1, state())
        checkpointer.wait()
        shutil.copytree(tmp_path / "run", tmp_path / "backup")  # Closing the file would free a POSIX lock.
        assert is_locked(tmp_path / "run")
    assert not is_locked(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    has_started = context.Event()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state())
        checkpointer.wait()
        worker = context.Process(target=lambda: has_started.set() or time.sleep(60))
        worker.start()
        try:
            assert has_started.wait(30) and is_locked(tmp_path)
            checkpointer._run._lock._forget()  # As death does: the file stays, and its descriptor is closed.
            assert not is_locked(tmp_path)
        finally:
            worker.kill()
            worker.join()


def test_a_newer_checkpointer_of_this_process_takes_over_by_saving(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with perfkit.Checkpointer(tmp_path / "run") as old, perfkit.Checkpointer(tmp_path / "link") as new:
        assert old.save(1, state(1)) and new.save(2, state(2))
        with pytest.raises(perfkit.CheckpointError, match="taken over"):
            old.save(3, state(3))
        old.close()
        assert is_locked(tmp_path / "run") and new.all_steps() == [1, 2]


def test_a_step_that_a_finished_rival_wrote_is_not_taken_for_ours(tmp_path):
    with perfkit.Checkpointer(tmp_path) as ours:
        ours.restore_or_init(state)
        with perfkit.Checkpointer(tmp_path) as rival:
            rival.save(1, state(9))
        with pytest.raises(perfkit.CheckpointError, match="already has step 1"):
            ours.save(1, state(1))


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_step_without_its_marker_file_does_not_block_the_run(tmp_path, request, has_locks, is_whole):
    if not has_locks:
        request.getfixturevalue("without_locks")
    with perfkit.Checkpointer(tmp_path, options=MARKER_FILES) as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, state(step))
    (tmp_path / "2" / "commit_success.txt").unlink()
    (tmp_path / "2.orbax-checkpoint-tmp-lease").mkdir()
    if not is_whole:
        (tmp_path / "2" / "state" / "_METADATA").unlink()
    with perfkit.Checkpointer(tmp_path, options=MARKER_FILES) as checkpointer:
        assert checkpointer.restore_or_init(state)[1] == 1
        assert checkpointer.save(2, state(7))
        assert checkpointer.restore(state)["w"][0] == 7
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", *["set-aside"] * is_whole]


@pytest.mark.parametrize("options", [None, MARKER_FILES], ids=["rename", "marker"])
@pytest.mark.parametrize("opens_first", [True, False])
@pytest.mark.slow
def test_without_locks_a_step_that_another_job_has_begun_is_refused(
    tmp_path, without_locks, monkeypatch, options, opens_first
):
    seal, is_stalled, may_go_on = _integrity.seal, threading.Event(), threading.Event()
    monkeypatch.setattr(_integrity, "seal", lambda item: (is_stalled.set(), may_go_on.wait(60), seal(item)))
    second = perfkit.Checkpointer(tmp_path, options=options) if opens_first else None
    with perfkit.Checkpointer(tmp_path, options=options) as first:
        first.save(1, state(1))
        assert is_stalled.wait(60)
        _writers._holders.clear()  # As in another process.
        second = second or perfkit.Checkpointer(tmp_path, options=options)
        with pytest.raises(perfkit.CheckpointError, match="another job has begun"), second:
            second.save(1, state(2))
        may_go_on.set()
    assert perfkit.Checkpointer(tmp_path, options=options).restore(state)["w"][0] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_a_reader_never_cleans_up(tmp_path):
    (tmp_path / "3.orbax-checkpoint-tmp").mkdir()
    perfkit.Checkpointer(tmp_path, options=ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)).close()
    assert (tmp_path / "3.orbax-checkpoint-tmp").exists()
