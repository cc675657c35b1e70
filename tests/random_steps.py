"""Random small training steps, each written once for perfkit and once for its framework's own jit."""

import collections
import dataclasses
import random
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.core import FrozenDict

import perfkit

ROWS, WIDTH = 4, 2
TX = optax.sgd(0.1, momentum=0.5)


class Triple(NamedTuple):
    x: object
    y: object
    mask: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    mask: object
    y: object
    x: object


def by_key(batch):
    return batch["x"], batch["y"], batch["mask"]


def by_attribute(batch):
    return batch.x, batch.y, batch.mask


# How to pack a batch, and how to unpack it.
CONTAINERS = [
    (lambda x, y, mask: (x, y, mask), tuple),
    (lambda x, y, mask: [x, (y, None, {"m": mask})], lambda batch: (batch[0], batch[1][0], batch[1][2]["m"])),
    (lambda x, y, mask: {"y": y, "x": x, "mask": mask}, by_key),
    (lambda x, y, mask: collections.OrderedDict(y=y, x=x, mask=mask), by_key),
    (lambda x, y, mask: FrozenDict(x=x, y=y, mask=mask), by_key),
    (Triple, by_attribute),
    (lambda x, y, mask: Record(mask, y, x), by_attribute),
]
LOSSES = [
    lambda errors, mask: errors.mean(),
    lambda errors, mask: errors.sum(),
    lambda errors, mask: (errors * mask).sum() / jnp.maximum(mask.sum(), 1),
    lambda errors, mask: jnp.mean(errors, where=mask > 0),
    lambda errors, mask: (errors * mask).sum() / (mask.sum() + 1e-6) + 0.5 * errors.mean(),
    lambda errors, mask: jnp.sqrt(errors.mean() + 1),
]


class Scalar(NamedTuple):
    use: object  # Of the model's input, and the number.
    values: tuple
    is_static: bool  # Whether the reference needs it as a Python value.


SCALARS = [
    Scalar(lambda x, scale: x * scale, (0.5, -1.25, 2.0), False),
    Scalar(lambda x, count: x + count % 3 / 4, (0, 7, 11), False),
    Scalar(lambda x, done: x + 0.5 * ~done, (True, False), False),
    Scalar(lambda x, flag: jnp.where(flag, x, -x), (True, False), False),
    Scalar(lambda x, flag: jnp.sin(x) if flag else x, (True, False), True),
    Scalar(lambda x, flag: x + 1 if flag is True else x, (True, False), True),
    Scalar(lambda x, n: x + jnp.arange(n).sum() / 4, (2, 3), True),
    Scalar(lambda x, step: x * (step * 524288 / 4e9), (100, 5000, 9000), True),
    Scalar(lambda x, step: x + step * 524288 % 7 / 7, (100, 5000, 9001), True),
]


def apply_block(weight, features):
    """The order of the dictionaries matters."""
    hidden = jnp.tanh(jnp.concatenate(list(features.values()), -1) @ weight)
    return {"z": hidden, "a": next(iter(features.values()))}


class NnxBlock(nnx.Module):
    def __init__(self, weight):
        self.weight = nnx.Param(weight)

    def __call__(self, features):
        return apply_block(self.weight[...], features)


