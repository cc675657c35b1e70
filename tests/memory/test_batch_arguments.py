"""Which arguments are split into microbatches, and the errors for those that should have been."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from examples import assert_same
from masked_losses import (
    BATCH,
    MASK,
    W,
    check,
    losses,
    masked,
    rows,
)

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass
class Plain:
    x: object
    mask: object

    def __getitem__(self, name):
        return getattr(self, name)


FORMS = [dict, collections.UserDict, types.MappingProxyType, lambda fields: Plain(**fields)]


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_any_form_is_split(form):
    def ours(x):
        return perfkit.value_and_grad(masked, microbatches=4)(W, form({"x": x, "mask": MASK}))

    assert_same(jax.jit(ours)(BATCH["x"]), jax.jit(jax.value_and_grad(masked))(W, BATCH))


@pytest.mark.parametrize("count", [4, 8])
@pytest.mark.parametrize("form", FORMS)
def test_an_argument_of_any_form_that_is_not_split_is_named(form, count):
    def loss(w, y, *, inputs):
        return jnp.square(rows(w, inputs) - y).mean()

    with pytest.raises(ValueError, match=r"inputs.*x.* has as many rows as the batch"):
        perfkit.value_and_grad(loss, microbatches=count)(W, np.ones(8), inputs=form({"x": BATCH["x"], "mask": None}))


def test_an_array_that_is_closed_over_is_not_broadcast():
    with pytest.raises(ValueError, match="closes over"):
        perfkit.value_and_grad(lambda w, y: (rows(w, BATCH) - y).mean(), microbatches=8)(W, np.ones(8))


def test_an_array_that_is_indexed_by_row_is_not_paired_with_the_wrong_labels():
    def loss(w, x, y):
        return (x @ w)[jnp.arange(len(y)), y].mean()

    args = W, BATCH["x"][:, 0], BATCH["y"][:, 0]
    check(loss, 2, *args)
    with pytest.raises(ValueError, match="is not split"):
        perfkit.value_and_grad(loss, microbatches=2, weight=len)(*args)


def test_a_table_that_happens_to_have_as_many_rows_stays_whole():
    def loss(w, table, b):
        return (losses(w, b) * table[b["y"]]).sum() / table[b["y"]].sum()

    check(loss, 4, W, jnp.arange(8.0), BATCH)


def test_a_dictionary_keeps_its_order():
    def loss(w, b):
        return jnp.square(jnp.stack(list(b.values()), -1) @ w).mean()

    def run(transform):
        return jax.jit(lambda x: transform(loss)(W, {"c": x[..., 0], "a": x[..., 1], "b": x[..., 2]}))(BATCH["x"])

    assert_same(run(lambda loss: perfkit.value_and_grad(loss, microbatches=2)), run(jax.value_and_grad))
