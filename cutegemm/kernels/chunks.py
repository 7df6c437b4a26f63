"""A consumer warp's share of a tile, cut into chunks of 16 rows that leave one at a time."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Numeric
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from cutegemm.kernels.scheduler import Work
from cutegemm.kernels.tma import Origin
from cutegemm.planning.config import WARP_ROWS, WGMMA_ROWS
from cutegemm.planning.spec import KernelSpec


@dataclass(frozen=True)
class Chunks:
    spec: KernelSpec
    warp_index: Int32  # among the consumers' warps

    @property
    def shape(self) -> tuple[int, int]:
        return WARP_ROWS, self.spec.chunk_n

    @property
    def fragment(self) -> cute.Layout:
        """A lane's part of a chunk, in registers."""
        return cute.make_layout(self.mma().partition_shape_C(self.shape))

    def first_row(self) -> Int32:
        """This warp's consumer's, in the tile."""
        config = self.spec.config
        return self.warp_index // 4 % config.team * config.consumer_rows

    def corner(self, chunk: Int32 | int) -> tuple[Int32, Int32 | int]:
        """A chunk's first row and column, within its consumer's part of the tile."""
        across = self.spec.columns // self.spec.chunk_n
        row = chunk // across * WGMMA_ROWS + self.warp_index % 4 * WARP_ROWS
        return row, chunk % across * self.spec.chunk_n

    def origin(self, work: Work, chunk: Int32 | int) -> Origin:
        row, column = self.corner(chunk)
        return Origin(
            work.top + self.first_row() + row, work.left + column, work.batch, work.bottom
        )

    def sums(self, acc: cute.Tensor, chunk: int) -> list[cute.Tensor]:
        """A chunk's sums. A gated tile has the gate's in its left half and up's in its right."""
        across, parts = self.spec.columns // self.spec.chunk_n, self.spec.signature.parts
        band, column = divmod(chunk, across)
        return [self.nth(acc, (band * parts + part) * across + column) for part in range(parts)]

    def nth(self, registers: cute.Tensor, chunk: int) -> cute.Tensor:
        """A chunk of the accumulators, or of anything laid out like them: consecutive registers."""
        fragment = self.fragment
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
