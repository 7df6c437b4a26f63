"""The producers' end of the pipeline: loads by TMA."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32

from cutegemm.kernels.gemm.device.arguments import Tensors
from cutegemm.kernels.gemm.device.im2col import ImageBoxes, describe_image, find_tap
from cutegemm.kernels.gemm.device.joined import Joined, JoinedLoader
from cutegemm.kernels.gemm.device.mainloop import stage_panels
from cutegemm.kernels.gemm.plan import Geometry
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.scheduler import Scheduler, Work, least
from cutegemm.kernels.parts.tma import Boxes, Origin, Panels, Slot, TailedBoxes, TensorMap


class OperandMaps(NamedTuple):
    """Two views of a tensor: as a block's slice of a tile, and as the pieces of a tile at its edge.

    TMA takes several times as long to fill a row beyond the edge with zeros as to load a real one.
    Such rows only make results that are never stored, so they are better not loaded at all. The
    blocks that share an edge tile load one piece each, unless groups make its size unknown.
    """

    slices: TensorMap
    pieces: TensorMap | None  # unless K is the major mode, the panels are the pieces


class SharedTile(NamedTuple):
    """An operand's tile, and how the `blocks` that need it divide its loads."""

    spec: KernelSpec
    operand: int  # 0 for a, 1 for b
    panels: Panels
    blocks: Int32 | int  # 1, 2 or 4
    along_k: Any  # a convolution's `Walk`, or where a tail starts along K, or ()

    @property
    def is_image(self) -> bool:
        return self.spec.signature.im2col == self.operand

    @property
    def rows(self) -> Int32 | int:
        """The rows that one tensor has in a stage."""
        return (
            self.spec.columns
            if self.operand and self.spec.signature.gated
            else self.panels.shape[0]
        )

    @property
    def slice_lines(self) -> Int32 | int:
        return (self.rows if self.panels.major else self.spec.config.tile_k) >> (self.blocks >> 1)

    @property
    def fits_edge(self) -> bool:
        return bool(self.panels.major) and self.spec.signature.groups != "mn"[self.operand]

    def piece_rows(self, edge: Int32) -> Int32 | int:
        if self.fits_edge:
            return (edge + self.blocks - 1) >> (self.blocks >> 1)
        return self.spec.piece_rows[self.operand]

    def describe(self, tensor: cute.Tensor | Joined) -> OperandMaps | Joined:
        if isinstance(tensor, Joined):
            return tensor._replace(parts=tuple(map(self.describe, tensor.parts)))
        slices = self._map(tensor, self.slice_lines)
        if not self.panels.major:
            return OperandMaps(slices, None)
        edge = (tensor.shape[0] - 1) % self.rows + 1
        return OperandMaps(slices, self._map(tensor, self.piece_rows(edge)))

    def _map(self, tensor: cute.Tensor, lines: Int32 | int) -> TensorMap:
        if self.is_image:
            return describe_image(self.along_k, tensor.iterator.toint(), self.panels, lines)
        return TensorMap.of(tensor, self.panels, lines, self.spec.signature.groups == "k")

    def boxes(
        self, maps: list[TensorMap], panels: Any, memory: Any, lines: Any, policy: Any
    ) -> tuple[Boxes, ...]:
        """Return the boxes of each tensor that has a part of the tile, given any tails' too."""
        rest = panels, memory, lines, policy
        if self.spec.signature.has_tail:
            pairs = zip(maps[: len(maps) // 2], maps[len(maps) // 2 :], strict=True)
            return tuple(TailedBoxes(head, *rest, tail, self.along_k) for head, tail in pairs)
        if self.is_image:
            return tuple(ImageBoxes(each, *rest, self.along_k) for each in maps)
        return tuple(Boxes(each, *rest) for each in maps)


def describe_operands(
    spec: KernelSpec, tensors: Tensors, geometry: Geometry, width: Int32 | None
) -> tuple[tuple, ...]:
    """Make a's and b's tensor maps. An operand that TMA cannot address stays a plain tensor."""
    signature = spec.signature
    aligned = (
        signature.a_aligned and not (signature.packing or signature.gathers),
        signature.b_aligned,
    )
    sharers = (Int32(geometry.schedule.cluster_n), Int32(geometry.schedule.cluster_m.value))
    panels = stage_panels(spec, width)
    return tuple(
        tuple(map(SharedTile(spec, x, panels[x], sharers[x], geometry.image).describe, parts))
        if aligned[x]
        else parts
        for x, parts in enumerate((tensors.a, tensors.b))
    )


@dataclass(frozen=True)
class Loader:
    """One warp, of which one lane is at work, loading one operand.

    Each operand has a warp of its own, since one warp that issued both cannot keep up with the
    smallest tiles. This is `block` of those that need a tile: each sends all its slice.
    """

    spec: KernelSpec
    pipeline: Pipeline
    tile: SharedTile
    slices: tuple[Boxes, ...]  # for each tensor that has a part of the tile
    pieces: tuple[Boxes, ...]
    block: Int32 | int
    receivers: Int16

    @staticmethod
    def create(
        spec: KernelSpec,
        pipeline: Pipeline,
        scheduler: Scheduler,
        along_k: Any,
        operand: int,
        maps: tuple,
        stages: tuple[Panels, cute.Pointer],
        policy: Int64,
    ) -> "Loader | JoinedLoader":
        if isinstance(joined := maps[0], Joined):
            create = functools.partial(Loader.create, spec, pipeline, scheduler, along_k, operand)
            loaders = tuple(create((part,), stages, policy) for part in joined.parts)
            return JoinedLoader(spec, pipeline, loaders, joined.starts)
        block, blocks, receivers = scheduler.sharers_of(operand)
        if spec.config.can_multicast:
            block, blocks = Int32(block), Int32(blocks)
        tile = SharedTile(spec, operand, stages[0], blocks, along_k)
        piece_rows = spec.piece_rows[operand]
        slices = tile.boxes([x.slices for x in maps], *stages, tile.slice_lines, policy)
        pieces = tile.boxes([x.pieces for x in maps if x.pieces], *stages, piece_rows, policy)
        return Loader(spec, pipeline, tile, slices, pieces, block, Int16(receivers))

    @cute.jit
    def prefetch(self, work: Work, steps: tuple) -> None:
        """Prefetch the first steps into L2. If they are then written, L2 has the new values."""
        if self._rows_inside(work) >= self._whole_rows():
            for step in cutlass.range(Int32(least(steps[self.tile.operand], work.steps)), unroll=1):
                with cute.arch.elect_one():
                    for boxes, origin, _ in self._slice(work, step, 0):
                        boxes.prefetch(origin)

    @cute.jit
    def load(self, work: Work, position: Uint32) -> None:
        if self.tile.blocks > 1:
            self._load(work, position, self.receivers)
        else:  # a multicast is slower, even to one block
            self._load(work, position, None)

    @cute.jit
    def _load(self, work: Work, position: Uint32, receivers: Int16 | None) -> None:
        rows, inside = self._whole_rows(), self._rows_inside(work)
        fits, piece_rows = self.tile.fits_edge, self.tile.piece_rows(inside)
        row_bytes = len(self.slices) * self.spec.config.tile_k * self.spec.signature.item_bytes
        if inside > rows - (1 if cutlass.const_expr(fits) else piece_rows):
            for step in cutlass.range(work.steps, unroll=1):
                stage = self.pipeline.wait_empty(position + step)
                with cute.arch.elect_one():
                    barrier = self.pipeline.expect_loads(stage, rows * row_bytes)
                    _issue(self._slice(work, step, stage), barrier, receivers)
        else:
            if cutlass.const_expr(fits):
                count = self.tile.blocks
            else:
                count = Int32(Uint32(inside + piece_rows - 1) // piece_rows)
            for step in cutlass.range(work.steps, unroll=1):
                stage = self.pipeline.wait_empty(position + step)
                with cute.arch.elect_one():
                    barrier = self.pipeline.expect_loads(stage, count * piece_rows * row_bytes)
                    if cutlass.const_expr(fits):
                        if inside > 0:
                            row = self.block * piece_rows
                            piece = self._k_panels(self.pieces, row, work, step, stage)
                            _issue(piece, barrier, receivers)
                    elif cutlass.const_expr(len(self.pieces) > 0):
                        for i in cutlass.range(self.block, count, self.tile.blocks, unroll=1):
                            piece = self._k_panels(self.pieces, i * piece_rows, work, step, stage)
                            _issue(piece, barrier, receivers)
                    else:
                        for i in cutlass.range(count, unroll=1):
                            _issue(self._row_panel(i, work, step, stage), barrier, receivers)

    def _slice(self, work: Work, step: Int32, stage: Int32 | int) -> list[tuple]:
        first = self.slices[0]
        if first.panels.major:
            return self._k_panels(self.slices, self.block * first.lines, work, step, stage)
        panels = range(self._whole_rows() // first.panels.width)
        return [copy for panel in panels for copy in self._row_panel(panel, work, step, stage)]

    def _k_panels(
        self, parts: tuple[Boxes, ...], row: Int32, work: Work, step: Int32, stage: Int32 | int
    ) -> list[tuple]:
        """List the copies of a K-major operand's rows from `row` on, for a whole step."""
        width = parts[0].panels.width
        return [
            (
                boxes,
                self._origin(work, step, row, panel * width),
                Slot(stage, panel, part * self.tile.rows + row),
            )
            for part, boxes in enumerate(parts)
            for panel in range(self.spec.config.tile_k // width)
        ]

    def _row_panel(
        self, panel: Int32 | int, work: Work, step: Int32, stage: Int32 | int
    ) -> list[tuple]:
        """List the copies of one panel of any other operand, for this block's part of the step."""
        width, k = self.tile.panels.width, self.block * self.slices[0].lines
        origin = self._origin(work, step, panel * width, k)
        return [
            (boxes, origin, Slot(stage, part * self.tile.rows // width + panel, k))
            for part, boxes in enumerate(self.slices)
        ]

    def _origin(self, work: Work, step: Int32, row: Int32 | int, k: Int32 | int) -> Origin:
        start, end = work.depth or (0, None)
        k += start + work.k_tile(step) * self.spec.config.tile_k
        k, batch = (
            find_tap(self.tile.along_k, k) if self.spec.signature.sums_taps else (k, work.batch)
        )
        return Origin((work.top, work.left)[self.tile.operand] + row, k, batch, end)

    def _whole_rows(self) -> Int32 | int:
        """Count the rows of a tile that is loaded as slices. One with fewer is loaded as pieces."""
        most = (self.spec.config.tile_m, self.spec.columns)[self.tile.operand]
        return self.tile.rows if self.tile.panels.major else most

    def _rows_inside(self, work: Work) -> Int32:
        rows = work.right - work.left if self.tile.operand else work.bottom - work.top
        return cutlass.max(rows, 0)


def _issue(copies: list[tuple], barrier: cute.Pointer, receivers: Int16 | None) -> None:
    for boxes, origin, slot in copies:
        boxes.load(origin, slot, barrier, receivers)
