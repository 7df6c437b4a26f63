"""Checks of whole models under `parallelize_module` and `fully_shard`. Every rank runs them."""

import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import cutegemm
from cutegemm.backend import compiler, products
from tests.distributed.cases import CASES
from tests.distributed.operators import along, compare
from tests.integration.logged import logged_calls

WIDTH, HEAD = 32, 8
# A value passes through several layers, each of which rounds its partial sums to float16.
ROUNDING = 16 * 2**-11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )
        self.k = nn.Linear(WIDTH, WIDTH, bias=False)  # softmax would cancel a bias

    def forward(self, x):
        normal = self.norm(x)
        projections = (layer(normal) for layer in (self.q, self.k, self.v))
        q, k, v = (y.unflatten(2, (-1, HEAD)).transpose(1, 2) for y in projections)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + F.gelu(self.down(F.silu(self.gate(x)) * self.up(x)))


def parallelize(model, mesh, sequence=False):
    tokens = Shard(1) if sequence else Replicate()
    plan = dict.fromkeys(("q", "k", "v", "gate", "up"), ColwiseParallel(input_layouts=tokens))
    plan |= dict.fromkeys(("out", "down"), RowwiseParallel(output_layouts=tokens))
    parallelize_module(model, mesh, plan | ({"norm": SequenceParallel()} if sequence else {}))


def step(run, x, seed):
    (y := run(x := x.clone().requires_grad_())).backward(seed)
    return y.detach(), x.grad


def assert_close(found, expected):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    assert (found.float() - expected.float()).norm() <= ROUNDING * expected.float().norm()


def assert_trains_alike(model, alone, run, own=lambda x: x, ranks=1):
    """`own` takes a rank's part of the batch. FSDP takes the mean of so many ranks' gradients."""
    x, seed = torch.randn(2, 4, 8, WIDTH).half()
    for found, expected in zip(step(run, own(x), own(seed)), step(alone, x, seed), strict=True):
        assert_close(found, own(expected))
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(found.grad * ranks, expected.grad)


def tensor_parallel(mesh, swap_first, sequence):
    alone = Block().half()
    ours, torchs = copy.deepcopy(alone), copy.deepcopy(alone)
    if swap_first:
        cutegemm.swap_linears(ours)
    for model in (ours, torchs):
        parallelize(model, mesh, sequence)
    assert len(cutegemm.swap_linears(ours).swapped) == 7

    def own(x):
        return x.chunk(mesh.size(), 1)[mesh.get_rank()] if sequence else x

    with logged_calls() as log:
        assert_trains_alike(ours, alone, ours, own)
    assert [name for name, *_ in log] == ["gemm"] * 21
    counts = []
    for model in (ours, torchs):
        model.zero_grad()
        with CommDebugMode() as mode:
            step(model, *(own(x) for x in torch.randn(2, 4, 8, WIDTH).half()))
        counts.append(mode.get_total_counts())
    assert 0 < counts[0] <= counts[1]


def fully_sharded(mesh, swap_first):
    """The parameters are float32, and one linear layer is sharded by itself."""
    model, data = Block().half().float(), mesh["dp"] if mesh.ndim == 2 else mesh
    alone = copy.deepcopy(model).half()
    if swap_first:
        cutegemm.swap_linears(model)
    if mesh.ndim == 2:
        parallelize(model, mesh["tp"])
    for module in (model.gate, model):
        fully_shard(module, mesh=data, mp_policy=MixedPrecisionPolicy(torch.float16))
    assert len(cutegemm.swap_linears(model).swapped) == 7

    def own(x):
        return x.chunk(data.size())[data.get_local_rank()]

    for calls in (21, 0):
        with logged_calls() as log:
            assert_trains_alike(model, alone, model, own, data.size())
        assert len(log) == calls and isinstance(model.gate, FSDPModule)
        assert cutegemm.restore_linears(model) == (7 if calls else 0)


@contextlib.contextmanager
def backend_on_the_cpu(generates_code):
    torch.compiler.reset()
    inner = compiler.compile_fx_inner if generates_code else compiler._skip
    with (
        mock.patch.object(products, "unusable", lambda device: None),
        mock.patch.object(compiler, "compile_fx_inner", inner),
    ):
        yield


def compiled_model(mesh, swaps, sequence, generates_code):
    alone = Block().half()
    parallelize(model := copy.deepcopy(alone), mesh, sequence)
    if swaps:
        cutegemm.swap_linears(model)

    def own(x):
        return x.chunk(mesh.size(), 1)[mesh.get_rank()] if sequence else x

    with backend_on_the_cpu(generates_code), logged_calls() as log:
        run = torch.compile(model, backend="cutegemm", fullgraph=True)
        assert_trains_alike(model, alone, run, own)
    assert {"gemm", "attention_keeping"} <= {name for name, *_ in log}
    assert not cutegemm.compile_report().left


def compiled_calls(mesh, name, letters, dynamic):
    case = CASES[name]
    with backend_on_the_cpu(generates_code=False):
        run = torch.compile(case.call, backend="cutegemm", fullgraph=True, dynamic=dynamic)
        compare(mesh, case, [along(case, letter) for letter in letters], run)
