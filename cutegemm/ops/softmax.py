"""`softmax` and its gradient."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from cutegemm.kernels.rows.planner import RowPlan, plan_rows
from cutegemm.kernels.rows.spec import Kind
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output, refuse_gradient
from cutegemm.ops.product import wide
from cutegemm.ops.row_call import RowCall
from cutegemm.ops.splits import Split
from cutegemm.runtime.device import Device


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax(x, dim)`, computed in float32 and rounded once to x's type.

    Args:
        x: float16, bfloat16 or float32, at any strides.
        dim: The dimension that sums to 1. It is fastest where its stride is 1.
    """
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim is a {type(dim).__name__}: pass an int")
    return SOFTMAX.call((x, dim))[0]


@dataclass(slots=True)
class Softmax(RowCall):
    name: ClassVar[Kind] = "softmax"

    dim: int

    def check(self) -> None:
        self.check_types()
        self.check_shaped_as_x("grad")
        if not -(rank := max(self.x.dim(), 1)) <= self.dim < rank:
            raise IndexError(
                f"dim is {self.dim} and x has shape {tuple(self.x.shape)}: "
                f"pass a dim from {-rank} to {rank - 1}"
            )

    def outputs(self) -> list[Output]:
        return [Output.row_major(self.x.shape, self.x.dtype)]

    def reference(self) -> list[Tensor]:
        return [wide(self.x).softmax(self.dim)]

    def plan(self, device: Device) -> RowPlan:
        operands = {name: x if x.dim() else x[None] for name, x in self.operands().items()}
        return plan_rows(self.name, operands, device, self.dim)

    def splits(self) -> list[Split]:
        others = (dim for dim in range(self.x.dim()) if dim != self.dim % self.x.dim())
        return [Split(dim, {"x": dim, "grad": dim}) for dim in others]

    def needs_saved_outputs(self) -> bool:
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(*outputs)
        ctx.dim = self.dim

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        if grads[0] is None:
            return {}
        return {"x": SOFTMAX_BACKWARD.call((*ctx.saved_tensors, ctx.dim, *grads))[0]}


@dataclass(slots=True)
class SoftmaxBackward(Softmax):
    """x is the softmax's result."""

    name = "softmax_backward"

    grad: Tensor

    def reference(self) -> list[Tensor]:
        weights, grad = wide(self.x), wide(self.grad)
        return [weights * (grad - (weights * grad).sum(self.dim, keepdim=True))]

    def needs_saved_outputs(self) -> bool:
        refuse_gradient("softmax's gradient", "take second derivatives with torch's softmax")


SOFTMAX, SOFTMAX_BACKWARD = define(Softmax), define(SoftmaxBackward)
