"""A grid of coloured, labelled cells: what nearly every figure is made of."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from xml.sax.saxutils import escape

from cutegemm.lab.draw.svg import INK, MUTED, RULE, Panel, captioned, fill, text_width

_SIZE = 10
_LINE = 11


@dataclass(frozen=True)
class Cell:
    """`text` may have several lines. A `marked` cell gets a heavy outline."""

    text: str = ""
    colour: int | None = None
    marked: bool = False


def grid(
    rows: Sequence[Sequence[Cell]],
    *,
    title: str = "",
    caption: Sequence[str] = (),
    row_labels: Sequence[object] | None = None,
    column_labels: Sequence[object] | None = None,
    merge: bool = False,
    cell_size: tuple[int, int] | None = None,
) -> Panel:
    """Draw rows of cells, numbered from 0 unless labels are given; `()` gives none.

    `merge` joins equal neighbours in a row into one wide cell. Cells fit their text by default.
    """
    if not rows or not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("a grid needs at least one cell, and rows of equal length")
    runs = [_runs(row, merge) for row in rows]
    width, height = cell_size or _fitted([run for row in runs for run in row])
    down = [str(label) for label in (range(len(rows)) if row_labels is None else row_labels)]
    across = [
        str(label) for label in (range(len(rows[0])) if column_labels is None else column_labels)
    ]
    left = max((text_width(label, _SIZE) + 6 for label in down), default=0)
    top = 14 if across else 0

    # One path for each colour and one text for each line keep the file small.
    boxes: dict[str, str] = defaultdict(str)
    lines: dict[int, list[tuple[int, str]]] = defaultdict(list)
    marks = ""
    for index, row in enumerate(runs):
        x, y = left, top + index * height
        for cell, span in row:
            box = f"M{x} {y}h{span * width}v{height}h-{span * width}z"
            boxes[fill(cell.colour)] += box
            marks += box if cell.marked else ""
            parts = cell.text.splitlines()
            baseline = y + (height - _LINE * len(parts)) // 2 + _LINE - 2
            for number, part in enumerate(parts):
                lines[baseline + number * _LINE].append((x + span * width // 2, part))
            x += span * width

    body = f'<g stroke="{RULE}" stroke-width=".5">\n'
    body += "".join(f'<path fill="{colour}" d="{d}"/>\n' for colour, d in boxes.items()) + "</g>"
    if marks:
        body += f'<path fill="none" stroke="{INK}" stroke-width="2" d="{marks}"/>\n'
    body += f'<g font-size="{_SIZE}" text-anchor="middle">\n'
    body += "".join(_line(y, parts) for y, parts in lines.items())
    body += f'<g fill="{MUTED}">'
    if across:
        step = _label_step(max(text_width(label, _SIZE) for label in across) + 3, width)
        centres = [(left + i * width + width // 2, label) for i, label in enumerate(across)]
        body += _line(top - 4, centres[::step])
    body += '<g text-anchor="end">'
    for index, label in list(enumerate(down))[:: _label_step(_LINE, height)]:
        body += _line(top + index * height + height // 2 + 4, [(left - 5, label)])
    body += "</g></g></g>"
    panel = Panel(left + width * len(rows[0]), top + height * len(rows), body)
    return captioned(panel, title, *caption)


def _runs(row: Sequence[Cell], merge: bool) -> list[tuple[Cell, int]]:
    if merge:
        return [(cell, len(list(equals))) for cell, equals in groupby(row)]
    return [(cell, 1) for cell in row]


def _fitted(runs: list[tuple[Cell, int]]) -> tuple[int, int]:
    widths = [
        -(-(text_width(line, _SIZE) + 7) // span)
        for cell, span in runs
        for line in cell.text.splitlines()
    ]
    line_count = max(1, *(len(cell.text.splitlines()) for cell, _ in runs))
    narrowest = 12 if any(span > 1 for _, span in runs) else 20
    return max([narrowest, *widths]), line_count * _LINE + 5


def _label_step(needed: int, available: int) -> int:
    """Label every cell, or every second, fourth... so that labels do not overlap."""
    return 1 << (-(-needed // available) - 1).bit_length()


def _line(y: int, parts: list[tuple[int, str]]) -> str:
    (x, first), *rest = parts
    spans = "".join(f'<tspan x="{x}">{escape(words)}</tspan>' for x, words in rest)
    return f'<text x="{x}" y="{y}">{escape(first)}{spans}</text>\n'
