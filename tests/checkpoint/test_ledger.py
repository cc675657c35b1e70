"""A run's ledger, on a clock that only the tests move."""

import json
import shutil

import jax.numpy as jnp
import pytest

import perfkit
from perfkit import _spending
from perfkit.checkpoint._accounts import PROGRESS_FILE
from perfkit.cli._main import main


@pytest.fixture
def start(clock):
    """One start of a run that saves every tenth step. A step takes 20 seconds, and its batch one more."""

    def train(directory, last, *, rewind=None, every=1, at_the_end=lambda: None):
        with perfkit.Checkpointer(directory, save_interval_steps=10) as checkpointer:
            if rewind is not None:
                checkpointer.rewind(rewind)
            state, first = checkpointer.restore_or_init(lambda: jnp.zeros(2))
            for step in range(first + 1, last + 1):
                with _spending.Spending("data_wait"):
                    clock.advance(1)
                clock.advance(20)
                if step % every == 0:
                    checkpointer.save(step, state)
            checkpointer.wait()
            at_the_end()
        clock.advance(10_000)
        return checkpointer.ledger()

    return train


def test_it_adds_up_over_starts_and_leaves_out_the_time_between_them(start, tmp_path):
    start(tmp_path, 10)
    assert start(tmp_path, 20) == perfkit.Ledger(training=400, data_wait=20, furthest_step=20)
    assert not (tmp_path / PROGRESS_FILE).exists()


@pytest.mark.parametrize("every", [1, 10], ids=["save at each step", "save when due"])
def test_steps_that_a_killed_start_had_not_saved_are_lost(every, start, tmp_path):
    start(tmp_path / "run", 14, at_the_end=lambda: shutil.copytree(tmp_path / "run", tmp_path / "killed"))
    ledger = start(tmp_path / "killed", 20, every=every)
    assert ledger == perfkit.Ledger(training=400, data_wait=24, lost=80, lost_steps=4, furthest_step=20)


def test_a_run_that_keeps_dying_before_its_next_save_loses_each_try(start, tmp_path):
    for last in 14, 12, 13:
        start(tmp_path, last)
    assert start(tmp_path, 20).lost_steps == 2 + 3 + 4


def test_a_rewind_loses_the_later_steps(start, tmp_path):
    start(tmp_path, 20)
    assert start(tmp_path, 30, rewind=10) == perfkit.Ledger(
        600, data_wait=40, lost=200, lost_steps=10, furthest_step=30
    )


def test_a_rewind_by_another_program_keeps_the_time_of_the_later_steps(start, tmp_path):
    start(tmp_path, 20)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.rewind(10)
    assert start(tmp_path, 30) == perfkit.Ledger(600, data_wait=40, lost=200, lost_steps=10, furthest_step=30)


def test_a_run_that_dies_of_a_refused_save_has_lost_the_steps_before_it(start, clock, tmp_path):
    with pytest.raises(TypeError), perfkit.Checkpointer(tmp_path, save_interval_steps=10) as checkpointer:
        for step in range(1, 21):
            clock.advance(1)
            checkpointer.save(step, jnp.zeros(2) if step < 20 else object())
    assert start(tmp_path, 20).lost_steps == 9


def test_a_reference_from_an_earlier_step_loses_nothing(start, tmp_path):
    start(tmp_path, 20)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state = checkpointer.restore(jnp.zeros(2))
        checkpointer.restore(state, 10)
        checkpointer.save(21, state)
    assert checkpointer.ledger().lost_steps == 0


def test_a_look_at_an_earlier_step_loses_nothing(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, jnp.zeros(2))
        checkpointer.restore(jnp.zeros(2), 1)
        checkpointer.save(3, perfkit.compile(jnp.sin)(jnp.zeros(2)))
    ledger = checkpointer.ledger()
    assert ledger.lost_steps == 0 and min(ledger.compiling, ledger.saving, ledger.restoring) > 0


def test_a_look_before_training_and_a_refused_save_lose_nothing(start, tmp_path):
    start(tmp_path, 20)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.restore_or_init(lambda: jnp.zeros(2))
        checkpointer.restore(state, 10)
        with pytest.raises(TypeError):
            checkpointer.save(10**6, object())
        checkpointer.save(30, state)
    assert start(tmp_path, 40).lost_steps == 0


def test_the_time_after_the_last_save_counts_and_needs_no_restore_to_be_read(start, clock, tmp_path):
    start(tmp_path, 10, at_the_end=lambda: clock.advance(50))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.ledger().training == 250


def test_a_run_whose_steps_were_deleted_starts_a_new_ledger(start, tmp_path):
    start(tmp_path, 14)
    for step in "1", "10":
        shutil.rmtree(tmp_path / step)
    assert start(tmp_path, 10) == perfkit.Ledger(training=200, data_wait=10, furthest_step=10)


@pytest.mark.parametrize("text", ["{", "[]", '{"training": "long"}', '{"training": NaN}', "[" * 4000])
def test_a_spoilt_progress_file_costs_only_its_own_figures(text, start, tmp_path):
    start(tmp_path, 14)
    (tmp_path / PROGRESS_FILE).write_text(text)
    assert start(tmp_path, 20) == perfkit.Ledger(training=400, data_wait=20, furthest_step=20)


def test_the_report_has_the_ledger_and_an_earlier_starts_profile(tmp_path, monkeypatch, capsys):
    for step in 1, 2:
        monkeypatch.setattr(_spending, "profiles", {})
        with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
            state, _ = checkpointer.restore_or_init(lambda: jnp.ones((64, 64)))
            if step == 1:
                seconds = perfkit.profile(lambda x: x @ x, state).seconds
            checkpointer.save(step, state)
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [profile["seconds"] for profile in found["profiles"].values()] == [seconds]
    assert found["ledger"]["furthest_step"] == 2
    page = (tmp_path / "page.html").read_text()
    assert "over all starts" in page and "&lt;lambda&gt;" in page and "524.3 KFLOP" in page
