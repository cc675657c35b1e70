"""The report as text."""

import statistics
import textwrap
from typing import Any

WIDTH = 120
OUTPUT_LINES = 20


def render(report: dict[str, Any]) -> str:
    rows = report["rows"]
    failed = [name for name, row in rows.items() if row["status"] == "failed"]
    lines = []
    for name in failed:
        if rows[name]["output"]:
            lines += ["", f"The end of the output of {name}:"]
            lines += [f"  {line}" for line in rows[name]["output"].splitlines()[-OUTPUT_LINES:]]

    lines += ["", heading(report), ""]
    name_width = max(map(len, rows))
    for name, row in rows.items():
        start = f"{name:{name_width}}  {row['status']:7} {row['seconds']:4.0f} s  "
        wrapped = textwrap.fill(details(row), WIDTH, initial_indent=start, subsequent_indent=" " * len(start))
        lines.append(wrapped or start.rstrip())
    if failed:
        lines += ["", f"To repeat what failed: --only {' '.join(failed)}"]
    return "\n".join(lines)


def heading(report: dict[str, Any]) -> str:
    device = report["device"]
    if not device:
        return "JAX has not started on any device."
    text = f"{device['name']} ({device['backend']}), JAX {device['jax']}, {report['seconds']:.0f} s."
    if device["backend"] == "cpu":
        text += " JAX sees no GPU or TPU, so the sizes are small and the times mean little."
    return text


def details(row: dict[str, Any]) -> str:
    figures = [f"{name}={shown(name, value)}" for name, value in row["figures"].items() if value is not None]
    errors = [f"{c['name']}={shown('', c['value'])}" for c in row["checks"] if c["name"].endswith("_error")]
    return "; ".join(filter(None, [row["reason"], " ".join([*figures, *errors])]))


def shown(name: str, value: Any) -> str:
    if isinstance(value, list) and name.endswith("_ms"):
        return shown(name, statistics.median(value))
    if isinstance(value, list):
        return ",".join(shown(name, item) for item in value)
    if isinstance(value, dict):
        return ",".join(f"{key}:{shown(name, item)}" for key, item in value.items())
    if isinstance(value, int | float) and name.endswith("_bytes"):
        return f"{shown('', value / 1e6)}MB"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
