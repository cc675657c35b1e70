"""`perfkit report`: one HTML page with charts of start-up time, memory and tuning.

The page loads nothing and runs no script. A chart's labels are HTML, so they wrap and can be searched. Its bars are
SVG.
"""

import argparse
import datetime
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from perfkit._compat import orbax
from perfkit._tables import Table, as_html, escaped
from perfkit._text import duration, size
from perfkit.checkpoint import local_path, survey_run
from perfkit.cli import _inspect
from perfkit.cli._inspect import describe_policies

_PHASES = "compile trace load tune lower restore initialise fingerprint store agree lookup".split()
_MEMORY = ("arguments", "new outputs", "temporaries", "budget")
_MAX_TRIALS = 40
_LATEST_TIME = 2**33
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #8886; margin-top: 1.8em }
h3, caption { font-size: 1em; font-weight: 600; margin: 1.2em 0 .3em }
table { border-collapse: collapse; margin-bottom: 1em; min-width: 50% }
td, th { padding: .15em 1.2em .15em 0; vertical-align: top; min-width: 5em }
small { opacity: .75 }
"""

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
_COLOURS = "#0072b2 #e69f00 #009e73 #d55e00 #56b4e9 #cc79a7 #f0e442 #8c8c8c #6a3d9a #8c510a #c7c7c7".split()
_CHART_STYLE = """
.chart { display: grid; grid-template-columns: minmax(7em, 2fr) 4fr minmax(5em, 1fr); gap: .35em .8em;
  align-items: center; margin: .6em 0 }
