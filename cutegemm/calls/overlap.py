"""Whether writing `out` would change an input, or `out` itself."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from cutegemm.calls.request import Request

# The exact question is NP-hard. Views that are still in doubt after this count as overlapping.
MAX_WORK: Any = 100_000


def span(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize


def check_distinct_elements(out: torch.Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its elements may "
                "share memory, as after expand: pass out.contiguous()"
            )
        reach += (size - 1) * stride


def check_apart(request: Request, out: torch.Tensor) -> None:
    """`out` may be c itself: each element is read before it is written, and by the same warp."""
    for name, tensor in request.tensors():
        if name == "out" or (name == request.form.c and _same_elements(tensor, out)):
            continue
        if _share_memory(tensor, out):
            raise ValueError(
                f"out overlaps {name}, which would be overwritten while it is still being read: "
                f"pass another out, or {name}.clone()"
            )


def _same_elements(x: torch.Tensor, y: torch.Tensor) -> bool:
    def walk(tensor: torch.Tensor) -> list[tuple[int, int]]:
        return [step for step in zip(tensor.shape, tensor.stride(), strict=True) if step[0] > 1]

    return x is y or (x.data_ptr(), x.dtype, walk(x)) == (y.data_ptr(), y.dtype, walk(y))


def _share_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Exact, so two column slices of one buffer are apart although their spans interleave."""
    if x.data_ptr() >= y.data_ptr() + span(y) or y.data_ptr() >= x.data_ptr() + span(x):
        return False
    try:
        return np.shares_memory(_addresses(x), _addresses(y), max_work=MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array over the same addresses, which is never read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"<u{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
