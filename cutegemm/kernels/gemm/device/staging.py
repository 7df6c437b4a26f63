"""Buffers through which results leave by TMA, and the terms' tiles (c, for short) arrive.

Every warp has its own, each of 16 lines of the output. Usually they are the warp's 16 rows, and it
works alone. But if the output's major mode is M, as with swapped operands, 16 rows make a line of
only 32 bytes. Then a consumer's four warps transpose a chunk of 64 rows together, and each stores
16 of its columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from cutegemm.kernels.gemm.device.arguments import Tensors
from cutegemm.kernels.gemm.device.chunks import Chunk, Chunks, as_index
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import WARP_ROWS
from cutegemm.kernels.parts.memory import DTYPES
from cutegemm.kernels.parts.named_barriers import sync_consumer
from cutegemm.kernels.parts.schedule import EVICT_FIRST
from cutegemm.kernels.parts.scheduler import Work
from cutegemm.kernels.parts.tma import Boxes, Origin, Panels, Slot, TensorMap


def _transposes(spec: KernelSpec) -> bool:
    return spec.signature.out_major == "m"


def _panels(spec: KernelSpec) -> Panels:
    """Lay out one warp's buffers. Those 48 wide have no swizzle, which costs stmatrix little."""
    box = (spec.chunk_n, WARP_ROWS) if _transposes(spec) else (WARP_ROWS, spec.chunk_n)
    dtype = DTYPES[spec.signature.out_dtype]
    return Panels(dtype, (*box, spec.chunk_buffers), int(not _transposes(spec)), spec.chunk_n)


class StagingMaps(NamedTuple):
    outs: tuple[TensorMap, ...]
    ends: tuple[TensorMap, ...]  # with many widths: a box of what a tile has beyond its whole ones
    c: tuple[TensorMap, ...]

    @staticmethod
    def of(spec: KernelSpec, tensors: Tensors, width: Int32 | None) -> "StagingMaps":
        panels, loads = _panels(spec), zip(spec.signature.tensor_loads, tensors.loads, strict=True)
        c = tuple(TensorMap.of(x, panels, WARP_ROWS) for load, x in loads if load.extent == "tile")
        windowed = spec.signature.groups == "m"
        outs = tuple(TensorMap.of(mOut, panels, WARP_ROWS, windowed) for mOut in tensors.outs)
        ends: tuple[TensorMap, ...] = ()
        if width is not None:
            rest = (width - 1) % panels.shape[1] + 1
            lines, length = (rest, None) if _transposes(spec) else (WARP_ROWS, rest)
            ends = tuple(TensorMap.of(mOut, panels, lines, length=length) for mOut in tensors.outs)
        return StagingMaps(outs, ends, c)


