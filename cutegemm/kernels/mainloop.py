"""The two ends of the ring: the producer's TMA loads and a consumer's wgmmas."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int16, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cutegemm.kernels.arguments import DTYPES
from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Work, least, select
from cutegemm.kernels.tma import TensorMap, TmaTiles, swizzled
from cutegemm.planning.schedule import CachePolicies
from cutegemm.planning.spec import WARPGROUP, WGMMA_ROWS, KernelSpec


def stage_layouts(spec: KernelSpec) -> tuple[cute.ComposedLayout, cute.ComposedLayout]:
    """A's (M, K, STAGE) and B's (N, K, STAGE), each with the major mode it has in memory."""
    config, signature = spec.config, spec.signature
    dtype, depth = DTYPES[signature.dtype], (config.tile_k, config.stages)
    return (
        swizzled(dtype, (config.tile_m, *depth), major=int(signature.a_major == "k")),
        swizzled(dtype, (config.tile_n, *depth), major=int(signature.b_major == "k")),
    )


def wgmma(spec: KernelSpec) -> cute.TiledMma:
    """One warpgroup's instruction: 64 rows by the whole width of the tile, 16 deep."""
    signature = spec.signature
    majors = (
        OperandMajorMode.K if major == "k" else OperandMajorMode.MN
        for major in (signature.a_major, signature.b_major)
    )
    shape = (WGMMA_ROWS, spec.config.tile_n, 16)
    source = warpgroup.OperandSource.SMEM
    op = warpgroup.MmaF16BF16Op(DTYPES[signature.dtype], Float32, shape, source, *majors)
    return cute.make_tiled_mma(op)


@dataclass(frozen=True)
class Loader:
    """The producer warp."""

    ring: Ring
    a: TmaTiles
    b: TmaTiles
    a_options: dict
    b_options: dict

    @staticmethod
    def create(
        ring: Ring,
        maps: tuple[TensorMap, TensorMap],
        stages: tuple[cute.Tensor, cute.Tensor],
        policies: CachePolicies,
        rank: Uint32,
    ) -> "Loader":
        """The blocks in a row of the cluster share A's tile, and those in a column B's."""
        rows, columns = ring.config.cluster_m, ring.config.cluster_n
        row, column = Int32(rank % rows), Int32(rank // rows % columns)
        a_options, b_options = {"cache_policy": policies.a}, {"cache_policy": policies.b}
        if columns > 1:
            a_options["mcast_mask"] = Int16(sum(1 << rows * j for j in range(columns)) << row)
        if rows > 1:
            b_options["mcast_mask"] = Int16((1 << rows) - 1 << rows * column)
        a, b = maps[0].tiles(stages[0], column, columns), maps[1].tiles(stages[1], row, rows)
        return Loader(ring, a, b, a_options, b_options)

    @cute.jit
    def prefetch(self, work: Work, steps: Uint32) -> None:
        """Call the first steps into L2. Should they then be written, L2 holds the new values."""
        for step in cutlass.range(Int32(least(steps, work.steps)), unroll=1):
            self.a.prefetch((work.m, work.first_step + step, work.batch))
            self.b.prefetch((work.n, work.first_step + step, work.batch))

    @cute.jit
    def load(self, work: Work, position: Uint32, backwards: Uint32) -> None:
        for step in cutlass.range(work.steps, unroll=1):
            k = work.first_step + select(Int32(backwards), work.steps - 1 - step, step)
            stage = self.ring.stage(position + step)
            self.ring.wait_empty(position + step)
            barrier = self.ring.expect_loads(position + step)
            self.a.load((work.m, k, work.batch), stage, barrier, **self.a_options)
            self.b.load((work.n, k, work.batch), stage, barrier, **self.b_options)


@dataclass(frozen=True)
class Multiplier:
    """A consumer warpgroup. A tile is `begin`, `proceed` and `end`, in that order.

    wgmma is asynchronous: what the caller does between these runs beside the tensor cores.
    """

    spec: KernelSpec
    ring: Ring
    tCrA: cute.Tensor  # (MMA, MMA_M, MMA_K, STAGE), of descriptors
    tCrB: cute.Tensor  # (MMA, MMA_N, MMA_K, STAGE)
    acc: cute.Tensor  # (MMA, MMA_M, MMA_N)

    @staticmethod
    def create(
        spec: KernelSpec, ring: Ring, stages: tuple[cute.Tensor, cute.Tensor], part: Int32
    ) -> "Multiplier":
        """`part` says which rows of the tile are this consumer's."""
        config, mma = spec.config, wgmma(spec)
        sA = cute.local_tile(stages[0], (config.consumer_rows, config.tile_k), (part, 0, None))
        whole = mma.get_slice(0)  # every thread names the same operands
        return Multiplier(
            spec,
            ring,
            mma.make_fragment_A(whole.partition_A(sA)),
            mma.make_fragment_B(whole.partition_B(stages[1])),
            cute.make_rmem_tensor(
                mma.partition_shape_C((config.consumer_rows, config.tile_n)), Float32
            ),
        )

    def multiply(self, position: Uint32, steps: Int32) -> None:
        self.begin(position)
        self.proceed(position, steps)
        self.end(position, steps)

    def begin(self, position: Uint32) -> None:
        self._issue(position, overwrite=True)

    @cute.jit
    def proceed(self, position: Uint32, steps: Int32) -> None:
        for step in cutlass.range(1, steps, unroll=1):
            self._issue(position + step, overwrite=False)
            # One step stays in flight. The one before has read its stage, which can be refilled.
            warpgroup.wait_group(1)
            self.ring.release(position + step - 1)

    def end(self, position: Uint32, steps: Int32) -> None:
        warpgroup.wait_group(0)  # keeps the epilogue from reading sums that are still being made
        self.ring.release(position + steps - 1)

    def _issue(self, position: Uint32, overwrite: bool) -> None:
        mma, stage = wgmma(self.spec), self.ring.stage(position)
        self.ring.wait_full(position)
        warpgroup.fence()  # orders the epilogue's reads of the accumulators before these writes
        for k in range(cute.size(self.tCrA, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
            a, b = self.tCrA[None, None, k, stage], self.tCrB[None, None, k, stage]
            cute.gemm(mma, self.acc, a, b, self.acc)
        warpgroup.commit_group()


def store_sums(spec: KernelSpec, acc: cute.Tensor, tile: cute.Tensor, thread: Int32) -> None:
    """Write a cooperative consumer's accumulators, as they are, to their places in a tile."""
    config = spec.config
    rows = cute.local_tile(tile, (config.consumer_rows, config.tile_n), (thread // WARPGROUP, 0))
    cute.autovec_copy(acc, wgmma(spec).get_slice(thread % WARPGROUP).partition_C(rows))
