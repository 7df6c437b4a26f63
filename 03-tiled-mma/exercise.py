"""Read a tiled MMA, then change one. Both have 2×2 warps on a 32×32×16 tile."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools

import cutlass
from cutlass import cute

from cutegemm.lab.capture import capture


def owner(row: int, column: int) -> int:
    """The thread, 0 to 127, that holds this element of C when nothing is permuted."""
    return lab.todo()


def rows() -> cute.Layout:
    """A permutation of M that gives every thread two adjacent rows, in place of r and r + 8."""
    return lab.todo()


def make_mma(m: int | cute.Layout) -> cute.TiledMma:
    atom = cute.nvgpu.warp.MmaF16BF16Op(cutlass.BFloat16, cutlass.Float32, (16, 8, 16))
    return cute.make_tiled_mma(atom, cute.make_layout((2, 2, 1)), permutation_mnk=(m, 32, 16))


def check() -> None:
    plain = capture(lambda: {"mma": make_mma(32)})["mma"].c
    for row, column in itertools.product(range(32), repeat=2):
        ((thread, _),) = plain.owners(row, column)
        lab.expect(
            owner(row, column) == thread,
            f"({row}, {column}) belongs to lane {thread % 32} of warp {thread // 32}, "
            f"but owner() gives {owner(row, column)}.",
        )

    layout = capture(lambda: {"rows": rows()})["rows"]
    places = layout(range(layout.size)).tolist()
    lab.expect(sorted(places) == list(range(32)), f"{layout} must hit each of 0 to 31 once.")
    permuted = capture(lambda: {"mma": make_mma(rows())})["mma"].c
    for thread in range(permuted.threads):
        first, second = sorted({row for row, _ in permuted.held_by(thread)})
        lab.expect(
            second == first + 1,
            f"thread {thread} holds rows {first} and {second}. The MMA counts rows as "
            "(8 groups of lanes, 2 halves, 2 warps): which of the three needs stride 1?",
        )


if __name__ == "__main__":
    lab.exercise(check)
