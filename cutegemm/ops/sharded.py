"""Runs any operator on DTensors, by its `splits`.

Each dimension of the mesh takes the split that needs the least communication. The arguments are
redistributed to fit, and each rank makes an ordinary call on its shards, which records its own
gradient. So the rule for the forward pass serves the backward pass too.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from cutegemm import torch_private
from cutegemm.ops.alignment import example
from cutegemm.ops.custom_op import autocast
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.shards import Layout, from_shard, to_shard, watch_writes
from cutegemm.ops.splits import PARTIAL, Cut, Split, declared, is_sharded

WHOLE = Split(None, {})  # every rank computes all of the call
REPLICATE, SUM = Replicate(), Partial()


@torch.compiler.allow_in_graph
def run_sharded(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    """Dynamo records this as one call, and AOTAutograd traces it down to the shards."""
    declaration, on_one_rank = declared[name]
    call = declaration(*arguments)
    if torch_private.is_any_autocast_enabled():  # first, so that the collectives move 16 bits
        call = replace(call, **{x: autocast(getattr(call, x)) for x in call.autocast()})
    tensors = dict(call.tensors())
    mesh = _mesh_of(call, tensors)
    call.validate()  # on the whole shapes, so that all ranks raise or none does
    outputs = call.outputs()
    splits = _choose(call, tensors, outputs[0], mesh)
    with torch_private.without_autocast():
        if any(split.unfused for split in splits):
            return (call.unfused().to(outputs[0].dtype),)
        shards = {
            field: to_shard(x, _layout(mesh, splits, [_cut(each, field, x) for each in splits], x))
            for field, x in tensors.items()
        }
        found = on_one_rank(replace(call, **shards).arguments())[: len(outputs)]
    cuts = [split.result for split in splits]
    results = tuple(
        from_shard(shard, _layout(mesh, splits, cuts, output))
        for shard, output in zip(found, outputs, strict=True)
    )
    watch_writes([*tensors.values(), *results], [*shards.values(), *found], found)
    return results


def _mesh_of(call: Operator, tensors: dict[str, Any]) -> DeviceMesh:
    first, mesh = next((call.say(f), x.device_mesh) for f, x in tensors.items() if is_sharded(x))
    for field, x in tensors.items():
        name = call.say(field)
        if not is_sharded(x):
            raise TypeError(
                f"{first} is a DTensor and {name} is not: say how {name} is placed, with "
                "DTensor.from_local or distribute_tensor"
            )
        if x.device_mesh != mesh:
            raise ValueError(f"{name} and {first} are on different meshes: put them on one")
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the mesh of {first}: call only on those that are")
    return mesh


def _choose(
    call: Operator, tensors: dict[str, Any], output: Output, mesh: DeviceMesh
) -> list[Split]:
    """Choose a split for each dimension of the mesh. Of equally good ones the first wins."""
    splits = [x for x in call.splits() if type(x.result) is not int or output.shape[x.result] != 1]
    chosen: list[Split] = []
    for axis, ranks in enumerate(mesh.shape):
        allowed = [WHOLE]
        for split in splits:
            earlier = (n for n, other in zip(mesh.shape, chosen, strict=False) if other is split)
            if split.units is None or split.units % (ranks * math.prod(earlier)) == 0:
                allowed.append(split)
        chosen.append(min(allowed, key=functools.partial(_cost, tensors, axis)))
    return chosen


def _cost(tensors: dict[str, Any], axis: int, split: Split) -> tuple[int, bool, int]:
    """Count the collectives, say whether a sum is left to be made, and count the bytes moved."""
    moved = [
        (example(x.numel()) or 0) * x.itemsize
        for field, x in tensors.items()
        if not (has := x.placements[axis]).is_replicate()
        and has != _placement(_cut(split, field, x), x.dim())
    ]
    return len(moved) + split.unfused, split.result == PARTIAL and not split.unfused, sum(moved)


def _cut(split: Split, field: str, x: Tensor) -> Cut:
    cut = split.cuts.get(field)
    if type(cut) is int and split.result != PARTIAL and (-cut > x.dim() or x.shape[cut] == 1):
        return None
    return cut


def _placement(cut: Cut, rank: int) -> Placement:
    return Shard(cut % rank) if isinstance(cut, int) else SUM if cut == PARTIAL else REPLICATE


def _layout(
    mesh: DeviceMesh, splits: Sequence[Split], cuts: Sequence[Cut], like: Tensor | Output
) -> Layout:
    """Where ranks share the work, each finds an addend of a replicated tensor's gradient."""
    duals: list[Cut] = [
        None if cut == PARTIAL else PARTIAL if cut is None and split is not WHOLE else cut
        for split, cut in zip(splits, cuts, strict=True)
    ]
    own, gradient = (tuple(_placement(x, len(like.shape)) for x in xs) for xs in (cuts, duals))
    strides = like.strides if isinstance(like, Output) else like.stride()
    return Layout(mesh, own, gradient, like.shape, strides)
