"""Tensors as TMA sees them: a descriptor, swizzled buffers in shared memory, and tiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int64, Numeric
from cutlass.cute.nvgpu import cpasync, warpgroup


def swizzled(dtype: type[Numeric], shape: tuple[int, int, int], major: int) -> cute.ComposedLayout:
    """(rows, columns, buffers) with `major` contiguous, in the widest swizzle that fits it."""
    span = shape[major] * dtype.width // 8
    width = next(width for width in (128, 64, 32) if span % width == 0)
    kind = warpgroup.SmemLayoutAtomKind[f"{'K' if major else 'MN'}_SW{width}"]
    atom = warpgroup.make_smem_layout_atom(kind, dtype)
    return cute.tile_to_shape(atom, shape, order=(0, 1, 2) if major else (1, 0, 2))


def buffers_at(pointer: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
    """The hardware swizzles addresses, not offsets, so the swizzle goes on the pointer."""
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


class TensorMap(NamedTuple):
    """Made on the host, and passed to the kernel by value."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor  # (ROWS, COLUMNS, INNER_BATCH, OUTER_BATCH)

    @staticmethod
    def to_load(tensor: cute.Tensor, layout: cute.ComposedLayout, blocks: int = 1) -> "TensorMap":
        """With several `blocks`, each loads one slice of a tile and sends it to them all."""
        op = (
            cpasync.CopyBulkTensorTileG2SMulticastOp()
            if blocks > 1
            else cpasync.CopyBulkTensorTileG2SOp()
        )
        return TensorMap(*cpasync.make_tiled_tma_atom(op, tensor, layout, _tile(layout), blocks))

    @staticmethod
    def to_store(tensor: cute.Tensor, layout: cute.ComposedLayout) -> "TensorMap":
        op = cpasync.CopyBulkTensorTileS2GOp()
        return TensorMap(*cpasync.make_tiled_tma_atom(op, tensor, layout, _tile(layout)))

    def tiles(self, buffers: cute.Tensor, block: Any = 0, blocks: int = 1) -> "TmaTiles":
        tiles = cute.flat_divide(self.coordinates, _tile(buffers.layout))
        tXsX, tXgX = cpasync.tma_partition(
            self.atom,
            block,
            cute.make_layout(blocks),
            cute.group_modes(buffers, 0, 2),
            cute.group_modes(cute.group_modes(tiles, 4, 6), 0, 2),
        )
        return TmaTiles(self.atom, tXsX, tXgX)


@dataclass(frozen=True)
class TmaTiles:
    """Moves a tile, named (row, column, batch), between global memory and a buffer.

    A whole warp makes each call, and the DSL elects the lane. A load fills what lies outside the
    tensor with zeros and a store drops it, so ragged edges need no code.
    """

    atom: cute.CopyAtom
    tXsX: cute.Tensor  # (TMA, BUFFER)
    tXgX: cute.Tensor  # (TMA, ROW, COLUMN, BATCH)

    def load(self, tile: tuple, buffer: Any, barrier: cute.Pointer, **options: Any) -> None:
        source, target = self.tXgX[(None, *tile)], self.tXsX[None, buffer]
        cute.copy(self.atom, source, target, tma_bar_ptr=barrier, **options)

    def prefetch(self, tile: tuple) -> None:
        cute.prefetch(self.atom, self.tXgX[(None, *tile)])

    def store(self, buffer: Any, tile: tuple, policy: Int64) -> None:
        source, target = self.tXsX[None, buffer], self.tXgX[(None, *tile)]
        cute.copy(self.atom, source, target, cache_policy=policy)
        cute.arch.cp_async_bulk_commit_group()


def _tile(layout: cute.Layout | cute.ComposedLayout) -> tuple[int, int]:
    return cute.size(layout, mode=[0]), cute.size(layout, mode=[1])
