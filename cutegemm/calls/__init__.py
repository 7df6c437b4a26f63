"""The calls, with no autograd. `cutegemm` exports them with it, and docs/api.md is their manual."""

from collections.abc import Callable

import torch

from cutegemm.calls.dispatch import dispatch
from cutegemm.calls.preview import Preview, preview, preview_request
from cutegemm.calls.quantize import quantize
from cutegemm.calls.request import GATED, GEMM, GROUPED, LINEAR, SCALED, Request
from cutegemm.calls.warm_up import warm_up

__all__ = [
    "Preview",
    "gated_linear",
    "gated_linear_keeping",
    "gemm",
    "gemm_keeping",
    "grouped_gemm",
    "linear",
    "preview",
    "preview_request",
    "quantize",
    "scaled_gemm",
    "warm_up",
]

Activation = str | Callable | None


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: Activation = None,
    c: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`activation(alpha * a @ b + beta * c + bias)` in one kernel, in float32, rounded once."""
    return dispatch(Request(GEMM, a, b, bias, c, out, activation, out_dtype), alpha, beta)[0]


def gemm_keeping(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: Activation = None,
    c: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`gemm`'s result and, from the same kernel, what the activation was applied to."""
    request = Request(GEMM, a, b, bias, c, None, activation, out_dtype, keep=True)
    result, preactivation = dispatch(request, alpha, beta)
    return result, preactivation


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: Activation = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(x @ weight.T + residual + bias)`: `F.linear` with `gemm`'s epilogue."""
    return dispatch(Request(LINEAR, x, weight, bias, residual, None, activation))[0]


def gated_linear(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, *, activation: Activation = "silu"
) -> torch.Tensor:
    """`activation(x @ w_gate.T) * (x @ w_up.T)` in one kernel."""
    return dispatch(Request(GATED, x, w_gate, activation=activation, up=w_up))[0]


def gated_linear_keeping(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, *, activation: Activation = "silu"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`gated_linear`'s result and, from the same kernel, its two products."""
    request = Request(GATED, x, w_gate, activation=activation, up=w_up, keep=True)
    result, gate, up = dispatch(request)
    return result, gate, up


def scaled_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: Activation = None,
    c: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """`activation((a * scale_a) @ (b * scale_b) + c + bias)` for FP8 or int8 operands."""
    terms = (bias, c, out, activation, out_dtype, None, scale_a, scale_b, None, fast_accum)
    return dispatch(Request(SCALED, a, b, *terms))[0]


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """A product for each group, as `torch._grouped_mm`. `offs` stays on the GPU."""
    terms = (None, None, out, None, out_dtype, None, scale_a, scale_b, offs, fast_accum)
    return dispatch(Request(GROUPED, a, b, *terms))[0]
