"""Figures of layouts, and of which thread holds which element."""

from collections.abc import Callable

import numpy as np

from cutegemm.lab.draw.cells import Cell, grid
from cutegemm.lab.draw.svg import Panel, beside
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import WARP, Mma, ThreadMap


def layout_grid(
    layout: Layout, *, title: str = "", colour: Callable[[int], int | None] | None = None
) -> Panel:
    """The offset at each coordinate. `colour` maps an offset to a colour's number."""
    if len(layout.extents) == 1:
        offsets = layout(np.arange(layout.size))[None]
    else:
        offsets = layout(np.arange(layout.extents[0])[:, None], np.arange(layout.extents[1]))
    rows = [
        [Cell(str(offset), colour(offset) if colour else None) for offset in row]
        for row in offsets.tolist()
    ]
    return grid(rows, title=title, caption=[str(layout)], row_labels=() if len(rows) == 1 else None)


def thread_map(
    access: ThreadMap,
    *,
    title: str = "",
    values: bool | None = None,
    mark: int | None = 0,
    window: tuple[int, int] | None = None,
    cell_size: tuple[int, int] | None = None,
) -> Panel:
    """Label each element with its thread, and outline the elements of thread `mark`.

    Colours are warps or, in a single warp, groups of four lanes. `values` adds each element's
    value index, by default in tiles of up to 128 elements. `window` keeps the top left corner.
    """
    height, width = window or access.tile
    if values is None:
        values = height * width <= 128
    group = WARP if access.threads > WARP else 4
    rows = [[Cell()] * width for _ in range(height)]
    for row, column in np.ndindex(height, width):
        if owners := access.owners(row, column):
            thread, value = owners[0]
            label = f"T{thread}\nV{value}" if values else f"T{thread}"
            marked = any(owner == mark for owner, _ in owners)
            rows[row][column] = Cell(label, thread // group, marked)
    holders = len({thread for thread, _ in access.owners(0, 0)})
    caption = [f"first of {holders} holders shown"] if holders > 1 else []
    return grid(rows, title=title, caption=caption, merge=not values, cell_size=cell_size)


def mma_map(mma: Mma, *, values: bool | None = None, mark: int | None = 0) -> Panel:
    """The three operands of an MMA, side by side."""
    operands = {"A (M, K)": mma.a, "B (N, K)": mma.b, "C (M, N)": mma.c}
    if values is None:
        values = all(rows * columns <= 128 for rows, columns in (mma.a.tile, mma.c.tile))
    return beside(
        *(
            thread_map(operand, title=title, values=values, mark=mark)
            for title, operand in operands.items()
        )
    )
