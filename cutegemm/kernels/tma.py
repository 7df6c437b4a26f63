"""Tensors as TMA sees them: a descriptor, swizzled buffers in shared memory, and tiles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Numeric
from cutlass.cute.nvgpu import cpasync, warpgroup

from cutegemm.planning.schedule import EVICT_NORMAL


def swizzled(dtype: type[Numeric], shape: tuple[int, int, int], major: int) -> cute.ComposedLayout:
    """(ROWS, COLUMNS, BUFFER), with mode `major` contiguous, in the widest swizzle that fits."""
    width = math.gcd(shape[major] * dtype.width // 8, 128)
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
    box: cute.Layout  # of the shape that one copy moves

    @staticmethod
    def to_load(
        tensor: cute.Tensor, layout: cute.ComposedLayout, slices: int = 1, multicast: bool = False
    ) -> "TensorMap":
        """With several `slices`, that many blocks each load one of every tile."""
        if multicast:
            return TensorMap._of(cpasync.CopyBulkTensorTileG2SMulticastOp(), tensor, layout, slices)
        return TensorMap._of(cpasync.CopyBulkTensorTileG2SOp(), tensor, layout, slices)

    @staticmethod
    def to_store(tensor: cute.Tensor, layout: cute.ComposedLayout) -> "TensorMap":
        return TensorMap._of(cpasync.CopyBulkTensorTileS2GOp(), tensor, layout, 1)

    @staticmethod
    def _of(op: Any, tensor: cute.Tensor, layout: cute.ComposedLayout, slices: int) -> "TensorMap":
        box = cute.size(layout, mode=[0]), cute.size(layout, mode=[1])
        atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, layout, box, slices)
        return TensorMap(atom, coordinates, cute.make_layout(box))

    def prefetch_descriptor(self) -> None:
        cpasync.prefetch_descriptor(self.atom)

    def tiles(
        self,
        buffers: cute.Tensor,
        policy: Int64,
        receivers: Int16 | None = None,
        slice_: Int32 | int = 0,
        slices: int = 1,
    ) -> "TmaTiles":
        """`receivers` masks the ranks of the blocks that a multicast goes to."""
        box = self.box.shape
        tiles = cute.group_modes(cute.flat_divide(self.coordinates, box), 4, 6)
        tXsX, tXgX = cpasync.tma_partition(
            self.atom,
            slice_,
            cute.make_layout(slices),
            cute.group_modes(cute.flat_divide(buffers, box), 0, 2),
            cute.group_modes(tiles, 0, 2),
        )
        options = {"cache_policy": policy} | (
            {} if receivers is None else {"mcast_mask": receivers}
        )
        return TmaTiles(self.atom, box, tXsX, tXgX, options)


@dataclass(frozen=True)
class TmaTiles:
    """Moves a tile, named (row, column, batch), between global memory and a buffer.

    A whole warp makes each call, and the DSL elects the lane. A load fills what lies outside the
    tensor with zeros and a store drops it, so ragged edges need no code. But a store drops only
    whole units of 16 bytes: a row has to end on one.
    """

    atom: cute.CopyAtom
    box: tuple[int, int]
    tXsX: cute.Tensor  # (TMA, ROW, COLUMN, BUFFER): a buffer may hold several tiles
    tXgX: cute.Tensor  # (TMA, ROW, COLUMN, BATCH)
    options: dict[str, Any]

    @property
    def element_bytes(self) -> int:
        return self.tXsX.element_type.width // 8

    def load(
        self, tile: tuple, buffer: Int32 | int, barrier: cute.Pointer, within: tuple = (0, 0)
    ) -> None:
        source, target = self.tXgX[(None, *tile)], self.tXsX[(None, *within, buffer)]
        cute.copy(self.atom, source, target, tma_bar_ptr=barrier, **self.options)

    def prefetch(self, tile: tuple) -> None:
        """With a normal policy: lines that were first to go could be gone before their load."""
        unused = cute.make_ptr(Int64, 0, cute.AddressSpace.smem)
        options = self.options | {"cache_policy": Int64(EVICT_NORMAL), "tma_bar_ptr": unused}
        cute.prefetch(self.atom.with_(**options), self.tXgX[(None, *tile)])

    def store(self, buffer: Int32 | int, tile: tuple) -> None:
        source, target = self.tXsX[None, 0, 0, buffer], self.tXgX[(None, *tile)]
        cute.copy(self.atom, source, target, **self.options)
        cute.arch.cp_async_bulk_commit_group()
