import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from counting import counted
from examples import assert_same
from perfkit.step import _depth
from random_towers import scale_gradient, with_slope
from towers import Block, LinenBlock, Tower, equinox_step, equinox_tower, inputs, linen_step, step, with_optimizer


def weights(count, width=8):
    return list(np.random.default_rng(0).normal(size=(count, width, width)).astype(np.float32) / width**0.5)


def tower_of(layer):
    def loss_of(weights, x):
        x = x + jnp.sin(x)
        for depth, weight in enumerate(weights):
            x = layer(x @ weight, depth)
        return jnp.square(x).mean()

    return jax.value_and_grad(loss_of)


def stacks(compiled):
    return [rewrite.form or rewrite.reason for rewrite in compiled.status().rewrites if rewrite.kind == "roll"]


def rolled_like_jit(function, *args, **options):
    compiled = perfkit.compile(function, roll=True, **options)
    assert_same(compiled(*args), jax.jit(function)(*args), rtol=1e-3)
    return stacks(compiled)


def matmuls(compiled, *args):
    return compiled.lower(*args).as_text().count("stablehlo.dot_general")


def test_the_program_has_one_size_at_any_depth():
    compiled = perfkit.compile(tower_of(lambda x, depth: jnp.tanh(x) / (depth + 1)), roll=True)
    assert [matmuls(compiled, weights(depth), inputs(0)) for depth in (2, 40)] == [3, 3]


def test_each_layers_norms_are_its_own_and_are_taken_together():
    def norms(weights, x):
        _, gradients = tower_of(lambda x, depth: jnp.tanh(x))(weights, x)
        unlike = [jnp.sum(gradient * depth) for depth, gradient in enumerate(gradients)]
        twice = [jnp.linalg.norm(gradient) for gradient in gradients * 2]
        return optax.tree.norm(gradients), twice, unlike, [jnp.abs(gradient).max() for gradient in gradients]

    assert rolled_like_jit(norms, weights(5), inputs(0)) == ["5 layers"]
    if jax.default_backend() == "cpu":
        texts = [perfkit.compile(norms, roll=True).lower(weights(depth), inputs(0)).as_text() for depth in (3, 6)]
        assert texts[0].count("applies stablehlo.maximum") == texts[1].count("applies stablehlo.maximum") > 0


@pytest.mark.slow
def test_nnx_dropout_statistics_ties_and_a_layerwise_optimizer_match():
    def history(compiled):
        model = Tower(5)
        state = model, nnx.Optimizer(model, optax.lamb(0.05, weight_decay=0.5), wrt=nnx.Param)
        return [compiled(*state, inputs(index)) for index in range(2)], nnx.state(state)

    compiled = perfkit.compile(step, roll=True)
    assert_same(history(compiled), history(nnx.jit(step)), rtol=1e-3)
    (rewrite,) = compiled.status().rewrites
    assert (rewrite.kind, rewrite.form) == ("roll", "5 layers") and "towers.py:" in rewrite.where


@pytest.mark.slow
def test_equinox_state_and_keys_under_vmap():
    compiled = perfkit.compile(equinox_step, roll=True)
    arguments = inputs(0), jax.random.key(0)
    assert_same(
        compiled(*equinox_tower(4), *arguments), eqx.filter_jit(equinox_step)(*equinox_tower(4), *arguments), rtol=1e-3
    )
    assert stacks(compiled) == ["3 layers"]  # The first layer's norm is not differentiated.


@pytest.mark.slow
def test_linen_layers_in_checkpoints_of_their_own_keep_their_dropout():
    assert rolled_like_jit(*linen_step(linen.remat(LinenBlock))) == ["6 layers"]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda x, depth: (jnp.sin if depth < 3 else jnp.tanh)(x), ["3 layers", "3 layers"]),
        (lambda x, depth: (jnp.sin if depth % 2 else jnp.tanh)(x), ["3 layers"]),
        (lambda x, depth: scale_gradient(x, 2.0), ["6 layers"]),
        (lambda x, depth: jnp.real((x + 1j) @ jnp.eye(8, dtype="complex64")), ["6 layers"]),
        (lambda x, depth: jnp.linalg.solve(x.T @ x + 9 * jnp.eye(8), x.T).T + x, ["6 layers"]),
        (lambda x, depth: with_slope(x, 2.0 + (depth > 2)), ["3 layers", "3 layers"]),
        (lambda x, depth: jax.checkpoint(jnp.sin, policy=save_names("a" * (depth > 2)))(x), ["3 layers", "3 layers"]),
    ],
)
def test_only_layers_that_are_alike_share_a_loop(layer, expected):
    assert rolled_like_jit(tower_of(layer), weights(6), inputs(0)) == expected


def damped_root(x, damping):
    """One of JAX's own rules, which takes a part of itself from the user."""
    return jax.lax.custom_root(lambda y: y - x, x, lambda _, guess: guess, lambda _, tangent: tangent / damping)


