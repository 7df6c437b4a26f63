"""Exercise 12: do for LayerNorm what step 7 does for RMSNorm.

The goal is `layer_norm(h, weight, bias) @ w.T`, with no pass over h, (M, N), between the GEMMs. The
first GEMM's epilogue sees one tile of h's columns at a time. The second GEMM multiplies h itself,
not normalised, and its epilogue must put that right. Fill in the three gaps, then run this file. It
needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import torch
import torch.nn.functional as F

from cutegemm.lab.case import SEED

EPS = 1e-5
TILE = 128

Tensors = tuple[torch.Tensor, ...]


def fold(weight: torch.Tensor, bias: torch.Tensor, w: torch.Tensor) -> Tensors:
    """Done once, ahead of time: the second GEMM's matrix, (P, N), then any vectors of length P."""
    return lab.todo()


def first_epilogue(tile: torch.Tensor) -> Tensors:
    """What a tile of h, (M, at most 128), leaves behind: a few vectors of length M."""
    return lab.todo()


def second_epilogue(acc: torch.Tensor, left: list[Tensors], vectors: Tensors) -> torch.Tensor:
    """The output, from acc = h @ matrix.T, what each tile left, and the vectors from `fold`."""
    return lab.todo()


def is_right(n: int, mean: float = 0.0, affine: bool = False) -> bool:
    generator = torch.Generator().manual_seed(SEED)
    h, w = torch.randn(5, n, generator=generator), torch.randn(7, n, generator=generator) / n**0.5
    h = 2 * h + torch.linspace(-1, 1, n) + mean  # each tile has a mean of its own
    plain = torch.ones(n), torch.zeros(n)
    weight, bias = torch.randn(2, n, generator=generator) if affine else plain

    matrix, *vectors = fold(weight, bias, w)
    left = [first_epilogue(tile) for tile in h.split(TILE, dim=1)]
    lab.expect(
        all(each.shape == (len(h),) for summary in left for each in summary),
        "a tile may leave only vectors with one number for each row.",
    )
    out = second_epilogue(h @ matrix.T, left, tuple(vectors))
    expected = F.layer_norm(h.double(), (n,), weight.double(), bias.double(), EPS) @ w.double().T
    return torch.allclose(out.double(), expected, rtol=0, atol=2e-3)


def check() -> None:
    lab.expect(
        is_right(TILE, mean=1),
        "one tile alone is wrong. What does subtracting the mean from a row of h do to acc?",
    )
    lab.expect(
        is_right(TILE, mean=1, affine=True),
        "the weight or the bias is lost. Which belongs in the matrix, and which in a vector?",
    )
    lab.expect(
        is_right(4 * TILE),
        "several tiles are wrong. Their means differ, and that adds to the row's variance.",
    )
    lab.expect(is_right(2 * TILE + 8), "a narrow last tile counts for as much as a whole one.")
    lab.expect(
        is_right(4 * TILE, mean=1000),
        "a mean of 1000 swamps the variance. Sum the squares of distances from a mean.",
    )


if __name__ == "__main__":
    lab.exercise(check)
