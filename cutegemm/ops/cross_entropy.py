"""`linear_cross_entropy`: a language model's head and its loss.

The product's epilogue leaves partial log-sum-exps, and a second kernel makes the losses of them and
turns the logits into their gradient, in place. Logits that are small enough are kept in that form
for the backward pass. Otherwise the tokens go in chunks, and each chunk's gradient is used at once:
in the forward pass if the losses are summed, as in Liger, and else when the backward pass has
computed it again.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.gemm.plan import Plan
from cutegemm.kernels.gemm.terms import PARTIAL_COLUMNS
from cutegemm.kernels.loss.spec import GRADIENT_SCALE
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.ops.chained_gemm import CHAINED_GEMM, ChainedGemm
from cutegemm.ops.define import define
from cutegemm.ops.gemm import gemm
from cutegemm.ops.gradients import Wanted
from cutegemm.ops.operator import Output, as_scalar, check_tensor
from cutegemm.ops.product import DTYPES, Product
from cutegemm.ops.splits import PARTIAL, Split, call_sharded, declare, is_sharded, summed
from cutegemm.ops.token_losses import TOKEN_LOSSES
from cutegemm.runtime.device import Device

CHUNK_BYTES = 2**30  # of logits
CHUNK_STEP = 256  # tokens: a whole number of tiles
REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, in bounded memory.

    The result is float32. Gradients flow to `x`, `weight` and `bias`, once.

    Args:
        x, weight: (..., K) and (V, K), both float16 or both bfloat16.
        target: (...), int64. On the GPU one that is no class and is not ignored makes a NaN.
        ignore_index, reduction, label_smoothing: As in torch.
        softcap: A logit z becomes `softcap * tanh(z / softcap)`.
    """
    for name, tensor in (("x", x), ("weight", weight), ("target", target)):
        check_tensor(name, tensor)
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}: use one of {REDUCTIONS}")
    if not x.dim() or weight.dim() != 2 or target.shape != x.shape[:-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, weight {tuple(weight.shape)} and target "
            f"{tuple(target.shape)}: pass (..., K), (V, K) and (...)"
        )
    smoothing = as_scalar("label_smoothing", label_smoothing)
    cap = 0.0 if softcap is None else as_scalar("softcap", softcap)
    if not (0 <= smoothing <= 1 and (softcap is None or 0 < cap < math.inf)):
        raise ValueError(
            f"label_smoothing is {smoothing} and softcap is {softcap}: "
            "pass a number from 0 to 1, and a positive one or None"
        )
    fields = x, weight, target, bias, ignore_index, smoothing, cap, reduction != "none"
    # Left as partial sums, a loss would give each rank's own part to `item`.
    sharded = is_sharded(x)
    loss = summed(call_sharded(SHARDED_LOSS, fields)[0]) if sharded else _losses(fields)[0]
    if reduction != "mean":
        return loss
    count = (target != ignore_index).sum()
    count = summed(count) if sharded else count
    # With no target the mean is NaN, but its gradients are 0.
    return loss / count.clamp(min=1) + torch.where(count > 0, 0.0, math.nan).float()


def _losses(fields: tuple) -> tuple[Tensor]:
    """Return the tokens' losses in the shape of their targets, or the sum of them."""
    x, weight, target, bias, *settings, sums = fields
    tokens = target.numel()
    whole = keeps_logits(tokens, *weight.shape)
    operands = x.reshape(tokens, x.shape[-1]), weight, target.reshape(tokens), bias, None
    loss = HEAD_LOSS.call((*operands, *settings, sums, whole, weight.requires_grad))[0]
    return (loss if sums else loss.view(target.shape),)


def keeps_logits(tokens: Any, vocabulary: Any, width: Any) -> bool:
    """Chunks need the weight's gradient in float32, so logits that are no larger are kept too."""
    return bool(2 * tokens * vocabulary <= CHUNK_BYTES) or bool(tokens <= 2 * width)


