"""A batch with a mask, and losses of it, for the tests of microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from examples import assert_same

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(3, 3)).astype(np.float32)
MASK = np.arange(4) < np.array([4, 3, 0, 0, 1, 0, 2, 4])[:, None]  # The second of four microbatches is empty.
BATCH = {"x": RANDOM.normal(size=(8, 4, 3)).astype(np.float32), "y": RANDOM.integers(0, 3, (8, 4)), "mask": MASK}


def hidden(w, b):
    return jnp.tanh(b["x"] @ w)


def losses(w, b):
    return jnp.square(hidden(w, b) - 0.3).sum(-1)


def rows(w, b):
    return losses(w, b).sum(-1)


def masked(w, b):
    return (losses(w, b) * b["mask"]).sum() / b["mask"].sum()


def shipped(w, b, **options):
    labels = jnp.where(b["mask"], b["y"], -100)
    return perfkit.kernels.linear_cross_entropy(hidden(w, b), w, labels, ignore_index=-100, **options)


def normalized_first(w, b):
    return (losses(w, b) * (b["mask"] / b["mask"].sum())).sum()


def masked_mean_of(values, b):
    return jnp.mean(values, where=b["mask"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(loss, count, *args, **options):
    ours = jax.jit(perfkit.value_and_grad(loss, microbatches=count, **options))
    assert_same(ours(*args), jax.jit(jax.value_and_grad(loss))(*args))
