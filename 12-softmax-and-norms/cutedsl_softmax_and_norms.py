"""Softmax, RMSNorm and LayerNorm of rows: by a warp, a block, a cluster, and inside two GEMMs."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup
from cutlass.memory import SmemAllocator
from row_cases import TILE, VECTOR, Chain, Rows
from softmax_and_norms import NOTE

LOWEST = -3.4028234663852886e38  # the lowest finite float32
BATCH = 4  # loads that a thread starts before it waits for one, in steps 1 to 3

Values = list[Float32]  # of one vector
Function = Callable[[Float32], Float32]
Summary = Any  # one of the five classes below


def fast_exp(x: Float32) -> Float32:
    """e^x = 2^(x log2 e), which gives 0 for -infinity."""
    return cute.math.exp2(x * math.log2(math.e), fastmath=True)


def add_up(values: Values) -> Float32:
    return functools.reduce(operator.add, values)


def inverse_root(squares: Float32, n: Int32, eps: Float32) -> Float32:
    return cute.math.rsqrt(squares * cute.arch.rcp_approx(Float32(n)) + eps, fastmath=True)


# A summary is the few numbers that an operator needs to know about some of a row's elements.
# `of` summarises one vector, `merge` joins two summaries, and `empty` changes nothing in a merge.
# Once a summary covers the whole row, `finish` gives the function from an input to its output.


class Max(NamedTuple):
    top: Float32

    @staticmethod
    def empty() -> "Max":
        return Max(Float32(LOWEST))  # -infinity would give NaN in x - top

    @staticmethod
    def of(x: Values) -> "Max":
        return Max(functools.reduce(cute.arch.fmax, x, Max.empty().top))

    def merge(self, other: "Max") -> "Max":
        return Max(cute.arch.fmax(self.top, other.top))


class Sum(NamedTuple):
    total: Float32

    @staticmethod
    def empty() -> "Sum":
        return Sum(Float32(0))

    def merge(self, other: "Sum") -> "Sum":
        return Sum(self.total + other.total)


def sum_of_exp(x: Values, top: Float32) -> Float32:
    return add_up([fast_exp(each - top) for each in x])


class Softmax(NamedTuple):
    top: Float32  # the largest element
    total: Float32  # the sum of exp(x - top)

    @staticmethod
    def empty() -> "Softmax":
        return Softmax(Max.empty().top, Float32(0))

    @staticmethod
    def of(x: Values) -> "Softmax":
        top = Max.of(x).top
        return Softmax(top, sum_of_exp(x, top))

    @cute.jit
    def merge(self, other: "Softmax") -> "Softmax":
        shrink = fast_exp(-cute.math.absf(self.top - other.top))  # for the side with the lower top
        higher = self.total if self.top > other.top else other.total
        lower = other.total if self.top > other.top else self.total
        return Softmax(cute.arch.fmax(self.top, other.top), higher + shrink * lower)

    def finish(self, n: Int32, eps: Float32) -> Function:
        inverse = cute.arch.rcp_approx(self.total)
        return lambda x: fast_exp(x - self.top) * inverse


class RmsNorm(NamedTuple):
    squares: Float32  # the sum of x²

    @staticmethod
    def empty() -> "RmsNorm":
        return RmsNorm(Float32(0))

    @staticmethod
    def of(x: Values) -> "RmsNorm":
        return RmsNorm(add_up([each * each for each in x]))

    def merge(self, other: "RmsNorm") -> "RmsNorm":
        return RmsNorm(self.squares + other.squares)

    def finish(self, n: Int32, eps: Float32) -> Function:
        factor = inverse_root(self.squares, n, eps)
        return lambda x: x * factor


class LayerNorm(NamedTuple):
    size: Float32  # how many elements
    mean: Float32
    squares: Float32  # the sum of (x - mean)²

    @staticmethod
    def empty() -> "LayerNorm":
        return LayerNorm(Float32(0), Float32(0), Float32(0))

    @staticmethod
    def of(x: Values) -> "LayerNorm":
        mean = add_up(x) * (1 / VECTOR)
        return LayerNorm(Float32(VECTOR), mean, RmsNorm.of([each - mean for each in x]).squares)

    def merge(self, other: "LayerNorm") -> "LayerNorm":
        both, gap = self.size + other.size, other.mean - self.mean
        share = other.size * cute.arch.rcp_approx(cute.arch.fmax(both, 1.0))  # both may be empty
        squares = self.squares + other.squares + gap * self.size * share * gap
        return LayerNorm(both, self.mean + gap * share, squares)

    def finish(self, n: Int32, eps: Float32) -> Function:
        factor = inverse_root(self.squares, n, eps)
        return lambda x: (x - self.mean) * factor


SUMMARIES = {kind.__name__: kind for kind in (Softmax, RmsNorm, LayerNorm)}

# Three levels of reduction. After each, every thread that took part has the merged summary.


def distances(lanes: int) -> list[int]:
    """How far away a lane's partner is in each round: 16, 8, 4, 2 and 1 for a whole warp."""
    return [lanes >> level for level in range(1, lanes.bit_length())]