@dataclass(slots=True)
class HeadLoss(Product):
    name = "linear_cross_entropy"
    # If `whole`, the logits' gradient. Otherwise those of x, the weight and the bias.
    saved_outputs = 3
    transposed = composite = True

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    shares: Tensor | None  # each token's factor, at most 1, in the gradients of weight and bias
    ignore_index: int
    smoothing: float
    softcap: float  # 0 for none
    summed: bool
    whole: bool
    trains_weight: bool

    def check(self) -> None:
        if (self.x.dim(), self.weight.dim()) != (2, 2) or self.target.shape != self.x.shape[:1]:
            raise ValueError("x, weight and target are not (T, K), (V, K) and (T,): reshape them")
        _check_head(self)

    def outputs(self) -> list[Output]:
        (tokens, width), vocabulary = self.x.shape, self.weight.shape[0]
        losses = Output.row_major(() if self.summed else (tokens,), torch.float32)
        if not self.saves:
            return [losses]
        nothing = Output.row_major((0,), torch.float32)
        if self.whole:
            pitch = ceil_div(vocabulary, PARTIAL_COLUMNS) * PARTIAL_COLUMNS
            return [
                losses,
                Output.row_major((tokens, pitch), self.x.dtype),
                *[nothing] * 2,
            ]
        return [
            losses,
            Output.row_major((tokens, width), self.x.dtype),
            Output.row_major((vocabulary, width), torch.float32) if self.trains_weight else nothing,
            nothing if self.bias is None else Output.row_major((vocabulary,), torch.float32),
        ]

    def reference(self) -> list[Tensor]:
        """The products and the losses are other operators, which run on any device."""
        if self.saves and self.whole:
            losses, *saved = self._of_tokens(slice(None))
            saved += (output.empty(self.x) for output in self.outputs()[2:])
        else:
            losses = self.x.new_empty(len(self.x), dtype=torch.float32)
            saved = [output.empty(self.x) for output in self.outputs()[1:]]
            fitting = max(CHUNK_BYTES // (2 * len(self.weight) * CHUNK_STEP), 1) * CHUNK_STEP
            count = max(ceil_div(len(losses), fitting), 1)
            step = min(ceil_div(len(losses) + 1, count * CHUNK_STEP) * CHUNK_STEP, fitting)
            for start in range(0, max(len(losses), 1), step):
                self._add_chunk(slice(start, start + step), losses, *saved)
        return [losses.sum() if self.summed else losses, *saved]

    def _product(self, x: Tensor) -> ChainedGemm:
        chain = "x" if self.bias is None else "x + t0"
        if self.softcap:
            chain = f"{self.softcap!r} * tanh(({chain}) * {1 / self.softcap!r})"
        return ChainedGemm(x, self.weight.T, None, chain, "log-sum-exp", self.bias)

    def _of_tokens(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return some tokens' losses and, if the call saves, their logits' gradient."""
        x = self.x[chunk]
        found = CHAINED_GEMM.call(self._product(x).arguments())
        settings = self.ignore_index, self.smoothing, self.softcap, self.saves
        arguments = *found, x, self.weight, self.bias, self.target[chunk], *settings
        return TOKEN_LOSSES.run(arguments, None, False)[0], found[0]

    def _add_chunk(self, chunk: slice, losses: Tensor, *saved: Tensor) -> None:
        losses[chunk], padded = self._of_tokens(chunk)
        gradient = padded[:, : len(self.weight)]
        if not saved:
            return
        gemm(gradient, self.weight, alpha=1 / GRADIENT_SCALE, out=saved[0][chunk])
        shares = None if self.shares is None else self.shares[chunk]
        beta = float(chunk.start > 0)
        if self.trains_weight:
            gemm(gradient.T, _shared(self.x[chunk], shares), c=saved[1], beta=beta, out=saved[1])
        if self.bias is not None:
            ones = _shared(self.x.new_ones(len(gradient), 1), shares)[:, 0]
            gemm(ones, gradient, c=saved[2], beta=beta, out=saved[2])

    def extents(self) -> tuple:
        return self.x.shape[0], *self.weight.shape

    def plan(self, device: Device, choice: Any = None) -> Plan:
        """Plan the product that makes the logits."""
        return self._product(self.x).plan(device)

    def flops(self) -> int:
        products = 2 + self.trains_weight if self.saves and not self.whole else 1
        return 2 * self.x.shape[0] * self.weight.numel() * products

    def autocast(self) -> tuple[str, ...]:
        return "x", "weight"

    def as_aten(self) -> tuple:
        return torch.ops.aten.mm.default, self.x, self.weight.T

    def needs_saved_outputs(self) -> bool:
        return self.whole or self.summed

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        tensors: dict[str, Any] = dict.fromkeys(("x", "weight", "target", "bias", "shares"))
        ctx.call = replace(self, **tensors)
        ctx.wanted = Wanted.like(self.weight, transposed=True)
        ctx.dtypes = self.x.dtype, None if self.bias is None else self.bias.dtype
        if self.whole:
            ctx.save_for_backward(outputs[1], self.x, self.weight)
        elif self.summed:
            ctx.save_for_backward(*outputs[1:])
        else:
            ctx.save_for_backward(self.x, self.weight, self.target, self.bias)

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        if any(grad is not None for grad in grads[1:]):
            raise RuntimeError("linear_cross_entropy has no second derivative: use torch's loss")
        if (grad := grads[0]) is None:
            return {}
        call, saved, found = ctx.call, ctx.saved_tensors, {}
        # The tokens' shares are rounded with x, so the largest is taken out and applied in float32.
        peak, shares, by_token = grad, None, grad if call.summed else grad[:, None]
        if not call.summed:
            peak = torch.cat([grad.abs(), grad.new_full((1,), 2.0**-126)]).amax()
            shares = grad / peak
        scale, (dtype, bias_dtype) = peak / GRADIENT_SCALE, ctx.dtypes
        if call.whole:
            padded, x, weight = saved
            gradient = padded[:, : weight.shape[0]]
            if needs.weight:
                found["weight"] = ctx.wanted.product(
                    gemm, gradient.T, _shared(x, shares), gamma=scale
                )
            if needs.bias:
                ones = _shared(x.new_ones(x.shape[0], 1), shares)[:, 0]
                found["bias"] = gemm(ones, gradient, gamma=scale, out_dtype=bias_dtype)
            if needs.x:
                found["x"] = gemm(gradient, weight, gamma=by_token / GRADIENT_SCALE)
            return found
        if not call.summed:
            settings = call.arguments()[5:]
            saved = torch.ops.cutegemm.linear_cross_entropy_keeping(*saved, shares, *settings)[1:]
        factors = {"x": (by_token, dtype), "weight": (scale, dtype), "bias": (scale, bias_dtype)}
        return {
            name: _scaled(unscaled, *factors[name])
            for name, unscaled in zip(factors, saved, strict=True)
            if getattr(needs, name)
        }


@dataclass(slots=True)
class ShardedLoss(Product):
    """The call on DTensors. Each rank flattens its own tokens, which needs no communication."""

    transposed = True

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    ignore_index: int
    smoothing: float
    softcap: float
    summed: bool

    def check(self) -> None:
        _check_head(self)

    def outputs(self) -> list[Output]:
        return [Output.row_major(() if self.summed else self.target.shape, torch.float32)]

    def autocast(self) -> tuple[str, ...]:
        return "x", "weight"

    def splits(self) -> Iterator[Split]:
        for dim in range(self.target.dim()):
            yield Split(PARTIAL if self.summed else dim, {"x": dim, "target": dim})


def _check_head(call: HeadLoss | ShardedLoss) -> None:
    call.check_operands("x", "weight")
    call.check_shapes("x", "weight")
    if not len(call.weight):
        raise ValueError("weight has no rows: pass one for each class")
    if call.target.dtype != torch.int64:
        raise TypeError(f"target is {call.target.dtype}: pass classes, as target.long()")
    if type(call.ignore_index) is not int:
        raise TypeError(f"ignore_index is {call.ignore_index!r}: pass an int")
    if (bias := call.bias) is not None and (
        bias.shape != call.weight.shape[:1] or bias.dtype not in DTYPES
    ):
        raise ValueError(
            f"bias is {bias.dtype} of shape {tuple(bias.shape)}: "
            f"pass floats of at most 32 bits, of shape ({len(call.weight)},)"
        )


def _shared(rows: Tensor, shares: Tensor | None) -> Tensor:
    return rows if shares is None else _scaled(rows, shares[:, None], rows.dtype)


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply in float32 and round once, with no float32 temporary unless autograd records."""
    if torch.is_grad_enabled():
        return (x.float() * factor).to(dtype)
    # A factor with no dimension would be rounded to x's type.
    return torch.mul(x, torch.atleast_1d(factor), out=x.new_empty(x.shape, dtype=dtype))


HEAD_LOSS, SHARDED_LOSS = define(HeadLoss), declare(ShardedLoss, _losses)
