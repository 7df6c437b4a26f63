"""The formats of a quantised weight, as plain codes, scales and zero points."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm.packing import GROUPS, TABLES, Code, Packing
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.ops.operator import check_tensor
from cutegemm.ops.product import INPUT_DTYPES

BLOCK = 128  # the side of a square that shares a scale
E4M3 = torch.float8_e4m3fn
E4M3_MAX, E2M1_MAX = 448.0, 6.0
SHARED = ("row", "block", "tensor")


class Format(NamedTuple):
    code: Code
    group: int | str  # by default
    zeros: bool = False  # by default


FORMATS = {
    "int4": Format("int4", 128, zeros=True),
    "int8": Format("int8", "row"),
    "fp8": Format("fp8", "row"),
    "nf4": Format("nf4", 64),
    "mxfp4": Format("fp4", 32),
    "nvfp4": Format("fp4", 16),
}


class Codes(NamedTuple):
    """A weight of (..., N, K), one byte for each code. `QuantizedWeight.from_codes` takes these."""

    codes: Tensor
    scales: Tensor  # (..., N, ⌈K / group⌉), in `dtype` beside 4-bit codes and otherwise float32
    zeros: Tensor | None  # uint8, of the same shape
    format: str
    group: int
    column_groups: Tensor | None  # (K,), if the groups are not runs of columns
    dtype: torch.dtype


def packing_of(format: str, group: int, depth: int, zeros: bool) -> Packing:
    """The kernel takes the longest of its groups that lies within one of the weight's."""
    fitting = (size for size in GROUPS if group >= depth or group % size == 0)
    return Packing(FORMATS[format].code, max(fitting), zeros)


def check_options(format: str, group: int | str | None, zeros: bool | None) -> None:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}: pass one of {', '.join(FORMATS)}")
    if not (group in (None, *SHARED) or (type(group) is int and group > 0 and group % 16 == 0)):
        raise ValueError(f"group is {group!r}: pass a multiple of 16, or one of {SHARED}")
    if FORMATS[format].code == "fp4" and group not in (None, FORMATS[format].group):
        raise ValueError(f"{format} has groups of {FORMATS[format].group}: leave group out")
    if zeros and not format.startswith("int"):
        raise ValueError(f"{format} has no zero points: leave zeros out")


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in INPUT_DTYPES:
        raise TypeError(
            f"a quantised weight multiplies in float16 or bfloat16, not in {dtype}: pass one of "
            "them as dtype. Its dequantize() gives an ordinary tensor"
        )


