"""What GPUs and TPUs ask of the cache, shown on the CPU."""

import argparse
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler, lib
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import triton
from jaxlib import gpu_solver

import perfkit
import processes
from perfkit._compat import backends, executables
from perfkit.cache import _disk, _target, get_hash_of_lowering

KERNEL = """
def run(x, **options):
    def kernel(source, target):
        target[...] = source[...] * {factor}
    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)
"""
FACTOR = 2


def scaled(x):
    return x * FACTOR


def partition(offset, mesh, arguments, result):
    return mesh, lambda x: scaled(x) + offset, result.sharding, (arguments[0].sharding,)


def partitioned(rule=partition):
    """Only the rule says what it computes on several devices."""
    kernel = custom_partitioning(lambda x, offset: x, static_argnums=(1,))
    kernel.def_partition(partition=rule, sharding_rule="i -> i")
    return kernel


def start(kernel, offset, **options):
    """As a new process would."""
    perfkit.cache.clear_cache()
    mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",))
    step = perfkit.compile(lambda x: kernel(x, offset).sum(), mesh=mesh, **options)
    total = float(step(perfkit.shard_batch(np.ones(4, np.float32), mesh)))
    step.audit()
    return total, step.status().source, step.status().traced


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["audit", "lowering"])
def test_a_partitioned_kernel_is_stored_until_its_rule_would_do_something_else(verify, monkeypatch):
    assert start(partitioned(), 0, verify=verify) == (8, "compiled", True)
    assert start(partitioned(), 0, verify=verify) == (8, "disk", verify == "lowering")
    assert start(partitioned(), 1, verify=verify) == (12, "compiled", True)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3)
    assert start(partitioned(), 0, verify=verify) == (12, "compiled", True)


@pytest.mark.parametrize("reader", ["open", "read_text"])
def test_a_rule_that_reads_outside_the_process_is_never_stored(reader, tmp_path):
    path = tmp_path / "offset"

    def from_file(offset, *rest):
        with open(path) as file:
            return partition(int(file.read()), *rest)

    def from_path(offset, *rest):
        return partition(int(path.read_text()), *rest)

    rule = {"open": from_file, "read_text": from_path}[reader]
    path.write_text("1")
    with pytest.warns(perfkit.CacheWarning, match=f"cannot be stored.*custom_partitioning.*{reader}"):
        assert start(partitioned(rule), 0) == (12, "compiled", True)
    path.write_text("2")
    assert start(partitioned(rule), 0) == (16, "compiled", True)


def test_a_patch_within_a_library_function_that_a_rule_calls_counts(monkeypatch):
    def rule(offset, mesh, arguments, result):
        return mesh, lambda x: jax.nn.hard_swish.__wrapped__(x), result.sharding, (arguments[0].sharding,)

    module = sys.modules[jax.nn.hard_swish.__module__]
    monkeypatch.setattr(module, "hard_sigmoid", lambda x: 2 * x)
    assert start(partitioned(rule), 0) == (8, "compiled", True)
    monkeypatch.setattr(module, "hard_sigmoid", lambda x: 3 * x)
    assert start(partitioned(rule), 0) == (12, "compiled", True)


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["audit", "lowering"])
def test_what_a_rule_reaches_without_naming_it_counts(verify, monkeypatch):
    settings = argparse.Namespace(rate=1)

    def rule(offset, mesh, arguments, result):
        return mesh, lambda x: x**1 * 3 + f"{settings}".count("2"), result.sharding, (arguments[0].sharding,)

    def total():
        jax.clear_caches()
        return start(partitioned(rule), 0, verify=verify)[:2]

    assert total() == (12, "compiled")
    assert total() == (12, "disk")
    settings.rate = 2
    assert total() == (16, "compiled")
    monkeypatch.setattr(jax.core.Tracer, "__pow__", lambda x, _: x + x)
    assert total() == (28, "compiled")
    monkeypatch.setattr(jax.core.Tracer, "__pow__", jax.core.Tracer.__sub__)
    assert total() == (4, "compiled")


