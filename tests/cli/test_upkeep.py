import os
import subprocess
import sys

import numpy as np
import pytest

import perfkit


def fill(count=3):
    function = perfkit.ejit(lambda x: x + 1)
    for size in range(count):
        function(np.ones(size + 1))


def test_stats_and_list_match_the_files(command, cache_dir):
    assert "is empty" in command("cache", "list")
    fill()
    stored = [*cache_dir.glob("blobs/*"), *cache_dir.glob("manifests/*/*")]
    stats = command("cache", "stats", "--json")
    assert (stats["entries"], stats["bytes"]) == (3, sum(path.stat().st_size for path in stored))
    stored[-1].write_text("damaged")
    entries = command("cache", "list", "--json")["entries"]
    assert sorted(len(entry["obstacles"]) for entry in entries) == [0, 0, 1] and stored[-1].exists()
    assert "<lambda>" in command("cache", "list")


def test_prune_deletes_by_age_and_by_size(command, cache_dir):
    fill(1)
    for path in cache_dir.rglob("*"):
        os.utime(path, (0, 0))
    perfkit.ejit(lambda x: x - 1)(1.0)
    assert command("cache", "prune", "--json")["entries"] == 2
    assert command("cache", "prune", "--older-than", 30, "--json")["deleted"]["entries"] == 1
    assert command("cache", "prune", "--max-bytes", "0.1KB", "--json")["bytes"] == 0


def test_clear_deletes_only_what_perfkit_wrote(command, cache_dir):
    fill()
    perfkit.autotune(lambda x, *, n=1: x, hyperparams={"n": [1, 2]})(np.ones(2))
    mine = [cache_dir / name for name in ("notes.txt", "blobs/mine.bin", "records/mine.json", "manifests/mine.json")]
    for path in mine:
        path.write_text("mine")
    result = command("cache", "clear", "--json")
    assert (result["bytes"], result["records"], result["deleted"]["records"]) == (0, 0, 1)
    assert all(path.exists() for path in mine)


def test_bad_settings_and_words_are_refused(command, monkeypatch):
    for words in [], ["cache"], ["cache", "prune", "--max-bytes", "lots"], ["cache", "prune", "--older-than", "-1"]:
        with pytest.raises(SystemExit, match="2"):
            command(*words)
    monkeypatch.setenv("PERFKIT_CACHE_DIR", __file__)
    assert "is a file" in command("cache", "stats", status=1)


@pytest.mark.parametrize("words", [["--help"], ["cache", "list"]])
def test_quick_commands_do_not_import_jax(words):
    fill(1)
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "perfkit", *words], capture_output=True, text=True)
    assert done.returncode == 0 and "cache" in done.stdout and " jax" not in done.stderr


@pytest.mark.slow
def test_doctor_resumes_in_a_new_process_and_leaves_nothing(command, cache_dir, tmp_path, monkeypatch):
    monkeypatch.delenv("PERFKIT_SIGNING_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    result = command("doctor", "--json")
    assert result["ok"] and result["devices"] and result["key"]["signer"] is None
    assert [result["resume"][run]["source"] for run in ("first", "second")] == ["compiled", "checkpoint"]
    assert [*cache_dir.iterdir(), *tmp_path.iterdir()] == []


@pytest.mark.slow
def test_doctor_fails_with_the_cause(command, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--no_such_flag=1")
    monkeypatch.setenv("PERFKIT_CACHE_MAX_BYTES", "lots")
    text = command("doctor", status=1)
    assert text.count("FAILED") == 2 and "no_such_flag" in text and "PERFKIT_CACHE_MAX_BYTES" in text
