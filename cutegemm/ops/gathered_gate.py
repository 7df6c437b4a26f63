"""The first product of a layer of experts, which gathers its rows and applies the gate."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import activate
from cutegemm.ops.define import define
from cutegemm.ops.grouped_gemm import group_by_group
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product, activation_terms, wide
from cutegemm.ops.routing import MOST_WIDTH

WIDTHS = range(8, MOST_WIDTH + 1, 8)  # a row is gathered 16 bytes at a time


@dataclass(slots=True)
class GatheredGate(Product):
    """`gated_linear` of `x[tokens]`, with a pair of weights for each group of rows.

    If it `keeps`, the two products follow.
    """

    name: ClassVar = None
    results: ClassVar = None
    transposed = True
    roles: ClassVar = {"x": "a", "gate": "b", "tokens": "rows"}

    x: Tensor
    gate: Tensor  # (E, I, H), as is the next
    up: Tensor
    tokens: Tensor
    offs: Tensor
    activation: str
    keeps: bool

    def check(self) -> None:
        """Its only caller has checked the arguments, and made x contiguous."""

    def outputs(self) -> list[Output]:
        shape = self.tokens.shape[0], self.gate.shape[1]
        return [Output.row_major(shape, self.x.dtype)] * (1 + 2 * self.keeps)

    def reference(self) -> list[Tensor]:
        rows = wide(self.x)[self.tokens]
        gate, up = (group_by_group(rows, wide(w).mT, self.offs) for w in (self.gate, self.up))
        return [activate(self.activation, gate) * up, *[gate, up] * self.keeps]

    def problems(self, out: Tensor) -> list[Problem]:
        inputs = {"a": self.x, "b": self.gate.mT, "up": self.up.mT, "offs": self.offs, "out": out}
        epilogue = [*activation_terms(self.activation, self.keeps, gated=True), terms.Gate()]
        return [lower(inputs, epilogue, groups="m", gathers=True)[0]._replace(m=len(out))]


GATHERED_GATE = define(GatheredGate)
