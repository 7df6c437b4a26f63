"""Products of 16-bit activations and a packed weight of 4 or 8 bits.

With few rows the kernel unpacks the weight in registers. With many, each tile of rows would do that
again, so the weight is unpacked once, into a temporary, for the plain kernel.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.launch import Launcher
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.packing import Packing, UnpackSpec
from cutegemm.kernels.gemm.plan import Choice, Plan, make_plan
from cutegemm.kernels.gemm.planner.packed import MOST_ROWS, choose_packed
from cutegemm.kernels.gemm.planner.ranking import choose_plan
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.parts.hardware import LINE, TMA_ALIGNMENT, ceil_div, dtype_name
from cutegemm.ops.activations import ACTIVATIONS, activate, check_activation
from cutegemm.ops.alignment import with_aligned_rows
from cutegemm.ops.define import define
from cutegemm.ops.gemm import gemm
from cutegemm.ops.gradients import as_rows, sum_to
from cutegemm.ops.grouped_gemm import check_offsets, group_by_group, grouped_gemm
from cutegemm.ops.operator import Launch, Operator, Output, refuse_gradient
from cutegemm.ops.packed_weights import dequantize, unpack
from cutegemm.ops.product import INPUT_DTYPES, Product, activation_terms, wide
from cutegemm.ops.splits import Split
from cutegemm.runtime.cache import Kernel, load_kernel
from cutegemm.runtime.device import Device


def packed_linear(
    x: Tensor,
    packed: Tensor,
    packing: str,
    columns: int,
    *,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    gamma: Tensor | None = None,
    post_residual: Tensor | None = None,
    offs: Tensor | None = None,
) -> Tensor:
    """`linear`, or with `up` `gated_linear`, or with `offs` `grouped_gemm` along M.

    The weight has `columns` rows, and no gradient. Where another input needs one, what follows the
    addends is computed in torch.
    """
    others = x, bias, up_bias, residual, gamma, post_residual
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in others)
    if not trains:
        loads = bias, up_bias, residual, gamma, post_residual, offs
        return PACKED_LINEAR.call((x, packed, packing, columns, up, activation, *loads))[0]
    check_activation(activation)
    if activation is not None and activation not in ACTIVATIONS:
        refuse_gradient("a DSL activation after a quantised weight", "apply it in torch")

    def product(weight: Tensor, own_bias: Tensor | None, c: Tensor | None) -> Tensor:
        loads = own_bias, None, c, None, None, offs
        return PACKED_LINEAR.call((x, weight, packing, columns, None, None, *loads))[0]

    result = first = product(packed, bias, residual)
    result = result if activation is None else ACTIVATIONS[activation].forward(result)
    result = result if up is None else result * product(up, up_bias, None)
    result = result if gamma is None else result * gamma
    return (result if post_residual is None else result + post_residual).to(first.dtype)


def unpack_weight(
    packed: Tensor, packing: str, rows: int, depth: int, dtype: torch.dtype
) -> Tensor:
    """Return the weight in 16 bits, as (..., rows, depth). Its rows start on L2's lines."""
    return UNPACK.call((packed, packing, rows, depth, dtype))[0]


def _check_packed(name: str, packed: Tensor, packing: str, rows: int, depth: int) -> None:
    shape = Packing.parse(packing).shape(rows, depth)
    if not (
        rows
        and depth
        and packed.dtype == torch.uint8
        and packed.shape[-3:] == shape
        and packed.dim() <= 4
    ):
        raise ValueError(
            f"{name} is {packed.dtype} of shape {tuple(packed.shape)}, which is no weight of "
            f"({rows}, {depth}) packed as {packing}: x may have the wrong width"
        )


def _check_layout(packed: Tensor) -> None:
    if not packed.is_contiguous() or packed.data_ptr() % TMA_ALIGNMENT:
        raise ValueError("a packed weight is strided or misaligned: pass its clone()")


