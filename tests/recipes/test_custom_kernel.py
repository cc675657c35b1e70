import json
import shutil

import pytest

import processes


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_it_matches_jax_and_resumes_with_no_cache_and_no_compiler(tmp_path):
    def run(**variables):
        options = "--directory", tmp_path / "run", "--steps", 30, "--report", tmp_path / "report"
        process = processes.start(processes.TESTS.parent / "recipes" / "custom_kernel.py", *options, **variables)
        err = processes.wait(process)[1]
        assert process.returncode == 0, err[-3000:]
        return json.loads((tmp_path / "report").read_text())

    first, second = run(), run(PATH="", PERFKIT_CACHE_DIR=tmp_path / "empty")
    assert (first["source"], second["source"], second["traced"]) == ("compiled", "checkpoint", False)
    assert first["tile"] == second["tile"] and max(first["error"], second["error"]) < 1e-5
    assert second["losses"][-1] < first["losses"][-1] < first["losses"][0]
