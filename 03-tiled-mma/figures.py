"""Note 03's figures, from the tiled MMA of cutedsl_tiled_mma.py."""

from cutedsl_tiled_mma import make_mma

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.threads import WARP, Mma


def levels(mma: Mma) -> draw.Panel:
    """From the whole output down to one instruction. Each outline is the next panel."""
    blocks = [[draw.Cell(f"{m},{n}", None, (m, n) == (1, 1)) for n in range(4)] for m in range(4)]

    def atom(row: int, column: int) -> draw.Cell:
        ((thread, value),) = mma.c.owners(row, column)
        return draw.Cell(
            f"warp {thread // WARP}\n\nrepeat\n{value // 4}", thread // WARP, not row + column
        )

    tops, lefts = range(0, 32, 16), range(0, 32, 8)
    lanes = [
        [draw.Cell(f"T{mma.c.owners(row, column)[0][0]}", 0) for column in range(8)]
        for row in range(16)
    ]
    return draw.beside(
        draw.grid(
            blocks,
            title="1. Blocks",
            caption=["a 128×128 output"],
            row_labels=spans(range(0, 128, 32)),
            column_labels=spans(range(0, 128, 32)),
            cell_size=(48, 48),
        ),
        draw.grid(
            [[atom(row, column) for column in lefts] for row in tops],
            title="2. The tiled MMA",
            caption=["one block's 32×32"],
            row_labels=spans(tops),
            column_labels=spans(lefts),
            cell_size=(48, 96),
        ),
        draw.grid(
            lanes,
            title="3. The atom",
            caption=["one instruction's 16×8"],
            merge=True,
            cell_size=(18, 12),
        ),
    )


def first_rows(mma: Mma, title: str) -> draw.Panel:
    return draw.thread_map(mma.c, title=title, window=(3, 32), values=False, cell_size=(18, 16))


def spans(starts: range) -> list[str]:
    return [f"{start}-{start + starts.step - 1}" for start in starts]


def figures() -> dict[str, draw.Panel]:
    mma = capture(lambda: {"plain": make_mma(2, 2, False), "permuted": make_mma(2, 2, True)})
    plain, permuted = mma["plain"], mma["permuted"]
    return {
        "levels": levels(plain),
        "output": draw.thread_map(plain.c, title="C (M, N)"),
        "operands": draw.beside(
            draw.thread_map(plain.a, title="A (M, K)"), draw.thread_map(plain.b, title="B (N, K)")
        ),
        "permutation": draw.above(
            first_rows(plain, "The first rows of C, in order"),
            first_rows(permuted, "and permuted"),
        ),
    }
