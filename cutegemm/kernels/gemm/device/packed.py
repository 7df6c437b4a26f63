"""The two ends of the pipeline for a packed weight, which is the kernel's operand a.

A stage holds the blocks as they lie in memory, for each consumer and each of its weights.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup

from cutegemm.kernels.gemm.device.mainloop import MainLoop, make_accumulators
from cutegemm.kernels.gemm.device.unpack import PIECE, PIECE_WORDS, SLICE, unpack_piece
from cutegemm.kernels.gemm.packing import BLOCK_DEPTH, BLOCK_ROWS, PADDED_DEPTH
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.fragments import make_accumulator
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.kernels.parts.memory import prefetch_bulk
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.scheduler import Work, least
from cutegemm.kernels.parts.tma import Panels
from cutegemm.kernels.parts.wgmma import tiled_mma


@dataclass(frozen=True)
class PackedLoader:
    """A producer with the methods of `Loader`."""

    spec: KernelSpec
    pipeline: Pipeline
    weights: tuple[cute.Tensor, ...]  # of which only the address and the shape hold
    memory: cute.Pointer
    policy: Int64

    @cute.jit
    def prefetch(self, work: Work, steps: tuple) -> None:
        count = Int32(least(steps[0], work.steps))
        if count > 0:
            with cute.arch.elect_one():
                _prefetch(self._starts(work), count * self.spec.run_bytes)

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        starts = self._starts(work)
        for step in cutlass.range(work.steps, unroll=1):
            stage = self.pipeline.wait_empty(position + step)
            with cute.arch.elect_one():
                self._copy(starts, step, stage)

    def _starts(self, work: Work) -> tuple[Int64, ...]:
        """Find each run of the first step. A consumer past the last row reads the last again."""
        spec, (rows, depth, *_) = self.spec, self.weights[0].shape
        bands = ceil_div(rows, BLOCK_ROWS)
        steps = ceil_div(depth, PADDED_DEPTH) * (PADDED_DEPTH // spec.config.tile_k)
        before = work.batch[0] * bands if spec.signature.groups else 0
        own = (
            cutlass.min(work.top // BLOCK_ROWS + i, bands - 1) for i in range(spec.config.consumers)
        )
        offsets = [
            (Int64(before + band) * steps + work.first_step) * spec.run_bytes for band in own
        ]
        return tuple(x.iterator.toint() + offset for offset in offsets for x in self.weights)

    def _copy(self, starts: tuple[Int64, ...], step: Int32, stage: Int32) -> None:
        size = self.spec.run_bytes
        # The stage's barrier orders the consumers' ordinary reads before this lane's own accesses.
        # A bulk copy is in the asynchronous proxy, and needs more.
        cute.arch.fence_view_async_shared()
        barrier = self.pipeline.expect_loads(stage, size * len(starts))
        text = (
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            f"[$0], [$1], {size}, [$2], $3;"
        )
        for i, start in enumerate(starts):
            target = self.memory.toint() + (stage * len(starts) + i) * size
            operands = target, start + Int64(step) * size, barrier.toint(), self.policy
            values = [each.ir_value() for each in operands]
            llvm.inline_asm(None, values, text, "r,l,r,l,~{memory}", has_side_effects=True)


def _prefetch(starts: tuple[Int64, ...], size: Int32) -> None:
    for start in starts:
        prefetch_bulk(start, size)


@dataclass(frozen=True)
class UnpackingMainLoop(MainLoop):
    """Two sets of registers take turns: one is unpacked into while the other's wgmmas run."""

    b: cutlass.Constexpr[Panels]
    own: cute.Pointer  # this consumer's words in the first stage
    tCrA: tuple[cute.Tensor, ...]  # (MMA, MMA_M, MMA_K)
    tCrB: cute.Tensor  # (MMA, MMA_N, MMA_K, STAGE), of descriptors

    @staticmethod
    def create(
        spec: KernelSpec, pipeline: Pipeline, stages: tuple, part: Int32
    ) -> "UnpackingMainLoop":
        (_, sA), (b, sB) = stages
        own = cute.recast_ptr(sA, dtype=Int32) + part * (spec.signature.parts * spec.run_bytes // 4)
        shape, mma = ((2, 2, 2), 1, PIECE // SLICE), _wgmma(b)
        tCrA = tuple(cute.make_rmem_tensor(shape, b.dtype) for _ in range(2))
        tCrB = mma.make_fragment_B(mma.get_slice(0).partition_B(b.at(sB)))
        return UnpackingMainLoop(spec, pipeline, make_accumulators(spec), b, own, tCrA, tCrB)

    def begin(self, position: Uint32) -> None:
        self.acc.fill(0.0)

    @cute.jit
    def proceed(self, position: Uint32, first: Int32 | int, end: Int32) -> None:
        parts = self.spec.signature.parts
        for step in cutlass.range(first, end, unroll=1):
            self.pipeline.wait_full(position + step)
            stage = self.pipeline.stage(position + step)
            for turn in cutlass.range_constexpr(self.spec.config.tile_k // PIECE * parts):
                self._multiply(stage, turn // parts, turn % parts, self.tCrA[turn % 2])
                warpgroup.wait_group(1)  # or the next turn would overwrite registers being read
                if cutlass.const_expr(turn == 0):
                    cute.arch.sync_warp()  # one lane releases the codes when all have read them
                    self.pipeline.release_if(step > 0, position + step - 1)

    def _multiply(self, stage: Int32, piece: int, part: int, tCrA: cute.Tensor) -> None:
        spec, mma, packing = self.spec, _wgmma(self.b), self.spec.signature.packing
        assert packing is not None
        run = stage * (spec.config.consumers * spec.signature.parts) + part
        block, half = divmod(piece, BLOCK_DEPTH // PIECE)
        start = self.own + run * (spec.run_bytes // 4) + block * (packing.block_bytes // 4)
        words = cute.make_tensor(cute.recast_ptr(tCrA.iterator, dtype=Int32), PIECE_WORDS)
        for i, word in enumerate(unpack_piece(packing, spec.signature.dtype, start, half)):
            words[i] = word
        layout = make_accumulator(spec.columns).layout
        acc = cute.make_tensor(self.acc.iterator + part * cute.size(layout), layout)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.fence()  # orders the writes of the registers before the wgmmas' reads
        for i in range(PIECE // SLICE):
            b = self.tCrB[None, None, piece * PIECE // SLICE + i, stage]
            cute.gemm(mma, acc, tCrA[None, None, i], b, acc)
        warpgroup.commit_group()


def _wgmma(b: Panels) -> cute.TiledMma:
    return tiled_mma(b._replace(major=1), b, a_in_registers=True)
