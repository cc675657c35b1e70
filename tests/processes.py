"""Running a program in a new interpreter, as a restarted job is."""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def start(program, *args, cwd=None, prefix=(), **variables):
    """`program` is a file in `programs/`, or any path. A variable that is None is unset."""
    search_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    return subprocess.Popen(
        [*prefix, sys.executable, str(TESTS / "programs" / program), *map(str, args)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def wait(process, timeout=600):
    try:
        return process.communicate(timeout=timeout)
    finally:
        process.kill()


def finish(process, timeout=600):
    """The JSON on the program's last line, and its standard error."""
    out, err = wait(process, timeout)
    assert process.returncode == 0, err[-3000:]
    return {**json.loads(out.splitlines()[-1]), "stderr": err}


def run(program, *args, **options):
    return finish(start(program, *args, **options))