def product_with_frozen(x, factor):
    """Its rule uses the factor only if its second operand has no tangent."""

    def rule(primals, tangents):
        is_frozen = isinstance(tangents[1], SymbolicZero)
        slope = 0 * primals[0] if isinstance(tangents[0], SymbolicZero) else tangents[0]
        return primals[0] * primals[1], slope * (factor if is_frozen else 1.0)

    product = jax.custom_jvp(lambda x, y: x * y)
    product.defjvp(rule, symbolic_zeros=True)
    return product(x, jnp.ones(8))


def save_names(name):
    return jax.checkpoint_policies.save_only_these_names(name)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda x, depth: scale_gradient(x, 1.0 + depth), "or in its derivative rule"),
        (lambda x, depth: damped_root(x, 1.0 + depth), "its layers differ in"),
        (lambda x, depth: product_with_frozen(x, 1.0 + depth), "or in its derivative rule"),
        (lambda x, depth: jnp.tanh(x) ** (depth + 2), "its layers differ in integer_pow at"),
        (lambda x, depth: jnp.pad(x, ((0, 1), (0, 0))), "no layers with a matmul or a convolution repeat"),
    ],
)
def test_layers_that_stay_say_why(layer, reason):
    (found,) = rolled_like_jit(tower_of(layer), weights(3), inputs(0))
    assert reason in found


def test_a_mask_that_one_stack_makes_serves_the_next():
    def forward(weights, x):
        for weight in weights[:3]:
            mask = x @ weight > 0
            x = jnp.where(mask, x, 0.5 * x)
        for weight in weights[3:]:
            x = jnp.tanh(jnp.where(mask, x @ weight, x))
        return x

    assert rolled_like_jit(forward, weights(6), inputs(0)) == ["3 layers", "3 layers"]


def test_a_layer_that_prints_prints_every_time():
    seen = []

    def layer(x, depth):
        jax.debug.callback(seen.append, 1)
        return jnp.tanh(x)

    compiled = perfkit.compile(tower_of(layer), roll=True, cache=False)
    compiled(weights(3), inputs(0))
    jax.effects_barrier()
    assert len(seen) == 3 and "has an effect" in stacks(compiled)[0]


def test_a_metric_with_an_infinite_slope_leaves_the_gradient_finite():
    def loss_of(weights, x):
        total = jnp.zeros(())
        losses = []
        for depth, weight in enumerate(weights):
            x = jnp.tanh(x @ weight)
            total += jnp.linalg.norm(0 * x)
            losses.append(jnp.sqrt(jnp.square(x).sum() * (depth == 4)))
        return x.sum() + losses[4], (total, losses)

    assert rolled_like_jit(jax.grad(loss_of, has_aux=True), weights(5), inputs(0))[0].endswith("layers")


def test_forward_mode_and_outer_transformations():
    def forward(weights, x):
        for weight in weights:
            x = jnp.square(jnp.sqrt(x) @ weight)
        return x

    def tangent(weights, x):
        return jax.linearize(lambda weights: forward(weights, x), weights)[1](weights)

    x = np.maximum(inputs(0), 0) + np.eye(64, 8, dtype=np.float32)[0]
    assert rolled_like_jit(tangent, weights(4), x) == ["2 layers"]
    compiled = perfkit.compile(lambda weights, x: forward(weights, x).sum(), roll=True)
    assert_same(jax.grad(compiled)(weights(4), x), jax.grad(compiled.__wrapped__)(weights(4), x), rtol=1e-3)
    assert "scan" in str(jax.make_jaxpr(compiled)(weights(4), x))
    ours, theirs = (
        jax.jvp(functools.partial(function, x=x), (weights(4),), (weights(4),))
        for function in (compiled, compiled.__wrapped__)
    )
    assert np.isfinite(theirs).all()
    assert_same(ours, theirs, rtol=1e-3)


