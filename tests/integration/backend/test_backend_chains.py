"""Pointwise nodes that become a chain in a product's epilogue, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from cutegemm import compile_report
from cutegemm.backend import chains
from tests.integration.backend.harness import K, M, N, check, compiled, fused, randn, weight

ACTIVATIONS = {
    "quick gelu": ACT2FN["quick_gelu"],
    "squared relu": ACT2FN["relu2"],
    "a clamp": lambda y: y.clamp(-0.7, 1.1),
    "a soft cap": lambda y: 3 * torch.tanh(y / 3),
    "leaky relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "a mask": lambda y: y * (y.abs() > 0.3),
    "in float32": lambda y: (1 - y.float().exp()).to(y.dtype),
}


class Mlp(nn.Module):
    def __init__(self, activation, gated=False):
        super().__init__()
        self.first, self.second, self.activation = nn.Linear(K, N), nn.Linear(N, K), activation
        self.up = nn.Linear(K, N) if gated else None

    def forward(self, x):
        hidden = self.activation(self.first(x))
        return self.second(hidden * self.up(x) if self.up else hidden)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_that_is_not_built_in(name, training, log):
    check(Mlp(ACTIVATIONS[name]).bfloat16(), randn(3, 50, K), training=training)
    assert fused() == ["chained_gemm", "gemm bias"]
    assert fused(backward=True).count("chained_gemm") == training


@pytest.mark.parametrize(
    ("activation", "gated", "first"),
    [
        (F.relu, False, "gemm bias relu"),
        (F.gelu, False, "gemm_keeping bias gelu"),
        (F.silu, True, "gated_linear_keeping silu bias up's bias"),
        (ACT2FN["quick_gelu"], False, "chained_gemm"),
    ],
    ids=["relu", "gelu", "swiglu", "quick gelu"],
)
def test_the_derivative_and_the_biass_sum(activation, gated, first, device, monkeypatch):
    monkeypatch.setattr(chains, "REDUCED_ELEMENTS", 1)
    model = Mlp(activation, gated).to(device, torch.bfloat16)
    check(model, randn(3, 50, K, device=device), training=True)
    assert fused() == [first, "gemm bias"]
    assert fused(backward=True).count("chained_gemm column sums") == 1


def test_an_activations_result_is_made_again_and_not_saved(log):
    x, saved = randn(150, K), []
    run = compiled(Mlp(F.gelu).bfloat16())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(x)
    assert sum(each.numel() == 150 * N for each in saved) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda y, row, column, tile: y * column + row.float().sigmoid().to(y.dtype),
        lambda y, row, column, tile: torch.maximum(y, tile) / (2 + row.abs()),
        lambda y, row, column, tile: y * tile.tanh() * row.sum(),
    ],
)
def test_rows_columns_and_tiles_as_operands(function, log):
    operands = randn(N), randn(3, M, 1), randn(3, M, N)
    check(lambda x, w, *rest: function(x @ w.T, *rest), randn(3, M, K), weight(), *operands)
    assert fused() == ["chained_gemm"]


@pytest.mark.parametrize(
    "function",
    [
        lambda y, r: y.sigmoid() * y.amax(-1, keepdim=True),  # which needs all of the product
        lambda y, r: y.tanh().float().softmax(-1),  # whose kernel takes the tanh for nothing
        lambda y, r: y.sin(),
        lambda y, r: (y.tanh(), y.exp(), y),
        lambda y, r: y.view(N, M) * r.T[:, :1],
    ],
)
def test_what_no_chain_takes(function, log):
    check(lambda x, w, r: function(x @ w.T, r), randn(M, K), weight(), randn(M, N))
    assert fused() == ["gemm"]


def test_a_comparison_rounds_its_number_as_torch_does(log):
    def function(x, w):
        return torch.where(x @ w.T > 0.1, 1.0, x @ w.T * 0).to(x.dtype)

    x, w = torch.eye(K).bfloat16() * 0.1, torch.eye(K).bfloat16()  # 0.1 is rounded upwards
    assert torch.equal(compiled(function)(x, w), function(x, w))
    assert "chained_gemm" in fused()


def test_one_graph_serves_any_number_of_rows(log, monkeypatch):
    monkeypatch.setattr(chains, "REDUCED_ELEMENTS", 1)
    model = Mlp(ACT2FN["quick_gelu"]).bfloat16()
    run = compiled(model, dynamic=True)
    for rows in (50, 7, 64):
        check(model, randn(3, rows, K), training=True, run=run)
    assert len(compile_report().graphs) == 1
