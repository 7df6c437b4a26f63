"""The producer's end of the ring: loads by TMA."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32

from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Work, least, select
from cutegemm.kernels.tma import TensorMap, TmaTiles, swizzled
from cutegemm.planning.schedule import CachePolicies, Schedule

PIECE_K = 64

Count = Any  # an Int32, or a Python int where it is known when tracing


class OperandMaps(NamedTuple):
    """Two views of an operand: as whole tiles, and as the pieces of a tile at its edge.

    TMA takes three times as long to fill a row beyond the edge with zeros as to load a real one.
    Such rows only make sums that are never stored, so they are better not loaded at all.
    """

    whole: TensorMap
    pieces: TensorMap

    @staticmethod
    def of(
        tensor: cute.Tensor, layout: cute.ComposedLayout, blocks: int, major: int, piece_rows: int
    ) -> "OperandMaps":
        pieces = swizzled(tensor.element_type, (piece_rows, PIECE_K, 1), major)
        return OperandMaps(
            TensorMap.to_load(tensor, layout, slices=blocks, multicast=blocks > 1),
            TensorMap.to_load(tensor, pieces, multicast=blocks > 1),
        )


@dataclass(frozen=True)
class OperandLoader:
    """This is `block` of the `blocks` that need the same tile. Each sends them all its share."""

    whole: TmaTiles
    pieces: TmaTiles
    rows: Int32
    block: Int32
    blocks: int

    @staticmethod
    def create(
        maps: OperandMaps, sX: cute.Tensor, policy: Int64, block: Int32, blocks: int, mask: Int16
    ) -> "OperandLoader":
        receivers = mask if blocks > 1 else None
        return OperandLoader(
            maps.whole.tiles(sX, policy, receivers, block, blocks),
            maps.pieces.tiles(sX, policy, receivers),
            maps.whole.coordinates.shape[0],
            block,
            blocks,
        )

    @property
    def all_pieces(self) -> int:
        return self.whole.box[0] // self.pieces.box[0]

    def count_pieces(self, tile: Int32) -> Int32:
        """Of one tile's rows, those that reach into the operand."""
        tile_rows, piece_rows = self.whole.box[0], self.pieces.box[0]
        inside = cutlass.min(cutlass.max(self.rows - tile * tile_rows, 0), tile_rows)
        return Int32(Uint32(inside + piece_rows - 1) // piece_rows)

    def bytes_of(self, count: Count) -> Int32:
        return count * (self.pieces.box[0] * self.whole.box[1] * self.whole.element_bytes)

    @cute.jit
    def load(self, tile: tuple, count: Count, stage: Int32, barrier: cute.Pointer) -> None:
        row, k, batch = tile
        down, deep = self.all_pieces, self.whole.box[1] // PIECE_K
        if count == down:
            self.whole.load(tile, stage, barrier)
        else:
            for i in cutlass.range(self.block, count, self.blocks, unroll=1):
                for j in cutlass.range_constexpr(deep):
                    piece = (row * down + i, k * deep + j, batch)
                    self.pieces.load(piece, stage, barrier, within=(i, j))

    @cute.jit
    def prefetch(self, tile: Int32, work: Work, steps: Uint32) -> None:
        if (tile + 1) * self.whole.box[0] <= self.rows:
            for step in cutlass.range(Int32(least(steps, work.steps)), unroll=1):
                self.whole.prefetch((tile, work.first_step + step, work.batch))


@dataclass(frozen=True)
class Loader:
    """One warp, of which one lane is at work."""

    ring: Ring
    a: OperandLoader
    b: OperandLoader

    @staticmethod
    def create(
        ring: Ring,
        maps: tuple[OperandMaps, OperandMaps],
        stages: tuple[cute.Tensor, cute.Tensor],
        policies: CachePolicies,
        rank: Uint32,
    ) -> "Loader":
        """The blocks in a row of the cluster share A's tile, and those in a column B's."""
        rows, columns = ring.config.cluster_m, ring.config.cluster_n
        row, column = Int32(rank % rows), Int32(rank // rows % columns)
        same_row = Int16(sum(1 << rows * j for j in range(columns)) << row)
        same_column = Int16((1 << rows) - 1 << rows * column)
        return Loader(
            ring,
            OperandLoader.create(maps[0], stages[0], policies.a, column, columns, same_row),
            OperandLoader.create(maps[1], stages[1], policies.b, row, rows, same_column),
        )

    def prefetch(self, work: Work, schedule: Schedule) -> None:
        """Call the first steps into L2. Should they then be written, L2 holds the new values."""
        self.a.prefetch(work.m, work, schedule.prefetch_a)
        self.b.prefetch(work.n, work, schedule.prefetch_b)

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        pieces = self.a.count_pieces(work.m), self.b.count_pieces(work.n)
        # Traced twice, so that the loop for the usual tile holds no test and no arithmetic.
        if (pieces[0] == self.a.all_pieces) & (pieces[1] == self.b.all_pieces):
            self._load(work, position, self.a.all_pieces, self.b.all_pieces)
        else:
            self._load(work, position, *pieces)

    @cute.jit
    def _load(self, work: Work, position: Uint32, a_pieces: Count, b_pieces: Count) -> None:
        stage_bytes = self.a.bytes_of(a_pieces) + self.b.bytes_of(b_pieces)
        for step in cutlass.range(work.steps, unroll=1):
            turned = step + work.rotation
            k = work.first_step + select(turned < work.steps, turned, turned - work.steps)
            stage = self.ring.stage(position + step)
            self.ring.wait_empty(position + step)
            barrier = self.ring.expect_loads(position + step, stage_bytes)
            self.a.load((work.m, k, work.batch), a_pieces, stage, barrier)
            self.b.load((work.n, k, work.batch), b_pieces, stage, barrier)
