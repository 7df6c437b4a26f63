"""A consumer warp's share of a tile, cut into chunks of 16 rows that leave one at a time."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Numeric
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from cutegemm.kernels.scheduler import Work
from cutegemm.planning.spec import WARP_ROWS, WGMMA_ROWS, KernelSpec


@dataclass(frozen=True)
class Chunks:
    spec: KernelSpec
    warp_index: Int32  # among the consumers' warps

    @property
    def shape(self) -> tuple[int, int]:
        return WARP_ROWS, self.spec.chunk_n

    def place(self, work: Work, chunk: Int32 | int) -> tuple[Int32, Int32, tuple]:
        """A chunk's (row, column, batch) in the output, counted in chunks."""
        config = self.spec.config
        across = config.tile_n // self.spec.chunk_n
        top = work.m * config.tile_m + self.warp_index // 4 % config.team * config.consumer_rows
        row = (top + chunk // across * WGMMA_ROWS) // WARP_ROWS + self.warp_index % 4
        return row, work.n * across + chunk % across, work.batch

    def nth(self, registers: cute.Tensor, chunk: int) -> cute.Tensor:
        """A chunk of the accumulators, or of anything laid out like them: consecutive registers."""
        fragment = cute.make_layout(self.mma().partition_shape_C(self.shape))
        return cute.make_tensor(registers.iterator + chunk * cute.size(fragment), fragment)

    def mine(self, chunk: cute.Tensor) -> cute.Tensor:
        """This lane's elements of a chunk in memory."""
        return self.mma().get_slice(cute.arch.lane_idx()).partition_C(chunk)

    @staticmethod
    def mma() -> cute.TiledMma:
        """Never issued. Within a warp, wgmma leaves its sums where a row of these MMAs would."""
        op = warp.MmaF16BF16Op(Float16, Float32, (WARP_ROWS, 8, 16))
        return cute.make_tiled_mma(op, permutation_mnk=(WARP_ROWS, 16, 16))


def allocate_own(
    shared: SmemAllocator,
    dtype: type[Numeric],
    size: int,
    index: Int32,
    owners: int,
    alignment: int,
) -> cute.Pointer:
    """Shared memory of `size` elements for each of `owners`; returns that of owner `index`."""
    everyones = shared.allocate_array(dtype, owners * size, byte_alignment=alignment)
    return everyones + cute.assume(index * size, divby=size)  # or the DSL forgets the alignment
