"""The scales of 8-bit operands: which recipe their shapes mean, and how they are applied."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import BlockScaling
from cutegemm.kernels.gemm.terms import RowScales, Term
from cutegemm.kernels.parts.hardware import SCALE_BLOCK, ceil_div
from cutegemm.ops.product import FP8_DTYPES, NARROW_DTYPES, Shape
from cutegemm.ops.splits import PARTIAL, Split

MAX_INT8_DEPTH = 2**17 - 1  # products of -128 and -128 that an int32 can sum

Recipe = tuple[BlockScaling, BlockScaling] | None  # None is a scale a row, or one for the tensor


def check_narrow(a: Tensor, b: Tensor, fast_accum: object) -> None:
    for name, tensor in (("a", a), ("b", b)):
        if tensor.dtype not in NARROW_DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}, and scales are for float8_e4m3fn, float8_e5m2 and "
                "int8: pass what cutegemm.quantize returns"
            )
    if (a.dtype in FP8_DTYPES) != (b.dtype in FP8_DTYPES):
        raise TypeError(f"a is {a.dtype} but b is {b.dtype}: quantise both to FP8 or both to int8")
    if not isinstance(fast_accum, bool):
        raise TypeError(f"fast_accum is a {type(fast_accum).__name__}: pass True or False")
    if a.dtype == torch.int8 and a.dim() and a.shape[-1] > MAX_INT8_DEPTH:
        raise ValueError(
            f"a has shape {tuple(a.shape)}, whose sums could overflow int32: "
            f"cut K into parts of at most {MAX_INT8_DEPTH}, and add them through c"
        )


def find_recipe(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Recipe:
    """Read from the scales' shapes what each covers. Where two recipes fit, they mean the same."""
    shapes, (m, _), (*groups, _, n) = _shapes(a, b), a.shape, b.shape
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale.dtype != torch.float32:
            raise TypeError(f"{name} is {scale.dtype}: {_accepted(a, b)}")
    flat = ((m,), (*groups, n)) if groups else shapes[None]  # as torch's grouped product takes them
    pairs = zip((scale_a, scale_b), shapes[None], flat, strict=True)
    if all(scale.shape in (full, short) or scale.numel() == 1 for scale, full, short in pairs):
        return None
    for recipe, expected in shapes.items():
        if (scale_a.shape, scale_b.shape) == expected:
            return recipe
    raise ValueError(
        f"scale_a has shape {tuple(scale_a.shape)} and scale_b has {tuple(scale_b.shape)}: "
        + _accepted(a, b)
    )


def lower_scaled(inputs: dict, terms: list[Term], fast_accum: bool, **kind: Any) -> list[Problem]:
    """As `lower`, with "scale_a" and "scale_b" applied before the terms."""
    a, b, scale_a, scale_b = (inputs[name] for name in ("a", "b", "scale_a", "scale_b"))
    if recipe := find_recipe(a, b, scale_a, scale_b):
        return lower(inputs, terms, block_scaling=recipe, promotes=True, **kind)
    rows, columns = _as_rows_and_columns(b, scale_a, scale_b)
    inputs = inputs | {"scale_a": rows, "scale_b": columns}
    promotes = a.dtype in FP8_DTYPES and not fast_accum
    return lower(inputs, [RowScales(), *terms], promotes=promotes, **kind)


def whole_blocks(size: int) -> int:
    """Count the units in which a dimension with block scales can be sharded."""
    return 1 if size % SCALE_BLOCK else size // SCALE_BLOCK


def scaled_splits(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> list[Split]:
    """List the splits of M, N and K, in which no block of a scale lies on two ranks."""
    recipe = find_recipe(a, b, scale_a, scale_b)
    sizes = zip((a.shape[0], b.shape[-1]), recipe or (None, None), strict=True)
    m, n = (whole_blocks(size) if blocks == "128x128" else None for size, blocks in sizes)
    deep: dict = {"scale_a": -1, "scale_b": -2} if recipe else {}
    return [
        Split(-2, {"a": -2, "scale_a": -2}, m),
        Split(-1, {"b": -1, "scale_b": -1}, n),
        Split(PARTIAL, {"a": -1, "b": -2} | deep, recipe and whole_blocks(a.shape[1])),
    ]


def dequantize_operands(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the scales for a reference, in float64, where sums of int8 are exact."""
    if find_recipe(a, b, scale_a, scale_b) is None:
        scale_a, scale_b = _as_rows_and_columns(b, scale_a, scale_b)
    return dequantize(a, scale_a), dequantize(b, scale_b)


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return values.to(dtype) * spread(scales.to(dtype), values.shape)


def spread(scales: Tensor, shape: Shape) -> Tensor:
    """Repeat block scales, so that they broadcast to the values of this shape."""
    for i in range(-scales.dim(), 0):
        if scales.shape[i] not in (1, shape[i]):
            scales = scales.repeat_interleave(SCALE_BLOCK, i).narrow(i, 0, shape[i])
    return scales


def _as_rows_and_columns(b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[Tensor, Tensor]:
    columns = () if scale_b.numel() == 1 else (*b.shape[:-2], 1, b.shape[-1])
    return scale_a.view(scale_a.numel(), 1), scale_b.view(columns)


def _shapes(a: Tensor, b: Tensor) -> dict[Recipe, tuple[Shape, Shape]]:
    (m, k), (*groups, _, n) = a.shape, b.shape
    down, across, deep = (ceil_div(size, SCALE_BLOCK) for size in (m, n, k))
    shapes: dict[Recipe, tuple[Shape, Shape]] = {None: ((m, 1), (*groups, 1, n))}
    if a.dtype in FP8_DTYPES:
        shapes["1x128", "128x128"] = (m, deep), (*groups, deep, across)
        shapes["1x128", "1x128"] = (m, deep), (*groups, deep, n)
        if not groups:  # which start at any row
            shapes["128x128", "1x128"] = (down, deep), (deep, n)
    return shapes


def _accepted(a: Tensor, b: Tensor) -> str:
    accepted = ["one element each (per tensor)"]
    for recipe, (x, y) in _shapes(a, b).items():
        what = f"blocks of {' and '.join(recipe)}" if recipe else "per row and column"
        accepted.append(f"{x} and {y} ({what})")
    return (
        f"for a of {tuple(a.shape)} and b of {tuple(b.shape)}, "
        f"pass float32 scales of {', or '.join(accepted)}"
    )
