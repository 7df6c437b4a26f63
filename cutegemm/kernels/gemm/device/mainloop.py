"""The consumer's end of the pipeline: the stages as wgmma reads them, and the loop along K."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import SWIZZLE_BYTES, WARPGROUP
from cutegemm.kernels.parts.memory import DTYPES
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.tma import Panels
from cutegemm.kernels.parts.wgmma import accumulator_type, tiled_mma


def stage_panels(spec: KernelSpec, width: Int32 | int | None = None) -> tuple[Panels, Panels]:
    """Lay out a's (M, K, STAGE) and b's (N, K, STAGE), with the major modes they have in memory."""
    config, signature = spec.config, spec.signature

    def panels(dtype: str, rows: Int32 | int, major: str, piece_rows: int) -> Panels:
        span = SWIZZLE_BYTES // signature.item_bytes if major == "k" else piece_rows
        element = cutlass.TFloat32 if dtype == "float32" else DTYPES[dtype]  # to which TMA rounds
        return Panels(element, (rows, config.tile_k, config.stages), int(major == "k"), span)

    b_rows = spec.b_rows if width is None else spec.stage_rows(width)
    return (
        panels(signature.dtype, config.tile_m, signature.a_major, spec.piece_rows[0]),
        panels(signature.b_dtype or signature.dtype, b_rows, signature.b_major, spec.piece_rows[1]),
    )


def wgmma(spec: KernelSpec) -> cute.TiledMma:
    """Make the instruction that spans a tile's accumulators."""
    a, b = stage_panels(spec)
    return tiled_mma(a, b._replace(shape=(spec.config.tile_n, *b.shape[1:])))


@dataclass(frozen=True)
class MainLoop:
    """A consumer warpgroup's loop along K. A tile is `begin`, `proceed` and `end`, in that order.

    wgmma is asynchronous: what the caller does between these runs beside the tensor cores.
    """

    spec: KernelSpec
    pipeline: Pipeline
    acc: cute.Tensor  # (MMA, MMA_M, MMA_N)

    def begin(self, position: Uint32) -> None:
        """Start the tile's first step, or do nothing. `proceed` leaves out what this starts."""

    def proceed(self, position: Uint32, first: Int32 | int, end: Int32) -> None:
        """Start the steps from `first` to `end`, and leave the last of them in flight."""
        raise NotImplementedError

    def end(self, position: Uint32, steps: Int32) -> None:
        warpgroup.wait_group(0)  # or the epilogue would read accumulators that are still written
        self.pipeline.release(position + steps - 1)

    @cute.jit
    def pass_by(self, position: Uint32, first: Int32, end: Int32) -> None:
        """Hand stages back unread, and leave the tensor cores to the other consumers."""
        for step in cutlass.range(first, end, unroll=1):
            # Without the wait, the release could count for the lap before.
            self.pipeline.wait_full(position + step)
            self._skip_step(position + step)
            self.pipeline.release(position + step)

    def _skip_step(self, position: Uint32) -> None:
        pass


def make_accumulators(spec: KernelSpec) -> cute.Tensor:
    shape = wgmma(spec).partition_shape_C((spec.config.consumer_rows, spec.config.tile_n))
    return cute.make_rmem_tensor(shape, accumulator_type(DTYPES[spec.signature.dtype]))


@dataclass(frozen=True)
class FixedMainLoop(MainLoop):
    """The main loop of a tile that has one width."""

    tCrA: cute.Tensor  # (MMA, MMA_M, MMA_K, STAGE), of descriptors
    tCrB: cute.Tensor  # (MMA, MMA_N, MMA_K, STAGE)

    @staticmethod
    def create(
        spec: KernelSpec, pipeline: Pipeline, stages: tuple[cute.Tensor, ...], part: Int32
    ) -> "FixedMainLoop":
        """`part` says which rows of the tile are this consumer's."""
        config, mma = spec.config, wgmma(spec)
        sA = cute.local_tile(stages[0], (config.consumer_rows, config.tile_k), (part, 0, None))
        whole = mma.get_slice(0)  # every thread names the same operands
        tCrA = mma.make_fragment_A(whole.partition_A(sA))
        tCrB = mma.make_fragment_B(whole.partition_B(stages[1]))
        return FixedMainLoop(spec, pipeline, make_accumulators(spec), tCrA, tCrB)

    def begin(self, position: Uint32) -> None:
        self._issue(position, overwrite=True)

    @cute.jit
    def proceed(self, position: Uint32, first: Int32 | int, end: Int32) -> None:
        for step in cutlass.range(cutlass.max(first, 1), end, unroll=1):
            self._issue(position + step, overwrite=False)
            # One step stays in flight. The one before has read its stage, which can be refilled.
            warpgroup.wait_group(1)
            self.pipeline.release(position + step - 1)

    def _issue(self, position: Uint32, overwrite: bool) -> None:
        mma, stage = wgmma(self.spec), self.pipeline.stage(position)
        self.pipeline.wait_full(position)
        warpgroup.fence()  # orders the epilogue's reads of the accumulators before these writes
        for k in range(cute.size(self.tCrA, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
            a, b = self.tCrA[None, None, k, stage], self.tCrB[None, None, k, stage]
            cute.gemm(mma, self.acc, a, b, self.acc)
        warpgroup.commit_group()


@cute.jit
def store_accumulators(
    spec: cutlass.Constexpr, acc: cute.Tensor, tile: cute.Tensor, thread: Int32, width: Int32 | int
) -> None:
    """Write a cooperative consumer's accumulators, as they are, to a tile's first columns."""
    config = spec.config
    rows = cute.local_tile(tile, (config.consumer_rows, config.tile_n), (thread // WARPGROUP, 0))
    tCgSums = wgmma(spec).get_slice(thread % WARPGROUP).partition_C(rows)
    for eight in cutlass.range_constexpr(config.tile_n // 8):
        if 8 * eight < width:
            columns = (None, None, eight), None, 0
            cute.autovec_copy(acc[columns], tCgSums[columns])
