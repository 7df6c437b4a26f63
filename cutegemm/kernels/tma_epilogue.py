"""The usual epilogue: from the accumulators through shared memory to a TMA store.

Every warp works alone, with staging buffers of its own: stmatrix in, TMA out. A chunk of c
arrives by TMA, while the main loop still runs, in the buffer from which its result will leave.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from cutegemm.kernels.arguments import DTYPES
from cutegemm.kernels.chunks import Chunks, allocate_own
from cutegemm.kernels.fusion import Fusion, gather
from cutegemm.kernels.named_barriers import sync_consumer
from cutegemm.kernels.scheduler import Work
from cutegemm.kernels.tma import TensorMap, TmaTiles, buffers_at, swizzled
from cutegemm.planning.schedule import EVICT_FIRST
from cutegemm.planning.spec import WARP_ROWS, WARPGROUP, KernelSpec


def staging_layout(spec: KernelSpec) -> cute.ComposedLayout:
    """One warp's (16, CHUNK_N, BUFFER)."""
    shape = (WARP_ROWS, spec.chunk_n, spec.chunk_buffers)
    if spec.chunk_n.bit_count() > 1:  # no swizzle is this wide, and stmatrix hardly minds
        rows = cute.make_ordered_layout(shape, order=(1, 0, 2))
        return cute.make_composed_layout(cute.make_swizzle(0, 4, 3), 0, rows)
    return swizzled(DTYPES[spec.signature.out_dtype], shape, major=1)


