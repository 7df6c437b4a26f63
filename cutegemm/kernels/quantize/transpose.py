"""Quantises a matrix and its transpose in one pass, each with scales along its own rows.

The tensor cores read 8-bit operands only along K, and training multiplies every matrix both ways.
A block loads a tile of 128 × 128, of which each thread holds a square of 8 × 8, and converts it
twice from the same registers. A square's columns then go through shared memory to the thread on
the other side of the diagonal, so that both copies are stored in whole lines of L2.

The tile has 256 *lines*, its rows and then its columns, and each thread finds one line's scale.
A block scale needs nothing from outside the tile. A scale for a whole column cannot be known before
all of the matrix has been seen, so for the recipe "row" two kernels come first and find the scales.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint16, Uint32
from cutlass.memory import SmemAllocator

from cutegemm.kernels.parts.hardware import SCALE_BLOCK, WARP
from cutegemm.kernels.parts.memory import at
from cutegemm.kernels.parts.reductions import reduce_warps, thread_index
from cutegemm.kernels.quantize.kernel import (
    LAUNCH,
    Share,
    geometry_types,
    narrow,
    offset,
    pair_of_peaks,
    peak_of,
    scale_for,
)
from cutegemm.kernels.quantize.spec import CHUNK, THREADS, Geometry, TransposeSpec

SQUARES = SCALE_BLOCK // CHUNK  # along each side of a tile
IN_FLIGHT = 32  # loads of a thread that joins the tiles' peaks
ROWS, COLUMNS = 0, 1  # the sides: a pair of anything has the matrix's, and then its transpose's


def host_function(spec: TransposeSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(
        x: Int64,
        values: Int64,
        scales: Int64,
        values_t: Int64,
        scales_t: Int64,
        peaks: Int64,
        geometries: tuple[Geometry, Geometry],
        stream: CUstream,
    ) -> None:
        """`peaks` is 16 bits of workspace for each line of each tile, for the recipe "row"."""
        tiling = geometries[ROWS].tiling
        grid, block = (tiling.tiles, 1, 1), (SQUARES, SQUARES, 1)
        if cutlass.const_expr(spec.recipe == "row"):
            find_line_peaks(spec, x, peaks, geometries).launch(
                grid=grid, block=block, min_blocks_per_mp=4, stream=stream, **LAUNCH
            )
            join_line_peaks(spec, peaks, (scales, scales_t), geometries).launch(
                grid=(cutlass.max(tiling.down, tiling.across), 2, 1),
                block=(SCALE_BLOCK, 1, 1),
                min_blocks_per_mp=4,  # or ptxas saves registers by keeping fewer loads in flight
                stream=stream,
                **LAUNCH,
            )
        quantize_and_transpose(spec, x, (values, values_t), (scales, scales_t), geometries).launch(
            grid=grid, block=block, min_blocks_per_mp=3, stream=stream, **LAUNCH
        )

    return launch, (*(Int64(0) for _ in range(6)), (geometry_types(), geometry_types()))


@cute.kernel
def find_line_peaks(
    spec: cutlass.Constexpr[TransposeSpec], x: Int64, peaks: Int64, geometries: tuple
) -> None:
    tile = cute.arch.block_idx()[0]
    square = _squares(spec, geometries, _place(geometries, tile))[ROWS]
    _follow_last_kernel()
    peak = _line_peak(square.load(x))
    at(peaks, Uint16, Int64(tile) * THREADS + thread_index())[0] = Uint16(peak)


@cute.kernel
def join_line_peaks(
    spec: cutlass.Constexpr[TransposeSpec], peaks: Int64, scales: tuple, geometries: tuple
) -> None:
    """A block makes the scales of 128 rows or columns, from the peaks of the tiles along them."""
    (band, own_side, _), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    across, line = geometries[ROWS].tiling.across, Int64(band) * SCALE_BLOCK + thread
    _follow_last_kernel()
    for side in cutlass.range_constexpr(ROWS if spec.both else COLUMNS, 2):
        first, step = (band * across, 1) if cutlass.const_expr(side == ROWS) else (band, across)
        count = geometries[side].tiling.across
        if (own_side == side) & (line < geometries[side].sizes[1]):
            peak = Int32(0)
            for start in cutlass.range(0, count, IN_FLIGHT, unroll=1):
                for i in cutlass.range_constexpr(IN_FLIGHT):
                    tile = first + cutlass.min(start + i, count - 1) * step
                    index = Int64(tile) * THREADS + (side * SCALE_BLOCK + thread)
                    peak = cutlass.max(peak, Int32(at(peaks, Uint16, index)[0]))
            at(scales[side], Float32, line)[0] = scale_for(spec, peak)


@cute.kernel
def quantize_and_transpose(
    spec: cutlass.Constexpr[TransposeSpec],
    x: Int64,
    values: tuple,
    scales: tuple,
    geometries: tuple,
) -> None:
    tile, (lane, level, _) = cute.arch.block_idx()[0], cute.arch.thread_idx()
    if cutlass.const_expr(spec.recipe == "row"):
        tile = geometries[ROWS].tiling.tiles - 1 - tile  # what was read last is still in L2
    place = _place(geometries, tile)
    squares, shared = _squares(spec, geometries, place), SmemAllocator()
    factors = shared.allocate_tensor(Float32, cute.make_layout((CHUNK, SQUARES, 2)), 16)
    mirror = shared.allocate_tensor(Int64, cute.make_layout((SQUARES, CHUNK, SQUARES)), 16)
    _follow_last_kernel()
    held = squares[ROWS].load(x)  # (COLUMN, ROW)
    factors[thread_index()] = 1.0 / _line_scale(spec, held, scales, geometries, place)
    cute.arch.sync_threads()  # no thread reads a line's factor before it is written

    for i in cutlass.range_constexpr(CHUNK):
        column = narrow(spec, held[i, None], factors[i, lane, COLUMNS])
        # The exclusive or spreads a level's lanes over the banks, here and for the reads.
        mirror[lane ^ level, i, lane] = cute.recast_tensor(column, Int64)[0]
    if cutlass.const_expr(spec.both):
        for i in cutlass.range_constexpr(CHUNK):
            squares[ROWS].store(values[ROWS], held, i, factors[i, level, ROWS])
    cute.arch.sync_threads()  # no thread reads its mirror image before that is written
    for i in cutlass.range_constexpr(CHUNK):
        row = cute.make_rmem_tensor(CHUNK, cutlass.Int8)
        cute.recast_tensor(row, Int64)[0] = mirror[lane ^ level, i, level]
        squares[COLUMNS].store_chunk(values[COLUMNS], row, i)


@dataclass(frozen=True)
class Square(Share):
    """A thread's chunks of eight adjacent rows."""

    @property
    def step(self) -> tuple:
        return 1, 0


