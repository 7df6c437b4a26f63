"""Note 06 in the DSL: note 05's GEMM, with every tile passing through shared memory."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import cuda.bindings.driver as cuda
import cutlass
from block_copy import NOTE, TILE, TILE_K, explain
from cutlass import cute

from cutegemm.lab.capture import capture


def make_mma() -> cute.TiledMma:
    atom = cute.nvgpu.warp.MmaF16BF16Op(cutlass.BFloat16, cutlass.Float32, (16, 8, 16))
    warps = cute.make_layout((2, 2, 1))
    # Two atoms along N for each warp: B then has the four 8×8 matrices of one ldmatrix.
    return cute.make_tiled_mma(atom, warps, permutation_mnk=(32, 32, 16))


def copy_atom(elements: int) -> cute.CopyAtom:
    op = cute.nvgpu.CopyUniversalOp()
    return cute.make_copy_atom(op, cutlass.BFloat16, num_bits_per_copy=16 * elements)


def make_shared_layout(shape: tuple[int, ...], swizzle: int) -> cute.ComposedLayout:
    """Copies of one swizzled atom, 8 rows of 128 bytes, laid over a shape."""
    rows = cute.make_layout((8, 64), stride=(64, 1))
    atom = cute.make_composed_layout(cute.make_swizzle(swizzle, 3, 3), 0, rows)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def make_layouts(swizzle: int, stages: int) -> dict[str, cute.ComposedLayout]:
    return {
        "ring": make_shared_layout((TILE, TILE_K, stages), swizzle),  # of A, and of B
        "staging": make_shared_layout((TILE, TILE), swizzle),  # of C, then of D
    }


def make_row_copy(atom: cute.CopyAtom) -> cute.TiledCopy:
    """Between global and shared memory: eight threads to a row, 16 bytes each."""
    threads = cute.make_layout((16, 8), stride=(8, 1))
    values = cute.make_layout((1, 8))
    return cute.make_tiled_copy_tv(atom, threads, values)


def make_copies() -> dict[str, cute.TiledCopy]:
    mma = make_mma()
    cp_async = cute.nvgpu.cpasync.CopyG2SOp(cute.nvgpu.LoadCacheMode.GLOBAL)
    ldmatrix = cute.nvgpu.warp.LdMatrix8x8x16bOp(transpose=False, num_matrices=4)
    wide = cute.make_copy_atom(cp_async, cutlass.BFloat16, num_bits_per_copy=128)
    return {
        "g2s": make_row_copy(wide),
        # From shared memory to registers: the MMA says who gets what.
        "s2r_a": cute.make_tiled_copy_A(cute.make_copy_atom(ldmatrix, cutlass.BFloat16), mma),
        "s2r_b": cute.make_tiled_copy_B(cute.make_copy_atom(ldmatrix, cutlass.BFloat16), mma),
        # C and the output move in pairs, which the MMA's own order already keeps together.
        "copy_c": cute.make_tiled_copy_C(copy_atom(2), mma),
        "s2g": make_row_copy(copy_atom(8)),
    }


def in_bounds(coords: cute.Tensor, shape: cute.Shape) -> cute.Tensor:
    """For each vector of a thread's coordinates, whether it lies inside the matrix."""
    firsts = coords[((0, None),) + (None,) * (cute.rank(coords) - 1)]
    inside = cute.make_rmem_tensor(firsts.shape, cutlass.Boolean)
    for i in range(cute.size(inside)):
        inside[i] = cute.elem_less(firsts[i], shape)
    return inside


def fetch(
    g2s: cute.TiledCopy,
    tXgX: cute.Tensor,
    tXcX: cute.Tensor,
    tXsX: cute.Tensor,
    shape: cute.Shape,
    step: cutlass.Int32,
) -> None:
    """Start one step of A or B on its way into the ring, with zeros for what lies outside."""
    stage = step % cute.size(tXsX, mode=[3])
    tXpX = in_bounds(tXcX[None, None, None, step], shape)
    cute.copy(g2s, tXgX[None, None, None, step], tXsX[None, None, None, stage], pred=tXpX)


