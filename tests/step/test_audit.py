"""The audit. Whether two equal lists are one object is something that guards cannot see."""

import gc
import json
import time
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import examples
import perfkit
import processes
from counting import counted
from examples import assert_same, batch, nnx_state, nnx_step
from perfkit.cache import _programs
from perfkit.step import _audit


def hidden(is_same, when_same=lambda total: total + 1, when_apart=lambda total: total + 10):
    first = [1.0]
    second = first if is_same else [1.0]

    def step(total):
        return when_same(total) if first is second else when_apart(total)

    return step


def stale(jit=perfkit.compile, **branches):
    """A step that should add 10, and has taken the executable that adds 1."""
    jit(hidden(True, **branches))(jnp.zeros(()))
    step = jit(hidden(False, **branches))
    result = step(jnp.zeros(()))
    assert not step.status().traced
    return step, result


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_audit, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    return now


def test_it_traces_once_and_compiles_and_changes_nothing():
    perfkit.compile(nnx_step)(*nnx_state(), batch())
    step, state = perfkit.compile(nnx_step), nnx_state()
    step(*state, batch())
    before = nnx.clone(state)
    assert not step.status().audited
    with counted() as counts:
        step.audit()
        step.audit()
    assert (counts["traces"], counts["compiles"]) == (1, 0)
    assert step.status().audited and not step.status().traced
    assert_same(nnx.state(state), nnx.state(before))


@pytest.mark.parametrize("jit", [perfkit.compile, perfkit.ejit])
def test_a_stale_executable_is_named_and_the_function_is_traced_from_then_on(jit):
    step, result = stale(jit)
    assert result == 1
    with pytest.raises(perfkit.StaleExecutableError, match=r"hidden.*step was stale.*constant 1\.0+e\+01"):
        step.audit()
    with pytest.warns(perfkit.CacheWarning, match="an audit found"):
        assert step(jnp.zeros(())) == 10
    perfkit.cache.clear_cache()  # The disk cache remembers.
    again = jit(hidden(True))
    assert again(jnp.zeros(())) == 1 and again.status().traced


