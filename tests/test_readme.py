import re
from pathlib import Path

from processes import start, wait


def test_the_readmes_example_resumes_from_its_checkpoint(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (program := tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    assert [wait(start(program, cwd=tmp_path)) for _ in range(2)] == [("compiled\n", ""), ("checkpoint\n", "")]