@dataclass(slots=True)
class Unpack(Operator):
    name = "unpack"

    packed: Tensor
    packing: str
    rows: int
    depth: int
    dtype: torch.dtype

    def check(self) -> None:
        _check_packed("packed", self.packed, self.packing, self.rows, self.depth)
        if self.dtype not in INPUT_DTYPES:
            raise TypeError(f"dtype is {self.dtype}: use float16 or bfloat16")

    def outputs(self) -> list[Output]:
        shape, step = (*self.packed.shape[:-3], self.rows, self.depth), LINE // 2
        return [Output.row_major(shape, self.dtype, ceil_div(self.depth, step) * step)]

    def reference(self) -> list[Tensor]:
        packing = Packing.parse(self.packing)
        parts = unpack(self.packed, packing, self.rows, self.depth, self.dtype)
        return [dequantize(*parts, packing, self.dtype)]

    def kernels(self, device: Device) -> list:
        return [self.plan(device)]

    def plan(self, device: Device) -> UnpackSpec:
        _check_layout(self.packed)
        return UnpackSpec(Packing.parse(self.packing), dtype_name(self.dtype))

    def launcher(self, plan: UnpackSpec, kernel: Kernel | None = None) -> Launch:
        """The emulator brings its own `kernel`."""
        kernel, matrices = kernel or load_kernel(plan), math.prod(self.packed.shape[:-3])
        sizes = matrices, self.rows, self.depth, self.outputs()[0].strides[-2]
        return lambda arguments, values, stream: kernel(values[0], values[-1], *sizes, stream)


