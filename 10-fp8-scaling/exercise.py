"""Exercise 10: read an e4m3 byte, and find the scales of a tile that straddles two blocks.

The kernel's pieces are 128 wide, so each lies in one block of B. Here a consumer has a single
piece of 64 × 192, and the tiles start at columns 0, 192, 384 and so on. Fill in the three gaps,
then run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools
import math

import torch
from cutedsl_fp8_scaling import BLOCK, make_mma, scale_layouts

from cutegemm.lab.capture import capture

M, N, STEPS, WIDTH = 200, 768, 3, 192


def decode(byte: int) -> float:
    """The number that an e4m3 byte stands for, or math.nan."""
    return lab.todo()


def scale_offsets(thread: int, value: int, top: int, left: int, step: int) -> tuple[int, int]:
    """The offsets into scale_a and scale_b for a thread's accumulator number `value`, in the piece
    whose corner is (top, left). Use arithmetic alone, and ignore the matrix's edges."""
    return lab.todo()


def scales_of_b(width: int) -> int:
    """With tiles of this width, the most scales of B that any of them needs in one step."""
    return lab.todo()


def check() -> None:
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()
    for byte, number in enumerate(numbers):
        answer, field = decode(byte), byte >> 3 & 15
        hint = {0: " An exponent field of 0 has no leading one.", 15: " Only 1111 111 is NaN."}
        lab.expect(
            answer == number or (math.isnan(answer) and math.isnan(number)),
            f"{byte >> 7} {field:04b} {byte & 7:03b} is {number}, not {answer}."
            + hint.get(field, ""),
        )

    def objects() -> dict[str, object]:
        of_a, of_b = scale_layouts("block", M, N, STEPS)
        return {"a": of_a, "b": of_b, "mma": make_mma(WIDTH)}

    found = capture(objects)
    for (top, left, step), thread in itertools.product(
        [(0, 0, 0), (64, WIDTH, 1), (128, 3 * WIDTH, 2)], range(0, 128, 7)
    ):
        for value, (row, column) in enumerate(found["mma"].c.held_by(thread)):
            of_a, of_b = scale_offsets(thread, value, top, left, step)
            place = f"in step {step}, thread {thread}'s value {value} is the output's "
            place += f"({top + row}, {left + column}), whose scale of"
            right_a, right_b = found["a"](top + row, step), found["b"](left + column, step)
            lab.expect(of_a == right_a, f"{place} A is not at {of_a}. Those are column-major.")
            lab.expect(of_b == right_b, f"{place} B is not at {of_b}. Those are row-major.")

    for width in range(8, 257, 8):
        tiles = [range(left, left + width) for left in range(0, BLOCK * width, width)]
        worst = max(tiles, key=lambda tile: tile[-1] // BLOCK - tile[0] // BLOCK)
        lab.expect(
            scales_of_b(width) == len({column // BLOCK for column in worst}),
            f"with a width of {width}, look at the tile of columns {worst[0]} to {worst[-1]}.",
        )


if __name__ == "__main__":
    lab.exercise(check)
