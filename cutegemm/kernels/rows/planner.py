"""Describes tensors to the row kernels, and chooses how threads share the rows."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from cutegemm.kernels.parts.hardware import (
    RESERVED_SHARED_BYTES,
    SM_SHARED_BYTES,
    WARP,
    ceil_div,
    dtype_name,
)
from cutegemm.kernels.rows.spec import (
    CHUNK_BYTES,
    MAX_LEADING,
    MAX_THREADS,
    PARAMETERS,
    Geometry,
    Kind,
    RowSpec,
    Tiling,
)
from cutegemm.runtime.device import MAX_CLUSTER, Device

THREADS = 128  # of a block, unless one row needs more
MORE_THREADS = 256  # for long rows, and where each block leaves partial sums
STAGED_BYTES = 32 * 1024  # of a block, while the cluster can still grow
MAX_STAGED_BYTES = SM_SHARED_BYTES - 2 * RESERVED_SHARED_BYTES
ROPE_HEADS = 4  # for which a thread loads cos and sin once


class RowPlan(NamedTuple):
    spec: RowSpec
    geometry: Geometry
    copied: tuple[str, ...] = ()  # the operands that are made contiguous first

    def __str__(self) -> str:
        spec, tiling = self.spec, self.geometry.tiling
        held = f"{tiling.parts} × " * spec.long + f"{spec.chunks} × {spec.vector}"
        return (
            f"{tiling.lanes} threads a row"
            + f" in each of {tiling.cluster} blocks" * (tiling.cluster > 1)
            + f", {held} elements a thread"
            + (", in shared memory" if spec.staged else ", read again" * spec.long)
        )


def plan_rows(kind: Kind, tensors: dict[str, Tensor], device: Device, dim: int = -1) -> RowPlan:
    """Plan a reduction along one dimension of an x that is not empty. Meta tensors will do."""
    operands = {name: x.movedim(dim, -1) for name, x in tensors.items()}
    *leading, width = operands["x"].shape
    sizes, strides = _fold(leading, operands)
    if len(sizes) > MAX_LEADING:
        strided = {name: x for name, x in tensors.items() if not x.is_contiguous()}
        strided.pop("out", None)  # whose 8-bit rows may be padded
        copies = {name: x.new_empty(x.shape, device="meta") for name, x in strided.items()}
        return plan_rows(kind, tensors | copies, device, dim)._replace(copied=tuple(copies))
    rows, vector = math.prod(sizes), _vector(operands, width)
    spec = RowSpec(kind, _types(operands), vector, leading=1 if len(sizes) <= 1 else MAX_LEADING)
    if spec.persistent:
        spec, tiling = _tile_backward(spec, rows, width, device)
    elif strides[0][-2:-1] == (1,) and width > 1:
        spec, tiling = _tile_columns(spec, rows, width, device)
    else:
        if vector == 1 and _are_ragged_alike(operands, width):
            spec = replace(spec, vector=CHUNK_BYTES // operands["x"].itemsize, ragged=True)
        spec, tiling = _tile(spec, rows, width, device)
    padding = MAX_LEADING - len(sizes)
    strides = [(0,) * padding + each for each in strides]
    geometry = Geometry(rows, (*[1] * padding, *sizes, width), tuple(strides), 0, tiling)
    return RowPlan(spec, geometry)


def plan_rope(kind: Kind, operands: dict[str, Tensor], interleaved: bool) -> RowPlan:
    """Each operand has four dimensions, and cos and sin are expanded to x's first three."""
    (batch, heads, length, width), rotated = operands["x"].shape, operands["cos"].shape[3]
    vector = _vector(operands, math.gcd(width, rotated // 2))
    shared = heads > 1 and operands["cos"].stride(1) == operands["sin"].stride(1) == 0
    chunks = ROPE_HEADS if shared else 1
    spec = RowSpec(kind, _types(operands), vector, chunks, interleaved=interleaved)
    lanes = min(ceil_div(width, 2 * vector), THREADS)
    levels, parts = THREADS // lanes, ceil_div(width, 2 * vector * lanes)
    rows = batch * length * ceil_div(heads, chunks)
    tiling = Tiling(lanes, levels, ceil_div(rows, levels) * parts, parts=parts)
    strides = tuple(x.stride() for x in operands.values())
    return RowPlan(spec, Geometry(rows, (batch, heads, length, width), strides, rotated, tiling))


def _types(operands: dict[str, Tensor]) -> tuple[tuple[str, str], ...]:
    return tuple((name, dtype_name(x.dtype)) for name, x in operands.items())


def _fold(leading: list[int], operands: dict[str, Tensor]) -> tuple[list[int], list[tuple]]:
    """Merge the leading dimensions wherever every operand allows. Return sizes and strides."""
    sizes: list[int] = []
    merged: list[tuple] = []
    for i, size in enumerate(leading):
        steps = tuple(0 if name in PARAMETERS else x.stride(i) for name, x in operands.items())
        if merged and merged[-1] == tuple(size * step for step in steps):
            sizes[-1], merged[-1] = sizes[-1] * size, steps
        elif size > 1:
            sizes.append(size)
            merged.append(steps)
    return sizes, list(zip(*merged, (x.stride(-1) for x in operands.values()), strict=True))


def _vector(operands: dict[str, Tensor], width: int) -> int:
    """Count the elements of a chunk: all operands must start and step on whole chunks."""
    vector = CHUNK_BYTES // operands["x"].itemsize
    for name, x in operands.items():
        steps = (step for size, step in zip(x.shape[:-1], x.stride(), strict=False) if size > 1)
        whole = x.stride(-1) == 1 and math.gcd(vector, width, *steps) == vector
        if name != "scales" and (not whole or x.data_ptr() % CHUNK_BYTES):
            return 1
    return vector


def _are_ragged_alike(operands: dict[str, Tensor], width: int) -> bool:
    """Whether every operand's row starts at the same place in a chunk, as in contiguous tensors."""
    steps = {x.stride() for name, x in operands.items() if name not in PARAMETERS}
    alike = len({tuple(step % 8 for step in each) for each in steps}) == 1
    whole = all(x.stride(-1) == 1 and x.data_ptr() % CHUNK_BYTES == 0 for x in operands.values())
    return alike and whole and width >= 2 * WARP and "scales" not in operands


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _lanes(spec: RowSpec, width: int) -> int:
    """Count the threads of a block that has `width` columns of a row at once."""
    count = max(ceil_div(width, spec.vector * spec.chunks), spec.vector * spec.ragged)
    return _power_of_two(count) if count < WARP else ceil_div(count, WARP) * WARP


def _tile(spec: RowSpec, rows: int, width: int, device: Device) -> tuple[RowSpec, Tiling]:
    """A row stays in a block's registers if it fits, and else in a cluster's shared memory."""
    options = [replace(spec, chunks=chunks) for chunks in _chunk_counts(spec)]
    if fitting := [each for each in options if _lanes(each, width) <= MAX_THREADS]:
        spec = min(fitting, key=lambda each: each.chunks * _lanes(each, width))
        lanes = _lanes(spec, width)
        levels = max(THREADS // lanes, 1)
        early = "weight" in spec.types and rows * lanes <= device.sms * MAX_THREADS
        return replace(spec, early=early), Tiling(lanes, levels, ceil_div(rows, levels))
    spec, needed = options[0], _lanes(options[0], width)
    size = needed * spec.part_bytes
    cluster = min(_power_of_two(ceil_div(size, STAGED_BYTES)), MAX_CLUSTER)
    threads = MORE_THREADS if size <= 2 * STAGED_BYTES * cluster else MAX_THREADS
    parts = ceil_div(needed, cluster * threads)
    lanes = _lanes(spec, ceil_div(width, cluster * parts))
    staged = parts * lanes * spec.part_bytes <= MAX_STAGED_BYTES
    spec = replace(spec, clustered=True, long=True, staged=staged)
    return spec, Tiling(lanes, 1, rows, cluster, parts)


def _chunk_counts(spec: RowSpec) -> tuple[int, ...]:
    """List the chunks that a thread can hold with no spill. Three suit widths such as 768."""
    if spec.vector == 1:
        return (8,)
    parameters = {dtype for name, dtype in spec.operands if name in PARAMETERS}
    is_wider = "float32" in parameters and spec.types["x"] != "float32"
    return (2,) if is_wider or (parameters and spec.ragged) or "residual" in spec.types else (4, 3)


def _tile_columns(spec: RowSpec, rows: int, width: int, device: Device) -> tuple[RowSpec, Tiling]:
    """A row gets the lanes that fill the GPU, while a block's rows still span a sector."""
    spec = replace(spec, chunks=16 if spec.kind == "softmax" else 4, long=True, columns=True)
    filling = min(ceil_div(device.sms * spec.resident_threads, rows), WARP)
    wanted = max(filling, MAX_THREADS // _power_of_two(rows))
    lanes = _power_of_two(min(wanted, ceil_div(width, spec.chunks)))
    levels, parts = MAX_THREADS // lanes, ceil_div(width, lanes * spec.chunks)
    return spec, Tiling(lanes, levels, ceil_div(rows, levels), 1, parts)


def _tile_backward(spec: RowSpec, rows: int, width: int, device: Device) -> tuple[RowSpec, Tiling]:
    """A thread keeps the same columns in every row, and their sums in its registers."""
    spec = replace(spec, chunks=2 if spec.vector > 1 else 4)
    needed = _lanes(spec, width)
    cluster = min(_power_of_two(ceil_div(needed, MAX_THREADS)), MAX_CLUSTER)
    parts = ceil_div(needed, cluster * MAX_THREADS)
    lanes = _lanes(spec, ceil_div(width, cluster * parts))
    levels = max(MORE_THREADS // lanes, 1)
    resident = device.clusters[cluster - 1] * (spec.resident_threads // (lanes * levels))
    tiling = Tiling(lanes, levels, min(resident, ceil_div(rows, levels)), cluster, parts)
    return replace(spec, clustered=cluster > 1, long=parts > 1), tiling
