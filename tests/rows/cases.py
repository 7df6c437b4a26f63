"""Calls of the row operators, and their exact results."""

import dataclasses

import torch

from cutegemm.ops import norms
from cutegemm.ops.quantize import Quantize, quantize_in_torch
from cutegemm.ops.rope import Rope
from cutegemm.ops.softmax import Softmax, SoftmaxBackward

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn
NOISE = 16 * torch.finfo(FP32).eps


def normal(*shape, like):
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def maker(device):
    return lambda *shape, dtype=BF16: torch.randn(shape, dtype=dtype, device=device)


def softmax(x, dim=-1):
    return Softmax(x, dim)


def softmax_backward(x, dim=-1, grad=None):
    return SoftmaxBackward(x.softmax(dim), dim, normal(*x.shape, like=x) if grad is None else grad)


def norm(x, centred=True, parameters=None, residual=None, out_dtype=None):
    weight, bias = (normal(x.shape[-1], like=x).to(parameters or x.dtype) for _ in range(2))
    kind = norms.NORMS[out_dtype is not None and out_dtype.itemsize == 1][residual is not None]
    return kind.declaration(
        x, weight, bias if centred else None, residual, 1e-5, centred, out_dtype
    )


def add_norm(x, centred=False, out_dtype=None):
    return norm(x, centred, residual=normal(*x.shape, like=x), out_dtype=out_dtype)


def norm_backward(x, centred=True, parameters=None, grad=None):
    grad = normal(*x.shape, like=x) if grad is None else grad
    weight = normal(x.shape[-1], like=x).to(parameters or x.dtype)
    kind = norms.NORM_BACKWARDS[1 + centred].declaration
    return kind(x, weight, grad, normal(*x.shape, like=x), 1e-5, centred, weight.dtype)


def rope(x, *table, dtype=None, **flags):
    return Rope(x, *(normal(*table, like=x).to(dtype or x.dtype) for _ in range(2)), **flags)


def exact(call):
    """The reference in float64. A sum with a residual is rounded first, as the call promises."""
    wide = {name: x.double() for name, x in call.tensors()}
    if "residual" in wide:
        wide["x"] = (call.x + call.residual).double()
        wide["residual"] = torch.zeros_like(wide["x"])
    return dataclasses.replace(call, **wide).reference()


def assert_rounded_once(found, wanted, noise=NOISE):
    """Allow half a unit in the last place, and float32's noise relative to the largest value."""
    limits = torch.finfo(found.dtype)
    atol = noise * float(wanted.abs().max()) + limits.smallest_normal * limits.eps / 2
    torch.testing.assert_close(found.double(), wanted, rtol=limits.eps / 2, atol=atol)


def assert_right(call, outs, noise=NOISE):
    for found, wanted in zip(outs, exact(call), strict=True):
        assert_rounded_once(found, wanted, noise)


def assert_quantised_alike(function, x, residual, dtype):
    """A norm's 8-bit result is `quantize`'s of its plain one, also on rows of zeros or with NaN."""
    x[0], x[1, 5], weight = -residual[0], torch.nan, x[2].clone()
    plain, summed = function(x, weight, residual=residual)
    narrow, same_sum = function(x, weight, residual=residual, out_dtype=dtype)
    assert [x.stride() for x in narrow] == [x.strides for x in Quantize(plain, dtype).outputs()]
    expected = *quantize_in_torch(plain, dtype, "row"), summed
    for found, wanted in zip((*narrow, same_sum), expected, strict=True):
        assert found.dtype == wanted.dtype
        torch.testing.assert_close(found.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def row_samples(leaf, plain):
    """Each custom op's arguments, for opcheck, whose comparisons have no kernels for FP8."""

    def forward(make, adds, out_dtype):
        residual = make(2, 5, 72) if adds else None
        return lambda: (make(2, 5, 72), make(72), make(72), residual, 1e-5, True, out_dtype)

    def backward():
        return plain(5, 72), plain(72), plain(5, 72), plain(5, 72), 1e-5, True, None

    return {
        "softmax": lambda: (leaf(2, 5, 72), -1),
        "softmax_backward": lambda: (plain(5, 72), -1, plain(5, 72)),
        "norm": forward(leaf, False, None),
        "add_norm": forward(leaf, True, None),
        "quantized_norm": forward(plain, False, torch.int8),
        "quantized_add_norm": forward(plain, True, torch.int8),
        "norm_backward": backward,
        "norm_backward_weight": backward,
        "norm_backward_weight_bias": backward,
        "rope": lambda: (leaf(2, 5, 3, 64).transpose(1, 2), plain(2, 5, 32), plain(2, 5, 32)),
    }
