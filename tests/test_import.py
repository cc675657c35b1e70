import inspect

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
