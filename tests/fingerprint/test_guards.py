"""What sends a lookup past the first tier. `test_roads.py` has the roads that values take."""

import functools
import importlib
import operator
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import examples
import perfkit
from perfkit.cache import _target
from perfkit.fingerprint import _digests, _libraries
from processes import run


def afresh(function, *args, **options):
    """The result and status of a call that has only the disk cache to go by."""
    perfkit.cache.clear_cache()
    step = perfkit.compile(function, **options)
    return step(*args), step.status()


def test_a_program_hit_records_new_guards():
    def scaling(factor, offset):
        return lambda x: x * (factor + offset)

    statuses = [afresh(scaling(*terms), 1.0)[1] for terms in [(1, 2), (2, 1), (2, 1), (1, 2)]]
    assert [(s.source, s.traced) for s in statuses] == [("compiled", True), ("disk", True), *[("disk", False)] * 2]
    assert "factor changed" in statuses[1].reason


def test_verify_lowering_always_traces_and_skips_the_compile():
    statuses = [afresh(jnp.sin, 1.0, verify="lowering")[1] for _ in range(2)]
    assert [(status.source, status.traced) for status in statuses] == [("compiled", True), ("disk", True)]


@pytest.mark.slow
def test_a_package_that_is_reinstalled_under_one_version_runs_its_new_code(tmp_path):
    (package := tmp_path / "site-packages" / "mine").mkdir(parents=True)
    (program := tmp_path / "main.py").write_text(
        "import json, mine, perfkit\nstep = perfkit.compile(lambda x: mine.scale(x))\n"
        "print(json.dumps({'value': float(step(1.0)), 'traced': step.status().traced}))"
    )
    seen = []
    for factor in 2, 2, 3:
        (package / "__init__.py").write_text(f"_STATE = [{factor}]\ndef scale(x):\n    return x * _STATE[0]\n")
        report = run(program, PYTHONPATH=package.parent)
        seen.append((report["value"], report["traced"]))
    assert seen == [(2, True), (2, False), (3, True)]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_librarys_digest_follows_its_files(tmp_path, monkeypatch, is_recorded):
    (tmp_path / "lib").mkdir()
    (metadata := tmp_path / "lib-1.0.dist-info").mkdir()
    monkeypatch.setitem(sys.modules, "lib", types.SimpleNamespace(__file__=str(tmp_path / "lib" / "__init__.py")))
    digests = []
    for version in "aab":
        (tmp_path / "lib" / "__init__.py").write_text("" if is_recorded else version)
        (metadata / "RECORD").write_text(f"lib/__init__.py,sha256={version},1\n" * is_recorded)
        importlib.invalidate_caches()
        digests.append(_libraries.files_digest.__wrapped__("lib"))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.named_call, lambda f: staticmethod(functools.partial(f, None))])
def test_a_function_patched_into_a_library_is_seen(monkeypatch, wrap):
    layer, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2)
    afresh(lambda layer, x: layer(x), layer, x)
    for factor in 2, 3:
        monkeypatch.setattr(nnx.Linear, "__call__", wrap(lambda self, x, factor=factor: x * factor))
        result, status = afresh(lambda layer, x: layer(x), layer, x)
        assert result[0] == factor and status.traced


def test_code_that_nothing_leads_to_costs_the_first_tier(monkeypatch):
    factors = [2]
    # No guard looks into the private attributes of a library's object.
    monkeypatch.setattr(jax.nn.relu, "_hidden", lambda x: x * factors[0], raising=False)
    monkeypatch.setattr(type(jax.nn.relu), "__call__", property(operator.attrgetter("_hidden")))
    for factors[0] in 2, 3:
        result, status = afresh(lambda x: jax.nn.relu(x), 1.0)
        assert result == factors[0] and "does not reach" in status.reason


def test_flaxs_axis_rules_change_the_program():
    mesh = jax.sharding.Mesh(jax.devices(), "devices")

    def make():
        return nnx.Param(jnp.ones(4), out_sharding=("rows",))[...]

    for axis in "devices", None:
        with jax.set_mesh(mesh), nnx.logical_axis_rules((("rows", axis),)):
            result, status = afresh(make)
        assert result.sharding.is_fully_replicated == (axis is None)
    assert "logical axis rules changed" in status.reason


