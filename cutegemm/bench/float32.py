"""`cutegemm bench float32`: `x @ w.T` in float32, beside cuBLAS at the same precision setting."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from cutegemm.bench.contest import Row, check, speed_report, with_times
from cutegemm.bench.peers import OURS
from cutegemm.bench.reports import Reports, Results
from cutegemm.bench.results import Rates
from cutegemm.bench.timer import cold_copies
from cutegemm.ops.gemm import gemm

VERSION = 1
CUBLAS = "cuBLAS"


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    tf32: bool = False
    form: Literal["", "positive", "transposed"] = ""  # the last as in a weight's gradient

    def __str__(self) -> str:
        return ", ".join(filter(None, (f"{self.m}×{self.n}×{self.k}", self.form)))

    @property
    def bytes(self) -> int:
        return 4 * (self.m * self.n + (self.m + self.n) * self.k)


_SHAPES = (4096, 4096, 4096), (8192, 3072, 768)
_OTHERS = (1024, 1024, 1024), (512, 4096, 4096), (16, 4096, 4096), (3072, 768, 8192)
SUITES = {
    "float32": tuple(Case(*shape) for shape in _SHAPES),
    "float32-tf32": tuple(Case(*shape, tf32=True) for shape in _SHAPES),
    "float32-long": (
        Case(2048, 2048, 65536),
        Case(2048, 2048, 65536, form="positive"),
        Case(4096, 4096, 4096, form="positive"),
    ),
    **{
        name: (*(Case(*shape, tf32) for shape in _OTHERS), Case(*_OTHERS[-1], tf32, "transposed"))
        for name, tf32 in (("float32-others", False), ("float32-tf32-others", True))
    },
}


@contextlib.contextmanager
def precision(tf32: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def make_operands(case: Case, device: str) -> tuple[Tensor, Tensor]:
    draw = torch.rand if case.form == "positive" else torch.randn
    x, w = (
        draw(case.k, rows, device=device).T
        if case.form == "transposed"
        else draw(rows, case.k, device=device)
        for rows in (case.m, case.n)
    )
    return x, w.T * case.k**-0.5


def measure(case: Case, rounds: int, device: str = "cuda") -> Row[Case]:
    """With rounds=0, only check."""
    torch.manual_seed(0)
    copies = [make_operands(case, device) for _ in range(cold_copies(case.bytes) if rounds else 1)]
    exact = [copies[0][0].double() @ copies[0][1].double()]
    ways = {
        OURS: lambda operands: lambda: (gemm(*operands),),
        CUBLAS: lambda operands: lambda: (torch.mm(*operands),),
    }
    with precision(case.tf32):
        found = {
            name: check(name, way(copies[0]), exact, Tensor.double) for name, way in ways.items()
        }
        return Row(case, with_times(found, ways, copies, rounds) if rounds else found)


def suite_report(name: str, rows: Sequence[Row], rates: Rates) -> Iterator[Table | Text]:
    """TF32 runs at half the rate of 16 bits, and full accuracy takes three such products."""
    cases = [row.case for row in rows]
    flops = [2 * x.m * x.n * x.k * (2 if x.tf32 else 6) for x in cases]
    floors = [
        max(n / rates.flops, x.bytes / rates.bytes) for n, x in zip(flops, cases, strict=True)
    ]
    return speed_report(name, "M×N×K", rows, floors, CUBLAS, errors=True)


REPORTS = Reports("float32", VERSION, Results[Row[Case]], suite_report, error_peer=CUBLAS)
