import gc
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import examples
import perfkit
from counting import counted
from examples import assert_same, batch, nnx_state


def saved(directory, state, step=1, **options):
    with perfkit.Checkpointer(directory) as checkpointer:
        assert checkpointer.save(step, state, **options)
    return perfkit.Checkpointer(directory)


class Odd(nnx.Module):
    def __init__(self, value):
        self.half = nnx.Param(jnp.full(3, value, jnp.bfloat16))
        self.tied = self.half
        self.empty, self.bare = nnx.Param(jnp.zeros((0, 2))), jnp.full(2, value)
        self.keys = nnx.Variable(jax.random.split(jax.random.key(value, impl="rbg"), 2))
        self.flag, self.pair = nnx.Variable(value > 1), nnx.Variable({"a": jnp.asarray(value * 1.0), "b": None})
        self.function, self.nothing, self.is_on = lambda x: x, None, True


def odd_state(value):
    plain = {"count": value, "huge": value * 2**70, "rate": value / 3, "done": value > 1, "name": f"run {value}"}
    host = {"ids": np.full(2, value * 2**40), "one": np.float64(value / 7), "none": np.zeros(0), "raw": bytes([value])}
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(value))
    return {"odd": Odd(value), "plain": plain, "host": host, "mlp": mlp, "a/b c": [jax.random.PRNGKey(value), ()]}


@pytest.mark.parametrize("like", [lambda: odd_state(1), odd_state], ids=["function", "state"])
def test_unusual_leaves_come_back_as_they_were(tmp_path, like):
    state = odd_state(2)
    restored = saved(tmp_path, state).restore(odd_state(1) if like is odd_state else like)
    assert_same(restored, state, rtol=0)
    describe = lambda leaf: (type(leaf), getattr(leaf, "weak_type", None), getattr(leaf, "committed", None))  # noqa: E731
    assert list(map(describe, jax.tree.leaves(restored))) == list(map(describe, jax.tree.leaves(state)))
    assert restored["odd"].tied is restored["odd"].half and restored["odd"].function(3) == 3


def test_a_bare_array_is_a_state(tmp_path):
    assert saved(tmp_path, jnp.arange(3)).restore(jnp.zeros(3, int)).tolist() == [0, 1, 2]


def test_like_gives_static_attributes_and_shardings_and_is_left_alone(tmp_path):
    model, like = examples.Net(), examples.Net()
    model(batch())
    like.eval()
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    like.first.kernel.set_value(jax.device_put(like.first.kernel[...], sharding))
    restored = saved(tmp_path, model).restore(like)
    assert restored.dropout.deterministic and restored.first.kernel[...].sharding == sharding
    assert_same(nnx.state(restored), nnx.state(model), rtol=0)
    assert not like.norm.mean[...].any()


def test_large_sharded_arrays_restore_into_an_abstract_target(tmp_path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "x"), jax.P(None, "x"))
    array = jnp.arange(2.0**19).reshape(2, -1)
    restored = saved(tmp_path, array).restore(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding))
    assert restored.sharding == sharding and np.array_equal(restored, array)


def test_restoring_computes_nothing(tmp_path):
    checkpointer = saved(tmp_path, nnx_state(width=7))
    jax.clear_caches()
    with counted() as counts:
        _, step = checkpointer.restore_or_init(lambda: nnx_state(width=7))
    assert (step, counts["compiles"]) == (1, 0)


def test_like_stands_in_for_a_costly_init(tmp_path):
    state, _ = saved(tmp_path, jnp.ones(2)).restore_or_init(pytest.fail, like=lambda: jnp.zeros(2))
    assert state.tolist() == [1, 1]


class NeedsValues(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(int(jnp.asarray(1) + 1)))

    def __call__(self):
        return self.weight[...]


class HidesAnArray(nnx.Module):
    def __init__(self):
        self.weight, ones = nnx.Param(jnp.ones(2)), jnp.cumprod(jnp.ones(2))
        self.read = lambda: self.weight[...] * ones

    def __call__(self):
        return self.read()


@pytest.mark.parametrize("init", [NeedsValues, HidesAnArray])
def test_an_init_that_needs_values_runs_eagerly_with_a_hint(tmp_path, init, caplog):
    model = init()
    model.weight[...] += 1
    with caplog.at_level(logging.WARNING, "perfkit"):
        restored, _ = saved(tmp_path, model).restore_or_init(init)
    assert restored().tolist() == [2, 2] and "like=" in caplog.text


