import shlex
import subprocess
import sys

import pytest

from manual import PAGES, ROOT, blocks, program
from processes import start, wait

pytestmark = pytest.mark.slow

ELSEWHERE = ("README.md", "tour.md", "ahead.md")  # tests/ahead runs the last, which needs libtpu.


def printed(page, folder):
    out, err = wait(process := start(program(page, folder), cwd=folder))
    assert process.returncode == 0, err[-3000:]
    return out, err


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in ELSEWHERE], ids=lambda page: page.name
)
def test_a_pages_examples_run_without_a_warning(page, tmp_path):
    assert "Traceback" not in printed(page, tmp_path)[1]


def test_the_readmes_example_resumes_and_the_commands_read_its_checkpoint(tmp_path):
    assert [printed(ROOT / "README.md", tmp_path) for _ in range(2)] == [("compiled\n", ""), ("checkpoint\n", "")]
    for line in blocks(ROOT / "docs/command.md", "sh")[0].splitlines():
        done = subprocess.run([sys.executable, "-m", *shlex.split(line)], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stderr)


def test_the_tour_prints_what_it_says(tmp_path):
    first, second = (printed(ROOT / "docs/tour.md", tmp_path)[0].splitlines() for _ in range(2))
    assert (first[0], second[0]) == ("compiled", "checkpoint")
    assert f"# {first[1]}\n" in (ROOT / "docs/tour.md").read_text()
    assert first[2] == second[2]
