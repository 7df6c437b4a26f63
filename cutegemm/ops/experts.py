"""`experts`: a layer of a mixture of experts, given its router's choices.

The backward pass is SonicMoE's (Guo et al., 2025): the router's gradient comes from the hidden
rows, so neither the gathered input nor the experts' results are saved.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutegemm.ops.activations import ACTIVATIONS
from cutegemm.ops.define import define
from cutegemm.ops.gathered_gate import GATHERED_GATE, WIDTHS
from cutegemm.ops.gradients import Wanted, as_rows
from cutegemm.ops.grouped_gemm import grouped_gemm
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.product import DTYPES, INPUT_DTYPES
from cutegemm.ops.routing import COMBINE, MOST_SLOTS, ROUTE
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
        x: (..., H), float16 or bfloat16. H is a multiple of 8.
        gate_up, down: (E, 2 * I, H) and (E, H, I), read where they are.
        indices: (..., choices), int32 or int64. One that is not from 0 to E - 1 adds nothing.
        weights: Of the same shape, in any of the floating-point types of 16 or 32 bits.
    """
    return EXPERTS.call((x, gate_up, down, indices, weights, activation))[0]


@dataclass(slots=True)
class Experts(Operator):
    name = "experts"
    composite = True
    saved_outputs = 6  # the first product's two halves, and what `Route` returns

    x: Tensor
    gate_up: Tensor
    down: Tensor
    indices: Tensor
    weights: Tensor
    activation: str = "silu"

    def check(self) -> None:
        x, gate_up, down, indices, weights, activation = self.arguments()
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}: pass one of {[*ACTIVATIONS]}")
        if not (x.dtype == gate_up.dtype == down.dtype and x.dtype in INPUT_DTYPES):
            raise TypeError(
                f"x, gate_up and down are {x.dtype}, {gate_up.dtype} and {down.dtype}: "
                "pass all in float16 or all in bfloat16"
            )
        if weights.dtype not in DTYPES:
            raise TypeError(f"weights is {weights.dtype}: pass float16, bfloat16 or float32")
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices is {indices.dtype}: pass int32 or int64")
        is_layer = x.dim() > 0 and down.dim() == 3 and x.shape[-1] == down.shape[1]
        if not (is_layer and gate_up.shape == (len(down), 2 * down.shape[2], down.shape[1])):
            raise ValueError(
                f"x, gate_up and down have shapes {tuple(x.shape)}, {tuple(gate_up.shape)} and "
                f"{tuple(down.shape)}: pass (..., H), (E, 2 * I, H) and (E, H, I)"
            )
        if (
            not indices.dim()
            or indices.shape != weights.shape
            or indices.shape[:-1] != x.shape[:-1]
        ):
            raise ValueError(
                f"indices and weights have shapes {tuple(indices.shape)} and "
                f"{tuple(weights.shape)}: pass the same number of choices for each of x's tokens"
            )
        if not (down.numel() and indices.shape[-1]) or x.shape[-1] not in WIDTHS:
            raise ValueError(
                "E, I and the choices have to be at least 1, "
                f"and H a multiple of 8 up to {WIDTHS[-1]}"
            )
        if indices.numel() > MOST_SLOTS:
            raise ValueError(f"indices has over {MOST_SLOTS} elements: cut the tokens into parts")

    def outputs(self) -> list[Output]:
        result, slots = Output.row_major(self.x.shape, self.x.dtype), self.indices.numel()
        if not self.saves:
            return [result]
        half = Output.row_major((slots, self.down.shape[2]), self.x.dtype)
        places = math.prod(self.indices.shape[:-1]), self.indices.shape[-1]
        shapes = self.down.shape[:1], (slots,), (slots,), places
        return [result, half, half, *(Output.row_major(shape, torch.int32) for shape in shapes)]

    def reference(self) -> list[Tensor]:
        x, indices, weights = (
            as_rows(x).contiguous() for x in (self.x, self.indices, self.weights)
        )
        ends, _, tokens, places = routing = ROUTE.run((indices, len(self.down)), None, False)
        fields = x, *self.gate_up.chunk(2, 1), tokens, ends, self.activation, self.saves
        hidden, *before = GATHERED_GATE.run(fields, None, False)
        (result,) = COMBINE.call((grouped_gemm(hidden, self.down.mT, ends), places, weights))
        return [result.view(self.x.shape), *before, *(routing if self.saves else ())]

    def flops(self) -> int:
        return 6 * self.indices.numel() * self.down.shape[1] * self.down.shape[2]

    def autocast(self) -> tuple[str, ...]:
        return "x", "gate_up", "down"

    def splits(self) -> Iterator[Split]:
        for dim in range(self.x.dim() - 1):
            yield Split(dim, dict.fromkeys(("x", "indices", "weights"), dim))

    def needs_saved_outputs(self) -> bool:
        return True

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.x, self.gate_up, self.down, self.weights, *outputs[1:])
        ctx.activation = self.activation

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        if torch.is_grad_enabled():
            raise RuntimeError("experts has no second derivative: write it with grouped_gemm")
        if grads[0] is None:
            return {}
        x, gate_up, down, weights, gate, up, ends, slots, tokens, places = ctx.saved_tensors
        grad, scales = (
            as_rows(grads[0]).index_select(0, tokens),
            weights.flatten()[slots, None].float(),
        )
        of_hidden = grouped_gemm(grad, down, ends).float()  # before the router's weights
        activation = ACTIVATIONS[ctx.activation]
        activated = activation.forward(gate.float())
        hidden, scaled = activated * up, of_hidden * scales
        halves = activation.backward(scaled * up, gate.float()), scaled * activated
        both = torch.cat([half.to(x.dtype) for half in halves], 1)

        found: dict[str, Tensor | None] = {}
        if needs.x:
            rows = grouped_gemm(both, gate_up, ends)
            found["x"] = COMBINE.call((rows, places, None))[0].view(x.shape)
        if needs.gate_up:
            rows = as_rows(x).index_select(0, tokens)
            found["gate_up"] = Wanted.like(gate_up).product(grouped_gemm, both.T, rows, offs=ends)
        if needs.down:
            rows = (hidden * scales).to(x.dtype)
            found["down"] = Wanted.like(down).product(grouped_gemm, grad.T, rows, offs=ends)
        if needs.weights:
            found["weights"] = (
                (of_hidden * hidden).sum(1)[places].view(weights.shape).to(weights.dtype)
            )
        return found


EXPERTS = define(Experts)
