"""`gemm` and `linear`: a product of 16-bit or float32 operands, with its epilogue."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import (
    activate,
    check_activation,
    has_derivative,
    is_traced,
    require_derivative,
)
from cutegemm.ops.alignment import with_aligned_rows
from cutegemm.ops.custom_op import autocast
from cutegemm.ops.define import define
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.gradients import Wanted, as_matrices, as_rows, before_activation, sum_to
from cutegemm.ops.operator import Operator, Output, as_scalar, refuse_gradient
from cutegemm.ops.product import DTYPES, Product, activation_terms, matmul_shape, wide
from cutegemm.ops.splits import PARTIAL, Split, summed
from cutegemm.ops.user_activations import as_text

aten = torch.ops.aten


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Callable | None = None,
    derivative: Callable | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: Tensor | None = None,
    post_residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias) * gamma + post_residual` in one kernel.

    It is computed in float32 and rounded once. Gradients flow to every tensor, except with `out`.

    Args:
        a, b: Both float16, bfloat16 or float32, with the shapes that `torch.matmul` takes. float32
            is rounded to TF32 only if torch's precision setting allows that.
        bias, c, gamma, post_residual: Anything that broadcasts to the result. `c` is not read when
            `beta` is 0.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a CuTe DSL function of one Float32.
        derivative: That function's, as another. Gradients need it.
        out: Where the result goes. It may be `c` or `post_residual`, and may overlap nothing else.
        out_dtype: float16, bfloat16 or float32. By default `out`'s, else `a`'s.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = as_scalar("alpha", alpha), as_scalar("beta", beta)
    text = as_text(activation, derivative)
    if isinstance(b, Encoded):
        refused = {"alpha": alpha != 1, "beta": beta != 1, "out": out is not None}
        refused["out_dtype"] = out_dtype not in (None, b.dtype)
        after = {"activation": text, "gamma": gamma, "post_residual": post_residual}
        return b.gemm(a, refused, bias=bias, residual=c, **after)
    return GEMM.call(
        (a, b, bias, c, text, alpha, beta, out_dtype, gamma, post_residual, None), out
    )[0]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | Callable | None = None,
    derivative: Callable | None = None,
    residual: Tensor | None = None,
    gamma: Tensor | None = None,
    post_residual: Tensor | None = None,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + residual + bias) * gamma + post_residual`, as `gemm` does it.

    With `weight_grad`, of the weight's shape and any of the result's types, the backward pass adds
    the weight's gradient to that in its epilogue, and gives autograd none.
    """
    text = as_text(activation, derivative)
    if isinstance(weight, Encoded):
        if weight_grad is not None:
            raise ValueError("a QuantizedWeight has no gradient: leave weight_grad out")
        after = {"activation": text, "gamma": gamma, "post_residual": post_residual}
        return weight.linear(x, bias=bias, residual=residual, **after)
    fields = x, weight, bias, residual, text, 1.0, 1.0, None, gamma, post_residual, weight_grad
    return LINEAR.call(fields)[0]


