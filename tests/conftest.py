import importlib
import os
import types

# The tests that are marked gpu or tpu need PERFKIT_TEST_PLATFORM, such as cuda.
os.environ["JAX_PLATFORMS"] = os.environ.get("PERFKIT_TEST_PLATFORM", "cpu")
os.environ.update(JAX_NUM_CPU_DEVICES="4", PERFKIT_SIGNING_KEY="the tests' key")

import jax
import pytest

import perfkit._compat.orbax  # Imports Orbax without its deprecation warning
from perfkit import _report, _spending


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the property and fault tests at full length")


def pytest_runtest_setup(item):
    for platform in "gpu", "tpu":
        if item.get_closest_marker(platform) and jax.default_backend() != platform:
            pytest.skip(f"needs a {platform.upper()}")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Every test starts as a new process on a new machine would."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PERFKIT_CACHE_DIR", str(directory))
    perfkit.cache.clear_cache()
    _report._reported.clear()
    _spending.profiles.clear()
    return directory


@pytest.fixture
def clock(monkeypatch):
    """Stops the clock of the ledger and the monitor. `advance(seconds)` moves it."""
    stopped = types.SimpleNamespace(now=0.0)
    stopped.perf_counter = lambda: stopped.now
    stopped.advance = lambda seconds: setattr(stopped, "now", stopped.now + seconds)
    for module in "_spending", "checkpoint._accounts", "watching._monitor":
        monkeypatch.setattr(importlib.import_module(f"perfkit.{module}"), "time", stopped)
    monkeypatch.setattr(_spending._thread, "clock", _spending.Clock())
    return stopped
