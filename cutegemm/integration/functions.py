"""The public functions. docs/api.md and docs/pytorch.md are their manual.

Each goes straight to `cutegemm.calls` if it can, and otherwise through its custom op.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cutegemm import calls
from cutegemm.calls.request import (
    LINEAR,
    Request,
    as_scale,
    check_arguments,
    check_devices,
    resolve_activation,
)
from cutegemm.integration.activation_names import name_of
from cutegemm.integration.autocast import lowered
from cutegemm.integration.route import goes_straight


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Callable | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias)` in one kernel, in float32, rounded once.

    Gradients flow to `a`, `b`, `bias` and `c`, except with `out` or a DSL activation.

    Args:
        a, b: Both float16 or both bfloat16, with the shapes that `torch.matmul` takes.
        bias, c: Anything that broadcasts to the result. `c` is not read when `beta` is 0.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a CuTe DSL function of one Float32.
        out: Where the result goes. It may be `c`, and may overlap nothing else.
        out_dtype: float16, bfloat16 or float32. By default `out`'s, else `a`'s.
    """
    if goes_straight(a, b, bias, c, out):
        return calls.gemm(
            a,
            b,
            bias=bias,
            activation=activation,
            c=c,
            alpha=alpha,
            beta=beta,
            out=out,
            out_dtype=out_dtype,
        )
    if not isinstance(alpha, (int, float)) or not isinstance(beta, (int, float)):
        alpha, beta = as_scale("alpha", alpha), as_scale("beta", beta)
    arguments = (a, b, bias, c, name_of(activation), float(alpha), float(beta), out_dtype)
    if out is None:
        return torch.ops.cutegemm.gemm.default(*arguments)
    torch.ops.cutegemm.gemm_out.default(out, *arguments)
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | Callable | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + residual + bias)`: `F.linear` with `gemm`'s epilogue."""
    if goes_straight(x, weight, bias, residual):
        return calls.linear(x, weight, bias, activation=activation, residual=residual)
    if weight is None or weight.dim() > 2:  # it has no transpose
        check_arguments(Request(LINEAR, lowered(x), lowered(weight)))
    name = name_of(activation)
    try:
        return torch.ops.cutegemm.gemm.default(x, weight.t(), bias, residual, name)
    except (TypeError, ValueError) as error:
        refusal = error
    # The op speaks of a, b and c. Say it again in this function's words.
    request = Request(LINEAR, lowered(x), lowered(weight), bias, residual)
    check_arguments(request)
    resolve_activation(activation)
    check_devices(request)
    raise refusal


def gated_linear(
    x: Tensor, w_gate: Tensor, w_up: Tensor, *, activation: str | Callable = "silu"
) -> Tensor:
    """`activation(x @ w_gate.T) * (x @ w_up.T)` in one kernel: SwiGLU, or with "gelu" GeGLU.

    Gradients flow to all three tensors, except with a DSL activation.

    Args:
        x: (..., K), float16 or bfloat16.
        w_gate, w_up: Each (N, K): two weights, or the halves of one, read where they are.
        activation: As for `gemm`.
    """
    if goes_straight(x, w_gate, w_up):
        return calls.gated_linear(x, w_gate, w_up, activation=activation)
    return torch.ops.cutegemm.gated_linear.default(x, w_gate, w_up, name_of(activation))


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Callable | None = None,
    c: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`activation((a * scale_a) @ (b * scale_b) + c + bias)` of 8-bit operands. It has no gradient.

    Args:
        a, b: (M, K) and (K, N), each float8_e4m3fn or float8_e5m2, or both int8. They are copied
            first unless `a` is row-major, `b` is column-major and K is a multiple of 16.
        scale_a, scale_b: float32, and their shapes choose the recipe. One element each; (M, 1) and
            (1, N); or for FP8 in blocks, (M, ⌈K/128⌉) and (⌈K/128⌉, ⌈N/128⌉).
        bias, activation, c, out: As for `gemm`.
        out_dtype: float16, bfloat16 or float32. By default `out`'s, else bfloat16.
        fast_accum: Leave FP8's sums in the tensor cores' narrow accumulator, which is faster and
            less exact than promoting them to float32.
    """
    if goes_straight(a, b, scale_a, scale_b, bias, c, out):
        return calls.scaled_gemm(
            a,
            b,
            scale_a,
            scale_b,
            bias=bias,
            activation=activation,
            c=c,
            out=out,
            out_dtype=out_dtype,
            fast_accum=fast_accum,
        )
    arguments = (a, b, scale_a, scale_b, bias, c, name_of(activation), out_dtype, fast_accum)
    if out is None:
        return torch.ops.cutegemm.scaled_gemm.default(*arguments)
    torch.ops.cutegemm.scaled_gemm_out.default(out, *arguments)
    return out


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """One product for each of G groups, in one kernel, as `torch._grouped_mm`.

    Gradients flow to `a` and `b`, except with `out` or scales.

    Args:
        a, b: Their ranks say which dimension is cut into groups.
            M: (M, K) and (G, K, N) give (M, N). Rows past the last group are zero.
            K: (M, K) and (K, N) give (G, M, N).
            N: (G, M, K) and (K, N) give (M, N).
            None: (G, M, K) and (G, K, N) give (G, M, N), with `offs=None`.
        offs: Where each group ends: G int32 values on the GPU, which the host never reads. Each is
            clamped to between the largest before it and the dimension's size.
        out, out_dtype: As for `gemm`.
        scale_a, scale_b, fast_accum: For 8-bit operands grouped along M, as for `scaled_gemm`:
            (M, 1) and (G, 1, N), or (M, ⌈K/128⌉) and (G, ⌈K/128⌉, ⌈N/128⌉).
    """
    if goes_straight(a, b, offs, out, scale_a, scale_b):
        return calls.grouped_gemm(
            a,
            b,
            offs,
            out=out,
            out_dtype=out_dtype,
            scale_a=scale_a,
            scale_b=scale_b,
            fast_accum=fast_accum,
        )
    arguments = (a, b, offs, scale_a, scale_b, out_dtype, fast_accum)
    if out is None:
        return torch.ops.cutegemm.grouped_gemm.default(*arguments)
    torch.ops.cutegemm.grouped_gemm_out.default(out, *arguments)
    return out


def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, recipe: str = "row"
) -> tuple[Tensor, Tensor]:
    """8-bit values and float32 scales whose product is about `x`. It has no gradient.

    `scaled_gemm` takes a weight (N, K) as `values.T` and `scales.T`.

    Args:
        x: (..., K), float16 or bfloat16.
        dtype: float8_e4m3fn, float8_e5m2 or int8.
        recipe: What shares a scale: the "tensor", a "row", or a block of "1x128" or "128x128".
    """
    if goes_straight(x):
        return calls.quantize(x, dtype, recipe)
    return torch.ops.cutegemm.quantize.default(x, dtype, recipe)
