"""What the ops' arguments become under torch.autocast.

The operands are cast as `F.linear`'s are. The bias is not: the epilogue reads it as it is.
"""

from typing import Any

import torch
from torch import Tensor


def lowered(tensor: Any) -> Any:
    """In autocast's type, if autocast is on for its device. Like torch, it leaves float64 alone."""
    if tensor is None:
        return None
    device = tensor.device.type
    if (
        tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def gemm(a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, *rest: Any) -> tuple:
    """c follows the result's type, as in `addmm`: the fast epilogue needs the two alike."""
    out_dtype = rest[-1]
    return lowered(a), lowered(b), bias, lowered(c) if out_dtype is None else c, *rest


def gated(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None) -> tuple:
    return lowered(x), lowered(w_gate), lowered(w_up), activation


def grouped(a: Tensor, b: Tensor, *rest: Any) -> tuple:
    return lowered(a), lowered(b), *rest
