"""The steps before and after the experts' products. Only `experts` calls them.

A slot is one of a token's choices, and a row is a slot's place once they are sorted by expert.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cutegemm.kernels.experts.spec import CombineSpec, RouteSpec
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT, dtype_name
from cutegemm.ops.define import define
from cutegemm.ops.operator import Launch, Operator, Output
from cutegemm.ops.product import DTYPES, wide
from cutegemm.ops.splits import Split
from cutegemm.runtime.cache import Kernel, load_kernel
from cutegemm.runtime.device import Device

MOST_SLOTS, MOST_WIDTH = 2**30, 2**22


class Plan(NamedTuple):
    spec: RouteSpec | CombineSpec
    sizes: tuple[int, int, int]


@dataclass(slots=True)
class Route(Operator):
    """Return where each expert's rows end, each row's slot and token, and each slot's row.

    The sort is stable. The slots whose index names no expert come after the last expert's.
    """

    name = "route"
    results: ClassVar = 4

    indices: Tensor  # (tokens, choices), contiguous
    experts: int

    def check(self) -> None:
        indices = self.indices
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices is {indices.dtype}: pass int32 or int64")
        if indices.dim() != 2 or not indices.is_contiguous() or indices.numel() > MOST_SLOTS:
            raise ValueError(f"indices is no contiguous matrix of at most {MOST_SLOTS} elements")
        if not 0 < self.experts <= MOST_SLOTS:
            raise ValueError(f"there are {self.experts} experts: pass at least one")

    def outputs(self) -> list[Output]:
        rows = (self.indices.numel(),)
        shapes = (self.experts,), rows, rows, self.indices.shape
        return [Output.row_major(shape, torch.int32) for shape in shapes]

    def reference(self) -> list[Tensor]:
        indices, experts = self.indices.flatten(), self.experts
        ordered, slots = indices.where((indices >= 0) & (indices < experts), experts).sort(
            stable=True
        )
        ends = torch.searchsorted(ordered, torch.arange(experts).to(ordered), right=True)
        tokens = slots // max(self.indices.shape[1], 1)
        return [ends, slots, tokens, slots.argsort().view(self.indices.shape)]

    def plan(self, device: Device) -> Plan:
        sizes = self.indices.numel(), self.indices.shape[1], self.experts
        return Plan(RouteSpec(self.indices.itemsize), sizes)

    def launcher(self, plan: Plan, kernel: Kernel | None = None) -> Launch:
        kernel = kernel or load_kernel(plan.spec)
        return lambda _, values, stream: kernel((values[0], *values[2:], *plan.sizes), stream)


@dataclass(slots=True)
class Combine(Operator):
    """`(rows[places] * weights[..., None]).sum(1)`, with the places that `Route` has given."""

    name = "combine"

    rows: Tensor
    places: Tensor
    weights: Tensor | None

    def check(self) -> None:
        rows, places, weights = self.rows, self.places, self.weights
        if any(x.dim() != 2 or not x.is_contiguous() for _, x in self.tensors()):
            raise ValueError("rows, places and weights have to be contiguous matrices")
        if places.dtype != torch.int32 or places.numel() != len(rows) or rows.shape[1] > MOST_WIDTH:
            raise ValueError(f"pass an int32 place for each row, and rows of at most {MOST_WIDTH}")
        if any(x is not None and x.dtype not in DTYPES for x in (rows, weights)):
            raise TypeError("rows and weights have to be float16, bfloat16 or float32")
        if weights is not None and weights.shape != places.shape:
            raise ValueError(f"weights has shape {tuple(weights.shape)}, unlike the indices")

    def outputs(self) -> list[Output]:
        return [Output.row_major((self.places.shape[0], self.rows.shape[1]), self.rows.dtype)]

    def reference(self) -> list[Tensor]:
        rows = wide(self.rows)[self.places]
        return [(rows if self.weights is None else rows * self.weights[..., None]).sum(1)]

    def plan(self, device: Device) -> Plan:
        rows, weights, (tokens, choices) = self.rows, self.weights, self.places.shape
        is_aligned = (rows.data_ptr() | rows.shape[1] * rows.itemsize) % TMA_ALIGNMENT == 0
        weight_dtype = None if weights is None else dtype_name(weights.dtype)
        vector = TMA_ALIGNMENT // rows.itemsize if is_aligned else 1
        spec = CombineSpec(dtype_name(rows.dtype), weight_dtype, vector)
        return Plan(spec, (tokens, choices, rows.shape[1]))

    def launcher(self, plan: Plan, kernel: Kernel | None = None) -> Launch:
        kernel = kernel or load_kernel(plan.spec)

        def launch(arguments: Sequence[Any], values: list[Any], stream: int) -> None:
            kernel((*(address or 0 for address in values), *plan.sizes), stream)

        return launch

    def splits(self) -> Iterator[Split]:
        yield Split(1, {"rows": 1})


ROUTE, COMBINE = define(Route), define(Combine)
