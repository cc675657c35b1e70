import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import perfkit
from perfkit.checkpoint._integrity import has_nan

POLICIES = ocp.checkpoint_managers


def state(value=0.0):
    return {"w": jnp.full(2, value, jnp.float32)}


def loss_of(metrics):
    return metrics["loss"]


def kept(directory, values, losses=None, make=state, **options):
    """Each step is saved by a new checkpointer, so that all it knows comes from the directory."""
    for step, value in enumerate(values, 1):
        with perfkit.Checkpointer(directory, **options) as checkpointer:
            checkpointer.save(step, make(value), metrics=losses and {"loss": losses[step - 1]})
    return checkpointer.all_steps()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_to_keep": 1, "keep_best": ("loss", "min")}, [2, 5]),
        ({"max_to_keep": 2, "keep_best": ("loss", "max")}, [3, 4, 5]),
        ({"options": ocp.CheckpointManagerOptions(max_to_keep=2, best_fn=loss_of, best_mode="min")}, [2, 3, 5]),
        ({"options": ocp.CheckpointManagerOptions(max_to_keep=1, best_fn=loss_of)}, [3, 5]),
        (
            {
                "options": ocp.CheckpointManagerOptions(
                    preservation_policy=POLICIES.AnyPreservationPolicy(
                        [POLICIES.BestN(get_metric_fn=loss_of, reverse=True, n=1)]
                    )
                )
            },
            [2, 5],
        ),
    ],
)
def test_the_best_and_the_latest_stay_and_nan_ranks_last(tmp_path, options, steps):
    assert kept(tmp_path, [0] * 5, [math.nan, 1.0, 3.0, math.nan, math.nan], **options) == steps


def test_any_reader_learns_the_best_step_and_its_metrics(tmp_path):
    kept(tmp_path, [0] * 3, [2.0, jnp.asarray(1.0), 1.0], keep_best=("loss", "min"))
    reader = perfkit.Checkpointer(tmp_path)
    assert (reader.best_step(), reader.metrics(2), reader.metrics()) == (2, {"loss": 1.0}, {"loss": 1.0})
    with pytest.raises(ValueError, match="keep_best"):
        perfkit.Checkpointer(tmp_path / "unranked").best_step()


def test_metrics_that_cannot_rank_are_named(tmp_path):
    with perfkit.Checkpointer(tmp_path, keep_best=("loss", "min")) as checkpointer:
        checkpointer.save(1, state())
        with pytest.warns(perfkit.PerfkitWarning, match="lack 'loss'.*val_loss"):
            assert checkpointer.save(2, state(), metrics={"val_loss": 1.0})
        for metrics in 1.0, {"loss": "low"}, {"loss": [1.0, 2.0]}:
            with pytest.raises(TypeError, match=r"metrics by name|number"):
                checkpointer.save(3, state(), metrics=metrics)
        assert checkpointer.best_step() is None


def split(value):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    return jax.device_put(jnp.zeros(8, jnp.bfloat16).at[-1].set(value), jax.NamedSharding(mesh, jax.P("x")))


@pytest.mark.parametrize("make", [state, split, lambda value: np.full(2, value)], ids=["device", "split", "host"])
def test_the_last_step_without_nans_stays_until_there_is_a_newer_one(tmp_path, make):
    assert kept(tmp_path, [1.0, 2.0, math.nan, math.nan], make=make, max_to_keep=1) == [2, 4]
    with perfkit.Checkpointer(tmp_path, max_to_keep=1) as checkpointer:
        checkpointer.save(5, make(math.inf))
    assert checkpointer.all_steps() == [5]


def test_a_placeholder_nan_does_not_hide_a_divergence(tmp_path):
    def make(value):
        return {**state(value), "best": jnp.float32(math.nan)}

    assert kept(tmp_path, [1.0, 2.0, math.nan, math.nan], make=make, max_to_keep=1) == [2, 4]


