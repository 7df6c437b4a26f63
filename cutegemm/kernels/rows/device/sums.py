"""Sums the parameters' gradients over the rows, in float32 and in a fixed order.

A thread sums its own rows. A block adds up its levels, and leaves one row of partial sums in the
workspace. A second, small kernel adds those up and rounds them.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.kernels.parts.memory import DTYPES, at
from cutegemm.kernels.rows.device.block import EXCHANGE_BYTES, Block, loop, when, zeros
from cutegemm.kernels.rows.device.row import Part, chunk_at
from cutegemm.kernels.rows.spec import Geometry, RowSpec

COLUMNS = 8  # of a block of the second kernel: a sector
SLICES = 32  # of the partial sums, each with its own threads
IN_FLIGHT = 12  # loads of a thread


class ColumnSums:
    def __init__(self, block: Block) -> None:
        self.block, self.spec = block, block.spec
        self.shape = self.spec.vector, self.spec.chunks
        self.held = {name: zeros(self.shape, Float32) for name in self.spec.sums}

    def add(self, part: Part, is_first: Boolean, **addends: cute.TensorSSA) -> None:
        """A long row has more sums than registers, and adds to the workspace at once."""
        for k, (name, registers) in enumerate(self.held.items()):
            if self.spec.long:
                registers.fill(0.0)
                for i in range(part.chunks):
                    chunk = self._partials(k, part.column(i), part.vector)
                    when(part.inside(i) & ~is_first, cute.autovec_copy, chunk, registers[None, i])
            registers.store(registers.load() + addends[name])
            for i in range(self.spec.chunks * self.spec.long):
                chunk = self._partials(k, part.column(i), part.vector)
                when(part.inside(i), cute.autovec_copy, registers[None, i], chunk)

    def finish(self) -> None:
        if self.spec.long or not self.held:
            return
        block, (vector, chunks) = self.block, self.shape
        lanes, levels = block.tiling.lanes, block.tiling.levels
        span = lanes * (vector * chunks)

        def shared(k: int, level: Int32, column: Int32, count: int = 1) -> cute.Tensor:
            index = (k * levels + level) * span + column
            return block.shared(Float32, EXCHANGE_BYTES + 4 * index, count)

        for k, registers in enumerate(self.held.values()):
            for i in range(chunks):
                place = shared(k, block.level, (i * lanes + block.lane) * vector, vector)
                cute.autovec_copy(registers[None, i], place)
        cute.arch.sync_threads()  # no thread reads another level's sums before they are written
        first, total = block.rank * span, zeros(vector, Float32)
        stop = cutlass.min(span, Int32(block.width) - first)
        for column in loop(block.thread * vector, stop, lanes * levels * vector):
            for k in range(len(self.held)):
                total.fill(0.0)
                for level in loop(0, levels):
                    total.store(total.load() + shared(k, level, column, vector).load())
                cute.autovec_copy(total, self._partials(k, first + column, vector))

    def _partials(self, k: int, column: Int64, count: int) -> cute.Tensor:
        index = Int64(k * self.block.tiling.clusters + self.block.index) * self.block.width + column
        return chunk_at(self.block.partials + 4 * index, "float32", count)


@cute.jit
def launch_totals(
    spec: cutlass.Constexpr[RowSpec],
    addresses: tuple,
    partials: Int64,
    geometry: Geometry,
    stream: CUstream,
) -> None:
    width, outs = geometry.sizes[-1], addresses[-len(spec.sums) :]
    totals_kernel.set_name_prefix("cutegemm_norm_backward_totals")
    totals_kernel(spec, outs[0], outs[-1], partials, geometry.tiling.clusters, width).launch(
        grid=(Int32(ceil_div(width, COLUMNS)), len(spec.sums), 1),
        block=(COLUMNS, SLICES, 1),
        min_blocks_per_mp=4,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def totals_kernel(
    spec: cutlass.Constexpr[RowSpec],
    grad_weight: Int64,
    grad_bias: Int64,
    partials: Int64,
    count: Int32,
    width: Int64,
) -> None:
    (x, y, _), (block, k, _) = cute.arch.thread_idx(), cute.arch.block_idx()
    column, slices = Int64(block) * COLUMNS + x, cute.make_layout((COLUMNS, SLICES))
    shared = SmemAllocator().allocate_tensor(Float32, slices)
    cute.arch.griddepcontrol_wait()  # no partial sum is read before the first kernel has ended
    cute.arch.griddepcontrol_launch_dependents()
    total, loaded = Float32(0.0), cute.make_rmem_tensor(IN_FLIGHT, Float32)
    for first in cutlass.range(y, count, SLICES * IN_FLIGHT, unroll=1):
        loaded.fill(0.0)
        for i in cutlass.range_constexpr(IN_FLIGHT):
            row = first + i * SLICES
            if (row < count) & (column < width):
                loaded[i] = at(partials, Float32, (k * count + row) * width + column)[0]
        total += loaded.load().reduce(cute.ReductionOp.ADD, 0.0, 0)
    shared[x, y] = total
    cute.arch.sync_threads()  # no slice's sum is read before it is written
    if (y == 0) & (column < width):
        total = Float32(shared[x, None].load().reduce(cute.ReductionOp.ADD, 0.0, 0))
        out = Int64(cutlass.select_(k == 0, grad_weight, grad_bias))
        dtype = DTYPES[spec.types["grad_weight"]]
        at(out, dtype, column)[0] = total.to(dtype)
