"""out = X Wᵀ for a few rows of X, where W has 4-bit codes and a scale for each 128 of a row."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import functools
from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Uint8, Uint32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator
from four_bit_case import CODE_WORDS, GROUP, ORDERS, ROWS, SLAB_WORDS, ZERO, Layer
from four_bit_weights import NOTE, stage_bytes

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Integers
from cutegemm.lab.threads import ThreadMap
from cutegemm.lab.traffic import phase_wavefronts

TILE_W = (ROWS, GROUP)
MASK, MAGIC = 0x000F000F, 0x43004300  # 128, whose last bit is worth 1
BIAS = MAGIC | ZERO * 0x00010001  # 136


def make_mma(step: int, tokens: int) -> cute.TiledMma:
    """The kernel computes outᵀ = W Xᵀ, so that W is operand A and the tokens are wgmma's N."""
    source = warpgroup.OperandSource.RMEM if step >= 3 else warpgroup.OperandSource.SMEM
    majors = OperandMajorMode.K, OperandMajorMode.K
    return cute.make_tiled_mma(
        warpgroup.MmaF16BF16Op(BFloat16, Float32, (ROWS, tokens, 16), source, *majors)
    )


def make_smem_layout(shape: tuple[int, ...]) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def allocate(smem: SmemAllocator, *shape: int) -> cute.Tensor:
    layout = make_smem_layout(shape)  # whose swizzle repeats every 1024 bytes of address
    return smem.allocate_tensor(BFloat16, layout.outer, 1024, swizzle=layout.inner)


class Shared(NamedTuple):
    unpacked: cute.Tensor  # (ROW, COLUMN, CONSUMER) in step 2, and otherwise None
    x: cute.Tensor  # (TOKEN, COLUMN, STAGE)
    w: cute.Tensor  # (WORD, CONSUMER, STAGE), or in step 1 (ROW, COLUMN, CONSUMER, STAGE)
    full: cute.Pointer
    empty: cute.Pointer


class Tiles(NamedTuple):
    """The tiles of a bf16 matrix, for TMA, which loads zeros past the last row."""

    tma: cute.CopyAtom
    coords: cute.Tensor

    def load(self, s: cute.Tensor, full: cute.Pointer, tile: Int32, group: Int32) -> None:
        """A whole warp calls this: a tiled TMA copy elects its own lane."""
        g = cute.local_tile(self.coords, cute.product_each(s.shape), (tile, group))
        s, g = cute.group_modes(s, 0, 2), cute.group_modes(g, 0, 2)
        tXsX, tXgX = cpasync.tma_partition(self.tma, 0, cute.make_layout(1), s, g)
        cute.copy(self.tma, tXgX, tXsX, tma_bar_ptr=full)


# From here on, a pair is two bf16 numbers in one register, and a slab is a tensor of its words:
# the codes, in the order that four_bit_case.py decides, and then the scales.


def ptx(instruction: str, *inputs: Int32 | Float32) -> Int32:
    """The result of one instruction on these inputs."""
    text = f"{instruction} {{$w0}}, {', '.join(f'{{$r{i}}}' for i in range(len(inputs)))};"
    return cute.arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[*inputs])


def spread(scales: Int32, half: int) -> Int32:
    """The scale of the first (half = 0) or the second row in a word of scales, twice."""
    return Int32(cute.arch.prmt(scales, 0, 0x3232 if half else 0x1010))


def convert(codes: Int32, scale: Int32) -> Int32:
    """The plain conversion: the pair of weights whose codes are the low byte of `codes`."""
    first, second = Float32((codes & 15) - ZERO), Float32((codes >> 4 & 15) - ZERO)
    return ptx("mul.bf16x2", ptx("cvt.rn.bf16x2.f32", second, first), scale)


def splice(codes: Int32, scale: Int32) -> Int32:
    """The bit trick: the pair of weights whose codes are the low nibbles of `codes`' halves."""
    biased = cute.arch.lop3(codes, Int32(MASK), Int32(MAGIC), 0xEA)  # (codes & MASK) | MAGIC
    bias = ptx("mov.b32", Int32(BIAS))  # arithmetic on pairs takes registers only
    return ptx("mul.bf16x2", ptx("sub.bf16x2", biased, bias), scale)


