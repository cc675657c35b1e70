"""Donation must not cost anyone an array: not a snapshot, not an interrupted loop, and not another thread."""

import _thread
import functools
import itertools
import signal
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import examples
import perfkit
from examples import TX, assert_same, batch, nnx_state, nnx_step
from perfkit.step import _dispatch


def deleted(tree):
    return {leaf.is_deleted() for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)}


def descend(params, moments):
    updates, moments = TX.update(params, moments, params)
    return optax.apply_updates(params, updates), moments


def make_state():
    params = {"layers": [{"w": jnp.ones(3)}, {"w": 2 * jnp.ones(3)}]}
    return params, TX.init(params)


def first_weight(params):
    return params["layers"][0]["w"]


def by_names(step, keep):
    params, moments = make_state()
    for _ in range(3):
        kept, address = keep(params), first_weight(params).unsafe_buffer_pointer()
        params, moments = step(params, moments)
        yield kept, first_weight(params).unsafe_buffer_pointer() == address


def by_keywords(step, keep):
    params, moments = make_state()
    for _ in range(3):
        kept, address = keep(params), first_weight(params).unsafe_buffer_pointer()
        params, moments = step(moments=moments, params=params)
        yield kept, address in [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((params, moments))]


def unpacked(step, keep):
    state = make_state()
    for _ in range(3):
        kept, address = keep(state), first_weight(state[0]).unsafe_buffer_pointer()
        state = step(*state)
        yield kept, first_weight(state[0]).unsafe_buffer_pointer() == address


def unpacked_from_a_list(step, keep):
    state = list(make_state())
    for _ in range(3):
        kept, address = keep(state), first_weight(state[0]).unsafe_buffer_pointer()
        state = list(step(*state))
        yield kept, first_weight(state[0]).unsafe_buffer_pointer() == address


def unpacked_with_more(step, keep):
    state = make_state()
    for _ in range(3):
        kept, address = keep(state), first_weight(state[0]).unsafe_buffer_pointer()
        state = step(*state, None)
        yield kept, first_weight(state[0]).unsafe_buffer_pointer() == address


def from_a_trainer(step, keep):
    trainer = _second_name = types.SimpleNamespace(state=make_state())
    for _ in range(3):
        kept, address = keep(trainer.state), first_weight(trainer.state[0]).unsafe_buffer_pointer()
        trainer.state = step(trainer.state[0], trainer.state[1])
        yield kept, first_weight(trainer.state[0]).unsafe_buffer_pointer() == address


def bundled_for_the_call(step, keep):
    params, moments = make_state()
    for _ in range(3):
        kept, address = keep(params), first_weight(params).unsafe_buffer_pointer()
        params, moments = step((params, moments))
        yield kept, first_weight(params).unsafe_buffer_pointer() == address


def at_module_level(step, keep):
    names = {"step": step, "keep": keep, "first": first_weight, "make_state": make_state, "seen": []}
    loop = """
state = make_state()
for _ in range(3):
    kept, address = keep(state), first(state[0]).unsafe_buffer_pointer()
    state = step(*state)
    seen.append((kept, first(state[0]).unsafe_buffer_pointer() == address))
"""
    exec(loop, names)
    return names["seen"]


LOOPS = [
    by_names,
    by_keywords,
    unpacked,
    unpacked_from_a_list,
    unpacked_with_more,
    from_a_trainer,
    bundled_for_the_call,
    at_module_level,
]


def descend_in_any_form(params, moments=None, unused=None):
    return descend(*params) if moments is None else descend(params, moments)


@pytest.mark.parametrize("loop", LOOPS)
def test_an_ordinary_loop_donates_and_whatever_part_it_keeps_survives(loop):
    step = perfkit.compile(descend_in_any_form)
    assert [is_reused for _, is_reused in loop(step, lambda _: None)] == [True] * 3
    parts = [
        lambda tree: tree,
        lambda tree: jax.tree.leaves(tree, is_leaf=lambda part: type(part) is list and len(part) == 2)[-1],
        lambda tree: jax.tree.leaves(tree)[0],
        lambda tree: jax.tree.map(lambda leaf: leaf, tree),
    ]
    for keep in parts:
        assert deleted([kept for kept, _ in loop(step, keep)]) == {False}


