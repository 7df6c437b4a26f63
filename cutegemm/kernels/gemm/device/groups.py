"""Grouped products: a small kernel lists the tiles, and the main kernel's scheduler reads the list.

The offsets stay on the GPU, and only the first kernel reads them. Each is clamped to between the
largest before it and the extent, so whatever they hold, the groups are disjoint and in bounds.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutegemm.kernels.gemm.plan import LIST_FIELDS, Geometry
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.kernels.parts.schedule import Schedule
from cutegemm.kernels.parts.scheduler import Int, Scheduler, Work, least, select

THREADS = 256
LISTING_BLOCKS = 1024  # at most: each reads the offsets before its own, so more would be quadratic
CLEARING_BLOCKS = 128


def make_scheduler(
    spec: KernelSpec, schedule: Schedule, extent: tuple, worker: Int, rank: Int, tile_list: Int64
) -> Scheduler:
    config = spec.config
    role = "split" if config.split == "cluster" else "multicast" if config.can_multicast else None
    columns = None if config.narrowest else spec.columns
    fields = schedule, extent, worker, rank, config.tile_m, columns, role
    if spec.signature.groups:
        return GroupScheduler(*fields, spec, list_entries(tile_list))
    return Scheduler(*fields)


def list_entries(tile_list: Int64) -> cute.Tensor:
    """View (FIELD, ENTRY). Entry 0 is the count, and each later one (group, m, n, start, end)."""
    pointer = cute.make_ptr(Int32, tile_list, cutlass.AddressSpace.gmem, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout((LIST_FIELDS, 2**31 // LIST_FIELDS - 1)))


class _PlainDivisor(NamedTuple):
    """A `Divisor` whose value the host did not know."""

    value: Int

    def divmod(self, dividend: Int) -> tuple[Int, Int]:
        return dividend // self.value, dividend % self.value


@dataclass(frozen=True)
class GroupScheduler(Scheduler):
    spec: cutlass.Constexpr[KernelSpec]
    entries: cute.Tensor

    def after_wait(self) -> "GroupScheduler":
        """Complete the schedule with the number of tiles, which only the list holds.

        For stream-K the host's `sharers` is the most parts that a tile of the last wave may have.
        """
        count, schedule = Uint32(self.entries[0, 0]), self.schedule
        if self.spec.config.split != "stream":
            return replace(self, schedule=schedule._replace(whole_tiles=count))
        last = schedule.workers.divmod(count)[1]
        parts = least(schedule.sharers.value, schedule.workers.value // select(last > 0, last, 1))
        shared = last * (parts > 1)
        sharers = _PlainDivisor(select(shared > 0, shared * parts, 1))
        changes = {"whole_tiles": count - shared, "shared_tiles": shared, "sharers": sharers}
        return replace(self, schedule=schedule._replace(**changes))

    def part(self, index: Int, first: Int, end: Int) -> Work:
        """Along K the groups differ in depth, so the schedule's steps stand for equal parts."""
        group, m, n, start, stop = self.entry(index)
        if self.spec.signature.groups == "n":
            work = self._work((n, m, (group, 0)), first, end)
            return work._replace(
                left=(left := start + work.left), right=least(left + self.width, stop)
            )
        work = self._work((m, n, (group, 0)), first, end)
        if self.spec.signature.groups == "m":
            return work._replace(top=start + work.top, bottom=stop)
        # Every part takes a step. Beyond the group's end TMA loads zeros.
        tile_k, parts = self.spec.config.tile_k, self.schedule.steps
        steps = (stop - start + tile_k - 1) // tile_k
        steps = select(steps > parts.value, steps, parts.value)
        if self.spec.config.split == "none":
            return work._replace(steps=steps, depth=(start, stop))
        first, end = (parts.divmod(bound * steps)[0] for bound in (first, end))
        return work._replace(first_step=first, steps=end - first, depth=(start, stop))

    def entry(self, index: Int) -> list[Int]:
        """Read a tile's entry. A worker with no tile asks too, and may be beyond the list."""
        index = Int32(least(1 + index, self.schedule.whole_tiles + self.schedule.shared_tiles))
        return [Uint32(self.entries[i, index]) for i in range(LIST_FIELDS)]


def order_in_group(tile: Int, tiles_m: Int, tiles_n: Int, band: Int) -> tuple[Int, Int]:
    """Return a tile's (m, n) within its group, in the order of `scheduler.locate`."""
    index, rest = tile // (band * tiles_n), tile % (band * tiles_n)
    height = least(band, tiles_m - index * band)
    n = rest // height
    return index * band + rest % height, select(index % 2, tiles_n - 1 - n, n)