def _follow_last_kernel() -> None:
    cute.arch.griddepcontrol_wait()  # it may still write what we read, or use what we write
    # Only now: the next kernel may assume that all but this one have ended when it starts.
    cute.arch.griddepcontrol_launch_dependents()


def _place(geometries: tuple, tile: Int32) -> tuple[Int64, Int64]:
    """Count the tiles above this one, and those to its left."""
    across = Uint32(geometries[ROWS].tiling.across)
    return Int64(Uint32(tile) // across), Int64(Uint32(tile) % across)


def _squares(spec: TransposeSpec, geometries: tuple, place: tuple) -> tuple[Square, Square]:
    """Return this thread's square of the tile, and its square of the tile's transpose."""
    (lane, level, _), (top, left) = cute.arch.thread_idx(), (n * SCALE_BLOCK for n in place)
    row, column = level * CHUNK, lane * CHUNK
    ragged = replace(spec, aligned=False)  # one kernel serves any number of tokens
    return (
        Square(spec, geometries[ROWS], Int64(0), top + row, left + column),
        Square(ragged, geometries[COLUMNS], Int64(0), left + row, top + column),
    )


@cute.jit
def _line_scale(
    spec: cutlass.Constexpr, held: cute.Tensor, scales: tuple, geometries: tuple, place: tuple
) -> Float32:
    """Return the scale of this thread's line. A block's is found and stored, and a row's loaded."""
    thread, scale = Uint32(thread_index()), Float32(1.0)
    if cutlass.const_expr(spec.recipe == "1x128"):
        scale = scale_for(spec, _line_peak(held))
    elif cutlass.const_expr(spec.recipe == "128x128"):
        scale = scale_for(spec, reduce_warps(peak_of(held), "max", 0, THREADS // WARP))
    for side in cutlass.range_constexpr(ROWS if spec.both else COLUMNS, 2):
        (_, lines, _), strides = geometries[side].sizes, geometries[side].strides[2]
        line = place[side] * SCALE_BLOCK + Int64(thread % SCALE_BLOCK)
        if (thread // SCALE_BLOCK == side) & (line < lines):
            if cutlass.const_expr(spec.recipe == "row"):
                scale = at(scales[side], Float32, line)[0]
            elif cutlass.const_expr(spec.recipe == "1x128"):
                at(scales[side], Float32, offset(strides, 0, line, place[1 - side]))[0] = scale
            elif thread % SCALE_BLOCK == 0:
                index = offset(strides, 0, place[side], place[1 - side])
                at(scales[side], Float32, index)[0] = scale
    return scale


def _line_peak(held: cute.Tensor) -> Int32:
    """Return the peak of this thread's line, which crosses 16 squares. The whole block calls it."""
    (lane, level, _), words = cute.arch.thread_idx(), cute.recast_tensor(held, Int32)
    pairs = CHUNK // 2
    own = cute.make_rmem_tensor((pairs, 2), Int32)  # (PAIR, SIDE)
    for i in range(pairs):
        own[i, ROWS] = peak_of(held[None, 2 * i]) | (peak_of(held[None, 2 * i + 1]) << 16)
        own[i, COLUMNS] = pair_of_peaks(words[i, None])
    # ((PAIR, SQUARE, SIDE), CROSSED), with a chunk of padding against the rows' bank conflicts
    strides = (1, pairs, SCALE_BLOCK // 2), THREADS // 2 + pairs
    layout = cute.make_layout(((pairs, SQUARES, 2), SQUARES), stride=strides)
    shared = SmemAllocator().allocate_tensor(Int32, layout, 16)
    cute.autovec_copy(own[None, ROWS], shared[(None, level, ROWS), lane])
    cute.autovec_copy(own[None, COLUMNS], shared[(None, lane, COLUMNS), level])
    cute.arch.sync_threads()  # no thread reads another square's peaks before they are written
    thread = Uint32(thread_index())
    pair = pair_of_peaks(shared[Int32(thread // 2), None])
    return (pair >> Int32(thread % 2 * 16)) & 0xFFFF
