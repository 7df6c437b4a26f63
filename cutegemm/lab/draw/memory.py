"""Figures of one request: the sectors of global memory, or the banks, that it touches."""

import numpy as np

from cutegemm.lab import traffic
from cutegemm.lab.draw.cells import Cell, grid
from cutegemm.lab.draw.svg import Panel, above, captioned
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import ThreadMap
from cutegemm.lab.traffic import BANK_BYTES, BANKS, LINE_BYTES, SECTOR_BYTES

_WANTED, _WASTED = 0, 3


def footprint(
    access: ThreadMap,
    layout: Layout,
    *,
    element_bytes: int,
    title: str = "",
    access_bytes: int | None = None,
) -> Panel:
    """Warp 0's first request in global memory, with a row for each 128-byte line it touches.

    Blue bytes are asked for, by the lane named. Red bytes come along in the same sectors.
    """
    made = traffic.requests(access, layout, element_bytes=element_bytes, access_bytes=access_bytes)
    addresses = made.addresses[0].tolist()
    lanes = {address: lane for lane, address in reversed(list(enumerate(addresses)))}
    sectors = {address // SECTOR_BYTES for address in addresses}
    lines = sorted({address // LINE_BYTES * LINE_BYTES for address in addresses})

    def cell(address: int) -> Cell:
        if address in lanes:
            return Cell(str(lanes[address]), _WANTED)
        return Cell(colour=_WASTED if address // SECTOR_BYTES in sectors else None)

    steps = range(0, LINE_BYTES, made.access_bytes)
    labels = [f"row {made.coords[0, _first_in(addresses, line), 0]}" for line in lines]
    byte_width = 4 if made.access_bytes >= 4 else 7
    header = grid(
        [[Cell(f"sector {index}") for index in range(LINE_BYTES // SECTOR_BYTES)]],
        row_labels=[" " * max(map(len, labels))],
        column_labels=(),
        cell_size=(byte_width * SECTOR_BYTES, 15),
    )
    body = grid(
        [[cell(line + step) for step in steps] for line in lines],
        row_labels=labels,
        column_labels=(),
        cell_size=(byte_width * made.access_bytes, 15),
    )
    return captioned(
        above(header, body, gap=3),
        title,
        f"{len(lanes) * made.access_bytes} B wanted, {len(sectors) * SECTOR_BYTES} B moved: "
        f"{len(sectors)} sectors in {len(lines)} lines",
    )


def bank_map(
    layout: Layout,
    *,
    element_bytes: int,
    access: ThreadMap | None = None,
    title: str = "",
    rows: int = 8,
    access_bytes: int | None = None,
) -> Panel:
    """The banks under the first rows of a shared-memory tile whose rows are contiguous.

    A cell is as wide as one access (16 bytes with no `access`) and shows its first bank. The first
    phase of `access` is outlined, and the strip below counts its words in each bank.
    """
    width, phase, touched = access_bytes or traffic.WIDEST_ACCESS_BYTES, None, set()
    if access is not None:
        made = traffic.requests(
            access, layout, element_bytes=element_bytes, access_bytes=access_bytes
        )
        width, phase = made.access_bytes, made.addresses[0, : made.phase_lanes]
        touched = set(phase.tolist())
        rows = max(rows, int(made.coords[0, : made.phase_lanes, 0].max()) + 1)
    line = BANKS * BANK_BYTES
    columns = np.arange(0, min(layout.extents[1], line // element_bytes), width // element_bytes)
    addresses = layout(np.arange(min(rows, layout.extents[0]))[:, None], columns) * element_bytes
    cell_size = (max(16, 9 * width // 4), 18)
    tile = grid(
        [
            [Cell(str(at % line // BANK_BYTES), at % line // 16, at in touched) for at in row]
            for row in addresses.tolist()
        ],
        column_labels=columns.tolist(),
        cell_size=cell_size,
    )
    if phase is None:
        return captioned(tile, title, "first bank at each (row, column)")

    step = max(1, width // BANK_BYTES)
    load = np.bincount(np.unique(phase // BANK_BYTES) % BANKS, minlength=BANKS)
    banks = range(0, BANKS, step)
    strip = grid(
        [[Cell(str(load[bank]), bank // 4 if load[bank] else None) for bank in banks]],
        caption=["words asked of each bank"],
        row_labels=[" " * len(str(len(addresses) - 1))],
        column_labels=banks,
        cell_size=cell_size,
    )
    ways = traffic.phase_wavefronts(phase)
    verdict = f"{ways} wavefronts" if ways > 1 else "1 wavefront"
    return captioned(
        above(tile, strip, gap=10),
        title,
        "first bank at each (row, column)",
        f"outlined: one phase, {verdict}",
    )


def _first_in(addresses: list[int], line: int) -> int:
    return next(lane for lane, at in enumerate(addresses) if line <= at < line + LINE_BYTES)