class Listing(NamedTuple):
    """What the kernel that lists the tiles is given."""

    mOffsets: cute.Tensor
    extent: Int32  # of the mode that they cut up
    outs: tuple
    schedule: Schedule


def launch_listing(
    spec: KernelSpec, at: dict, geometry: Geometry, outs: tuple, stream: cuda.CUstream
) -> None:
    *extents, groups, _ = geometry.sizes
    mOffsets = cute.make_tensor(cute.make_ptr(Int32, at["offs"], cutlass.AddressSpace.gmem), groups)
    mode = "mnk".index(str(spec.signature.groups))
    extent, last_blocks = extents[mode], 1 if mode == 2 else CLEARING_BLOCKS
    if mode == 1:  # from here on the groups' mode comes first
        outs = tuple(
            cute.make_tensor(x.iterator, cute.select(x.layout, [1, 0, 2, 3])) for x in outs
        )
    list_tiles(spec, Listing(mOffsets, extent, outs, geometry.schedule), at["tile_list"]).launch(
        grid=(cutlass.min(groups, LISTING_BLOCKS) + last_blocks, 1, 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=4,
        preferred_smem_carveout=100,  # as in the main kernel, so that the two can share an SM
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def list_tiles(spec: cutlass.Constexpr[KernelSpec], listing: Listing, tile_list: Int64) -> None:
    """The first blocks each list a run of groups. The others clear the rows left over."""
    mOffsets, extent, outs, schedule = listing
    block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    groups, entries = cute.size(mOffsets), list_entries(tile_list)
    listers = cutlass.min(groups, LISTING_BLOCKS)
    first = Int32(Int64(cutlass.min(block, listers)) * groups // listers)
    stop = Int32(Int64(cutlass.min(block + 1, listers)) * groups // listers)
    cute.arch.griddepcontrol_launch_dependents()  # the main kernel, which starts by waiting
    cute.arch.griddepcontrol_wait()  # the kernel before may still write the offsets, or read a list

    start, before = _scan(spec, listing, first)
    for group in cutlass.range(first, stop, unroll=1):
        end = cutlass.min(cutlass.max(mOffsets[group], start), extent)
        tiles_m = _tiles_m(spec, end - start, outs[0], schedule)
        tiles = Int32(tiles_m * schedule.tiles_n)
        for tile in cutlass.range(thread, tiles, THREADS, unroll=1):
            m, n = order_in_group(Uint32(tile), tiles_m, schedule.tiles_n, schedule.band.value)
            entry = (group, m, n, start, end)
            for i in cutlass.range_constexpr(LIST_FIELDS):
                entries[i, 1 + before + tile] = Int32(entry[i])
        start, before = end, before + tiles
    if block >= listers:
        if (block == listers) & (thread == 0):
            entries[0, 0] = before
        if cutlass.const_expr(spec.signature.groups != "k"):
            for row in cutlass.range(start + block - listers, extent, CLEARING_BLOCKS, unroll=1):
                for column in cutlass.range(thread, outs[0].shape[1], THREADS):
                    for i in cutlass.range_constexpr(len(outs)):
                        outs[i][row, column, 0, 0] = outs[i].element_type(0)


@cute.jit
def _scan(spec: cutlass.Constexpr, listing: Listing, count: Int32) -> tuple[Int32, Int32]:
    """Find where the first `count` groups end, and count their tiles, 32 groups at a time."""
    mOffsets, extent, outs, schedule = listing
    lane, reached, tiles = cute.arch.lane_idx(), Int32(0), Int32(0)
    for first in cutlass.range(0, count, 32, unroll=1):
        offset = mOffsets[cutlass.min(first + lane, count - 1)]
        end = cutlass.min(cutlass.max(offset, reached), extent)
        for doubling in cutlass.range_constexpr(5):  # a running maximum over the lanes
            end = cutlass.max(end, cute.arch.shuffle_sync_up(end, 1 << doubling))
        start = select(lane == 0, reached, cute.arch.shuffle_sync_up(end, 1))
        own = _tiles_m(spec, end - start, outs[0], schedule) * schedule.tiles_n
        tiles += cute.arch.warp_redux_sync(Int32(own) * (first + lane < count), "add")
        reached = cute.arch.shuffle_sync(end, 31)
    return reached, tiles


def _tiles_m(spec: KernelSpec, size: Int32, mOut: cute.Tensor, schedule: Schedule) -> Uint32:
    rows = Uint32(mOut.shape[0] if spec.signature.groups == "k" else size)
    tiles = ceil_div(rows, spec.columns if spec.signature.groups == "n" else spec.config.tile_m)
    return schedule.cluster_m.divmod(tiles + schedule.cluster_m.value - 1)[0]
