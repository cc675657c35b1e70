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
    """One row of a chart."""

    label: str
    parts: Mapping[str, float]  # Stacked from left to right.
    total: str
    note: str = ""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Write the page. Returns its path and the survey that it shows, as JSON."""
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
    """Lay out the result of `run` for a terminal."""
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
    """The chart and figures of one function's starts."""
    phases: list[str] = []
    for start in entry["starts"]:
        phases += [phase for phase in start["seconds"] if phase not in phases]
    bars = []
    rows = []
    for start in entry["starts"]:
        when = datetime.datetime.fromtimestamp(min(start["time"], _LATEST_TIME), datetime.UTC)
        source = start["source"]
        if source != "compiled":
            source = f"from {source}"
        seconds = start["seconds"]
        label = f"{when:%Y-%m-%d %H:%M} UTC, {source}"
        bars.append(_Bar(label, seconds, duration(sum(seconds.values())), start["reason"]))
        cells = {phase: duration(spent) for phase, spent in seconds.items()}
        rows.append([source, *(cells.get(phase, "") for phase in phases)])
    table = as_html([Table("", ["", *phases], rows)])
    figures = f"<details><summary>Figures</summary>{table}</details>"
    return f"<h3>{escaped(entry['function'])}</h3>{_chart(bars, _PHASES)}{figures}"


def _memory(found: Mapping[str, Any]) -> str:
    """The charts of the saved state's size, and of each function's memory."""
    weights = found["weights"]
    by_dtype = {dtype: size(count) for dtype, count in weights["bytes_by_dtype"].items()}
    bar = _Bar("the saved state", weights["bytes_by_dtype"], size(weights["bytes"]))
    parts = [_chart([bar], (), by_dtype)]
    measured = [entry for entry in found["starts"] if entry["memory"]]
    parts += [_measured_memory(entry) for entry in measured]
    measured_functions = [entry["function"] for entry in measured]
    for executable in found["executables"]:  # A manifest has the total and the plan, at least.
        total = executable.get("memory_bytes")
        if total and executable["function"] not in measured_functions:
            bar = _Bar("on each device", {"in all": total}, size(total))
            parts.append(f"<h3>{escaped(executable['function'])}</h3>{_chart([bar], ())}{_plan(executable)}")
    return "".join(parts)


def _measured_memory(entry: Mapping[str, Any]) -> str:
    memory = entry["memory"]
    plan = entry["plan"] or {}
    sizes = {
        "arguments": memory.get("arguments", 0),
        "new outputs": max(memory.get("outputs", 0) - memory.get("reused", 0), 0),
        "temporaries": memory.get("temporaries", 0),
    }
    bars = [_Bar("on each device", sizes, size(sum(sizes.values())))]
    if plan.get("budget"):
        bars.append(_Bar("allowed", {"budget": plan["budget"]}, size(plan["budget"])))
    figures = {name: size(count) for name, count in sizes.items()}
    return f"<h3>{escaped(entry['function'])}</h3>{_chart(bars, _MEMORY, figures)}{_plan(plan)}"


def _plan(plan: Mapping[str, Any]) -> str:
    text = ""
    remat = plan.get("remat")
    if remat:
        blocks = as_html([Table("", ("block", "policy"), list(remat.items()))])
        text += f"<details><summary>Remat plan: {escaped(describe_policies(remat))}</summary>{blocks}</details>"
    settings = plan.get("hyperparams")
    if settings:
        text += as_html([Table("Compiled with", (), list(settings.items()))])
    return text


def _search(search: Mapping[str, Any]) -> str:
    """The chart of one search's trials."""
    bars = [_trial_bar(trial) for trial in search["trials"][:_MAX_TRIALS]]
    text = (
        f"<h3>{escaped(search['function'])}</h3>"
        f"<p>For {escaped(search['call'])}. Chosen: {escaped(search['winner'] or 'as it is')}</p>"
        f"{_chart(bars, ('chosen', 'tried'))}"
    )
    left_out = len(search["trials"]) - len(bars)
    if left_out:
        text += f"<p>And {left_out} slower or failed ones.</p>"
    return text


def _trial_bar(trial: Mapping[str, Any]) -> _Bar:
    label = trial["candidate"] or "as it is"
    seconds = trial["seconds"]
    if seconds is None:
        return _Bar(label, {}, "failed", trial["error"])
    total = duration(seconds)
    if trial["std"] and seconds:
        total += f" ± {trial['std'] / seconds:.0%}"
    part = "chosen" if trial["chosen"] else "tried"
    return _Bar(label, {part: seconds}, total)


def _chart(bars: Sequence[_Bar], order: Sequence[str], figures: Mapping[str, str] | None = None) -> str:
    """A bar chart with its legend. `order` fixes each part's colour, and `figures` go beside the legend's names."""
    present: list[str] = []
    for bar in bars:
        present += [name for name, value in bar.parts.items() if value > 0]
    names = list(dict.fromkeys([*order, *present]))
    colours = {name: _COLOURS[min(number, len(_COLOURS) - 1)] for number, name in enumerate(names)}
    longest = max((sum(bar.parts.values()) for bar in bars), default=0) or 1
    rows = "".join(_chart_row(bar, colours, longest) for bar in bars)
    if figures is None:
        figures = {}
    legend = "".join(
        f'<span><svg><rect width="100%" height="100%" fill="{colours[name]}"/></svg>'
        f"{escaped(name)} {escaped(figures.get(name, ''))}</span>"
        for name in names
        if name in present
    )
    return f'<div class="chart">{rows}</div><p class="legend">{legend}</p>'


def _chart_row(bar: _Bar, colours: Mapping[str, str], longest: float) -> str:
    shapes = []
    left = 0.0
    for name, colour in colours.items():
        width = 100 * bar.parts.get(name, 0) / longest
        if width > 0:
            shapes.append(
                f'<rect x="{left:.3f}%" width="{width:.3f}%" height="100%" fill="{colour}">'
                f"<title>{escaped(name)}</title></rect>"
            )
            left += width
    label = escaped(bar.label)
    if bar.note:
        label += f"<small>{escaped(bar.note)}</small>"
    picture = f'<svg role="img" aria-label="{escaped(bar.total)}">{"".join(shapes)}</svg>'
    return f"<div>{label}</div>{picture}<div>{escaped(bar.total)}</div>"
