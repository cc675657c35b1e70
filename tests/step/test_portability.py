"""A compiled step goes wherever the jit that it replaces goes."""

import collections
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import perfkit
import processes
from examples import assert_same, batch, nnx_state, nnx_step
from perfkit.step._function import engine_of


@pytest.mark.slow
def test_it_trains_under_cached_partial():
    def train(jit):
        model, optimizer = nnx_state()
        step = nnx.cached_partial(jit(nnx_step), model, optimizer)
        return [step(batch(index)) for index in range(3)], nnx.state((model, optimizer))

    assert_same(train(perfkit.compile), train(nnx.jit))


class Encoding(collections.UserDict):
    """As a tokenizer returns."""


class Options(dict):
    pass


MAPPINGS = [Encoding, Options, types.MappingProxyType, collections.ChainMap, collections.OrderedDict, FrozenDict]


@pytest.mark.parametrize("make", [*MAPPINGS, lambda entries: collections.defaultdict(list, entries)])
def test_any_mapping_serves_as_the_batch(make):
    def score(model, batch):
        return model(batch["x"]) * batch["scale"] + batch["inner"]["shift"]

    step, model = perfkit.compile(score), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    for index in range(3):
        entries = make({"x": batch(index), "scale": float(index), "inner": make({"shift": batch(index + 1)})})
        assert_same(step(model, entries), score(model, entries))
    assert len(step.history()) == 1 and engine_of(step)[0].fast_path_counts()[1:] == (2, 1)


def test_a_mapping_that_is_no_pytree_keeps_its_order_and_says_what_it_loses():
    step = perfkit.compile(lambda batch: (jnp.stack(list(batch.values())), batch.z, batch))
    stacked, z, returned = step(Encoding(z=1.0, a=2.0))
    assert (stacked.tolist(), z, list(returned)) == ([1, 2], 1, ["z", "a"])
    assert step(Encoding(a=2.0, z=1.0))[0].tolist() == [2, 1]
    assert perfkit.compile(lambda batch: (setattr(batch, "z", 2 * batch.z), batch["z"])[1])(Encoding(z=1.0)) == 2
    with pytest.raises(AttributeError, match=r"'to_numpy' is not among them.*register its type"):
        perfkit.compile(lambda batch: batch.to_numpy())(Encoding(x=1.0))


def test_such_a_mapping_is_split_over_a_mesh():
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
    entries, step = Encoding(x=batch(rows=8)), perfkit.compile(lambda batch: 2 * batch["x"], mesh=mesh)
    for split in perfkit.shard_batch(entries, mesh)["x"], step(entries):
        assert split.sharding.shard_shape(split.shape) == (2, 4)


@perfkit.compile
def double(x):
    return 2 * x


class Scaler:
    def __init__(self, rate):
        self.rate = rate

    @perfkit.compile
    def scale(self, x):
        return x * self.rate


def test_pickle_keeps_a_decorated_function_and_binds_a_method_again():
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(Scaler(3).scale))(2.0) == 6


@pytest.mark.slow
def test_steps_of_a_script_reach_a_worker_that_cannot_import_the_script(tmp_path):
    processes.run("worker.py", "send", tmp_path / "steps")
    results = processes.run("worker.py", "receive", tmp_path / "steps")["results"]
    assert results == {"decorated": 6, "ejit": 4, "options": 9, "method": 10}


def lengths(matrix, points):
    return jax.vmap(lambda point: jnp.square(matrix @ point).sum())(points)


def with_debug_nans(function):
    def call(*args):
        with jax.debug_nans(True):
            return function(*args)

    return call


BUILDERS = {
    "compile": lambda *args: perfkit.compile(lengths),
    "uncached": lambda *args: perfkit.compile(lengths, cache=False),
    "lowered": lambda *args: perfkit.compile(lengths).lower(*args).compile(),
    "debug_nans": lambda *args: with_debug_nans(perfkit.compile(lengths)),
    "ejit": lambda *args: perfkit.ejit(lengths),
    "ejit lowered": lambda *args: perfkit.ejit(lengths).lower(*args).compile(),
    "ejit with debug_nans": lambda *args: with_debug_nans(perfkit.ejit(lengths)),
    "smart_compile": lambda *args: perfkit.cache.smart_compile(jax.jit(lengths).lower(*args))[0],
    "autotune": lambda *args: perfkit.autotune(lambda m, p, k=1: lengths(m, p), hyperparams={"k": [1]}),
    "FNAutotuner": lambda *args: perfkit.tuning.FNAutotuner().tune(
        lambda m, p, k=1: lengths(m, p), args=args, kwargs={}, hyperparams={"k": [1]}
    )[0],
}


@pytest.mark.parametrize("name", BUILDERS)
def test_no_executable_has_the_miscompilation_of_jax_0_10(name):
    generator = np.random.default_rng(0)
    matrix, points = (generator.normal(size=shape).astype(np.float32) for shape in [(3, 3), (32769, 3)])
    actual = BUILDERS[name](matrix, points)(matrix, points)
    np.testing.assert_allclose(actual, np.square(points @ matrix.T).sum(1), rtol=1e-3, atol=1e-4)
