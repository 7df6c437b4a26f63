"""`rms_norm` and `layer_norm`, and their gradients.

One operator serves both. A custom op has a fixed number of results, so each set has its subclass.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.rows.planner import RowPlan, plan_rows
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output, as_scalar, refuse_gradient
from cutegemm.ops.product import DTYPES, NARROW_DTYPES, wide
from cutegemm.ops.quantize import Quantize
from cutegemm.ops.row_call import RowCall
from cutegemm.ops.splits import Split
from cutegemm.runtime.device import Device

RMS_EPS = torch.finfo(torch.float32).eps  # torch's default, for 16-bit types too


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`x / sqrt(mean(x²) + eps) * weight` over the last dimension, as `F.rms_norm`.

    `eps` is by default float32's epsilon. The other arguments and the results are `layer_norm`'s.
    """
    return _norm(x, weight, None, residual, RMS_EPS if eps is None else eps, False, out_dtype)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    Args:
        x: (..., width), float16, bfloat16 or float32, at any strides.
        weight, bias: Each (width,), and of one of those types.
        residual: Of x's shape. The call then normalises `x + residual`, which it rounds as torch
            would, and returns `(normalised, x + residual)`.
        out_dtype: By default the type of what is normalised. With float8_e4m3fn, float8_e5m2 or
            int8, `normalised` is the `(values, scales)` that `quantize` would make of it, with one
            scale a row, and the call has no gradient.
    """
    return _norm(x, weight, bias, residual, eps, True, out_dtype)


def _norm(
    x: Any, weight: Any, bias: Any, residual: Any, eps: Any, centred: bool, out_dtype: Any
) -> Any:
    if not 0 <= (eps := as_scalar("eps", eps)) < math.inf:
        raise ValueError(f"eps is {eps}: pass a finite number that is not negative")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is a {type(out_dtype).__name__}: pass a torch.dtype, or None")
    quantises, adds = out_dtype in NARROW_DTYPES, residual is not None
    results = NORMS[quantises][adds].call((x, weight, bias, residual, eps, centred, out_dtype))
    normalised = (results[0], results[1]) if quantises else results[0]
    return (normalised, results[-1]) if adds else normalised


def _standardise(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Return the rows before the weight and the bias, and the factor that has scaled each."""
    x = wide(x)
    for _ in range(2 * centred):  # the second time removes the first mean's rounding
        x = x - x.mean(-1, keepdim=True)
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd, rstd


@dataclass(slots=True)
class NormCall(RowCall):
    """What a norm and its gradient share."""

    weight: Tensor | None

    def check(self) -> None:
        self.check_types()
        if not self.x.dim():
            raise ValueError("x has no dimension to normalise: pass x.reshape(1)")
        self.check_shaped_as_x("residual", "grad", "grad_sum")
        for name, tensor in self.tensors():
            if name in ("weight", "bias") and tensor.shape != self.x.shape[-1:]:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)} and x has {tuple(self.x.shape)}: "
                    "pass one value for each column of x's last dimension"
                )


