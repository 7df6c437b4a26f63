"""What the 16-bit products know of `QuantizedWeight`, which is itself built on them."""

from collections.abc import Callable

from torch import Tensor


class Encoded(Tensor):
    """A weight that holds no 16-bit values, and so computes its own products."""

    linear: Callable[..., Tensor]
    gemm: Callable[..., Tensor]
    gated_linear: Callable[..., Tensor]
