"""What a profile attributes. How long anything takes is for the benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perfkit
import watched
from examples import assert_same
from perfkit.watching import _advice, _profiling, _timeline
from perfkit.watching._results import ModuleProfile
from perfkit.watching._timeline import Span

ALL = {"fuse": True, "roll": True, "remat": "full", "precision": "bfloat16"}
X = jnp.ones((64, 32))


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(_profiling, "_MOST_RUNS", 3)


@pytest.fixture
def no_advice(monkeypatch):
    monkeypatch.setattr(_profiling, "_memory_with", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "block"),
    [
        (watched.nnx_gpt, ALL, "model.blocks.{}"),
        (watched.nnx_gpt, {"remat_on": watched.Block}, "model.blocks.{}"),
        (watched.equinox_gpt, {"roll": True}, "model.blocks.{}"),
        (watched.linen_gpt, {"roll": True}, "model.blocks_{}"),
    ],
    ids=["nnx rewritten", "nnx remat_on", "equinox", "linen"],
)
def test_each_module_has_its_own_work_forward_and_backward(model, options, block, no_advice):
    step, args = model()
    before = jax.tree.map(np.array, jax.tree.leaves(args))
    result = perfkit.profile(perfkit.compile(step, **options), *args)
    modules = result.modules
    assert (modules["model"].flops, modules["model.embed"].flops) == (watched.GPT_FLOPS, watched.HEAD_FLOPS)
    for path in map(block.format, range(watched.BLOCKS)):
        assert (modules[path].flops, modules[f"{path}.up"].flops) == (watched.BLOCK_FLOPS, watched.UP_FLOPS)
        assert modules[path].seconds > modules[f"{path}.up"].seconds > modules[f"{path}.up"].backward_seconds > 0
        assert modules[path].activation_bytes > 0
    assert modules["optimizer"].seconds > 0 == modules["optimizer"].flops
    assert sum(row.seconds for path, row in modules.items() if "." not in path) == pytest.approx(result.seconds)
    assert_same(jax.tree.leaves(args), before, rtol=0)
    assert watched.Block.__call__.__name__ == "__call__" and not hasattr(watched.Block.__call__, "__wrapped__")


@pytest.mark.slow
def test_convolutions_keep_their_time_though_the_compiler_drops_their_names(no_advice):
    step, args = watched.resnet()
    modules = perfkit.profile(step, *args).modules
    for name in "first", "second":
        row = modules[f"model.layers.2.{name}"]
        assert row.flops == watched.CONV_FLOPS and row.seconds > row.backward_seconds > 0


@pytest.mark.slow
def test_the_advice_has_the_compilers_figure_for_what_an_option_saves():
    step, args = watched.nnx_gpt()
    result = perfkit.profile(step, *args)
    saved = result.memory_bytes - perfkit.compile(step, fuse=True).precompile(*args).memory_bytes
    assert f"fuse=True would save {saved / 1e6:.4g} MB" in str(result)
    assert any(advice.startswith('remat="full" would save') for advice in result.advice)


class Sandwich(nnx.Module):
    def __init__(self):
        self.bread = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
        self.stack = nnx.vmap(lambda: nnx.Linear(32, 32, rngs=nnx.Rngs(0)), in_axes=(), axis_size=5)()
        self.unused = nnx.Linear(32, 32, rngs=nnx.Rngs(0))

    def __call__(self, x):
        x = nnx.remat(lambda bread, x: bread(x))(self.bread, x)
        x = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
        return self.bread(x)


def test_copies_scans_and_twins_are_told_apart_by_their_weights():
    def step(student, x, *, teacher):
        return student(x) - teacher.bread(x)

    modules = perfkit.profile(step, Sandwich(), X, teacher=Sandwich()).modules
    matmuls = {path: row.flops // (2 * 64 * 32 * 32) for path, row in modules.items() if row.flops}
    assert matmuls == {"student": 7, "student.bread": 2, "student.stack": 5, "teacher": 1, "teacher.bread": 1}


def test_a_model_that_the_step_merges_from_scaled_weights_has_its_rows():
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 4, rngs=nnx.Rngs(0))))
    result = perfkit.profile(lambda params, x: nnx.merge(graph, jax.tree.map(lambda w: w / 2, params))(x), params, X)
    assert [result.modules[f"params.layers.{n}"].flops for n in (0, 1)] == [2 * 64 * 32 * 8, 2 * 64 * 8 * 4]


def test_collectives_and_a_metric_are_no_modules_and_no_optimizers_work():
    def step(layer, x):
        grads = nnx.grad(lambda layer: jnp.square(layer(x)).mean())(layer)
        nnx.update(layer, jax.tree.map(jnp.subtract, nnx.state(layer), grads))
        return (x.T @ x).max()

    mesh = perfkit.DistributedUtils.create_mesh((2,), ("data",))
    args = perfkit.shard(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), mesh), perfkit.shard_batch(X, mesh)
    modules = perfkit.profile(perfkit.compile(step, mesh=mesh), *args).modules
    assert min(modules[name].seconds for name in ("communication", "optimizer", "other")) > 0
    assert (modules["optimizer"].flops, modules["other"].flops) == (0, 2 * 64 * 32 * 32)


def test_activations_are_what_the_backward_pass_reads():
    def step(model, x):
        return nnx.grad(lambda model: model(x).sum())(model)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(32, 128, rngs=rngs), nnx.Linear(128, 8, rngs=rngs))
    modules = perfkit.profile(step, model, X).modules
    assert [modules[f"model.layers.{n}"].activation_bytes for n in (0, 1)] == [64 * 128 * 4, 0]


def test_a_step_on_a_mesh_and_one_of_ejit():
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
    layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    sharded = perfkit.shard(layer, mesh), perfkit.shard_batch(X, mesh)
    for step, args in (perfkit.compile(apply, mesh=mesh), sharded), (perfkit.ejit(apply), (layer, X)):
        row = perfkit.profile(step, *args).modules["layer"]
        assert row.flops == 2 * 64 * 32 * 32 and row.seconds > 0


def apply(layer, x):
    return layer(x)


def test_a_profiler_that_is_in_use_is_an_error(tmp_path):
    with jax.profiler.trace(tmp_path), pytest.raises(RuntimeError, match="already"):
        perfkit.profile(jnp.sin, X)


def test_names_are_shown_as_text():
    model = nnx.Dict({"<b>\x1b[red]": nnx.Linear(32, 32, rngs=nnx.Rngs(0))})
    result = perfkit.profile(lambda model, x: model["<b>\x1b[red]"](jnp.tile(x, (64, 1))), model, X)
    assert r"<b>\x1b[red]" in str(result) and "&lt;b&gt;" in result._repr_html_()


def test_overlapping_events_share_their_time_and_a_loop_gets_only_the_gaps():
    spans = [Span(0, 100, "loop"), Span(10, 50, "a"), Span(30, 70, "b"), Span(200, 210, "a"), Span(5, 5, "c")]
    assert _timeline.divide(spans, {"loop"}) == {"loop": 40, "a": 40, "b": 30}


def test_a_step_that_would_change_a_ref_is_refused_and_so_is_an_executable():
    counter = jax.new_ref(jnp.zeros(()))

    def counting(x):
        counter[...] += 1
        return x @ x.T

    with pytest.raises(TypeError, match=r"jax\.Ref"):
        perfkit.profile(counting, X)
    assert counter[...] == 0
    with pytest.raises(TypeError, match="not its executable"):
        perfkit.profile(perfkit.compile(jnp.sin).lower(X).compile(), X)


def test_a_model_within_an_argument_called_optimizer_is_not_the_optimizer():
    def advice(model_seconds):
        rows = {"optimizer": 1.0, "optimizer.model": model_seconds, "optimizer.model.layer": model_seconds}
        modules = {path: ModuleProfile(0, seconds, 0.0, 0) for path, seconds in rows.items()}
        return " ".join(_advice.advise(_advice.Figures(None, None, [], 1.0, 0.5, None, modules), None))

    assert "optimizer" not in advice(0.9)
    assert "The optimizer takes 60%" in advice(0.4)
