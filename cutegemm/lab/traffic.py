"""What a thread map costs in memory: global sectors, and shared-memory bank conflicts.

A request is one instruction of one warp. The counts are defined as Nsight Compute's are:

    Sectors.requests          l1tex__t_requests_pipe_lsu_mem_global_op_{ld,st}.sum
    Sectors.sectors           l1tex__t_sectors_pipe_lsu_mem_global_op_{ld,st}.sum
    BankConflicts.wavefronts  l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{ld,st}.sum
    BankConflicts.conflicts   l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{ld,st}.sum

A tile is taken to start on a 128-byte boundary, with every thread active.
"""

from dataclasses import dataclass

import numpy as np

from cutegemm.lab.layout import Integers, Layout
from cutegemm.lab.threads import WARP, ThreadMap

SECTOR_BYTES = 32
LINE_BYTES = 128
BANKS = 32
BANK_BYTES = 4
WIDEST_ACCESS_BYTES = 16


@dataclass(frozen=True, eq=False)
class Requests:
    """The instructions that move a tile. Arrays are indexed [request, lane], warp 0's first."""

    access_bytes: int
    addresses: Integers
    coords: Integers

    @property
    def phase_lanes(self) -> int:
        """Shared memory serves 128 bytes at a time: 32 lanes of 4 bytes, 16 of 8, or 8 of 16."""
        return min(WARP, BANKS * BANK_BYTES // self.access_bytes)


@dataclass(frozen=True)
class Sectors:
    """Totals over the requests. `ideal` is the sectors that their bytes would fill if packed."""

    access_bytes: int
    requests: int
    sectors: int
    ideal: int
    lines: int

    @property
    def per_request(self) -> float:
        return self.sectors / self.requests

    @property
    def ideal_per_request(self) -> float:
        return self.ideal / self.requests

    def __str__(self) -> str:
        return (
            f"{self.requests} requests of {self.access_bytes} B a thread, each "
            f"{self.per_request:g} sectors (ideal {self.ideal_per_request:g}) "
            f"in {self.lines / self.requests:g} lines"
        )


@dataclass(frozen=True)
class BankConflicts:
    """Totals over the requests. `ideal` is one wavefront a phase; `ways` is the worst phase's."""

    access_bytes: int
    requests: int
    wavefronts: int
    ideal: int
    ways: int

    @property
    def conflicts(self) -> int:
        return self.wavefronts - self.ideal

    def __str__(self) -> str:
        verdict = f"{self.ways}-way conflicts" if self.conflicts else "no conflicts"
        return (
            f"{self.requests} requests of {self.access_bytes} B a thread, each "
            f"{self.wavefronts / self.requests:g} wavefronts "
            f"(ideal {self.ideal / self.requests:g}): {verdict}"
        )


def requests(
    access: ThreadMap,
    layout: Layout,
    *,
    element_bytes: int,
    tile: tuple[int, int] | None = None,
    access_bytes: int | None = None,
) -> Requests:
    """Split each thread's values into instructions, on a tensor laid out as `layout`.

    `tile` repeats the map over a larger tile. An instruction moves `access_bytes` a thread: by
    default what the copy's atom moves or, with no atom, the widest vector that the layout allows.
    """
    if access.threads % WARP:
        raise ValueError(f"{access.threads} threads are not a whole number of warps")
    coords = _repeated(access, tile or access.tile)
    offsets = layout(coords[..., 0], coords[..., 1])
    if access_bytes is not None:
        vector = access_bytes // element_bytes
    else:
        vector = access.atom_values or _widest_vector(offsets, element_bytes)
    if not _is_vectorised(offsets, vector):
        raise ValueError(
            f"one access moves {vector} elements, but in {layout} a thread's values are not "
            f"aligned runs of {vector}: narrow the access, or change the value layout"
        )
    # (warp, lane, instruction) -> (warp and instruction, lane)
    by_warp = coords[:, ::vector].reshape(access.threads // WARP, WARP, -1, 2)
    firsts = by_warp.transpose(0, 2, 1, 3).reshape(-1, WARP, 2)
    addresses = layout(firsts[..., 0], firsts[..., 1]) * element_bytes
    return Requests(vector * element_bytes, addresses, firsts)


def sectors(
    access: ThreadMap,
    layout: Layout,
    *,
    element_bytes: int,
    tile: tuple[int, int] | None = None,
    access_bytes: int | None = None,
) -> Sectors:
    """Count the 32-byte sectors and 128-byte lines of global memory that each request touches."""
    made = requests(
        access, layout, element_bytes=element_bytes, tile=tile, access_bytes=access_bytes
    )
    wanted_bytes = _distinct(made.addresses) * made.access_bytes
    return Sectors(
        access_bytes=made.access_bytes,
        requests=len(made.addresses),
        sectors=int(_distinct(made.addresses // SECTOR_BYTES).sum()),
        ideal=int(np.ceil(wanted_bytes / SECTOR_BYTES).sum()),
        lines=int(_distinct(made.addresses // LINE_BYTES).sum()),
    )


def bank_conflicts(
    access: ThreadMap,
    layout: Layout,
    *,
    element_bytes: int,
    tile: tuple[int, int] | None = None,
    access_bytes: int | None = None,
) -> BankConflicts:
    """Count the wavefronts, or passes over the banks, that shared memory needs.

    A request is served in phases, and only lanes of one phase can conflict. A phase takes as many
    wavefronts as its busiest bank has different words. Each 8×8 matrix of an `ldmatrix` is a
    phase: its eight lanes name a 16-byte row each.
    """
    made = requests(
        access, layout, element_bytes=element_bytes, tile=tile, access_bytes=access_bytes
    )
    ways = [
        phase_wavefronts(phase)
        for request in made.addresses
        # The x1 and x2 forms of ldmatrix ignore the upper lanes, which CuTe maps onto the lower.
        for phase in np.unique(request.reshape(-1, made.phase_lanes), axis=0)
    ]
    return BankConflicts(made.access_bytes, len(made.addresses), sum(ways), len(ways), max(ways))


def phase_wavefronts(addresses: Integers) -> int:
    """The most different words that one bank is asked for.

    Accesses are aligned, so two wide ones collide in all of their words or in none: the first
    word of each decides.
    """
    return int(np.bincount(np.unique(addresses // BANK_BYTES) % BANKS).max())


def _repeated(access: ThreadMap, tile: tuple[int, int]) -> Integers:
    if any(whole < part or whole % part for whole, part in zip(tile, access.tile, strict=True)):
        raise ValueError(f"the tile {tile} is not a multiple of the thread map's, {access.tile}")
    corners = [
        (row, column)
        for column in range(0, tile[1], access.tile[1])
        for row in range(0, tile[0], access.tile[0])
    ]
    return np.concatenate([access.coords + corner for corner in corners], axis=1)


def _is_vectorised(offsets: Integers, vector: int) -> bool:
    if vector < 1 or offsets.shape[1] % vector:
        return False
    runs = offsets.reshape(-1, vector)
    return bool((runs[:, 0] % vector == 0).all() and (np.diff(runs) == 1).all())


def _widest_vector(offsets: Integers, element_bytes: int) -> int:
    vector = WIDEST_ACCESS_BYTES // element_bytes
    while vector > 1 and not _is_vectorised(offsets, vector):
        vector //= 2
    return vector


def _distinct(rows: Integers) -> Integers:
    """How many different numbers each row has."""
    return 1 + np.count_nonzero(np.diff(np.sort(rows)), axis=1)
