"""Note 14's figures, drawn from the port's own MMA and the orders that it is given."""

from cutegemm import lab  # noqa: F401  # isort: skip (first, because it explains a missing DSL)

from cutedsl_four_bit_weights import MASK, nibbles, operand_a

from cutegemm.lab import draw


def fragment() -> draw.Panel:
    """Who holds thread 0's two rows in one wgmma."""
    access = operand_a()
    rows = sorted({row for row, _ in access.held_by(0)})
    owners = [[access.owners(row, column)[0] for column in range(16)] for row in rows]
    cells = [[draw.Cell(f"T{t}\nV{value}", t, t == 0) for t, value in row] for row in owners]
    return draw.grid(cells, title="two rows of W, as operand A of one wgmma", row_labels=rows)


def orders() -> draw.Panel:
    """Who needs the first two words of a slab, in each order."""

    def cell(order: str, nibble: int) -> draw.Cell:
        thread, value = (int(index[0]) for index in (nibbles(order) == nibble).nonzero())
        return draw.Cell(f"T{thread}\nV{value}", thread, thread == 0)

    names = "rows", "threads", "pairs"
    return draw.grid(
        [[cell(order, nibble) for nibble in range(16)] for order in names],
        title="the first 16 nibbles of a slab",
        row_labels=names,
    )


def masks() -> draw.Panel:
    """Thread 0's first word after each shift, with the nibbles that the mask keeps."""
    values = nibbles("pairs")[0].argsort()[:8]

    def cell(shift: int, nibble: int) -> draw.Cell:
        if nibble + shift >= 8:
            return draw.Cell()
        kept = bool(MASK >> 4 * nibble & 15)
        return draw.Cell(f"V{values[nibble + shift]}", 0 if kept else None, kept)

    high_first = range(7, -1, -1)
    return draw.grid(
        [[cell(shift, nibble) for nibble in high_first] for shift in range(4)],
        title=f"what the mask 0x{MASK:08X} keeps",
        caption=["across: the nibble, with the lowest on the right"],
        row_labels=[f"word >> {4 * shift}" for shift in range(4)],
        column_labels=high_first,
        cell_size=(36, 22),
    )


def figures() -> dict[str, draw.Panel]:
    return {"fragment": fragment(), "orders": orders(), "masks": masks()}
