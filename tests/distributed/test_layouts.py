"""Device layouts, and dtypes that are packed several to a byte."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit

create_mesh = perfkit.DistributedUtils.create_mesh
COLUMNS = Layout((1, 0))
VALUES = np.arange(32, dtype=np.float32).reshape(8, 4)


@pytest.fixture
def mesh():
    return create_mesh((4,), ("a",))


def by_columns(mesh):
    return Format(COLUMNS, NamedSharding(mesh, P("a")))


def assert_by_columns(array, values=VALUES):
    assert array.format.layout.major_to_minor == (1, 0)
    np.testing.assert_array_equal(array, values)


def test_shard_keeps_a_layout(mesh):
    array = jax.device_put(VALUES, by_columns(mesh))
    assert_by_columns(perfkit.shard(array, mesh, "replicated"))
    assert_by_columns(perfkit.DistributedUtils.with_sharding(array, create_mesh((2,), ("a",)), P(None, "a")))
    abstract = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.format)
    assert perfkit.shard(abstract, mesh, "replicated").format.layout == COLUMNS


def test_a_restore_gives_the_layout_of_its_template(mesh, tmp_path):
    large = np.arange(2**19, dtype=np.float32).reshape(1024, 512)  # Orbax places this one itself.
    saved = jax.device_put({"small": VALUES, "large": large}, by_columns(mesh))
    abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.format), saved)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, saved)
        for like, options in (saved, {}), (abstract, {}), (abstract, {"mesh": create_mesh((2,), ("a",))}):
            restored = checkpointer.restore(like, **options)
            assert_by_columns(restored["small"])
            assert_by_columns(restored["large"], large)


@pytest.mark.parametrize("has_mesh", [False, True])
def test_init_gives_the_same_layouts_fresh_and_restored(has_mesh, mesh, tmp_path):
    wanted = by_columns(mesh)

    def make():
        computed = jnp.asarray(VALUES) + 0
        return {
            "loaded": jax.device_put(VALUES, wanted),
            "put": jax.device_put(computed, wanted),
            "constrained": jax.lax.with_sharding_constraint(computed, wanted),
            "layout alone": with_layout_constraint(computed, COLUMNS),
            "jit": jax.jit(lambda: jnp.asarray(VALUES) + 0, out_shardings=wanted)(),
            "widened": jax.device_put(computed.astype(jnp.bfloat16), wanted),
        }

    options = {"mesh": mesh} if has_mesh else {}
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        fresh, _ = checkpointer.restore_or_init(make, **options)
        checkpointer.save(1, {**fresh, "widened": fresh["widened"].astype(jnp.float32)})
        restored, _ = checkpointer.restore_or_init(make, **options)
    assert restored["widened"].dtype == jnp.float32
    for name, array in restored.items():
        assert_by_columns(fresh[name])
        assert_by_columns(array)
        assert array.sharding == fresh[name].sharding


def test_an_annotation_gives_its_layout_and_the_step_resumes_without_compiling(mesh, tmp_path):
    def make():
        return nnx.Param(jnp.asarray(VALUES) + 0, out_sharding=by_columns(mesh))

    traces = []

    def train(weight):
        traces.append(None)
        weight[...] += 1

    step = perfkit.compile(train, mesh=mesh)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for count in 1, 2:
            weight, _ = checkpointer.restore_or_init(make, mesh=mesh)
            step(weight)
            checkpointer.save(count, weight)
    assert_by_columns(weight.get_raw_value(), VALUES + 2)
    assert len(traces) == 1


@pytest.mark.slow
def test_narrow_dtypes_are_restored_onto_another_mesh(mesh, tmp_path):
    dtypes = jnp.int4, jnp.uint4, jnp.int2, jnp.uint2, jnp.float4_e2m1fn, jnp.float8_e4m3
    host = {dtype.__name__: np.arange(-12, 12).reshape(8, 3).astype(dtype) for dtype in dtypes}
    host["large"] = np.resize(np.arange(13), (2048, 1025)).astype(jnp.uint4)
    state = perfkit.shard(host, mesh, [(".", P("a"))])
    state["by columns"] = jax.device_put(state["uint4"], by_columns(mesh))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        restored = checkpointer.restore(state, mesh=create_mesh((2,), ("a",)))
    assert_by_columns(restored.pop("by columns"), host["uint4"])
    for name, array in restored.items():
        assert (array.dtype, array.sharding.spec) == (host[name].dtype, P("a"))
        np.testing.assert_array_equal(np.asarray(array, np.float32), host[name].astype(np.float32))
