"""Reduces values over the threads that share a row: some lanes, some warps, or a cluster's blocks.

The order is fixed, and every thread gets the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cutegemm.kernels.parts.hardware import WARP
from cutegemm.kernels.rows.device.block import EXCHANGE_BYTES, Block, loop, select, when, zeros
from cutegemm.kernels.rows.spec import MAX_THREADS
from cutegemm.runtime.device import MAX_CLUSTER

MAX_WARPS = MAX_THREADS // WARP
MAX_VALUES = 3  # in one reduction
SLOTS = MAX_WARPS + MAX_CLUSTER  # of a value: one for each warp, and then one for each block


class Operation(NamedTuple):
    combine: Callable[[Float32, Float32], Float32]
    identity: float


SUM = Operation(operator.add, 0.0)
MAXIMUM = Operation(functools.partial(cute.arch.fmax, nan=True), -math.inf)


class Reducer:
    """Reductions take turns at two sets of slots, so one barrier each is enough.

    A thread that writes a set has passed the reduction in between, which every thread that reads
    that set has entered.
    """

    def __init__(self, block: Block) -> None:
        self.block, self.count = block, zeros(1, Int32)
        if block.spec.clustered:
            self.barriers = block.shared(Int64, 0).iterator  # one for each set
            when(block.thread < 2, cute.arch.mbarrier_init, self.barriers + block.thread, 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def await_setup(self) -> None:
        """Keeps a block from sending to another that has not started, or has no barriers yet."""
        if self.block.spec.clustered:
            cute.arch.cluster_wait()

    def reduce(self, operation: Operation, values: cute.Tensor) -> None:
        """Replace each of the values by its reduction. The whole cluster calls this."""
        block = self.block
        if block.spec.columns:
            self._down_columns(operation, values)
        else:
            self._within_warp(operation, values)
            when(block.tiling.lanes > WARP, self._across_warps, operation, values)
        if block.spec.clustered:
            when(block.cluster > 1, self._across_blocks, operation, values)
        self.count[0] += 1

    def _down_columns(self, operation: Operation, values: cute.Tensor) -> None:
        """A row's lanes are in different warps, so each has a slot. There is only one value."""
        block, (lanes, levels) = self.block, self.block.tiling[:2]
        start = EXCHANGE_BYTES + 4 * (self.count[0] & 1) * lanes * levels
        block.shared(Float32, start + 4 * block.thread)[0] = values[0]
        cute.arch.sync_threads()  # no lane reads another's value before it is written
        values[0] = Float32(operation.identity)
        for thread in loop(block.level, lanes * levels, levels):
            values[0] = operation.combine(values[0], block.shared(Float32, start + 4 * thread)[0])

    def _within_warp(self, operation: Operation, values: cute.Tensor) -> None:
        for i in range(cute.size(values)):
            for distance in (16, 8, 4, 2, 1):
                both = operation.combine(
                    values[i], cute.arch.shuffle_sync_bfly(values[i], distance)
                )
                values[i] = select(distance < self.block.tiling.lanes, both, values[i])

    def _across_warps(self, operation: Operation, values: cute.Tensor) -> None:
        block, warps = self.block, self.block.tiling.lanes >> 5
        for i in range(cute.size(values)):
            when(block.thread & 31 == 0, self._slot(i, block.thread >> 5).fill, values[i])
        cute.arch.sync_threads()  # no warp reads another's value before it is written
        self._gather(operation, values, block.level * warps, warps, MAX_WARPS)

    def _across_blocks(self, operation: Operation, values: cute.Tensor) -> None:
        """Thread r sends to block r. A cluster barrier would also wait for global stores."""
        block, expected = self.block, self.block.cluster * (4 * cute.size(values))
        when(block.thread == 0, cute.arch.mbarrier_arrive_and_expect_tx, self._barrier(), expected)
        for i in range(cute.size(values)):
            place, bits = self._slot(i, MAX_WARPS + block.rank).iterator, values[i].bitcast(Int32)
            message = place, bits, self._barrier(), block.thread
            when(block.thread < block.cluster, cute.arch.store_async_dsmem, *message)
        # No thread reads a value before it has landed, and no block exits with one on its way in.
        cute.arch.mbarrier_wait(self._barrier(), self.count[0] >> 1 & 1)
        self._gather(operation, values, MAX_WARPS, block.cluster, MAX_CLUSTER)

    def _gather(
        self, operation: Operation, values: cute.Tensor, first: Int32, count: Int32, most: int
    ) -> None:
        """Combine `count` slots. Each group of `most` lanes reads them all."""
        index = self.block.thread & (most - 1)
        for i in range(cute.size(values)):
            found = self._slot(i, first + cutlass.min(index, count - 1))[0]
            value = select(index < count, found, operation.identity)
            values[i] = cute.arch.warp_reduction(value, operation.combine, threads_in_group=most)

    def _barrier(self) -> cute.Pointer:
        return self.barriers + (self.count[0] & 1)

    def _slot(self, value: int, index: Int32) -> cute.Tensor:
        slot = ((self.count[0] & 1) * MAX_VALUES + value) * SLOTS + index
        return self.block.shared(Float32, 16 + 4 * slot)  # after the two barriers
