import argparse
import hashlib
import pickle
import threading
import uuid
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import perfkit
from counting import counted
from perfkit import cache
from processes import run


class Result(NamedTuple):
    value: jax.Array


def shifted(x, *, by):
    return {"result": Result(jnp.sin(x["a"]) + by)}


def lowered(function=shifted):
    return jax.jit(lambda *args, **kwargs: function(*args, **kwargs)).lower({"a": jnp.zeros(2)}, by=1.0)


def works(compiled):
    return compiled({"a": np.zeros(2, np.float32)}, by=2.0)["result"].value.tolist() == [2, 2]


def test_smart_compile_loads_by_program_and_tag_and_keeps_the_key():
    assert cache.smart_compile(lowered(), "a", cache_key=("name", (1, 2.5)))[1] == ("name", (1, 2.5))
    cache.clear_cache()
    again, other = lowered(), lowered()
    with counted() as hit:
        compiled, key = cache.smart_compile(again, "a")
    with counted() as miss:
        assert cache.smart_compile(other, "../b")[1] is None
    assert works(compiled) and (key, hit["compiles"], miss["compiles"]) == (("name", (1, 2.5)), 0, 1)


def test_a_key_that_cannot_be_stored_still_replaces_the_old_one():
    cache.smart_compile(lowered(), cache_key="old")
    with pytest.warns(perfkit.CacheWarning, match="not plain data"):
        cache.smart_compile(lowered(), cache_key=object())
    assert cache.smart_compile(lowered())[1] is None


def test_smart_compile_is_quiet_only_when_asked(monkeypatch):
    monkeypatch.setenv("PERFKIT_CACHE_DIR", __file__)
    assert works(cache.smart_compile(lowered(), "a", verbose=False)[0])
    with pytest.warns(perfkit.CacheWarning):
        cache.smart_compile(lowered(), "b")
    with pytest.raises(TypeError, match="lower"):
        cache.smart_compile(shifted)


def test_saved_functions_load_and_save_again(tmp_path):
    cache.save_compiled_fn(tmp_path / "new", lowered().compile())
    cache.save_compiled_fn(str(tmp_path / "new"), cache.load_compiled_fn(tmp_path / "new"), "copy")
    cache.smart_compile(lowered())
    cache.clear_cache()
    cache.save_compiled_fn(tmp_path / "new", cache.smart_compile(lowered())[0], "smart")
    names = ["compiled.executable", "copy-compiled.executable", "smart-compiled.executable"]
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == names
    assert all(works(cache.load_compiled_fn(tmp_path / "new", prefix)) for prefix in (None, "copy", "smart"))


def test_a_saved_lapack_call_runs_in_a_process_that_never_lowered_one(tmp_path):
    cache.save_compiled_fn(tmp_path, jax.jit(jnp.linalg.cholesky).lower(jnp.eye(2)).compile())
    (program := tmp_path / "program.py").write_text(
        "import json, sys, numpy as np, perfkit\nfactor = perfkit.cache.load_compiled_fn(sys.argv[1])\n"
        "print(json.dumps({'value': np.asarray(factor(4 * np.eye(2, dtype='f'))).tolist()}))"
    )
    assert run(program, tmp_path)["value"] == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: shifted, "it is a function"),
        (lambda: jax.jit(lambda: jax.debug.print("hello")).lower().compile(), "calls back"),
        (lambda: jax.jit(lambda: jax.tree_util.Partial(lambda: 0)).lower().compile(), "structure"),
        (
            lambda: serialize_executable.deserialize_and_load(
                *serialize_executable.serialize(lowered().compile()), execution_devices=jax.devices()[:1]
            ),
            "itself loaded",
        ),
    ],
)
def test_what_cannot_be_saved_warns_and_writes_nothing(tmp_path, make, cause):
    with pytest.warns(perfkit.CacheWarning, match=cause):
        cache.save_compiled_fn(tmp_path, make())
    assert list(tmp_path.iterdir()) == []


def test_loading_names_each_way_of_failing(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        cache.load_compiled_fn(tmp_path)
    with pytest.raises(ValueError, match="prefix"):
        cache.load_compiled_fn(tmp_path, "../up")
    cache.save_compiled_fn(tmp_path, lowered().compile())
    data = (tmp_path / "compiled.executable").read_bytes()
    for damaged in b"", pickle.dumps(1), data[:100], data[:-1], data + b"0", data[:-9] + bytes(9):
        (tmp_path / "bad-compiled.executable").write_bytes(damaged)
        with pytest.raises(pickle.UnpicklingError):
            cache.load_compiled_fn(tmp_path, "bad")
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "another")
    with pytest.raises(perfkit.CacheError, match="trust=True"):
        cache.load_compiled_fn(tmp_path)
    assert works(cache.load_compiled_fn(tmp_path, trust=True))
    monkeypatch.setattr(jax, "__version__", "9.9")
    with pytest.raises(perfkit.CacheError, match="another target: jax changed"):
        cache.load_compiled_fn(tmp_path, trust=True)


