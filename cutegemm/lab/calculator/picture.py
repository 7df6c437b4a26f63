"""An answer as lines of facts and a grid of cells, for a terminal or an SVG file."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from cutegemm.lab import draw
from cutegemm.lab.calculator.expression import Answer
from cutegemm.lab.draw.svg import INK, fill
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import WARP, ThreadMap

MOST_CELLS = 64 * 256  # the accumulator of the widest wgmma
_LINE = 100  # characters in a line of an SVG's caption
_LISTED = 32  # of one thread's elements

Rows = list[list[draw.Cell]]


class TooManyCells(ValueError):
    """The grid is too large to draw whole."""


@dataclass(frozen=True)
class Picture:
    """`window` keeps the grid's top left corner. `run` consecutive offsets share a colour."""

    answer: Answer
    window: tuple[int, int] | None = None
    thread: int | None = None
    run: int = 8

    def __post_init__(self) -> None:
        value = self.answer.value
        if self.thread is None:
            return
        if not isinstance(value, ThreadMap):
            raise ValueError(
                "--thread needs a thread-value layout: write tv(layout, (rows,columns))"
            )
        if not 0 <= self.thread < value.threads:
            raise ValueError(f"there is no thread {self.thread}: the last is {value.threads - 1}")

    def facts(self) -> list[str]:
        """The layout, what its grid shows, and the algebra's remarks."""
        value = self.answer.value
        lines = (
            _layout_facts(value) if isinstance(value, Layout) else _map_facts(value, self.thread)
        )
        if self._shown != self.whole:
            lines.append("shown: the top left {} x {} of {} x {}".format(*self._shown, *self.whole))
        return lines + [f"note: {remark}" for remark in self.answer.remarks]

    def cells(self) -> Rows:
        height, width = self._shown
        if height * width > MOST_CELLS:
            raise TooManyCells(
                f"a grid of {height:,} x {width:,} is too large to draw: the limit is "
                f"{MOST_CELLS:,} cells. --window ROWS COLUMNS draws its top left corner"
            )
        value = self.answer.value
        if isinstance(value, ThreadMap):
            return _owner_cells(value, height, width, self.thread)
        indices = np.arange(height)[:, None] + self.whole[0] * np.arange(width, dtype=np.int64)
        return [
            [draw.Cell(str(offset), offset // self.run) for offset in row]
            for row in value(indices).tolist()
        ]

    def svg(self) -> str:
        title, *rest = textwrap.wrap(self.answer.expression, _LINE)
        caption = [part for line in self.facts() for part in textwrap.wrap(line, _LINE)]
        return draw.grid(self.cells(), title=title, caption=rest + caption).svg()

    def lines(self, width: int | None) -> Iterator[Text]:
        """The grid as coloured text, in as many bands of columns as `width` characters require."""
        rows = self.cells()
        labels = [[c.text.replace("\n", "") + "*" * c.marked for c in row] for row in rows]
        columns = len(rows[0])
        margin = len(str(len(rows) - 1))
        pitch = 1 + max(len(str(columns - 1)), *(len(label) for row in labels for label in row))
        per_band = max(1, (width - margin - 1) // pitch) if width else columns
        for left in range(0, columns, per_band):
            band = range(left, min(left + per_band, columns))
            yield Text()
            yield Text(" " * (margin + 1) + "".join(f"{x:{pitch}}" for x in band), "dim")
            for y, row in enumerate(rows):
                yield Text.assemble(
                    (f"{y:{margin}} ", "dim"),
                    *((labels[y][x].rjust(pitch), f"{INK} on {fill(row[x].colour)}") for x in band),
                )

    @property
    def whole(self) -> tuple[int, int]:
        """The rows and columns of the grid, before any window."""
        value = self.answer.value
        if isinstance(value, ThreadMap):
            return value.tile
        height = value.extents[0] if len(value.extents) > 1 else 1
        return height, value.size // height

    @property
    def _shown(self) -> tuple[int, int]:
        height, width = self.window or self.whole
        return min(height, self.whole[0]), min(width, self.whole[1])


def _layout_facts(layout: Layout) -> list[str]:
    lines = [str(layout), f"size {layout.size}"]
    if not layout.swizzle:
        lines[1] += f", cosize {layout.cosize}"
    if len(layout.extents) > 2:
        lines.append("rows are the first mode, and columns count through all the others")
    return lines


def _map_facts(access: ThreadMap, thread: int | None) -> list[str]:
    rows, columns = access.tile
    lines = [
        str(access.tv),
        f"{access.threads} threads (T) x {access.values} values (V), tile {rows} x {columns}",
    ]
    indices = access.coords[..., 0] + rows * access.coords[..., 1]
    # In the browser NumPy's own integers have 32 bits, and bincount takes no others.
    holders = np.bincount(indices.ravel().astype(np.intp), minlength=rows * columns)
    if holders.max() > 1:
        lines.append(f"an element is held up to {holders.max()} times; the lowest thread is shown")
    if holders.min() == 0:
        lines.append(
            f"no thread holds {np.count_nonzero(holders == 0)} of the elements, shown as -"
        )
    if thread is not None:
        held = [f"({row},{column})" for row, column in access.held_by(thread)[:_LISTED]]
        lines.append(f"thread {thread} holds {' '.join(held)}{' ...' * (access.values > _LISTED)}")
    return lines


def _owner_cells(access: ThreadMap, height: int, width: int, thread: int | None) -> Rows:
    """Colours are warps or, in a single warp, groups of four lanes, as in the notes' figures."""
    group = WARP if access.threads > WARP else 4 if access.threads == WARP else 1
    marked = set() if thread is None else set(access.held_by(thread))
    rows = [[draw.Cell("-")] * width for _ in range(height)]
    inside = np.argwhere((access.coords < (height, width)).all(axis=-1))
    _, firsts = np.unique(access.coords[tuple(inside.T)], axis=0, return_index=True)
    for owner, value in inside[firsts].tolist():
        row, column = access.coords[owner, value].tolist()
        rows[row][column] = draw.Cell(
            f"T{owner}\nV{value}", owner // group, (row, column) in marked
        )
    return rows
