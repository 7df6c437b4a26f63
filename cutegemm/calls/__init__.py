"""The public calls. docs/api.md is their manual."""

from collections.abc import Callable

import torch

from cutegemm.calls.dispatch import dispatch
from cutegemm.calls.preview import Preview, preview
from cutegemm.calls.request import GEMM, LINEAR
from cutegemm.calls.warm_up import warm_up

__all__ = ["Preview", "gemm", "linear", "preview", "warm_up"]


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | Callable | None = None,
    c: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`activation(alpha * a @ b + beta * c + bias)` in one kernel, in float32, rounded once.

    Args:
        a, b: Both float16 or both bfloat16, with the shapes that `torch.matmul` takes.
        bias, c: Anything that broadcasts to the result. `c` is not read when `beta` is 0.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a CuTe DSL function of one Float32.
        out: Where the result goes. It may be `c`, and may overlap nothing else.
        out_dtype: float16, bfloat16 or float32. By default `out`'s, else `a`'s.
    """
    return dispatch(GEMM, a, b, bias, c, out, activation, out_dtype, alpha, beta)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | Callable | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(x @ weight.T + residual + bias)`: `F.linear` with `gemm`'s epilogue."""
    return dispatch(LINEAR, x, weight, bias, residual, None, activation, None, 1.0, 1.0)
