"""`experts`: a layer of a mixture of experts, given its router's choices.

The backward pass is SonicMoE's (Guo et al., 2025): the router's gradient comes from the hidden
rows, so neither the gathered input nor the experts' results are saved.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import ACTIVATIONS, activate
from cutegemm.ops.custom_op import autocast
from cutegemm.ops.define import define
from cutegemm.ops.gradients import Wanted, as_rows
from cutegemm.ops.grouped_gemm import check_offsets, group_by_group, grouped_gemm
from cutegemm.ops.operator import Output, check_tensor
from cutegemm.ops.product import DTYPES, INPUT_DTYPES, Product, activation_terms, wide
from cutegemm.ops.routing import COMBINE, ROUTE
from cutegemm.ops.splits import Split


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' gated MLPs.

    Expert e computes `(activation(x @ gate.T) * (x @ up.T)) @ down[e].T`, where `gate` and `up` are
    the halves of `gate_up[e]`. Gradients flow to all but `indices`, once.

    Args:
        x: (..., H), float16 or bfloat16.
        gate_up, down: (E, 2 * I, H) and (E, H, I), read where they are.
        indices: (..., choices), int32 or int64. One that is not from 0 to E - 1 adds nothing.
        weights: Of the same shape, in any of the floating-point types of 16 or 32 bits.
    """
    given = {"x": x, "gate_up": gate_up, "down": down, "indices": indices, "weights": weights}
    for name, tensor in given.items():
        check_tensor(name, tensor)
    x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    _check(x, gate_up, down, indices, weights, activation)
    choices = (as_rows(each).contiguous() for each in (indices, weights))
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (x, gate_up, down, weights))
    return _Experts.apply(as_rows(x), gate_up, down, *choices, activation, trains).view(x.shape)


def _check(
    x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor, activation: str
) -> None:
    """Refuse now what any of the steps would, so that nothing is launched."""
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}: pass one of {[*ACTIVATIONS]}")
    if not (x.dtype == gate_up.dtype == down.dtype and x.dtype in INPUT_DTYPES):
        raise TypeError(
            f"x, gate_up and down are {x.dtype}, {gate_up.dtype} and {down.dtype}: "
            "pass all in float16 or all in bfloat16"
        )
    if weights.dtype not in DTYPES:
        raise TypeError(f"weights is {weights.dtype}: pass float16, bfloat16 or float32")
    if any(each.device != x.device for each in (gate_up, down, indices, weights)):
        raise ValueError(f"x is on {x.device}, and another tensor is not: move it there")
    is_layer = x.dim() > 0 and down.dim() == 3 and x.shape[-1] == down.shape[1]
    if not (is_layer and gate_up.shape == (len(down), 2 * down.shape[2], down.shape[1])):
        raise ValueError(
            f"x, gate_up and down have shapes {tuple(x.shape)}, {tuple(gate_up.shape)} and "
            f"{tuple(down.shape)}: pass (..., H), (E, 2 * I, H) and (E, H, I)"
        )
    if not indices.dim() or indices.shape != weights.shape or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"indices and weights have shapes {tuple(indices.shape)} and {tuple(weights.shape)}: "
            f"pass the same number of choices for each of x's {tuple(x.shape[:-1])} tokens"
        )
    if not down.numel():
        raise ValueError("the experts' weights are empty: E, H and I have to be at least 1")


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
        indices, weights, ctx.activation, trains = rest
        ends, slots, tokens, places = ROUTE.call((indices, down.shape[0]))
        fields = x, *gate_up.chunk(2, 1), tokens, ends, ctx.activation, trains
        hidden, *before = GATHERED_GATE.call(fields)
        ctx.save_for_backward(x, gate_up, down, weights, ends, slots, tokens, places, *before)
        return COMBINE.call((grouped_gemm(hidden, down.mT, ends), places, weights))[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, weights, ends, slots, tokens, places, gate, up = ctx.saved_tensors
        needs, activation = ctx.needs_input_grad, ACTIVATIONS[ctx.activation]
        grads, scales = grad.index_select(0, tokens), weights.flatten()[slots, None].float()
        of_hidden = grouped_gemm(grads, down, ends).float()  # before the router's weights
        activated = activation.forward(gate.float())
        hidden, scaled = activated * up, of_hidden * scales
        halves = activation.backward(scaled * up, gate.float()), scaled * activated
        both = torch.cat([half.to(x.dtype) for half in halves], 1)

        found: list[Tensor | None] = [None] * 7
        if needs[0]:
            (found[0],) = COMBINE.call((grouped_gemm(both, gate_up, ends), places, None))
        if needs[1]:
            rows = x.index_select(0, tokens)
            found[1] = Wanted.like(gate_up).product(grouped_gemm, both.T, rows, offs=ends)
        if needs[2]:
            rows = (hidden * scales).to(x.dtype)
            found[2] = Wanted.like(down).product(grouped_gemm, grads.T, rows, offs=ends)
        if needs[4]:
            found[4] = (of_hidden * hidden).sum(1)[places].to(weights.dtype)
        return tuple(found)


@dataclass(slots=True)
class GatheredGate(Product):
    """`gated_linear` of `x[tokens]`, with a pair of weights for each group of rows.

    If it `keeps`, the two products follow. `tokens` is trusted to be `Route`'s.
    """

    name = "gathered_gate"
    results: ClassVar = None
    any_layout = True
    roles: ClassVar = {"x": "a", "gate": "b", "tokens": "rows"}

    x: Tensor
    gate: Tensor  # (E, I, H), as is the next
    up: Tensor
    tokens: Tensor
    offs: Tensor
    activation: str
    keeps: bool

    def check(self) -> None:
        self.check_operands("x", "gate", "up")
        check_offsets(self.offs, "m", self.gate.shape[:1])
        is_layer = self.gate.shape == self.up.shape and self.gate.shape[2:] == self.x.shape[1:]
        if not (
            is_layer and (self.x.dim(), self.tokens.dim(), self.tokens.dtype) == (2, 1, torch.int32)
        ):
            raise ValueError("pass x of (T, H), two weights of (E, I, H), and int32 tokens")

    def outputs(self) -> list[Output]:
        shape = self.tokens.shape[0], self.gate.shape[1]
        return [Output.row_major(shape, self.x.dtype)] * (1 + 2 * self.keeps)

    def reference(self) -> list[Tensor]:
        rows = wide(self.x)[self.tokens]
        gate, up = (group_by_group(rows, wide(w).mT, self.offs) for w in (self.gate, self.up))
        return [activate(self.activation, gate) * up, *[gate, up] * self.keeps]

    def problems(self, out: Tensor) -> list[Problem]:
        inputs = {"a": self.x, "b": self.gate.mT, "up": self.up.mT, "offs": self.offs, "out": out}
        epilogue = [*activation_terms(self.activation, self.keeps, gated=True), terms.Gate()]
        return [lower(inputs, epilogue, groups="m", gathers=True)[0]._replace(m=len(out))]

    def flops(self) -> int:
        return 4 * self.tokens.shape[0] * self.gate.shape[1] * self.x.shape[1]

    def splits(self) -> Iterator[Split]:
        yield Split(1, {"gate": 1, "up": 1})


GATHERED_GATE = define(GatheredGate)
