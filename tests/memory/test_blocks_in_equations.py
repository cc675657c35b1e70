"""Remat finds its blocks in the equations, whatever framework made them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import perfkit
from examples import assert_same
from towers import Block, LinenBlock, Tower, inputs, linen_step, step, with_optimizer


def layer(x, up, down, activation=jax.nn.gelu):
    return x + activation(x @ up) @ down


def listed(weights, x):
    for up, down in zip(*weights, strict=True):
        x = layer(x, up, down)
    return jnp.square(x).mean()


def scanned(weights, x):
    return jnp.square(jax.lax.scan(lambda x, own: (layer(x, *own), None), x, weights)[0]).mean()


def listed_in_a_scan(weights, x):
    return jax.lax.map(lambda half: listed(weights, half), x.reshape(2, -1, 8)).mean()


def first_differs(weights, x):
    for depth, own in enumerate(zip(*weights, strict=True)):
        x = layer(x, *own, activation=jax.nn.gelu if depth else jax.nn.silu)
    return jnp.square(x).mean()


def thin(weights, x):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return x.sum()


def plain_step(loss_of, widths=(64,) * 6):
    generator = np.random.default_rng(0)
    ups = [generator.normal(0, 0.1, (8, width)).astype(np.float32) for width in widths]
    weights = ups, [up.T for up in ups]
    return jax.value_and_grad(loss_of), tuple(map(np.stack, weights)) if loss_of is scanned else weights, inputs(0, 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "kind", "count"),
    [
        (lambda: linen_step(rows=512), "LinenBlock", 6),
        (lambda: plain_step(listed), "layer", 6),
        (lambda: plain_step(listed, widths=range(60, 66)), "layer", 6),
        (lambda: plain_step(scanned), "layer", 1),
        (lambda: plain_step(listed_in_a_scan), "layer", 6),
        (lambda: plain_step(first_differs), "layer", 6),
        (lambda: (jax.grad(thin), [np.eye(8, dtype=np.float32)] * 36, inputs(0, 512)), "thin", 6),
    ],
)
def test_remat_and_budgets_need_no_modules(make, kind, count):
    function, *arguments = make()
    plain = perfkit.compile(function)
    expected = plain(*arguments)
    budget = 0.6 * plain.status().memory_bytes
    for options in {"remat": "full"}, {"memory_budget": budget}:
        compiled = perfkit.compile(function, **options)
        assert_same(compiled(*arguments), expected)
        assert compiled.status().memory_bytes <= budget
        assert list(compiled.status().remat) == [f"{kind} {n}" for n in range(count)]


def test_layers_with_checkpoints_of_their_own_keep_them():
    function, *arguments = linen_step(linen.remat(LinenBlock))
    compiled = perfkit.compile(function, remat="full")
    assert set(compiled.precompile(*arguments).remat.values()) == {"its own"}


@pytest.mark.parametrize("has_modules", [False, True])
def test_a_block_writes_to_a_ref_once(has_modules):
    class Counting(nnx.Module):
        def __call__(self, x, count):
            count[...] += 1
            return layer(x * count[...], jnp.ones((8, 64)) / 64, jnp.ones((64, 8)) / 64)

    def gradient(blocks, x):
        def loss_of(x):
            for block in blocks or [Counting()] * 4:
                x = block(x, count)
            return x.sum()

        count = jax.new_ref(0.0)
        return jax.grad(loss_of)(x), count[...]

    blocks = [Counting() for _ in range(4)] if has_modules else []
    compiled = perfkit.compile(gradient, remat="full", remat_on=Counting if has_modules else None)
    assert_same(compiled(blocks, inputs(0)), jax.jit(gradient)(blocks, inputs(0)))
    assert len(compiled.status().remat) == 4


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.weight = nnx.Param(jax.random.normal(rngs(), (8, 8)))

    def __call__(self, x):
        for _ in range(4):
            x = layer(x, jnp.tile(self.weight[...], 4), jnp.tile(self.weight[...], 4).T)
        return x


class PartlyCheckpointed(Deep):
    def __call__(self, x):
        return jax.nn.gelu(jnp.sin(jax.checkpoint(jnp.dot)(x, self.weight[...])))


@pytest.mark.parametrize("cls", [Deep, PartlyCheckpointed])
def test_each_module_is_one_block_whatever_is_within_it(cls):
    shapes = nnx.eval_shape(lambda: with_optimizer(nnx.Sequential(*[cls(nnx.Rngs(n)) for n in range(3)])))
    status = perfkit.compile(step, remat="full").precompile(*shapes, inputs(0, 512))
    assert status.remat == {f"{cls.__name__} {n}": "full" for n in range(3)}


class Watched(Block):
    calls = []  # noqa: RUF012

    def __call__(self, x, **options):
        Watched.calls.append(type(self).__call__)
        return super().__call__(jnp.sin(x) if self.number in self.unlike else x, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("unlike", "is_patched"), [((), False), ((0, 3), True)])
def test_classes_are_patched_only_if_the_equations_show_too_few_blocks(unlike, is_patched, monkeypatch):
    monkeypatch.setattr(Watched, "unlike", unlike, raising=False)

    def prepared(**options):
        shapes = nnx.eval_shape(lambda: with_optimizer(Tower(4, Watched)))
        return perfkit.compile(step, remat="full", cache=False, **options).precompile(*shapes, inputs(0, 2048))

    by_class = prepared(remat_on=Watched)
    found = prepared()
    assert (Watched.calls[-1] is not Watched.__call__) == is_patched
    assert found.remat == by_class.remat and found.memory_bytes <= 1.01 * by_class.memory_bytes
