"""Exercise 15: tell TMA's im2col mode how to load a dilated convolution.

With a dilation of d, a window's taps lie d pixels apart. Each axis is treated alike, so this
exercise has one: a batch of signals. `load` below does what TMA does. Fill in the three gaps, then
run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from typing import NamedTuple

import torch
import torch.nn.functional as F


class Axis(NamedTuple):
    size: int  # pixels in a signal
    window: int
    padding: int
    stride: int
    dilation: int


def corners(axis: Axis) -> tuple[int, int]:
    """The tensor map's lower and upper corners. The base runs from lower to size - 1 + upper."""
    return lab.todo()


def start(axis: Axis, row: int) -> tuple[int, int]:
    """The instruction's base pixel and signal, for a tile that begins at this row of im2col."""
    return lab.todo()


def offset(axis: Axis, tap: int) -> int:
    """The instruction's offset, for this tap."""
    return lab.todo()


def load(x: torch.Tensor, axis: Axis, row: int, tap: int, count: int) -> list[float]:
    """One instruction: `count` rows of one tap."""
    (lower, upper), (base, n), values = corners(axis), start(axis, row), []
    for _ in range(count):
        w = base + offset(axis, tap)
        values.append(x[n, w].item() if 0 <= w < axis.size and 0 <= n < len(x) else 0)
        base += axis.stride
        if base > axis.size - 1 + upper:
            base, n = lower, n + 1
    return values


def check() -> None:
    for axis in (
        Axis(6, 3, 1, 1, 1),
        Axis(8, 2, 0, 3, 1),
        Axis(7, 3, 2, 1, 2),
        Axis(12, 3, 1, 2, 3),
    ):
        x = torch.arange(1.0, 3 * axis.size + 1).view(3, -1)
        _, window, padding, stride, dilation = axis
        matrix = F.unfold(x[:, None, None], (1, window), dilation, (0, padding), stride)
        matrix = matrix.mT.flatten(0, 1)  # (ROW, TAP)
        for row in range(len(matrix)):
            for tap in range(window):
                got, wanted = load(x, axis, row, tap, len(matrix) - row), matrix[row:, tap].tolist()
                if got[0] == wanted[0]:
                    hint = "The walk turns in the wrong place. Where does the last window start?"
                elif tap:
                    hint = "How far is this tap from the first?"
                else:
                    hint = "Which output is this row, and where does its window start?"
                lab.expect(
                    got == wanted,
                    f"for {axis}, tap {tap} from row {row} is {got}, and not {wanted}. {hint}",
                )


if __name__ == "__main__":
    lab.exercise(check)
