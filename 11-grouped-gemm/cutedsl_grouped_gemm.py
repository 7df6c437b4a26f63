"""D = A Bᵀ on Hopper, with a B of its own for each group of A's rows."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from dataclasses import dataclass
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup
from cutlass.memory import SmemAllocator
from grouped_gemm import NOTE

from cutegemm.lab.kernel import sm_count

PART_M, TILE_N, TILE_K = 64, 256, 64
STAGES = 4
CHUNK = (64, 64)  # the output leaves in pieces of this shape
THREADS = 384  # three warpgroups


@dataclass(frozen=True)
class Config:
    """Cooperating consumers take 64 rows each of one tile. In ping-pong each has its own tile."""

    pingpong: bool
    cluster: int  # blocks, one above the other, that share their tiles of B
    clip: bool

    @property
    def tile_m(self) -> int:
        return 64 if self.pingpong else 128

    @property
    def height(self) -> int:
        """Every group is padded to a multiple of this."""
        return self.cluster * self.tile_m

    @property
    def band(self) -> int:
        """A band of the tile order is this many clusters high."""
        return 2048 // self.height


class Problem(NamedTuple):
    offs: cute.Tensor  # the row at which each group ends
    out: cute.Tensor
    k: Int32


class Group(NamedTuple):
    """How far a block has come along the path, which goes through one group after another."""

    number: Int32 = -1
    start: Int32 = 0  # the group's rows
    end: Int32 = 0
    first: Int32 = 0  # its places on the path
    stop: Int32 = 0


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
        a=tensor(config.tile_m, TILE_K, STAGES),
        b=tensor(TILE_N, TILE_K, STAGES),
        d=tensor(*CHUNK, 2, 2),  # the ring is never idle, so each consumer has two chunks here
        full=smem.allocate_array(cutlass.Int64, STAGES),
        empty=smem.allocate_array(cutlass.Int64, STAGES),
        turn=smem.allocate_array(cutlass.Int64),
    )


def ceil_div(a: Int32, b: int) -> Int32:
    return (a + b - 1) // b  # unlike CuTe's, it also works outside a kernel


def sweep(place: Int32, rows: Int32, columns: Int32, band: int) -> tuple[Int32, Int32]:
    """A path through the output, band by band and a column at a time, so that the tiles in
    progress share rows of A and B in L2."""
    top, within = place // (band * columns) * band, place % (band * columns)
    height = cutlass.min(band, rows - top)
    return top + within % height, within // height


def next_group(group: Group, offset: Int32, shape: cute.Shape, config: Config) -> Group:
    """The group after this one, which ends at `offset` or as near to it as it can."""
    m, n = shape
    start = group.end
    end = cutlass.min(cutlass.max(offset, start), m)
    places = ceil_div(end - start, config.height) * ceil_div(n, TILE_N)
    return Group(group.number + 1, start, end, group.stop, group.stop + places)


def locate(place: Int32, rank: Int32, group: Group, n: Int32, config: Config) -> cute.Coord:
    """A tile's top row, and its column of tiles. Within a group the path goes band by band."""
    rows, columns = ceil_div(group.end - group.start, config.height), ceil_div(n, TILE_N)
    row, column = sweep(place - group.first, rows, columns, config.band)
    return group.start + (row * config.cluster + rank) * config.tile_m, column


def place_of(i: Int32, config: Config) -> Int32:
    """Where this block's tile i is. The clusters take turns along the path."""
    return (cute.arch.block_idx()[0] + i * cute.arch.grid_dim()[0]) // config.cluster


@cute.jit
def seek(group: Group, i: Int32, p: Problem, config: Constexpr[Config]) -> Group:
    """Move on to the group of this block's tile i, or to the path's end if there is none."""
    m = p.out.shape[0]
    group = Group(*map(Int32, group))
    while place_of(i, config) >= group.stop and group.end < m:
        offset = Int32(m)  # the rows left over
        if group.number + 1 < p.offs.shape[0]:
            offset = p.offs[group.number + 1]
        group = next_group(group, offset, p.out.shape, config)
    return group


