"""From a DTensor to this rank's shard and back, for autograd too.

Each direction is the other's gradient, so second derivatives are placed rightly as well. With
torch's `to_local` and `from_local` they would not be.
"""

from collections.abc import Sequence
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

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    of_gradient: tuple[Placement, ...]
    shape: Sequence[Any]
    strides: Sequence[Any]

    def for_gradient(self) -> "Layout":
        return Layout(self.mesh, self.of_gradient, self.placements, self.shape, self.strides)


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        # torch makes addends of a whole tensor by dividing it, which rounds. Here the first rank
        # keeps all of it, and the others take zeros.
        pairs = enumerate(zip(x.placements, layout.placements, strict=True))
        once = [axis for axis, (has, wanted) in pairs if wanted.is_partial() and has != wanted]
        placements = tuple(Replicate() if i in once else p for i, p in enumerate(layout.placements))
        if placements != x.placements:
            x = x.redistribute(placements=placements)
        if isinstance(shard := x.to_local(), torch_private.AsyncCollectiveTensor):
            shard = shard.trigger_wait()
        if any(layout.mesh.get_local_rank(axis) for axis in once):
            return torch.zeros_like(shard)
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else from_shard(grad, ctx.layout.for_gradient()), None


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        # DTensor decides on views by the whole tensor's strides, so a shard's have to match them.
        order = sorted(range(shard.dim()), key=lambda dim: -(example(layout.strides[dim]) or 0))
        back = [order.index(dim) for dim in range(shard.dim())]
        dense = Output.row_major([layout.shape[dim] for dim in order], shard.dtype).strides
        if not (permuted := shard.permute(order)).is_contiguous():
            shard = permuted.contiguous().permute(back)
        whole: Any = {"shape": torch.Size(layout.shape), "stride": tuple(dense[i] for i in back)}
        return DTensor.from_local(shard.detach(), layout.mesh, layout.placements, **whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else to_shard(grad, ctx.layout.for_gradient()), None


to_shard, from_shard = _ToShard.apply, _FromShard.apply


def watch_writes(wholes: list[Tensor], shards: list[Tensor], results: Sequence[Tensor]) -> None:
    """Have autograd refuse a saved shard whose DTensor is written before the backward pass.

    A write to a DTensor does not count in its shard's version, so it is counted just before
    autograd looks. A traced graph has no writes.
    """
    if not (recorded := [x for x in results if x.requires_grad and type(x) is Tensor]):
        return
    watched = [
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
