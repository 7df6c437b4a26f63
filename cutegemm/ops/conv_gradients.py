"""A convolution's gradients. The input's is more convolutions, and the weight's is a product."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from cutegemm.kernels.gemm import convolution
from cutegemm.kernels.gemm.convolution import Source
from cutegemm.kernels.gemm.image import Axis, Image
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.parts.hardware import ceil_div, dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.conv_product import ConvProduct, channels_last
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Shape, wide
from cutegemm.ops.windows import Motion, Window

Convolve = Callable[[Tensor, Tensor, Window], Tensor]


class Phases(NamedTuple):
    """Adjacent taps along one axis, each of which leads `length` taps that lie `period` apart.

    With a stride, a pixel of the input meets only the taps of one such phase. So the gradient of a
    phase's pixels is a convolution with stride 1, and no zero is multiplied.
    """

    first: int
    size: int
    length: int
    period: int
    motion: Motion  # of that convolution


def _phases(motion: Motion, taps: int) -> Iterator[Phases]:
    common = math.gcd(motion.step, motion.dilation)
    period, gap = motion.step // common, motion.dilation // common
    longer = taps % period  # so many phases have one tap more
    for first, end in ((0, longer), (longer, min(period, taps))):
        if end > first:
            length = ceil_div(taps - first, period)
            padding = (length - 1) * gap
            yield Phases(first, end - first, length, period, Motion(1, gap, padding, padding))


def input_gradient(
    conv: Convolve, grad: Tensor, weight: Tensor, window: Window, shape: Shape
) -> Tensor:
    (images, channels, height, width), (down, across) = shape, window
    taps = [*map(int, weight.shape[2:])]
    if not weight.numel():
        return grad.new_zeros(shape)
    if down.step == across.step == 1:
        spans = [(n - 1) * motion.dilation for n, motion in zip(taps, window, strict=True)]
        sides = zip(window, spans, strict=True)
        back = Window(*(x._replace(before=n - x.before, after=n - x.after) for x, n in sides))
        return conv(grad, weight.flip(2, 3).transpose(0, 1), back)

    sizes = height + down.before + down.after, width + across.before + across.after
    padded = grad.new_zeros(images, *sizes, channels)
    image, row, column, _ = padded.stride()
    for h, w in itertools.product(*map(_phases, window, taps)):
        picked = weight  # becomes (filters, channels, taps down, taps across, phases, phases)
        for dim, x in enumerate((h, w), 2):
            picked = picked.narrow(dim, x.first, (x.length - 1) * x.period + x.size)
            picked = picked.unfold(dim, x.size, x.period)
        filters = picked.flip(2, 3).permute(4, 5, 1, 0, 2, 3).flatten(0, 2)
        part = conv(grad, filters, Window(h.motion, w.motion))
        part = part.permute(0, 2, 3, 1).unflatten(3, (h.size, w.size, channels))
        steps, gaps = ((row * down[i], column * across[i]) for i in (0, 1))
        start = h.first * gaps[0] + w.first * gaps[1]
        padded.as_strided(part.shape, (image, *steps, *gaps, 1), start).copy_(part)
    return padded.narrow(1, down.before, height).narrow(2, across.before, width).permute(0, 3, 1, 2)


def weight_gradient(x: Tensor, grad: Tensor, window: Window, shape: Shape) -> Tensor:
    if 0 in map(example, grad.shape):
        return grad.new_zeros(shape)
    (result,) = WEIGHT_GRADIENT.call((x, grad, *map(int, shape[2:]), *window.fields))
    return _as_filters(result, int(shape[1]), int(shape[2]))


def _as_filters(result: Tensor, channels: int, height: int) -> Tensor:
    """View what `WeightGradient` returns as (filters, channels, height, width)."""
    if result.dim() == 4:
        return result
    return result.narrow(2, 0, height * channels).unflatten(2, (height, channels)).transpose(1, 3)


@dataclass(slots=True)
class WeightGradient(ConvProduct):
    name = "conv_weight_grad"
    roles: ClassVar = {"x": "a", "grad": "b"}

    x: Tensor
    grad: Tensor
    taps_h: int
    taps_w: int
    step_h: int
    dilation_h: int
    top: int
    bottom: int
    step_w: int
    dilation_w: int
    left: int
    right: int

    @property
    def taps(self) -> tuple[int, int]:
        return self.taps_h, self.taps_w

    def check(self) -> None:
        self.check_operands("x", "grad", advice="call torch's convolution")
        if (self.x.dim(), self.grad.dim()) != (4, 4) or not self.x.numel():
            raise ValueError("x and grad need four dimensions each, and x may not be empty")
        self.window.check(self.x, self.taps)
        if (self.grad.shape[0], *self.grad.shape[2:]) != (
            len(self.x),
            *self.window.outputs(self.x, self.taps),
        ):
            raise ValueError(f"grad has shape {tuple(self.grad.shape)}, which is not the result's")

    def outputs(self) -> list[Output]:
        """Where the height is folded into the channels, the result is laid out as that copy is.

        It is then (filters, width, pitch), since the kernel also writes each column's padding.
        """
        shape = self.grad.shape[1], self.x.shape[1], *self.taps
        pixel, channels = Axis.plain(1, 0), int(self.x.shape[1])
        height, width = map(Motion.along, self.window, (pixel, pixel), self.taps)
        image = Image(pixel, height, width, Axis.plain(channels, 1))
        if convolution.choose_folds(image) != 1:
            return [channels_last(shape, self.x.dtype)]
        folded = shape[0], self.taps_w, convolution.column_pitch(image)
        return [Output.row_major(folded, self.x.dtype)]

    def as_result(self, filters: Tensor) -> Tensor:
        """Give a gradient of the weight's shape that of the result."""
        if len(shape := self.outputs()[0].shape) == 4:
            return filters
        columns = filters.transpose(1, 3).flatten(2)
        return F.pad(columns, (0, shape[2] - columns.shape[2]))

    def reference(self) -> list[Tensor]:
        x = self.window.padded(wide(self.x))
        shape = self.grad.shape[1], x.shape[1], *self.taps
        return [self.as_result(conv2d_weight(x, shape, wide(self.grad), **self.window.in_torch))]

    def sources(self) -> dict[str, Source]:
        image = self.window.over(self.x, self.taps)
        read = convolution.read_image(self.x, image, convolution.choose_folds(image))
        return {"x": read, "grad": Source.as_matrix(self.grad)}

    def problems(self, out: Tensor) -> list[Problem]:
        x, grad = (source.image for source in self.sources().values())
        return [convolution.weight_gradient(x, grad, dtype_name(out.dtype), out.stride(0))]

    def extents(self) -> tuple:
        images, filters, height, width = self.grad.shape
        return self.x.shape[1] * math.prod(self.taps), filters, images * height * width

    def needs_saved_outputs(self) -> bool:
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.x, self.grad)
        ctx.window, ctx.height = self.window, self.taps_h

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        from cutegemm.ops.conv import conv  # whose own backward pass is here

        (x, grad), (weight,) = ctx.saved_tensors, grads
        if weight is None:
            return {}
        weight = _as_filters(weight, int(x.shape[1]), ctx.height)
        return {
            "x": input_gradient(conv, grad, weight, ctx.window, x.shape) if needs.x else None,
            "grad": conv(x, weight, ctx.window) if needs.grad else None,
        }


WEIGHT_GRADIENT = define(WeightGradient)