@dataclass(slots=True)
class Norm(NormCall):
    name = "norm"

    bias: Tensor | None
    residual: Tensor | None
    eps: float
    centred: bool  # LayerNorm, and otherwise RMSNorm
    out_dtype: torch.dtype | None

    def check(self) -> None:
        NormCall.check(self)
        if (
            self.weight is not None
            and self.bias is not None
            and self.weight.dtype != self.bias.dtype
        ):
            raise TypeError(
                f"weight is {self.weight.dtype} and bias is {self.bias.dtype}: pass one type"
            )
        if self.out_dtype not in (None, *DTYPES, *NARROW_DTYPES):
            allowed = ", ".join(map(str, (*DTYPES, *NARROW_DTYPES)))
            raise TypeError(f"out_dtype is {self.out_dtype}: use one of {allowed}")
        given = self.residual is not None, self.out_dtype in NARROW_DTYPES
        if given != ("sum" in self.written, "scales" in self.written):
            raise ValueError(
                f"the op {self.name} returns {self.written}, which does not fit its residual and "
                "out_dtype: call cutegemm.rms_norm or cutegemm.layer_norm"
            )

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(
            self.x.dtype, (self.x if self.residual is None else self.residual).dtype
        )

    def outputs(self) -> list[Output]:
        dtype = self.out_dtype or self.sum_dtype
        narrow = dtype in NARROW_DTYPES
        outs = (
            Quantize(self.x, dtype).outputs() if narrow else [Output.row_major(self.x.shape, dtype)]
        )
        return outs + [Output.row_major(self.x.shape, self.sum_dtype)] * (self.residual is not None)

    def reference(self) -> list[Tensor]:
        x = self.x if self.residual is None else self.x + self.residual
        values = _standardise(x, self.eps, self.centred)[0]
        values = values if self.weight is None else values * self.weight
        outs = [values if self.bias is None else values + self.bias]
        if self.out_dtype in NARROW_DTYPES:
            outs = Quantize(outs[0].to(x.dtype), self.out_dtype).reference()
        return outs + [x] * (self.residual is not None)

    def plan(self, device: Device) -> RowPlan:
        return plan_rows("layer_norm" if self.centred else "rms_norm", self.operands(), device)

    def splits(self) -> list[Split]:
        return [Split(dim, {"x": dim, "residual": dim}) for dim in range(self.x.dim() - 1)]

    def needs_saved_outputs(self) -> bool:
        if self.out_dtype in NARROW_DTYPES:
            refuse_gradient("a norm with an 8-bit result", "leave out_dtype out")
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.x if self.residual is None else outputs[-1], self.weight)
        parameter = self.bias if self.weight is None else self.weight
        ctx.settings = self.eps, self.centred, None if parameter is None else parameter.dtype

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        """Autograd converts the sum's gradient to the type of each addend."""
        grad, grad_sum, *_ = *grads, None
        found = [grad_sum]
        if grad is not None:
            op = NORM_BACKWARDS[2 if needs.bias else needs.weight]
            found = [*op.call((*ctx.saved_tensors, grad, grad_sum, *ctx.settings))]
        named = zip(("x", "residual", "weight", "bias"), (found[0], *found), strict=False)
        return {name: gradient for name, gradient in named if getattr(needs, name)}


class AddNorm(Norm):
    name, results, written = "add_norm", 2, ("out", "sum")


class QuantizedNorm(Norm):
    name, results, written = "quantized_norm", 2, ("out", "scales")


class QuantizedAddNorm(Norm):
    name, results, written = "quantized_add_norm", 3, ("out", "scales", "sum")


@dataclass(slots=True)
class NormBackward(NormCall):
    """x is what was normalised, and `grad_sum` is a gradient that reaches it by another way."""

    name = "norm_backward"
    written: ClassVar[tuple[str, ...]] = ("out",)

    grad: Tensor
    grad_sum: Tensor | None
    eps: float
    centred: bool
    parameter_dtype: torch.dtype | None  # of the weight's and the bias's gradients; x's if None

    def check(self) -> None:
        NormCall.check(self)
        if self.parameter_dtype not in (None, self.x.dtype, *DTYPES):
            raise TypeError(
                f"parameter_dtype is {self.parameter_dtype}: pass float16, bfloat16 or float32"
            )

    def outputs(self) -> list[Output]:
        per_column = Output.row_major(self.x.shape[-1:], self.parameter_dtype or self.x.dtype)
        return [Output.row_major(self.x.shape, self.x.dtype), *[per_column] * (self.results - 1)]

    def reference(self) -> list[Tensor]:
        (values, rstd), grad = _standardise(self.x, self.eps, self.centred), wide(self.grad)
        weighted = grad if self.weight is None else grad * self.weight
        grad_x = weighted - values * (weighted * values).mean(-1, keepdim=True)
        grad_x = rstd * (grad_x - weighted.mean(-1, keepdim=True) if self.centred else grad_x)
        sums = [each.sum_to_size(self.x.shape[-1]) for each in (grad * values, grad)]
        return [grad_x if self.grad_sum is None else grad_x + self.grad_sum, *sums][: self.results]

    def plan(self, device: Device) -> RowPlan:
        operands = self.operands()
        return plan_rows(
            "layer_norm_backward" if self.centred else "rms_norm_backward", operands, device
        )

    def needs_saved_outputs(self) -> bool:
        refuse_gradient("a norm's gradient", "take second derivatives with torch's norms")


class NormBackwardWeight(NormBackward):
    name, results, written = "norm_backward_weight", 2, ("out", "grad_weight")


class NormBackwardWeightBias(NormBackward):
    name, results, written = "norm_backward_weight_bias", 3, ("out", "grad_weight", "grad_bias")


# By whether the result is quantised, and then by whether a residual is added.
NORMS = (define(Norm), define(AddNorm)), (define(QuantizedNorm), define(QuantizedAddNorm))
# By how many of the parameters get gradients.
NORM_BACKWARDS = define(NormBackward), define(NormBackwardWeight), define(NormBackwardWeightBias)
