import pytest

import processes

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path, tmp_path_factory):
    (tmp_path / "factor.h").write_text("#define FACTOR 2\n")

    def start(place, **variables):
        empty = tmp_path_factory.mktemp("empty")
        variables = {"HEADERS": tmp_path, "PERFKIT_CACHE_DIR": empty, **variables}
        return processes.start("native_step.py", tmp_path / "run", place, **variables)

    return start


def outcome(process):
    seen = processes.finish(process)
    return seen["x"], seen["source"], seen["traced"]


@pytest.mark.parametrize("place", ["module", "step"])
def test_a_step_resumes_with_no_compiler_until_a_header_changes(train, tmp_path, place):
    assert outcome(train(place)) == (2, "compiled", True)
    assert outcome(train(place, PATH="")) == (4, "checkpoint", False)
    assert outcome(train(place, PATH="")) == (8, "checkpoint", False)
    (tmp_path / "factor.h").write_text("#define FACTOR 3\n")
    assert outcome(train(place)) == (24, "compiled", True)


def test_another_signers_kernel_runs_only_with_trust(train):
    outcome(train("step"))
    stranger = {"PATH": "", "PERFKIT_SIGNING_KEY": "someone else"}
    assert "no C++ compiler" in processes.wait(train("step", **stranger))[1]
    assert outcome(train("step", TRUST="1", **stranger)) == (4, "checkpoint", False)


def test_an_executable_whose_kernel_was_evicted_is_made_again(train, tmp_path, cache_dir):
    outcome(train("step", PERFKIT_CACHE_DIR=cache_dir))
    (tmp_path / "run").rename(tmp_path / "first")
    assert outcome(train("step", PERFKIT_CACHE_DIR=cache_dir, PATH="")) == (2, "disk", False)
    (tmp_path / "run").rename(tmp_path / "second")
    (library,) = (blob for blob in cache_dir.glob("blobs/*") if blob.read_bytes().startswith(b"\x7fELF"))
    library.unlink()
    assert outcome(train("step", PERFKIT_CACHE_DIR=cache_dir))[::2] == (2, True)
