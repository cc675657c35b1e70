import html.parser
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import perfkit
from examples import assert_same, nnx_state
from perfkit._compat import executables
from perfkit._compat.orbax import ocp

DATA = Path(__file__).parents[1] / "data"


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_inspect_describes_a_run_without_unpickling_or_writing(command, run_directory, monkeypatch):
    for module, name in (pickle, "loads"), (executables, "load"), (executables, "load_with_callbacks"):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("unpickled"))
    before, found = contents(run_directory), command("inspect", run_directory, "--json")
    assert (found["steps"], found["step"], found["faults"]) == ([1, 2], 2, [])
    assert found["weights"]["bytes"] == sum(leaf.nbytes for leaf in jax.tree.leaves(nnx_state()))
    assert "examples.nnx_step" in [one["function"] for one in found["executables"]]
    assert all(one["would_load"] and one["signer"] == found["own_signer"] for one in found["executables"])
    assert [[bool(trial["error"]) for trial in search["trials"]] for search in found["tuning"]] == [[False, True]]
    assert command("--json", "inspect", f"{run_directory}/1/")["step"] == 1
    assert command("inspect", run_directory, "--step", 1, "--json")["step"] == 1
    assert contents(run_directory) == before


@pytest.mark.parametrize(
    "variable, value, cause",
    [
        ("PERFKIT_SIGNING_KEY", "another", "signed with another key"),
        ("XLA_FLAGS", "--xla_cpu_enable_fast_math=true", "xla_cpu_enable_fast_math is new"),
        ("PERFKIT_CACHE", "0", "PERFKIT_CACHE is off"),
    ],
)
def test_inspect_says_why_an_executable_would_not_load(command, run_directory, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    assert not any(one["would_load"] for one in command("inspect", run_directory, "--json")["executables"])
    assert cause in command("inspect", run_directory)


def test_inspect_makes_no_key_and_reads_released_and_plain_checkpoints(command, tmp_path, monkeypatch):
    monkeypatch.delenv("PERFKIT_SIGNING_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    with ocp.CheckpointManager(tmp_path / "plain") as manager:
        manager.save(3, args=ocp.args.StandardSave({"w": np.ones((2, 3), np.float32)}))
    assert command("inspect", tmp_path / "plain", "--json")["weights"]["bytes"] == 24
    assert command("inspect", tmp_path / "plain/3/default", "--json")["weights"]["bytes"] == 24
    assert "format_1_step" in command("inspect", DATA / "format-1")
    for directory in tmp_path / "plain", DATA / "format-1":
        command("report", directory, "-o", tmp_path / "page.html")
        assert "records no starts" in (tmp_path / "page.html").read_text()
    assert not (tmp_path / "config").exists()


def test_names_stay_text_in_the_terminal(command, run_directory):
    text = command("inspect", run_directory)
    assert r"<script>alert(1)</script>[bold]\x1b[2J" in text and "\x1b" not in text


def cut(path):
    path.write_bytes(path.read_bytes()[:20])


DAMAGE = {
    "does not exist": shutil.rmtree,
    "no Orbax checkpoint": lambda run: [shutil.rmtree(run / "2"), (run / "3").mkdir(), (run / "notes").touch()],
    "not a directory": lambda run: [shutil.rmtree(run), run.touch()],
    "only a half-written": lambda run: (run / "2").rename(run / "2.orbax-checkpoint-tmp"),
    "half-written checkpoint (2)": lambda run: cut(run / "2/_CHECKPOINT_METADATA"),
    "JSONDecodeError": lambda run: cut(run / "2/state/_METADATA"),
    "missing or cut short": lambda run: [cut(file) for file in run.glob("2/state/**/d/*")],
    "no item named": lambda run: shutil.rmtree(run / "2/state"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_directory_gets_one_line(command, run_directory, tmp_path, cause):
    shutil.rmtree(run_directory / "1")
    DAMAGE[cause](run_directory)
    out = tmp_path / "out"
    for words in ["inspect", run_directory], ["report", run_directory, "-o", out], ["strip", run_directory, out]:
        assert cause in command(*words, status=1) and not out.exists()


def test_damaged_executables_and_unfinished_steps_do_not_hide_the_weights(command, run_directory, tmp_path):
    (run_directory / "3.orbax-checkpoint-tmp").mkdir()
    shutil.rmtree(run_directory / "2/perfkit/ocdbt.process_0")
    found = command("inspect", run_directory, "--json")
    assert (found["step"], found["unfinished"], len(found["faults"])) == (2, ["3.orbax-checkpoint-tmp"], 1)
    assert len(command("strip", run_directory, tmp_path / "out", "--json")["faults"]) == 1
    assert "no step 9" in command("inspect", run_directory, "--step", 9, status=1)


def test_inspect_lists_the_step_folders_that_an_interrupted_copy_left(command, run_directory):
    for name in "3", "4/perfkit", "2026/logs":
        (run_directory / name).mkdir(parents=True)
    found = command("inspect", run_directory, "--json")
    assert (found["steps"], found["unfinished"]) == ([1, 2], ["3", "4"])


@pytest.mark.parametrize("source, destination, steps", [("", "out", [1, 2]), ("2", "out", [2]), ("2", "out/2", [2])])
def test_a_stripped_copy_restores_for_a_stranger(
    command, run_directory, tmp_path, monkeypatch, source, destination, steps
):
    before = contents(run_directory)
    assert command("strip", run_directory / source, tmp_path / destination, "--json")["steps"] == steps
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "a stranger's")
    found = command("inspect", tmp_path / "out", "--json")
    assert (found["executables"], found["starts"], len(found["tuning"])) == ([], [], 1)
    with perfkit.Checkpointer(tmp_path / "out") as copy, perfkit.Checkpointer(run_directory, trust=True) as original:
        assert_same(copy.restore(nnx_state), original.restore(nnx_state), rtol=0)
        assert (copy.all_steps(), copy.extra()) == (steps, {"seen": 1})
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert set(manager.restore(2, args=ocp.args.Composite(perfkit=ocp.args.PyTreeRestore())).perfkit) == {
            "format",
            "records",
        }
    assert contents(run_directory) == before


def test_a_renamed_step_is_copied_as_it_is_and_a_link_is_followed(command, run_directory, tmp_path):
    (run_directory / "latest").symlink_to("2")
    assert command("inspect", run_directory / "latest", "--json")["step"] == 2
    shutil.copytree(run_directory / "2", tmp_path / "gpt_2")
    command("strip", tmp_path / "gpt_2", tmp_path / "out")
    assert command("inspect", tmp_path / "out", "--json")["step"] is None and (tmp_path / "out/state").is_dir()
    assert not any(b"/tmp" in data or b"pytest" in data for data in contents(tmp_path / "out").values())
    shutil.rmtree(tmp_path / "gpt_2/perfkit")
    assert "perfkit is missing" in command("inspect", tmp_path / "gpt_2")


def test_strip_finds_executables_under_any_name(command, tmp_path):
    perfkit.compile(abs)(1.0)
    items = {"state": {"w": np.ones(2)}, "compiled": perfkit.export_cache(), "other": {"x": np.ones(2)}}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}))
    assert command("strip", tmp_path / "run", tmp_path / "out", "--json")["executables_removed"] == 1
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert set(manager.restore(0).keys()) == {"state", "other"}


