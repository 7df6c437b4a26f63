"""What the operators of kernels/rows/ share: their checks of types, and their launch."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from cutegemm.kernels.rows.launch import RowLauncher
from cutegemm.kernels.rows.planner import RowPlan
from cutegemm.ops import product
from cutegemm.ops.operator import Operator


@dataclass(slots=True)
class RowCall(Operator):
    written: ClassVar[tuple[str, ...]] = ("out",)  # the kernel's names for the outputs

    x: Tensor

    def check_types(self) -> None:
        for name, tensor in self.tensors():
            if tensor.dtype not in product.DTYPES:
                raise TypeError(
                    f"{self.say(name)} is {tensor.dtype}: pass float16, bfloat16 or float32"
                )

    def check_shaped_as_x(self, *names: str) -> None:
        for name, tensor in self.tensors():
            if name in names and tensor.shape != self.x.shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)} and {self.say('x')} has "
                    f"{tuple(self.x.shape)}: pass equal shapes, by `expand` if need be"
                )

    def operands(self) -> dict[str, Tensor]:
        """Return the tensors by the kernel's names, with meta tensors for the outputs."""
        outs = (output.empty(self.x, "meta") for output in self.outputs())
        return self.read_tensors() | dict(zip(self.written, outs, strict=True))

    def extents(self) -> tuple:
        return math.prod(self.x.shape[:-1]), self.x.shape[-1]

    def launcher(self, plan: RowPlan, **emulated: Any) -> RowLauncher:
        names = [field.name for field in self.parameters()]
        return RowLauncher(plan, [*names, *self.written], **emulated)
