"""Training in FP8, imitated in plain torch. Its error is the yardstick for the library's."""

from typing import Any

import torch
from torch import Tensor, nn

from cutegemm.bench.models.accuracy import round_rows


def imitate_fp8_training(model: nn.Module) -> None:
    """Round the operands of the three products of every linear layer but the head."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            layer.__class__ = _RoundingLinear


class _RoundingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        y = _Product.apply(input.flatten(0, -2), self.weight).unflatten(0, input.shape[:-1])
        return y if self.bias is None else y + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _multiply(grad, weight.T), _multiply(grad.T, x.T)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return round_rows(a) @ round_rows(b).T
