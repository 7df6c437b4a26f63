"""Compile ahead what later calls will need."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT
from cutegemm.kernels.quantize.spec import RECIPES
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Linear
from cutegemm.ops.grouped_gemm import GroupedGemm
from cutegemm.ops.operator import Operator
from cutegemm.ops.product import NARROW_DTYPES
from cutegemm.ops.quantize import Quantize
from cutegemm.ops.scaled_gemm import ScaledGemm
from cutegemm.ops.user_activations import as_text
from cutegemm.runtime.cache import fetch_kernels, load_kernels
from cutegemm.runtime.local import local_device


def warm_up(
    weights: torch.Tensor | Iterable[torch.Tensor],
    rows: int | Iterable[int],
    *,
    bias: bool = False,
    activation: str | Callable | None = None,
    residual: bool = False,
    out_dtype: torch.dtype | None = None,
    gated: bool = False,
    recipes: tuple[str, str] | None = None,
    fast_accum: bool = False,
) -> int:
    """Compile, in parallel, every kernel that the calls on these weights need, and count them.

    Args:
        weights: Each (N, K), as `linear` takes it; for `gemm(a, b)`, pass `b.T`. Or (G, N, K), for
            `grouped_gemm(x, weight.mT, offs)`. Only their shapes, strides and types matter, so meta
            tensors will do, and no GPU is needed.
        rows: The numbers of rows that a contiguous `x` may have, such as `range(1, 4097)`.
        bias, residual: Whether the calls have one, of x's and of the result's type. A gated
            call has both biases.
        gated: The calls are `gated_linear`, with these as `w_gate` and a `w_up` like each. As
            there, the activation is "silu" unless another is given.
        recipes: For 8-bit weights, `quantize`'s recipes for x and for the weight. The calls are
            then `quantize(x, weight.dtype, recipe)` and `scaled_gemm` or `grouped_gemm`. x is
            bfloat16, unless `out_dtype` is float16.
    """
    weights = [weights] if isinstance(weights, torch.Tensor) else list(weights)
    counts = _row_counts(rows)
    if gated is True and activation is None:
        activation = "silu"
    activation = as_text(activation)
    flags = {"gated": gated, "bias": bias, "residual": residual, "fast_accum": fast_accum}
    _check(weights, flags, {"activation": activation, "out_dtype": out_dtype, "recipes": recipes})

    def calls_on(weight: torch.Tensor, m: int) -> list[Operator]:
        """Act out, on meta tensors, the calls that multiply `m` rows by a weight."""
        dtype, (n, k) = weight.dtype, weight.shape[-2:]
        if recipes:
            dtype = torch.float16 if out_dtype == torch.float16 else torch.bfloat16
        x = torch.empty(m, k, dtype=dtype, device="meta")
        c = x.new_empty((m, n), dtype=out_dtype) if residual else None
        row = x.new_empty(n) if bias else None
        offs = x.new_empty(len(weight), dtype=torch.int32)
        if gated:
            return [GatedLinear(x, weight, weight, activation, row, row)]
        if not recipes and weight.dim() == 3:
            return [GroupedGemm(x, weight.mT, offs, out_dtype=out_dtype)]
        if not recipes:
            return [Linear(x, weight, row, c, activation, out_dtype=out_dtype)]

        of_x = Quantize(x, weight.dtype, recipes[0])
        of_weight = Quantize(x.new_empty(weight.shape), weight.dtype, recipes[1])
        (a, scale_a), (_, scale_b) = of_x.empty_results(), of_weight.empty_results()
        scales, rest = (scale_a, scale_b.mT), (out_dtype, fast_accum)
        if weight.dim() == 3:
            return [of_x, GroupedGemm(a, weight.mT, offs, *scales, *rest)]
        return [of_x, ScaledGemm(a, weight.mT, *scales, row, c, activation, *rest)]

    specs = set()
    for weight in {_layout(weight): weight for weight in weights}.values():
        device = local_device(weight.device.index)
        for call in (call for m in counts for call in calls_on(weight, m)):
            call.validate()
            if math.prod(call.outputs()[0].shape):
                specs.update(call.kernels(device))
    prepare = load_kernels if any(weight.is_cuda for weight in weights) else fetch_kernels
    prepare(specs)  # loading starts the driver, and fetching does not
    return len(specs)


def _layout(x: torch.Tensor) -> tuple:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % TMA_ALIGNMENT


def _row_counts(rows: int | Iterable[int]) -> list[int]:
    try:
        counts = {operator.index(m) for m in (rows if isinstance(rows, Iterable) else [rows])}
    except TypeError:
        raise TypeError(f"rows is {rows!r}: pass an int, or ints such as range(1, 4097)") from None
    if min(counts, default=0) < 0:
        raise ValueError(f"rows holds {min(counts)}: pass numbers of rows, which are not negative")
    return sorted(counts)


def _check(weights: list[torch.Tensor], flags: dict[str, bool], settings: dict[str, Any]) -> None:
    """Refuse options that no call has, on these weights or at all."""

    def refuse(call: str, *names: str) -> None:
        for name in names:
            if (value := (flags | settings)[name]) is not None and value is not False:
                raise ValueError(f"{name} is {value!r}, but {call} has none: leave it out")

    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is a {type(flag).__name__}: pass True or False")
    if flags["gated"]:
        refuse("gated_linear", "residual", "out_dtype", "recipes")
    if (recipes := settings["recipes"]) is None:
        refuse("a product without recipes", "fast_accum")
    elif not (
        isinstance(recipes, tuple | list)
        and len(recipes) == 2
        and all(recipe in RECIPES for recipe in recipes)
    ):
        raise ValueError(
            f"recipes is {recipes!r}: pass x's and the weight's, each one of "
            + ", ".join(map(repr, RECIPES))
        )
    for weight in weights:
        if not isinstance(weight, torch.Tensor) or weight.dim() not in (2, 3):
            raise TypeError(
                "weights holds something that is no matrix: pass (N, K) or (G, N, K) tensors"
            )
        if weight.dim() == 3:
            refuse("grouped_gemm", "gated", "bias", "activation", "residual")
        if weight.dtype in NARROW_DTYPES and recipes is None:
            raise TypeError(
                f"weights holds {weight.dtype}: say how x and the weight are scaled, "
                "such as recipes=('row', 'row')"
            )
        if weight.dtype not in NARROW_DTYPES and recipes is not None:
            raise TypeError(
                f"weights holds {weight.dtype}, and recipes are for 8 bits: "
                "pass the values that cutegemm.quantize returns"
            )
