"""The backend with the real kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from cutegemm import compile_report
from tests.integration.backend.harness import (
    QUANTIZED_ERROR,
    SMALL_MODELS,
    Decoder,
    check,
    compiled,
    error,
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
    assert [each.replace("_keeping", "") for each in fused()] == forward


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