@pytest.mark.slow
def test_a_mismatch_lists_every_path_and_changes_nothing(tmp_path):
    checkpointer = saved(tmp_path, {"net": examples.Net(), "gone": jnp.ones(2), "cast": jnp.ones(2)})
    like = {"net": examples.Net(width=5), "added": jnp.ones(1), "cast": jnp.ones(2, jnp.bfloat16)}
    with pytest.raises(perfkit.CheckpointMismatchError) as caught:
        checkpointer.restore(like)
    for line in (
        "state['net'].first.kernel: float32[4,5] here, but float32[4,4] in the checkpoint",
        "state['cast']: bfloat16[2] here, but float32[2] in the checkpoint",
        "state['added']: float32[1] here, but not in the checkpoint",
        "gone: float32[2] in the checkpoint, but not here",
    ):
        assert line in str(caught.value)
    assert checkpointer.all_steps() == [1]


@pytest.mark.slow
def test_the_first_step_after_a_restore_reuses_buffers_and_no_copy_remains(tmp_path):
    checkpointer, step = saved(tmp_path, nnx_state(width=311)), perfkit.compile(examples.nnx_step)
    gc.collect()
    (model, optimizer), _ = checkpointer.restore_or_init(lambda: nnx_state(width=311))
    address = model.first.kernel.get_raw_value().unsafe_buffer_pointer()
    step(model, optimizer, batch())
    assert model.first.kernel.get_raw_value().unsafe_buffer_pointer() == address
    assert sum(array.shape == (4, 311) for array in jax.live_arrays()) == 3  # The kernel and Adam's moments.


def test_state_can_be_donated_and_changed_while_it_is_being_saved(tmp_path):
    bump = perfkit.compile(lambda x: x + 1, donate_argnums=0)
    state = {"device": bump(jnp.zeros(2**21)), "host": np.ones(2**21)}
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        for _ in range(5):
            state["device"] = bump(state["device"])
            state["host"] += 1
        restored = checkpointer.restore(state)
    assert (restored["device"] == 1).all() and (restored["host"] == 1).all()


def test_plain_orbax_reads_the_weights_by_readable_paths(tmp_path):
    model, optimizer = nnx_state()
    saved(tmp_path, {"model": model, "optimizer": optimizer})
    with ocp.CheckpointManager(tmp_path) as manager, pytest.warns(UserWarning, match="Sharding info"):
        stored = manager.restore(1, args=ocp.args.Composite(state=ocp.args.PyTreeRestore()))["state"]
    np.testing.assert_array_equal(stored["model"]["first"]["kernel"], model.first.kernel[...])


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("style", "arrays_of"),
    [
        ("nnx", nnx.state),
        ("nnx", lambda state: nnx.to_pure_dict(nnx.state(state))),
        ("equinox", lambda state: eqx.filter(state, eqx.is_array)),
        ("linen", lambda state: state),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_from_plain_orbax_restores(tmp_path, style, arrays_of, is_named):
    init, body = examples.STYLES[style]
    step = perfkit.compile(body)
    state, _ = examples.advance(step, init(), 0)
    with ocp.CheckpointManager(tmp_path) as manager:
        item = ocp.args.StandardSave(arrays_of(state))
        manager.save(1, args=ocp.args.Composite(state=item) if is_named else item)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        restored, first = checkpointer.restore_or_init(init)
        assert (first, checkpointer.extra()) == (1, None)
        assert checkpointer.save(2, restored)
    assert examples.advance(step, restored, 1)[1] == examples.advance(step, state, 1)[1]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"data": object()}, r"state\['data'\] is a object"),
        ({"w": jax.ShapeDtypeStruct((1,), jnp.int32)}, r"state\['w'\] is a ShapeDtypeStruct"),
        ({"w": np.array(["a"])}, r"state\['w'\] has the dtype"),
        ({"a.b": 1, "a": {"b": 2}}, "same name"),
        ({"x": 1, "x/": 2}, "same name"),
        ({"w": 1, "seen": frozenset([1])}, r"state\['seen'\] is a frozenset"),
        ({}, "nothing to save"),
    ],
)
def test_a_state_that_cannot_be_saved_is_named_and_earlier_steps_stay(tmp_path, state, message):
    checkpointer = saved(tmp_path, jnp.ones(1))
    with pytest.raises((TypeError, ValueError), match=message):
        checkpointer.save(2, state)
    assert checkpointer.all_steps() == [1] and checkpointer.restore(jnp.zeros(1)) == 1
