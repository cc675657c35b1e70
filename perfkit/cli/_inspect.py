"""`perfkit inspect`."""

import argparse
from collections import Counter
from collections.abc import Mapping
from typing import Any

from perfkit._tables import Table
from perfkit._text import duration, size
from perfkit.checkpoint import local_path, survey_run
from perfkit.cli._cache import describe_target

_MAX_LISTED = 8


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    return survey_run(local_path(arguments.directory), arguments.step, reads_data=arguments.verify)


def tables(found: Mapping[str, Any]) -> list[Table]:
    largest = sorted(found["weights"]["arrays"], key=lambda array: -array["bytes"])[:_MAX_LISTED]
    arrays = [(a["path"], f"{a['dtype']}{a['shape']}", size(a["bytes"])) for a in largest]
    settings = [
        (search["function"], search["call"], search["winner"] or "as it is", _best(search))
        for search in found["tuning"]
    ]
    return [
        overview(found),
        Table("Largest arrays", ("path", "type", "size"), arrays),
        *executables(found),
        Table("Tuned settings" if settings else "No tuned settings", ("function", "call", "chosen", "time"), settings),
    ]


def _best(search: Mapping[str, Any]) -> str:
    times = [trial["seconds"] for trial in search["trials"] if trial["chosen"] and trial["seconds"]]
    return f"{duration(times[0]) + ', ' if times else ''}{len(search['trials'])} tried"


def overview(found: Mapping[str, Any]) -> Table:
    weights, steps = found["weights"], list(map(str, found["steps"]))
    listed = (
        steps if len(steps) <= _MAX_LISTED else [*steps[:2], "...", *steps[-5:-1], f"{steps[-1]} ({len(steps)} in all)"]
    )
    dtypes = ", ".join(f"{size(count)} {dtype}" for dtype, count in weights["bytes_by_dtype"].items())
    signers = dict.fromkeys(executable["signer"] for executable in found["executables"] if executable["signer"])
    rows = [
        ("steps", ", ".join(listed)),
        *[("half-written", name) for name in found["unfinished"]],
        ("weights", f"{len(weights['arrays']):,} arrays, {weights['elements']:,} elements, {dtypes}"),
        *_verification(found["verified"]),
        *[("signer", f"{s} ({'this' if s == found['own_signer'] else 'not this'} machine's key)") for s in signers],
        *[("fault", fault) for fault in found["faults"]],
    ]
    if found["step"] is None:
        return Table(f"The step in {found['directory']}", (), rows[1:])
    return Table(f"Step {found['step']} of {found['directory']}", (), rows)


def _verification(verified: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    if verified is None:
        return []
    if not verified["has_checksums"]:
        return [("data", "can be read, but has no checksums to prove it unchanged")]
    with_nan = verified["arrays_with_nan"]
    rows = [("data", "matches its checksums")]
    return [*rows, ("NaN", f"in {len(with_nan):,} of the arrays, such as {with_nan[0]}")] if with_nan else rows


def executables(found: Mapping[str, Any]) -> list[Table]:
    listed = found["executables"]
    return [
        Table(
            f"{one.get('kind', 'executable').capitalize()} ({number} of {len(listed)}): "
            f"{one['function'] or 'unreadable'}",
            (),
            _rows(one),
        )
        for number, one in enumerate(listed, 1)
    ] or [Table("No executables", (), [])]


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
    rows += [
        ("memory", f"{size(executable['memory_bytes'])} on each device"),
        ("skips", "tracing and compiling" if executable["skips_tracing"] else "compiling, but not tracing"),
    ]
    return [*rows, ("remat", describe_policies(executable["remat"]))] if executable["remat"] else rows


def describe_policies(remat: Mapping[str, str]) -> str:
    return ", ".join(f"{count} x {policy}" for policy, count in Counter(remat.values()).items())
