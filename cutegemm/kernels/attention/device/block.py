"""A block's shared memory, and the two kinds of product that its consumers make of it."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.cute.nvgpu import warp, warpgroup
from cutlass.memory import SmemAllocator

from cutegemm.kernels.attention.device.tiles import RECORD
from cutegemm.kernels.attention.spec import STATISTICS, AttentionSpec
from cutegemm.kernels.parts.fragments import round_into
from cutegemm.kernels.parts.hardware import WARP, WARPGROUP, WGMMA_ROWS
from cutegemm.kernels.parts.memory import DTYPES, aligned
from cutegemm.kernels.parts.pipeline import FixedPipeline, Pipeline
from cutegemm.kernels.parts.tma import Panels
from cutegemm.kernels.parts.wgmma import tiled_mma

DEPTH = 16  # of one wgmma


def resident_panels(spec: AttentionSpec, operand: int) -> Panels:
    """Lay out (ROW, WIDTH, BUFFER), with a buffer for each consumer in each stage."""
    buffers = spec.resident_stages * spec.tiling.consumers
    shape = WGMMA_ROWS, spec.resident_widths[operand], buffers
    return Panels(DTYPES[spec.signature.dtype], shape, 1, spec.panel_width)


def streamed_panels(spec: AttentionSpec, operand: int) -> Panels:
    """Lay out (COLUMN of the scores, WIDTH, STAGE)."""
    shape = spec.tiling.columns, spec.width(spec.operands.streamed[operand]), spec.stages
    return Panels(DTYPES[spec.signature.dtype], shape, 1, spec.panel_width)


class Block(NamedTuple):
    resident: tuple[cute.Pointer, ...]
    streamed: tuple[cute.Pointer, ...]
    statistics: cute.Pointer  # (COLUMN, STATISTIC, STAGE) if the columns are queries
    records: cute.Pointer  # one for each stage of `tiles`
    # Its position is the tile's number. A stage is empty when the results are in it.
    tiles: Pipeline
    streams: tuple[Pipeline, ...]  # one for each operand, so that k is released before v

    @staticmethod
    def allocate(spec: AttentionSpec) -> "Block":
        shared, consumers = SmemAllocator(), spec.tiling.consumers

        def buffers(panels: Panels) -> cute.Pointer:
            return shared.allocate_array(panels.dtype, panels.size, byte_alignment=1024)

        floats = spec.tiling.columns * STATISTICS * spec.stages * spec.transposed
        return Block(
            tuple(buffers(resident_panels(spec, x)) for x in range(len(spec.operands.resident))),
            tuple(buffers(streamed_panels(spec, x)) for x in range(2)),
            shared.allocate_array(Float32, max(floats, 4), byte_alignment=16),
            shared.allocate_array(Int32, RECORD * spec.resident_stages, byte_alignment=16),
            FixedPipeline.of(shared, spec.resident_stages, consumers),
            tuple(FixedPipeline.of(shared, spec.stages, consumers) for _ in range(2)),
        )


def initialise_barriers(spec: AttentionSpec, block: Block) -> None:
    """A lane arrives for itself where it has touched a record, or the statistics beside q."""
    warps = 4 * spec.tiling.consumers
    block.tiles.initialise(1, WARP * warps)
    block.streams[0].initialise(
        1 + WARP * spec.transposed, warps * (WARP if spec.transposed else 1)
    )
    block.streams[1].initialise(1, warps)


def resident_buffer(spec: AttentionSpec, block: Block, item: Int32, consumer: Int32 | int) -> Int32:
    return block.tiles.stage(Uint32(item)) * spec.tiling.consumers + consumer


def tile_record(block: Block, item: Int32) -> cute.Tensor:
    start = block.records + block.tiles.stage(Uint32(item)) * RECORD
    return cute.make_tensor(aligned(start, 16), RECORD)


def start_scores(
    spec: AttentionSpec, block: Block, operand: int, acc: cute.Tensor, buffer: Int32, step: Uint32
) -> None:
    """Start `acc = resident @ streamed.T` as one group of wgmmas. The stage must be full."""
    a, b = resident_panels(spec, operand), streamed_panels(spec, operand)
    mma, stage = tiled_mma(a, b), block.streams[operand].stage(step)
    whole = mma.get_slice(0)  # every thread names the same operands
    tCrA = mma.make_fragment_A(whole.partition_A(a.at(block.resident[operand])))
    tCrB = mma.make_fragment_B(whole.partition_B(b.at(block.streamed[operand])))
    warpgroup.fence()  # orders the last step's reads of these registers before the writes
    for k in range(b.shape[1] // DEPTH):
        mma.set(warpgroup.Field.ACCUMULATE, k > 0)
        cute.gemm(mma, acc, tCrA[None, None, k, buffer], tCrB[None, None, k, stage], acc)
    warpgroup.commit_group()


def make_weights(spec: AttentionSpec) -> cute.Tensor:
    """Make the registers in which a block of scores, rounded, is the next product's operand A.

    An accumulator's 16 columns lie in the very registers in which a wgmma expects 16 of K.
    """
    shape = (2, 2, 2), 1, spec.tiling.columns // DEPTH  # (MMA, MMA_M, MMA_K)
    return cute.make_rmem_tensor(shape, DTYPES[spec.signature.dtype])


def start_sum(
    spec: AttentionSpec,
    block: Block,
    operand: int,
    acc: cute.Tensor,
    weights: cute.Tensor,
    step: Uint32,
) -> None:
    """Start `acc += weights @ streamed` as one group of wgmmas. The stage must be full."""
    stored = streamed_panels(spec, operand)
    columns, width, stages = stored.shape
    b = stored._replace(shape=(width, columns, stages), major=0)  # the same memory, transposed
    mma, stage = tiled_mma(stored, b, a_in_registers=True), block.streams[operand].stage(step)
    tCrB = mma.make_fragment_B(mma.get_slice(0).partition_B(b.at(block.streamed[operand])))
    mma.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()  # orders the writes of the weights and of `acc` before the wgmmas' reads
    for k in range(columns // DEPTH):
        cute.gemm(mma, acc, weights[None, None, k], tCrB[None, None, k, stage], acc)
    warpgroup.commit_group()


def stage_result(
    spec: AttentionSpec, block: Block, result: int, acc: cute.Tensor, buffer: Int32
) -> None:
    """Round a result into the buffer of an operand that is no longer needed.

    A warp overwrites only the 16 rows that its own wgmmas have read, so no barrier is needed.
    """
    panels, width = resident_panels(spec, result), spec.width(spec.operands.results[result])
    rounded = cute.make_rmem_tensor(acc.shape, panels.dtype)
    round_into(rounded, acc)
    mma = tiled_mma(panels, panels._replace(shape=(width, DEPTH, 1)))
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, num_matrices=4), panels.dtype)
    copy = cute.make_tiled_copy_C(atom, mma)
    thread = copy.get_slice(cute.arch.thread_idx()[0] % WARPGROUP)
    layout = panels._replace(shape=(WGMMA_ROWS, width, 1))
    start = block.resident[result] + cute.assume(buffer * panels.buffer_size, divby=1024)
    cute.copy(copy, thread.retile(rounded), thread.partition_D(layout.at(start)[None, None, 0]))


def finish_tile(block: Block, item: Int32) -> None:
    """Hand a tile's buffers, with the results in them, to the warp that stores them."""
    cute.arch.fence_view_async_shared()  # TMA would not otherwise see this lane's writes
    block.tiles.release_lane(Uint32(item))
