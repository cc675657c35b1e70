"""`perfkit report`: one HTML page with charts of a run's time, a step's profile, start-up time, memory and tuning.

The page loads nothing and runs no script.
"""

import argparse
import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perfkit._compat import orbax
from perfkit._tables import Table, as_html, escaped
from perfkit._text import duration, flops, size
from perfkit.checkpoint import local_path, survey_run
from perfkit.cli import _inspect
from perfkit.cli._charts import CHART_STYLE, Bar, chart
from perfkit.cli._inspect import describe_policies, ledger_parts

_PHASES = "compile trace load tune lower restore initialise fingerprint store agree lookup".split()
_MEMORY = ("arguments", "new outputs", "temporaries", "budget")
_OUTSIDE_THE_PASSES = ("optimizer", "communication", "other", "idle")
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
        "The run's time": _ledger(found["ledger"]),
        "Profile": _profiles(found["profiles"]),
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
        f"<title>{title}</title><style>{_STYLE}{CHART_STYLE}</style></head>\n<body><h1>{title}</h1>"
        + as_html([_inspect.overview(found)])
        + "".join(f"\n<h2>{heading}</h2>{body}" for heading, body in sections.items())
        + "</body></html>\n"
    )


def _ledger(ledger: Mapping[str, Any] | None) -> str:
    """The chart of what the run's time has gone to, over all its starts."""
    if ledger is None:
        return "<p>This checkpoint has no ledger.</p>"
    parts = ledger_parts(ledger)
    total = sum(parts.values()) or 1
    figures = {name: f"{duration(seconds)} ({seconds / total:.0%})" for name, seconds in parts.items()}
    note = f"{ledger['lost_steps']:,} steps were run again" if ledger["lost_steps"] else ""
    return chart([Bar("over all starts", parts, duration(sum(parts.values())), note)], list(parts), figures)


def _profiles(profiles: Mapping[str, Any]) -> str:
    if not profiles:
        return "<p>No step was profiled. Call perfkit.profile before a save.</p>"
    return "".join(_profile(function, profile) for function, profile in profiles.items())


def _profile(function: str, profile: Mapping[str, Any]) -> str:
    """The tree of one step's time by module, and the advice."""
    bars = []
    rows = []
    for path, row in profile["modules"].items():
        seconds = row["seconds"]
        parts = {"forward": seconds - row["backward_seconds"], "backward": row["backward_seconds"]}
        if path in _OUTSIDE_THE_PASSES:
            parts = {"outside the model": seconds}
        total = f"{duration(seconds)}, {seconds / profile['seconds']:.0%}"
        bars.append(Bar(path.rpartition(".")[2], parts, total, depth=path.count(".")))
        rows.append([path, duration(seconds), flops(row["flops"]), size(row["activation_bytes"])])
    table = as_html([Table("", ["", "time", "work", "activations"], rows)])
    return (
        f"<h3>{escaped(function)}: {duration(profile['seconds'])} on {escaped(profile['device'])}</h3>"
        + chart(bars, ("forward", "backward", "outside the model"))
        + f"<details><summary>Figures</summary>{table}</details>"
        + "".join(f"<p>{escaped(advice)}</p>" for advice in profile["advice"])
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
        bars.append(Bar(label, seconds, duration(sum(seconds.values())), start["reason"]))
        cells = {phase: duration(spent) for phase, spent in seconds.items()}
        rows.append([source, *(cells.get(phase, "") for phase in phases)])
    table = as_html([Table("", ["", *phases], rows)])
    figures = f"<details><summary>Figures</summary>{table}</details>"
    return f"<h3>{escaped(entry['function'])}</h3>{chart(bars, _PHASES)}{figures}"


def _memory(found: Mapping[str, Any]) -> str:
    """The charts of the saved state's size, and of each function's memory."""
    weights = found["weights"]
    by_dtype = {dtype: size(count) for dtype, count in weights["bytes_by_dtype"].items()}
    bar = Bar("the saved state", weights["bytes_by_dtype"], size(weights["bytes"]))
    parts = [chart([bar], (), by_dtype)]
    measured = [entry for entry in found["starts"] if entry["memory"]]
    parts += [_measured_memory(entry) for entry in measured]
    measured_functions = [entry["function"] for entry in measured]
    for executable in found["executables"]:  # A manifest has the total and the plan, at least.
        total = executable.get("memory_bytes")
        if total and executable["function"] not in measured_functions:
            bar = Bar("on each device", {"in all": total}, size(total))
            parts.append(f"<h3>{escaped(executable['function'])}</h3>{chart([bar], ())}{_plan(executable)}")
    return "".join(parts)


def _measured_memory(entry: Mapping[str, Any]) -> str:
    memory = entry["memory"]
    plan = entry["plan"] or {}
    sizes = {
        "arguments": memory.get("arguments", 0),
        "new outputs": max(memory.get("outputs", 0) - memory.get("reused", 0), 0),
        "temporaries": memory.get("temporaries", 0),
    }
    bars = [Bar("on each device", sizes, size(sum(sizes.values())))]
    if plan.get("budget"):
        bars.append(Bar("allowed", {"budget": plan["budget"]}, size(plan["budget"])))
    figures = {name: size(count) for name, count in sizes.items()}
    return f"<h3>{escaped(entry['function'])}</h3>{chart(bars, _MEMORY, figures)}{_plan(plan)}"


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
        f"{chart(bars, ('chosen', 'tried'))}"
    )
    left_out = len(search["trials"]) - len(bars)
    if left_out:
        text += f"<p>And {left_out} slower or failed ones.</p>"
    return text


def _trial_bar(trial: Mapping[str, Any]) -> Bar:
    label = trial["candidate"] or "as it is"
    seconds = trial["seconds"]
    if seconds is None:
        return Bar(label, {}, "failed", trial["error"])
    total = duration(seconds)
    if trial["std"] and seconds:
        total += f" ± {trial['std'] / seconds:.0%}"
    part = "chosen" if trial["chosen"] else "tried"
    return Bar(label, {part: seconds}, total)
