import json
import random
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import perfkit
from perfkit.cli._main import main


def weights(seed):
    values = np.random.default_rng(seed)
    return {"large": jnp.asarray(values.normal(size=3000)), "small": values.normal(size=3), "name": f"run {seed}"}


@pytest.fixture
def run(tmp_path):
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, weights(step), extra={"position": step})
    return tmp_path / "run"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def flip(file, bit):
    data = bytearray(file.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    file.write_bytes(data)


def flip_the_weights(step):
    file = max(files_in(step / "state"), key=lambda path: path.stat().st_size)
    flip(file, 4 * file.stat().st_size)


def is_step(state, step):
    return all(np.array_equal(state[name], value) for name, value in weights(step).items())


@pytest.mark.filterwarnings("ignore::perfkit.PerfkitWarning")
@pytest.mark.slow
def test_no_flipped_bit_in_any_file_restores_silently_or_blocks_the_run(run, thorough):
    choices = random.Random(0)
    files = [file for file in files_in(run / "2") if "perfkit" not in file.relative_to(run).parts]
    largest = max(files, key=lambda path: path.stat().st_size)
    noticed = []
    for file in [largest] * (200 if thorough else 10) + files * (40 if thorough else 3):
        bit = choices.randrange(8 * file.stat().st_size)
        flip(file, bit)
        with perfkit.Checkpointer(run) as checkpointer:
            state, step = checkpointer.restore_or_init(lambda: weights(0))
            assert is_step(state, step) and checkpointer.extra() == {"position": step}, (file, bit)
        flip(file, bit)
        noticed += [step == 1] * (file == largest)
    assert sum(noticed) > 0.8 * len(noticed)  # The rest of that file is an index that nothing reads any more.


def cut_short(step):
    file = max(files_in(step / "state"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:100])


@pytest.mark.parametrize(
    "harm",
    [
        flip_the_weights,
        cut_short,
        lambda step: shutil.rmtree(step / "state"),
        lambda step: (step / "state" / "manifest.ocdbt").unlink(),
        lambda step: (step / "state" / "_METADATA").write_bytes(b""),
    ],
)
def test_a_damaged_step_is_passed_over_and_set_aside_by_the_first_save(run, harm):
    harm(run / "2")
    with perfkit.Checkpointer(run, max_to_keep=1) as checkpointer:
        with pytest.warns(perfkit.PerfkitWarning, match=r"Step 2 .* damaged.* Step 1 is restored instead"):
            state, step = checkpointer.restore_or_init(lambda: weights(0))
        assert step == 1 and is_step(state, 1) and not (run / "set-aside").exists()
        with pytest.raises(perfkit.CheckpointError, match="damaged"):
            checkpointer.restore(weights(0))
        assert checkpointer.save(2, weights(7))
        assert is_step(checkpointer.restore(weights(0)), 7)
    assert (run / "set-aside" / "damaged-2" / "2").is_dir()


def test_with_no_intact_step_it_raises_until_the_run_is_rewound(run):
    for step in "12":
        flip_the_weights(run / step)
    with perfkit.Checkpointer(run) as checkpointer:
        with pytest.raises(perfkit.CheckpointError, match="No step is intact"):
            checkpointer.restore_or_init(lambda: weights(0))
        checkpointer.rewind(0)
        assert checkpointer.restore_or_init(lambda: weights(0))[1] == 0


@pytest.mark.parametrize("error", [TimeoutError("slow"), ValueError("UNAVAILABLE: retry"), OSError(5, "I/O error")])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_failure_that_may_pass_is_not_damage(run, monkeypatch, error, is_lasting):
    def fail(*args, **kwargs):
        raise error

    with perfkit.Checkpointer(run) as checkpointer:
        with monkeypatch.context() as patch:
            patch.setattr("tensorstore.open" if is_lasting else "perfkit._compat.orbax_arrays.read_onto_host", fail)
            with pytest.raises(perfkit.CheckpointError, match=r"Step 2 .* cannot be read: "):
                checkpointer.restore_or_init(lambda: weights(0))
        checkpointer.save(3, weights(3))
    assert checkpointer.all_steps() == [1, 2, 3]


def test_plain_orbax_reads_a_whole_step_and_checks_it_too(run):
    flip_the_weights(run / "2")
    with ocp.CheckpointManager(run) as manager, pytest.warns(UserWarning, match="Sharding info"):
        assert np.array_equal(manager.restore(1)["state"]["large"], weights(1)["large"])
        with pytest.raises(Exception, match=r"checksum|orrupt"):
            manager.restore(2)


def test_inspect_verifies_the_data(run, capsys):
    flip_the_weights(run / "2")
    assert main(["inspect", str(run), "--verify", "--step", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verified"] == {"has_checksums": True, "arrays_with_nan": []}
    assert main(["inspect", str(run)]) == 0
    assert main(["inspect", str(run), "--verify"]) == 1
    assert "the array large cannot be read" in capsys.readouterr().err
