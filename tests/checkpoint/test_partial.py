"""A run whose model or optimizer has changed goes on with `partial=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import perfkit
from examples import assert_same
from perfkit._compat.orbax import ocp

SCHEDULE = optax.constant_schedule(0.1)
ADAM = optax.adam(0.1)
CLIP = optax.clip_by_global_norm(1.0)
LABELS = {"body": "slow", "head": "fast"}


def init_with(tx, classes=4, dtype=jnp.float32):
    def init():
        body = jax.random.normal(jax.random.key(1), (2, 4), dtype)
        params = {"body": body, "head": jax.random.normal(jax.random.key(0), (4, classes), dtype)}
        return params, tx.init(params)

    return init


def trained(tx):
    params, moments = init_with(tx)()
    for _ in range(3):
        updates, moments = tx.update(params, moments, params)
        params = optax.apply_updates(params, updates)
    return params, moments


@pytest.fixture
def resumed(tmp_path):
    def resume(state, init, first_init=None, **options):
        with perfkit.Checkpointer(tmp_path) as checkpointer:
            if first_init is not None:
                checkpointer.restore_or_init(first_init)
            checkpointer.save(3, state)
        with perfkit.Checkpointer(tmp_path) as checkpointer:
            return checkpointer.restore_or_init(init, partial=True, **options)[0]

    return resume


def states_of(tree, cls):
    return [part for part in jax.tree.leaves(tree, lambda part: isinstance(part, cls)) if isinstance(part, cls)]


def adams(tree):
    return states_of(tree, optax.ScaleByAdamState)


def split_by_label(**parts):
    return optax.partition(parts, LABELS)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (ADAM, optax.chain(CLIP, ADAM)),
        (optax.chain(CLIP, ADAM), ADAM),
        (optax.scale_by_adam(), optax.adamw(SCHEDULE)),
        (ADAM, optax.chain(optax.scale_by_schedule(SCHEDULE), ADAM)),
        (ADAM, optax.MultiSteps(ADAM, 2)),
        (ADAM, optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.1), 3)),
        (split_by_label(slow=ADAM, fast=ADAM), optax.chain(CLIP, split_by_label(slow=ADAM, fast=ADAM))),
    ],
)
def test_moments_follow_their_state_through_a_changed_chain(before, after, resumed):
    state = trained(before)
    params, moments = resumed(state, init_with(after))
    assert_same([params, adams(moments)], [state[0], adams(state[1])], rtol=0)
    assert jax.tree.structure(moments) == jax.tree.structure(init_with(after)()[1])


def test_one_adam_serves_two_that_divide_the_parameters(resumed):
    state = trained(ADAM)
    fast, slow = adams(resumed(state, init_with(split_by_label(slow=ADAM, fast=ADAM))))
    assert (fast.count, slow.count) == (3, 3)
    assert_same([fast.mu["head"], slow.nu["body"]], [state[1][0].mu["head"], state[1][0].nu["body"]], rtol=0)


def test_a_state_of_another_type_takes_nothing_from_its_place(resumed):
    _, (belief, _) = resumed(trained(ADAM), init_with(optax.adabelief(0.1)))
    assert belief.count == 0 and not belief.mu["body"].any()


def test_a_new_schedule_starts_at_zero_and_an_old_one_goes_on(resumed, tmp_path):
    _, moments = resumed(trained(optax.adam(SCHEDULE)), init_with(optax.chain(CLIP, optax.adamw(SCHEDULE))))
    assert states_of(moments, optax.ScaleByScheduleState)[0].count == 3
    with perfkit.Checkpointer(tmp_path / "other") as checkpointer:
        checkpointer.save(3, trained(ADAM))
        _, (adam, schedule) = checkpointer.restore(init_with(optax.adam(SCHEDULE)), partial=True)
    assert (adam.count, schedule.count) == (3, 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (ADAM, optax.chain(ADAM, ADAM)),
        (optax.chain(ADAM, ADAM), ADAM),
        (optax.chain(ADAM, ADAM), optax.chain(CLIP, ADAM, ADAM)),
    ],
)
def test_an_ambiguous_match_is_an_error(before, after, resumed):
    with pytest.raises(perfkit.CheckpointMismatchError, match="ScaleByAdamState is ambiguous"):
        resumed(trained(before), init_with(after))


def test_two_optimizers_keep_their_own_moments(resumed):
    params, first = trained(ADAM)
    second = jax.tree.map(lambda x: 2 * x, first)
    clipped = optax.chain(CLIP, ADAM)
    state = resumed((params, first, second), lambda: (params, clipped.init(params), clipped.init(params)))
    assert_same(adams(state), adams([first, second]), rtol=0)


def test_a_step_that_records_no_types_is_matched_by_its_fields(tmp_path):
    state = trained(optax.adam(SCHEDULE))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.StandardSave(state))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        _, (_, moments) = checkpointer.restore(init_with(optax.chain(CLIP, optax.adam(SCHEDULE))), partial=True)
    assert_same(moments, state[1], rtol=0)


@pytest.mark.parametrize("has_like", [False, True])
def test_a_new_head_comes_from_init_and_is_logged(has_like, resumed, caplog):
    state = trained(ADAM)
    init = init_with(ADAM, classes=3)
    params, (adam, _) = resumed(state, init, like=jax.eval_shape(init) if has_like else None)
    assert_same([params["body"], adam.mu["body"]], [state[0]["body"], state[1][0].mu["body"]], rtol=0)
    assert_same([params["head"], adam.mu["head"]], [init()[0]["head"], jnp.zeros((4, 3))])
    for line in "Initialised (3): 0/head, 1/0/mu/head", "Unused in the checkpoint (3): 0/head", "Restored (4): 0/body":
        assert line in caplog.text


@pytest.mark.parametrize("kind", [None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit], ids=["plain", "jitted"])
def test_what_init_derives_from_the_weights_is_derived_from_the_restored_ones(wrap, kind, resumed):
    def init():
        params, moments = init_with(optax.contrib.schedule_free_adamw(), classes=8)()
        return params, moments, jax.tree.map(lambda x: (2 * x).astype(jnp.bfloat16), params)

    options = {}
    if kind is not None:
        options = {"mesh": jax.make_mesh((4,), ("model",), axis_types=(kind,)), "rules": [("body", P(None, "model"))]}
    state = trained(ADAM)
    params, moments, doubled = resumed(state, wrap(init), **options)
    np.testing.assert_array_equal(params["body"], state[0]["body"])
    for name, weight in params.items():
        np.testing.assert_array_equal(moments.z[name], weight)
        np.testing.assert_allclose(np.asarray(doubled[name], np.float32), 2 * np.asarray(weight), rtol=1e-2)
        assert doubled[name].sharding.is_equivalent_to(weight.sharding, 2)


def schedule_free_state(finish=lambda state: state, average=None):
    params = {"w": jax.random.normal(jax.random.key(0), (2,))}
    state = {"params": params, "optimizer": optax.contrib.schedule_free_adamw().init(params)}
    if average is not None:
        state["average"] = jax.tree.map(average, params)
    return finish(state)


def replicated():
    return jax.NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,)), P())


@pytest.mark.parametrize(
    "finish",
    [
        lambda state: jax.device_put(state, replicated()),
        lambda state: jax.lax.with_sharding_constraint(state, replicated()),
        lambda state: perfkit.shard(state, replicated().mesh),
        lambda state: {**state, "params": {"w": state["params"]["w"].astype(jnp.bfloat16)}},
    ],
    ids=["device_put", "constraint", "shard", "cast"],
)
def test_a_leaf_follows_a_weight_that_is_placed_or_cast_afterwards(finish, resumed):
    state = resumed({"params": {"w": jnp.full(2, 5.0)}}, lambda: schedule_free_state(finish))
    assert state["optimizer"].z["w"].tolist() == state["params"]["w"].tolist() == [5, 5]


def test_a_leaf_that_could_follow_either_of_two_weights_is_an_error(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"params": {"w": jnp.full(2, 5.0)}, "average": {"w": jnp.full(2, 3.0)}})
        with pytest.raises(perfkit.CheckpointMismatchError, match=r"both state\['.*jnp\.copy"):
            checkpointer.restore(lambda: schedule_free_state(average=lambda weight: weight), partial=True)
        state = checkpointer.restore(lambda: schedule_free_state(average=jnp.copy), partial=True)
    assert (state["optimizer"].z["w"].tolist(), state["average"]["w"].tolist()) == ([5, 5], [3, 3])


@pytest.mark.parametrize("is_traced", [False, True])
def test_load_weights_derives_from_the_loaded_weights_too(is_traced, tmp_path):
    perfkit.save_weights({"params": {"w": jnp.full(2, 5.0)}}, tmp_path / "model.safetensors")

    def load():
        return perfkit.load_weights(schedule_free_state, tmp_path / "model.safetensors", partial=True)[0]

    state = jax.jit(load)() if is_traced else load()
    assert state["optimizer"].z["w"].tolist() == state["params"]["w"].tolist() == [5, 5]


@pytest.mark.parametrize("wrap", [lambda init: init, lambda init: init()], ids=["function", "state"])
@pytest.mark.parametrize("convert", [lambda zeros: zeros, np.asarray], ids=["one array", "copies of NumPy's"])
def test_of_the_leaves_that_share_zeros_only_an_average_follows_the_weights(convert, wrap, tmp_path):
    zeros = convert(jnp.zeros(2))

    def init():
        params = {name: jnp.asarray(zeros) for name in ("first", "second", "adapter")}
        params["w"] = jax.random.normal(jax.random.key(0), (2,))
        return {"params": params, "average": dict(params)}

    trained = {"first": 1.0, "second": 2.0, "w": 3.0}
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"params": {name: jnp.full(2, value) for name, value in trained.items()}})
        state = checkpointer.restore(wrap(init), partial=True)
    for tree in state.values():
        assert {name: array[0] for name, array in tree.items()} == {**trained, "adapter": 0}


def test_an_optimizers_state_follows_weights_that_all_began_as_zeros(resumed):
    def init():
        params = {"w": jnp.zeros(2)}
        return params, optax.contrib.schedule_free_adamw().init(params)

    assert resumed(({"w": jnp.full(2, 5.0)},), init)[1].z["w"].tolist() == [5, 5]


def test_a_real_optimizer_that_would_put_its_old_weights_back_is_refused(tmp_path):
    state = jax.tree.map(jnp.copy, schedule_free_state())
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"params": {"w": jnp.full(2, 5.0)}})
        with pytest.raises(perfkit.CheckpointMismatchError, match=r"z\['w'\] is a copy .* Pass the function"):
            checkpointer.restore(state, partial=True)


def test_a_real_state_shows_which_leaves_are_the_same_array(tmp_path):
    weights = jnp.arange(2.0)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": jnp.ones(2)})
        state = checkpointer.restore({"w": weights, "average": weights}, partial=True)
    assert state["average"].tolist() == [1, 1] and state["average"] is not state["w"]


def test_a_shared_variable_is_found_under_any_of_its_paths(tmp_path):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"ema": nnx.Sequential(model), "model": model})
        state = checkpointer.restore({"model": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}, partial=True)
    assert_same(jax.tree.leaves(state), jax.tree.leaves(model), rtol=0)


def test_the_changed_run_resumes_whole_afterwards(resumed, tmp_path, caplog):
    init = init_with(optax.chain(CLIP, ADAM), classes=3)
    state = resumed(trained(ADAM), init)
    caplog.clear()
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(4, state)
        for partial in False, True:
            assert_same(checkpointer.restore_or_init(init, partial=partial)[0], state, rtol=0)
    assert "in part" not in caplog.text


def test_weights_in_another_float_type_are_cast_and_not_lost(resumed):
    state = trained(ADAM)
    params, _ = resumed(state, init_with(ADAM, dtype=jnp.bfloat16))
    assert_same(params, jax.tree.map(lambda x: x.astype(jnp.bfloat16), state[0]), rtol=0)


def test_an_edited_rate_follows_its_state_into_a_longer_chain(resumed):
    before = optax.inject_hyperparams(optax.adam)(0.5)
    after = optax.chain(CLIP, optax.inject_hyperparams(optax.adam)(0.25))
    _, (_, injected) = resumed(trained(before), init_with(after), init_with(before))
    assert (injected.hyperparams["learning_rate"], injected.count) == (0.25, 3)


def test_both_kinds_of_arrays_go_to_their_shards(resumed):
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))
    state = resumed(trained(ADAM), init_with(ADAM, classes=8), mesh=mesh, rules=[("body|head", P(None, "model"))])
    assert {leaf.sharding.spec for leaf in jax.tree.leaves(state) if leaf.ndim} == {P(None, "model")}
    np.testing.assert_allclose(state[0]["head"], init_with(ADAM, classes=8)()[0]["head"], rtol=1e-6)


def test_the_model_alone_is_restored_for_inference(tmp_path):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)})
        state = checkpointer.restore({"model": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}, partial=True)
    assert_same(jax.tree.leaves(state), jax.tree.leaves(model), rtol=0)


def test_what_cannot_be_made_or_matches_nothing_is_an_error(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": jnp.ones(2), "key": jax.random.PRNGKey(0)})
        with pytest.raises(perfkit.CheckpointMismatchError, match=r"\['new'\]: .* no initial value"):
            checkpointer.restore({"w": jnp.ones(2), "new": jax.ShapeDtypeStruct((2,), jnp.float32)}, partial=True)
        with pytest.raises(perfkit.CheckpointMismatchError, match="no weight matches"):
            checkpointer.restore_or_init(lambda: {"other": jnp.ones(2), "key": jax.random.PRNGKey(0)}, partial=True)
