"""Bar charts for `perfkit report`. A chart's labels are HTML, so they wrap and can be searched. Its bars are SVG."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perfkit._tables import escaped

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
_COLOURS = "#0072b2 #e69f00 #009e73 #d55e00 #56b4e9 #cc79a7 #f0e442 #8c8c8c #6a3d9a #8c510a #c7c7c7".split()
CHART_STYLE = """
.chart { display: grid; grid-template-columns: minmax(7em, 2fr) 4fr minmax(8em, 1fr); gap: .35em .8em;
  align-items: center; margin: .6em 0 }
.chart svg { width: 100%; height: 1.3em; display: block }
.chart small { display: block }
.legend span { margin-right: 1.2em; display: inline-block }
.legend svg { width: .8em; height: .8em; margin-right: .35em }
"""


class Bar(NamedTuple):
    """One row of a chart."""

    label: str
    parts: Mapping[str, float]  # Stacked from left to right.
    total: str
    note: str = ""
    depth: int = 0  # In a tree.


def chart(bars: Sequence[Bar], order: Sequence[str], figures: Mapping[str, str] | None = None) -> str:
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


def _chart_row(bar: Bar, colours: Mapping[str, str], longest: float) -> str:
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
    indent = f' style="padding-left:{1.2 * bar.depth:g}em"' if bar.depth else ""
    return f"<div{indent}>{label}</div>{picture}<div>{escaped(bar.total)}</div>"
