import re
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import perfkit
from counting import counted, note_trace
from perfkit._compat import executables


def state(value=0.0):
    return {"w": jnp.full(2, value, jnp.float32)}


def double(x):
    note_trace()
    return x * 2


def restart(monkeypatch, directory):
    """Forget every executable, as far as one process can. `test_restarts.py` has the real thing."""
    perfkit.cache.clear_cache()
    monkeypatch.setenv("PERFKIT_CACHE_DIR", str(directory / "another cache"))


def test_interval_retention_force_and_extra(tmp_path):
    with perfkit.Checkpointer(tmp_path, max_to_keep=2, save_interval_steps=3) as checkpointer:
        assert checkpointer.restore_or_init(state)[1] == 0
        due = [
            n for n in range(1, 8) if checkpointer.save(np.int64(n), state(n), extra={"at": jnp.asarray(n), "é": 2**70})
        ]
        assert due == [1, 3, 6]
        assert checkpointer.save(7, state(7), force=True)
        assert not checkpointer.save(7, state(7), force=True)
        with pytest.raises(perfkit.CheckpointError, match="already has step 7"):
            checkpointer.save(5, state(), force=True)
        assert (checkpointer.all_steps(), checkpointer.latest_step()) == ([6, 7], 7)
        assert (checkpointer.extra(6), checkpointer.extra()) == ({"at": 6, "é": 2**70}, None)
        assert checkpointer.restore(state, 6)["w"][0] == 6
        with pytest.raises(FileNotFoundError, match=r"no step 3.*\[6, 7\]"):
            checkpointer.restore(state, 3)
        with pytest.raises(TypeError, match="`extra` must be JSON"):
            checkpointer.save(9, state(), extra={"x": object()})
    with pytest.raises(perfkit.CheckpointError, match="closed"):
        checkpointer.save(12, state())


def test_no_restore_waits_for_an_executable_that_is_loading(tmp_path, monkeypatch):
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, {"w": perfkit.compile(double)(state(1)["w"])})
    restart(monkeypatch, tmp_path)
    load, restored, waits = executables.load, threading.Event(), []
    monkeypatch.setattr(executables, "load", lambda *args: waits.append(restored.wait(60)) or load(*args))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        first, second = checkpointer.restore(state), checkpointer.restore(state)
    restored.set()
    assert perfkit.compile(double)(second["w"])[0] == 2 * first["w"][0] == 4
    assert waits == [True]


