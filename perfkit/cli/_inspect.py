"""`perfkit inspect`: what a checkpoint holds, and whether its executables would load here.

`perfkit.checkpoint.survey_run` reads the checkpoint. This file makes the tables, some of which `perfkit report` uses.
"""

import argparse
from collections import Counter
from collections.abc import Mapping
from typing import Any

from perfkit._tables import Table
from perfkit._text import duration, size
from perfkit.checkpoint import local_path, survey_run
from perfkit.cli._cache import describe_target

_MAX_LISTED = 8
_LEDGER_WORDS = {
    "training": "training",
    "compiling": "compiling",
    "saving": "saving",
    "lost": "on lost steps",
    "data_wait": "waiting for data",
    "restoring": "starting",
}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Survey the checkpoint, as JSON."""
    return survey_run(local_path(arguments.directory), arguments.step, reads_data=arguments.verify)


def tables(found: Mapping[str, Any]) -> list[Table]:
    """Lay out the result of `run` for a terminal."""
    largest = sorted(found["weights"]["arrays"], key=lambda array: -array["bytes"])[:_MAX_LISTED]
    arrays = [(array["path"], f"{array['dtype']}{array['shape']}", size(array["bytes"])) for array in largest]
    return [
        overview(found),
        Table("Largest arrays", ("path", "type", "size"), arrays),
        *executables(found),
        _tuned_settings(found["tuning"]),
    ]


def overview(found: Mapping[str, Any]) -> Table:
    """The table of a survey's steps, weights, signers and faults."""
    rows = []
    if found["step"] is None:
        title = f"The step in {found['directory']}"
    else:
        title = f"Step {found['step']} of {found['directory']}"
        rows.append(("steps", _list_steps(found["steps"])))
    rows += [("half-written", name) for name in found["unfinished"]]
    weights = found["weights"]
    dtypes = ", ".join(f"{size(count)} {dtype}" for dtype, count in weights["bytes_by_dtype"].items())
    rows.append(("weights", f"{len(weights['arrays']):,} arrays, {weights['elements']:,} elements, {dtypes}"))
    if found["ledger"] is not None:
        parts = ledger_parts(found["ledger"])
        rows.append(("time", ", ".join(f"{duration(seconds)} {name}" for name, seconds in parts.items() if seconds)))
    rows += _verification(found["verified"])
    signers = dict.fromkeys(executable["signer"] for executable in found["executables"] if executable["signer"])
    for signer in signers:
        whose = "this" if signer == found["own_signer"] else "not this"
        rows.append(("signer", f"{signer} ({whose} machine's key)"))
    rows += [("fault", fault) for fault in found["faults"]]
    return Table(title, (), rows)


def ledger_parts(ledger: Mapping[str, float]) -> dict[str, float]:
    """A ledger's seconds, under the words that people read."""
    return {words: ledger[field] for field, words in _LEDGER_WORDS.items()}


def executables(found: Mapping[str, Any]) -> list[Table]:
    """A table for each artifact in a survey."""
    listed = found["executables"]
    if not listed:
        return [Table("No executables", (), [])]
    results = []
    for number, executable in enumerate(listed, 1):
        kind = executable.get("kind", "executable").capitalize()
        function = executable["function"] or "unreadable"
        results.append(Table(f"{kind} ({number} of {len(listed)}): {function}", (), _rows(executable)))
    return results


def describe_policies(remat: Mapping[str, str]) -> str:
    """Count the blocks that have each remat policy, as "COUNT x POLICY"."""
    return ", ".join(f"{count} x {policy}" for policy, count in Counter(remat.values()).items())


def _tuned_settings(searches: list[Mapping[str, Any]]) -> Table:
    rows = []
    for search in searches:
        summary = f"{len(search['trials'])} tried"
        times = [trial["seconds"] for trial in search["trials"] if trial["chosen"] and trial["seconds"]]
        if times:
            summary = f"{duration(times[0])}, {summary}"
        rows.append((search["function"], search["call"], search["winner"] or "as it is", summary))
    title = "Tuned settings" if rows else "No tuned settings"
    return Table(title, ("function", "call", "chosen", "time"), rows)


def _list_steps(steps: list[int]) -> str:
    names = [str(step) for step in steps]
    if len(names) <= _MAX_LISTED:
        return ", ".join(names)
    shown = [*names[:2], "...", *names[-5:]]
    return f"{', '.join(shown)} ({len(names)} in all)"


def _verification(verified: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    if verified is None:
        return []
    if not verified["has_checksums"]:
        return [("data", "can be read, but has no checksums to prove it unchanged")]
    with_nan = verified["arrays_with_nan"]
    rows = [("data", "matches its checksums")]
    if with_nan:
        rows.append(("NaN", f"in {len(with_nan):,} of the arrays, such as {with_nan[0]}"))
    return rows


def _rows(executable: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("loads here", "yes" if executable["would_load"] else "no")]
    rows += [("because", obstacle) for obstacle in executable["obstacles"]]
    if executable["function"] is None:
        return rows
    rows += [("if set", f"{name}={value}") for name, value in executable["needs_settings"].items()]
    rows += [
        ("target", describe_target(executable["target"])),
        ("size", size(executable["bytes"])),
    ]
    if executable["kind"] != "executable":
        return rows
    rows.append(("memory", f"{size(executable['memory_bytes'])} on each device"))
    if executable["skips_tracing"]:
        rows.append(("skips", "tracing and compiling"))
    else:
        rows.append(("skips", "compiling, but not tracing"))
    if executable["remat"]:
        rows.append(("remat", describe_policies(executable["remat"])))
    return rows
