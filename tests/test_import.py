import inspect
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

import perfkit
from processes import run

PROGRAM = """
import json, os, sys
environment = dict(os.environ)
import perfkit
loaded = [name for name in ("jax", "flax", "equinox", "orbax") if name in sys.modules]
import jax
from jax._src import xla_bridge
environment, settings = {**environment, **os.environ}, dict(jax.config.values)
step = perfkit.compile(lambda x: x)
loaded += [name for name in ("flax", "equinox", "orbax") if name in sys.modules]
is_same = environment == dict(os.environ) and settings == jax.config.values
print(json.dumps({"loaded": loaded, "is_same": is_same, "backend": xla_bridge.backends_are_initialized()}))
"""


@pytest.mark.slow
def test_importing_and_wrapping_have_no_side_effects(tmp_path):
    (home := tmp_path / "home").mkdir()
    (program := tmp_path / "program.py").write_text(PROGRAM)
    unset = dict.fromkeys(["PERFKIT_CACHE_DIR", "PERFKIT_SIGNING_KEY", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"])
    seen = run(program, cwd=home, HOME=home, **unset)
    assert (seen["loaded"], seen["is_same"], seen["backend"]) == ([], True, False)
    assert list(home.iterdir()) == []


@pytest.mark.parametrize("name", perfkit.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert inspect.getdoc(getattr(perfkit, name))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="complie"):
        _ = perfkit.complie


def test_names_load_from_an_installation_without_source(tmp_path):
    for module in "__init__", "_lazy", "_version", "errors", "_compat/__init__", "_compat/python":
        source = Path(perfkit.__file__).parent / f"{module}.py"
        py_compile.compile(str(source), str(tmp_path / "perfkit" / f"{module}.pyc"), doraise=True)
    program = "import perfkit; print(perfkit.__file__, perfkit.CacheError.__name__)"
    printed = subprocess.check_output([sys.executable, "-E", "-S", "-c", program], cwd=tmp_path, text=True)
    assert printed.endswith("__init__.pyc CacheError\n")
