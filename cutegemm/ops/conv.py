"""`conv1d` and `conv2d`: a product whose left operand is an image's im2col matrix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm import convolution, terms
from cutegemm.kernels.gemm.convolution import Source
from cutegemm.kernels.gemm.lowering import MAX_EXTENT, lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.activations import (
    activate,
    check_activation,
    require_derivative,
)
from cutegemm.ops.conv_gradients import input_gradient, weight_gradient
from cutegemm.ops.conv_product import ConvProduct, channels_last
from cutegemm.ops.define import define
from cutegemm.ops.gradients import before_activation, sum_to
from cutegemm.ops.operator import Output, check_tensor, refuse_gradient
from cutegemm.ops.product import DTYPES, activation_terms, wide
from cutegemm.ops.splits import Split
from cutegemm.ops.user_activations import as_text
from cutegemm.ops.windows import Window, parse_window

STATISTICS = "mean", "variance", "gain", "shift"


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | Callable | None = None,
    derivative: Callable | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.conv2d(x, weight, bias, ...) + residual)` in one kernel.

    The result has its channels last in memory. An argument that has too is read in place, and any
    other is copied first. Gradients flow to every tensor.

    Args:
        x: (N, C, H, W) or (C, H, W), in float16 or bfloat16.
        weight: (filters, C, height, width).
        groups: Only 1.
        activation, derivative: As for `gemm`.
        residual: In x's type, and of any shape that broadcasts to the result.
    """
    text = as_text(activation, derivative)
    return _convolve(2, x, weight, bias, (stride, padding, dilation), groups, text, residual)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | Callable | None = None,
    derivative: Callable | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """As `conv2d`, for an x of (N, C, L) or (C, L) and a weight of (filters, C, length)."""
    text = as_text(activation, derivative)
    return _convolve(1, x, weight, bias, (stride, padding, dilation), groups, text, residual)


def _convolve(
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    motion: tuple,
    groups: int,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    if groups != 1:
        raise ValueError(
            f"groups is {groups}, and grouped and depthwise convolutions are not supported: "
            f"call torch.nn.functional.conv{axes}d"
        )
    check_tensor("x", x)
    check_tensor("weight", weight)
    if weight.dim() != axes + 2 or x.dim() not in (axes + 1, axes + 2):
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has {tuple(weight.shape)}: conv{axes}d takes "
            f"{axes + 2} dimensions of each, or an x with no batch"
        )
    if residual is not None:
        check_tensor("residual", residual)
        if residual.dim() > x.dim():
            raise ValueError("residual has more dimensions than the result: drop the first ones")
    window, is_batch = parse_window(weight.shape[2:], *motion), x.dim() == weight.dim()
    if axes == 1:
        x, weight = x.unsqueeze(-2), weight.unsqueeze(-2)
        residual = residual if residual is None or not residual.dim() else residual.unsqueeze(-2)
    result = conv(x if is_batch else x.unsqueeze(0), weight, window, bias, residual, activation)
    result = result if is_batch else result.squeeze(0)
    return result.squeeze(-2) if axes == 1 else result


