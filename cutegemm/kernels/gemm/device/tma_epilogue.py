"""The usual epilogue: from the accumulators through shared memory to a TMA store.

A tile leaves chunk by chunk: stmatrix in, TMA out. A chunk of a term's tile (c) arrives by TMA,
while the main loop still runs, in the buffer from which its result will leave.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.memory import SmemAllocator

from cutegemm.kernels.gemm.device.chunks import Chunk, Chunks
from cutegemm.kernels.gemm.device.fusion import Fusion, gather
from cutegemm.kernels.gemm.device.partials import Partials
from cutegemm.kernels.gemm.device.staging import Staging
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import WARPGROUP
from cutegemm.kernels.parts.memory import allocate_each
from cutegemm.kernels.parts.named_barriers import sync_consumer
from cutegemm.kernels.parts.scheduler import Work


@dataclass(frozen=True)
class TileVector:
    """A term's row or column, such as a bias, on its way from global memory to one consumer.

    A thread holds only one or two of a tile's values during the main loop.
    """

    chunks: Chunks
    mVector: cute.Tensor  # (M, N, INNER_BATCH, OUTER_BATCH), constant along one of the first two
    mode: int  # along which it varies
    sVector: cute.Tensor
    fetched: cute.Tensor  # this thread's part, in registers

    @staticmethod
    def create(
        chunks: Chunks, mVector: cute.Tensor, mode: int, shared: SmemAllocator
    ) -> "TileVector":
        config = chunks.spec.config
        size = (config.consumer_rows, config.tile_n)[mode]
        memory = allocate_each(shared, Float32, size, chunks.warp_index // 4, config.consumers, 8)
        fetched = cute.make_rmem_tensor(-(-size // WARPGROUP), mVector.element_type)
        return TileVector(chunks, mVector, mode, cute.make_tensor(memory, size), fetched)

    def fetch(self, work: Work) -> None:
        top = work.top + self.chunks.first_row()
        places = [(0, work.left + i) if self.mode else (top + i, 0) for i in self._mine()]
        self.fetched.store(gather(self.mVector, places, work.batch).load())

    def share(self, values: cute.Tensor | cute.TensorSSA) -> None:
        for index, i in enumerate(self._mine()):
            self.sVector[i] = Float32(values[index])

    def read(self, chunk: Chunk) -> cute.Tensor:
        """This lane's fragment of a chunk."""
        start = self.sVector.iterator + cute.assume(self.chunks.corner(chunk)[self.mode], divby=16)
        repeated = cute.make_layout(self.chunks.shape, stride=(1 - self.mode, self.mode))
        tCsVector = self.chunks.mine(cute.make_tensor(start, repeated))
        values = cute.make_rmem_tensor(tCsVector.shape, Float32)
        cute.autovec_copy(tCsVector, values)
        return values

    def _mine(self) -> list[Int32]:
        size, thread = cute.size(self.sVector), cute.arch.thread_idx()[0] % WARPGROUP
        return [cutlass.min(first + thread, size - 1) for first in range(0, size, WARPGROUP)]


