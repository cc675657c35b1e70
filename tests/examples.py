"""Small models and steps in each style. None of them knows perfkit."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

from counting import note_trace

TX = optax.adamw(optax.linear_schedule(1e-2, 1e-3, 50))


def batch(index=0, rows=6):
    return np.random.default_rng(index).normal(size=(rows, 4)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self, width=4):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(4, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.last = nnx.Linear(width, 4, rngs=rngs)
        self.activation = jax.nn.relu

    def __call__(self, x):
        return self.last(self.dropout(self.activation(self.norm(self.first(x)))))


def nnx_state(width=4):
    model = Net(width)
    return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


def nnx_step(model, optimizer, x):
    note_trace()
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, gradients)
    return loss


def nnx_eval(model, x):
    note_trace()
    return jnp.square(model.last(x)).mean()


def equinox_state(seed=0):
    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(seed))
    return model, TX.init(eqx.filter(model, eqx.is_array))


def equinox_loss(model, x):
    return jnp.square(jax.vmap(model)(x) - x).mean()


def equinox_step(model, state, x):
    note_trace()
    loss, gradients = eqx.filter_value_and_grad(equinox_loss)(model, x)
    updates, state = TX.update(gradients, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state, loss


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(linen.gelu(linen.Dense(8)(x)))


def linen_state():
    model = LinenNet()
    return (TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), batch()), tx=TX),)


def linen_step(state, x):
    note_trace()
    loss, gradients = jax.value_and_grad(lambda params: jnp.square(state.apply_fn(params, x) - x).mean())(state.params)
    return state.apply_gradients(grads=gradients), loss


def weak_state():
    """Starts with a Python number and a weakly typed array, both of which the first step changes."""
    return ({"weights": jnp.ones(4, jnp.bfloat16), "scale": jnp.asarray(0.5), "average": 0.0, "count": 0},)


def weak_step(state, x):
    note_trace()
    loss = (state["weights"] * state["scale"] * x).mean()
    new = {"weights": state["weights"] * state["scale"], "scale": state["scale"] * 1.01, "count": state["count"] + 1}
    return {**new, "average": 0.9 * state["average"] + loss}, loss + state["average"]


STYLES = {
    "nnx": (nnx_state, nnx_step),
    "equinox": (equinox_state, equinox_step),
    "linen": (linen_state, linen_step),
    "weak": (weak_state, weak_step),
}


def advance(step, state, index):
    """The next state and the loss, in either style."""
    result = step(*state, batch(index))
    return (tuple(result[:-1]), float(result[-1])) if isinstance(result, tuple) else (state, float(result))


def assert_same(actual, expected, rtol=1e-4):
    ours, theirs = jax.tree.leaves_with_path(actual), jax.tree.leaves_with_path(expected)
    assert [path for path, _ in ours] == [path for path, _ in theirs]
    for (path, a), (_, b) in zip(ours, theirs, strict=True):
        if not eqx.is_array(b):
            assert a == b, path
        elif jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            assert a.dtype == b.dtype and (a == b).all(), path
        else:
            assert (a.shape, a.dtype) == (b.shape, b.dtype), path
            np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=rtol, atol=rtol / 10)
