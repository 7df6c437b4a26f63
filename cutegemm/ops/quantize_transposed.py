"""`quantize` of a matrix's transpose, and of the matrix in the same pass. It serves training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.parts.hardware import LINE
from cutegemm.kernels.quantize.launch import TransposeLauncher, TransposePlan, plan_transpose
from cutegemm.ops.alignment import is_column_major
from cutegemm.ops.define import define
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.quantize import Quantize, quantize
from cutegemm.runtime.device import Device

E4M3 = torch.float8_e4m3fn

Quantized = Sequence[Tensor]  # values and their scales


def quantize_matrix(x: Tensor, recipe: str) -> Quantized:
    """As `quantize` to e4m3, and as fast for a column-major matrix as for a row-major one."""
    if is_column_major(x):
        return QUANTIZE_TRANSPOSED.call((x.T, recipe, False))
    return quantize(x, E4M3, recipe)


def quantize_both_ways(x: Tensor, recipe: str) -> tuple[Quantized, Quantized]:
    """Quantise a matrix and its transpose."""
    if is_column_major(x):
        return quantize_both_ways(x.T, recipe)[::-1]
    found = QUANTIZE_TRANSPOSED.call((x, recipe, True))
    return found[2:], found[:2]


@dataclass(slots=True)
class QuantizeTransposed(Operator):
    """The results are those of `quantize` for `x.T` and then, with `both`, those for `x`."""

    name = "quantize_transposed"
    results = None

    x: Tensor
    recipe: str
    both: bool

    def _steps(self) -> list[Quantize]:
        return [Quantize(x, E4M3, self.recipe) for x in (self.x.t(), self.x)[: 1 + self.both]]

    def check(self) -> None:
        if self.x.dim() != 2 or self.recipe == "tensor":
            raise ValueError(
                f"x has shape {tuple(self.x.shape)} and recipe is {self.recipe!r}: "
                "pass a matrix and scales by rows or blocks, or call quantize"
            )
        Quantize(self.x, E4M3, self.recipe).check()

    def outputs(self) -> list[Output]:
        """The transpose's rows start on L2's lines. They are always padded, or torch would guard
        on whether the number of tokens makes them contiguous."""
        values, *rest = (output for step in self._steps() for output in step.outputs())
        pitch = (self.x.shape[0] // LINE + 1) * LINE
        return [Output.row_major(values.shape, E4M3, pitch), *rest]

    def reference(self) -> list[Tensor]:
        return [result for step in self._steps() for result in step.reference()]

    def plan(self, device: Device) -> TransposePlan:
        results = [output.empty(self.x, "meta") for output in replace(self, both=True).outputs()]
        return plan_transpose(self.x, results, self.recipe, self.both)

    def launcher(self, plan: TransposePlan, **substitutes: Any) -> TransposeLauncher:
        return TransposeLauncher(plan, **substitutes)


QUANTIZE_TRANSPOSED = define(QuantizeTransposed)
