"""A product followed by any chain of pointwise arithmetic, and by a reduction.

The backend compiles chains from its graph, and other operators write their own. It has no gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.terms import CHAIN_LOADS, PARTIAL_COLUMNS, PARTIAL_ROWS
from cutegemm.kernels.parts import chains
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.ops.activations import activate
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product, wide
from cutegemm.ops.splits import Split

REDUCTIONS = {"column sums": terms.ColumnSums(), "log-sum-exp": terms.LogSumExp()}
MOST_SUMMED_DEPTH = 2048  # with a longer K, the smaller tiles lose more than column sums save
MOST_TILES = MOST_OUTPUTS = 2  # for which every tile shape has the buffers


def chained_gemm(
    a: Tensor,
    b: Tensor,
    chain: str,
    *loads: Tensor,
    reduction: str | None = None,
) -> list[Tensor]:
    """Return the chain's result on `x = a @ b`, then what it stores, then any partial results."""
    absent = (None,) * (len(CHAIN_LOADS) - len(loads))
    return list(CHAINED_GEMM.call((a, b, None, chain, reduction, *loads, *absent)))


@dataclass(slots=True)
class ChainedGemm(Product):
    name = "chained_gemm"
    results: ClassVar = None
    any_layout = True

    a: Tensor  # (M, K)
    b: Tensor  # (K, N), as is the next
    up: Tensor | None
    chain: str
    reduction: str | None = None  # of the chain's result
    t0: Tensor | None = None
    t1: Tensor | None = None
    t2: Tensor | None = None
    t3: Tensor | None = None
    t4: Tensor | None = None
    t5: Tensor | None = None

    @property
    def padded(self) -> bool:
        """Logits may have any number of columns. More follow, of any values, up to a whole part."""
        return self.reduction == "log-sum-exp"

    def _loads(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors() if name in CHAIN_LOADS}

    def check(self) -> None:
        weights = ["b", *["up"] * (self.up is not None)]
        self.check_operands("a", *weights)
        if {self.a.dim(), self.b.dim()} != {2} or getattr(self, weights[-1]).shape != self.b.shape:
            raise ValueError("a, b and up are not (M, K), (K, N) and (K, N): pass such matrices")
        self.check_shapes("a", "b")
        if self.reduction not in (None, *REDUCTIONS):
            raise ValueError(f"reduction is {self.reduction!r}: use one of {[*REDUCTIONS]}")
        inputs = dict.fromkeys(("x", *weights[1:], *self._loads()))
        chains.evaluate(self.chain, inputs, lambda *_: None)
        self.check_result(None, *CHAIN_LOADS, own_shape=(self.a.shape[0], self.b.shape[1]))
        tiles = [x for x in self._loads().values() if x.dim() == 2 and 1 not in x.shape]
        if len(tiles) > MOST_TILES or chains.count_stores(self.chain) >= MOST_OUTPUTS:
            raise ValueError(f"chain has over {MOST_TILES} tiles or outputs: cut it in two")
        if self.reduction and (
            self.up is not None
            or any(tile.dtype != self.a.dtype for tile in tiles)
            or (self.b.shape[1] % 8 and not self.padded)
        ):
            raise ValueError(
                "a reduction takes no up, only tiles of a's type, and for a sum rows that are a "
                "multiple of 8 long: reduce the result in torch"
            )

    def outputs(self) -> list[Output]:
        m, n = self.a.shape[0], self.b.shape[1]
        parts = ceil_div(n, PARTIAL_COLUMNS)
        result = Output.row_major((m, parts * PARTIAL_COLUMNS if self.padded else n), self.a.dtype)
        outputs = [result] * (1 + chains.count_stores(self.chain))
        if self.reduction is None:
            return outputs
        shape = (parts, 2, m) if self.padded else (ceil_div(m, PARTIAL_ROWS), n)
        return [*outputs, Output.row_major(shape, torch.float32)]

    def reference(self) -> list[Tensor]:
        pairs = zip(self._compute(), self.outputs(), strict=True)
        return [F.pad(x, (0, output.shape[-1] - x.shape[-1])) for x, output in pairs]

    def _compute(self) -> list[Tensor]:
        inputs = {name: wide(x) for name, x in self._loads().items()}
        for name, weight in (("x", self.b), ("up", self.up)):
            if weight is not None:
                inputs[name] = wide(self.a) @ wide(weight)

        def call(name: str, *arguments: Any) -> Tensor:
            operands = [inputs["x"].new_tensor(x) if type(x) is float else x for x in arguments]
            if name == "narrow":
                return wide(operands[0].to(self.a.dtype))
            if name in chains.ACTIVATIONS:
                return activate(name, *operands)
            return getattr(torch, name)(*operands)

        x, *stored = (
            torch.as_tensor(each).to(inputs["x"]).expand_as(inputs["x"])
            for each in chains.evaluate(self.chain, inputs, call)
        )
        if self.reduction == "column sums":
            return [x, *stored, _in_parts(x.T, PARTIAL_ROWS, 0.0).sum(-1).T]
        if self.reduction is None:
            return [x, *stored]
        parts = _in_parts(x, PARTIAL_COLUMNS, -torch.inf)
        maxima = parts.amax(-1, keepdim=True)
        parts = parts - maxima.where(maxima > -torch.inf, 0.0)
        partials = torch.stack([maxima[..., 0].T, parts.exp().sum(-1).T], 1)
        return [parts.flatten(1)[:, : x.shape[1]], *stored, partials]

    def problems(self, out: Tensor) -> list[Problem]:
        epilogue = [terms.Chain(self.chain), *filter(None, [REDUCTIONS.get(self.reduction or "")])]
        return lower(
            self.read_tensors() | {"out": out[:, : self.b.shape[1]]}, epilogue, padded=self.padded
        )

    def flops(self) -> int:
        return 2 * self.a.numel() * self.b.shape[1] * (1 if self.up is None else 2)

    def splits(self) -> Iterator[Split]:
        """A reduction's partial results are counted from the first row and column."""
        if self.reduction is None:
            yield Split(0, {"a": 0} | dict.fromkeys(CHAIN_LOADS, -2))
            yield Split(1, dict.fromkeys(("b", "up", *CHAIN_LOADS), -1))

    def as_aten(self) -> tuple:
        return torch.ops.aten.mm.default, self.a, self.b


def _in_parts(x: Tensor, size: int, neutral: float) -> Tensor:
    parts = ceil_div(x.shape[1], size)
    return F.pad(x, (0, parts * size - x.shape[1]), value=neutral).unflatten(1, (parts, size))


CHAINED_GEMM = define(ChainedGemm)
