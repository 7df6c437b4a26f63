"""Operands, and the float64 result that every test of the calls is held to."""

import torch
import torch.nn.functional as F

TORCH_ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def normal(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.randn(shape, dtype=dtype, device=device)


def integers(*shape, dtype=torch.bfloat16, device="cuda"):
    """Small enough that every float32 sum is exact, in whatever order it is made."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_product(result, a, b, *, bias=None, activation=None, c=None, alpha=1.0, beta=1.0):
    """Each element is within one rounding to its type, plus float32's noise on its terms."""
    exact = alpha * (a.double() @ b.double())
    magnitude = abs(alpha) * (a.double().abs() @ b.double().abs())
    for term, scale in ((c, beta), (bias, 1.0)):
        if term is not None and scale != 0:
            exact = exact + scale * term.double()
            magnitude = magnitude + (scale * term.double()).abs()
    exact = TORCH_ACTIVATIONS.get(activation, activation)(exact)
    assert result.shape == exact.shape
    limits = torch.finfo(result.dtype)
    bound = limits.eps / 2 * (exact.abs() + limits.tiny) + 2.0**-19 * magnitude
    wrong = ~((result.double() - exact).abs() <= bound)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, the first at {wrong.nonzero()[0].tolist()}"
