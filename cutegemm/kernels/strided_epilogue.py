"""The epilogue for an output, a c or a bias that TMA cannot address, such as a row of 50257.

A warp turns each chunk of float32 sums round in shared memory, so that a lane holds one column.
The warp's loads and stores then run along a row, and coalesce whatever its alignment.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from cutegemm.kernels.chunks import Chunks, allocate_own
from cutegemm.kernels.fusion import Fusion
from cutegemm.kernels.scheduler import Work
from cutegemm.planning.spec import WARP_ROWS, KernelSpec


@dataclass(frozen=True)
class StridedEpilogue:
    """One warp's, with the methods of `TmaEpilogue`. Nothing in it is asynchronous."""

    spec: KernelSpec
    fusion: Fusion
    chunks: Chunks
    sChunk: cute.Tensor  # (16, 32), its rows padded against bank conflicts

    @staticmethod
    def create(
        spec: KernelSpec, fusion: Fusion, shared: SmemAllocator, warp_index: Int32
    ) -> "StridedEpilogue":
        chunks, size = Chunks(spec, warp_index), spec.chunk_bytes // 4
        buffer = allocate_own(shared, Float32, size, warp_index, 4 * spec.config.consumers, 16)
        layout = cute.make_layout(chunks.shape, stride=(size // WARP_ROWS, 1))
        return StridedEpilogue(spec, fusion, chunks, cute.make_tensor(buffer, layout))

    def prepare(self, work: Work) -> None:
        pass

    @cute.jit
    def finish(self, work: Work, acc: cute.Tensor, prepared: None, done: Int32) -> None:
        # A real loop, to keep the code small. Only the choice of registers has to be unrolled.
        for chunk in cutlass.range(self.spec.chunks, unroll=1):
            for candidate in cutlass.range_constexpr(self.spec.chunks):
                if chunk == candidate:
                    cute.autovec_copy(
                        self.chunks.nth(acc, candidate), self.chunks.mine(self.sChunk)
                    )
            self._finish_chunk(*self.chunks.place(work, chunk))

    def flush(self, work: Work) -> None:
        pass

    def drain(self) -> None:
        pass

    @cute.jit
    def _finish_chunk(self, row: Int32, column: Int32, batch: tuple) -> None:
        n = column * self.spec.chunk_n + cute.arch.lane_idx()
        cute.arch.sync_warp()  # no lane reads its column before the others have written it
        if cutlass.const_expr(self.spec.signature.gathers):
            # Each gathered element takes an address too, and 16 rows' worth would spill.
            for half in cutlass.range(2, unroll=1):
                self._finish_rows(row, n, batch, WARP_ROWS // 2, half)
        else:
            self._finish_rows(row, n, batch, WARP_ROWS, 0)

    def _finish_rows(self, row: Int32, n: Int32, batch: tuple, count: int, part: Int32) -> None:
        sums = cute.make_rmem_tensor(count, Float32)
        sColumn = self.sChunk[None, cute.arch.lane_idx()]
        cute.autovec_copy(cute.local_tile(sColumn, (count,), (part,)), sums)
        cute.arch.sync_warp()  # no lane writes the next chunk before all have read this one
        places = [(row * WARP_ROWS + part * count + i, n) for i in range(count)]
        values = self.fusion.apply(sums, *self.fusion.gather(places, batch))
        self.fusion.scatter(values, places, batch)
