import contextlib
import dataclasses
import functools
import json
import shutil
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from tunables import activation, delayed, traced_methods

X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(8, 2)
FAST = {"method": "fast"}


@pytest.mark.slow
def test_a_record_serves_another_process_and_only_a_new_candidate_races_the_incumbent():
    activation(["slow", "fast"])(X)
    perfkit.cache.clear_cache()
    assert traced_methods(lambda: activation(["slow", "fast"])(X)) == {"fast"}
    assert traced_methods(lambda: activation(["slower", "slow", "fast"])(X)) == {"slower", "fast"}
    assert traced_methods(lambda: activation(["slower", "slow"])(X)) in ({"slow"}, {"slower"})
    assert "slow" in traced_methods(lambda: activation(["slow", "fast"], cache_key="other")(X))
    assert "slow" in traced_methods(lambda: activation(["slow", "fast"])(X[:4]))


def test_a_record_is_for_the_code_and_its_helpers_but_not_for_comments(tmp_path):
    def searches(helper, comment=""):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(
            f"def helper(x):\n    return {helper}\ndef f(x, n=0):\n    print(n)  # {comment}\n    return helper(x)\n"
        )
        exec(compile(path.read_text(), path, "exec"), namespace := {"__name__": "edited"})
        return len(traced_methods(lambda: perfkit.autotune(namespace["f"], hyperparams={"n": [0, 1]})(X))) > 1

    assert [searches("x"), searches("x", "a remark"), searches("-x")] == [True, False, True]


@pytest.mark.parametrize("damage", ["{", '{"format": 1, "winner": 3, "trials": {"method=\'fast\'": {"seconds": "x"}}}'])
@pytest.mark.filterwarnings("ignore::perfkit.CacheWarning")
@pytest.mark.slow
def test_a_damaged_record_costs_a_search(cache_dir, damage):
    activation()(X)
    (path,) = (cache_dir / "records").glob("*.json")
    assert json.loads(path.read_text())["winner"] == "method='fast'"
    path.write_text(damage)
    perfkit.cache.clear_cache()
    (tuned := activation())(X)
    assert tuned.optimal_hyperparams == FAST


@dataclasses.dataclass(frozen=True)
class Settings:
    clips: bool

    def apply(self, x, skips=False):
        return x if skips else jnp.clip(delayed(x), 0 if self.clips else -9)


@pytest.mark.parametrize(
    "make",
    [
        lambda settings: lambda x, skips=False: Settings.apply(settings, x, skips),
        lambda settings: settings.apply,
        lambda settings: functools.partial(Settings.apply, settings),
    ],
)
@pytest.mark.slow
def test_functions_that_hold_other_settings_share_no_record(make):
    for clips in False, True:
        result = perfkit.autotune(make(Settings(clips)), hyperparams={"skips": [False, True]})(X)
        np.testing.assert_allclose(result, np.clip(X, 0 if clips else -9, None), atol=1e-6)


@pytest.mark.slow
def test_another_default_or_new_examples_mean_another_search():
    def masked(x, mask, mode):
        return x if mode == "ignore" else jnp.where(mask, delayed(x), 0) * (2 if mode == "double" else 1)

    def result(modes, **options):
        return jax.jit(perfkit.autotune(masked, hyperparams={"mode": modes}, **options))(x=X, mask=X > 0)

    np.testing.assert_allclose(result(["mask", "ignore"]), X.clip(0), atol=1e-6)
    everything = np.ones_like(X, bool)
    np.testing.assert_allclose(result(["mask", "ignore"], example_args=(X, everything)), X.clip(0), atol=1e-6)
    np.testing.assert_allclose(result(["mask", "ignore"], example_args=(X, X > 0)), X.clip(0), atol=1e-6)
    np.testing.assert_allclose(result(["double", "ignore"]), 2 * X.clip(0), atol=1e-6)


@pytest.mark.slow
def test_a_longer_compile_limit_tries_again():
    def function(x, waits=False):
        time.sleep(waits)
        return x if waits else delayed(x)

    for limit in 0.9, 300:
        tuned = perfkit.autotune(function, hyperparams={"waits": [False, True]}, max_compilation_time_seconds=limit)
        with contextlib.suppress(perfkit.TuningError):  # On a busy machine both miss the first limit.
            tuned(X)
    assert tuned.optimal_hyperparams == {"waits": True}


def halve(x, method="slow"):
    print(f"[{method}]")
    return x / 2


def test_a_stored_record_is_found_on_every_version_of_python_and_jax(cache_dir):
    shutil.copytree(Path(__file__).parents[1] / "data" / "records-1", cache_dir / "records")
    tuned = perfkit.autotune(halve, hyperparams={"method": ["slow", "fast"]})
    assert traced_methods(lambda: tuned(X)) == {"fast"}
