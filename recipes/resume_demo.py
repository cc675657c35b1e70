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
    process = subprocess.run([*recipe, *options], env=environment, check=False)
    if process.returncode != 0:
        sys.exit(process.returncode)
    return json.loads(report.read_text())


def column(report: dict[str, Any]) -> dict[str, str]:
    """One run's cells in the table, by the name of their row."""
    return {
        "time to first step": f"{report['first_step_seconds']:.2f} s",
        "executable": report["source"],
        "traced": "yes" if report["traced"] else "no",
        "steps": f"{report['first']} to {report['last']}",
        "last loss": f"{report['losses'][-1]:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to gpt_nnx.py.")
    parser.add_argument("--steps", type=int, default=300, help="steps in each of the two runs (default: 300)")
    args, recipe_options = parser.parse_known_args()
    key = secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as scratch:
        cold = run(Path(scratch), "cold", args.steps, key, recipe_options)
        resumed = run(Path(scratch), "resumed", 2 * args.steps, key, recipe_options)
    cold_cells = column(cold)
    resumed_cells = column(resumed)
    table = Table("", "cold", "resumed")
    for name in cold_cells:
        table.add_row(name, cold_cells[name], resumed_cells[name])
    print()
    Console().print(table)
    speedup = cold["first_step_seconds"] / resumed["first_step_seconds"]
    print(f"The resumed run took its first step {speedup:.1f}x sooner.")


if __name__ == "__main__":
    main()