@dataclass(frozen=True)
class Staging:
    """One warp's staging buffers. All the warps that share a chunk make the same calls."""

    spec: KernelSpec
    chunks: Chunks
    width: Int32 | int
    sChunk: cute.Tensor  # (16, CHUNK_N, BUFFER): where this warp's results go
    barriers: cute.Pointer  # (STAGED_CHUNK, WARP) of the consumer: that chunk of c has landed
    outs: tuple[Boxes, ...]
    ends: cutlass.Constexpr[tuple[TensorMap, ...]]
    c: tuple[Boxes, ...]

    @staticmethod
    def create(
        chunks: Chunks, width: Int32 | int, shared: SmemAllocator, maps: StagingMaps, policy: Int64
    ) -> "Staging":
        spec, panels, index = chunks.spec, _panels(chunks.spec), chunks.warp_index
        warps, buffers = 4 * spec.config.consumers, spec.chunk_buffers
        memory = shared.allocate_array(panels.dtype, warps * panels.size, byte_alignment=1024)
        own, consumers = (
            memory + cute.assume(first * panels.size, divby=panels.size)
            for first in (index, index // 4 * 4)
        )
        sChunk = panels.at(own)
        if _transposes(spec):
            shape = spec.chunk_n, (WARP_ROWS, 4), buffers
            stride = 1, (spec.chunk_n, panels.size), panels.buffer_size
            whole = cute.make_tensor(
                panels.at(consumers).iterator, cute.make_layout(shape, stride=stride)
            )
            sChunk = cute.local_tile(whole, chunks.shape, (index % 4, 0, None))
        barriers = shared.allocate_array(Int64, warps * buffers) + index // 4 * (4 * buffers)
        outs = tuple(each.boxes(panels, own, WARP_ROWS, policy) for each in maps.outs)
        c = tuple(each.boxes(panels, own, WARP_ROWS, Int64(EVICT_FIRST)) for each in maps.c)
        return Staging(spec, chunks, width, sChunk, barriers, outs, maps.ends, c)

    def initialise(self) -> None:
        if self.c:
            with cute.arch.elect_one():
                for chunk in range(self.spec.staged_chunks):
                    cute.arch.mbarrier_init(self._barrier(chunk), 1)

    def has(self, chunk: Chunk) -> cutlass.Boolean | bool:
        """Whether the tile is wide enough for any of the chunk."""
        column = self.chunks.corner(chunk)[1]
        return self._surely_has(column + 1) or column < self.width

    def store(self, values: cute.Tensor, work: Work, chunk: Chunk, output: int = 0) -> None:
        buffer = self._buffer(chunk, output)
        copy = self._copy(warp.StMatrix8x8x16bOp)
        lane = copy.get_slice(cute.arch.lane_idx())
        cute.copy(copy, lane.retile(values), lane.partition_D(self.sChunk[None, None, buffer]))
        cute.arch.fence_view_async_shared()  # TMA would not otherwise see this lane's writes
        self._sync()  # the chunk does not leave before every lane has written its part
        origin = self._origin(work, chunk)
        with cute.arch.elect_one():
            if self._surely_has(self.chunks.corner(chunk)[1] + self.spec.chunk_n):
                self.outs[output].store(Slot(buffer), origin)
            else:
                self._store_within(work.left + self.width, output, Slot(buffer), origin)
        cute.arch.cp_async_bulk_commit_group()

    def skip(self, chunk: Chunk, done: Int32) -> None:
        """Stand in for a chunk's `read_c` and stores, so that the waits count the same."""
        if self.c:  # PTX allows no arrival on a barrier until a wait has seen its last phase end
            cute.arch.mbarrier_wait(self._barrier(chunk), self._phase(chunk, done))
        for _ in self.outs:
            cute.arch.cp_async_bulk_commit_group()

    def wait_for_stores(self, pending: int) -> None:
        """Keeps a buffer from being overwritten while TMA still reads its last chunk."""
        cute.arch.cp_async_bulk_wait_group(pending, read=True)
        self._sync()  # only the lane that issued the stores has waited for them

    def load_c(self, work: Work, chunk: int) -> None:
        barrier = self._barrier(chunk)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, self.spec.chunk_bytes * len(self.c))
            for slot, boxes in enumerate(self.c):
                boxes.load(self._origin(work, chunk), Slot(self._buffer(chunk, slot)), barrier)

    def skip_c(self, chunk: int) -> None:
        """Stand in for a `load_c`, so that the barrier's phases count the same."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self._barrier(chunk))

    def prefetch_c(self, work: Work, chunk: int) -> None:
        with cute.arch.elect_one():
            for boxes in self.c:
                boxes.prefetch(self._origin(work, chunk))

    def read_c(self, chunk: int, done: Int32) -> list[cute.Tensor]:
        """`done` counts the tiles that this warp has finished before."""
        if not self.c:
            return []
        phase = self._phase(chunk, done)
        for loader in range(4) if _transposes(self.spec) else (None,):
            # Keeps the warp from reading the buffers before c has landed in them.
            cute.arch.mbarrier_wait(self._barrier(chunk, loader), phase)
        return [self._read(self._buffer(chunk, slot)) for slot in range(len(self.c))]

    def _read(self, buffer: Int32 | int) -> cute.Tensor:
        sChunk = self.sChunk[None, None, buffer]
        c = cute.make_rmem_tensor(self.chunks.fragment, sChunk.element_type)
        copy = self._copy(warp.LdMatrix8x8x16bOp)
        lane = copy.get_slice(cute.arch.lane_idx())
        cute.copy(copy, lane.partition_S(sChunk), lane.retile(c))
        return c

    def _buffer(self, chunk: Chunk, slot: int) -> Int32 | int:
        return as_index((chunk * self.spec.signature.slots + slot) % self.spec.chunk_buffers)

    @cute.jit
    def _store_within(self, end: Int32, output: cutlass.Constexpr, slot: Slot, at: Origin) -> None:
        """The columns from `end` on are the next tile's."""
        boxes = self.outs[output]
        if at.column < end if cutlass.const_expr(_transposes(self.spec)) else True:
            boxes.store(slot, at, (at.column + boxes.panels.shape[1] > end, self.ends[output]))

    def _surely_has(self, columns: Int32 | int) -> bool:
        """Whether the tile has so many columns, whatever width the launch gives it."""
        narrowest = self.spec.widths.start
        return isinstance(self.width, int) or (isinstance(columns, int) and columns <= narrowest)

    def _origin(self, work: Work, chunk: Chunk) -> Origin:
        origin = self.chunks.origin(work, chunk)
        shift = self.chunks.warp_index % 4 * WARP_ROWS if _transposes(self.spec) else 0
        return origin._replace(row=origin.row - shift, column=origin.column + shift)

    def _barrier(self, chunk: int, loader: int | None = None) -> cute.Pointer:
        index = self.chunks.warp_index % 4 if loader is None else loader
        return self.barriers + (index * self.spec.chunk_buffers + chunk % self.spec.staged_chunks)

    def _phase(self, chunk: int, done: Int32) -> Int32:
        lap, first = divmod(chunk, self.spec.staged_chunks)
        return (done * len(range(first, self.spec.chunks, self.spec.staged_chunks)) + lap) & 1

    def _sync(self) -> None:
        if _transposes(self.spec):
            sync_consumer(self.chunks.warp_index // 4)
        else:
            cute.arch.sync_warp()

    def _copy(self, matrix_op: type) -> cute.TiledCopy:
        """ldmatrix and stmatrix move 16-bit elements only; float32 goes in pairs."""
        dtype = self.sChunk.element_type
        atom = (
            cute.make_copy_atom(matrix_op(_transposes(self.spec), num_matrices=4), dtype)
            if dtype.width == 16
            else cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=64)
        )
        return cute.make_tiled_copy_C(atom, self.chunks.mma())