def conv(
    x: Tensor,
    weight: Tensor,
    window: Window,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    fields = x, weight, *window.fields, bias, None, None, None, None, 0.0, residual, activation
    return CONV.call(fields)[0]


@dataclass(slots=True)
class Conv(ConvProduct):
    """The backend passes a batch norm's statistics too, which apply before the residual."""

    name = "conv"
    saved_outputs = 1  # the pre-activation
    roles: ClassVar = {"x": "a", "weight": "b", "residual": "c"}

    x: Tensor
    weight: Tensor
    step_h: int = 1
    dilation_h: int = 1
    top: int = 0
    bottom: int = 0
    step_w: int = 1
    dilation_w: int = 1
    left: int = 0
    right: int = 0
    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    activation: str | None = None

    def _vectors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors() if name in ("bias", *STATISTICS)}

    def check(self) -> None:
        self.check_operands("x", "weight", advice="call torch's convolution")
        x, weight = tuple(self.x.shape), tuple(self.weight.shape)
        if len(x) != 4 or len(weight) != 4 or x[1] != weight[1] or not x[1]:
            raise ValueError(
                f"x has shape {x} and weight has {weight}: they need four dimensions each, and the "
                "same channels in the second, at least one"
            )
        self.window.check(self.x, weight[2:])
        if max(weight[0], self.window.over(self.x, weight[2:]).depth) > MAX_EXTENT:
            raise ValueError(f"weight has shape {weight}: cut it into smaller parts")
        for name, vector in self._vectors().items():
            if vector.shape != weight[:1] or vector.dtype not in DTYPES:
                raise ValueError(
                    f"{name} is {vector.dtype} of shape {tuple(vector.shape)}: pass one number for "
                    f"each of the {weight[0]} filters, in a float type of 16 or 32 bits"
                )
        if {*STATISTICS} & self._vectors().keys() and (self.mean is None or self.variance is None):
            raise ValueError("a batch norm needs both a mean and a variance")
        if self.residual is not None:
            self.check_operands("x", "residual")
        self.check_result(None, "residual")
        check_activation(self.activation)

    def outputs(self) -> list[Output]:
        sizes = self.window.outputs(self.x, self.weight.shape[2:])
        shape = self.x.shape[0], self.weight.shape[0], *sizes
        return [channels_last(shape, self.x.dtype)] * (1 + self.saves)

    def reference(self) -> list[Tensor]:
        window, vectors = (
            self.window,
            {k: wide(x)[:, None, None] for k, x in self._vectors().items()},
        )
        if not self.weight.numel():
            return [output.empty(self.x) for output in self.outputs()]
        total = F.conv2d(window.padded(wide(self.x)), wide(self.weight), **window.in_torch)
        total = total + vectors.get("bias", 0)
        if "mean" in vectors:
            factor = torch.rsqrt(vectors["variance"] + self.eps) * vectors.get("gain", 1)
            total = (total - vectors["mean"]) * factor + vectors.get("shift", 0)
        total = total if self.residual is None else total + wide(self.residual)
        return [activate(self.activation, total), *[total] * self.saves]

    def sources(self) -> dict[str, Source]:
        image = self.window.over(self.x, self.weight.shape[2:])
        folds = convolution.choose_folds(image)
        found = {
            "x": convolution.read_image(self.x, image, folds),
            "weight": convolution.read_weight(self.weight, folds),
        }
        if self.residual is not None:
            found["residual"] = Source.as_matrix(self.residual.expand(self.outputs()[0].shape))
        return found

    def problems(self, out: Tensor) -> list[Problem]:
        sources = self.sources()
        image, filters = sources["x"].image, len(self.weight)

        def matrix(*shape: int, pitch: int = 8) -> Tensor:
            return self.x.new_empty_strided(shape, (pitch, 1), device="meta")

        inputs: dict[str, Any] = {"a": matrix(image.pixels, 8), "b": matrix(filters, 8).T}
        inputs |= self._vectors() | {"out": matrix(image.pixels, filters, pitch=filters)}
        if self.residual is not None:
            inputs["c"] = matrix(image.pixels, filters, pitch=sources["residual"].image.pitch or 0)
        epilogue = [terms.Bias(), terms.BatchNorm(), terms.Residual()]
        epilogue += activation_terms(self.activation, self.saves)
        rest = lower(inputs | {"eps": self.eps}, epilogue)[0]
        return [convolution.forward(rest, image, sources["weight"].image)]

    def extents(self) -> tuple:
        images, filters, height, width = self.outputs()[0].shape
        return images * height * width, filters, math.prod(self.weight.shape[1:])

    def autocast(self) -> tuple[str, ...]:
        return "x", "weight", "residual"

    def splits(self) -> Iterator[Split]:
        yield Split(-4, {"x": 0, "residual": -4})
        yield Split(-3, {"weight": 0, "residual": -3, **dict.fromkeys(("bias", *STATISTICS), 0)})

    def as_aten(self) -> tuple:
        steps, dilations, padding, _ = map(list, zip(*self.window, strict=True))
        arguments = self.x, self.weight, self.bias, steps, padding, dilations, False, [0, 0], 1
        return torch.ops.aten.convolution.default, *arguments

    def needs_saved_outputs(self) -> bool:
        if self.mean is not None:
            refuse_gradient("a fused batch norm", "apply it in torch")
        require_derivative(self.activation)
        return self.activation not in (None, "relu")  # whose derivative its result tells

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        operands = self.x if needs.weight else None, self.weight if needs.x else None
        ctx.save_for_backward(*operands, None if self.activation is None else outputs[-1])
        ctx.settings = self.window, self.activation, self.x.shape, self.weight.shape
        ctx.bias_dtype = None if self.bias is None else self.bias.dtype
        ctx.residual = None if self.residual is None else (self.residual.shape, self.residual.dtype)

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        x, weight, before = ctx.saved_tensors
        (window, activation, x_shape, weight_shape), grad = ctx.settings, grads[0]
        if (grad := before_activation(activation, before, grad, grads[1:])) is None:
            return {}
        found: dict[str, Tensor | None] = {}
        if needs.residual:
            found["residual"] = sum_to(grad, *ctx.residual)
        if needs.bias:
            found["bias"] = grad.sum((0, 2, 3), dtype=ctx.bias_dtype)
        if needs.x:
            found["x"] = input_gradient(conv, grad, weight, window, x_shape)
        if needs.weight:
            found["weight"] = weight_gradient(x, grad, window, weight_shape)
        return found


CONV = define(Conv)
