import equinox as eqx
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
from perfkit.distributed import _meshes

create_mesh, with_sharding = perfkit.DistributedUtils.create_mesh, perfkit.DistributedUtils.with_sharding


def spec(array):
    return (array[...] if isinstance(array, nnx.Variable) else array).sharding.spec


def test_a_mesh_has_auto_axes_and_fills_in_one_size():
    mesh = create_mesh((-1, 2), ("data", "model"))
    assert (dict(mesh.shape), mesh.axis_types) == ({"data": 2, "model": 2}, (AxisType.Auto,) * 2)
    assert list(create_mesh((2,), ("data",)).devices) == jax.devices()[:2]
    assert list(create_mesh([-1], ["data"], devices=jax.devices()[1:]).devices) == jax.devices()[1:]


def test_slices_lie_along_the_first_axis():
    class Device:
        platform, device_kind = "cpu", "cpu"

        def __init__(self, number):
            self.id, self.slice_index = number, number % 2

    grid = _meshes.arrange((4, 2), [Device(number) for number in range(8)])
    assert [[device.slice_index for device in row] for row in grid] == [[0, 0], [0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("dims", "names", "message"),
    [
        ((4, 2), ("a", "b"), "a=4, b=2 needs 8 devices, but only 4"),
        ((-1, 3), ("a", "b"), "multiple of 3 devices, but 4"),
        ((-1, -1), ("a", "b"), "at most one may be -1"),
        ((0,), ("a",), "must be positive"),
        ((2, 2), ("a",), "one distinct name"),
        ((2, 2), ("a", "a"), "one distinct name"),
        (4, ("a",), "sequence of integers"),
        ((4,), "data", "sequence of strings"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(dims, names, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_mesh(dims, names)


def test_fsdp_splits_large_arrays_over_its_own_axis():
    state = {"wide": np.ones((256, 512)), "odd": jnp.ones((1001, 66)), "small": jnp.ones((255, 256)), "name": "x"}
    placed = perfkit.shard(state, create_mesh((2, 2), ("data", "fsdp")), "fsdp")
    assert [spec(placed[name]) for name in ("wide", "odd", "small")] == [P(None, "fsdp"), P(None, "fsdp"), P()]
    assert placed["name"] == "x"
    with pytest.raises(ValueError, match=r"state\['odd'\] has the shape \(1001, 66\).*data=4"):
        perfkit.shard(state, create_mesh((4,), ("data",)), "fsdp")


@pytest.mark.parametrize("pattern", ["first/kernel", r"^first\.kernel$", "^0/first"])
def test_optimizer_state_follows_its_parameter(pattern):
    state = nnx_state(8)
    model, optimizer = placed = perfkit.shard(state, create_mesh((4,), ("x",)), [(pattern, P(None, "x"))])
    adam = optimizer.opt_state[0]
    assert spec(model.first.kernel) == spec(adam.mu.first.kernel) == spec(adam.nu.first.kernel) == P(None, "x")
    assert spec(model.last.kernel) == spec(adam.mu.last.kernel) == spec(adam.count) == P()
    assert_same(placed, state)


def test_rules_reach_equinox_and_leave_out_statistics_of_other_shapes():
    mesh = create_mesh((4,), ("x",))
    model, (adam, *_) = perfkit.shard(equinox_state(), mesh, {r"^layers\[0\]\.weight": P("x"), "count": P("x")})
    assert spec(model.layers[0].weight) == spec(adam.mu.layers[0].weight) == P("x")
    weights = {"kernel": jnp.ones((128, 256))}
    _, factored = perfkit.shard((weights, optax.adafactor(1.0).init(weights)), mesh, [("kernel", P(None, "x"))])
    assert {spec(array) for array in jax.tree.leaves(factored)} == {P()}


def test_a_rule_for_the_optimizer_alone_sets_it_apart():
    model, optimizer = perfkit.shard(nnx_state(), create_mesh((4,), ("x",)), [("mu/.*kernel", P("x")), (".*", P())])
    assert (spec(model.first.kernel), spec(optimizer.opt_state[0].mu.first.kernel)) == (P(), P("x"))


def test_annotations_are_followed_through_logical_axis_rules():
    with nnx.use_eager_sharding(False):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "mlp"))
        model = nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0))
    mesh = create_mesh((4,), ("model",))
    with nnx.logical_axis_rules([("mlp", "model")]):
        placed = perfkit.shard(model, mesh)
    assert (spec(placed.kernel), spec(placed.bias)) == (P(None, "model"), P())
    with pytest.raises(ValueError, match=r"state\.kernel .*model=4.* no axis 'mlp'"):
        perfkit.shard(model, mesh)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([("kernal", P("x"))], r"'kernal' matches none .* 0/first/kernel \(4, 6\)"),
        ([("kernel", P("y"))], r"state\[0\].first.kernel .*\(x=4\) has no axis 'y'"),
        ([("kernel", P(None, "x"))], r"state\[0\].first.kernel has the shape \(4, 6\).*size 6.*x=4"),
        ([("bias", P(None, "x"))], r"state\[0\].last.bias has the shape \(4,\), which has too few"),
        ([("(", P())], "not a regular expression"),
        ([("kernel", "x")], "PartitionSpec"),
        ("zero", "'replicated', 'fsdp'"),
    ],
)
def test_bad_rules_name_the_path_and_the_sizes(rules, message):
    with pytest.raises((ValueError, TypeError), match=message):
        perfkit.shard(nnx_state(6), create_mesh((4,), ("x",)), rules)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_sharded_copy_shares_nothing_and_keeps_types_and_ties(devices):
    mesh = create_mesh((devices,), ("x",))
    tied = nnx.Param(jnp.ones(4))
    state = perfkit.shard({"a": tied, "b": tied, "key": jax.random.key(0), "weak": jnp.asarray(1.0), "n": 3}, mesh)
    again = perfkit.shard(state, mesh)
    assert again["a"] is again["b"] and again["weak"].weak_type and type(again["n"]) is int
    for array in jax.tree.leaves([state["a"], state["weak"], state["key"]]):
        array.delete()
    assert tied[...].sum() == again["a"][...].sum() == 4 and again["key"] == jax.random.key(0)


