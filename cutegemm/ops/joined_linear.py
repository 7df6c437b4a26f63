"""Three layers of one input, as attention's Q, K and V, in one launch and with no copy of a weight.

The result has their columns side by side. The backend calls it, and it has no gradient.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product, wide
from cutegemm.ops.splits import Split


@dataclass(slots=True)
class JoinedLinear(Product):
    name = "joined_linear"
    transposed = True

    a: Tensor  # (M, K)
    b: Tensor  # (N, K), each with its own N
    b1: Tensor
    b2: Tensor
    bias: Tensor | None = None  # all three, or none
    bias1: Tensor | None = None
    bias2: Tensor | None = None

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return self.b, self.b1, self.b2

    @property
    def biases(self) -> list[Tensor]:
        return [x for x in (self.bias, self.bias1, self.bias2) if x is not None]

    def check(self) -> None:
        self.check_operands(*self.read_tensors())
        for name in ("b", "b1", "b2"):
            self.check_shapes("a", name)
        if self.a.dim() != 2 or not all(
            x.dim() == 2 and x.numel() and (len(x) | x.shape[1]) % 8 == 0 for x in self.weights
        ):
            raise ValueError(
                "a is no matrix, or a weight's sizes are no multiples of 8: call linear"
            )
        if self.biases and [x.shape for x in self.biases] != [x.shape[:1] for x in self.weights]:
            raise ValueError("the biases do not match the weights: pass one of (N,) for each")

    def outputs(self) -> list[Output]:
        columns = sum(weight.shape[0] for weight in self.weights)
        return [Output.row_major((self.a.shape[0], columns), self.a.dtype)]

    def reference(self) -> list[Tensor]:
        product = wide(self.a) @ wide(torch.cat(self.weights)).T
        return [product + torch.cat(self.biases) if self.biases else product]

    def problems(self, out: Tensor) -> list[Problem]:
        """The weights are cut into equal blocks of rows, which the kernel takes as a batch."""
        is_aligned = not any(weight.data_ptr() % TMA_ALIGNMENT for weight in self.weights)
        if not (is_aligned and all(x.is_contiguous() for x in (*self.weights, *self.biases))):
            raise ValueError("a weight or a bias is strided or misaligned: pass its clone()")
        block, depth = math.gcd(*map(len, self.weights)), self.a.shape[1]
        *joins, count = itertools.accumulate(len(weight) // block for weight in self.weights)
        inputs = {
            "a": self.a,
            "b": out.new_empty(count, block, depth, device="meta").mT,
            "out": out.unflatten(1, (count, block)).transpose(0, 1),
            "bias": out.new_empty(count, 1, block, device="meta") if self.biases else None,
        }
        return lower(inputs, [terms.Bias()], joins=tuple(joins))[:1]

    def flops(self) -> int:
        return 2 * self.a.shape[0] * sum(weight.numel() for weight in self.weights)

    def splits(self) -> Iterator[Split]:
        """Shards of the three weights would not give a shard of their joined columns."""
        yield Split(0, {"a": 0})


JOINED_LINEAR = define(JoinedLinear)
