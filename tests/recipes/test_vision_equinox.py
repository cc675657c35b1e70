import json

import pytest

import processes

RECIPE = processes.TESTS.parent / "recipes" / "vision_equinox.py"


@pytest.mark.slow
def test_it_learns_within_its_budget_and_resumes_warm(tmp_path):
    def run(steps):
        options = "--depth", 2, "--memory-budget", "10MB", "--directory", tmp_path / "run", "--report", tmp_path / "out"
        process = processes.start(RECIPE, *options, "--steps", steps, PERFKIT_CACHE_DIR=tmp_path / str(steps))
        _, err = processes.wait(process)
        assert process.returncode == 0, err[-3000:]
        return json.loads((tmp_path / "out").read_text()), err

    (cold, searched), (warm, quiet) = run(2), run(150)
    assert cold["memory_bytes"] <= 10e6 and set(cold["remat"].values()) != {"none"} and "Fitting" in searched
    assert (warm["source"], warm["traced"], warm["remat"], quiet) == ("checkpoint", False, cold["remat"], "")
    assert warm["accuracy"] > 0.95
