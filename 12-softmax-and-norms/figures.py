"""Note 12's figures, drawn from the port's own layouts and shuffle distances."""

from cutegemm import lab  # noqa: F401  # isort: skip (first, because it explains a missing DSL)

from cutedsl_softmax_and_norms import distances, make_mma, make_shares
from row_cases import TILE, VECTOR

from cutegemm.lab import draw
from cutegemm.lab.capture import capture


def butterfly() -> draw.Panel:
    """A sum over eight lanes. In each row, lanes that have just exchanged share a colour."""
    sums = [3, 1, 4, 1, 5, 9, 2, 6]
    rows, labels = [[draw.Cell(str(x)) for x in sums]], ["at first"]
    for distance in distances(len(sums)):
        pairs = [lane for lane in range(len(sums)) if not lane & distance]
        before, sums = sums, [x + sums[lane ^ distance] for lane, x in enumerate(sums)]
        rows.append(
            [
                draw.Cell(
                    f"{x} + {before[lane ^ distance]}\n= {sums[lane]}",
                    pairs.index(lane & ~distance),
                )
                for lane, x in enumerate(before)
            ]
        )
        labels.append(f"lane XOR {distance}")
    caption = ["across: the lane. In each round, partners have the same colour."]
    return draw.grid(rows, title="A sum over eight lanes", caption=caption, row_labels=labels)


def shares(threads: int, blocks: int, vectors: int, title: str) -> draw.Panel:
    """Who keeps each vector of a row."""
    layout = capture(lambda: {"shares": make_shares(threads, blocks, vectors)})["shares"]
    cells = {
        int(layout(thread, rank, i)): draw.Cell(
            f"B{rank}\nT{thread}\ni={i}", rank, thread == rank == 0
        )
        for thread in range(threads)
        for rank in range(blocks)
        for i in range(vectors)
    }
    return draw.grid(
        [[cells[place] for place in range(len(cells))]],
        title=f"{title}: {layout}",
        row_labels=(),
        column_labels=range(0, VECTOR * len(cells), VECTOR),
    )


def accumulators() -> draw.Panel:
    """Who holds the first columns of a tile's first rows."""
    access = capture(lambda: {"mma": make_mma()})["mma"].c
    owners = [[access.owners(row, column)[0][0] for column in range(24)] for row in range(10)]
    return draw.grid(
        [[draw.Cell(f"T{t}", t // 4, t == 0) for t in row] for row in owners],
        title=f"The corner of a {TILE} × {TILE} tile of accumulators",
        caption=["a colour for each four lanes that share a row"],
        merge=True,
        cell_size=(20, 16),
    )


def figures() -> dict[str, draw.Panel]:
    return {
        "butterfly": butterfly(),
        "shares": draw.above(
            shares(4, 1, 2, "Step 4, one block"), shares(4, 2, 2, "Step 5, a cluster")
        ),
        "accumulators": accumulators(),
    }
