"""Three layouts to work out on paper. Each answer is `cute.make_layout(shape, stride=stride)`."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import numpy as np
from cutlass import cute

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout

Z_ORDER = [
    [0, 1, 4, 5],
    [2, 3, 6, 7],
    [8, 9, 12, 13],
    [10, 11, 14, 15],
]


def z_order() -> cute.Layout:
    """The 4×4 layout whose offsets are Z_ORDER."""
    return lab.todo()


def tile_starts() -> cute.Layout:
    """The complement of 2:3 in 12: where the copies of the tile {0, 3} start, in rising order."""
    return lab.todo()


def squares() -> cute.Layout:
    """A TV layout, 8 threads × 4 values, that gives each thread a 2×2 square of a 4×8 tile.

    Threads 0 to 3 take the top squares from left to right, and 4 to 7 the bottom ones.
    """
    return lab.todo()


def check() -> None:
    layout: Layout = capture(lambda: {"answer": z_order()})["answer"]
    lab.expect(layout.extents == (4, 4), f"z_order() needs two modes of size 4, unlike {layout}.")
    found = layout(np.arange(4)[:, None], np.arange(4)).tolist()
    lab.expect(found == Z_ORDER, f"z_order() gives {found}. Split each mode as (2,2).")

    layout = capture(lambda: {"answer": tile_starts()})["answer"]
    starts = layout(np.arange(layout.size)).tolist()
    covered = sorted(start + offset for start in starts for offset in (0, 3))
    lab.expect(covered == list(range(12)), f"tiles at {starts} cover {covered}, not 0 to 11.")
    lab.expect(starts == sorted(starts), f"{starts} are the right starts in the wrong order.")

    layout = capture(lambda: {"answer": squares()})["answer"]
    lab.expect(layout.extents == (8, 4), f"squares() needs modes of size 8 and 4, unlike {layout}.")
    for thread in range(8):
        held = sorted((index % 4, index // 4) for index in layout(thread, range(4)).tolist())
        top, left = thread // 4 * 2, thread % 4 * 2
        square = [(top + down, left + right) for down in (0, 1) for right in (0, 1)]
        lab.expect(
            held == square,
            f"thread {thread} holds {held}, not {square}. An element's index is row + 4 × column.",
        )


if __name__ == "__main__":
    lab.exercise(check)