@pytest.mark.parametrize("style", ["equinox", "linen"])
@pytest.mark.slow
def test_a_snapshot_keeps_its_values_and_training_is_unaffected(style):
    init, body = examples.STYLES[style]
    step, state = perfkit.compile(body), init()
    *state, _ = step(*state, batch(0))
    best = state[0]
    *state, _ = step(*state, batch(1))
    *once, _ = body(*init(), batch(0))
    *twice, _ = body(*once, batch(1))
    assert_same(best, once[0])
    assert_same(state, twice)


def test_a_bare_array_under_a_second_name_survives():
    step, params = perfkit.compile(descend), jnp.ones(3)
    moments, best = TX.init(params), params
    params, moments = step(params, moments)
    assert best.tolist() == [1, 1, 1]


def test_a_loop_that_rejects_several_steps_in_a_row_keeps_its_state():
    step, state = perfkit.compile(lambda state: descend(*state)), make_state()
    for is_good in True, False, False, False, True:
        new = step(state)
        if is_good:
            state = new
    assert_same(state, descend(*descend(*make_state())))


@pytest.mark.parametrize("attribute", ["state", "hidden"])
def test_a_snapshot_of_a_plain_object_that_is_replaced_survives(attribute):
    class Run:
        def __init__(self, state):
            self.state = state

        hidden = property(lambda self: self.state)

    step = perfkit.compile(lambda state: descend(*state))
    best = run = Run(make_state())
    run = Run(step(run.state)) if attribute == "state" else Run(step(run.hidden))
    assert deleted(best.state) == {False}


def test_states_that_a_library_loop_keeps_survive():
    step = perfkit.compile(lambda state, _: descend(*state))
    assert deleted(list(itertools.accumulate([None] * 3, step, initial=make_state()))) == {False}
    bound, state = functools.partial(step), make_state()
    best = state
    bound(state, None)
    assert deleted(best) == {False}


@pytest.mark.parametrize(("mode", "first"), [("all", {True}), ("all-except-first", {False})])
def test_donating_all_is_as_in_filter_jit(mode, first):
    def double(a, b):
        return 2 * a, 2 * b

    for jit in eqx.filter_jit, perfkit.compile:
        a, b = jnp.ones(3), jnp.ones(4)
        snapshot = b
        assert_same(jit(double, donate=mode)(a, b), (jnp.full(3, 2.0), jnp.full(4, 2.0)))
        assert (deleted(a), deleted(snapshot)) == (first, {True})


def test_donating_all_spares_a_wrapped_module():
    layer = eqx.nn.LayerNorm(3)
    perfkit.compile(layer, donate="all")(jnp.ones(3))
    assert deleted(layer) == {False}


