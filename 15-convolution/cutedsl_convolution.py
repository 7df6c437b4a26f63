"""A convolution with the channels last: direct, then with a halo, by im2col, and implicit."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import math
from dataclasses import dataclass
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from conv_case import TILE_K, TILE_M, Conv
from convolution import NOTE, PIXELS, THREADS, patch_shape, tile_shape
from cutlass import Constexpr, Float16, Float32, Int32, Int64, Uint32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup
from cutlass.memory import SmemAllocator

# The kernels list a tensor's modes fastest first: x is (C, W, H, N), the weight is (C, S, R, K)
# and the output is (K, Q, P, N).


@dataclass(frozen=True)
class Window:
    r: int
    s: int
    pad_h: int
    pad_w: int
    stride: int

    def corner(self, q: Int32, p: Int32) -> tuple[Int32, Int32]:
        """The input pixel (w, h) under the first tap of the window of output pixel (q, p)."""
        return q * self.stride - self.pad_w, p * self.stride - self.pad_h


def vectors(tensor: cute.Tensor, length: int) -> cute.Tensor:
    """Split the first mode into (VECTOR, which vector)."""
    return cute.flat_divide(tensor, (length,))


@cute.jit
def load_pixel(x: cute.Tensor, vector: Int32, w: Int32, h: Int32, n: Int32) -> cute.Tensor:
    """One vector of a pixel's channels, or zeros if the pixel is padding."""
    values = cute.make_rmem_tensor(x.shape[0], Float16)
    values.fill(0)
    if 0 <= w < x.shape[2] and 0 <= h < x.shape[3]:
        cute.autovec_copy(x[None, vector, w, h, n], values)
    return values


def in_registers(source: cute.Tensor) -> cute.Tensor:
    values = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, values)
    return values


@cute.kernel
def direct(
    x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, window: Constexpr[Window]
) -> None:
    """Step 1: a thread computes one output, straight from global memory."""
    index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if index < cute.size(out):
        k, q, p, n = cute.idx2crd(index, out.shape)
        left, top = window.corner(q, p)
        total = Float32(0)
        for vector in cutlass.range(x.shape[1], unroll=1):
            for r in cutlass.range(window.r, unroll=1):
                for s in cutlass.range_constexpr(window.s):
                    values = load_pixel(x, vector, left + s, top + r, n)
                    weights = in_registers(weight[None, vector, s, r, k])
                    for c in cutlass.range_constexpr(cute.size(values)):
                        total += Float32(values[c]) * Float32(weights[c])
        out[k, q, p, n] = Float16(total)


def windows_layout(window: Window) -> cute.Layout:
    """(PIXEL, S) -> place in a row of the input. Neighbouring pixels' windows overlap."""
    return cute.make_layout((PIXELS, window.s), stride=(window.stride, 1))


def slide(acc: cute.Tensor, row: cute.Tensor, sTaps: cute.Tensor, window: Window) -> None:
    """Add what one row of one channel gives to a thread's (FILTER, PIXEL) outputs."""
    windows = cute.make_tensor(row.iterator, windows_layout(window))
    for s in range(window.s):
        weights = in_registers(sTaps[None, s])
        for pixel in range(PIXELS):
            for f in range(cute.size(weights)):
                acc[f, pixel] += windows[pixel, s] * weights[f]


def tile_counts(out: cute.Tensor, tile_h: int) -> tuple[Int32, Int32, Int32]:
    """Step 2's tiles: across an image, down it, and the images."""
    return *cute.ceil_div(out.shape[2:4], tile_shape(tile_h)[::-1]), out.shape[4]


