"""Note 00 in the DSL: layouts and their algebra. It all happens at trace time, with no GPU."""

from intro import show  # isort: skip (first, because it explains a missing DSL)

from collections.abc import Callable

from cutlass import cute


def examples(show: Callable[[str, object], None]) -> None:
    matrix = cute.make_layout((4, 8), stride=(8, 1))
    columns = cute.make_layout((4, 8))  # with no stride given: column-major
    show("row-major", matrix)
    show("  at (2,3)", matrix((2, 3)))
    show("  at index 14", matrix(14))
    show("column-major", columns)
    show("  at (2,3)", columns((2, 3)))

    show("coalesce", cute.coalesce(columns))
    show("composition", cute.composition(matrix, cute.make_layout((4, 2), stride=(1, 16))))

    evens = cute.make_layout(4, stride=2)
    show("complement", cute.complement(evens, 16))
    show("logical divide", cute.logical_divide(cute.make_layout(16), evens))
    show("zipped divide", cute.zipped_divide(matrix, (2, 4)))

    block = cute.make_layout((2, 4), stride=(4, 1))
    blocked = cute.blocked_product(block, cute.make_layout((2, 2)))
    show("blocked product", blocked)
    show("  at (2,3)", blocked((2, 3)))

    show("right inverse", cute.right_inverse(matrix))
    show("  at offset 19", cute.right_inverse(matrix)(19))

    # In place of a pointer, a counter: each element of this tensor is its own offset.
    offsets = cute.make_tensor(0, matrix)
    tile = cute.local_tile(offsets, (2, 4), (1, 1))
    show("tile (1,1)", tile.layout)
    show("  starts at", tile[0])

    tv = cute.make_layout(((2, 4), 4), stride=((16, 1), 4))
    partitioned = cute.composition(offsets, tv)
    mine = partitioned[5, None]
    show("partitioned", partitioned.layout)
    show("thread 5", mine.layout)
    show("  starts at", mine[0])


@cute.jit
def main() -> None:
    examples(show)


if __name__ == "__main__":
    cute.compile(main, options="--gpu-arch sm_90a")  # compiling traces, and tracing prints
