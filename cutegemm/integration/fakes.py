"""What each op returns, found without running it. Sizes may be symbolic, and none is guarded on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutegemm.calls import request as requests
from cutegemm.calls.quantize import empty_quantized
from cutegemm.calls.request import Request, check_arguments, resolve_activation
from cutegemm.integration.activation_names import named
from cutegemm.integration.alignment import example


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
    request = Request(requests.GEMM, a, b, bias, c, out, named(activation), out_dtype)
    _check(request)
    rank = max(a.dim(), b.dim(), 2) - 2
    batches = [(1,) * (rank - len(x.shape[:-2])) + tuple(x.shape[:-2]) for x in (a, b)]
    batch = [j if example(i) == 1 else i for i, j in zip(*batches, strict=True)]
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=request.result_dtype())


def gemm_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    result = gemm(*arguments)
    return result, torch.empty_like(result)


def gated_linear(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None) -> Tensor:
    _check(Request(requests.GATED, x, w_gate, activation=named(activation), up=w_up))
    return x.new_empty((*x.shape[:-1], *w_gate.shape[:-1]))


def gated_linear_keeping(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    result = gated_linear(*arguments)
    return result, torch.empty_like(result), torch.empty_like(result)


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
    request = Request(requests.SCALED, a, b, bias, c, out, named(activation), out_dtype)
    request = request._replace(scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum)
    _check(request)
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=request.result_dtype())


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
    request = Request(requests.GROUPED, a, b, out=out, out_dtype=out_dtype, offs=offs)
    request = request._replace(scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum)
    _check(request)
    groups = () if a.dim() != b.dim() else (a if offs is None else offs).shape[:1]
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=request.result_dtype())


def quantize(x: Tensor, dtype: torch.dtype, recipe: str) -> tuple[Tensor, Tensor]:
    return empty_quantized(x, dtype, recipe)


def into_out(fake: Callable[..., Tensor]) -> Callable[..., None]:
    def check(out: Tensor, *arguments: Any) -> None:
        fake(*arguments, out)

    return check


def _check(request: Request) -> None:
    """The call's own checks, on the sizes of the example that is being traced.

    On symbols, each comparison would become a guard, and another size a recompilation. What the
    example does not show is still checked by the call itself, every time that it runs.
    """
    resolve_activation(request.activation)
    stand_ins: dict[str, Any] = {}
    for field, value in request._asdict().items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            shape: list[Any] = [example(size) for size in value.shape]
            if None in shape:
                return
            stand_ins[field] = value.new_empty(shape)
    check_arguments(request._replace(**stand_ins))
