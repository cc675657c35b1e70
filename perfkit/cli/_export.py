"""`perfkit export`: write a step's weights as a safetensors file."""

import argparse
from collections.abc import Mapping
from typing import Any

from perfkit import _text
from perfkit._tables import Table
from perfkit.checkpoint import local_path
from perfkit.weights import export_step, local_file


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Write the file, and summarise it as JSON."""
    file = local_file(arguments.file, "FILE")
    return export_step(local_path(arguments.directory), file, arguments.step, arguments.at)


def tables(result: Mapping[str, Any]) -> list[Table]:
    """Lay out the result of `run` for a terminal."""
    rows = [
        ("from", result["source"]),
        ("tensors", result["tensors"]),
        ("size", _text.size(result["bytes"])),
        ("parts", _text.listed(result["parts"], 10)),
    ]
    return [Table(f"Wrote {result['file']}", (), rows)]