def test_abstract_state_is_sharded_too():
    model, _ = perfkit.shard(nnx.eval_shape(nnx_state), mesh := create_mesh((4,), ("x",)), [("kernel", P("x"))])
    assert model.first.kernel.get_value().sharding == NamedSharding(mesh, P("x"))


def test_a_batch_is_split_by_rows():
    mesh = create_mesh((2, 2), ("data", "model"))
    batch = {
        "x": np.arange(24).reshape(4, 6),
        "scale": np.float32(2),
        "name": "a",
        "keys": jax.random.split(jax.random.key(0)),
    }
    placed = perfkit.shard_batch(batch, mesh)
    assert [spec(placed[name]) for name in ("x", "scale", "keys")] == [P("data"), P(), P("data")]
    np.testing.assert_array_equal(placed["x"], batch["x"])
    pair = perfkit.shard_batch((batch["x"], batch["x"]), mesh, (P(("data", "model")), P(None, "model")))
    assert list(map(spec, pair)) == [P(("data", "model")), P(None, "model")]


@pytest.mark.parametrize(
    ("batch", "given", "message"),
    [
        ({"x": np.ones((6, 2))}, None, r"batch\['x'\] has the shape \(6, 2\).*size 6.*data=4"),
        (np.ones(4), P("rows"), "no axis 'rows'"),
        (np.array(["a"] * 4), None, "dtype <U1"),
        (np.full(4, 2**40), None, "int64 values that int32 cannot"),
    ],
)
def test_a_bad_batch_is_refused(batch, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        perfkit.shard_batch(batch, create_mesh((4,), ("data",)), given)


@pytest.mark.parametrize("kinds", [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)])
def test_with_sharding_works_inside_and_outside_jit(kinds):
    mesh = jax.make_mesh((2, 2), ("a", "b"), kinds)

    def place(tree):
        return with_sharding(tree, mesh, P("a", "b"))

    tree = {"x": jnp.arange(16.0).reshape(4, 4), "count": jnp.int32(1)}
    with jax.set_mesh(mesh):
        inside = jax.jit(place)(tree)
    for placed in place(tree), inside, jax.jit(place)(tree):
        assert spec(placed["x"]) == P("a", "b")
        assert_same(placed, tree)


def test_shard_map_updates_modules_in_place():
    class Counter(nnx.Module):
        def __init__(self):
            self.rows, self.total = nnx.BatchStat(jnp.zeros(4)), nnx.Variable(jnp.zeros(()))

    def add(counter, x, scale, *, mode):
        counter.rows[...] += x.sum(1) * float(scale)
        counter.total[...] += jax.lax.psum(x.sum(), "x")
        return {"mode": mode, "twice": 2 * x}

    mesh, counter, x = create_mesh((4,), ("x",)), Counter(), jnp.arange(8.0).reshape(4, 2)
    by_kind = nnx.StateSharding({nnx.BatchStat: P("x"), ...: P()})
    result = perfkit.shard_map(add, mesh=mesh, in_specs=(by_kind, P("x"), None), out_specs=P("x"))(
        counter, x, 2, mode="m"
    )
    assert_same([counter.rows[...], counter.total[...], result], [2 * x.sum(1), x.sum(), {"mode": "m", "twice": 2 * x}])
    with pytest.raises(ValueError, match=r"counter\.rows"):
        perfkit.shard_map(add, mesh=mesh, in_specs=(P(), P("x"), None), out_specs=P("x"))(Counter(), x, 2, mode="m")
    with pytest.raises(ValueError, match=r"x has the shape \(3, 2\)"):
        perfkit.shard_map(add, mesh=mesh, in_specs=(P(), P("x"), None), out_specs=P("x"))(Counter(), x[:3], 2, mode="m")


def test_shard_map_takes_and_differentiates_equinox_modules():
    model, x = equinox_state()[0], jnp.arange(32.0).reshape(8, 4)

    @perfkit.shard_map(mesh=create_mesh((4,), ("x",)), in_specs=(P(), P("x")), out_specs=P())
    def mapped(model, x):
        return jax.lax.pmean(jax.vmap(model)(x).mean(), "x")

    expected = eqx.filter_grad(lambda model: jax.vmap(model)(x).mean())(model)
    assert_same(eqx.filter_jit(eqx.filter_grad(mapped))(model, x), expected)