@pytest.fixture
def default_ctrl_c():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_within_the_call_leaves_each_variable_its_own_new_state(default_ctrl_c, monkeypatch):
    def both(first, second):
        return descend(*second), descend(*first)

    def make():
        return jax.tree.map(lambda leaf: leaf * 3, make_state()), make_state()

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    step, (first, second) = perfkit.compile(both), make()
    monkeypatch.setattr(_dispatch, "apply_changes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        second, first = step(first, second)
    assert_same((second, first), both(*make()))


def test_ctrl_c_just_after_the_call_returns_leaves_the_new_state(default_ctrl_c):
    class Interrupting(np.ndarray):
        """Python frees the batch after the call has returned, and looks for signals before it assigns the result."""

        __del__ = staticmethod(_thread.interrupt_main)

    step, (params, moments) = perfkit.compile(lambda p, m, x: descend(p, m)), make_state()
    params, moments = step(params, moments, np.ones(2))
    with pytest.raises(KeyboardInterrupt):
        params, moments = step(params, moments, np.ones(2).view(Interrupting))
    assert_same((params, moments), descend(*descend(*make_state())))


def test_a_result_that_is_ignored_does_not_replace_the_old_state():
    params, moments = make_state()
    perfkit.compile(descend)(params, moments)
    assert deleted(params) == {True}


def refuse_nan(x):
    if not np.isfinite(x).all():
        raise FloatingPointError("bad batch")
    return x


CHECKS = {
    "debug": lambda x: (jax.debug.callback(refuse_nan, x), x)[1],
    "pure": lambda x: jax.pure_callback(refuse_nan, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "equinox": lambda x: eqx.error_if(x, jnp.isnan(x).any(), "bad batch"),
}


@pytest.mark.parametrize(("check", "style"), [("debug", "nnx"), ("pure", "equinox"), ("equinox", "nnx")])
def test_a_callback_that_raises_leaves_the_state_as_it_was(check, style):
    init, body = examples.STYLES[style]
    step = perfkit.compile(lambda *args: body(*args[:-1], CHECKS[check](args[-1])), cache=False)
    state = init()
    with pytest.raises(Exception, match="bad batch"):
        step(*state, batch() * np.nan)
    assert_same(state, init())
    assert np.isfinite(examples.advance(step, state, 0)[1]) and "donates nothing" in step.status().reason
    jax._src.dispatch.runtime_tokens.clear()  # JAX would raise the error again at the next barrier.


def evaluate_while(train, evaluate):
    failures, stop, count = [], threading.Event(), itertools.count()

    def keep_evaluating():
        while not stop.is_set():
            try:
                float(evaluate())
                next(count)
            except Exception as error:  # noqa: BLE001
                failures.append(error)

    train(), evaluate()
    thread = threading.Thread(target=keep_evaluating)
    thread.start()
    for _ in range(200):
        train()
    stop.set()
    thread.join()
    assert not failures and next(count) > 0


@pytest.mark.parametrize("jit", [perfkit.compile, lambda body: body], ids=["compiled", "eager"])
def test_a_thread_can_evaluate_an_nnx_model_that_is_being_trained(jit, monkeypatch):
    monkeypatch.setattr("perfkit.step._interruptions._PAUSE_SECONDS", 0.001)
    step, (model, optimizer) = perfkit.compile(nnx_step), nnx_state()
    evaluate = jit(lambda model, x: model.last(x).sum())
    evaluate_while(lambda: step(model, optimizer, batch()), lambda: evaluate(model, batch()))
    assert optimizer.step[...] == 201


def test_a_thread_can_evaluate_a_functional_state_that_is_being_replaced():
    step, (params, moments) = perfkit.compile(descend), make_state()
    failures, is_training = [], True

    def evaluate():
        while is_training:
            try:
                float(first_weight(params).sum())
            except RuntimeError as error:
                failures.append(error)

    thread = threading.Thread(target=evaluate)
    thread.start()
    for _ in range(100):
        params, moments = step(params, moments)
    is_training = False
    thread.join()
    assert not failures


@pytest.mark.slow
def test_a_signal_handler_that_runs_as_the_executable_returns_reads_the_new_model(monkeypatch, request):
    before = signal.signal(signal.SIGTERM, print)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    monkeypatch.setattr("perfkit.step._interruptions._PAUSE_SECONDS", 0)
    step, (model, optimizer), seen = perfkit.compile(nnx_step), nnx_state(), []
    step(model, optimizer, batch())

    def handler_first(*args):
        monkeypatch.setattr(_dispatch, "apply_changes", apply)
        seen.append(int(optimizer.step[...]))
        return apply(*args)

    apply = _dispatch.apply_changes
    monkeypatch.setattr(_dispatch, "apply_changes", handler_first)
    step(model, optimizer, batch())
    assert seen == [2] and optimizer.step[...] == 2


@pytest.mark.slow
def test_fresh_rngs_do_not_search_all_arrays_in_every_call(monkeypatch):
    def noisy(model, optimizer, rngs):
        return nnx_step(model, optimizer, rngs.normal((6, 4)))

    step, (model, optimizer), searches = perfkit.compile(noisy), nnx_state(), []
    monkeypatch.setattr(jax, "live_arrays", lambda live=jax.live_arrays: (searches.append(1), live())[1])
    for index in range(12):
        address = model.last.kernel.get_raw_value().unsafe_buffer_pointer()
        step(model, optimizer, nnx.Rngs(index))
    assert len(searches) <= 4 and model.last.kernel.get_raw_value().unsafe_buffer_pointer() == address
