"""`gated_linear`: two products of one input, of which one gates the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import (
    ACTIVATIONS,
    activate,
    check_activation,
    has_derivative,
    is_traced,
    refuse_second_derivative,
    require_derivative,
)
from cutegemm.ops.alignment import with_aligned_rows
from cutegemm.ops.define import define
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.gemm import gemm
from cutegemm.ops.gradients import Wanted, add, as_matrices, as_rows, sum_to
from cutegemm.ops.operator import Output
from cutegemm.ops.product import DTYPES, Product, activation_terms, wide
from cutegemm.ops.splits import PARTIAL, Split, summed
from cutegemm.ops.user_activations import as_text


def gated_linear(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    *,
    activation: str | Callable = "silu",
    derivative: Callable | None = None,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w_gate.T + b_gate) * (x @ w_up.T + b_up)` in one kernel.

    That is SwiGLU, or with "gelu" GeGLU. Gradients flow to every tensor.

    Args:
        x: (..., K), float16, bfloat16 or float32.
        w_gate, w_up: Each (N, K): two weights, or the halves of one, read where they are.
        activation, derivative: As for `gemm`.
        b_gate, b_up: Anything that broadcasts to the result.
    """
    text = as_text(activation, derivative)
    if isinstance(w_gate, Encoded):
        return w_gate.gated_linear(x, w_up, text, b_gate, b_up)
    return GATED_LINEAR.call((x, w_gate, w_up, text, b_gate, b_up))[0]


@dataclass(slots=True)
class GatedLinear(Product):
    name = "gated_linear"
    saved_outputs = 2  # the two products
    any_layout = transposed = True
    roles: ClassVar = {"x": "a", "w_gate": "b", "w_up": "up", "b_gate": "bias", "b_up": "up_bias"}

    x: Tensor
    w_gate: Tensor
    w_up: Tensor
    activation: str | None = "silu"
    b_gate: Tensor | None = None
    b_up: Tensor | None = None

    def check(self) -> None:
        self.check_operands("x", "w_gate", "w_up", dtypes=DTYPES)
        if self.w_gate.dim() != 2 or self.w_up.shape != self.w_gate.shape:
            raise ValueError(
                f"w_gate has shape {tuple(self.w_gate.shape)} and w_up has "
                f"{tuple(self.w_up.shape)}: pass two (N, K) matrices"
            )
        self.check_shapes("x", "w_gate")
        self.check_result(None, "b_gate", "b_up")
        check_activation(self.activation)

    def outputs(self) -> list[Output]:
        shape = (*self.x.shape[:-1], self.w_gate.shape[0])
        return [Output.row_major(shape, self.x.dtype)] * (1 + 2 * self.saves)

    def reference(self) -> list[Tensor]:
        pairs = (self.w_gate, self.b_gate), (self.w_up, self.b_up)
        gate, up = (wide(self.x) @ wide(w).T + (0 if b is None else wide(b)) for w, b in pairs)
        return [activate(self.activation, gate) * up, *[gate, up] * self.saves]

    def problems(self, out: Tensor) -> list[Problem]:
        inputs = {"a": self.x, "b": self.w_gate.T, "up": self.w_up.T, "out": out}
        activation = activation_terms(self.activation, self.saves, gated=True)
        epilogue = [terms.Bias(), terms.UpBias(), *activation, terms.Gate()]
        biases = {"bias": self.b_gate, "up_bias": self.b_up}
        return lower(inputs | biases, epilogue, promotes=self.splits_floats())

    def flops(self) -> int:
        return 4 * self.x.numel() * self.w_gate.shape[0]

    def autocast(self) -> tuple[str, ...]:
        return "x", "w_gate", "w_up"

    def splits(self) -> Iterator[Split]:
        for dim in range(-self.x.dim(), -1):
            yield Split(dim, {"x": dim, "b_gate": dim, "b_up": dim})
        yield Split(-1, {"w_gate": 0, "w_up": 0, "b_gate": -1, "b_up": -1})
        if not is_traced(self.activation):
            yield Split(PARTIAL, {"x": -1, "w_gate": 1, "w_up": 1}, unfused=True)

    def unfused(self) -> Tensor:
        gate, up = (
            summed(gemm(self.x, weight.T, bias=bias, out_dtype=torch.float32))
            for weight, bias in ((self.w_gate, self.b_gate), (self.w_up, self.b_up))
        )
        return activate(self.activation, gate) * up

    def as_aten(self) -> tuple:
        return torch.ops.aten.mm.default, as_rows(self.x), self.w_gate.T

    def needs_saved_outputs(self) -> bool:
        require_derivative(self.activation)
        return True

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        weights = (self.w_gate, self.w_up)
        x = self.x if needs.w_gate or needs.w_up else None
        ctx.save_for_backward(x, *(weights if needs.x else (None, None)), *outputs[1:])
        ctx.wanted = Wanted.like(self.x), *(Wanted.like(w, transposed=True) for w in weights)
        ctx.biases = [None if b is None else (b.shape, b.dtype) for b in (self.b_gate, self.b_up)]
        ctx.activation = self.activation

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        x, *weights, gate, up = ctx.saved_tensors
        (wanted_x, *wanted), grad, found = ctx.wanted, grads[0], {}
        activation = ACTIVATIONS.get(ctx.activation)
        if has_derivative(ctx.activation):
            refuse_second_derivative(*grads[1:])
        grad_x = None
        for i, (name, bias) in enumerate((("w_gate", "b_gate"), ("w_up", "b_up"))):
            if not (needs.x or getattr(needs, name) or getattr(needs, bias)):
                continue
            half = None
            if grad is not None and has_derivative(ctx.activation):
                half = grad * (gate, up)[i]  # which then hold the result's two derivatives
            elif grad is not None and name == "w_gate":
                half = activation.backward(grad * up, gate) if activation else grad * up
            elif grad is not None:
                half = grad * (activation.forward(gate) if activation else gate)
            if (half := add(half, grads[1 + i])) is None:
                continue
            if getattr(needs, bias):
                found[bias] = sum_to(half, *ctx.biases[i])
            operand = with_aligned_rows(as_matrices(half, wanted_x, wanted[i]))
            if needs.x:  # the second product's epilogue adds the first
                grad_x = gemm(operand, weights[i], c=grad_x)
            if getattr(needs, name):
                found[name] = wanted[i].of_right(gemm, operand, x)
        return {"x": None if grad_x is None else grad_x.view(wanted_x.shape), **found}


GATED_LINEAR = define(GatedLinear)
