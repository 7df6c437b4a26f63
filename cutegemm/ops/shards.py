"""From a DTensor to this rank's shard and back, for autograd too.

Each direction is the other's gradient, so second derivatives are placed rightly as well. With
torch's `to_local` and `from_local` they would not be.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from cutegemm import torch_private
from cutegemm.ops.alignment import example
from cutegemm.ops.operator import Output


class Layout(NamedTuple):
    """How a tensor and its gradient lie on a mesh. The shape and strides are the whole tensor's."""

    placements: tuple[Placement, ...]
    of_gradient: tuple[Placement, ...]
    shape: torch.Size
    strides: tuple[Any, ...]
    order: list[int]  # of the dimensions, the slowest first

    @staticmethod
    def of(placements: tuple, of_gradient: tuple, shape: Sequence, strides: Sequence) -> "Layout":
        """Keep the order of the strides, without their padding."""
        order = sorted(range(len(shape)), key=lambda dim: -(example(strides[dim]) or 0))
        dense = Output.row_major([shape[dim] for dim in order], torch.uint8).strides
        strides = tuple(dense[order.index(dim)] for dim in range(len(shape)))
        return Layout(placements, of_gradient, torch.Size(shape), strides, order)

    def for_gradient(self) -> "Layout":
        return Layout(self.of_gradient, self.placements, *self[2:])


def to_shard(x: Any, mesh: DeviceMesh, layout: Layout) -> Tensor:
    """Redistribute a DTensor, and return this rank's part."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Conversion.apply(x, mesh, layout, to_shard, from_shard)
    once = []
    if x.placements != layout.placements:
        # torch makes addends of a whole tensor by dividing it, which rounds. Here the first rank
        # keeps all of it, and the others take zeros.
        pairs = enumerate(zip(x.placements, layout.placements, strict=True))
        once = [axis for axis, (has, wanted) in pairs if wanted.is_partial() and has != wanted]
        placements = tuple(Replicate() if i in once else p for i, p in enumerate(layout.placements))
        x = x if placements == x.placements else x.redistribute(placements=placements)
    if isinstance(shard := x.to_local(), torch_private.AsyncCollectiveTensor):
        shard = shard.trigger_wait()
    return torch.zeros_like(shard) if any(map(mesh.get_local_rank, once)) else shard.detach()


def from_shard(shard: Tensor, mesh: DeviceMesh, layout: Layout) -> Tensor:
    if shard.requires_grad and torch.is_grad_enabled():
        return _Conversion.apply(shard, mesh, layout, from_shard, to_shard)
    # DTensor decides on views by the whole tensor's strides, so a shard's must be in their order.
    placements, _, shape, strides, order = layout
    if not (permuted := shard.permute(order)).is_contiguous():
        shard = permuted.contiguous().permute([*map(order.index, range(len(order)))])
    return DTensor.from_local(shard.detach(), mesh, placements, shape=shape, stride=strides)


class _Conversion(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mesh: DeviceMesh, layout: Layout, there: Callable, back: Callable
    ) -> Tensor:
        ctx.back, ctx.mesh, ctx.layout = back, mesh, layout
        ctx.set_materialize_grads(False)
        return there(x, mesh, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        found = None if grad is None else ctx.back(grad, ctx.mesh, ctx.layout.for_gradient())
        return found, None, None, None, None


def watch_writes(wholes: list[Tensor], shards: list[Tensor], results: Sequence[Tensor]) -> None:
    """Have autograd refuse a saved shard whose DTensor is written before the backward pass.

    A write to a DTensor does not count in its shard's version, so it is counted just before
    autograd looks. A traced graph has no writes.
    """
    if not (recorded := [x for x in results if x.requires_grad and type(x) is Tensor]):
        return
    watched: list[tuple] = [
        (torch_private.version_of(whole), *map(torch_private.without_memory, (whole, shard)))
        for whole, shard in zip(wholes, shards, strict=True)
        if not whole.is_inference()
    ]

    def count_writes(grad: Tensor) -> None:
        for version, whole, shard in watched:
            if torch_private.version_of(whole) != version:
                torch.autograd.graph.increment_version(shard)

    for result in recorded:
        result.register_hook(count_writes)