def test_equinoxs_settings_and_the_process_index_count(monkeypatch):
    def step(x):
        return eqx.nn.Identity()(x) + jax.process_index()

    afresh(step, 1.0)
    monkeypatch.setattr(sys.modules["equinox._config"], "EQX_ON_ERROR", "nan")
    assert "EQX_ON_ERROR changed" in afresh(step, 1.0)[1].reason
    monkeypatch.setattr(perfkit.fingerprint._fingerprint, "jax", types.SimpleNamespace(process_index=lambda: 1))
    assert "jax.process_index() changed" in afresh(step, 1.0)[1].reason


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        (lambda: jax.default_prng_impl("rbg"), "jax_default_prng_impl"),
        (lambda: jax.default_matmul_precision("highest"), "jax_default_matmul_precision"),
        (lambda: jax.default_device(jax.devices()[2]), "jax_default_device"),
    ],
)
def test_a_jax_setting_is_named(setting, name):
    def sample():
        return jax.random.normal(jax.random.key(0), (2,))

    afresh(sample)
    with setting():
        (result, status), expected = afresh(sample), jax.jit(lambda: sample())()
    assert name in status.reason and result.tolist() == expected.tolist() and result.device == expected.device


def test_logging_settings_do_not_count():
    afresh(jnp.sin, 1.0)
    with jax.log_compiles(True):
        assert not afresh(jnp.sin, 1.0)[1].traced


def test_a_flag_or_compiler_option_is_named_and_an_unknown_option_is_an_error(monkeypatch):
    afresh(jnp.sin, 1.0)
    status = afresh(jnp.sin, 1.0, compiler_options={"xla_cpu_enable_fast_math": True})[1]
    assert status.source == "compiled" and "xla_cpu_enable_fast_math" in status.reason
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    status = afresh(jnp.sin, 1.0)[1]
    assert status.source == "compiled" and "--xla_cpu_enable_fast_min_max" in status.reason
    model, optimizer = examples.nnx_state()
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        afresh(examples.nnx_step, model, optimizer, examples.batch(), compiler_options={"no_such_option": 1})
    assert optimizer.step[...] == 0


def test_values_past_the_limits_are_traced(monkeypatch):
    deep, wide = [1.0], list(range(3000))
    for _ in range(100):
        deep = [deep]
    monkeypatch.setattr(_digests, "MAX_VALUES", 2000)
    assert "nested more than 64" in afresh(lambda x: x * len(deep), 1.0)[1].reason
    assert "more than 2,000 values" in afresh(lambda x: x * len(wide), 1.0)[1].reason


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring does not compete with these hooks")
def test_a_debuggers_hooks_are_left_in_place():
    def hook(*args):
        return None

    before = sys.gettrace(), sys.getprofile()
    try:
        sys.settrace(hook)
        with_one = afresh(jnp.sin, 1.0)[1]
        sys.setprofile(hook)
        with_both, hooks = afresh(jnp.cos, 1.0)[1], (sys.gettrace(), sys.getprofile())
    finally:
        sys.settrace(before[0]), sys.setprofile(before[1])
    assert "debugger" not in with_one.reason and "debugger" in with_both.reason and hooks == (hook, hook)


def test_the_contents_of_a_file_in_xla_flags_count_and_dump_flags_do_not(tmp_path):
    (profile := tmp_path / "profile.pbtxt").write_text("first")
    (moved := tmp_path / "moved here.pbtxt").write_text("first")
    flag = "--xla_gpu_pgle_profile_file_or_directory_path"
    first = _target.target_flags("XLA_FLAGS", f"{flag}={profile} --xla_a")
    dumping = f"--xla_dump_to={tmp_path} {flag}='{moved}' --xla_a --xla_gpu_dump_autotune_results_to={profile}"
    assert _target.target_flags("XLA_FLAGS", dumping) == first
    (listed := tmp_path / "flags.txt").write_text(f"{flag}={profile}\n--xla_a\n")
    assert _target.target_flags("XLA_FLAGS", str(listed)) == first
    profile.write_text("second")
    changed = _target.target_flags("XLA_FLAGS", str(listed))
    assert [name for name in first if first[name] != changed[name]] == [f"XLA_FLAGS {flag}"]


def test_an_edit_to_the_file_of_flags_is_a_miss_that_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", str(file := tmp_path / "flags.txt"))
    statuses = []
    for text in "max=true", "max=true --xla_dump_hlo_as_text", "max=false":
        file.write_text(f"--xla_cpu_enable_fast_min_{text}")
        statuses.append(afresh(jnp.sin, 1.0)[1])
    assert [status.source for status in statuses] == ["compiled", "disk", "compiled"]
    assert "--xla_cpu_enable_fast_min_max changed from true to false" in statuses[2].reason
