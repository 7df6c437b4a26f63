"""D = activation(A Bᵀ + C + bias) on Hopper: persistent blocks of a producer and two consumers."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from dataclasses import dataclass
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup
from cutlass.memory import SmemAllocator
from warp_specialization import NOTE

from cutegemm.lab.kernel import sm_count

TILE_M, TILE_K = 128, 64
CHUNK = (64, 64)  # the output leaves in pieces of this shape
THREADS = 384  # three warpgroups


@dataclass(frozen=True)
class Config:
    """Cooperating consumers take 64 rows each of one tile. In ping-pong each has its own tile."""

    pingpong: bool
    stage_flag: int
    cluster: int  # blocks, one above the other, that share their tiles of B
    band: int  # a band of the tile order is this many clusters high
    reallocate: bool
    activation: str | None

    @property
    def stages(self) -> int:
        return self.stage_flag or (6 if self.pingpong else 4)  # all that fit

    @property
    def tile_n(self) -> int:
        return 128 if self.pingpong else 256

    @property
    def part_m(self) -> int:
        return 128 if self.pingpong else 64


class Shared(NamedTuple):
    a: cute.Tensor  # (TILE_M, TILE_K, STAGE)
    b: cute.Tensor  # (TILE_N, TILE_K, STAGE)
    d: cute.Tensor  # (64, 64, BUFFER, CONSUMER)
    full: cute.Pointer
    empty: cute.Pointer
    turn: cute.Pointer


def make_mma(n: int) -> cute.TiledMma:
    """One warpgroup's instruction: 64 × n × 16, with both operands K-major in shared memory."""
    wgmma = warpgroup.MmaF16BF16Op(
        BFloat16,
        Float32,
        (64, n, 16),
        warpgroup.OperandSource.SMEM,
        OperandMajorMode.K,
        OperandMajorMode.K,
    )
    return cute.make_tiled_mma(wgmma)


def make_smem_layout(shape: tuple[int, ...]) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def allocate(config: Config) -> Shared:
    smem = SmemAllocator()

    def tensor(*shape: int) -> cute.Tensor:
        layout = make_smem_layout(shape)  # whose swizzle repeats every 1024 bytes of address
        return smem.allocate_tensor(BFloat16, layout.outer, 1024, swizzle=layout.inner)

    return Shared(
        a=tensor(TILE_M, TILE_K, config.stages),
        b=tensor(config.tile_n, TILE_K, config.stages),
        d=tensor(*CHUNK, 2, 2),  # the ring is never idle, so each consumer has two chunks here
        full=smem.allocate_array(cutlass.Int64, config.stages),
        empty=smem.allocate_array(cutlass.Int64, config.stages),
        turn=smem.allocate_array(cutlass.Int64),
    )


def cluster_grid(shape: cute.Shape, config: Config) -> tuple[Int32, Int32]:
    """The output's rows and columns, in clusters."""
    return cute.ceil_div(shape, (config.cluster * TILE_M, config.tile_n))


def sweep(place: Int32, rows: Int32, columns: Int32, band: int) -> tuple[Int32, Int32]:
    """A path through the output, band by band and a column at a time, so that the tiles in
    progress share rows of A and B in L2."""
    top, within = place // (band * columns) * band, place % (band * columns)
    height = cutlass.min(band, rows - top)
    return top + within % height, within // height


