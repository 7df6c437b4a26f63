"""Norms between two products become the library's kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from cutegemm import compile_report
from tests.integration.backend.harness import check, compiled, fused, randn

WIDTH = 136
RMS_NORMS = pytest.mark.parametrize("norm", [nn.RMSNorm, LlamaRMSNorm, GemmaRMSNorm])


def gated(layers, x):
    return F.silu(layers[0](x)) * layers[1](x)


def projections(layers, x):
    return F.scaled_dot_product_attention(*(f(x).unsqueeze(2).transpose(1, 2) for f in layers))


class Between(nn.Module):
    def __init__(self, norm, then=lambda layers, x: F.gelu(layers[0](x))):
        super().__init__()
        self.first, self.norm, self.then = nn.Linear(WIDTH, WIDTH), norm(WIDTH, eps=0.3), then
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        x = x + self.first(x)
        return self.then(self.layers, self.norm(x)), x


@RMS_NORMS
def test_rms_norm_is_a_call_at_any_length(norm, log):
    model = Between(norm).bfloat16()
    run = compiled(model, dynamic=True)
    for rows in (9, 20):
        check(model, randn(2, rows, WIDTH), run=run)
    assert fused() == ["gemm bias residual", "norm", "gemm bias gelu"]


@pytest.mark.parametrize(
    ("then", "calls"),
    [
        (gated, ["gated_linear silu bias up's bias"]),
        (projections, ["joined_linear bias", "attention"]),
    ],
)
def test_the_second_product_may_be_gated_or_joined(then, calls, device):
    model = Between(LlamaRMSNorm, then).to(device, torch.bfloat16)
    check(model, randn(2, 150, WIDTH, device=device))
    assert fused() == ["gemm bias residual", "norm", *calls]


def test_float16_is_normalised_before_it_is_weighted(log):
    """The sum times the weight is beyond float16, and the result is not."""
    model, x = Between(nn.RMSNorm).half(), randn(2, 9, WIDTH, scale=5000, dtype=torch.float16)
    model.norm.weight.data.fill_(30)
    check(model, x)
    assert fused()[1] == "norm"


def test_an_rms_norm_that_something_else_reads_stays_with_inductor(log):
    check(Between(nn.RMSNorm, lambda layers, x: (layers[0](x), x)).bfloat16(), randn(2, 9, WIDTH))
    assert "norm" not in fused()


def test_rms_norm_in_training_stays_with_inductor(log):
    check(Between(LlamaRMSNorm).bfloat16(), randn(2, 9, WIDTH), training=True)
    assert fused() == ["gemm bias residual", "gemm_keeping bias gelu"]


def test_layer_norm_and_the_gradient_that_goes_round_it(device):
    model = Between(nn.LayerNorm).to(device, torch.bfloat16)
    check(model, randn(2, 50, WIDTH, device=device), training=True)
    assert fused() == ["gemm bias residual", "norm bias", "gemm_keeping bias gelu"]
    assert "norm_backward_weight_bias residual" in fused(backward=True)
    assert "threads a row" in str(compile_report())


def test_a_layer_norm_that_inductor_can_fuse_stays_with_it(log):
    check(Between(nn.LayerNorm, lambda layers, x: layers[0](x * 2)).bfloat16(), randn(2, 9, WIDTH))
    assert fused() == ["gemm bias residual", "gemm bias"]
