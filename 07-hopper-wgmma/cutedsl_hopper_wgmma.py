"""D = activation(A Bᵀ + C + bias) on Hopper: TMA fills a ring of stages, WGMMA reads them."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup
from cutlass.memory import SmemAllocator
from hopper_wgmma import NOTE

from cutegemm.lab.capture import capture
from cutegemm.lab.traffic import SECTOR_BYTES, bank_conflicts

TILE_M, TILE_K = 128, 64
CHUNK = (TILE_M, 64)  # the epilogue works on pieces of this shape
THREADS = 256  # two warpgroups


def make_mma(n: int) -> cute.TiledMma:
    """Each warpgroup's instruction: 64 × n × 16, with both operands K-major in shared memory."""
    wgmma = warpgroup.MmaF16BF16Op(
        BFloat16,
        Float32,
        (64, n, 16),
        warpgroup.OperandSource.SMEM,
        OperandMajorMode.K,
        OperandMajorMode.K,
    )
    return cute.make_tiled_mma(wgmma, (2, 1, 1))


def make_smem_layout(shape: tuple[int, ...], swizzle: bool = True) -> cute.ComposedLayout:
    """Fill `shape` with atoms: eight rows of 128 swizzled bytes, or of 16 plain ones."""
    kinds = warpgroup.SmemLayoutAtomKind
    atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if swizzle else kinds.K_INTER, BFloat16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def make_r2s() -> cute.TiledCopy:
    stmatrix = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), BFloat16)
    return cute.make_tiled_copy_C(stmatrix, make_mma(64))


def smem_tensor(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
    """The hardware swizzles addresses, so the swizzle moves from the layout to the pointer."""
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)


def tma_partition(tma: cute.CopyAtom, s: cute.Tensor, g: cute.Tensor) -> tuple[cute.Tensor, ...]:
    """Make the tile, the first two modes of each tensor, into one mode that TMA copies whole."""
    s, g = cute.group_modes(s, 0, 2), cute.group_modes(g, 0, 2)
    return cpasync.tma_partition(tma, 0, cute.make_layout(1), s, g)


def addends_of(c: cute.Tensor | None, bias: cute.Tensor | None, m: Int32) -> list[cute.Tensor]:
    """What the epilogue adds, each as a matrix of the output's shape."""
    addends = [] if c is None else [c]
    if bias is not None:  # one row, m times
        rows = cute.make_layout((m, bias.shape[0]), stride=(0, 1))
        addends.append(cute.make_tensor(bias.iterator, rows))
    return addends


def gelu_tanh(x: Float32) -> Float32:
    half = 0.5 * x
    return half + half * cute.math.tanh(x * (0.7978846 + 0.03567741 * x * x), fastmath=True)


@cute.jit
def finish(
    values: cute.Tensor,
    where: cute.Coord,
    thread: Int32,
    addends: list[cute.Tensor],
    activation: Constexpr[str | None],
) -> cute.Tensor:
    """Add C and the bias to this thread's 32 values of the chunk at `where`, activate, and only
    then round. The values come in pairs, side by side."""
    thread_mma = make_mma(64).get_slice(thread)
    for matrix in addends:
        coords = cute.make_identity_tensor(matrix.shape)
        tCcX = thread_mma.partition_C(cute.local_tile(coords, CHUNK, where))
        tCgX = thread_mma.partition_C(cute.local_tile(matrix, CHUNK, where))
        source = cute.logical_divide(tCgX, cute.make_layout(2))
        pairs = cute.make_rmem_tensor((2, 16), BFloat16)
        pairs.fill(0)
        for i in cutlass.range_constexpr(16):
            if cute.elem_less(tCcX[2 * i], matrix.shape):
                cute.autovec_copy(source[None, i], pairs[None, i])
        values.store(values.load() + pairs.load().reshape(values.shape).to(Float32))
    if const_expr(activation == "gelu_tanh"):
        for i in cutlass.range_constexpr(32):
            values[i] = gelu_tanh(values[i])
    tCrD = cute.make_rmem_tensor(thread_mma.partition_shape_C(CHUNK), BFloat16)
    tCrD.store(values.load().reshape(tCrD.shape).to(BFloat16))
    return tCrD


