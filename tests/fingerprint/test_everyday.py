"""Steps that use common libraries resume from the checkpoint alone, without a trace."""

import functools

import jax.numpy as jnp
import pytest

import perfkit
from processes import run


@pytest.mark.slow
def test_everyday_steps_resume_untraced_and_follow_their_values(tmp_path):
    def start(value, steps, *names):
        fresh = {"PERFKIT_CACHE_DIR": tmp_path / f"cache{steps}", "PYTHONHASHSEED": steps}
        return run("everyday.py", value, steps, tmp_path / "run", *names, **fresh)["cases"]

    cold = start(2, 1)
    partly = start(2, 2, "first partial", "second closure")
    warm = start(2, 3)
    changed = start(5, 4)
    for cases, value in (cold, 2), (partly, 2), (warm, 2), (changed, 5):
        assert {name: case["value"] for name, case in cases.items()} == dict.fromkeys(cases, pytest.approx(value))
    assert {name: case["reason"] for name, case in [*partly.items(), *warm.items()] if case["traced"]} == {}


def scaled(x, by):
    return x * by


def test_a_new_partial_does_not_push_out_one_that_is_yet_to_be_called(tmp_path, monkeypatch):
    def restart(item, directory):
        monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path / directory))
        perfkit.cache.clear_cache()
        perfkit.import_cache(item)
        return [perfkit.compile(functools.partial(scaled, by=by)) for by in (2, 3)]

    perfkit.compile(functools.partial(scaled, by=2))(1.0)
    old, new = restart(perfkit.export_cache(), "second")
    assert new(1.0) == 3
    old, new = restart(perfkit.export_cache(), "third")
    assert (old(1.0), new(1.0)) == (2, 3)
    assert [(step.status().source, step.status().traced) for step in (old, new)] == [("checkpoint", False)] * 2


@pytest.mark.slow
def test_a_step_resumes_untraced_whichever_exports_were_loaded_before(monkeypatch):
    def attend(x):
        from perfkit import kernels

        return kernels.attention(x, x, x)

    def is_traced():
        perfkit.cache.clear_cache()
        step = perfkit.compile(attend)
        step(jnp.ones((1, 4, 1, 4)))
        return step.status().traced

    monkeypatch.delitem(vars(perfkit.kernels), "attention", raising=False)
    assert is_traced()
    assert "attention" in vars(perfkit.kernels)
    assert not is_traced()
