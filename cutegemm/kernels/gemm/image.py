"""An image, and the window that a convolution slides over it.

Laying each place of the window out as a row gives the im2col matrix: a row for each pixel of the
output, and a column for each tap and channel. TMA's im2col mode loads that matrix from the image.
"""

from typing import Any, NamedTuple

from cutegemm.kernels.parts.hardware import SWIZZLE_BYTES, TMA_ALIGNMENT, ceil_div
from cutegemm.kernels.parts.schedule import Divisor

ITEM_BYTES = 2
VECTOR = TMA_ALIGNMENT // ITEM_BYTES  # channels
PANEL = SWIZZLE_BYTES // ITEM_BYTES  # the channels that one load takes of one tap

# What a tensor map of rank 4 has bits for.
CORNERS, OFFSETS, STEPS = range(-128, 128), range(256), range(1, 9)


class Axis(NamedTuple):
    """Output i's tap j reads the pixel `i * step + j * dilation - before`, or 0 outside."""

    extent: int
    stride: int  # in elements
    taps: int = 1
    step: int = 1
    dilation: int = 1
    before: int = 0  # the padding. Less than none crops.
    after: int = 0

    @staticmethod
    def plain(extent: int, stride: int) -> "Axis":
        return Axis(extent, stride if extent > 1 else 0)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def lower(self) -> int:
        """Where the first window starts."""
        return -self.before

    @property
    def upper(self) -> int:
        """Where the last window may start, counted from the last pixel."""
        return self.after - self.span

    @property
    def outputs(self) -> int:
        return (self.extent - 1 + self.upper - self.lower) // self.step + 1

    @property
    def suits_tma(self) -> bool:
        corners = self.lower in CORNERS and self.upper in CORNERS
        return corners and self.step in STEPS and self.span in OFFSETS


class Walk(NamedTuple):
    """An `Image` as a launch passes it. Each pair is along the width, and then the height."""

    extents: Any  # channels, width, height, images
    strides: Any  # of all but the channels
    channel_stride: Any
    lowers: Any
    uppers: Any
    steps: Any
    dilations: Any
    taps: Any  # Divisors, as are the rest
    outputs: Any
    channels: Any
    panels: Any  # of one tap

    def window(self, pixel: Any) -> tuple[Any, Any, Any]:
        """Return the column and row at which an output pixel's window starts, and its image."""
        line, column = self.outputs[0].divmod(pixel)
        image, row = self.outputs[1].divmod(line)
        x, y = (self.lowers[i] + at * self.steps[i] for i, at in enumerate((column, row)))
        return x, y, image


class Image(NamedTuple):
    images: Axis
    height: Axis
    width: Axis
    channels: Axis

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...]) -> "Image":
        """Describe a tensor of (N, C, H, W), with a window of one pixel."""
        return Image._make(Axis.plain(shape[i], strides[i]) for i in (0, 2, 3, 1))

    @property
    def pixels(self) -> int:
        return self.images.outputs * self.height.outputs * self.width.outputs

    @property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    @property
    def depth(self) -> int:
        """Count the columns of the im2col matrix, in which each tap takes whole panels."""
        return self.taps * ceil_div(self.channels.extent, PANEL) * PANEL

    @property
    def has_aligned_channels(self) -> bool:
        is_last = self.channels.stride == 1 or self.channels.extent == 1
        return is_last and all(axis.stride % VECTOR == 0 for axis in self[:3])

    @property
    def pitch(self) -> int | None:
        """The stride from row to row, if the im2col matrix lies in memory as it is."""
        pitch, rows = 0, 1
        for axis in (self.width, self.height, self.images):
            if axis.taps > 1 or axis.before != 0 or axis.after > 0:
                return None
            stride = axis.stride * axis.step
            pitch = stride if rows == 1 else pitch
            if axis.outputs > 1 and stride != rows * pitch:
                return None
            rows *= axis.outputs
        return pitch * (rows > 1)

    def walk(self) -> Walk:
        pair, channels = (self.width, self.height), self.channels
        return Walk(
            tuple(axis.extent for axis in reversed(self)),
            tuple(axis.stride for axis in (*pair, self.images)),
            channels.stride,
            tuple(axis.lower for axis in pair),
            tuple(axis.upper for axis in pair),
            tuple(axis.step for axis in pair),
            tuple(axis.dilation for axis in pair),
            tuple(Divisor.of(axis.taps) for axis in pair),
            tuple(Divisor.of(axis.outputs) for axis in pair),
            Divisor.of(channels.extent),
            Divisor.of(ceil_div(channels.extent, PANEL)),
        )