@pytest.mark.slow
def test_the_libraries_in_a_rules_reach_look_the_same_to_a_new_process():
    assert processes.run("partitioned.py")["result"] == [8, "compiled", True]
    assert processes.run("partitioned.py")["result"] == [8, "disk", False]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_pallas_kernel_counts_by_its_code_and_not_by_its_file(platform):
    def digest(file, factor):
        namespace = {"jax": jax, "pallas": pallas}
        exec(compile("\n" * len(file) + KERNEL.format(factor=factor), file, "exec"), namespace)
        options = {"compiler_params": triton.CompilerParams()} if platform == "cuda" else {}
        traced = jax.jit(lambda x: namespace["run"](x, **options)).trace(np.ones((8, 128), np.float32))
        return get_hash_of_lowering(traced.lower(lowering_platforms=(platform,)))

    device = jax.sharding.AbstractDevice("NVIDIA H100" if platform == "cuda" else "TPU v5 lite", 1, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)):
        assert digest("/one/model.py", 2) == digest("/another/model.py", 2) != digest("/one/model.py", 3)


def test_pgle_gets_the_ordinary_build_and_a_warning():
    spy = mock.patch.object(compiler, "backend_compile_and_load", wraps=compiler.backend_compile_and_load)
    jax.config.update("jax_enable_pgle", True)
    try:
        with spy as compiles, pytest.warns(perfkit.PerfkitWarning, match="JAX_ENABLE_PGLE"):
            perfkit.compile(lambda x: x * 5)(np.ones(3))
    finally:
        jax.config.update("jax_enable_pgle", False)
    (call,) = compiles.call_args_list
    assert "xla_gpu_enable_command_buffer" not in dict(call.args[3].env_option_overrides)


def test_a_folder_of_profiles_counts_by_its_contents(tmp_path):
    flag = f"--xla_gpu_pgle_profile_file_or_directory_path={tmp_path}"
    before = _target.target_flags("XLA_FLAGS", flag)
    (tmp_path / "step.pb").write_text("costs")
    assert _target.target_flags("XLA_FLAGS", flag) != before


@pytest.mark.parametrize(("name", "calls"), [("cuhybrid_eig_real", 1), ("hiphybrid_geqp3", 1), ("cusolver_geqrf", 0)])
def test_hybrid_kernels_are_initialised_before_a_load(name, calls):
    with mock.patch.object(gpu_solver, "initialize_hybrid_kernels", autospec=True) as initialize:
        executables.prepare_custom_calls([name])
    assert initialize.call_count == calls


def test_the_crash_marker_lasts_until_the_first_run_has_ended(cache_dir, monkeypatch):
    def markers():
        return len(list((cache_dir / _disk.CRASH_DIRECTORY).iterdir()))

    perfkit.compile(jnp.cumsum)(np.ones(3))
    perfkit.cache.clear_cache()
    step = perfkit.compile(jnp.cumsum)
    step.precompile(np.ones(3))
    seen = [markers()]
    monkeypatch.setattr(jax, "block_until_ready", lambda _: seen.append(markers()))
    step(np.ones(3))
    step(np.ones(3))
    assert (seen, markers(), step.status().source) == ([0, 1], 0, "disk")


def test_a_gpus_target_names_its_libraries(monkeypatch):
    def missing():
        raise SystemError

    gpu = types.SimpleNamespace(device_kind="H100", client=types.SimpleNamespace(platform_version="cuda 12090"))
    versions = types.SimpleNamespace(
        cuda_runtime_get_version=lambda: 12080, cudnn_get_version=lambda: 91002, cublas_get_version=missing
    )
    monkeypatch.setattr(lib, "cuda_versions", versions)
    monkeypatch.setattr(backends, "cuda_library_versions", backends.cuda_library_versions.__wrapped__)
    monkeypatch.setattr(jax, "devices", lambda _: [gpu])
    target = _target.target_hardware(["gpu"])
    assert (target["CUDA runtime"], target["cuDNN"], target["cuBLAS"]) == ("12080", "91002", "missing")
