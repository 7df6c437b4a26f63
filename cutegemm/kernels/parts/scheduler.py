"""Which tiles a worker computes, in which order, and which of their steps along K.

This is integer arithmetic with no branch, so the same code runs on the GPU's registers and, in
the tests, on Python's ints.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutlass import Constexpr, Int32, Uint32, Uint64

from cutegemm.kernels.parts.schedule import Divisor, Schedule

Int = Any  # a Python int, or the DSL's Uint32


def divisor_placeholder() -> Divisor:
    """Make a `Divisor` of the types that a kernel is compiled for."""
    return Divisor(Uint32(0), Uint64(0), Uint32(0))


class Work(NamedTuple):
    """Steps `first_step` to `first_step + steps` of one block's tile."""

    top: Int  # the tile's first row and column in the output
    left: Int
    bottom: Int  # the rows from here on are beyond the matrix, or beyond the tile's group
    right: Int  # the columns from here on are beyond the matrix, or another tile's
    batch: tuple[Int, Int]
    first_step: Int
    steps: Int
    rotation: Int = 0  # the loads start this far into the steps, and wrap round
    slot: Int = 0  # where in the workspace a shared tile's partial sums go
    depth: tuple[Int, Int] | None = None  # where the tile's group starts and ends along K

    def k_tile(self, step: Int) -> Int:
        turned = step + self.rotation
        return self.first_step + select(turned < self.steps, turned, turned - self.steps)


def signed(value: Any) -> Any:
    """Convert work to Int32, as coordinates are. The scheduler counts in Uint32."""
    if isinstance(value, tuple):
        return (
            Work._make(map(signed, value)) if isinstance(value, Work) else tuple(map(signed, value))
        )
    return None if value is None else Int32(value)


def select(condition: Any, if_true: Int, if_false: Int) -> Int:
    return if_false + (if_true - if_false) * condition


def least(x: Int, y: Int) -> Int:
    return select(x < y, x, y)


def locate(schedule: Schedule, tile: Int) -> tuple[Int, Int, tuple[Int, Int]]:
    """Return a tile's (m, n, batch).

    The order runs down a band of rows, then on to the next column, so the tiles in flight form
    a compact block whose operands L2 can share. Odd bands run from right to left: they start on
    the columns of B that the band before has just left in L2.
    """
    matrix, tile = schedule.per_matrix.divmod(tile)
    outer, inner = schedule.inner_batch.divmod(matrix)
    band, tile = schedule.per_band.divmod(tile)
    n, m = (
        select(band == schedule.last_band_index, in_last, in_full)
        for in_last, in_full in zip(
            schedule.last_band.divmod(tile), schedule.band.divmod(tile), strict=True
        )
    )
    n = select(band % 2, schedule.tiles_n - 1 - n, n)
    return band * schedule.band.value + m, n, (inner, outer)


def share_start(schedule: Schedule, worker: Int) -> Int:
    """Where a worker's share begins, among the steps of all the shared tiles."""
    shared_steps = schedule.shared_tiles * schedule.steps.value
    return schedule.sharers.divmod(least(worker, schedule.sharers.value) * shared_steps)[0]


def slots_of(schedule: Schedule, shared_tile: Int) -> tuple[Int, Int]:
    """The range of workspace slots that hold a shared tile's partial sums, in the order of K."""
    steps = schedule.steps.value
    first, last = (
        ((step + 1) * schedule.sharers.value - 1) // (schedule.shared_tiles * steps)  # its worker
        for step in (shared_tile * steps, (shared_tile + 1) * steps - 1)
    )
    return first + shared_tile, last + shared_tile + 1


@dataclass(frozen=True)
class Scheduler:
    """The work of block `rank` in cluster `worker`: its whole tiles, then its shared ones."""

    schedule: Schedule
    extent: tuple[Int, Int]  # the output's rows and columns
    worker: Int
    rank: Int
    tile_rows: Constexpr[int]
    tile_columns: Constexpr[int | None]  # None if the schedule gives the width
    cluster_role: Constexpr[Literal["multicast", "split"] | None]  # of the blocks of a cluster

    @property
    def width(self) -> Int:
        return self.tile_columns or self.schedule.width

    def after_wait(self) -> "Scheduler":
        """Return the scheduler to use once the kernel before has ended, and may be read."""
        return self

    def whole_count(self) -> Int:
        workers = self.schedule.workers
        return workers.divmod(self.schedule.whole_tiles + workers.value - 1 - self.worker)[0]

    def whole(self, item: Int) -> Work:
        schedule = self.schedule
        first, end = 0, schedule.steps.value
        if self.cluster_role == "split":
            first, end = (schedule.splits.divmod((self.rank + i) * end)[0] for i in (0, 1))
        return self.part(self.worker + item * schedule.workers.value, first, end)

    def part(self, index: Int, first: Int, end: Int) -> Work:
        """Return this block's work on the steps from `first` to `end` of any tile."""
        return self._work(locate(self.schedule, index), first, end)

    def shared_count(self) -> Int:
        start, stop = self._share()
        steps = self.schedule.steps
        return (steps.divmod(stop + steps.value - 1)[0] - steps.divmod(start)[0]) * (stop > start)

    def shared(self, item: Int) -> Work:
        """Return the worker's part of one of its shared tiles.

        Workers share loads in L2 only if they are at the same K at the same time.
        So a worker takes its shared tiles last first: every part that starts a tile then starts
        at once, and every part that ends one ends at once. A part from the middle of a tile is
        rotated to be at a multiple of its length when the others are at 0.
        """
        start, stop = self._share()
        steps = self.schedule.steps.value
        shared_tile = self.schedule.steps.divmod(stop - 1)[0] - item
        origin = shared_tile * steps
        first, end = start - least(start, origin), least(stop - origin, steps)
        length = end - first
        rotation = (length - first % length) % length * (end < steps)
        slot = self.worker + shared_tile  # along K one or both grow, so no two are equal
        work = self.part(self.schedule.whole_tiles + shared_tile, first, end)
        return work._replace(rotation=rotation, slot=slot)

    def cluster(self) -> tuple[Int, Int, Int, Int]:
        """This block's row and column in its cluster, and how many the cluster has of each."""
        if self.cluster_role != "multicast":
            return 0, 0, 1, 1
        column, row = self.schedule.cluster_m.divmod(self.rank)
        return row, column, self.schedule.cluster_m.value, self.schedule.cluster_n

    def sharers_of(self, operand: int) -> tuple[Int, Int, Int]:
        """The blocks in a row of the cluster share a's tile, and those in a column b's.

        Returns which of them this block is, how many they are, and the mask of their ranks.
        """
        row, column, rows, columns = self.cluster()
        if operand == 0:
            return column, columns, sum((j < columns) * (1 << rows * j + row) for j in range(4))
        return row, rows, (1 << rows) - 1 << rows * column

    def _share(self) -> tuple[Int, Int]:
        return share_start(self.schedule, self.worker), share_start(self.schedule, self.worker + 1)

    def _work(self, tile: tuple, first: Int, end: Int) -> Work:
        (m, n, batch), (row, column, rows, columns) = tile, self.cluster()
        top = (m * rows + row) * self.tile_rows
        left = (n * columns + column) * self.width
        right = least(left + self.width, self.extent[1])
        return Work(top, left, self.extent[0], right, batch, first, end - first)
