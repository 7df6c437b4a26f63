"""Compile ahead what later calls will need."""

import operator
from collections.abc import Callable, Iterable

import torch

from cutegemm.calls.decision import decide
from cutegemm.calls.request import LINEAR, Request, check_arguments, resolve_activation
from cutegemm.jit.device import local_device
from cutegemm.jit.parallel import load_kernels


def warm_up(
    weights: torch.Tensor | Iterable[torch.Tensor],
    rows: int | Iterable[int],
    *,
    bias: bool = False,
    activation: str | Callable | None = None,
    residual: bool = False,
    out_dtype: torch.dtype | None = None,
) -> int:
    """Compile, in parallel, every kernel that `linear(x, weight, ...)` needs, and count them.

    Args:
        weights: Each (N, K), as `linear` takes it; for `gemm(a, b)`, pass `b.T`. Only their
            shapes, strides and types matter, so meta tensors will do, and no GPU is needed.
        rows: The numbers of rows that a contiguous `x` may have, such as `range(1, 4097)`.
        bias, residual: Whether the calls have one, of the weight's and of the result's type.
    """
    weights = [weights] if isinstance(weights, torch.Tensor) else list(weights)
    try:
        counts = {operator.index(m) for m in (rows if isinstance(rows, Iterable) else [rows])}
    except TypeError:
        raise TypeError(f"rows is {rows!r}: pass an int, or ints such as range(1, 4097)") from None
    if min(counts, default=0) < 0:
        raise ValueError(f"rows holds {min(counts)}: pass numbers of rows, which are not negative")
    for name, flag in (("bias", bias), ("residual", residual)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is a {type(flag).__name__}: pass True if the calls have one")
    for weight in weights:
        if not isinstance(weight, torch.Tensor) or weight.dim() != 2:
            raise TypeError("weights holds something that is no matrix: pass (N, K) tensors")
    function = resolve_activation(activation)

    specs = []
    distinct = {(w.shape, w.stride(), w.dtype, w.device, w.data_ptr() % 16): w for w in weights}
    for weight in distinct.values():
        n, k = weight.shape
        device = local_device(weight.device.index)
        for m in sorted(counts):
            request = Request(
                LINEAR,
                weight.new_empty((m, k), device="meta"),
                weight,
                bias=weight.new_empty(n, device="meta") if bias else None,
                c=weight.new_empty((m, n), device="meta", dtype=out_dtype) if residual else None,
                activation=activation,
                out_dtype=out_dtype,
            )
            shape = check_arguments(request)
            if m and n:
                specs.append(decide(request, shape, device).plan.spec.kernel)
    load_kernels(specs, function)
    return len(set(specs))