@cute.kernel
def block_copy(
    mA: cute.Tensor,
    mB: cute.Tensor,
    mC: cute.Tensor | None,
    mD: cute.Tensor,
    swizzle: cutlass.Constexpr[int],
    stages: cutlass.Constexpr[int],
) -> None:
    # This block's tile of the output, and the strips of A and B that it needs.
    block_m, block_n, _ = cute.arch.block_idx()
    tiler, block = (TILE, TILE, TILE_K), (block_m, block_n, None)
    gA = cute.local_tile(mA, tiler, block, proj=(1, None, 1))  # (TILE, TILE_K, steps)
    gB = cute.local_tile(mB, tiler, block, proj=(None, 1, 1))  # (TILE, TILE_K, steps)
    gD = cute.local_tile(mD, tiler, block, proj=(1, 1, None))  # (TILE, TILE)

    # The same cuts of tensors whose elements are their own coordinates.
    cA = cute.local_tile(cute.make_identity_tensor(mA.shape), tiler, block, proj=(1, None, 1))
    cB = cute.local_tile(cute.make_identity_tensor(mB.shape), tiler, block, proj=(None, 1, 1))
    cD = cute.local_tile(cute.make_identity_tensor(mD.shape), tiler, block, proj=(1, 1, None))

    # One allocation. It holds A and B during the loop, and C and the output after it.
    ring, staging = make_layouts(swizzle, stages).values()
    elements = max(2 * cute.cosize(ring), cute.cosize(staging))
    allocator = cutlass.memory.SmemAllocator()
    shared = allocator.allocate_array(cutlass.BFloat16, elements, byte_alignment=128)
    sA = cute.make_tensor(shared, ring)  # (TILE, TILE_K, stages)
    sB = cute.make_tensor(shared + cute.cosize(ring), ring)
    sD = cute.make_tensor(shared, staging)  # (TILE, TILE)

    # Registers. The compiler keeps a slice of A or B only until its last use.
    thread, _, _ = cute.arch.thread_idx()
    mma = make_mma()
    tCrA = mma.make_fragment_A(mma.partition_shape_A((TILE, TILE_K)))  # (MMA, MMA_M, MMA_K)
    tCrB = mma.make_fragment_B(mma.partition_shape_B((TILE, TILE_K)))  # (MMA, MMA_N, MMA_K)
    tCrC = mma.make_fragment_C(mma.partition_shape_C((TILE, TILE)))  # (MMA, MMA_M, MMA_N)
    tCrD = cute.make_fragment_like(tCrC, cutlass.BFloat16)  # the same elements in bf16

    # What this thread fetches, for the whole block.
    g2s, s2r_a, s2r_b, copy_c, s2g = make_copies().values()
    thr_g2s = g2s.get_slice(thread)
    tAgA = thr_g2s.partition_S(gA)  # (CPY, CPY_M, CPY_K, steps)
    tAcA = thr_g2s.partition_S(cA)
    tAsA = thr_g2s.partition_D(sA)  # (CPY, CPY_M, CPY_K, stages)
    tBgB = thr_g2s.partition_S(gB)
    tBcB = thr_g2s.partition_S(cB)
    tBsB = thr_g2s.partition_D(sB)

    # The rows that this thread names to ldmatrix, and the registers that it gets back.
    tXsA = s2r_a.get_slice(thread).partition_S(sA)  # (CPY, CPY_M, slices, stages)
    tXrA = s2r_a.retile(tCrA)  # (CPY, CPY_M, slices)
    tXsB = s2r_b.get_slice(thread).partition_S(sB)
    tXrB = s2r_b.retile(tCrB)

    for step in cutlass.range_constexpr(stages - 1):  # a head start
        fetch(g2s, tAgA, tAcA, tAsA, mA.shape, step)
        fetch(g2s, tBgB, tBcB, tBsB, mB.shape, step)
        cute.arch.cp_async_commit_group()  # so that a wait can tell this step from the next

    tCrC.fill(0.0)
    for step in range(cute.size(tAgA, mode=[3])):
        fetch(g2s, tAgA, tAcA, tAsA, mA.shape, step + stages - 1)
        fetch(g2s, tBgB, tBcB, tBsB, mB.shape, step + stages - 1)
        cute.arch.cp_async_commit_group()  # one a step, even past the end of K: the wait counts
        cute.arch.cp_async_wait_group(stages - 1)  # do not read before this thread's part lands
        cute.arch.sync_threads()  # nor before every other thread's part has
        for part in cutlass.range_constexpr(cute.size(tCrA, mode=[2])):
            cute.copy(s2r_a, tXsA[None, None, part, step % stages], tXrA[None, None, part])
            cute.copy(s2r_b, tXsB[None, None, part, step % stages], tXrB[None, None, part])
            cute.gemm(mma, tCrC, tCrA[None, None, part], tCrB[None, None, part], tCrC)
        cute.arch.sync_threads()  # do not fetch into this buffer while another warp still reads it
    cute.arch.cp_async_wait_group(0)  # zeros from past the end of K must not land on C or D,
    cute.arch.sync_threads()  # whichever thread asked for them

    tDrD = copy_c.retile(tCrD)  # (CPY, CPY_M, CPY_N)
    tDsD = copy_c.get_slice(thread).partition_D(sD)
    tRsD = thr_g2s.partition_D(sD)  # by rows: g2s and s2g divide a tile alike
    tRpD = in_bounds(thr_g2s.partition_D(cD), mD.shape)
    if cutlass.const_expr(mC is not None):
        gC = cute.local_tile(mC, tiler, block, proj=(1, 1, None))
        cute.copy(g2s, thr_g2s.partition_S(gC), tRsD, pred=tRpD)
        cute.arch.cp_async_commit_group()  # a wait sees only closed groups
        cute.arch.cp_async_wait_group(0)  # do not read C before this thread's part has landed
        cute.arch.sync_threads()  # nor before every other thread's part has
        cute.copy(copy_c, tDsD, tDrD)
        tCrC.store(tCrC.load() + tCrD.load().to(cutlass.Float32))
    tCrD.store(tCrC.load().to(cutlass.BFloat16))
    cute.copy(copy_c, tDrD, tDsD)  # overwrites just the elements of C that this thread read
    cute.arch.sync_threads()  # do not read a row before all of its owners have written it
    cute.copy(s2g, tRsD, thr_g2s.partition_D(gD), pred=tRpD)


@cute.jit
def launch(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor | None,
    out: cute.Tensor,
    swizzle: cutlass.Constexpr[int],
    stages: cutlass.Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    grid = (*cute.ceil_div(out.shape, (TILE, TILE)), 1)
    threads = make_mma().size
    kernel = block_copy(a, b, c, out, swizzle, stages)
    kernel.launch(grid=grid, block=(threads, 1, 1), stream=stream)


def predict(spec: lab.Spec) -> dict[str, float | str]:
    layouts = spec["swizzle"], spec["stages"]
    return explain(spec, **capture(lambda: make_copies() | make_layouts(*layouts)))


KERNEL = lab.Dsl(NOTE, launch, predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
