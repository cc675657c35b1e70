import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from examples import assert_same, equinox_state, nnx_state

create_mesh = perfkit.DistributedUtils.create_mesh
RULES = [("kernel|weight$", P("data"))]


def shardings(state):
    return [leaf.sharding for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]


def on_host(state):
    def convert(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf) if isinstance(leaf, jax.Array) else None

    return [convert(leaf) for leaf in jax.tree.leaves(state)]


def mixed_state():
    return (
        nnx_state(),
        equinox_state(),
        {"big": jax.random.normal(jax.random.key(1), (1024, 512)), "weak": jnp.asarray(1.0)},
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_set", [(False, True, False), (True, False, True)])
@pytest.mark.slow
def test_weights_survive_any_change_of_mesh(tmp_path, kind, is_set):
    expected = on_host(mixed_state())
    for step, (count, inside) in enumerate(zip((4, 2, 1), is_set, strict=True)):
        mesh, rules = jax.make_mesh((count,), ("data",), (kind,)), [*RULES, ("big", P(None, "data"))]
        with jax.set_mesh(mesh) if inside else contextlib.nullcontext(), perfkit.Checkpointer(tmp_path) as checkpointer:
            state, found = checkpointer.restore_or_init(mixed_state, mesh=mesh, rules=rules)
            checkpointer.save(step + 1, state)
        assert found == step and state[2]["weak"].weak_type
        assert shardings(state) == shardings(perfkit.shard(mixed_state(), mesh, rules))
        assert_same(on_host(state), expected, rtol=1e-5)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        plain = checkpointer.restore(mixed_state)
    assert not plain[2]["big"].committed
    assert_same(on_host(plain), expected, rtol=1e-5)


def annotated(axis="data"):
    model = nnx.Linear(4, 8, kernel_init=nnx.with_partitioning(nnx.initializers.ones, (None, axis)), rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_ambient", [False, True])
def test_annotations_place_a_fresh_and_a_restored_state_alike(tmp_path, kind, is_ambient):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    with jax.set_mesh(mesh) if is_ambient else contextlib.nullcontext(), perfkit.Checkpointer(tmp_path) as checkpointer:
        for step in range(2):
            (model, optimizer), _ = checkpointer.restore_or_init(annotated, mesh=None if is_ambient else mesh)
            assert set(shardings([model.kernel, optimizer.opt_state[0].mu.kernel])) == {
                NamedSharding(mesh, P(None, "data"))
            }
            checkpointer.save(step + 1, (model, optimizer))


def test_an_annotation_with_an_unknown_axis_is_named(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(ValueError, match=r"state\[0\].kernel .* no axis 'model'"):
            checkpointer.restore_or_init(lambda: annotated("model"), mesh=create_mesh((4,), ("data",)))
        with pytest.raises(ValueError, match="needs a mesh"):
            checkpointer.restore_or_init(annotated, rules="fsdp")


def test_rules_override_annotations_that_the_mesh_cannot_follow(tmp_path):
    mesh = create_mesh((4,), ("other",))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for step in range(2):
            state, _ = checkpointer.restore_or_init(annotated, mesh=mesh, rules="replicated")
            assert set(shardings(state)) == {NamedSharding(mesh, P())}
            checkpointer.save(step + 1, state)
        assert not checkpointer.restore(annotated)[0].kernel[...].committed


def test_an_init_that_shards_its_own_arrays_restores_the_same_way(tmp_path):
    def make():
        weights = perfkit.shard({"kernel": jnp.ones((4, 4))}, create_mesh((4,), ("data",)), RULES)
        return weights, optax.adam(1.0).init(weights)

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, fresh := make())
        assert shardings(checkpointer.restore(make)) == shardings(fresh)


def test_no_device_makes_a_whole_weight(tmp_path, monkeypatch):
    pretrained, sizes = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32), []
    original = jax.stages.Lowered.compile

    def spy(lowered, *args, **kwargs):
        sizes.append((compiled := original(lowered, *args, **kwargs)).memory_analysis())
        assert "512,512" not in compiled.as_text()
        return compiled

    def make():
        return jnp.asarray(pretrained), jax.random.normal(jax.random.key(0), (512, 512))

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.restore_or_init(make, mesh=jax.make_mesh((4,), ("data",)), rules="fsdp")
    assert [size.output_size_in_bytes // 1000 for size in sizes] == [pretrained.nbytes // 4000]
    assert [array.addressable_data(0).shape for array in state] == [(128, 512)] * 2
    assert_same(state, make())


def test_an_init_that_needs_values_is_sharded_afterwards(tmp_path, caplog):
    def make():
        return {"kernel": jnp.full((4, 4), float(jnp.ones(3).sum())), "order": np.arange(4)}

    mesh = create_mesh((4,), ("data",))
    with perfkit.Checkpointer(tmp_path) as checkpointer, caplog.at_level(logging.WARNING, "perfkit"):
        for step in range(2):
            state, _ = checkpointer.restore_or_init(make, mesh=mesh, rules=RULES)
            assert [sharding.spec for sharding in shardings(state)] == [P("data"), P()] and state["kernel"][0, 0] == 3
            checkpointer.save(step + 1, make())
    assert "built in one place" in caplog.text
