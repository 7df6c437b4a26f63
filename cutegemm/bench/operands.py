"""A case's tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cutegemm.bench.case import Case

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Operands(NamedTuple):
    a: torch.Tensor  # (M, K)
    b: torch.Tensor  # (K, N)
    bias: torch.Tensor | None  # (N,)
    c: torch.Tensor | None  # (M, N)


Way = Callable[[Operands], torch.Tensor]
"""One way to compute a case. It allocates its output and leaves the operands as they were."""

Contender = Callable[[Case], dict[str, Way]]
"""A library's ways to compute a case, by name. Empty, if the case is not for it."""


def make_operands(case: Case, device: str, generator: torch.Generator | None = None) -> Operands:
    """Normal values, with b scaled so that the product has unit variance."""

    def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=TORCH_DTYPES[case.dtype], device=device)
        return tensor if tensor.is_meta else tensor.normal_(std=std, generator=generator)

    def matrix(rows: int, columns: int, major: str, std: float = 1.0) -> torch.Tensor:
        return normal(rows, columns, std=std) if major == "r" else normal(columns, rows, std=std).T

    return Operands(
        a=matrix(case.m, case.k, case.layout[0]),
        b=matrix(case.k, case.n, case.layout[1], std=case.k**-0.5),
        bias=normal(case.n) if case.bias else None,
        c=normal(case.m, case.n) if case.residual else None,
    )
