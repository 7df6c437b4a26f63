"""From a convolution's tensors to a product, and to the copies that have to come before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.kernels.gemm.copies import Stack, StackGeometry, stacked
from cutegemm.kernels.gemm.image import PANEL, VECTOR, Axis, Image
from cutegemm.kernels.gemm.problem import Operand, Problem
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT, DType, ceil_div
from cutegemm.runtime.cache import Kernel, as_argument, load_kernel

FEW_CHANNELS = PANEL // 4  # with these, most of each tap's panel would be zeros


class Source(NamedTuple):
    """What the product reads of an argument."""

    image: Image
    stack: Image | None = None  # the argument's own, if `image` is what `Stack` makes of that

    @staticmethod
    def of(tensor: Tensor, image: Image | None = None) -> "Source":
        """Read a tensor of (N, C, H, W) in place if TMA can, and else a copy with channels last."""
        plain = Image.of(tensor.shape, tensor.stride())
        image = image or plain
        if plain.has_aligned_channels and tensor.data_ptr() % TMA_ALIGNMENT == 0:
            return Source(image)
        pairs = zip(image, stacked(plain), strict=True)
        return Source(Image._make(x._replace(stride=copy.stride) for x, copy in pairs), plain)

    @staticmethod
    def as_matrix(tensor: Tensor) -> "Source":
        """The same, for a tensor whose pixels have to be evenly spaced."""
        source = Source.of(tensor)
        if source.image.pitch is None:
            return Source(stacked(source.image), source.image)
        return source


def choose_folds(image: Image) -> int:
    """Count the window's axes that `Stack` folds into the channels: none, the height, or both.

    With the height folded, a window is contiguous, unless it is dilated along the width. The
    product then reads it in place, although neighbours overlap, so the copy stays small. The
    image's size has no say.
    """
    has_few = image.channels.extent <= FEW_CHANNELS and image.taps > 1
    if image.height.suits_tma and image.width.suits_tma and not has_few:
        return 0
    return 1 if image.width.dilation == 1 and image.width.step <= image.width.taps else 2


def read_image(tensor: Tensor, image: Image, folds: int) -> Source:
    if folds == 0:
        return Source.of(tensor, image)
    if folds == 2:
        return Source(stacked(image), image)
    width = image.width
    read = (width.outputs - 1) * width.step + width.taps
    after = read - width.before - width.extent
    columns = image._replace(width=width._replace(taps=1, step=1, after=after))
    pitch = column_pitch(image)
    windows = stacked(columns)._replace(
        width=Axis.plain(width.outputs, width.step * pitch),
        channels=Axis.plain(width.taps * pitch, 1),
    )
    return Source(windows, columns)


def column_pitch(image: Image) -> int:
    """Count the elements that one column of a window takes, once the height is folded."""
    return ceil_div(image.height.taps * image.channels.extent, VECTOR) * VECTOR


def read_weight(weight: Tensor, folds: int) -> Source:
    """A filter is an image with one place for its window, and is folded as the input is."""
    if folds == 0:
        return Source.of(weight)
    image = Image.of(weight.shape, weight.stride())
    height, width = (x._replace(taps=x.extent) for x in (image.height, image.width))
    return read_image(weight, image._replace(height=height, width=width), folds)


def forward(rest: Problem, image: Image, weight: Image) -> Problem:
    """Give the operands to a problem that has the output and the terms: pixels × filters."""
    dtype, filters, (*_, width, channels) = rest.a.dtype, weight.images.stride, image
    b = Operand("b", dtype, (filters, 1, 0, 0))
    if (pitch := image.pitch) is not None:
        return rest._replace(k=channels.extent, a=Operand("a", dtype, (pitch, 1, 0, 0)), b=b)
    b = b._replace(strides=(filters, 1, weight.width.stride, weight.height.stride))
    return rest._replace(
        k=image.depth, a=Operand("a", dtype, (width.stride, 1, 0, 0)), b=b, image=image
    )


def weight_gradient(image: Image, grad: Image, dtype: DType, filter_stride: int) -> Problem:
    """Sum over the pixels, for each tap: channels × filters. The result has its channels last."""
    channels, filters = image.channels.extent, grad.channels.extent
    taps, pitch = (image.width.taps, image.height.taps), image.pitch
    a = Operand("a", dtype, (1, image.width.stride if pitch is None else pitch, 0, 0))
    b = Operand("b", dtype, (1, grad.pitch or 0, 0, 0))
    steps = 1, filter_stride, channels, taps[0] * channels
    sizes = channels, filters, *taps
    strides: Any = tuple(step * (size > 1) for size, step in zip(sizes, steps, strict=True))
    out = Operand("out", dtype, strides)
    return Problem(
        channels, filters, image.pixels, taps, a, b, out, image=image if pitch is None else None
    )


class StackingLauncher:
    """Copies the arguments that need it, and then launches the product on the copies."""

    def __init__(self, launch: Any, images: dict[int, Image], copier: Kernel | None) -> None:
        """`images` has those to stack, by their arguments' positions."""
        self._launch, self._kernel = launch, copier or load_kernel(Stack())
        geometries = {i: StackGeometry.of(image) for i, image in images.items()}
        self._stacks = [
            (i, x.pixels * x.vectors * VECTOR, as_argument(x)) for i, x in geometries.items()
        ]

    def __call__(self, arguments: Sequence[Any], values: list[Any], stream: int) -> None:
        copies = []  # alive until the product is launched, so that nothing else gets their memory
        for i, size, geometry in self._stacks:
            copies.append(arguments[i].new_empty(size, dtype=torch.int16))
            self._kernel(values[i], address := copies[-1].data_ptr(), geometry, stream)
            values[i] = address
        self._launch(arguments, values, stream)
