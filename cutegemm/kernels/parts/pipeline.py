"""A pipeline of shared-memory stages between producers and consumers, and its barriers.

Both sides count a block's steps from its launch, over all its tiles. That `position` names the
stage, `position % stages`, and the lap, whose parity is the barriers' phase. So whole pairs of laps
can be dropped from it. The consumers are the block's first warpgroups, and the producers follow.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, Uint64
from cutlass._mlir.dialects import llvm
from cutlass.memory import SmemAllocator

from cutegemm.kernels.parts.named_barriers import await_start, start_producer, sync_consumers


@dataclass(frozen=True)
class Pipeline:
    stages: Uint32 | int
    reciprocal: Uint32  # 2³² over the stages, rounded up
    blocks: Int32 | int  # that multicast to each other: the constant 1 if none ever does
    consumers: cutlass.Constexpr[int]  # warpgroups
    full: cute.Pointer  # a barrier a stage: its loads have landed
    empty: cute.Pointer  # a barrier a stage: every warp that reads it, in the cluster, is done
    most_stages: cutlass.Constexpr[int]
    multicasts: cutlass.Constexpr[bool]

    @staticmethod
    def allocate(
        shared: SmemAllocator,
        most_stages: int,
        stages: Uint32 | int,
        reciprocal: Uint32,
        blocks: Int32 | int,
        consumers: int,
    ) -> "Pipeline":
        full, empty = (shared.allocate_array(Int64, most_stages) for _ in range(2))
        multicasts = not isinstance(blocks, int)
        return Pipeline(stages, reciprocal, blocks, consumers, full, empty, most_stages, multicasts)

    def initialise(self, full_arrivals: int, empty_arrivals: Int32 | int) -> None:
        """Set the barriers up. One thread of warp 0 calls this."""
        for stage in range(self.most_stages):
            cute.arch.mbarrier_init(self.full + stage, full_arrivals)
            cute.arch.mbarrier_init(self.empty + stage, empty_arrivals)

    @cute.jit
    def announce_setup(self, producer_warps: cutlass.Constexpr[int]) -> None:
        """Publish the barriers. Every thread calls this, after any that it initialises."""
        cute.arch.mbarrier_init_fence()
        if self.blocks > 1:
            cute.arch.cluster_arrive_relaxed()
        elif cute.arch.warp_idx() == 0:
            for producer in cutlass.range_constexpr(producer_warps):
                start_producer(producer)

    @cute.jit
    def await_setup(self, producer: cutlass.Constexpr) -> None:
        """Keep every thread of the cluster from using a barrier before it is set up.

        The roles wait in different places, and a whole block's barrier must be met in one.
        """
        if self.blocks > 1:
            cute.arch.cluster_wait()
        elif cutlass.const_expr(producer):
            await_start(cute.arch.warp_idx() % 4)
        else:
            sync_consumers(self.consumers)

    def stage(self, position: Uint32) -> Int32:
        return Int32(position - self._lap(position) * self.stages)

    def after(self, position: Uint32, steps: Int32) -> Uint32:
        """Advance a position by some steps, and drop whole pairs of laps from it."""
        position += Uint32(steps)
        return position - self._lap(position) // 2 * (2 * self.stages)

    def _lap(self, position: Uint32) -> Uint32:
        """Divide by the stages. The product with the reciprocal is exact under 2²⁹."""
        if isinstance(self.stages, int):
            return position // self.stages
        return Uint32(Uint64(position) * Uint64(self.reciprocal) >> 32)

    def phase(self, position: Uint32) -> Uint32:
        return self._lap(position) % 2

    def wait_empty(self, position: Uint32) -> Int32:
        """Keeps a load from overwriting what a wgmma still reads. The first lap passes at once."""
        cute.arch.mbarrier_wait(self.empty + self.stage(position), self.phase(position) ^ 1)
        return self.stage(position)

    def expect_loads(self, stage: Int32, tma_bytes: Int32 | int) -> cute.Pointer:
        """Arrive, and announce a producer's bytes with those that other blocks will multicast."""
        cute.arch.mbarrier_arrive_and_expect_tx(self.full + stage, tma_bytes)
        return self.full + stage

    def expect_more(self, stage: Int32, tma_bytes: Int32) -> cute.Pointer:
        """Announce more bytes without arriving. An arrival has to follow."""
        cute.arch.mbarrier_expect_tx(self.full + stage, tma_bytes)
        return self.full + stage

    def publish_stores(self, position: Uint32) -> None:
        """Arrive once for a warp that has filled a part of the stage with ordinary stores."""
        cute.arch.fence_view_async_shared()  # wgmma would not otherwise see this lane's stores
        cute.arch.sync_warp()  # one lane speaks for the warp only when all have stored
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full + self.stage(position))

    def publish_copies(self, position: Uint32) -> None:
        """Have each lane arrive when its cp.asyncs have landed."""
        cute.arch.cp_async_mbarrier_arrive_noinc(self.full + self.stage(position))

    def publish_lane(self, position: Uint32) -> None:
        """Have each lane arrive now, for the ordinary stores that it has made."""
        cute.arch.mbarrier_arrive(self.full + self.stage(position))

    def wait_full(self, position: Uint32) -> None:
        """Keeps a wgmma from reading a stage before its loads have landed."""
        cute.arch.mbarrier_wait(self.full + self.stage(position), self.phase(position))

    def release_lane(self, position: Uint32) -> None:
        """Have each lane arrive for its ordinary reads. `release` speaks only for the wgmmas."""
        cute.arch.mbarrier_arrive(self.empty + self.stage(position))

    def release(self, position: Uint32) -> None:
        self.release_stage(self.stage(position))

    def release_if(self, condition: cutlass.Boolean, position: Uint32) -> None:
        """As `release` within one block, but with no branch.

        With a branch between two groups whose operand A is in registers, ptxas serialises them.
        """
        text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p mbarrier.arrive.shared.b64 _, [$0]; }"
        arrives = Int32(condition & (cute.arch.lane_idx() == 0))
        operands = [(self.empty + self.stage(position)).toint().ir_value(), arrives.ir_value()]
        llvm.inline_asm(None, operands, text, "r,r,~{memory}", has_side_effects=True)

    @cute.jit
    def release_stage(self, stage: Int32) -> None:
        """Hand a stage back: lane r tells block r, whose multicast will write into it."""
        barrier = self.empty + stage
        lane = cute.arch.lane_idx()
        if lane < self.blocks:
            cute.arch.mbarrier_arrive(barrier, lane if self.multicasts else None)

    @cute.jit
    def drain(self, position: Uint32) -> None:
        """Keeps a block from exiting while others may still arrive on its barriers."""
        if self.blocks > 1:
            for ahead in cutlass.range(Int32(self.stages), unroll=1):
                self.wait_empty(position + ahead)


@dataclass(frozen=True)
class FixedPipeline(Pipeline):
    """A pipeline within one block, whose stages are counted when it is compiled."""

    stages: cutlass.Constexpr[int]
    blocks: cutlass.Constexpr[int]

    @staticmethod
    def of(shared: SmemAllocator, stages: int, consumers: int) -> "FixedPipeline":
        plain = Pipeline.allocate(shared, stages, stages, Uint32(0), 1, consumers)
        return FixedPipeline(**vars(plain))