DIFFERENCES = {
    "x sine": (jnp.sin, jnp.cos),
    "constant array": (lambda x: x + np.arange(2000.0), lambda x: x + np.arange(2000.0)[::-1]),
    "static values of its result": (lambda x: (x, "same"), lambda x: (x, "apart")),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_the_error_says_what_differs(difference):
    when_same, when_apart = DIFFERENCES[difference]
    with pytest.raises(perfkit.StaleExecutableError, match=difference):
        stale(when_same=when_same, when_apart=when_apart)[0].audit()


def test_guards_alone_are_never_audited():
    step, _ = stale(lambda function: perfkit.compile(function, verify="guards"))
    step.audit()
    assert not step.status().audited and step(jnp.zeros(())) == 1


@pytest.mark.parametrize(("tracing_seconds", "wait"), [(0.1, 60), (10, 200)])
def test_it_runs_by_itself_at_the_start_of_a_later_call(tracing_seconds, wait, clock, monkeypatch):
    monkeypatch.setattr("perfkit.step._audit.Audit.tracing_seconds", tracing_seconds)
    step, _ = stale()
    clock[0] = wait - 1
    assert step(jnp.zeros(())) == 1
    clock[0] = wait
    with pytest.raises(perfkit.StaleExecutableError):
        step(jnp.zeros(()))


@pytest.mark.parametrize("changed", ["a captured value", "a static attribute"])
def test_values_that_changed_after_the_first_call_stay_frozen(changed):
    class Holder(nnx.Module):
        def __init__(self):
            self.factors = [3.0]

    settings, holder = {"rate": 2.0}, Holder()
    for _ in range(2):
        step = perfkit.compile(lambda x, holder: x * settings["rate"] * holder.factors[0])
        step(1.0, holder)
    if changed == "a captured value":
        settings["rate"] = 5.0
    else:
        holder.factors[0] = 7.0
    step.audit()
    assert not step.status().traced and not step.status().audited and step(1.0, Holder()) == 6
    settings["rate"] = 2.0
    for is_traced in True, False:  # The change may have hidden a stale executable, so the next start traces.
        again = perfkit.compile(step.__wrapped__)
        assert again(1.0, Holder()) == 6 and again.status().traced == is_traced


def test_captured_arrays_that_a_restore_has_untied_end_no_run():
    def make(first, second):
        step = perfkit.compile(lambda x: x * first + second)
        assert step(2.0)[1] == 3
        step.audit()

    tied = jnp.arange(2000.0)
    make(tied, tied)
    make(tied, jnp.arange(2000.0))


def test_it_traces_under_the_settings_of_the_first_call():
    mesh = jax.make_mesh((2,), ("rows",))
    for _ in range(2):
        step = perfkit.compile(lambda x: x @ x + jnp.zeros(()))
        with jax.default_matmul_precision("highest"), jax.enable_x64(True), jax.set_mesh(mesh):
            step(np.eye(2))
    with jax.disable_jit():
        step.audit()
    assert step.status().audited


def test_addresses_in_a_program_are_no_difference():
    def named_by_address(x):
        def inner(x):
            return 2 * x

        inner.__name__ = f"inner at 0x{time.perf_counter_ns():x}"
        return jax.jit(inner)(x)

    first, second = (_programs.outline_of(jax.jit(lambda x: named_by_address(x)).lower(1.0)) for _ in range(2))
    assert first == second
    assert first != _programs.outline_of(jax.jit(lambda x: 3 * named_by_address(x)).lower(1.0))


@pytest.mark.parametrize("options", [{"remat": "dots"}, {"memory_budget": "1GB"}])
def test_a_plan_is_repeated_without_a_search(options):
    def gradient(model, x):
        return nnx.grad(lambda model: jnp.square(model(x)).sum())(model)

    model = nnx.Sequential(*[nnx.Linear(4, 4, rngs=nnx.Rngs(n)) for n in range(2)])
    with warnings.catch_warnings(action="ignore", category=perfkit.RematWarning):
        perfkit.compile(gradient, **options)(model, batch())
    step = perfkit.compile(gradient, **options)
    step(model, batch())
    with counted() as counts:
        step.audit()
    assert step.status().audited and counts["compiles"] == 0


def test_a_waiting_audit_keeps_no_model_alive():
    perfkit.compile(examples.nnx_eval)(examples.Net(), batch())
    step, model = perfkit.compile(examples.nnx_eval), examples.Net()
    step(model, batch())
    references = weakref.ref(model), weakref.ref(model.last.kernel.get_raw_value())
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    step.audit()
    assert step.status().audited


def test_a_save_sets_a_doubtful_state_aside_until_a_restore(tmp_path):
    with perfkit.Checkpointer(tmp_path, save_interval_steps=2) as checkpointer:
        checkpointer.save(2, jnp.float32(5))
        total = stale()[1]  # The function itself is gone.
        gc.collect()
        assert not checkpointer.save(3, total)
        for attempt in "stale-4", "stale-4-2":
            with pytest.raises(perfkit.StaleExecutableError, match=rf"known to be good is 2.*{attempt}\.") as caught:
                checkpointer.save(4, total)
        assert caught.value.last_good_step == 2
        assert checkpointer.restore_or_init(lambda: total) == (5, 2)
        assert checkpointer.save(4, jnp.float32(15))
    with perfkit.Checkpointer(caught.value.set_aside) as aside:
        assert aside.restore_or_init(lambda: total) == (1, 4)


def test_an_audit_that_cannot_trace_warns_and_the_save_goes_on(tmp_path):
    def fail(total):
        raise KeyError("gone")

    step, total = stale(when_apart=fail)
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        with pytest.warns(perfkit.CacheWarning, match="goes on unaudited.*KeyError"):
            assert checkpointer.save(1, total)
        assert checkpointer.save(2, total) and not step.status().audited


def test_a_save_that_a_signal_forces_does_not_wait_and_is_not_taken_for_good(tmp_path):
    with perfkit.Checkpointer(tmp_path, handle_signals=True) as checkpointer:
        checkpointer.save(1, jnp.float32(5))
        step, total = stale()
        checkpointer._signals._is_signalled = True
        assert checkpointer.save(2, total) and checkpointer.preempted
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.restore_or_init(lambda: total)[1] == 2
        with pytest.raises(perfkit.StaleExecutableError, match="known to be good is 1"):
            step.audit()


@pytest.mark.slow
def test_a_new_container_with_only_the_run_learns_of_the_verdict(tmp_path):
    def run(way, cache):
        result = processes.run("blind_spot.py", tmp_path / "run", way, PERFKIT_CACHE_DIR=tmp_path / cache)
        return result["first"], result["total"], result["outcome"]

    assert run("same", "a") == (0, 1, "saved")
    assert run("apart", "b") == (1, 2, "stale")
    assert run("apart", "c") == (1, 11, "saved")
    assert run("same", "d") == (2, 12, "saved")


def test_a_step_that_can_never_resume_untraced_says_so_once(tmp_path):
    (tmp_path / "rate.json").write_text("2")

    def scale(x):
        with open(tmp_path / "rate.json") as file:
            return x * json.load(file)

    step = perfkit.compile(scale, strict=True)
    with pytest.warns(perfkit.CacheWarning, match=r"traced again at every start.*open.*out of the step") as caught:
        assert [step(np.ones(n)).sum() for n in (1, 2)] == [2, 4]
    assert len(caught) == 1
    for options in {"verify": "lowering"}, {"cache": False}:
        assert perfkit.compile(lambda x: scale(x), **options)(1.0) == 2
