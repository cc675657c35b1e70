"""Train the GPT recipe, stop, and resume in a new process whose disk cache is empty. Compares the two starts."""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table


def run(scratch: Path, name: str, steps: int, key: str, recipe_options: list[str]) -> dict[str, Any]:
    print(f"\n== {name} run, up to step {steps}", flush=True)
    report = scratch / f"{name}.json"
    recipe = [sys.executable, str(Path(__file__).with_name("gpt_nnx.py")), *recipe_options]
    options = ["--directory", str(scratch / "run"), "--steps", str(steps), "--report", str(report)]
    environment = {**os.environ, "PERFKIT_CACHE_DIR": str(scratch / f"{name} cache"), "PERFKIT_SIGNING_KEY": key}
    if status := subprocess.run([*recipe, *options], env=environment, check=False).returncode:
        sys.exit(status)
    return json.loads(report.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to gpt_nnx.py.")
    parser.add_argument("--steps", type=int, default=300, help="steps in each of the two runs (default: 300)")
    args, recipe_options = parser.parse_known_args()
    key = secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as scratch:
        cold = run(Path(scratch), "cold", args.steps, key, recipe_options)
        resumed = run(Path(scratch), "resumed", 2 * args.steps, key, recipe_options)
    rows = {
        "time to first step": lambda report: f"{report['first_step_seconds']:.2f} s",
        "executable": lambda report: report["source"],
        "traced": lambda report: "yes" if report["traced"] else "no",
        "steps": lambda report: f"{report['first']} to {report['last']}",
        "last loss": lambda report: f"{report['losses'][-1]:.3f}",
    }
    table = Table("", "cold", "resumed")
    for name, cell in rows.items():
        table.add_row(name, cell(cold), cell(resumed))
    print()
    Console().print(table)
    print(
        f"The resumed run took its first step {cold['first_step_seconds'] / resumed['first_step_seconds']:.1f}x sooner."
    )


if __name__ == "__main__":
    main()
