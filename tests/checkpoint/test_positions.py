"""Loaders and generators in a state go on where they stopped."""

import runpy
import shutil
import signal
from pathlib import Path

import equinox as eqx
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perfkit
from perfkit.checkpoint import _places


class Counter:
    """A loader with PyTorch's names for the two methods."""

    def __init__(self, place=None):
        self.place = place

    def state_dict(self):
        return self.place

    def load_state_dict(self, place):
        self.place = place


class Noisy(nnx.Module):
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Holder(eqx.Module):
    rng: np.random.Generator


def dataset():
    return grain.MapDataset.range(100).shuffle(seed=0).batch(2).to_iter_dataset(grain.ReadOptions(0, 0))


def draw(source):
    source = getattr(source, "rng", source)
    if isinstance(source, np.random.Generator):
        return source.random(), source.spawn(1)[0].random()
    if isinstance(source, np.random.RandomState):
        return source.normal()
    return next(source).tolist()


SOURCES = {
    "Generator": lambda: np.random.default_rng(0),
    "MT19937": lambda: np.random.Generator(np.random.MT19937(0)),
    "RandomState": lambda: np.random.RandomState(0),
    "Grain": lambda: iter(dataset()),
    "prefetched Grain": lambda: perfkit.prefetch(dataset()),
    "in an NNX module": Noisy,
    "in an Equinox module": lambda: Holder(np.random.default_rng(0)),
}


@pytest.mark.parametrize("has_mesh", [False, True])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_run_that_stops_twice_draws_what_an_unbroken_one_does(make, has_mesh, tmp_path, caplog):
    mesh = perfkit.DistributedUtils.create_mesh((2,), ("data",)) if has_mesh else None
    drawn = []
    for _ in range(3):
        with perfkit.Checkpointer(tmp_path) as checkpointer:
            state, start = checkpointer.restore_or_init(lambda: {"w": jnp.zeros(2), "data": make()}, mesh=mesh)
            drawn += [draw(state["data"]) for _ in range(3)]
            checkpointer.save(start + 3, state)
            draw(state["data"])  # While the save is still being written.
    unbroken = make()
    assert drawn == [draw(unbroken) for _ in range(9)]
    assert "had to compute" not in caplog.text


def test_a_save_that_a_signal_forces_has_the_position(tmp_path):
    def init():
        return jnp.zeros(2), perfkit.prefetch(range(100))

    with perfkit.Checkpointer(tmp_path, save_interval_steps=1000, handle_signals=True) as checkpointer:
        state, _ = checkpointer.restore_or_init(init)
        for batch in state[1]:
            if batch == 4:
                signal.raise_signal(signal.SIGTERM)
            checkpointer.save(batch + 1, state)
            if checkpointer.preempted:
                break
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        (_, batches), start = checkpointer.restore_or_init(init)
    assert next(batches) == start == 5


def test_a_position_comes_back_with_its_types(tmp_path):
    place = {1: (b"\xff", 2**100), "__binary__": None, "order": np.arange(3, dtype=np.uint16), "key": jax.random.key(3)}
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, [jnp.zeros(2), Counter(place)])
    loader = Counter()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.restore([jnp.zeros(2), loader])[1] is loader
    assert repr(loader.place) == repr(place)


def test_a_look_at_an_earlier_step_leaves_the_live_generator_alone(tmp_path):
    state = [jnp.zeros(2), np.random.default_rng(0)]
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        first = state[1].random()
        assert checkpointer.restore(state)[1].random() == first
    assert state[1].random() == np.random.default_rng(0).random(2)[1]


class Slotted:
    """A loader that cannot be referred to weakly."""

    __slots__ = ("index",)

    def __init__(self):
        self.index = 0

    def __next__(self):
        self.index += 1
        return np.array(self.index)

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.index = index


LOADERS = {"Grain": SOURCES["Grain"], "prefetched Grain": SOURCES["prefetched Grain"], "slotted": Slotted}


