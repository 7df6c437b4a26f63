"""The step of `linear_cross_entropy` that follows its product. It is no custom op."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm.terms import PARTIAL_COLUMNS
from cutegemm.kernels.loss.spec import GRADIENT_SCALE, Addresses, Geometry, LossSpec
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.define import define
from cutegemm.ops.operator import Launch, Operator, Output
from cutegemm.ops.product import wide
from cutegemm.runtime.cache import Kernel, as_argument, load_kernel
from cutegemm.runtime.device import Device


class LossPlan(NamedTuple):
    spec: LossSpec
    geometry: Geometry


@dataclass(slots=True)
class TokenLosses(Operator):
    """Return each token's loss. If it `differentiates`, `logits` is overwritten by its gradient."""

    name: ClassVar = None

    logits: Tensor  # this and the next are what the reduction "log-sum-exp" leaves
    partials: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    smoothing: float
    softcap: float  # 0 for none
    differentiates: bool

    def check(self) -> None:
        """Its only caller has checked the arguments."""

    def outputs(self) -> list[Output]:
        return [Output.row_major(self.target.shape, torch.float32)]

    def reference(self) -> list[Tensor]:
        """Compute the logits again, exactly."""
        logits = F.linear(
            wide(self.x), wide(self.weight), None if self.bias is None else wide(self.bias)
        )
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        settings: Any = {"ignore_index": self.ignore_index, "label_smoothing": self.smoothing}
        losses = F.cross_entropy(logits, self.target, reduction="none", **settings)
        if self.differentiates:
            counts = (self.target != self.ignore_index)[:, None]
            gradient = logits.softmax(1) - self.smoothing / logits.shape[1]
            hot = (self.smoothing - 1) * counts.to(gradient)
            gradient.scatter_add_(1, self.target[:, None] * counts, hot)
            if self.softcap:
                gradient *= 1 - (logits / self.softcap).square()
            self.logits[:, : logits.shape[1]] = gradient * counts * GRADIENT_SCALE
        return [losses]

    def plan(self, device: Device) -> LossPlan:
        x, weight, bias = self.x, self.weight, self.bias
        bias_dtype = None if bias is None else dtype_name(bias.dtype)
        spec = LossSpec(dtype_name(x.dtype), bias_dtype, self.softcap > 0, PARTIAL_COLUMNS)
        strides = *x.stride(), *weight.stride(), 0 if bias is None else bias.stride(0)
        rest = self.target.stride(0), self.ignore_index, int(self.differentiates)
        sizes = len(x), *weight.shape, self.logits.stride(0)
        return LossPlan(spec, Geometry._make((*sizes, *strides, *rest)))

    def launcher(self, plan: LossPlan, kernel: Kernel | None = None) -> Launch:
        """The emulator brings its own `kernel`."""
        kernel, geometry = kernel or load_kernel(plan.spec), as_argument(plan.geometry)
        names = [*(field.name for field in self.parameters()), "losses"]
        addresses = operator.itemgetter(*map(names.index, Addresses._fields))
        scalars = operator.itemgetter(names.index("smoothing"), names.index("softcap"))

        def launch(arguments: Sequence[Any], values: list[Any], stream: int) -> None:
            kernel(tuple(x or 0 for x in addresses(values)), *scalars(values), geometry, stream)

        return launch


TOKEN_LOSSES = define(TokenLosses)
