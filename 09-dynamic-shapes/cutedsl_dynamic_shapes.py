"""D = activation(A Bᵀ + C + bias) at any shape: the blocks of a cluster share a tile's K."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from functools import partial
from math import prod

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cost_model import CLUSTERS, KERNELS, TILE_K, Plan, cost
from cutlass import BFloat16, Constexpr, Float32, Int32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator
from dynamic_shapes import NOTE

from cutegemm.lab.capture import capture
from cutegemm.lab.traffic import bank_conflicts

RING_BYTES = 192 * 1024
RUN = (1, 4)  # the epilogue works on pieces of this shape


def make_mma(tile_m: int, tile_n: int) -> cute.TiledMma:
    """Each warpgroup's instruction: 64 × n × 16, with both operands K-major in shared memory."""
    wgmma = warpgroup.MmaF16BF16Op(
        BFloat16,
        Float32,
        (64, tile_n, 16),
        warpgroup.OperandSource.SMEM,
        OperandMajorMode.K,
        OperandMajorMode.K,
    )
    return cute.make_tiled_mma(wgmma, (tile_m // 64, 1, 1))


def make_smem_layout(shape: tuple[int, ...]) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def make_partial_layout(tile_m: int, tile_n: int) -> cute.Layout:
    """Each row of the partial sums starts 8 banks further on."""
    return cute.make_layout((tile_m, tile_n), stride=(tile_n + 8, 1))


def smem_tensor(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
    """The hardware swizzles addresses, so the swizzle moves from the layout to the pointer."""
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)


def tma_partition(tma: cute.CopyAtom, s: cute.Tensor, g: cute.Tensor) -> tuple[cute.Tensor, ...]:
    """Make the tile, the first two modes of each tensor, into one mode that TMA copies whole."""
    s, g = cute.group_modes(s, 0, 2), cute.group_modes(g, 0, 2)
    return cpasync.tma_partition(tma, 0, cute.make_layout(1), s, g)


def share(steps: Int32, rank: Int32, split: int) -> tuple[Int32, Int32]:
    """A block's first step, and how many it has. Shares differ by at most one, and may be empty."""
    first = steps * rank // split
    return first, steps * (rank + 1) // split - first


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


def mine(tensor: cute.Tensor, row: Int32, run: Int32) -> cute.Tensor:
    """The four neighbours in a row that one thread finishes."""
    return cute.local_tile(tensor, RUN, (row, run))[0, None]


@cute.jit
def finish(
    sD: cute.Tensor,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    activation: Constexpr[str | None],
    split: Constexpr[int],
) -> None:
    """Add up the partial sums, add C and the bias, activate, and only then round."""
    tile_m, tile_n = sD.shape
    *tile, rank = cute.arch.block_idx()
    # The threads of the whole cluster, side by side, cover `down` rows of the tile.
    threads, across = 2 * tile_m, tile_n // 4
    down = split * threads // across
    batch = cute.ceil_div(8, split)  # rows that a thread has in flight
    thread = rank * threads + cute.arch.thread_idx()[0]
    run = thread % across
    rows = cutlass.min(tile_m, mD.shape[0] - tile[0] * tile_m)  # the rest are padding

    terms = [sD]
    if const_expr(split > 1):  # always in this order, whoever finished first
        starts = [cute.arch.map_dsmem_ptr(sD.iterator, other) for other in range(split)]
        terms = [cute.make_tensor(start, sD.layout) for start in starts]
    terms += [cute.local_tile(matrix, sD.shape, tuple(tile)) for matrix in addends]
    gD = cute.local_tile(mD, sD.shape, tuple(tile))

    if 4 * run < mD.shape[1] - tile[1] * tile_n:
        for top in cutlass.range(thread // across, rows, batch * down, unroll=1):
            sums = cute.make_rmem_tensor((4, batch), Float32)
            sums.fill(0.0)
            for term in terms:
                values = cute.make_rmem_tensor(sums.shape, term.element_type)
                values.fill(0)
                for i in cutlass.range_constexpr(batch):
                    if top + i * down < rows:
                        cute.autovec_copy(mine(term, top + i * down, run), values[None, i])
                sums.store(sums.load() + values.load().to(Float32))
            if const_expr(activation == "gelu_tanh"):
                for i in cutlass.range_constexpr(4 * batch):
                    sums[i] = gelu_tanh(sums[i])

            rounded = cute.make_rmem_tensor(sums.shape, BFloat16)
            rounded.store(sums.load().to(BFloat16))
            for i in cutlass.range_constexpr(batch):
                if top + i * down < rows:
                    cute.autovec_copy(rounded[None, i], mine(gD, top + i * down, run))


@cute.jit
def load(step: Int32, stage: Int32, full: cute.Pointer, operands: tuple) -> None:
    """Start to fill a stage. A whole warp calls this: a TMA copy elects its own lane."""
    stage_bytes = sum(2 * cute.size(tXsX, mode=[0]) for _, tXsX, _ in operands)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full + stage, stage_bytes)
    for tma, tXsX, tXgX in operands:
        cute.copy(tma, tXgX[None, step], tXsX[None, stage], tma_bar_ptr=full + stage)


@cute.kernel
def dynamic_shapes(
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    activation: Constexpr[str | None],
    tile_m: Constexpr[int],
    tile_n: Constexpr[int],
    split: Constexpr[int],
) -> None:
    stages = RING_BYTES // (2 * (tile_m + tile_n) * TILE_K)  # a smaller tile gets a deeper ring
    smem = SmemAllocator()
    # The swizzle repeats every 1024 bytes of address. The partial sums pass through the ring's
    # memory, once it is idle.
    ring = smem.allocate_array(BFloat16, RING_BYTES // 2, byte_alignment=1024)
    full = smem.allocate_array(cutlass.Int64, stages)
    sA = smem_tensor(ring, make_smem_layout((tile_m, TILE_K, stages)))
    sB = smem_tensor(ring + cute.size(sA), make_smem_layout((tile_n, TILE_K, stages)))
    sD = cute.make_tensor(cute.recast_ptr(ring, dtype=Float32), make_partial_layout(tile_m, tile_n))

    thread, _, _ = cute.arch.thread_idx()
    warp_index = cute.arch.make_warp_uniform(thread // 32)
    *tile, rank = cute.arch.block_idx()

    # These two hold coordinates, not data: TMA makes the addresses.
    gA = cute.local_tile(mA, (tile_m, TILE_K), (tile[0], None))
    gB = cute.local_tile(mB, (tile_n, TILE_K), (tile[1], None))
    tAsA, tAgA = tma_partition(tma_a, sA, gA)  # (TMA, STAGE) and (TMA, STEP)
    tBsB, tBgB = tma_partition(tma_b, sB, gB)
    first, steps = share(cute.size(gA, mode=[2]), rank, split)

    if thread == 0:
        for stage in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(full + stage, 1)
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.sync_threads()  # nor may a thread wait on one

    operands = (tma_a, tAsA, tAgA), (tma_b, tBsB, tBgB)
    if warp_index == 0:
        for step in cutlass.range(cutlass.min(stages, steps), unroll=1):
            load(first + step, step, full, operands)

    # A warpgroup's threads all pass the same operands, so slice by its first thread.
    mma = make_mma(tile_m, tile_n)
    group_mma = mma.get_slice(warp_index // 4 * 128)
    tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # (1, 1, MMA_K, STAGE)
    tCrB = mma.make_fragment_B(group_mma.partition_B(sB))  # descriptors, not values
    acc = cute.make_rmem_tensor(mma.partition_shape_C((tile_m, tile_n)), Float32)
    acc.fill(0.0)
    mma.set(warpgroup.Field.ACCUMULATE, True)

    for step in cutlass.range(steps, unroll=1):
        stage = step % stages
        # Do not read a stage before it lands.
        cute.arch.mbarrier_wait(full + stage, step // stages % 2)
        warpgroup.fence()  # wgmma must not overtake ordinary writes to acc
        cute.gemm(mma, acc, tCrA[None, None, None, stage], tCrB[None, None, None, stage], acc)
        warpgroup.commit_group()
        warpgroup.wait_group(1)  # this warp has finished reading step `done`
        cute.arch.sync_threads()  # so have the others: TMA may overwrite its stage
        done = step - 1
        if warp_index == 0 and done >= 0 and done + stages < steps:
            load(first + done + stages, done % stages, full, operands)
    warpgroup.wait_group(0)  # do not read acc while a wgmma is writing it

    cute.arch.sync_threads()  # sD overwrites the ring, which another warp may still be reading
    cute.autovec_copy(acc, mma.get_slice(thread).partition_C(sD))
    # No thread may read partial sums, its own block's or another's, before they are written.
    if const_expr(split > 1):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    finish(sD, mD, addends, activation, split)
    if const_expr(split > 1):
        # The block must not give up its shared memory while another reads it.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


@cute.jit
def gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.Tensor,
    activation: Constexpr[str | None],
    tile_m: Constexpr[int],
    tile_n: Constexpr[int],
    split: Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    addends = addends_of(c, bias, out.shape[0])
    g2s = cpasync.CopyBulkTensorTileG2SOp()
    tile_a, tile_b = (tile_m, TILE_K), (tile_n, TILE_K)
    tma_a, mA = cpasync.make_tiled_tma_atom(g2s, a, make_smem_layout(tile_a), tile_a)
    tma_b, mB = cpasync.make_tiled_tma_atom(g2s, b, make_smem_layout(tile_b), tile_b)
    dynamic_shapes(tma_a, tma_b, mA, mB, out, addends, activation, tile_m, tile_n, split).launch(
        grid=(*cute.ceil_div(out.shape, (tile_m, tile_n)), split),
        block=2 * tile_m,  # a warpgroup for every 64 rows
        cluster=(1, 1, split),
        stream=stream,
    )


# ncu's names for the bytes that TMA delivers, the blocks, and the clusters that can run at once.
TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"
BLOCKS, CLUSTERS_AT_ONCE = "launch__grid_size", "launch__cluster_max_active"


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """What the plan wastes, what the model expects of it, and the traffic that it causes."""
    (m, n, k), plan = spec.case.shape, Plan(spec["tile_m"], spec["tile_n"], spec["split"])
    shape, tile = (m, n, k), (plan.tile_m, plan.tile_n)
    tiles, waves, steps = plan.tiles(shape), plan.waves(shape), -(-k // TILE_K)
    objects = capture(lambda: {"mma": make_mma(*tile), "sD": make_partial_layout(*tile)})
    stores = bank_conflicts(objects["mma"].c, objects["sD"], element_bytes=4)
    rivals = sorted((other for other in KERNELS if other != plan), key=partial(cost, shape))
    predicted: dict[str, float | str] = {
        "tiles": f"{tiles}, {m * n / (tiles * prod(tile)):.0%} full",
        "waves": f"{waves}, on {tiles * plan.split / (waves * CLUSTERS[1]):.0%} of the SMs",
        "steps by rank": " ".join(str(share(steps, r, plan.split)[1]) for r in range(plan.split)),
        "the model expects": f"{cost(shape, plan):.1f} µs of {plan}",
        "its rivals": ", ".join(f"{cost(shape, other):.1f} of {other}" for other in rivals[:3]),
        TMA_BYTES: tiles * steps * 2 * sum(tile) * TILE_K,
        lab.SHARED_STORE_CONFLICTS: tiles * plan.split * stores.conflicts,
        BLOCKS: tiles * plan.split,
    }
    if plan.split > 1:
        predicted[CLUSTERS_AT_ONCE] = CLUSTERS[plan.split]
    return predicted


KERNEL = lab.Dsl(NOTE, gemm, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
