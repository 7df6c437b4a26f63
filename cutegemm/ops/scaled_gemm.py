"""`scaled_gemm`: a product of 8-bit operands and their scales."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import activate, check_activation, is_traced
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product, activation_terms
from cutegemm.ops.scales import (
    check_narrow,
    dequantize_operands,
    find_recipe,
    lower_scaled,
    scaled_splits,
)
from cutegemm.ops.splits import PARTIAL, Split, summed
from cutegemm.ops.user_activations import as_text


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Callable | None = None,
    c: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`activation((a * scale_a) @ (b * scale_b) + c + bias)` of 8-bit operands. It has no gradient.

    Args:
        a, b: (M, K) and (K, N), each float8_e4m3fn or float8_e5m2, or both int8. They are copied
            first unless `a` is row-major, `b` is column-major and K is a multiple of 16.
        scale_a, scale_b: float32, and their shapes choose the recipe. One element each; (M, 1) and
            (1, N); or for FP8 in blocks, (M, ⌈K/128⌉) and (⌈K/128⌉, ⌈N/128⌉).
        bias, activation, c, out: As for `gemm`.
        out_dtype: float16, bfloat16 or float32. By default `out`'s, else bfloat16.
        fast_accum: Leave FP8's sums in the tensor cores' narrow accumulator, which is faster and
            less exact than promoting them to float32.
    """
    epilogue = bias, c, as_text(activation), out_dtype
    return SCALED_GEMM.call((a, b, scale_a, scale_b, *epilogue, fast_accum), out)[0]


@dataclass(slots=True)
class ScaledGemm(Product):
    name = "scaled_gemm"
    has_out = True
    may_be_out = ("c",)

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None = None
    c: Tensor | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    def check(self) -> None:
        check_narrow(self.a, self.b, self.fast_accum)
        if (self.a.dim(), self.b.dim()) != (2, 2):
            raise ValueError(
                f"a has shape {tuple(self.a.shape)} and b has {tuple(self.b.shape)}: "
                "pass two matrices, such as a.flatten(0, -2)"
            )
        self.check_shapes("a", "b")
        find_recipe(self.a, self.b, self.scale_a, self.scale_b)
        self.check_result(self.out_dtype, "bias", "c")
        check_activation(self.activation)

    def outputs(self) -> list[Output]:
        return [self.result((self.a.shape[0], self.b.shape[1]), self.out_dtype, torch.bfloat16)]

    def reference(self) -> list[Tensor]:
        a, b = dequantize_operands(self.a, self.b, self.scale_a, self.scale_b)
        total = sum((x for x in (self.bias, self.c) if x is not None), a @ b)
        return [activate(self.activation, total)]

    def problems(self, out: Tensor) -> list[Problem]:
        epilogue = [terms.Bias(), terms.Residual(), *activation_terms(self.activation)]
        return lower_scaled(self.read_tensors() | {"out": out}, epilogue, self.fast_accum)

    def flops(self) -> int:
        return 2 * self.a.numel() * self.b.shape[1]

    def splits(self) -> Iterator[Split]:
        for result, cuts, units, _ in scaled_splits(self.a, self.b, self.scale_a, self.scale_b):
            unfused = result == PARTIAL and self.activation is not None
            if not (unfused and is_traced(self.activation)):
                yield Split(result, {**cuts, "bias": result, "c": result}, units, unfused)

    def unfused(self) -> Tensor:
        product = replace(self, activation=None, out_dtype=torch.float32)
        return activate(self.activation, summed(SCALED_GEMM.call(product.arguments())[0]))


SCALED_GEMM = define(ScaledGemm)
