"""What a convolution and its weight's gradient share: the window, and the copies before them."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch

from cutegemm.kernels.gemm.convolution import Source, StackingLauncher
from cutegemm.kernels.gemm.copies import Stack
from cutegemm.kernels.gemm.plan import Plan
from cutegemm.ops.operator import Output
from cutegemm.ops.product import Product, Shape
from cutegemm.ops.windows import Window
from cutegemm.runtime.cache import Kernel
from cutegemm.runtime.device import Device

_window_fields = operator.attrgetter(
    "step_h", "dilation_h", "top", "bottom", "step_w", "dilation_w", "left", "right"
)


@dataclass(slots=True, kw_only=True)
class ConvProduct(Product):
    """A subclass has the fields of a `Window`."""

    @property
    def window(self) -> Window:
        return Window.of(_window_fields(self))

    def sources(self) -> dict[str, Source]:
        """Say how the product reads each field that is an image."""
        raise NotImplementedError

    def kernels(self, device: Device) -> list:
        stacks = any(source.stack for source in self.sources().values())
        return [*Product.kernels(self, device), *[Stack()] * stacks]

    def launcher(self, plan: Plan, copier: Kernel | None = None, **substitutes: Any) -> Any:
        names = [field.name for field in self.parameters()]
        stacks = {names.index(name): x.stack for name, x in self.sources().items() if x.stack}
        launch = Product.launcher(self, plan, **substitutes)
        return StackingLauncher(launch, stacks, copier) if stacks else launch

    def flops(self) -> int:
        return 2 * math.prod(self.extents())


def channels_last(shape: Shape, dtype: torch.dtype) -> Output:
    images, channels, height, width = shape
    strides = Output.row_major((images, height, width, channels), dtype).strides
    return Output(shape, tuple(strides[i] for i in (0, 3, 1, 2)), dtype)