def test_orbax_options_keep_the_best_by_metrics(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min", step_prefix="at")
    with perfkit.Checkpointer(tmp_path, max_to_keep=1, options=options) as checkpointer:
        for step, loss in enumerate([3.0, 1.0, 2.0]):
            checkpointer.save(step, state(loss), metrics={"loss": jnp.asarray(loss)})
        assert checkpointer.restore(state, checkpointer.best_step())["w"][0] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["at_1", "at_2"]


@pytest.mark.parametrize("spelling", ["run é 模型/", "./a/../run é 模型", "~/run é 模型"])
def test_awkward_paths_and_stray_files(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with perfkit.Checkpointer(spelling) as checkpointer:
        monkeypatch.chdir("/")
        checkpointer.save(1, state(1))
    directory = tmp_path / "run é 模型"
    for stray in ".DS_Store", "notes.txt", "7":
        (directory / stray).write_text("mine")
    (directory / "logs").mkdir()
    (directory / "2024").mkdir()
    with perfkit.Checkpointer(directory, max_to_keep=1) as checkpointer:
        restored, step = checkpointer.restore_or_init(state)
        checkpointer.save(2, restored)
    assert (step, restored["w"][0]) == (1, 1)
    assert {path.name for path in directory.iterdir()} == {".DS_Store", "notes.txt", "7", "logs", "2024", "2"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file", "it is a file"),
        ("file/run", "Not a directory"),
        ("1", "one step"),
        ("lr[0.1]/run", "brackets"),
        ("runs\\first", "backslash"),
        ("2**10", "asterisks"),
        ("a.__lock/run", "__lock"),
    ],
)
def test_an_unusable_directory_is_named(tmp_path, name, cause):
    (tmp_path / "file").write_text("mine")
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state())
    with pytest.raises(perfkit.CheckpointError, match=f"{re.escape(name)} cannot be used.*{cause}"):
        perfkit.Checkpointer(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_to_keep": 0}, "max_to_keep must be at least 1"),
        ({"save_interval_steps": 2.5}, "save_interval_steps must be an integer"),
        ({"keep_best": "loss"}, "a metric's name and a mode"),
        ({"keep_best": ("loss", "lowest")}, "'min' or 'max'"),
        ({"trust": "no"}, "trust must be True or False"),
        ({"options": {"max_to_keep": 1}}, "CheckpointManagerOptions"),
        ({"max_to_keep": 2, "options": ocp.CheckpointManagerOptions(max_to_keep=3)}, "contradicts"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_made(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        perfkit.Checkpointer(tmp_path / "run", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_reader_follows_a_writer(tmp_path):
    with perfkit.Checkpointer(tmp_path) as reader, perfkit.Checkpointer(tmp_path, max_to_keep=1) as writer:
        for step in 1, 2:
            writer.save(step, state(step))
            writer.wait()
            assert reader.restore(state)["w"][0] == reader.latest_step() == step


def test_a_failed_save_is_reported_once_and_the_next_one_works(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state(1))
        (tmp_path / "2").write_text("in the way")
        with pytest.raises(perfkit.CheckpointError, match="earlier steps are intact"):
            checkpointer.save(2, state(2))
            checkpointer.wait()
        assert checkpointer.save(3, state(3))
        assert checkpointer.restore(state)["w"][0] == 3 and checkpointer.all_steps() == [1, 3]


def test_damaged_weights_are_an_error_and_never_a_fresh_start(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state())
    shutil.rmtree(tmp_path / "1" / "state" / "d")
    with pytest.raises(perfkit.CheckpointError, match=r"Step 1 .* cannot be read"):
        perfkit.Checkpointer(tmp_path).restore_or_init(state)


@pytest.mark.parametrize("damaged", ["_METADATA", "manifest.ocdbt"])
def test_damaged_executables_cost_one_warning_and_a_compile(tmp_path, monkeypatch, damaged):
    perfkit.compile(double)(1.0)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state(1), extra="kept")
    (tmp_path / "1" / "perfkit" / damaged).write_text("{")
    restart(monkeypatch, tmp_path)
    checkpointer, step = perfkit.Checkpointer(tmp_path), perfkit.compile(double)
    with pytest.warns(perfkit.CacheWarning, match="cannot be read") as caught:
        assert step(checkpointer.restore(state)["w"])[0] == 2
    assert (len(caught), checkpointer.extra(), step.status().source) == (1, "kept", "compiled")
    assert "cannot be read" in step.status().reason


def test_cache_false_keeps_executables_off_the_disk_and_out_of_checkpoints(cache_dir):
    assert perfkit.compile(double, cache=False)(1.0) == 2
    assert list(perfkit.export_cache()) == ["format"] and list(cache_dir.iterdir()) == []


def test_a_newer_executable_replaces_a_restored_one_for_the_same_signature(tmp_path, monkeypatch):
    def scaling(factor):
        return perfkit.compile(lambda x: x * factor)

    scaling(2)(1.0), perfkit.compile(double)(1.0)
    item = perfkit.export_cache()
    restart(monkeypatch, tmp_path)
    perfkit.import_cache(item)
    assert scaling(3)(1.0) == 3
    assert len(perfkit.export_cache()["manifests"]) == 2


def through_v0(handler_arguments):
    def through(directory, item):
        save, restore = handler_arguments
        with ocp.CheckpointManager(directory) as manager:
            manager.save(1, args=ocp.args.Composite(weights=ocp.args.StandardSave({"w": np.ones(2)}), cache=save(item)))
        with ocp.CheckpointManager(directory) as manager:
            return manager.restore(1, args=ocp.args.Composite(cache=restore()))["cache"]

    return through


def through_v1(directory, item):
    from orbax.checkpoint import v1

    v1.save_checkpointables(directory / "1", {"weights": {"w": np.ones(2)}, "cache": item})
    return v1.load_checkpointables(directory / "1")["cache"]


@pytest.mark.parametrize(
    "through",
    [
        through_v0((ocp.args.PyTreeSave, ocp.args.PyTreeRestore)),
        through_v0((ocp.args.StandardSave, ocp.args.StandardRestore)),
        through_v1,
    ],
    ids=["v0 pytree", "v0 standard", "v1"],
)
def test_executables_travel_through_a_users_own_manager(tmp_path, monkeypatch, through):
    perfkit.import_cache(through(tmp_path / "empty", perfkit.export_cache()))
    perfkit.compile(double)(1.0)
    item = through(tmp_path / "run", perfkit.export_cache())
    restart(monkeypatch, tmp_path)
    perfkit.import_cache(item)
    step = perfkit.compile(double)
    with counted() as counts:
        assert np.asarray(step(1.0)) == 2
    assert (counts["traces"], counts["compiles"], step.status().source) == (0, 0, "checkpoint")


def test_import_cache_refuses_something_else():
    with pytest.raises(TypeError, match="export_cache"):
        perfkit.import_cache({"weights": np.ones(2)})
