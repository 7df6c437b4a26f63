"""16-bit values to 8-bit ones with their scales, at the speed of memory.

A block loads its tile into registers, finds the peak (the largest magnitude) of the values that
share a scale, and converts from the same registers. So x is read once, with two exceptions. One
scale for the whole tensor needs a first kernel to find the peak, and what a row has beyond
32768 elements does not fit.

Peaks are compared as integers. Without its sign, a float's bits sort as its magnitude does, with
infinity and NaN above all else, and one instruction compares two pairs of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint16, Uint32, Uint64

from cutegemm.kernels.parts.hardware import SCALE_BLOCK, WARP
from cutegemm.kernels.parts.memory import DTYPES, at
from cutegemm.kernels.parts.narrowing import round_to, scale_of
from cutegemm.kernels.parts.reductions import reduce_warps, thread_index
from cutegemm.kernels.quantize.spec import (
    CHUNK,
    MAX_THREADS,
    PEAK_BLOCKS,
    THREADS,
    Geometry,
    QuantizeSpec,
    RefreshSpec,
    Tiling,
)

MAGNITUDES = 0x7FFF7FFF  # two 16-bit floats, less their signs
FAR = 2**20  # more than any tile's side
# With the GEMM's carveout, the two can share an SM while one ends and the other begins.
LAUNCH = {"use_pdl": True, "preferred_smem_carveout": 100}


def host_function(spec: QuantizeSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(
        x: Int64, values: Int64, scales: Int64, peaks: Int64, geometry: Geometry, stream: CUstream
    ) -> None:
        """`peaks` is PEAK_BLOCKS words of workspace, for the recipe "tensor"."""
        tiling = geometry.tiling
        block = (tiling.lanes, tiling.levels, 1)
        if cutlass.const_expr(spec.recipe == "tensor"):
            find_peaks(spec, x, peaks, geometry).launch(
                grid=(cutlass.min(tiling.tiles, PEAK_BLOCKS), 1, 1),
                block=block,
                max_number_threads=(THREADS, 1, 1),
                min_blocks_per_mp=4,  # or ptxas saves registers by keeping fewer loads in flight
                stream=stream,
                **LAUNCH,
            )
        quantize_tiles(spec, x, values, scales, peaks, geometry).launch(
            grid=(tiling.tiles, 1, 1),
            block=block,
            max_number_threads=(MAX_THREADS if spec.recipe == "row" else THREADS, 1, 1),
            stream=stream,
            **LAUNCH,
        )

    return launch, (*(Int64(0) for _ in range(4)), geometry_types())


def geometry_types() -> Geometry:
    triples = [tuple(Int64(0) for _ in range(3)) for _ in range(4)]
    return Geometry(triples[0], tuple(triples[1:]), Tiling._make(Int32(0) for _ in Tiling._fields))


@cute.kernel
def find_peaks(
    spec: cutlass.Constexpr[QuantizeSpec], x: Int64, peaks: Int64, geometry: Geometry
) -> None:
    """Each block leaves the peak of its share of the tiles: no atomics, and nothing to clear."""
    block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    cute.arch.griddepcontrol_launch_dependents()  # `quantize_tiles`, which starts by waiting
    cute.arch.griddepcontrol_wait()  # the kernel before may still write x, or use `peaks`
    peak = Int32(0)
    for tile in cutlass.range(block, geometry.tiling.tiles, blocks, unroll=1):
        peak = cutlass.max(peak, peak_of(Share.of(spec, geometry, tile).load(x)))
    peak = reduce_warps(peak, "max", 0, THREADS // WARP)
    if thread_index() == 0:
        at(peaks, Int32, block)[0] = peak


@cute.kernel
def quantize_tiles(
    spec: cutlass.Constexpr[QuantizeSpec],
    x: Int64,
    values: Int64,
    scales: Int64,
    peaks: Int64,
    geometry: Geometry,
) -> None:
    tiling, tile = geometry.tiling, cute.arch.block_idx()[0]
    if cutlass.const_expr(spec.recipe == "tensor"):
        tile = tiling.tiles - 1 - tile  # what `find_peaks` read last is still in L2
    share = Share.of(spec, geometry, tile)
    (lane, level, _), thread = cute.arch.thread_idx(), thread_index()
    cute.arch.griddepcontrol_wait()  # the kernel before may still write x, or use our outputs
    # Only now: the next kernel may assume that all but this one have ended when it starts.
    cute.arch.griddepcontrol_launch_dependents()
    held = share.load(x)

    if cutlass.const_expr(spec.recipe == "1x128"):
        for i in cutlass.range_constexpr(spec.chunks):
            peak = peak_of(held[None, i])
            for distance in (1, 2, 4, 8):  # the 16 lanes that hold this row
                peak = cutlass.max(peak, cute.arch.shuffle_sync_bfly(peak, distance))
            scale = scale_for(spec, peak)
            share.store(values, held, i, 1.0 / scale)
            if (lane == 0) & share.inside(i):
                share.store_scale(scales, share.row + i * share.step[0], scale)

    elif cutlass.const_expr(spec.recipe == "row"):
        peak = peak_of(held)
        for part in cutlass.range(1, tiling.parts, unroll=1):
            peak = cutlass.max(peak, peak_of(share.moved(part).load(x)))
        warps = tiling.lanes // WARP
        scale = scale_for(spec, reduce_warps(peak, "max", level * warps, warps))
        share.store_all(values, held, scale)
        for part in cutlass.range(1, tiling.parts, unroll=1):
            share.moved(part).store_all(values, share.moved(part).load(x), scale)
        if (lane == 0) & share.inside(0):
            share.store_scale(scales, share.row, scale)

    else:
        peak = Int32(0)
        if cutlass.const_expr(spec.recipe == "128x128"):
            peak = peak_of(held)
        else:
            last = cutlass.min(tiling.tiles, PEAK_BLOCKS) - 1
            for i in cutlass.range_constexpr(0, PEAK_BLOCKS, THREADS):
                peak = cutlass.max(peak, at(peaks, Int32, cutlass.min(thread + i, last))[0])
        scale = scale_for(spec, reduce_warps(peak, "max", 0, THREADS // WARP))
        share.store_all(values, held, scale)
        if thread == 0:
            if cutlass.const_expr(spec.recipe == "128x128"):
                share.store_scale(scales, share.row // SCALE_BLOCK, scale)
            elif tile == 0:
                at(scales, Float32, 0)[0] = scale


@dataclass(frozen=True)
class Share:
    """One thread's chunks of a tile. Neighbouring lanes hold neighbouring chunks."""

    spec: cutlass.Constexpr[QuantizeSpec]
    geometry: Geometry
    batch: Int64
    row: Int64  # of the first chunk
    column: Int64

    @staticmethod
    def of(spec: QuantizeSpec, geometry: Geometry, tile: Int32) -> "Share":
        tiling, (lane, level, _) = geometry.tiling, cute.arch.thread_idx()
        band, across = Uint32(tile) // Uint32(tiling.across), Uint32(tile) % Uint32(tiling.across)
        batch, down = band // Uint32(tiling.down), band % Uint32(tiling.down)
        tall, wide = (spec.chunks, 1) if spec.blocked else (1, spec.chunks)
        row = Int64(down) * (tiling.levels * tall) + level
        column = (Int64(across) * (tiling.lanes * wide) + lane) * CHUNK
        return Share(spec, geometry, Int64(batch), row, column)

    def moved(self, part: Int32) -> "Share":
        """The same thread's share of a later part of a long row."""
        skip = Int64(part) * (self.geometry.tiling.lanes * self.spec.chunks * CHUNK)
        return Share(self.spec, self.geometry, self.batch, self.row, self.column + skip)

    @property
    def step(self) -> tuple:
        """The rows and columns from one of the thread's chunks to the next."""
        if self.spec.blocked:
            return THREADS * CHUNK // SCALE_BLOCK, 0
        return 0, CHUNK * self.geometry.tiling.lanes

    def inside(self, chunk: int, element: int = 0) -> cutlass.Boolean:
        (_, rows, k), (down, along) = self.geometry.sizes, self.step
        # What is left of each side is the same for every chunk, and short compares are cheaper.
        below, beyond = (Int32(cutlass.min(n, FAR)) for n in (rows - self.row, k - self.column))
        return (chunk * down < below) & (chunk * along + element < beyond)

    def start(self, strides: tuple, chunk: int) -> Int64:
        """A chunk's offset in a tensor of these strides."""
        down, along = self.step
        first = offset(strides, self.batch, self.row, self.column)
        return first + chunk * (down * strides[1] + along * strides[2])

    @cute.jit
    def load(self, x: Int64) -> cute.Tensor:
        """Load (CHUNK, chunks), with zeros past the edges: they change no peak."""
        dtype, strides = DTYPES[self.spec.dtype], self.geometry.strides[0]
        held = cute.make_rmem_tensor((CHUNK, self.spec.chunks), dtype)
        held.fill(0.0)
        for i in cutlass.range_constexpr(self.spec.chunks):
            if cutlass.const_expr(self.spec.aligned):
                start = self.start((*strides[:2], 1), i)
                if self.inside(i):
                    cute.autovec_copy(at(x, dtype, start, CHUNK), held[None, i])
            else:
                start = self.start(strides, i)
                for j in cutlass.range_constexpr(CHUNK):
                    if self.inside(i, j):
                        held[j, i] = at(x, dtype, start + j * strides[2])[0]
        return held

    def store(self, values: Int64, held: cute.Tensor, i: int, factor: Float32) -> None:
        self.store_chunk(values, narrow(self.spec, held[None, i], factor), i)

    @cute.jit
    def store_chunk(self, values: Int64, narrowed: cute.Tensor, i: cutlass.Constexpr[int]) -> None:
        """The values' rows are aligned whatever x's are, so only a row's end goes byte by byte."""
        chunk = cute.recast_tensor(narrowed, cutlass.Int8)
        start = self.start((*self.geometry.strides[1][:2], 1), i)
        if self.inside(i, 0 if self.spec.aligned else CHUNK - 1):
            cute.autovec_copy(chunk, at(values, cutlass.Int8, start, CHUNK))
        elif cutlass.const_expr(not self.spec.aligned):
            for j in cutlass.range_constexpr(CHUNK - 1):
                if self.inside(i, j):
                    at(values, cutlass.Int8, start + j)[0] = chunk[j]

    def store_all(self, values: Int64, held: cute.Tensor, scale: Float32) -> None:
        factor = 1.0 / scale
        for i in range(self.spec.chunks):
            self.store(values, held, i, factor)

    def store_scale(self, scales: Int64, row: Int64, scale: Float32) -> None:
        column = Int64(Uint64(self.column) // SCALE_BLOCK)
        at(scales, Float32, offset(self.geometry.strides[2], self.batch, row, column))[0] = scale


def offset(strides: tuple, batch: Int64, row: Int64, column: Int64) -> Int64:
    return batch * strides[0] + row * strides[1] + column * strides[2]


def peak_of(held: cute.Tensor) -> Int32:
    pair = pair_of_peaks(cute.recast_tensor(held, Int32))
    return cutlass.max(pair >> 16, pair & 0xFFFF)


def pair_of_peaks(words: cute.Tensor) -> Int32:
    """Return the peak of the words' low halves and that of their high halves, in one word."""
    pair = words[0] & MAGNITUDES
    for i in range(1, cute.size(words)):
        pair = cute.arch.inline_ptx(
            "max.u16x2 {$w0}, {$r0}, {$r1};",
            write_only_types=[Int32],
            read_only_args=[pair, words[i] & MAGNITUDES],
        )
    return pair


def scale_for(spec: QuantizeSpec | RefreshSpec, peak: Int32) -> Float32:
    return scale_of(Uint16(peak).bitcast(DTYPES[spec.dtype]).to(Float32), spec.out_dtype)


def narrow(spec: QuantizeSpec | RefreshSpec, chunk: cute.Tensor, factor: Float32) -> cute.Tensor:
    return round_to(chunk.load().to(Float32) * factor, spec.out_dtype)