def tile_count(shape: cute.Shape, config: Config) -> Int32:
    """How many tiles are this block's. The clusters take turns along the path."""
    block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    rows, columns = cluster_grid(shape, config)
    return cute.ceil_div(rows * columns - block // config.cluster, blocks // config.cluster)


def tile_at(i: Int32, shape: cute.Shape, config: Config) -> tuple[Int32, Int32]:
    block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    place = (block + i * blocks) // config.cluster
    row, column = sweep(place, *cluster_grid(shape, config), config.band)
    return row * config.cluster + block % config.cluster, column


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
def produce(
    smem: Shared,
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    shape: cute.Shape,
    config: Constexpr[Config],
) -> None:
    """One warp keeps the ring full, tile after tile."""
    stages, rank = config.stages, cute.arch.block_idx()[0] % config.cluster
    gA = cute.zipped_divide(mA, (TILE_M, TILE_K))
    gB = cute.zipped_divide(mB, (config.tile_n, TILE_K))
    sA, sB = cute.group_modes(smem.a, 0, 2), cute.group_modes(smem.b, 0, 2)
    # (TMA, STAGE) and (TMA, (TILE, STEP)). Each block fetches a share of B, for the whole cluster.
    tAsA, tAgA = cpasync.tma_partition(tma_a, 0, cute.make_layout(1), sA, gA)
    tBsB, tBgB = cpasync.tma_partition(tma_b, rank, cute.make_layout(config.cluster), sB, gB)
    every_block = (
        cutlass.Int16((1 << config.cluster) - 1) if const_expr(config.cluster > 1) else None
    )
    stage_bytes = 2 * (TILE_M + config.tile_n) * TILE_K

    steps = cute.ceil_div(mA.shape[1], TILE_K)
    slot = cutlass.Uint32(0)  # counts the steps of all this block's tiles
    for i in range(tile_count(shape, config)):
        tile_m, tile_n = tile_at(i, shape, config)
        for step in cutlass.range(steps, unroll=1):
            stage = Int32(slot % stages)
            # Do not overwrite a stage that a consumer, in any block of the cluster, is reading.
            cute.arch.mbarrier_wait(smem.empty + stage, (slot // stages + 1) % 2)
            full = smem.full + stage
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, stage_bytes)
            cute.copy(tma_a, tAgA[None, (tile_m, step)], tAsA[None, stage], tma_bar_ptr=full)
            share = tBgB[None, (tile_n, step)]
            cute.copy(tma_b, share, tBsB[None, stage], tma_bar_ptr=full, mcast_mask=every_block)
            slot += 1
    if const_expr(config.cluster > 1):
        # The block must not exit while its neighbour has yet to arrive on its barriers.
        for _ in range(stages):
            cute.arch.mbarrier_wait(smem.empty + Int32(slot % stages), (slot // stages + 1) % 2)
            slot += 1


@cute.jit
def store(
    smem: Shared,
    tma_d: cute.CopyAtom,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    acc: cute.Tensor,
    corner: tuple[Int32, Int32],
    consumer: Int32,
    config: Constexpr[Config],
) -> None:
    """Send acc to the output a chunk at a time, from the chunk at `corner`: one buffer fills
    while TMA reads the other."""
    thread = cute.arch.thread_idx()[0] % 128
    first_warp = cute.arch.make_warp_uniform(thread // 32) == 0
    sD = smem.d[None, None, None, consumer]  # (64, 64, BUFFER)
    tDsD, tDgD = cpasync.tma_partition(
        tma_d, 0, cute.make_layout(1), cute.group_modes(sD, 0, 2), cute.zipped_divide(mD, CHUNK)
    )
    stmatrix = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), BFloat16)
    r2s = cute.make_tiled_copy_C(stmatrix, make_mma(64))
    tRsD = r2s.get_slice(thread).partition_D(sD)  # (COPY, 1, 1, BUFFER)

    down, across = config.part_m // 64, config.tile_n // 64
    chunks = cute.make_tensor(acc.iterator, (32, down * across))
    for chunk in cutlass.range_constexpr(down * across):
        where = (corner[0] + chunk // across, corner[1] + chunk % across)
        tCrD = finish(chunks[None, chunk], where, thread, addends, config.activation)
        # TMA has finished reading this buffer's last chunk, and no thread overwrites it earlier.
        if first_warp:
            cute.arch.cp_async_bulk_wait_group(1, read=True)
        cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
        cute.copy(r2s, r2s.retile(tCrD), tRsD[None, None, None, chunk % 2])
        # TMA must not read what the buffer held before this thread's writes, nor any other's.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
        if first_warp:
            cute.copy(tma_d, tDsD[None, chunk % 2], tDgD[None, where])
            cute.arch.cp_async_bulk_commit_group()


@cute.jit
def release(smem: Shared, slot: cutlass.Uint32, config: Constexpr[Config]) -> None:
    """This warp has finished reading a slot: lane r tells the producer of block r."""
    lane = cute.arch.lane_idx()
    if lane < config.cluster:
        cute.arch.mbarrier_arrive(smem.empty + Int32(slot % config.stages), lane)


@cute.jit
def consume(
    smem: Shared,
    tma_d: cute.CopyAtom,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    steps: Int32,
    consumer: Int32,
    config: Constexpr[Config],
) -> None:
    """One warpgroup multiplies and stores its part of each of its tiles."""
    stages, part_d = config.stages, (config.part_m, config.tile_n)
    part, first, stride = (0, consumer, 2) if const_expr(config.pingpong) else (consumer, 0, 1)
    sA = cute.local_tile(smem.a, (config.part_m, TILE_K), (part, 0, None))
    mma = make_mma(config.tile_n)
    group_mma = mma.get_slice(0)
    tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # (1, MMA_M, MMA_K, STAGE)
    tCrB = mma.make_fragment_B(group_mma.partition_B(smem.b))  # descriptors, not values
    acc = cute.make_rmem_tensor(mma.partition_shape_C(part_d), Float32)
    mma.set(warpgroup.Field.ACCUMULATE, True)

    for i in range(first, tile_count(mD.shape, config), stride):
        acc.fill(0.0)
        if const_expr(config.pingpong):
            # Wait out tile i - 1's main loop, or its phases of `full` would pass for ours.
            cute.arch.mbarrier_wait(smem.turn, (i + 1) % 2)
        slot = cutlass.Uint32(i * steps)
        for step in cutlass.range(steps, unroll=1):
            stage = Int32(slot % stages)
            # Do not read a stage before it lands.
            cute.arch.mbarrier_wait(smem.full + stage, slot // stages % 2)
            warpgroup.fence()  # wgmma must not overtake ordinary writes to acc
            cute.gemm(mma, acc, tCrA[None, None, None, stage], tCrB[None, None, None, stage], acc)
            warpgroup.commit_group()
            warpgroup.wait_group(1)  # do not release a stage that a wgmma is still reading
            if step > 0:
                release(smem, slot - 1, config)
            slot += 1
        if const_expr(config.pingpong):
            cute.arch.mbarrier_arrive(smem.turn)
        warpgroup.wait_group(0)  # do not read acc while a wgmma is writing it
        release(smem, slot - 1, config)

        tile_m, tile_n = tile_at(i, mD.shape, config)
        corner = (tile_m * (TILE_M // 64) + part, tile_n * (config.tile_n // 64))
        store(smem, tma_d, mD, addends, acc, corner, consumer, config)
    # The block must not give up its shared memory while TMA reads it.
    cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def warp_specialization(
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    tma_d: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    mD: cute.Tensor,
    addends: list[cute.Tensor],
    config: Constexpr[Config],
) -> None:
    smem = allocate(config)
    thread, _, _ = cute.arch.thread_idx()
    warp_index = cute.arch.make_warp_uniform(thread // 32)

    if thread == 0:
        readers = config.cluster * (4 if const_expr(config.pingpong) else 8)  # warps, of a stage
        for stage in cutlass.range_constexpr(config.stages):
            cute.arch.mbarrier_init(smem.full + stage, 1)
            cute.arch.mbarrier_init(smem.empty + stage, readers)
        cute.arch.mbarrier_init(smem.turn, 128)
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()  # nor may a thread of either block use one

    if warp_index < 4:
        if const_expr(config.reallocate):
            cute.arch.setmaxregister_decrease(40)
        if warp_index == 0:
            produce(smem, tma_a, tma_b, mA, mB, mD.shape, config)
    else:
        if const_expr(config.reallocate):
            cute.arch.setmaxregister_increase(232)
        steps = cute.ceil_div(mA.shape[1], TILE_K)
        consume(smem, tma_d, mD, addends, steps, warp_index // 4 - 1, config)


@cute.jit
def gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.Tensor,
    activation: Constexpr[str | None],
    persistent: Constexpr[bool],
    band: Constexpr[int],
    cluster: Constexpr[int],
    pingpong: Constexpr[bool],
    stages: Constexpr[int],
    reallocate: Constexpr[bool],
    sm_count: Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    config = Config(pingpong, stages, cluster, band, reallocate, activation)
    addends = addends_of(c, bias, out.shape[0])
    g2s, s2g = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    g2s_b = cpasync.CopyBulkTensorTileG2SMulticastOp() if const_expr(cluster > 1) else g2s
    tile_a, tile_b = (TILE_M, TILE_K), (config.tile_n, TILE_K)
    tma_a, mA = cpasync.make_tiled_tma_atom(g2s, a, make_smem_layout(tile_a), tile_a)
    tma_b, mB = cpasync.make_tiled_tma_atom(g2s_b, b, make_smem_layout(tile_b), tile_b, cluster)
    tma_d, mD = cpasync.make_tiled_tma_atom(s2g, out, make_smem_layout(CHUNK), CHUNK)

    rows, columns = cluster_grid(out.shape, config)
    clusters = rows * columns
    if const_expr(persistent):
        clusters = cutlass.min(clusters, sm_count // cluster)
    warp_specialization(tma_a, tma_b, tma_d, mA, mB, mD, addends, config).launch(
        grid=clusters * cluster,
        block=THREADS,
        cluster=(cluster, 1, 1),
        min_blocks_per_mp=1,
        stream=stream,
    )


# ncu's names for the bytes that TMA delivers, and for those among them that are multicast.
TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"
MULTICAST_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld_dest_multicast.sum"


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """What the schedule implies: how evenly the work is shared, and what it reads."""
    case, cluster = spec.case, spec["cluster"]
    config = Config(spec["pingpong"], spec["stages"], cluster, spec["band"], True, None)
    rows, columns = -(-case.m // (cluster * TILE_M)), -(-case.n // config.tile_n)
    path = [sweep(place, rows, columns, config.band) for place in range(rows * columns)]
    wave = sm_count() // cluster
    rows_of_a = len({row for row, _ in path[:wave]}) * cluster * TILE_M
    rows_of_b = len({column for _, column in path[:wave]}) * config.tile_n
    slots = len(path) * cluster * -(-case.k // TILE_K)  # of all the blocks
    a_bytes, b_bytes = 2 * TILE_M * TILE_K, 2 * config.tile_n * TILE_K
    prediction: dict[str, float | str] = {
        "ring": f"{config.stages} × {a_bytes + b_bytes} B",
        "tiles": f"{len(path) * cluster} of {TILE_M} × {config.tile_n}",
        "waves": len(path) / wave,
        "the first wave reads": f"{rows_of_a} rows of A and {rows_of_b} of B",
    }
    if case.m % (cluster * TILE_M) == case.n % config.tile_n == case.k % TILE_K == 0:
        prediction["bytes asked of L2"] = slots * (a_bytes + b_bytes // cluster)
        prediction[TMA_BYTES] = slots * (a_bytes + b_bytes)
        prediction[MULTICAST_BYTES] = slots * b_bytes * (cluster > 1)
    return prediction


KERNEL = lab.Dsl(NOTE, gemm, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
