import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import examples
import perfkit
from examples import TX, assert_same, batch, equinox_loss, equinox_state, equinox_step, nnx_state, nnx_step
from perfkit.step import _dispatch


def deleted(tree):
    """The set of answers, so that a partly deleted tree shows."""
    return {leaf.is_deleted() for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)}


def address(variable):
    return variable.get_raw_value().unsafe_buffer_pointer()


@pytest.mark.parametrize(
    ("options", "is_reused"), [({}, True), ({"donate": "none"}, False), ({"donate_argnums": 1}, False)]
)
def test_written_variables_reuse_their_buffers_from_the_first_call(options, is_reused):
    step, (model, optimizer) = perfkit.compile(nnx_step, **options), nnx_state()
    for _ in range(2):
        before = address(model.first.kernel)
        step(model, optimizer, batch())
        assert (address(model.first.kernel) == before) == is_reused


@pytest.mark.parametrize(
    "hold", [nnx.clone, lambda m: jax.tree.leaves(m), lambda m: jax.device_put(m, jax.devices()[0])]
)
def test_arrays_that_something_else_holds_survive(hold):
    step, (model, optimizer) = perfkit.compile(nnx_step), nnx_state()
    held = hold(model)
    for index in range(2):
        step(model, optimizer, batch(index))
    assert_same(jax.tree.leaves(held), jax.tree.leaves(examples.Net()))


def test_a_snapshot_taken_mid_run_survives():
    step, (model, optimizer) = perfkit.compile(nnx_step), nnx_state()
    step(model, optimizer, batch())
    best, view = nnx.clone(model), np.asarray(model.last.kernel[...])
    expected = view.copy()
    step(model, optimizer, batch())
    assert np.array_equal(best.last.kernel[...], expected) and np.array_equal(view, expected)


def test_variables_that_are_only_read_are_left_alone():
    model = examples.Net()
    kernel = model.first.kernel.get_raw_value()
    perfkit.compile(examples.Net.__call__, donate_argnums=0)(model, batch())
    assert model.first.kernel.get_raw_value() is kernel and deleted(model) == {False}


def descend(params, state, anchor):
    updates, state = TX.update(jax.grad(lambda p: jnp.square(p - 2 * anchor).sum())(params), state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: jax.device_put(x, jax.devices()[0])])
@pytest.mark.parametrize("is_warm", [False, True])
def test_one_buffer_as_state_and_as_a_read_only_argument(alias, is_warm):
    step, params = perfkit.compile(descend), jnp.ones(3)
    if is_warm:
        step(jnp.ones(3), TX.init(params), alias(jnp.ones(3)))
    expected, anchor = descend(params, TX.init(params), params), alias(params)
    assert_same(step(params, TX.init(params), anchor), expected)
    assert anchor.tolist() == [1, 1, 1]


def test_an_array_that_the_step_closes_over_is_not_destroyed():
    initial = jnp.ones(1000)
    for _ in range(2):  # Traced, then found without a trace.
        step = perfkit.compile(lambda params, state: descend(params, state, initial))
        step(*step(initial, TX.init(initial)))
        assert initial.sum() == 1000


@pytest.mark.parametrize("style", ["equinox", "linen"])
def test_a_training_step_takes_its_state_and_leaves_the_batch(style):
    init, body = examples.STYLES[style]
    state, x = init(), jnp.asarray(batch())
    perfkit.compile(body)(*state, x)
    assert (deleted(state), deleted(x)) == ({True}, {False})


def test_a_teacher_of_the_same_shape_is_kept():
    def distill(teacher, student, state, x):
        student, state, _ = equinox_step(student, state, jax.vmap(teacher)(x))
        return teacher, student, state

    (teacher, _), (student, state) = equinox_state(1), equinox_state()
    returned, *_ = perfkit.compile(distill)(teacher, student, state, batch())
    assert (deleted(teacher), deleted(student), deleted(state)) == ({False}, {True}, {True})
    assert returned.layers[0].weight is teacher.layers[0].weight


@pytest.mark.parametrize("returned", ["gradients", "updates"])
def test_a_model_is_kept_when_its_gradients_or_updates_come_back_instead(returned):
    def step(model, state, x):
        gradients = eqx.filter_grad(equinox_loss)(model, x)
        updates, state = TX.update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.combine({"gradients": gradients, "updates": updates}[returned], model), state

    model, state = equinox_state()
    perfkit.compile(step)(model, state, batch())
    assert deleted(model) == {False}


