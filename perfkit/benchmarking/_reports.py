"""How the results of benchmarks and of the profiler print.

Each is a `Report`: a dictionary that is ready for `json.dumps`, and that shows as tables in a terminal or a notebook.
"""

from collections.abc import Mapping
from typing import Any

from perfkit._tables import Report, Table
from perfkit._text import duration, size

_TIMES = {
    "lowering": "trace and lower",
    "compilation": "compile",
    "first_execution": "first run",
    "cold_total": "cold start in all",
    "warm_median": "warm run, median",
}
_SIZES = {
    "argument_size_in_bytes": "arguments",
    "output_size_in_bytes": "outputs",
    "alias_size_in_bytes": "outputs that reuse arguments",
    "temp_size_in_bytes": "temporaries",
    "peak_memory_in_bytes": "peak memory",
}


class Benchmark(Report):
    """The timings, memory and costs of one function."""

    def _tables(self) -> list[Table]:
        return [Table(_title(self), (), list(_column(self).items()))]


class Comparison(Report):
    """Two benchmarks of one function at different precisions, with the lower one's gains and errors."""

    def _tables(self) -> list[Table]:
        gains = next(name for name in self if "_vs_" in name)
        low, high = gains.split("_vs_")
        wide = _column(self[high])
        narrow = _column(self[low])
        side_by_side = [(label, wide[label], narrow[label]) for label in wide]
        figures = {**self[gains], **self["accuracy"]}
        differences = [(name.replace("_", " "), _format_figure(name, value)) for name, value in figures.items()]
        return [
            Table(_title(self[high]), ("", high, low), side_by_side),
            Table(f"{low} against {high}", (), differences),
        ]


class Profile(Report):
    """What a `CompilationProfiler` has counted, and its advice."""

    def _tables(self) -> list[Table]:
        summary = self["summary"]
        shapes = self["shape_analysis"]
        totals = [
            ("compiles", summary["total_compilations"]),
            ("time compiling", duration(summary["total_compile_time_s"])),
            ("calls that compiled", summary["cache_misses"]),
            ("calls that did not", f"{summary['cache_hits']:,} ({summary['cache_hit_rate']:.1%})"),
            ("distinct shapes", shapes["unique_shape_patterns"]),
        ]
        slowest = [(duration(seconds), signature) for signature, seconds in self["expensive_compilations"]]
        commonest = [(f"{calls:,}", " ".join(map(str, pattern))) for pattern, calls in shapes["most_common_shapes"]]
        tables = [
            Table("Compilation profile", (), totals),
            Table("Longest compiles", ("time", "call"), slowest),
            Table("Commonest shapes", ("calls", "shapes"), commonest),
            Table("Recommendations", (), [(advice,) for advice in self["recommendations"]]),
        ]
        return [table for table in tables if table.rows]


def _column(report: Mapping[str, Any]) -> dict[str, str]:
    """One benchmark's figures as text, by their labels."""
    seconds = report["timings_s"]
    column = {label: duration(seconds[name]) for name, label in _TIMES.items()}
    column["warm run, 10% to 90%"] = f"{duration(seconds['warm_p10'])} to {duration(seconds['warm_p90'])}"
    for name, label in _SIZES.items():
        column[label] = size(report["memory_bytes"][name])
    flops = report["cost_analysis"].get("flops", -1)
    column["floating-point operations"] = f"{flops:.4g}" if flops >= 0 else "unknown"
    return column


def _title(report: Mapping[str, Any]) -> str:
    return f"{report['function']} on {report['backend']}, JAX {report['jax']}, {report['iterations']} runs"


def _format_figure(name: str, value: float | None) -> str:
    if value is None or "bytes" in name:
        return size(value)
    if isinstance(value, int):
        return f"{value:,}"
    if "error" in name:
        return f"{value:.3g}"
    return f"{value:.3g}x"
