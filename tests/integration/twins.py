"""Each call's twin in plain torch, which stands in for its kernel where there is no GPU.

A twin passes the call's own checks, computes in float32 or wider, rounds once, and returns the
strides that the kernel would.
"""

import contextlib
import functools
import itertools
from unittest import mock

import torch
import torch.nn.functional as F

from cutegemm import calls
from cutegemm.bench.quantized import quantize_with_torch
from cutegemm.calls import request as requests
from cutegemm.calls.overlap import check_apart
from cutegemm.calls.quantize import empty_quantized
from cutegemm.calls.request import Request, check_arguments, resolve_activation

BLOCK = 128

# A test that brings a DSL activation adds its torch twin here.
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def gemm(
    a, b, *, bias=None, activation=None, c=None, alpha=1.0, beta=1.0, out=None, out_dtype=None
):
    request = _checked(requests.GEMM, a, b, bias, c, out, activation, out_dtype)
    return _finish(request, alpha * (_wide(a) @ _wide(b)), beta)[0]


def gemm_keeping(a, b, *, bias=None, activation=None, c=None, alpha=1.0, beta=1.0, out_dtype=None):
    request = _checked(requests.GEMM, a, b, bias, c, None, activation, out_dtype)
    return _finish(request, alpha * (_wide(a) @ _wide(b)), beta)


def linear(x, weight, bias=None, *, activation=None, residual=None):
    request = _checked(requests.LINEAR, x, weight, bias, residual, None, activation)
    return _finish(request, _wide(x) @ _wide(weight).t())[0]


def gated_linear(x, w_gate, w_up, *, activation="silu"):
    return gated_linear_keeping(x, w_gate, w_up, activation=activation)[0]


def gated_linear_keeping(x, w_gate, w_up, *, activation="silu"):
    _checked(requests.GATED, x, w_gate, activation=activation, up=w_up)
    gate, up = (_wide(x) @ _wide(weight).t() for weight in (w_gate, w_up))
    return tuple(_rounded(y, x.dtype) for y in (ACTIVATIONS[activation](gate) * up, gate, up))


def scaled_gemm(a, b, scale_a, scale_b, **keywords):
    request = _checked(requests.SCALED, a, b, scale_a=scale_a, scale_b=scale_b, **keywords)
    return _finish(request, dequantized(a, scale_a) @ dequantized(b, scale_b))[0]


def grouped_gemm(a, b, offs, **keywords):
    request = _checked(requests.GROUPED, a, b, offs=offs, **keywords)
    if request.scale_a is not None:
        a, b = dequantized(a, request.scale_a), dequantized(b, request.scale_b)
    return _finish(request, grouped_product(_wide(a), _wide(b), offs))[0]


def quantize(x, dtype=torch.float8_e4m3fn, recipe="row"):
    values, scales = empty_quantized(x, dtype, recipe)
    assert not (x.requires_grad and torch.is_grad_enabled())
    exact = quantize_with_torch(x, dtype, recipe)
    return values.copy_(exact[0]), scales.copy_(exact[1])


def dequantized(values, scales):
    return values.float() * _spread(scales, values.shape)


def grouped_product(a, b, offs):
    """In torch's own differentiable operations, one group at a time."""
    if offs is None:
        return a @ b
    extent = a.shape[0] if b.dim() == 3 else b.shape[1] if a.dim() == 3 else a.shape[1]
    ends = [min(end, extent) for end in itertools.accumulate([0, *offs.tolist()], max)]
    groups = [slice(*pair) for pair in itertools.pairwise(ends)]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if b.dim() == 3:
        parts = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
        return F.pad(torch.cat(parts), (0, 0, 0, extent - ends[-1]))
    parts = [matrix @ b[:, group] for group, matrix in zip(groups, a, strict=True)]
    return F.pad(torch.cat(parts, 1), (0, extent - ends[-1]))


TWINS = (
    gemm,
    gemm_keeping,
    linear,
    gated_linear,
    gated_linear_keeping,
    scaled_gemm,
    grouped_gemm,
    quantize,
)


@contextlib.contextmanager
def twins(wide=False):
    """Yields a list of the calls made, as (name, args, kwargs).

    `wide` lets float32 and float64 operands through the checks.
    """
    log = []

    def logged(twin, *args, **kwargs):
        log.append((twin.__name__, args, kwargs))
        with torch.autocast("cpu", enabled=False):
            return twin(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for twin in TWINS:
            stand_in = functools.partial(logged, twin)
            stack.enter_context(mock.patch.object(calls, twin.__name__, stand_in, create=True))
        if wide:
            dtypes = (*requests.DTYPES, torch.float64)
            stack.enter_context(mock.patch.multiple(requests, INPUT_DTYPES=dtypes, DTYPES=dtypes))
        yield log


def _checked(*args, **kwargs):
    request = Request(*args, **kwargs)
    check_arguments(request)
    resolve_activation(request.activation)
    assert not (torch.is_grad_enabled() and any(x.requires_grad for _, x in request.tensors()))
    if request.out is not None:
        check_apart(request, request.out)
    return request


def _finish(request, product, beta=1.0):
    """The result and the pre-activation."""
    if request.c is not None and beta != 0:
        product = product + beta * _wide(request.c)
    if request.bias is not None:
        product = product + _wide(request.bias)
    result = _rounded(ACTIVATIONS[request.activation](product), request.result_dtype())
    if request.out is not None:
        result = request.out.copy_(result)
    return result, _rounded(product, result.dtype)


def _spread(scales, shape):
    if scales.numel() == 1:
        return scales.reshape(())
    for dimension, size in enumerate(shape):
        if scales.shape[dimension] not in (1, size):
            scales = scales.repeat_interleave(BLOCK, dimension).narrow(dimension, 0, size)
    return scales


def _wide(x):
    return x if x.dtype == torch.float64 else x.float()


def _rounded(x, dtype):
    return x.new_empty(x.shape, dtype=dtype).copy_(x)
