import json

import pytest

import processes

pytestmark = pytest.mark.slow

RECIPE = processes.TESTS.parent / "recipes" / "fsdp.py"


def run(folder, steps, *options):
    (text := folder / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    report = folder / "report.json"
    small = ("--layers", 1, "--context", 8, "--batch", 8, "--steps", steps)
    process = processes.start(RECIPE, text, "--directory", folder / "run", "--report", report, *small, *options)
    out, err = processes.wait(process)
    assert process.returncode == 0, err[-3000:]
    return {**json.loads(report.read_text()), "out": out}


def test_every_layout_continues_the_one_device_run_and_compiles_once(tmp_path_factory):
    expected = run(tmp_path_factory.mktemp("one"), 12, "--devices", 1)["losses"]
    folder = tmp_path_factory.mktemp("many")
    layouts = [
        ("--strategy", "fsdp"),
        ("--strategy", "data"),
        ("--strategy", "tensor", "--processes", 2),
        ("--strategy", "tensor"),
    ]
    legs = [run(folder, 3 * number, *layout) for number, layout in enumerate(layouts, 1)]
    assert [loss for leg in legs for loss in leg["losses"]] == pytest.approx(expected, rel=1e-3)
    assert [leg["sources"] for leg in legs] == [["compiled"]] * 4
    assert legs[0]["held"] < legs[0]["total"] / 7 and legs[1]["held"] == legs[1]["total"]
    assert "changed from" in legs[1]["out"] and "in 2 processes" in legs[2]["out"]


def test_a_batch_that_does_not_divide_is_one_line(tmp_path):
    process = processes.start(RECIPE, "--directory", tmp_path, "--batch", 6, "--layers", 1, "--width", 32)
    _, err = processes.wait(process)
    assert process.returncode == 1 and err.startswith("error: batch has the shape (6, 65)") and "Traceback" not in err