def test_load_cached_functions_makes_the_disk_unnecessary(cache_dir, monkeypatch, tmp_path):
    perfkit.ejit(jnp.sin)(1.0), perfkit.ejit(jnp.cos)(1.0), perfkit.ejit(jnp.tan)(1.0)
    cache.clear_cache()
    max(cache_dir.glob("blobs/*"), key=lambda path: path.stat().st_mtime).write_bytes(b"")
    with pytest.warns(perfkit.CacheWarning, match="1 of the disk cache's entries"):
        assert cache.load_cached_functions() == 2
    monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path))
    assert perfkit.ejit(jnp.sin).precompile(1.0).source == "memory"


def test_the_hash_of_a_lowering_covers_large_constants():
    def digest(value):
        table = np.full(5000, value, np.float32)
        return cache.get_hash_of_lowering(jax.jit(lambda x: x * table).lower(1.0))

    assert digest(1) == digest(1) != digest(2) and len(bytes.fromhex(digest(1))) == 32


HASHED = """
import json
from perfkit.cache import hash_fn

class Config:
    __hash__ = hash_fn
    def __init__(self, **values):
        vars(self).update(values)

configs = [Config(name=name, tags={"x", "y", "z"}, inner=Config(rate=rate)) for name, rate in ["a1", "a1", "b1", "a2"]]
print(json.dumps({"hashes": list(map(hash, configs))}))
"""


@pytest.mark.slow
def test_hashes_are_stable_across_processes_and_cover_strings(tmp_path):
    (program := tmp_path / "program.py").write_text(HASHED)
    first, second = (run(program, PYTHONHASHSEED=seed)["hashes"] for seed in (1, 2))
    assert first == second and first[0] == first[1] and len(set(first)) == 3
    assert cache.get_safe_hash_int("é") == int(hashlib.md5("é".encode()).hexdigest(), 16)
    assert cache.get_safe_hash_int("a", "sha256") == int(hashlib.sha256(b"a").hexdigest(), 16)
    with pytest.raises(ValueError, match="sha256"):
        cache.get_safe_hash_int("a", "crc")


def test_hash_fn_follows_equality():
    def hashed(value):
        return cache.hash_fn(argparse.Namespace(value=value))

    assert hashed({"a": 1, "b": 2.0}) == hashed({"b": 2, "a": True}) and hashed(threading.Lock()) == hashed(
        threading.Lock()
    )
    values = [uuid.UUID(int=1), uuid.UUID(int=2), np.ones(2), np.zeros(2), lambda: 1, lambda: 2, Result(1), Result(2)]
    assert len(set(map(hashed, values))) == len(values)


def test_stats_count_by_level():
    step = perfkit.ejit(jnp.sin)
    step(1.0), cache.clear_cache()
    step(1.0), step(1.0), step(1.0), step(jnp.ones(2)), perfkit.ejit(jnp.sin)(1.0)
    stats = cache.cache_stats()
    counts = {level: [stats[level][key] for key in ("entries", "hits", "misses")] for level in ("memory", "disk")}
    assert counts == {"memory": [2, 1, 2], "disk": [2, 1, 1]} and stats["thread"]["hits"] == 2
    assert stats["disk"]["bytes"] > stats["memory"]["bytes"] > 0
    assert stats["devices"] == ["cpu:0"] and [target["jax"] for target in stats["targets"]] == [jax.__version__]


def test_clearing_reaches_every_thread_or_only_this_one():
    step, called, cleared, entries = perfkit.ejit(jnp.sin), threading.Barrier(2), threading.Barrier(2), []

    def other_thread():
        for _ in range(2):
            step(1.0), called.wait(60), cleared.wait(60)
            entries.append(cache.cache_stats()["thread"]["entries"])

    (thread := threading.Thread(target=other_thread)).start()
    for clear in cache.clear_thread_local_cache, cache.clear_cache:
        called.wait(60), step(1.0), clear()
        assert cache.cache_stats()["thread"]["entries"] == 0
        cleared.wait(60)
    thread.join()
    step(1.0)
    assert entries == [1, 0] and [status.source for status in step.history()] == ["compiled", "disk"]


def test_version_info():
    info = cache.version_info()
    assert (info["perfkit"], info["jax"], info["backend"]) == (perfkit.__version__, jax.__version__, "cpu")