def _check_matrix(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.dim() not in (2, 3) or not x.numel():
        raise ValueError(f"{name} has shape {tuple(x.shape)}: pass (N, K) or (G, N, K), not empty")


def _holds(condition: Tensor) -> bool:
    return condition.is_meta or bool(condition.all())


def _scale_dtype(format: str, dtype: torch.dtype) -> torch.dtype:
    return dtype if format.endswith("4") else torch.float32


def _for_each_row(x: Tensor, rows: int) -> Tensor:
    """Repeat what has one row for each block of rows, or one for all."""
    if x.shape[-2] not in (1, rows):
        x = x.repeat_interleave(BLOCK, -2)[..., :rows, :]
    return x.expand(*x.shape[:-2], rows, -1)


def checked(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | int | None,
    format: str,
    group: int | None,
    column_groups: Tensor | None,
    dtype: torch.dtype | None,
) -> Codes:
    """Check the arguments of `QuantizedWeight.from_codes`, and spell out what they leave out."""
    _check_matrix("codes", codes)
    check_tensor("scales", scales)
    (*leading, rows, depth), bits = codes.shape, 4 if str(format).endswith("4") else 8
    check_options(format, None if group == depth else group, zeros is not None)
    check_dtype(dtype := dtype or (torch.half if scales.dtype == torch.half else torch.bfloat16))
    for name, x in (("scales", scales), ("zeros", zeros), ("column_groups", column_groups)):
        if isinstance(x, Tensor) and x.device != codes.device:
            raise ValueError(f"{name} is on {x.device}: pass {name}.to(codes.device)")
    if not scales.is_floating_point():
        raise TypeError(f"scales is {scales.dtype}: view exponents as torch.float8_e8m0fnu")
    given = scales.shape
    scales = scales.reshape(*[1] * codes.dim()) if scales.numel() == 1 else scales
    count = scales.shape[-1]
    if group is None:
        group = (
            int(FORMATS[format].group) if format.endswith("fp4") else ceil_div(depth, count or 1)
        )
        count = count if format.endswith("fp4") or group * count == depth else 0
    if not (
        isinstance(group, int)
        and scales.dim() == codes.dim()
        and scales.shape[:-2] in (tuple(leading), (1,) * len(leading))
        and scales.shape[-2] in (rows, ceil_div(rows, BLOCK), 1)
        and count == ceil_div(depth, group)
        and (count == 1 or group % 16 == 0)
    ):
        raise ValueError(
            f"scales has shape {tuple(given)} for codes of {tuple(codes.shape)}: pass (N, K / "
            "group) with a multiple of 16 or K as the group, and pass group if it does not divide K"
        )

    def unsigned(name: str, x: Tensor) -> Tensor:
        if x.is_floating_point() or not (x.is_meta or 0 <= int(x.min()) <= int(x.max()) < 2**bits):
            raise ValueError(
                f"{name} of {format} are integers from 0 to {2**bits - 1}: add {2 ** (bits - 1)} "
                "to signed ones, in a type that holds the sum"
            )
        return x.to(torch.uint8)

    def spelled_out(x: Tensor) -> Tensor:
        return _for_each_row(x, rows).expand(*leading, rows, count)

    if isinstance(zeros, Tensor):
        if zeros.shape != given:
            raise ValueError(f"zeros has shape {tuple(zeros.shape)}: pass {tuple(given)}")
        zeros = spelled_out(unsigned("zeros", zeros).reshape(scales.shape))
    elif zeros is not None and zeros != 2 ** (bits - 1):
        zeros = spelled_out(unsigned("zeros", torch.full(scales.shape, zeros, device=codes.device)))
    else:
        zeros = None
    if format == "fp8" and codes.dtype != E4M3:
        raise TypeError(f"codes is {codes.dtype}: pass {E4M3}")
    codes = codes if format == "fp8" else unsigned("codes", codes)
    scales = spelled_out(scales.detach().float().to(_scale_dtype(format, dtype)))
    if not _holds(scales.isfinite()):
        raise ValueError(f"a scale is not finite in {scales.dtype}: pass finite ones, or bfloat16")
    if column_groups is not None:
        runs = torch.arange(depth, device=codes.device) // group
        if column_groups.shape != (depth,) or not _holds(column_groups.sort().values == runs):
            raise ValueError(f"column_groups must put {group} of the {depth} columns in each group")
        column_groups = None if _holds(column_groups == runs) else column_groups
    return Codes(codes, scales, zeros, format, min(group, depth), column_groups, dtype)


def round_to_nearest(
    weight: Tensor, format: str, group: int | str | None, zeros: bool | None, dtype: torch.dtype
) -> Codes:
    """Scales come from each group's extremes, and are rounded before the codes are chosen."""
    _check_matrix("weight", weight)
    check_options(format, group, zeros)
    check_dtype(dtype)
    if not weight.is_floating_point():
        raise TypeError(f"weight is {weight.dtype}: pass floats, or call from_codes")
    (rows, depth), default = weight.shape[-2:], FORMATS[format]
    group, zeros = group or default.group, default.zeros if zeros is None else zeros
    size = min(depth, group if isinstance(group, int) else BLOCK if group == "block" else depth)
    x = F.pad(weight.detach(), (0, -depth % size)).float().contiguous().unflatten(-1, (-1, size))
    low, high = x.aminmax(dim=-1)
    extremes = torch.stack([-low, high]).clamp_min(0)
    if group in ("block", "tensor"):
        height = BLOCK if group == "block" else rows
        blocks = F.pad(extremes, (0, 0, 0, -rows % height)).unflatten(-2, (-1, height))
        extremes = _for_each_row(blocks.amax(-2), rows)
    scales = _scales(format, extremes, zeros).to(_scale_dtype(format, dtype))
    if not _holds(scales.isfinite() & extremes.isfinite()):
        raise ValueError(f"weight has a NaN or an infinity, or is too large for {dtype}")
    divisors = scales.float().where(scales > 0, 1)
    x, points = x / divisors[..., None], None
    if format == "fp8":
        codes = x.clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)
    elif default.code in TABLES:
        values, indices = x.new_tensor(TABLES[default.code]).sort(stable=True)
        nearest = torch.bucketize(x, (values[1:] + values[:-1]) / 2, out_int32=True)
        codes = indices.to(torch.uint8)[nearest]
    else:
        top = 2 ** int(format[-1]) - 1
        points = (extremes[0] / divisors).round().clamp(0, top).to(torch.uint8) if zeros else None
        x.round_().add_((top + 1) // 2 if points is None else points[..., None])
        codes = x.clamp_(0, top).to(torch.uint8)
    return Codes(codes.flatten(-2)[..., :depth], scales, points, format, size, None, dtype)


def _scales(format: str, extremes: Tensor, zeros: bool) -> Tensor:
    """`extremes` says how far each group reaches below zero, and how far above."""
    largest = extremes.amax(0)
    if format.startswith("int"):
        return (extremes.sum(0) if zeros else 2 * largest) / (2 ** int(format[-1]) - 1)
    if format == "mxfp4":  # a power of two that brings the largest to between 4 and 8
        return torch.exp2(torch.frexp(largest).exponent - 3.0)
    if format == "nvfp4":  # e4m3, times one number for the matrix
        unit = largest.amax((-2, -1), keepdim=True).clamp_min(1e-30) / (E2M1_MAX * E4M3_MAX)
        return (largest / (E2M1_MAX * unit)).to(E4M3).float() * unit
    return largest / (E4M3_MAX if format == "fp8" else 1)
