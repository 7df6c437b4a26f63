"""`cutegemm bench conv`: convolutions with a bias and ReLU, beside cuDNN's fused call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.table import Table
from rich.text import Text
from torch import Tensor

from cutegemm.bench.contest import Call, Row, check, speed_report, with_times
from cutegemm.bench.peers import OURS
from cutegemm.bench.reports import Reports, Results
from cutegemm.bench.results import Rates
from cutegemm.bench.timer import cold_copies
from cutegemm.ops.conv import conv2d

VERSION = 1
CUDNN = "cuDNN"


@dataclass(frozen=True)
class Case:
    """A square image in float16, with its channels last. With stride 1, padding keeps its size."""

    batch: int
    channels: int
    size: int
    filters: int
    window: int = 3
    stride: int = 1
    gradients: bool = False  # whether the call is both passes, with no bias or ReLU

    def __str__(self) -> str:
        sizes = self.batch, self.channels, self.size, self.filters
        return f"{' × '.join(map(str, sizes))}, {self.window} / {self.stride}"

    @property
    def padding(self) -> int:
        return self.window // 2 * (self.window != self.stride)  # patches have none

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the input, the weight and the result."""
        size = (self.size + 2 * self.padding - self.window) // self.stride + 1
        sides = (self.batch, self.channels, self.size), (self.filters, self.channels, self.window)
        return [(*x, x[-1]) for x in (*sides, (self.batch, self.filters, size))]

    @property
    def flops(self) -> int:
        _, weight, result = map(torch.Size, self.shapes)
        return 2 * result.numel() * weight[1:].numel() * (3 if self.gradients else 1)

    @property
    def bytes(self) -> int:
        x, weight, result = (2 * torch.Size(shape).numel() for shape in self.shapes)
        return (x + weight + result) * (3 if self.gradients else 1)


_RESNET = (
    (3, 224, 64, 7, 2),
    (64, 56, 64, 3, 1),
    (64, 56, 256, 1, 1),
    (128, 28, 128, 3, 1),
    (256, 28, 256, 3, 2),
    (256, 14, 256, 3, 1),
    (1024, 14, 256, 1, 1),
    (512, 7, 512, 3, 1),
)
_UNET = (320, 64, 320), (960, 64, 320), (640, 32, 640), (1280, 16, 1280), (2560, 8, 1280)
_VAE = (512, 64, 512), (512, 128, 512), (256, 256, 256), (128, 512, 128)
SUITES = {
    "conv": tuple(Case(128, *layer) for layer in _RESNET),
    "conv-unet": tuple(Case(batch, *layer) for batch in (2, 16) for layer in _UNET),
    "conv-vae": tuple(Case(1, *layer) for layer in _VAE),
    "conv-patches": (Case(128, 3, 224, 768, 16, 16), Case(32, 3, 336, 1024, 14, 14)),
    "conv-gradients": tuple(Case(128, *layer, gradients=True) for layer in _RESNET[1:]),
}


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    last: Tensor  # the bias, or the result's gradient


def make_operands(case: Case, device: str) -> Operands:
    def normal(shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
        values = (scale * torch.randn(shape, device=device)).half()
        return values.to(memory_format=torch.channels_last) if values.dim() == 4 else values

    x, weight, result = case.shapes
    scale = (case.channels * case.window**2) ** -0.5
    last = normal(result if case.gradients else weight[:1])
    return Operands(normal(x), normal(weight, scale), last)


def _bind(convolve: Callable, fused: Callable, case: Case, operands: Operands) -> Call:
    motion = [case.stride] * 2, [case.padding] * 2, [1, 1], 1
    if not case.gradients:
        return lambda: (fused(*operands, *motion),)

    def both_passes() -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in operands[:2]]
        return torch.autograd.grad(convolve(*leaves, None, *motion), leaves, operands.last)

    return both_passes


def _plain(*arguments: object) -> Tensor:
    return F.conv2d(*arguments).relu()  # type: ignore[call-overload]


def measure(case: Case, rounds: int, device: str = "cuda") -> Row[Case]:
    """With rounds=0, only check."""
    torch.manual_seed(0)
    copies = [make_operands(case, device) for _ in range(cold_copies(case.bytes) if rounds else 1)]
    exact = _bind(F.conv2d, _plain, case, Operands(*(x.double() for x in copies[0])))()
    fused = torch.cudnn_convolution_relu if device == "cuda" else _plain
    ways = {
        OURS: functools.partial(_bind, conv2d, functools.partial(conv2d, activation="relu"), case),
        CUDNN: functools.partial(_bind, F.conv2d, fused, case),
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        found = {
            name: check(name, way(copies[0]), exact, Tensor.double) for name, way in ways.items()
        }
        return Row(case, with_times(found, ways, copies, rounds) if rounds else found)


def suite_report(name: str, rows: Sequence[Row], rates: Rates) -> Iterator[Table | Text]:
    floors = [max(x.case.flops / rates.flops, x.case.bytes / rates.bytes) for x in rows]
    return speed_report(name, "batch × in × size × out, window / stride", rows, floors, CUDNN)


REPORTS = Reports("conv", VERSION, Results[Row[Case]], suite_report)
