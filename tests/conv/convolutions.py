"""Convolutions of small integers, whose sums are exact in any order."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from cutegemm.ops.conv import Conv
from cutegemm.ops.conv_gradients import WeightGradient
from cutegemm.ops.windows import parse_window


def integers(*shape, layout="last", dtype=torch.float16, device="cpu"):
    """A "cut" image lies in a wider one that is full of NaN, and a "shifted" one is misaligned."""
    x = torch.randint(-2, 3, shape).to(device, dtype)
    if layout == "first" or x.dim() != 4:
        return x
    n, c, h, w = shape
    if layout == "last":
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    wide = x.new_full((n, h + 2, w + 3, c + 16 + -c % 8), torch.nan).permute(0, 3, 1, 2)
    first = 8 if layout == "cut" else 1
    return wide[:, first : first + c, 1:-1, 2:-1].copy_(x)


class Layer(NamedTuple):
    shape: tuple  # x's
    filters: int
    taps: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    layout: str = "last"

    def tensors(self, **kind):
        shapes = self.shape, (self.filters, self.shape[1], *self.taps)
        return [integers(*shape, layout=self.layout, **kind) for shape in shapes]

    def in_torch(self, x, weight, bias=None):
        return F.conv2d(x, weight, bias, *self[3:6])

    @property
    def fields(self):
        return parse_window(self.taps, *self[3:6]).fields

    def forward(self, device="cpu", dtype=torch.float16, normed=False):
        """A call with a bias or a batch norm, a residual and ReLU, and its exact result."""
        x, weight = self.tensors(device=device, dtype=dtype)
        exact = self.in_torch(x.double(), weight.double())
        residual = integers(*exact.shape, layout=self.layout, device=device, dtype=dtype)
        bias, gain, mean = (integers(self.filters, device=device, dtype=dtype) for _ in range(3))
        terms = {"bias": bias}
        if normed:
            variance = 4 ** mean.abs() - 0.5
            terms = {"mean": mean, "variance": variance, "gain": gain, "shift": bias, "eps": 0.5}
            exact = (exact - mean[:, None, None]) * (gain / 2 ** mean.abs())[:, None, None]
        exact = (exact + bias[:, None, None] + residual).relu()
        return Conv(x, weight, *self.fields, residual=residual, activation="relu", **terms), exact

    def weight_gradient(self, device="cpu", dtype=torch.float16):
        x, weight = self.tensors(device=device, dtype=dtype)
        result = self.in_torch(x.double(), weight := weight.double().requires_grad_())
        grad = integers(*result.shape, layout=self.layout, device=device, dtype=dtype)
        (exact,) = torch.autograd.grad(result, weight, grad.double())
        call = WeightGradient(x, grad, *self.taps, *self.fields)
        return call, call.as_result(exact)


LAYERS = {
    "3×3": Layer((3, 64, 9, 7), 72, (3, 3), padding=1),
    "strided": Layer((2, 136, 11, 12), 40, (3, 2), (2, 3), (1, 0)),
    "dilated": Layer((2, 40, 12, 13), 24, (3, 3), 2, (3, 1), (2, 3)),
    "90 to 45": Layer((2, 90, 6, 7), 45, (3, 3), padding=1, layout="first"),
    "cut": Layer((2, 72, 6, 7), 24, (2, 3), padding=2, layout="cut"),
    "misaligned": Layer((1, 32, 5, 6), 16, (2, 2), padding="same", layout="shifted"),
    "1×1": Layer((2, 64, 5, 7), 32, (1, 1)),
    "1×1, strided": Layer((2, 64, 7, 7), 32, (1, 1), 2),
    "first layer": Layer((2, 3, 20, 21), 64, (7, 7), 2, 3),
    "long lines": Layer((2, 3, 5, 201), 24, (3, 7), 2, 1),
    "patches": Layer((2, 3, 32, 48), 40, (16, 16), 16, layout="first"),
    "wide dilation": Layer((2, 24, 1, 700), 16, (1, 3), padding=(0, 300), dilation=(1, 300)),
    "long stride": Layer((1, 24, 21, 23), 8, (2, 2), 10, 1),
    "one pixel": Layer((1, 64, 3, 3), 8, (3, 3)),
    "one channel": Layer((1, 1, 1, 300), 1, (1, 140), (1, 3)),
}
