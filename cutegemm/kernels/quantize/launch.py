"""Describes tensors to this family's kernels, and launches them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT, dtype_name
from cutegemm.kernels.quantize.spec import (
    CHUNK,
    PEAK_BLOCKS,
    SAMPLE,
    THREADS,
    Band,
    Geometry,
    QuantizeSpec,
    Tiling,
    TransposeSpec,
)
from cutegemm.runtime.cache import Kernel, as_argument, load_kernel

BAND_ROWS = 512  # at least: a block then has one round of loads


class QuantizePlan(NamedTuple):
    spec: QuantizeSpec
    geometry: Geometry
    copies_x: bool


def plan_quantize(x: Tensor, values: Tensor, scales: Tensor, recipe: str) -> QuantizePlan:
    """Describe an `x` that is not empty as (batch, rows, K). The results may be meta tensors."""
    sizes, strides = _fold(x, keep_rows=recipe == "128x128")
    if copies_x := len(sizes) > 3:
        rows = x.shape[-2] if recipe == "128x128" else math.prod(sizes[:-1])
        sizes = (math.prod(sizes[:-1]) // rows, rows, sizes[-1])
        strides = (rows * sizes[-1], sizes[-1], 1)
    aligned = _has_whole_chunks(0 if copies_x else x.data_ptr(), sizes, strides)
    spec = QuantizeSpec(dtype_name(x.dtype), dtype_name(values.dtype), recipe, aligned)
    pitch = values.stride(-2) if x.dim() > 1 else 0
    if recipe == "128x128":
        scale_strides = (math.prod(scales.shape[-2:]), scales.shape[-1], 1)
    else:
        scale_strides = (sizes[1], 1, scales.stride(-1))
    all_strides = strides, (sizes[1] * pitch, pitch, 1), scale_strides
    return QuantizePlan(spec, Geometry(sizes, all_strides, Tiling.of(spec, sizes)), copies_x)


def _has_whole_chunks(address: int, sizes: tuple, strides: tuple) -> bool:
    steps = *strides[:2], sizes[2]
    return address % TMA_ALIGNMENT == 0 and strides[2] == 1 and not any(n % CHUNK for n in steps)


def _fold(x: Tensor, keep_rows: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return at least three sizes and strides, with leading dimensions merged where they can be."""
    dimensions = list(zip(x.shape, x.stride(), strict=True))
    kept = 2 if keep_rows else 1
    merged: list[tuple[int, int]] = []
    for size, stride in dimensions[:-kept]:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    merged += dimensions[-kept:]
    sizes, strides = zip(*[(1, 0)] * (3 - len(merged)), *merged, strict=True)
    return sizes, strides


class QuantizeLauncher:
    """A compiled kernel with its launch arguments. Only pointers change between calls."""

    def __init__(self, plan: QuantizePlan) -> None:
        self._kernel, self._geometry = load_kernel(plan.spec), as_argument(plan.geometry)
        self._copies_x, self._two_passes = plan.copies_x, plan.spec.recipe == "tensor"

    def __call__(self, arguments: Sequence[Any], values: list[Any], stream: int) -> None:
        x, narrow, scales = values[0], values[-2], values[-1]
        peaks = scales  # not touched in one pass
        if self._copies_x:
            copy = arguments[0].contiguous()
            x = copy.data_ptr()
        if self._two_passes:
            workspace = torch_private.allocate_on_gpu((PEAK_BLOCKS,), (1,), torch.int32)
            peaks = workspace.data_ptr()
        self._kernel(x, narrow, scales, peaks, self._geometry, stream)


class TransposePlan(NamedTuple):
    spec: TransposeSpec
    geometries: tuple[Geometry, Geometry]  # of the matrix and of its transpose


def plan_transpose(x: Tensor, results: Sequence[Tensor], recipe: str, both: bool) -> TransposePlan:
    """`results` are the values and scales of the transpose and then, wanted or not, of `x`."""
    aligned = _has_whole_chunks(x.data_ptr(), (1, *x.shape), (0, *x.stride()))
    spec = TransposeSpec(dtype_name(x.dtype), dtype_name(results[0].dtype), recipe, aligned, both)

    def geometry(*tensors: Tensor) -> Geometry:
        sizes, strides = (1, *tensors[0].shape), tuple((0, *each.stride()) for each in tensors)
        return Geometry(sizes, strides, Tiling.of(spec, sizes))

    return TransposePlan(spec, (geometry(x, *results[2:]), geometry(x.T, *results[:2])))


class TransposeLauncher:
    """The outputs are the transpose's values and scales, and then any of the matrix's own."""

    def __init__(
        self, plan: TransposePlan, kernel: Kernel | None = None, allocate: Callable | None = None
    ) -> None:
        """The emulator brings its own `kernel`, and its own memory."""
        self._kernel, self._both = kernel or load_kernel(plan.spec), plan.spec.both
        self._allocate = allocate or torch_private.allocate_on_gpu
        self._geometries = as_argument(plan.geometries)
        self._peaks = plan.geometries[0].tiling.tiles * THREADS * (plan.spec.recipe == "row")

    def __call__(self, arguments: Sequence[Any], values: list[Any], stream: int) -> None:
        transposed = values[len(arguments) :][:2]
        straight, peaks = values[-2:] if self._both else (0, 0), 0
        if self._peaks:
            workspace = self._allocate((self._peaks,), (1,), torch.int16)
            peaks = workspace.data_ptr()
        self._kernel(values[0], *straight, *transposed, peaks, self._geometries, stream)


def band_rows(weight: Tensor) -> int:
    """Size a band so that a diagonal of sectors crosses its rows and its columns together."""
    k, elements = weight.shape[1], 2 * SAMPLE // weight.itemsize
    return max(BAND_ROWS, -(-k // elements) if weight.stride(1) == 1 else k * elements)


def list_bands(weight: Tensor, values: Tensor, scales: Tensor, hashes: Tensor) -> list[Band]:
    """Cut a weight (N, K) into bands for `refresh`. `hashes` has an int32 for each."""
    (n, k), rows = weight.shape, band_rows(weight)
    bands = []
    for i, top in enumerate(range(0, n, rows)):
        starts = (x.data_ptr() + top * x.stride(0) * x.itemsize for x in (weight, values, scales))
        hashed = hashes.data_ptr() + i * hashes.itemsize
        bands.append(Band._make((*starts, hashed, min(rows, n - top), k, *weight.stride())))
    return bands
