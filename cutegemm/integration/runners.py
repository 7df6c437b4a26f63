"""Each op's arguments, handed to the call that does the work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutegemm import calls
from cutegemm.integration.activation_names import named


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    activation: str | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    out: Tensor | None = None,
) -> Tensor:
    return calls.gemm(
        a,
        b,
        bias=bias,
        activation=named(activation),
        c=c,
        alpha=alpha,
        beta=beta,
        out=out,
        out_dtype=out_dtype,
    )


def gemm_keeping(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    activation: str | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    function = named(activation)
    return calls.gemm_keeping(
        a, b, bias=bias, activation=function, c=c, alpha=alpha, beta=beta, out_dtype=out_dtype
    )


def gated_linear(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None) -> Tensor:
    return calls.gated_linear(x, w_gate, w_up, activation=named(activation))


def gated_linear_keeping(
    x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    return calls.gated_linear_keeping(x, w_gate, w_up, activation=named(activation))


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
    return calls.scaled_gemm(
        a,
        b,
        scale_a,
        scale_b,
        bias=bias,
        activation=named(activation),
        c=c,
        out=out,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
    )


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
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


def quantize(x: Tensor, dtype: torch.dtype, recipe: str) -> tuple[Tensor, Tensor]:
    return calls.quantize(x, dtype, recipe)


def into_out(run: Callable[..., Tensor]) -> Callable[..., None]:
    """The op that writes to its first argument and so, as torch asks, returns nothing."""

    def write(out: Tensor, *arguments: Any) -> None:
        try:
            run(*arguments, out)
            return
        except ValueError:
            # Given `out=a.clone()`, Inductor drops the copy, and the call refuses the overlap.
            # Nothing has been written, and any other refusal will come again.
            storage = out.untyped_storage()
        shared = (isinstance(x, Tensor) and x.untyped_storage() is storage for x in arguments)
        run(*(x.clone() if s else x for x, s in zip(arguments, shared, strict=True)), out)

    return write
