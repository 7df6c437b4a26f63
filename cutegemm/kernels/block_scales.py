"""Block scales, which travel through the ring beside their operands."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm
from cutlass.memory import SmemAllocator

from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Work
from cutegemm.planning.signature import SCALE_BLOCK
from cutegemm.planning.spec import KernelSpec


def allocate_scales(spec: KernelSpec, shared: SmemAllocator) -> tuple[cute.Tensor, ...]:
    """A's and B's (SCALE, K_BLOCK, STAGE), if there are any."""
    if not spec.signature.block_scaled:
        return ()
    config, tensors = spec.config, []
    blocks = config.tile_k // SCALE_BLOCK
    for rows, each in zip((config.tile_m, config.tile_n), spec.scale_rows, strict=True):
        count = rows // each
        pitch = count + count % 2  # a thread reads its two columns' scales at once
        memory = shared.allocate_array(Float32, pitch * blocks * config.stages, byte_alignment=8)
        shape, stride = (count, blocks, config.stages), (1, pitch, pitch * blocks)
        tensors.append(cute.make_tensor(memory, cute.make_layout(shape, stride=stride)))
    return tuple(tensors)


@dataclass(frozen=True)
class ScaleLoader:
    """One of two more producer warps, with the methods of `Loader`.

    They copy scale by scale with cp.async, since TMA would need one memory order and rows in fours.
    Each takes every other step: beside busy consumers, one cannot keep up with the smaller tiles.
    """

    spec: KernelSpec
    ring: Ring
    parity: Int32  # of the positions that this one fills
    mScales: tuple[cute.Tensor, ...]  # (ROW or block of rows, K_BLOCK, INNER_BATCH, OUTER_BATCH)
    sScales: tuple[cute.Tensor, ...]

    def prefetch(self, work: Work, steps: tuple) -> None:
        pass

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        lanes = tuple(self._lane(operand, work) for operand in (0, 1))
        for step in cutlass.range(
            Int32(position + Uint32(self.parity)) & 1, work.steps, 2, unroll=1
        ):
            stage = self.ring.wait_empty(position + step)
            for operand in cutlass.range_constexpr(2):
                self._load(operand, *lanes[operand], work.k_tile(step), stage)
            self.ring.publish_copies(position + step)

    def _lane(self, operand: int, work: Work) -> tuple[cute.Pointer, Int32]:
        """This lane's first scale in a tile, and how many there are from it to the edge."""
        mScale, rows = self.mScales[operand], self.spec.scale_rows[operand]
        row = Uint32((work.top, work.left)[operand] + cute.arch.lane_idx() * rows)
        first = Int32(row // (SCALE_BLOCK if rows > 1 else 1))
        room = cute.size(self.sScales[operand], mode=[0]) - cute.arch.lane_idx()
        start = mScale.iterator + cute.crd2idx((first, 0, *work.batch), mScale.layout)
        return _settled(start), cutlass.min(mScale.shape[0] - first, room)

    @cute.jit
    def _load(
        self,
        operand: cutlass.Constexpr,
        start: cute.Pointer,
        inside: Int32,
        k_tile: Int32,
        stage: Int32,
    ) -> None:
        """Rows past the edge keep stale scales, since their sums are never stored."""
        mScale, sScale = self.mScales[operand], self.sScales[operand][None, None, stage]
        count, blocks = sScale.shape
        for block in cutlass.range_constexpr(blocks):
            last = mScale.shape[1] - 1  # a block of zeros beyond it needs a finite scale too
            source = start + cutlass.min(k_tile * blocks + block, last) * mScale.stride[1]
            target = sScale[None, block].iterator + cute.arch.lane_idx()
            if count <= 32 or mScale.stride[0] == 1:
                _copy(source, target, inside, count)
            else:
                for i in cutlass.range(0, inside, 32, unroll=1):
                    _copy(source, target + i, Int32(1), 1)
                    source += 32 * mScale.stride[0]


def _copy(source: cute.Pointer, target: cute.Pointer, inside: Int32, count: int) -> None:
    """Every 32nd of `count` scales, if it is among the first `inside`.

    With constant offsets, no copy waits for the one before to read its address. They are one
    statement, or the compiler would work the addresses out again for each.
    """
    copies = (
        f"setp.gt.s32 p, $2, {i}; @p cp.async.ca.shared.global [$1 + {4 * i}], [$0 + {4 * i}], 4;"
        for i in range(0, count, 32)
    )
    inputs = [each.ir_value() for each in (source.toint(), target.toint(), inside)]
    code = "\n".join(["{ .reg .pred p;", *copies, "}"])
    llvm.inline_asm(None, inputs, code, "l,r,r,~{memory}", has_side_effects=True)


def _settled(pointer: cute.Pointer) -> cute.Pointer:
    """Hides how an address was made, so that it is kept and not made again in every step."""
    inputs = [pointer.toint().ir_value()]
    same = llvm.inline_asm(
        Int64.mlir_type, inputs, "mov.b64 $0, $1;", "=l,l", has_side_effects=True
    )
    return cute.make_ptr(Float32, Int64(same), cute.AddressSpace.gmem)
