import contextlib
import multiprocessing
import signal
import threading
import time

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import perfkit
from processes import start, wait


def state(value=0.0):
    return {"w": jnp.full(2, value, jnp.float32)}


@pytest.fixture(autouse=True)
def delivered():
    """The signals that reach the handlers which the program had before."""
    heard = []
    numbers = signal.SIGTERM, signal.SIGINT
    inherited = [signal.signal(number, lambda number, _: heard.append(number)) for number in numbers]
    yield heard
    for number, handler in zip(numbers, inherited, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_forces_the_next_save_and_only_then_ends_the_loop(tmp_path, number, delivered):
    handler = signal.getsignal(number)
    with perfkit.Checkpointer(tmp_path, save_interval_steps=100, handle_signals=True) as checkpointer:
        checkpointer.save(1, state())
        assert not checkpointer.save(2, state())
        signal.raise_signal(number)
        assert not checkpointer.preempted
        assert checkpointer.save(3, state()) and checkpointer.preempted
    assert checkpointer.all_steps() == [1, 3] and signal.getsignal(number) == handler
    assert delivered == []


def test_the_save_after_a_signal_outlives_best_fn_with_its_metrics(tmp_path):
    options = ocp.CheckpointManagerOptions(
        best_fn=lambda metrics: metrics["score"], max_to_keep=1, keep_checkpoints_without_metrics=False
    )
    with perfkit.Checkpointer(tmp_path, options=options, handle_signals=True) as checkpointer:
        checkpointer.save(5, state(), metrics={"score": 9})
        signal.raise_signal(signal.SIGTERM)
        assert checkpointer.save(6, state(), metrics={"score": 1})
    reader = perfkit.Checkpointer(tmp_path)
    assert (reader.all_steps(), reader.metrics(6)) == ([5, 6], {"score": 1})


def test_a_signal_behind_the_latest_step_displaces_nothing_and_loses_nothing(tmp_path):
    with perfkit.Checkpointer(tmp_path, handle_signals=True) as checkpointer:
        checkpointer.save(5, state(5))
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(perfkit.CheckpointError, match=r"rewind.*behind-1"):
            checkpointer.save(1, state(1))
        assert checkpointer.all_steps() == [5]
    assert perfkit.Checkpointer(tmp_path / "set-aside" / "behind-1").restore(state)["w"][0] == 1


def test_an_earlier_failure_does_not_cost_the_save_after_a_signal(tmp_path, monkeypatch):
    with perfkit.Checkpointer(tmp_path, handle_signals=True) as checkpointer:
        with monkeypatch.context() as patch:
            patch.setattr(perfkit.checkpoint._integrity, "seal", lambda _: 1 / 0)
            checkpointer.save(1, state(1))
            checkpointer._run.manager.join()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(perfkit.CheckpointError, match="division by zero"):
            checkpointer.save(2, state(2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2"]


@pytest.mark.parametrize("closes_first", [0, 1])
def test_every_checkpointer_hears_a_signal_whichever_closes_first(tmp_path, closes_first, delivered):
    handler = signal.getsignal(signal.SIGTERM)
    three = [perfkit.Checkpointer(tmp_path / name, save_interval_steps=9, handle_signals=True) for name in "abc"]
    three.pop(closes_first).close()
    signal.raise_signal(signal.SIGTERM)
    for checkpointer in three:
        assert checkpointer.save(1, state()) and checkpointer.preempted
        checkpointer.close()
    assert (signal.getsignal(signal.SIGTERM), delivered) == (handler, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_none_acted_on_comes_again_after_every_save(tmp_path, number, monkeypatch):
    seen = []
    signal.signal(number, lambda *_: seen.append((tmp_path / "other" / "1").exists()))
    seal = perfkit.checkpoint._integrity.seal
    monkeypatch.setattr(perfkit.checkpoint._integrity, "seal", lambda item: time.sleep(0.3) or seal(item))
    with perfkit.Checkpointer(tmp_path / "other") as other, perfkit.Checkpointer(tmp_path / "a", handle_signals=True):
        with perfkit.Checkpointer(tmp_path / "b", handle_signals=True):
            other.save(1, state())
            signal.raise_signal(number)
        assert seen == []
    assert seen == [True]


def test_a_repeated_sigterm_does_not_spoil_a_clean_exit(tmp_path, delivered):
    with perfkit.Checkpointer(tmp_path, handle_signals=True) as checkpointer:
        signal.raise_signal(signal.SIGTERM)
        checkpointer.save(1, state())
        signal.raise_signal(signal.SIGTERM)
    assert delivered == []


def test_signals_pass_through_once_another_thread_has_closed_the_last(tmp_path, delivered):
    closer = threading.Thread(target=perfkit.Checkpointer(tmp_path, handle_signals=True).close)
    closer.start()
    closer.join()
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGINT)
    assert delivered == [signal.SIGTERM, signal.SIGINT]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_be_terminated_at_once(tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with perfkit.Checkpointer(tmp_path, handle_signals=True), contextlib.ExitStack() as stack:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        stack.callback(worker.kill)
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == -signal.SIGTERM


@pytest.mark.slow
def test_a_signal_after_the_last_save_ends_the_process_with_that_save_complete(tmp_path):
    process = start("abrupt_end.py", tmp_path, "late signal")
    out, err = wait(process)
    assert (process.returncode, out) == (-signal.SIGTERM, "evaluated\n"), err
    assert perfkit.Checkpointer(tmp_path).latest_step() == 2
