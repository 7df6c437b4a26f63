"""The usual epilogue: from the accumulators through shared memory to a TMA store.

Every warp works alone, with staging buffers of its own: stmatrix in, TMA out. A chunk of c
arrives by TMA, while the main loop still runs, in the buffer from which its result will leave.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from cutegemm.kernels.arguments import DTYPES
from cutegemm.kernels.chunks import Chunks, allocate_own
from cutegemm.kernels.fusion import Addends, Fusion
from cutegemm.kernels.named_barriers import sync_consumer
from cutegemm.kernels.scheduler import Work
from cutegemm.kernels.tma import Boxes, Panels, Slot, TensorMap
from cutegemm.kernels.vectors import TileVector
from cutegemm.planning.config import WARP_ROWS
from cutegemm.planning.schedule import EVICT_FIRST
from cutegemm.planning.spec import KernelSpec


def staging_panels(spec: KernelSpec) -> Panels:
    """One warp's. No swizzle is 48 wide, and stmatrix hardly minds."""
    shape = (WARP_ROWS, spec.chunk_n, spec.chunk_buffers)
    return Panels(DTYPES[spec.signature.out_dtype], shape, major=1, width=spec.chunk_n)


@dataclass(frozen=True)
class TmaEpilogue:
    """One warp's. A tile is `prepare`, as its main loop starts, and `finish`."""

    spec: KernelSpec
    fusion: Fusion
    chunks: Chunks
    sChunk: cute.Tensor  # (16, CHUNK_N, BUFFER)
    barriers: cute.Pointer  # one a buffer: its chunk of c has landed
    vectors: tuple[TileVector | None, ...]  # the bias, and the scales of a and b
    outs: tuple[Boxes, ...]
    c: Boxes | None
    held: cute.Tensor | None  # results that wait in registers for a buffer

    @staticmethod
    def create(
        spec: KernelSpec,
        fusion: Fusion,
        shared: SmemAllocator,
        maps: tuple[tuple[TensorMap, ...], TensorMap | None],
        policy: Int64,
        warp_index: Int32,
    ) -> "TmaEpilogue":
        panels, warps, chunks = (
            staging_panels(spec),
            4 * spec.config.consumers,
            Chunks(spec, warp_index),
        )
        memory = allocate_own(shared, panels.dtype, panels.size, warp_index, warps, 1024)
        barriers = allocate_own(shared, Int64, spec.chunk_buffers, warp_index, warps, 8)
        vectors = tuple(
            None if tensor is None else TileVector.create(chunks, tensor, mode, shared)
            for tensor, mode in zip(fusion.terms.addends[1:], (1, 0, 1), strict=True)
        )
        outs = tuple(each.boxes(panels, memory, WARP_ROWS, policy) for each in maps[0])
        c = maps[1].boxes(panels, memory, WARP_ROWS, Int64(EVICT_FIRST)) if maps[1] else None
        held = None
        if spec.held_chunks:
            size = spec.held_chunks * cute.size(chunks.shape) // 32
            held = cute.make_rmem_tensor(size, panels.dtype)
        return TmaEpilogue(
            spec, fusion, chunks, panels.at(memory), barriers, vectors, outs, c, held
        )

    def initialise(self) -> None:
        if self.c is not None:
            with cute.arch.elect_one():
                for buffer in range(self.spec.chunk_buffers):
                    cute.arch.mbarrier_init(self.barriers + buffer, 1)

    def prepare(self, work: Work) -> list[cute.Tensor]:
        """Start the loads that `finish` needs. Returns this thread's part of each vector."""
        spec = self.spec
        if self.c is not None:
            self._wait_for_stores(pending=0)
            with cute.arch.elect_one():
                for chunk in range(spec.chunk_buffers):
                    self._load_c(self.c, work, chunk)
                for chunk in range(spec.chunk_buffers, spec.chunks):
                    self.c.prefetch(self.chunks.origin(work, chunk))
        return [vector.fetch(work) for vector in self.vectors if vector]

    def finish(self, work: Work, acc: cute.Tensor, fetched: list[cute.Tensor], done: Int32) -> None:
        """`done` counts the tiles that this warp has finished before."""
        count, buffers = self.spec.chunks, self.spec.chunk_buffers
        if fetched:
            self._share_vectors(fetched)
        for chunk in range(count):
            vectors = (vector and vector.read(chunk) for vector in self.vectors)
            addends = Addends(self._read_c(chunk, done), *vectors)
            values = self.fusion.apply(self.chunks.sums(acc, chunk), addends)
            if chunk >= count - self.spec.held_chunks:
                self.chunks.nth(self.held, count - 1 - chunk).store(values[0].load())
                continue
            for output, fragment in enumerate(values):
                turn = chunk * len(values) + output
                if self.c is None and (turn == 0 or turn >= buffers):
                    self._wait_for_stores(pending=buffers - 1 if turn else 0)
                self._store(fragment, work, chunk, output)
            # Refill the buffer of the chunk before, whose store has had some time to read it.
            lag = min(1, buffers - 1)
            if self.c is not None and 0 <= chunk - lag < count - buffers:
                self._wait_for_stores(pending=lag)
                with cute.arch.elect_one():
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

    def _share_vectors(self, fetched: list[cute.Tensor]) -> None:
        consumer = self.chunks.warp_index // 4
        sync_consumer(consumer)  # no warp still reads the last tile's
        for vector, values in zip(filter(None, self.vectors), fetched, strict=True):
            vector.share(values)
        sync_consumer(consumer)  # none reads this tile's before they are all there

    def _load_c(self, c: Boxes, work: Work, chunk: int) -> None:
        buffer = chunk % self.spec.chunk_buffers
        cute.arch.mbarrier_arrive_and_expect_tx(self.barriers + buffer, self.spec.chunk_bytes)
        c.load(self.chunks.origin(work, chunk), Slot(buffer), self.barriers + buffer)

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

    def _store(self, values: cute.Tensor, work: Work, chunk: int, output: int = 0) -> None:
        buffer = (chunk * len(self.outs) + output) % self.spec.chunk_buffers
        copy = self._chunk_copy(warp.StMatrix8x8x16bOp)
        lane = copy.get_slice(cute.arch.lane_idx())
        cute.copy(copy, lane.retile(values), lane.partition_D(self.sChunk[None, None, buffer]))
        cute.arch.fence_view_async_shared()  # TMA would not otherwise see this lane's writes
        cute.arch.sync_warp()  # the chunk does not leave before every lane has written its part
        with cute.arch.elect_one():
            self.outs[output].store(Slot(buffer), self.chunks.origin(work, chunk))
        cute.arch.cp_async_bulk_commit_group()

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