@cute.jit
def steps_of(group: Group, p: Problem) -> Int32:
    """The rows left over have no B. They take no steps, and so become zeros."""
    return ceil_div(p.k, TILE_K) if group.number < p.offs.shape[0] else Int32(0)


@cute.jit
def produce(
    smem: Shared,
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    p: Problem,
    config: Constexpr[Config],
) -> None:
    """One warp keeps the ring full, tile after tile."""
    rank = cute.arch.block_idx()[0] % config.cluster
    sA, sB = cute.group_modes(smem.a, 0, 2), cute.group_modes(smem.b, 0, 2)
    every_block = (
        cutlass.Int16((1 << config.cluster) - 1) if const_expr(config.cluster > 1) else None
    )
    stage_bytes = 2 * (config.tile_m + TILE_N) * TILE_K

    slot = cutlass.Uint32(0)  # counts the steps of all this block's tiles
    i, group = Int32(0), seek(Group(), 0, p, config)
    while place_of(i, config) < group.stop:
        top, tile_n = locate(place_of(i, config), rank, group, p.out.shape[1], config)
        # A tile of A starts at any row, and may run on into the next group.
        gA = cute.zipped_divide(cute.domain_offset((top, 0), mA), (config.tile_m, TILE_K))
        gB = cute.zipped_divide(mB[None, None, group.number], (TILE_N, TILE_K))
        # (TMA, STAGE) and (TMA, (TILE, STEP)). Each block fetches a share of B, for the cluster.
        tAsA, tAgA = cpasync.tma_partition(tma_a, 0, cute.make_layout(1), sA, gA)
        tBsB, tBgB = cpasync.tma_partition(tma_b, rank, cute.make_layout(config.cluster), sB, gB)
        for step in cutlass.range(steps_of(group, p), unroll=1):
            stage = Int32(slot % STAGES)
            # Do not overwrite a stage that a consumer, in any block of the cluster, is reading.
            cute.arch.mbarrier_wait(smem.empty + stage, (slot // STAGES + 1) % 2)
            full = smem.full + stage
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, stage_bytes)
            cute.copy(tma_a, tAgA[None, (0, step)], tAsA[None, stage], tma_bar_ptr=full)
            share = tBgB[None, (tile_n, step)]
            cute.copy(tma_b, share, tBsB[None, stage], tma_bar_ptr=full, mcast_mask=every_block)
            slot += 1
        i += 1
        group = seek(group, i, p, config)
    if const_expr(config.cluster > 1):
        # The block must not exit while its neighbour has yet to arrive on its barriers.
        for _ in range(STAGES):
            cute.arch.mbarrier_wait(smem.empty + Int32(slot % STAGES), (slot // STAGES + 1) % 2)
            slot += 1


@cute.jit
def store(
    smem: Shared,
    tma_d: cute.CopyAtom,
    mD: cute.Tensor,
    acc: cute.Tensor,
    top: Int32,
    tile_n: Int32,
    consumer: Int32,
) -> None:
    """Send acc to the 64 rows from `top` a chunk at a time: one buffer fills while TMA reads the
    other."""
    thread = cute.arch.thread_idx()[0] % 128
    first_warp = cute.arch.make_warp_uniform(thread // 32) == 0
    sD = smem.d[None, None, None, consumer]  # (64, 64, BUFFER)
    gD = cute.zipped_divide(cute.domain_offset((top, 0), mD), CHUNK)
    tDsD, tDgD = cpasync.tma_partition(
        tma_d, 0, cute.make_layout(1), cute.group_modes(sD, 0, 2), gD
    )
    stmatrix = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), BFloat16)
    r2s = cute.make_tiled_copy_C(stmatrix, make_mma(64))
    tRsD = r2s.get_slice(thread).partition_D(sD)  # (COPY, 1, 1, BUFFER)

    across = TILE_N // 64
    chunks = cute.make_tensor(acc.iterator, (32, across))
    for chunk in cutlass.range_constexpr(across):
        where = (0, tile_n * across + chunk)
        tCrD = cute.make_rmem_tensor(make_mma(64).partition_shape_C(CHUNK), BFloat16)
        tCrD.store(chunks[None, chunk].load().reshape(tCrD.shape).to(BFloat16))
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
def store_clipped(
    out: cute.Tensor, acc: cute.Tensor, top: Int32, tile_n: Int32, end: Int32
) -> None:
    """The same where the group ends within those rows. TMA would not stop there, so each thread
    stores its own values, if they are the group's. They come in pairs, side by side."""
    thread_mma = make_mma(TILE_N).get_slice(cute.arch.thread_idx()[0] % 128)

    def mine(matrix: cute.Tensor) -> cute.Tensor:
        rows = cute.domain_offset((top, 0), matrix)
        return thread_mma.partition_C(cute.local_tile(rows, (PART_M, TILE_N), (0, tile_n)))

    tCcD = mine(cute.make_identity_tensor(out.shape))
    tCgD = cute.logical_divide(mine(out), cute.make_layout(2))
    pairs = cute.make_rmem_tensor((2, cute.size(acc) // 2), BFloat16)
    pairs.store(acc.load().reshape(pairs.shape).to(BFloat16))
    for i in cutlass.range(cute.size(acc) // 2, unroll_full=True):
        if cute.elem_less(tCcD[2 * i], (end, out.shape[1])):
            cute.autovec_copy(pairs[None, i], tCgD[None, i])


@cute.jit
def release(smem: Shared, slot: cutlass.Uint32, config: Constexpr[Config]) -> None:
    """This warp has finished reading a slot: lane r tells the producer of block r."""
    lane = cute.arch.lane_idx()
    if lane < config.cluster:
        cute.arch.mbarrier_arrive(smem.empty + Int32(slot % STAGES), lane)


@cute.jit
def consume(
    smem: Shared,
    tma_d: cute.CopyAtom,
    mD: cute.Tensor,
    p: Problem,
    consumer: Int32,
    config: Constexpr[Config],
) -> None:
    """One warpgroup multiplies and stores its part of each of its tiles."""
    rank = cute.arch.block_idx()[0] % config.cluster
    part, first, stride = (0, consumer, 2) if const_expr(config.pingpong) else (consumer, 0, 1)
    sA = cute.local_tile(smem.a, (PART_M, TILE_K), (part, 0, None))
    mma = make_mma(TILE_N)
    group_mma = mma.get_slice(0)
    tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # (1, MMA_M, MMA_K, STAGE)
    tCrB = mma.make_fragment_B(group_mma.partition_B(smem.b))  # descriptors, not values
    acc = cute.make_rmem_tensor(mma.partition_shape_C((PART_M, TILE_N)), Float32)
    mma.set(warpgroup.Field.ACCUMULATE, True)

    i, group = Int32(first), seek(Group(), first, p, config)
    while place_of(i, config) < group.stop:
        steps = steps_of(group, p)
        acc.fill(0.0)
        if const_expr(config.pingpong):
            # Wait out tile i - 1's main loop, or its phases of `full` would pass for ours.
            cute.arch.mbarrier_wait(smem.turn, (i + 1) % 2)
        slot = cutlass.Uint32(i * steps)  # tiles with no steps come last
        for step in cutlass.range(steps, unroll=1):
            stage = Int32(slot % STAGES)
            # Do not read a stage before it lands.
            cute.arch.mbarrier_wait(smem.full + stage, slot // STAGES % 2)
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
        if steps > 0:
            release(smem, slot - 1, config)

        top, tile_n = locate(place_of(i, config), rank, group, p.out.shape[1], config)
        top += part * PART_M
        if top + PART_M <= group.end or not config.clip:
            store(smem, tma_d, mD, acc, top, tile_n, consumer)
        elif top < group.end:
            store_clipped(p.out, acc, top, tile_n, group.end)
        i += stride
        group = seek(group, i, p, config)
    # The block must not give up its shared memory while TMA reads it.
    cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def grouped_gemm(
    tma_a: cute.CopyAtom,
    tma_b: cute.CopyAtom,
    tma_d: cute.CopyAtom,
    mA: cute.Tensor,
    mB: cute.Tensor,
    mD: cute.Tensor,
    p: Problem,
    config: Constexpr[Config],
) -> None:
    smem = allocate(config)
    thread, _, _ = cute.arch.thread_idx()
    warp_index = cute.arch.make_warp_uniform(thread // 32)

    if thread == 0:
        readers = config.cluster * (4 if const_expr(config.pingpong) else 8)  # warps, of a stage
        for stage in cutlass.range_constexpr(STAGES):
            cute.arch.mbarrier_init(smem.full + stage, 1)
            cute.arch.mbarrier_init(smem.empty + stage, readers)
        cute.arch.mbarrier_init(smem.turn, 128)
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()  # nor may a thread of either block use one

    if warp_index < 4:
        cute.arch.setmaxregister_decrease(40)
        if warp_index == 0:
            produce(smem, tma_a, tma_b, mA, mB, p, config)
    else:
        cute.arch.setmaxregister_increase(232)
        consume(smem, tma_d, mD, p, warp_index // 4 - 1, config)


@cute.jit
def gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    offs: cute.Tensor,
    out: cute.Tensor,
    cluster: Constexpr[int],
    pingpong: Constexpr[bool],
    clip: Constexpr[bool],
    sm_count: Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    config = Config(pingpong, cluster, clip)
    b = cute.make_tensor(b.iterator, cute.select(b.layout, mode=[1, 2, 0]))  # (N, K, GROUP)
    g2s, s2g = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    g2s_b = cpasync.CopyBulkTensorTileG2SMulticastOp() if const_expr(cluster > 1) else g2s
    tile_a, tile_b = (config.tile_m, TILE_K), (TILE_N, TILE_K)
    tma_a, mA = cpasync.make_tiled_tma_atom(g2s, a, make_smem_layout(tile_a), tile_a)
    tma_b, mB = cpasync.make_tiled_tma_atom(g2s_b, b, make_smem_layout(tile_b), tile_b, cluster)
    tma_d, mD = cpasync.make_tiled_tma_atom(s2g, out, make_smem_layout(CHUNK), CHUNK)

    clusters = sm_count // cluster  # the host does not know how many tiles there are
    grouped_gemm(tma_a, tma_b, tma_d, mA, mB, mD, Problem(offs, out, a.shape[1]), config).launch(
        grid=clusters * cluster,
        block=THREADS,
        cluster=(cluster, 1, 1),
        min_blocks_per_mp=1,
        stream=stream,
    )


def walk(case: lab.Case, config: Config) -> list[Group]:
    """The kernel's walk, on Python's integers. The last group is the rows left over."""
    groups = [Group()]
    for offset in (*case.offs, case.m):
        groups.append(next_group(groups[-1], offset, (case.m, case.n), config))
    return groups[1:]


# ncu's names for the bytes that TMA delivers, and for the warps' stores to global memory.
TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"
STORES = "global store requests"


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """What the offsets imply: the tiles, how full they are, and the traffic that they cause."""
    case, config = spec.case, Config(spec["pingpong"], spec["cluster"], spec["clip"])
    groups = walk(case, config)
    sizes = [group.end - group.start for group in groups]
    *_, last, left_over = groups
    tiles = last.stop * config.cluster
    padded = tiles // ceil_div(case.n, TILE_N) * config.tile_m
    shown = " ".join(map(str, sizes[:-1][:8])) + (" ..." if len(case.offs) > 8 else "")
    return {
        "rows of the groups": f"{shown}, and {sizes[-1]} left over",
        "tiles": f"{tiles} of {config.tile_m} × {TILE_N}, and "
        f"{left_over.stop * config.cluster - tiles} of zeros",
        "rows multiplied": f"{padded}, {last.end / max(padded, 1):.0%} of them useful",
        "waves": last.stop / (sm_count() // config.cluster),
        TMA_BYTES: tiles * ceil_div(case.k, TILE_K) * 2 * (config.tile_m + TILE_N) * TILE_K,
        # In a clipped store, one request of a warp covers 8 rows and 8 columns.
        STORES: config.clip * sum(ceil_div(rows % PART_M, 8) for rows in sizes) * case.n // 8,
    }


KERNEL = lab.Dsl(NOTE, gemm, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