.chart svg { width: 100%; height: 1.3em; display: block }
.chart small { display: block }
.legend span { margin-right: 1.2em; display: inline-block }
.legend svg { width: .8em; height: .8em; margin-right: .35em }
"""


class _Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # Stacked from left to right.
    total: str
    note: str = ""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    found = survey_run(local_path(arguments.directory), arguments.step)
    output = Path(os.path.expanduser(arguments.output)).absolute()
    if any((folder / orbax.STEP_METADATA).exists() for folder in output.resolve().parents):
        raise ValueError(f"{output} is inside a checkpoint. Name a file outside it.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_page(found), encoding="utf-8")
    except OSError as error:
        raise OSError(f"{output} cannot be written: {error.strerror}.") from error
    return {"output": str(output), **found}


def tables(result: Mapping[str, Any]) -> list[Table]:
    return [Table(f"Wrote {result['output']}", (), [])]


def _page(found: Mapping[str, Any]) -> str:
    sections = {
        "Start-up time": "".join(map(_starts, found["starts"])) or "<p>This checkpoint records no starts.</p>",
        "Memory": _memory(found),
        "Tuning": "".join(map(_search, found["tuning"])) or "<p>Nothing was tuned.</p>",
        "Executables": as_html(_inspect.executables(found)),
    }
    title = escaped(f"perfkit report: {Path(found['directory']).name}")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}{_CHART_STYLE}</style></head>\n<body><h1>{title}</h1>"
        + as_html([_inspect.overview(found)])
        + "".join(f"\n<h2>{heading}</h2>{body}" for heading, body in sections.items())
        + "</body></html>\n"
    )


def _starts(entry: Mapping[str, Any]) -> str:
    bars, rows = [], []
    phases = list(dict.fromkeys(phase for start in entry["starts"] for phase in start["seconds"]))
    for start in entry["starts"]:
        when = datetime.datetime.fromtimestamp(min(start["time"], _LATEST_TIME), datetime.UTC)
        source = start["source"] if start["source"] == "compiled" else f"from {start['source']}"
        label, seconds = f"{when:%Y-%m-%d %H:%M} UTC, {source}", start["seconds"]
        bars.append(_Bar(label, seconds, duration(sum(seconds.values())), start["reason"]))
        rows.append([source, *(duration(seconds[phase]) if phase in seconds else "" for phase in phases)])
    figures = f"<details><summary>Figures</summary>{as_html([Table('', ['', *phases], rows)])}</details>"
    return f"<h3>{escaped(entry['function'])}</h3>{_chart(bars, _PHASES)}{figures}"


def _memory(found: Mapping[str, Any]) -> str:
    weights = found["weights"]
    by_dtype = {dtype: size(count) for dtype, count in weights["bytes_by_dtype"].items()}
    parts = [_chart([_Bar("the saved state", weights["bytes_by_dtype"], size(weights["bytes"]))], (), by_dtype)]
    measured = [entry for entry in found["starts"] if entry["memory"]]
    for entry in measured:
        memory, plan = entry["memory"], entry["plan"] or {}
        fresh = max(memory.get("outputs", 0) - memory.get("reused", 0), 0)
        sizes = {
            "arguments": memory.get("arguments", 0),
            "new outputs": fresh,
            "temporaries": memory.get("temporaries", 0),
        }
        bars = [_Bar("on each device", sizes, size(sum(sizes.values())))]
        bars += [_Bar("allowed", {"budget": plan["budget"]}, size(plan["budget"]))] if plan.get("budget") else []
        parts.append(f"<h3>{escaped(entry['function'])}</h3>")
        parts.append(_chart(bars, _MEMORY, {name: size(count) for name, count in sizes.items()}) + _plan(plan))
    for one in found["executables"]:  # A manifest has the total and the plan, at least.
        if one.get("memory_bytes") and all(entry["function"] != one["function"] for entry in measured):
            bar = _Bar("on each device", {"in all": one["memory_bytes"]}, size(one["memory_bytes"]))
            parts.append(f"<h3>{escaped(one['function'])}</h3>{_chart([bar], ())}{_plan(one)}")
    return "".join(parts)


def _plan(plan: Mapping[str, Any]) -> str:
    text = ""
    if remat := plan.get("remat"):
        blocks = as_html([Table("", ("block", "policy"), list(remat.items()))])
        text += f"<details><summary>Remat plan: {escaped(describe_policies(remat))}</summary>{blocks}</details>"
    if settings := plan.get("hyperparams"):
        text += as_html([Table("Compiled with", (), list(settings.items()))])
    return text


def _search(search: Mapping[str, Any]) -> str:
    bars = []
    for trial in search["trials"][:_MAX_TRIALS]:
        label, seconds = trial["candidate"] or "as it is", trial["seconds"]
        if seconds is None:
            bars.append(_Bar(label, {}, "failed", trial["error"]))
        else:
            part = "chosen" if trial["chosen"] else "tried"
            spread = f" ± {trial['std'] / seconds:.0%}" if trial["std"] and seconds else ""
            bars.append(_Bar(label, {part: seconds}, duration(seconds) + spread))
    rest = len(search["trials"]) - len(bars)
    return (
        f"<h3>{escaped(search['function'])}</h3>"
        f"<p>For {escaped(search['call'])}. Chosen: {escaped(search['winner'] or 'as it is')}</p>"
        f"{_chart(bars, ('chosen', 'tried'))}{f'<p>And {rest} slower or failed ones.</p>' if rest else ''}"
    )


def _chart(bars: Sequence[_Bar], order: Sequence[str], describe: Mapping[str, str] | None = None) -> str:
    """`order` fixes each part's colour. With `describe`, the legend gives a figure beside each name."""
    present = dict.fromkeys(name for bar in bars for name, value in bar.parts.items() if value > 0)
    names = list(dict.fromkeys([*order, *present]))
    colours = {name: _COLOURS[min(number, len(_COLOURS) - 1)] for number, name in enumerate(names)}
    longest = max((sum(bar.parts.values()) for bar in bars), default=0) or 1
    rows = []
    for bar in bars:
        shapes, left = [], 0.0
        for name in names:
            if (width := 100 * bar.parts.get(name, 0) / longest) > 0:
                shapes.append(
                    f'<rect x="{left:.3f}%" width="{width:.3f}%" height="100%" fill="{colours[name]}">'
                    f"<title>{escaped(name)}</title></rect>"
                )
                left += width
        note = f"<small>{escaped(bar.note)}</small>" if bar.note else ""
        picture = f'<svg role="img" aria-label="{escaped(bar.total)}">{"".join(shapes)}</svg>'
        rows.append(f"<div>{escaped(bar.label)}{note}</div>{picture}<div>{escaped(bar.total)}</div>")
    legend = "".join(
        f'<span><svg><rect width="100%" height="100%" fill="{colours[name]}"/></svg>'
        f"{escaped(name)} {escaped((describe or {}).get(name, ''))}</span>"
        for name in names
        if name in present
    )
    return f'<div class="chart">{"".join(rows)}</div><p class="legend">{legend}</p>'