def test_a_policy_that_keeps_nothing_or_fails_costs_no_step(tmp_path):
    assert kept(tmp_path, [1, 2], options=ocp.CheckpointManagerOptions(max_to_keep=0)) == [2]

    class Broken:
        def should_preserve(self, checkpoints, *, context):
            raise ZeroDivisionError

    options = ocp.CheckpointManagerOptions(preservation_policy=Broken())
    with (
        pytest.warns(perfkit.PerfkitWarning, match="could not be deleted: ZeroDivisionError"),
        perfkit.Checkpointer(tmp_path, options=options) as checkpointer,
    ):
        checkpointer.save(3, state())
    assert checkpointer.all_steps() == [2, 3]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, np.complex64])
def test_nans_are_found_as_numpy_finds_them(dtype):
    for value in 0.0, -3.0, math.inf, -math.inf, math.nan, -math.nan:
        array = np.array([[1.0, value], [-1.0, 0.0]]).astype(dtype)
        for view in array, array.T, array[0, 1, ...]:
            assert has_nan(view) == np.isnan(view).any()


def test_going_back_takes_a_rewind_which_sets_later_steps_aside(tmp_path):
    kept(tmp_path, [1, 2, 3])
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(state, 1)
        for step in 2, 3:
            with pytest.raises(perfkit.CheckpointError, match="rewind"):
                checkpointer.save(step, state(7))
        with pytest.raises(FileNotFoundError, match="no step 9"):
            checkpointer.rewind(9)
        checkpointer.rewind(1)
        assert not checkpointer.save(1, state(1))
        assert checkpointer.save(2, state(7))
        checkpointer.rewind(1)
        checkpointer.rewind(0)
        assert checkpointer.restore_or_init(state)[1] == 0
    aside = {path.name: perfkit.Checkpointer(path) for path in (tmp_path / "set-aside").iterdir()}
    assert {name: (run.all_steps(), run.restore(state)["w"][0]) for name, run in aside.items()} == {
        "rewound-1": ([2, 3], 3),
        "rewound-1-2": ([2], 7),
        "rewound-0": ([1], 1),
    }


def test_a_step_behind_the_latest_that_is_not_due_is_no_error(tmp_path):
    options = ocp.CheckpointManagerOptions(save_interval_steps=5)
    with perfkit.Checkpointer(tmp_path, options=options) as checkpointer:
        checkpointer.save(10, state())
        assert not checkpointer.save(4, state())
        with pytest.raises(perfkit.CheckpointError, match="rewind"):
            checkpointer.save(5, state())


def test_the_final_save_after_a_look_at_the_best_step_is_no_error(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state(1))
        checkpointer.save(2, final := state(2))
        checkpointer.restore(state, 1)
        assert not checkpointer.save(2, final, force=True)


def test_a_slow_deletion_in_the_background_never_takes_a_step_that_was_saved_anew(tmp_path, monkeypatch):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_background_delete=True, step_prefix="at")
    with perfkit.Checkpointer(tmp_path, options=options) as checkpointer:
        deleter = checkpointer._run.manager._checkpoint_deleter
        monkeypatch.setattr(deleter, "delete", lambda step, delete=deleter.delete: time.sleep(0.3) or delete(step))
        for step in 1, 2:
            checkpointer.save(step, state(step))
        checkpointer.rewind(0)
        assert checkpointer.save(1, state(7))
    assert perfkit.Checkpointer(tmp_path, options=options).restore(state)["w"][0] == 7
    assert perfkit.Checkpointer(tmp_path / "set-aside" / "rewound-0").all_steps() == [2]


def test_good_weights_beside_a_placeholder_outlive_nan_weights_beside_a_number(tmp_path):
    pairs = [(1.0, math.nan), (2.0, math.nan), (math.nan, 0.0)]
    assert kept(tmp_path, pairs, make=lambda pair: list(map(jnp.float32, pair)), max_to_keep=1) == [2, 3]
