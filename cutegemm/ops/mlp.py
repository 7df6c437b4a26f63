"""`mlp`: two layers, whose backward pass applies the activation's derivative in an epilogue.

Apart, the second layer's gradient could not see the first's activation. Here the product that
makes the hidden gradient also multiplies it by the derivative, and sums it for the first bias.
"""

from typing import Any

import torch
from torch import Tensor

from cutegemm.ops.activations import ACTIVATIONS
from cutegemm.ops.chained_gemm import MOST_SUMMED_DEPTH, chained_gemm
from cutegemm.ops.custom_op import autocast
from cutegemm.ops.gated_linear import gated_linear
from cutegemm.ops.gemm import gemm, linear
from cutegemm.ops.gradients import as_rows, sum_to
from cutegemm.ops.operator import check_tensor
from cutegemm.ops.splits import is_sharded


def mlp(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    *,
    activation: str = "gelu",
    w_up: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(linear(x, w_in, b_in, activation=activation), w_out, b_out, residual=residual)`.

    With `w_up` the first layer is `gated_linear(x, w_in, w_up)`. Gradients flow to every tensor,
    once. `activation` is a built-in one.
    """
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}: pass one of {[*ACTIVATIONS]}")
    first = {"x": x, "w_in": w_in, "b_in": b_in, "w_up": w_up}
    for name, tensor in (first | {"w_out": w_out}).items():
        if tensor is not None or name in ("x", "w_in", "w_out"):
            check_tensor(name, tensor)
    if w_in.dim() != 2 or w_out.dim() != 2:
        raise ValueError("w_in or w_out is no matrix: pass (H, K) and (N, H)")
    # On DTensors a collective may come between the layers' gradients, and chains are for 16 bits.
    is_wide = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
    if (
        not (
            torch.is_grad_enabled()
            and any(t is not None and t.requires_grad for t in first.values())
        )
        or is_sharded(x)
        or is_wide
    ):
        if w_up is None:
            hidden = linear(x, w_in, b_in, activation=activation)
        else:
            hidden = gated_linear(x, w_in, w_up, activation=activation, b_gate=b_in)
        return linear(hidden, w_out, b_out, residual=residual)

    ops, hidden_width = torch.ops.cutegemm, w_in.shape[0]
    sums = b_in is not None and b_in.shape == (hidden_width,) and hidden_width % 8 == 0
    sums = sums and w_out.shape[0] <= MOST_SUMMED_DEPTH
    summed, b_in = (b_in, b_in.detach()) if b_in is not None and sums else (None, b_in)
    if w_up is None:
        hidden, *before = ops.gemm_keeping(x, w_in.T, b_in, None, activation)
    else:
        hidden, *before = ops.gated_linear_keeping(x, w_in, w_up, activation, b_in)
    second = autocast(w_out), b_out, autocast(residual)
    return _SecondLayer.apply(activation, hidden.detach(), *second, summed, *before)


class _SecondLayer(torch.autograd.Function):
    """Its gradient skips `hidden`, and goes to what the activation was applied to."""

    @staticmethod
    def forward(ctx: Any, activation: str, hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        bias, residual, _, *before = rest
        ctx.save_for_backward(hidden, weight, *before)
        ctx.activation = activation
        ctx.addends = [None if x is None else (x.shape, x.dtype) for x in rest[:3]]
        return linear(hidden, weight, bias, residual=residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("mlp has no second derivative: call linear twice instead")
        hidden, weight, *before = ctx.saved_tensors
        rows, (_, _, trains_weight, *trains, sums) = (
            as_rows(grad.contiguous()),
            ctx.needs_input_grad[:6],
        )
        chain = ACTIVATIONS[ctx.activation].chain
        if len(before) == 2:
            chain = f"store(x * {ctx.activation}(t0)); x = x * t1; {chain}"
        reduction = "column sums" if sums else None
        found = chained_gemm(rows, weight, chain, *map(as_rows, before), reduction=reduction)
        return (
            None,
            None,
            gemm(rows.T, as_rows(hidden)) if trains_weight else None,
            *(
                sum_to(grad, *x) if wanted else None
                for x, wanted in zip(ctx.addends, trains, strict=False)
            ),
            sum_to(found[-1], *ctx.addends[2]) if sums else None,
            *(each.view(hidden.shape) for each in found[: len(before)]),
        )
