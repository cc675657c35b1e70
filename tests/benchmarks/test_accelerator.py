import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from manual import ROOT

SCRIPT = ROOT / "benchmarks/accelerator.py"


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    return importlib.import_module("accelerator")


def mock(accelerator, name, function=None, **options):
    return accelerator.Part(name, f"mock_parts:{function or name}", **options)


def test_a_part_that_goes_wrong_is_one_failed_row(accelerator, tmp_path, monkeypatch, cache_dir, capsys):
    names = ["device", "aborts", "exits", "raises", "checks_nothing", "is_wrong_and_skips", "skips", "reads_the_output"]
    parts = [mock(accelerator, name) for name in names]
    parts += [mock(accelerator, "tpu", "passes", backends=("tpu",))]
    parts += [mock(accelerator, "extra", "passes", package="absent_package")]
    output = tmp_path / "new/report.json"
    monkeypatch.setattr(accelerator, "PARTS", parts)
    monkeypatch.setattr(accelerator.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["accelerator.py", "--output", str(output)])
    monkeypatch.setenv("REPORT", str(output))
    assert accelerator.main() == 1

    rows = json.loads(output.read_text(), parse_constant=pytest.fail)["rows"]
    assert {name: (row["status"], row["reason"].partition(" (")[0]) for name, row in rows.items()} == {
        "device": ("passed", ""),
        "aborts": ("failed", "it died of signal 6"),
        "exits": ("failed", "it exited abruptly, with status 0"),
        "raises": ("failed", "RuntimeError: this needs absent from aborts, which did not get that far"),
        "checks_nothing": ("failed", "it checked nothing"),
        "is_wrong_and_skips": ("failed", "nan_error is nan, expected at most 1"),
        "skips": ("skipped", "no device"),
        "reads_the_output": ("passed", ""),
        "tpu": ("skipped", "it is for tpu, and the backend is cuda"),
        "extra": ("skipped", "absent_package is not installed"),
    }
    figures = rows["aborts"]["figures"]
    assert figures["step_ms"] == [1, 2, 9]
    assert figures["cache"] != str(cache_dir) and not Path(figures["cache"]).parent.exists()
    midway = json.loads(rows["reads_the_output"]["figures"]["report"])
    assert not midway["finished"]
    assert [midway["rows"][name]["status"] for name in ("skips", "tpu")] == ["skipped", "pending"]
    table = capsys.readouterr().out
    assert "Mock 100" in table and "last words" in table and "step_ms=2 " in table


@pytest.mark.slow
def test_a_hang_leaves_the_reserved_time_and_no_process(accelerator, tmp_path):
    parts = [
        mock(accelerator, "device"),
        mock(accelerator, "hangs", seconds=10_000),
        mock(accelerator, "postponed", "passes"),
        mock(accelerator, "reserved", "passes", reserved=425),  # It leaves the first two 3.6 of the 40 seconds.
    ]
    rows = accelerator.runner.run(parts, tmp_path / "report.json", seconds=40)["rows"]
    assert [row["status"] for row in rows.values()] == ["passed", "failed", "passed", "passed"]
    assert "stopped after" in rows["hangs"]["reason"] and "in hangs" in rows["hangs"]["output"]
    state = Path(f"/proc/{rows['hangs']['figures']['child']}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_without_a_device_or_time_no_part_passes(accelerator, tmp_path):
    parts = [mock(accelerator, "device", "absent", reserved=1), mock(accelerator, "passes", reserved=1)]
    for seconds, reason in (480, "AttributeError"), (1e-6, "no time left"):
        rows = accelerator.runner.run(parts, tmp_path / "report.json", seconds)["rows"]
        assert [row["status"] for row in rows.values()] == ["failed", "skipped"]
        assert reason in rows["device"]["reason"]


def test_only_takes_groups_and_adds_what_they_need(accelerator):
    names = [part.name for part in accelerator.select(["gpt2.torch", "start"])]
    assert names == ["device", "start.cold", "start.resume", "gpt2.stock", "gpt2.torch"]


def test_the_manual_describes_every_row(accelerator):
    page = (ROOT / "docs/accelerators.md").read_text()
    assert [part.name for part in accelerator.PARTS if f"`{part.name}`" not in page] == []


def test_the_parent_does_not_import_jax():
    code = "import accelerator, sys; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=SCRIPT.parent, check=True)


@pytest.mark.slow
def test_every_part_runs_on_the_cpu(accelerator, tmp_path, cache_dir):
    names = [part.name for part in accelerator.PARTS if part.package != "torch"]
    command = [sys.executable, SCRIPT, "--seconds", "3000", "--only", *names]  # A busy machine must not fail it.
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads((tmp_path / "runs/accelerator.json").read_text())
    rows = report["rows"]
    assert report["finished"] and list(rows) == names
    skipped = {name for name, row in rows.items() if row["status"] != "passed"}
    assert skipped - {"native"} == {"budget.peak", "offload", "attention.cudnn", "attention.pallas", "tests"}
    assert all(rows[name]["checks"] for name in ("budget.peak", "offload", "attention.pallas"))
    assert rows["native"]["status"] == "passed" or "compiler" in rows["native"]["reason"]
    assert rows["tests"]["figures"]["skipped"] > 0
    assert not list(cache_dir.iterdir())
