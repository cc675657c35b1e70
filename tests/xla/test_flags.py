import os

import jax
import pytest

import perfkit
from perfkit import xla
from perfkit.xla import _flags
from processes import run

OPTIMIZED = """
import json, os, sys
import jax
from jax._src import xla_bridge
from perfkit import xla
jax.config.update("jax_enable_x64", True)
before = dict(jax.config.values)
optimizer = xla.XLAOptimizer(sys.argv[1])
started = xla_bridge.backends_are_initialized()
changed = {name: value for name, value in jax.config.values.items() if before[name] != value}
total = float(jax.jit(lambda x: x.sum())(jax.numpy.arange(4.0)))
print(json.dumps({"target": optimizer.target_hardware, "started": started, "changed": changed, "total": total,
                  "flags": os.environ.get("XLA_FLAGS"), "tpu": os.environ.get("LIBTPU_INIT_ARGS")}))
"""


@pytest.fixture
def optimized(tmp_path):
    (program := tmp_path / "program.py").write_text(OPTIMIZED)
    return lambda target, **variables: run(program, target, PYTHONWARNINGS="error::UserWarning", **variables)


@pytest.mark.slow
def test_the_installed_xla_accepts_every_flag_that_is_shipped(optimized):
    shipped = [flag for name in ("cpu", "gpu") for flag in (*_flags.FLAGS[name], *_flags.FAST_MATH[name])]
    assert [flag for name in ("cpu", "gpu") for flag in xla.get_xla_flags(name, fast_math=True)] == shipped
    assert optimized("cpu", XLA_FLAGS=" ".join(shipped))["total"] == 6


@pytest.mark.slow
def test_a_flag_that_xla_does_not_know_is_left_out(monkeypatch, caplog):
    monkeypatch.setitem(
        _flags.FLAGS, "cpu", ("--xla_cpu_retired=true", "--xla_cpu_use_thunks=maybe", *_flags.FLAGS["gpu"])
    )
    assert xla.get_xla_flags("cpu") == list(_flags.FLAGS["gpu"]) and "xla_cpu_retired" in caplog.text


def test_fast_math_is_opt_in_and_bad_names_are_refused():
    assert not any("fast" in flag for name in ("cpu", "gpu", "tpu") for flag in xla.get_xla_flags(name))
    with pytest.raises(ValueError, match="'cpu' or 'gpu' or 'tpu'"):
        xla.get_xla_flags("GPU")
    with pytest.raises(ValueError, match="no fast math"):
        xla.get_xla_flags("tpu", fast_math=True)
    with pytest.raises(ValueError, match="target_hardware"):
        xla.XLAOptimizer("npu")


@pytest.mark.slow
def test_auto_starts_no_backend_and_sets_only_the_cache(optimized, cache_dir):
    seen = optimized("auto")
    assert (seen["target"], seen["started"]) == (jax.default_backend(), False)
    assert all("_cache_" in name for name in seen["changed"])
    directory = seen["changed"]["jax_compilation_cache_dir"]
    assert directory.startswith(str(cache_dir)) and os.stat(directory).st_mode & 0o077 == 0


@pytest.mark.slow
def test_what_the_user_set_stays(optimized, tmp_path):
    own = "--xla_gpu_enable_latency_hiding_scheduler=false"
    variables = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 1}
    seen = optimized("gpu", XLA_FLAGS=own, **variables)
    assert seen["flags"].split() == [own, _flags.FLAGS["gpu"][1]] and seen["changed"] == {}


@pytest.mark.slow
def test_tpu_flags_go_where_libtpu_reads_them(optimized):
    seen = optimized("tpu")
    assert seen["flags"] is None and seen["tpu"].split() == list(_flags.FLAGS["tpu"])


def test_late_flags_warn_and_are_not_taken_for_the_target(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(perfkit.cache._target, "_flags_at_start", {})
    perfkit.compile(abs)(1.0)
    with pytest.warns(perfkit.PerfkitWarning, match="already started"):
        xla.apply_xla_flags("cpu", fast_math=True)
    (again := perfkit.compile(abs))(1.0)
    assert "fast_math" in os.environ["XLA_FLAGS"] and again.status().source == "memory"
