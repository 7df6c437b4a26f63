"""The derivatives, as cutegemm's own products of views and torch's pointwise operations.

All of it is itself differentiable, so second derivatives need nothing more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.integration import functions
from cutegemm.integration.alignment import example, is_column_major

Gradients = tuple[Tensor | None, ...]

aten = torch.ops.aten


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)
    sigmoid = torch.sigmoid(x)  # aten's kernel has no derivative of its own
    return grad * sigmoid * (1 + x * (1 - sigmoid))


# Each activation in torch, and `grad * activation'(x)`.
ACTIVATIONS: dict[str | None, tuple[Callable[[Tensor], Tensor], Callable[..., Tensor]]] = {
    None: (lambda x: x, lambda grad, x: grad),
    "relu": (F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "gelu": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (F.silu, _silu_backward),
}


def through_activation(activation: str | None, grad: Tensor, x: Tensor | None) -> Tensor:
    return ACTIVATIONS[activation][1](grad, x)


def through_gate(
    activation: str | None, grad: Tensor, gate: Tensor, up: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The gradients of gate and up in `activation(gate) * up`."""
    forward, backward = ACTIVATIONS[activation]
    return (
        backward(grad * up, gate) if needs[0] else None,
        grad * forward(gate) if needs[1] else None,
    )


def sum_to(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The gradient of a tensor of this shape and type that was broadcast to `grad`'s shape."""
    if dimensions := _broadcast_dimensions(grad.shape, shape):
        grad = grad.sum(dimensions, dtype=torch.promote_types(grad.dtype, dtype))
    if not grad.dim() == len(shape) == 1:  # a bias, the usual case, has its shape already
        grad = grad.reshape(shape)
    return grad if grad.dtype == dtype else grad.to(dtype)


class Wanted(NamedTuple):
    """What a gradient has to look like. Unlike the operand, this keeps no memory alive."""

    shape: tuple[int, ...]
    column_major: bool

    @staticmethod
    def like(operand: Tensor) -> "Wanted":
        return Wanted(operand.shape, operand.dim() > 1 and is_column_major(operand))

    def product(self, multiply: Callable[..., Tensor], x: Tensor, y: Tensor, **rest: Any) -> Tensor:
        """`x @ y`, lying in memory as the operand does, so that autograd need not copy it."""
        return multiply(y.mT, x.mT, **rest).mT if self.column_major else multiply(x, y, **rest)


def as_matrices(grad: Tensor, a: Wanted, b: Wanted) -> Tensor:
    """The gradient of `a @ b` as (..., M, N). A batch that shares `b` becomes more rows."""
    if len(b.shape) == 1:
        grad = grad.unsqueeze(-1)
    if len(a.shape) == 1:
        grad = grad.unsqueeze(-2)
    return grad.flatten(0, -2) if len(b.shape) <= 2 else grad


def left_gradient(grad: Tensor, wanted: Wanted, b: Tensor, alpha: float = 1.0) -> Tensor:
    """That of `a` in `alpha * a @ b`, given the result's from `as_matrices`."""
    if b.dim() > 2:
        return _summed_product(wanted, grad, b.mT, alpha)
    transposed = b.mT if b.dim() == 2 else b.unsqueeze(0)
    if len(wanted.shape) != 2:
        return functions.gemm(grad, transposed, alpha=alpha).view(wanted.shape)
    return wanted.product(functions.gemm, grad, transposed, alpha=alpha)


def right_gradient(grad: Tensor, a: Tensor, wanted: Wanted, alpha: float = 1.0) -> Tensor:
    """That of `b`."""
    if a.dim() == 1:
        a = a.unsqueeze(0)
    if len(wanted.shape) > 2:
        return _summed_product(wanted, a.mT, grad, alpha)
    if len(wanted.shape) == 1:
        return functions.gemm(grad.squeeze(-1), a.flatten(0, -2), alpha=alpha)
    return wanted.product(functions.gemm, a.flatten(0, -2).mT, grad, alpha=alpha)


def _summed_product(wanted: Wanted, x: Tensor, y: Tensor, alpha: float) -> Tensor:
    """A broadcast operand's gradient is a sum over the batch, whose terms stay in float32."""
    summed = any(_broadcast_dimensions(each.shape[:-2], wanted.shape[:-2]) for each in (x, y))
    wide = torch.promote_types(x.dtype, torch.float32) if summed else None
    product = wanted.product(functions.gemm, x, y, alpha=alpha, out_dtype=wide)
    return sum_to(product, wanted.shape, x.dtype)


def _broadcast_dimensions(full: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Those, counted from the end, in which `full` has several elements and `shape` has one."""
    return [
        i
        for i in range(-len(full), 0)
        if example(full[i]) != 1 and (-i > len(shape) or example(shape[i]) == 1)
    ]
