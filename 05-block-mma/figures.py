"""Note 05's figures, from the tiled MMA and the copies of cutedsl_block_mma.py."""

from block_mma import NOTE
from cutedsl_block_mma import SLICE_K, make_copies, make_mma

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.threads import WARP, ThreadMap

TILE = int(NOTE.flags["tile"].default)
RAGGED = NOTE.cases[1]


def warps(operand: ThreadMap, row: int, column: int) -> list[int]:
    """The warps that hold an element, when the map is repeated over a block's tile."""
    owners = operand.owners(row % operand.tile[0], column % operand.tile[1])
    return sorted({thread // WARP for thread, _ in owners})


def holders(operand: ThreadMap, row: int, column: int) -> draw.Cell:
    held_by = warps(operand, row, column)
    colour = held_by[0] if len(held_by) == 1 else None
    return draw.Cell(",".join(map(str, held_by)), colour, 0 in held_by)


def block_tile(a: ThreadMap, b: ThreadMap, c: ThreadMap) -> draw.Panel:
    """One cell for each operand of one instruction, with B turned to lie over its columns."""
    ms, ns, ks = range(0, TILE, 16), range(0, TILE, 8), range(0, SLICE_K, 16)
    size = (30, 30)
    left = draw.grid(
        [[holders(a, m, k) for k in ks] for m in ms],
        title="A's slice",
        row_labels=ms,
        column_labels=ks,
        cell_size=size,
    )
    top = draw.grid(
        [[holders(b, n, k) for n in ns] for k in ks],
        title="B's slice, transposed",
        row_labels=[f"{k:3}" for k in ks],
        column_labels=ns,
        cell_size=size,
    )
    output = draw.grid(
        [[holders(c, m, n) for n in ns] for m in ms],
        title="The accumulators",
        row_labels=ms,
        column_labels=ns,
        cell_size=size,
    )
    return draw.above(draw.beside(draw.Panel(left.width, 0, ""), top), draw.beside(left, output))


def tiles() -> draw.Panel:
    """How much of each block's tile lies inside the ragged case's output."""

    def cell(m: int, n: int) -> draw.Cell:
        rows, columns = min(TILE, RAGGED.m - m), min(TILE, RAGGED.n - n)
        return draw.Cell(f"{rows}×{columns}", 2 if rows == columns == TILE else 1)

    ms, ns = range(0, RAGGED.m, TILE), range(0, RAGGED.n, TILE)
    return draw.grid(
        [[cell(m, n) for n in ns] for m in ms],
        title=f"The {RAGGED.m}×{RAGGED.n} output",
        caption=["the part of each tile inside"],
        row_labels=ms,
        column_labels=ns,
        cell_size=(84, 84),
    )


def corner(load: ThreadMap) -> draw.Panel:
    """The vectors of the fragment of A that holds the matrix's last element."""
    assert load.atom_values is not None
    height, width = load.tile
    top, left = (RAGGED.m - 1) // height * height, (RAGGED.k - 1) // width * width
    rows, columns = range(16), range(0, width, load.atom_values)

    def cell(row: int, column: int) -> draw.Cell:
        (thread, _), *_ = load.owners(row, column)
        offset = (top + row) * RAGGED.k + left + column
        below, beyond = offset >= RAGGED.m * RAGGED.k, left + column >= RAGGED.k
        verdict = "past the end" if below else "next row" if beyond else "load"
        return draw.Cell(f"T{thread} {verdict}", 3 if below else 1 if beyond else 2)

    return draw.grid(
        [[cell(row, column) for column in columns] for row in rows],
        title=f"The last corner of the {RAGGED.m}×{RAGGED.k} A",
        caption=["a cell is 8 elements; all but the green ones become zeros"],
        row_labels=[top + row for row in rows],
        column_labels=[f"k={left + column}" for column in columns],
    )


def figures() -> dict[str, draw.Panel]:
    made = capture(lambda: {"mma": make_mma(), **make_copies()})
    mma = made["mma"]
    return {
        "block-tile": block_tile(mma.a, mma.b, mma.c),
        "edges": draw.beside(tiles(), corner(made["load_a"].src)),
    }