@cute.kernel
def halo(
    x: cute.Tensor,
    weight: cute.Tensor,
    out: cute.Tensor,
    window: Constexpr[Window],
    tile_h: Constexpr[int],
) -> None:
    """Step 2: a block keeps its tile's inputs in shared memory, a few channels at a time."""
    depth, filters, tile_w = x.shape[0], out.shape[0], tile_shape(tile_h)[1]
    patch_h, patch_w = patch_shape((tile_h, tile_w), (window.r, window.s), window.stride)
    _, span = patch_shape((1, PIXELS), (window.r, window.s), window.stride)
    smem = SmemAllocator()
    sW = smem.allocate_tensor(Float32, cute.make_layout((filters, window.s, window.r, depth)), 16)
    sX = smem.allocate_tensor(Float32, cute.make_layout((patch_w, patch_h, depth)), 16)

    thread, (tile, group, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    across, down, n = cute.idx2crd(tile, tile_counts(out, tile_h))
    left, top = window.corner(across * tile_w, down * tile_h)
    column, line = thread % (tile_w // PIXELS) * PIXELS, thread // (tile_w // PIXELS)
    q, p = across * tile_w + column, down * tile_h + line
    first = cute.assume((line * patch_w + column) * window.stride, divby=4)
    mine = cute.make_layout((span, window.r, depth), stride=(1, patch_w, patch_w * patch_h))
    tXsX = cute.make_tensor(sX.iterator + first, mine)  # the part of the patch that it reads
    acc = cute.make_rmem_tensor((filters, PIXELS), Float32)
    acc.fill(0.0)

    for vector in cutlass.range(x.shape[1], unroll=1):
        for lap in cutlass.range_constexpr(math.ceil(patch_w * patch_h / THREADS)):
            h, w = (lap * THREADS + thread) // patch_w, (lap * THREADS + thread) % patch_w
            if h < patch_h:
                values = load_pixel(x, vector, left + w, top + h, n)
                sX[w, h, None].store(values.load().to(Float32))
        for i in cutlass.range(thread, cute.size(sW), THREADS, unroll=1):
            f, s, r, c = cute.idx2crd(i, sW.shape)
            sW[i] = Float32(weight[c, vector, s, r, group * filters + f])
        cute.arch.sync_threads()  # do not read the patch before every thread has filled its part
        if q < out.shape[2] and p < out.shape[3]:
            for c in cutlass.range(depth, unroll=1):
                for r in cutlass.range_constexpr(window.r):
                    slide(acc, in_registers(tXsX[None, r, c]), sW[None, None, r, c], window)
        cute.arch.sync_threads()  # nor overwrite it while a thread is still reading

    rounded = cute.make_rmem_tensor(acc.shape, Float16)
    rounded.store(acc.load().to(Float16))
    for pixel in cutlass.range_constexpr(PIXELS):
        if q + pixel < out.shape[2] and p < out.shape[3]:
            cute.autovec_copy(rounded[None, pixel], out[None, group, q + pixel, p, n])


@cute.kernel
def im2col(x: cute.Tensor, columns: cute.Tensor, window: Constexpr[Window]) -> None:
    """Step 3: a thread copies one vector of each tap of a window.

    `columns` is (VECTOR, which vector, S, R, Q, P, N).
    """
    index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    work = (x.shape[1], *columns.shape[4:])
    if index < cute.size(work):
        vector, q, p, n = cute.idx2crd(index, work)
        left, top = window.corner(q, p)
        for r in cutlass.range_constexpr(window.r):
            taps = [load_pixel(x, vector, left + s, top + r, n) for s in range(window.s)]
            for s in cutlass.range_constexpr(window.s):
                cute.autovec_copy(taps[s], columns[None, vector, s, r, q, p, n])


# Steps 3 and 4 share the rest: a GEMM of one producer warp and two consumer warpgroups.


class Tiles(NamedTuple):
    """A TMA atom, and the coordinates that it wants for each element of a matrix."""

    tma: cute.CopyAtom
    coords: cute.Tensor

    def partition(self, s: cute.Tensor, tiler: cute.Tile, at: cute.Coord) -> tuple:
        """The tiles in shared and in global memory, each as one mode that TMA copies whole."""
        g = cute.local_tile(self.coords, tiler, at)
        s, g = cute.group_modes(s, 0, 2), cute.group_modes(g, 0, 2)
        return cpasync.tma_partition(self.tma, 0, cute.make_layout(1), s, g)


def rows_from(a: Tiles, first: Int32) -> Tiles:
    """One tile's rows of A. TMA takes only their first coordinate, and finds the other rows itself.

    For im2col that coordinate costs two divisions, which the compiler would repeat in every step.
    """
    layout = a.coords.layout
    if isinstance(layout, cute.ComposedLayout):
        layout = layout.inner  # ((Q, P, N), (C, S, R))
    start = cute.make_tensor(a.coords.iterator, layout)[first, 0]
    rows, columns = cute.make_layout(TILE_M, stride=0), cute.select(layout, [1])
    return Tiles(a.tma, cute.make_tensor(start, cute.prepend(columns, rows)))


def make_mma(n: int) -> cute.TiledMma:
    source, majors = warpgroup.OperandSource.SMEM, (OperandMajorMode.K, OperandMajorMode.K)
    wgmma = warpgroup.MmaF16BF16Op(Float16, Float32, (64, n, 16), source, *majors)
    return cute.make_tiled_mma(wgmma, (2, 1, 1))


def make_smem_layout(shape: tuple[int, ...]) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, Float16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def swizzled(start: cute.Pointer, *shape: int) -> cute.Tensor:
    layout = make_smem_layout(shape)
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)


def ring(step: Int32, stages: int) -> tuple[Int32, Int32]:
    """A step's stage, and the parity of its lap."""
    return Int32(Uint32(step) % stages), Int32(Uint32(step) // stages % 2)


@cute.kernel
def gemm(a: Tiles, b: Tiles, d: Tiles, tile_n: Constexpr[int], stages: Constexpr[int]) -> None:
    smem = SmemAllocator()  # the swizzle repeats every 1024 bytes of address
    stage_size = (TILE_M + tile_n) * TILE_K
    buffers = smem.allocate_array(Float16, stages * stage_size, byte_alignment=1024)
    full, empty = smem.allocate_array(Int64, stages), smem.allocate_array(Int64, stages)
    sA = swizzled(buffers, TILE_M, TILE_K, stages)
    sB = swizzled(buffers + cute.size(sA), tile_n, TILE_K, stages)
    sD = swizzled(buffers, TILE_M, tile_n)  # the output passes through the idle stages
    thread, tile = cute.arch.thread_idx()[0], cute.arch.block_idx()[:2]
    warp_index = cute.arch.make_warp_uniform(thread // 32)
    steps = b.coords.shape[1] // TILE_K

    if thread == 0:
        for i in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(full + i, 1)
            cute.arch.mbarrier_init(empty + i, 8)  # reading warps
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.sync_threads()  # nor may a thread use one

    if warp_index == 8:
        # A's second mode may be (C, S, R), of which a tile takes only channels.
        tAsA, tAgA = rows_from(a, tile[0] * TILE_M).partition(sA, (TILE_M, (TILE_K,)), (0, None))
        tBsB, tBgB = b.partition(sB, (tile_n, TILE_K), (tile[1], None))
        for step in cutlass.range(steps, unroll=1):
            stage, parity = ring(step, stages)
            # Do not overwrite a stage that a consumer is still reading.
            cute.arch.mbarrier_wait(empty + stage, parity ^ 1)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full + stage, 2 * stage_size)
            cute.copy(a.tma, tAgA[None, step], tAsA[None, stage], tma_bar_ptr=full + stage)
            cute.copy(b.tma, tBgB[None, step], tBsB[None, stage], tma_bar_ptr=full + stage)
    else:
        mma = make_mma(tile_n)
        group_mma = mma.get_slice(warp_index // 4 * 128)
        tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # (1, 1, MMA_K, STAGE)
        tCrB = mma.make_fragment_B(group_mma.partition_B(sB))  # descriptors, not values
        acc = cute.make_rmem_tensor(mma.partition_shape_C((TILE_M, tile_n)), Float32)
        acc.fill(0.0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        for step in cutlass.range(steps, unroll=1):
            stage, parity = ring(step, stages)
            cute.arch.mbarrier_wait(full + stage, parity)  # do not read a stage before it lands
            warpgroup.fence()  # wgmma must not overtake ordinary writes to acc
            cute.gemm(mma, acc, tCrA[None, None, None, stage], tCrB[None, None, None, stage], acc)
            warpgroup.commit_group()
            warpgroup.wait_group(1)  # do not release a stage that a wgmma is still reading
            if step > 0 and thread % 32 == 0:
                cute.arch.mbarrier_arrive(empty + ring(step - 1, stages)[0])
        warpgroup.wait_group(0)  # do not read acc while a wgmma is writing it

        tCrD = cute.make_rmem_tensor(acc.shape, Float16)
        tCrD.store(acc.load().to(Float16))
        stmatrix = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), Float16)
        r2s = cute.make_tiled_copy_C(stmatrix, make_mma(tile_n))
        # Do not overwrite a stage that the other warpgroup is still reading.
        cute.arch.barrier(barrier_id=1, number_of_threads=256)
        cute.copy(r2s, r2s.retile(tCrD), r2s.get_slice(thread).partition_D(sD))
        # TMA must not read what sD held before this thread's writes, nor before any other's.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=1, number_of_threads=256)
        if warp_index == 0:
            cute.copy(d.tma, *d.partition(sD, (TILE_M, tile_n), tile))
            cute.arch.cp_async_bulk_commit_group()
            # The block must not give up its shared memory while TMA reads it.
            cute.arch.cp_async_bulk_wait_group(0, read=True)


def make_tiles(op: cpasync.TmaCopyOp, matrix: cute.Tensor, tile: tuple[int, int]) -> Tiles:
    tma, coords = cpasync.make_tiled_tma_atom(op, matrix, make_smem_layout(tile), tile)
    return Tiles(tma, coords)


def make_im2col_tiles(x: cute.Tensor, window: Window) -> Tiles:
    """Step 4: the tiles of the im2col matrix, which TMA gathers from x as it loads them."""
    pixels = cute.make_tensor(x.iterator, cute.select(x.layout, [1, 2, 3, 0]))
    padding = window.pad_w, window.pad_h
    lower = -window.pad_w, -window.pad_h
    upper = window.pad_w - (window.s - 1), window.pad_h - (window.r - 1)
    tma, coords = cpasync.make_im2col_tma_atom(
        cpasync.CopyBulkTensorIm2ColG2SOp(),
        cute.group_modes(pixels, 0, 3),  # ((W, H, N), C)
        make_smem_layout((TILE_M, TILE_K)),
        (TILE_M, TILE_K),
        lower_corner_whd=lower,
        upper_corner_whd=upper,
        lower_padding_whd=padding,
        upper_padding_whd=padding,
        stride_whd=(window.stride, window.stride),
        lower_srt=(0, 0),  # the first tap's offset
        stride_srt=(1, 1),  # the dilation
    )
    return Tiles(tma, coords)


def fastest_first(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [3, 2, 1, 0]))


def row_major(tensor: cute.Tensor, rows: Int32, columns: Int32) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.make_layout((rows, columns), stride=(columns, 1)))


