"""From tensors of any rank and strides to the problem that the kernel sees."""

import itertools
import math
from typing import NamedTuple, cast

import torch

from cutegemm.calls.request import MAX_EXTENT, Request
from cutegemm.planning.problem import TMA_ALIGNMENT, Operand, Problem, Strides
from cutegemm.planning.spec import ITEM_BYTES, DType

A, B, OUT, C, BIAS = range(5)
ZEROS = 8  # with K = 0, both operands become one row of this many zeros, repeated


class View(NamedTuple):
    """All that lowering needs of a tensor."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address_aligned: bool = True

    @staticmethod
    def of(tensor: torch.Tensor) -> "View":
        aligned = tensor.data_ptr() % TMA_ALIGNMENT == 0
        return View(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), aligned)

    def strides_as(self, rank: int) -> list[int]:
        """After broadcasting to `rank` dimensions: 0 wherever the view does not vary."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own

    def padded(self) -> "View":
        """A copy that TMA can address, with the same major mode. An expanded batch stays one."""
        shape = [
            1 if stride == 0 and i < len(self.shape) - 2 else size
            for i, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        ]
        order = list(reversed(range(len(shape))))
        if len(shape) > 1 and shape[-2] > 1 and 0 < self.strides[-2] < self.strides[-1]:
            order[:2] = order[1], order[0]
        multiple = 64 if shape[order[0]] >= 512 else 8  # long rows start on an L2 line
        strides, step = [1] * len(shape), math.ceil(shape[order[0]] / multiple) * multiple
        for dimension in order[1:]:
            strides[dimension], step = step, step * shape[dimension]
        return View(self.dtype, tuple(shape), tuple(strides))


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of a, b, out, c and the bias


class Lowered(NamedTuple):
    problem: Problem
    copies: tuple[View | None, View | None]  # of a and b, where TMA cannot address them
    outer: tuple[Dimension, ...]  # batch dimensions past the kernel's two, walked by the host
    empty_k: bool

    def offsets(self) -> list[tuple[int, ...]]:
        """For each launch, how many bytes into a, b, out, c and the bias it starts."""
        problem = self.problem
        operands = (problem.a, problem.b, problem.out, problem.c, problem.bias)
        sizes = [ITEM_BYTES[operand.dtype] if operand else 0 for operand in operands]
        return [
            tuple(
                size * sum(i * d.strides[role] for i, d in zip(index, self.outer, strict=True))
                for role, size in enumerate(sizes)
            )
            for index in itertools.product(*(range(dimension.size) for dimension in self.outer))
        ]


def dtype_name(dtype: torch.dtype) -> DType:
    return cast(DType, str(dtype).removeprefix("torch."))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(max(math.prod(shape[i + 1 :]), 1) for i in range(len(shape)))


def lower(
    request: Request, shape: tuple[int, ...], pad: tuple[bool, bool] = (True, True)
) -> Lowered:
    """`request` has passed its checks, and its result, of this `shape`, is not empty.

    `pad` says whether a, and b, become a padded copy should TMA be unable to address them.
    """
    tensors = (request.a, request.b, request.out, request.c, request.bias)
    views = [None if tensor is None else View.of(tensor) for tensor in tensors]
    if views[OUT] is None:
        views[OUT] = View(dtype_name(request.result_dtype()), shape, contiguous_strides(shape))
    copies: list[View | None] = [None, None]
    while True:
        problem, outer = _describe(request, views)
        stuck = [
            role
            for role, operand, rows in ((A, problem.a, problem.m), (B, problem.b, problem.n))
            if pad[role] and not operand.orientation(rows, problem.k)[1]
        ]
        if not stuck:
            return Lowered(problem, (copies[A], copies[B]), outer, request.a.shape[-1] == 0)
        # A copy has other strides, which may change how the batch dimensions merge.
        views[stuck[0]] = copies[stuck[0]] = cast(View, views[stuck[0]]).padded()


def _describe(request: Request, views: list[View | None]) -> tuple[Problem, tuple[Dimension, ...]]:
    a, b, out = (cast(View, view) for view in views[:3])
    has_m, has_n = len(a.shape) > 1, len(b.shape) > 1
    batch = out.shape[: len(out.shape) - has_m - has_n]
    m, n = out.shape[len(batch)] if has_m else 1, out.shape[-1] if has_n else 1
    k = a.shape[-1]

    # Every operand as (batch..., rows, columns), with b as (N, K).
    strides = [view.strides_as(len(batch) + 2) for view in (a, b)]
    if has_n and not request.form.b_transposed:
        strides[B][-2:] = strides[B][-1], strides[B][-2]
    if k == 0:
        k, strides = ZEROS, [[0] * (len(batch) + 1) + [1] for _ in (A, B)]
    for view in views[OUT:]:
        full = view.strides_as(len(out.shape)) if view else [0] * len(out.shape)
        rows, columns = full[len(batch)] if has_m else 0, full[-1] if has_n else 0
        strides.append([*full[: len(batch)], rows, columns])

    # M is one more dimension over which b is the same, so a batch that shares b may merge with it.
    along_m = tuple(0 if role == B else each[-2] for role, each in enumerate(strides))
    batches = [Dimension(size, tuple(each[i] for each in strides)) for i, size in enumerate(batch)]
    merged = _merge([Dimension(m, along_m), *reversed(batches)])
    unit = Dimension(1, (0,) * len(views))
    row = merged.pop(0) if merged and merged[0].strides[B] == 0 else unit
    merged.sort(key=lambda dimension: -dimension.size)
    first, second, outer = *[*merged, unit, unit][:2], tuple(merged[2:])

    def operand(role: int, view: View) -> Operand:
        own: Strides = (
            strides[B][-2] if role == B else row.strides[role],
            strides[role][-1],
            first.strides[role],
            second.strides[role],
        )
        starts = [dimension.strides[role] * ITEM_BYTES[view.dtype] for dimension in outer]
        aligned = view.address_aligned and all(start % TMA_ALIGNMENT == 0 for start in starts)
        return Operand(view.dtype, own, aligned)

    c, bias = (view and operand(role, view) for role, view in enumerate(views[C:], C))
    operands = (operand(A, a), operand(B, b), operand(OUT, out), c, bias)
    activated = request.activation is not None
    return Problem(row.size, n, k, (first.size, second.size), *operands, activated), outer


def _merge(dimensions: list[Dimension]) -> list[Dimension]:
    """Join neighbours, innermost first, that every operand walks with one stride."""
    merged: list[Dimension] = []
    for dimension in dimensions:
        if dimension.size == 1:
            continue
        if (
            merged
            and dimension.strides == tuple(merged[-1].size * step for step in merged[-1].strides)
            and dimension.size * merged[-1].size <= MAX_EXTENT
        ):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * dimension.size)
        else:
            merged.append(dimension)
    return merged