@dataclass(frozen=True)
class TmaEpilogue:
    """One warp's. A tile is `prepare`, as its main loop starts, and `finish`."""

    spec: KernelSpec
    fusion: Fusion
    chunks: Chunks
    sChunk: cute.Tensor  # (16, CHUNK_N, BUFFER)
    barriers: cute.Pointer  # one a buffer: its chunk of c has landed
    sBias: cute.Tensor | None  # (TILE_N), one for each consumer
    out: TmaTiles
    c: TmaTiles | None
    held: cute.Tensor | None  # results that wait in registers for a buffer

    @staticmethod
    def create(
        spec: KernelSpec,
        fusion: Fusion,
        shared: SmemAllocator,
        maps: tuple[TensorMap, TensorMap | None],
        policy: Int64,
        warp_index: Int32,
    ) -> "TmaEpilogue":
        config, layout = spec.config, staging_layout(spec)
        dtype, warps = DTYPES[spec.signature.out_dtype], 4 * config.consumers
        buffers = allocate_own(shared, dtype, cute.cosize(layout), warp_index, warps, 1024)
        sChunk = buffers_at(buffers, layout)
        barriers = allocate_own(shared, Int64, spec.chunk_buffers, warp_index, warps, 8)
        sBias = None
        if fusion.terms.bias is not None:
            row = allocate_own(shared, Float32, config.tile_n, warp_index // 4, config.consumers, 8)
            sBias = cute.make_tensor(row, config.tile_n)
        out = maps[0].tiles(sChunk, policy)
        c = maps[1] and maps[1].tiles(sChunk, Int64(EVICT_FIRST))
        chunks = Chunks(spec, warp_index)
        held = None
        if spec.held_chunks:
            held = cute.make_rmem_tensor(spec.held_chunks * cute.size(chunks.shape) // 32, dtype)
        return TmaEpilogue(spec, fusion, chunks, sChunk, barriers, sBias, out, c, held)

    def initialise(self) -> None:
        if self.c is not None:
            with cute.arch.elect_one():
                for buffer in range(self.spec.chunk_buffers):
                    cute.arch.mbarrier_init(self.barriers + buffer, 1)

    def prepare(self, work: Work) -> cute.Tensor | None:
        """Start the loads that `finish` needs. Returns this thread's part of the bias."""
        spec = self.spec
        if self.c is not None:
            self._wait_for_stores(pending=0)
            for chunk in range(spec.chunk_buffers):
                self._load_c(self.c, work, chunk)
            for chunk in range(spec.chunk_buffers, spec.chunks):
                self.c.prefetch(self.chunks.place(work, chunk))
        if self.sBias is None:
            return None
        places = [(0, work.n * spec.config.tile_n + n) for n in self._bias_columns()]
        return gather(self.fusion.terms.bias, places, work.batch)

    def finish(self, work: Work, acc: cute.Tensor, bias: cute.Tensor | None, done: Int32) -> None:
        """`done` counts the tiles that this warp has finished before."""
        count, buffers = self.spec.chunks, self.spec.chunk_buffers
        if self.sBias is not None:
            self._share_bias(bias, self.sBias)
        for chunk in range(count):
            sums = self.chunks.nth(acc, chunk)
            values = self.fusion.apply(sums, self._read_c(chunk, done), self._read_bias(chunk))
            if chunk >= count - self.spec.held_chunks:
                self.chunks.nth(self.held, count - 1 - chunk).store(values.load())
                continue
            if self.c is None and (chunk == 0 or chunk >= buffers):
                self._wait_for_stores(pending=buffers - 1 if chunk else 0)
            self._store(values, work, chunk)
            # Refill the buffer of the chunk before, whose store has had some time to read it.
            lag = min(1, buffers - 1)
            if self.c is not None and 0 <= chunk - lag < count - buffers:
                self._wait_for_stores(pending=lag)
                self._load_c(self.c, work, chunk - lag + buffers)

    def flush(self, work: Work) -> None:
        """Store the chunks that `finish` held back.

        All SMs end a tile at about the same time, and their stores queue for L2. A cooperative
        consumer does not wait for that with the tensor cores idle: it starts the next tile first.
        """
        if self.held is not None:
            self._wait_for_stores(pending=0)
            for i in range(self.spec.held_chunks):
                self._store(self.chunks.nth(self.held, i), work, self.spec.chunks - 1 - i)

    def drain(self) -> None:
        """Keeps the block, and its shared memory, alive until the last store has read it."""
        self._wait_for_stores(pending=0)

    def _bias_columns(self) -> list[Int32]:
        width, thread = self.spec.config.tile_n, cute.arch.thread_idx()[0] % WARPGROUP
        return [cutlass.min(first + thread, width - 1) for first in range(0, width, WARPGROUP)]

    def _share_bias(self, bias: cute.Tensor, sBias: cute.Tensor) -> None:
        consumer = self.chunks.warp_index // 4
        sync_consumer(consumer)  # no warp still reads the last tile's bias
        for i, n in enumerate(self._bias_columns()):
            sBias[n] = Float32(bias[i])
        sync_consumer(consumer)  # none reads this tile's before it is all there

    def _read_bias(self, chunk: int) -> cute.Tensor | None:
        if self.sBias is None:
            return None
        start = self.sBias.iterator + chunk * self.spec.chunk_n % self.spec.config.tile_n
        in_every_row = cute.make_layout(self.chunks.shape, stride=(0, 1))
        tCsBias = self.chunks.mine(cute.make_tensor(start, in_every_row))
        bias = cute.make_rmem_tensor(tCsBias.shape, Float32)
        cute.autovec_copy(tCsBias, bias)
        return bias

    def _load_c(self, c: TmaTiles, work: Work, chunk: int) -> None:
        buffer = chunk % self.spec.chunk_buffers
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.barriers + buffer, self.spec.chunk_bytes)
        c.load(self.chunks.place(work, chunk), buffer, self.barriers + buffer)

    def _read_c(self, chunk: int, done: Int32) -> cute.Tensor | None:
        if self.c is None:
            return None
        lap, buffer = divmod(chunk, self.spec.chunk_buffers)
        laps_a_tile = len(range(buffer, self.spec.chunks, self.spec.chunk_buffers))
        # Keeps the warp from reading the buffer before c has landed in it.
        cute.arch.mbarrier_wait(self.barriers + buffer, (done * laps_a_tile + lap) & 1)
        sChunk = self.sChunk[None, None, buffer]
        c = cute.make_rmem_tensor(self.chunks.mine(sChunk).shape, sChunk.element_type)
        copy = self._chunk_copy(warp.LdMatrix8x8x16bOp)
        lane = copy.get_slice(cute.arch.lane_idx())
        cute.copy(copy, lane.partition_S(sChunk), lane.retile(c))
        return c

    def _store(self, values: cute.Tensor, work: Work, chunk: int) -> None:
        buffer = chunk % self.spec.chunk_buffers
        copy = self._chunk_copy(warp.StMatrix8x8x16bOp)
        lane = copy.get_slice(cute.arch.lane_idx())
        cute.copy(copy, lane.retile(values), lane.partition_D(self.sChunk[None, None, buffer]))
        cute.arch.fence_view_async_shared()  # TMA would not otherwise see this lane's writes
        cute.arch.sync_warp()  # the chunk does not leave before every lane has written its part
        self.out.store(buffer, self.chunks.place(work, chunk))

    def _wait_for_stores(self, pending: int) -> None:
        """Keeps a buffer from being overwritten while TMA still reads its last chunk."""
        cute.arch.cp_async_bulk_wait_group(pending, read=True)
        cute.arch.sync_warp()  # only the lane that issued the stores has waited for them

    def _chunk_copy(self, matrix_op: type) -> cute.TiledCopy:
        """ldmatrix and stmatrix move 16-bit elements only; float32 goes in pairs."""
        dtype = self.sChunk.element_type
        atom = (
            cute.make_copy_atom(matrix_op(num_matrices=4), dtype)
            if dtype.width == 16
            else cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=64)
        )
        return cute.make_tiled_copy_C(atom, self.chunks.mma())
