"""Exercise 16: a softmax in Triton for rows that are too long to be one tile.

`long_softmax` reads its row twice, a chunk at a time. Fill in the two gaps, then run this file.
It runs in Triton's interpreter, so it needs no GPU, and `print` works inside a kernel.
"""

# In a kernel an annotation can change what is compiled, so only the constants have one.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import with_triton  # isort: skip (first, because it explains a missing Triton)

import torch
import triton
import triton.language as tl

from cutegemm import lab


@triton.jit
def load_chunk(row, columns, n):
    """The elements at `columns` of the row that `row` points to. It has only `n` elements."""
    return lab.todo()


@triton.jit
def merge(top, total, chunk):
    """So far the largest element is `top`, and exp(x - top) sums to `total`. Return the new two."""
    return lab.todo()


@triton.jit
def long_softmax(x, out, n, stride, CHUNK: tl.constexpr):
    start, top, total = tl.program_id(0) * stride, -float("inf"), 0.0
    for first in range(0, n, CHUNK):
        top, total = merge(top, total, load_chunk(x + start, first + tl.arange(0, CHUNK), n))
    for first in range(0, n, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        weights = tl.exp(load_chunk(x + start, columns, n) - top)
        tl.store(out + start + columns, weights / total, columns < n)


def check() -> None:
    noise = torch.randn(3, 256, generator=torch.Generator().manual_seed(9527))
    trials = {
        "a row of one chunk is wrong.": noise[:, :64],
        "the total so far was summed under the old top.": noise + torch.arange(256) / 32,
        "a later chunk may lie far below the top so far.": noise - torch.arange(256),
        "the last chunk is ragged. Which padding changes neither number?": noise[:, :200] - 300,
    }
    for hint, rows in trials.items():
        m, n = rows.shape
        x, out = torch.zeros(2, m, n + 64)  # with room for a load that has no mask
        x[:, :n] = rows
        long_softmax[(m,)](x, out, n, x.stride(0), 64)
        lab.expect(torch.allclose(out[:, :n], rows.softmax(-1), rtol=1e-4, atol=1e-9), hint)


if __name__ == "__main__":
    if not with_triton.interpreting():
        with_triton.restart_in_interpreter()
    lab.exercise(check)
