"""Parsing the command line and printing the outcome.

The command `NAME` lives in `perfkit.cli._NAME`, which is imported only to run it. That module's `run(arguments)` does
the work and returns JSON, which `--json` prints. Otherwise its `tables(result)` lays that out for a terminal.
"""

import argparse
import importlib
import json
import logging
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from perfkit import _tables, _text
from perfkit._version import __version__
from perfkit.errors import PerfkitError

_DIRECTORY = "a checkpoint directory, or one step of it"
_EXIT_CODES = "The exit status is 0 on success, 1 on failure, and 2 for a wrong command line."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `perfkit` command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    # A job may be training on this accelerator, and Orbax narrates its work.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        command = importlib.import_module(f"perfkit.cli._{arguments.command}")
        result = command.run(arguments)
        if "json" in arguments:
            _print(json.dumps(result, indent=2))
        else:
            _print(_tables.as_text(command.tables(result)))
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PerfkitError, OSError, ValueError) as error:
        print(f"perfkit {arguments.command}: {_text.printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if not result.get("ok", True):
        return 1
    return 0


class _PrintableParser(argparse.ArgumentParser):
    """A parser whose errors repeat no control characters from the command line."""

    def error(self, message: str) -> NoReturn:
        super().error(_text.printable(message))


def _size(text: str) -> int:
    count = _text.parse_size(text)
    if not count < math.inf:  # Also true of NaN.
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GiB")
    return int(count)


def _days(text: str) -> float:
    try:
        days = float(text)
    except ValueError:
        days = math.nan
    if not 0 <= days < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return days


def _parser() -> argparse.ArgumentParser:
    shared = _PrintableParser(add_help=False)
    shared.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON instead of tables")

    def command(group: Any, name: str, text: str) -> argparse.ArgumentParser:
        return group.add_parser(name, parents=[shared], help=text, description=f"{text[0].upper()}{text[1:]}.")

    parser = _PrintableParser(
        prog="perfkit", parents=[shared], description="Look into checkpoints and the cache.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"perfkit {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    command(commands, "doctor", "check this installation, with a real save and resume")

    inspect = command(commands, "inspect", "show what a checkpoint holds, and whether its executables would load here")
    report = command(commands, "report", "write a page with plots of a run's time, its profile, memory and tuning")
    export = command(commands, "export", "write a step's weights as a safetensors file")
    for reader in inspect, report, export:
        reader.add_argument("directory", metavar="DIRECTORY", help=_DIRECTORY)
        reader.add_argument("--step", type=int, help="the step to read (default: the latest)")
    export.add_argument("file", metavar="FILE", help="the file to write or replace")
    export.add_argument("--at", metavar="PATH", help="only this part, such as 0 for the model of (model, optimizer)")
    inspect.add_argument("--verify", action="store_true", help="read all of its weights, and check them")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")

    strip = command(commands, "strip", "copy a checkpoint without its executables, for publishing")
    strip.add_argument("source", metavar="SOURCE", help=_DIRECTORY)
    strip.add_argument("destination", metavar="DESTINATION", help="a new or empty directory")
    strip.add_argument("--step", type=int, help="copy only this step (default: all)")

    cache = command(commands, "cache", "look at the disk cache, or shrink it")
    actions = cache.add_subparsers(dest="action", metavar="ACTION", required=True)
    command(actions, "stats", "show where it is and how full")
    command(actions, "list", "list its executables, the most recently used first")
    prune = command(actions, "prune", "delete the least recently used executables")
    prune.add_argument("--max-bytes", type=_size, metavar="SIZE", help="what may stay (default: the cache's cap)")
    prune.add_argument(
        "--older-than", type=_days, metavar="DAYS", help="also delete what has not been used for so long"
    )
    command(actions, "clear", "delete every executable and tuning record, and nothing that perfkit did not write")
    return parser


def _print(text: str) -> None:
    """Print text, even to a terminal whose encoding lacks some of its characters."""
    encoding = sys.stdout.encoding or "ascii"
    if not encoding.lower().startswith("utf"):
        text = text.replace("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-")
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
