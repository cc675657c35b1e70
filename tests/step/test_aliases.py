"""A second array object on a state's buffer survives donation, whenever it was made."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perfkit
from perfkit._compat import arrays
from perfkit.step import _buffers, _dispatch

MESH = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
PLACES = {
    "one device": None,
    "replicated": jax.NamedSharding(MESH, jax.P()),
    "split": jax.NamedSharding(MESH, jax.P("data")),
}
ALIASES = {
    "on a device": lambda array: jax.device_put(array, jax.devices()[0]),
    "replicated": lambda array: jax.device_put(array, PLACES["replicated"]),
    "twice": lambda array: jax.device_put(jax.device_put(array, jax.devices()[0]), PLACES["replicated"]),
    "data": lambda array: array.addressable_data(0),
    "shard": lambda array: array.addressable_shards[-1].data,
}
TX = optax.sgd(1.0, momentum=0.0)


@pytest.fixture(params=["copied", "searched"], autouse=True)
def size(request, monkeypatch):
    if request.param == "searched":
        monkeypatch.setattr(_buffers, "_SMALL_BYTES", 0)
    else:
        monkeypatch.setattr(_dispatch, "_FEW_ARRAYS", -1)
    return request.param


class Stateful:
    def __init__(self, place):
        self.variable = nnx.Param(jax.device_put(jnp.zeros(4), place))
        self.step = perfkit.compile(lambda variable: variable.set_value(variable[...] + 1))

    def advance(self):
        self.step(self.variable)

    def get(self):
        return self.variable.get_raw_value()

    def set(self, array):
        self.variable.set_raw_value(array)


def ascend(weights, moments):
    updates, moments = TX.update(weights * 0 - 1, moments)
    return optax.apply_updates(weights, updates), moments


class Functional:
    def __init__(self, place):
        self.weights = jax.device_put(jnp.zeros(4), place)
        self.moments = TX.init(self.weights)
        self.step = perfkit.compile(ascend)

    def advance(self):
        self.weights, self.moments = self.step(self.weights, self.moments)

    def get(self):
        return self.weights

    def set(self, array):
        self.weights = array


def address(array):
    return array._arrays[0].unsafe_buffer_pointer()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("style", [Stateful, Functional])
def test_an_alias_made_in_the_middle_of_a_run_keeps_its_values(style, place):
    run = style(PLACES[place])
    run.advance()
    run.advance()
    kept = []
    for make in ALIASES.values():
        kept.append(make(run.get()))
        run.advance()
    assert [set(alias.tolist()) for alias in kept] == [{2}, {3}, {4}, {5}, {6}]
    before = address(run.get())
    run.advance()
    assert address(run.get()) == before
    assert run.get().tolist() == [8] * 4


@pytest.mark.parametrize("style", [Stateful, Functional])
def test_an_original_survives_when_its_alias_becomes_the_state(style):
    run = style(None)
    run.advance()
    original = run.get()
    run.set(jax.device_put(original, jax.devices()[0]))
    run.advance()
    assert (original.tolist(), run.get().tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize("size", ["searched"], indirect=True)
@pytest.mark.parametrize("place", PLACES)
def test_a_large_state_is_still_donated_once_its_aliases_are_gone(place, monkeypatch):
    run = Stateful(PLACES[place])
    run.advance()
    run.advance()
    # JAX 0.10 gathers a split array by way of host views of its shards, and keeps those.
    for name in ["data", "shard"] if place == "split" else ALIASES:
        ALIASES[name](run.get()).block_until_ready()
    copied = []
    monkeypatch.setattr(arrays, "copies", lambda leaves: copied.extend(leaves) or leaves)
    run.advance()
    assert not copied


def test_an_alias_of_one_variable_does_not_hide_a_snapshot_of_another():
    step = perfkit.compile(lambda *variables: [variable.set_value(variable[...] + 1) for variable in variables])
    first, second = nnx.Param(jnp.zeros(2)), nnx.Param(jnp.zeros(2))
    step(first, second)
    kept = jax.device_put(first.get_raw_value(), jax.devices()[0]), second.get_raw_value()
    step(first, second)
    assert [array.tolist() for array in kept] == [[1, 1], [1, 1]]


OLDER_THAN_THE_STEP = """
import gc, jax, jax.numpy as jnp, optax, perfkit

tx = optax.sgd(1.0, momentum=0.0)

@perfkit.compile
def step(weights, moments):
    updates, moments = tx.update(weights * 0 - 1, moments)
    return optax.apply_updates(weights, updates), moments

base = jnp.zeros(4)
first = jnp.zeros(4)
second = jax.device_put(base, jax.devices()[0])
first, _ = step(first, tx.init(base))
first, _ = step(first, tx.init(base))
gc.collect()  # Until a collection, the step may happen to spare it.
second, _ = step(second, tx.init(base))
assert (base.tolist(), first.tolist(), second.tolist()) == ([0] * 4, [2] * 4, [1] * 4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", ["copied"], indirect=True)
def test_an_alias_of_a_second_state_survives_if_it_was_made_before_any_step():
    # In a new process, since JAX's functions stay wrapped from the first step that donates.
    subprocess.run([sys.executable, "-c", OLDER_THAN_THE_STEP], check=True)