@cute.jit
def launch(
    x: cute.Tensor,
    weight: cute.Tensor,
    columns: cute.Tensor | None,
    out: cute.Tensor,
    window_h: Constexpr[int],
    window_w: Constexpr[int],
    pad_h: Constexpr[int],
    pad_w: Constexpr[int],
    stride: Constexpr[int],
    tile_h: Constexpr[int],
    depth: Constexpr[int],
    filters: Constexpr[int],
    step: Constexpr[int],
    tile_n: Constexpr[int],
    stages: Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    window = Window(window_h, window_w, pad_h, pad_w, stride)
    x, weight, out = fastest_first(x), fastest_first(weight), fastest_first(out)
    mX, mW, mOut = vectors(x, depth), vectors(weight, depth), vectors(out, filters)
    if const_expr(step == 1):
        grid = cute.ceil_div(cute.size(out), THREADS)
        direct(mX, mW, out, window).launch(grid=grid, block=THREADS, stream=stream)
    elif const_expr(step == 2):
        grid = cute.size(tile_counts(mOut, tile_h)), mOut.shape[1], 1
        halo(mX, mW, mOut, window, tile_h).launch(grid=grid, block=THREADS, stream=stream)
    else:
        m, n, k = cute.size(out.shape[1:]), out.shape[0], cute.size(weight.shape[:3])
        load, store = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileS2GOp
        if const_expr(step == 3):
            assert columns is not None
            windows = cute.make_tensor(columns.iterator, (*mW.shape[:4], *out.shape[1:]))
            grid = cute.ceil_div(m * mX.shape[1], THREADS)
            im2col(mX, windows, window).launch(grid=grid, block=THREADS, stream=stream)
            a = make_tiles(load(), columns, (TILE_M, TILE_K))
        else:
            a = make_im2col_tiles(x, window)
        b = make_tiles(load(), row_major(weight, n, k), (tile_n, TILE_K))
        d = make_tiles(store(), row_major(out, m, n), (TILE_M, tile_n))
        grid = cute.ceil_div(m, TILE_M), cute.ceil_div(n, tile_n), 1
        gemm(a, b, d, tile_n, stages).launch(grid=grid, block=256 + 32, stream=stream)


TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"  # delivered, says ncu
FETCHED = "pixels fetched for each output pixel"


def predict(spec: lab.Spec[Conv]) -> dict[str, float | str]:
    """The bytes that a case must move, and what each step moves beyond them."""
    case, (m, n, k) = spec.case, spec.case.gemm_shape
    least = 2 * (case.n * case.h * case.w * case.c + n * k + m * n)
    prediction: dict[str, float | str] = {
        "bytes of the input, the weights and the output": least,
        "FLOP a byte": case.flops / least,
    }
    if case.step == 1:
        prediction[FETCHED] = math.prod(case.window)
    elif case.step == 2:
        tile = tile_shape(case.blocking[0])
        patch = patch_shape(tile, case.window, case.stride)
        prediction["a tile, and its patch"] = "{} × {}, and {} × {}".format(*tile, *patch)
        prediction[FETCHED] = math.prod(patch) / math.prod(tile)
    else:
        blocks = math.ceil(m / TILE_M) * math.ceil(n / spec["tile_n"])
        prediction["as a GEMM"] = f"M = {m:,}, N = {n:,}, K = {k:,}, in {blocks:,} tiles"
        prediction["bytes written for im2col"] = 2 * m * k if case.step == 3 else 0
        prediction[TMA_BYTES] = blocks * 2 * (TILE_M + spec["tile_n"]) * k
    return prediction


KERNEL = lab.Dsl(NOTE, launch, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
