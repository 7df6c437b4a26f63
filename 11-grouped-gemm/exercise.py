"""Exercise 11: three pieces of the library's way with groups.

The first two list the tiles ahead of time, so that a block need not walk. The third makes TMA stop
at a group's end. Fill in the gaps, then run this file: it needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools
import random

WINDOW = 16  # rows


def list_tiles(offs: list[int], m: int, height: int) -> list[tuple[int, int, int]]:
    """(group, top row, rows to store) for each row of tiles, in order. Offsets may be nonsense.

    Leave out the rows that are left over after the last group.
    """
    return lab.todo()


def most_tiles(groups: int, m: int, height: int) -> int:
    """The longest that this list can be, whatever the offsets: the host must allocate it."""
    return lab.todo()


def corner(top: int, rows: int) -> tuple[int, int]:
    """The (window, slide) at which `tma_store` writes `rows` rows, 0 to 16, from row `top`."""
    return lab.todo()


def tma_store(window: int, slide: int, m: int) -> dict[int, int]:
    """Which row of a box of 16 lands in which row of an output of m rows.

    The tensor map has two modes for the rows, of 16 and of m + 1, and both have a row's stride.
    Its base is 16 rows before the output. The box runs along the first mode.
    """
    if window < 0 or not 0 <= slide <= m:
        return {}
    return {i: window + i + slide - WINDOW for i in range(WINDOW) if window + i < WINDOW}


def check_list(offs: list[int], m: int, height: int) -> None:
    said = f"with offs={offs}, m={m} and height={height},"
    tiles = list_tiles(offs, m, height)
    # A row belongs to the first group whose offset lies beyond it.
    owners = [next((g for g, end in enumerate(offs) if row < end), None) for row in range(m)]
    stored = []
    for group, top, rows in tiles:
        lab.expect(0 < rows <= height, f"{said} a tile has {rows} rows.")
        for row in range(top, top + rows):
            lab.expect(0 <= row < m, f"{said} row {row} is outside the output.")
            lab.expect(owners[row] == group, f"{said} row {row} is not group {group}'s.")
            stored.append(row)
    wanted = [row for row in range(m) if owners[row] is not None]
    lab.expect(stored == wanted, f"{said} the groups' rows are not stored once each, in order.")
    for tile, following in itertools.pairwise(tiles):
        full = tile[2] == height or tile[0] != following[0]
        lab.expect(full, f"{said} a tile that is not its group's last has room to spare.")


def check() -> None:
    check_list([0, 130, 130, 131, 131], 131, 128)
    chance = random.Random(0)
    for _ in range(200):
        offs = [chance.randint(-10, 50) for _ in range(chance.randint(1, 6))]
        check_list(offs, 40, chance.choice([1, 4, 16]))

    for groups, m, height in itertools.product(range(1, 5), range(1, 11), range(1, 5)):
        every = itertools.combinations_with_replacement(range(m + 1), groups)
        offs = max(map(list, every), key=lambda offs: len(list_tiles(offs, m, height)))
        longest, bound = len(list_tiles(offs, m, height)), most_tiles(groups, m, height)
        said = f"most_tiles({groups}, {m}, {height}) is {bound}, but"
        lab.expect(bound >= longest, f"{said} offs={offs} makes {longest} tiles.")
        lab.expect(bound == longest, f"{said} no offsets make more than {longest}: it is too safe.")

    m = 40
    for top, rows in itertools.product(range(m - WINDOW + 1), range(WINDOW + 1)):
        written = tma_store(*corner(top, rows), m)
        said = f"corner({top}, {rows}) writes"
        lab.expect(len(written) == rows, f"{said} {len(written)} rows. Which mode clips the box?")
        lab.expect(written.get(0, top) == top, f"{said} from row {written.get(0)}. Slide it.")


if __name__ == "__main__":
    lab.exercise(check)
