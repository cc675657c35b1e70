import gzip
import importlib.util
import json
import signal
from pathlib import Path

import pytest
from rich.console import Console

from processes import start, wait

RECIPES = Path(__file__).parents[2] / "recipes"
SMALL = ["--layers", 1, "--width", 32, "--context", 16, "--batch", 8, "--sample", 8]


@pytest.fixture(scope="module")
def recipe():
    spec = importlib.util.spec_from_file_location("gpt_nnx", RECIPES / "gpt_nnx.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_it_learns_saves_on_sigterm_and_continues_exactly(tmp_path):
    def train(name, steps, *options):
        arguments = ["--directory", tmp_path / name, "--steps", steps, "--report", tmp_path / "report", *options]
        return start(RECIPES / "gpt_nnx.py", *SMALL, *arguments, PERFKIT_CACHE_DIR=tmp_path / f"{name}{steps}")

    def report(process):
        _, err = wait(process)
        assert process.returncode == 0, err
        return json.loads((tmp_path / "report").read_text())

    process = train("run", 10**6)
    next(line for line in process.stdout if line.startswith("step 50"))
    process.send_signal(signal.SIGTERM)
    head = report(process)
    tail, whole = (report(train(name, head["last"] + 20)) for name in ("run", "whole"))
    assert (tail["first"], tail["source"], tail["traced"]) == (head["last"], "checkpoint", False)
    assert head["losses"] + tail["losses"] == whole["losses"]
    assert head["held_out"]["50"] < head["held_out"]["1"] - 1

    _, err = wait(process := train("run", 10**6, "--seed", 1))
    assert process.returncode == 1 and "started with --seed 0" in err and "Traceback" not in err


@pytest.mark.slow
def test_it_tunes_once_when_asked(tmp_path):
    def train(steps):
        arguments = ["--directory", tmp_path / "run", "--steps", steps, "--report", tmp_path / "report", "--tune"]
        arguments += ["--context", 256, "--precision", "bfloat16"]
        process = start(RECIPES / "gpt_nnx.py", *SMALL, *arguments, PERFKIT_CACHE_DIR=tmp_path / str(steps))
        _, err = wait(process)
        assert process.returncode == 0, err
        return "Tuning fused_attention" in err, json.loads((tmp_path / "report").read_text())["traced"]

    assert [train(1), train(2)] == [(True, True), (False, False)]


@pytest.mark.slow
def test_the_demo_compares_the_two_starts():
    out, err = wait(process := start(RECIPES / "resume_demo.py", "--steps", 2, *SMALL))
    assert process.returncode == 0, err
    assert "time to first step" in out and "(executable: checkpoint)" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(recipe, tmp_path, capsys, encoding):
    file = tmp_path / "text"
    for text in ["é", "£5", "naïve\nline\n", "The “quick” fox costs €5…\n" * 30, "plain " * 50_000 + "café"]:
        for newline in ["\n", "\r\n", "\r"]:
            file.write_text(text, encoding, newline=newline)
            assert recipe.read_text(file, [], Console(soft_wrap=True)) == text.encode()
    assert ("as Windows-1252" in capsys.readouterr().out) == (encoding == "cp1252")


def test_valid_utf_8_is_never_taken_for_another_encoding(recipe, tmp_path):
    file = tmp_path / "text"
    for text in ["a", "½", "e%ú", "uNB終Q", "мир", "# coding: cp1252\né", "\x1b[31mé\x1b[0m", "x" * 5000 + "é"]:
        file.write_bytes(text.encode())
        assert recipe.read_text(file, [], Console()) == text.encode()


def test_a_long_text_is_cut_also_within_a_character(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "MAX_TEXT_BYTES", 100)
    file = tmp_path / "text"
    file.write_bytes(("語" * 200).encode())
    assert recipe.read_text(file, [], Console()) == file.read_bytes()[:100]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bytes(100), "binary"),
        (gzip.compress(b"some text", mtime=0), "binary"),
        ("мир".encode("utf-16-le"), "unknown encoding"),
        ("ab".encode("utf-16")[:-1], "not UTF-16"),
    ],
)
def test_other_files_are_named_and_a_folder_skips_them(recipe, tmp_path, capsys, data, cause):
    (tmp_path / "good").write_text("text")
    bad = tmp_path / "bad"
    bad.write_bytes(data)
    with pytest.raises(ValueError, match=f"{bad} .*{cause}"):
        recipe.read_text(bad, [], Console())
    assert recipe.read_text(tmp_path, [], Console(soft_wrap=True)) == b"text"
    assert cause in capsys.readouterr().out


def test_an_empty_file_or_folder_is_named(recipe, tmp_path):
    (tmp_path / "nothing").touch()
    for path in tmp_path / "nothing", tmp_path:
        with pytest.raises(ValueError, match=f"{path} is empty"):
            recipe.read_text(path, [], Console())