def unpack_to_shared(slab: cute.Tensor, sW: cute.Tensor, thread: Int32) -> None:
    """Step 2: a warpgroup writes a slab out in bf16. A thread turns a word into 16 bytes, eight
    times."""
    eights = cute.zipped_divide(sW, (1, 8))
    for i in range(8):
        word = slab[thread + 128 * i]
        scale = spread(slab[CODE_WORDS + thread // 16 + i // 2 * 8], i % 2)
        pairs = cute.make_rmem_tensor(4, Int32)
        for j in range(4):
            pairs[j] = convert(word >> 8 * j, scale)
        target = cute.coalesce(eights[None, (thread // 16 + 8 * i, thread % 16)])
        cute.autovec_copy(cute.recast_tensor(pairs, BFloat16), target)


def unpack_rows(slab: cute.Tensor, pairs: cute.Tensor, thread: Int32, mma: cute.TiledMma) -> None:
    """Step 3: a thread picks the bytes of its own fragment out of the rows."""
    tCcW = mma.get_slice(thread).partition_A(cute.make_identity_tensor(TILE_W))
    as_bytes, scales = cute.recast_tensor(slab, Uint8), slab[CODE_WORDS + thread // 4]
    for i in range(32):
        row, column = tCcW[2 * i]
        byte = Int32(as_bytes[row * (GROUP // 2) + column // 2])
        pairs[i] = convert(byte, spread(scales, i % 2))


def unpack_vectors(slab: cute.Tensor, pairs: cute.Tensor, thread: Int32, step: int) -> None:
    """Steps 4 and 5: a thread's codes are two vectors of four words, and a word is one wgmma's."""
    vectors, words = cute.zipped_divide(slab, (4,)), cute.make_rmem_tensor((4, 2), Int32)
    for vector in range(2):
        cute.autovec_copy(vectors[(None,), 128 * vector + thread], words[None, vector])
    scales = slab[CODE_WORDS + thread // 4]
    both = spread(scales, 0), spread(scales, 1)
    for i in range(32):
        word, scale = words[i // 4], both[i % 2]
        if step == 4:
            pairs[i] = convert(word >> i % 4 * 8, scale)
        else:
            pairs[i] = splice(word >> i % 4 * 4, scale)


def multiply(mma: cute.TiledMma, a: cute.Tensor, b: cute.Tensor, acc: cute.Tensor) -> None:
    """acc += a bᵀ, as one group of wgmmas that has finished on return."""
    mma.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()  # wgmma must not overtake ordinary writes to acc, or to a
    for k in range(GROUP // 16):
        cute.gemm(mma, acc, a[None, None, k], b[None, None, k], acc)
    warpgroup.commit_group()
    warpgroup.wait_group(0)  # do not touch acc, or the operands, while a wgmma uses them


def ring(group: Int32, stages: int) -> tuple[Int32, Int32]:
    """A group's stage, and the parity of its lap."""
    return Int32(Uint32(group) % stages), Int32(Uint32(group) // stages % 2)


@cute.jit
def produce(smem: Shared, x: Tiles, w: Any, groups: Int32) -> None:
    """One warp fills each stage with a tile of X and a slab for each consumer. `w` is the
    tensor of slabs, or in step 1 `Tiles`."""
    consumers, stages = map(cute.size, smem.w.shape[-2:])
    size = sum(cute.size(s) * s.element_type.width // 8 for s in (smem.x, smem.w)) // stages
    block, tile, _ = cute.arch.block_idx()
    for group in cutlass.range(groups, unroll=1):
        stage, parity = ring(group, stages)
        # Do not overwrite a stage that a consumer is still reading.
        cute.arch.mbarrier_wait(smem.empty + stage, parity ^ 1)
        full = smem.full + stage
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size)
        for consumer in cutlass.range_constexpr(consumers):
            band = block * consumers + consumer
            if const_expr(isinstance(w, Tiles)):
                w.load(smem.w[None, None, consumer, stage], full, band, group)
            else:  # a slab is contiguous, so its copy needs no tensor map
                bulk = cute.make_copy_atom(
                    cpasync.CopyBulkG2SOp(), Int32, num_bits_per_copy=32 * SLAB_WORDS
                )
                slab = smem.w[None, consumer, stage]
                with cute.arch.elect_one():
                    cute.copy(bulk, w[band, group, None], slab, mbar_ptr=full)
        x.load(smem.x[None, None, stage], full, tile, group)


@cute.jit
def consume(
    smem: Shared, out: cute.Tensor, groups: Int32, consumer: Int32, step: Constexpr[int]
) -> None:
    """One warpgroup takes a band of 64 rows of W through all its groups."""
    consumers, stages = map(cute.size, smem.w.shape[-2:])
    thread, tokens = cute.arch.thread_idx()[0] % 128, cute.size(smem.x, mode=[0])
    mma = make_mma(step, tokens)
    group_mma = mma.get_slice(0)
    tCrX = mma.make_fragment_B(group_mma.partition_B(smem.x))  # descriptors
    tCrC = cute.make_rmem_tensor(mma.partition_shape_C((ROWS, tokens)), Float32)
    tCrC.fill(0.0)

    for group in cutlass.range(groups, unroll=1):
        stage, parity = ring(group, stages)
        cute.arch.mbarrier_wait(smem.full + stage, parity)  # do not read a stage before it lands
        if const_expr(step == 1):
            tCrW = mma.make_fragment_A(group_mma.partition_A(smem.w[None, None, consumer, stage]))
        elif const_expr(step == 2):
            sW = smem.unpacked[None, None, consumer]
            # Do not overwrite what another warp's wgmma is still reading.
            cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
            unpack_to_shared(smem.w[None, consumer, stage], sW, thread)
            # wgmma must not read what was there before this thread's writes, nor any other's.
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
            tCrW = mma.make_fragment_A(group_mma.partition_A(sW))
        else:
            tCrW = cute.make_rmem_tensor(mma.partition_shape_A(TILE_W), BFloat16)
            pairs = cute.recast_tensor(tCrW, Int32)  # ((1, 2, 2), 1, 8)
            if const_expr(step == 3):
                unpack_rows(smem.w[None, consumer, stage], pairs, thread, mma)
            else:
                unpack_vectors(smem.w[None, consumer, stage], pairs, thread, step)
        multiply(make_mma(step, tokens), tCrW, tCrX[None, None, None, stage], tCrC)
        cute.arch.sync_warp()  # do not release a stage whose codes another lane is still reading
        if thread % 32 == 0:
            cute.arch.mbarrier_arrive(smem.empty + stage)

    # The accumulator is a tile of outᵀ.
    tCcC = mma.get_slice(thread).partition_C(cute.make_identity_tensor((ROWS, tokens)))
    block, tile, _ = cute.arch.block_idx()
    for i in cutlass.range_constexpr(cute.size(tCrC)):
        row, token = (block * consumers + consumer) * ROWS + tCcC[i][0], tile * tokens + tCcC[i][1]
        if token < out.shape[0] and row < out.shape[1]:
            out[token, row] = BFloat16(tCrC[i])


@cute.kernel
def layer(
    x: Tiles,
    w: Tiles | cute.Tensor,
    out: cute.Tensor,
    step: Constexpr[int],
    tokens: Constexpr[int],
    stages: Constexpr[int],
    consumers: Constexpr[int],
) -> None:
    allocator = SmemAllocator()
    unpacked = allocate(allocator, *TILE_W, consumers) if const_expr(step == 2) else None
    sX = allocate(allocator, tokens, GROUP, stages)
    if const_expr(step == 1):
        sW = allocate(allocator, *TILE_W, consumers, stages)
    else:
        sW = allocator.allocate_tensor(Int32, cute.make_layout((SLAB_WORDS, consumers, stages)), 16)
    smem = Shared(unpacked, sX, sW, *[allocator.allocate_array(Int64, stages) for _ in range(2)])
    thread, _, _ = cute.arch.thread_idx()
    warp_index = cute.arch.make_warp_uniform(thread // 32)
    groups = x.coords.shape[1] // GROUP

    if thread == 0:
        for stage in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(smem.full + stage, 1)
            cute.arch.mbarrier_init(smem.empty + stage, 4 * consumers)  # reading warps
        cute.arch.mbarrier_init_fence()  # TMA must not count bytes on an uninitialised barrier
    cute.arch.sync_threads()  # nor may a thread use one

    if warp_index < 4 * consumers:
        consume(smem, out, groups, warp_index // 4, step)
    else:
        produce(smem, x, w, groups)


def make_tiles(matrix: cute.Tensor, tile: tuple[int, int]) -> Tiles:
    op = cpasync.CopyBulkTensorTileG2SOp()
    tma, coords = cpasync.make_tiled_tma_atom(op, matrix, make_smem_layout(tile), tile)
    return Tiles(tma, coords)


@cute.jit
def launch(
    x: cute.Tensor,
    w: cute.Tensor,
    out: cute.Tensor,
    step: Constexpr[int],
    tokens: Constexpr[int],
    stages: Constexpr[int],
    consumers: Constexpr[int],
    stream: cuda.CUstream,
) -> None:
    weights = make_tiles(w, TILE_W) if const_expr(step == 1) else w
    grid = cute.ceil_div(out.shape[1], ROWS * consumers), cute.ceil_div(out.shape[0], tokens), 1
    layer(make_tiles(x, (tokens, GROUP)), weights, out, step, tokens, stages, consumers).launch(
        grid=grid, block=128 * consumers + 32, stream=stream
    )


TMA_BYTES = "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum"  # delivered, says ncu
LOADS = "a warp's loads of a slab's codes"


@functools.cache
def operand_a() -> ThreadMap:
    """Who holds which weight of one wgmma's 64 × 16. The number of tokens does not change it."""
    return capture(lambda: {"mma": make_mma(step=5, tokens=16)})["mma"].a


def nibbles(order: str) -> Integers:
    """`nibbles[thread, value]` is where a slab keeps that value's code, over all eight wgmmas."""
    rows, columns = np.moveaxis(operand_a().coords, 2, 0)
    return np.hstack([ORDERS[order](rows, columns + k) for k in range(0, GROUP, 16)])


def predict(spec: lab.Spec[Layer]) -> dict[str, float | str]:
    """The bytes that a case moves, and what the order of its codes costs in shared memory."""
    case, groups = spec.case, spec.case.k // GROUP
    blocks = -(-case.n // (ROWS * spec["consumers"])) * -(-case.m // spec["tokens"])
    prediction: dict[str, float | str] = {
        "bytes of W": case.weight_bytes,
        "bytes of X and the output": case.floor_bytes - case.weight_bytes,
        "FLOP a byte": case.flops / case.floor_bytes,
        "blocks": blocks,
        TMA_BYTES: blocks * groups * stage_bytes(spec),
    }
    if case.order and spec["step"] >= 3:
        width, lanes = (1, 32) if spec["step"] == 3 else (16, 8)  # a load's bytes; a phase's lanes
        addresses = np.sort(nibbles(case.order)[:32])[:, :: 2 * width] // 2  # (LANE, LOAD)
        ways = list(map(phase_wavefronts, addresses.T.reshape(-1, lanes)))
        prediction[LOADS] = f"{addresses.shape[1]} of {width} B a lane, in {sum(ways)} wavefronts"
        warps = blocks * 4 * spec["consumers"]
        prediction[lab.SHARED_LOAD_CONFLICTS] = warps * groups * (sum(ways) - len(ways))
    return prediction


KERNEL = lab.Dsl(NOTE, launch, predict=predict, dynamic=True)

if __name__ == "__main__":
    lab.main(KERNEL)
