"""The progress bar of a `Monitor`."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from perfkit.progress import is_quiet

_SHARES = {"data_wait_share": "data", "save_share": "saves", "compile_share": "compiling"}
_LEAST_SHARE = 0.01


class Bar:
    """A line on standard error that is redrawn only when it is told to, and is gone when it is closed."""

    def __init__(self, display: Any, total: int | None) -> None:
        self._display = display
        self._task = display.add_task("", total=total)
        display.start()
        display.console.show_cursor(True)  # A loop that is killed could not bring it back.
        self.close = weakref.finalize(self, display.stop)  # Also at exit, if a loop was left and its iterator kept.

    @classmethod
    def in_terminal(cls, total: int | None) -> "Bar | None":
        """A bar of so many steps, or None where none is to be drawn."""
        if is_quiet() or not (sys.stderr and sys.stderr.isatty()):
            return None
        from rich import console, progress  # Imported late: a job without a terminal need not wait.

        columns = (
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        display = progress.Progress(
            *columns,
            console=console.Console(stderr=True, soft_wrap=True),
            transient=True,
            auto_refresh=False,
            # What the loop prints goes above the bar, unless it is meant for a file.
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )
        return cls(display, total)

    def draw(self, steps: int, metrics: Mapping[str, float]) -> None:
        self._display.update(self._task, completed=steps, description=describe(metrics), refresh=True)


def describe(metrics: Mapping[str, float]) -> str:
    """The figures beside the bar."""
    parts = [f"{metrics['steps_per_second']:.3g} steps/s"]
    if "items_per_second" in metrics:
        parts.append(f"{metrics['items_per_second']:,.0f} items/s")
    if metrics["utilization"]:
        parts.append(f"{metrics['utilization']:.0%} of peak")
    parts += [f"{name} {metrics[key]:.0%}" for key, name in _SHARES.items() if metrics[key] >= _LEAST_SHARE]
    return ", ".join(parts)