def run_past_two_saves(checkpointer, make):
    """Draw four batches, with saves after the first two. Returns the state, and what an unbroken run draws."""
    state, _ = checkpointer.restore_or_init(lambda: {"w": jnp.zeros(2), "data": make()})
    for index in range(1, 5):
        draw(state["data"])
        state["w"] += 1
        if index <= 2:
            checkpointer.save(index, state)
    unbroken = make()
    return state, [draw(unbroken) for _ in range(8)]


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_look_at_a_step_leaves_the_live_loader_alone(make, tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, batches = run_past_two_saves(checkpointer, make)
        for step in 1, 2:
            assert checkpointer.restore(state, step)["w"][0] == step
        checkpointer.restore(lambda: {"w": jnp.zeros(2), "data": state["data"]}, 1)
        assert draw(checkpointer.restore(lambda: {"w": jnp.zeros(2), "data": make()}, 1)["data"]) == batches[1]
    with perfkit.Checkpointer(tmp_path) as another:
        another.restore(state, 1)
    assert draw(state["data"]) == batches[4]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_live_loader_goes_back_only_after_a_rewind(make, step, tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, batches = run_past_two_saves(checkpointer, make)
        state = checkpointer.restore(state, step)
        advice = rf"state\['data'\] was not restored .* call rewind\({step}\)"
        with pytest.raises(perfkit.CheckpointError, match=advice):
            draw(state["data"])
        with pytest.raises(AttributeError, match=advice):
            state["data"].next_batch()

        checkpointer.rewind(step)
        state = checkpointer.restore(state)
        assert draw(state["data"]) == batches[step]
        checkpointer.restore(state)  # This one is a look again.
        assert draw(state["data"]) == batches[step + 1]


def counting_state():
    return {"w": jnp.zeros(2), "data": perfkit.prefetch(range(99))}


def test_a_look_leaves_alone_a_loader_that_no_step_holds_yet(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = run_past_two_saves(checkpointer, SOURCES["prefetched Grain"])
        state["data"] = iter(dataset())  # For the next epoch.
        checkpointer.restore(state, 2)
    assert draw(state["data"]) == draw(iter(dataset()))


def test_a_rewind_after_the_restore_does_not_make_the_next_look_a_return(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        _, batches = run_past_two_saves(checkpointer, SOURCES["Grain"])
        state = checkpointer.restore(lambda: {"w": jnp.zeros(2), "data": iter(dataset())}, 1)
        checkpointer.rewind(1)
        assert draw(state["data"]) == batches[1]
        checkpointer.restore(state, 1)
    assert draw(state["data"]) == batches[2]


def test_a_loop_that_keeps_its_loader_saves_where_that_is(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.restore_or_init(counting_state)
        for batch in state["data"]:
            if batch == 3:
                state = checkpointer.restore(state)
            checkpointer.save(batch + 1, state)
            if batch == 4:
                break
        assert next(checkpointer.restore(counting_state)["data"]) == 5


def test_a_generator_stays_the_one_that_a_loader_draws_from(tmp_path):
    def init():
        rng = np.random.default_rng(0)
        return {"w": jnp.zeros(2), "rng": rng}, rng.random

    state, sample = init()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        sample()
        checkpointer.save(1, state)
        expected = sample()
        checkpointer.rewind(1)
        checkpointer.restore(state)
        assert sample() == expected
    state, sample = init()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(state)
    assert sample() == expected


def test_a_second_open_checkpointer_cannot_resume_with_the_running_loader(tmp_path):
    state = counting_state()
    with perfkit.Checkpointer(tmp_path / "best") as best:
        with perfkit.Checkpointer(tmp_path / "latest") as latest:
            for checkpointer in latest, best:
                checkpointer.restore_or_init(lambda: state)
                checkpointer.save(1, state)
            next(state["data"])
            with pytest.raises(perfkit.CheckpointError, match=r"state\['data'\] .* another open Checkpointer"):
                best.restore_or_init(lambda: state)
            assert next(state["data"]) == 1
            latest.restore_or_init(lambda: state)
            assert next(state["data"]) == 0
        best.restore_or_init(lambda: state)
    assert next(state["data"]) == 0


def test_a_look_does_not_even_ask_the_live_loader_where_it_is(tmp_path, monkeypatch):
    state = [jnp.zeros(2), Counter(3)]
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        monkeypatch.setattr(Counter, "state_dict", pytest.fail)  # torchdata's starts the next epoch's workers.
        assert checkpointer.restore(state)[1] is not state[1]


def test_a_look_leaves_alone_what_the_function_shares_with_the_live_state(tmp_path):
    iterator = iter(dataset())
    rng = np.random.default_rng(0)

    def init():
        return jnp.zeros(2), perfkit.prefetch(iterator), rng

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.restore_or_init(init)
        checkpointer.save(1, state)
        drawn = [draw(state[1]) for _ in range(3)]
        first = rng.random()
        assert checkpointer.restore(init)[2].random() == first
    drawn += [draw(state[1]) for _ in range(6)]
    assert drawn == [batch.tolist() for batch in dataset()][:9]
    assert rng.random() == np.random.default_rng(0).random(2)[1]


def test_a_model_whose_loader_is_withheld_can_be_evaluated(tmp_path):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.loader = Counter(0)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model)
        model.loader.place = 5
        earlier = checkpointer.restore(model)
    evaluate = perfkit.compile(lambda model, x: model(x))
    np.testing.assert_allclose(evaluate(earlier, jnp.ones(2)), model(jnp.ones(2)), rtol=1e-6)
    assert model.loader.place == 5


def test_a_position_that_would_not_come_back_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_places, "MAX_PLACE_BYTES", 100)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(TypeError, match=r"position of state\[1\] .*\['seen'\] is a set"):
            checkpointer.save(1, [jnp.zeros(2), Counter({"seen": {1}})])
        with pytest.raises(ValueError, match="at most 100 bytes"):
            checkpointer.save(1, [jnp.zeros(2), Counter(bytes(100))])
        with pytest.raises(TypeError, match="generator has no position"):
            checkpointer.save(1, [jnp.zeros(2), perfkit.prefetch(n for n in range(3))])
        assert checkpointer.all_steps() == []


def test_a_loader_that_is_new_or_of_another_kind_is_an_error(tmp_path):
    def init():
        return {"w": jnp.zeros(2), "rng": np.random.default_rng(0), "new": Counter(7)}

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": jnp.ones(2), "rng": np.random.default_rng(1)})
        with pytest.raises(perfkit.CheckpointMismatchError, match="a position in the data here, but not"):
            checkpointer.restore_or_init(init)
        state, _ = checkpointer.restore_or_init(init, partial=True)
        assert (state["new"].place, state["rng"].random()) == (7, np.random.default_rng(1).random())
        with pytest.raises(perfkit.CheckpointMismatchError, match=r"state\['rng'\] refuses"):
            checkpointer.restore({"w": jnp.zeros(2), "rng": SOURCES["MT19937"]()})


def test_the_position_goes_with_the_weights_of_the_intact_step(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, [jnp.full(2, step), Counter(step)])
    (tmp_path / "2/state/manifest.ocdbt").write_bytes(b"damaged")
    with perfkit.Checkpointer(tmp_path) as checkpointer, pytest.warns(perfkit.PerfkitWarning, match="damaged"):
        (weights, loader), _ = checkpointer.restore_or_init(lambda: [jnp.full(2, 0), Counter(0)])
    assert weights[0] == loader.place == 1


def test_a_loader_of_arrays_that_init_computes_gets_real_ones(tmp_path):
    def init():
        return jnp.zeros(2), perfkit.prefetch([jnp.full(2, n) for n in range(3)])

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state = init()
        next(state[1])
        checkpointer.save(1, state)
        (_, batches), _ = checkpointer.restore_or_init(init)
    assert next(batches).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::perfkit.CacheWarning")
def test_format_1_opens_for_a_module_that_has_a_generator(tmp_path):
    formats = runpy.run_path(Path(__file__).with_name("test_formats.py"))
    like = formats["format_1_state"](0)
    like["model"].rng = np.random.default_rng(0)
    with perfkit.Checkpointer(shutil.copytree(formats["DATA"] / "format-1", tmp_path / "run")) as checkpointer:
        state = checkpointer.restore(like)
    assert state["model"].rng.random() == np.random.default_rng(0).random() and state["optimizer"].step[...] == 7
