"""The producer for operands that TMA cannot address: a warpgroup that loads element by element.

It is slower than TMA, but reads the operand once, where a padded copy reads it, writes it and
reads it again. That wins when memory is the limit, as it is with few rows.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from cutegemm.kernels.loader import OperandMaps
from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Work
from cutegemm.kernels.tma import TmaTiles
from cutegemm.planning.schedule import CachePolicies
from cutegemm.planning.spec import WARPGROUP, KernelSpec

COLUMN = 64  # threads side by side along the major mode


@dataclass(frozen=True)
class ThreadTiles:
    """`TmaTiles.load`, done by threads."""

    mX: cute.Tensor  # (ROWS, K, INNER_BATCH, OUTER_BATCH)
    sX: cute.Tensor  # (ROWS, K, STAGE), swizzled
    k_major: bool

    @cute.jit
    def load(self, tile: tuple, stage: Int32) -> None:
        shape = (cute.size(self.sX, mode=[0]), cute.size(self.sX, mode=[1]))
        matrix = self.mX[(None, None, *tile[2])]
        tXgX = self._mine(cute.local_tile(matrix, shape, tile[:2]), shape)
        tXsX = self._mine(self.sX[None, None, stage], shape)
        places = self._mine(cute.make_identity_tensor(shape), shape)
        room = tuple(matrix.shape[mode] - tile[mode] * shape[mode] for mode in (0, 1))

        # All the loads are under way before the first store has to wait for one.
        values = cute.make_rmem_tensor(cute.size(tXsX), self.sX.element_type)
        if (room[0] >= shape[0]) & (room[1] >= shape[1]):
            for i in cutlass.range(cute.size(values), unroll_full=True):
                values[i] = tXgX[i]
        else:
            values.fill(0)
            for i in cutlass.range(cute.size(values), unroll_full=True):
                if cute.elem_less(places[i], room):
                    values[i] = tXgX[i]
        for i in cutlass.range(cute.size(values), unroll_full=True):
            tXsX[i] = values[i]

    def _mine(self, tile: cute.Tensor, shape: tuple[int, int]) -> cute.Tensor:
        along = min(COLUMN, shape[self.k_major] & -shape[self.k_major])
        across = WARPGROUP // along
        threads = (
            cute.make_layout((across, along), stride=(along, 1))
            if self.k_major
            else cute.make_layout((along, across))
        )
        return cute.local_partition(tile, threads, cute.arch.thread_idx()[0] % WARPGROUP)


@dataclass(frozen=True)
class ThreadLoader:
    """Has the methods of `Loader`. An operand that is aligned still comes by TMA."""

    ring: Ring
    a: ThreadTiles | TmaTiles
    b: ThreadTiles | TmaTiles

    @staticmethod
    def create(
        spec: KernelSpec, ring: Ring, operands: tuple, stages: tuple, policies: CachePolicies
    ) -> "ThreadLoader":
        majors = (spec.signature.a_major, spec.signature.b_major)
        a, b = (
            operand.whole.tiles(sX, policy)
            if isinstance(operand, OperandMaps)
            else ThreadTiles(operand, sX, k_major=major == "k")
            for operand, sX, policy, major in zip(operands, stages, policies, majors, strict=False)
        )
        return ThreadLoader(ring, a, b)

    def prefetch(self, work: Work, steps: tuple) -> None:
        pass

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        leader = cute.arch.warp_idx() % 4 == 0
        for step in cutlass.range(work.steps, unroll=1):
            self.ring.wait_empty(position + step)
            if leader:
                self._load_by_tma(work, step, position + step)
            self._load_by_threads(work, step, position + step)

    def _load_by_tma(self, work: Work, step: Int32, position: Uint32) -> None:
        loads = [(x, tile) for x, tile in self._tiles(work, step) if isinstance(x, TmaTiles)]
        tma_bytes = sum(cute.size(operand.box) * operand.element_bytes for operand, _ in loads)
        barrier = self.ring.expect_loads(position, tma_bytes)
        for operand, tile in loads:
            operand.load(tile, self.ring.stage(position), barrier)

    def _load_by_threads(self, work: Work, step: Int32, position: Uint32) -> None:
        for operand, tile in self._tiles(work, step):
            if isinstance(operand, ThreadTiles):
                operand.load(tile, self.ring.stage(position))
        self.ring.publish_stores(position)

    def _tiles(self, work: Work, step: Int32) -> list[tuple]:
        k = work.first_step + step
        return [(self.a, (work.m, k, work.batch)), (self.b, (work.n, k, work.batch))]
