"""`quantize`: 16-bit values to 8-bit values and their scales."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.parts.hardware import (
    LIMITS,
    SCALE_BLOCK,
    SMALLEST_SCALE,
    TMA_ALIGNMENT,
    ceil_div,
    dtype_name,
)
from cutegemm.kernels.quantize.launch import QuantizeLauncher, QuantizePlan, plan_quantize
from cutegemm.kernels.quantize.spec import RECIPES
from cutegemm.ops.define import define
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.product import INPUT_DTYPES, NARROW_DTYPES
from cutegemm.ops.scales import spread, whole_blocks
from cutegemm.ops.splits import Split
from cutegemm.runtime.device import Device


def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, recipe: str = "row"
) -> tuple[Tensor, Tensor]:
    """8-bit values and float32 scales whose product is about `x`. It has no gradient.

    A scale is the largest magnitude among its elements over the largest value of `dtype`, and at
    least 2⁻¹²⁶. It is NaN if one of them is infinite or NaN. `scaled_gemm` takes a weight (N, K)
    as `values.T` and `scales.T`.

    Args:
        x: (..., K), float16 or bfloat16, at any strides.
        dtype: float8_e4m3fn, float8_e5m2 or int8.
        recipe: What shares a scale: the "tensor", a "row", or a block of "1x128" or "128x128".
    """
    values, scales = QUANTIZE.call((x, dtype, recipe))
    return values, scales


@dataclass(slots=True)
class Quantize(Operator):
    name = "quantize"
    results = 2

    x: Tensor
    dtype: torch.dtype
    recipe: str = "row"

    def check(self) -> None:
        x, dtype, recipe = self.x, self.dtype, self.recipe
        if x.dtype not in INPUT_DTYPES:
            raise TypeError(
                f"x is {x.dtype}, and only float16 and bfloat16 are quantised: "
                "pass x.bfloat16() or x.half()"
            )
        if dtype not in NARROW_DTYPES:
            raise TypeError(f"dtype is {dtype!r}: use one of {', '.join(map(str, NARROW_DTYPES))}")
        if recipe not in RECIPES:
            raise ValueError(f"recipe is {recipe!r}: use one of {', '.join(map(repr, RECIPES))}")
        if x.dim() < (least := 2 if recipe == "128x128" else 1):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, and the recipe {recipe!r} needs "
                f"{'a matrix' if least == 2 else 'a last dimension'}: pass x.reshape(1, -1)"
            )

    def outputs(self) -> list[Output]:
        *leading, k = self.x.shape
        pitch = ceil_div(k, TMA_ALIGNMENT) * TMA_ALIGNMENT
        values, across = Output.row_major(self.x.shape, self.dtype, pitch), ceil_div(k, SCALE_BLOCK)
        if self.recipe == "1x128":  # column-major: a GEMM reads many rows' scales for a step of K
            strides = (*Output.row_major(leading, torch.float32).strides, math.prod(leading))
            return [values, Output((*leading, across), strides, torch.float32)]
        if self.recipe == "128x128":
            shape = (*leading[:-1], ceil_div(leading[-1], SCALE_BLOCK), across)
        else:
            shape = (*leading, 1) if self.recipe == "row" else (1,) * self.x.dim()
        return [values, Output.row_major(shape, torch.float32)]

    def reference(self) -> list[Tensor]:
        if not self.x.numel():
            return [self.x, self.x.new_full((), SMALLEST_SCALE, dtype=torch.float32)]
        return list(quantize_in_torch(self.x, self.dtype, self.recipe))

    def splits(self) -> Iterator[Split]:
        """All that shares a scale is on one rank."""
        rank = self.x.dim()
        blocked = {"1x128": [-1], "128x128": [-2, -1]}.get(self.recipe, [])
        for dim in range(-rank, {"tensor": -rank, "row": -1}.get(self.recipe, 0)):
            units = whole_blocks(self.x.shape[dim]) if dim in blocked else None
            yield Split(dim, {"x": dim}, units)

    def empty_results(self, device: str | None = None) -> list[Tensor]:
        return [output.empty(self.x, device) for output in self.outputs()]

    def plan(self, device: Device) -> QuantizePlan:
        values, scales = self.empty_results("meta")
        return plan_quantize(self.x, values, scales, self.recipe)

    def launcher(self, plan: QuantizePlan) -> QuantizeLauncher:
        return QuantizeLauncher(plan)


def quantize_in_torch(x: Tensor, dtype: torch.dtype, recipe: str) -> tuple[Tensor, Tensor]:
    """Compute the kernel's bits for an `x` that is not empty, on any device."""
    peaks, limit = _peaks(x.abs(), recipe).float(), LIMITS[dtype_name(dtype)]
    # On a GPU, torch would turn a division by a number into a multiplication by its reciprocal.
    scales = (peaks / torch.full_like(peaks, limit)).clamp(min=SMALLEST_SCALE)
    scales = scales.where(peaks.isfinite(), torch.nan)
    scaled = x * spread(scales.reciprocal(), x.shape)
    if recipe == "1x128":
        scales = scales.movedim(-1, 0).contiguous().movedim(0, -1)
    return (scaled if dtype.is_floating_point else scaled.nan_to_num().round()).to(dtype), scales


def _peaks(magnitudes: Tensor, recipe: str) -> Tensor:
    if recipe == "tensor":
        return magnitudes.amax().reshape((1,) * magnitudes.dim())
    if recipe == "row":
        return magnitudes.amax(-1, keepdim=True)
    peaks = _block_peaks(magnitudes)
    return peaks if recipe == "1x128" else _block_peaks(peaks.mT).mT.contiguous()


def _block_peaks(magnitudes: Tensor) -> Tensor:
    if missing := -magnitudes.shape[-1] % SCALE_BLOCK:
        magnitudes = F.pad(magnitudes, (0, missing))
    return magnitudes.unflatten(-1, (-1, SCALE_BLOCK)).amax(-1)


QUANTIZE = define(Quantize)
