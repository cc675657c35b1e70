import shutil
import signal

import jax.numpy as jnp
import pytest

import examples
import perfkit
from processes import run, start, wait


def test_a_new_process_with_only_the_checkpoint_resumes_warm(tmp_path):
    cold, warm = (
        run("train.py", tmp_path / "run", stop, "--styles", "nnx", PERFKIT_CACHE_DIR=tmp_path / str(stop))["nnx"]
        for stop in (1, 2)
    )
    assert (cold["first"], cold["traces"], cold["source"]) == (0, 1, "compiled")
    assert (warm["first"], warm["traces"], warm["compiles"], warm["source"]) == (1, 0, 0, "checkpoint")


@pytest.mark.slow
def test_every_style_resumes_warm_and_bit_for_bit_somewhere_else(tmp_path):
    def train(directory, stop, *options, **variables):
        (home := tmp_path / f"home of {directory} {stop}").mkdir()
        variables.update(cwd=home, HOME=home, PERFKIT_CACHE_DIR=home, PYTHONHASHSEED=stop)
        return run("train.py", tmp_path / directory, stop, "--styles", *examples.STYLES, *options, **variables)

    whole, head = train("whole", 7), train("first", 3, "--evaluate")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    shutil.copy(examples.__file__, tmp_path)  # Another checkout, with shifted lines.
    (tmp_path / "examples.py").write_text("\n\n" + (tmp_path / "examples.py").read_text())
    middle = train("moved", 5, "--other-work", PYTHONPATH=f"{tmp_path}:{examples.__file__.rpartition('/')[0]}")
    tail = train("moved", 7, "--evaluate")  # Its eval step was carried through a run that never called it.
    for style in examples.STYLES:
        assert head[style]["losses"] + middle[style]["losses"] + tail[style]["losses"] == whole[style]["losses"]
        for leg in middle, tail:
            assert (leg[style]["traces"], leg[style]["compiles"], leg[style]["source"]) == (0, 0, "checkpoint"), leg
    assert whole["weak"]["reasons"][1] == "state['average'] changed from weak float32[] to float32[]"
    assert middle["stderr"] == ""


@pytest.mark.parametrize(("how", "status"), [("return", 0), ("raise", 1), ("exit", 3)])
@pytest.mark.slow
def test_a_save_completes_although_the_script_never_closes(tmp_path, how, status):
    process = start("abrupt_end.py", tmp_path, how)
    _, err = wait(process)
    assert process.returncode == status, err
    assert perfkit.Checkpointer(tmp_path).restore({"w": jnp.zeros(8)})["w"][0] == 2


@pytest.mark.parametrize(("how", "status"), [("kill", -signal.SIGKILL), ("fail", 1)])
@pytest.mark.slow
def test_after_an_unfinished_save_the_last_complete_step_restores(tmp_path, how, status):
    process = start("abrupt_end.py", tmp_path, how)
    _, err = wait(process)
    assert process.returncode == status, err
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, step = checkpointer.restore_or_init(lambda: {"w": jnp.zeros(8)})
        assert (step, state["w"][0]) == (1, 1)
        assert checkpointer.save(2, state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
