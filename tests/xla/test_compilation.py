import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import perfkit
from counting import counted
from examples import assert_same, batch, equinox_loss, equinox_state, nnx_state, nnx_step
from perfkit.xla import DistributedUtils, MemoryEfficientCompilation, SmartCompilation

LARGE = 2**20 + 1


def test_adaptive_jit_is_eager_up_to_the_threshold():
    smart = SmartCompilation()
    is_traced = smart.adaptive_jit(lambda x, *, y: isinstance(x, jax.core.Tracer), static_threshold=10)
    assert [is_traced(np.ones(size), y={"a": np.ones(4)}) for size in range(5, 12)] == [False] * 2 + [True] * 5
    assert list(smart.shape_signatures.values()) == [((size,), (4,)) for size in range(7, 12)]
    assert smart.compilation_cache.keys() == smart.shape_signatures.keys()


def test_aot_compile_uses_the_cache_and_takes_only_its_signature():
    def scaled(x, *, scale):
        return x * scale

    x = np.ones(4, np.float32)
    SmartCompilation().aot_compile(scaled, jax.ShapeDtypeStruct((4,), np.float32), scale=2.0)
    perfkit.cache.clear_cache()
    with counted() as counts:
        compiled = SmartCompilation().aot_compile(scaled, x, scale=2.0)
        assert compiled(x, scale=3.0).tolist() == [3] * 4
    assert counts["compiles"] == 0 and compiled.memory_analysis().output_size_in_bytes == 16
    with pytest.raises(TypeError, match="other structures"):
        compiled(x[:2], scale=3.0)


def test_aot_compile_keeps_the_static_arguments_of_a_jit():
    compiled = SmartCompilation().aot_compile(jax.jit(lambda x, n: x[:n], static_argnums=1), np.ones(3), 2)
    assert compiled(np.ones(3)).shape == (2,)


@pytest.mark.slow
def test_aot_compile_updates_modules_only_when_called():
    state, expected = nnx_state(), nnx_state()
    compiled = SmartCompilation().aot_compile(nnx_step, *state, batch())
    compiled(*state, batch()), nnx.jit(nnx_step)(*expected, batch())
    assert_same(state, expected)


def test_shard_map_jit_maps_and_compiles_once():
    mesh = DistributedUtils.create_mesh((-1,), ("data",))
    total = SmartCompilation().shard_map_jit(mesh, P("data"), P())(lambda x: jax.lax.psum(x.sum(), "data"))
    assert [float(total(np.arange(8.0))) for _ in range(2)] == [28, 28] and len(total.history()) == 1
    with pytest.raises(ValueError, match="needs 99 devices"):
        DistributedUtils.create_mesh((99,), ("data",))


def test_only_large_arguments_that_an_output_can_reuse_are_donated():
    def function(data, tree, other, small):
        return {"a": tree["a"] + other[: LARGE // 2] + data.sum()}, small + 1

    data, other, small = jnp.ones(LARGE + 5), jnp.ones(LARGE), jnp.ones(8)
    tree = {"a": jnp.ones(LARGE // 2), "b": jnp.ones(LARGE // 2), "c": jnp.ones(3)}
    result, _ = MemoryEfficientCompilation.donate_wrapper(function)(data, tree, other, small)
    assert [leaf.is_deleted() for leaf in jax.tree.leaves((data, tree, other, small))] == [0, 1, 0, 0, 0, 0]
    assert float(result["a"][0]) == LARGE + 7


def test_given_positions_are_donated_and_an_empty_tuple_donates_nothing():
    for positions, size in ((1,), 4), ((), LARGE):
        x, y = jnp.ones(size), jnp.ones(size)
        MemoryEfficientCompilation.donate_wrapper(lambda x, y: x + y, positions)(x, y)
        assert (x.is_deleted(), y.is_deleted()) == (False, bool(positions))


def test_the_update_donates_parameters_and_keeps_dtypes_and_rates_apart():
    for rate in 0.5, 0.25:
        params, grads = {"w": jnp.ones(3, jnp.bfloat16)}, {"w": jnp.ones(3)}
        new = MemoryEfficientCompilation.parameter_update_pattern(rate)(params, grads)["w"]
        assert (new.dtype, float(new[0])) == (jnp.bfloat16, 1 - rate)
        assert params["w"].is_deleted() and not grads["w"].is_deleted()


def test_the_update_takes_modules():
    model, update = equinox_state()[0], MemoryEfficientCompilation.parameter_update_pattern(0.1)
    grads = eqx.filter_grad(equinox_loss)(model, batch())
    expected = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))
    assert_same(update(model, grads), expected)
    params = nnx.state(nnx_state()[0], nnx.Param)
    expected = jax.tree.map(lambda p: 0.9 * p, params)
    assert_same(update(params, jax.tree.map(jnp.copy, params)), expected)


@pytest.mark.parametrize("policy, dots", [(None, 3), (jax.checkpoint_policies.dots_saveable, 2)])
def test_rematerialization_follows_its_policy(policy, dots):
    x = np.eye(2, dtype=np.float32)
    function = MemoryEfficientCompilation.with_rematerialization(lambda w: jnp.sin(x @ w).sum(), policy)
    assert str(jax.make_jaxpr(jax.grad(function))(x)).count("dot_general") == dots


def test_aot_compile_files_a_repeated_signature_under_its_own_key():
    smart, function = SmartCompilation(), perfkit.compile(lambda x: x + 1)
    for dtype in np.float32, np.int32, np.float32:
        smart.aot_compile(function, np.ones(2, dtype))
    floats, integers = smart.compilation_cache.values()
    assert (floats(np.ones(2, np.float32)).dtype, integers(np.ones(2, np.int32)).dtype) == (np.float32, np.int32)


def test_aot_compile_takes_a_step_that_has_run_on_another_placement():
    mesh = DistributedUtils.create_mesh((-1,), ("data",))
    step, rows = perfkit.compile(lambda x: x.sum(), mesh=mesh), np.ones((8, 2), np.float32)
    step(perfkit.shard_batch(rows, mesh))
    replicated = perfkit.shard_batch(rows, mesh, P())
    assert SmartCompilation().aot_compile(step, replicated)(replicated) == 16