@cute.jit
def load(step: Int32, stage: Int32, full: cute.Pointer, operands: tuple) -> None:
    """Start to fill a stage. A whole warp calls this: a TMA copy elects its own lane."""
    stage_bytes = sum(2 * cute.size(tXsX, mode=[0]) for _, tXsX, _ in operands)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full + stage, stage_bytes)
    for tma, tXsX, tXgX in operands:
        cute.copy(tma, tXgX[None, step], tXsX[None, stage], tma_bar_ptr=full + stage)


@cute.kernel
def hopper_wgmma(
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    tma_d: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    activation: Constexpr[str | None],
    tile_n: Constexpr[int],
    stages: Constexpr[int],
    in_flight: Constexpr[int],
    swizzle: Constexpr[bool],
) -> None:
    smem = SmemAllocator()
    # The swizzle repeats every 1024 bytes of address. The output passes through the ring's
    # memory, once it is idle.
    ring_size = max(stages * (TILE_M + tile_n) * TILE_K, TILE_M * tile_n)
    ring = smem.allocate_array(BFloat16, ring_size, byte_alignment=1024)
    full = smem.allocate_array(cutlass.Int64, stages)
    sA = smem_tensor(ring, make_smem_layout((TILE_M, TILE_K, stages), swizzle))
    sB = smem_tensor(ring + cute.size(sA), make_smem_layout((tile_n, TILE_K, stages), swizzle))
    sD = smem_tensor(ring, make_smem_layout((TILE_M, tile_n)))

    thread, _, _ = cute.arch.thread_idx()
    warp_index = cute.arch.make_warp_uniform(thread // 32)
    tile = cute.arch.block_idx()[:2]

    # These three hold coordinates, not data: TMA makes the addresses.
    gA = cute.local_tile(mA, (TILE_M, TILE_K), (tile[0], None))
    gB = cute.local_tile(mB, (tile_n, TILE_K), (tile[1], None))
    gD = cute.local_tile(mD, (TILE_M, tile_n), tile)
    tAsA, tAgA = tma_partition(tma_a, sA, gA)  # (TMA, STAGE) and (TMA, STEP)
    tBsB, tBgB = tma_partition(tma_b, sB, gB)
    steps = cute.size(gA, mode=[2])

    if thread == 0:
        for stage in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(full + stage, 1)
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.sync_threads()  # nor may a thread wait on one

    operands = (tma_a, tAsA, tAgA), (tma_b, tBsB, tBgB)
    if warp_index == 0:
        for step in cutlass.range(cutlass.min(stages, steps), unroll=1):
            load(step, step, full, operands)

    # A warpgroup's threads all pass the same operands, so slice by its first thread.
    mma = make_mma(tile_n)
    group_mma = mma.get_slice(warp_index // 4 * 128)
    tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # (1, 1, MMA_K, STAGE)
    tCrB = mma.make_fragment_B(group_mma.partition_B(sB))  # descriptors, not values
    acc = cute.make_rmem_tensor(mma.partition_shape_C((TILE_M, tile_n)), Float32)
    acc.fill(0.0)
    mma.set(warpgroup.Field.ACCUMULATE, True)

    for step in cutlass.range(steps, unroll=1):
        stage = step % stages
        # Do not read a stage before it lands.
        cute.arch.mbarrier_wait(full + stage, step // stages % 2)
        warpgroup.fence()  # wgmma must not overtake ordinary writes to acc
        cute.gemm(mma, acc, tCrA[None, None, None, stage], tCrB[None, None, None, stage], acc)
        warpgroup.commit_group()
        warpgroup.wait_group(in_flight)  # this warp has finished reading step `done`
        cute.arch.sync_threads()  # so have the others: TMA may overwrite its stage
        done = step - in_flight
        if warp_index == 0 and done >= 0 and done + stages < steps:
            load(done + stages, done % stages, full, operands)
    warpgroup.wait_group(0)  # do not read acc while a wgmma is writing it

    cute.arch.sync_threads()  # sD overwrites the ring, which the other warpgroup may be reading
    r2s = make_r2s()
    tRsD = r2s.get_slice(thread).partition_D(sD)  # (COPY, 1, CHUNK)
    chunks = cute.make_tensor(acc.iterator, (32, tile_n // 64))
    for chunk in cutlass.range_constexpr(tile_n // 64):
        where = (tile[0], tile[1] * (tile_n // 64) + chunk)
        tCrD = finish(chunks[None, chunk], where, thread, addends, activation)
        cute.copy(r2s, r2s.retile(tCrD)[None, None, 0], tRsD[None, None, chunk])
    # TMA must not read what sD held before this thread's writes, nor before any other thread's.
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_threads()
    if warp_index == 0:
        tDsD, tDgD = tma_partition(tma_d, sD, gD)
        cute.copy(tma_d, tDsD, tDgD)
        cute.arch.cp_async_bulk_commit_group()
        # The block must not give up its shared memory while TMA reads it.
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.Tensor,
    activation: Constexpr[str | None],
    tile_n: Constexpr[int],
    stages: Constexpr[int],
    in_flight: Constexpr[int],
    swizzle: Constexpr[bool],
    stream: cuda.CUstream,
) -> None:
    addends = addends_of(c, bias, out.shape[0])
    g2s, s2g = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    tile_a, tile_b, tile_d = (TILE_M, TILE_K), (tile_n, TILE_K), (TILE_M, tile_n)
    tma_a, mA = cpasync.make_tiled_tma_atom(g2s, a, make_smem_layout(tile_a, swizzle), tile_a)
    tma_b, mB = cpasync.make_tiled_tma_atom(g2s, b, make_smem_layout(tile_b, swizzle), tile_b)
    tma_d, mD = cpasync.make_tiled_tma_atom(s2g, out, make_smem_layout(tile_d), tile_d)
    hopper_wgmma(
        tma_a, tma_b, tma_d, mA, mB, mD, addends, activation, tile_n, stages, in_flight, swizzle
    ).launch(grid=cute.ceil_div(out.shape, tile_d), block=THREADS, stream=stream)


TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"  # delivered, says ncu


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """What the layouts imply for TMA, for WGMMA's descriptors and for the traffic from L2."""
    case, tile_n, stages = spec.case, spec["tile_n"], spec["stages"]
    objects = capture(
        lambda: {
            "sA": make_smem_layout((TILE_M, TILE_K, stages), spec["swizzle"]),
            "sD": make_smem_layout((TILE_M, tile_n)),
            "r2s": make_r2s(),
        }
    )
    sA, sD = objects["sA"], objects["sD"].swizzling_bytes(2)
    width = 8 << sA.swizzle.bits  # elements in a row of the atom
    address = sA.swizzling_bytes(2)  # the swizzle leaves each atom's row 0 in place
    starts = ", ".join(str(2 * address(0, k, 0)) for k in range(0, TILE_K, 16))
    stage_bytes = 2 * (TILE_M + tile_n) * TILE_K
    blocks, steps = -(-case.m // TILE_M) * -(-case.n // tile_n), -(-case.k // TILE_K)
    stores = bank_conflicts(objects["r2s"].dst, sD, element_bytes=2, tile=(TILE_M, tile_n))
    prediction: dict[str, float | str] = {
        "A in shared memory": str(sA),
        "TMA boxes for a tile of A": f"{TILE_K // width} of {TILE_M} rows × {2 * width} B",
        "A's descriptors": f"start at {starts} B; stride {2 * address(8, 0, 0)} B",
        "ring": f"{stages} × {stage_bytes} B",
        "grid": f"{blocks} blocks of {steps} steps",
        lab.SHARED_STORE_CONFLICTS: blocks * stores.conflicts,
    }
    if case.m % TILE_M == case.n % tile_n == case.k % TILE_K == 0:  # no box is partly zeros
        waste = max(1, SECTOR_BYTES // (2 * width))  # a row of a box travels as whole sectors
        prediction[TMA_BYTES] = blocks * steps * stage_bytes * waste
    return prediction


KERNEL = lab.Dsl(NOTE, gemm, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