@dataclass(slots=True)
class PackedLinear(Product):
    name = "packed_linear"

    a: Tensor  # (..., K)
    b: Tensor  # one packed matrix or, with `offs`, one for each group
    packing: str
    columns: int
    up: Tensor | None = None
    activation: str | None = None
    bias: Tensor | None = None
    up_bias: Tensor | None = None
    c: Tensor | None = None
    gamma: Tensor | None = None
    post_residual: Tensor | None = None
    offs: Tensor | None = None

    def _unpacking(self, packed: Tensor) -> Unpack:
        return Unpack(packed, self.packing, self.columns, self.a.shape[-1], self.a.dtype)

    def check(self) -> None:
        self.check_operands("a")
        if not self.a.dim():
            raise ValueError("x is a scalar: pass a tensor of at least one dimension")
        for name, weight in (("the weight", self.b), ("up", self.up)):
            if weight is not None:
                _check_packed(name, weight, self.packing, self.columns, self.a.shape[-1])
        if self.offs is not None or self.b.dim() == 4:
            loads = [name for name, _ in self.tensors() if name not in ("a", "b", "offs")]
            if (self.a.dim(), self.b.dim()) != (2, 4) or loads or self.activation:
                raise ValueError("groups take a of (M, K), a matrix for each, and no epilogue")
            check_offsets(self.offs, "m", self.b.shape[:1])
        if self.up_bias is not None and self.up is None:
            raise ValueError("up_bias has no up to be added to: leave it out")
        self.check_result(None, "bias", "up_bias", "c", "gamma", "post_residual")
        check_activation(self.activation)

    def outputs(self) -> list[Output]:
        return [Output.row_major((*self.a.shape[:-1], self.columns), self.a.dtype)]

    def reference(self) -> list[Tensor]:
        def product(weight: Tensor, *addends: Tensor | None) -> Tensor:
            (values,) = self._unpacking(weight).reference()
            total = group_by_group(wide(self.a), wide(values).mT, self.offs)
            return sum((wide(x) for x in addends if x is not None), total)

        result = activate(self.activation, product(self.b, self.bias, self.c))
        result = result if self.up is None else result * product(self.up, self.up_bias)
        result = result if self.gamma is None else result * self.gamma
        return [result if self.post_residual is None else result + self.post_residual]

    def problems(self, out: Tensor) -> list[Problem]:
        """Describe the product with the unpacked weights."""
        inputs = self.read_tensors() | {"out": out}
        for name in {"b", "up"} & inputs.keys():
            _check_layout(inputs[name])
            inputs[name] = self._unpacking(inputs[name]).outputs()[0].empty(out, "meta").mT
        epilogue = [
            terms.Bias(),
            terms.UpBias(),
            terms.Residual(),
            *activation_terms(self.activation),
        ]
        epilogue += [*[terms.Gate()] * (self.up is not None), terms.LayerScale()]
        return lower(inputs, epilogue, groups=None if self.offs is None else "m")[:1]

    def plan(self, device: Device, choice: Choice | None = None) -> Plan:
        (problem,) = self.problems(self.outputs()[0].empty(self.a, "meta"))
        rows = problem.m // problem.batch[0] if problem.groups else problem.m
        if rows > MOST_ROWS and choice is None:
            return choose_plan([problem], device)
        problem = problem._replace(packing=Packing.parse(self.packing))
        return make_plan(problem, choice or choose_packed(problem, device), device)

    def kernels(self, device: Device) -> list:
        plan = self.plan(device)
        return [
            plan.spec.kernel,
            *([] if plan.problem.packing else self._unpacking(self.b).kernels(device)),
        ]

    def launcher(self, plan: Plan, **substitutes: Any) -> Any:
        launch = Product.launcher(self, plan, **substitutes)
        if plan.problem.packing:
            return launch
        settings = self._unpacking(self.b).arguments()[1:]
        names = [field.name for field in self.parameters()]
        places = [names.index(name) for name, _ in self.tensors() if name in ("b", "up")]
        return functools.partial(_launch_unpacked, launch, places, settings)

    def flops(self) -> int:
        return 2 * self.a.numel() * self.columns * (1 if self.up is None else 2)

    def autocast(self) -> tuple[str, ...]:
        """A packing's scales have a type, which its caller gives the activations."""
        return ()

    def splits(self) -> Iterator[Split]:
        """A packed weight stays whole, and so do rows that are in groups."""
        by_row = "a", "bias", "up_bias", "c", "gamma", "post_residual"
        if self.offs is None:
            yield from (Split(dim, dict.fromkeys(by_row, dim)) for dim in range(-self.a.dim(), -1))

    def needs_saved_outputs(self) -> bool:
        if self.activation or any(x is not None for x in (self.up, self.gamma, self.post_residual)):
            refuse_gradient("this op with an epilogue", "call cutegemm.linear")
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.b, self.offs)
        ctx.settings, ctx.shape = self._unpacking(self.b).arguments()[1:], self.a.shape
        ctx.addends = {x: (t.shape, t.dtype) for x, t in self.tensors() if x in ("bias", "c")}

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        """The weight is unpacked again, so that no 16-bit copy lives between the passes."""
        if (grad := grads[0]) is None:
            return {}
        found: dict[str, Tensor | None] = {
            name: sum_to(grad, *like) for name, like in ctx.addends.items() if getattr(needs, name)
        }
        if needs.a:
            packed, offs = ctx.saved_tensors
            operands = with_aligned_rows(as_rows(grad)), unpack_weight(packed, *ctx.settings)
            product = gemm(*operands) if offs is None else grouped_gemm(*operands, offs)
            found["a"] = product.view(ctx.shape)
        return found


def _launch_unpacked(
    launch: Launcher,
    places: list[int],
    settings: tuple,
    arguments: Sequence,
    values: list,
    stream: int,
) -> None:
    # Temporaries come from torch's allocator, which orders their reuse by stream and graph.
    weights = [UNPACK.run((arguments[i], *settings), None, False)[0] for i in places]
    for i, weight in zip(places, weights, strict=True):
        values[i] = weight.data_ptr()
    launch(arguments, values, stream)


UNPACK, PACKED_LINEAR = define(Unpack), define(PackedLinear)
