"""Progress of a memory or tuning search, drawn with rich on standard error. Internal to perfkit.

Nothing shows under `PERFKIT_PROGRESS=0`, within `silenced()`, or on any rank of a job but the first.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any

import jax

from perfkit._text import parse_switch, printable

__all__: list[str] = []

_is_silenced = contextvars.ContextVar("is silenced", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Keep every `Progress` that is made within this block from printing."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def is_quiet() -> bool:
    """Whether no progress is to be shown, even in a terminal."""
    is_off = parse_switch(os.environ.get("PERFKIT_PROGRESS", "")) is False
    return is_off or _is_silenced.get() or _is_other_rank()


class Progress:
    """The progress bar, messages and result table of one search.

    The bar shows only in a terminal, and the messages and the table in logs too. No text is read as rich's markup.
    """

    def __init__(self, title: str, total: int) -> None:
        from rich.console import Console  # Imported late: a resumed run searches nothing, and need not wait.

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=is_quiet())
        self._title = title
        self._total = total
        self._bar: Any = None

    @contextlib.contextmanager
    def shown(self) -> Iterator["Progress"]:
        """Show the bar for the length of a `with` block."""
        from rich import progress

        if not self._console.is_terminal or self._console.quiet:
            yield self
            return
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        )
        # Only `advance` redraws it, since a refreshing thread would disturb the timings.
        self._bar = progress.Progress(
            *columns, console=self._console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        with self._bar:
            self._bar.add_task(printable(self._title), total=self._total)
            self._bar.refresh()
            yield self

    def advance(self, amount: float = 1) -> None:
        """Move the bar on by `amount` of its total."""
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], advance=amount, refresh=True)

    def say(self, text: str) -> None:
        """Print one line under the search's title."""
        self._console.print(printable(f"{self._title}: {text}"), soft_wrap=True)

    def table(self, header: list[str], rows: list[list[str]]) -> None:
        """Print a table under the search's title."""
        from rich import box
        from rich.table import Table

        table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(printable, row))
        self._console.print(printable(f"{self._title}:"), table)


def _is_other_rank() -> bool:
    return jax.distributed.is_initialized() and jax.process_index() != 0