class EquinoxBlock(eqx.Module):
    weight: jax.Array

    def __call__(self, features):
        return apply_block(self.weight, features)


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    framework: str
    container: int
    loss: int
    scalars: tuple[int, ...]
    remat: str | None
    microbatches: int | None

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        return cls(
            seed=seed,
            framework=rng.choice(["nnx", "equinox", "jax"]),
            container=rng.randrange(len(CONTAINERS)),
            loss=rng.randrange(len(LOSSES)),
            scalars=tuple(rng.sample(range(len(SCALARS)), rng.randint(0, 3))),
            remat=rng.choice([None, None, "full", "dots"]),
            microbatches=rng.choice([None, None, 2, 4]),
        )

    def state(self):
        weights = np.random.default_rng(self.seed).normal(size=(2, 2 * WIDTH, WIDTH)).astype(np.float32)
        weights = [jnp.array(weight) for weight in weights]
        if self.framework == "nnx":
            model = nnx.List(map(NnxBlock, weights))
            return model, nnx.Optimizer(model, TX, wrt=nnx.Param)
        model = list(map(EquinoxBlock, weights)) if self.framework == "equinox" else weights
        return model, TX.init(model)

    def calls(self):
        """A batch and the numbers for each. A static number seldom changes, as that costs a compile."""
        rng, generator = random.Random(self.seed), np.random.default_rng(self.seed)
        scalars = [SCALARS[n] for n in self.scalars]
        numbers = [rng.choice(scalar.values) for scalar in scalars]
        for _ in range(2):
            x, y = generator.normal(size=(2, ROWS, WIDTH)).astype(np.float32)
            mask = (generator.random((ROWS, WIDTH)) < generator.random((ROWS, 1))).astype(np.float32)
            mask[rng.randrange(ROWS), 0] = 1
            yield CONTAINERS[self.container][0](x, y, mask), numbers
            numbers = [
                number if scalar.is_static and rng.random() < 0.8 else rng.choice(scalar.values)
                for scalar, number in zip(scalars, numbers, strict=True)
            ]

    def body(self, gradient, block=apply_block):
        def step(model, optimizer, batch, numbers):
            def loss_of(model, batch):
                x, y, mask = CONTAINERS[self.container][1](batch)
                for n, number in zip(self.scalars, numbers, strict=True):
                    x = SCALARS[n].use(x, number)
                features = {"z": x, "a": jnp.cos(x)}
                for layer in model:
                    features = block(layer, features) if self.framework == "jax" else layer(features)
                return LOSSES[self.loss](jnp.square(next(iter(features.values())) - y), mask)

            loss, gradients = gradient(loss_of)(model, batch)
            if self.framework == "nnx":
                optimizer.update(model, gradients)
                return loss
            updates, optimizer = TX.update(gradients, optimizer)
            return optax.apply_updates(model, updates), optimizer, loss

        return step

    def _own_gradient(self):
        return {"nnx": nnx.value_and_grad, "equinox": eqx.filter_value_and_grad}.get(self.framework, jax.value_and_grad)

    def by_perfkit(self):
        def in_microbatches(loss_of):
            return perfkit.value_and_grad(loss_of, microbatches=self.microbatches)

        gradient = in_microbatches if self.microbatches else self._own_gradient()
        if self.framework == "jax" and self.remat:
            return perfkit.compile(self.body(gradient, perfkit.remat(apply_block, self.remat)))
        return perfkit.compile(self.body(gradient), remat=self.remat)

    def by_its_framework(self):
        step = self.body(self._own_gradient())

        def merged(model, optimizer, batch, traced, static):
            return step(model, optimizer, batch, [b if a is None else a for a, b in zip(traced, static, strict=True)])

        if self.framework == "equinox":
            jitted = eqx.filter_jit(merged)
        else:
            jitted = (nnx.jit if self.framework == "nnx" else jax.jit)(merged, static_argnums=4)

        def call(model, optimizer, batch, numbers):
            pairs = [(SCALARS[n].is_static, number) for n, number in zip(self.scalars, numbers, strict=True)]
            traced = [None if is_static else jnp.asarray(number) for is_static, number in pairs]
            static = tuple(number if is_static else None for is_static, number in pairs)
            return jitted(model, optimizer, batch, traced, static)

        return call

    def train(self, step):
        """The losses, the last state, and in every other case a snapshot from between the steps."""
        (model, optimizer), losses, snapshot = self.state(), [], None
        for batch, numbers in self.calls():
            if losses and self.seed % 2:
                snapshot = nnx.clone(model) if self.framework == "nnx" else model
            if self.framework == "nnx":
                loss = step(model, optimizer, batch, numbers)
            else:
                model, optimizer, loss = step(model, optimizer, batch, numbers)
            losses.append(loss)
        return losses, model, optimizer, snapshot
