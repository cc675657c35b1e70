"""The ways in which a serialized executable goes wrong, each across real processes."""

import os
import signal
import time

import pytest

from perfkit._compat import executables
from processes import run, start, wait

pytestmark = pytest.mark.slow

CALLBACKS = ("debug.print", "callbacks", "error_if")


def values(cases):
    return {name: (case["value"], case["devices"]) for name, case in cases.items()}


def test_hard_programs_run_right_when_stored_even_if_jaxs_cache_has_them(tmp_path):
    def traps(scale, cache):
        jax_cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
        return run("traps.py", scale, PERFKIT_CACHE_DIR=tmp_path / cache, **jax_cache)["cases"]

    # Fill JAX's cache, which must then not serve what perfkit goes on to store.
    run(
        "traps.py",
        2,
        PERFKIT_CACHE="0",
        JAX_COMPILATION_CACHE_DIR=tmp_path / "jax",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
    )
    cold, warm, changed = traps(2, "cache"), traps(2, "cache"), traps(3, "cache")
    assert values(warm) == values(cold)
    assert (warm["submesh"]["value"], warm["submesh"]["devices"]) == ([0, 1, 3, 6], [1, 3])
    assert (changed["large constant"]["value"], changed["callbacks"]["value"]) == ([3, 3], [3, 6, 9, 12])
    assert "printed 1.0" in warm["debug.print"]["output"] and warm["error_if"]["fired"]
    for name, case in warm.items():
        if name == "closed-over ref" or (name in CALLBACKS and not executables.CAN_REBIND_CALLBACKS):
            assert len(case["warnings"]) == 1 and "cannot be stored" in case["warnings"][0], name
        else:
            assert (case["source"], case["compiles"]) == ("disk", 0), name
            assert ["traced again at every start" in text for text in case["warnings"]] == [True] * (name in CALLBACKS)
            assert case["traced"] == ("calls back" in case["reason"]) == (name in CALLBACKS), case["reason"]


def test_a_load_that_kills_the_process_is_not_tried_again_until_the_verdict_lapses(tmp_path, cache_dir):
    cold = run("traps.py", 2)["cases"]
    pristine = {path: path.read_bytes() for path in cache_dir.rglob("*") if path.suffix in (".json", ".bin")}
    wait(process := start("traps.py", 2, "die", cwd=tmp_path))
    assert process.returncode == -signal.SIGABRT
    after = run("traps.py", 2)["cases"]
    assert values(after) == values(cold)
    assert (after["lapack"]["source"], after["submesh"]["source"]) == ("compiled", "disk")
    assert "died while loading" in after["lapack"]["reason"]

    for path in cache_dir.glob("manifests/*/*"):
        path.unlink()
    for path, data in pristine.items():
        path.write_bytes(data)
    (marker,) = (cache_dir / "loading").iterdir()
    os.utime(marker, (time.time() - 25 * 3600,) * 2)
    assert run("traps.py", 2)["cases"]["lapack"]["source"] == "disk"