def across_lanes(mine: Summary, lanes: int) -> Summary:
    for distance in distances(lanes):
        theirs = mine._make(cute.arch.shuffle_sync_bfly(x, distance) for x in mine)
        mine = mine.merge(theirs)
    return mine


def put(summary: Summary, slots: cute.Pointer, slot: Int32) -> None:
    numbers = cute.make_rmem_tensor(len(summary), Float32)
    for i, x in enumerate(summary):
        numbers[i] = x
    cute.autovec_copy(numbers, cute.make_tensor(slots + slot * len(summary), len(summary)))


def get(kind: type[Summary], slots: cute.Pointer, slot: Int32) -> Summary:
    count = len(kind._fields)
    numbers = cute.make_tensor(slots + slot * count, count)
    return kind._make(numbers[i] for i in range(count))


@cute.jit
def across_block(mine: Summary, threads: Constexpr[int], smem: SmemAllocator) -> Summary:
    thread, warps = cute.arch.thread_idx()[0], threads // 32
    mine = across_lanes(mine, 32)
    if const_expr(warps > 1):
        of_warps = smem.allocate_array(Float32, warps * len(mine))
        if thread % 32 == 0:
            put(mine, of_warps, thread // 32)
        cute.arch.sync_threads()  # do not read a warp's summary before it is written
        mine = across_lanes(get(type(mine), of_warps, thread % warps), warps)
    return mine


class Inbox(NamedTuple):
    """In each block's shared memory."""

    of_blocks: cute.Pointer
    full: cute.Pointer


@cute.jit
def open_inbox(floats: Constexpr[int], mbarrier: Constexpr[bool], smem: SmemAllocator) -> Inbox:
    inbox = Inbox(smem.allocate_array(Float32, floats), smem.allocate_array(Int64))
    if mbarrier and cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(inbox.full, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(inbox.full, 4 * floats)
        cute.arch.mbarrier_init_fence()  # no bytes may be counted on an uninitialised barrier
    cute.arch.cluster_arrive_relaxed()  # this block is ready to receive
    return inbox


def send(summary: Summary, inbox: Inbox, slot: Int32, rank: Int32) -> None:
    """Store each float in the block with that rank, and count its bytes on that block's barrier."""
    for i, x in enumerate(summary):
        address = inbox.of_blocks + slot * len(summary) + i
        cute.arch.store_async_dsmem(address, x.bitcast(Int32), inbox.full, rank)


@cute.jit
def across_cluster(
    mine: Summary, inbox: Inbox, blocks: Constexpr[int], mbarrier: Constexpr[bool]
) -> Summary:
    thread, slot = cute.arch.thread_idx()[0], cute.arch.block_idx_in_cluster()
    cute.arch.cluster_wait()  # do not write to a block that is not ready
    if const_expr(mbarrier):
        if thread < blocks:
            send(mine, inbox, slot, thread)
        cute.arch.mbarrier_wait(inbox.full, 0)  # do not read a block's summary before it lands
    else:
        if thread < blocks:
            put(mine, cute.arch.map_dsmem_ptr(inbox.of_blocks, thread), slot)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()  # do not read a block's summary before it is written
    return across_lanes(get(type(mine), inbox.of_blocks, thread % blocks), blocks)


# Steps 1 to 5: a block, or a cluster, for each row.


class Matrices(NamedTuple):
    x: cute.Tensor
    weight: cute.Tensor | None
    bias: cute.Tensor | None
    out: cute.Tensor
    eps: Float32


def vector_of(row: cute.Tensor, j: Int32) -> cute.Tensor:
    return cute.local_tile(row, (VECTOR,), (j,))


def load(row: cute.Tensor, j: Int32) -> cute.Tensor:
    """Start to load vector j of a row, or its last vector if j is past the end."""
    packed = cute.make_rmem_tensor(VECTOR, BFloat16)
    cute.autovec_copy(vector_of(row, cutlass.min(j, cute.size(row) // VECTOR - 1)), packed)
    return packed


def widen(packed: cute.Tensor) -> Values:
    wide = packed.load().to(Float32)
    return [wide[i] for i in range(VECTOR)]


def store(rows: Matrices, row: Int32, j: Int32, packed: cute.Tensor, function: Function) -> None:
    """Make vector j of a row's output from the same vector of its input. Round once, at the end."""
    y = cute.make_rmem_tensor(VECTOR, Float32)
    for i, x in enumerate(widen(packed)):
        y[i] = function(x)
    if rows.weight is not None:
        y.store(y.load() * load(rows.weight, j).load().to(Float32))
    if rows.bias is not None:
        y.store(y.load() + load(rows.bias, j).load().to(Float32))
    rounded = cute.make_rmem_tensor(VECTOR, BFloat16)
    rounded.store(y.load().to(BFloat16))
    cute.autovec_copy(rounded, vector_of(rows.out[row, None], j))


@cute.jit
def summarise(
    mine: Summary, of: Constexpr[Callable], rows: Matrices, places: list, kept: list
) -> Summary:
    """Merge into `mine` those of a thread's loaded vectors that lie inside the row."""
    for i in cutlass.range_constexpr(len(kept)):
        if places[i] < rows.x.shape[1] // VECTOR:
            mine = mine.merge(of(widen(kept[i])))
    return mine


@cute.jit
def write(
    function: Constexpr[Function], rows: Matrices, row: Int32, places: list, kept: list
) -> None:
    """Store the outputs of the same vectors."""
    for i in cutlass.range_constexpr(len(kept)):
        if places[i] < rows.x.shape[1] // VECTOR:
            store(rows, row, places[i], kept[i], function)


@cute.jit
def load_batch(rows: Matrices, first: Int32, threads: Constexpr[int]) -> tuple[list, list]:
    """With predicates the loads start together. Without, ptxas delays some to save registers."""
    row = rows.x[cute.arch.block_idx()[0], None]
    places = [first + i * threads for i in range(BATCH)]
    batch = [cute.make_rmem_tensor(VECTOR, BFloat16) for _ in places]
    for i in cutlass.range_constexpr(BATCH):
        if places[i] < cute.size(row) // VECTOR:
            cute.autovec_copy(vector_of(row, places[i]), batch[i])
    return places, batch


@cute.jit
def reading_pass(
    mine: Summary, of: Constexpr[Callable], rows: Matrices, threads: Constexpr[int]
) -> Summary:
    """One pass over a row: the block's threads take its vectors in turn."""
    thread, vectors = cute.arch.thread_idx()[0], rows.x.shape[1] // VECTOR
    for first in cutlass.range(thread, vectors, BATCH * threads, unroll=1):
        mine = summarise(mine, of, rows, *load_batch(rows, first, threads))
    return mine


@cute.jit
def writing_pass(function: Constexpr[Function], rows: Matrices, threads: Constexpr[int]) -> None:
    thread, vectors = cute.arch.thread_idx()[0], rows.x.shape[1] // VECTOR
    for first in cutlass.range(thread, vectors, BATCH * threads, unroll=1):
        write(function, rows, cute.arch.block_idx()[0], *load_batch(rows, first, threads))


@cute.kernel
def three_passes(rows: Matrices) -> None:
    """Step 1: the softmax as it is defined, by one warp."""
    top = across_lanes(reading_pass(Max.empty(), Max.of, rows, 32), 32).top
    mine = reading_pass(Sum.empty(), lambda x: Sum(sum_of_exp(x, top)), rows, 32)
    function = Softmax(top, across_lanes(mine, 32).total).finish(rows.x.shape[1], rows.eps)
    writing_pass(function, rows, 32)


@cute.kernel
def two_passes(rows: Matrices, kind: Constexpr[type[Summary]], threads: Constexpr[int]) -> None:
    """Step 2, with one warp, and step 3, with several."""
    mine = reading_pass(kind.empty(), kind.of, rows, threads)
    function = across_block(mine, threads, SmemAllocator()).finish(rows.x.shape[1], rows.eps)
    writing_pass(function, rows, threads)


def make_shares(threads: int, blocks: int, vectors: int) -> cute.Layout:
    """(thread, rank, i) -> the place in the row of that thread's vector i."""
    return cute.make_layout((threads, blocks, vectors))


@cute.kernel
def one_pass(
    rows: Matrices,
    kind: Constexpr[type[Summary]],
    threads: Constexpr[int],
    blocks: Constexpr[int],
    vectors: Constexpr[int],
    mbarrier: Constexpr[bool],
) -> None:
    """Step 4, with one block, and step 5, with a cluster: the row waits in registers."""
    smem, shares = SmemAllocator(), make_shares(threads, blocks, vectors)
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    row, rank = block // blocks, block % blocks
    if const_expr(blocks > 1):
        inbox = open_inbox(blocks * len(kind._fields), mbarrier, smem)

    places = [shares((thread, rank, i)) for i in range(vectors)]
    kept = [load(rows.x[row, None], j) for j in places]
    mine = summarise(kind.empty(), kind.of, rows, places, kept)
    mine = across_block(mine, threads, smem)
    if const_expr(blocks > 1):
        mine = across_cluster(mine, inbox, blocks, mbarrier)
    write(mine.finish(rows.x.shape[1], rows.eps), rows, row, places, kept)


# Steps 6 and 7: note 07's GEMM, with a tile small enough that two blocks share an SM.

TILE_K, STAGES = 64, 3
SLAB = (TILE, TILE_K)  # of A or B, in one step
GEMM_THREADS = 256  # two warpgroups, with 64 rows each


def make_mma() -> cute.TiledMma:
    source, k_major = warpgroup.OperandSource.SMEM, OperandMajorMode.K
    wgmma = warpgroup.MmaF16BF16Op(BFloat16, Float32, (64, TILE, 16), source, k_major, k_major)
    return cute.make_tiled_mma(wgmma, (2, 1, 1))


def make_smem_layout(shape: tuple[int, ...]) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


class Tma(NamedTuple):
    atom: cute.CopyAtom
    coords: cute.Tensor

    def partition(self, s: cute.Tensor, box: tuple[int, int], where: cute.Coord) -> tuple:
        g = cute.local_tile(self.coords, box, where)
        s, g = cute.group_modes(s, 0, 2), cute.group_modes(g, 0, 2)
        return (self.atom, *cpasync.tma_partition(self.atom, 0, cute.make_layout(1), s, g))


@cute.jit
def load_stage(step: Int32, full: cute.Pointer, operands: tuple) -> None:
    """Start to fill a stage. A whole warp calls this: a TMA copy elects its own lane."""
    stage = step % STAGES
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full + stage, 2 * TILE * TILE_K * 2)
    for atom, tXsX, tXgX in operands:
        cute.copy(atom, tXgX[None, step], tXsX[None, stage], tma_bar_ptr=full + stage)


def by_rows(acc: cute.Tensor) -> cute.Tensor:
    """A thread's accumulators as (ROW, COLUMN). It has two rows, and shares each with three
    lanes."""
    columns = (2, cute.size(acc) // 4)
    return cute.make_tensor(acc.iterator, cute.make_layout((2, columns), stride=(2, (1, 4))))


@cute.jit
def start_from(residual: cute.Tensor, tCgR: cute.Tensor, tCcD: cute.Tensor) -> cute.TensorSSA:
    """A thread's share of a tile of the residual, with zeros past the edges."""
    source = cute.logical_divide(tCgR, cute.make_layout(2))
    pairs = cute.make_rmem_tensor((2, cute.size(tCgR) // 2), BFloat16)
    pairs.fill(0)
    for i in cutlass.range_constexpr(cute.size(tCgR) // 2):
        if cute.elem_less(tCcD[2 * i], residual.shape):
            cute.autovec_copy(source[None, i], pairs[None, i])
    return pairs.load().to(Float32)


@cute.kernel
def linear(
    a: Tma,
    b: Tma,
    d: Tma,
    residual: cute.Tensor | None,
    squares: Any,  # a tensor, (tiles along a row, M), or None in step 6
    eps: Float32,
) -> None:
    """The first product adds the residual. In step 7 it also writes `squares`, which the second
    reads."""
    first, fused = residual is not None, squares is not None
    smem, ring = SmemAllocator(), make_smem_layout((*SLAB, STAGES))
    # The swizzle repeats every 1024 bytes of address. The output leaves through A's memory.
    sA = smem.allocate_tensor(BFloat16, ring.outer, 1024, swizzle=ring.inner)
    sB = smem.allocate_tensor(BFloat16, ring.outer, 1024, swizzle=ring.inner)
    sD = cute.make_tensor(sA.iterator, make_smem_layout((TILE, TILE)).outer)
    full = smem.allocate_array(Int64, STAGES)
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp_index = cute.arch.make_warp_uniform(thread // 32)
    m, n = d.coords.shape
    tiles_n, steps = cute.ceil_div(n, TILE), cute.ceil_div(n, TILE_K)
    tile_m, tile_n = block // tiles_n, block % tiles_n  # neighbours share A

    operands = a.partition(sA, SLAB, (tile_m, None)), b.partition(sB, SLAB, (tile_n, None))
    if thread == 0:
        for stage in cutlass.range_constexpr(STAGES):
            cute.arch.mbarrier_init(full + stage, 1)
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.sync_threads()  # nor may a thread wait on one
    if warp_index == 0:
        for step in cutlass.range(cutlass.min(STAGES, steps), unroll=1):
            load_stage(step, full, operands)

    # While the first stages land, read what the epilogue needs.
    mma = make_mma()
    acc = cute.make_rmem_tensor(mma.partition_shape_C((TILE, TILE)), Float32)
    values, thread_mma = by_rows(acc), mma.get_slice(thread)
    cD = cute.local_tile(cute.make_identity_tensor((m, n)), (TILE, TILE), (tile_m, tile_n))
    tCcD = thread_mma.partition_C(cD)
    rows, partial = (tCcD[0][0], tCcD[2][0]), cute.make_rmem_tensor(2, Float32)
    acc.fill(0.0)
    partial.fill(0.0)
    if const_expr(first):  # the sum starts from the residual
        tCgR = thread_mma.partition_C(cute.local_tile(residual, (TILE, TILE), (tile_m, tile_n)))
        acc.store(start_from(residual, tCgR, tCcD).reshape(acc.shape))
    elif const_expr(fused):  # a row's four lanes take its partial sums in turn
        for tile in range(thread % 4, tiles_n, 4):
            for r in cutlass.range_constexpr(2):
                partial[r] += squares[tile, cutlass.min(rows[r], m - 1)]

    group_mma = mma.get_slice(warp_index // 4 * 128)
    tCrA = mma.make_fragment_A(group_mma.partition_A(sA))  # descriptors
    tCrB = mma.make_fragment_B(group_mma.partition_B(sB))
    mma.set(warpgroup.Field.ACCUMULATE, True)
    for step in cutlass.range(steps, unroll=1):
        stage = step % STAGES
        # Do not read a stage before it lands.
        cute.arch.mbarrier_wait(full + stage, step // STAGES % 2)
        warpgroup.fence()  # wgmma must not overtake ordinary writes to acc
        cute.gemm(mma, acc, tCrA[None, None, None, stage], tCrB[None, None, None, stage], acc)
        warpgroup.commit_group()
        warpgroup.wait_group(0)  # this warp has finished reading the stage, and writing acc
        cute.arch.sync_threads()  # so have the others: TMA, or the output, may overwrite the stage
        if warp_index == 0 and step + STAGES < steps:
            load_stage(step + STAGES, full, operands)

    for r in cutlass.range_constexpr(2):
        if const_expr(fused and first):  # columns past the edge hold zeros, which add nothing
            mine = RmsNorm.of([values[r, i] for i in range(cute.size(values, mode=[1]))])
            of_tile = across_lanes(mine, 4)
            if thread % 4 == 0 and rows[r] < m:
                squares[tile_n, rows[r]] = of_tile.squares
        elif const_expr(fused):
            function = across_lanes(RmsNorm(partial[r]), 4).finish(n, eps)
            values[r, None].store(function(values[r, None].load()))

    rounded = cute.make_rmem_tensor(acc.shape, BFloat16)
    rounded.store(acc.load().to(BFloat16))
    stmatrix = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), BFloat16)
    r2s = cute.make_tiled_copy_C(stmatrix, make_mma())
    cute.copy(r2s, r2s.retile(rounded), r2s.get_slice(thread).partition_D(sD))
    # TMA must not read what sD held before this thread's writes, nor before any other thread's.
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_threads()
    if warp_index == 0:
        cute.copy(*d.partition(sD, (TILE, TILE), (tile_m, tile_n)))
        cute.arch.cp_async_bulk_commit_group()
        # The block must not give up its shared memory while TMA reads it.
        cute.arch.cp_async_bulk_wait_group(0, read=True)


def make_tma(op: cpasync.TmaCopyOp, matrix: cute.Tensor, box: tuple[int, int]) -> Tma:
    atom, coords = cpasync.make_tiled_tma_atom(op, matrix, make_smem_layout(box), box)
    return Tma(atom, coords)


@cute.jit
def launch_linear(
    a: cute.Tensor,
    b: cute.Tensor,
    d: cute.Tensor,
    residual: cute.Tensor | None,
    squares: cute.Tensor | None,
    eps: Float32,
    stream: cuda.CUstream,
) -> None:
    g2s, s2g = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    maps = make_tma(g2s, a, SLAB), make_tma(g2s, b, SLAB), make_tma(s2g, d, (TILE, TILE))
    tiles = cute.size(cute.ceil_div(d.shape, (TILE, TILE)))
    linear(*maps, residual, squares, eps).launch(grid=tiles, block=GEMM_THREADS, stream=stream)


@cute.jit
def launch(
    x: cute.Tensor,
    weight: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.Tensor,
    residual: cute.Tensor | None,
    w1: cute.Tensor | None,
    w2: cute.Tensor | None,
    hidden: cute.Tensor | None,
    normalised: cute.Tensor | None,
    squares: cute.Tensor | None,
    eps: Float32,
    summary: Constexpr[str],
    step: Constexpr[int],
    threads: Constexpr[int],
    blocks: Constexpr[int],
    vectors: Constexpr[int],
    mbarrier: Constexpr[bool],
    stream: cuda.CUstream,
) -> None:
    rows, kind, m = Matrices(x, weight, bias, out, eps), SUMMARIES[summary], x.shape[0]
    if const_expr(step == 1):
        three_passes(rows).launch(grid=m, block=32, stream=stream)
    elif const_expr(step <= 3):
        two_passes(rows, kind, threads).launch(grid=m, block=threads, stream=stream)
    elif const_expr(step <= 5):
        cluster = (blocks, 1, 1) if const_expr(blocks > 1) else None
        one_pass(rows, kind, threads, blocks, vectors, mbarrier).launch(
            grid=m * blocks, block=threads, cluster=cluster, stream=stream
        )
    elif const_expr(step == 6):
        between = Matrices(hidden, None, None, normalised, eps)
        launch_linear(x, w1, hidden, residual, None, eps, stream)
        one_pass(between, kind, threads, 1, vectors, mbarrier).launch(
            grid=m, block=threads, stream=stream
        )
        launch_linear(normalised, w2, out, None, None, eps, stream)
    else:
        launch_linear(x, w1, hidden, residual, squares, eps, stream)
        launch_linear(hidden, w2, out, None, squares, eps, stream)


def predict(spec: lab.Spec[Rows]) -> dict[str, float | str]:
    """What a step asks of memory, and how it shares a row."""
    case, step = spec.case, spec["step"]
    matrix = case.m * case.n * case.dtype.itemsize
    if isinstance(case, Chain):
        between = case.m * case.tiles_n * 4 if case.fused else matrix
        return {
            "tiles along a row": case.tiles_n,
            "bytes read and written for the norm": 2 * between,
        }
    threads, blocks = spec["threads"], spec["blocks"]
    passes = {1: 3, 2: 2, 3: 2}.get(step, 1)
    rounds = sum(len(distances(lanes)) for lanes in (32, threads // 32, blocks))
    return {
        "threads that share a row": f"{blocks} × {threads}",
        "rounds of shuffles": rounds * (2 if step == 1 else 1),
        "bytes of x and out": case.floor_bytes,
        "bytes loaded from x and stored": (passes + 1) * matrix,
    }


KERNEL = lab.Dsl(NOTE, launch, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
