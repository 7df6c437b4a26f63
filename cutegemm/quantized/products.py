"""The library's products, as methods of the `QuantizedWeight` that is their weight."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.ops.encoded import Encoded
from cutegemm.ops.operator import check_tensor, refuse_gradient
from cutegemm.ops.packed_linear import packed_linear
from cutegemm.torch_private import is_any_autocast_enabled

ORIENTATION = (
    "a QuantizedWeight multiplies along the K of its groups: pass it as (N, K) to linear, and "
    "its transpose to gemm and grouped_gemm. For any other product, pass its dequantize()"
)


def linear(
    weight: Any, x: Tensor, transposed: bool = False, up: Any = None, **terms: Any
) -> Tensor:
    """`terms` are `packed_linear`'s. `transposed` says how the caller's argument is laid out."""
    check_tensor("x", x)
    if is_any_autocast_enabled() and x.device.type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(x.device.type):
            low = torch.get_autocast_dtype(x.device.type)
            x, weight, up = x.to(low), weight.to(low), None if up is None else up.to(low)
            tiles = (name for name in ("residual", "post_residual") if terms.get(name) is not None)
            terms = {**terms, **{name: terms[name].to(low) for name in tiles}}
    _, _, packing, rows, depth, dtype, is_transposed = weight.encoding
    if is_transposed != transposed:
        raise ValueError(ORIENTATION)
    if x.dtype != dtype:
        raise TypeError(f"x is {x.dtype} and the weight is {dtype}: convert one, or use autocast")
    if x.shape[-1:] != (depth,):
        raise ValueError(f"x has shape {tuple(x.shape)}: pass (..., {depth}), as the weight's K")
    if torch.is_grad_enabled() and (weight.requires_grad or (up is not None and up.requires_grad)):
        refuse_gradient(
            "a QuantizedWeight", "freeze it with requires_grad_(False), and add adapters"
        )
    x = x if weight.order is None else x.index_select(-1, weight.order)
    return packed_linear(
        x, weight.packed, packing, rows, up=None if up is None else up.packed, **terms
    )


def gemm(weight: Any, a: Tensor, refused: dict[str, bool], **terms: Any) -> Tensor:
    """`refused` says, of each argument that `packed_linear` lacks, whether it was given."""
    for name, is_given in refused.items():
        if is_given:
            raise ValueError(f"a product with a QuantizedWeight takes no {name}: leave it out")
    return linear(weight, a, True, **terms)


def gated_linear(
    gate: Any, x: Tensor, up: Any, activation: str | None, bias: Any, up_bias: Any
) -> Tensor:
    if not isinstance(up, Encoded) or up.shape != gate.shape:
        raise ValueError("w_gate is a QuantizedWeight: pass another of the same shape as w_up")
    if gate.order is None and up.order is None and gate.encoding[2:] == up.encoding[2:]:  # type: ignore[attr-defined]
        return linear(gate, x, up=up, activation=activation, bias=bias, up_bias=up_bias)
    return linear(gate, x, activation=activation, bias=bias) * linear(up, x, bias=up_bias)
