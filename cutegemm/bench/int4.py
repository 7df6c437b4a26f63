"""`cutegemm bench int4`: weights in groups of 128, beside cuBLAS in bfloat16 and torch's kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from cutegemm import torch_private
from cutegemm.bench.contest import Call, Row, check, speed_report, with_times
from cutegemm.bench.peers import OURS
from cutegemm.bench.reports import Reports, Results
from cutegemm.bench.results import Rates
from cutegemm.bench.timer import cold_copies
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.ops.packed_linear import packed_linear
from cutegemm.ops.packed_weights import dequantize, pack

VERSION = 1
CUBLAS, TORCH = "cuBLAS in bf16", "torch's int4"
PACKING = Packing("int4", 128)
MOST_TORCH_ROWS = 128  # its time grows with the rows, from 16 on


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}×{self.n}×{self.k}"

    @property
    def bytes(self) -> int:
        return torch.Size(PACKING.shape(self.n, self.k)).numel() + 2 * self.m * (self.n + self.k)


_LAYERS = ((6144, 4096), (28672, 4096), (4096, 14336))
SUITES = {
    name: tuple(Case(m, *layer) for m in rows for layer in _LAYERS)
    for name, rows in {"int4": (1, 16), "int4-batch": (128,), "int4-prefill": (4096,)}.items()
}


class Operands(NamedTuple):
    x: Tensor
    codes: Tensor
    scales: Tensor


def _ours(operands: Operands) -> Call:
    x, codes, scales = operands
    packed = pack(codes, scales, None, PACKING)
    return lambda: (packed_linear(x, packed, str(PACKING), len(codes)),)


def _cublas(operands: Operands) -> Call:
    weight = dequantize(*operands[1:], None, PACKING, torch.bfloat16)
    return lambda: (operands.x @ weight.T,)


def _torch(operands: Operands) -> Call:
    x, codes, scales = operands
    packed = torch_private.to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    with_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return lambda: (torch_private.int4pack_mm(x, packed, PACKING.group, with_offsets),)


def measure(case: Case, rounds: int, device: str = "cuda") -> Row[Case]:
    """With rounds=0, only check."""
    generator, (m, n, k) = torch.Generator(device).manual_seed(0), (case.m, case.n, case.k)
    ways: dict[str, Callable[[Operands], Call]] = {OURS: _ours, CUBLAS: _cublas}
    if m <= MOST_TORCH_ROWS and device == "cuda":
        ways[TORCH] = _torch

    def make() -> Operands:
        x, scales = (
            torch.randn(shape, device=device, generator=generator)
            for shape in ((m, k), (n, k // PACKING.group))
        )
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device, generator=generator)
        return Operands(x.bfloat16(), codes, (scales / (4 * k**0.5)).bfloat16())

    copies = [make() for _ in range(cold_copies(case.bytes) if rounds else 1)]
    x, codes, scales = copies[0]
    exact = [x.double() @ dequantize(codes, scales, None, PACKING, x.dtype).double().T]
    outcomes = {
        name: check(name, way(copies[0]), exact, Tensor.double) for name, way in ways.items()
    }
    return Row(case, with_times(outcomes, ways, copies, rounds) if rounds else outcomes)


def suite_report(name: str, rows: Sequence[Row], rates: Rates) -> Iterator[Table | Text]:
    cases = [row.case for row in rows]
    floors = [max(2 * x.m * x.n * x.k / rates.flops, x.bytes / rates.bytes) for x in cases]
    return speed_report(name, "M×N×K", rows, floors, CUBLAS)


REPORTS = Reports("int4", VERSION, Results[Row[Case]], suite_report)