def test_an_outer_gradient_of_one_early_exit_stays_finite():
    def exits(weights, x):
        found = []
        for depth, weight in enumerate(weights):
            x = jnp.tanh(x @ weight)
            found.append(jnp.sqrt(jnp.square(x).sum() * (depth == 4)))
        return found

    compiled = perfkit.compile(exits, roll=True)
    ours, theirs = (jax.grad(lambda w, f=f: f(w, inputs(0))[4])(weights(5)) for f in (compiled, exits))
    assert np.isfinite(theirs).all()
    assert_same(ours, theirs, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_weights_keep_their_shardings(axis_type):
    mesh = jax.make_mesh((len(jax.devices()),), ("model",), (axis_type,))
    split = NamedSharding(mesh, P(None, "model"))

    def loss_of(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
            x = jax.reshard(x, P()) if axis_type is AxisType.Explicit else x
        return jnp.square(x).mean()

    def update(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss_of)(weights, x))

    compiled = perfkit.compile(update, roll=True)
    with jax.set_mesh(mesh):
        placed = jax.device_put(weights(4), split)
        x = jax.device_put(inputs(0), P())
        updated = compiled(placed, x)
        assert_same(updated, jax.jit(update)(placed, x), rtol=1e-3)
    assert stacks(compiled) == ["4 layers"] and all(w.sharding.is_equivalent_to(split, 2) for w in updated)


@pytest.mark.slow
def test_within_shard_map():
    mesh = jax.make_mesh((len(jax.devices()),), ("data",), (AxisType.Auto,))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss_of(weights, x):
        for depth, weight in enumerate(weights):
            x = jnp.tanh(x @ weight) / (depth + 1.0)
            x = x - jax.lax.pmean(x.mean(0), "data")
        return jax.lax.pmean(jnp.square(x).mean(), "data")

    assert rolled_like_jit(jax.value_and_grad(loss_of), weights(4), inputs(0)) == ["4 layers"]


def attending(weights, x):
    mask = jnp.tri(x.shape[1], dtype=bool)  # Made once, outside the layers.
    for weight in weights:
        heads = (x @ weight)[:, :, None]
        x = x + jax.nn.dot_product_attention(heads, heads, heads, mask=mask)[:, :, 0]
    return jnp.square(x).mean()


@pytest.mark.slow
def test_fuse_and_precision_apply_within_the_loop():
    arguments = weights(3), inputs(0, 1024)[None]
    compiled = perfkit.compile(jax.value_and_grad(attending), roll=True, fuse=True, precision="bfloat16")
    loss, _ = compiled(*arguments)
    np.testing.assert_allclose(loss, attending(*arguments), rtol=3e-2)
    forms = [(rewrite.kind, rewrite.form) for rewrite in compiled.status().rewrites if rewrite.applied]
    assert forms.count(("attention", "kernel")) == 1 and {("roll", "3 layers"), ("precision", "")} <= set(forms)
    assert all("test_roll.py" in rewrite.where for rewrite in compiled.status().rewrites)
    assert "x1024x1024xi1" not in compiled.lower(*arguments).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("remat_on", [None, Block])
def test_a_budget_gives_some_of_the_rolled_layers_remat(remat_on):
    def prepared(**options):
        shapes = nnx.eval_shape(lambda: with_optimizer(Tower(8)))
        return perfkit.compile(step, roll=True, **options).precompile(*shapes, inputs(0, 2048))

    most, least = prepared().memory_bytes, prepared(remat="full", remat_on=remat_on).memory_bytes
    budget = (most + 2 * least) // 3
    status = prepared(memory_budget=budget, remat="full", remat_on=remat_on)
    assert least < 0.7 * most and status.memory_bytes <= budget and len(status.remat) == 8
    assert any(rewrite.applied for rewrite in status.rewrites)


def test_a_budget_that_fails_names_the_stacked_copy():
    compiled = perfkit.compile(tower_of(lambda x, depth: jnp.tanh(x)), roll=True, memory_budget=4000)
    with pytest.raises(perfkit.MemoryBudgetError, match="stacked copy"):
        compiled(weights(3), inputs(0))


@pytest.mark.slow
def test_tuning_chooses_the_unrolling_once():
    function = tower_of(lambda x, depth: jnp.tanh(x))
    compiled = perfkit.compile(function, roll=True, tune=True)
    with counted() as counts:
        result = compiled(weights(4), inputs(0))
    assert_same(result, function(weights(4), inputs(0)), rtol=1e-3)
    chosen = compiled.status().hyperparams["roll"]
    assert counts["compiles"] >= 2 and chosen["unroll"] in (1, 2)
    perfkit.cache.clear_cache()
    again = perfkit.compile(function, roll=True, tune=True)
    again(weights(4), inputs(0))
    again.audit()
    assert (again.status().traced, again.status().audited, again.status().hyperparams["roll"]) == (False, True, chosen)


@pytest.mark.parametrize(("roll", "depth", "lines"), [(None, 8, 2), (None, 3, 0), (False, 8, 0), (True, 8, 0)])
def test_a_slow_start_that_roll_would_mend_is_logged(roll, depth, lines, monkeypatch, caplog):
    monkeypatch.setattr(_depth, "SLOW_SECONDS", {"compile": 1e-9, "load": 1e-9})
    function = tower_of(lambda x, depth: jnp.tanh(x))
    with caplog.at_level(logging.WARNING, "perfkit"):
        for _ in range(2):
            perfkit.cache.clear_cache()
            perfkit.compile(function, roll=roll)(weights(depth), inputs(0))
    advice = [message for message in caplog.messages if "repeats a layer 8 times, so roll=True" in message]
    assert [("to compile" in line, "to load" in line) for line in advice] == [(True, False), (False, True)][:lines]


def test_a_wrong_option_is_refused():
    with pytest.raises(ValueError, match="roll="):
        perfkit.compile(step, roll="yes")
