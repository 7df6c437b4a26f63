"""The gradients of a product's operands and addends, as products of views and as sums.

All of it is itself differentiable, so second derivatives need nothing more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.ops.activations import ACTIVATIONS, has_derivative, refuse_second_derivative
from cutegemm.ops.alignment import example, is_column_major
from cutegemm.ops.product import matmul_shape

Multiply = Callable[..., Tensor]  # `gemm`, or `grouped_gemm`


def add(x: Tensor | None, y: Tensor | None = None) -> Tensor | None:
    return y if x is None else x if y is None else x + y


def before_activation(
    activation: str | None, saved: Any, grad: Tensor | None, of_saved: Sequence[Tensor | None]
) -> Tensor | None:
    """`saved` is the activation's input, or its derivative if the kernel computes that."""
    if has_derivative(activation):
        refuse_second_derivative(*of_saved)
        grad = None if grad is None else grad * saved
    elif grad is not None and activation is not None:
        grad = ACTIVATIONS[activation].backward(grad, saved)
    return add(grad, *of_saved)


def sum_to(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return the gradient of a tensor of this shape and type that was broadcast to `grad`'s shape.

    It is `grad` itself or new memory, never a view: autograd would give a view to a leaf as its
    `.grad` without a copy, even if another leaf has the same memory.
    """
    leading = grad.dim() - len(shape)
    kept = [leading + i for i in _broadcast_dimensions(grad.shape[leading:], shape)]
    if leading or kept:
        grad = grad.sum((*range(leading), *kept), dtype=torch.promote_types(grad.dtype, dtype))
    if kept:
        grad = grad.reshape(shape)
    return grad if grad.dtype == dtype else grad.to(dtype)


class Wanted(NamedTuple):
    """What an operand's gradient has to look like. Unlike the operand, it keeps no memory alive."""

    shape: tuple[int, ...]
    column_major: bool
    transposed: bool  # the product reads the operand's transpose, as it does a layer's weight

    @staticmethod
    def like(operand: Tensor, transposed: bool = False) -> "Wanted":
        return Wanted(operand.shape, operand.dim() > 1 and is_column_major(operand), transposed)

    def product(self, multiply: Multiply, x: Tensor, y: Tensor, **rest: Any) -> Tensor:
        """Make the gradient `x @ y`, laid out as the operand is, to spare autograd a copy."""
        return multiply(y.mT, x.mT, **rest).mT if self.column_major else multiply(x, y, **rest)

    def of_left(self, gemm: Multiply, grad: Tensor, b_t: Tensor, alpha: float) -> Tensor:
        """Return a's gradient in `alpha * a @ b`, from `as_matrices(grad)` and b's transpose."""
        if b_t.dim() > 2:
            return self._summed_product(gemm, grad, b_t, alpha)
        if len(self.shape) != 2:
            return gemm(grad, as_rows(b_t), alpha=alpha).view(self.shape)
        return self.product(gemm, grad, as_rows(b_t), alpha=alpha)

    def of_right(self, gemm: Multiply, grad: Tensor, a: Tensor, alpha: float = 1.0) -> Tensor:
        """Return b's gradient in the same product."""
        if len(self.shape) > 2:
            return self._summed_product(gemm, torch.atleast_2d(a).mT, grad, alpha)
        if len(self.shape) == 1:
            return gemm(grad.squeeze(-1), as_rows(a), alpha=alpha)
        x, y = (grad, as_rows(a)) if self.transposed else (as_rows(a), grad)
        return self.product(gemm, x.mT, y, alpha=alpha)

    def _summed_product(self, gemm: Multiply, x: Tensor, y: Tensor, alpha: float) -> Tensor:
        """A broadcast operand's gradient is a sum over the batch, whose terms stay in float32."""
        batch = matmul_shape(x.shape, y.shape)[:-2]
        own = ((1,) * len(batch) + tuple(self.shape[:-2]))[-len(batch) :]
        summed = bool(_broadcast_dimensions(batch, own))
        wide = torch.promote_types(x.dtype, torch.float32) if summed else None
        product = self.product(gemm, x, y, alpha=alpha, out_dtype=wide)
        return sum_to(product, self.shape, x.dtype)


def as_matrices(grad: Tensor, a: Wanted, b: Wanted) -> Tensor:
    """View the gradient of `a @ b` as (..., M, N). A batch that shares `b` becomes more rows."""
    if len(b.shape) == 1:
        grad = grad.unsqueeze(-1)
    if len(a.shape) == 1:
        grad = grad.unsqueeze(-2)
    return as_rows(grad) if len(b.shape) <= 2 else grad


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.flatten(0, -2) if x.dim() > 2 else x.unsqueeze(0)


def _broadcast_dimensions(full: Sequence[int], shape: Sequence[int]) -> list[int]:
    """List the dimensions in which `full` has several elements and `shape` has one."""
    return [i for i, size in enumerate(full) if example(shape[i]) == 1 and example(size) != 1]
