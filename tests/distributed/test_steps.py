import contextlib
import functools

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
from counting import counted
from examples import STYLES, TX, batch, equinox_loss, equinox_state, nnx_state, nnx_step

create_mesh = perfkit.DistributedUtils.create_mesh
RULES = [("kernel|weight$", P("data"))]


def shardings(state):
    return [leaf.sharding for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]


def train(step, state, place=lambda x: x):
    losses = []
    for index in range(3):
        result = step(*state, place(batch(index, 8)))
        state, loss = (tuple(result[:-1]), result[-1]) if isinstance(result, tuple) else (state, result)
        losses.append(float(loss))
    return state, losses


@functools.cache
def reference(style):
    make, step = STYLES[style]
    return train(perfkit.compile(step, cache=False), make())[1]


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("style", ["nnx", "equinox", "linen"])
@pytest.mark.slow
def test_sharded_state_keeps_its_shardings_and_compiles_once(style, kind, is_set):
    (make, fn), mesh, expected = STYLES[style], jax.make_mesh((4,), ("data",), (kind,)), reference(style)
    state = perfkit.shard(make(), mesh, RULES)
    if style == "linen":
        state = (state[0].replace(step=jax.device_put(jnp.int32(0), NamedSharding(mesh, P()))),)
    before, step = shardings(state), perfkit.compile(fn, mesh=mesh)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext(), counted() as counts:
        state, losses = train(step, state, lambda x: perfkit.shard_batch(x, mesh))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert (shardings(state), counts["compiles"], len(step.history())) == (before, 1, 1)


def test_state_that_is_not_placed_is_replicated():
    mesh, expected = create_mesh((4,), ("data",)), reference("equinox")
    step = perfkit.compile(STYLES["equinox"][1], mesh=mesh)
    state, losses = train(step, equinox_state())
    assert losses == pytest.approx(expected, rel=1e-4)
    assert (set(shardings(state)), len(step.history())) == ({NamedSharding(mesh, P())}, 1)


@pytest.mark.parametrize("spec", [None, P(("data", "model"))])
@pytest.mark.slow
def test_shapes_a_sharded_batch_and_a_numpy_batch_share_one_compile(spec):
    mesh = create_mesh((2, 2), ("data", "model"))
    step, state = perfkit.compile(nnx_step, mesh=mesh), perfkit.shard(nnx_state(), mesh, RULES)
    shapes = jax.ShapeDtypeStruct((8, 4), jnp.float32)
    with counted() as counts:
        step.precompile(*state, shapes if spec is None else perfkit.shard_batch(shapes, mesh, spec))
        step(*state, perfkit.shard_batch(batch(0, 8), mesh, spec))
        step(*state, batch(1, 8))
        with jax.set_mesh(mesh):
            step(*state, batch(2, 8))
    with jax.set_mesh(mesh):
        for index in 3, 4:
            step(*state, jnp.asarray(batch(index, 8)))
    assert (counts["traces"], counts["compiles"], len(step.history()), int(state[1].step[...])) == (1, 1, 1, 5)


def test_a_student_keeps_its_own_sharding_and_not_its_teachers():
    def distil(teacher, student, state, x):
        loss, gradients = eqx.filter_value_and_grad(equinox_loss)(student, jax.vmap(teacher)(x))
        updates, state = TX.update(gradients, state, eqx.filter(student, eqx.is_array))
        return eqx.apply_updates(student, updates), state, loss

    mesh = create_mesh((4,), ("data",))
    teacher, state = perfkit.shard(equinox_state(1)[0], mesh), perfkit.shard(equinox_state(), mesh, RULES)
    before = shardings(state)
    assert shardings(perfkit.compile(distil, mesh=mesh)(teacher, *state, batch(0, 8))[:2]) == before


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_map_step_donates_and_keeps_shardings(kind):
    mesh, expected = jax.make_mesh((4,), ("data",), (kind,)), reference("equinox")

    def body(model, state, x):
        loss, gradients = eqx.filter_value_and_grad(lambda m: jax.lax.pmean(equinox_loss(m, x), "data"))(model)
        updates, state = TX.update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    mapped = perfkit.shard_map(body, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    step, first = perfkit.compile(mapped, mesh=mesh), perfkit.shard(equinox_state(), mesh)
    before = shardings(first)
    state, losses = train(step, first)
    assert losses == pytest.approx(expected, rel=1e-4)
    step(*first, batch(0, 8))  # `train` had it under a second name.
    assert first[0].layers[0].weight.is_deleted() and shardings(state) == before and len(step.history()) == 1
    perfkit.cache.clear_cache()
    train(step, state)
    assert (step.status().source, step.status().traced) == ("disk", False)


def test_an_nnx_shard_map_step_reuses_its_buffers():
    def body(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: jax.lax.pmean(jnp.square(m(x)).mean(), "data"))(model))

    mesh, model = create_mesh((4,), ("data",)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    model, optimizer = perfkit.shard((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)), mesh)
    step = perfkit.compile(
        perfkit.shard_map(body, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=None), mesh=mesh
    )

    def address():
        return model.kernel.get_value().addressable_shards[1].data.unsafe_buffer_pointer()

    before = address()
    step(model, optimizer, batch(0, 8))
    assert address() == before and optimizer.step[...] == 1


