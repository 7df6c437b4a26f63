"""`rope`: the rotary position embedding of Su et al., and its gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.rows.planner import RowPlan, plan_rope
from cutegemm.ops.attention_call import like_heads
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output
from cutegemm.ops.product import wide
from cutegemm.ops.row_call import RowCall
from cutegemm.ops.splits import Split
from cutegemm.runtime.device import Device


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x * cos + rotate_half(x) * sin` as in transformers, in float32 and rounded once to x's type.

    Args:
        x: (batch, heads, length, width), float16, bfloat16 or float32, at any strides.
        cos, sin: (length, rotated), (batch, length, rotated) or (batch, heads, length, rotated),
            where any size but the last may be 1. They have a value for each rotated column, so an
            angle appears twice. The columns from `rotated` on are copied.
        interleaved: Columns 2i and 2i + 1 are a pair, and not i and i + rotated / 2.
    """
    return ROPE.call((x, cos, sin, bool(interleaved), False))[0]


def _with_heads(table: Tensor) -> Tensor:
    return table[:, None] if table.dim() == 3 else table


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Make each pair (a, b) into (-b, a)."""
    dim, half = -1 if interleaved else -2, x.shape[-1] // 2
    a, b = x.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(dim)
    return torch.stack((-b, a), dim).flatten(-2)


@dataclass(slots=True)
class Rope(RowCall):
    name = "rope"

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    transposed: bool = False  # the rotation's matrix, as for a gradient

    def check(self) -> None:
        self.check_types()
        x, cos, sin = (tuple(each.shape) for each in (self.x, self.cos, self.sin))
        if len(x) != 4:
            raise ValueError(f"x has shape {x}: pass (batch, heads, length, width)")
        if cos != sin:
            raise ValueError(f"cos has shape {cos} and sin has {sin}: pass equal shapes")
        sizes = zip(_with_heads(self.cos).shape[-2::-1], x[-2::-1], strict=False) if cos else ()
        if not 2 <= len(cos) <= 4 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"cos has shape {cos} and x has {x}: pass (length, rotated), (batch, length, "
                "rotated) or (batch, heads, length, rotated), with each size x's or 1"
            )
        if cos[-1] % 2 or not (0 < cos[-1] <= x[-1] or cos[-1] == x[-1]):
            raise ValueError(
                f"cos has {cos[-1]} columns and x has {x[-1]}: pass an even number from 2 to x's"
            )

    def outputs(self) -> list[Output]:
        return [like_heads(self.x, self.x.shape[3])]

    def reference(self) -> list[Tensor]:
        rotated, (cos, sin) = self.cos.shape[-1], map(_with_heads, (self.cos, self.sin))
        x, rest = wide(self.x[..., :rotated]), self.x[..., rotated:]
        if self.transposed:
            return [torch.cat((x * cos - _quarter_turn(x * sin, self.interleaved), rest), -1)]
        return [torch.cat((x * cos + _quarter_turn(x, self.interleaved) * sin, rest), -1)]

    def plan(self, device: Device) -> RowPlan:
        operands = self.operands()
        for name in ("cos", "sin"):
            operands[name] = _with_heads(operands[name]).expand(*self.x.shape[:3], -1)
        return plan_rope("rope_backward" if self.transposed else "rope", operands, self.interleaved)

    def splits(self) -> list[Split]:
        in_table = {2: (None, None, 0), 3: (0, None, 1), 4: (0, 1, 2)}[self.cos.dim()]
        return [Split(dim, {"x": dim, "cos": i, "sin": i}) for dim, i in enumerate(in_table)]

    def needs_saved_outputs(self) -> bool:
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.x if needs.cos or needs.sin else None, self.cos, self.sin)
        ctx.settings = self.interleaved, self.transposed

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        """Tables are seldom trained, and torch computes their gradients."""
        (x, cos, sin), (interleaved, transposed), (grad,) = ctx.saved_tensors, ctx.settings, grads
        found: dict[str, Tensor | None] = {}
        if grad is not None and needs.x:
            found["x"] = ROPE.call((grad, cos, sin, interleaved, not transposed))[0]
        if grad is not None and x is not None:
            turned, other = (
                wide(each[..., : cos.shape[-1]])
                for each in ((grad, x) if transposed else (x, grad))
            )
            for name, factor in (("cos", turned), ("sin", _quarter_turn(turned, interleaved))):
                found[name] = (factor * other).sum_to_size(_with_heads(cos).shape).view(cos.shape)
        return found


ROPE = define(Rope)
