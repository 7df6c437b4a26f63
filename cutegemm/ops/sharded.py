"""Runs any operator on DTensors.

The arguments are redistributed to fit its sharding rule, and each rank makes an ordinary call on
its shards, which records its own gradient. So one rule serves the forward and the backward pass.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from cutegemm import torch_private
from cutegemm.ops.custom_op import autocast
from cutegemm.ops.operator import Operator
from cutegemm.ops.placing import Placing, place
from cutegemm.ops.repeats import MAX_REMEMBERED
from cutegemm.ops.shards import from_shard, to_shard, watch_writes
from cutegemm.ops.splits import declared, is_sharded

_placings: dict[tuple, Placing] = {}


@torch.compiler.allow_in_graph
def run_sharded(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    """Dynamo records this as one call, and AOTAutograd traces it down to the shards."""
    declaration, on_one_rank = declared[name]
    call = declaration(*arguments)
    if torch_private.is_any_autocast_enabled():  # first, so that the collectives move 16 bits
        call = replace(call, **{x: autocast(getattr(call, x)) for x in call.autocast()})
        with torch_private.without_autocast():
            return run_sharded(name, *call.arguments())
    tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
    mesh = _mesh_of(call, tensors)
    placing = _placing(call, arguments, tuple(mesh.shape))
    if placing.unfused:
        return (call.unfused().to(call.outputs()[0].dtype),)
    pairs = zip(tensors.items(), placing.arguments, strict=True)
    shards = {i: to_shard(x, mesh, layout) for (i, x), layout in pairs}
    local = tuple(shards.get(i, x) for i, x in enumerate(arguments))
    found = on_one_rank(local)[: len(placing.results)]
    results = [from_shard(x, mesh, own) for x, own in zip(found, placing.results, strict=True)]
    watch_writes([*tensors.values(), *results], [*shards.values(), *found], found)
    return tuple(results)


def _placing(call: Operator, arguments: tuple, mesh: tuple[int, ...]) -> Placing:
    if torch_private.count_dispatch_modes():  # as when tracing, where sizes may be symbols
        return place(call, mesh)
    described = (
        (x.placements, x.shape, x.stride(), x.dtype) if is_sharded(x) else x for x in arguments
    )
    if (placing := _placings.get(key := (type(call), mesh, *described))) is None:
        if len(_placings) >= MAX_REMEMBERED:
            _placings.clear()
        placing = _placings[key] = place(call, mesh)
    return placing


def _mesh_of(call: Operator, tensors: dict[int, Any]) -> DeviceMesh:
    def name(i: int) -> str:
        return call.say(call.parameters()[i].name)

    first, mesh = next((i, x.device_mesh) for i, x in tensors.items() if is_sharded(x))
    for i, x in tensors.items():
        if not is_sharded(x):
            raise TypeError(
                f"{name(first)} is a DTensor and {name(i)} is not: say how {name(i)} is placed, "
                "with DTensor.from_local or distribute_tensor"
            )
        if x.device_mesh != mesh:
            raise ValueError(f"{name(i)} and {name(first)} are on different meshes: use one")
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the mesh of {name(first)}: call on those that are")
    return mesh