@dataclass(slots=True)
class Gemm(Product):
    name = "gemm"
    has_out = True
    saved_outputs = 1  # the pre-activation
    # Either order runs at full speed. Held to exact strides, Inductor would compute a gradient
    # once more for its transpose.
    any_layout = True
    may_be_out = ("c", "post_residual")
    loaded: ClassVar[tuple[str, ...]] = ("bias", "c", "gamma", "post_residual")  # by the epilogue

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    c: Tensor | None = None
    activation: str | None = None
    alpha: float = 1.0
    beta: float = 1.0
    out_dtype: torch.dtype | None = None
    gamma: Tensor | None = None
    post_residual: Tensor | None = None
    b_grad: Tensor | None = None  # (N, K), to which the backward pass adds b's gradient

    @property
    def right(self) -> Tensor:
        return self.b.t() if self.transposed else self.b

    def check(self) -> None:
        self.check_operands("a", "b", float32=True)
        self.check_shapes("a", "b")
        self.check_result(self.out_dtype, *self.loaded)
        check_activation(self.activation)
        if (total := self.b_grad) is not None:
            wanted = tuple(self.right.shape[::-1])
            if total.shape != wanted or len(wanted) != 2 or total.dtype not in DTYPES:
                raise ValueError(
                    f"{self.say('b_grad')} is {total.dtype} of shape {tuple(total.shape)}: pass a "
                    f"matrix of shape {wanted}, in float32, float16 or bfloat16"
                )

    def outputs(self) -> list[Output]:
        shape = matmul_shape(self.a.shape, self.b.shape[::-1] if self.transposed else self.b.shape)
        return [self.result(shape, self.out_dtype, self.a.dtype)] * (1 + self.saves)

    def read_tensors(self) -> dict[str, Tensor]:
        return {x: t for x, t in Operator.read_tensors(self).items() if x != "c" or self.beta != 0}

    def reference(self) -> list[Tensor]:
        total = self.alpha * (wide(self.a) @ wide(self.right))
        if self.bias is not None:
            total = total + wide(self.bias)
        if self.c is not None and self.beta != 0:
            total = total + self.beta * wide(self.c)
        result = self._scale_and_add(activate(self.activation, total))
        return [result, total] if self.saves else [result]

    def _scale_and_add(self, result: Tensor) -> Tensor:
        if self.gamma is not None:
            result = result * wide(self.gamma)
        return result if self.post_residual is None else result + wide(self.post_residual)

    def problems(self, out: Tensor) -> list[Problem]:
        inputs: dict[str, Any] = self.read_tensors() | {"b": self.right, "out": out}
        epilogue = [terms.Scale(), terms.Bias(), terms.Residual()]
        epilogue += [*activation_terms(self.activation, self.saves), terms.LayerScale()]
        inputs |= {"alpha": self.alpha, "beta": self.beta}
        return lower(inputs, epilogue, promotes=self.splits_floats())

    def flops(self) -> int:
        return 2 * math.prod(self.outputs()[0].shape) * self.a.shape[-1]

    def autocast(self) -> tuple[str, ...]:
        """The epilogue reads a bias as it is, but is fast only if a tile has the result's type."""
        return ("a", "b", "c", "post_residual") if self.out_dtype is None else ("a", "b")

    def splits(self) -> Iterator[Split]:
        if self.b_grad is not None:
            raise ValueError(f"{self.say('b_grad')} is given in a call on DTensors: leave it out")
        a, b = self.a.dim(), self.b.dim()
        depth, columns = (-1, -2) if self.transposed or b == 1 else (-2, -1)
        dims: list[dict] = [{"a": dim, "b": dim} for dim in range(-max(a, b), -2)]
        dims += [{"a": -2}] * (a > 1) + [{"b": columns}] * (b > 1)
        for dim, operands in enumerate(dims, -len(dims)):
            yield Split(dim, operands | dict.fromkeys(self.loaded, dim))
        unfused = not (self.activation is self.gamma is self.post_residual is None)
        sums: list[dict] = [{"a": -1, "b": depth}, {"a": PARTIAL}, {"b": PARTIAL}]
        for operands in () if is_traced(self.activation) else sums:
            yield Split(PARTIAL, operands | {"bias": PARTIAL, "c": PARTIAL}, unfused=unfused)

    def unfused(self) -> Tensor:
        addends: Any = {"bias": self.bias, "c": self.c, "alpha": self.alpha, "beta": self.beta}
        total = summed(gemm(self.a, self.right, out_dtype=torch.float32, **addends))
        return self._scale_and_add(activate(self.activation, total))

    def as_aten(self) -> tuple:
        if self.b.dim() > 2:
            return aten.bmm.default, self.a, self.b
        addend = self.c if self.bias is None else self.bias
        operands = as_rows(self.a), self.b
        if addend is None:
            return aten.mm.default, *operands
        return aten.addmm.default, addend, *operands

    def needs_saved_outputs(self) -> bool:
        require_derivative(self.activation)
        # ReLU's derivative can be read from its result, which the next layer saves anyway.
        simple = (None, "relu") if self.post_residual is None else (None,)
        return self.activation not in simple or self.gamma is not None

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        a, b, gamma, ctx.b_grad = self.a, self.b, self.gamma, self.b_grad
        if needs.b_grad or (needs.gamma and has_derivative(self.activation)):
            what = self.say("b_grad") if needs.b_grad else "gamma after a DSL activation"
            refuse_gradient(what, "leave it out, and do its part in torch")
        before = None if self.activation is None and gamma is None else outputs[-1]
        ctx.save_for_backward(a if needs.b else None, b if needs.a else None, before, gamma)
        ctx.wanted = Wanted.like(a), Wanted.like(b, self.transposed)
        addends = self.bias, self.c, self.post_residual
        ctx.addends = [None if x is None else (x.shape, x.dtype) for x in addends]
        ctx.settings = self.activation, self.alpha, self.beta, a.dtype

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        a, b, before, gamma = ctx.saved_tensors
        (wanted_a, wanted_b), (activation, alpha, beta, dtype) = ctx.wanted, ctx.settings
        found: dict[str, Tensor | None] = {}
        grad = grads[0]
        if grad is not None and needs.post_residual:
            found["post_residual"] = sum_to(grad, *ctx.addends[2])
        if grad is not None and gamma is not None:
            if needs.gamma:
                summands = wide(grad) * activate(activation, wide(before))
                found["gamma"] = sum_to(summands, gamma.shape, gamma.dtype)
            grad = (grad * gamma).to(grad.dtype)
        if (grad := before_activation(activation, before, grad, grads[1:])) is None:
            return {}

        if needs.c:
            grad_c = sum_to(grad, *ctx.addends[1])
            if beta != 1:
                grad_c = grad_c * beta if beta else torch.zeros_like(grad_c)
            found["c"] = grad_c
        if needs.a or needs.b:
            # Both products read it, so any copy is made here, once, and not by each of them.
            matrices = as_matrices(grad, wanted_a, wanted_b)
            operand = with_aligned_rows(matrices, dtype)
            if needs.a:
                b_transposed = b if cls.transposed or b.dim() == 1 else b.mT
                found["a"] = wanted_a.of_left(gemm, operand, b_transposed, alpha)
            if needs.b and ctx.b_grad is not None:
                gemm(operand.mT, as_rows(a), c=ctx.b_grad, alpha=alpha, out=ctx.b_grad)
            elif needs.b:
                found["b"] = wanted_b.of_right(gemm, operand, a, alpha)
            if operand is not matrices and grad.dtype == dtype:
                grad = operand.reshape(grad.shape)  # or Inductor would store both for the bias
        if needs.bias:
            found["bias"] = sum_to(grad, *ctx.addends[0])
        return found


