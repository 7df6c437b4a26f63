"""A check of layers that train in FP8. Every rank runs it."""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cutegemm
from tests.distributed.models import assert_close, step


def shards_of_whole_blocks_agree_with_one_process(mesh, fsdp):
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).half()
    alone, (x, seed) = copy.deepcopy(model), torch.randn(2, 2, 128, 256).half()
    if fsdp:
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for each in (model, alone):
        assert not cutegemm.swap_linears(each, fp8_training="block").not_in_fp8
    own = mesh.get_local_rank() if fsdp else ...
    for found, expected in zip(step(model, x[own], seed[own]), step(alone, x, seed), strict=True):
        assert_close(found, expected[own])
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(found.grad, expected.grad / (1 + fsdp))
