"""The backend with the real kernels."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from transformers.pytorch_utils import Conv1D

from cutegemm import compile_report
from cutegemm.backend import weights
from tests.integration.backend.harness import (
    QUANTIZED_ERROR,
    SMALL_MODELS,
    Decoder,
    check,
    compiled,
    error,
    forward_calls,
    fused,
    layers_left,
    randn,
    weight,
)

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("name", "training", "autocast"),
    [("gpt2", True, False), ("gpt2", True, True), ("llama", True, False), ("bert", False, False)],
)
def test_models(name, training, autocast):
    make, forward = SMALL_MODELS[name]
    model = make().to("cuda", torch.float32 if autocast else torch.bfloat16).train(training)
    run = compiled(model, dynamic=not training)
    for shape in ((4, 64),) if training else ((4, 64), (3, 21)):
        tokens = torch.randint(100, shape, device="cuda")
        check(model, tokens, training=training, autocast=autocast, run=run)
    assert len(compile_report().graphs) == 1 and not layers_left()
    assert forward_calls() == [x for x in forward if x != "norm bias" or not autocast]


def test_halves_of_one_weight():
    def geglu(x, w):
        up, gate = F.linear(x, w).chunk(2, -1)
        return F.gelu(gate) * up

    check(geglu, randn(3, 100, 256, device="cuda"), weight(1024, 256, device="cuda"))
    assert fused() == ["gated_linear gelu"]


def test_training_in_cuda_graphs():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda().bfloat16()
    run, skips = compiled(model, mode="reduce-overhead"), counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # a warm-up, the recording and two replays
        torch.compiler.cudagraph_mark_step_begin()
        check(model, randn(300, 256, device="cuda"), training=True, run=run)
    assert counters["inductor"]["cudagraph_skips"] == skips


@torch.no_grad()
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_quantised_layers_share_cuda_graphs_and_follow_their_weights(name):
    models = [Decoder(256, 512).cuda().bfloat16() for _ in range(2)]
    options = {"quantize": name, "triton.cudagraphs": True}
    runs = [compiled(model, options=options) for model in models]
    skips = counters["inductor"]["cudagraph_skips"]
    for step in range(6):
        if step == 4:
            models[0].down.weight.mul_(-3)
        for model, run in zip(models, runs, strict=True):
            x = randn(300, 256, device="cuda")
            assert error(run(x), model(x)) < QUANTIZED_ERROR[name]
    assert len(compile_report().graphs) == 1
    assert {entry.call for entry in compile_report().fused} == {"scaled_gemm"}
    assert counters["inductor"]["cudagraph_skips"] == skips


WRITES = {
    "a row": lambda w: w[700].neg_(),
    "a column": lambda w: w[:, 1029].add_(1),
    "the last row": lambda w: w[-1].mul_(3),
    "the last column": lambda w: w[:, -1].sub_(1),
    "all": lambda w: w.mul_(-0.5),
}


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "transposed", "dtype"),
    [
        ("fp8", False, torch.bfloat16),
        ("int8", True, torch.float16),
        ("fp8", True, torch.float32),
        ("fp8", False, torch.float32),
    ],
)
def test_a_write_by_a_replayed_graph_is_found_even_inside_another_graph(name, transposed, dtype):
    """Neither graph runs any Python, and the result has the bits that a new copy gives."""
    layer = (Conv1D(1096, 1040) if transposed else nn.Linear(1040, 1096)).to("cuda", dtype)
    rows, x = (
        layer.weight.T if transposed else layer.weight,
        randn(16, 1040, dtype=dtype, device="cuda"),
    )
    run = torch.autocast("cuda", enabled=dtype == torch.float32, cache_enabled=False)(
        compiled(layer, options={"quantize": name})
    )
    for write in WRITES.values():
        with torch.cuda.graph(writing := torch.cuda.CUDAGraph()):
            write(rows)
        before = run(x)
        with torch.cuda.graph(reading := torch.cuda.CUDAGraph()):
            result = run(x)
        writing.replay()
        reading.replay()
        torch.autograd.graph.increment_version(layer.weight)
        assert torch.equal(result, run(x)) and not torch.equal(result, before)


@torch.no_grad()
@pytest.mark.parametrize("graphs", [False, True])
def test_copies_follow_any_write_of_torchs_and_leave_the_gpu_with_the_model(
    graphs, tmp_path, monkeypatch
):
    def renewals():
        log.clear()
        assert error(run(x), model(x)) < QUANTIZED_ERROR["fp8"]
        return len(log)

    log, renew = [], weights._Copy.renew
    monkeypatch.setattr(weights._Copy, "renew", lambda *xs: log.append(renew(*xs)))
    model, x = (
        nn.Sequential(nn.Linear(4096, 4096)).cuda().bfloat16(),
        randn(16, 4096, device="cuda"),
    )
    run, held = (
        compiled(model, options={"quantize": "fp8", "triton.cudagraphs": graphs}),
        model[0].weight,
    )
    assert [renewals() for _ in range(4)] == [1, 0, 0, 0]
    held.data[3, 2005] = 100
    assert [renewals(), renewals()] == [1, 0]
    torch._foreach_lerp_([held.detach()], [weight(4096, 4096, device="cuda")], 1.0)
    assert renewals() == 1
    held.grad = torch.zeros_like(held)
    held.grad[7, 3001] = 1
    torch.optim.SGD([held], lr=100, fused=True).step()
    held.grad = None
    assert renewals() == 1
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    dist.all_gather_into_tensor(held.data, weight(4096, 4096, device="cuda"))
    dist.destroy_process_group()
    assert renewals() == 1
    before = torch.cuda.memory_allocated()
    model.cpu()
    assert before - torch.cuda.memory_allocated() >= 1.5 * held.nbytes


@torch.no_grad()
def test_copies_follow_a_sharded_models_state(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model, x = Decoder(256, 512).cuda().bfloat16(), randn(16, 256, device="cuda")
        eager = copy.deepcopy(model)
        fully_shard(model, reshard_after_forward=True)
        run = torch.compile(model, backend="cutegemm", options={"quantize": "fp8"})
        for _ in range(2):
            assert error(run(x), eager(x)) < QUANTIZED_ERROR["fp8"]
            for each in (model, eager):
                state = each.state_dict()
                each.load_state_dict(state | {"down.weight": -3 * state["down.weight"]})
        assert {entry.call for entry in compile_report().fused} == {"scaled_gemm"}
    finally:
        dist.destroy_process_group()
