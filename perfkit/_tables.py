"""Tables as plain text for terminals, and as HTML for notebooks and reports. No cell is ever read as markup."""

import html
import io
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from perfkit._text import printable

_WIDTH_IN_FILES = 100_000  # No wrapping, so that logs can be searched.


class Table(NamedTuple):
    """A table with a title. Its cells are shown by `str`."""

    title: str
    header: Sequence[str]  # Empty for none.
    rows: Sequence[Sequence[object]]


def as_text(tables: Iterable[Table]) -> str:
    """Lay the tables out one below the other, wrapped to the terminal's width if there is a terminal."""
    from rich import box, console, table, text  # Imported late: a resumed run shows no table, and need not wait.

    width = _WIDTH_IN_FILES
    if sys.stdout and sys.stdout.isatty():
        width = shutil.get_terminal_size().columns
    file = io.StringIO()
    page = console.Console(file=file, width=width, color_system=None, force_jupyter=False)
    for title, header, rows in tables:
        page.print(text.Text(printable(title)), soft_wrap=True)
        if rows:
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=bool(header))
            names = header if header else [""] * len(rows[0])
            for name in names:
                grid.add_column(text.Text(printable(name)), overflow="fold")
            for row in rows:
                grid.add_row(*(text.Text(printable(str(cell))) for cell in row))
            page.print(grid)
        page.print()
    lines = [line.rstrip() for line in file.getvalue().split("\n")]
    return "\n".join(lines).rstrip("\n")


def escaped(value: object) -> str:
    """`value` as text that is safe to put into HTML."""
    return html.escape(printable(str(value)))


def as_html(tables: Iterable[Table]) -> str:
    """The tables as a fragment of HTML."""
    parts = []
    for title, header, rows in tables:
        # The classes keep a notebook from taking what is between dollar signs for TeX.
        parts.append('<table class="tex2jax_ignore mathjax_ignore">')
        parts.append(f'<caption style="text-align:left">{escaped(title)}</caption>')
        if header:
            parts.append(_html_row("th", header))
        parts.extend(_html_row("td", row) for row in rows)
        parts.append("</table>")
    return "".join(parts)


def _html_row(tag: str, cells: Sequence[object]) -> str:
    content = "".join(f'<{tag} style="text-align:left">{escaped(cell)}</{tag}>' for cell in cells)
    return f"<tr>{content}</tr>"


class Report(dict[str, Any]):
    """A dictionary for `json.dumps`, which prints as tables in a terminal and in a notebook."""

    def _tables(self) -> list[Table]:
        """The tables to show. Each subclass defines them."""
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self._tables())

    def _repr_html_(self) -> str:
        return as_html(self._tables())
