"""The two small kernels that put an operand into a form that the GEMM can load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutegemm.kernels.gemm.image import VECTOR, Axis, Image, Walk
from cutegemm.kernels.parts.hardware import SWIZZLE_BYTES, ceil_div
from cutegemm.kernels.parts.schedule import Divisor

THREADS = 256
PART = SWIZZLE_BYTES // 4  # elements of K: their high parts are followed by their low parts
FLOAT_ROWS = THREADS // 4  # that a block copies, PART elements of each
IN_FLIGHT = 4  # vectors that a thread of `Stack` gathers at once
MOST_STACKING_BLOCKS = 792  # twice what 132 SMs hold; with more pixels they loop

# A low part is stored times this, or that of a number under 2⁻¹¹⁴ would lose bits to underflow.
# With much more, the sums of the small products could overflow before the result does.
LOW_SCALE = 2.0**10


@dataclass(frozen=True)
class FloatCopy:
    """Copies float32 matrices so that K is contiguous, as TF32's wgmma needs."""

    splits: bool  # whether each number becomes a high and a low part

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.gemm.device.copy_floats import host_function

        return host_function(self)


@dataclass(frozen=True)
class Stack:
    """Writes out an image's im2col matrix, with each row padded by zeros to whole vectors.

    For a window of one pixel, that is the image with its channels last.
    """

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.gemm.device.stack import host_function

        return host_function()


class StackGeometry(NamedTuple):
    """A block takes `lanes` adjacent vectors of each of its pixels."""

    walk: Walk
    pixels: int
    vectors: int  # of a row of the matrix
    lanes: Divisor
    groups: Divisor  # of lanes in a row
    block_pixels: int
    pixel_blocks: int

    @staticmethod
    def of(image: Image) -> "StackGeometry":
        vectors = ceil_div(image.taps * image.channels.extent, VECTOR)
        # Long rows are cut up, so that a warp reads whole sectors if the channels lie apart.
        lanes = vectors if vectors <= 8 else 4
        groups, block_pixels = ceil_div(vectors, lanes), THREADS // lanes
        blocks = min(ceil_div(image.pixels, block_pixels), max(1, MOST_STACKING_BLOCKS // groups))
        divisors = Divisor.of(lanes), Divisor.of(groups)
        return StackGeometry(image.walk(), image.pixels, vectors, *divisors, block_pixels, blocks)


def stacked(image: Image) -> Image:
    """Describe what `Stack` writes: an image with a pixel for each window, holding all of that."""
    channels = image.taps * image.channels.extent
    axes, stride = [Axis.plain(channels, 1)], ceil_div(channels, VECTOR) * VECTOR
    for axis in (image.width, image.height, image.images):
        axes.append(Axis.plain(axis.outputs, stride))
        stride *= axis.outputs
    return Image._make(reversed(axes))
