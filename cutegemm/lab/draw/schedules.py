"""Figures of when things happen: a pipeline's timeline, and the order of a GEMM's tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cutegemm.lab.draw.cells import Cell, grid
from cutegemm.lab.draw.svg import MUTED, RULE, Panel, captioned, fill, text, text_width

_LANE = 28
_BAR = 22


@dataclass(frozen=True)
class Span:
    """Something that lasts from `start` to `end`, in any unit of time."""

    start: float
    end: float
    text: str = ""
    colour: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end:
            raise ValueError(f"a span needs 0 <= start < end, not {self.start} and {self.end}")


def timeline(
    lanes: Mapping[str, Sequence[Span]],
    *,
    title: str = "",
    axis: str = "time",
    width: int = 680,
    end: float | None = None,
) -> Panel:
    """A row of bars for each lane. Give two timelines the same `end` to draw them to one scale."""
    end = end or max(span.end for spans in lanes.values() for span in spans)
    left = max(80, *(text_width(name, 11) + 8 for name in lanes))
    body = ""
    for index, (name, spans) in enumerate(lanes.items()):
        y = index * _LANE
        body += text(left - 8, y + 15, name, anchor="end")
        for span in spans:
            x0, x1 = (left + round(width * moment / end) for moment in (span.start, span.end))
            body += (
                f'<rect x="{x0}" y="{y}" width="{x1 - x0}" height="{_BAR}" rx="3" '
                f'fill="{fill(span.colour)}" stroke="{RULE}"/>'
            )
            if span.text and text_width(span.text, 10) <= x1 - x0:
                body += text((x0 + x1) // 2, y + 15, span.text, 10, "middle")
    y = len(lanes) * _LANE + 2
    body += f'<path d="M{left} {y}h{width}m-6 -3l6 3l-6 3" fill="none" stroke="{MUTED}"/>'
    body += text(left + width, y + 15, axis, anchor="end", colour=MUTED)
    return captioned(Panel(left + width, y + 18, body), title)


def tile_order(order: Sequence[tuple[int, int]], *, wave: int, title: str = "") -> Panel:
    """Number the tiles (m, n) in the order taken, with a colour for each wave of `wave` tiles."""
    if len(set(order)) != len(order):
        raise ValueError("the order takes some tile twice")
    height, width = (max(tile[mode] for tile in order) + 1 for mode in (0, 1))
    rows = [[Cell()] * width for _ in range(height)]
    for position, (m, n) in enumerate(order):
        rows[m][n] = Cell(str(position), position // wave)
    of_a, of_b = (len({tile[mode] for tile in order[:wave]}) for mode in (0, 1))
    return grid(rows, title=title, caption=[f"first wave reads {of_a} strips of A, {of_b} of B"])
