"""The backend takes torch._scaled_mm."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm import compile_report, quantize
from tests.integration.backend.harness import compiled, error, fused, randn, weight

M, N, K = 32, 64, 256


def operands(recipe, device):
    (a, scale_a), (b, scale_b) = (
        quantize(x, recipe=recipe)
        for x in (randn(M, K, device=device), weight(N, K, device=device))
    )
    return a, b.T, scale_a, scale_b.T


@pytest.mark.parametrize("recipe", ["tensor", "row"])
def test_what_follows_is_in_the_epilogue(recipe, device):
    def layer(a, b, scale_a, scale_b, bias, residual):
        y = torch._scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=torch.bfloat16)
        return F.gelu(y.view(2, M // 2, N) + residual)

    a, b, scale_a, scale_b = inputs = operands(recipe, device)
    bias, residual = randn(N, device=device), randn(2, M // 2, N, device=device)
    exact = (a.double() * scale_a) @ (b.double() * scale_b) + bias
    result = compiled(layer)(*inputs, bias, residual)
    assert fused() == ["scaled_gemm bias residual gelu"]
    assert error(result, F.gelu(exact.view_as(residual) + residual)) < 3e-3


def test_a_second_bias_is_added_too_and_fast_accumulation_is_kept(log):
    def layer(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, torch.bfloat16, True) + bias

    a, b, scale_a, scale_b = inputs = operands("tensor", "cpu")
    result = compiled(layer)(*inputs, bias := randn(N))
    assert error(result, (a.double() * scale_a) @ (b.double() * scale_b) + 2 * bias) < 5e-3
    assert log[-1][0] == "scaled_gemm" and log[-1][2]["fast_accum"]


def test_a_result_of_eight_bits_stays_with_torch(log):
    compiled(lambda *xs: torch._scaled_mm(*xs))(*operands("tensor", "cpu"))
    assert not fused() and "8 bits" in compile_report().left[0].reason
