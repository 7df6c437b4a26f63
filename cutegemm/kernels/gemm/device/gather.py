"""The producer for an operand whose rows are picked by an index, as an expert's tokens are.

Hopper's TMA cannot gather. So two warps copy the rows by cp.async, eight lanes to a row's 128
bytes, and apply the swizzle themselves. The idea is SonicMoE's (Guo et al., 2025).
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm

from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import SWIZZLE_BYTES, TMA_ALIGNMENT, WARP
from cutegemm.kernels.parts.memory import at
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.scheduler import Work, least, select

WARPS = 2
LANES = SWIZZLE_BYTES // TMA_ALIGNMENT  # that share a row
ROWS = WARP // LANES  # of one instruction


@dataclass(frozen=True)
class GatherLoader:
    """A producer with the methods of `Loader`. The warps take the rows in turns, 32 at a time."""

    spec: KernelSpec
    pipeline: Pipeline
    mX: cute.Tensor  # (ROWS, K, ...), of which the number of rows does not hold
    indices: Int64  # the address of an int32 for each row of the product
    memory: cute.Pointer
    warp: Int32

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        """A turn's rows past the group's end get zeros. Their results are never stored."""
        row, tile_m = Int32(Uint32(cute.arch.lane_idx()) // LANES), self.spec.config.tile_m
        firsts = [self.warp * WARP + top for top in range(0, tile_m, WARPS * WARP)]
        turns = [self._indices(work.top + first + row, work.bottom - 1) for first in firsts]
        for step in cutlass.range(work.steps, unroll=1):
            stage = self.pipeline.wait_empty(position + step)
            for i in cutlass.range_constexpr(len(firsts)):
                if work.top + firsts[i] < work.bottom:
                    self._copy(turns[i], firsts[i] + row, work.k_tile(step), stage)
            self.pipeline.publish_copies(position + step)

    def _indices(self, first: Int32, last: Int32) -> list[Int32]:
        """Past the end they are -1. To read a row again would make every SM queue for its line."""
        places = [first + i for i in range(0, WARP, ROWS)]
        return [select(x > last, -1, at(self.indices, Int32, least(x, last))[0]) for x in places]

    def _copy(self, indices: list[Int32], row: Int32, k_tile: Int32, stage: Int32) -> None:
        """Copy this lane's part of a step of 32 rows. K ends on a whole unit, and zeros follow."""
        config, size = self.spec.config, self.spec.signature.item_bytes
        unit, pitch = Int32(Uint32(cute.arch.lane_idx()) % LANES), Int32(self.mX.stride[0] * size)
        panels = config.tile_k * size // SWIZZLE_BYTES
        for panel in range(panels):
            start = (k_tile * panels + panel) * SWIZZLE_BYTES + unit * TMA_ALIGNMENT
            lowest = Int32(
                select(start < self.mX.shape[1] * size, 0, 2**31 - 1)
            )  # index that is read
            column = self.mX.iterator.toint() + Int64(start)
            line = (
                self.memory.toint()
                + ((stage * panels + panel) * config.tile_m + row) * SWIZZLE_BYTES
            )
            for i, index in zip(range(0, WARP, ROWS), indices, strict=True):
                target = line + (unit ^ ((row + i % LANES) & LANES - 1)) * TMA_ALIGNMENT
                text = (
                    "{ .reg .pred p; .reg .b64 a; setp.lt.s32 p, $1, $4; "
                    "mad.wide.s32 a, $1, $2, $3; "
                    f"cp.async.cg.shared.global [$0+{i * SWIZZLE_BYTES}], [a], 16, p; }}"
                )
                operands = [x.ir_value() for x in (target, index, pitch, column, lowest)]
                llvm.inline_asm(None, operands, text, "r,r,r,l,r,~{memory}", has_side_effects=True)
