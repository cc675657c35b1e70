import errno
import os
import shutil
import stat
import threading

import filelock
import jax
import jax.numpy as jnp
import pytest

import perfkit
from counting import counted
from perfkit._compat import executables
from perfkit.cache import _settings, _stores


def scaled(factor, **options):
    step = perfkit.compile(lambda x: x * factor, **options)
    assert float(step(1.0)) == factor
    return step


def sources(*factors):
    perfkit.cache.clear_cache()
    return [scaled(factor).status().source for factor in factors]


def test_the_least_recently_used_go_first_and_other_files_stay(cache_dir, monkeypatch):
    sources(2, 3, 4)
    for path in cache_dir.rglob("*.*"):
        os.utime(path, (path.stat().st_mtime - 100,) * 2)
    (mine := cache_dir / "blobs" / "mine.bin").write_bytes(bytes(10**6))
    limit = perfkit.cache.cache_stats()["disk"]["bytes"] + 500
    monkeypatch.setenv("PERFKIT_CACHE_MAX_BYTES", str(limit))
    assert sources(2, 5) == ["disk", "compiled"]
    assert perfkit.cache.cache_stats()["disk"]["bytes"] <= limit
    assert sources(2, 4, 5, 3) == ["disk", "disk", "disk", "compiled"]
    perfkit.cache.clear_cache(disk=True)
    assert [path for path in cache_dir.rglob("*") if path.suffix in (".bin", ".json")] == [mine]


def test_what_it_creates_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path / "new" / "cache"))
    sources(2), sources(2)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize("suffix", [".json", ".bin"])
def test_a_damaged_entry_costs_one_warning_and_is_replaced(cache_dir, suffix):
    sources(2)
    (file,) = cache_dir.rglob(f"*{suffix}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)
    with pytest.warns(perfkit.CacheWarning, match="digest") as caught:
        assert sources(2) == ["compiled"]
    assert len(caught) == 1 and sources(2) == ["disk"]


def test_unreadable_entries_cost_one_warning_in_all_and_are_replaced(cache_dir):
    sources(2, 3)
    for file in list(cache_dir.rglob("*.json")):
        file.unlink()
        file.symlink_to(file)
    with pytest.warns(perfkit.CacheWarning) as caught:
        assert sources(2, 3) == ["compiled"] * 2
    assert len(caught) == 1 and sources(2, 3) == ["disk"] * 2


def fail_writes(number):
    def arrange(monkeypatch, cache_dir):
        def refuse(*args, **kwargs):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(os, "replace", refuse)

    return arrange


def a_file_instead(monkeypatch, cache_dir):
    cache_dir.rmdir()
    cache_dir.write_text("")


def no_home(monkeypatch, cache_dir):
    for name in "PERFKIT_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)


@pytest.mark.parametrize("arrange", [fail_writes(errno.ENOSPC), fail_writes(errno.EROFS), a_file_instead, no_home])
def test_an_unusable_cache_costs_one_warning_and_checkpoints_still_get_executables(arrange, monkeypatch, cache_dir):
    arrange(monkeypatch, cache_dir)
    with pytest.warns(perfkit.CacheWarning, match="PERFKIT_CACHE_DIR") as caught:
        scaled(2), scaled(3)
    assert len(caught) == 1 and len(perfkit.export_cache()["manifests"]) == 2
    assert list(cache_dir.rglob("*.partial")) == []
    with pytest.raises(perfkit.CacheError):
        scaled(4, strict=True)


def test_a_cache_that_is_deleted_mid_run_is_made_again(cache_dir):
    sources(2)
    shutil.rmtree(cache_dir)
    assert sources(3) + sources(3) == ["compiled", "disk"]


def test_a_hit_takes_no_file_lock(monkeypatch):
    sources(2)
    monkeypatch.setattr(filelock, "FileLock", None)
    assert sources(2) == ["disk"]


def in_threads(*actions):
    threads = [threading.Thread(target=action) for action in actions]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]


def test_threads_that_miss_together_compile_once():
    with counted() as counts:
        in_threads(*[lambda: scaled(2)] * 4)
    assert counts["compiles"] == 1


def test_different_programs_compile_at_the_same_time(monkeypatch):
    barrier, compile_afresh = threading.Barrier(2, timeout=60), executables.compile_afresh
    monkeypatch.setattr(executables, "compile_afresh", lambda lowered: (barrier.wait(), compile_afresh(lowered))[1])
    step = perfkit.compile(jnp.sum)
    in_threads(lambda: step(jnp.ones(2)), lambda: step(jnp.ones(3)))
    assert len(step.history()) == 2 and not barrier.broken


def test_memory_keeps_the_latest_and_whatever_a_function_still_uses(monkeypatch):
    monkeypatch.setattr(_stores, "MAX_ARTIFACTS", 2)
    kept = scaled(2)
    for factor in range(3, 8):
        scaled(factor)
    assert perfkit.cache.cache_stats()["memory"]["entries"] == 3
    assert (scaled(2).status().source, scaled(3).status().source, kept(2.0)) == ("memory", "disk", 4)


def test_switches_in_the_environment(monkeypatch, cache_dir):
    monkeypatch.setenv("PERFKIT_CACHE", "off")
    assert sources(2, 2) == ["compiled", "compiled"] and list(cache_dir.iterdir()) == []
    monkeypatch.setenv("PERFKIT_CACHE", "1")
    monkeypatch.setenv("PERFKIT_RECOMPILE", "true")
    assert sources(2, 2) == ["compiled", "compiled"]
    monkeypatch.delenv("PERFKIT_RECOMPILE")
    assert sources(2) == ["disk"] and _settings.cache_directory() == cache_dir


@pytest.mark.parametrize(("name", "value"), [("PERFKIT_CACHE", "maybe"), ("PERFKIT_CACHE_MAX_BYTES", "lots")])
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}='{value}'"):
        perfkit.compile(jax.nn.relu)(1.0)
