"""`perfkit strip`: copy a checkpoint without its executables, for publishing."""

import argparse
from collections.abc import Mapping
from typing import Any

from perfkit._tables import Table
from perfkit.checkpoint import local_path, strip_checkpoint


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Make the copy, and summarise it as JSON."""
    return strip_checkpoint(local_path(arguments.source), local_path(arguments.destination), arguments.step)


def tables(result: Mapping[str, Any]) -> list[Table]:
    """Lay out the result of `run` for a terminal."""
    rows = [
        ("steps", ", ".join(map(str, result["steps"])) or "one, without a number"),
        ("executables removed", result["executables_removed"]),
        ("tuning records kept", result["records_kept"]),
        *[("fault", fault) for fault in result["faults"]],
    ]
    return [Table(f"Wrote {result['destination']}", (), rows)]
