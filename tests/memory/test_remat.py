import dataclasses
import functools
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import perfkit
from counting import counted
from examples import assert_same
from towers import Block, EquinoxBlock, Tower, equinox_step, equinox_tower, inputs, step, with_optimizer


def history(compiled, model):
    state = with_optimizer(model)
    return [compiled(*state, inputs(index)) for index in range(2)], nnx.state(state)


@functools.cache
def reference():
    return history(nnx.jit(step), Tower())


@pytest.mark.parametrize("policy", ["full", "dots", "dots_no_batch", ["hidden"], jax.checkpoint_policies.dots_saveable])
@pytest.mark.slow
def test_dropout_statistics_keywords_and_ties_match_the_plain_run(policy):
    compiled = perfkit.compile(step, remat=policy)
    assert_same(history(compiled, Tower()), reference())
    assert list(compiled.status().remat) == ["Block 0", "Block 1", "Block 2"]
    assert "__wrapped__" not in vars(Block.__call__)


@pytest.mark.slow
def test_remat_frees_memory_and_is_found_again_without_tracing():
    def prepared(**options):
        shapes = jax.ShapeDtypeStruct((4096, 8), jnp.float32)
        return perfkit.compile(step, **options).precompile(*with_optimizer(Tower(8)), shapes)

    assert prepared(remat="full").memory_bytes < 0.5 * prepared().memory_bytes
    perfkit.cache.clear_cache()
    status = prepared(remat="full")
    assert (status.source, status.traced, set(status.remat.values())) == ("disk", False, {"full"})


@pytest.mark.slow
def test_equinox_blocks_with_state_under_vmap():
    compiled, plain = perfkit.compile(equinox_step, remat="full"), eqx.filter_jit(equinox_step)
    arguments = inputs(0), jax.random.key(0)
    assert_same(compiled(*equinox_tower(), *arguments), plain(*equinox_tower(), *arguments))
    assert compiled.status().remat == {"EquinoxBlock 0": "full", "EquinoxBlock 1": "full", "EquinoxBlock 2": "full"}


class Scanned(nnx.Module):
    def __init__(self):
        self.embed = nnx.Linear(8, 8, rngs=nnx.Rngs(1))
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(self.embed(x), self.blocks)


@pytest.mark.slow
def test_scanned_layers_are_blocks():
    compiled = perfkit.compile(step, remat="full")
    assert_same(history(compiled, Scanned()), history(nnx.jit(step), Scanned()))
    assert compiled.status().remat == {"Block 0": "full"}


class Pair(nnx.Module):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, x):
        return self.second(self.first(x))


class Other(Block):
    pass


def mlp():
    return nnx.Sequential(nnx.Linear(8, 32, rngs=nnx.Rngs(0)), jax.nn.gelu, nnx.Linear(32, 8, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize(
    ("make", "selector", "expected"),
    [
        (lambda: Pair(Tower(2), Tower(2)), None, ["Block"] * 4),
        (lambda: Pair(Block(nnx.Rngs(0)), Block(nnx.Rngs(1))), None, ["Block"] * 2),
        (lambda: nnx.Sequential(mlp(), mlp(), mlp()), None, ["Sequential"] * 3),
        (lambda: nnx.Sequential(Block(nnx.Rngs(0)), Other(nnx.Rngs(1))), None, ["Block", "Other"]),
        (lambda: Pair(Tower(2), Tower(2)), Tower, ["Tower"] * 2),
        (lambda: Tower(3), lambda module: getattr(module, "number", 0) > 0, ["Block"] * 2),
    ],
)
@pytest.mark.slow
def test_which_modules_are_blocks(make, selector, expected):
    compiled = perfkit.compile(step, remat="full", remat_on=selector)
    shapes = nnx.eval_shape(lambda: with_optimizer(make()))
    status = compiled.precompile(*shapes, jax.ShapeDtypeStruct((1024, 8), jnp.float32))
    assert [name.split()[0] for name in status.remat] == expected


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Block(nnx.Rngs(0)), {"remat": "full"}, "no repeated block"),
        (Tower, {"remat_on": nnx.Conv}, "no module that remat_on selects"),
        (Tower, {"remat": jax.checkpoint_policies.everything_saveable}, "memory does not fall"),
        (
            lambda: nnx.Sequential(*[nnx.Linear(8, 8, rngs=nnx.Rngs(n)) for n in (0, 1)]),
            {"remat": "full"},
            "not fall",
        ),
        (mlp, {"remat": "full"}, "memory does not fall"),
        (Tower, {"remat": ["hiden"]}, "no value has the checkpoint name 'hiden'"),
    ],
)
@pytest.mark.slow
def test_remat_that_achieves_nothing_says_so(make, options, message):
    compiled = perfkit.compile(step, **options)
    with pytest.warns(perfkit.RematWarning, match=message):
        compiled(*with_optimizer(make()), inputs(0))
    assert message in compiled.status().reason


