"""A call's arguments, and the checks that they pass before anything is allocated or launched."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from cutegemm.gpu import missing_gpu
from cutegemm.jit.compiler import trace
from cutegemm.kernels.activations import ACTIVATIONS, Activation

INPUT_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (*INPUT_DTYPES, torch.float32)
MAX_EXTENT = 2**31 - 1024  # TMA's coordinates are int32, and the last tile overhangs


class Form(NamedTuple):
    """What the user calls the operands, and whether b comes as (N, K)."""

    a: str
    b: str
    c: str
    b_transposed: bool


GEMM = Form("a", "b", "c", b_transposed=False)
LINEAR = Form("x", "weight", "residual", b_transposed=True)


class Request(NamedTuple):
    form: Form
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None = None
    c: torch.Tensor | None = None
    out: torch.Tensor | None = None
    activation: str | Callable | None = None
    out_dtype: torch.dtype | None = None

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((self.form.a, self.a), (self.form.b, self.b))
        optional = (("bias", self.bias), (self.form.c, self.c), ("out", self.out))
        yield from ((name, tensor) for name, tensor in optional if tensor is not None)

    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or (self.a if self.out is None else self.out).dtype


def check_arguments(request: Request) -> tuple[int, ...]:
    """Raise on whatever is wrong on any machine. Returns the result's shape."""
    for name, tensor in request.tensors():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a torch.Tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse or nested: pass a dense tensor")
    _check_dtypes(request)
    shape = _product_shape(request)
    for name, addend in (("bias", request.bias), (request.form.c, request.c)):
        if addend is not None and _broadcast(addend.shape, shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(addend.shape)}, which does not broadcast to the "
                f"result's {shape}: give it "
                + (f"shape {shape[-1:]}" if name == "bias" else "that shape")
            )
    if request.out is not None and request.out.shape != shape:
        raise ValueError(
            f"out has shape {tuple(request.out.shape)} but the result has {shape}: "
            "pass an out of that shape, or none"
        )
    return shape


def check_devices(request: Request) -> None:
    first, device = request.form.a, request.a.device
    for name, tensor in request.tensors():
        if not tensor.is_cuda:
            reason = missing_gpu()
            raise ValueError(
                f"{name} is on {tensor.device}, and cutegemm runs on a Hopper GPU only: "
                + (f"{reason}, so use torch.matmul here" if reason else f"pass {name}.cuda()")
            )
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} but {first} is on {device}: "
                f"pass {name}.to({first}.device)"
            )
    if reason := missing_gpu(index=device.index):
        raise RuntimeError(f"{first} is on {device}, but {reason}: use torch.matmul on this GPU")


def refuse_gradients(request: Request) -> None:
    for name, tensor in request.tensors():
        if tensor.requires_grad:
            raise RuntimeError(
                f"{name} requires a gradient, and cutegemm records none: "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )


def resolve_activation(activation: object) -> Activation | None:
    if activation is None:
        return None
    names = ", ".join(map(repr, ACTIVATIONS))
    advice = f"pass one of {names}, or a CuTe DSL function from one Float32 to one Float32"
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation {activation!r} is unknown: {advice}")
        return ACTIVATIONS[activation]
    if not callable(activation):
        raise TypeError(f"activation is a {type(activation).__name__}: {advice}")
    try:
        trace(activation)
    except Exception as error:
        raise TypeError(f"activation {activation!r} cannot be traced: {advice}") from error
    return activation


def as_scale(name: str, value: object) -> float:
    """A tensor is refused: reading it would make the host wait for the GPU."""
    if isinstance(value, torch.Tensor | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a real Python number")
    return float(value)


def _check_dtypes(request: Request) -> None:
    form, a, b = request.form, request.a, request.b
    for name, tensor in ((form.a, a), (form.b, b)):
        if tensor.dtype not in INPUT_DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}, and only float16 and bfloat16 are multiplied: "
                f"pass {name}.bfloat16() or {name}.half()"
            )
    if a.dtype != b.dtype:
        raise TypeError(
            f"{form.a} is {a.dtype} but {form.b} is {b.dtype}: pass {form.b}.to({form.a}.dtype)"
        )
    dtypes = [(name, tensor.dtype) for name, tensor in request.tensors()]
    if request.out_dtype is not None:
        dtypes.append(("out_dtype", request.out_dtype))
    for name, dtype in dtypes:
        if dtype not in DTYPES:
            raise TypeError(f"{name} is {dtype!r}: use one of {', '.join(map(str, DTYPES))}")
    if request.out is not None and request.out.dtype != request.result_dtype():
        raise TypeError(
            f"out is {request.out.dtype} but out_dtype is {request.out_dtype}: leave out_dtype out"
        )


def _product_shape(request: Request) -> tuple[int, ...]:
    form, a, b = request.form, tuple(request.a.shape), tuple(request.b.shape)
    for name, shape in ((form.a, a), (form.b, b)):
        if not shape:
            raise ValueError(f"{name} is a scalar: pass a tensor of at least one dimension")
        if max(shape) > MAX_EXTENT:
            raise ValueError(f"{name} has shape {shape}: cut it into parts of at most {MAX_EXTENT}")
    both = f"{form.a} has shape {a} and {form.b} has {b}"
    if form.b_transposed:
        if len(b) > 2:
            raise ValueError(f"{form.b} has shape {b}: pass one matrix, or call gemm for a batch")
        b = b[::-1]
    depth, columns = (b[-2], b[-1:]) if len(b) > 1 else (b[0], ())
    if a[-1] != depth:
        wanted = f"(N, {a[-1]})" if form.b_transposed else f"(..., {a[-1]}, N)"
        raise ValueError(f"{both}, so they disagree on K: {form.b} must be {wanted}")
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"{both}, whose batches do not broadcast: make each size equal, or 1")
    return batch + a[-2:-1] + columns


def _broadcast(x: tuple[int, ...], y: tuple[int, ...]) -> tuple[int, ...] | None:
    rank = max(len(x), len(y))
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (x, y)), strict=True))
    if any(i != j and 1 not in (i, j) for i, j in pairs):
        return None
    return tuple(j if i == 1 else i for i, j in pairs)