def test_a_batch_is_kept_when_a_residual_prediction_comes_back():
    def step(params, state, x):
        params, state = descend(params, state, x)
        return params, state, x + params

    params, x = jnp.ones(3), jnp.ones(3)
    perfkit.compile(step)(params, TX.init(params), x)
    assert (deleted(params), deleted(x)) == ({True}, {False})


def test_an_optimizer_state_that_does_not_come_back_is_kept():
    params = jnp.ones(3)
    states = TX.init(params), TX.init(params)
    perfkit.compile(lambda params, first, second: descend(params, second, first[0].mu))(params, *states)
    assert deleted(states[0]) == {False}


def test_updates_are_followed_through_scan_and_cond():
    def step(state, anchors):
        def once(state, anchor):
            return jax.lax.cond(anchor.sum() > 0, lambda: descend(*state, anchor), lambda: state), None

        return jax.lax.scan(once, state, anchors)[0]

    state, anchors = (jnp.ones(3), TX.init(jnp.ones(3))), jnp.ones((2, 3))
    perfkit.compile(step)(state, anchors)
    assert (deleted(state), deleted(anchors)) == ({True}, {False})


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}])
def test_split_nnx_state_is_donated_in_a_functional_step(options):
    def step(params, state):
        updates, state = TX.update(params, state, params)
        return optax.apply_updates(params, updates), state

    def make_state():
        params = nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
        return params, TX.init(params)

    def addresses(state):
        return {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)}

    step, state = perfkit.compile(step, **options), make_state()
    for _ in range(2):
        before = addresses(state)
        state = step(*state)
        assert (addresses(state), deleted(state)) == (before, {False})


@pytest.mark.parametrize("add", [lambda p, u: p - 0.5 * u, lambda p, u: u + p])
def test_updates_that_are_added_by_hand_count(add):
    def step(params, state):
        updates, state = TX.update(params, state, params)
        return add(params, updates), state

    perfkit.compile(step)(params := jnp.ones(3), TX.init(params))
    assert deleted(params) == {True}


def test_what_is_merely_bundled_with_the_state_is_kept():
    def step(bundle, train_state, total):
        params, state = descend(bundle["params"], bundle["state"], bundle["x"])
        new = train_state.apply_gradients(grads=train_state.params)
        new = jax.tree.map(lambda a, b: jnp.where(total >= 0, a, b), new, train_state)
        return {"params": params, "state": state, "x": bundle["x"] / 2}, new, total + optax.tree.norm(params)

    class WithTeacher(TrainState):
        teacher: jax.Array

    bundle, total = {"params": jnp.ones(3), "state": TX.init(jnp.ones(3)), "x": jnp.ones(3)}, jnp.zeros(())
    train_state = WithTeacher.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=TX, teacher=jnp.ones(3))
    perfkit.compile(step)(bundle, train_state, total)
    assert deleted((bundle["params"], bundle["state"], train_state.params)) == {True}
    assert deleted((bundle["x"], train_state.teacher, total)) == {False}


def test_other_functions_donate_only_when_asked():
    x = jnp.ones(3)
    perfkit.compile(lambda x: x + 1)(x)
    assert deleted(x) == {False}
    perfkit.compile(lambda x: x + 1, donate_argnames="x")(x)
    assert deleted(x) == {True}


def test_reusing_donated_state_names_the_argument_and_the_fix():
    step, state = perfkit.compile(equinox_step), equinox_state()
    step(*state, batch())
    with pytest.raises((RuntimeError, ValueError), match=r'(?s)model\.layers\[0\]\.weight.*donate="none"'):
        step(*state, batch())
    assert np.isfinite(step(*equinox_state(), batch())[2])


@pytest.mark.parametrize("style", ["nnx", "equinox"])
def test_a_failed_trace_is_the_users_own_error_and_costs_no_state(style):
    init, body = examples.STYLES[style]
    step = perfkit.compile(body)
    state, _ = examples.advance(step, init(), 0)
    with pytest.raises(TypeError, match="dot_general"):
        step(*state, np.ones((6, 5), np.float32))
    assert deleted(state) == {False}
    assert np.isfinite(examples.advance(step, state, 1)[1])


def test_ctrl_c_as_the_executable_returns_leaves_the_model_whole(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    step, (model, optimizer) = perfkit.compile(nnx_step), nnx_state()
    step(model, optimizer, batch())

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(_dispatch, "apply_changes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step(model, optimizer, batch())
    assert deleted((model, optimizer)) == {False} and optimizer.step[...] == 2
