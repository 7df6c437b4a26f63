"""Panels of SVG, and how they are put together.

The same input gives the same bytes on every machine: coordinates are whole numbers and no font is
measured. A figure brings its own light card, so it reads the same on a light or a dark page.
"""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

INK = "#1f2328"
MUTED = "#59636e"
RULE = "#8c959f"
BLANK = "#f0f2f4"
PALETTE = ("#a8d1f5", "#ffc999", "#aee3ae", "#f7b1b8", "#d3c0f2", "#f5e58c", "#9fe3dc", "#d9c3a9")

_FONT = "Menlo,Consolas,'DejaVu Sans Mono',monospace"
_MARGIN = 14


@dataclass(frozen=True)
class Panel:
    """A rectangle of drawing, with its origin at the top left."""

    width: int
    height: int
    body: str

    def at(self, x: int, y: int) -> str:
        return f'<g transform="translate({x} {y})">{self.body}</g>' if x or y else self.body

    def svg(self) -> str:
        """The text of a whole SVG file."""
        width, height = self.width + 2 * _MARGIN, self.height + 2 * _MARGIN
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{_FONT}" fill="{INK}">\n'
            f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" '
            f'stroke="#d1d9e0"/>\n{self.at(_MARGIN, _MARGIN)}</svg>\n'
        )


def fill(colour: int | None) -> str:
    """Colours are numbered, and repeat after eight. None is the background's grey."""
    return BLANK if colour is None else PALETTE[colour % len(PALETTE)]


def text_width(words: str, size: int) -> int:
    return math.ceil(len(words) * size * 0.61)


def text(
    x: int, y: int, words: str, size: int = 11, anchor: str = "start", colour: str = INK
) -> str:
    style = "" if anchor == "start" else f' text-anchor="{anchor}"'
    style += "" if colour == INK else f' fill="{colour}"'
    return f'<text x="{x}" y="{y}" font-size="{size}"{style}>{escape(words)}</text>\n'


def captioned(panel: Panel, title: str, *lines: str) -> Panel:
    """Put a bold title, and then any lines of smaller text, over a panel."""
    body, width, y = "", panel.width, 0
    if title:
        body += f'<g font-weight="bold">{text(0, 12, title, 13)}</g>'
        width, y = max(width, text_width(title, 13)), 18
    for line in filter(None, lines):
        body += text(0, y + 11, line, colour=MUTED)
        width, y = max(width, text_width(line, 11)), y + 15
    y += 4 if y else 0
    return Panel(width, y + panel.height, body + panel.at(0, y))


def beside(*panels: Panel, gap: int = 28) -> Panel:
    body, x = "", 0
    for panel in panels:
        body += panel.at(x, 0)
        x += panel.width + gap
    return Panel(x - gap, max(panel.height for panel in panels), body)


def above(*panels: Panel, gap: int = 20) -> Panel:
    body, y = "", 0
    for panel in panels:
        body += panel.at(0, y)
        y += panel.height + gap
    return Panel(max(panel.width for panel in panels), y - gap, body)
