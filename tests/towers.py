"""Models of repeated blocks. None of them knows perfkit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax.ad_checkpoint import checkpoint_name

from counting import note_trace

SGD = optax.sgd(0.1)


def inputs(index, rows=64):
    return np.random.default_rng(index).normal(size=(rows, 8)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, rngs, number=0):
        self.number = number
        self.up, self.down = nnx.Linear(8, 32, use_bias=False, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, *, mode="tanh", repeats=1):
        hidden = checkpoint_name(self.norm(self.up(x)), "hidden")
        for _ in range(repeats):
            hidden = getattr(jnp, mode)(hidden)
        return x + self.down(self.dropout(hidden))


class Tower(nnx.Module):
    def __init__(self, depth=3, block=Block):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.blocks = nnx.List([block(rngs, number) for number in range(depth)])
        self.blocks[1].up.kernel = self.blocks[0].up.kernel

    def __call__(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, mode="tanh", repeats=2)
        return self.head(x)


def with_optimizer(model):
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


def step(model, optimizer, x):
    note_trace()
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, gradients)
    return loss


class EquinoxBlock(eqx.Module):
    mlp: eqx.nn.MLP
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.mlp, self.dropout = eqx.nn.MLP(8, 8, 32, 1, jnp.tanh, key=key), eqx.nn.Dropout(0.2)
        self.norm = eqx.nn.BatchNorm(8, "batch", mode="batch")

    def __call__(self, x, state, *, key):
        normed, state = self.norm(x, state)
        return x + self.dropout(self.mlp(normed), key=key), state


class EquinoxTower(eqx.Module):
    blocks: list

    def __init__(self, depth):
        self.blocks = [EquinoxBlock(key) for key in jax.random.split(jax.random.key(0), depth)]

    def __call__(self, x, state, key):
        for block, part in zip(self.blocks, jax.random.split(key, len(self.blocks)), strict=True):
            x, state = block(x, state, key=part)
        return x, state


def equinox_tower(depth=3):
    model, state = eqx.nn.make_with_state(EquinoxTower)(depth)
    return model, state, SGD.init(eqx.filter(model, eqx.is_array))


def equinox_loss(model, state, key, x):
    y, state = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")(x, state, jax.random.split(key, len(x)))
    return jnp.square(y - x).mean(), state


def equinox_step(model, state, optimizer, x, key):
    (loss, state), gradients = eqx.filter_value_and_grad(equinox_loss, has_aux=True)(model, state, key, x)
    updates, optimizer = SGD.update(gradients, optimizer)
    return eqx.apply_updates(model, updates), state, optimizer, loss


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.Dropout(0.3, deterministic=False)(linen.gelu(linen.Dense(64)(x)))
        return x + linen.Dense(8)(hidden)


class LinenTower(linen.Module):
    block: type

    @linen.compact
    def __call__(self, x):
        for _ in range(6):
            x = self.block()(x)
        return x


def linen_step(block=LinenBlock, rows=64):
    net = LinenTower(block)
    x = inputs(0, rows)
    params = jax.tree.map(
        lambda like: 0.1 * np.sin(np.arange(like.size, dtype=np.float32)).reshape(like.shape),
        jax.eval_shape(net.init, jax.random.key(0), x),
    )

    def loss_of(params, x, key):
        return jnp.sin(net.apply(params, x, rngs={"dropout": key})).mean()

    return jax.value_and_grad(loss_of), params, x, jax.random.key(1)