def test_records_are_still_found_under_another_name_after_strip(command, tmp_path):
    perfkit.autotune(lambda x, by=1: x * by / by, hyperparams={"by": [1, 2]})(np.ones(2))
    perfkit.compile(abs)(1.0)
    items = {"state": {"w": np.ones(2)}, "compiled": perfkit.export_cache()}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}))
    command("strip", tmp_path / "run", tmp_path / "out")
    assert "No tuned settings" not in command("inspect", tmp_path / "out")


def test_strip_overwrites_nothing_and_leaves_nothing_behind(command, run_directory, tmp_path):
    assert "already exists" in command("strip", run_directory, run_directory, status=1)
    assert "is inside" in command("strip", run_directory, run_directory / "copy", status=1)
    (run_directory / "2/secret").symlink_to(__file__)
    assert "is a link" in command("strip", run_directory, tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [run_directory]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_report_plots_both_starts_and_is_self_contained(command, run_directory, tmp_path):
    found = command("report", run_directory, "-o", tmp_path / "page.html", "--json")
    (entry,) = [entry for entry in found["starts"] if entry["function"] == "examples.nnx_step"]
    assert [start["source"] for start in entry["starts"]] == ["compiled", "checkpoint"]
    assert entry["memory"]["arguments"] >= entry["memory"]["reused"] > 0 and entry["plan"]["budget"] == 10**9
    page = Page((tmp_path / "page.html").read_text())
    assert "rect" in page.tags and "script" not in page.tags and page.attributes.isdisjoint({"src", "href"})
    for text in "<script>alert(1)</script>", "from checkpoint", "temporaries", "1 GB", "failed":
        assert text in page.text
    assert "cannot be written" in command("report", run_directory, "-o", tmp_path, status=1)
    assert "inside a checkpoint" in command(
        "report", run_directory, "-o", run_directory / "2/state/_METADATA", status=1
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_markup_as_text(command, run_directory, tmp_path):
    command("report", run_directory, "-o", tmp_path / "page.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "dump-dom", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    words = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert "<script>alert(1)</script>" in page.text and "script" not in page.tags and "rect" in page.tags


def test_figures_that_make_no_sense_are_dropped(command, tmp_path):
    start = {"time": 1e18, "source": 3, "seconds": {"compile": "long", "<b>": 1, "load": float("nan")}}
    starts = {"a": 1, "b": {"starts": [None, start], "memory": {"arguments": -5, "outputs": 2}, "plan": {"remat": 1}}}
    records = {"r": {"pins": {"k": 1}, "remat": {"b": []}, "trials": {"x": {"seconds": 0, "std": float("nan")}}}}
    data = json.dumps({"format": 1, "records": records, "starts": starts}).encode()
    item = {"format": np.array([1], np.uint8), "records": np.frombuffer(data, np.uint8)}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.Composite(state=ocp.args.PyTreeSave({"w": 1}), perfkit=ocp.args.PyTreeSave(item)))
    found = command("report", tmp_path / "run", "-o", tmp_path / "page.html", "--json")
    json.dumps(found, allow_nan=False)
    assert [start["seconds"] for entry in found["starts"] for start in entry["starts"]] == [{"<b>": 1}]
