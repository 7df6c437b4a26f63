"""The producers' end of the ring: loads by TMA."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32

from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Work, least, select
from cutegemm.kernels.tma import TensorMap, TmaTiles, swizzled

PIECE_K = 64


class OperandMaps(NamedTuple):
    """Two views of an operand: as whole tiles, and as the pieces of a tile at its edge.

    TMA takes several times as long to fill a row beyond the edge with zeros as to load a real one.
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
class Loader:
    """One warp, of which one lane is at work, loading one operand.

    Each operand has a warp of its own, since one warp that issued both cannot keep up with the
    smallest tiles. This is `block` of the `blocks` that need a tile: each sends all its share.
    """

    ring: Ring
    operand: int  # 0 for a, 1 for b
    whole: TmaTiles
    pieces: TmaTiles
    rows: Int32
    block: Int32
    blocks: int

    @staticmethod
    def create(
        ring: Ring, operand: int, maps: OperandMaps, sX: cute.Tensor, policy: Int64, rank: Uint32
    ) -> "Loader":
        """The blocks in a row of the cluster share a's tile, and those in a column b's."""
        rows, columns = ring.config.cluster_m, ring.config.cluster_n
        row, column = Int32(rank % rows), Int32(rank // rows % columns)
        if operand == 0:
            block, blocks, mask = column, columns, sum(1 << rows * j for j in range(columns)) << row
        else:
            block, blocks, mask = row, rows, (1 << rows) - 1 << rows * column
        receivers = Int16(mask) if blocks > 1 else None
        whole = maps.whole.tiles(sX, policy, receivers, block, blocks)
        pieces = maps.pieces.tiles(sX, policy, receivers)
        return Loader(ring, operand, whole, pieces, maps.whole.coordinates.shape[0], block, blocks)

    @cute.jit
    def prefetch(self, work: Work, steps: tuple) -> None:
        """Call the first steps into L2. Should they then be written, L2 holds the new values."""
        tile = (work.m, work.n)[self.operand]
        if (tile + 1) * self.whole.box[0] <= self.rows:
            for step in cutlass.range(Int32(least(steps[self.operand], work.steps)), unroll=1):
                self.whole.prefetch((tile, work.first_step + step, work.batch))

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        (tile_rows, tile_k), piece_rows = self.whole.box, self.pieces.box[0]
        tile, row_bytes = (work.m, work.n)[self.operand], tile_k * self.whole.element_bytes
        inside = cutlass.max(self.rows - tile * tile_rows, 0)
        if inside > tile_rows - piece_rows:
            for step in cutlass.range(work.steps, unroll=1):
                stage, barrier = self.ring.claim(position + step, tile_rows * row_bytes)
                self.whole.load((tile, _k_tile(work, step), work.batch), stage, barrier)
        else:
            count = Int32(Uint32(inside + piece_rows - 1) // piece_rows)
            for step in cutlass.range(work.steps, unroll=1):
                stage, barrier = self.ring.claim(position + step, count * piece_rows * row_bytes)
                self._load_pieces((tile, _k_tile(work, step), work.batch), count, stage, barrier)

    @cute.jit
    def _load_pieces(self, tile: tuple, count: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        row, k, batch = tile
        down, deep = self.whole.box[0] // self.pieces.box[0], self.whole.box[1] // PIECE_K
        for first in cutlass.range_constexpr(0, down - 1, self.blocks):
            i = first + self.block if self.blocks > 1 else first
            if i < count:
                for j in cutlass.range_constexpr(deep):
                    piece = (row * down + i, k * deep + j, batch)
                    self.pieces.load(piece, stage, barrier, within=(i, j))


def _k_tile(work: Work, step: Int32) -> Int32:
    turned = step + work.rotation
    return work.first_step + select(turned < work.steps, turned, turned - work.steps)
