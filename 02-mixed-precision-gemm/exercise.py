"""Exercise 02: write the TV layouts of another instruction, mma.sync.m16n8k8 for TF32.

A TF32 value takes a whole register. With g = thread // 4 and t = thread % 4, a thread holds

    of A (M, K) = 16×8:   (g, t)   (g + 8, t)   (g, t + 4)   (g + 8, t + 4)
    of B (N, K) =  8×8:   (g, t)   (g, t + 4)

in that order. Return each layout with cute.make_layout, then run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from cutlass import cute

from cutegemm.lab.capture import capture


def layout_a() -> cute.Layout:
    """(thread, value) -> row + 16 * column"""
    return lab.todo()


def layout_b() -> cute.Layout:
    """(thread, value) -> row + 8 * column"""
    return lab.todo()


def check() -> None:
    op = cute.nvgpu.warp.MmaTF32Op((16, 8, 8))
    found = capture(lambda: {"mma": cute.make_tiled_mma(op), "A": layout_a(), "B": layout_b()})
    for name, truth in (("A", found["mma"].a), ("B", found["mma"].b)):
        answer, rows = found[name], truth.tile[0]
        lab.expect(
            answer.extents == (32, truth.values),
            f"{name} needs two modes, of 32 threads and {truth.values} values: not {answer}.",
        )
        for thread in range(32):
            for value, element in enumerate(truth.held_by(thread)):
                column, row = divmod(int(answer(thread, value)), rows)
                lab.expect(
                    (row, column) == element,
                    f"in {name}, value {value} of thread {thread} is {element}, "
                    f"and your layout gives {(row, column)}.",
                )


if __name__ == "__main__":
    lab.exercise(check)
