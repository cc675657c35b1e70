"""Stock models whose FLOPs are known from the textbook."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

WIDTH, HEADS, LENGTH, VOCABULARY, ROWS, BLOCKS = 32, 2, 512, 1024, 2, 3
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH + 1), dtype=np.int32)
# Each is three times that of the forward pass.
BLOCK_FLOPS = 3 * 2 * ROWS * LENGTH * (12 * WIDTH**2 + 2 * LENGTH * WIDTH)
UP_FLOPS = 3 * 2 * ROWS * LENGTH * 4 * WIDTH**2
HEAD_FLOPS = 3 * 2 * ROWS * LENGTH * WIDTH * VOCABULARY
GPT_FLOPS = BLOCKS * BLOCK_FLOPS + HEAD_FLOPS
ADAM = optax.adam(1e-3)


def attend(qkv, attention=jax.nn.dot_product_attention):
    parts = (part.reshape(*part.shape[:-1], HEADS, -1) for part in jnp.split(qkv, 3, -1))
    return attention(*parts, is_causal=True).reshape(*qkv.shape[:-1], WIDTH)


def cross_entropy(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Block(nnx.Module):
    def __init__(self, attention, rngs):
        self.attention = attention
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.out(attend(self.qkv(x), self.attention))
        return x + self.down(jax.nn.gelu(self.up(x)))


class GPT(nnx.Module):
    def __init__(self, attention=jax.nn.dot_product_attention):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(attention, rngs) for _ in range(BLOCKS)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(x)


def nnx_gpt(tx=ADAM, **options):
    """A step and its arguments."""

    def step(model, optimizer, tokens):
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(tokens[:, :-1]), tokens))(model)
        optimizer.update(model, grads)
        return loss

    model = GPT(**options)
    return step, (model, nnx.Optimizer(model, tx, wrt=nnx.Param), TOKENS)


class EquinoxBlock(eqx.Module):
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.out, self.up, self.down = (eqx.nn.Linear(*size, key=key) for size in sizes)

    def __call__(self, x):
        x += jax.vmap(self.out)(attend(jax.vmap(self.qkv)(x)))
        return x + jax.vmap(self.down)(jax.nn.gelu(jax.vmap(self.up)(x)))


class Table(eqx.nn.Embedding):
    def attend(self, x):
        return x @ self.weight.T


class EquinoxGPT(eqx.Module):
    embed: Table
    blocks: list

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(x)


def equinox_gpt():
    def step(model, moments, tokens):
        grads = eqx.filter_grad(lambda model: cross_entropy(jax.vmap(model)(tokens[:, :-1]), tokens))(model)
        updates, moments = ADAM.update(grads, moments)
        return eqx.apply_updates(model, updates), moments

    key = jax.random.key(0)
    model = EquinoxGPT(Table(VOCABULARY, WIDTH, key=key), [EquinoxBlock(key) for _ in range(BLOCKS)])
    return step, (model, ADAM.init(model), TOKENS)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        x += linen.Dense(WIDTH, name="out")(attend(linen.Dense(3 * WIDTH, name="qkv")(x)))
        return x + linen.Dense(WIDTH, name="down")(jax.nn.gelu(linen.Dense(4 * WIDTH, name="up")(x)))


class LinenGPT(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(VOCABULARY, WIDTH, name="embed")
        x = embed(tokens)
        for n in range(BLOCKS):
            x = LinenBlock(name=f"blocks_{n}")(x)
        return embed.attend(x)


def linen_gpt():
    def step(model, moments, tokens):
        grads = jax.grad(lambda params: cross_entropy(LinenGPT().apply({"params": params}, tokens[:, :-1]), tokens))(
            model
        )
        updates, moments = ADAM.update(grads, moments)
        return optax.apply_updates(model, updates), moments

    params = jax.jit(LinenGPT().init)(jax.random.key(0), TOKENS[:, :4])["params"]
    return step, (params, ADAM.init(params), TOKENS)


class Residual(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(16, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.second = nnx.Conv(16, 16, (3, 3), use_bias=False, rngs=rngs)

    def __call__(self, x):
        return jax.nn.relu(x + self.second(jax.nn.relu(self.norm(self.first(x)))))


CONV_FLOPS = 3 * 2 * 8 * 16 * 16 * 9 * 16 * 16
# The images take no gradient, so the stem has one convolution less.
RESNET_FLOPS = 2 * 2 * 8 * 16 * 16 * 9 * 3 * 16 + 2 * BLOCKS * CONV_FLOPS + 3 * 2 * 8 * 8 * 8 * 9 * 16 * 32


def resnet():
    def step(model, optimizer, images):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(images)).mean())(model))

    rngs = nnx.Rngs(0)
    blocks = [Residual(rngs) for _ in range(BLOCKS)]
    model = nnx.Sequential(nnx.Conv(3, 16, (3, 3), 2, rngs=rngs), *blocks, nnx.Conv(16, 32, (3, 3), 2, rngs=rngs))
    return step, (model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), np.ones((8, 32, 32, 3), np.float32))
