"""Exercise 01: who holds which element of A in the next larger instruction, m16n8k16?

A is 16×16, and its TV layout is

    ((4,8),(2,2,2)):((32,1),(16,8,128))

Fill in the two gaps with plain integer arithmetic, then run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools

import cutlass
from cutlass import cute

from cutegemm.lab.capture import capture


def element(thread: int, value: int) -> tuple[int, int]:
    """The (row, column) of A that `thread` (0 to 31) holds as its value `value` (0 to 7)."""
    return lab.todo()


def owner(row: int, column: int) -> tuple[int, int]:
    """The other way round: the (thread, value) that holds A[row, column]."""
    return lab.todo()


def check() -> None:
    op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float16, (16, 8, 16))
    a = capture(lambda: {"mma": cute.make_tiled_mma(op)})["mma"].a
    for thread, value in itertools.product(range(32), range(8)):
        answer, truth = element(thread, value), a.held_by(thread)[value]
        lab.expect(answer == truth, f"element({thread}, {value}) is {truth}, not {answer}.")
    for row, column in itertools.product(range(16), range(16)):
        answer, (truth,) = owner(row, column), a.owners(row, column)
        lab.expect(answer == truth, f"owner({row}, {column}) is {truth}, not {answer}.")


if __name__ == "__main__":
    lab.exercise(check)