def test_explicit_code_keeps_its_types_and_ordinary_code_falls_back():
    mesh = jax.make_mesh((4,), ("data",))
    table, rows = perfkit.shard_batch((np.arange(32.0).reshape(8, 4), np.arange(4)), mesh)
    typed = perfkit.compile(lambda table, rows: table.at[rows].get(out_sharding=P("data")), mesh=mesh)
    plain = perfkit.compile(lambda table, rows: table[rows], mesh=mesh)
    for step in typed, plain:
        np.testing.assert_array_equal(step(table, rows), np.arange(16.0).reshape(4, 4))
        with jax.debug_nans():
            np.testing.assert_array_equal(step(table, rows), np.arange(16.0).reshape(4, 4))
    assert "taken as Auto" in plain.status().reason and "taken as Auto" not in typed.status().reason
    with pytest.raises(ZeroDivisionError):
        perfkit.compile(lambda x: 1 / 0, mesh=mesh)(rows)


def test_a_constraint_on_a_result_stands():
    mesh = create_mesh((4,), ("data",))
    step = perfkit.compile(lambda x: jax.lax.with_sharding_constraint(2 * x, P(None, "data")), mesh=mesh)
    assert step(batch(0, 4)).sharding.spec == P(None, "data")
    assert jax.grad(lambda x: step(x).sum())(jnp.ones((4, 4))).sum() == 32
    assert jax.jit(step)(jnp.ones((4, 4))).sum() == 32


@pytest.mark.parametrize("form", ["spec", "state", "filters"])
@pytest.mark.slow
def test_in_shardings_place_modules(form):
    mesh, (model, optimizer), expected = create_mesh((4,), ("data",)), nnx_state(), reference("nnx")
    rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    entry = {
        "spec": P("data"),
        "state": jax.tree.map(lambda array: rows if array.ndim == 2 else whole, nnx.state(model)),
        "filters": nnx.StateSharding({nnx.PathContains("kernel"): rows, ...: whole}),
    }[form]
    step = perfkit.compile(nnx_step, in_shardings=(entry, whole, rows), mesh=mesh if form == "spec" else None)
    assert train(step, (model, optimizer))[1] == pytest.approx(expected, rel=1e-4)
    assert (model.first.kernel[...].sharding, len(step.history())) == (rows, 1)


def test_shardings_follow_static_and_keyword_arguments_and_the_result():
    def fn(x, power, y):
        return {"x": x**power, "same": (y, y)}

    mesh = create_mesh((4,), ("data",))
    options = {"mesh": mesh, "static_argnums": 1, "in_shardings": (P(None, "data"), P())}
    for outputs in P(), P("data"):
        step = perfkit.compile(fn, **options, out_shardings={"x": outputs, "same": (P("data"), P(None, "data"))})
        result = step(batch(0, 4), 2, y=batch(1, 4))
        assert [sharding.spec for sharding in shardings(result)] == [P("data"), P(None, "data"), outputs]
        np.testing.assert_allclose(result["x"], batch(0, 4) ** 2, rtol=1e-6)
    with jax.debug_nans():
        assert step(batch(0, 4), 2, y=batch(1, 4))["x"].sharding.spec == P("data")
    assert step.lower(batch(0, 4), 2, batch(0, 4)).compile()(batch(0, 4), batch(0, 4))["x"].sharding.spec == P("data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shardings": (P(), P())}, "2 entries, but the call has 1"),
        ({"in_shardings": ({"y": P()},)}, r"no entry for tree\['x'\]"),
        ({"in_shardings": ({"x": P("data"), "y": P()},)}, "an entry at y, where tree has nothing"),
        ({"in_shardings": "data"}, "not a PartitionSpec or Sharding"),
        ({"in_shardings": P("rows")}, r"tree\['x'\] .* no axis 'rows'"),
        ({"in_shardings": P()}, r"tree\['x'\] is placed as P\('data',?\) .* in_shardings wants"),
        ({"in_shardings": P("data"), "mesh": None}, "over no mesh"),
        ({"out_shardings": P(None, "data")}, r"result has the shape \(4, 3\).*data=4"),
        ({"mesh": 2}, r"tree\['x'\] is placed .* data=4 .* the step's mesh is data=2"),
    ],
)
def test_bad_shardings_name_the_argument(options, message):
    mesh = create_mesh((4,), ("data",))
    options = {**options, "mesh": (size := options.get("mesh", 4)) and create_mesh((size,), ("data",))}
    with pytest.raises((ValueError, TypeError), match=message):
        perfkit.compile(lambda tree: tree["x"] + 1, **options)(perfkit.shard_batch({"x": np.ones((4, 3))}, mesh))
