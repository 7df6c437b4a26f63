"""What each differentiable op saves, and how its backward pass uses that."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from cutegemm.integration import functions, runners
from cutegemm.integration.activation_names import named
from cutegemm.integration.alignment import with_aligned_rows
from cutegemm.integration.gradients import (
    Gradients,
    Wanted,
    as_matrices,
    left_gradient,
    right_gradient,
    sum_to,
    through_activation,
    through_gate,
)
from cutegemm.integration.route import goes_straight


def gemm(*arguments: Any) -> Tensor:
    # relu's derivative can be read from its result, which the next layer saves anyway.
    keep = arguments[4] not in (None, "relu")
    return _Gemm.apply(*arguments, keep)[0]


def gemm_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _Gemm.apply(*arguments, True)


def gated_linear(*arguments: Any) -> Tensor:
    return _GatedLinear.apply(*arguments)[0]


def gated_linear_keeping(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _GatedLinear.apply(*arguments)


def grouped_gemm(*arguments: Any) -> Tensor:
    return _GroupedGemm.apply(*arguments)


def scaled_gemm(*arguments: Any) -> NoReturn:
    refuse("scaled_gemm")


def quantize(*arguments: Any) -> NoReturn:
    refuse("quantize")


def into_out(*arguments: Any) -> NoReturn:
    refuse("a call with out=", to_train="use its result instead")


def refuse(what: str, to_train: str = "multiply in float16 or bfloat16") -> NoReturn:
    raise RuntimeError(
        f"An input requires a gradient, and {what} has none. To train, {to_train}. "
        "Otherwise call it under torch.no_grad(), or detach its inputs."
    )


class _Gemm(torch.autograd.Function):
    """The pre-activation is an output, not a hidden copy, so that second derivatives reach it."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        c: Tensor | None,
        activation: str | None,
        alpha: float,
        beta: float,
        out_dtype: torch.dtype | None,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        _check_differentiable(activation)
        arguments = ((a, b, bias, c), activation, alpha, beta, out_dtype)
        if keep:
            result, preactivation = _unrecorded("gemm_keeping", *arguments)
        else:
            result, preactivation = _unrecorded("gemm", *arguments), None
        needs_a, needs_b = ctx.needs_input_grad[:2]
        kept = None if activation is None else preactivation if keep else result
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, kept)
        ctx.set_materialize_grads(False)
        ctx.wanted = Wanted.like(a), Wanted.like(b)
        ctx.addends = [None if x is None else (x.shape, x.dtype) for x in (bias, c)]
        ctx.settings = activation, alpha, beta, a.dtype
        return result, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_kept: Tensor | None) -> Gradients:
        a, b, kept = ctx.saved_tensors
        wanted_a, wanted_b = ctx.wanted
        activation, alpha, beta, dtype = ctx.settings
        needs_a, needs_b, needs_bias, needs_c = ctx.needs_input_grad[:4]
        grad = _add(None if grad is None else through_activation(activation, grad, kept), grad_kept)
        if grad is None:
            return (None,) * 9

        grad_a = grad_b = grad_bias = grad_c = None
        if needs_c:
            grad_c = sum_to(grad, *ctx.addends[1])
            if beta != 1:
                grad_c = grad_c * beta if beta else torch.zeros_like(grad_c)
        if needs_a or needs_b:
            # Both products read it, so any copy is made here, once, and not by each of them.
            matrices = as_matrices(grad, wanted_a, wanted_b)
            operand = with_aligned_rows(matrices, dtype)
            if needs_a:
                grad_a = left_gradient(operand, wanted_a, b, alpha)
            if needs_b:
                grad_b = right_gradient(operand, a, wanted_b, alpha)
            if operand is not matrices and grad.dtype == dtype:
                grad = operand.reshape(grad.shape)  # or Inductor would store both for the bias
        if needs_bias:
            grad_bias = sum_to(grad, *ctx.addends[0])
        return grad_a, grad_b, grad_bias, grad_c, *(None,) * 5


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        _check_differentiable(activation)
        result, gate, up = _unrecorded("gated_linear_keeping", (x, w_gate, w_up), activation)
        needs_x, *needs_weights = ctx.needs_input_grad[:3]
        weights = (w_gate, w_up) if needs_x else (None, None)
        ctx.save_for_backward(x if any(needs_weights) else None, *weights, gate, up)
        ctx.set_materialize_grads(False)
        ctx.wanted = Wanted.like(x), Wanted.like(w_gate.t()), Wanted.like(w_up.t())
        ctx.activation = activation
        return result, gate, up

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *grads_kept: Tensor | None) -> Gradients:
        x, *weights, gate, up = ctx.saved_tensors
        wanted_x, *wanted_weights = ctx.wanted
        needs_x, *needs_weights = ctx.needs_input_grad[:3]
        needs = [needs_x or each for each in needs_weights]
        halves: Gradients = (None, None)
        if grad is not None:
            halves = through_gate(ctx.activation, grad, gate, up, needs)

        grad_x = None
        grad_weights: list[Tensor | None] = [None, None]
        for i, half in enumerate(map(_add, halves, grads_kept)):
            if half is None or not needs[i]:
                continue
            operand = with_aligned_rows(as_matrices(half, wanted_x, wanted_weights[i]))
            if needs_x:  # the second product's epilogue adds the first
                grad_x = functions.gemm(operand, weights[i], c=grad_x)
            if needs_weights[i]:
                grad_weights[i] = right_gradient(operand, x, wanted_weights[i]).t()
        return None if grad_x is None else grad_x.view(wanted_x.shape), *grad_weights, None


class _GroupedGemm(torch.autograd.Function):
    """The forms are each other's gradients: the operands' ranks pick the right one."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offs: Tensor | None, *rest: Any) -> Tensor:
        if rest[0] is not None or rest[1] is not None:
            refuse("grouped_gemm with scales")
        result = _unrecorded("grouped_gemm", (a, b, offs), *rest)
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offs)
        ctx.wanted, ctx.dtype = (Wanted.like(a), Wanted.like(b)), a.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        a, b, offs = ctx.saved_tensors
        wanted_a, wanted_b = ctx.wanted
        needs_a, needs_b = ctx.needs_input_grad[:2]
        grad, grouped = with_aligned_rows(grad, ctx.dtype), functions.grouped_gemm
        grad_a = wanted_a.product(grouped, grad, b.mT, offs=offs) if needs_a else None
        grad_b = wanted_b.product(grouped, a.mT, grad, offs=offs) if needs_b else None
        return grad_a, grad_b, *(None,) * 5


def _unrecorded(op: str, tensors: tuple, *settings: Any) -> Any:
    """The op below autograd. In eager mode a second trip through the dispatcher is spared."""
    if goes_straight(*tensors):
        return getattr(runners, op)(*tensors, *settings)
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.cutegemm, op).default(*tensors, *settings)


def _check_differentiable(activation: str | None) -> None:
    if callable(named(activation)):
        refuse("a DSL activation", to_train="leave it out, and apply it to the result in torch")


def _add(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return y if x is None else x if y is None else x + y