def test_a_block_that_fills_a_list_runs_plainly():
    class Noting(nnx.Module):
        def __call__(self, x, notes):
            notes.append(x.sum())
            return jnp.sin(x)

    def loss(blocks, x):
        notes = []
        return sum(block(x, notes).sum() for block in blocks) + sum(notes)

    blocks = nnx.List([Noting(), Noting()])
    with pytest.warns(perfkit.RematWarning, match="changes a container"):
        assert_same(perfkit.compile(loss, remat="full")(blocks, inputs(0)), loss(blocks, inputs(0)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Context:
    penalty: jax.Array


def test_a_block_that_sets_a_field_runs_plainly():
    class Penalizing(nnx.Module):
        def __call__(self, x, context):
            context.penalty += x.sum()

    def loss(blocks, x):
        context = Context(jnp.zeros(()))
        for block in blocks:
            block(x, context)
        return context.penalty

    with pytest.warns(perfkit.RematWarning, match="changes a container"):
        result = perfkit.compile(loss, remat="full")(nnx.List([Penalizing(), Penalizing()]), jnp.ones(3))
    assert result == 6


def test_an_array_that_escapes_a_block_is_explained():
    def loss(blocks, x):
        notes.clear()
        return sum(block(x) for block in blocks) + sum(notes)

    class Noting(nnx.Module):
        def __call__(self, x):
            notes.append(jnp.sin(x))
            return x

    notes = []
    with pytest.raises(Exception, match="must not store an array"):
        perfkit.compile(loss, remat="full")(nnx.List([Noting(), Noting()]), jnp.ones(3))


@pytest.mark.slow
def test_another_thread_runs_the_blocks_as_they_are():
    seen, block = [], Block(nnx.Rngs(0))

    def traced(model, x):
        thread = threading.Thread(target=lambda: seen.append(str(jax.make_jaxpr(lambda b: b(inputs(0)))(block))))
        thread.start()
        thread.join()
        return nnx.grad(lambda model: model(x).sum())(model)

    perfkit.compile(traced, remat="full")(Tower(), inputs(0))
    assert "tanh" in seen[0] and "checkpoint" not in seen[0] and "remat" not in seen[0]


@pytest.mark.slow
def test_an_edited_block_is_traced_again(monkeypatch):
    perfkit.compile(step, remat="full")(*with_optimizer(Tower()), inputs(0))
    monkeypatch.setattr(Block, "__call__", lambda self, x, **_: self.down(jnp.sin(self.up(x))))
    with counted() as counts:
        loss = perfkit.compile(step, remat="full")(*with_optimizer(Tower()), inputs(0))
    assert counts["compiles"] >= 1
    assert_same(loss, nnx.jit(step)(*with_optimizer(Tower()), inputs(0)))


@pytest.mark.parametrize("target", ["class", "module"])
@pytest.mark.slow
def test_explicit_remat_keeps_paths_and_results(target):
    model = Tower(block=perfkit.remat(Block, "dots") if target == "class" else Block)
    if target == "module":
        model.blocks = nnx.List(map(perfkit.remat, model.blocks))
    assert isinstance(model.blocks[0], Block)
    assert "prevent_cse" in str(jax.make_jaxpr(lambda model: model(inputs(0)))(nnx.clone(model)))
    assert_same(history(nnx.jit(step), nnx.clone(model)), reference())
    assert_same(history(perfkit.compile(step), model), reference())


@pytest.mark.slow
def test_a_block_with_its_own_policy_keeps_it():
    compiled = perfkit.compile(step, remat="full")
    compiled.precompile(*with_optimizer(Tower(2, perfkit.remat(Block, "dots"))), inputs(0))
    assert set(compiled.status().remat.values()) == {"its own"}


@pytest.mark.slow
def test_explicit_remat_of_functions_and_equinox_modules():
    @perfkit.remat(policy=["kept"])
    def fn(x, mode, *, power):
        return checkpoint_name(jnp.sin(x), "kept") ** power if mode == "sin" else x

    x = jnp.arange(3.0)
    assert_same(jax.grad(lambda x: fn(x, "sin", power=2).sum())(x), jnp.sin(2 * x))
    model, state, _ = equinox_tower()
    marked = eqx.tree_at(lambda model: model.blocks, model, list(map(perfkit.remat, model.blocks)))
    assert type(marked.blocks[0]) is perfkit.remat(EquinoxBlock)
    results = [
        equinox_step(m, state, optax.sgd(0.1).init(eqx.filter(m, eqx.is_array)), inputs(0), jax.random.key(0))
        for m in (model, marked)
    ]
    assert_same(*map(jax.tree.leaves, results))
    np.testing.assert_array_equal(*[jax.tree.leaves(m)[0] for m in (model, marked)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remat": "all"}, "'none', 'full', 'dots', 'dots_no_batch', 'offload'"),
        ({"remat": True}, "not a remat policy"),
        ({"remat": jax.checkpoint_policies.save_only_these_names}, "call it"),
        ({"remat": "offload"}, "runs on the CPU"),
        ({"remat": "none", "remat_on": Block}, "Leave out"),
        ({"remat_on": "Block"}, "module classes"),
        ({"remat_on": lambda path, module: True}, "on one module"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        perfkit.compile(step, **options)(*with_optimizer(Tower()), inputs(0))
