"""A rematerialized block against the same block without remat."""

import collections
import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict
from jax import lax
from jax.experimental import io_callback

import perfkit
from examples import assert_same
from perfkit._compat import jaxprs

X = np.linspace(0.1, 1, 4, dtype=np.float32)
MAPPINGS = [
    dict,
    collections.OrderedDict,
    lambda entries: collections.defaultdict(list, entries),
    FrozenDict,
    collections.UserDict,
    types.MappingProxyType,
]


def by_position(values):
    return sum((position + 1) * value for position, value in enumerate(values))


@pytest.mark.parametrize("make", MAPPINGS)
def test_mappings_keep_their_type_and_order(make):
    def block(nested, **keywords):
        (inner,) = nested
        total = by_position(inner["z"].values()) + by_position(keywords.values())
        return make({"y": jnp.sin(total), "x": make({2: total, 1: -total})})

    def run(block, x):
        result = block([{"z": make({"b": x, "a": x * x})}], q=x, p=3 * x)
        assert type(result) is type(make({})) and [*result, *result["x"]] == ["y", "x", 2, 1]
        return (result["y"] + by_position(result["x"].values())).sum()

    gradient = jax.jit(jax.value_and_grad(run, 1), static_argnums=0)
    assert_same(gradient(perfkit.remat(block), X), gradient(block, X))


class NNXHolder(nnx.Module):
    def __init__(self):
        self.parts = nnx.Dict({"b": nnx.Param(X), "a": nnx.Param(2 * X)})
        self.scales = nnx.data({"d": X, "c": X * X})

    def __call__(self, x):
        return x * by_position(part[...] for part in self.parts.values()) * by_position(self.scales.values())


class EquinoxHolder(eqx.Module):
    parts: dict

    def __call__(self, x):
        return x * by_position(self.parts.values())


@pytest.mark.parametrize("make", [NNXHolder, lambda: EquinoxHolder({"b": X, "a": 2 * X})])
def test_dictionaries_that_a_block_holds_keep_their_order(make):
    assert_same(perfkit.remat(make())(X), make()(X))


class Joining(eqx.Module):
    weight: jax.Array

    def __call__(self, features):
        return {
            "state": jnp.sin(jnp.tanh(jnp.sin(self.weight * by_position(features.values())))),
            "input": features["input"],
        }


class Stack(eqx.Module):
    blocks: list


def test_blocks_that_compile_finds_keep_the_order():
    @eqx.filter_value_and_grad
    def step(model, x):
        features = {"state": x * x, "input": x}
        for block in model.blocks:
            features = block(features)
        return by_position(features.values()).sum()

    model = Stack([Joining(jnp.asarray(0.1 * n)) for n in (1, 2, 3)])
    x = np.linspace(0, 1, 4096, dtype=np.float32)
    assert_same(perfkit.compile(step, remat="full")(model, x), eqx.filter_jit(step)(model, x))


@dataclasses.dataclass
class Output:
    value: object
    shape: object


def test_what_is_concrete_stays_so_and_what_is_passed_on_stays_itself():
    def block(x, options, notes, scale):
        return Output(x * scale, np.array([2, 2])), options, notes, 1.5, None, {1: x, "mixed keys": x}

    def run(x):
        options = Output(x, "text")
        notes = []
        output, same_options, same_notes, number, nothing, mixed = perfkit.remat(block)(x, options, notes, 2.0)
        assert same_options is options and same_notes is notes and mixed[1] is x
        assert (type(number), nothing, output.value.dtype) == (float, None, jnp.bfloat16)
        return output.value.reshape(output.shape)

    assert jax.eval_shape(run, X.astype(jnp.bfloat16)).shape == (2, 2)


def with_result(call):
    return lambda note, x: x + call(lambda value: note(value) or value, jax.typeof(x).update(), lax.stop_gradient(x))


def in_rule(note, x):
    @jax.custom_vjp
    def tap(x):
        return x

    def forward(x):
        jax.debug.callback(note, x)
        return x, None

    tap.defvjp(forward, lambda _, g: jax.debug.callback(note, g) or (g,))
    return tap(x)


def in_jvp_rule(effect):
    def apply(note, x):
        tap = jax.custom_jvp(lambda x: x)
        tap.defjvp(lambda primals, tangents: (jnp.sin(effect(note, *primals)), *tangents))
        return tap(x)

    return apply


def printed(note, x):
    jax.debug.callback(note, x)
    return x


def logged(note, x, ordered=False):
    io_callback(note, None, lax.stop_gradient(x), ordered=ordered)
    return x


EFFECTS = {
    "debug": printed,
    "io": logged,
    "ordered": lambda note, x: logged(note, 2 * logged(note, x, True), True),
    "io_result": with_result(io_callback),
    "pure": with_result(jax.pure_callback),
    "jit": lambda note, x: jax.jit(lambda x: jnp.sin(logged(note, x)))(x),
    "scan": lambda note, x: lax.scan(lambda x, _: (jnp.sin(printed(note, x)), None), x, length=2)[0],
    "rule": in_rule,
    "jvp_rule": in_jvp_rule(printed),
    "io_in_jvp_rule": in_jvp_rule(logged),
    "jvp_rule_in_scan": lambda note, x: lax.scan(lambda x, _: (in_jvp_rule(printed)(note, x), None), x, length=2)[0],
    "error_if": lambda note, x: eqx.error_if(printed(note, x), x.sum() > 100, "too large"),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_callback_fires_as_often_as_without_remat(name):
    def run(transform):
        seen = []
        block = transform(lambda x: jnp.tanh(EFFECTS[name](lambda value: seen.append(float(value[0])), jnp.sin(x))))
        result = jax.block_until_ready(jax.jit(jax.value_and_grad(lambda x: block(block(x)).sum()))(X))
        jax.effects_barrier()
        return result, np.array(seen if name == "ordered" else sorted(seen))

    assert_same(run(perfkit.remat), run(lambda block: block))


def test_a_block_that_logs_is_still_recomputed():
    block = perfkit.remat(lambda x: jnp.tanh(logged(print, jnp.sin(x))))
    traced = jax.make_jaxpr(jax.grad(lambda x: block(x).sum()))(X)
    (backward,) = [eqn for eqn, _ in jaxprs.equations(traced) if jaxprs.is_backward_remat(eqn)]
    assert {"sin", "tanh"} <= {eqn.primitive.name for eqn in backward.params["jaxpr"].eqns}


def test_error_if_still_raises():
    block = perfkit.remat(lambda x: jnp.sin(eqx.error_if(x, x.sum() > 0, "too large")))
    with pytest.raises(eqx.EquinoxRuntimeError, match="too large"):
        eqx.filter_jit(jax.grad(lambda x: block(x).sum()))(X)