@dataclass(frozen=True)
class TmaEpilogue:
    """One warp's epilogue. A tile takes `prepare`, as its main loop starts, and then `finish`."""

    spec: KernelSpec
    fusion: Fusion
    chunks: Chunks
    staging: Staging
    vectors: tuple[TileVector | None, ...]  # for each load; None for a tile, which is staged
    held: cute.Tensor | None  # results that wait in registers for a buffer

    @staticmethod
    def create(fusion: Fusion, staging: Staging, shared: SmemAllocator) -> "TmaEpilogue":
        spec, chunks = staging.spec, staging.chunks
        vectors = tuple(
            None
            if load.extent == "tile"
            else TileVector.create(chunks, tensor, int(load.extent == "row"), shared)
            for load, tensor in zip(
                spec.signature.tensor_loads, fusion.arguments.loads, strict=True
            )
        )
        held = None
        if spec.held_chunks:
            size = spec.held_chunks * cute.size(chunks.fragment)
            held = cute.make_rmem_tensor(size, staging.sChunk.element_type)
        return TmaEpilogue(spec, fusion, chunks, staging, vectors, held)

    @cute.jit
    def prepare(self, work: Work) -> None:
        """Start the loads that `finish` needs."""
        spec, staging = self.spec, self.staging
        if cutlass.const_expr(len(staging.c) > 0):
            staging.wait_for_stores(pending=0)
            for chunk in cutlass.range_constexpr(spec.staged_chunks):
                if staging.has(chunk):
                    staging.load_c(work, chunk)
                else:
                    staging.skip_c(chunk)
            for chunk in cutlass.range_constexpr(spec.staged_chunks, spec.chunks):
                if staging.has(chunk):
                    staging.prefetch_c(work, chunk)
        self._fetch_vectors(work)

    @cute.jit
    def finish(self, work: Work, acc: cute.Tensor, done: Int32) -> None:
        """`done` counts the tiles that this warp has finished before."""
        self._share_vectors()
        if cutlass.const_expr(self.spec.loops_over_chunks):
            for chunk in cutlass.range(self.spec.chunks, unroll=1):
                self._finish_chunk(work, acc, Uint32(chunk), done)
        else:
            for chunk in cutlass.range_constexpr(self.spec.chunks):
                self._finish_chunk(work, acc, chunk, done)

    @cute.jit
    def flush(self, work: Work) -> None:
        """Store the chunks that `finish` held back.

        All SMs end a tile at about the same time, and their stores queue for L2. A cooperative
        consumer does not wait for that with the tensor cores idle: it starts the next tile first.
        """
        if cutlass.const_expr(self.held is not None):
            self.staging.wait_for_stores(pending=0)
            for i in cutlass.range_constexpr(self.spec.held_chunks):
                chunk = self.spec.chunks - 1 - i
                if self.staging.has(chunk):
                    self.staging.store(self.chunks.nth(self.held, i), work, chunk)

    def drain(self) -> None:
        """Keeps the block, and its shared memory, alive until the last store has read it."""
        self.staging.wait_for_stores(pending=0)

    @cute.jit
    def _finish_chunk(self, work: Work, acc: cute.Tensor, chunk: Chunk, done: Int32) -> None:
        count, buffers, staging = self.spec.chunks, self.spec.staged_chunks, self.staging
        if staging.has(chunk):
            self._send(self._results(work, acc, chunk, done), work, chunk)
        else:
            staging.skip(chunk, done)
        # Refill the buffer of the chunk before, whose store has had some time to read it.
        lag = min(1, buffers - 1)
        later = chunk - lag + buffers
        if cutlass.const_expr(len(staging.c) > 0 and buffers <= later < count):
            if staging.has(later):
                staging.wait_for_stores(pending=lag * len(staging.outs))
                staging.load_c(work, later)
            else:
                staging.skip_c(later)

    def _results(self, work: Work, acc: cute.Tensor, chunk: Chunk, done: Int32) -> list:
        parts, tiles = self.chunks.accumulators(acc, chunk), iter(self.staging.read_c(chunk, done))
        loads = [x.read(chunk) if x else next(tiles) for x in self.vectors]
        if (mPartials := self.fusion.arguments.partials) is None:
            return self.fusion.finish(parts, loads)
        top, left, *_ = self.chunks.origin(work, chunk)
        return self.fusion.finish(parts, loads, Partials(mPartials, work, top, left))

    @cute.jit
    def _send(self, values: list, work: Work, chunk: Chunk) -> None:
        buffers, staging, left = self.spec.chunk_buffers, self.staging, self.spec.chunks - 1 - chunk
        if cutlass.const_expr(self.held is not None and left < self.spec.held_chunks):
            self.chunks.nth(self.held, left).store(values[0].load())
        else:
            for output in cutlass.range_constexpr(len(values)):
                turn = chunk * len(values) + output
                if cutlass.const_expr(not staging.c):
                    if turn == 0:
                        staging.wait_for_stores(pending=0)
                    elif turn >= buffers:
                        staging.wait_for_stores(pending=buffers - 1)
                staging.store(values[output], work, chunk, output)

    def _fetch_vectors(self, work: Work) -> None:
        for vector in filter(None, self.vectors):
            vector.fetch(work)

    def _share_vectors(self) -> None:
        if not any(self.vectors):
            return
        consumer = self.chunks.warp_index // 4
        values = self.fusion.precompute([vector and vector.fetched for vector in self.vectors])
        sync_consumer(consumer)  # no warp still reads the last tile's
        for vector, own in zip(self.vectors, values, strict=True):
            if vector:
                vector.share(own)
        sync_consumer(consumer)  # none reads this tile's before they are all there
