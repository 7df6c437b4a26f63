"""Reductions in the TMA epilogue. Each chunk leaves its own partial results in global memory.

Those lie where the chunk's place in the output says, whatever the tile. So their shape does not
depend on the plan, and whoever adds them up does so in a fixed order.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cutegemm.kernels.gemm.terms import PARTIAL_COLUMNS, PARTIAL_ROWS
from cutegemm.kernels.parts.activations import LOG2_E
from cutegemm.kernels.parts.fragments import QUAD, column_of, first_column, reduce_quad
from cutegemm.kernels.parts.hardware import WARP
from cutegemm.kernels.parts.scheduler import Work
from cutegemm.kernels.parts.softmax import either, finite_maximum, map_rows, reduce_row


@dataclass(frozen=True)
class Partials:
    """A warp's reductions of one chunk, which it may overwrite. It is laid out as accumulators."""

    mPartials: cute.Tensor  # (PART, ROW or COLUMN)
    work: Work
    top: Int32
    left: Int32

    def subtract_maxima(self, x: cute.Tensor) -> None:
        """Leave each row's maximum, and the sum of the exponentials of what then remains."""
        self._hide_beyond(x)
        maxima = [_whole_row(x, row, cute.arch.fmax) for row in range(2)]
        map_rows(x, lambda value, row: value - finite_maximum(maxima[row]))
        weights = cute.make_rmem_tensor(x.shape, Float32)
        weights.store(cute.math.exp2(x.load() * LOG2_E, fastmath=True))
        self._store_rows([*maxima, *(_whole_row(weights, row, operator.add) for row in range(2))])

    def sum_columns(self, x: cute.Tensor) -> None:
        """In each round a lane gives half of its columns away, and gets sums for the other half."""
        lane = cute.arch.lane_idx()
        inside = [self._row(row) < self.work.bottom for row in range(2)]
        map_rows(x, lambda value, row: either(inside[row], value, 0.0))
        firsts = [i for i in range(cute.size(x)) if i % 4 < 2]
        sums, columns, skipped = [x[i] + x[i + 2] for i in firsts], [*map(column_of, firsts)], 0
        for distance in (WARP // 2, WARP // 4, QUAD):
            if len(sums) % 4:  # they no longer halve, and both lanes will store the same
                sums = [each + cute.arch.shuffle_sync_bfly(each, distance) for each in sums]
                continue
            half, is_upper = len(sums) // 2, lane & distance != 0
            sums = [
                either(is_upper, upper, lower)
                + cute.arch.shuffle_sync_bfly(either(is_upper, lower, upper), distance)
                for lower, upper in zip(sums[:half], sums[half:], strict=True)
            ]
            skipped += Int32(is_upper) * columns[half]
        for total, column in zip(sums, columns, strict=False):
            place = self.left + first_column() + skipped + column
            inside_both = (self.top < self.work.bottom) & (place < self.work.right)
            self._store(inside_both, self.top // PARTIAL_ROWS, place, total)

    def _row(self, row: int) -> Int32:
        return self.top + cute.arch.lane_idx() // QUAD + 8 * row

    @cute.jit
    def _hide_beyond(self, x: cute.Tensor) -> None:
        """Columns past the edge hold whatever was left in shared memory."""
        room = self.work.right - self.left
        if room < PARTIAL_COLUMNS:
            for i in cutlass.range_constexpr(cute.size(x)):
                x[i] = either(column_of(i) < room - first_column(), x[i], -math.inf)

    def _store_rows(self, values: list[Float32]) -> None:
        """`values` has the maxima and then the sums of a quad's two rows. A lane stores one."""
        own, value = cute.arch.lane_idx() % QUAD, values[0]
        for i in range(1, len(values)):
            value = either(own == i, values[i], value)
        row, part = self._row(0) + own % 2 * 8, self.left // PARTIAL_COLUMNS * 2
        inside = (row < self.work.bottom) & (self.left < self.work.right)
        self._store(inside, part + own // 2, row, value)

    @cute.jit
    def _store(self, inside: cutlass.Boolean, part: Int32, place: Int32, value: Float32) -> None:
        if inside:
            self.mPartials[part, place] = value


def _whole_row(x: cute.Tensor, row: int, operation: Callable) -> Float32:
    return reduce_quad(reduce_row(operation, x, row), operation)