def _linear_as_gemm(x: Tensor, weight: Tensor, *rest: Any) -> Sequence[Tensor]:
    try:
        if weight.dim() <= 2:  # torch's ONNX exporter fails on the transpose of a 1-D Parameter
            return GEMM.call((x, weight.t() if weight.dim() == 2 else weight, *rest))
        refusal: Exception = ValueError("weight has no transpose")
    except (TypeError, ValueError) as error:
        refusal = error
    # The op speaks of a, b and c. Say it again in this function's words.
    Linear(autocast(x), autocast(weight), *rest).validate()
    raise refusal


class Linear(Gemm):
    """`Gemm` with a weight of (N, K). An eager call is spared the view that would transpose it."""

    __slots__ = ()
    transposed = True
    spoken: ClassVar = {"a": "x", "b": "weight", "c": "residual", "b_grad": "weight_grad"}
    decompose = staticmethod(_linear_as_gemm)

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        """A plain `nn.Linear` takes a short way back, since a small layer waits for the host."""
        x, weight, bias = self.a, self.b, self.bias
        ctx.is_plain = (
            self.c is self.activation is self.gamma is self.post_residual is self.b_grad is None
            and weight.dim() == 2
            and (rows := weight.shape[0]) % 8 == 0
            and (bias is None or (bias.shape == (rows,) and bias.dtype is x.dtype))
            and x.is_contiguous()
            and weight.is_contiguous()
        )
        if not ctx.is_plain:
            return Gemm.save(self, ctx, needs, outputs)
        ctx.save_for_backward(x if needs.b else None, weight if needs.a else None)

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        if not ctx.is_plain:
            return super().backward(ctx, needs, *grads)
        if grads[0] is None:
            return {}
        (x, weight), grad = ctx.saved_tensors, grads[0].contiguous()
        found: dict[str, Tensor | None] = {}
        if needs.a:
            (found["a"],) = GEMM.call((grad, weight, *NO_EPILOGUE))
        if grad.dim() != 2:
            grad, x = as_rows(grad), as_rows(x) if needs.b else None
        if needs.b:
            (found["b"],) = GEMM.call((grad.t(), x, *NO_EPILOGUE))
        if needs.bias:
            found["bias"] = grad.sum(0)
        return found


NO_EPILOGUE = tuple(field.default for field in Gemm.parameters()[2:])
GEMM, LINEAR = define(Gemm), define(Linear)
