"""`grouped_gemm`: one product for each of several groups, whose sizes stay on the GPU."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.gemm.lowering import lower
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Groups
from cutegemm.ops.alignment import with_aligned_rows
from cutegemm.ops.define import define
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.gradients import Wanted, sum_to
from cutegemm.ops.operator import Output, check_tensor, refuse_gradient
from cutegemm.ops.product import Product, matmul_shape, wide
from cutegemm.ops.scales import (
    check_narrow,
    dequantize_operands,
    find_recipe,
    lower_scaled,
    scaled_splits,
)
from cutegemm.ops.splits import PARTIAL, Split

MODES: dict[tuple[int, int], Groups] = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}  # by the ranks


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """One product for each of G groups, in one kernel, as `torch._grouped_mm`.

    Gradients flow to `a` and `b`, except with `out` or scales.

    Args:
        a, b: Their ranks say which dimension is cut into groups.
            M: (M, K) and (G, K, N) give (M, N). Rows past the last group are zero.
            K: (M, K) and (K, N) give (G, M, N).
            N: (G, M, K) and (K, N) give (M, N).
            None: (G, M, K) and (G, K, N) give (G, M, N), with `offs=None`.
        offs: Where each group ends: G int32 values on the GPU, which the host never reads. Each is
            clamped to between the largest before it and the dimension's size.
        out, out_dtype: As for `gemm`.
        scale_a, scale_b, fast_accum: For 8-bit operands grouped along M, as for `scaled_gemm`:
            (M, 1) and (G, 1, N), or (M, ⌈K/128⌉) and (G, ⌈K/128⌉, ⌈N/128⌉).
    """
    if isinstance(b, Encoded):
        refused = {"out": out is not None, "out_dtype": out_dtype not in (None, b.dtype)}
        refused["scales"] = scale_a is not None or scale_b is not None
        return b.gemm(a, refused, offs=offs)
    return GROUPED_GEMM.call((a, b, offs, scale_a, scale_b, out_dtype, fast_accum), out)[0]


@dataclass(slots=True)
class GroupedGemm(Product):
    name = "grouped_gemm"
    has_out = True
    any_layout = True

    a: Tensor
    b: Tensor
    offs: Tensor | None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    @property
    def mode(self) -> Groups | None:
        """The mode that the offsets cut up."""
        return MODES.get((self.a.dim(), self.b.dim()))

    @property
    def scales(self) -> Any:
        """Both scales, or nothing for 16-bit operands."""
        given = self.scale_a is not None or self.scale_b is not None
        return (self.scale_a, self.scale_b) if given else ()

    def check(self) -> None:
        a, b, offs = self.a, self.b, self.offs
        shapes = f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}"
        for name, scale in zip(("scale_a", "scale_b"), self.scales, strict=False):
            check_tensor(name, scale)
        if self.scales:
            check_narrow(a, b, self.fast_accum)
        else:
            self.check_operands("a", "b", advice="pass scale_a and scale_b")
        if not {a.dim(), b.dim()} <= {2, 3}:
            raise ValueError(
                f"{shapes}: pass (M, K) and (G, K, N) to group the rows, "
                "(M, K) and (K, N) to group along K, or (G, M, K) and (K, N) to group the columns"
            )
        self.check_shapes("a", "b")
        if self.mode is None and offs is not None:
            raise ValueError("a and b both have a matrix for each group: pass offs=None")
        if self.mode is not None:
            check_offsets(offs, self.mode, (*a.shape[:-2], *b.shape[:-2]))
        if self.scales and self.mode != "m":
            raise ValueError(
                f"{shapes}, and only groups of rows have scales: "
                "pass (M, K) and (G, K, N), or 16-bit operands"
            )
        if self.scales:
            find_recipe(a, b, *self.scales)
        self.check_result(self.out_dtype)

    def outputs(self) -> list[Output]:
        shape = matmul_shape(self.a.shape, self.b.shape)
        if self.offs is not None:
            shape = (*self.offs.shape, *shape) if self.mode == "k" else shape[1:]
        return [self.result(shape, self.out_dtype, torch.bfloat16 if self.scales else self.a.dtype)]

    def reference(self) -> list[Tensor]:
        if self.scales:
            return [group_by_group(*dequantize_operands(self.a, self.b, *self.scales), self.offs)]
        return [group_by_group(wide(self.a), wide(self.b), self.offs)]

    def problems(self, out: Tensor) -> list[Problem]:
        inputs = self.read_tensors() | {"out": out}
        if self.scales:
            return lower_scaled(inputs, [], self.fast_accum, groups=self.mode)
        return lower(inputs, [], groups=self.mode)

    def flops(self) -> int:
        """Offsets that end early leave less to do, but the host does not read them."""
        return 2 * math.prod(self.outputs()[0].shape[-2 if self.mode else 0 :]) * self.a.shape[-1]

    def autocast(self) -> tuple[str, ...]:
        return "a", "b"

    def splits(self) -> list[Split]:
        """The dimension that the offsets cut stays whole, since they count from its start."""
        if self.scales:
            return scaled_splits(self.a, self.b, *self.scales)[1:]
        splits = {
            None: Split(0, {"a": 0, "b": 0}),
            "m": Split(-2, {"a": -2}),
            "n": Split(-1, {"b": -1}),
            "k": Split(PARTIAL, {"a": -1, "b": -2}),
        }
        return [x for mode, x in splits.items() if not (self.mode and mode in (self.mode, None))]

    def as_aten(self) -> tuple:
        return torch_private.grouped_mm.default, self.a, self.b, self.offs

    def needs_saved_outputs(self) -> bool:
        if self.scales:
            refuse_gradient("grouped_gemm with scales")
        return False

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        ctx.save_for_backward(self.a if needs.b else None, self.b if needs.a else None, self.offs)
        ctx.wanted, ctx.dtype = (Wanted.like(self.a), Wanted.like(self.b)), self.a.dtype

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        """The three ways to group are each other's gradients: the operands' ranks pick the one."""
        if grads[0] is None:
            return {}
        (a, b, offs), grad = ctx.saved_tensors, with_aligned_rows(grads[0], ctx.dtype)

        def gradient(wanted: Wanted, x: Tensor, y: Tensor) -> Tensor:
            return sum_to(wanted.product(grouped_gemm, x, y, offs=offs), wanted.shape, ctx.dtype)

        return {
            "a": gradient(ctx.wanted[0], grad, b.mT) if needs.a else None,
            "b": gradient(ctx.wanted[1], a.mT, grad) if needs.b else None,
        }


def check_offsets(offs: Tensor | None, mode: Groups, groups: tuple[int, ...]) -> None:
    if offs is None:
        raise ValueError(f"offs is None: pass where each group ends along {mode.upper()}")
    if offs.dtype != torch.int32:
        raise TypeError(f"offs is {offs.dtype}: pass offs.int()")
    if offs.dim() != 1 or (mode != "k" and offs.shape != groups):
        wanted = "(G,)" if mode == "k" else groups
        raise ValueError(
            f"offs has shape {tuple(offs.shape)}: pass one end for each group, as {wanted}"
        )


def group_by_group(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """Compute the product in torch's own differentiable operations, one group at a time."""
    if offs is None:
        return a @ b
    if a.dim() == 3:
        return group_by_group(b.T, a.mT, offs).T
    extent = a.shape[0 if b.dim() == 3 else 1]
    ends = [min(end, extent) for end in itertools.accumulate([0, *offs.tolist()], max)]
    groups = [slice(*pair) for pair in itertools.pairwise(ends)]
    none = a.new_zeros(0, b.shape[-1])  # since there may be no group
    if b.dim() == 2:
        parts = [a[:, group] @ b[group] for group in groups]
        return torch.stack(parts) if parts else none.new_zeros(0, len(a), b.shape[-1])
    parts = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return F.pad(torch.cat([none, *parts]), (0, 0, 0, extent - ends[-1]))


GROUPED_GEMM = define(GroupedGemm)
