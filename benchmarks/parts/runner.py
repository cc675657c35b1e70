"""Runs each part in a process of its own, by a deadline. It imports only the standard library."""

import contextlib
import datetime
import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parts.row import ROOT, new_row, write_json

SECONDS = 480
# Shares of the whole run.
CLOSING = 0.025  # For stopping the last part and removing the scratch folder.
SHORTEST_TRY = 0.03  # In less, a part would hardly get past its imports.
GRACE_SECONDS = 2
OUTPUT_BYTES = 8000


@dataclass(frozen=True)
class Part:
    """One row of the table. Its times are those for a run of `SECONDS`.

    Attributes:
        name: `group` or `group.member`. The members of a group share a perfkit cache.
        function: `module:name` of a function that takes a `Row`.
        seconds: When its process is stopped.
        reserved: The seconds that earlier parts must leave for it.
        needs: An earlier part whose figures or files it reads.
        backends: Where it applies. None is everywhere.
        package: An optional package without which it is skipped.
    """

    name: str
    function: str
    seconds: float = 45
    reserved: float = 0
    needs: str = ""
    backends: tuple[str, ...] | None = None
    package: str = ""

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def run(parts: Sequence[Part], output: Path, seconds: float = SECONDS) -> dict[str, Any]:
    """The report, which is also in `output` after every part. The first part must describe the device."""
    began = time.monotonic()
    scale = seconds / SECONDS
    report: dict[str, Any] = {
        "format": 1,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seconds": 0.0,
        "finished": False,
        "device": {},
        "rows": {part.name: new_row("pending") for part in parts},
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    write_json(output, report)

    with tempfile.TemporaryDirectory(prefix="perfkit-", ignore_cleanup_errors=True) as scratch:
        variables = environment(Path(scratch))
        waiting = list(parts)
        while waiting:
            part = waiting.pop(0)
            left = seconds * (1 - CLOSING) - (time.monotonic() - began)
            reserved = scale * sum(later.reserved for later in waiting if not skip_reason(later, report["device"]))
            # A part with a reserve of its own keeps it, even if stopping the one before took a moment.
            allowed = max(left - reserved, min(left, scale * part.reserved))

            if part is not parts[0] and not report["device"]:
                row = new_row("skipped", "JAX has not started on any device")
            elif reason := skip_reason(part, report["device"]):
                row = new_row("skipped", reason)
            elif allowed >= seconds * SHORTEST_TRY:
                row = run_part(part, min(scale * part.seconds, allowed), Path(scratch), variables, report)
            elif reserved and not part.reserved:
                waiting.append(part)  # It gets what the parts with a reserve leave.
                continue
            else:
                row = new_row("failed", "the run had no time left for it")

            if part is parts[0]:
                report["device"] = row["figures"]
            report["rows"][part.name] = row
            report["seconds"] = time.monotonic() - began
            report["finished"] = not waiting
            write_json(output, report)
            print(f"{part.name}: {row['status']} in {row['seconds']:.0f} s", file=sys.stderr, flush=True)
    return report


def skip_reason(part: Part, device: dict[str, Any]) -> str:
    if device and part.backends is not None and device["backend"] not in part.backends:
        return f"it is for {' or '.join(part.backends)}, and the backend is {device['backend']}"
    if part.package and importlib.util.find_spec(part.package) is None:
        return f"{part.package} is not installed"
    return ""


def environment(scratch: Path) -> dict[str, str]:
    """The caller's, but with this checkout's perfkit at its default settings, and every cache in `scratch`."""
    dropped = ("PERFKIT_", "PYTEST_", "JAX_COMPILATION_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    inherited = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    folders = [ROOT, ROOT / "benchmarks", ROOT / "recipes", *inherited]
    return variables | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)),
        "PERFKIT_SIGNING_KEY": secrets.token_hex(32),
        "TMPDIR": str(scratch),
        "CUDA_CACHE_PATH": str(scratch / "cuda"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }


def run_part(
    part: Part, limit: float, scratch: Path, variables: dict[str, str], report: dict[str, Any]
) -> dict[str, Any]:
    row_file = scratch / f"{part.name}.row.json"
    report_file = scratch / "report.json"
    log_file = scratch / f"{part.name}.log"
    write_json(row_file, new_row("pending"))
    write_json(report_file, report)

    began = time.monotonic()
    # Output goes to a file, because a pipe would stay open for as long as any grandchild lived.
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "parts", part.function, row_file, report_file],
            env=variables | {"PERFKIT_CACHE_DIR": str(scratch / f"{part.group}.cache")},
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        code = process.wait(limit)
    except subprocess.TimeoutExpired:
        code = None
    finally:
        stop(process)

    row = json.loads(row_file.read_text())
    row["seconds"] = time.monotonic() - began
    row["output"] = tail(log_file)
    if code is None:
        row.update(status="failed", reason=f"it was stopped after {limit:.0f} s")
    elif code < 0:
        row.update(status="failed", reason=f"it died of signal {-code} ({signal.strsignal(-code)})")
    elif row["status"] == "pending" or (code and row["status"] != "failed"):
        row.update(status="failed", reason=f"it exited abruptly, with status {code}")
    return row


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a part and its children, which would keep the device. At SIGTERM a part prints where it is."""
    for number in signal.SIGTERM, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot be killed.
            process.wait(GRACE_SECONDS)


def tail(file: Path) -> str:
    with file.open("rb") as log:
        log.seek(max(file.stat().st_size - OUTPUT_BYTES, 0))
        return log.read().decode(errors="replace")
