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
from cutegemm.kernels.parts.scheduler import Work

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
        """Rows past the group's end are not loaded: their results are never stored."""
        lane, tile_m = cute.arch.lane_idx(), self.spec.config.tile_m
        firsts = [self.warp * WARP + top for top in range(0, tile_m, WARPS * WARP)]
        places = (cutlass.min(work.top + first + lane, work.bottom - 1) for first in firsts)
        own = [at(self.indices, Int32, place)[0] for place in places]
        for step in cutlass.range(work.steps, unroll=1):
            stage = self.pipeline.wait_empty(position + step)
            for i in cutlass.range_constexpr(len(firsts)):
                if work.top + firsts[i] < work.bottom:
                    self._copy(own[i], firsts[i], work.k_tile(step), stage)
            self.pipeline.publish_copies(position + step)

    def _copy(self, own: Int32, first: Int32, k_tile: Int32, stage: Int32) -> None:
        """Copy a step of 32 rows, whose indices the lanes hold. Past K's end it writes zeros."""
        config, size = self.spec.config, self.spec.signature.item_bytes
        row, unit = Uint32(cute.arch.lane_idx()) // LANES, Uint32(cute.arch.lane_idx()) % LANES
        panels, pitch = config.tile_k * size // SWIZZLE_BYTES, self.mX.stride[0] * size
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        for panel in range(panels):
            start = (k_tile * panels + panel) * SWIZZLE_BYTES + Int32(unit) * TMA_ALIGNMENT
            count = cutlass.max(cutlass.min(self.mX.shape[1] * size - start, TMA_ALIGNMENT), 0)
            column = self.mX.iterator.toint() + Int64(start)
            line = (stage * panels + panel) * config.tile_m + first + Int32(row)
            for i in range(0, WARP, ROWS):
                swizzled = Int32(unit ^ row + i % LANES) * TMA_ALIGNMENT
                target = self.memory.toint() + (line + i) * SWIZZLE_BYTES + swizzled
                source = column + Int64(cute.arch.shuffle_sync(own, Int32(row) + i)) * pitch
                operands = [each.ir_value() for each in (target, source, count)]
                llvm.inline_asm(None, operands, text, "r,l,r,~{memory}", has_side_effects=True)
