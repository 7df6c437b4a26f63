"""Decides where a call's tensors have to lie on a device mesh, from its operator's `splits`.

Each dimension of the mesh takes the split that needs the least communication.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from cutegemm.ops.alignment import example
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.product import Shape
from cutegemm.ops.shards import Layout
from cutegemm.ops.splits import PARTIAL, Cut, Split

WHOLE = Split(None, {})  # every rank computes all of the call
REPLICATE, SUM = Replicate(), Partial()


class Placing(NamedTuple):
    """The layouts of a call's tensors, in their order, and of its results."""

    arguments: list[Layout]
    results: list[Layout]
    unfused: bool


def place(call: Operator, mesh: Shape) -> Placing:
    """Check a call on DTensors, and place it on a mesh of this shape."""
    call.validate()  # on the whole shapes, so that all ranks raise or none does
    tensors, outputs = dict(call.tensors()), call.outputs()
    splits = _choose(call, tensors, outputs[0], mesh)
    return Placing(
        [
            _layout(splits, [_cut(each, field, x) for each in splits], x)
            for field, x in tensors.items()
        ],
        [_layout(splits, [each.result for each in splits], output) for output in outputs],
        any(split.unfused for split in splits),
    )


def _choose(call: Operator, tensors: dict[str, Any], output: Output, mesh: Shape) -> list[Split]:
    """Choose a split for each dimension of the mesh. Of equally good ones the first wins."""
    splits = [x for x in call.splits() if type(x.result) is not int or output.shape[x.result] != 1]
    chosen: list[Split] = []
    for axis, ranks in enumerate(mesh):
        allowed = [WHOLE]
        for split in splits:
            earlier = (n for n, other in zip(mesh, chosen, strict=False) if other is split)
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


def _layout(splits: Sequence[Split], cuts: Sequence[Cut], like: Tensor | Output) -> Layout:
    """Where ranks share the work, each finds an addend of a replicated tensor's gradient."""
    duals: list[Cut] = [
        None if cut == PARTIAL else PARTIAL if cut is None and split is not WHOLE else cut
        for split, cut in zip(splits, cuts, strict=True)
    ]
    own, gradient = (tuple(_placement(x, len(like.shape)) for x in xs) for xs in (cuts, duals))
    strides = like.strides if isinstance(like, Output) else like.stride()
    return Layout.of(own, gradient, like.shape, strides)
