from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from handlers import SCALE, SPLIT
from perfkit import native

X = np.arange(6, dtype=np.float32).reshape(2, 3)

INCLUDING = '#include "factor.h"\n' + SCALE
SLOW = SCALE.replace("int64_t count = 1;", "int64_t count = 1; for (volatile int n = 0; n < TURNS; n = n + 1) {}")
SOURCES = {}


def scaled(*options, source=SCALE):
    return np.asarray(native.compile(source, "scale", options=options)(X, out=X))


@pytest.mark.slow
def test_a_handler_takes_attributes_and_gives_a_pytree_under_any_transformation():
    kernel = native.compile(SPLIT, "split")

    def split(x, at=2.5):
        return kernel(x, out={"a": x, "b": jax.ShapeDtypeStruct(x.shape, x.dtype)}, at=np.float32(at))

    for function in split, jax.jit(split), jax.vmap(split), perfkit.compile(split):
        parts = function(X)
        assert (parts["a"] == np.minimum(X, 2.5)).all() and (parts["b"] == np.maximum(X - 2.5, 0)).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="at is negative"):
        jax.block_until_ready(split(X, -1))


def test_it_runs_on_the_device_that_it_was_given():
    assert native.compile(SCALE, "scale", device_id=2)(X, out=X).devices() == {jax.devices("cpu")[2]}


def test_only_another_source_or_option_is_built_again(builds):
    assert (scaled() == 2 * X).all() and (scaled() == 2 * X).all() and builds() == 1
    perfkit.cache.clear_cache()
    assert (scaled() == 2 * X).all() and builds() == 1
    assert (scaled("-DFACTOR=3") == 3 * X).all() and builds() == 2
    assert (scaled(source=SCALE.replace("FACTOR 2", "FACTOR 5")) == 5 * X).all() and builds() == 3


def test_a_changed_header_is_built_again(tmp_path):
    (folder := tmp_path / "with $pace #1").mkdir()
    for factor in 3, 4:
        (folder / "factor.h").write_text(f"#define FACTOR {factor}\n")
        assert (scaled(f"-I{folder}", source=INCLUDING) == factor * X).all()


@pytest.mark.parametrize(
    ("options", "edited", "text"),
    [
        (["-isystem", "a"], "a/factor.h", "#define FACTOR 4"),
        (["-Ia", "other.cc"], "a/factor.h", "#define FACTOR 4"),
        (["-Ib", "-Ia"], "b/factor.h", "#define FACTOR 4"),
        (["@flags"], "flags", "-Ic"),
    ],
)
def test_a_step_notices_any_file_of_its_kernel(tmp_path, monkeypatch, options, edited, text):
    monkeypatch.chdir(tmp_path)
    files = {"a/factor.h": "#define FACTOR 3", "c/factor.h": "#define FACTOR 4", "other.cc": "", "flags": "-Ia"}
    for factor, written in (3, files), (4, {edited: text}):
        for name, content in written.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        step = perfkit.compile(lambda x: native.compile(INCLUDING, "scale", options=options)(x, out=x))
        assert (step(X) == factor * X).all()


def test_without_its_header_or_a_compiler_a_build_is_never_guessed(tmp_path, monkeypatch):
    for factor in 3, 4:
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}")
        scaled(f"-I{tmp_path}", source=INCLUDING)
    (tmp_path / "factor.h").unlink()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(perfkit.BuildError, match="Several builds"):
        scaled(f"-I{tmp_path}", source=INCLUDING)


def test_fast_math_stays_within_its_kernel():
    assert (scaled("-ffast-math") == 2 * X).all()
    assert (np.float32(1e-39) * np.float32(1)).view(np.uint32) > 0


def test_threads_that_miss_together_build_once(builds):
    with ThreadPoolExecutor(4) as pool:
        assert all((result == 7 * X).all() for result in pool.map(scaled, ["-DFACTOR=7"] * 4))
    assert builds() == 1


def test_a_damaged_build_costs_a_warning_and_a_build(cache_dir, builds):
    scaled("-DFACTOR=11")
    perfkit.cache.clear_cache()
    (blob,) = cache_dir.glob("blobs/*")
    blob.write_bytes(blob.read_bytes()[::-1])
    with pytest.warns(perfkit.CacheWarning, match="must be built again"):
        assert (scaled("-DFACTOR=11") == 11 * X).all()
    assert builds() == 2


def test_another_signers_build_is_not_loaded(monkeypatch, builds):
    scaled()
    perfkit.cache.clear_cache()
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "someone else")
    assert (scaled() == 2 * X).all() and builds() == 2


def test_a_macro_is_tuned():
    @perfkit.autotune(hyperparams={"macro": ["-DTURNS=9000000", "-DTURNS=(", "-DTURNS=0"]})
    def double(x, macro="-DTURNS=9000000"):
        return native.compile(SLOW, "scale", options=[macro])(x, out=x)

    assert (double(jnp.asarray(X)) == 2 * X).all()
    assert double.optimal_hyperparams == {"macro": "-DTURNS=0"}


def with_turns(x, turns=9_000_000):
    return native.compile(SOURCES["scale"], "scale", options=[f"-DTURNS={turns}"])(x, out=x)


def in_a_tuned_step(grid):
    tuned = perfkit.autotune(with_turns, hyperparams=grid)
    return perfkit.compile(lambda x: tuned(x), tune=True)


@pytest.mark.parametrize(
    "tuned",
    [
        lambda grid: perfkit.autotune(with_turns, hyperparams=grid),
        lambda grid: perfkit.compile(with_turns, hyperparams=grid, tune=True),
        in_a_tuned_step,
    ],
)
@pytest.mark.slow
def test_a_winner_is_checked_again_when_its_source_changes(tuned, monkeypatch, capsys):
    broken = SLOW.replace("FACTOR 2", "FACTOR (TURNS ? 2 : 5)")
    for source, is_searched in (SLOW, True), (SLOW, False), (broken, True):
        monkeypatch.setitem(SOURCES, "scale", source)
        assert (tuned({"turns": [9_000_000, 0]})(jnp.asarray(X)) == 2 * X).all()
        assert ("Tuning" in capsys.readouterr().err) == is_searched


def test_options_never_meet_a_shell(tmp_path):
    mark = tmp_path / "mark"
    assert (scaled(f"-DUNUSED=$(touch {mark}); `touch {mark}`", "-DFACTOR=(1 + 2)") == 3 * X).all()
    assert not mark.exists()


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        ("int broken(\n" + SCALE, "scale", [], "error"),
        (SCALE.replace("return nullptr;\n}", "return missing;\n}"), "scale", [], r"scale\.cc:16.*missing"),
        (SCALE, "absent", [], "absent"),
        (SCALE, "scale", ["-fsyntax-only"], "no binary"),
        (SCALE, "scale", ["--no-such-option"], "no-such-option"),
    ],
)
def test_a_failed_build_has_the_diagnostics(source, name, options, message):
    with pytest.raises(perfkit.BuildError, match=message):
        native.compile(source, name, options=options)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(perfkit.BuildError, match="CXX names 'no-such-compiler'"):
        scaled()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(perfkit.BuildError, match=r"Install g\+\+"):
        scaled()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": b"int"}, TypeError, "source must be text"),
        ({"kernel_name": "a b"}, ValueError, "C identifier"),
        ({"options": "-O2"}, TypeError, "sequence of strings"),
        ({"options": ["-O2\n"]}, ValueError, "line break"),
        ({"language": "c"}, ValueError, "'cuda'"),
        ({"device_id": 99}, ValueError, "out of range"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        native.compile(**{"source": SCALE, "kernel_name": "scale", **arguments})
