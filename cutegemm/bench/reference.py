"""The float64 result that every contender must match before it is timed."""

import functools
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands

TORCH_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
ALL_ROWS_UP_TO = 256
BAND = 16  # one warp's rows of a WGMMA tile

# In units of the type's epsilon, at the unit scale of the data. One rounding costs about 0.2 in
# the mean; the rest is room for peers that round partial sums and every step of an epilogue.
MEAN_TOLERANCE = 2
ELEMENT_TOLERANCE = 8


class WrongResult(Exception):
    """A contender's output is not the product."""


def sample_rows(m: int) -> list[int]:
    """Every row of a short output. Of a tall one, a row of each band, so no tile goes unseen."""
    if m <= ALL_ROWS_UP_TO:
        return list(range(m))
    generator = random.Random(m)
    picks = (generator.randrange(top, min(top + BAND, m)) for top in range(0, m, BAND))
    return sorted({0, *picks, m - 1})


class Reference:
    def __init__(self, case: Case, operands: Operands) -> None:
        a, b, bias, c = operands
        self._shape, self._dtype = (case.m, case.n), a.dtype
        self._rows = torch.tensor(sample_rows(case.m), device=a.device)
        total = a[self._rows].double() @ b.double()
        if bias is not None:
            total += bias
        if c is not None:
            total += c[self._rows]
        self._exact = TORCH_ACTIVATIONS[case.activation](total)

    def check(self, output: torch.Tensor) -> float:
        """The output's relative L2 error. Raises WrongResult where rounding cannot explain it."""
        if (output.shape, output.dtype) != (self._shape, self._dtype):
            raise WrongResult(
                f"returned {output.dtype} {tuple(output.shape)}, not {self._dtype} {self._shape}"
            )
        if not output.isfinite().all():
            raise WrongResult("the output holds NaN or infinity, or was not all written")
        difference = (output[self._rows] - self._exact).abs()
        worst = float((difference / (self._exact.abs() + 1)).max())
        mean, scale = (float(x.square().mean().sqrt()) for x in (difference, self._exact))
        error = mean / scale if scale else mean
        epsilon = torch.finfo(self._dtype).eps
        if mean > MEAN_TOLERANCE * epsilon * max(scale, 1) or worst > ELEMENT_TOLERANCE * epsilon:
            raise WrongResult(f"relative error {error:.1e}, and {worst:.1e} in the worst element")
        return error
