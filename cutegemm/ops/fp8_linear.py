"""A linear layer whose three products run in FP8. A swapped layer calls it to train in FP8."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.gemm.plan import Plan
from cutegemm.ops.alignment import is_column_major
from cutegemm.ops.define import define
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.gemm import linear
from cutegemm.ops.gradients import as_rows, sum_to
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product
from cutegemm.ops.quantize import Quantize
from cutegemm.ops.quantize_transposed import (
    E4M3,
    Quantized,
    QuantizeTransposed,
    quantize_both_ways,
    quantize_matrix,
)
from cutegemm.ops.scaled_gemm import ScaledGemm, scaled_gemm
from cutegemm.ops.splits import PARTIAL, Split
from cutegemm.runtime.device import Device

# `quantize`'s recipes for activations and their gradients, and for weights.
SCALINGS = {"row": ("row", "row"), "block": ("1x128", "128x128")}
# Eight bits cost a language model's logits far more than all its other layers together.
UNQUANTIZED = ("*lm_head",)
NARROWEST = 256  # features. A narrower layer, such as an adapter or a router, is bound by memory.


def check_scaling(name: str, scaling: object) -> None:
    if scaling not in (None, *SCALINGS):
        raise ValueError(f'{name} is {scaling!r}: pass "row", "block" or None')


def check_patterns(name: str, patterns: object) -> None:
    if not isinstance(patterns, list | tuple) or not all(isinstance(x, str) for x in patterns):
        raise TypeError(f'{name} is {patterns!r}: pass a list of names, as in ["*lm_head"]')


def reason_for_16_bits(layer: str, weight_shape: Any, unquantized: Any) -> str | None:
    """Say why a layer of this name does not train in FP8, or return None if it does."""
    if pattern := next((x for x in unquantized if fnmatchcase(layer, x)), None):
        return f'"unquantized" has {pattern!r}'
    return f"it has under {NARROWEST} features" if min(weight_shape) < NARROWEST else None


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str) -> Tensor:
    """`linear(x, weight, bias)`, with the operands of all three products rounded to e4m3."""
    if isinstance(weight, Encoded):  # it has been quantised for good, and has a product of its own
        return linear(x, weight, bias)
    return FP8_LINEAR.call((x, weight, bias, scaling))[0]


@dataclass(slots=True)
class Fp8Linear(Product):
    """The weight is quantised in each pass. A saved copy would undo FSDP's sharding of it."""

    name = "fp8_linear"
    saved_outputs = 2  # the values and scales of x's transpose
    transposed = composite = any_layout = True

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scaling: str

    def check(self) -> None:
        self.check_operands("x", "weight")
        self.check_shapes("x", "weight")
        if self.weight.dim() != 2 or self.scaling not in SCALINGS:
            raise ValueError(
                f"weight has shape {tuple(self.weight.shape)} and the scaling is "
                f'{self.scaling!r}: pass a matrix, and "row" or "block"'
            )
        self.check_result(None, "bias")

    def _rows_on_meta(self) -> Tensor:
        return as_rows(self.x.new_empty(self.x.shape, device="meta"))

    def outputs(self) -> list[Output]:
        result = Output.row_major((*self.x.shape[:-1], self.weight.shape[0]), self.x.dtype)
        if not self.saves:
            return [result]
        saved = QuantizeTransposed(self._rows_on_meta(), SCALINGS[self.scaling][0], both=False)
        return [result, *saved.outputs()]

    def reference(self) -> list[Tensor]:
        """The steps are other operators, which run on any device."""
        (recipe, weight_recipe), rows = SCALINGS[self.scaling], as_rows(self.x)
        if self.saves and is_column_major(rows):  # or what is saved would have other strides
            rows = rows.contiguous()
        x, saved = _quantize(rows, recipe, True, self.saves)
        w = quantize_matrix(self.weight, weight_recipe)
        # A view of the product would do, but autograd would not let it be written in place.
        result, bias = self.outputs()[0].empty(self.x), self.bias
        if bias is not None and bias.dim() > 1:
            bias = as_rows(bias.expand(result.shape))
        _multiply(x, w, result.dtype, bias=bias, out=as_rows(result))
        return [result, *saved]

    def plan(self, device: Device, choice: Any = None) -> Plan:
        """Plan the forward product."""
        pairs = zip((self._rows_on_meta(), self.weight), SCALINGS[self.scaling], strict=True)
        a, b = (Quantize(x, E4M3, recipe).empty_results("meta") for x, recipe in pairs)
        return ScaledGemm(a[0], b[0].T, a[1], b[1].T, out_dtype=self.x.dtype).plan(device)

    def flops(self) -> int:
        return 2 * self.x.numel() * self.weight.shape[0]

    def autocast(self) -> tuple[str, ...]:
        return "x", "weight"

    def splits(self) -> Iterator[Split]:
        """Each rank scales its own shards, so no scale is communicated."""
        for dim in range(-self.x.dim(), -1):
            yield Split(dim, {"x": dim, "bias": dim})
        yield Split(-1, {"weight": 0, "bias": -1})
        yield Split(PARTIAL, {"x": -1, "weight": 1, "bias": PARTIAL})

    def as_aten(self) -> tuple:
        operands = as_rows(self.x), self.weight.T
        if self.bias is None:
            return torch.ops.aten.mm.default, *operands
        return torch.ops.aten.addmm.default, self.bias, *operands

    def needs_saved_outputs(self) -> bool:
        return self.weight.requires_grad

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.save_for_backward(self.weight if needs.x else None, *outputs[1:])
        ctx.shape, ctx.column_major = self.x.shape, is_column_major(self.weight)
        ctx.bias = None if self.bias is None else (self.bias.shape, self.bias.dtype)
        ctx.recipes = SCALINGS[self.scaling]

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        if (grad := grads[0]) is None:
            return {}
        if torch.is_grad_enabled():
            raise RuntimeError("a layer has no second derivative in FP8: leave fp8_training out")
        (weight, *x_t), (recipe, weight_recipe) = ctx.saved_tensors, ctx.recipes
        rows, rows_t = _quantize(as_rows(grad), recipe, needs.x, needs.weight)
        found: dict[str, Tensor | None] = {}
        if needs.x:
            w_t = quantize_matrix(weight.T, weight_recipe)
            found["x"] = _multiply(rows, w_t, grad.dtype).view(ctx.shape)
        if needs.weight and ctx.column_major:
            found["weight"] = _multiply(x_t, rows_t, grad.dtype).T
        elif needs.weight:
            found["weight"] = _multiply(rows_t, x_t, grad.dtype)
        if needs.bias:
            found["bias"] = sum_to(grad, *ctx.bias)
        return found


def _quantize(x: Tensor, recipe: str, itself: bool, transpose: bool) -> tuple[Quantized, Quantized]:
    """Quantise a matrix, its transpose or both. What is not asked for is empty."""
    if itself and transpose:
        return quantize_both_ways(x, recipe)
    return (
        quantize_matrix(x, recipe) if itself else (),
        quantize_matrix(x.T, recipe) if transpose else (),
    )


def _multiply(a: Quantized, b: Quantized, dtype: torch.dtype, **rest: Any) -> Tensor:
    """Compute `a @ b.T`."""
    return scaled_gemm(a[0], b[0].T, a[1], b[1].T, out_dtype=dtype, **rest)


FP8_LINEAR = define(Fp8Linear)
