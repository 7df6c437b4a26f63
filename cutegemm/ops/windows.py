"""How a convolution's window moves: torch's arguments for it, and the fields of our ops."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm.image import Axis, Image
from cutegemm.kernels.gemm.lowering import MAX_EXTENT


class Motion(NamedTuple):
    """The window's movement along one axis."""

    step: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def along(self, axis: Axis, taps: int) -> Axis:
        return Axis(axis.extent, axis.stride, taps, *self)

    def outputs(self, extent: Any, taps: Any) -> Any:
        return Axis(extent, 0, taps, *self).outputs


class Window(NamedTuple):
    down: Motion
    across: Motion

    @staticmethod
    def of(fields: Sequence[int]) -> "Window":
        return Window(Motion(*fields[:4]), Motion(*fields[4:]))

    @property
    def fields(self) -> tuple[int, ...]:
        return *self.down, *self.across

    def over(self, x: Tensor, taps: Sequence[int]) -> Image:
        image = Image.of(x.shape, x.stride())
        height, width = map(Motion.along, self, (image.height, image.width), taps)
        return image._replace(height=height, width=width)

    def outputs(self, x: Tensor, taps: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(Motion.outputs, self, x.shape[2:], taps))

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (*self.across[2:], *self.down[2:]))

    @property
    def in_torch(self) -> dict[str, Any]:
        """The keywords of torch's convolution of `padded(x)`."""
        return {"stride": [x.step for x in self], "dilation": [x.dilation for x in self]}

    def check(self, x: Tensor, taps: Sequence[int]) -> None:
        if not all(0 < n <= MAX_EXTENT for motion in self for n in motion[:2]):
            raise ValueError(f"stride and dilation have to be from 1 to {MAX_EXTENT}")
        sizes = [
            n + motion.before + motion.after for n, motion in zip(x.shape[2:], self, strict=True)
        ]
        if min(self.outputs(x, taps)) < 1 or 0 in (*x.shape[2:], *taps):
            spans = [(n - 1) * motion.dilation + 1 for n, motion in zip(taps, self, strict=True)]
            raise ValueError(
                f"the window spans {tuple(spans)} and the padded input has {tuple(sizes)} pixels: "
                "the input has to hold a window, and neither may be empty"
            )
        if max(len(x), 1) * max(sizes[0], x.shape[2]) * max(sizes[1], x.shape[3]) > MAX_EXTENT:
            raise ValueError(
                f"the padded input has more than {MAX_EXTENT} pixels: cut the batch into parts"
            )


def parse_window(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Window:
    """Read torch's arguments for one axis or two. A lone axis is the width."""
    steps = _per_axis("stride", stride, len(taps))
    dilations = _per_axis("dilation", dilation, len(taps))
    if not isinstance(padding, str):
        totals = [2 * each for each in _per_axis("padding", padding, len(taps))]
        if min(totals) < 0:
            raise ValueError(f"padding is {padding}: it cannot be negative")
    elif padding == "valid":
        totals = [0 for _ in taps]
    elif padding == "same" and max(steps) == 1:
        totals = [(operator.index(n) - 1) * each for n, each in zip(taps, dilations, strict=True)]
    else:
        raise ValueError(f'padding is "{padding}": pass numbers, "valid", or "same" with stride 1')
    sides = zip(steps, dilations, totals, strict=True)
    motions = [Motion(step, each, total // 2, total - total // 2) for step, each, total in sides]
    return Window(*[Motion(), *motions][-2:])


def _per_axis(name: str, value: Any, axes: int) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, axes) or not all(isinstance(x, (int, numpy.integer)) for x in values):
        raise TypeError(f"{name} is {value!r}: pass an int, or a tuple of {axes}")
    return [operator.index(x) for x in values] * (axes // len(values))
