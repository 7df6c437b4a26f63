"""The notes' figures. Each function returns a `Panel`; `beside` and `above` combine panels."""

from cutegemm.lab.draw.cells import Cell, grid
from cutegemm.lab.draw.maps import layout_grid, mma_map, thread_map
from cutegemm.lab.draw.memory import bank_map, footprint
from cutegemm.lab.draw.schedules import Span, tile_order, timeline
from cutegemm.lab.draw.svg import Panel, above, beside, captioned

__all__ = [
    "Cell",
    "Panel",
    "Span",
    "above",
    "bank_map",
    "beside",
    "captioned",
    "footprint",
    "grid",
    "layout_grid",
    "mma_map",
    "thread_map",
    "tile_order",
    "timeline",
]
