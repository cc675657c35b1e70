import gc
import itertools
import threading

import grain
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import perfkit


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "perfkit-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    gc.collect()
    yield
    gc.collect()
    assert not threads()


class Loader:
    """Like PyTorch's: not its own iterator, and a loaded position holds from the next `iter` on."""

    def __init__(self):
        self.state = {"next": 0}
        self.loaded = threading.Semaphore(0)

    def __iter__(self):
        state = self.state
        while True:
            state["next"] += 1
            self.loaded.release()
            yield np.int32(state["next"] - 1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


def test_it_runs_ahead_by_its_size_and_reports_the_last_batch_handed_out():
    loader = Loader()
    with perfkit.prefetch(loader, size=3) as batches:
        assert not threads() and batches.get_state() == {"next": 0}
        assert next(batches) == 0
        assert all(loader.loaded.acquire(timeout=60) for _ in range(4))
    assert (loader.state, batches.get_state()) == ({"next": 4}, {"next": 1})


def test_a_new_position_drops_what_is_ready():
    batches = perfkit.prefetch(Loader())
    next(batches)
    batches.set_state({"next": 10})
    assert batches.get_state() == {"next": 10}
    assert [next(batches), next(batches)] == [10, 11]


@pytest.mark.parametrize("has_mesh", [False, True])
def test_arrays_are_placed_and_text_is_left(has_mesh):
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",)) if has_mesh else None
    (batch,) = perfkit.prefetch([{"x": np.ones((4, 2)), "names": np.array(["a"] * 4), "epoch": 1}], mesh=mesh)
    assert isinstance(batch["x"], jax.Array) and len(batch["x"].devices()) == (4 if has_mesh else 1)
    assert (batch["names"].tolist(), batch["epoch"]) == (["a"] * 4, 1)


def test_a_spec_applies_to_the_mesh_that_is_set():
    with pytest.raises(ValueError, match="needs a mesh"):
        perfkit.prefetch([], spec=P("data"))
    with jax.set_mesh(perfkit.DistributedUtils.create_mesh((4,), ("data",))):
        (batch,) = perfkit.prefetch([{"x": np.ones((2, 4))}], spec={"x": P(None, "data")})
    assert batch["x"].sharding.spec == P(None, "data")


def test_the_settings_of_the_loops_thread_hold():
    with jax.default_device(jax.devices()[2]), jax.enable_x64(True):
        (batch,) = perfkit.prefetch([np.ones(2)])
    assert (batch.devices(), batch.dtype) == ({jax.devices()[2]}, np.float64)


def test_a_loader_may_reuse_its_buffer():
    def loader():
        memory = np.zeros(1024 + 16, np.float32)
        start = -memory.ctypes.data % 64 // 4  # The CPU backend adopts what is aligned.
        buffer = memory[start : start + 1024]
        names = np.array([""])
        for n in range(3):
            buffer[:] = n
            names[:] = str(n)
            yield buffer, names

    assert [(x[0], names[0]) for x, names in list(perfkit.prefetch(loader()))] == [(0, "0"), (1, "1"), (2, "2")]


def test_an_error_comes_after_the_batches_before_it_and_ends_the_thread():
    def loader():
        yield from range(2)
        raise OSError("shard 7 is gone")

    batches = perfkit.prefetch(loader(), size=5)
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(OSError, match="shard 7"):
        next(batches)
    assert not threads()


def test_integers_that_would_overflow_are_an_error():
    with pytest.raises(ValueError, match=r"batch\['id'\] holds int64"):
        next(perfkit.prefetch([{"id": np.array([2**40])}]))


def test_the_thread_ends_with_the_loop():
    for _ in perfkit.prefetch(itertools.count()):
        assert threads()
        break
    assert not threads()
    batches = perfkit.prefetch(range(3))
    assert list(batches) == [0, 1, 2] and not threads()
    batches.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"size": 0}, ValueError),
        ({"mesh": "data"}, TypeError),
        ({"iterable": 3}, TypeError),
        ({"iterable": {"x": [1]}}, TypeError),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error):
    with pytest.raises(error):
        perfkit.prefetch(**{"iterable": [], **options})


def test_a_refused_position_loses_no_batch():
    batches = perfkit.prefetch(range(9))
    next(batches)
    with pytest.raises(KeyError):
        batches.set_state({})
    assert list(batches) == list(range(1, 9))


def test_moving_a_loader_ends_its_other_prefetchers():
    loader = iter(grain.MapDataset.range(9).to_iter_dataset(grain.ReadOptions(0, 0)))
    earlier, later = perfkit.prefetch(loader), perfkit.prefetch(loader)
    next(earlier)
    later.set_state(earlier.get_state())
    assert not threads()
    assert list(later) == list(range(1, 9))
    with pytest.raises(ValueError, match="closed"):
        next(earlier)
